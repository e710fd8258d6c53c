"""Normalisations along one axis: softmax, layer norm and local response norm."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, no_second_derivative
from fastops._graph.schema import FLOAT, INTERNAL
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops.lowering import Lowering
from fastops._ops.reductions import standardised
from fastops._ops.shapes import arrange, pad, view
from fastops._ops.sums import sum_over
from fastops._plan import moves, reduce
from fastops._plan.buffer import Buffer, channels_last
from fastops._plan.pipeline import dimensions
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._support.symbolic import best, ceil_div, even_block, maximum, minimum, round_up, settled


def _cycles(b: Lowering, x: Buffer, columns: int, vector_cycles: float) -> float:
    return (
        x.size // maximum(columns, 1) * (Target.ROW_CYCLES + ceil_div(columns, b.table(x.dtype).lanes) * vector_cycles)
    )


def _emit(
    b: Lowering, kernel: str, like: Buffer, columns: int, vector_cycles: float, block: int = 0, /, **arguments: Any
) -> None:
    """For a kernel that takes `like` as a dense matrix with so many columns."""
    rows, cycles = like.size // maximum(columns, 1), _cycles(b, like, columns, vector_cycles)
    block = block or b.block(rows, cycles)
    arguments.update(rows=rows, columns=columns, block=block, detail=dimensions(rows, columns))
    b.emit(kernel, like.dtype, ceil_div(rows, block), cycles, **arguments)


def _together(b: Lowering, x: Buffer, columns: int) -> int:
    """Short rows that take each pass in turn."""
    return maximum(1, minimum(Target.CHUNK_BYTES // maximum(columns * x.dtype.itemsize, 1), b.table(x.dtype).lanes))


def _softmax_order(b: Lowering, x: Buffer, axis: int) -> Shape:
    """The memory order to work in: that of x, unless transposing it fills so many more lanes that the copies pay."""
    lanes, length = b.table(x.dtype).lanes, x.shape[axis]

    def cycles(order: Shape) -> float:
        inner = _inner(x.shape, order, axis)
        copies = (
            0 if x.is_dense(order) else 2 * x.size / maximum(minimum(length, lanes), 1) * Target.FAR_TRANSPOSE_CYCLES
        )
        if inner > 1:
            return copies + x.size / inner * ceil_div(inner, lanes) * (Target.COSTLY_CYCLES + Target.PASS_CYCLES)
        return copies + _cycles(b, x, length, Target.COSTLY_CYCLES)

    others = [other for other in x.order if other != axis]
    orders = list(dict.fromkeys([x.order, (*others, axis), (axis, *others)]))
    return orders[
        settled(best([(place,) for place in range(len(orders))], lambda choice: cycles(orders[choice[0]]))[0])
    ]


def _inner(shape: Shape, order: Shape, axis: int) -> int:
    return prod(shape[other] for other in order[order.index(axis) + 1 :])


def _emit_down(b: Lowering, kernel: str, like: Buffer, length: int, inner: int, /, **arguments: Any) -> None:
    """For a kernel that takes `like` as a dense (outer, length, inner)."""
    lanes, outer = b.table(like.dtype).lanes, like.size // maximum(length * inner, 1)
    cycles = outer * length * ceil_div(inner, lanes) * Target.COSTLY_CYCLES
    # A block's three passes find it in L2, unless that would leave it too narrow for the prefetcher.
    fitting = b.target.resident_bytes // 2 // maximum(length, 1)
    widest = minimum(maximum(fitting, Target.NARROW_ROW_BYTES), Target.CHUNK_BYTES) // like.dtype.itemsize
    parts = ceil_div(b.task_goal(cycles), maximum(outer, 1))
    inner_block, outer_block = even_block(inner, minimum(widest, ceil_div(inner, parts)), lanes), b.block(outer, cycles)
    b.emit(
        kernel, like.dtype, ceil_div(outer, outer_block) * ceil_div(inner, inner_block), cycles,
        detail=dimensions(outer, length, inner),
        scratch=[inner_block * like.dtype.itemsize * count for count in (1, 4)],
        outer=outer, length=length, inner=inner, outer_block=outer_block, inner_block=inner_block,
        by_bunches=length <= Target.SHORT_AXIS, **arguments,
    )  # fmt: skip


class Softmax(Op):
    """The result has the memory order of x."""

    name = "softmax"
    inputs = dict(x=FLOAT)
    attributes = dict(axis=checks.integer)

    def __call__(self, x: Value, axis: int) -> Value:
        return self.node(x, axis=checks.axis(axis, x.shape))

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [SOFTMAX_GRAD(node.outputs[0], dy, **node.attributes)]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        axis = node.attributes["axis"]
        order, length = _softmax_order(b, x, axis), x.shape[axis]
        y = b.temp(x.shape, x.dtype, order)
        arguments = dict(x=moves.dense(b, x, order), y=y, logarithm=self is log_softmax)
        if (inner := _inner(x.shape, order, axis)) > 1:
            _emit_down(b, "softmax_down", y, length, inner, **arguments)
        else:
            _emit(b, "softmax", y, length, Target.COSTLY_CYCLES, together=_together(b, x, length), **arguments)
        return moves.dense(b, y, x.order)

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.attributes["axis"] != 0


class LogSoftmax(Softmax):
    name = "log_softmax"

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [ew.subtract(dy, ew.multiply(ew.exp(node.outputs[0]), sum_over(dy, (node.attributes["axis"],), True)))]


class SoftmaxGrad(Op):
    """y * (dy - sum(y * dy))."""

    def vjp(self, node: Node, wanted: Sequence[bool], g: Value) -> Gradients:
        (y, dy), axes = node.inputs, (node.attributes["axis"],)
        along_dy, along_g = (sum_over(ew.multiply(y, other), axes, True) for other in (dy, g))
        d_y = ew.subtract(ew.multiply(g, ew.subtract(dy, along_dy)), ew.multiply(dy, along_g))
        return [d_y, SOFTMAX_GRAD(y, g, **node.attributes)]

    def lower(self, b: Lowering, node: Node, y: Buffer, dy: Buffer) -> Buffer:
        axis = node.attributes["axis"]
        order, length = _softmax_order(b, y, axis), y.shape[axis]
        dx = b.temp(y.shape, y.dtype, order)
        arguments = dict(y=moves.dense(b, y, order), dy=moves.conform(b, dy, dx), dx=dx)
        if (inner := _inner(y.shape, order, axis)) > 1:
            _emit_down(b, "softmax_down_grad", dx, length, inner, **arguments)
        else:
            _emit(b, "softmax_grad", dx, length, 2 * Target.PASS_CYCLES, **arguments)
        return moves.dense(b, dx, y.order)


class LayerNorm(Op):
    """Its second output is each row's mean and inverse deviation. Unless it is `centred`, the mean counts as 0."""

    name = "layer_norm"
    inputs = dict(x=FLOAT, weight=FLOAT, bias=FLOAT)
    attributes = dict(eps=checks.non_negative, centred=checks.flag)
    saved_outputs = 1

    def __call__(self, x: Value, weight: Value, bias: Value, eps: float, centred: bool = True) -> Value:
        return self.node(arrange(x), arrange(weight), arrange(bias), eps=eps, centred=centred)

    def infer(self, x: Value, weight: Value, bias: Value, *, eps: float, centred: bool) -> Sequence[Value]:
        schema.check_rank("the weight", weight, max(weight.ndim, 1), filled=True)
        schema.check_shape("bias", bias, weight.shape)
        if not symbolic.agree(x.shape[-weight.ndim :], weight.shape):
            raise ValueError(f"the shape of x must end in {weight.shape}, got {x.shape}")
        return Value(x.shape, x.dtype), Value((x.size // weight.size, 2), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return LAYER_NORM_GRAD(node.inputs[0], dy, node.inputs[1], node.outputs[1], centred=node.attributes["centred"])

    def unfused(self, x: Value, weight: Value, bias: Value, *, eps: float, centred: bool) -> Value:
        return ew.add(
            ew.multiply(standardised(x, tuple(range(x.ndim - weight.ndim, x.ndim)), eps, centred), weight), bias
        )

    def lower(self, b: Lowering, node: Node, x: Buffer, weight: Buffer, bias: Buffer) -> list[Buffer | None]:
        (y, moments), sums = map(b.output, node.outputs[:2]), node.outputs[2:]  # see _compile/norms.py
        total = y if b.needed.isdisjoint(sums) else b.temp_like(y)
        arguments = dict(b.epilogue(y), x=moves.dense(b, x), weight=weight, bias=bias, y=y, moments=moments, sum=total)
        arguments.update(eps=node.attributes["eps"], centred=node.attributes["centred"])
        _emit(b, "layer_norm", x, weight.size, Target.NORM_CYCLES, together=_together(b, x, weight.size), **arguments)
        return [y, moments, *[total] * len(sums)]

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.inputs[0].ndim > node.inputs[1].ndim


class LayerNormGrad(Op):
    """The gradients for x, the weight and the bias."""

    name = "layer_norm_grad"

    def infer(self, x: Value, dy: Value, weight: Value, moments: Value, *, centred: bool) -> Sequence[Value]:
        return [Value(like.shape, x.dtype) for like in (x, weight, weight)]

    def lower(
        self, b: Lowering, node: Node, x: Buffer, dy: Buffer, weight: Buffer, moments: Buffer
    ) -> list[Buffer | None]:
        dx, d_weight, d_bias = map(b.output_if_needed, node.outputs)
        rows, columns = moments.shape[0], weight.size
        split = b.split(rows, _cycles(b, x, columns, Target.NORM_GRAD_CYCLES), 2 * columns * x.dtype.itemsize)
        partials = b.temp((ceil_div(rows, split), 2 * columns), x.dtype)
        arguments: dict[str, Any] = dict(
            node.attributes, x=x, dy=moves.dense(b, dy), weight=weight, moments=moments, dx=dx
        )
        if d_weight or d_bias:
            arguments.update(
                partials=partials, scratch=[round_up(columns, b.table(x.dtype).lanes) * x.dtype.itemsize] * 2
            )
        _emit(b, "layer_norm_grad", x, columns, Target.NORM_GRAD_CYCLES, split, **arguments)
        for start, total in (0, d_bias), (columns, d_weight):
            if total is not None:
                reduce.sum_rows(b, partials.slice(1, start, columns), total)
        return [dx, d_weight, d_bias]


class ResponseNorm(Op):
    """x / (k + gain * the sum of squares over each channel and so many `before` and `after` it)^beta.

    With dy, its node gives the gradient for x.
    """

    name = "lrn"
    inputs = dict(x=FLOAT, dy=INTERNAL)
    attributes = dict(
        before=schema.at_least(0), after=schema.at_least(0), gain=checks.number, beta=checks.number, k=checks.number
    )
    is_samplewise = True

    def __call__(self, x: Value, before: int, after: int, gain: float, beta: float, k: float) -> Value:
        if x.ndim < 2:
            raise ValueError(f"x must have shape (N, C, ...), got {x.shape}")
        before, after = symbolic.minimum(before, x.shape[1]), symbolic.minimum(after, x.shape[1])
        y = self.node(arrange(x, channels_last(x.ndim)), None, before=before, after=after, gain=gain, beta=beta, k=k)
        return y if y.ndim == 4 else arrange(y)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        if node.inputs[1] is not None:
            raise no_second_derivative(self.name)
        return [self.node(node.inputs[0], dy, **node.attributes)]

    def unfused(self, x: Value, dy: None, *, before: int, after: int, gain: float, beta: float, k: float) -> Value:
        squares = pad(ew.square(x), 1, before, after)
        total = functools.reduce(ew.add, [view(squares, 1, start, x.shape[1]) for start in range(before + after + 1)])
        return ew.multiply(x, ew.power(ew.add(ew.multiply(total, gain), k), -beta))

    def lower(self, b: Lowering, node: Node, x: Buffer, dy: Buffer | None) -> Buffer:
        y, size = b.temp_like(x), node.attributes["before"] + node.attributes["after"] + 1
        padded = (round_up(x.shape[1], b.table(y.dtype).lanes) + size) * y.dtype.itemsize
        arguments = dict(node.attributes, x=x, dy=dy and moves.conform(b, dy, y), y=y, scratch=[padded, padded])
        _emit(b, "lrn", x, x.shape[1], Target.POWER_CYCLES + Target.CHEAP_CYCLES * size, **arguments)
        return y


softmax, log_softmax, SOFTMAX_GRAD = Softmax(), LogSoftmax(), SoftmaxGrad()
layer_norm, LAYER_NORM_GRAD, response_norm = LayerNorm(), LayerNormGrad(), ResponseNorm()
