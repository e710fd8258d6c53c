"""ONNX's shape arithmetic on symbolic sizes, for a plan that serves many sizes, or an export of an imported model.

Such sizes are objects in plain arrays. NumPy would compare them by the example's values, so whatever compares is
written here as arithmetic, with 0 and 1 for a condition.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import ceil, floor
from typing import Any

import numpy as np

from fastops._support.symbolic import (
    Size,
    calculate,
    example,
    is_natural,
    is_symbolic,
    is_whole,
    maximum,
    minimum,
    single,
)
from fastops.files.onnx.elements import DTYPES

# These only move elements, add or multiply, so their usual rules hold.
USUAL = {"Add", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity", "Mul", "Neg", "Pad", "Range"}
USUAL |= {"ReduceProd", "ReduceSum", "Reshape", "Slice", "Split", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze"}


def _less(a: Any, b: Any) -> Any:
    return minimum(maximum(ceil(b - a), 0), 1)


def _truncated(x: Any) -> Any:
    return floor(maximum(x, 0)) + ceil(minimum(x, 0))


def _cast(x: Any, to: Any, **_: Any) -> Any:
    kind = DTYPES.get(to, to).kind
    return _less(0, maximum(x, -x)) if kind == "b" else x * 1.0 if kind == "f" else _truncated(x)


def _divide(a: Any, b: Any) -> Any:
    if not is_whole(a):
        return a / b
    return maximum(a, 0) // b - maximum(-a, 0) // b if is_natural(b - 1) else _truncated(a / b)


OF_ELEMENTS: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: maximum(x, -x),
    "And": lambda a, b: a * b,
    "Cast": _cast,
    "Ceil": lambda x: ceil(x) * 1.0,
    "Div": _divide,
    "Equal": lambda a, b: 1 - _less(a, b) - _less(b, a),
    "Floor": lambda x: floor(x) * 1.0,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Less": _less,
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "Max": lambda *xs: reduce(maximum, xs),
    "Min": lambda *xs: reduce(minimum, xs),
    "Mod": lambda a, b, fmod=0: a - _truncated(a / b) * b if fmod else a % b,
    "Not": lambda x: 1 - x,
    "Or": maximum,
    "Pow": lambda a, b: a**b,
    "Sqrt": lambda x: calculate("sqrt", x, 0),
    "Where": lambda chosen, a, b: chosen * a + (1 - chosen) * b,
}


def rule_for(operator: str, usual: Callable[..., Any]) -> Callable[..., Any]:
    if operator in USUAL:
        return usual
    if operator not in OF_ELEMENTS:
        raise TypeError("it cannot calculate a shape from free sizes")

    def rule(*inputs: np.ndarray, **attributes: Any) -> Any:
        return np.frompyfunc(lambda *each: OF_ELEMENTS[operator](*each, **attributes), len(inputs), 1)(*inputs)

    return rule


def as_array(x: Any) -> np.ndarray:
    return np.fromiter([x], object).reshape(()) if type(x) is Size else np.asarray(x)


def exactly(
    operator: str, usual: Callable[..., Any], inputs: Sequence[Any], dtypes: Sequence[Any], attributes: dict[str, Any]
) -> tuple[Any, np.dtype]:
    """What the usual rule gives on plain sizes, and the dtype of that. `dtypes` are those that the inputs stand for."""

    def plain(number: Callable[[Any], Any]) -> Any:
        arrays = [
            x
            if x is None or x.dtype != object
            else np.array([*map(number, x.flat)], dtype or np.int64).reshape(x.shape)
            for x, dtype in zip(inputs, dtypes)
        ]
        return usual(*arrays, **attributes)

    expected = plain(example)
    dtype = (expected[0] if isinstance(expected, list) else expected).dtype
    if operator in USUAL or (operator in OF_ELEMENTS and (operator, dtype.kind) not in (("Pow", "f"), ("Mod", "f"))):
        made = rule_for(operator, usual)(*inputs, **attributes)
        if isinstance(made, list):
            return made, dtype
        if type(made) is Size or isinstance(made, (np.ndarray, np.generic, int, float)):
            made = as_array(made)
            numbers = [single(x) if dtype == np.float32 else x for x in made.flat]
            if made.shape == expected.shape and [*map(example, numbers)] == expected.reshape(-1).tolist():
                return np.fromiter(numbers, object).reshape(made.shape) if is_symbolic(*numbers) else expected, dtype
    return plain(lambda x: x.symbols.fix(x) if type(x) is Size else x), dtype
