"""Pooling of channels-last images. Its `windows` describe a table for each of the two axes."""

from collections.abc import Sequence
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import FLOAT
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops.indexing import pixels_at, places
from fastops._ops.lowering import Lowering
from fastops._ops.reductions import mean
from fastops._ops.shapes import arrange, as_one_row, as_sequences, reshape
from fastops._plan import moves, pool
from fastops._plan.buffer import CHANNELS_LAST, Buffer
from fastops._plan.pool import Sliding, Windows
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape

KINDS, SINGLE = ("max", "average"), Sliding(1, 1)


class WindowPool(Op):
    """Of x, by tables of windows. A max pool's node also gives each maximum's place in its window.

    A pass may add a batch norm's moments and bias. It then pools relu(batch norm of x), and also gives x at the places.
    """

    is_samplewise = True

    def __init__(self, kernel: str, *results: str) -> None:
        super().__init__(kernel)
        self.results = results  # as the kernel calls them

    def infer(self, x: Value, *, windows: Windows) -> Sequence[Value]:
        tallest, widest = (axis.widest for axis in windows)
        if "places" in self.results and tallest * widest > pool.LARGEST_WINDOW:
            raise ValueError(f"a max-pool window holds at most 2**24 pixels, got {tallest}x{widest}")
        return [Value((*x.shape[:2], windows.down.count, windows.across.count), x.dtype) for _ in self.results]

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value, *_: None) -> Gradients:
        chosen = node.outputs[1] if self is MAX_POOL else None
        return [POOL_GRAD(arrange(dy, CHANNELS_LAST), chosen, shape=node.inputs[0].shape, **node.attributes)]

    def lower(self, b: Lowering, node: Node, x: Buffer, *norm: Buffer) -> list[Buffer | None]:
        x, (first, *others) = moves.dense(b, x, CHANNELS_LAST), node.outputs
        y = b.temp(first.shape, first.dtype, CHANNELS_LAST)
        made = [y, *(b.temp(y.shape, y.dtype, CHANNELS_LAST) if norm or each in b.needed else None for each in others)]
        arguments = dict(zip([*self.results, "moments", "bias"], [*made, *norm]), x=x)
        node.attributes["windows"].emit(b, self.name, x, y, **arguments)
        return made


class PoolGrad(Op):
    """A pass may add the x, the moments and the sums of a batch norm before it, whose gradient then follows."""

    name = "pooling_grad"
    has_epilogue = True

    def infer(self, dy: Value, places: Value | None, *, shape: Shape, windows: Windows) -> Value:
        return Value(shape, dy.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], g: Value) -> Gradients:
        places, windows = node.inputs[1], node.attributes["windows"]
        return [TAKE_MAXIMA(g, ew.detach.node(places), windows=windows) if places else AVERAGE_POOL(g, windows=windows)]

    def lower(
        self, b: Lowering, node: Node, dy: Buffer, places: Buffer | None, x: Buffer | None = None,
        moments: Buffer | None = None, sums: Buffer | None = None,
    ) -> Buffer:  # fmt: skip
        dx, x = b.output(node.outputs[0], CHANNELS_LAST), x and moves.dense(b, x, CHANNELS_LAST)
        arguments = dict(b.epilogue(dx), dy=dy, places=places, dx=dx, x=x, moments=moments, sums=sums)
        node.attributes["windows"].emit(b, "pool_grad", dx, dx, **arguments)
        return dx


class TakeMaxima(Op):
    """x at the places where a max pool has found the maxima of another."""

    def infer(self, x: Value, places: Value, *, windows: Windows) -> Value:
        return Value(places.shape, x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        x, places = node.inputs
        return [POOL_GRAD(arrange(dy, CHANNELS_LAST), places, shape=x.shape, **node.attributes)]

    def lower(self, b: Lowering, node: Node, x: Buffer, places: Buffer) -> Buffer:
        x, y = moves.dense(b, x, CHANNELS_LAST), b.output(node.outputs[0], CHANNELS_LAST)
        node.attributes["windows"].emit(b, "take_maxima", x, y, x=x, places=places, y=y)
        return y


class Pool(Op):
    """Maxima or averages of sliding windows. An average may count the padding, or have a `divisor` of its own.

    The other attributes are the fields of a `Sliding`, each as a pair.
    """

    name = "pool"
    inputs = dict(x=FLOAT)
    attributes = dict(
        kernel=schema.sides, stride=schema.sides, before=schema.paddings, after=schema.paddings, dilation=schema.sides,
        ceil_mode=schema.each(checks.flag, 2), kind=checks.one_of(*KINDS), count_padding=checks.flag,
        divisor=checks.optional(checks.count),
    )  # fmt: skip
    has_lowering = False

    def infer(self, x: Value, **attributes: Any) -> Value:
        axes = axes_in(attributes)
        if not all(symbolic.holds(padding < axis.span) for axis in axes for padding in (axis.before, axis.after)):
            raise ValueError(
                f"the padding, {attributes['before']} and {attributes['after']}, must be smaller than the window"
            )
        schema.check_image(x)
        _check_fit(x, axes)
        pool.check_sides(*x.shape[2:])
        return Value((*x.shape[:2], *(axis.count(size) for axis, size in zip(axes, x.shape[2:]))), x.dtype)

    def decompose(self, x: Value, *, kind: str, count_padding: bool, divisor: int | None, **fields: Any) -> Value:
        windows = [axis.windows(size, count_padding) for axis, size in zip(axes_in(fields), x.shape[2:])]
        for number, axis in zip((2, 3), windows):
            if axis.dilation > 1:
                x = pixels_at(x, number, _dilated(axis))
        if divisor:
            windows = [windows[0]._replace(divisor=1), windows[1]._replace(divisor=divisor)]
        return _pooled(x, kind, Windows(*windows))


def _dilated(axis: pool.Axis) -> Value:
    """The inputs under each window in turn. Those in the padding are any others, and lie outside its table's window."""
    starts = ew.subtract(ew.multiply(reshape(places(axis.count), (axis.count, 1)), axis.stride), axis.before)
    inputs = ew.remainder(ew.add(starts, ew.multiply(places(axis.kernel), axis.dilation)), axis.size)
    return reshape(inputs, (inputs.size,))


class AdaptivePool(Op):
    """The maxima or averages of as many windows as `size` asks for."""

    name = "adaptive_pool"
    inputs = dict(x=FLOAT)
    attributes = dict(size=schema.sides, kind=checks.one_of(*KINDS))
    has_lowering = False

    def __call__(self, x: Value, size: Shape, kind: str = "average") -> Value:
        schema.check_image(x)
        if kind == "max" and symbolic.same(x.shape[2:], size):
            return x
        if kind == "average" and symbolic.same(size, (1, 1)):  # a reduction shares one image's pixels among threads
            return mean(x, (2, 3), keepdims=True)
        return self.node(x, size=size, kind=kind)

    def infer(self, x: Value, *, size: Shape, kind: str) -> Value:
        pool.check_sides(*x.shape[2:], *size)
        return Value((*x.shape[:2], *size), x.dtype)

    def decompose(self, x: Value, *, size: Shape, kind: str) -> Value:
        return _pooled(x, kind, Windows(*map(pool.Axis, x.shape[2:], size)))


pool2d, adaptive_pool = Pool(), AdaptivePool()
AVERAGE_POOL, MAX_POOL = WindowPool("average_pool", "y"), WindowPool("max_pool", "y", "places")
NORM_POOL, POOL_GRAD, TAKE_MAXIMA = WindowPool("max_pool", "y", "places", "chosen"), PoolGrad(), TakeMaxima()


def axes_in(attributes: dict[str, Any]) -> list[Sliding]:
    return [Sliding(*axis) for axis in zip(*(attributes[name] for name in Sliding._fields))]


def attributes_of(axes: Sequence[Sliding]) -> dict[str, Any]:
    return dict(zip(Sliding._fields, zip(*axes)))


def check_padding(kernel_size: Shape, padding: Shape) -> None:
    if any(2 * each > kernel for each, kernel in zip(padding, kernel_size)):
        raise ValueError(f"padding must be at most half of kernel_size, {kernel_size}; got {padding}")


def _check_fit(x: Value, axes: Sequence[Sliding]) -> None:
    if not all(symbolic.holds(axis.count(size) >= 1) for axis, size in zip(axes, x.shape[2:])):
        kernel, padding = zip(*((axis.kernel, axis.before) for axis in axes))
        raise ValueError(f"kernel_size {kernel} with padding {padding} does not fit x of shape {x.shape}")


def _pooled(x: Value, kind: str, windows: Windows) -> Value:
    return MAX_POOL(x, windows=windows)[0] if kind == "max" else AVERAGE_POOL(x, windows=windows)


def sliding_pool(
    x: Value, axes: Sequence[Sliding], kind: str, count_padding: bool = False, divisor: int | None = None
) -> Value:
    """Pools (N, C, H, W) images or, with one axis, (N, C, L) sequences."""
    if len(axes) == 2:
        return pool2d(x, **attributes_of(axes), kind=kind, count_padding=count_padding, divisor=divisor)
    if x.ndim != 3 or symbolic.is_empty(x.shape[2:]):
        raise ValueError(f"x must have shape (N, C, L) with a length of at least 1, got {x.shape}")
    _check_fit(x, axes)
    return as_sequences(sliding_pool(as_one_row(x), (SINGLE, *axes), kind, count_padding, divisor))
