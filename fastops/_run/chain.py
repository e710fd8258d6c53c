"""A model that holds users' NumPy layers: compiled stages, cut where each of those stands.

Only running a NumPy layer tells the shape of its output, so the stage after it is planned when it is reached.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from fastops import _checks
from fastops._plan.buffer import Shape
from fastops._plan.pipeline import Pipeline, Primitive
from fastops._run import tuples
from fastops._run.compiled import Arrays, CompiledStage, Frozen, Memory, clean_seeds, log_sizes
from fastops._run.wiring import Step, Wiring


def build_stage(wiring: Wiring, taps: tuple[str, ...], frozen: Frozen | None = None) -> CompiledStage | Chain:
    """What runs a model. Its outputs are the model's and then the taps'."""
    outputs = [wiring.output, *wiring.tap_ports(taps)]
    if any(step.custom for step in wiring.steps):
        return Chain(wiring, outputs, frozen)
    return CompiledStage(wiring, wiring.steps, list(wiring.inputs), outputs, frozen)


class CustomStage:
    """One NumPy layer. It has no plan, so it stands in for one too."""

    def __init__(self, step: Step, feeds_built_in: bool) -> None:
        self.step, self.inputs, self.outputs = step, list(step.inputs), [step.output]
        self.pipeline_fwd = self.pipeline_bwd = Pipeline([Primitive("numpy", step.layer.name, 1, (step.path,))])
        self.shapes: dict[int, Shape] = {}
        self._feeds_built_in = feeds_built_in

    def prepare(self, arrays: Arrays) -> tuple[CustomStage, Arrays]:
        return self, arrays

    @property
    def parameters(self) -> list[Any]:
        return self.step.layer.parameters()

    @property
    def need_reset_bwd(self) -> bool:
        return self.step.layer.need_reset_bwd

    def checked(self, what: str, result: Any) -> np.ndarray:
        with _checks.blaming(self.step.label):
            tuples.check_result(result, self._feeds_built_in and what == "forward")
            return _checks.real_array(f"the result of {what}", result)

    def forward(self, arrays: Arrays, memory: Memory) -> tuple[Arrays, Any]:
        result = self.step.layer.forward(arrays[0])
        y = self.checked("forward", result)
        return (y,), (self.step.layer._run_marks(), arrays[0].shape, isinstance(result, tuple))

    def is_current(self, kept: Any) -> bool:
        return self.step.layer._run_marks() == kept[0]

    def prepare_backward(self, seeds: Arrays, names: Sequence[str], wanted: tuple[bool, ...], accumulate: bool) -> Any:
        return seeds[0], wanted[0], accumulate

    def backward(self, prepared: Any, kept: Any, memory: Memory) -> Arrays:
        dy, wanted, accumulate = prepared
        dx = self.step.layer.backward(tuple(dy) if kept[2] else dy, need_dx=wanted, accumulate=accumulate)
        if not wanted:
            return (None,)
        dx = self.checked("backward", dx)
        with _checks.blaming(self.step.label):
            _checks.same_shape("the result of backward", dx.shape, kept[1], like="x")
        return (dx,)


class Chain:
    def __init__(self, wiring: Wiring, outputs: list[int], frozen: Frozen | None) -> None:
        self.wiring, self.outputs = wiring, outputs
        self.stages: list[CompiledStage | CustomStage] = []
        self.shared: set[int] = set()  # ports whose arrays a layer may keep, so the caller gets copies
        read_by_built_in = {port for step in wiring.steps if not step.custom for port in step.inputs}
        for custom, group in groupby(wiring.steps, key=lambda step: step.custom):
            steps = list(group)
            made = [step.output for step in steps]
            if custom:
                self.stages += [CustomStage(step, step.output in read_by_built_in) for step in steps]
                self.shared.update(made)
            else:
                later = {port for step in wiring.steps if step.output > made[-1] for port in step.inputs}
                inputs = list(dict.fromkeys(port for step in steps for port in step.inputs if port not in made))
                exits = [port for port in made if port in later or port in outputs]
                self.stages.append(CompiledStage(wiring, steps, inputs, exits, frozen))
                self.shared.update(later)
        self.logged: dict[int, Shape] = {}
        self.last_backward: Any = None  # the plans and shapes that it ran for

    def prepare(self, arrays: Arrays) -> tuple[ChainPass, Arrays]:
        with _checks.blaming(self.wiring.name):
            tuples.check_argument(arrays[0])
            _checks.real_array("x", arrays[0])
        self.stages[0].prepare(arrays)
        return ChainPass(self), arrays

    def walk(self, x: Any, run: Callable[[Any, Arrays], Arrays]) -> tuple[Arrays, dict[int, Any]]:
        """Has `run(stage, inputs)` run each stage. Returns the outputs, and the array at each port between stages."""
        ports = {0: x}
        for stage in self.stages:
            inputs = tuple(ports[port] for port in stage.inputs)
            if isinstance(stage, CustomStage):
                inputs = (_checks.real_array("x", inputs[0]),)
            ports.update(zip(stage.outputs, run(stage, inputs)))
        outputs = tuple(
            ports[port].copy(order="K") if port in self.shared or port in self.outputs[:index] else ports[port]
            for index, port in enumerate(self.outputs)
        )
        return outputs, ports


class ChainPass:
    """One forward through a chain; it offers what a CompiledPlan does."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._plans: list[Any] = []
        self.shapes: dict[int, Shape] = {}

    @property
    def pipeline_fwd(self) -> Pipeline:
        return Pipeline(primitive for plan in self._plans for primitive in plan.pipeline_fwd)

    @property
    def pipeline_bwd(self) -> Pipeline:
        planned = [plan for plan in reversed(self._plans) if not (self.need_reset_bwd or plan.need_reset_bwd)]
        return Pipeline(primitive for plan in planned for primitive in plan.pipeline_bwd)

    @property
    def need_reset_bwd(self) -> bool:
        return self._chain.last_backward != (self._plans, self.shapes)

    def forward(self, arrays: Arrays, memory: Memory) -> tuple[Arrays, Any]:
        chain, kept = self._chain, []

        def run(stage: Any, inputs: Arrays) -> Arrays:
            plan, inputs = stage.prepare(inputs)
            outputs, needed = plan.forward(inputs, memory)
            self._plans.append(plan)
            self.shapes.update(plan.shapes)
            kept.append(needed)
            return outputs

        # A late stage may reject its input after an early one has updated its statistics.
        before = [(array, array.copy()) for _, layer in chain.wiring.members for array in layer._running_state()]
        try:
            outputs, ports = chain.walk(arrays[0], run)
        except BaseException:
            for array, copy in before:
                array[...] = copy
            raise
        self.shapes.update((port, np.shape(array)) for port, array in ports.items())
        self._results = [(output.shape, _checks.compute_dtype([output])) for output in outputs]
        if self.shapes != chain.logged:
            chain.logged = self.shapes
            log_sizes(chain.wiring, {port: self.shapes[port] for port in (0, chain.outputs[0])})
        return outputs, kept

    def is_current(self, kept: Any) -> bool:
        return all(plan.is_current(needed) for plan, needed in zip(self._plans, kept))

    def prepare_backward(self, seeds: Arrays, names: Sequence[str], wanted: tuple[bool, ...], accumulate: bool) -> Any:
        return clean_seeds(seeds, names, self._results), wanted[0], accumulate

    def backward(self, prepared: Any, kept: Any, memory: Memory) -> Arrays:
        seeds, need_dx, accumulate = prepared
        stages, wanted = self._chain.stages, {0} if need_dx else set()
        for stage in stages:
            if any(p.requires_grad for p in stage.parameters) or wanted.intersection(stage.inputs):
                wanted.update(stage.outputs)
        sums: dict[int, np.ndarray] = {}

        def add(ports: Sequence[int], gradients: Arrays) -> None:
            for port, gradient in zip(ports, gradients):
                if gradient is not None and port in wanted:
                    sums[port] = sums[port] + gradient if port in sums else gradient

        add(self._chain.outputs, seeds)
        for stage, plan, needed in reversed(list(zip(stages, self._plans, kept))):
            given = tuple(sums.pop(port, None) for port in stage.outputs)
            if any(gradient is not None for gradient in given):
                wants = tuple(port in wanted for port in stage.inputs)
                prepared = plan.prepare_backward(given, ["dy"] * len(given), wants, accumulate)
                add(stage.inputs, plan.backward(prepared, needed, memory))
            elif not accumulate:
                for parameter in stage.parameters:
                    parameter.grad = None
        self._chain.last_backward = self._plans, self.shapes
        return (np.array(sums[0]) if 0 in sums else None,)  # a copy: a NumPy layer may hand back what it was given
