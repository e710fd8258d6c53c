"""Group normalisation, of x with its channels last in memory."""

from collections.abc import Sequence
from math import lcm, prod
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import FLOAT
from fastops._graph.value import Value
from fastops._ops import sums
from fastops._ops.elementwise import add, multiply
from fastops._ops.lowering import Lowering
from fastops._ops.reductions import for_channels, standardised
from fastops._ops.shapes import arrange, cut, reshape
from fastops._plan.arena import LINE
from fastops._plan.buffer import Buffer, channels_last
from fastops._plan.pipeline import dimensions
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.symbolic import ceil_div, even_block, maximum, minimum


def _emit(b: Lowering, kernel: str, node: Node, x: Buffer, y: Buffer | None, **arguments: Any) -> None:
    """Tasks share an image only if there are too few, and then by whole groups and cache lines."""
    (images, channels), pixels = x.shape[:2], prod(x.shape[2:])
    group_size = channels // node.attributes["groups"]
    vectors = pixels * ceil_div(channels, b.table(x.dtype).lanes)
    cycles = images * (vectors * Target.NORM_CYCLES + channels * Target.JOIN_CYCLES)
    image_block, parts = b.block(images, cycles), ceil_div(minimum(b.task_goal(cycles), b.threads), maximum(images, 1))
    channel_block = even_block(channels, ceil_div(channels, parts), lcm(group_size, LINE // x.dtype.itemsize))
    b.emit(
        kernel, x.dtype, ceil_div(images, image_block) * ceil_div(channels, channel_block), cycles,
        detail=dimensions(images, pixels, channels), scratch=[8 * minimum(channel_block, channels)] * 5, x=x, y=y,
        images=images, pixels=pixels, channels=channels, group_size=group_size, image_block=image_block,
        channel_block=channel_block, **arguments, **(b.epilogue(y) if y else {}),
    )  # fmt: skip


class GroupNorm(Op):
    """Its second output has, for each image and channel, the group's mean and inverse deviation."""

    name = "group_norm"
    inputs = dict(x=FLOAT, weight=FLOAT, bias=FLOAT)
    attributes = dict(groups=checks.count, eps=checks.non_negative)
    saved_outputs = 1
    has_epilogue = True
    is_samplewise = True

    def __call__(self, x: Value, weight: Value, bias: Value, *, groups: int, eps: float) -> Value:
        x = arrange(x, channels_last(x.ndim))
        return self.node(x, arrange(weight), arrange(bias), groups=groups, eps=eps)

    @staticmethod
    def check_groups(groups: int, channels: int) -> None:
        if channels % groups:
            raise ValueError(f"num_groups must divide num_channels, {channels}; got {groups}")

    def infer(self, x: Value, weight: Value, bias: Value, *, groups: int, eps: float) -> Sequence[Value]:
        schema.check_rank("the weight", weight, 1, filled=True)
        schema.check_shape("bias", bias, weight.shape)
        self.check_groups(groups, weight.size)
        if x.ndim < 2 or not symbolic.agree(x.shape[1], weight.size) or symbolic.is_empty(x.shape[2:]):
            raise ValueError(f"x must have shape (N, {weight.size}, ...) with at least one pixel, got {x.shape}")
        return Value(x.shape, x.dtype), Value((x.shape[0], 2 * x.shape[1]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        (x, weight, _), moments = node.inputs, node.outputs[1]
        dy = arrange(dy, channels_last(x.ndim))
        dx, partials = GROUP_NORM_GRAD(x, dy, weight, moments, groups=node.attributes["groups"])
        total, channels = sums.sum_over(partials, (0,)), weight.size
        return [dx, cut(total, 0, range(channels, 2 * channels)), cut(total, 0, range(channels))]

    def unfused(self, x: Value, weight: Value, bias: Value, *, groups: int, eps: float) -> Value:
        y = reshape(standardised(reshape(x, (x.shape[0], groups, prod(x.shape[1:]) // groups)), (2,), eps), x.shape)
        return add(multiply(y, for_channels(weight, x)), for_channels(bias, x))

    def lower(self, b: Lowering, node: Node, x: Buffer, weight: Buffer, bias: Buffer) -> list[Buffer | None]:
        y, moments = b.output(node.outputs[0], channels_last(len(x.shape))), b.output(node.outputs[1])
        _emit(b, self.name, node, x, y, weight=weight, shift=bias, moments=moments, eps=node.attributes["eps"])
        return [y, moments]


class GroupNormGrad(Op):
    """The gradient for x, and each image's part of those for the bias and the weight."""

    name = "group_norm_grad"
    has_epilogue = True

    def infer(self, x: Value, dy: Value, weight: Value, moments: Value, *, groups: int) -> Sequence[Value]:
        return Value(x.shape, x.dtype), Value(moments.shape, x.dtype)

    def lower(
        self, b: Lowering, node: Node, x: Buffer, dy: Buffer, weight: Buffer, moments: Buffer
    ) -> list[Buffer | None]:
        dx = b.output_if_needed(node.outputs[0], channels_last(len(x.shape)))
        partials = b.output(node.outputs[1])
        _emit(b, self.name, node, x, dx, dy=dy, weight=weight, moments=moments, partials=partials)
        return [dx, partials]


group_norm, GROUP_NORM_GRAD = GroupNorm(), GroupNormGrad()
