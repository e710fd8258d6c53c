"""Dropout and random numbers. Each use takes a key from a stream, and all else follows from that key."""

from collections.abc import Sequence
from math import pi

import numpy as np

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import INTEGER
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops.lowering import Lowering
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support import checks
from fastops._support.arrays import INT64, Shape


class NextKey(Op):
    """Takes a stream's state, and dropout's rate or None."""

    def infer(self, state: Value, rate: Value | None) -> Value:
        return Value((), INT64)

    def lower(self, b: Lowering, node: Node, state: Buffer, rate: Buffer | None) -> Buffer:
        key = b.output(node.outputs[0])
        b.emit("random_key", key.dtype, state=state, rate=rate, key=key)
        return key

    def writes(self, node: Node) -> Sequence[Value]:
        return node.inputs[:1]


class Dropout(Op):
    """The mask goes by places in memory, so the gradient is laid out `like` the result."""

    name = "dropout"
    layout_input = 3

    def __call__(self, x: Value, state: Value, rate: Value) -> Value:
        return self.node(x, NEXT_KEY(state, rate), rate, None)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [self.node(dy, *node.inputs[1:3], node.outputs[0])]

    def lower(self, b: Lowering, node: Node, x: Buffer, key: Buffer, rate: Buffer, like: Buffer | None) -> Buffer:
        y = b.output(node.outputs[0], (like or x).order)
        b.emit_flat("dropout", y, Target.RANDOM_CYCLES, x=moves.conform(b, x, y), y=y, key=key, rate=rate)
        return y


class Uniform(Op):
    """Noise in [0, 1). A file leaves the stream's state out, since a loaded model has its own."""

    name = "uniform"
    inputs = dict(state=INTEGER)
    attributes = dict(shape=schema.shape, dtype=checks.float_dtype)

    def __call__(self, state: Value, shape: Shape, dtype: np.dtype) -> Value:
        return self.node(NEXT_KEY(state, None), shape=shape, dtype=dtype)

    def infer(self, key: Value, *, shape: Shape, dtype: np.dtype) -> Value:
        return Value(shape, dtype)

    def lower(self, b: Lowering, node: Node, key: Buffer) -> Buffer:
        y = b.output(node.outputs[0])
        b.emit_flat("uniform", y, Target.RANDOM_CYCLES, y=y, key=key)
        return y

    def as_stored(self, node: Node) -> Node:
        return node._replace(inputs=())


NEXT_KEY, dropout, uniform = NextKey(), Dropout(), Uniform()


def uniform_like(x: Value, state: Value) -> Value:
    return uniform(state, x.shape, x.dtype)


def normal_like(x: Value, state: Value) -> Value:
    """By Box and Muller's transform."""
    first, second = uniform_like(x, state), uniform_like(x, state)
    radius = ew.sqrt(ew.multiply(ew.log(ew.subtract(1, first)), -2))
    return ew.multiply(radius, ew.cos(ew.multiply(second, 2 * pi)))
