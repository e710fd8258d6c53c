"""Tuples that NumPy layers make. They hold several results, which `np.asarray` would silently stack into one batch."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from fastops._support.arrays import Shape

# The name and the input of the NumPy layer whose forward this thread is in.
RUNNING: ContextVar[tuple[str, object] | None] = ContextVar("running NumPy layer", default=None)
ADVICE = "join them into one array, as with np.concatenate"


def forward_on_own(layer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A NumPy layer's forward on arguments that nobody else can change, which so need no copy."""
    running = RUNNING.set((layer.name, args[0] if args else kwargs.get("x")))
    try:
        return layer.forward(*args, **kwargs)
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


def check_argument(value: Any) -> None:
    """For a built-in layer. A caller's own tuple is a batch of rows, as `zip` makes them, even when it is passed on."""
    running = RUNNING.get()
    if running and value is not running[1] and holds_arrays(value):
        raise TypeError(f"it takes one array, but {running[0]} gave it {describe(value)}; {ADVICE}")
