"""ONNX's operators that choose among candidates, or sample images, as detectors do."""

from functools import reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from fastops._ops import shapes
from fastops._ops.host import Callee, Results
from fastops._support import checks, symbolic
from fastops._trace import hosts
from fastops._trace.traced import Traced, active
from fastops.files.onnx.table import Array, along, arange, lifted, operator

BOXES_AT_ONCE = 128  # whose overlaps with each other, and with those that are kept, are found together


def _apart(x: Array) -> Array:
    """A trace remembers a mask's places, but one that begins at a cut would not."""
    return Traced(shapes.distinct(lifted(x).value))


@operator("NonZero", folds=False, learns=True)
def nonzero(x: Array) -> Array:
    return np.stack(np.nonzero(np.atleast_1d(_apart(x))))


@operator("Compress", folds=False, learns=True)
def compress(x: Array, chosen: Array, axis: int | None = None) -> Array:
    return np.take(lifted(x), np.flatnonzero(_apart(chosen)), axis)


class _Numpy(Callee):
    """Gives only integers, so it has no gradient."""

    def __init__(self, name: str, function: Any, *settings: Any) -> None:
        if active().graph.for_file:
            raise ValueError(f"an exported graph cannot hold {name}")
        self.name, self._function, self._settings = name, function, settings

    def __call__(self, *arrays: np.ndarray) -> Results:
        with np.errstate(all="ignore"):
            return Results(None, self._function(*arrays, *self._settings))

    def __repr__(self) -> str:
        return f"{super().__repr__()} {self._settings}"


def _distinct(x: np.ndarray, axis: int, is_sorted: int) -> list[np.ndarray]:
    _, firsts, groups, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
    return [firsts[order], np.argsort(order)[groups.reshape(-1)], counts[order]]


@operator("Unique", folds=False, learns=True, outputs=4)
def unique(x: Array, axis: int | None = None, sorted: int = 1) -> list[Array]:
    x, axis = (lifted(x).reshape(-1), 0) if axis is None else (lifted(x), checks.axis(axis, x.shape))
    found = hosts.learn(_Numpy("Unique", _distinct, axis, sorted), [x.value])
    return [np.take(x, found[0], axis), *found]


def _overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The intersection over the union of each of a with each of b. They are (5, boxes): two corners and the area."""
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)  # or NumPy's inner loops would run over the corners
    sides = np.minimum(a[2:4, :, None], b[2:4, None]) - np.maximum(a[:2, :, None], b[:2, None])
    shared = np.multiply(*np.maximum(sides, 0, out=sides))
    return shared / (a[4, :, None] + b[4] - shared)


def _survivors(boxes: np.ndarray, most: int, threshold: np.ndarray) -> list[int]:
    """The boxes come best first."""
    kept: list[int] = []
    for start in range(0, boxes.shape[1], BOXES_AT_ONCE):
        block = boxes[:, start : start + BOXES_AT_ONCE]
        (open_,) = np.nonzero(~(_overlaps(boxes[:, kept], block) > threshold).any(0))
        clashes, is_out = _overlaps(block[:, open_], block[:, open_]) > threshold, np.zeros(len(open_), bool)
        for place, box in enumerate(open_.tolist()):
            if not is_out[place]:
                kept.append(start + box)
                is_out |= clashes[place]
        if len(kept) >= most:
            break
    return kept[:most]


def _suppress(boxes: Any, scores: Any, most: Any, overlap: Any, least: Any, is_centred: int) -> list[np.ndarray]:
    if not 0 <= overlap <= 1:
        raise ValueError(f"NonMaxSuppression: iou_threshold must be from 0 to 1, got {overlap}")
    first, second = boxes[..., :2], boxes[..., 2:]
    ends = (first - second / 2, first + second / 2) if is_centred else (first, second)
    low, high = np.minimum(*ends), np.maximum(*ends)
    boxes, found = np.concatenate([low, high, (high - low).prod(2, keepdims=True)], 2).swapaxes(1, 2), []
    passes = scores > least
    for image, label in np.argwhere(passes.any(2) & (most > 0)).tolist():
        (candidates,) = np.nonzero(passes[image, label])
        order = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        found += [(image, label, box) for box in order[_survivors(boxes[image][:, order], int(most), overlap)]]
    return [np.array(found, np.int64).reshape(-1, 3)]


@operator("NonMaxSuppression", folds=False, learns=True)
def suppress(
    boxes: Array, scores: Array, most: Array = None, overlap: Array = None, least: Array = None, *,
    center_point_box: int = 0,
) -> Array:  # fmt: skip
    if scores.ndim != 3 or not symbolic.agree(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
        raise ValueError(f"it takes boxes (N, n, 4) and scores (N, classes, n), got {boxes.shape} and {scores.shape}")
    defaults = np.array(0), np.float32(0), np.float32(-np.inf)
    settings = [lifted(default if x is None else x).reshape(()) for x, default in zip((most, overlap, least), defaults)]
    inputs = [x.value for x in (lifted(boxes), lifted(scores), *settings)]
    return hosts.learn(_Numpy("NonMaxSuppression", _suppress, center_point_box), inputs)[0]


def _pixels(x: Array, images: Array, places: list[Array]) -> Array:
    """Of (N, C, ...) at whole places that broadcast together, with the channels last."""
    return np.moveaxis(lifted(x), 1, -1)[(images, *(each.astype(np.int64) for each in places))]


POOLING = {"mode": ("avg", "max"), "coordinate_transformation_mode": ("half_pixel", "output_half_pixel")}


@operator("RoiAlign", folds=False, learns=True, choices=POOLING)
def roi_align(
    x: Array, rois: Array, images: Array, *, coordinate_transformation_mode: str = "", mode: str = "avg",
    output_height: int = 1, output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1, opset: int,
) -> Array:  # fmt: skip
    is_centred = coordinate_transformation_mode == "half_pixel" or (opset >= 16 and not coordinate_transformation_mode)
    corners: Array = lifted(rois) * spatial_scale - 0.5 * is_centred
    taps, counts = [], []
    for axis, cells in (1, output_height), (0, output_width):
        start, size = corners[:, axis, None, None], x.shape[3 - axis]
        extent = corners[:, 2 + axis, None, None] - start
        cell = (extent if is_centred else np.maximum(extent, 1)) / cells
        # Without a ratio, each region takes as many samples as its cells have pixels.
        counts.append(count := np.ceil(cell) if sampling_ratio <= 0 else np.full_like(cell, sampling_ratio))
        largest = np.pad(count.reshape(-1), (0, 1), constant_values=1).max().astype(np.int64)
        samples = arange(sampling_ratio if sampling_ratio > 0 else hosts.size_of(largest.value, 2))
        at = start + cell * (arange(cells)[:, None] + (samples + 0.5) / np.maximum(count, 1))  # (rois, cells, samples)
        inside, at = (at >= -1) & (at <= size) & (samples < count), np.clip(at, 0, size - 1)
        below = np.floor(at)
        taps.append(
            [
                (below, (below + 1 - at) * inside, samples < count),
                (np.minimum(below + 1, size - 1), (at - below) * inside, samples < count),
            ]
        )
    terms = []
    for down, across in product(*taps):
        rows, columns = [each[..., None, None] for each in down], [each[:, None, None] for each in across]
        term = (
            _pixels(x, images.reshape(images.size, 1, 1, 1, 1), [rows[0], columns[0]])
            * (rows[1] * columns[1])[..., None]
        )
        terms.append(term if mode == "avg" else np.where((rows[2] & columns[2])[..., None], term, -np.inf))
    if mode == "avg":
        y = reduce(np.add, terms).sum((2, 4)) / np.maximum(counts[0] * counts[1], 1)[..., None]
    else:
        y = np.where((counts[0] * counts[1])[..., None] > 0, np.stack(terms).max((0, 3, 5)), 0)
    return np.moveaxis(y, 3, 1)


def _reflected(at: Array, low: Any, high: Any) -> Array:
    period = symbolic.maximum(2 * (high - low), 1)
    return high - abs((at - low) % period - (high - low))


def _taps(at: Array, mode: str) -> list[tuple[Array, Array]]:
    """The whole places that are mixed, with their weights."""
    if mode == "nearest":
        return [(np.rint(at), 1)]
    part = at - (below := np.floor(at))
    if mode.endswith("linear"):
        return [(below, 1 - part), (below + 1, part)]
    # Keys's cubic, at -0.75.
    near, far = lambda d: (1.25 * d - 2.25) * d * d + 1, lambda d: ((3.75 - 0.75 * d) * d - 6) * d + 3
    return [(below - 1, far(part + 1)), (below, near(part)), (below + 1, near(1 - part)), (below + 2, far(2 - part))]


SAMPLING = {
    "mode": ("nearest", "linear", "bilinear", "cubic", "bicubic"),
    "padding_mode": ("zeros", "border", "reflection"),
}


@operator("GridSample", folds=False, choices=SAMPLING)
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    checks.same_shape("the grid", grid.shape, (x.shape[0], *grid.shape[1 : x.ndim - 1], x.ndim - 2))
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
        at, taps = low + (along(lifted(grid), -1, x.ndim - 3 - axis) + 1) / 2 * (high - low), []
        for place, weight in _taps(at, mode):
            place = _reflected(place, low, high) if padding_mode == "reflection" else place
            inside = (place >= 0) & (place < size) if padding_mode == "zeros" else True
            taps.append(
                (
                    np.clip(place, 0, size - 1),
                    lifted(np.asarray(weight)) * inside if mode == "nearest" else weight * inside,
                )
            )
        axes.append(taps)
    images, terms = arange(x.shape[0]).reshape(x.shape[0], *[1] * (x.ndim - 2)), []
    for corner in product(*axes):
        weight = np.broadcast_to(prod(each for _, each in corner), grid.shape[:-1])
        terms.append(_pixels(x, images, [place for place, _ in corner]) * weight[..., None])
    return np.moveaxis(reduce(np.add, terms), -1, 1)
