"""NumPy's elementwise functions in a trace, with its rules for bools and integers."""

from collections.abc import Callable
from functools import partial, reduce
from math import floor
from typing import Any

import numpy as np

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import activations, shapes, sums  # noqa: F401 (activations has some of the FLOAT_UFUNCS)
from fastops._ops import elementwise as ew
from fastops._support import symbolic
from fastops._support.arrays import BOOL, FLOAT32, FLOAT64, INT64
from fastops._trace.traced import (
    FUNCTIONS,
    Traced,
    alike,
    as_dtype,
    condition,
    float_dtype,
    floats,
    implements,
    lift,
    operand,
)

Formula = Callable[..., Value]
LARGEST_MULTIPLIED_POWER = 8  # beyond, exp(b log a) is as fast


def rounding_last(rule: Callable[..., Traced], *things: Any) -> Traced:
    """Traced integers enter the rule as float64. In float32 a timestamp would lose its seconds before it is used."""
    operands = [operand(x) for x in things]
    integers = [isinstance(x, Traced) and x.dtype.kind == "i" for x in operands]
    if not any(integers) or (len(operands) > 1 and not any(x.dtype.kind == "f" for x in operands)):
        return rule(*operands)
    y = rule(*(Traced(as_dtype(x, FLOAT64)) if wide else x for x, wide in zip(operands, integers)))
    return y if y.dtype == BOOL else Traced(ew.cast(y.value, float_dtype(operands)))


def of_floats(formula: Formula, *operands: Any) -> Traced:
    return Traced(formula(*floats(operands)))


def _of_numbers(formula: Formula, for_integers: Formula, *operands: Any) -> Traced:
    values = [x.value for x in alike(operands, bools=False)]
    return Traced((for_integers if values[0].dtype == INT64 else formula)(*values))


def _of_anything(formula: Formula, for_integers: Formula, for_bools: Formula, *operands: Any) -> Traced:
    found = alike(operands)
    chosen = for_bools if found[0].dtype == BOOL else for_integers if found[0].dtype == INT64 else formula
    return Traced(chosen(*(x.value for x in found)))


def _comparing(formula: Formula, a: Any, b: Any) -> Traced:
    return Traced(formula(*(x.value for x in alike([a, b]))))


def _logical(formula: Formula, *operands: Any) -> Traced:
    return Traced(formula(*map(condition, operands)))


def _bitwise(function: np.ufunc, for_bools: Formula | None, *operands: Any) -> Traced:
    kinds = {operand(x).dtype.kind for x in operands}
    if "f" in kinds:
        raise TypeError("it takes bools or integers; compare floats first, as in (x > 0) & (y != 0)")
    if for_bools and kinds == {"b"}:
        return _logical(for_bools, *operands)
    from fastops._ops.special import BITWISE  # most models never need it

    values = [x.value for x in alike(operands, bools=False)]
    return Traced(ew.subtract(-1, *values) if function is np.invert else BITWISE[function](*values))


def _differ(a: Value, b: Value) -> Value:
    return ew.logical_not(ew.equal(a, b))


def _larger_integer(a: Value, b: Value) -> Value:
    return ew.where(ew.less(a, b), b, a)


def _smaller_integer(a: Value, b: Value) -> Value:
    return ew.where(ew.less(b, a), b, a)


def _negative_integer(x: Value) -> Value:
    return ew.subtract(0, x)


def _integer_size(x: Value) -> Value:
    return _larger_integer(x, _negative_integer(x))


def _integer_sign(x: Value) -> Value:
    minus_one, one = (sums.filled((), number, INT64) for number in (-1, 1))
    return _smaller_integer(_larger_integer(x, minus_one), one)


# fmt: off
OF_NUMBERS: dict[np.ufunc, tuple[Formula, Formula]] = {  # for floats, and for integers
    np.subtract: (ew.subtract, ew.subtract), np.square: (ew.square, ew.square),
    np.floor_divide: (ew.floor_divide, ew.floor_divide), np.remainder: (ew.remainder, ew.remainder),
    np.positive: (shapes.alias, shapes.alias), np.negative: (ew.negative, _negative_integer),
    np.sign: (ew.sign, _integer_sign),
}
OF_ANYTHING: dict[np.ufunc, tuple[Formula, Formula, Formula]] = {  # and for bools
    np.add: (ew.add, ew.add, ew.maximum), np.multiply: (ew.multiply, ew.multiply, ew.multiply),
    np.maximum: (ew.maximum, _larger_integer, ew.maximum), np.minimum: (ew.minimum, _smaller_integer, ew.minimum),
    np.absolute: (ew.absolute, _integer_size, shapes.alias),
}
COMPARISONS: dict[np.ufunc, Formula] = {
    np.less: ew.less, np.less_equal: ew.less_equal, np.equal: ew.equal, np.not_equal: _differ,
    np.greater: lambda a, b: ew.less(b, a), np.greater_equal: lambda a, b: ew.less_equal(b, a),
}
LOGIC: list[tuple[np.ufunc, np.ufunc, Formula]] = [
    (np.logical_and, np.bitwise_and, ew.multiply), (np.logical_or, np.bitwise_or, ew.maximum),
    (np.logical_xor, np.bitwise_xor, _differ), (np.logical_not, np.invert, ew.logical_not),
]
# fmt: on
FUNCTIONS.update({function: partial(of_floats, formula) for function, formula in ew.FLOAT_UFUNCS.items()})
FUNCTIONS.update({function: partial(_of_numbers, *formulas) for function, formulas in OF_NUMBERS.items()})
FUNCTIONS.update({function: partial(_of_anything, *formulas) for function, formulas in OF_ANYTHING.items()})
FUNCTIONS.update({function: partial(_comparing, formula) for function, formula in COMPARISONS.items()})
FUNCTIONS.update({function: partial(_logical, formula) for function, _, formula in LOGIC})
FUNCTIONS.update({function: partial(_bitwise, function, formula) for _, function, formula in LOGIC})
FUNCTIONS.update({function: partial(_bitwise, function, None) for function in (np.left_shift, np.right_shift)})
# These can magnify an operand's rounding error without bound.
for _function in np.add, np.subtract, np.floor_divide, np.remainder, np.sin, np.cos, *COMPARISONS:
    FUNCTIONS[_function] = partial(rounding_last, FUNCTIONS[_function])


@implements(np.reciprocal)
def reciprocal(x: Any) -> Traced:
    if operand(x).dtype.kind != "f":
        raise TypeError("NumPy's reciprocal of an integer is an integer, and mostly 0; write 1 / x")
    return of_floats(partial(ew.divide, 1), x)


@implements(np.power)
def power(base: Any, exponent: Any) -> Traced:
    base, exponent = operand(base), operand(exponent)
    known = None if isinstance(exponent, Traced) or exponent.ndim else exponent.item()
    known = None if current().for_file and symbolic.is_symbolic(known) else known
    if "f" not in (base.dtype.kind, exponent.dtype.kind):
        if known is None or known < 0:
            raise TypeError("an integer's exponent must be a constant of at least 0; or convert with astype(float)")
        return Traced(_multiplied(alike([base], bools=False)[0].value, int(known)))
    a, b = floats([base, exponent])
    if known is None or not (abs(known) == 0.5 or (abs(known) <= LARGEST_MULTIPLIED_POWER and known == floor(known))):
        return Traced(ew.power(a, b))
    size = ew.sqrt(a) if abs(known) == 0.5 else _multiplied(a, int(abs(known)))
    return Traced(ew.divide(1, size) if known < 0 else size)


def _multiplied(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else sums.filled(x.shape, 1, x.dtype)
    return reduce(ew.multiply, [x] * (exponent % 2), ew.square(_multiplied(x, exponent // 2)))


@implements(np.where)
def where(chosen: Any, *branches: Any) -> Any:
    if len(branches) != 2:
        if branches:
            raise ValueError("it takes both x and y, or neither")
        return np.nonzero(lift(chosen))
    first, second = alike(branches)
    return Traced(ew.where(condition(chosen), first.value, second.value))


@implements(np.clip)
def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Traced:
    for bound, other_name, formulas in (
        (a_min, min, (ew.at_least, _larger_integer)),
        (a_max, max, (ew.at_most, _smaller_integer)),
    ):
        if (bound := other_name if bound is None else bound) is not None:
            x = _of_numbers(*formulas, x, bound)
    return Traced(lift(x).value)


@implements("astype", getattr(np, "astype", "astype"))
def astype(x: Any, dtype: Any, copy: bool = True) -> Traced:
    x, dtype = lift(x), np.dtype(dtype)
    if not copy and dtype == x.dtype:
        return x
    if dtype.kind == "b":
        return Traced(condition(x))
    if dtype not in (FLOAT32, FLOAT64) and (dtype.kind != "i" or dtype.itemsize < 4):
        raise TypeError(f"astype: a traced value is float32, float64, int64 or bool, and cannot become {dtype}")
    value = ew.cast(x.value, INT64 if dtype.kind == "i" else dtype)
    if dtype == np.int32 and x.dtype != BOOL:  # it wraps around as NumPy's does, and then counts as int64
        value = ew.subtract(ew.remainder(ew.add(value, 2**31), 2**32), 2**31)
    return Traced(value)
