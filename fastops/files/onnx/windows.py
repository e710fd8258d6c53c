"""ONNX's convolutions and pooling, in both directions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import convolution, pooling, shapes
from fastops._ops.pooling import SINGLE
from fastops._plan.pool import Sliding
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64, Shape
from fastops._trace.traced import Traced
from fastops.files.listing import Step
from fastops.files.onnx.emitter import Emitter
from fastops.files.onnx.table import Array, Facts, lifted, operator, values
from fastops.files.onnx.translations import Named, translates

# Reading.

AUTO_PAD = {"auto_pad": ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")}


def _windows(
    x: Array, kernel: Sequence[int], strides: Any, dilations: Any, pads: Any, auto_pad: str, ceil_mode: int = 0
) -> list[Sliding]:
    axes, found = len(kernel), []
    if x.ndim != 2 + axes:
        raise ValueError(f"a kernel of {axes} axes does not fit x of shape {x.shape}")
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * axes
    settings = zip(kernel, strides or [1] * axes, pads[:axes], pads[axes:], dilations or [1] * axes, strict=True)
    for size, each in zip(x.shape[2:], settings):
        window = Sliding(*each, bool(ceil_mode) and auto_pad == "NOTSET")
        if auto_pad.startswith("SAME"):
            total = symbolic.maximum((size - 1) // window.stride * window.stride + window.span - size, 0)
            window = _with_padding(window, total, auto_pad == "SAME_UPPER")
        found.append(window)
    return found


def _with_padding(window: Sliding, total: int, more_after: bool) -> Sliding:
    before = total // 2 if more_after else total - total // 2
    return window._replace(before=before, after=total - before)


def _as_images(x: Value, weight: Value, windows: list[Sliding]) -> tuple[Value, Value, dict[str, Any]]:
    """x and the weight as images, and the attributes of our convolution."""
    if x.ndim == 3:
        x, weight, windows = shapes.as_one_row(x), shapes.as_one_row(weight), [SINGLE, *windows]
    _, stride, before, after, dilation, _ = zip(*windows)
    return x, weight, dict(stride=stride, before=before, after=after, dilation=dilation)


def _kernel(weight: Array, kernel_shape: Any) -> Sequence[int]:
    checks.same_shape("the kernel", weight.shape[2:], kernel_shape or weight.shape[2:])
    return weight.shape[2:]


def _without_zeros(x: Value, windows: list[Sliding]) -> Value:
    """Takes what a Pad node has put around x into the windows' padding, which costs nothing."""
    while (made := current().made_by(x, shapes.place)) and len(made.inputs) == 1 and made.attributes["axis"] >= 2:
        (inner,), padding = made.inputs, made.op.as_stored(made).attributes
        if symbolic.is_empty(inner.shape):
            break
        axis, x = padding["axis"] - 2, inner
        before, after = windows[axis].before + padding["before"], windows[axis].after + padding["after"]
        windows[axis] = windows[axis]._replace(before=before, after=after)
    return x


def _planes_as_images(x: Array) -> Array:
    """(N, C, D, ...) as (N * D, C, ...)."""
    return x.swapaxes(1, 2).reshape(x.shape[0] * x.shape[2], x.shape[1], *x.shape[3:])


def _convolved(x: Array, weight: Array, bias: Array, windows: list[Sliding], groups: int) -> Array:
    """Of more than two axes, the first one's taps become further channels, and its places further images."""
    if x.ndim <= 4:
        x, weight, bias = values(x, weight, bias)
        images, weight, window = _as_images(_without_zeros(x, windows), weight, windows)
        y = convolution.conv2d.checked(images, weight, bias, groups=groups, **window)
        return Traced(y if x.ndim == 4 else shapes.as_sequences(y))
    (first, *others), (images, channels, _, *sides) = windows, x.shape
    last = np.moveaxis(lifted(x), 1, -1)  # as the kernel reads them
    padded = np.pad(last, [(0, 0), (first.before, first.after), *[(0, 0)] * (x.ndim - 2)])
    if not symbolic.holds((depth := (padded.shape[1] - first.span) // first.stride + 1) > 0):
        raise ValueError(
            f"the kernel spans {first.span} planes, but x of shape {x.shape} has {padded.shape[1]}, padded"
        )
    taps = [padded[:, tap * first.dilation :: first.stride][:, :depth] for tap in range(first.kernel)]
    planes = np.stack(taps, -1).reshape(images * depth, *sides, channels * first.kernel)
    flat = weight.reshape(weight.shape[0], weight.shape[1] * first.kernel, *weight.shape[3:])
    y = _convolved(np.moveaxis(planes, -1, 1), flat, bias, others, groups)
    return y.reshape(images, depth, *y.shape[1:]).swapaxes(1, 2)


def _spread_out(x: Array, weight: Array, windows: list[Sliding], groups: int) -> Array:
    """Of more than two axes, each plane of x gives one for each tap along the first, and those are added up."""
    if x.ndim <= 4:
        x, weight = values(x, weight)
        images, weight, attributes = _as_images(x, weight, windows)
        y = convolution.conv_transpose2d.checked(images, weight, groups=groups, **attributes)
        return Traced(y if x.ndim == 4 else shapes.as_sequences(y))
    (first, *others), (images, _, depth, *_) = windows, x.shape
    flat = weight.reshape(weight.shape[0], weight.shape[1] * first.kernel, *weight.shape[3:])
    planes = _spread_out(_planes_as_images(lifted(x)), flat, others, groups)
    planes = planes.reshape(images, depth, planes.shape[1] // first.kernel, first.kernel, *planes.shape[2:])
    reach = (depth - 1) * first.stride + 1
    end = reach + first.span - 1 - first.after
    total = np.zeros((images, end + symbolic.maximum(first.after, 0), planes.shape[2], *planes.shape[4:]), like=planes)
    for tap, start in enumerate(range(0, first.span, first.dilation)):
        total[:, start : start + reach : first.stride] += planes[:, :, :, tap]
    return total[:, first.before : end].swapaxes(1, 2)


@operator("Conv", folds=False, weights=[1, 2], choices=AUTO_PAD)
def convolve(
    x: Array, weight: Array, bias: Array = None, *, auto_pad: str = "NOTSET", dilations: Any = (), group: int = 1,
    kernel_shape: Any = (), pads: Any = (), strides: Any = (),
) -> Traced:  # fmt: skip
    windows = _windows(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    return _convolved(x, weight, bias, windows, group)


@operator("ConvTranspose", folds=False, weights=[1, 2], choices=AUTO_PAD)
def convolve_transposed(
    x: Array, weight: Array, bias: Array = None, *, auto_pad: str = "NOTSET", dilations: Any = (), group: int = 1,
    kernel_shape: Any = (), output_padding: Any = (), output_shape: Any = (), pads: Any = (), strides: Any = (),
) -> Traced:  # fmt: skip
    pads = pads if auto_pad == "NOTSET" else ()
    windows = _windows(x, _kernel(weight, kernel_shape), strides, dilations, pads, "NOTSET")
    for axis, (size, window) in enumerate(zip(x.shape[2:], windows)):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(windows)] if output_shape else size * window.stride
            total = (size - 1) * window.stride + window.span + extra - wanted
            window = _with_padding(window, symbolic.maximum(total, 0), auto_pad == "SAME_UPPER")
            extra -= symbolic.minimum(total, 0)
        windows[axis] = window._replace(after=window.after - extra)
    y = _spread_out(x, weight, windows, group)
    return y if bias is None else y + bias.reshape(y.shape[1], *[1] * (x.ndim - 2))


def separably(x: Array, axes: dict[int, Any], same: Callable[[int], Any], function: Callable[..., Any]) -> Traced:
    """Applies a function of images and a pair of settings along any axes. `same(size)` leaves an axis as it is."""
    y = lifted(x).value
    if y.ndim == 4 and axes.keys() <= {2, 3}:
        return Traced(function(y, [axes.get(axis) or same(y.shape[axis]) for axis in (2, 3)]))
    for axis, setting in axes.items():
        before, after = y.shape[:axis], y.shape[axis + 1 :]
        images = shapes.reshape(y, (prod(before[:1]), prod(before[1:]), y.shape[axis], prod(after)))
        images = function(images, [setting, same(prod(after))])
        y = shapes.reshape(images, (*before, images.shape[2], *after))
    return Traced(y)


def _pool(x: Array, windows: list[Sliding], kind: str, count_padding: bool) -> Traced:
    def pooled(images: Value, pair: list[Sliding]) -> Any:
        return pooling.pool2d.checked(
            images, **pooling.attributes_of(pair), kind=kind, count_padding=count_padding, divisor=None
        )

    return separably(x, dict(enumerate(windows, 2)), lambda _: SINGLE, pooled)


def _odd_windows(step: Step, _: Facts) -> Iterator[str]:
    kernel, pads = step.attributes["kernel_shape"], step.attributes.get("pads", ())
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, step.attributes.get("dilations", [1] * len(kernel)))]
    if any(padding >= span for padding, span in zip(pads, spans * 2)):
        yield "pads as wide as the window"
    if step.attributes.get("ceil_mode") and step.attributes.get("count_include_pad") and spans != list(kernel):
        yield "dilations, ceil_mode and count_include_pad together, on which runtimes disagree"


# `storage_order` is for the indices alone, which are refused.
@operator("MaxPool", folds=False, choices=AUTO_PAD, refusals=_odd_windows)
def max_pool(
    x: Array, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0, dilations: Any = (), pads: Any = (),
    storage_order: int = 0, strides: Any = (),
) -> Traced:  # fmt: skip
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if x.dtype.kind == "f":
        return _pool(x, windows, "max", False)
    return _pool(x.astype(np.float32), windows, "max", False).astype(np.int64)  # they are bytes


@operator("AveragePool", folds=False, choices=AUTO_PAD, refusals=_odd_windows)
def average_pool(
    x: Array, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
    dilations: Any = (), pads: Any = (), strides: Any = (),
) -> Traced:  # fmt: skip
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _pool(x, windows, "average", bool(count_include_pad))


# Writing.


@translates("conv2d")
def _conv2d(
    o: Emitter,
    x: str,
    weight: Named,
    bias: str | None,
    stride: Any,
    before: Any,
    after: Any,
    dilation: Any,
    groups: int,
) -> str:
    pads = (*before, *after)
    if symbolic.is_symbolic(*pads):
        x, pads = o.Pad(x, pads, None, (2, 3)), (0,) * 4
    window = dict(kernel_shape=weight.shape[2:], strides=stride, pads=pads, dilations=dilation)
    return o.Conv(x, weight, bias, group=groups, **window)


@translates("conv_transpose2d")
def _conv_transpose2d(
    o: Emitter, x: str, weight: Named, stride: Any, before: Any, after: Any, dilation: Any, groups: int
) -> str:
    pads, extra = (*before, *(max(each, 0) for each in after)), tuple(max(-each, 0) for each in after)
    window = dict(kernel_shape=weight.shape[2:], strides=stride, pads=pads, dilations=dilation)
    return o.ConvTranspose(x, weight, group=groups, output_padding=extra, **window)


@translates("pool")
def _sliding_pool(o: Emitter, x: str, kind: str, count_padding: bool, divisor: int | None, **fields: Any) -> str:
    """Runtimes and opsets differ on ceil_mode, so the last window's overhang is written as padding."""
    axes = pooling.axes_in(fields)
    before, overhang = fields["before"], tuple(axis.overhang for axis in axes)
    pads = (*before, *(axis.after + axis.overhang for axis in axes))
    if kind == "max" and any(padding >= kernel for padding, kernel in zip(pads, fields["kernel"] * 2)):
        x, pads = o.Pad(x, pads, -inf, (2, 3)), (0,) * 4
    elif (count_padding or divisor) and not symbolic.same((*overhang, *pads[:2]), (0, 0, *pads[2:])):
        # Only the padding counts, not the overhang. Older runtimes also miscount unequal padding.
        if divisor:  # all windows are whole
            x, pads = o.Pad(x, pads, None, (2, 3)), (0,) * 4
        else:
            x, pads, count_padding = o.Pad(x, (*before, *fields["after"]), None, (2, 3)), (0, 0, *overhang), False
    window = dict(kernel_shape=fields["kernel"], strides=fields["stride"], dilations=fields["dilation"], pads=pads)
    if kind == "max":
        return o.MaxPool(x, **window)
    y = o.AveragePool(x, count_include_pad=bool(count_padding or divisor), **window)
    return o.Mul(y, prod(fields["kernel"]) / divisor) if divisor else y


@translates("adaptive_pool")
def _adaptive_pool(o: Emitter, x: Named, size: Shape, kind: str) -> str:
    sides = x.shape[2:]
    if all(type(side) is type(count) is int and side % count == 0 for side, count in zip(sides, size)):
        kernel = tuple(side // count for side, count in zip(sides, size))
        return (o.MaxPool if kind == "max" else o.AveragePool)(x, kernel_shape=kernel, strides=kernel)
    y, whole = str(x), partial(o.number, dtype=INT64)
    for axis, side, count in zip((2, 3), sides, size):  # each window is gathered at the length of the longest
        starts = o.Unsqueeze(o.Range(whole(0), whole(side * count), whole(side)), (1,))
        first, last = o.Div(starts, whole(count)), o.Div(o.Add(starts, whole(side - 1)), whole(count))
        places = o.Add(first, o.Range(whole(0), whole(side // count + 2), whole(1)))
        windows = o.Gather(y, o.Min(places, last), axis=axis)
        if kind == "max":
            y = o.ReduceMax(windows, (axis + 1,), keepdims=0)
        else:
            inside = o.Unsqueeze(o.LessOrEqual(places, last), (2,)) if axis == 2 else o.LessOrEqual(places, last)
            counts = o.ReduceSum(o.Cast(inside, to=x.dtype), (1,), keepdims=0)
            y = o.Div(o.ReduceSum(o.Where(inside, windows, 0), (axis + 1,), keepdims=0), counts)
    return y
