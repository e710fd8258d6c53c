"""Products, convolutions, normalisations, pooling, recurrences and losses."""

from collections.abc import Sequence
from typing import Any

from fastops import _checks, _sizes
from fastops._graph.graph import Graph, Node
from fastops._graph.value import Value
from fastops._ops import (
    batch_norm,
    convolution,
    group_norm,
    losses,
    pooling,
    products,
    recurrent,
    resampling,
    rowwise,
    shapes,
)
from fastops._plan.buffer import Shape
from fastops._plan.pool import Sliding
from fastops._plan.window import Geometry
from fastops._trace.traced import active
from fastops.files.listing import Step
from fastops.files.operations.table import check_rank, dense, floats, integers, items, operation, pair, real


def _save_product(node: Node, _: Graph) -> Step:
    return Step("matmul", node.inputs[:3], node.attributes)


@operation("matmul", products.PRODUCT, save=_save_product, optional=2)
def matmul(left: Value, right: Value, bias: Value | None, *, scale: Any) -> Value:
    stacked = left.ndim == right.ndim == 3 and bias is None and _sizes.agree(left.shape[0], right.shape[0])
    if not (stacked or left.ndim >= right.ndim == 2) or not _sizes.agree(left.shape[-1], right.shape[-2]):
        raise ValueError(f"shapes {left.shape} and {right.shape} do not fit a matrix product")
    if bias is not None:
        _checks.same_shape("bias", bias.shape, (1, right.shape[1])[-max(bias.ndim, 1) :])
    left, right, bias = floats(left, right, bias)
    return products.product(left, right, bias, real("scale", scale))


def _save_convolution(node: Node, _: Graph) -> Step:
    (x, weight, *others), g = node.inputs, node.attributes["geometry"]
    after = tuple(before + surplus for before, surplus in zip(g.padding, g.surplus))
    if node.op is convolution.TRANSPOSED:  # the rows that it leaves out at the end; fewer than none are zeros
        after = tuple(g.reach(a, x.shape[2 + a]) - g.padding[a] - node.outputs[0].shape[2 + a] for a in (0, 1))
    attributes = dict(stride=g.stride, before=g.padding, after=after, dilation=g.dilation, groups=g.groups)
    return Step(node.op.name, (x, weight, *others[:1]), attributes)


def _geometry(weight: Value, stride: Any, before: Any, after: Shape, dilation: Any, groups: Any) -> Geometry:
    check_rank("the weight", weight, 4, filled=True)
    if weight.shape[0] % _checks.count("groups", groups):
        raise ValueError(f"groups, {groups}, must divide axis 0 of the weight, of shape {weight.shape}")
    before, taps = pair("before", before, 0), pair("the kernel", weight.shape[2:])
    surplus = after[0] - before[0], after[1] - before[1]
    return Geometry(taps, pair("stride", stride), before, pair("dilation", dilation), groups, surplus)


@operation("conv2d", convolution.CONVOLUTION, save=_save_convolution, optional=2)
def conv2d(x: Value, weight: Value, bias: Value | None, *, after: Any, **window: Any) -> Value:
    x, weight, bias = floats(x, weight, bias)
    g = _geometry(weight, after=pair("after", after, 0), **window)
    return convolution.conv2d(x, weight, dense("bias", bias, weight.shape[:1]), g, active().winograd)


@operation("conv_transpose2d", convolution.TRANSPOSED, save=_save_convolution)
def conv_transpose2d(x: Value, weight: Value, *, after: Any, **window: Any) -> Value:
    (x, weight), after = floats(x, weight), pair("after", after, -_checks.LARGEST_SETTING)
    extra: Any = tuple(_sizes.maximum(-each, 0) for each in after)
    g = _geometry(weight, after=(after[0] + extra[0], after[1] + extra[1]), **window)
    return convolution.conv_transpose2d(x, weight, None, g, extra, active().winograd)


def _save_batch_norm(node: Node, _: Graph) -> Step:
    return Step("batch_norm", node.inputs[:5], {"eps": node.attributes["eps"]})


@operation("batch_norm", batch_norm.BATCH_NORM, save=_save_batch_norm, optional=3)
def normalise_channels(x: Value, weight: Value, bias: Value, mean: Any, variance: Any, *, eps: Any) -> Value:
    """Without a mean and a variance it takes the batch's."""
    check_rank("the weight", weight, 1, filled=True)
    if (mean is None) != (variance is None):
        raise ValueError("it takes both a mean and a variance, or neither")
    x, *state = floats(x, weight, bias, mean, variance)
    weight, bias, mean, variance = (dense("each channel's numbers", each, weight.shape) for each in state)
    statistics: Any = (mean, variance, None) if mean else ()
    return batch_norm.batch_norm(x, weight, bias, statistics, _checks.non_negative("eps", eps), 0.0, False)


@operation("group_norm", group_norm.GROUP_NORM)
def normalise_groups(x: Value, weight: Value, bias: Value, *, groups: Any, eps: Any) -> Value:
    check_rank("the weight", weight, 1, filled=True)
    if weight.size % _checks.count("groups", groups):
        raise ValueError(f"groups, {groups}, must divide the {weight.size} channels")
    x, weight, bias = floats(x, weight, bias)
    weight, bias = shapes.arrange(weight), dense("bias", bias, weight.shape)
    return group_norm.group_norm(x, weight, bias, groups, _checks.non_negative("eps", eps))


@operation("layer_norm", rowwise.LAYER_NORM)
def normalise_rows(x: Value, weight: Value, bias: Value, *, eps: Any, centred: Any) -> Value:
    check_rank("the weight", weight, max(weight.ndim, 1), filled=True)
    x, weight, bias = floats(x, weight, bias)
    weight, bias = shapes.arrange(weight), dense("bias", bias, weight.shape)
    return rowwise.layer_norm(x, weight, bias, _checks.non_negative("eps", eps), _checks.flag("centred", centred))


@operation("lrn", rowwise.RESPONSE_NORM, save=lambda node, _: Step("lrn", node.inputs[:1], node.attributes))
def normalise_responses(x: Value, *, before: Any, after: Any, gain: Any, beta: Any, k: Any) -> Value:
    before, after = pair("the channels on either side", (before, after), 0)
    gain, beta, k = _checks.number("gain", gain), _checks.number("beta", beta), _checks.number("k", k)
    return rowwise.response_norm(floats(x)[0], before, after, gain, beta, k)


def _image(x: Value) -> Value:
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ValueError(f"x must have shape (N, C, H, W) with at least one pixel, got {x.shape}")
    return floats(x)[0]


def _save_pool(node: Node, _: Graph) -> Step:
    axes, *others = node.attributes.items()
    return Step("pool", node.inputs, dict([*zip(Sliding._fields, zip(*axes[1])), *others]))


@operation("pool", pooling.SLIDING_POOL, save=_save_pool)
def pool(
    x: Value, *, kernel: Any, stride: Any, before: Any, after: Any, dilation: Any, ceil_mode: Any, kind: Any,
    count_padding: Any, divisor: Any,
) -> Value:  # fmt: skip
    sizes = pair("kernel", kernel), pair("stride", stride), pair("before", before, 0), pair("after", after, 0)
    ceil_modes = [_checks.flag("ceil_mode", each) for each in items("ceil_mode", ceil_mode, 2)]
    axes = [Sliding(*axis) for axis in zip(*sizes, pair("dilation", dilation), ceil_modes)]
    if any(max(axis.before, axis.after) >= axis.span for axis in axes):
        raise ValueError(f"the padding, {before} and {after}, must be smaller than the window")
    kind, divisor = _checks.choice("kind", kind, pooling.KINDS), _checks.optional(_checks.count)("divisor", divisor)
    return pooling.sliding_pool(_image(x), axes, kind, _checks.flag("count_padding", count_padding), divisor)


@operation("adaptive_pool", pooling.ADAPTIVE_POOL)
def _adaptive_pool(x: Value, *, size: Any, kind: Any) -> Value:
    return pooling.adaptive_pool(_image(x), pair("size", size), _checks.choice("kind", kind, pooling.KINDS))


def _save_resample(node: Node, _: Graph) -> Step:
    fields = dict(zip(resampling.Interpolation._fields, zip(*node.attributes["axes"])))
    return Step("resample", node.inputs, {name: pair for name, pair in fields.items() if name != "inputs"})


@operation("resample", resampling.RESAMPLE, save=_save_resample)
def resample(x: Value, *, kind: Any, outputs: Any, scale: Any, coordinates: Any, slope: Any) -> Value:
    for each in filter(lambda each: each is not None, items("scale", scale, 2)):
        _checks.number("scale", _sizes.example(each), 1 / _checks.LARGEST_SETTING, _checks.LARGEST_SETTING)
    kinds = [_checks.choice("kind", each, resampling.KINDS) for each in items("kind", kind, 2)]
    ways = [
        _checks.choice("coordinates", each, (*resampling.COORDINATES,)) for each in items("coordinates", coordinates, 2)
    ]
    slopes = [_checks.number("slope", each, -1e6, 1e6) for each in items("slope", slope, 2)]
    axes = zip(kinds, _image(x).shape[2:], pair("outputs", outputs), scale, ways, slopes)
    return resampling.resample(x, [resampling.Interpolation(*axis) for axis in axes])


def _save_recurrence(node: Node, _: Graph) -> Step:
    walk = node.attributes["walk"]
    attributes = dict(kind=walk.kind, time_axis=walk.time_axis, reverse=bool(walk.reverse))
    return Step("recurrence", node.inputs, attributes, node.outputs[: 1 + (walk.kind == "lstm")])


@operation("recurrence", recurrent.RECURRENCE, save=_save_recurrence, optional=2)
def recurrence(
    gates: Value, weight: Value, bias: Any, h: Any, cell: Any, *, kind: Any, time_axis: Any, reverse: Any
) -> Sequence[Value]:
    """Each step's h and an LSTM's last cell, from the input's part of the gates."""
    kind, time_axis = _checks.choice("kind", kind, (*recurrent.GATES,)), _checks.integer("time_axis", time_axis, 0, 1)
    walk = recurrent.Walk(kind, time_axis, _checks.flag("reverse", reverse))
    check_rank("the gates", gates, 3)
    check_rank("the weight", weight, 2, filled=True)
    (steps, samples), hidden = walk.sizes(gates.shape), weight.shape[1]
    if not steps or (cell and kind != "lstm"):
        raise ValueError("it takes at least one step, and only an LSTM has a cell")
    _checks.same_shape("the weight", weight.shape, (recurrent.GATES[kind] * hidden, hidden))
    _checks.same_shape("a row of the gates", gates.shape[2:], weight.shape[:1])
    gates, weight, bias, h, cell = floats(gates, weight, bias, h, cell)
    others = dense("bias", bias, weight.shape[:1]), *(dense("a state", each, (samples, hidden)) for each in (h, cell))
    return recurrent.RECURRENCE(gates, weight, *others, walk=walk)[: 1 + (kind == "lstm")]


# Losses.

operation("whole_labels", losses.WHOLE_LABELS)(lambda x: losses.WHOLE_LABELS(*floats(x)))


@operation("cross_entropy", losses.CROSS_ENTROPY, optional=2)
def _cross_entropy(
    logits: Value, labels: Value, weight: Value | None, *, ignore_index: Any, smoothing: Any, reduction: Any
) -> Value:
    check_rank("logits", logits, 2)
    logits, weight = floats(logits, weight)
    return losses.cross_entropy(logits, integers(labels), weight, ignore_index, smoothing, reduction)


@operation("kd_loss", losses.DISTILLATION)
def _kd_loss(student: Value, teacher: Value, *, temperature: Any, reduction: Any) -> Value:
    student, teacher = floats(student, teacher)
    return losses.kd(student, teacher, temperature, reduction)
