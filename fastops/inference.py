"""Frozen models for serving."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastops._core import native
from fastops._plan.pipeline import Pipeline
from fastops._plan.stored import StandIn, StoredWeights
from fastops._run.arguments import Arrays, StaticArguments
from fastops._run.calls import CALLS, TracedCalls, tap_keys
from fastops._run.stage import Stage, Stages
from fastops._support import checks, symbolic
from fastops._support.arrays import FLOAT32, Prepared
from fastops._support.symbolic import even_block
from fastops._trace.tracer import Frozen
from fastops.layers.base import Layer
from fastops.layers.snapshot import evaluate_unregistered, held, snapshot
from fastops.parameter import Parameter

PRECISIONS = None, "float32", "bfloat16", "int8"
LARGEST_VALUE = 16 << 20  # bytes; a batch that would have a larger array between two layers is run in parts


def freeze(model: Layer, *, winograd: bool = True, precision: str | None = None) -> "Predictor":
    """A snapshot of `model` for inference, always with eval behaviour. It takes the model's arguments, and `taps`.

    Batch norm is folded into the weights, which are packed once. With `winograd`, 3x3 convolutions take
    Winograd's form where that is faster; it rounds a little more (docs/serving.md). `precision`, "int8" or "bfloat16",
    allows products and convolutions to round their operands where that is faster (docs/precision.md). By default only a
    quantised file's products do, and with "float32" not even those.
    """
    if not isinstance(model, Layer) or model._input_count != 1:
        raise TypeError(f"freeze: model must be a Module, or a Layer with one input; got {type(model).__name__}")
    with checks.blaming("freeze"):
        winograd = checks.flag("winograd", winograd)
        precision = checks.choice("precision", precision, PRECISIONS)
    parameters = [thing for _, thing in held(model) if isinstance(thing, Parameter)]
    known: dict[int, Any] = {id(p._storage): None for p in parameters}  # so deepcopy leaves the gradients out
    known.update((id(p._data), p._data) for p in parameters)  # and the data to the constructor, which copies it
    return take_over(snapshot(model, known), winograd, precision)


def take_over(model: Layer, winograd: bool = True, precision: str | None = None) -> "Predictor":
    """As `freeze`, for a model that nothing else will use."""
    if precision in (None, "int8"):
        for layer in [thing for _, thing in held(model) if isinstance(thing, Layer)]:
            layer._hold_integers()
    if precision == "int8":
        _store_weights(model)
    return Predictor(model.eval(), winograd, precision)


class Predictor:
    """Takes any batch and image size, from many threads at once, and pickles."""

    def __init__(self, model: Layer, winograd: bool, precision: str | None = None) -> None:
        """The model becomes its own."""
        evaluate_unregistered(model)
        prepared: Prepared = {}
        plain_arrays = frozenset(id(thing) for _, thing in held(model) if type(thing) is np.ndarray)
        self._model = model
        self._frozen = Frozen(
            dict.fromkeys(map(id, model._live_state().values()), prepared), winograd, precision, plain_arrays
        )
        self._stages = Stages(model.name, False, self._frozen, LARGEST_VALUE)
        self._workspace = native.Workspace(16 * LARGEST_VALUE)
        self._last_stage: Stage | None = None

    @property
    def pipeline(self) -> Pipeline:
        """The primitives of the last call; where that ran in parts, as they would be for the whole batch."""
        return self._last_stage.program.primitives if self._last_stage else Pipeline()

    def __call__(self, /, *args: Any, taps: Sequence[str] | None = None, **kwargs: Any) -> Any:
        """The output or, with `taps`, the output and a dict of those children's outputs."""
        model = self._model
        if (kwargs or len(args) != 1) and not model._is_module:
            args, kwargs = _one_input(*args, **kwargs), {}
        if isinstance(calls := CALLS.get(), TracedCalls):
            with calls.tracer.serving(self._frozen):
                if model._is_custom:
                    return model._enter_as_child(calls, *args)
                return model._dispatch_call(args, kwargs, taps)
        keys = () if taps is None else tap_keys(taps)
        stage, arrays = model._plan_call(self._stages, keys, args, kwargs)
        if stage.is_probe:
            run = partial(Stage.forward, saved=None, workspace=self._workspace)
            stage, outputs, _ = model._run_probing(stage, self._stages, keys, arrays, run)
        elif stage.runs_in_parts:
            outputs = self._run_in_parts(keys, stage, arrays)
        else:
            outputs = stage.forward(arrays, None, self._workspace)
        self._last_stage = stage
        return stage.results.pack(outputs, taps is not None)

    def _round_weights(self, examples: Arrays) -> None:
        """It finds out which of them become integers by planning a call."""
        arrays = self._model._live_state().values()
        if any(isinstance(x, StandIn) and not x.stored.whole_pieces() for x in arrays):
            self(*examples)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self._model, self._frozen.winograd, self._frozen.precision)

    def _run_in_parts(self, taps: tuple[str, ...], stage: Stage, arrays: Arrays) -> Arrays:
        if stage.guards and not stage.guards.is_steady():
            return stage.forward(arrays, None, self._workspace)
        batched = [value is not None and value.ndim > 0 for value in stage.graph.inputs]
        samples = len(arrays[batched.index(True)])
        largest = symbolic.at(stage.program.words)(stage.batched_bytes)
        size = even_block(samples, samples * LARGEST_VALUE // largest)  # the bits depend on it
        parts = []
        for start in range(0, samples, size):
            part = tuple(x[start : start + size] if rows else x for x, rows in zip(arrays, batched))
            parts.append((start, self._plan_part(stage.static, taps, part), part))
        if len(parts) == 1 or any(
            plan is None or plan.is_probe or plan.outline != stage.outline for _, plan, _ in parts
        ):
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

    def _plan_part(self, static: StaticArguments | None, taps: tuple[str, ...], arrays: Arrays) -> Stage | None:
        try:
            return self._model._plan_stage(self._stages, taps, arrays, static)
        except Exception:  # the forward was written for the whole batch's size
            return None


def _store_weights(model: Layer) -> None:
    """Lets matrices, tables and filters give up their floats, but for those that NumPy layers read."""
    layers = [layer for _, layer in model._walk()]
    read = {
        thing for layer in layers if layer._is_custom for _, thing in layer._reachable() if isinstance(thing, Parameter)
    }
    for p in {p for layer in layers for p in layer._own_parameters().values()} - read:
        if p.dtype == FLOAT32 and sum(size > 1 for size in p.shape) > 1 and not isinstance(p._data, StandIn):
            p._hold(StandIn.of(StoredWeights(p.shape, p._data, {})))


def _one_input(x: Any) -> Arrays:
    return (x,)


_one_input.__qualname__ = "predict"
