"""Pooling of channels-last images. Its `windows` hold a table for each of the two axes."""

from collections.abc import Sequence

from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.lowering import Lowering
from fastops._graph.value import Value
from fastops._ops.reductions import mean
from fastops._ops.shapes import arrange
from fastops._plan import moves, pool
from fastops._plan.buffer import CHANNELS_LAST, Buffer, Shape
from fastops._plan.pool import Windows


class AveragePool(Op):
    def infer(self, x: Value, *, windows: Windows) -> Value | Sequence[Value]:
        return Value((*x.shape[:2], len(windows.down), len(windows.across)), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value, *_: None) -> Gradients:
        places = node.outputs[1] if len(node.outputs) > 1 else None
        return [POOL_GRAD(arrange(dy, CHANNELS_LAST), places, shape=node.inputs[0].shape, **node.attributes)]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer | list[Buffer | None]:
        return node.attributes["windows"].average(b, moves.dense(b, x, CHANNELS_LAST))

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return True


class MaxPool(AveragePool):
    """Its second output is each maximum's place in its window."""

    def infer(self, x: Value, *, windows: Windows) -> Sequence[Value]:
        tallest, widest = windows.extent
        if tallest * widest > pool.LARGEST_WINDOW:
            raise ValueError(f"a max-pool window holds at most 2**24 pixels, got {tallest}x{widest}")
        return [Value((*x.shape[:2], len(windows.down), len(windows.across)), x.dtype) for _ in range(2)]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> list[Buffer | None]:
        x = moves.dense(b, x, CHANNELS_LAST)
        return [*node.attributes["windows"].maximum(b, x, with_places=node.outputs[1] in b.needed)]


class PoolGrad(Op):
    has_epilogue = True

    def infer(self, dy: Value, places: Value | None, *, shape: Shape, windows: Windows) -> Value:
        return Value(shape, dy.dtype)

    def lower(self, b: Lowering, node: Node, dy: Buffer, places: Buffer | None) -> Buffer:
        dx = b.output(node.outputs[0], CHANNELS_LAST)
        node.attributes["windows"].grad(b, dy, places, dx, **b.epilogue(dx))
        return dx


class NormPool(Op):
    """The maxima of relu(batch norm of x), their places, and x at those. Only a pass makes it, after the gradient."""

    def infer(self, x: Value, moments: Value, bias: Value, *, windows: Windows) -> Sequence[Value]:
        return [Value((*x.shape[:2], len(windows.down), len(windows.across)), x.dtype) for _ in range(3)]

    def lower(self, b: Lowering, node: Node, x: Buffer, moments: Buffer, bias: Buffer) -> list[Buffer | None]:
        return node.attributes["windows"].maximum_of_norm(b, moves.dense(b, x, CHANNELS_LAST), moments, bias)


class NormPoolGrad(Op):
    """The gradient of a max pool, and then that of the batch norm of x before it."""

    has_epilogue = True

    def lower(
        self, b: Lowering, node: Node, x: Buffer, dy: Buffer, places: Buffer, moments: Buffer, sums: Buffer | None
    ) -> Buffer:
        dx, x = b.output(node.outputs[0], CHANNELS_LAST), moves.dense(b, x, CHANNELS_LAST)
        node.attributes["windows"].grad(b, dy, places, dx, x=x, moments=moments, sums=sums, **b.epilogue(dx))
        return dx


NORM_POOL, NORM_POOL_GRAD = NormPool("norm_pool"), NormPoolGrad("norm_pool_grad")
average_pool, MAX_POOL, POOL_GRAD = AveragePool("average_pool"), MaxPool("max_pool"), PoolGrad("pooling_grad")


def max_pool(x: Value, *, windows: Windows) -> Value:
    return MAX_POOL(x, windows=windows)[0]


def adaptive_average_pool(x: Value, size: Shape) -> Value:
    if size == (1, 1):  # a reduction shares one image's pixels among threads
        return mean(x, (2, 3), keepdims=True)
    return average_pool(x, windows=Windows(*map(pool.adaptive, x.shape[2:], size)))
