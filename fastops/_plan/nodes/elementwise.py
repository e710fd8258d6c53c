"""Nodes that treat every element alike."""

import numpy as np

from fastops._plan import activations, moves
from fastops._plan.activations import Activation
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder
from fastops._plan.gradients import Gradients
from fastops._plan.graph import Node, Value


class Cast(Node):
    def __init__(self, x: Value, dtype: np.dtype) -> None:
        super().__init__([x], x.shape)
        self.output.dtype = dtype

    def forward(self, b: Builder) -> Buffer:
        return moves.cast(b, self.inputs[0].buffer, self.output.dtype)

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        grads.give(self.inputs[0], dy)  # whoever needs the other dtype casts it


class Activate(Node):
    def __init__(self, x: Value, function: Activation) -> None:
        super().__init__([x], x.shape)
        self.function = function

    def fuse_into(self, producer: Node, value: Value, frozen: bool) -> bool:
        if not (self.function.fuses and producer.has_epilogue and not producer.activation):
            return False
        producer.activation, producer.activation_layers = self.function.kind, self.layers
        return True

    def forward(self, b: Builder) -> Buffer:
        return activations.apply(b, self.function, b.save(self.inputs[0].buffer))

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        grads.give(self.inputs[0], activations.apply(b, self.function, self.inputs[0].buffer, dy))


class Sum(Node):
    """An epilogue on its own: the second term is the residual."""

    has_epilogue = True

    def __init__(self, first: Value, second: Value) -> None:
        super().__init__([first], first.shape)
        self.residual = second

    def fuse_into(self, producer: Node, value: Value, frozen: bool) -> bool:
        if not producer.is_plain:
            return False
        producer.residual = self.residual if value is self.inputs[0] else self.inputs[0]
        return True

    def forward(self, b: Builder) -> Buffer:
        y = b.temp_like(self.inputs[0].buffer)
        moves.combine(b, moves.conform(b, self.inputs[0].buffer, y), y, **self.epilogue(b, y))
        return y

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        grads.give(self.inputs[0], dy)


class Dropout(Node):
    def __init__(self, x: Value, probability: float, stream: np.ndarray) -> None:
        super().__init__([x], x.shape)
        self.probability, self.stream = probability, stream

    def _mask(self, b: Builder, x: Buffer) -> Buffer:
        y = b.temp_like(self.inputs[0].buffer)
        b.emit_flat("dropout", y, 8, x=moves.conform(b, x, y), y=y, key=self.key, probability=self.probability)
        return y

    def forward(self, b: Builder) -> Buffer:
        self.key = b.save(b.temp((), self.stream.dtype))
        b.emit("dropout_key", self.output.dtype, state=b.fixed(self.stream), key=self.key)
        return self._mask(b, self.inputs[0].buffer)

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        grads.give(self.inputs[0], self._mask(b, dy))
