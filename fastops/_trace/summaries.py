"""NumPy's further reductions in a trace, its running sums, and its differences."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

import numpy as np

from fastops._ops import scans, shapes
from fastops._support import checks, symbolic
from fastops._support.arrays import BOOL
from fastops._trace import contractions, selecting
from fastops._trace.joining import along
from fastops._trace.statistics import as_float, in_dtype
from fastops._trace.traced import FUNCTIONS, Array, Traced, alike, condition, implements, lift


@implements(np.prod)
def prod_(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    (x,) = alike([in_dtype(x, dtype)], bools=False)
    return in_dtype(Traced(scans.product_over(x.value, axis, keepdims)), dtype)


@implements(np.count_nonzero)
def count_nonzero(x: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return Traced(selecting.count_true(condition(x), axis, keepdims))


@implements(np.any)
def any_(x: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return as_float(Traced(condition(x))).sum(axis, keepdims=keepdims) > 0


@implements(np.all)
def all_(x: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return ~any_(~Traced(condition(x)), axis, keepdims=keepdims)


FUNCTIONS[np.allclose] = lambda a, *others, **options: all_(np.isclose(lift(a), *others, **options))
FUNCTIONS[np.array_equal] = lambda a, b: all_(lift(a) == b) if symbolic.agree(np.shape(a), np.shape(b)) else lift(False)
FUNCTIONS[np.ptp] = lambda x, axis=None, *, keepdims=False: (
    x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims)
)


def _running(is_product: bool, x: Any, axis: Any = None, dtype: Any = None) -> Array:
    (x,) = alike([in_dtype(x, dtype)], bools=False)
    x, axis = (x.ravel(), axis or 0) if axis is None or not x.ndim else (x, axis)
    return in_dtype(Traced(scans.scan(x.value, None, axis) if is_product else scans.scan(None, x.value, axis)), dtype)


def _cumulative(
    is_product: bool, x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    if axis is None and x.ndim > 1:
        raise ValueError(f"it needs an axis for shape {x.shape}")
    y = _running(is_product, x, axis, dtype)
    axis = checks.axis(axis or 0, y.shape)
    first = np.full_like(y, int(is_product), shape=shapes.resized(y.shape, axis, 1))
    return np.concatenate([first, y], axis) if include_initial else y


FUNCTIONS.update({np.cumsum: partial(_running, False), np.cumprod: partial(_running, True)})
implements("np.cumulative_sum")(partial(_cumulative, False))
implements("np.cumulative_prod")(partial(_cumulative, True))


def _along_first(function: Callable[..., Any], x: Any, axis: Any = 0, **options: Any) -> Array:
    return function(lift(x), axis, **options)


for _method, _function in {
    np.add.reduce: np.sum, np.multiply.reduce: np.prod, np.maximum.reduce: np.max, np.minimum.reduce: np.min,
    np.logical_and.reduce: np.all, np.logical_or.reduce: np.any, np.add.accumulate: np.cumsum,
    np.multiply.accumulate: np.cumprod,
}.items():  # fmt: skip
    FUNCTIONS[_method] = partial(_along_first, _function)  # type: ignore[arg-type]
for _ufunc in np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.equal:
    FUNCTIONS[_ufunc.outer] = lambda a, b, ufunc=_ufunc: ufunc(lift(a)[(..., *[None] * np.ndim(b))], b)


@implements(np.average)
def average(x: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    x = as_float(x)
    axes, weights = checks.axes(axis, x.shape), np.ones_like(x) if weights is None else lift(weights)
    if weights.ndim != x.ndim and axis is not None and weights.ndim == len(axes):
        weights = np.moveaxis(weights[(..., *[None] * (x.ndim - len(axes)))], range(len(axes)), axes)
        checks.same_shape("weights", tuple(weights.shape[a] for a in axes), tuple(x.shape[a] for a in axes))
    else:
        checks.same_shape("weights", weights.shape, x.shape, like="a")
    total: Array = as_float(weights).sum(axes, keepdims=keepdims)
    mean = (x * weights).sum(axes, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape).copy()) if returned else mean


def _filled(x: Any, fill: float) -> Array:
    x = lift(x)
    return np.where(x == x, x, fill) if x.dtype.kind == "f" else x


def _without_nan(function: Callable[..., Any], idle: float, x: Any, *others: Any, **options: Any) -> Array:
    return function(_filled(x, idle), *others, **options)


FUNCTIONS.update({np.nansum: partial(_without_nan, np.sum, 0), np.nancumsum: partial(_without_nan, np.cumsum, 0)})
FUNCTIONS.update({np.nanprod: partial(_without_nan, np.prod, 1), np.nancumprod: partial(_without_nan, np.cumprod, 1)})


@implements(np.nanmean)
def nanmean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    x = as_float(x, dtype)
    return _filled(x, 0).sum(axis, keepdims=keepdims) / count_nonzero(x == x, axis, keepdims=keepdims)


@implements(np.nanvar)
def nanvar(x: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    x = as_float(x, dtype)
    squares = np.square(np.where(x == x, x - nanmean(x, axis, keepdims=True), 0)).sum(axis, keepdims=keepdims)
    count = count_nonzero(x == x, axis, keepdims=keepdims) - ddof
    return np.where(count > 0, squares / count, nan)


def _nan_extreme(
    extreme: Callable[..., Any], idle: float, x: Any, axis: Any = None, *, keepdims: bool = False
) -> Array:
    y = extreme(_filled(x, idle), axis, keepdims=keepdims)
    return np.where(any_(x == x, axis, keepdims=keepdims), y, nan) if y.dtype.kind == "f" else y


FUNCTIONS[np.nanstd] = lambda x, *others, **options: np.sqrt(nanvar(x, *others, **options))
FUNCTIONS.update({np.nanmax: partial(_nan_extreme, np.max, -inf), np.nanmin: partial(_nan_extreme, np.min, inf)})


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Array:
    given = [as_float(x) for x in (m, y) if x is not None]
    x = np.vstack([x if rowvar else x.T for x in given])
    centred = x - x.mean(1, keepdims=True)
    matrix = centred @ centred.T / (x.shape[1] - (int(not bias) if ddof is None else ddof))
    return matrix.reshape(()) if symbolic.same(x.shape[0], 1) else matrix


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Array:
    matrix = cov(x, y, rowvar)
    deviations = np.sqrt(np.diagonal(np.atleast_2d(matrix)))
    return np.clip(matrix / deviations[:, None] / deviations, -1, 1).reshape(matrix.shape)


@implements(np.diff)
def diff(x: Any, n: int = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Array:
    x = lift(x)
    axis = checks.axis(axis, x.shape)
    if not checks.integer("n", n, 0):
        return x
    parts = [lift(part) for part in (prepend, x, append) if part is not None]
    x = np.concatenate([p if p.ndim else np.broadcast_to(p, shapes.resized(x.shape, axis, 1)) for p in parts], axis)
    for _ in range(n):
        x = (np.not_equal if x.dtype == BOOL else np.subtract)(along(x, axis, np.s_[1:]), along(x, axis, np.s_[:-1]))
    return x


@implements("np.trapezoid", "np.trapz")
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Array:
    y = lift(y)
    axis = checks.axis(axis, y.shape)
    if x is not None:
        dx = diff(x, axis=axis) if np.ndim(x) > 1 else diff(x)[(..., *[None] * (y.ndim - 1 - axis))]
    return (dx * (along(y, axis, np.s_[1:]) + along(y, axis, np.s_[:-1])) / 2).sum(axis)


@implements(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f, edge_order = as_float(f), checks.integer("edge_order", edge_order, 1, 2)
    axes = checks.axes(axis, f.shape)
    if len(spacings) < 2 and not any(map(np.ndim, spacings)):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"it takes one spacing, or one for each of {len(axes)} axes; got {len(spacings)}")
    found = [np.moveaxis(_slopes(np.moveaxis(f, a, -1), h, edge_order), -1, a) for a, h in zip(axes, spacings)]
    return found[0] if len(found) == 1 else tuple(found)


def _slopes(f: Any, spacing: Any, edge_order: int) -> Array:
    """Along the last axis: those of the parabola through each three neighbours."""
    if not symbolic.holds(f.shape[-1] > edge_order):
        raise ValueError(f"it needs at least {edge_order + 1} elements along an axis, got {f.shape[-1]}")
    if np.ndim(spacing):
        checks.same_shape("the coordinates", np.shape(spacing), f.shape[-1:])
    steps = diff(spacing) if np.ndim(spacing) else np.broadcast_to(lift(spacing), (f.shape[-1] - 1,))
    before, after = steps[:-1], steps[1:]
    first, last = diff(f[..., :2]) / steps[:1], diff(f[..., -2:]) / steps[-1:]
    if np.ndim(spacing):
        chords = diff(f) / steps
        inner = (chords[..., :-1] * after + chords[..., 1:] * before) / (before + after)
    else:
        inner = (f[..., 2:] - f[..., :-2]) / (2 * spacing)
    if edge_order == 2:  # a chord's slope is the mean of the parabola's at its ends
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return np.concatenate([first, inner, last], -1)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Array:
    a, v = (np.atleast_1d(lift(x)) for x in (a, v))
    if a.ndim != 1 or v.ndim != 1 or symbolic.is_empty([a.size, v.size]):
        raise ValueError(f"it takes two vectors that are not empty, got shapes {a.shape} and {v.shape}")
    if not symbolic.holds(a.size >= v.size):
        return correlate(v, a, mode)[::-1]
    margins = dict(valid=(0, 0), same=(v.size // 2, (v.size - 1) // 2), full=(v.size - 1,) * 2)
    before, after = margins[checks.choice("mode", mode, (*margins,))]
    return contractions.in_floats(lambda x, taps: scans.correlate(shapes.pad(x, 0, before, after), taps), [a, v])


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Array:
    a, v = (np.atleast_1d(lift(x)) for x in (a, v))
    return correlate(a, v[::-1], mode) if symbolic.holds(a.size >= v.size) else correlate(v, a[::-1], mode)
