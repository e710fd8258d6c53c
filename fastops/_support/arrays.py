"""Shapes, dtypes, and arrays in aligned memory."""

from collections.abc import Hashable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._support.symbolic import cached, holds, maximum

Shape = tuple[int, ...]
Prepared = dict[Hashable, Any]  # what has been made, once, from arrays that never change
FLOAT32, FLOAT64, INT64, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64), np.dtype(bool)
LARGEST_BYTES = 2**56  # sums and small multiples of such sizes still fit the kernels' 64-bit indices


class ArraySpec(NamedTuple):
    """Stands for an argument in a plan for many sizes, and has those attributes of an array that planning reads."""

    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize


def check_size(shape: Shape, itemsize: int) -> None:
    count = prod(shape)
    if type(count) is int and 0 < count <= LARGEST_BYTES // itemsize:
        return
    if not holds(prod([maximum(size, 1) for size in shape]) * itemsize <= LARGEST_BYTES):
        raise ValueError(f"an array of shape {shape} is too large to index: the limit is 2**56 bytes")


@cached
def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """Strides without gaps; `order` lists the axes from slowest to fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= maximum(shape[axis], 1)
    return tuple(strides)


@cached
def axis_order(shape: Shape, strides: Shape) -> Shape:
    """The axes from slowest to fastest. Axes of one element, and broadcast ones, keep their places."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    check_size(shape, dtype.itemsize)
    return native.Layout(shape, dense_strides(shape), dtype).allocate()


def aligned_copy(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A view, because NumPy refuses to resize one: that would move memory which a plan points at."""
    copy = aligned_empty(array.shape, dtype)
    copy[...] = array
    return copy.view()
