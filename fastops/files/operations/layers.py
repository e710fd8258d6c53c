"""Products, convolutions, batch norm and pooling."""

from typing import Any

from fastops._graph.graph import Graph, Node
from fastops._graph.value import Value
from fastops._ops import batch_norm, convolution, pooling, products
from fastops._plan.pool import Sliding
from fastops._plan.window import Geometry
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._trace.traced import active
from fastops.files.listing import Step
from fastops.files.operations.table import check_rank, dense, floats, image, items, operation, pair, real


def _save_product(node: Node, _: Graph) -> Step:
    return Step("matmul", node.inputs[:3], node.attributes)


@operation("matmul", products.PRODUCT, save=_save_product, optional=2)
def matmul(left: Value, right: Value, bias: Value | None, *, scale: Any) -> Value:
    stacked = left.ndim == right.ndim == 3 and bias is None and symbolic.agree(left.shape[0], right.shape[0])
    if not (stacked or left.ndim >= right.ndim == 2) or not symbolic.agree(left.shape[-1], right.shape[-2]):
        raise ValueError(f"shapes {left.shape} and {right.shape} do not fit a matrix product")
    if bias is not None:
        checks.same_shape("bias", bias.shape, (1, right.shape[1])[-max(bias.ndim, 1) :])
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
    if weight.shape[0] % checks.count("groups", groups):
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
    (x, weight), after = floats(x, weight), pair("after", after, -checks.LARGEST_SETTING)
    extra: Any = tuple(symbolic.maximum(-each, 0) for each in after)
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
    return batch_norm.batch_norm(x, weight, bias, statistics, checks.non_negative("eps", eps), 0.0, False)


def _save_pool(node: Node, _: Graph) -> Step:
    axes, *others = node.attributes.items()
    return Step("pool", node.inputs, dict([*zip(Sliding._fields, zip(*axes[1])), *others]))


@operation("pool", pooling.SLIDING_POOL, save=_save_pool)
def pool(
    x: Value, *, kernel: Any, stride: Any, before: Any, after: Any, dilation: Any, ceil_mode: Any, kind: Any,
    count_padding: Any, divisor: Any,
) -> Value:  # fmt: skip
    sizes = pair("kernel", kernel), pair("stride", stride), pair("before", before, 0), pair("after", after, 0)
    ceil_modes = [checks.flag("ceil_mode", each) for each in items("ceil_mode", ceil_mode, 2)]
    axes = [Sliding(*axis) for axis in zip(*sizes, pair("dilation", dilation), ceil_modes)]
    if any(max(axis.before, axis.after) >= axis.span for axis in axes):
        raise ValueError(f"the padding, {before} and {after}, must be smaller than the window")
    kind, divisor = checks.choice("kind", kind, pooling.KINDS), checks.optional(checks.count)("divisor", divisor)
    return pooling.sliding_pool(image(x), axes, kind, checks.flag("count_padding", count_padding), divisor)


@operation("adaptive_pool", pooling.ADAPTIVE_POOL)
def _adaptive_pool(x: Value, *, size: Any, kind: Any) -> Value:
    return pooling.adaptive_pool(image(x), pair("size", size), checks.choice("kind", kind, pooling.KINDS))
