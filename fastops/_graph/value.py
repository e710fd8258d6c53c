"""What flows between a graph's nodes."""

from math import prod
from typing import NamedTuple

import numpy as np

from fastops._support.arrays import ArraySpec, Prepared, Shape, check_size


class Value:
    """An array of floats, integers or bools whose contents and strides are not known."""

    __slots__ = ("dtype", "ndim", "shape")

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        check_size(shape, dtype.itemsize)
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)

    @property
    def size(self) -> int:
        return prod(self.shape)


class Placed(NamedTuple):
    """A held array of which each call brings another. Any of these numbers may be symbolic."""

    address: int
    layout: ArraySpec
    checksum: int  # of a constant


class Held(NamedTuple):
    """The memory behind a value that no node makes and no caller passes: a parameter, a buffer or a constant."""

    array: np.ndarray
    prepared: Prepared | None  # only if the array never changes
    placed: Placed | None = None
