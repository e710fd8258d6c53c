"""NumPy's functions of shapes in a trace."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from fastops._ops import indexing, shapes, sums
from fastops._support import checks, symbolic
from fastops._support.arrays import FLOAT32, FLOAT64, INT64, Shape
from fastops._trace import arithmetic, selecting, structure
from fastops._trace.traced import FUNCTIONS, Traced, alike, as_dtype, holds_operands, implements, lift, operand, unread

FUNCTIONS.update({np.shape: lambda x: x.shape, np.ndim: lambda x: x.ndim})
FUNCTIONS[np.size] = lambda x, axis=None: x.size if axis is None else x.shape[axis]


def as_shape(given: Any, least: int = 0) -> Shape:
    sizes = given if isinstance(given, (tuple, list, np.ndarray)) else [given]
    return tuple(checks.size("a size", size, least) for size in sizes)


def _reshaped(x: Traced, shape: Shape) -> Traced:
    return x.view(shapes.reshape(x.value, shape))


@implements(np.reshape)
def reshape(x: Any, shape: Any, order: str = "C") -> Traced:
    if checks.choice("order", order, ("C", "F")) == "F":
        return transpose(reshape(transpose(x), as_shape(shape, -1)[::-1]))
    x, shape = unread(x), as_shape(shape, -1)
    if open_axes := [axis for axis, size in enumerate(shape) if symbolic.same(size, -1)]:
        known = -prod(shape)
        if open_axes[1:] or symbolic.holds(known == 0) or not symbolic.holds(x.size % known == 0):
            raise ValueError(f"cannot reshape {x.shape} into {shape}")
        shape = shapes.resized(shape, open_axes[0], x.size // known)
    return _reshaped(x, shape)


FUNCTIONS[np.ravel] = lambda x, order="C": reshape(x, -1, order)


@implements(np.copy)
def copy(x: Any) -> Traced:
    x = lift(x)
    return Traced(shapes.alias(x.value))


@implements(np.transpose)
def transpose(x: Any, axes: Any = None) -> Traced:
    x = unread(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else checks.axes(axes, x.shape)
    if len(order) != x.ndim:
        raise ValueError(f"axes must name every axis of shape {x.shape}, got {axes}")
    return x.view(shapes.transpose(x.value, order))


@implements(np.swapaxes)
def swapaxes(x: Any, axis1: Any, axis2: Any) -> Traced:
    first, second = checks.axis(axis1, x.shape), checks.axis(axis2, x.shape)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@implements(np.moveaxis)
def moveaxis(x: Any, source: Any, destination: Any) -> Traced:
    sources, destinations = checks.axes(source, x.shape), checks.axes(destination, x.shape)
    if len(sources) != len(destinations):
        raise ValueError(f"source and destination must name as many axes, got {source} and {destination}")
    moved, others = dict(zip(destinations, sources)), (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


@implements(np.squeeze)
def squeeze(x: Any, axis: Any = None) -> Traced:
    if axis is None and any(symbolic.holds(size == 1) and not symbolic.same(size, 1) for size in x.shape):
        raise TypeError(f"export: it would drop a free size of {x.shape} only while that is 1; name the axes to drop")
    axes = (
        [a for a, size in enumerate(x.shape) if symbolic.same(size, 1)] if axis is None else checks.axes(axis, x.shape)
    )
    if not all(symbolic.agree(x.shape[a], 1) for a in axes):
        raise ValueError(f"axis {axis} of shape {x.shape} must have one element")
    return _reshaped(unread(x), tuple(size for a, size in enumerate(x.shape) if a not in axes))


@implements(np.expand_dims)
def expand_dims(x: Any, axis: Any) -> Traced:
    rank = x.ndim + (len(axis) if isinstance(axis, (tuple, list)) else 1)
    axes, sizes = checks.axes(axis, (*x.shape, *[1] * (rank - x.ndim))), iter(x.shape)
    return _reshaped(unread(x), tuple(1 if a in axes else next(sizes) for a in range(rank)))


@implements(np.broadcast_to)
def broadcast_to(x: Any, shape: Any) -> Traced:
    x = unread(x)
    return x.view(sums.broadcast(x.value, as_shape(shape)))


def _parts(arrays: Any) -> list[Traced]:
    if not len(arrays):
        raise ValueError("there must be at least one array, got none")
    return alike([arrays[index] for index in range(len(arrays))])


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0) -> Traced:
    parts = _parts(arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    return Traced(shapes.concatenate(*(part.value for part in parts), axis=axis))


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0) -> Traced:
    parts = _parts(arrays)
    if not all(symbolic.agree(part.shape, parts[0].shape) for part in parts):
        raise ValueError(f"the arrays must have one shape, got {[part.shape for part in parts]}")
    return concatenate([expand_dims(part, axis) for part in parts], axis)


@implements(np.split)
def split(x: Any, indices_or_sections: Any, axis: Any = 0) -> list[Traced]:
    x = unread(x)
    axis = checks.axis(axis, x.shape)
    size, cuts = x.shape[axis], indices_or_sections
    if not isinstance(cuts, (Sequence, np.ndarray)):
        if not symbolic.agree(size % (count := checks.count("the number of parts", cuts)), 0):
            raise ValueError(f"axis {axis} of shape {x.shape} does not divide into {count} equal parts")
        cuts = [size // count * part for part in range(1, count)]
    return [x.view(shapes.cut(x.value, axis, slice(a, b))) for a, b in zip([0, *cuts], [*cuts, size])]


@implements(np.flip)
def flip(x: Any, axis: Any = None) -> Traced:
    axes = checks.axes(axis, x.shape)
    return selecting.index(x, tuple(slice(None, None, -1 if a in axes else 1) for a in range(x.ndim)))


def _pairs(given: Any, count: int) -> list[Any]:
    """What broadcasting to (count, 2) gives. NumPy itself would fix symbolic sizes."""
    leaves: list[Any] = []
    form = structure.flatten(
        given.tolist() if isinstance(given, np.ndarray) else given, leaves, lambda x: not isinstance(x, (tuple, list))
    )
    places = np.broadcast_to(structure.build(form, iter(range(len(leaves)))), (count, 2))
    return [[leaves[place] for place in pair] for pair in places.tolist()]


@implements(np.pad)
def pad(x: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Traced:
    x = lift(x)
    if not isinstance(mode, str) or mode not in ("constant", *indexing.PADDING_MODES):
        raise TypeError(f"mode {mode!r} cannot be traced; use 'constant', 'edge', 'reflect', 'symmetric' or 'wrap'")
    fills = np.broadcast_to(
        lift(constant_values) if holds_operands(constant_values) else operand(constant_values, "constant_values"),
        (x.ndim, 2),
    )
    for axis, widths in enumerate(_pairs(pad_width, x.ndim)):
        before, after = (checks.size("pad_width", width) for width in widths)
        if symbolic.same(before + after, 0):
            continue
        if mode != "constant":
            x = Traced(indexing.gather(x.value, axis, axis + 1, indexing.places(x.shape[axis], before, after, mode)))
        elif isinstance(fills, np.ndarray) and not fills[axis].any():
            x = Traced(shapes.pad(x.value, axis, before, after))
        else:
            ends = [full_like(x, fills[axis, end], shape=shapes.resized(x.shape, axis, widths[end])) for end in (0, 1)]
            x = concatenate([ends[0], x, ends[1]], axis)
    return Traced(x.value)


@implements(np.full_like)
def full_like(x: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Traced:
    dtype, fill = unread(x).dtype if dtype is None else np.dtype(dtype), operand(fill_value, "fill_value")
    if not isinstance(fill, Traced) and dtype in (FLOAT32, FLOAT64, INT64):  # it need not pass another dtype
        fill = Traced(as_dtype(fill, dtype))
    filled = broadcast_to(arithmetic.astype(fill, dtype), x.shape if shape is None else shape)
    return Traced(filled.value)


@implements(np.zeros_like)
def zeros_like(x: Any, dtype: Any = None, *, shape: Any = None) -> Traced:
    return full_like(x, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(x: Any, dtype: Any = None, *, shape: Any = None) -> Traced:
    return full_like(x, 1, dtype, shape=shape)
