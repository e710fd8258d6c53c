"""Convolution. Its images are channels-last, and its attributes are those of a `Geometry`."""

from collections.abc import Sequence
from typing import Any

from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.lowering import Lowering
from fastops._graph.value import Value
from fastops._ops import sums, weights
from fastops._ops.shapes import arrange
from fastops._plan import conv, conv_dx, conv_patches, moves, winograd
from fastops._plan.buffer import CHANNELS_LAST, Buffer, Shape
from fastops._plan.builder import Builder
from fastops._plan.window import Geometry


def _winograd_side(b: Builder, node: Node, x: Buffer, y: Buffer, g: Geometry, prepared: bool = False) -> int:
    return node.attributes["winograd"] and winograd.best_side(b.table(x.dtype), x.shape, y.shape, g, prepared)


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
        (x, weight, *_), dy = node.inputs, arrange(dy, CHANNELS_LAST)
        d_bias = sums.sum_over(dy, (0, 2, 3)) if wanted[2] else None
        d_weight = FILTER_GRAD(x, dy, shape=weight.shape, **node.attributes)
        return [INPUT_GRAD(dy, weight, shape=x.shape, **node.attributes), d_weight, d_bias]

    def lower(
        self, b: Lowering, node: Node, x: Buffer, weight: Buffer, bias: Buffer | None, factor: Buffer | None
    ) -> Buffer:
        y, g = b.output(node.outputs[0], CHANNELS_LAST), node.attributes["geometry"]
        source, post = weights.unchanging(weight, factor), b.epilogue(y)
        if bias is not None:
            post["bias"] = moves.dense(b, bias)

        def make_filter(b: Builder) -> Buffer:
            return conv.as_filter(weights.scaled(b, weight, factor, 0), g.groups)

        if side := _winograd_side(b, node, x, y, g, prepared=source is not None):
            winograd.forward(b, x, y, g, side, source, make_filter, **post)
        elif source is None and conv_patches.suits(y.shape, g):
            conv_patches.forward(b, x, weight, y, g, **post)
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
        dx, g = b.output(node.outputs[0], CHANNELS_LAST), node.attributes["geometry"]
        if side := _winograd_side(b, node, dy, dx, winograd.turned(g)):
            turned = conv.as_filter(weight, 1).transpose(0, 1, 3, 2)
            winograd.forward(b, dy, dx, winograd.turned(g), side, None, lambda _: turned, True, **b.epilogue(dx))
        else:
            conv_dx.input_grad(b, dy, weight, dx, g, **b.epilogue(dx))
        return dx


class FilterGrad(_Gradient):
    def lower(self, b: Lowering, node: Node, x: Buffer, dy: Buffer) -> Buffer:
        dw, g = b.output(node.outputs[0]), node.attributes["geometry"]
        if side := _winograd_side(b, node, x, dy, g):
            winograd.filter_grad(b, x, dy, dw, g, side)
        elif conv_patches.suits(dy.shape, g):
            conv_patches.filter_grad(b, x, dy, dw, g)
        else:
            conv.filter_grad(b, x, dy, dw, g)
        return dw


CONVOLUTION, INPUT_GRAD, FILTER_GRAD = Convolution("conv2d"), InputGrad("conv2d_grad"), FilterGrad("conv2d_grad")


def conv2d(x: Value, weight: Value, bias: Value | None, g: Geometry, allow_winograd: bool) -> Value:
    channels = weight.shape[1] * g.groups
    if x.ndim != 4 or x.shape[1] != channels:
        raise ValueError(f"x must have shape (N, {channels}, H, W), got {x.shape}")
    return CONVOLUTION(arrange(x, CHANNELS_LAST), arrange(weight), bias, None, geometry=g, winograd=allow_winograd)
