"""ONNX's operators of shapes and indices."""

from math import ceil, floor, prod
from typing import Any

import numpy as np

import fastops.functional as F
from fastops._ops import indexing, sums
from fastops._support import checks, symbolic
from fastops._support.symbolic import is_symbolic
from fastops._trace.traced import Traced
from fastops.files.listing import check_node_count
from fastops.files.onnx.arithmetic import cast
from fastops.files.onnx.elements import DTYPES
from fastops.files.onnx.table import Array, Arrays, along, arange, lifted, number, operator, sizes

ENDLESS = 2**62  # a slice's bound from here on stands for none
LARGEST_FOLDED = 1 << 16  # elements; a larger array that repeats a small one is left to the graph, as a view


def _vector(numbers: Any) -> np.ndarray:
    return np.fromiter(numbers, object if is_symbolic(*numbers) else np.int64)


def _spread(x: Array, shape: Any) -> Array:
    return np.broadcast_to(lifted(x) if is_symbolic(*shape) or prod(shape) > LARGEST_FOLDED else x, shape)


operator("Shape")(lambda x, start=0, end=None: _vector(x.shape[start:end]))
operator("Size")(lambda x: _vector([x.size]).reshape(()))
operator("Transpose")(lambda x, perm=None: np.transpose(x, perm))
operator("Concat")(lambda *parts, axis: np.concatenate(parts, axis))
operator("Unsqueeze", known=[1])(lambda x, axes: np.expand_dims(x, tuple(sizes(axes))))
operator("Squeeze", known=[1])(lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(sizes(axes))))


@operator("ConstantOfShape", known=[0])
def constant_of_shape(shape: Array, value: np.ndarray | None = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return _spread(lifted(fill) if shape.dtype == object else fill, sizes(shape))


@operator("Expand", known=[1])
def expand(x: Array, shape: Array) -> Array:
    return _spread(x, sums.broadcast_shapes(x.shape, tuple(sizes(shape))))


@operator("Tile", known=[1])
def tile(x: Array, repeats: Array) -> Array:
    pairs = list(zip(sizes(repeats), x.shape, strict=True))
    spread = _spread(x.reshape([n for _, size in pairs for n in (1, size)]), [n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs])


@operator("Range", known=[0, 1, 2])
def range_of(start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Array:
    (first,), (end,), (step,) = map(sizes, (start, limit, delta))
    count = symbolic.maximum(-((first - end) // step) if symbolic.is_whole(step) else ceil((end - first) / step), 0)
    is_traced = object in (start.dtype, limit.dtype, delta.dtype)
    places: Array = Traced(indexing.places(count)) if is_traced else np.arange(count)
    dtype = next((x.dtype for x in (delta, start, limit) if x.dtype != object), np.float32)
    return (places if symbolic.is_whole(step) else places.astype(dtype)) * step + first


@operator("Reshape", known=[1])
def reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    wanted = [
        x.shape[axis] if not allowzero and symbolic.same(size, 0) else size for axis, size in enumerate(sizes(shape))
    ]
    return (lifted(x) if is_symbolic(*wanted) else x).reshape(wanted)


@operator("Flatten")
def flatten(x: Array, axis: int = 1) -> Array:
    axis = checks.integer("axis", axis, -x.ndim, x.ndim)
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


@operator("Slice", known=[1, 2, 3, 4])
def take_slice(x: Array, starts: Array, ends: Array, axes: Array = None, steps: Array = None) -> Array:
    starts, ends = sizes(starts), sizes(ends)
    axes = checks.axes(range(len(starts)) if axes is None else sizes(axes), x.shape)
    x = lifted(x) if is_symbolic(*starts, *ends) else x
    for axis, start, end, step in zip(
        axes, starts, ends, [1] * len(axes) if steps is None else sizes(steps), strict=True
    ):
        start = symbolic.maximum(start, -x.shape[axis]) if step < 0 else start  # ONNX never begins before the axis
        x = along(x, axis, slice(start, None if symbolic.holds((end if step > 0 else -end) >= ENDLESS) else end, step))
    return x


@operator("Split", known=[1], outputs=float("inf"))
def split(x: Array, split: Array = None, axis: int = 0, num_outputs: int = 0, *, outputs: int) -> list[Array]:
    size, count = x.shape[axis], num_outputs or outputs
    each = (size + count - 1) // count
    lengths = [*[each] * (outputs - 1), size - each * (outputs - 1)] if split is None else sizes(split)
    if (
        not all(symbolic.holds(length >= 0) for length in lengths)
        or not symbolic.agree(sum(lengths), size)
        or len(lengths) != count
    ):
        raise ValueError(f"axis {axis} of shape {x.shape} does not split into {count} parts of {lengths}")
    return [along(x, axis, slice(sum(lengths[:part]), sum(lengths[: part + 1]))) for part in range(count)]


@operator("Pad", known=[1, 3], choices={"mode": ("constant", "reflect", "edge", "wrap")})
def pad(x: Array, pads: Array, value: Array = None, axes: Array = None, mode: Any = "constant") -> Array:
    """Padding below 0 cuts. The other modes repeat only what that leaves, but a constant may itself be cut off."""
    pads, axes = sizes(pads), checks.axes(None if axes is None else sizes(axes), x.shape)
    x = lifted(x) if is_symbolic(*pads) or isinstance(value, Traced) else x
    widths, cuts = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = symbolic.maximum(before, 0), symbolic.maximum(after, 0)
        end = x.shape[axis] + symbolic.minimum(after, 0) + sum(widths[axis]) * (mode == "constant")
        cuts[axis] = slice(symbolic.maximum(-before, 0), symbolic.maximum(end, 0))
    if mode != "constant":
        return np.pad(x[(*cuts,)], widths, mode)
    return np.pad(x, widths, constant_values=value.reshape(()) if hasattr(value, "shape") else value or 0)[(*cuts,)]


def _indexed(x: Array, indices: Array) -> Array:
    """NumPy would not hand over the indexing of a plain array."""
    return lifted(x) if isinstance(indices, Traced) else x


@operator("Gather")
def gather(x: Array, indices: Array, axis: int = 0) -> Array:
    if isinstance(indices, np.ndarray) and not indices.ndim:
        return along(x, axis, indices.item())
    return np.take(_indexed(x, indices), indices, axis)


@operator("GatherElements")
def gather_elements(x: Array, indices: Array, axis: int = 0) -> Array:
    axis = checks.axis(axis, x.shape)
    x = _indexed(x, indices)[tuple(slice(None if each == axis else size) for each, size in enumerate(indices.shape))]
    return np.take_along_axis(x, indices, axis)


def _multiply_at(y: Array, key: tuple[Array, ...], factors: Array) -> None:
    """One at a time, since a place may come twice."""

    def multiplied(y: Array, item: tuple[Array, ...]) -> tuple[Array, None]:
        (y := y.copy())[item[1:]] = y[item[1:]] * item[0]
        return y, None

    key = tuple(np.broadcast_arrays(*map(lifted, key)))
    items = [each.reshape(key[0].size, *each.shape[key[0].ndim :]) for each in (lifted(factors), *key)]
    y[...] = F.scan(multiplied, y, tuple(items))[0]


def _average_at(y: Array, key: tuple[Array, ...], terms: Array) -> None:
    np.add.at(counts := np.ones_like(y), key, 1)
    np.add.at(y, key, terms)
    y[...] = y / counts if y.dtype.kind == "f" else y // counts


COMBINATIONS = dict(
    none=lambda y, key, new: y.__setitem__(key, new), add=np.add.at, max=np.maximum.at, min=np.minimum.at,
    mul=lambda y, *others: (_multiply_at if isinstance(y, Traced) else np.multiply.at)(y, *others), mean=_average_at,
)  # fmt: skip


def _scattered(x: Array, places: list[Array], updates: Array, reduction: str) -> Array:
    y = (lifted(x) if any(isinstance(each, Traced) for each in (*places, updates)) else x).copy()
    COMBINATIONS[reduction](y, tuple(places), updates)
    return y


@operator("Scatter", "ScatterElements", choices={"reduction": COMBINATIONS})
def scatter_elements(x: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "none") -> Array:
    places = [arange(size).reshape(size, *[1] * (x.ndim - each - 1)) for each, size in enumerate(indices.shape)]
    places[checks.axis(axis, x.shape)] = indices
    return _scattered(x, places, updates, reduction)


@operator("ScatterND", choices={"reduction": COMBINATIONS})
def scatter_points(x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    checks.same_shape("updates", updates.shape, (*indices.shape[:-1], *x.shape[indices.shape[-1] :]))
    return _scattered(x, [indices[..., axis] for axis in range(indices.shape[-1])], updates, reduction)


@operator("GatherND")
def gather_points(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    rank = indices.ndim - 1
    batch = [arange(x.shape[axis]).reshape(-1, *[1] * (rank - axis - 1)) for axis in range(batch_dims)]
    return _indexed(x, indices)[(*batch, *(indices[..., axis] for axis in range(indices.shape[-1])))]


@operator("Trilu")
def triangle(x: Array, k: Array = None, upper: int = 1) -> Array:
    above = arange(x.shape[-1]) - arange(x.shape[-2])[:, None] - (0 if k is None else k)
    return np.where(above >= 0 if upper else above <= 0, x, np.zeros((), x.dtype))


@operator("DepthToSpace", choices={"mode": ("DCR", "CRD")})
def depth_to_space(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    (images, channels, height, width), side = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(images, side, side, channels // side**2, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(images, channels // side**2, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(images, channels // side**2, height * side, width * side)


@operator("SpaceToDepth", choices={"mode": ("DCR", "CRD")})
def space_to_depth(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    (images, channels, height, width), side = x.shape, blocksize
    x = x.reshape(images, channels, height // side, side, width // side, side)
    x = x.transpose(0, 3, 5, 1, 2, 4) if mode == "DCR" else x.transpose(0, 1, 3, 5, 2, 4)
    return x.reshape(images, channels * side**2, height // side, width // side)


@operator("OneHot", known=[1])
def one_hot(indices: Array, depth: Array, values: Array, axis: int = -1) -> Array:
    count, chosen = floor(number(depth)), indices.astype(np.int64)[..., None]
    return np.moveaxis(
        np.where(arange(count) == np.where(chosen < 0, chosen + count, chosen), values[1], values[0]), -1, axis
    )


@operator("EyeLike", choices={"dtype": DTYPES})
def eye(x: Array, k: int = 0, dtype: int = 0) -> Array:
    rows, columns = x.shape
    return cast(arange(columns) - arange(rows)[:, None] == k, dtype or x.dtype)


@operator("ReverseSequence", choices={"batch_axis": (0, 1), "time_axis": (0, 1)})
def reverse_sequence(x: Array, lengths: Array, batch_axis: int = 1, time_axis: int = 0) -> Array:
    x = np.moveaxis(x, (time_axis, batch_axis), (0, 1))
    steps = arange(x.shape[0])[:, None]
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    return np.moveaxis(_indexed(x, sources)[sources, arange(x.shape[1])], (0, 1), (time_axis, batch_axis))


# Sequences, which exist only while a plan is made.


def _place_in(sequence: Arrays, position: Array, spare: int = 0) -> int:
    """By default the last."""
    place = int(number(position, len(sequence) - 1 + spare))
    if not -len(sequence) <= place < len(sequence) + spare:
        raise ValueError(f"position {place} is out of range for a sequence of {len(sequence)}")
    return place + len(sequence) * (place < 0)


operator("SequenceEmpty", folds=False)(lambda dtype=1: Arrays())
operator("SequenceConstruct", folds=False)(lambda *parts: Arrays(map(lifted, parts)))
operator("SequenceLength")(lambda sequence: np.array(len(sequence)))
operator("SequenceAt", folds=False, known=[1])(lambda sequence, position: sequence[_place_in(sequence, position)])
operator("ConcatFromSequence", folds=False)(
    lambda sequence, axis, new_axis=0: (np.stack if new_axis else np.concatenate)([*sequence], axis)
)


@operator("SequenceInsert", folds=False, known=[2])
def insert(sequence: Arrays, x: Array, position: Array = None) -> Arrays:
    place = _place_in(sequence, position, 1)
    return Arrays([*sequence[:place], lifted(x), *sequence[place:]])


@operator("SequenceErase", folds=False, known=[1])
def erase(sequence: Arrays, position: Array = None) -> Arrays:
    place = _place_in(sequence, position)
    return Arrays(sequence[:place] + sequence[place + 1 :])


@operator("SplitToSequence", folds=False, known=[1])
def split_to_sequence(x: Array, lengths: Array = None, axis: int = 0, keepdims: int = 1) -> Arrays:
    x, size = lifted(x), x.shape[axis]
    if lengths is not None and lengths.ndim:
        return Arrays(split(x, lengths, axis, outputs=lengths.size))
    step = checks.count("split", int(number(lengths, 1)))
    check_node_count(len(starts := range(0, size, step)))
    return Arrays(along(x, axis, slice(at, at + step) if keepdims or lengths is not None else at) for at in starts)
