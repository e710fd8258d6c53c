"""Nodes that only rearrange elements."""

from collections.abc import Sequence

from fastops._plan import moves
from fastops._plan.buffer import CHANNELS_LAST, Buffer, Shape
from fastops._plan.builder import Builder
from fastops._plan.gradients import Gradients
from fastops._plan.graph import Node, Value


class Reshape(Node):
    def __init__(self, x: Value, shape: Shape) -> None:
        super().__init__([x], shape)

    def forward(self, b: Builder) -> Buffer:
        return moves.reshape(b, self.inputs[0].buffer, *self.output.shape)

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        grads.give(self.inputs[0], moves.reshape(b, dy, *self.inputs[0].shape))


class Join(Node):
    """Concatenates along axis 1."""

    def __init__(self, parts: Sequence[Value]) -> None:
        first = parts[0].shape
        super().__init__(parts, (first[0], sum(part.shape[1] for part in parts), *first[2:]))

    def _slices(self, whole: Buffer) -> list[tuple[Value, Buffer]]:
        slices, start = [], 0
        for part in self.inputs:
            slices.append((part, whole.slice(1, start, part.shape[1])))
            start += part.shape[1]
        return slices

    def forward(self, b: Builder) -> Buffer:
        y = b.temp(self.output.shape, self.output.dtype, CHANNELS_LAST if len(self.output.shape) == 4 else None)
        for part, target in self._slices(y):
            moves.copy(b, part.buffer, target)
        return y

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        for part, gradient in self._slices(dy):
            grads.give(part, gradient)
