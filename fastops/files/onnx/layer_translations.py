"""The part of the table in translations.py for layers and losses."""

from functools import partial, reduce
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from fastops._ops import pooling, resampling
from fastops._ops.resampling import ROUNDINGS, Interpolation
from fastops._support import symbolic
from fastops._support.arrays import FLOAT32, FLOAT64, INT64, Shape
from fastops.files.onnx.emitter import Emitter
from fastops.files.onnx.recurrent import gate_rows
from fastops.files.onnx.translations import Named, reshape, translates, weighted


@translates("matmul")
def _matmul(o: Emitter, left: Named, right: Named, bias: str | None, scale: float) -> str:
    if len(left.shape) == 2 and scale == 1:
        transposition = o.made_by(right, "Transpose")
        return o.Gemm(left, transposition.inputs[0] if transposition else right, bias, transB=bool(transposition))
    y = o.MatMul(left, right)
    y = y if scale == 1 else o.Mul(y, scale)
    return o.Add(y, bias) if bias else y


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


def _normalised(o: Emitter, x: str, axes: Shape, eps: float, centred: bool = True) -> str:
    x = o.Sub(x, o.ReduceMean(x, axes)) if centred else x
    return o.Div(x, o.Sqrt(o.Add(o.ReduceMean(o.Mul(x, x), axes), eps)))


def _by_channel(o: Emitter, x: str, rank: int, weight: str, bias: str) -> str:
    shape = (-1, *[1] * (rank - 2))
    return o.Add(o.Mul(x, o.Reshape(weight, shape)), o.Reshape(bias, shape))


@translates("batch_norm")
def _batch_norm(
    o: Emitter, x: Named, weight: str, bias: str, mean: str | None, variance: str | None, eps: float
) -> str:
    if mean:
        return o.BatchNormalization(x, weight, bias, mean, variance, epsilon=float(eps))
    return _by_channel(o, _normalised(o, x, (0, *range(2, len(x.shape))), eps), len(x.shape), weight, bias)


@translates("group_norm")
def _group_norm(o: Emitter, x: Named, weight: str, bias: str, groups: int, eps: float) -> str:
    grouped = reshape(o, x, (x.shape[0], groups, prod(x.shape[1:]) // groups))
    y = o.InstanceNormalization(grouped, np.ones(groups, x.dtype), np.zeros(groups, x.dtype), epsilon=float(eps))
    return _by_channel(o, reshape(o, y, x.shape), len(x.shape), weight, bias)


@translates("layer_norm")
def _layer_norm(o: Emitter, x: str, weight: Named, bias: str, eps: float, centred: bool) -> str:
    if centred:
        return o.LayerNormalization(x, weight, bias, axis=-len(weight.shape), epsilon=float(eps))
    return o.Add(o.Mul(_normalised(o, x, tuple(range(-len(weight.shape), 0)), eps, False), weight), bias)


@translates("attention")
def _attention(o: Emitter, q: Named, k: Named, v: str, mask: str | None, _: None, scale: float, causal: bool) -> str:
    scores = o.MatMul(o.Mul(q, scale), o.Transpose(k, perm=(0, 1, 3, 2)))
    scores = o.Add(scores, mask) if mask else scores
    if causal:
        queries, keys = (o.Range(*(o.number(n, INT64) for n in (0, x.shape[2], 1))) for x in (q, k))
        scores = o.Where(o.Less(o.Unsqueeze(queries, (1,)), keys), -inf, scores)
    weights = o.Softmax(scores, axis=3)
    if mask:  # it may hide all keys from a query
        weights = o.Where(o.Equal(o.ReduceMax(scores, (3,)), -inf), 0, weights)
    return o.MatMul(weights, v)


@translates("lrn")
def _lrn(o: Emitter, x: Named, before: int, after: int, gain: float, beta: float, k: float) -> str:
    """ONNX puts an even window's odd channel on the other side, and its runtime takes only images."""
    if before == after and len(x.shape) == 4 and gain > 0 and beta > 0 and isinstance(before, int):
        return o.LRN(x, size=2 * before + 1, alpha=gain * (2 * before + 1), beta=beta, bias=k)
    squares = o.Pad(o.Mul(x, x), (before, after), None, (1,))
    total = reduce(o.Add, (o.Slice(squares, (i,), (i + x.shape[1],), (1,)) for i in range(before + after + 1)))
    return o.Mul(x, o.Pow(o.Add(o.Mul(total, gain), k), -beta))


@translates("pool")
def _pool(o: Emitter, x: str, kind: str, count_padding: bool, divisor: int | None, **fields: Any) -> str:
    """Runtimes and opsets differ on ceil_mode, so the last window's overhang is written as padding."""
    axes = pooling.axes_in(fields)
    before, overhang = fields["before"], tuple(axis.overhang for axis in axes)
    pads = (*before, *(axis.after + axis.overhang for axis in axes))
    if kind == "max" and any(padding >= kernel for padding, kernel in zip(pads, fields["kernel"] * 2)):
        x, pads = o.Pad(x, pads, -inf, (2, 3)), (0,) * 4
    elif (count_padding or divisor) and (any(overhang) or pads[:2] != pads[2:]):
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


@translates("resample")
def _resample(o: Emitter, x: Named, **fields: Any) -> str:
    y, pending = str(x), dict[int, Interpolation]()
    for axis, along in enumerate(resampling.axes_in(fields, x.shape[2:]), 2):
        if symbolic.same((along.inputs, along.scale or 1), (along.outputs, 1)):
            continue
        if along.kind.startswith("nearest") and not (isinstance(along.scale, float) and along.scale.is_integer()):
            y = o.Gather(y, _nearest_places(o, along), axis=axis)
        else:
            pending[axis] = along._replace(kind="floor", coordinates="asymmetric") if "nearest" in along.kind else along
    forms = {(each.kind, each.coordinates, each.slope, each.scale is None) for each in pending.values()}
    for group in [pending] if len(forms) == 1 else [{axis: along} for axis, along in pending.items()]:
        y = _resize(o, y, group)
    return y


def _nearest_places(o: Emitter, along: Interpolation) -> str:
    """PyTorch's, whose ties are decided by a product in float32 where Resize has a quotient."""
    real = partial(o.number, dtype=FLOAT32)
    places = o.Range(real(0.5 * (along.kind == "nearest-exact")), real(along.outputs), real(1))
    step = 1 / along.scale if along.scale else along.inputs / along.outputs
    return o.Min(o.Cast(o.Mul(places, real(step)), to=INT64), o.number(along.inputs - 1, INT64))


def _resize(o: Emitter, x: str, axes: dict[int, Interpolation]) -> str:
    first, outputs = next(iter(axes.values())), tuple(along.outputs for along in axes.values())
    form = dict(mode="nearest", nearest_mode=first.kind) if first.kind in ROUNDINGS else dict(mode=first.kind)
    resize = partial(
        o.Resize, x, None, coordinate_transformation_mode=first.coordinates, cubic_coeff_a=first.slope, **form
    )
    if first.scale is None:
        return resize(None, outputs, axes=tuple(axes))
    scales: list[Any] = [axes[axis].scale if axis in axes else 1.0 for axis in range(4)]
    if all(isinstance(scale, float) and float(np.float32(scale)) == scale for scale in scales):
        return resize(np.array(scales, FLOAT32))
    # In float32 a scale could give an output too few. Rounded up, it may give one too many, which is cut off.
    raised = [
        o.Unsqueeze(o.number(scale * (1 + 2**-23 * (axis in axes)), FLOAT32), (0,)) for axis, scale in enumerate(scales)
    ]
    return o.Slice(resize(o.Concat(*raised, axis=0)), (0,) * len(axes), outputs, tuple(axes))


class _Projection(NamedTuple):
    x: str
    weight: Any  # (gates, inputs)
    bias: Any


def _projection(o: Emitter, gates: Named) -> _Projection:
    """ONNX's layers take the input from before its product, if that is what made the gates."""
    total, width = o.made_by(gates, "Add"), gates.shape[2]
    product, zeros = o.made_by(total.inputs[0] if total else gates, "MatMul"), np.zeros(width, gates.dtype)
    fits = not total or o.shapes.get(total.inputs[1]) == (width,)
    if product and o.shapes.get(product.inputs[1], ())[1:] == (width,) and fits:
        transposition = o.made_by(product.inputs[1], "Transpose")
        weight = transposition.inputs[0] if transposition else o.Transpose(product.inputs[1])
        return _Projection(product.inputs[0], weight, total.inputs[1] if total else zeros)
    return _Projection(gates, np.eye(width, dtype=gates.dtype), zeros)


@translates("recurrence")
def _recurrence(
    o: Emitter, gates: Named, weight: Named, bias: Any, h: Any, cell: Any, kind: str, time_axis: int, reverse: bool
) -> list[str]:
    (x, weight_ih, bias_ih), (width, hidden) = _projection(o, gates), weight.shape
    rows = np.argsort(gate_rows(kind, hidden))
    parts = weight_ih, weight, bias_ih, bias or np.zeros(width, gates.dtype)
    w, r, *biases = (o.Unsqueeze(o.Gather(part, rows), (0,)) for part in parts)
    states = [state and o.Unsqueeze(state, (0,)) for state in (h, cell)[: 1 + (kind == "lstm")]]
    x = o.Transpose(x, perm=(1, 0, 2)) if time_axis else x
    form = dict(hidden_size=hidden, direction="reverse" if reverse else "forward")
    form.update({"linear_before_reset": 1} if kind == "gru" else {})
    y, _, *last_cell = o.add(kind.upper(), 1 + len(states), x, w, r, o.Concat(*biases, axis=1), None, *states, **form)
    y = o.Squeeze(y, (1,))
    return [o.Transpose(y, perm=(1, 0, 2)) if time_axis else y, *(o.Squeeze(each, (0,)) for each in last_cell)]


# Losses.


def _reduced(o: Emitter, losses: str, reduction: str, count: str) -> str:
    if reduction == "none":
        return losses
    total = o.ReduceSum(o.Cast(losses, to=FLOAT64), keepdims=0)
    return total if reduction == "sum" else o.Div(total, o.Cast(count, to=FLOAT64))


@translates("cross_entropy")
def _cross_entropy(
    o: Emitter, logits: Named, labels: str, weight: str | None, ignore_index: int, smoothing: float, reduction: str
) -> str:
    ignored, surprise = o.Equal(labels, o.number(ignore_index, INT64)), o.Neg(o.LogSoftmax(logits, axis=1))
    labels, surprise = (
        o.Where(ignored, o.number(0, INT64), labels),
        weighted(o, weight, surprise) if weight else surprise,
    )
    losses = o.Squeeze(o.GatherElements(surprise, o.Unsqueeze(labels, (1,)), axis=1), (1,))
    if smoothing:
        losses = o.Add(o.Mul(losses, 1 - smoothing), o.Mul(o.ReduceMean(surprise, (1,), keepdims=0), smoothing))
    shares = o.Where(ignored, 0, o.Gather(weight, labels) if weight else 1)
    return _reduced(o, o.Where(ignored, 0, losses), reduction, o.ReduceSum(shares, keepdims=0))


@translates("kd_loss")
def _kd_loss(o: Emitter, student: Named, teacher: str, temperature: float, reduction: str) -> str:
    own, wanted = (o.LogSoftmax(o.Div(logits, temperature), axis=1) for logits in (student, teacher))
    losses = o.ReduceSum(weighted(o, o.Exp(wanted), o.Sub(wanted, own)), (1,), keepdims=0)
    return _reduced(o, o.Mul(losses, temperature**2), reduction, o.number(student.shape[0], INT64))
