"""NumPy's functions that make arrays, when `like=` is a traced value. Their sizes may then be symbolic."""

from math import ceil
from typing import Any

import numpy as np

from fastops._ops import indexing
from fastops._support import checks, symbolic
from fastops._trace import arithmetic, rearranging
from fastops._trace.traced import Traced, active, implements, lift, operand


def _dtype(given: Any) -> np.dtype:
    """As for any constant, floats that nobody has asked for take the trace's dtype."""
    return active().dtype if given is None or given is float else np.dtype(given)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Traced:
    fill = lift(fill_value)
    return rearranging.full_like(fill, fill_value, fill.dtype if dtype is None else _dtype(dtype), shape=shape)


@implements(np.ones)
def ones(shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Traced:
    return full(shape, 1, _dtype(dtype))


@implements(np.zeros, np.empty)
def zeros(shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Traced:
    # NumPy has read the shape before it looks at `like`.
    symbolic.unfix(shape if isinstance(shape, (tuple, list)) else [shape])
    return full(shape, 0, _dtype(dtype))


@implements(np.arange)
def arange(start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None) -> Traced:
    start, stop = (0, start) if stop is None else (start, stop)
    numbers = [x.item() if isinstance(x, np.generic) else x for x in (start, stop, 1 if step is None else step)]
    if not all(isinstance(x, (int, float)) for x in numbers):
        raise TypeError("its start, stop and step must be numbers or sizes; add a traced start to the result instead")
    (start, stop, step), is_whole = numbers, not any(isinstance(x, float) for x in numbers)
    if symbolic.same(step, 0):
        raise ValueError("step must not be 0")
    count = -((start - stop) // step) if is_whole else ceil((stop - start) / step)
    places: Any = Traced(indexing.places(checks.size("the count", symbolic.maximum(count, 0))))
    places = places if is_whole else places.astype(np.float64)
    places = places if symbolic.same(step, 1) else places * step
    places = places if symbolic.same(start, 0) else places + start
    return places if is_whole and dtype is None else arithmetic.astype(places, _dtype(dtype))


def offsets(rows: Any, columns: Any) -> Any:
    """How far right of the diagonal each element lies."""
    down, across = (arange(checks.size("a size", size)) for size in (rows, rows if columns is None else columns))
    return np.subtract(across, down[:, None])


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: str = "C", *, device: Any = None) -> Traced:
    return arithmetic.astype(offsets(N, M) == k, _dtype(dtype))


@implements(np.identity)
def identity(n: Any, dtype: Any = None) -> Traced:
    return eye(n, dtype=dtype)


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Traced:
    return arithmetic.astype(offsets(N, M) <= k, _dtype(dtype))


@implements(np.array, np.asarray)
def array(object: Any, dtype: Any = None, *, copy: bool | None = None) -> Traced:
    return rearranging.copy(operand(object)) if dtype is None else arithmetic.astype(object, _dtype(dtype))
