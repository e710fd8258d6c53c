"""What a symbolic size can calculate: each operator on numbers, and on the bounds of numbers."""

import math
import operator
from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

Bounds = tuple[Any, Any]  # the least and the most that a number can be
ANY_NUMBER: Bounds = -inf, inf
COMPARISONS = ("<", "<=", "==", "!=")


def _single(a: float, _: object) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(a))


# Each takes two operands, and "select" three. A division by zero gives a number, since a program also calculates the
# forms that its sizes do not take.
OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "/": lambda a, b: a / b if b else a * inf,  # as in NumPy, since a file's batch may be empty
    "**": math.pow,
    "least": min,
    "most": max,
    "floor": lambda a, _: math.floor(a),
    "ceil_div": lambda a, b: -(-a // b) if b else 0,
    "sqrt": lambda a, _: math.sqrt(a),
    "single": _single,  # rounds to float32
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    "bit_length": lambda a, _: a.bit_length(),
    "select": lambda condition, a, b: a if condition else b,
}


def kind_of(symbol: str, a: type, b: type) -> type:
    """The type of a result, from those of the last two operands."""
    if symbol in COMPARISONS:
        return bool
    if symbol == "floor":
        return int
    if a is float or b is float or symbol in ("/", "**", "sqrt", "single"):
        return float
    return bool if a is b is bool and symbol in ("&", "|", "^", "select") else int


def _product(a: Bounds, b: Bounds) -> Bounds:
    if a[0] > 0 and b[0] > 0:
        return a[0] * b[0], a[1] * b[1]
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient(divide: Callable[[Any, Any], Any], least: int = 0) -> Callable[[Bounds, Bounds], Bounds]:
    """`least` is what a positive number gives over an endless one."""

    def bounds(a: Bounds, b: Bounds) -> Bounds:
        if a[0] < 0 or b[0] < 0:
            return ANY_NUMBER
        low = 0 if not (a[0] and b[0]) else least if b[1] == inf else divide(a[0], b[1])
        return low, inf if a[1] == inf or not b[0] else divide(a[1], b[0])

    return bounds


def _decided(always: bool, never: bool) -> Bounds:
    return int(always), int(not never)


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return _decided(a[0] == a[1] == b[0] == b[1], a[1] < b[0] or b[1] < a[0])


def _of_naturals(bounds: Callable[[Bounds, Bounds], Bounds]) -> Callable[[Bounds, Bounds], Bounds]:
    return lambda a, b: bounds(a, b) if a[0] >= 0 and b[0] >= 0 else ANY_NUMBER


BOUNDS: dict[str, Callable[[Bounds, Bounds], Bounds]] = {  # from those of the last two operands
    "+": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "*": _product,
    "//": _quotient(operator.floordiv),
    "/": _quotient(operator.truediv),
    "ceil_div": _quotient(OPERATORS["ceil_div"], least=1),
    "least": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "most": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "floor": lambda a, _: (math.floor(a[0]) if abs(a[0]) < inf else -inf, math.floor(a[1]) if abs(a[1]) < inf else inf),
    "<": lambda a, b: _decided(a[1] < b[0], a[0] >= b[1] and b[1] < inf),
    "<=": lambda a, b: _decided(a[1] <= b[0], a[0] > b[1]),
    "==": _equal,
    "!=": lambda a, b: (1 - _equal(a, b)[1], 1 - _equal(a, b)[0]),
    "&": _of_naturals(lambda a, b: (0, min(a[1], b[1]))),
    "|": _of_naturals(lambda a, b: (max(a[0], b[0]), a[1] + b[1])),
    "<<": _of_naturals(lambda a, b: (a[0] << b[0], a[1] << b[1] if max(a[1], b[1]) <= 64 else inf)),
    "bit_length": _of_naturals(lambda a, _: (a[0].bit_length(), a[1].bit_length() if a[1] < inf else 64)),
    "select": lambda a, b: (min(a[0], b[0]), max(a[1], b[1])),
}
