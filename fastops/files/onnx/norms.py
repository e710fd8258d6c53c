"""ONNX's normalisations, in both directions."""

from collections.abc import Iterator
from functools import reduce
from math import prod

import numpy as np

from fastops._ops import rowwise
from fastops._ops.batch_norm import batch_norm
from fastops._ops.group_norm import group_norm
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._trace.traced import Traced
from fastops.files.listing import Step
from fastops.files.onnx.emitter import Emitter
from fastops.files.onnx.table import Array, Facts, operator, values
from fastops.files.onnx.translations import Named, reshape, translates

# Reading.


def _training_outputs(step: Step, _: Facts) -> Iterator[str]:
    if len(step.outputs) > 1 and not any(step.outputs[1:]):  # before opset 14, listing them is what says so
        yield "the outputs of training"


# `momentum` is for training alone.
@operator(
    "BatchNormalization", folds=False, weights=[1, 2], statistics=[3, 4], choices={"training_mode": [0]},
    refusals=_training_outputs,
)  # fmt: skip
def batch_normalization(
    x: Array, *state: Array, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> Traced:
    return Traced(batch_norm.checked(*values(x, *state), eps=epsilon))


@operator("InstanceNormalization", folds=False, weights=[1, 2])
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Traced:
    return group_normalization(x, scale, bias, num_groups=scale.size, epsilon=epsilon)


STASHED = {"stash_type": [1, 11]}  # float32 or float64, for the statistics


@operator("GroupNormalization", folds=False, weights=[1, 2], choices=STASHED)
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Traced:
    if not symbolic.holds(scale.size == x.shape[1]):  # before opset 21 they have a number for each group
        scale, bias = (
            np.broadcast_to(each[:, None], (num_groups, x.shape[1] // num_groups)).ravel() for each in (scale, bias)
        )
    return Traced(group_norm.checked(*values(x, scale, bias), groups=num_groups, eps=epsilon))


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


# Writing.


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


@translates("lrn")
def _lrn(o: Emitter, x: Named, before: int, after: int, gain: float, beta: float, k: float) -> str:
    """ONNX puts an even window's odd channel on the other side, and its runtime takes only images."""
    if type(before) is type(after) is int and before == after and len(x.shape) == 4 and gain > 0 and beta > 0:
        return o.LRN(x, size=2 * before + 1, alpha=gain * (2 * before + 1), beta=beta, bias=k)
    squares = o.Pad(o.Mul(x, x), (before, after), None, (1,))
    total = reduce(o.Add, (o.Slice(squares, (i,), (i + x.shape[1],), (1,)) for i in range(before + after + 1)))
    return o.Mul(x, o.Pow(o.Add(o.Mul(total, gain), k), -beta))
