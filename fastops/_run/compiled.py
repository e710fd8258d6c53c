"""A stretch of built-in layers, run by one C call each way."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import repeat
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastops import _checks
from fastops._core import native
from fastops._plan.buffer import Shape, aligned_empty
from fastops._plan.builder import Constants
from fastops._plan.graph import Graph, Value
from fastops._plan.pipeline import Pipeline
from fastops._plan.plan import Backward, Plan, remember
from fastops._run import tuples
from fastops._run.wiring import Step, Wiring

if TYPE_CHECKING:
    from fastops.parameter import Parameter

KEPT_PLANS, KEPT_FROZEN_PLANS, KEPT_BACKWARDS = 8, 64, 4
Arrays = tuple[Any, ...]
_logger = logging.getLogger("fastops")


class Frozen(NamedTuple):
    """What the plans of one `freeze` share."""

    constants: Constants
    winograd: bool


class Memory:
    """The arenas that a model's plans share. Each grows to the largest need."""

    def __init__(self) -> None:
        self.workspace = native.Workspace()
        self._saved: dict[int, np.ndarray] = {}

    def saved(self, stage: int, nbytes: int) -> np.ndarray:
        if stage not in self._saved or len(self._saved[stage]) < nbytes:
            self._saved.pop(stage, None)  # before its replacement is made
            self._saved[stage] = aligned_empty((nbytes,), np.dtype(np.uint8))
        return self._saved[stage]


def sizes(x: Shape, y: Shape) -> dict[str, int]:
    """bs, ic, ih, iw, oc, oh and ow for an input and an output of these shapes."""

    def image(shape: Shape) -> Shape:
        return shape if len(shape) == 4 else (shape[0] if shape else 1, prod(shape[1:]), 1, 1)

    return dict(zip(("bs", "ic", "ih", "iw", "oc", "oh", "ow"), image(x) + image(y)[1:]))


def size_info(name: str, values: dict[str, int]) -> str:
    return f"{name}: " + ", ".join(f"{key}: {value}" for key, value in values.items())


def log_sizes(wiring: Wiring, shapes: dict[int, Shape]) -> None:
    if _logger.isEnabledFor(logging.DEBUG):
        for path, layer in wiring.members:
            first, last = wiring.ports[path]
            if first in shapes and last in shapes:
                _logger.debug("%s", size_info(layer.name, layer._sizes_for(shapes[first], shapes[last])))


class CompiledStage:
    """Steps from the ports `inputs` to the ports `outputs`, with a plan for each signature of the inputs."""

    def __init__(
        self, wiring: Wiring, steps: list[Step], inputs: list[int], outputs: list[int], frozen: Frozen | None
    ) -> None:
        self.wiring, self.steps, self.inputs, self.outputs, self.frozen = wiring, steps, inputs, outputs, frozen
        self.parameters: list[Parameter] = [p for step in steps for p in step.layer._own_parameters().values()]
        self._plans: dict[bytes | None, CompiledPlan] = {}

    def prepare(self, arrays: Arrays) -> tuple[CompiledPlan, Arrays]:
        """Checks the inputs and plans for them. Nothing else changes."""
        plan = self._plans.get(native.signature(arrays))
        if plan is None:
            with _checks.blaming(self.steps[0].label):
                arrays = self._clean(arrays)
            key = native.signature(arrays)
            plan = self._plans.get(key)
            if plan is None:
                plan = CompiledPlan(self, arrays)
                remember(self._plans, key, plan, KEPT_FROZEN_PLANS if self.frozen else KEPT_PLANS)
        return plan, arrays

    def _clean(self, given: Arrays) -> Arrays:
        for x in given:
            tuples.check_argument(x)
        arrays = [_checks.real_array(name, x) for name, x in zip("xy" if len(given) == 2 else repeat("x"), given)]
        first, others = self.steps[0], {port for step in self.steps[1:] for port in step.inputs}
        if list(first.inputs) == self.inputs and others.isdisjoint(self.inputs):  # then go straight to its dtype
            return tuple(
                _checks.plain(x, first.layer._casts_to or _checks.compute_dtype(given, arrays)) for x in arrays
            )
        return tuple(_checks.plain(x, _checks.compute_dtype([x])) for x in arrays)


class CompiledPlan:
    def __init__(self, stage: CompiledStage, arrays: Arrays) -> None:
        graph = Graph(winograd=bool(stage.frozen and stage.frozen.winograd))
        values = {port: Value(array.shape, array.dtype) for port, array in zip(stage.inputs, arrays)}
        for step in stage.steps:
            graph.layer = step.path
            with _checks.blaming(step.label):
                values[step.output] = step.layer._describe_cast(graph, [values[port] for port in step.inputs])
        labels = {step.path: step.label for step in stage.steps}
        inputs, outputs = [values[port] for port in stage.inputs], [values[port] for port in stage.outputs]
        constants = stage.frozen.constants if stage.frozen else None
        self._plan = Plan(graph, inputs, arrays, outputs, constants, lambda path: _checks.blaming(labels[path]))
        self.program = self._plan.program
        self.shapes = {port: value.shape for port, value in values.items()}
        self.results = [(value.shape, value.dtype) for value in outputs]
        self.pipeline_fwd, self.pipeline_bwd = self.program.primitives, Pipeline()
        self.need_reset_bwd = True
        self.largest_value = max(prod(value.shape) * value.dtype.itemsize for value in values.values())
        batches = {value.shape[:1] for value in values.values()}
        self.treats_samples_apart = len(batches) == 1 and not any(node.mixes_samples for node in graph.nodes)
        self._parameters, self._key = stage.parameters, stage.steps[0].output
        self._input_bytes = [array.nbytes for array in arrays]
        self._backwards: dict[Any, Backward] = {}
        log_sizes(stage.wiring, self.shapes)

    def forward(self, arrays: Arrays, memory: Memory) -> tuple[Arrays, Any]:
        """The outputs, and what backward needs."""
        program = self.program
        kept = (memory.saved(self._key, program.saved_bytes), *arrays)
        return program.run(kept, memory.workspace), kept

    def is_current(self, kept: Any) -> bool:
        """False if an input has been resized in place, so that backward would read past its end."""
        return [array.nbytes for array in kept[1:]] == self._input_bytes

    def prepare_backward(self, seeds: Arrays, names: Sequence[str], wanted: tuple[bool, ...], accumulate: bool) -> Any:
        """Checks the outputs' gradients, any of which may be None, and plans for them. Nothing else changes."""
        if accumulate:
            state: list[Any] = [p.requires_grad and (p._grad is None, True) for p in self._parameters]
        else:
            state = [p.requires_grad for p in self._parameters]
        backward = self._backwards.get((native.signature(seeds), wanted, *state))
        if backward is None:
            seeds = clean_seeds(seeds, names, self.results)
            key = (native.signature(seeds), wanted, *state)
            backward = self._backwards.get(key) or self._plan.derive(seeds, wanted, accumulate)
            remember(self._backwards, key, backward, KEPT_BACKWARDS)
        return backward, seeds, accumulate

    def backward(self, prepared: Any, kept: Any, memory: Memory) -> Arrays:
        (program, written), seeds, accumulate = prepared
        gradients = program.run(kept + seeds, memory.workspace)
        if not accumulate and len(written) < len(self._parameters):
            for parameter in self._parameters:
                parameter._grad = None
        for parameter in written:
            parameter._grad = parameter._storage_view
        self.pipeline_bwd, self.need_reset_bwd = program.primitives, False
        return gradients


def clean_seeds(seeds: Arrays, names: Sequence[str], results: Sequence[tuple[Shape, np.dtype]]) -> Arrays:
    return tuple(
        None if seed is None else _checks.shaped_array(name, seed, *result)
        for seed, name, result in zip(seeds, names, results)
    )
