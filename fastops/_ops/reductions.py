"""Reductions beyond the plain sum."""

from collections.abc import Sequence
from math import inf, prod

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import ANY, FLOAT
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, shapes, sums
from fastops._ops.lowering import Lowering
from fastops._plan import moves, reduce
from fastops._plan.buffer import Buffer
from fastops._support import checks, symbolic
from fastops._support.arrays import BOOL, FLOAT32, FLOAT64, INT64, Shape


class Extreme(sums.Reduction):
    """The largest or smallest value. Where several are equal they share the gradient."""

    def infer(self, x: Value, *, axes: Shape, shape: Shape) -> Value:
        if symbolic.is_empty(x.shape[axis] for axis in axes):
            raise ValueError(f"there is no {self.name} over axes {axes} of the empty shape {x.shape}")
        return Value(shape, x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        chosen = ew.equal(node.inputs[0], self.with_all_axes(node, node.outputs[0]))
        ties = sums.sum_over(ew.cast(chosen, dy.dtype), node.attributes["axes"], keepdims=True)
        share = ew.divide(self.with_all_axes(node, dy), ties)
        return [ew.where(chosen, share, 0)]


class Total(Op):
    """`scale` times the sum of all elements, as one float64, for a loss."""

    name = "total"
    inputs = dict(x=FLOAT)
    attributes = dict(scale=schema.real)

    def infer(self, x: Value, *, scale: float) -> Value:
        return Value((), FLOAT64)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        x = node.inputs[0]
        return [sums.broadcast(ew.cast(ew.multiply(dy, node.attributes["scale"]), x.dtype), x.shape)]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        return reduce.sum_in_double(b, [moves.dense(b, x, x.order)], False, node.attributes["scale"])


class PlaceOfExtreme(Op):
    """Where along an axis the first extreme, or the first NaN, is."""

    inputs = dict(x=ANY)
    attributes = dict(axis=checks.integer, keepdims=checks.flag)
    has_lowering = False

    def __init__(self, extreme: Extreme) -> None:
        super().__init__(f"arg{extreme.name}")
        self.extreme = extreme

    def __call__(self, x: Value, axis: int, keepdims: bool) -> Value:
        return self.node(x, axis=checks.axis(axis, x.shape), keepdims=keepdims)

    def infer(self, x: Value, *, axis: int, keepdims: bool) -> Value:
        shape = sums.reduced_shape(x.shape, (axis,), keepdims)
        return Value(self.extreme.infer(x, axes=(axis,), shape=shape).shape, INT64)

    def decompose(self, x: Value, *, axis: int, keepdims: bool) -> Value:
        length = x.shape[axis]
        chosen = ew.equal(x, self.extreme(x, (axis,), True))
        if x.dtype.kind == "f":
            chosen = ew.where(ew.equal(x, x), chosen, 1)
        dtype = FLOAT32 if x.dtype in (FLOAT32, BOOL) and length < 2**24 else FLOAT64  # one that holds every place
        places = shapes.reshape(ew.cast(indexing.places(length), dtype), (length, *[1] * (x.ndim - axis - 1)))
        return ew.cast(MIN(ew.where(chosen, places, length), (axis,), keepdims), INT64)


MAX, MIN, total = Extreme("max"), Extreme("min"), Total()
argmax, argmin = PlaceOfExtreme(MAX), PlaceOfExtreme(MIN)


def mean(x: Value, axes: Shape, keepdims: bool, ddof: float = 0) -> Value:
    count = symbolic.maximum(prod(x.shape[axis] for axis in axes) - ddof, 0)
    return ew.divide(sums.sum_over(x, axes, keepdims), count)


def variance(x: Value, axes: Shape, keepdims: bool, ddof: float) -> Value:
    return mean(ew.square(ew.subtract(x, mean(x, axes, True))), axes, keepdims, ddof)


def standardised(x: Value, axes: Shape, eps: float, centred: bool = True) -> Value:
    x = ew.subtract(x, mean(x, axes, True)) if centred else x
    return ew.divide(x, ew.sqrt(ew.add(mean(ew.square(x), axes, True), eps)))


def for_channels(vector: Value, x: Value) -> Value:
    """Shaped to broadcast along axis 1 of x."""
    return shapes.reshape(vector, (vector.size, *[1] * (x.ndim - 2)))


def norm(x: Value, axes: Shape, keepdims: bool) -> Value:
    return ew.root(sums.sum_over(ew.square(x), axes, keepdims))


def logsumexp(x: Value, axes: Shape, keepdims: bool) -> Value:
    if symbolic.is_empty(x.shape):
        return ew.log(sums.sum_over(x, axes, keepdims))
    top = ew.detach.node(MAX(x, axes, True))
    top = ew.where(ew.less(ew.absolute(top), inf), top, 0)
    rest = ew.log(sums.sum_over(ew.exp(ew.subtract(x, top)), axes, keepdims))
    return ew.add(rest, shapes.reshape(top, rest.shape))
