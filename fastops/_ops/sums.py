"""Broadcasting and summing, of which each is the other's gradient."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import ANY
from fastops._graph.value import Value
from fastops._ops.lowering import Lowering
from fastops._ops.shapes import inverse, reshape
from fastops._plan import reduce
from fastops._plan.buffer import Buffer
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape


def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(not shape or symbolic.same(shape, shapes[0]) for shape in shapes[1:]):
        return shapes[0]
    sizes = [symbolic.broadcast(axis) for axis in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(size is None for size in sizes):
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(reversed(sizes))


def with_ones(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


class Broadcast(Op):
    name = "broadcast"
    inputs = dict(x=ANY)
    attributes = dict(shape=schema.shape)

    def __call__(self, x: Value, shape: Shape) -> Value:
        return x if symbolic.same(x.shape, shape) else self.node(x, shape=shape)

    def infer(self, x: Value, *, shape: Shape) -> Value:
        sizes = zip_longest(reversed(x.shape), reversed(shape), fillvalue=1)
        if x.ndim > len(shape) or not all(
            old is new or symbolic.holds((old == 1) | (old == new)) for old, new in sizes
        ):
            raise ValueError(f"shape {x.shape} does not broadcast to {shape}")
        return Value(shape, x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [sum_to(dy, node.inputs[0].shape)]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        return x.broadcast_to(node.outputs[0].shape)

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.inputs[0].ndim == node.outputs[0].ndim


class Reduction(Op):
    """Over `axes`. Its node has the result's `shape`: the other axes, and any axes of one element between them."""

    inputs = dict(x=ANY)
    attributes = dict(axes=schema.axes, keepdims=checks.flag)

    def __call__(self, x: Value, axes: Shape | int | None, keepdims: bool = False) -> Value:
        axes = tuple(sorted(checks.axes(axes, x.shape)))
        shape = reduced_shape(x.shape, axes, keepdims)
        return (
            reshape(x, shape)
            if all(symbolic.same(x.shape[axis], 1) for axis in axes)
            else self.node(x, axes=axes, shape=shape)
        )

    def infer(self, x: Value, *, axes: Shape, shape: Shape) -> Value:
        return Value(shape, x.dtype)

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        axes, value = node.attributes["axes"], node.outputs[0]
        kept = [axis for axis in x.order if axis not in axes and x.shape[axis] != 1]
        places = [axis for axis, size in enumerate(value.shape) if size != 1]
        ones = [axis for axis, size in enumerate(value.shape) if size == 1]
        y = b.output(value, (*ones, *(places[rank] for rank in inverse(inverse(kept)))))  # the order of `kept`
        reduce.over_axes(b, self.name, x, axes, y)
        return y

    def as_stored(self, node: Node) -> Node:
        keepdims = node.outputs[0].ndim == node.inputs[0].ndim
        return node._replace(attributes=dict(axes=node.attributes["axes"], keepdims=keepdims))

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return 0 not in node.attributes["axes"]

    @staticmethod
    def with_all_axes(node: Node, y: Value) -> Value:
        """Something like the result, shaped to broadcast against the input."""
        return y if not y.shape else reshape(y, with_ones(node.inputs[0].shape, node.attributes["axes"]))


class Sum(Reduction):
    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [broadcast(self.with_all_axes(node, dy), node.inputs[0].shape)]


broadcast, sum_over = Broadcast(), Sum("sum")


def filled(shape: Shape, number: float, dtype: np.dtype) -> Value:
    return broadcast(current().number(number, dtype), shape)


def zeros_like(x: Value) -> Value:
    return filled(x.shape, 0, x.dtype)


def or_zeros(gradients: Iterable[Value | None], values: Iterable[Value]) -> list[Value]:
    """The gradient of each value, with zeros where it has none."""
    return [dx or zeros_like(x) for dx, x in zip(gradients, values)]


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return with_ones(shape, axes) if keepdims else tuple(n for axis, n in enumerate(shape) if axis not in axes)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undoes a broadcast from `shape`."""
    if symbolic.same(x.shape, shape):
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(x.shape) if not symbolic.same(size, padded[axis]))
    return sum_over.node(x, axes=axes, shape=shape) if axes else reshape(x, shape)
