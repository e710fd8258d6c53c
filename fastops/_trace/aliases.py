"""In-place operators and writes make new values, so NumPy would differ wherever an old one is read again."""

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
        self.writes: list[tuple[Value, str]] = []  # each view that has been overwritten, and the line that did it
        self.successors: dict[Value, Value] = {}  # for what writes have made of a value: that value
        self.pending: tuple[Value, Value, object] | None = None  # after `x[key] += y`: the sum, x and the key
        self._elements: np.ndarray | None = None  # numbered

    def last_write(self, view: Value, since: int) -> str | None:
        """The line that has overwritten any of a view's elements, from this place in `writes` on."""
        is_read = None
        for written, line in reversed(self.writes[since:]):
            if self._original(written) is self.whole:
                return line
            if is_read is None:
                is_read = np.zeros(prod(_example(self.whole)), bool)
                is_read[self._elements_of(view)] = True
            if is_read[self._elements_of(written)].any():
                return line
        return None

    def _original(self, value: Value) -> Value:
        return self.successors.get(value, value)

    def _elements_of(self, view: Value) -> np.ndarray:
        if self._elements is None:
            self._elements = np.arange(prod(shape := _example(self.whole))).reshape(shape)
        view = self._original(view)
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
