"""ONNX's convolutions, pooling, normalisations and resizing. Their operands are checked as our own files' are."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import floor, prod
from typing import Any

import numpy as np

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import convolution, pooling, resampling, rowwise, shapes
from fastops._ops.batch_norm import batch_norm as batch_norm_op
from fastops._ops.group_norm import group_norm as group_norm_op
from fastops._ops.pooling import SINGLE
from fastops._plan.pool import Sliding
from fastops._support import checks, symbolic
from fastops._trace.traced import Traced
from fastops.files.listing import Step
from fastops.files.onnx.table import Array, Facts, lifted, operator, sizes, values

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
    """With the attributes of our convolution."""
    if x.ndim == 3:
        x, weight, windows = shapes.as_one_row(x), shapes.as_one_row(weight), [SINGLE, *windows]
    _, stride, before, after, dilation, _ = zip(*windows)
    return x, weight, dict(stride=stride, before=before, after=after, dilation=dilation)


def _three_axes(step: Step, facts: Facts) -> Iterator[str]:
    ranks = [facts.ranks.get(name, 0) - 2 for name in step.inputs[:2]]
    if max(*ranks, len(step.attributes.get("kernel_shape", ()))) > 2:
        yield "more than two spatial axes"


def _kernel(weight: Array, kernel_shape: Any) -> Sequence[int]:
    checks.same_shape("the kernel", weight.shape[2:], kernel_shape or weight.shape[2:])
    return weight.shape[2:]


def _without_zeros(x: Value, windows: list[Sliding]) -> Value:
    """Takes what a Pad node has put around x into the windows' padding, which costs nothing."""
    while (made := current().made_by(x, shapes.place)) and len(made.inputs) == 1 and made.attributes["axis"] >= 2:
        (inner,), padding = made.inputs, made.op.as_stored(made).attributes
        if 0 in inner.shape:
            break
        axis, x = padding["axis"] - 2, inner
        before, after = windows[axis].before + padding["before"], windows[axis].after + padding["after"]
        windows[axis] = windows[axis]._replace(before=before, after=after)
    return x


@operator("Conv", folds=False, weights=[1, 2], choices=AUTO_PAD, refusals=_three_axes)
def convolve(
    x: Array, weight: Array, bias: Array = None, *, auto_pad: str = "NOTSET", dilations: Any = (), group: int = 1,
    kernel_shape: Any = (), pads: Any = (), strides: Any = (),
) -> Traced:  # fmt: skip
    windows = _windows(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    x, weight, bias = values(x, weight, bias)
    images, weight, window = _as_images(_without_zeros(x, windows), weight, windows)
    y = convolution.conv2d.checked(images, weight, bias, groups=group, **window)
    return Traced(y if x.ndim == 4 else shapes.as_sequences(y))


@operator("ConvTranspose", folds=False, weights=[1, 2], choices=AUTO_PAD, refusals=_three_axes)
def convolve_transposed(
    x: Array, weight: Array, bias: Array = None, *, auto_pad: str = "NOTSET", dilations: Any = (), group: int = 1,
    kernel_shape: Any = (), output_padding: Any = (), output_shape: Any = (), pads: Any = (), strides: Any = (),
) -> Traced:  # fmt: skip
    windows = _windows(x, _kernel(weight, kernel_shape), strides, dilations, pads * (auto_pad == "NOTSET"), "NOTSET")
    for axis, (size, window) in enumerate(zip(x.shape[2:], windows)):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(windows)] if output_shape else size * window.stride
            total = (size - 1) * window.stride + window.span + extra - wanted
            window = _with_padding(window, symbolic.maximum(total, 0), auto_pad == "SAME_UPPER")
            extra -= symbolic.minimum(total, 0)
        windows[axis] = window._replace(after=window.after - extra)
    x, weight = values(x, weight)
    images, weight, attributes = _as_images(x, weight, windows)
    y = convolution.conv_transpose2d.checked(images, weight, groups=group, **attributes)
    result = Traced(y if x.ndim == 4 else shapes.as_sequences(y))
    return result if bias is None else result + bias.reshape(y.shape[1], *[1] * (x.ndim - 2))


def _separably(x: Array, axes: dict[int, Any], same: Callable[[int], Any], function: Callable[..., Any]) -> Traced:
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

    return _separably(x, dict(enumerate(windows, 2)), lambda _: SINGLE, pooled)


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
    return _pool(x, _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode), "max", False)


@operator("AveragePool", folds=False, choices=AUTO_PAD, refusals=_odd_windows)
def average_pool(
    x: Array, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
    dilations: Any = (), pads: Any = (), strides: Any = (),
) -> Traced:  # fmt: skip
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _pool(x, windows, "average", bool(count_include_pad))


def _training_outputs(step: Step, _: Facts) -> Iterator[str]:
    if len(step.outputs) > 1 and not any(step.outputs[1:]):  # before opset 14, listing them is what says so
        yield "the outputs of training"


# `momentum` is for training alone.
@operator(
    "BatchNormalization", folds=False, weights=[1, 2], statistics=[3, 4], choices={"training_mode": [0]},
    refusals=_training_outputs,
)  # fmt: skip
def batch_norm(x: Array, *state: Array, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0) -> Traced:
    return Traced(batch_norm_op.checked(*values(x, *state), eps=epsilon))


@operator("InstanceNormalization", folds=False, weights=[1, 2])
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Traced:
    return group_norm(x, scale, bias, num_groups=scale.size, epsilon=epsilon)


STASHED = {"stash_type": [1, 11]}  # float32 or float64, for the statistics


@operator("GroupNormalization", folds=False, weights=[1, 2], choices=STASHED)
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Traced:
    if scale.size != x.shape[1]:  # before opset 21 they have a number for each group
        scale, bias = (
            np.broadcast_to(each[:, None], (num_groups, x.shape[1] // num_groups)).ravel() for each in (scale, bias)
        )
    return Traced(group_norm_op.checked(*values(x, scale, bias), groups=num_groups, eps=epsilon))


def _normalised_rows(x: Array, scale: Array, bias: Array, axis: int, epsilon: float, centred: bool) -> Traced:
    shape = x.shape[checks.axis(axis, x.shape) :]
    if symbolic.same(scale.shape, shape) and (bias is None or symbolic.same(bias.shape, shape)):
        operands = values(x, scale, np.zeros(shape) if bias is None else bias)
        return Traced(rowwise.layer_norm.checked(*operands, eps=epsilon, centred=centred))
    y = _normalised_rows(x, np.ones(shape), None, axis, epsilon, centred) * scale
    return y if bias is None else y + bias


@operator("LayerNormalization", folds=False, weights=[1, 2], outputs=3, choices=STASHED)
def layer_norm(
    x: Array, scale: Array, bias: Array = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
    outputs: int,
) -> list[Array]:  # fmt: skip
    y, axes = _normalised_rows(x, scale, bias, axis, epsilon, True), tuple(range(axis % x.ndim, x.ndim))
    return [y] if outputs == 1 else [y, x.mean(axes, keepdims=True), (x.var(axes, keepdims=True) + epsilon) ** -0.5]


@operator("RMSNormalization", folds=False, weights=[1], choices=STASHED)
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Traced:
    return _normalised_rows(x, scale, None, axis, epsilon, False)


@operator("LRN", folds=False)
def response_norm(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Traced:
    reach = dict(before=(size - 1) // 2, after=size // 2)
    return Traced(rowwise.response_norm.checked(*values(x), **reach, gain=alpha / size, beta=beta, k=bias))


RESIZING = {
    "antialias": [0],
    "exclude_outside": [0],
    "coordinate_transformation_mode": resampling.COORDINATES,
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": resampling.ROUNDINGS,
}


@operator("Upsample", folds=False, known=[1], choices={"mode": ("nearest", "linear")})
def upsample(x: Array, scales: Array, *, mode: str = "nearest") -> Traced:
    return resize(x, scales, mode=mode, opset=9)


# `roi` and `extrapolation_value` are for tf_crop_and_resize alone, which is refused.
@operator("Resize", folds=False, known=[1, 2, 3], choices=RESIZING)
def resize(
    x: Array, roi: Array = None, scales: Array = None, wanted: Array = None, *, antialias: int = 0, axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75, exclude_outside: int = 0,
    extrapolation_value: float = 0, keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor", opset: int,
) -> Traced:  # fmt: skip
    coordinates, axes = coordinate_transformation_mode, checks.axes(axes, x.shape)
    if opset < 11:
        scales, coordinates, nearest_mode = roi, "asymmetric", ""
    inputs, settings = [x.shape[axis] for axis in axes], {}
    if wanted is not None and wanted.size:
        targets = _fitted(inputs, sizes(wanted), keep_aspect_ratio_policy)
    else:
        targets = [(_scaled(size, scale), scale) for size, scale in zip(inputs, sizes(scales), strict=True)]
    for axis, size, (outputs, scale) in zip(axes, inputs, targets):
        if coordinates == "align_corners" and scale and not -1e-4 < size * scale - outputs < 1e-4:
            raise ValueError(
                f"runtimes disagree on align_corners where a scale, {scale}, gives no whole size from {size}"
            )
        if not symbolic.same(outputs, size) or scale not in (None, 1):
            kind = mode if mode != "nearest" else nearest_mode or ("floor" if scale >= 1 else "ceil")
            settings[axis] = resampling.Interpolation(kind, size, outputs, scale, coordinates, cubic_coeff_a)

    def resampled(images: Value, pair: list[resampling.Interpolation]) -> Any:
        return resampling.resample.checked(images, **resampling.attributes_of(pair))

    if x.dtype.kind == "f":
        return _separably(x, settings, resampling.unchanged, resampled)
    y = _separably(lifted(x).astype(np.float64), settings, resampling.unchanged, resampled)
    return y.astype(bool if x.dtype == bool else np.int64)  # towards zero, as in ONNX Runtime


def _scaled(size: int, scale: float) -> int:
    """The product is rounded to float32 first, as in ONNX Runtime, so that 10 times 0.7 is 7."""
    if isinstance(scale, float) and scale.is_integer():
        return size * int(scale)
    return floor(np.float32(size * scale) if isinstance(size * scale, float) else size * scale * (1 + 2**-24))


def _fitted(inputs: list[int], wanted: list[int], policy: str) -> list[tuple[int, Any]]:
    """Each axis's outputs and scale."""
    ratios = [outputs / size for outputs, size in zip(wanted, inputs, strict=True)]
    if policy == "stretch":
        return [(outputs, None) for outputs in wanted]
    scale = reduce(symbolic.minimum if policy == "not_larger" else symbolic.maximum, ratios)
    return [(floor(size * scale + 0.5), scale) for size in inputs]
