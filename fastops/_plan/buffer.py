"""Arrays whose addresses are not known yet."""

from __future__ import annotations

from math import prod
from operator import index
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._plan.stored import StoredWeights
from fastops._support.arrays import ArraySpec, Prepared, Shape, axis_order, check_size, dense_strides

INT32, SAMPLE_SCALE = np.dtype(np.int32), np.dtype([("scale", np.float32), ("zero", np.int32)])  # for int8 products
CHANNELS_LAST = (0, 2, 3, 1)

# Slots as native.Executable numbers them. In a model's programs the first input is the saved arena.
FIXED, TRANSIENT, FAULT, SIZES, FIRST_INPUT = range(5)
CURSOR = -1  # stands for a slot that a control primitive moves, until the program numbers those


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


class Storage:
    """A block of memory. Until its program is assembled a temporary has no slot."""

    __slots__ = ("array", "nbytes", "numbers", "offset", "prepared", "saved", "slot", "stored")

    def __init__(self, nbytes: int = 0, slot: int | None = None) -> None:
        self.nbytes, self.slot, self.offset = nbytes, slot, 0
        self.array: np.ndarray | None = None
        self.numbers: list[Any] = []  # of a table among the program's sizes
        self.prepared: Prepared | None = None  # only if the array never changes
        self.stored: StoredWeights | None = None  # it has no array until something reads the floats
        self.saved = False  # backward will read it

    def fix(self, array: np.ndarray) -> None:
        self.slot, self.offset, self.array = FIXED, native.address_of(array), array

    def contents(self) -> np.ndarray:
        """The array of a fixed storage."""
        if self.stored and self.array is None:
            self.fix(self.stored.pin())
        assert self.array is not None
        index(self.offset)  # a plan that reads it now serves no other array
        return self.array

    def span(self) -> tuple[int, int]:
        """The addresses of a fixed storage's lowest byte, and of the one after its highest."""
        array = self.array
        assert array is not None
        if array.flags.c_contiguous:
            return self.offset, self.offset + array.nbytes
        reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.offset + below, self.offset + above + array.itemsize


class Buffer(NamedTuple):
    """A strided view of a storage. Strides and offset count elements."""

    storage: Storage
    shape: Shape
    strides: Shape
    dtype: np.dtype
    offset: int = 0

    @classmethod
    def of(cls, array: np.ndarray | ArraySpec, storage: Storage) -> Buffer:
        shape, itemsize = array.shape, array.itemsize
        check_size(shape, itemsize)
        return cls(storage, shape, tuple([stride // itemsize for stride in array.strides]), array.dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def order(self) -> Shape:
        return axis_order(self.shape, self.strides)

    def is_dense(self, order: Shape | None = None) -> bool:
        """Whether the elements lie without gaps in this order, by default C's."""
        wanted = dense_strides(self.shape, order)
        if self.strides == wanted or 0 in self.shape:
            return True
        return all(a is b or size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted))

    def broadcast_to(self, shape: Shape) -> Buffer:
        strides = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides))
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *strides))

    def transpose(self, *axes: int) -> Buffer:
        storage, shape, strides, dtype, offset = self
        return Buffer(storage, tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]), dtype, offset)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Buffer:
        if count is self.shape[axis] and step == 1:
            return self
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return Buffer(self.storage, tuple(shape), tuple(strides), self.dtype, self.offset + start * self.strides[axis])

    def try_reshape(self, shape: Shape) -> Buffer | None:
        """The same elements in the same logical order, if strides can express that."""
        if self.is_dense():
            return Buffer(self.storage, shape, dense_strides(shape), self.dtype, self.offset)
        runs: list[tuple[int, int]] = []  # (elements, stride) of each stretch of axes that merge, slowest first
        for size, stride in zip(self.shape, self.strides):
            if size > 1:
                runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, step = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def reshape(self, *shape: int) -> Buffer:
        view = self.try_reshape(shape)
        assert view is not None
        return view
