"""Convolution and its transpose. Their images are channels-last, and their attributes are those of a `Geometry`."""

from collections.abc import Sequence
from math import prod
from typing import Any

from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.lowering import Lowering
from fastops._graph.value import Value
from fastops._ops import indexing, sums, weights
from fastops._ops.elementwise import add
from fastops._ops.shapes import arrange, place, reshape, resized
from fastops._plan import conv, conv_dx, conv_patches, int8_filter, moves, quantisation, winograd
from fastops._plan.buffer import CHANNELS_LAST, Buffer
from fastops._plan.builder import Builder
from fastops._plan.forms import INT8_WORD
from fastops._plan.window import Geometry, Pair
from fastops._support.arrays import Shape


def _winograd_side(b: Builder, node: Node, x: Buffer, y: Buffer, g: Geometry, prepared: bool = False) -> int:
    return node.attributes["winograd"] and winograd.best_side(b.table(x.dtype), x.shape, y.shape, g, prepared)


def _convolve_int8(
    b: Builder, x: Buffer, weight: Buffer, factor: Buffer | None, y: Buffer, g: Geometry, post: dict[str, Any]
) -> None:
    variant = conv.best_variant(
        b.table(INT8_WORD), resized(x.shape, 1, quantisation.int8_words(x.shape[1])), y.shape, g
    )
    x, packed, scaling = int8_filter.operands(b, x, conv.as_filter(weight, 1), factor, variant.panel)
    if y.size:
        conv.convolve(b, variant, x, packed, y, g, **scaling, **post)


def _attributes(weight: Value, g: Geometry, allow_winograd: bool) -> dict[str, Any]:
    """Of a convolution with these weights, and of its gradients."""
    outputs, channels = weight.shape[:2]
    has_winograd = allow_winograd and winograd.applies(channels, g)
    allowed = (
        weights.allowed_quantisation(weight, channels, outputs, prod(g.taps), has_winograd) if g.groups == 1 else {}
    )
    return dict(geometry=g, winograd=allow_winograd, **allowed)


class Convolution(Op):
    """A pass may fold a `factor` for each output channel into weights that never change."""

    has_epilogue = True

    def infer(self, x: Value, weight: Value, *others: Value | None, geometry: Geometry, **form: Any) -> Value:
        g = geometry
        padded = [size + 2 * padding + surplus for size, padding, surplus in zip(x.shape[2:], g.padding, g.surplus)]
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
        d_weight = FILTER_GRAD(x, dy, shape=weight.shape, **(form := weights.for_gradients(node)))
        return [INPUT_GRAD(dy, weight, shape=x.shape, **form), d_weight, d_bias]

    def lower(
        self, b: Lowering, node: Node, x: Buffer, weight: Buffer, bias: Buffer | None, factor: Buffer | None
    ) -> Buffer:
        g, source = node.attributes["geometry"], weights.unchanging(weight, factor)
        in_place = source and not node.attributes.get("fused") and b.joined.get(node.outputs[0])
        y = in_place or b.output(node.outputs[0], CHANNELS_LAST)
        post = b.epilogue(y)
        if bias is not None:
            post["bias"] = moves.dense(b, bias)
        word = weights.word_for(b, node, source is not None)

        def make_filter(b: Builder) -> Buffer:
            scaled = weights.scaled(b, weight, factor, 0)
            return conv.as_filter(
                scaled if word is None else quantisation.in_pairs(b, scaled, 1, CHANNELS_LAST), g.groups
            )

        if word == INT8_WORD:
            _convolve_int8(b, x, weight, factor, y, g, post)
        elif word is None and (side := _winograd_side(b, node, x, y, g, prepared=source is not None)):
            winograd.forward(b, x, y, g, side, source, make_filter, **post)
        elif source is None and conv_patches.suits(y.shape, g):
            conv_patches.forward(b, x, weight, y, g, word is not None, **post)
        else:
            x = x if word is None else quantisation.in_pairs(b, x, 1, CHANNELS_LAST)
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
        if weights.word_for(b, node) is not None:
            dy, weight = (
                quantisation.in_pairs(b, dy, 1, CHANNELS_LAST),
                quantisation.in_pairs(b, weight, 0, (0, 1, 2, 3)),
            )
            conv_dx.input_grad(b, dy, weight, dx, g, **b.epilogue(dx))
        elif side := _winograd_side(b, node, dy, dx, winograd.transposed(g)):
            transposed = conv.as_filter(weight, 1).transpose(0, 1, 3, 2)
            winograd.forward(
                b, dy, dx, winograd.transposed(g), side, None, lambda _: transposed, True, **b.epilogue(dx)
            )
        else:
            conv_dx.input_grad(b, dy, weight, dx, g, **b.epilogue(dx))
        return dx


class FilterGrad(_Gradient):
    def lower(self, b: Lowering, node: Node, x: Buffer, dy: Buffer) -> Buffer:
        dw, g = b.output(node.outputs[0]), node.attributes["geometry"]
        quantises = weights.word_for(b, node) is not None
        if not quantises and (side := _winograd_side(b, node, x, dy, g)):
            winograd.filter_grad(b, x, dy, dw, g, side)
        elif conv_patches.suits(dy.shape, g):
            conv_patches.filter_grad(b, x, dy, dw, g, quantises)
        elif quantises:  # a word takes two images
            conv.filter_grad(
                b, quantisation.in_pairs(b, x, 0, CHANNELS_LAST), quantisation.in_pairs(b, dy, 0, CHANNELS_LAST), dw, g
            )
        else:
            conv.filter_grad(b, x, dy, dw, g)
        return dw


class Transposed(InputGrad):
    """The gradient for a convolution's input, as a layer's forward."""

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        (x, weight), dy = node.inputs, arrange(dy, CHANNELS_LAST)
        form = {name: each for name, each in weights.for_gradients(node).items() if name != "shape"}
        return [CONVOLUTION(dy, weight, None, None, **form), FILTER_GRAD(dy, x, shape=weight.shape, **form)]

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return not batched[1]


CONVOLUTION, INPUT_GRAD, FILTER_GRAD = Convolution("conv2d"), InputGrad("conv2d_grad"), FilterGrad("conv2d_grad")
TRANSPOSED = Transposed("conv_transpose2d")
PADDING_MODES: dict[str, Any] = {
    "zeros": None,
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}  # np.pad's


def geometry_of(taps: Pair, stride: Pair, padding: Pair | str, dilation: Pair, groups: int) -> Geometry:
    """ "same" puts the odd pixel of padding after the image, and "causal" puts all of it before."""
    if not isinstance(padding, str):
        return Geometry(taps, stride, padding, dilation, groups)
    if padding == "same" and stride != (1, 1):
        raise ValueError(f"padding='same' needs a stride of 1, got {max(stride)}")
    down, across = (0 if padding == "valid" else (count - 1) * step for count, step in zip(taps, dilation))
    if padding == "causal":
        return Geometry(taps, stride, (down, across), dilation, groups, (-down, -across))
    return Geometry(taps, stride, (down // 2, across // 2), dilation, groups, (down % 2, across % 2))


def _check_channels(x: Value, channels: int) -> None:
    if x.ndim != 4 or x.shape[1] != channels:
        raise ValueError(f"x must have shape (N, {channels}, H, W), got {x.shape}")


def conv2d(
    x: Value, weight: Value, bias: Value | None, g: Geometry, allow_winograd: bool, padding_mode: str = "zeros"
) -> Value:
    _check_channels(x, weight.shape[1] * g.groups)
    if padding_mode != "zeros" and 0 not in x.shape[2:]:
        for axis, before, surplus in zip((2, 3), g.padding, g.surplus):
            if before or surplus:
                places = indexing.places(x.shape[axis], before, before + surplus, PADDING_MODES[padding_mode])
                x = indexing.pixels_at(x, axis, places)
        g = g._replace(padding=(0, 0), surplus=(0, 0))
    return CONVOLUTION(arrange(x, CHANNELS_LAST), arrange(weight), bias, None, **_attributes(weight, g, allow_winograd))


def conv_transpose2d(
    x: Value, weight: Value, bias: Value | None, g: Geometry, output_padding: Pair, allow_winograd: bool
) -> Value:
    _check_channels(x, weight.shape[0])
    cropped = [2 * padding + surplus for padding, surplus in zip(g.padding, g.surplus)]
    sizes = [g.reach(axis, x.shape[2 + axis]) - cropped[axis] + output_padding[axis] for axis in (0, 1)]
    if min(*sizes, *x.shape[2:]) < 1:
        raise ValueError(f"x of shape {x.shape} leaves no pixel of the result, with padding {g.padding}")
    for axis, extra, stride in zip((2, 3), output_padding, g.stride):  # the convolution of the result is that large
        x = place([x], axis, [0], x.shape[axis] + extra // stride)
    shape = (x.shape[0], weight.shape[1] * g.groups, *sizes)
    y = TRANSPOSED(arrange(x, CHANNELS_LAST), arrange(weight), shape=shape, **_attributes(weight, g, allow_winograd))
    return y if bias is None else add(y, reshape(bias, (bias.size, 1, 1)))
