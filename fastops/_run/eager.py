"""Runs Modules on real arrays, for debugging."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastops._run import arguments, randomness
from fastops._run.calls import CALLS, Calls
from fastops._run.randomness import MaskStream
from fastops._support import checks
from fastops._support.arrays import INT64
from fastops._trace.traced import Traced
from fastops._trace.tracer import ACTIVE, EAGER


@contextmanager
def eager() -> Iterator[None]:
    """Inside the block a Module's `forward` runs on real arrays, for `print` and `breakpoint`. There is no backward."""
    token = CALLS.set(EagerCalls())
    try:
        yield
    finally:
        CALLS.reset(token)


class EagerCalls(Calls):
    def __init__(self) -> None:
        super().__init__()
        self.stream: MaskStream | None = None  # of the innermost Module
        self.nested = 0  # layers that are running

    def enter(self, layer: object, args: Any, kwargs: dict[str, Any]) -> int:
        self.nested += 1
        return self.nested - 1

    def leave(self, outer: int) -> None:
        self.nested = outer

    def run_users_code(self, function: Callable[[], Any], dtype: np.dtype | None, stream: MaskStream | None) -> Any:
        before, self.stream, token = self.stream, stream, EAGER.set(True)
        self.depth += 1
        try:
            return arguments.map_data(function(), lambda y: _as_result(y, dtype))
        finally:
            self.depth, self.stream = self.depth - 1, before
            EAGER.reset(token)


def noise_state() -> Traced | np.ndarray:
    """The state that noise is drawn from here: in a trace, in a Module that runs eagerly, or outside both."""
    if (tracer := ACTIVE.get()) is not None:
        return Traced(tracer.noise_state())
    stream = getattr(CALLS.get(), "stream", None) or randomness.loose_noise()
    stream.refresh()
    return stream.state


def own_copy(x: Any, dtype: np.dtype | None = None) -> Any:
    """A copy, so that an in-place operator on a layer's argument or result reaches nothing else."""
    array = np.array(x, dtype)
    return array if array.ndim else array[()]


def eager_argument(x: Any, dtype: np.dtype | None) -> Any:
    """A copy of x in the dtype that a trace would give it."""
    if isinstance(x, float):
        return x
    if checks.is_sparse(x):
        return x.astype(dtype or x.dtype)
    array = checks.real_array("an argument", x)
    return own_copy(array, {"f": dtype or array.dtype, "b": array.dtype}.get(array.dtype.kind, INT64))


def _as_result(y: Any, dtype: np.dtype | None) -> np.ndarray:
    """In NumPy a constant widens a value; in a trace it does not."""
    array = np.asarray(y)
    return array.astype(dtype or array.dtype) if array.dtype.kind == "f" else array
