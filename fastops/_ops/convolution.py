"""Convolution. Its images are channels-last, and its attributes are those of a `Geometry`."""

from collections.abc import Sequence
from typing import Any

from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.lowering import Lowering
from fastops._graph.value import Value
from fastops._ops import sums, weights
from fastops._ops.shapes import arrange
from fastops._plan import conv, moves, winograd
from fastops._plan.buffer import CHANNELS_LAST, Buffer, Shape
from fastops._plan.builder import Builder
from fastops._plan.conv import Geometry


class Convolution(Op):
    """A pass may fold a `factor` for each output channel into weights that never change."""

    has_epilogue = True

    def infer(self, x: Value, weight: Value, *others: Value | None, geometry: Geometry, winograd: bool) -> Value:
        g = geometry
        padded = [size + 2 * padding for size, padding in zip(x.shape[2:], g.padding)]
        span = [g.reach(axis, 1) for axis in (0, 1)]
        if padded[0] < span[0] or padded[1] < span[1] or 0 in x.shape[2:]:
            raise ValueError(
                f"the kernel spans {span[0]}x{span[1]} pixels, but x of shape {x.shape} has "
                f"{x.shape[2]}x{x.shape[3]}, or {padded[0]}x{padded[1]} with its padding"
            )
        sizes = [(padded[axis] - span[axis]) // g.stride[axis] + 1 for axis in (0, 1)]
        return Value((x.shape[0], weight.shape[0], *sizes), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        (x, weight, *_), g, dy = node.inputs, node.attributes["geometry"], arrange(dy, CHANNELS_LAST)
        d_bias = sums.sum_over(dy, (0, 2, 3)) if wanted[2] else None
        d_weight = FILTER_GRAD(x, dy, geometry=g, shape=weight.shape)
        return [INPUT_GRAD(dy, weight, geometry=g, shape=x.shape), d_weight, d_bias]

    def lower(
        self, b: Lowering, node: Node, x: Buffer, weight: Buffer, bias: Buffer | None, factor: Buffer | None
    ) -> Buffer:
        y, g = b.output(node.outputs[0], CHANNELS_LAST), node.attributes["geometry"]
        source, post = weights.unchanging(weight, factor), b.epilogue(y)
        if bias is not None:
            post["bias"] = moves.dense(b, bias)

        def make_filter(b: Builder) -> Buffer:
            return conv.as_filter(weights.scaled(b, weight, factor, 0), g.groups)

        if side := node.attributes["winograd"] and winograd.best_side(b, x, y, g):
            winograd.forward(b, x, y, g, side, source, make_filter, **post)
        else:
            conv.forward(b, x, y, g, source, make_filter, **post)
        return y

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return not any(batched[1:])


class _Gradient(Op):
    def infer(self, *inputs: Value, shape: Shape, **attributes: Any) -> Value:
        return Value(shape, inputs[0].dtype)


class InputGrad(_Gradient):
    has_epilogue = True

    def lower(self, b: Lowering, node: Node, dy: Buffer, weight: Buffer) -> Buffer:
        dx = b.output(node.outputs[0], CHANNELS_LAST)
        conv.input_grad(b, dy, weight, dx, node.attributes["geometry"], **b.epilogue(dx))
        return dx


class FilterGrad(_Gradient):
    def lower(self, b: Lowering, node: Node, x: Buffer, dy: Buffer) -> Buffer:
        dw = b.output(node.outputs[0])
        conv.filter_grad(b, x, dy, dw, node.attributes["geometry"])
        return dw


CONVOLUTION, INPUT_GRAD, FILTER_GRAD = Convolution("conv2d"), InputGrad("conv2d_grad"), FilterGrad("conv2d_grad")


def conv2d(x: Value, weight: Value, bias: Value | None, g: Geometry, allow_winograd: bool) -> Value:
    channels = weight.shape[1] * g.groups
    if x.ndim != 4 or x.shape[1] != channels:
        raise ValueError(f"x must have shape (N, {channels}, H, W), got {x.shape}")
    return CONVOLUTION(arrange(x, CHANNELS_LAST), arrange(weight), bias, None, geometry=g, winograd=allow_winograd)
