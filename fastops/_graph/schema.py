"""The words in which an operation declares its inputs and its attributes. `Op.checked` holds outside values to them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastops._graph.value import Value
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64, Shape
from fastops._support.checks import Check

MOST_AXES = 32  # as in NumPy 1
MOST_NESTED_LOOPS = 16  # in a trace and in a file


class Input(NamedTuple):
    kind: str
    is_optional: bool = False


FLOAT = Input("float")  # an operation's floats have one width
NUMBER = Input("number")  # such floats, or all of them int64
INTEGER = Input("integer")
ANY = Input("any")
INTERNAL = Input("internal", is_optional=True)  # only the package's own code gives it, so no file holds it


def optional(required: Input) -> Input:
    return required._replace(is_optional=True)


def check_inputs(schema: Sequence[tuple[str, Input]], inputs: Sequence[Value | None]) -> None:
    if len(inputs) != len(schema):
        raise ValueError(f"it takes {len(schema)} inputs, got {len(inputs)}")
    shared = set()
    for (name, (kind, is_optional)), x in zip(schema, inputs):
        if x is None:
            if not is_optional:
                raise ValueError(f"an input is missing: {name}")
        elif kind == "integer" and x.dtype != INT64:
            raise TypeError(f"{name} must be integers, got {x.dtype}")
        elif kind == "float" and x.dtype.kind != "f":
            raise TypeError(f"it takes floats, but {name} is {x.dtype}")
        elif kind in ("float", "number"):
            shared.add(x.dtype)
    if len(shared) > 1:
        raise TypeError(f"its inputs must have one dtype, got {' and '.join(sorted(map(str, shared)))}")


def checked_attributes(schema: Mapping[str, Check], attributes: Mapping[str, Any]) -> dict[str, Any]:
    if attributes.keys() != schema.keys():
        raise ValueError(f"it takes the attributes {list(schema)}, got {list(attributes)}")
    return {name: check(name, attributes[name]) for name, check in schema.items()}


# Checks of attributes, besides those in _support/checks.py. These let symbolic sizes pass.


def real(name: str, given: Any) -> Any:
    """Any number, infinities and NaN too."""
    return given if isinstance(given, (float, symbolic.Size)) else float(checks.integer(name, given))


def dtype(name: str, given: Any) -> np.dtype:
    return np.dtype(checks.choice(name, given, ("float32", "float64", "int64")))


def each(check: Check, length: int | None = None) -> Check:
    """The check of a tuple that has an item for each axis."""

    def check_all(name: str, given: Any) -> Shape:
        if not isinstance(given, tuple) or len(given) > MOST_AXES or length not in (None, len(given)):
            raise ValueError(f"{name} must be a list of {length or f'at most {MOST_AXES}'} items, got {given!r:.80}")
        return tuple([check(name, item) for item in given])

    return check_all


def at_least(least: int) -> Check:
    """The check of a kernel's side, a stride or a padding."""
    return partial(checks.size, least=least, most=checks.LARGEST_SETTING)


shape, axes = each(checks.size), each(checks.integer)
sides, paddings = each(at_least(1), 2), each(at_least(0), 2)  # down and across an image


# Checks of shapes, for `infer`.


def check_rank(name: str, x: Value, rank: int, filled: bool = False) -> None:
    if x.ndim != rank or (filled and symbolic.is_empty(x.shape)):
        wanted = f"{rank} axes and an element" if filled else f"{rank} axes"
        raise ValueError(f"{name} must have {wanted}, got shape {x.shape}")


def check_shape(name: str, x: Value | None, wanted: Shape) -> None:
    if x is not None:
        checks.same_shape(name, x.shape, wanted)


def check_image(x: Value) -> None:
    if x.ndim != 4 or symbolic.is_empty(x.shape[2:]):
        raise ValueError(f"x must have shape (N, C, H, W) with at least one pixel, got {x.shape}")
