"""Indexing in a trace, by NumPy's rules: reading, and writing."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, shapes, sums, writes
from fastops._ops.writes import Window
from fastops._support import checks, symbolic
from fastops._support.arrays import BOOL, FLOAT32, FLOAT64, INT64, Shape
from fastops._trace import hosts
from fastops._trace.traced import FUNCTIONS, Traced, active, as_dtype, condition, implements, lift, operand, unread
from fastops._trace.tracer import users_frame

Indices = Traced | np.ndarray


def _indices(given: Any) -> Indices:
    found = operand(given, "an index")
    if not isinstance(found, Traced) and not found.ndim and found.dtype.kind == "i":  # it may be symbolic
        found = lift(found)
    if found.dtype.kind == "f" and (found.size or isinstance(found, Traced)):
        raise TypeError(f"an index must hold integers, got dtype {found.dtype}; convert it with astype(int)")
    return found


def _checked(indices: Indices, axis: int, size: int, name: str) -> Value:
    """Counted from the start. Constants are checked now, and other indices in every run."""
    if not isinstance(indices, np.ndarray) or (current().for_file and symbolic.is_symbolic(size)):
        frame = users_frame()  # a run-time error has no traceback into the traced code
        culprit = f"{name} in {frame.f_code.co_filename}, line {frame.f_lineno}"
        return indexing.check_indices(as_dtype(indices, INT64), axis, size, culprit)
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not -size <= int(index) < size:
            raise IndexError(f"{name}: {indexing.out_of_range(index, axis, size)}")
    places = as_dtype(indices.astype(INT64), INT64)
    from_end = np.asarray(indices < 0)
    return ew.add(places, ew.multiply(as_dtype(from_end, INT64), size)) if from_end.any() else places


def _flat(shape: Shape, indices: Sequence[Value]) -> Value:
    """The places in C's order, of indices along these axes."""
    flat = indices[0]
    for size, index in zip(shape[1:], indices[1:]):
        flat = ew.add(ew.multiply(flat, size), index)
    return flat


def gather(x: Value, first: int, indices: Sequence[Value]) -> Value:
    """Puts the axes of the indices, which broadcast, in the place of as many axes of x, from `first` on."""
    return indexing.gather(x, first, first + len(indices), _flat(x.shape[first:], indices))


def count_true(mask: Value, axes: Any, keepdims: bool = False) -> Value:
    """Summed in the narrowest floats that are exact."""
    is_short = not current().for_file and mask.size <= 2**24
    return ew.cast(sums.sum_over(ew.cast(mask, FLOAT32 if is_short else FLOAT64), axes, keepdims), INT64)


def true_places(mask: Value) -> Value:
    """In C's order. Their number is learned when the plan runs."""
    known = active().known
    if (key := (true_places, id(mask))) not in known:
        count = hosts.size_of(count_true(mask, None), symbolic.example(mask.size))
        known[key] = writes.nonzero(shapes.reshape(mask, (mask.size,)), count=count), mask
    return known[key][0]


def grid(shape: Shape) -> list[Value]:
    """The places along each axis, shaped to broadcast together."""
    ones = (1,) * len(shape)
    return [shapes.reshape(indexing.places(size), shapes.resized(ones, axis, size)) for axis, size in enumerate(shape)]


def _is_mask(item: Any) -> bool:
    return isinstance(item, (Traced, np.ndarray)) and item.dtype == BOOL


class _Selection:
    """What a key selects of a shape. The `windows` come first, and their result is reshaped to `shape`.

    The `arrays` then index some of its axes. A mask has one axis there, however many it spans.
    """

    def __init__(self, whole: Shape, key: Any) -> None:
        items = list(key) if isinstance(key, tuple) else [key]
        items = [
            i if i is None or i is ... or isinstance(i, slice) or symbolic.is_whole(i) else _indices(i) for i in items
        ]
        has_arrays = any(isinstance(item, (Traced, np.ndarray)) for item in items)
        choosing = [place for place, i in enumerate(items) if not (i is None or i is ... or isinstance(i, slice))]
        self._are_adjacent = not choosing or choosing[-1] - choosing[0] < len(choosing)
        spare = len(whole) - sum(i.ndim if _is_mask(i) else i is not None and i is not ... for i in items)
        if spare < 0 or sum(item is ... for item in items) > 1:
            raise IndexError(f"a value of shape {whole} takes at most {len(whole)} indices and one ellipsis")
        if not any(item is ... for item in items):
            items.append(...)
        self.windows, self.arrays, shape, axis = list[Window](), dict[int, Any](), list[int](), 0
        item: Any
        for item in [each for given in items for each in ([slice(None)] * spare if given is ... else [given])]:
            if item is None:
                shape.append(1)
                continue
            sizes = whole[axis : axis + (item.ndim if _is_mask(item) else 1)]
            if _is_mask(item):
                if not symbolic.agree(item.shape, sizes):
                    raise IndexError(
                        f"indexing: a mask of shape {item.shape} does not fit shape {whole} at axis {axis}"
                    )
                self.arrays[len(shape)] = item
                shape.append(prod(sizes))
            elif isinstance(item, slice):
                self.windows.append(Window(axis, *symbolic.sliced(sizes[0], item)))
                shape.append(self.windows[-1].count)
            elif has_arrays:
                self.arrays[len(shape)] = _checked(_indices(item), axis, sizes[0], "indexing")
                shape.append(sizes[0])
            else:
                self.windows.append(Window(axis, _from_start(item, axis, sizes[0]), 1, 1))
            axis += len(sizes)
        self.shape = tuple(shape)

    def _order(self) -> Shape:
        """Of the axes, with the arrays' side by side. Unless they stand so in the key, they come first."""
        others = [axis for axis in range(len(self.shape)) if axis not in self.arrays]
        return tuple(range(len(self.shape))) if self._are_adjacent else (*self.arrays, *others)

    def _places(self) -> list[Value]:
        found = [_places_in(x) if _is_mask(x) else x for x in self.arrays.values()]
        with checks.blaming("indexing"):
            sums.broadcast_shapes(*(indices.shape for indices in found))
        return found

    def read(self, x: Value) -> Value:
        x = shapes.reshape(writes.inside(x, self.windows), self.shape)
        if not self.arrays:
            return x
        order = self._order()
        return gather(shapes.transpose(x, order), order.index(min(self.arrays)), self._places())

    def write(self, x: Value, new: Value, kind: str) -> tuple[Value, Value]:
        """x after the write, and the view of x that has been written to."""
        window = writes.inside(x, self.windows)
        part = shapes.reshape(window, self.shape)
        if self.arrays:
            part = self._chosen(part, new, kind) or self._scattered(part, new, kind)
        elif kind == "set":
            part = _spread(new, self.shape)
        else:
            part = lift(COMBINATIONS[kind](Traced(part), Traced(_spread(new, self.shape)))).value
        part = shapes.reshape(part, window.shape)
        return part if window is x else writes.update(x, part, self.windows), window

    def _chosen(self, x: Value, new: Value, kind: str) -> Value | None:
        """Under one traced mask, a value that is the same for all its places needs no shape that depends on it."""
        (axis, mask), *others = self.arrays.items()
        later = x.ndim - 1 - axis
        if (
            others
            or kind != "set"
            or not isinstance(mask, Traced)
            or (new.ndim > later and not symbolic.same(new.shape[-1 - later], 1))
        ):
            return None
        return ew.where(shapes.reshape(mask.value, (mask.size, *[1] * later)), _spread(new, x.shape), x)

    def _scattered(self, x: Value, new: Value, kind: str) -> Value:
        x = shapes.transpose(x, order := self._order())
        first = order.index(min(self.arrays))
        before, after, places = (
            x.shape[:first],
            x.shape[first + len(self.arrays) :],
            _flat(x.shape[first:], self._places()),
        )
        table = shapes.reshape(x, (prod(before), prod(x.shape[first : first + len(self.arrays)]), prod(after)))
        updates = shapes.reshape(
            _spread(new, (*before, *places.shape, *after)), (prod(before), places.size, prod(after))
        )
        kind = "max" if kind == "add" and x.dtype == BOOL else kind
        table = writes.scatter.node(table, updates, shapes.reshape(places, (places.size,)), kind=kind)
        return shapes.transpose(shapes.reshape(table, x.shape), shapes.inverse(order))


COMBINATIONS = dict(add=np.add, max=np.maximum, min=np.minimum)


def _from_start(item: Any, axis: int, size: int) -> int:
    place = item if type(item) is symbolic.Size else int(item)
    if not symbolic.holds((-size <= place) & (place < size)):
        raise IndexError(f"indexing: {indexing.out_of_range(place, axis, size)}")
    return symbolic.from_start(place, size)


def _places_in(mask: Indices) -> Value:
    if isinstance(mask, np.ndarray):
        return as_dtype(np.flatnonzero(mask), INT64)
    with checks.blaming("a boolean index"):
        return true_places(mask.value)


def _spread(x: Value, shape: Shape) -> Value:
    """As NumPy broadcasts what is assigned, which may have further axes of one element in front."""
    surplus = max(x.ndim - len(shape), 0)
    with checks.blaming("assigning"):
        return sums.broadcast(shapes.reshape(x, x.shape[surplus:]), shape)


@implements("index")
def index(x: Any, key: Any) -> Traced:
    selection = _Selection(x.shape, key)
    if selection.arrays:
        return Traced(selection.read(lift(x).value))
    x = unread(x)
    item = x.view(selection.read(x.value))
    item.origin = x.value, key
    return item


@implements("write")
def write(x: Any, key: Any, new: Any, kind: str = "set") -> None:
    x, new = lift(x), operand(new, "what is assigned")
    if kind != "set" and new.dtype.kind == "f" != x.dtype.kind:
        raise TypeError(f"floats cannot be combined into an array of {x.dtype}; make it a float one")
    value = condition(new) if x.dtype == BOOL else as_dtype(new, x.dtype)
    x.assign(*_Selection(x.shape, key).write(x.value, value, kind))


FUNCTIONS.update({ufunc.at: partial(write, kind=kind) for kind, ufunc in COMBINATIONS.items()})
FUNCTIONS[np.subtract.at] = lambda x, key, new: write(x, key, np.negative(lift(new)), "add")


def store_buffers() -> None:
    """At the end of a trace: each buffer that has been written to gets its last value."""
    tracer = active()
    for name, (x, first) in tracer.writable.items():
        if (last := lift(x).value) is not first:
            writes.store(tracer.buffers[name], ew.cast(last, tracer.buffers[name].dtype))


def _with_axis(x: Traced, axis: Any) -> tuple[Value, int]:
    return (shapes.reshape(x.value, (x.size,)), 0) if axis is None else (x.value, checks.axis(axis, x.shape))


@implements(np.take)
def take(x: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Traced:
    x, indices = lift(x), _indices(indices)
    value, axis = _with_axis(x, axis)
    indices = indices.astype(INT64) if indices.dtype == BOOL else indices
    if checks.choice("mode", mode, ("raise", "wrap", "clip")) != "raise" and not symbolic.same(
        size := value.shape[axis], 0
    ):
        indices = np.remainder(indices, size) if mode == "wrap" else np.clip(indices, 0, size - 1)
    return Traced(gather(value, axis, [_checked(indices, axis, value.shape[axis], "np.take")]))


@implements(np.take_along_axis)
def take_along_axis(x: Any, indices: Any, axis: Any = -1) -> Traced:
    x, indices = lift(x), _indices(indices)
    value, axis = _with_axis(x, axis)
    if indices.dtype == BOOL:
        raise TypeError("the indices must be integers, got bools")
    if indices.ndim != value.ndim:
        raise ValueError(f"the indices must have as many axes as shape {value.shape}, got shape {indices.shape}")
    sums.broadcast_shapes(shapes.resized(value.shape, axis, 1), shapes.resized(indices.shape, axis, 1))
    places = grid(shapes.resized(value.shape, axis, 1))
    places[axis] = _checked(indices, axis, value.shape[axis], "np.take_along_axis")
    return Traced(gather(value, 0, places))
