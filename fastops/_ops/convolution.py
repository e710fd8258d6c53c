"""Convolution and its transpose. Their nodes take channels-last images, and have the window as a `Geometry`."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import FLOAT, INTERNAL, optional
from fastops._graph.value import Value
from fastops._ops import indexing, sums, weights
from fastops._ops.lowering import Lowering
from fastops._ops.shapes import arrange, as_one_row, as_sequences, pad, resized
from fastops._plan import conv, conv_dx, conv_patches, int8_filter, moves, quantisation, winograd
from fastops._plan.buffer import CHANNELS_LAST, Buffer
from fastops._plan.builder import Builder, Unchanging
from fastops._plan.forms import INT8_WORD, INT16_WORD
from fastops._plan.stored import View
from fastops._plan.window import Geometry, Pair
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._support.checks import Check

# Each but the last is a pair, down and across. `before` and `after` are the padding.
WINDOW: dict[str, Check] = dict(
    stride=schema.sides, before=schema.paddings, after=schema.paddings, dilation=schema.sides, groups=checks.count
)
PADDING_MODES: dict[str, Any] = {
    "zeros": None,
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}  # np.pad's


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


def _int16_balance(source: Unchanging, w: Buffer) -> np.ndarray:
    """A factor for each channel of a (1, taps, channels, columns) filter, found once."""
    if (key := (source.key, "balance")) not in source.prepared:
        balance = int8_filter.balance_of(View(w.offset, w.shape[1:], w.strides[1:]).of(w.storage.contents()))
        source.prepared[key] = np.ones(w.shape[2], w.dtype) if balance is None else balance
    return source.prepared[key]


def _geometry(weight: Value, stride: Pair, before: Pair, after: Pair, dilation: Pair, groups: int) -> Geometry:
    if weight.ndim != 4 or symbolic.is_empty(weight.shape) or weight.shape[0] % groups:
        raise ValueError(
            f"w must have shape (out, in / groups, H, W), with out a multiple of {groups}; got {weight.shape}"
        )
    surplus = after[0] - before[0], after[1] - before[1]
    return Geometry(schema.sides("the kernel", weight.shape[2:]), stride, before, dilation, groups, surplus)


def _attributes(weight: Value, g: Geometry) -> dict[str, Any]:
    """The attributes of a convolution with these weights, and of its gradients."""
    (outputs, channels), allows_winograd = weight.shape[:2], current().winograd
    has_winograd = allows_winograd and winograd.applies(channels, g)
    allowed = weights.allowed_quantisation(weight, channels, outputs, prod(g.taps), has_winograd, prod(g.stride))
    return dict(geometry=g, winograd=allows_winograd, **(allowed if g.groups == 1 else {}))


def _window(g: Geometry, after: Shape) -> dict[str, Any]:
    return dict(stride=g.stride, before=g.padding, after=after, dilation=g.dilation, groups=g.groups)


def _check_channels(x: Value, channels: int) -> None:
    if x.ndim != 4 or not symbolic.agree(x.shape[1], channels):
        raise ValueError(f"x must have shape (N, {channels}, H, W), got {x.shape}")


class Convolution(Op):
    """A pass may fold a `factor` for each output channel into weights that never change."""

    name = "conv2d"
    inputs = dict(x=FLOAT, weight=FLOAT, bias=optional(FLOAT), factor=INTERNAL)
    attributes = WINDOW
    has_epilogue = True

    def __call__(self, x: Value, weight: Value, bias: Value | None, **window: Any) -> Value:
        attributes = _attributes(weight, _geometry(weight, **window))
        return self.node(arrange(x, CHANNELS_LAST), arrange(weight), bias, None, **attributes)

    def infer(self, x: Value, weight: Value, bias: Value | None, factor: None, geometry: Geometry, **_: Any) -> Value:
        g = geometry
        schema.check_shape("bias", bias, weight.shape[:1])
        _check_channels(x, weight.shape[1] * g.groups)
        padded = [size + 2 * padding + surplus for size, padding, surplus in zip(x.shape[2:], g.padding, g.surplus)]
        span = [g.reach(axis, 1) for axis in (0, 1)]
        if not all(symbolic.holds(size >= least) for size, least in zip(padded, span)) or symbolic.is_empty(
            x.shape[2:]
        ):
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
        source = weights.unchanging(weight, factor)
        in_place = source and not node.attributes.keys() & {"fused", "low"} and b.joined.get(node.outputs[0])
        y, word = in_place or b.output(node.outputs[0], CHANNELS_LAST), weights.word_for(b, node, source is not None)
        with weights.bounded(b, y, b.epilogue(y), word == INT8_WORD) as (made, post):
            if bias is not None:
                post["bias"] = moves.dense(b, bias)
            self._emit(b, node, x, weight, factor, made, word, post)
        return y

    def _emit(
        self, b: Lowering, node: Node, x: Buffer, weight: Buffer, factor: Buffer | None, y: Buffer,
        word: np.dtype | None, post: dict[str, Any],
    ) -> None:  # fmt: skip
        g, source = node.attributes["geometry"], weights.unchanging(weight, factor)
        int16_side = 0
        if word == INT16_WORD:  # only Winograd's form has it, and that rounds a filter of floats
            int16_side, word = winograd.best_side(b.table(word), x.shape, y.shape, g, True), None

        def make_filter(b: Builder) -> Buffer:
            scaled = weights.scaled(b, weight, factor, 0)
            return conv.as_filter(
                scaled if word is None else quantisation.in_pairs(b, scaled, 1, CHANNELS_LAST), g.groups
            )

        if word == INT8_WORD:
            _convolve_int8(b, x, weight, factor, y, g, post)
        elif source and int16_side:
            balance = _int16_balance(source, conv.as_filter(weight, 1))
            winograd.forward(b, x, y, g, int16_side, source, make_filter, balance=balance, **post)
        elif word is None and (side := _winograd_side(b, node, x, y, g, prepared=source is not None)):
            winograd.forward(b, x, y, g, side, source, make_filter, **post)
        elif source is None and conv_patches.suits(y.shape, g):
            conv_patches.forward(b, x, weight, y, g, word is not None, **post)
        else:
            x = x if word is None else quantisation.in_pairs(b, x, 1, CHANNELS_LAST)
            conv.forward(b, x, y, g, source, make_filter, **post)

    def as_stored(self, node: Node) -> Node:
        g = node.attributes["geometry"]
        after = tuple(before + surplus for before, surplus in zip(g.padding, g.surplus))
        return node._replace(inputs=node.inputs[:3], attributes=_window(g, after))

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return not any(batched[1:])


def _form(node: Node) -> dict[str, Any]:
    """The attributes of the convolution that a gradient's node belongs to."""
    return {name: each for name, each in weights.for_gradients(node).items() if name != "shape"}


class _Gradient(Op):
    name = "conv2d_grad"

    def infer(self, *inputs: Value, shape: Shape, **attributes: Any) -> Value:
        return Value(shape, inputs[0].dtype)


class InputGrad(_Gradient):
    has_epilogue = True

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        (x, weight), dy, form = node.inputs, arrange(dy, CHANNELS_LAST), _form(node)
        return [conv2d.node(dy, weight, None, None, **form), FILTER_GRAD(dy, x, shape=weight.shape, **form)]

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
    def vjp(self, node: Node, wanted: Sequence[bool], g: Value) -> Gradients:
        (x, dy), weight, form = node.inputs, arrange(g), _form(node)
        return [INPUT_GRAD(dy, weight, shape=x.shape, **form), conv2d.node(x, weight, None, None, **form)]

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
    """The gradient for a convolution's input, as a layer's forward. Padding below 0 `after` the image adds zeros."""

    name = "conv_transpose2d"
    inputs = dict(x=FLOAT, weight=FLOAT)
    attributes = {**WINDOW, "after": schema.each(schema.at_least(-checks.LARGEST_SETTING), 2)}

    def __call__(self, x: Value, weight: Value, *, after: Pair, output_padding: Pair = (0, 0), **window: Any) -> Value:
        cropped = symbolic.maximum(after[0], 0), symbolic.maximum(after[1], 0)
        g = _geometry(weight, after=cropped, **window)
        _check_channels(x, weight.shape[0])
        added = [output_padding[axis] + cropped[axis] - after[axis] for axis in (0, 1)]
        sizes = [g.reach(axis, x.shape[2 + axis]) - g.padding[axis] - cropped[axis] + added[axis] for axis in (0, 1)]
        if not all(symbolic.holds(size >= 1) for size in (*sizes, *x.shape[2:])):
            raise ValueError(f"x of shape {x.shape} leaves no pixel of the result, with padding {g.padding}")
        for axis, extra, stride in zip((2, 3), added, g.stride):  # the convolution of the result is that large
            x = pad(x, axis, 0, extra // stride)
        shape = (x.shape[0], weight.shape[1] * g.groups, *sizes)
        return self.node(arrange(x, CHANNELS_LAST), arrange(weight), shape=shape, **_attributes(weight, g))

    def as_stored(self, node: Node) -> Node:
        g, x, y = node.attributes["geometry"], node.inputs[0].shape, node.outputs[0].shape
        after = tuple(g.reach(axis, x[2 + axis]) - g.padding[axis] - y[2 + axis] for axis in (0, 1))
        return node._replace(attributes=_window(g, after))

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return not batched[1]


conv2d, conv_transpose2d, INPUT_GRAD, FILTER_GRAD = Convolution(), Transposed(), InputGrad(), FilterGrad()


def window_of(taps: Shape, stride: Shape, padding: Shape | str, dilation: Shape, groups: int) -> dict[str, Any]:
    """The attributes for PyTorch's settings. "same" pads an odd pixel after the image, and "causal" all before it."""
    if padding == "same" and max(stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, got {max(stride)}")
    if isinstance(padding, str):
        totals = [0 if padding == "valid" else (count - 1) * step for count, step in zip(taps, dilation)]
        before = tuple(total if padding == "causal" else total // 2 for total in totals)
        after = tuple(total - first for total, first in zip(totals, before))
    else:
        before = after = padding
    return dict(stride=stride, before=before, after=after, dilation=dilation, groups=groups)


def padded_conv2d(x: Value, weight: Value, bias: Value | None, window: dict[str, Any], padding_mode: str) -> Value:
    if padding_mode != "zeros" and x.ndim == 4 and not symbolic.is_empty(x.shape[2:]):
        for axis, before, after in zip((2, 3), window["before"], window["after"]):
            if before or after:
                places = indexing.places(x.shape[axis], before, after, PADDING_MODES[padding_mode])
                x = indexing.pixels_at(x, axis, places)
        window = {**window, "before": (0, 0), "after": (0, 0)}
    return conv2d(x, weight, bias, **window)


def conv1d(
    x: Value, weight: Value, bias: Value | None, stride: Shape, padding: Shape | str, dilation: Shape, groups: int,
    padding_mode: str = "zeros",
) -> Value:  # fmt: skip
    """A convolution of images that have one row."""
    schema.check_rank("w", weight, 3, filled=True)
    if x.ndim != 3 or not symbolic.agree(x.shape[1], weight.shape[1] * groups):
        raise ValueError(f"x must have shape (N, {weight.shape[1] * groups}, L), got {x.shape}")
    padding = padding if isinstance(padding, str) else (0, *padding)
    window = window_of((1, weight.shape[2]), (1, *stride), padding, (1, *dilation), groups)
    span = (weight.shape[2] - 1) * dilation[0] + 1
    if not symbolic.holds(
        x.shape[2] >= (least := symbolic.maximum(span - window["before"][1] - window["after"][1], 1))
    ):
        raise ValueError(f"x must have a length of at least {least} for this kernel, got shape {x.shape}")
    return as_sequences(padded_conv2d(as_one_row(x), as_one_row(weight), bias, window, padding_mode))
