"""Weights of an int8 predictor, which give up their floats once all of them have been quantised."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastops._support.arrays import Shape


class View(NamedTuple):
    """Where a filter of (taps, channels, columns) lies in a dense array. It counts elements."""

    offset: int
    shape: Shape
    strides: Shape

    def of(self, whole: np.ndarray) -> np.ndarray:
        size = whole.itemsize
        return np.ndarray(self.shape, whole.dtype, whole, self.offset * size, [s * size for s in self.strides])


class Quantised(NamedTuple):
    """A filter as `quantise_filter` leaves it. Pickles hold these, and the `View`s that name them."""

    panels: np.ndarray  # (panels, taps * words, panel)
    scales: np.ndarray  # (columns,), and then up to a whole vector
    sums: np.ndarray  # (taps, as many): of each tap's integers
    balance: np.ndarray | None = None  # (channels,): the weights were divided by these, so inputs are multiplied

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    def words(self, columns: int) -> np.ndarray:
        """(taps * words, columns), as int32."""
        return self.panels.view(np.int32).transpose(1, 0, 2).reshape(self.panels.shape[1], -1)[:, :columns]

    def floats(self, shape: Shape) -> np.ndarray:
        taps, channels, columns = shape
        integers = self.words(columns)[..., None].view(np.int8).transpose(0, 2, 1).reshape(taps, -1, columns)
        weights = integers[:, :channels] * self.scales[:columns]
        return weights if self.balance is None else weights * self.balance[:, None]


class StoredWeights:
    """Plans ask it for the floats or for quantised pieces. Several threads may do so at once."""

    def __init__(self, shape: Shape, exact: np.ndarray | None, pieces: dict[View, Quantised]) -> None:
        self.shape, self.pieces, self._exact = shape, pieces, exact
        self._pinned: np.ndarray | None = None  # the floats, once a plan reads them

    def floats(self) -> np.ndarray:
        """The original ones or, once those are gone, what the integers stand for."""
        for known in self._pinned, self._exact:
            if known is not None:
                return known
        restored = np.empty(self.shape, np.float32)
        for view, piece in self.pieces.copy().items():
            view.of(restored)[...] = piece.floats(view.shape)
        return restored

    def pin(self) -> np.ndarray:
        self._pinned = self.floats()
        return self._pinned

    def drop_unread_floats(self) -> None:
        """Call it when a plan is complete."""
        if self._exact is not None and self._pinned is None:
            covered = np.zeros(prod(self.shape), bool)
            for view in self.pieces.copy():
                view.of(covered)[...] = True
            if covered.all():
                self._exact = None

    def __reduce__(self) -> tuple[Any, ...]:
        exact = self._exact
        return StoredWeights, (self.shape, exact, self.pieces.copy() if exact is None else {})


class StandIn(np.ndarray):
    """Takes the place of a Parameter's array, so that graphs do not keep the floats alive. It has only its shape."""

    stored: StoredWeights

    @classmethod
    def of(cls, stored: StoredWeights) -> StandIn:
        stand_in = np.broadcast_to(np.float32(np.nan), stored.shape).view(cls)
        stand_in.stored = stored
        return stand_in


def is_dense(array: np.ndarray) -> bool:
    return array.flags.c_contiguous or isinstance(array, StandIn)


def contents(array: np.ndarray) -> np.ndarray:
    return array.stored.floats() if isinstance(array, StandIn) else array
