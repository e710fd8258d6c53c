"""Frozen models for serving."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastops import _checks
from fastops._core import native
from fastops._plan.buffer import even_block
from fastops._plan.plan import remember
from fastops._run.chain import Chain, CustomStage, build_stage
from fastops._run.compiled import Arrays, CompiledStage, Frozen
from fastops._run.wiring import Wiring, tap_keys
from fastops.layers.base import Layer

LARGEST_VALUE = 16 << 20  # bytes; a batch that would have a larger array between two layers is run in parts
KEPT_TAP_SETS = 8


def freeze(model: Layer, *, winograd: bool = True) -> "Predictor":
    """A snapshot of `model` for inference, always with eval behaviour: `predict(x, *, taps=None)`.

    Batch norm is folded into the weights, which are packed once. With `winograd`, 3x3 convolutions take
    Winograd's form where that is faster; it rounds a little more (docs/serving.md).
    """
    if not isinstance(model, Layer) or model._input_count != 1:
        raise TypeError(f"freeze: model must be a Layer with one input, got {type(model).__name__}")
    with _checks.blaming("freeze"):
        winograd = _checks.flag("winograd", winograd)
    no_gradients: dict[int, Any] = {id(p._storage): None for p in model.parameters()}
    return Predictor(copy.deepcopy(model, no_gradients).eval(), winograd)


class Predictor:
    """Takes any batch and image size, from many threads at once, and pickles."""

    def __init__(self, snapshot: Layer, winograd: bool) -> None:
        self._model, self._frozen = snapshot, Frozen({}, winograd)
        self._wiring = Wiring(snapshot, as_custom=snapshot._is_custom)
        self._stages: dict[tuple[str, ...], Any] = {}
        self._workspace = native.Workspace(16 * LARGEST_VALUE)
        # A NumPy layer keeps state on itself, so each running call borrows a copy.
        self._idle_copies: dict[str, list[Layer]] = {step.path: [] for step in self._wiring.steps if step.custom}

    def __call__(self, x: ArrayLike, *, taps: Sequence[str] | None = None) -> Any:
        """The output or, with `taps`, the output and a dict of those children's outputs."""
        keys = () if taps is None else tap_keys(taps)
        stage = self._stages.get(keys)
        if stage is None:
            stage = build_stage(self._wiring, keys, self._frozen)
            remember(self._stages, keys, stage, KEPT_TAP_SETS)
        if isinstance(stage, Chain):
            outputs = stage.walk(stage.prepare((x,))[1][0], self._run)[0]
        else:
            outputs = self._run_compiled(stage, (x,))
        return outputs[0] if taps is None else (outputs[0], dict(zip(keys, outputs[1:])))

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self._model, self._frozen.winograd)

    def _run(self, stage: CompiledStage | CustomStage, arrays: Arrays) -> Arrays:
        if isinstance(stage, CompiledStage):
            return self._run_compiled(stage, arrays)
        idle = self._idle_copies[stage.step.path]
        try:
            layer = idle.pop()
        except IndexError:
            layer = copy.deepcopy(dict(self._model._walk())[stage.step.path])
        y = stage.checked("forward", layer.forward(arrays[0])).copy(order="K")  # the next call may reuse its array
        idle.append(layer)
        return (y,)

    def _run_compiled(self, stage: CompiledStage, arrays: Arrays) -> Arrays:
        plan, arrays = stage.prepare(arrays)
        if plan.largest_value <= LARGEST_VALUE or not plan.treats_samples_apart or len(arrays[0]) == 1:
            return plan.program.run((None, *arrays), self._workspace)
        samples = len(arrays[0])
        part = even_block(
            samples, samples * LARGEST_VALUE // plan.largest_value
        )  # by shape alone, as the bits depend on it
        outputs = [np.empty(shape, dtype) for shape, dtype in plan.results]
        for start in range(0, samples, part):
            plan, inputs = stage.prepare(tuple(array[start : start + part] for array in arrays))
            for output, result in zip(outputs, plan.program.run((None, *inputs), self._workspace)):
                output[start : start + part] = result
        return tuple(outputs)
