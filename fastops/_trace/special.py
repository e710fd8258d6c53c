"""NumPy's less common elementwise functions in a trace, and SciPy's."""

from collections.abc import Callable
from functools import partial
from math import inf, log, pi, sqrt
from typing import Any

import numpy as np

from fastops._graph.value import Value
from fastops._ops import activations, special
from fastops._ops import elementwise as ew
from fastops._support import checks
from fastops._support.arrays import FLOAT64
from fastops._trace.arithmetic import Formula, of_floats, rounding_last
from fastops._trace.traced import FUNCTIONS, SCIPY_UFUNCS, Array, Traced, alike, floats, implements, lift


def _ceil(x: Value) -> Value:
    return ew.negative(special.floor(ew.negative(x)))


def _trunc(x: Value) -> Value:
    return special.copysign(special.floor(ew.absolute(x)), x)


def _logit(x: Value) -> Value:
    """Near 1 / 2 the logarithm of the odds would cancel."""
    is_middle = ew.less(ew.absolute(ew.subtract(x, 0.5)), 0.2)
    odds = ew.divide(ew.where(is_middle, ew.subtract(ew.add(x, x), 1), x), ew.subtract(1, x))
    return ew.where(is_middle, ew.log1p(odds), ew.log(odds))


def _unless_whole(formula: Formula, x: Any) -> Array:
    x = lift(x)
    return Traced(formula(x.value) if x.dtype.kind == "f" else x.value)


# fmt: off
FORMULAS: dict[Any, Formula] = {
    **ew.FLOAT_UFUNCS,
    np.rint: special.rint, np.log2: special.log2, np.log10: special.log10, np.cbrt: special.cbrt, np.fabs: ew.absolute,
    np.arctan: lambda x: special.arctan2(x, 1),
    **dict.fromkeys([np.deg2rad, np.radians], lambda x: ew.multiply(x, pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], lambda x: ew.multiply(x, 180 / pi)),
    np.logaddexp2: lambda *xs: ew.divide(activations.logaddexp(*(ew.multiply(x, log(2)) for x in xs)), log(2)),
    np.isnan: lambda x: ew.logical_not(ew.equal(x, x)), np.isinf: lambda x: ew.equal(ew.absolute(x), inf),
    np.isfinite: lambda x: ew.less(ew.absolute(x), inf), np.signbit: lambda x: ew.less(special.copysign(1, x), 0),
    np.isposinf: lambda x: ew.equal(x, inf), np.isneginf: lambda x: ew.equal(x, -inf),
    np.heaviside: lambda x, at_zero: ew.where(ew.equal(x, 0), at_zero, ew.maximum(ew.sign(x), 0)),
}
SCIPY_FORMULAS: dict[str, Formula] = dict(
    erf=activations.erf, erfc=special.erfc, expit=activations.sigmoid, logit=_logit, gammaln=special.gammaln,
    psi=partial(special.polygamma, alpha=0.0), log_expit=lambda x: ew.negative(activations.softplus(ew.negative(x))),
    ndtr=lambda x: ew.multiply(special.erfc(ew.multiply(x, -sqrt(0.5))), 0.5),
    xlogy=lambda x, y: ew.weighted(x, ew.log(y)), xlog1py=lambda x, y: ew.weighted(x, ew.log1p(y)),
)
# fmt: on
for _function, _formula in FORMULAS.items():
    FUNCTIONS.setdefault(_function, partial(of_floats, _formula))
SCIPY_UFUNCS.update({name: partial(of_floats, formula) for name, formula in SCIPY_FORMULAS.items()})
for _function, _formula in (np.floor, special.floor), (np.ceil, _ceil), (np.trunc, _trunc), (np.fix, _trunc):
    FUNCTIONS[_function] = partial(_unless_whole, _formula)
FUNCTIONS[np.tan] = partial(rounding_last, partial(of_floats, special.tan))
FUNCTIONS.update({np.real: lift, np.conj: lambda x: Traced(lift(x).value), np.imag: np.zeros_like})
FUNCTIONS[np.divmod] = lambda a, b: (np.floor_divide(lift(a), b), np.remainder(lift(a), b))
FUNCTIONS[np.fmod] = lambda a, b: np.sign(lift(a)) * np.remainder(np.abs(lift(a)), np.abs(lift(b)))
FUNCTIONS[np.float_power] = lambda a, b: np.power(lift(a).astype(FLOAT64), b)
FUNCTIONS[np.result_type] = lambda *things: np.result_type(
    *(getattr(x, "dtype", x) if not isinstance(x, type) else x for x in things)
)
FUNCTIONS[np.can_cast] = lambda x, to, casting="safe": np.can_cast(x.dtype, to, casting)
FUNCTIONS.update({np.iscomplexobj: lambda x: False, np.isrealobj: lambda x: True})


def _ignoring_nan(extreme: Callable[..., Any], a: Any, b: Any) -> Array:
    a, b = alike([a, b])
    return extreme(np.where(a == a, a, b), np.where(b == b, b, a))


FUNCTIONS.update({np.fmax: partial(_ignoring_nan, np.maximum), np.fmin: partial(_ignoring_nan, np.minimum)})


@implements(np.round, np.around)
def round_(x: Any, decimals: int = 0) -> Array:
    x, decimals = lift(x), checks.integer("decimals", decimals)
    if x.dtype.kind != "f":
        return x.copy() if decimals >= 0 else round_(x.astype(FLOAT64), decimals).astype(x.dtype)
    scale: Any = 10.0 ** abs(decimals)
    return np.rint(x) if decimals == 0 else np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    y: Array = (x := lift(x))
    if x.dtype.kind == "f":
        largest = float(np.finfo(x.dtype).max)
        y = np.where(x == inf, largest if posinf is None else posinf, np.where(x == x, x, nan))
        y = np.where(x == -inf, -largest if neginf is None else neginf, y)
    if copy:
        return y.copy()
    x[...] = y
    return x


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    a, b = map(Traced, floats([a, b]))
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@implements(np.sinc)
def sinc(x: Any) -> Array:
    angle = pi * lift(x)
    return np.where(angle == 0, 1 - angle * angle / 6, np.sin(angle) / angle)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    if len(condlist) != len(choicelist) or not condlist:
        raise ValueError(f"it takes a choice for each condition, got {len(choicelist)} for {len(condlist)}")
    for chosen, choice in zip(condlist[::-1], choicelist[::-1]):
        default = np.where(lift(chosen), choice, default)
    return default


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Array:
    y = np.zeros_like(x := lift(x))
    for coefficient in p:
        y = y * x + coefficient
    return y
