"""Finds the plan for a trace that was made with plain sizes, because its Python needs their numbers.

A trace's *skeleton* is all of it but its numbers: sizes, attributes, constants, and where its held arrays lie. Those
are further words of the call. So traces with one skeleton share a plan, in which the words that differ are symbolic.
"""

import struct
from collections.abc import Hashable
from math import isfinite
from typing import Any

from fastops._core import native
from fastops._graph.graph import Body, with_bodies
from fastops._graph.value import Placed, Value
from fastops._run.trace import Trace
from fastops._run.words import Reader
from fastops._support import symbolic
from fastops._support.arrays import ArraySpec
from fastops._support.symbolic import Symbols


class Skeleton:
    def __init__(self, trace: Trace) -> None:
        graph, calls, tracer = trace.graph, trace.calls, trace.tracer
        self._trace, self._numbers = trace, list[Any]()
        self._nodes = nodes = list(with_bodies(graph.nodes))
        inner = [x for node in nodes if "body" in node.attributes for x in node.attributes["body"].parameters]
        made = [y for node in nodes for y in node.outputs]
        self._values = list(dict.fromkeys([*filter(None, graph.inputs), *graph.held, *inner, *made]))
        self._names = names = dict[Any, int]({value: place for place, value in enumerate(self._values)})
        for value in self._values:
            self._numbers += value.shape
        self.key: Hashable = (
            tuple([(value.dtype, value.ndim) for value in self._values]),
            tuple([(n.op, n.layers, *map(names.get, n.inputs), self._of_named(n.attributes)) for n in nodes]),
            tuple([self._of_held(value) for value in graph.held]),
            self._of_named(calls.input_shapes), self._of_named(calls.output_shapes),
            tuple([(names[y], each.dtype) for y, each in zip(trace.outputs, trace.results)]),
            tuple([(id(parameter), names[value]) for parameter, value in tracer.parameters.items()]),
            tuple([(name, *mark[1:]) for name, mark in trace.guards.marks.items()]),
            tuple(calls.members), trace.structure,
        )  # fmt: skip
        kinds = "".join(["d" if type(number) is float else "q" for number in self._numbers])
        self.words = struct.pack(kinds, *self._numbers)

    def _of_named(self, things: dict[str, Any]) -> Hashable:
        return tuple(things), self._of(tuple(things.values()))

    def _of(self, thing: Any) -> Hashable:
        """Takes the numbers out."""
        if isinstance(thing, tuple):
            return tuple([self._of(part) for part in thing])
        if isinstance(thing, Body):
            return tuple(map(self._names.get, (*thing.parameters, None, *thing.results))), len(thing.nodes)
        if _is_number(thing):
            self._numbers.append(thing)
            return type(thing).__name__
        return repr(thing) if isinstance(thing, float) else thing

    def _of_held(self, value: Value) -> Hashable:
        graph = self._trace.graph
        if value in graph.numbers:
            return self._of(graph.numbers[value])
        array, is_constant = graph.held[value].array, graph.is_constant(value)
        checksum = native.checksum(array) if is_constant else 0
        self._numbers += checksum, native.address_of(array), *array.strides
        return is_constant, value in self._trace.tracer.editable, graph.held[value].prepared is None

    def generalise(self, symbols: Symbols, reader: Reader) -> None:
        """Changes the trace: each of its numbers becomes what the reader gives for it."""
        trace, graph = self._trace, self._trace.graph

        def read(thing: Any) -> Any:
            if isinstance(thing, tuple):
                parts = [read(part) for part in thing]
                return type(thing)(*parts) if hasattr(thing, "_fields") else tuple(parts)
            return thing if not _is_number(thing) else reader.real() if type(thing) is float else reader.number()

        for value in self._values:
            value.shape = tuple([reader.number() for _ in value.shape])
        for node in self._nodes:
            node.attributes.update(zip(node.attributes, read((*node.attributes.values(),))))
        changing = set()
        for value, held in list(graph.held.items()):
            if value in graph.numbers:
                if symbolic.is_symbolic(number := read(graph.numbers[value])):
                    graph.numbers[value] = number
                    changing.add(value)
                    del graph.held[value]
                continue
            checksum = reader.number(least=None)
            # A constant that has not changed stays the plan's own, wherever a later trace's copy lies.
            is_kept = graph.is_constant(value) and not symbolic.is_symbolic(checksum, *value.shape)
            address = reader.skip() if is_kept else reader.number(least=None)
            layout = ArraySpec(value.shape, tuple([reader.number() for _ in value.shape]), value.dtype)
            if not is_kept and symbolic.is_symbolic(checksum, address, *layout.shape, *layout.strides):
                graph.held[value] = held._replace(placed=Placed(address, layout, checksum))
                changing.add(value)
        for shapes in trace.calls.input_shapes, trace.calls.output_shapes:
            shapes.update(zip(shapes, read((*shapes.values(),))))
        for y, result in zip(trace.outputs, trace.results):
            result.value.shape = y.shape
        graph.symbols = symbols
        graph.forget(changing)
        graph.reindex()


def _is_number(x: Any) -> bool:
    return (type(x) is int and -(2**63) <= x < 2**63) or (type(x) is float and isfinite(x))
