"""The less common elementwise functions. include/fastops/simd/special.h computes them."""

from functools import partial
from math import inf, log, pi, sqrt
from typing import Any

import numpy as np

from fastops._graph.schema import INTEGER
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops.activations import erf
from fastops._ops.elementwise import CHEAP, COSTLY, Elementwise, add, chain, chain_divide, multiply, negative, subtract
from fastops._support import checks
from fastops._support.arrays import FLOAT64


class Wide(Elementwise):
    """Only the float64 kernel has it."""

    def __call__(self, *operands: Any, **attributes: float) -> Value:
        return ew.cast(super().__call__(ew.cast(operands[0], FLOAT64), **attributes), operands[0].dtype)


def _complement(x: Value) -> Value:
    return ew.sqrt(multiply(subtract(1, x), add(x, 1)))


def _over_squares(dy: Value, top: Value, a: Value, b: Value) -> Value:
    """dy * top / (a^2 + b^2), and 0 at the origin."""
    size = hypot(a, b)
    size = ew.where(ew.equal(size, 0), 1, size)
    return chain_divide(chain(dy, ew.divide(top, size)), size)


def _share_of_length(dy: Value, y: Value, x: Value) -> Value:
    return chain(dy, ew.divide(x, ew.where(ew.equal(y, 0), 1, y)))


def _copysign(a: Value, b: Value) -> Value:
    is_negative = ew.maximum(ew.less(b, 0), ew.less(ew.divide(1, b), 0))  # the second for -0
    return multiply(ew.absolute(a), ew.where(ew.cast(is_negative, a.dtype), -1, 1))


def _hypot(a: Value, b: Value) -> Value:
    larger = ew.maximum(ew.absolute(a), ew.absolute(b))
    scale = ew.where(ew.less(0, larger), larger, 1)
    size = multiply(ew.sqrt(add(ew.square(ew.divide(a, scale)), ew.square(ew.divide(b, scale)))), scale)
    return ew.where(ew.equal(larger, inf), inf, size)


# fmt: off
floor = Elementwise("round_down", 2 * CHEAP, None, computed_as="floor")  # in files, "floor" is that of a size
rint = Elementwise("rint", 2 * CHEAP, None)
copysign: Elementwise = Elementwise(
    "copysign", CHEAP, lambda dy, y, a, b: chain(dy, multiply(ew.sign(a), ew.sign(y))), None, formula=_copysign,
    ufunc=np.copysign)
nextafter = Elementwise("nextafter", 4 * CHEAP, ew.passed, None, ufunc=np.nextafter)
exp2 = Elementwise(
    "exp2", COSTLY, lambda dy, y, x: chain(dy, multiply(y, log(2))), formula=lambda x: ew.power(2, x), ufunc=np.exp2)
tan = Elementwise(
    "tan", 2 * COSTLY, lambda dy, y, x: chain(dy, add(ew.square(y), 1)), takes=None,
    formula=lambda x: ew.divide(ew.sin(x), ew.cos(x)))
cbrt = Elementwise(
    "cbrt", COSTLY, lambda dy, y, x: chain_divide(dy, multiply(ew.square(y), 3)),
    formula=lambda x: copysign(ew.power(ew.absolute(x), 1 / 3), x))
# alpha * log(x)
scaled_log = Elementwise(
    "scaled_log", COSTLY, lambda dy, y, x, alpha: chain_divide(multiply(dy, alpha), x), alpha=checks.number,
    formula=lambda x, alpha: multiply(ew.log(x), alpha))
hypot: Elementwise = Elementwise(
    "hypot", COSTLY, lambda dy, y, a, b: _share_of_length(dy, y, a), lambda dy, y, a, b: _share_of_length(dy, y, b),
    formula=_hypot, ufunc=np.hypot)
arctan2 = Elementwise(
    "arctan2", 3 * COSTLY, lambda dy, y, a, b: _over_squares(dy, b, a, b),
    lambda dy, y, a, b: _over_squares(dy, negative(a), a, b), ufunc=np.arctan2)
arcsin = Elementwise("arcsin", 3 * COSTLY, lambda dy, y, x: chain_divide(dy, _complement(x)), ufunc=np.arcsin)
arccos = Elementwise("arccos", 3 * COSTLY, lambda dy, y, x: chain_divide(negative(dy), _complement(x)), ufunc=np.arccos)
sinh: Elementwise = Elementwise("sinh", 2 * COSTLY, lambda dy, y, x: chain(dy, cosh(x)), ufunc=np.sinh)
cosh: Elementwise = Elementwise("cosh", 2 * COSTLY, lambda dy, y, x: chain(dy, sinh(x)), ufunc=np.cosh)
arcsinh = Elementwise("arcsinh", 3 * COSTLY, lambda dy, y, x: chain_divide(dy, hypot(x, 1)), ufunc=np.arcsinh)
arccosh = Elementwise(
    "arccosh", 3 * COSTLY, lambda dy, y, x: chain_divide(dy, multiply(ew.sqrt(subtract(x, 1)), ew.sqrt(add(x, 1)))),
    ufunc=np.arccosh)
erfc = Elementwise(
    "erfc", 2 * COSTLY, lambda dy, y, x: chain(dy, multiply(ew.exp(negative(ew.square(x))), -2 / sqrt(pi))),
    formula=lambda x: subtract(1, erf(x)))
gammaln = Wide("gammaln", 5 * COSTLY, lambda dy, y, x: chain(dy, polygamma(x, alpha=0.0)))
# Of the order `alpha`.
polygamma: Elementwise = Wide(
    "polygamma", 8 * COSTLY, lambda dy, y, x, alpha: chain(dy, polygamma(x, alpha=alpha + 1)),
    alpha=partial(checks.number, least=0, most=64))
BITWISE = {
    getattr(np, name): Elementwise(name, CHEAP, None, None, takes=INTEGER)
    for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
}
# fmt: on
log2, log10 = (partial(scaled_log, alpha=1 / log(base)) for base in (2, 10))
