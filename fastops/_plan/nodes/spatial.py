"""Nodes over the pixels of feature maps: pooling and FSP."""

from fastops._plan import fsp, moves
from fastops._plan.buffer import CHANNELS_LAST, Buffer
from fastops._plan.builder import Builder
from fastops._plan.gradients import Gradients
from fastops._plan.graph import Node, Value
from fastops._plan.pool import Windows


class Pool(Node):
    def __init__(self, x: Value, windows: Windows, maximum: bool) -> None:
        super().__init__([x], (*x.shape[:2], len(windows.down), len(windows.across)))
        self.windows, self.maximum = windows, maximum
        self.places: Buffer | None = None

    def forward(self, b: Builder) -> Buffer:
        x = moves.dense(b, self.inputs[0].buffer, CHANNELS_LAST)
        if not self.maximum:
            return self.windows.average(b, x)
        y, places = self.windows.maximum(b, x, with_places=b.constants is None)
        self.places = places and b.save(places)
        return y

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        dy = moves.dense(b, dy, CHANNELS_LAST)
        grads.compute(self.inputs[0], CHANNELS_LAST, lambda dx, post: self.windows.grad(b, dy, self.places, dx, **post))


class Flow(Node):
    def __init__(self, x: Value, y: Value) -> None:
        super().__init__([x, y], fsp.result_shape(x.shape, y.shape))

    def forward(self, b: Builder) -> Buffer:
        return fsp.forward(b, *(b.save(value.buffer) for value in self.inputs))

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        x, y = self.inputs
        for value, other, dout in (x, y, dy), (y, x, dy.transpose(0, 2, 1)):
            if grads.wants(value):
                grads.give(value, fsp.grad(b, dout, value.buffer, other.buffer))
