"""Batch normalisation, of x with its channels last in memory, or of large planes in C's order."""

from collections.abc import Sequence
from math import prod
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import FLOAT, INTERNAL, optional
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops.lowering import Lowering
from fastops._ops.reductions import for_channels, standardised
from fastops._ops.shapes import Arrange, arrange, cut
from fastops._plan import moves, reduce
from fastops._plan.buffer import Buffer, channels_last
from fastops._plan.pipeline import dimensions
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._support.symbolic import ceil_div, minimum

NORM_RUN, PLANE_RUN = 32, 1024  # as in fastops/kernels/column_sums.h and batch_norm.c


def _plane(x: Buffer) -> int:
    """The pixels of a channel that lie together, or 0 unless those are enough to work along them."""
    pixels = prod(x.shape[2:])
    return pixels if x.is_dense() and pixels >= Target.SMALLEST_PLANE else 0


def _order(x: Buffer) -> Shape | None:
    return None if _plane(x) else channels_last(len(x.shape))


class ArrangeForNorm(Arrange):
    """x, in the order in which `like` is normalised."""

    layout_input = 1

    def lower(self, b: Lowering, node: Node, *inputs: Buffer) -> Buffer:
        return moves.dense(b, inputs[0], _order(inputs[1] or inputs[0]))


def _sizes(b: Lowering, x: Buffer) -> tuple[dict[str, Any], float]:
    """The kernels' sizes, and the cycles of one pass."""
    rows, channels, plane = x.size // x.shape[1], x.shape[1], _plane(x)
    vectors = x.size // (plane or channels) * ceil_div(plane or channels, b.table(x.dtype).lanes)
    return dict(x=x, rows=rows, channels=channels, plane=plane), vectors * 2 * Target.PASS_CYCLES


def _sum_splits(b: Lowering, kernel: str, x: Buffer, **arguments: Any) -> dict[str, Any]:
    """Emits one of the two summing kernels, and returns its `norm_splits`."""
    splits, cycles = _sizes(b, x)
    rows, channels, plane = splits["rows"], splits["channels"], splits["plane"]
    run = minimum(plane, PLANE_RUN) or NORM_RUN
    split = b.split(rows, cycles, 8 * channels * x.dtype.itemsize, run, run=run)
    splits.update(partials=b.temp((ceil_div(rows, split), 2 * channels), x.dtype), row_split=split)
    b.emit(kernel, x.dtype, ceil_div(rows, split), cycles, detail=dimensions(rows, channels), **splits, **arguments)
    return splits


def _map_rows(b: Lowering, kernel: str, x: Buffer, **arguments: Any) -> None:
    sizes, cycles = _sizes(b, x)
    runs = x.size // (sizes["plane"] or sizes["channels"])
    block, detail = b.block(runs, cycles), dimensions(sizes["rows"], sizes["channels"])
    b.emit(kernel, x.dtype, ceil_div(runs, block), cycles, detail=detail, block=block, **sizes, **arguments)


class BatchNorm(Op):
    """Without a mean and a variance it takes the batch's. Its node's second output is the kernels' `moments`."""

    name = "batch_norm"
    inputs = dict(x=FLOAT, weight=FLOAT, bias=FLOAT, mean=optional(FLOAT), variance=optional(FLOAT), batches=INTERNAL)
    attributes = dict(eps=checks.non_negative)
    saved_outputs = 1
    has_epilogue = True

    def __call__(
        self, x: Value, weight: Value, bias: Value, mean: Value | None = None, variance: Value | None = None,
        batches: Value | None = None, *, eps: float, momentum: float | None = 0.0, training: bool = False,
    ) -> Value:  # fmt: skip
        """In `training` it takes the batch's statistics, and updates the running ones."""
        state = [each and arrange(each) for each in (weight, bias, mean, variance)]
        by_batch = (training or mean is None) and not symbolic.is_empty(x.shape)
        x = ARRANGE_FOR_NORM.node(x, None)
        return self.node(x, *state, batches, eps=eps, momentum=momentum, by_batch=by_batch)

    def infer(
        self, x: Value, weight: Value, bias: Value, mean: Value | None, variance: Value | None, batches: Value | None,
        *, eps: float, momentum: float | None, by_batch: bool,
    ) -> Sequence[Value]:  # fmt: skip
        schema.check_rank("the weight", weight, 1, filled=True)
        for each in bias, mean, variance:
            schema.check_shape("each channel's numbers", each, weight.shape)
        if (mean is None) != (variance is None):
            raise ValueError("it takes both a mean and a variance, or neither")
        channels = weight.size
        if x.ndim < 2 or not symbolic.agree(x.shape[1], channels):
            raise ValueError(f"x must have shape (N, {channels}) or (N, {channels}, H, W), got {x.shape}")
        if by_batch and symbolic.same(x.size, channels):
            advice = "; call eval()" if mean else ""
            raise ValueError(f"training needs more than one value in each channel, got shape {x.shape}{advice}")
        return Value(x.shape, x.dtype), Value((3, x.shape[1]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        x, moments, dy = node.inputs[0], node.outputs[1], ARRANGE_FOR_NORM.node(dy, node.inputs[0])
        sums, channels = GRAD_SUMS(x, dy, moments), x.shape[1]
        d_bias, d_weight = cut(sums, 0, range(channels)), cut(sums, 0, range(channels, 2 * channels))
        return [INPUT_GRAD(x, dy, moments, sums if node.attributes["by_batch"] else None), d_weight, d_bias]

    def unfused(self, x: Value, *state: Any, eps: float, momentum: float | None, by_batch: bool) -> Value:
        weight, bias, mean, variance = (each and for_channels(each, x) for each in state[:4])
        if by_batch or mean is None:
            y = standardised(x, (0, *range(2, x.ndim)), eps)
        else:
            y = ew.divide(ew.subtract(x, mean), ew.sqrt(ew.add(variance, eps)))
        return ew.add(ew.multiply(y, weight), bias)

    def lower(
        self, b: Lowering, node: Node, x: Buffer, weight: Buffer, bias: Buffer, *statistics: Buffer | None
    ) -> list[Buffer | None]:
        eps, momentum, by_batch = (node.attributes[name] for name in ("eps", "momentum", "by_batch"))
        y, moments = b.output(node.outputs[0], _order(x)), b.output(node.outputs[1])
        b.emit(
            "batch_norm_moments", x.dtype, weight=weight, moments=moments, eps=eps,
            momentum=-1 if momentum is None else momentum,
            **(_sum_splits(b, "batch_norm_sums", x) if by_batch else dict(channels=x.shape[1])),
            **dict(zip(("running_mean", "running_var", "batches"), statistics)),
        )  # fmt: skip
        if node.outputs[0] in b.needed:
            _map_rows(b, "batch_norm", x, moments=moments, y=y, bias=bias, **b.epilogue(y))
        return [y, moments]

    def writes(self, node: Node) -> Sequence[Value]:
        return [value for value in node.inputs[3:6] if value] if node.attributes["by_batch"] else ()

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return not node.attributes["by_batch"]


class GradSums(Op):
    """The bias's gradient, and then the weight's."""

    name = "batch_norm_grad"

    def infer(self, x: Value, dy: Value, moments: Value) -> Value:
        return Value((2 * x.shape[1],), x.dtype)

    def lower(self, b: Lowering, node: Node, x: Buffer, dy: Buffer, moments: Buffer) -> Buffer:
        sums = b.output(node.outputs[0])
        reduce.sum_rows(b, _sum_splits(b, "batch_norm_grad_sums", x, dy=dy, moments=moments)["partials"], sums)
        return sums


class BatchNormGrad(Op):
    """The gradient for x."""

    name = "batch_norm_grad"
    has_epilogue = True

    def lower(self, b: Lowering, node: Node, x: Buffer, dy: Buffer, moments: Buffer, sums: Buffer | None) -> Buffer:
        dx = b.output(node.outputs[0], _order(x))
        _map_rows(b, "batch_norm_grad", x, dy=dy, moments=moments, sums=sums, y=dx, **b.epilogue(dx))
        return dx


batch_norm, ARRANGE_FOR_NORM, GRAD_SUMS, INPUT_GRAD = BatchNorm(), ArrangeForNorm(), GradSums(), BatchNormGrad()
