"""A model's plan: all of it, or the stretch between two of its NumPy layers. It is one C call each way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastops._compile import compare, liveness
from fastops._compile.gradient import gradient
from fastops._compile.legalise import legalise
from fastops._compile.lower import Compilation
from fastops._core import native
from fastops._graph.graph import Graph, Node, NoSecondDerivative
from fastops._graph.value import Value
from fastops._ops import sums
from fastops._ops.elementwise import add
from fastops._plan.pipeline import Pipeline, Primitive
from fastops._plan.program import Program
from fastops._run.arguments import Arrays
from fastops._run.cache import Cache
from fastops._run.last_run import Report
from fastops._run.plan import Plan
from fastops._run.trace import Trace
from fastops._support import checks
from fastops._support.arrays import Shape
from fastops._trace.structure import LEAF, Structure, build
from fastops._trace.tracer import Frozen
from fastops.parameter import Parameter

NODE_BYTES = 1000  # about what Python keeps for each node of a graph


class Results(NamedTuple):
    """How a flat list of arrays makes up a model's result, and then each tap."""

    structure: Structure
    taps: dict[str, Structure]
    kinds: list[tuple[Shape, np.dtype | None]]  # each array's shape, and its gradient's dtype if it has one

    def pack(self, outputs: Sequence[Any], with_taps: bool) -> Any:
        if self.structure is LEAF and not with_taps:
            return outputs[0]
        leaves = iter(outputs)
        result = build(self.structure, leaves)
        return (result, {key: build(form, leaves) for key, form in self.taps.items()}) if with_taps else result

    def clean_seeds(self, seeds: Arrays, names: Sequence[str]) -> Arrays:
        return tuple(
            None if seed is None or dtype is None else checks.shaped_array(name, seed, shape, dtype)
            for seed, name, (shape, dtype) in zip(seeds, names, self.kinds)
        )


class Backward(NamedTuple):
    program: Program  # takes the saved arena and then the seeds; gives the inputs' gradients
    written: list[Parameter]
    nbytes: int
    guards: None = None  # it lasts as long as its stage


class Derivation(NamedTuple):
    graph: Graph  # goes on from the forward
    seeds: list[Value | None]
    gradients: dict[Value, Value | None]


class Stage(Plan):
    """The traced function returns a result and a dict of taps. `program` takes the saved arena, then the arrays."""

    def __init__(self, trace: Trace, arrays: Arrays, keeps: bool, is_first: bool) -> None:
        """Unless it `keeps` what that needs, there is no backward."""
        calls, entries = trace.calls, trace.calls.entries
        self.graph, self.cut, self._keeps, self._is_first = trace.graph, calls.cut, keeps, is_first
        self.static, self.results = trace.static, _results_of(trace)
        self.passed = _passed_on(trace) if self.cut or not is_first else {}
        self.outputs = [None if place in self.passed else y for place, y in enumerate(trace.outputs)]
        self.learned: dict[Parameter, Value] = trace.tracer.parameters
        self.parameters = list({**self.learned, **calls.parameters})  # a backward leaves no older gradient on these
        self.takes_gradient = [x is not None and x.dtype.kind == "f" for x in entries]
        floats = trace.static.floats if trace.static else [False] * len(entries)
        self.is_argument = tuple(x is not None and not is_float for x, is_float in zip(entries, floats))
        self._fullest: Derivation | None = None  # until the first backward, which can mostly be cut from it
        self._backwards: Cache[Backward] = Cache()
        super().__init__(trace, arrays)
        self.nbytes += NODE_BYTES * (len(self.graph.nodes) + 4)
        self.report = Report(
            calls.input_shapes, calls.output_shapes, Pipeline([*self.program.primitives, *self.at_cut])
        )
        self.reports = (self.report,)

    def _compile(self, trace: Trace, arrays: Arrays) -> Program:
        compilation, inputs = Compilation(self.graph, earlier_inputs=1), [*filter(None, self.graph.inputs)]
        compilation.take_inputs(self.graph.inputs, arrays)
        editable = {*inputs, *trace.tracer.editable}
        read, laid_out = self._read_by_backward(editable) if self._keeps else ([], [])
        compilation.lower(self.graph.nodes, [*filter(None, self.outputs), *read, *laid_out])
        compilation.keep(read, editable)
        program = compilation.assemble(self.outputs)
        learned = [x for x in self.learned.values() if x in compilation.buffers]
        self._buffers = {x: compilation.buffer(x) for x in [*read, *laid_out, *inputs, *learned] if self._keeps}
        return program

    @property
    def at_cut(self) -> list[Primitive]:
        """How pipelines show the NumPy layer at its end, if there is one."""
        return [Primitive("numpy", self.cut.name, 1, (self.cut.path,))] if self.cut else []

    def forward(self, arrays: Arrays, saved: np.ndarray | None, workspace: native.Workspace) -> Arrays:
        """All that backward needs goes into `saved`."""
        arrays = arrays if self.input_dtypes is None else self.convert_inputs(arrays)
        outputs = self.program.run((saved,) + arrays, workspace)
        return self.convert_outputs(outputs) if self.output_dtypes else outputs

    def prepare_backward(self, seeds: Arrays, names: Sequence[str], wanted: tuple[bool, ...], accumulate: bool) -> Any:
        """Checks the outputs' gradients, any of which may be None, and plans for them. Nothing else changes."""
        if accumulate:
            state: list[Any] = [p.requires_grad and (p._grad is None, True) for p in self.learned]
        else:
            state = [p.requires_grad for p in self.learned]
        backward = self._backwards.find((native.signature(seeds), wanted, *state))
        if backward is None:
            seeds = self.results.clean_seeds(seeds, names)
            key = (native.signature(seeds), wanted, *state)
            if (backward := self._backwards.find(key)) is None:
                self._backwards.add(key, backward := self._plan_backward(seeds, wanted, accumulate))
        return backward, seeds, accumulate

    def backward(self, prepared: Any, saved: np.ndarray | None, workspace: native.Workspace) -> Arrays:
        (program, written, _, _), seeds, accumulate = prepared
        gradients = program.run((saved,) + seeds, workspace)
        if not accumulate and len(written) < len(self.parameters):
            for parameter in self.parameters:
                parameter._grad = None
        for parameter in written:
            parameter._grad = parameter._storage_view
        self.report.pipeline_bwd = program.primitives
        return gradients

    @cached_property
    def largest_batched_bytes(self) -> int:
        """The size of the largest value that has a row for each sample; 0 unless the samples can be run apart."""
        return compare.largest_batched_bytes(self.graph, [*filter(None, self.outputs)])

    @cached_property
    def outline(self) -> object:
        return compare.outline(self.graph, self.outputs)

    def _derive(self, seeded: Sequence[bool], sources: Sequence[Value], partly: bool = False) -> Derivation:
        fullest, self._fullest = self._fullest, None
        if fullest and [seed is not None for seed in fullest.seeds] == seeded:
            return fullest
        graph = self.graph.branch()
        seeds = [Value(y.shape, y.dtype) if y and given else None for y, given in zip(self.outputs, seeded)]
        found = gradient(graph, [(y, seed) for y, seed in zip(self.outputs, seeds) if y and seed], sources, partly)
        legalise(graph)
        return Derivation(graph, seeds, {x: dx and graph.legal(dx) for x, dx in zip(sources, found)})

    def _backward_nodes(self, graph: Graph, wanted: Sequence[Value | None]) -> list[Node]:
        nodes = liveness.prune(graph.nodes[len(self.graph.nodes) :], filter(None, wanted))
        return liveness.recompute(self.graph.nodes, [*filter(None, self.outputs)], nodes)

    def _read_by_backward(self, editable: set[Value]) -> tuple[list[Value], list[Value]]:
        """The forward and `editable` values that the fullest backward reads; and those whose layout it follows."""
        inputs = [x for x, is_float in zip(self.graph.inputs, self.takes_gradient) if x and is_float]
        seeded = [dtype is not None for _, dtype in self.results.kinds]
        try:
            self._fullest = graph, _, gradients = self._derive(seeded, sources := [*inputs, *self.learned.values()])
        except NoSecondDerivative:  # it is for a backward to raise, if one comes
            graph, _, gradients = self._derive(seeded, sources, partly=True)
        nodes, made = self._backward_nodes(graph, [*gradients.values()]), self.graph.producers
        read = dict.fromkeys(value for node in nodes for value in node.operands if value in made or value in editable)
        return list(read), [value for node in nodes for value in node.inputs if value in made and value not in read]

    def _plan_backward(self, given: Arrays, wanted: tuple[bool, ...], accumulate: bool) -> Backward:
        inputs = [
            x if want and is_float else None
            for x, want, is_float in zip(self.graph.inputs, wanted, self.takes_gradient)
        ]
        trained = {p: value for p, value in self.learned.items() if p.requires_grad}
        seeded, stores = [seed is not None for seed in given], {}
        graph, seeds, gradients = self._derive(seeded, [*filter(None, inputs), *trained.values()])
        with graph.building():
            results = [x and gradients[x] for x in inputs]
            if self._is_first:  # callers get zeros, but a NumPy layer that no gradient reaches is left out
                results = [x and (dx or sums.filled(x.shape, 0, x.dtype)) for x, dx in zip(inputs, results)]
            for parameter, value in trained.items():
                if (total := gradients[value]) is not None:
                    if accumulate and parameter._grad is not None:
                        graph.layers = graph.producers[total].layers if total in graph.producers else ("",)
                        total = add(total, graph.hold(parameter._grad_storage()))
                    stores[parameter] = total
        compilation = Compilation(graph, self._buffers, earlier_inputs=1)
        compilation.take_inputs(seeds, given)
        nodes = self._backward_nodes(graph, [*results, *stores.values()])
        compilation.lower(nodes, [*filter(None, results)], [(value, p._grad_storage()) for p, value in stores.items()])
        return Backward(program := compilation.assemble(results), list(stores), program.nbytes)


class Stages(Cache[Stage]):
    """The cache of one model's stages."""

    def __init__(self, name: str, keeps: bool, frozen: Frozen | None = None) -> None:
        super().__init__(name)
        self.keeps, self.frozen = keeps, frozen


def _results_of(trace: Trace) -> Results:
    result, taps = trace.structure.parts or ()
    keys: Any = taps.keys
    kinds = [(y.shape, y.dtype if y.dtype.kind == "f" else None) for y in trace.results]
    return Results(result, dict(zip(keys, taps.parts or ())), kinds)


def _passed_on(trace: Trace) -> dict[int, int]:
    """The results that are entries, untouched, each with its place among those. The program leaves them out.

    An entry that nothing else reads ceases to be an input of the graph.
    """
    places = {id(entry): place for place, entry in enumerate(trace.calls.entries)}
    passed = {place: places[id(y)] for place, y in enumerate(trace.results) if id(y) in places}
    made = [y for place, y in enumerate(trace.outputs) if place not in passed]
    readers = liveness.count_readers(trace.graph.nodes, made)
    trace.graph.inputs = [x if x and readers[x] else None for x in trace.graph.inputs]
    return passed
