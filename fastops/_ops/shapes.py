"""Views, which copy nothing, and the operations that only move elements."""

from bisect import bisect, insort
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import ANY, NUMBER
from fastops._graph.value import Value
from fastops._ops.lowering import Lowering
from fastops._plan import moves, stored
from fastops._plan.buffer import CHANNELS_LAST, Buffer
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


class Alias(Op):
    """x under another name."""

    name = "alias"
    inputs = dict(x=ANY)
    is_samplewise = True

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [dy]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        return x


class Arrange(Op):
    """x, dense in a memory order, by default C's. As a node of its own, one copy serves both forward and backward."""

    name = "arrange"
    is_samplewise = True

    def __call__(self, x: Value, order: Shape | None = None) -> Value:
        held = current().held.get(x)
        return x if order is None and held and stored.is_dense(held.array) else self.node(x, order=order)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [dy]

    def lower(self, b: Lowering, node: Node, *inputs: Buffer) -> Buffer:
        return moves.dense(b, inputs[0], node.attributes["order"])

    def decompose(self, x: Value, *others: Any, **attributes: Any) -> Value:
        return x  # a file holds no memory orders


class Private(Op):
    """x in dense memory of its own, which later nodes may change, and which no change of theirs reaches."""

    def lower(self, b: Lowering, node: Node, *inputs: Buffer) -> Buffer:
        own = moves.private(b, inputs[0], b.taken, None)
        b.end_wave()  # an argument that is still being read may be a view of the weights
        return own


class Reshape(Op):
    name = "reshape"
    inputs = dict(x=ANY)
    attributes = dict(shape=schema.shape)

    def __call__(self, x: Value, shape: Shape) -> Value:
        if current().simplifying and (earlier := current().made_by(x, self)):
            x = earlier.inputs[0]
        return x if symbolic.same(shape, x.shape) else self.node(x, shape=shape)

    def infer(self, x: Value, *, shape: Shape) -> Value:
        if not symbolic.agree(prod(shape), x.size):
            raise ValueError(f"cannot reshape {x.shape} into {shape}")
        return Value(shape, x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [reshape(dy, node.inputs[0].shape)]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        shape = node.outputs[0].shape
        if len(shape) == 4 and len(x.shape) > 4 and x.shape[-2:] == shape[2:] and x.order[-1] < len(x.shape) - 2:
            x = x if x.try_reshape(shape) else _channels_last_copy(b, x, shape)  # as after a shuffle of channels
        return moves.reshape(b, x, *shape)

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.inputs[0].shape[:1] == node.outputs[0].shape[:1]


def _channels_last_copy(b: Lowering, x: Buffer, shape: Shape) -> Buffer:
    """The last two axes of x are the rows and columns of images of this shape."""
    if (y := b.temp(shape, x.dtype, CHANNELS_LAST).try_reshape(x.shape)) is not None:
        moves.copy(b, x, y)
    return y or x


class Transpose(Op):
    name = "transpose"
    inputs = dict(x=ANY)
    attributes = dict(axes=schema.axes)

    def __call__(self, x: Value, axes: Shape) -> Value:
        if current().simplifying and (earlier := current().made_by(x, self)):
            x, axes = earlier.inputs[0], tuple(earlier.attributes["axes"][axis] for axis in axes)
        return x if axes == tuple(range(x.ndim)) else self.node(x, axes=axes)

    def infer(self, x: Value, *, axes: Shape) -> Value:
        if sorted(axes) != list(range(x.ndim)):
            raise ValueError(f"axes must name each axis once, for shape {x.shape}; got {axes}")
        return Value(tuple([x.shape[axis] for axis in axes]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [transpose(dy, inverse(node.attributes["axes"]))]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        return x.transpose(*node.attributes["axes"])

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.attributes["axes"][0] == 0


class Slice(Op):
    """`count` places along an axis, from `start` on and `step` apart."""

    name = "slice"
    inputs = dict(x=ANY)
    attributes = dict(
        axis=checks.integer, start=partial(checks.size, least=-(2**63)), count=checks.size, step=checks.integer
    )

    def __call__(self, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
        axis = checks.axis(axis, x.shape)
        if (is_empty := symbolic.same(count, 0)) or symbolic.same(count, 1):
            start, step = 0 if is_empty else start, 1  # so that no unused number can overflow an offset
        whole = symbolic.same((step, count), (1, x.shape[axis])) and symbolic.holds(start == 0)
        return x if whole else self.node(x, axis=axis, start=start, count=count, step=step)

    def infer(self, x: Value, *, axis: int, start: int, count: int, step: int) -> Value:
        size, last = x.shape[axis], start + (count - 1) * step
        fits = (count <= 0) | (start >= 0) & (start < size) & (last >= 0) & (last < size)
        if not step or not symbolic.holds(fits):
            raise ValueError(f"{count} places from {start} on, {step} apart, do not fit axis {axis} of shape {x.shape}")
        return Value(resized(x.shape, axis, count), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        axis, start, count, step = (node.attributes[name] for name in ("axis", "start", "count", "step"))
        if step < 0:
            dy, start, step = cut(dy, axis, slice(None, None, -1)), start + (count - 1) * step, -step
        return [place([dy], axis, [start], node.inputs[0].shape[axis], step)]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        return x.slice(**node.attributes)

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.attributes["axis"] != 0


class Place(Op):
    """Parts at their `starts` along an axis of `size`, and zeros between them. Files hold its two uses below."""

    name = "place"

    def __call__(self, parts: Sequence[Value], axis: int, starts: Sequence[int], size: int, step: int = 1) -> Value:
        if len(parts) == 1 and symbolic.same(parts[0].shape[axis], size):
            return parts[0]
        return self.node(*parts, axis=axis, starts=tuple(starts), size=size, step=step)

    def infer(self, *parts: Value, axis: int, starts: Shape, size: int, step: int) -> Value:
        return Value(resized(parts[0].shape, axis, size), parts[0].dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        axis, starts, step = (node.attributes[name] for name in ("axis", "starts", "step"))
        return [view(dy, axis, start, part.shape[axis], step) for part, start in zip(node.inputs, starts)]

    def lower(self, b: Lowering, node: Node, *parts: Buffer) -> Buffer:
        axis, images = node.attributes["axis"], len(parts[0].shape) == 4
        order = CHANNELS_LAST if images and 1 in (axis, parts[0].order[3]) else None
        y = b.joined.get(node.outputs[0]) or b.output(node.outputs[0], order)
        if sum(part.shape[axis] for part in parts) < y.shape[axis]:
            moves.combine(b, None, y)
        for part, start in zip(parts, node.attributes["starts"]):
            if part.storage is not y.storage:  # else it was made there
                moves.copy(b, part, y.slice(axis, start, part.shape[axis], node.attributes["step"]))
        return y

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.attributes["axis"] != 0 and all(batched)

    def as_stored(self, node: Node) -> Node:
        axis, before = node.attributes["axis"], node.attributes["starts"][0]
        if len(node.inputs) > 1:
            return node._replace(op=concatenate, attributes=dict(axis=axis))
        after = node.attributes["size"] - before - node.inputs[0].shape[axis]
        return node._replace(op=pad, attributes=dict(axis=axis, before=before, after=after))


class Concatenate(Op):
    name = "concatenate"
    inputs = dict(part=NUMBER)
    attributes = dict(axis=checks.integer)
    is_variadic = True

    def __call__(self, *parts: Value, axis: int) -> Value:
        axis = checks.axis(axis, parts[0].shape)
        others = [(part.ndim, *resized(part.shape, axis, 0)) for part in parts]
        if not all(symbolic.agree(each, others[0]) for each in others):
            raise ValueError(f"the arrays must agree on every axis but {axis}, got shapes {[p.shape for p in parts]}")
        *starts, size = accumulate((part.shape[axis] for part in parts), initial=0)
        return place(parts, axis, starts, size)


class Pad(Op):
    """Pads one axis with zeros."""

    name = "pad"
    inputs = dict(x=ANY)
    attributes = dict(axis=checks.integer, before=checks.size, after=checks.size)

    def __call__(self, x: Value, axis: int, before: int, after: int) -> Value:
        axis = checks.axis(axis, x.shape)
        return place([x], axis, [before], before + x.shape[axis] + after)


alias, arrange, private = Alias(), Arrange(), Private()
reshape, transpose, view = Reshape(), Transpose(), Slice()
place, concatenate, pad = Place(), Concatenate(), Pad()


def distinct(x: Value) -> Value:
    """An alias that is a new value even while equal nodes are shared, so that it has a gradient of its own."""
    graph, y = current(), Value(x.shape, x.dtype)
    graph.append(Node(alias, (x,), {}, (y,), graph.layers))
    return y


def as_matrix(x: Value) -> Value:
    """All axes but the last become the rows."""
    return reshape(x, (prod(x.shape[:-1]), x.shape[-1]))


def as_one_row(x: Value) -> Value:
    """(N, C, L) sequences as (N, C, 1, L) images."""
    return reshape(x, (*x.shape[:2], 1, x.shape[2]))


def as_sequences(x: Value) -> Value:
    """Undoes `as_one_row`."""
    return reshape(x, (*x.shape[:2], x.shape[3]))


def swap_last_two(x: Value) -> Value:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def move_axis(x: Value, source: int, destination: int) -> Value:
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return transpose(x, tuple(axes))


def cut(x: Value, axis: int, places: slice | range) -> Value:
    """A range must rise."""
    return view(x, axis, *symbolic.sliced(x.shape[axis], slice(places.start, places.stop, places.step)))


def merge_placed(terms: Sequence[Value]) -> list[Value]:
    """Fewer terms with the same sum, from outputs of `place`: parts that lie apart along one axis share a node.

    The gradients of a split, or of a loop over time steps, so cost one pass and not one for each part.
    """
    groups: list[tuple[Any, _Filled, list[Value], list[int]]] = []  # (axis, size and step; filled; parts; starts)
    for node in map(current().producers.__getitem__, terms):
        axis, _, step = frame = tuple(node.attributes[name] for name in ("axis", "size", "step"))
        runs = [
            (start % step, start // step, part.shape[axis])
            for part, start in zip(node.inputs, node.attributes["starts"])
        ]
        group = next((g for g in groups if symbolic.same(g[0], frame) and all(map(g[1].has_room, runs))), None)
        if group is None:
            groups.append(group := (frame, _Filled(), [], []))
        group[1].add(runs)
        group[2].extend(node.inputs)
        group[3].extend(node.attributes["starts"])
    return [place(parts, axis, starts, size, step) for (axis, size, step), _, parts, starts in groups]


class _Filled:
    """Runs of places that lie apart. Each is its phase of the step, its first place in that phase, and its count."""

    def __init__(self) -> None:
        self._runs: list[Shape] = []  # sorted

    def has_room(self, run: Shape) -> bool:
        at = bisect(self._runs, run)
        pairs = pairwise([*self._runs[max(at - 1, 0) : at], run, *self._runs[at : at + 1]])
        return not run[2] or all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in pairs)

    def add(self, runs: Sequence[Shape]) -> None:
        for run in runs:
            if run[2]:
                insort(self._runs, run)
