"""NumPy's functions that sort, search and count in a trace. The shapes of some depend on values."""

from collections import namedtuple
from functools import partial
from math import nan
from typing import Any

import numpy as np

from fastops._ops import elementwise as ew
from fastops._ops import sorting, sums, writes
from fastops._support import checks, symbolic
from fastops._support.arrays import BOOL, FLOAT64, INT64
from fastops._trace import hosts, selecting
from fastops._trace.joining import not_negative
from fastops._trace.statistics import as_float, as_rows
from fastops._trace.traced import (
    FUNCTIONS,
    IS_NUMPY_1,
    Array,
    Traced,
    active,
    alike,
    condition,
    floats,
    implements,
    lift,
)

UniqueAll = namedtuple("UniqueAll", "values indices inverse_indices counts")
UniqueCounts, UniqueInverse = (
    namedtuple("UniqueCounts", "values counts"),
    namedtuple("UniqueInverse", "values inverse_indices"),
)


def _along(op: Any, x: Any, axis: Any) -> Array:
    x, axis = (lift(x).ravel(), 0) if axis is None else (lift(x), axis)
    rows = np.moveaxis(x.astype(active().dtype) if x.dtype == BOOL else x, axis, -1)
    return np.moveaxis(Traced(op(rows.value)), -1, axis).copy()


@implements(np.sort)
def sort(x: Any, axis: Any = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    return _along(sorting.sorted_values, x, axis).astype(x.dtype)


@implements(np.argsort)
def argsort(x: Any, axis: Any = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    return _along(sorting.argsort, x, axis)


@implements(np.argpartition)
def argpartition(x: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Array:
    """For several places it gives the whole order, which is one of those that NumPy allows."""
    size = x.size if axis is None else x.shape[checks.axis(axis, x.shape)]
    places = [checks.size("kth", each, -(2**63)) for each in (kth if np.iterable(kth) else [kth])]
    if not all(symbolic.holds((-size <= each) & (each < size)) for each in places):
        raise ValueError(f"kth must lie within the axis of {size}, got {kth}")
    if len(places) != 1:
        return argsort(x, axis)
    return _along(partial(sorting.argpartition, kth=symbolic.from_start(places[0], size)), x, axis)


@implements(np.partition)
def partition(x: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Array:
    order = argpartition(x, kth, axis)
    return _at(x.ravel(), order) if order.ndim == 1 else np.take_along_axis(x, order, axis)


def _comparable(*things: Any) -> list[Array]:
    """Integers beside floats are compared in float64, as `x < y` does it."""
    found = [lift(x) for x in things]
    kinds = {x.dtype.kind for x in found}
    return [x.astype(FLOAT64) for x in found] if kinds == {"f", "i"} else alike(things, bools=False)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Array:
    table, x = _comparable(a if sorter is None else lift(a)[sorter], v)
    return Traced(sorting.search(table.value, x.value, right=checks.choice("side", side, ("left", "right")) == "right"))


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Array:
    bins, side = lift(bins), "left" if right else "right"
    falls = (bins[:1] > bins[-1:]).any()
    found = searchsorted(np.where(falls, bins[::-1], bins), x, side)
    return np.where(falls, bins.size - found, found)


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Array:
    x, table = _comparable(
        element, sorted(test_elements) if isinstance(test_elements, (set, frozenset)) else test_elements
    )
    if symbolic.same(table.size, 0):
        return np.full_like(x, bool(invert), BOOL)
    table = sort(table, None)
    found = _at(table, searchsorted(table[:-1], x)) == x
    return ~found if invert else found


def _at(vector: Array, places: Array) -> Any:
    """For places that need no check."""
    return Traced(selecting.gather(vector.value, 0, [places.value]))


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Array:
    x, xp, fp = map(Traced, floats([x, xp, fp]))
    if xp.ndim != 1 or symbolic.same(xp.size, 0) or not symbolic.agree(xp.shape, fp.shape):
        raise ValueError(f"xp and fp must be vectors of one length, at least 1; got shapes {xp.shape} and {fp.shape}")
    if period is not None:
        period = abs(period)
        x, order = x % period, argsort(xp % period)
        xp, fp = _at(xp % period, order), _at(fp, order)
        xp, fp = np.hstack([xp[-1:] - period, xp, xp[:1] + period]), np.hstack([fp[-1:], fp, fp[:1]])
        left = right = None
    slopes = np.append(np.diff(fp) / np.diff(xp), 0)
    place = searchsorted(xp[1:], x, "right")
    offset = x - _at(xp, place)
    y: Array = Traced(ew.add(_at(fp, place).value, ew.weighted(offset.value, _at(slopes, place).value)))
    y = np.where(x > xp[-1], fp[-1] if right is None else right, y)
    return np.where(x < xp[0], fp[0] if left is None else left, y)


def _sorted_rows(x: Any, axis: Any) -> tuple[Any, tuple[int, ...]]:
    """With these axes as the last one; and their numbers."""
    x = as_float(x)
    axes = checks.axes(axis, x.shape)
    rows = as_rows(x, axes)
    if symbolic.same(rows.shape[-1], 0):
        return np.full_like(rows, nan, shape=(*rows.shape[:-1], 1)), axes
    return sort(rows), axes


@implements(np.median)
def median(x: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    rows, axes = _sorted_rows(x, axis)
    low, high, last = rows[..., (rows.shape[-1] - 1) // 2], rows[..., rows.shape[-1] // 2], rows[..., -1]
    return np.where(last == last, low / 2 + high / 2, nan).reshape(sums.reduced_shape(x.shape, axes, keepdims))


@implements(np.quantile)
def quantile(x: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Array:
    checks.choice("method", method, ("linear",))
    (rows, axes), shape = _sorted_rows(x, axis), np.shape(x)
    if not isinstance(q, Traced) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
        raise ValueError(f"the quantiles must lie from 0 to 1, or the percentiles to 100; got the share {q}")
    share = q.astype(FLOAT64) if isinstance(q, Traced) else Traced(active().graph.constant(np.asarray(q), FLOAT64))
    rows, place = np.moveaxis(rows, -1, 0), share * (rows.shape[-1] - 1)
    below, above = not_negative(np.floor(place), "the quantiles"), np.ceil(place).astype(INT64)
    low, high = rows[below], rows[above]
    y = low + (high - low) * (place - below).astype(rows.dtype)[(..., *[None] * (rows.ndim - 1))]
    return np.where(rows[-1] == rows[-1], y, nan).reshape(share.shape + sums.reduced_shape(shape, axes, keepdims))


FUNCTIONS[np.percentile] = lambda x, q, *others, **options: quantile(x, np.divide(q, 100), *others, **options)


@implements(np.flatnonzero)
def flatnonzero(x: Any) -> Array:
    return Traced(selecting.true_places(condition(x)))


@implements(np.nonzero)
def nonzero(x: Any) -> tuple[Array, ...]:
    if not x.ndim:
        raise ValueError("a value of shape () has no places; use np.atleast_1d")
    flat, found = flatnonzero(x), []
    for size in x.shape[:0:-1]:  # in float64, since vectors cannot divide integers
        earlier = ((flat.astype(FLOAT64) + 0.5) / size).astype(INT64)
        found.append(flat - earlier * size)
        flat = earlier
    return flat, *found[::-1]


FUNCTIONS[np.argwhere] = lambda x: np.stack(nonzero(x), 1)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Array:
    x, minlength = lift(x), checks.size("minlength", minlength)
    if x.ndim != 1 or x.dtype.kind == "f":
        raise TypeError(f"it counts a vector of integers, got {x.dtype} of shape {x.shape}")
    x = not_negative(x, "np.bincount")
    size = minlength
    if not symbolic.same(x.size, 0):
        size = hosts.size_of(np.maximum(x.max() + 1, minlength).value, max(symbolic.example(minlength), 2))
    terms = lift(1) if weights is None else as_float(weights)
    if weights is not None:
        checks.same_shape("weights", terms.shape, x.shape, like="x")
    updates: Array = np.broadcast_to(terms, x.shape).reshape(1, x.size, 1)
    counts = writes.scatter.node(sums.filled((1, size, 1), 0, terms.dtype), updates.value, x.value, kind="add")
    return Traced(counts).reshape(size)


@implements(np.unique)
def unique(
    x: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False, axis: None = None, *,
    equal_nan: bool = True, sorted: bool = True,
) -> Any:  # fmt: skip
    """The gradient of a value goes to the first element that has it."""
    if axis is not None and x.ndim != 1:
        raise TypeError("with an axis it cannot be traced; wrap it in fo.custom_op")
    flat: Array = lift(x).ravel()
    values, order = sort(flat), argsort(flat)
    differs, joins_nan = values[1:] != values[:-1], equal_nan and flat.dtype.kind == "f"
    is_first = np.append(True, differs & (values[:-1] == values[:-1]) if joins_nan else differs)[: flat.size]
    firsts, inverse = flatnonzero(is_first), np.zeros_like(order)
    inverse[order] = np.cumsum(is_first) - 1
    inverse = inverse if IS_NUMPY_1 else inverse.reshape(x.shape)
    found = _at(values, firsts), _at(order, firsts), inverse, np.diff(firsts, append=flat.size)
    chosen = [y for y, wanted in zip(found, (True, return_index, return_inverse, return_counts)) if wanted]
    return chosen[0] if len(chosen) == 1 else tuple(chosen)


implements("np.unique_values")(partial(unique, equal_nan=False))
implements("np.unique_counts")(lambda x: UniqueCounts(*unique(x, return_counts=True, equal_nan=False)))
implements("np.unique_inverse")(lambda x: UniqueInverse(*unique(x, return_inverse=True, equal_nan=False)))
implements("np.unique_all")(lambda x: UniqueAll(*unique(x, True, True, True, equal_nan=False)))
