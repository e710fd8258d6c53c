"""In-place operators. `x += y` makes a new value, so NumPy would differ wherever the old one is read again."""

from __future__ import annotations

from math import prod

import numpy as np

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import shapes, sums
from fastops._support import symbolic


class Memory:
    """What a value and its views would share in NumPy, and which of its elements have been overwritten."""

    def __init__(self, whole: Value, owner: str = "") -> None:
        self.whole, self.owner = whole, owner  # the second names memory that outlives the call, as a Parameter's does
        self.lines: list[str] = []  # of the writes
        self._elements: np.ndarray | None = None  # numbered
        self._writer: np.ndarray | None = None  # for each, its place in `lines` or -1; None if the last wrote all

    def overwrite(self, view: Value, line: str) -> None:
        self.lines.append(line)
        if view is self.whole:
            self._writer = None
            return
        if self._writer is None:
            self._writer = np.full(prod(_example(self.whole)), -1, np.int32)
        self._writer[self._elements_of(view)] = len(self.lines) - 1

    def last_write(self, view: Value) -> str | None:
        """The line that has overwritten any of a view's elements."""
        writer = len(self.lines) - 1 if self._writer is None else self._writer[self._elements_of(view)].max(initial=-1)
        return None if writer < 0 else self.lines[writer]

    def _elements_of(self, view: Value) -> np.ndarray:
        if self._elements is None:
            self._elements = np.arange(prod(shape := _example(self.whole))).reshape(shape)
        node = None if view is self.whole else current().producers.get(view)
        if node is None or node.op not in (shapes.reshape, shapes.view, shapes.transpose, sums.broadcast):
            return self._elements
        source = self._elements_of(node.inputs[0])
        if source.shape != _example(node.inputs[0]):  # it comes of a view that is not followed, such as a diagonal
            return self._elements
        if node.op is shapes.view:
            axis, start, count, step = (_number(node.attributes[n]) for n in ("axis", "start", "count", "step"))
            return source.take(start + step * np.arange(count), axis)
        if node.op is shapes.transpose:
            return source.transpose(node.attributes["axes"])
        return source.reshape(_example(view)) if node.op is shapes.reshape else np.broadcast_to(source, _example(view))


def _example(value: Value) -> tuple[int, ...]:
    return tuple(map(_number, value.shape))


def _number(size: int) -> int:
    """Whether views overlap may follow their sizes, so a plan fixes those. An export checks its example."""
    return symbolic.example(size) if current().for_file else int(size)
