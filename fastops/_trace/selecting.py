"""Indexing in a trace, by NumPy's rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, shapes, sums
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64, Shape
from fastops._trace.traced import Traced, as_dtype, implements, lift, operand, unread
from fastops._trace.tracer import users_frame

Indices = Traced | np.ndarray


def _indices(given: Any) -> Indices:
    found = operand(given, "an index")
    if not isinstance(found, Traced) and not found.ndim and found.dtype.kind == "i":  # it may be symbolic
        found = lift(found)
    if found.dtype.kind == "b":
        raise TypeError(
            "a boolean index cannot be traced, because the result's shape would depend on values. "
            "Write np.where(mask, x, 0), and divide a sum by mask.sum(); or index by np.flatnonzero of a constant mask"
        )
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


def gather(x: Value, first: int, indices: Sequence[Value]) -> Value:
    """Puts the axes of the indices, which broadcast, in the place of as many axes of x, from `first` on."""
    end, flat = first + len(indices), indices[0]
    for size, index in zip(x.shape[first + 1 : end], indices[1:]):
        flat = ew.add(ew.multiply(flat, size), index)
    return indexing.gather(x, first, end, flat)


def grid(shape: Shape) -> list[Value]:
    """The places along each axis, shaped to broadcast together."""
    ones = (1,) * len(shape)
    return [shapes.reshape(indexing.places(size), shapes.resized(ones, axis, size)) for axis, size in enumerate(shape)]


@implements("index")
def index(x: Any, key: Any) -> Traced:
    items = list(key) if isinstance(key, tuple) else [key]
    items = [i if i is None or i is ... or isinstance(i, slice) or symbolic.is_whole(i) else _indices(i) for i in items]
    has_arrays = any(isinstance(item, (Traced, np.ndarray)) for item in items)
    x = lift(x) if has_arrays else unread(x)
    choosing = [place for place, i in enumerate(items) if not (i is None or i is ... or isinstance(i, slice))]
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"a value of shape {x.shape} takes at most {x.ndim} indices and one ellipsis")
    if not any(item is ... for item in items):
        items.append(...)
    value, axis, shape, arrays = x.value, 0, list[int](), dict[int, Value]()  # arrays: by their axes in `shape`
    for item in [each for given in items for each in ([slice(None)] * spare if given is ... else [given])]:
        if item is None:
            shape.append(1)
            continue
        size = x.shape[axis]
        if isinstance(item, slice):
            value = shapes.cut(value, axis, item)
            shape.append(value.shape[axis])
        elif has_arrays:
            arrays[len(shape)] = _checked(_indices(item), axis, size, "indexing")
            shape.append(size)
        elif symbolic.holds((-size <= (place := item if type(item) is symbolic.Size else int(item))) & (place < size)):
            value = shapes.view(value, axis, symbolic.from_start(place, size), 1)
        else:
            raise IndexError(f"indexing: {indexing.out_of_range(place, axis, size)}")
        axis += 1
    value = shapes.reshape(value, tuple(shape))
    if not arrays:
        return x.view(value)
    with checks.blaming("indexing"):
        sums.broadcast_shapes(*(indices.shape for indices in arrays.values()))
    if choosing[-1] - choosing[0] < len(choosing):  # side by side, the arrays' axes stay where they are
        return Traced(gather(value, min(arrays), list(arrays.values())))
    others = [axis for axis in range(value.ndim) if axis not in arrays]
    return Traced(gather(shapes.transpose(value, (*arrays, *others)), 0, list(arrays.values())))


def _with_axis(x: Traced, axis: Any) -> tuple[Value, int]:
    return (shapes.reshape(x.value, (x.size,)), 0) if axis is None else (x.value, checks.axis(axis, x.shape))


@implements(np.take)
def take(x: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Traced:
    x, indices = lift(x), _indices(indices)
    value, axis = _with_axis(x, axis)
    if checks.choice("mode", mode, ("raise", "wrap", "clip")) != "raise" and not symbolic.same(
        size := value.shape[axis], 0
    ):
        indices = np.remainder(indices, size) if mode == "wrap" else np.clip(indices, 0, size - 1)
    return Traced(gather(value, axis, [_checked(indices, axis, value.shape[axis], "np.take")]))


@implements(np.take_along_axis)
def take_along_axis(x: Any, indices: Any, axis: Any = -1) -> Traced:
    x, indices = lift(x), _indices(indices)
    value, axis = _with_axis(x, axis)
    if indices.ndim != value.ndim:
        raise ValueError(f"the indices must have as many axes as shape {value.shape}, got shape {indices.shape}")
    sums.broadcast_shapes(shapes.resized(value.shape, axis, 1), shapes.resized(indices.shape, axis, 1))
    places = grid(shapes.resized(value.shape, axis, 1))
    places[axis] = _checked(indices, axis, value.shape[axis], "np.take_along_axis")
    return Traced(gather(value, 0, places))
