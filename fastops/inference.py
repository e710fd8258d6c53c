"""Frozen models for serving."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastops._core import native
from fastops._plan.pipeline import Pipeline
from fastops._plan.stored import StandIn, StoredWeights
from fastops._run.arguments import Arrays, StaticArguments
from fastops._run.calls import CALLS, Cut, TracedCalls, tap_keys
from fastops._run.stage import Stage, Stages
from fastops._support import checks, symbolic
from fastops._support.arrays import FLOAT32, Prepared
from fastops._support.symbolic import even_block
from fastops._trace.tracer import Frozen
from fastops.layers.base import Layer
from fastops.layers.embedding import Embedding
from fastops.layers.relay import Relay, checked
from fastops.layers.runner import KeptNothing, Lean
from fastops.layers.snapshot import evaluate_unregistered, held, snapshot
from fastops.layers.tuples import forward_on_own
from fastops.parameter import Parameter

PRECISIONS = None, "bfloat16", "int8"
LARGEST_VALUE = 16 << 20  # bytes; a batch that would have a larger array between two layers is run in parts


def freeze(model: Layer, *, winograd: bool = True, precision: str | None = None) -> "Predictor":
    """A snapshot of `model` for inference, always with eval behaviour. It takes the model's arguments, and `taps`.

    Batch norm is folded into the weights, which are packed once. With `winograd`, 3x3 convolutions take
    Winograd's form where that is faster; it rounds a little more (docs/serving.md). `precision`, "int8" or "bfloat16",
    allows products and convolutions to round their operands where that is faster (docs/precision.md).
    """
    if not isinstance(model, Layer) or model._input_count != 1:
        raise TypeError(f"freeze: model must be a Module, or a Layer with one input; got {type(model).__name__}")
    with checks.blaming("freeze"):
        winograd = checks.flag("winograd", winograd)
        precision = checks.choice("precision", precision, PRECISIONS)
    parameters = [thing for _, thing in held(model) if isinstance(thing, Parameter)]
    known: dict[int, Any] = {id(p._storage): None for p in parameters}  # so deepcopy leaves the gradients out
    known.update((id(p._data), p._data) for p in parameters)  # and the data to the constructor, which copies it
    return Predictor(snapshot(model, known).eval(), winograd, precision)


class Predictor:
    """Takes any batch and image size, from many threads at once, and pickles."""

    def __init__(self, model: Layer, winograd: bool, precision: str | None = None) -> None:
        """The model becomes its own."""
        evaluate_unregistered(model)
        if precision == "int8":
            _store_weights(model)
        prepared: Prepared = {}
        plain_arrays = frozenset(id(thing) for _, thing in held(model) if type(thing) is np.ndarray)
        self._model = model
        self._frozen = Frozen(
            dict.fromkeys(map(id, model._live_state().values()), prepared), winograd, precision, plain_arrays
        )
        self._stages = Stages(model.name, False, self._frozen, LARGEST_VALUE)
        self._workspace = native.Workspace(16 * LARGEST_VALUE)
        # A NumPy layer keeps state on itself, so each running call borrows a copy.
        self._idle_copies: dict[str, list[Layer]] = {}
        self._runs_backward: set[str] = set()  # the NumPy layers whose forward calls a child's backward
        self._last_stages: Sequence[Stage] = ()

    @property
    def pipeline(self) -> Pipeline:
        """The primitives of the last call; where that ran in parts, as they would be for the whole batch."""
        return Pipeline(primitive for stage in self._last_stages for primitive in stage.program.primitives)

    def __call__(self, /, *args: Any, taps: Sequence[str] | None = None, **kwargs: Any) -> Any:
        """The output or, with `taps`, the output and a dict of those children's outputs."""
        model = self._model
        if (kwargs or len(args) != 1) and not model._is_module:
            args, kwargs = _one_input(*args, **kwargs), {}
        if isinstance(calls := CALLS.get(), TracedCalls):
            if model._is_custom:
                calls.admit(model, model.name)
            with calls.tracer.serving(self._frozen):
                return model._dispatch_call(args, kwargs, taps)
        keys = () if taps is None else tap_keys(taps)
        stage, arrays = model._plan_first_stage(self._stages, keys, args, kwargs)
        if stage.cut is None:
            self._last_stages = (stage,)
            if not stage.runs_in_parts:  # a small model notices every call on this path
                return stage.results.pack(stage.forward(arrays, None, self._workspace), taps is not None)
            return stage.results.pack(self._run_stage(keys, stage, arrays, 0), taps is not None)
        relay, next_stage = Relay(), partial(model._plan_stage, self._stages, keys, None)
        outputs = relay.run(stage, arrays, keys, next_stage, partial(self._run_stage, keys), self._run_layer)
        self._last_stages = relay.stages
        return relay.results.pack(outputs, taps is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self._model, self._frozen.winograd, self._frozen.precision)

    def _run_layer(self, cut: Cut, x: np.ndarray) -> np.ndarray:
        idle = self._idle_copies.setdefault(cut.path, [])
        try:
            layer: Any = idle.pop()
        except IndexError:
            layer = copy.deepcopy(cut.layer())
        lean, forward = cut.path not in self._runs_backward, partial(forward_on_own, layer, x)
        try:
            result = Lean(self._workspace).in_charge_of(forward) if lean else forward()
        except KeptNothing:
            if not lean:
                raise
            self._runs_backward.add(cut.path)
            return self._run_layer(cut, x)
        y = checked(cut, "forward", result).copy(order="K")  # the next call may reuse its array
        idle.append(layer)
        return y

    def _run_stage(self, taps: tuple[str, ...], stage: Stage, arrays: Arrays, number: int) -> Arrays:
        if not stage.runs_in_parts or (stage.guards and not stage.guards.is_steady()):
            return stage.forward(arrays, None, self._workspace)
        batched = [value is not None and value.ndim > 0 for value in stage.graph.inputs]
        samples = len(arrays[batched.index(True)])
        largest = symbolic.at(stage.program.words)(stage.batched_bytes)
        size = even_block(samples, samples * LARGEST_VALUE // largest)  # the bits depend on it
        parts = []
        for start in range(0, samples, size):
            part = tuple(x[start : start + size] if rows else x for x, rows in zip(arrays, batched))
            parts.append((start, self._plan_part(stage.static, taps, part, number), part))
        if len(parts) == 1 or any(plan is None or plan.outline != stage.outline for _, plan, _ in parts):
            return stage.forward(arrays, None, self._workspace)  # a forward may look at the batch's size
        outputs: list[Any] = [None] * len(stage.outputs)
        for start, plan, part in parts:
            assert plan is not None
            for index, y in enumerate(plan.forward(part, None, self._workspace)):
                if y is not None:
                    if outputs[index] is None:
                        outputs[index] = np.empty((samples, *y.shape[1:]), y.dtype)
                    outputs[index][start : start + size] = y
        return tuple(outputs)

    def _plan_part(
        self, static: StaticArguments | None, taps: tuple[str, ...], arrays: Arrays, number: int
    ) -> Stage | None:
        try:
            return self._model._plan_stage(self._stages, taps, static, arrays, number)
        except Exception:  # the forward was written for the whole batch's size
            return None


def _store_weights(model: Layer) -> None:
    """Lets matrices and filters give up their floats, but for those that are sure to be read as such."""
    layers = [layer for _, layer in model._walk()]
    read = {
        thing
        for layer in layers
        if layer._is_custom or isinstance(layer, Embedding)
        for _, thing in layer._reachable()
        if isinstance(thing, Parameter)
    }
    for p in {p for layer in layers for p in layer._own_parameters().values()} - read:
        if p.dtype == FLOAT32 and sum(size > 1 for size in p.shape) > 1 and not isinstance(p._data, StandIn):
            p._hold(StandIn.of(StoredWeights(p.shape, p._data, {})))


def _one_input(x: Any) -> Arrays:
    return (x,)


_one_input.__qualname__ = "predict"
