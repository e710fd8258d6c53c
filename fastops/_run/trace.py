"""The one way from Python to a graph. Layers, steps, predictors, functions, optimizers and export all take it."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fastops._compile import compare
from fastops._compile.legalise import legal_result, legalise
from fastops._graph.graph import Graph
from fastops._graph.value import Value
from fastops._run import arguments
from fastops._run.arguments import StaticArguments
from fastops._run.calls import TracedCalls
from fastops._run.guards import Guards
from fastops._support.symbolic import Symbols
from fastops._trace import structure
from fastops._trace.hosts import EndOfTrace
from fastops._trace.selecting import store_buffers
from fastops._trace.structure import Structure
from fastops._trace.traced import Traced, is_traced
from fastops._trace.tracer import ACTIVE, Tracer


class Trace(NamedTuple):
    graph: Graph  # in the kernels' dtypes
    guards: Guards
    static: StaticArguments | None
    structure: Structure  # of the function's result
    results: list[Traced]  # its leaves, with their logical dtypes
    outputs: list[Value]  # what holds each of them in the graph
    tracer: Tracer
    calls: TracedCalls
    is_partial: bool  # it has ended at a host node whose shapes are not known yet, and has no results


def trace(
    function: Callable[..., Any],
    inputs: Sequence[Value | None],
    dtype: np.dtype,
    static: StaticArguments | None = None,
    file_ops: Container[str] | None = None,
    symbols: Symbols | None = None,
    is_watched: bool = True,
) -> Trace:
    """Calls a function with a traced value for each of `inputs`, which `static` puts among any other arguments.

    `dtype` is that of the floats that come from integers. With `file_ops` the graph is for a file, and never runs.
    With `symbols` it is for a plan that serves many sizes.
    """
    calls = TracedCalls(tracer := Tracer(dtype))
    graph, guards, tracer.recorder.is_on = tracer.graph, calls.guards, is_watched
    graph.inputs, graph.file_ops, graph.symbols = list(inputs), file_ops, symbols

    tracer.foreseen = arguments.foreseen(static)

    def record() -> Any:
        ACTIVE.set(tracer)
        with graph.building():
            calls.entries = [None if x is None else Traced(x) for x in inputs]
            args, kwargs = arguments.join(static, calls.entries)
            with suppress(EndOfTrace):
                result = function(*args, **kwargs)
                store_buffers()
                return result
            return []

    try:
        result = calls.in_charge_of(record)
        guards.outside = tracer.recorder.finish()
    finally:
        tracer.recorder.close()
        tracer.known.clear()
    guards.arrays.update((p, p._data) for p in tracer.parameters)
    results: list[Traced] = []
    form = structure.flatten(result, results, is_traced)
    legalise(graph, dtype)
    outputs = [legal_result(graph, y.value, dtype) for y in results]
    return Trace(
        graph, guards, static, form, results, outputs, tracer, calls, tracer.learned_count > len(tracer.foreseen)
    )


def check_repeatable(name: str, first: Trace, second: Trace) -> None:
    """Two traces of one call differ if users' code computes something that no guard sees, and a plan would freeze."""
    if first.tracer.parameters.keys() != second.tracer.parameters.keys():
        raise TypeError(f"{name}: it uses other Parameters each time it runs; make layers and Parameters in __init__")
    if compare.outline(first.graph, first.outputs) != compare.outline(second.graph, second.outputs):
        raise TypeError(
            f"{name}: it computes something else each time it runs, but is traced once. Pass in what "
            "changes, and for random numbers use F.randn_like or F.rand_like"
        )
