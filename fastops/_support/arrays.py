"""Shapes, dtypes, and arrays in aligned memory."""

from collections.abc import Hashable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from fastops._core import native

Shape = tuple[int, ...]
Prepared = dict[Hashable, Any]  # what has been made, once, from arrays that never change
FLOAT32, FLOAT64, INT64, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64), np.dtype(bool)
LARGEST_BYTES = 2**56  # sums and small multiples of such sizes still fit the kernels' 64-bit indices


def check_size(shape: Shape, itemsize: int) -> None:
    if (prod(shape) or prod(filter(None, shape))) * itemsize > LARGEST_BYTES:
        raise ValueError(f"an array of shape {shape} is too large to index: the limit is 2**56 bytes")


@lru_cache(1024)
def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """Strides without gaps; `order` lists the axes from slowest to fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    check_size(shape, dtype.itemsize)
    return native.Layout(shape, dense_strides(shape), dtype).allocate()


def aligned_copy(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A view, because NumPy refuses to resize one: that would move memory which a plan points at."""
    copy = aligned_empty(array.shape, dtype)
    copy[...] = array
    return copy.view()
