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
from fastops._plan.pipeline import Pipeline
from fastops._plan.program import Program
from fastops._run import arguments
from fastops._run.cache import Plans
from fastops._run.model import Arrays
from fastops._run.model_trace import ModelTrace
from fastops._support import checks
from fastops._support.arrays import Shape
from fastops._trace.structure import LEAF, Structure, build
from fastops.parameter import Parameter

NODE_BYTES = 1000  # about what Python keeps for each node of a graph


class Results(NamedTuple):
    """How a flat list of arrays makes up a model's result, and then each tap."""

    form: Structure
    taps: dict[str, Structure]
    kinds: list[tuple[Shape, np.dtype | None]]  # each array's shape, and its gradient's dtype if it has one

    def pack(self, outputs: Sequence[Any], with_taps: bool) -> Any:
        if self.form is LEAF and not with_taps:
            return outputs[0]
        leaves = iter(outputs)
        result = build(self.form, leaves)
        return (result, {key: build(form, leaves) for key, form in self.taps.items()}) if with_taps else result

    def clean_seeds(self, seeds: Arrays, names: Sequence[str]) -> Arrays:
        return tuple(
            None if seed is None or dtype is None else checks.shaped_array(name, seed, shape, dtype)
            for seed, name, (shape, dtype) in zip(seeds, names, self.kinds)
        )


class Backward(NamedTuple):
    program: Program  # takes the saved arena and then the seeds; gives the inputs' gradients
    written: list[Parameter]

    @property
    def nbytes(self) -> int:
        return self.program.nbytes

    @property
    def used(self) -> int:
        return self.program.used


class Derivation(NamedTuple):
    graph: Graph  # goes on from the forward
    seeds: list[Value | None]
    gradients: dict[Value, Value | None]


class TracedPlan:
    """What any plan of a trace needs to take the callers' arrays and to hand out its results."""

    def __init__(self, trace: ModelTrace, arrays: Arrays) -> None:
        self.reads, self.members = trace.reads, trace.members
        self.input_shapes, self.output_shapes = trace.input_shapes, trace.output_shapes
        dtypes = [
            None if value is None or value.dtype == x.dtype else value.dtype
            for value, x in zip(trace.graph.inputs, arrays)
        ]
        self.dtypes = dtypes if any(dtype is not None for dtype in dtypes) else None  # that the arrays must be given
        self.narrowed = {i: y.dtype for i, y in enumerate(trace.exits) if y.dtype != trace.outputs[i].dtype}
        self.program: Program

    def convert(self, arrays: Arrays) -> Arrays:
        return arrays if self.dtypes is None else arguments.converted(arrays, self.dtypes)

    def narrow(self, outputs: Arrays) -> Arrays:
        """Kernels write no bools, and no integers but int64."""
        wanted = self.narrowed
        return tuple(y.astype(wanted[i]) if i in wanted and y is not None else y for i, y in enumerate(outputs))

    @property
    def used(self) -> int:
        return self.program.used


class Stage(TracedPlan):
    """`program` takes the saved arena and then the arrays. Unless it `keeps`, there is no backward."""

    def __init__(
        self, trace: ModelTrace, arrays: Arrays, results: Results, passed: dict[int, int], keeps: bool, is_first: bool
    ) -> None:
        super().__init__(trace, arrays)
        self.results, self.cut, self.graph = results, trace.cut, trace.graph
        self.passed = passed  # the exits that are entries, untouched; the program leaves them out
        self.outputs = [None if index in passed else each for index, each in enumerate(trace.outputs)]
        self.learned = {p: value for p, value in trace.parameters.items() if isinstance(p, Parameter)}
        # A backward leaves no older gradient on any of these.
        members = filter(None, (member() for member in trace.members.values()))
        self.parameters = (
            list(dict.fromkeys([*self.learned, *(p for m in members for p in m._own_parameters().values())]))
            if keeps
            else []
        )
        self._is_first = is_first
        self._fullest: Derivation | None = None  # until the first backward, which can mostly be cut from it
        self.takes_gradient = [each is not None and each.dtype.kind == "f" for each in trace.entries]
        self.is_argument = tuple(each is not None for each in trace.entries)  # not None, nor a single float

        compilation = Compilation(self.graph, earlier_inputs=1)
        compilation.take_inputs(self.graph.inputs, self.convert(arrays))
        editable = {*filter(None, self.graph.inputs), *trace.editable}
        read, laid_out = self._read_by_backward(editable) if keeps else ([], [])
        compilation.lower(self.graph.nodes, [*filter(None, self.outputs), *read, *laid_out])
        compilation.keep(read, editable)
        self.program = compilation.assemble(self.outputs)
        self._buffers = {x: compilation.buffer(x) for x in [*read, *laid_out, *filter(None, self.graph.inputs)]}
        self._buffers.update(
            (x, compilation.buffers[x]) for x in self.learned.values() if keeps and x in compilation.buffers
        )
        self._backwards: Plans[Backward] = Plans()
        self.pipeline_fwd, self.pipeline_bwd, self.need_reset_bwd = self.program.primitives, Pipeline(), True
        self.nbytes = self.program.nbytes + self.graph.constant_bytes() + NODE_BYTES * (len(self.graph.nodes) + 4)

    def forward(self, arrays: Arrays, saved: np.ndarray | None, workspace: native.Workspace) -> Arrays:
        """All that backward needs goes into `saved`."""
        outputs = self.program.run((saved,) + (arrays if self.dtypes is None else self.convert(arrays)), workspace)
        return self.narrow(outputs) if self.narrowed else outputs

    def prepare_backward(self, seeds: Arrays, names: Sequence[str], wanted: tuple[bool, ...], accumulate: bool) -> Any:
        """Checks the outputs' gradients, any of which may be None, and plans for them. Nothing else changes."""
        if accumulate:
            state: list[Any] = [p.requires_grad and (p._grad is None, True) for p in self.learned]
        else:
            state = [p.requires_grad for p in self.learned]
        backward = self._backwards.entries.get((native.signature(seeds), wanted, *state))
        if backward is None:
            seeds = self.results.clean_seeds(seeds, names)
            key = (native.signature(seeds), wanted, *state)
            backward = self._backwards.entries.get(key)
            if backward is None:
                self._backwards.add(key, backward := self._plan_backward(seeds, wanted, accumulate))
        return backward, seeds, accumulate

    def backward(self, prepared: Any, saved: np.ndarray | None, workspace: native.Workspace) -> Arrays:
        (program, written), seeds, accumulate = prepared
        gradients = program.run((saved,) + seeds, workspace)
        if not accumulate and len(written) < len(self.parameters):
            for parameter in self.parameters:
                parameter._grad = None
        for parameter in written:
            parameter._grad = parameter._storage_view
        self.pipeline_bwd, self.need_reset_bwd = program.primitives, False
        return gradients

    @cached_property
    def largest_batched_bytes(self) -> int:
        """Of a value that has a row for each sample; 0 unless the samples can be run apart."""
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
        return Backward(compilation.assemble(results), list(stores))
