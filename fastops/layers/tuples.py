"""Tuples that NumPy layers make. They hold several results, which `np.asarray` would silently stack into one batch."""

from contextvars import ContextVar
from typing import Any

import numpy as np

from fastops._support.arrays import Shape

# The name and the input of the NumPy layer whose forward this thread is in.
RUNNING: ContextVar[tuple[str, object] | None] = ContextVar("running NumPy layer", default=None)
ADVICE = "join them into one array, as with np.concatenate"


def forward_on_own(layer: Any, x: np.ndarray) -> Any:
    """A NumPy layer's forward on an input that nobody else can change, which so needs no copy."""
    running = RUNNING.set((layer.name, x))
    try:
        return layer.forward(x)
    finally:
        RUNNING.reset(running)


def first_shape(value: Any) -> Shape:
    """A tuple has the sizes of its first array."""
    while isinstance(value, tuple) and value:
        value = value[0]
    if isinstance(value, dict):
        return first_shape(tuple(value.values()))
    try:
        return np.shape(value)
    except ValueError:  # a list of unequal arrays
        return (len(value),)


def holds_arrays(value: object) -> bool:
    return isinstance(value, tuple) and any(isinstance(item, tuple) or getattr(item, "ndim", 0) for item in value)


def describe(value: tuple[object, ...]) -> str:
    return f"a tuple of {len(value)} items, of shapes {', '.join(str(first_shape(item)) for item in value)}"


def check_result(value: Any, for_built_in: bool) -> None:
    """Equal arrays may be stacked only for a reader that can unpack them again."""
    if holds_arrays(value) and for_built_in:
        raise TypeError(f"it returned {describe(value)}, but a built-in layer comes next and takes one array; {ADVICE}")
    if holds_arrays(value) and len({first_shape(item) for item in value}) > 1:
        raise ValueError(f"it returned {describe(value)}, but in a container or a predictor it must {ADVICE}")


def check_argument(value: Any) -> None:
    """For a built-in layer. A caller's own tuple is a batch of rows, as `zip` makes them, even when it is passed on."""
    running = RUNNING.get()
    if running and value is not running[1] and holds_arrays(value):
        raise TypeError(f"it takes one array, but {running[0]} gave it {describe(value)}; {ADVICE}")
