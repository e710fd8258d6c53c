"""Gives users' own `forward` and `backward` the bookkeeping that built-in layers get from their runner."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from fastops._core import native
from fastops._plan.pipeline import Pipeline, Primitive
from fastops._run import randomness, tuples
from fastops._run.calls import CALLS
from fastops._run.model import Model, debug_logger
from fastops._run.runner import NO_FORWARD
from fastops._support import checks, clock

Method = Callable[..., Any]


class NumPyLayer(Model, Protocol):
    _custom_record: CustomRecord | None

    def size_info(self) -> str: ...
    def zero_grad(self) -> None: ...


class CustomRecord:
    """The last forward of a custom layer. It answers the questions that a runner does."""

    def __init__(self, name: str) -> None:
        self.gate, self._name = native.Gate(name), name
        self.why_not: str | None = NO_FORWARD
        self.last_shapes: Any = None
        self.ran_backward = False
        self.runs = 0
        self.checked_at = -1  # the clock when the dropout layers inside were last told apart

    def dismiss(self, reason: str) -> None:
        self.why_not = self.why_not or reason
        self.runs += 1

    def shapes(self, path: str) -> Any:
        return self.last_shapes

    def need_reset_bwd(self) -> bool:
        return not self.ran_backward

    def pipeline(self, path: str, direction: str) -> Pipeline:
        ran = self.ran_backward if direction == "pipeline_bwd" else self.last_shapes is not None
        return Pipeline([Primitive("numpy", self._name, 1, ("",))] * ran)


def _outermost(around: Callable[..., Any], method: Method, name: str) -> Method:
    """Only the layer's own class does the bookkeeping, not a base class that it reaches through super()."""

    @functools.wraps(method)
    def wrapper(layer: NumPyLayer, *args: Any, **kwargs: Any) -> Any:
        if getattr(type(layer), name) is not wrapper:
            return method(layer, *args, **kwargs)
        if (calls := CALLS.get()) is not None:
            calls.admit(layer)
        record = layer._custom_record or vars(layer).setdefault("_custom_record", CustomRecord(layer.name))
        with record.gate:
            return around(layer, record, functools.partial(method, layer), args, kwargs)

    return wrapper


def _forward(layer: NumPyLayer, record: CustomRecord, call: Method, args: Any, kwargs: Any) -> Any:
    if record.checked_at != (now := clock.now):
        randomness.separate(layer._mask_streams())
        record.checked_at = now
    is_outermost = tuples.RUNNING.get() is None  # then the caller may edit arrays that it keeps for backward
    if is_outermost:
        args, kwargs = _with_copies((args, kwargs))
    x = args[0] if args else kwargs.get("x")
    running = tuples.RUNNING.set((layer.name, x))
    try:
        result = call(*args, **kwargs)
    finally:
        tuples.RUNNING.reset(running)
    shapes = [tuples.first_shape(x), tuples.first_shape(result)]
    record.why_not, record.runs = None, record.runs + 1
    if shapes != record.last_shapes:
        record.last_shapes, record.ran_backward = shapes, False
        if logger := debug_logger():
            logger.debug("%s", layer.size_info())
    return _with_copies(result) if is_outermost else result


def _with_copies(thing: Any) -> Any:
    """Of the arrays in plain tuples, lists and dicts."""
    if isinstance(thing, np.ndarray):
        return thing.copy(order="K")
    if type(thing) in (tuple, list) and any(isinstance(part, (np.ndarray, tuple, dict)) for part in thing[:2]):
        return type(thing)(map(_with_copies, thing))
    if type(thing) is dict and any(isinstance(part, np.ndarray) for part in thing.values()):
        return {key: _with_copies(part) for key, part in thing.items()}
    return thing


def _backward(layer: NumPyLayer, record: CustomRecord, call: Method, args: Any, kwargs: Any) -> Any:
    if record.why_not:
        raise RuntimeError(f"{layer.name}: cannot run backward: {record.why_not}")
    if args and isinstance(args[0], np.ndarray):
        checks.same_shape(f"{layer.name}.backward: dy", args[0].shape, record.last_shapes[1])
    accumulate, before = kwargs.get("accumulate"), {p: p._grad for p in layer.parameters()}
    # The user's code need not know about frozen or unreached parameters.
    frozen = {
        p: grad.copy() if accumulate and grad is not None else None for p, grad in before.items() if not p.requires_grad
    }
    if not accumulate:
        layer.zero_grad()
    try:
        result = call(*args, **kwargs)
    except BaseException:
        for parameter, grad in before.items():
            parameter._grad = grad
        raise
    for parameter, grad in frozen.items():
        parameter.grad = grad
    record.why_not, record.runs, record.ran_backward = NO_FORWARD, record.runs + 1, True
    return result


def track(kind: type[NumPyLayer]) -> None:
    for name, around in ("forward", _forward), ("backward", _backward):
        setattr(kind, name, _outermost(around, getattr(kind, name), name))
