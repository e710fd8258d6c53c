"""Weights that are held as int8: a quantised file's, and a predictor's, which give up their floats once quantised."""

from __future__ import annotations

from collections.abc import Collection
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from fastops._support.arrays import FLOAT32, Shape, aligned_empty

GROUP_STEPS = 8  # to which each tap's channels are padded, as in fastops/kernels/quantise.c


class View(NamedTuple):
    """Where a filter of (taps, channels, columns) lies in a dense array. It counts elements."""

    offset: int
    shape: Shape
    strides: Shape

    def plain(self) -> View:
        """The same elements always have the same plain view."""
        return self._replace(strides=tuple([stride * (size > 1) for size, stride in zip(self.shape, self.strides)]))

    def of(self, whole: np.ndarray) -> np.ndarray:
        size = whole.itemsize
        return np.ndarray(self.shape, whole.dtype, whole, self.offset * size, [s * size for s in self.strides])


class Quantised(NamedTuple):
    """A filter as `quantise_filter` leaves it. Pickles hold these, and the `View`s that name them."""

    panels: np.ndarray  # (panels, taps * words, panel)
    scales: np.ndarray  # (columns,), and then up to a whole vector
    sums: np.ndarray  # (taps, as many): of each tap's integers; it may be left empty until they are multiplied
    balance: np.ndarray | None = None  # (channels,): the weights were divided by these, so inputs are multiplied
    fits_int16: bool = True  # it is known that no four neighbours' products overflow, as CPUs without VNNI need

    @classmethod
    def of(
        cls, integers: np.ndarray, scales: np.ndarray, balance: np.ndarray | None = None, fits_int16: bool = False
    ) -> Quantised:
        """Takes int8 of (columns, taps, channels), as files hold them. Each column is then a panel."""
        if spare := -integers.shape[2] % GROUP_STEPS:
            integers = np.pad(integers, [(0, 0), (0, 0), (0, spare)])
        panels = np.ascontiguousarray(integers).reshape(len(scales), -1).view(np.int32)[..., None]
        return cls(panels, scales, np.empty((integers.shape[1], 0), np.int32), balance, fits_int16)

    def __deepcopy__(self, _: object) -> Quantised:
        return self

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if isinstance(part, np.ndarray))

    def integers(self, columns: int) -> np.ndarray:
        """(columns, taps, padded channels)."""
        rows = np.ascontiguousarray(self.panels.view(np.int32).transpose(0, 2, 1)).view(np.int8)
        return rows.reshape(-1, len(self.sums), rows.shape[2] // len(self.sums))[:columns]

    def restore(self, weights: np.ndarray) -> None:
        """Fills in (taps, channels, columns)."""
        _, channels, columns = weights.shape
        with np.errstate(all="ignore"):
            np.multiply(self.integers(columns)[..., :channels].transpose(1, 2, 0), self.scales[:columns], weights)
            if self.balance is not None:
                weights *= self.balance[:, None]


Pieces = dict[View, Quantised]


class StoredWeights:
    """Plans ask it for the floats or for quantised pieces. Several threads may do so at once."""

    def __init__(self, shape: Shape, exact: np.ndarray | None, pieces: Pieces) -> None:
        self.shape, self._exact = shape, exact
        self.pieces = {view.plain(): piece for view, piece in pieces.items()}
        self._pinned: np.ndarray | None = None  # the floats, once a plan reads them

    def floats(self) -> np.ndarray:
        """The original ones or, once those are gone, what the integers stand for."""
        for known in self._pinned, self._exact:
            if known is not None:
                return known
        restored = aligned_empty(self.shape, FLOAT32).view()
        for view, piece in self.pieces.copy().items():
            piece.restore(view.of(restored))
        return restored

    def whole_pieces(self) -> Pieces:
        """None at all, unless it has nothing but them."""
        return self.pieces.copy() if self._exact is None else {}

    def pin(self) -> np.ndarray:
        self._pinned = self.floats()
        return self._pinned

    def drop_unread_floats(self) -> None:
        """Call it when a plan is complete."""
        if self._exact is not None and self._pinned is None and cover(self.pieces.copy(), prod(self.shape)):
            self._exact = None

    def __reduce__(self) -> tuple[Any, ...]:
        exact = self._exact
        return StoredWeights, (self.shape, exact, self.pieces.copy() if exact is None else {})


def cover(views: Collection[View], size: int) -> bool:
    for view in views:  # mostly one is the whole array
        axes = sorted((stride, count) for count, stride in zip(view.shape, view.strides) if count > 1)
        if [*accumulate((count for _, count in axes), mul, initial=1)] == [*(stride for stride, _ in axes), size]:
            return True
    covered = np.zeros(size, bool)
    for view in views:
        view.of(covered)[...] = True
    return bool(covered.all())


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
