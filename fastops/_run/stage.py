"""A model's plan: one C call each way."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastops._compile import compare
from fastops._compile.lower import Compilation
from fastops._core import native
from fastops._ops.host import LOG
from fastops._plan.program import Program
from fastops._run.arguments import Arrays
from fastops._run.backward import Backward, Backwards
from fastops._run.cache import Cache
from fastops._run.last_run import Report
from fastops._run.plan import Plan
from fastops._run.trace import Trace
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._trace.structure import LEAF, Structure, build
from fastops._trace.tracer import Frozen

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

    def clean_seeds(self, seeds: Arrays, names: Sequence[str], words: bytes = b"") -> Arrays:
        plain = symbolic.at(words)
        return tuple(
            None if seed is None or dtype is None else checks.shaped_array(name, seed, plain(shape), dtype)
            for seed, name, (shape, dtype) in zip(seeds, names, self.kinds)
        )


class Stage(Plan):
    """The traced function returns a result and a dict of taps. `program` takes the saved arena, then the arrays."""

    def __init__(self, trace: Trace, arrays: Arrays, stages: Stages) -> None:
        calls, entries = trace.calls, trace.calls.entries
        self.graph, self._keeps, self.results, self.outputs = (
            trace.graph,
            stages.keeps,
            _results_of(trace),
            trace.outputs,
        )
        self.learned = trace.tracer.parameters
        self.parameters = list({**self.learned, **calls.parameters})  # a backward leaves no older gradient on these
        self.takes_gradient = [x is not None and x.dtype.kind == "f" for x in entries]
        floats = trace.static.floats if trace.static else [False] * len(entries)
        self.is_argument = tuple(x is not None and not is_float for x, is_float in zip(entries, floats))
        self._backwards = Backwards(self.graph, self.outputs, self.takes_gradient, self.learned)
        self._last_backward: tuple[Hashable, Backward] | None = None
        # The size of the largest value that has a row for each sample, if that calls for running the batch in parts.
        self.batched_bytes = 0
        if stages.largest_value:
            largest = compare.largest_batched_bytes(self.graph, self.outputs)
            samples = next((x.shape[0] for x in self.graph.inputs if x and x.ndim), 0)
            self.batched_bytes = largest if (samples > 1) & (largest > stages.largest_value) else 0
        self.runs_in_parts = bool(self.batched_bytes)
        super().__init__(trace, arrays)
        self.nbytes += NODE_BYTES * (len(self.graph.nodes) + 4)
        self.report = Report(calls.input_shapes, calls.output_shapes, self.program.planned)

    def _compile(self, trace: Trace, arrays: Arrays) -> Program:
        compilation, inputs = Compilation(self.graph, earlier_inputs=1), [*filter(None, self.graph.inputs)]
        compilation.take_inputs(self.graph.inputs, arrays)
        editable, seeded = {*inputs, *trace.tracer.editable}, [dtype is not None for _, dtype in self.results.kinds]
        read, laid_out = self._backwards.read_values(seeded, editable) if self._keeps else ([], [])
        compilation.lower(self.graph.nodes, [*self.outputs, *read, *laid_out])
        compilation.keep(read, editable)
        program = compilation.assemble(self.outputs)
        if self._keeps:
            learned = [x for x in self.learned.values() if x in compilation.buffers]
            self._backwards.buffers = {x: compilation.buffer(x) for x in [*read, *laid_out, *inputs, *learned]}
        return program

    def _take_sizes(self) -> None:
        self.report = self.report.at(self.program.words)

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
        signature, rest, words = native.signature(seeds), (wanted, *state), self.program.words
        if self._last_backward and self._last_backward[0] == (signature, rest):
            return self._last_backward[1], seeds, accumulate
        if (backward := self._backwards.find(signature, rest, words)) is None:
            signature = native.signature(seeds := self.results.clean_seeds(seeds, names, words))
            backward = self._backwards.find(signature, rest, words)
            backward = backward or native.without_collecting(
                self._backwards.plan, seeds, wanted, accumulate, rest, words
            )
        self._last_backward = (signature, rest), backward
        return backward, seeds, accumulate

    def backward(self, prepared: Any, saved: np.ndarray | None, workspace: native.Workspace) -> Arrays:
        (program, written, of_hosts, *_), seeds, accumulate = prepared
        earlier_gradients = [(p, p._grad if accumulate else None) for p in of_hosts]
        gradients = program.run((saved,) + seeds, workspace)
        if not accumulate and len(written) < len(self.parameters):
            for parameter in self.parameters:
                parameter._grad = None
        for parameter in written:
            parameter._grad = parameter._storage_view
        for parameter, earlier in earlier_gradients:
            if parameter in LOG.get().unreached:
                parameter._grad = earlier
        self.report.backward, self.report.words = program.planned, program.words
        return gradients

    @cached_property
    def outline(self) -> object:
        return compare.outline(self.graph, self.outputs, self.program.words)


class Stages(Cache[Stage]):
    """The cache of one model's stages. Unless they keep what that needs, there is no backward.

    A predictor's run a batch in parts if a value between two layers would have more than `largest_value` bytes.
    """

    def __init__(self, name: str, keeps: bool, frozen: Frozen | None = None, largest_value: int = 0) -> None:
        super().__init__(name)
        self.keeps, self.frozen, self.largest_value = keeps, frozen, largest_value


def _results_of(trace: Trace) -> Results:
    result, taps = trace.structure.parts or ()
    keys: Any = taps.keys
    kinds = [(y.shape, y.dtype if y.dtype.kind == "f" else None) for y in trace.results]
    return Results(result, dict(zip(keys, taps.parts or ())), kinds)
