"""NumPy's reductions in a trace."""

from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from fastops._ops import elementwise as ew
from fastops._ops import reductions, shapes, sums
from fastops._ops.reductions import MAX, MIN, Extreme, PlaceOfExtreme
from fastops._support import checks
from fastops._support.arrays import FLOAT64
from fastops._trace import arithmetic
from fastops._trace.traced import FUNCTIONS, Array, Traced, alike, floats, implements, lift


def _axes(axis: Any, x: Traced) -> tuple[int, ...]:
    return tuple(sorted(checks.axes(axis, x.shape)))


def as_rows(x: Any, axes: tuple[int, ...]) -> Any:
    """With these axes merged into one, which comes last."""
    moved, kept = np.moveaxis(x, axes, range(-len(axes), 0)), x.ndim - len(axes)
    return moved.reshape((*moved.shape[:kept], prod(moved.shape[kept:])))


def in_dtype(x: Any, dtype: Any) -> Any:
    return x if dtype is None else arithmetic.astype(x, dtype)


def as_float(x: Any, dtype: Any = None) -> Traced:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise TypeError(f"dtype={np.dtype(dtype)} cannot be traced; leave it out, and convert the result with astype")
    return Traced(floats([in_dtype(x, dtype)])[0])


@implements(np.sum)
def sum_(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    (x,) = alike([in_dtype(x, dtype)], bools=False)
    return in_dtype(Traced(sums.sum_over(x.value, axis, keepdims)), dtype)


@implements(np.mean)
def mean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    x = as_float(x, dtype)
    return Traced(reductions.mean(x.value, _axes(axis, x), keepdims))


@implements(np.var)
def var(
    x: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: Any = None
) -> Traced:
    rounded = as_float(x, dtype)
    x = as_float(x, FLOAT64) if dtype is None and lift(x).dtype.kind == "i" else rounded  # large integers would cancel
    variance = reductions.variance(
        x.value, _axes(axis, x), keepdims, checks.number("ddof", ddof if correction is None else correction)
    )
    return Traced(ew.cast(variance, rounded.dtype))


@implements(np.std)
def std(
    x: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: Any = None
) -> Traced:
    return Traced(ew.root(var(x, axis, dtype, ddof=ddof, keepdims=keepdims, correction=correction).value))


def _extreme(op: Extreme, x: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    x = lift(x)
    return Traced(op(x.value, axis, keepdims))


def _place(op: PlaceOfExtreme, x: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    x = lift(x).value
    if axis is not None:
        return Traced(op(x, axis, bool(keepdims)))
    place = op(shapes.reshape(x, (x.size,)), axis=0, keepdims=False)
    return Traced(shapes.reshape(place, (1,) * x.ndim if keepdims else ()))


FUNCTIONS.update(dict.fromkeys([np.max, np.amax], partial(_extreme, MAX)))
FUNCTIONS.update(dict.fromkeys([np.min, np.amin], partial(_extreme, MIN)))
FUNCTIONS.update({np.argmax: partial(_place, reductions.argmax), np.argmin: partial(_place, reductions.argmin)})


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x = as_float(x)
    axes = _axes(axis, x)
    if ord is None or (ord, len(axes)) in (("fro", 2), (2, 1)):
        return Traced(reductions.norm(x.value, axes, keepdims))
    size = Traced(ew.absolute(x.value))
    if len(axes) == 2 and ord in (1, -1, inf, -inf):  # the extreme sum of a column, or of a row
        rows, columns = checks.axes(axis, x.shape)
        sums_along = sum_(size, columns if abs(ord) == inf else rows, keepdims=True)
        return _extreme(MAX if ord > 0 else MIN, sums_along, axes, keepdims=keepdims)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        singular = np.linalg.svd(np.moveaxis(x, axes, (-2, -1)), compute_uv=False)
        y = singular.sum(-1) if ord == "nuc" else singular[..., 0 if ord == 2 else -1]
        return y.reshape(sums.reduced_shape(x.shape, axes, keepdims))
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"there is no norm with ord={ord!r} over {len(axes)} axes")
    if abs(checks.number("ord", ord, finite=False)) == inf:
        return _extreme(MAX if ord > 0 else MIN, size, axes, keepdims=keepdims)
    if ord == 0:
        return as_float(sum_(size != 0, axes, keepdims=keepdims), x.dtype)
    return arithmetic.power(sum_(arithmetic.power(size, ord), axes, keepdims=keepdims), 1 / ord)
