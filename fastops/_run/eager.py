"""Runs Modules on real arrays, for debugging."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastops._run import arguments, randomness
from fastops._run.calls import CALLS, Calls
from fastops._run.model import Arrays, Model, Module
from fastops._run.randomness import MaskStream
from fastops._support import checks
from fastops._support.arrays import INT64
from fastops._trace.trace import ACTIVE, EAGER
from fastops._trace.traced import Traced


@contextmanager
def eager() -> Iterator[None]:
    """Inside the block a Module's `forward` runs on real arrays, for `print` and `breakpoint`. There is no backward."""
    token = CALLS.set(Eager())
    try:
        yield
    finally:
        CALLS.reset(token)


class Eager(Calls):
    def __init__(self) -> None:
        super().__init__()
        self.stream: MaskStream | None = None  # of the innermost Module
        self._nested = 0  # layers that are running

    def call(self, layer: Model, args: Arrays, kwargs: dict[str, Any], taps: Any) -> Any:
        if not self._nested and not any(each._is_module for _, each in layer._walk()):
            return layer._run_as_model(args, kwargs, taps)
        try:
            result = super().call(layer, args, kwargs, taps)
            return arguments.map_data(result, _own) if self._nested else result
        finally:
            if not self._nested:
                self.log.clear()
                layer._ran_eagerly()

    def run(self, layer: Model, args: Arrays, kwargs: dict[str, Any]) -> Any:
        self._nested += 1
        try:
            self.log.append((layer, result := layer._hand_call_to(self, *args, **kwargs)))
        finally:
            self._nested -= 1
        return result

    def child(self, layer: Model, x: Any) -> Any:
        if not layer._is_custom:
            return super().child(layer, x)
        self.log.append((layer, result := layer.forward(np.asarray(x))))
        return result

    def built_in(self, layer: Model, inputs: Sequence[Any]) -> Any:
        return layer._on_arrays(inputs)

    def module(self, module: Module, args: Arrays, kwargs: dict[str, Any]) -> Any:
        dtype = module._casts_to if self._nested > 1 else module.dtype

        def clean(x: Any) -> Any:
            if isinstance(x, float):
                return x
            array = checks.real_array("an argument", x)
            return _own(array, {"f": dtype or array.dtype, "b": array.dtype}.get(array.dtype.kind, INT64))

        with checks.blaming(module.name):
            args, kwargs = arguments.map_data((args, kwargs), clean)
        before, self.stream, token = self.stream, module._noise_stream(), EAGER.set(True)
        self.depth += 1
        try:
            return arguments.map_data(module._users_forward(*args, **kwargs), lambda y: _narrowed(y, dtype))
        finally:
            self.depth, self.stream = self.depth - 1, before
            EAGER.reset(token)


def noise_state() -> Traced | np.ndarray:
    """Of the stream that noise is drawn from here: in a trace, in a Module that runs eagerly, or outside both."""
    if (trace := ACTIVE.get()) is not None:
        return Traced(trace.noise_state())
    stream = getattr(CALLS.get(), "stream", None) or randomness.loose_noise()
    stream.refresh()
    return stream.state


def _own(x: Any, dtype: np.dtype | None = None) -> Any:
    """A copy, or a scalar: an in-place operator on a layer's argument or result reaches nothing else."""
    array = np.array(x, dtype)
    return array if array.ndim else array[()]


def _narrowed(y: Any, dtype: np.dtype | None) -> np.ndarray:
    """In NumPy a constant widens a value; in a trace it does not."""
    array = np.asarray(y)
    return array.astype(dtype or array.dtype) if array.dtype.kind == "f" else array
