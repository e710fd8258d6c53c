"""The table of operations, and the checks that they share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastops._graph.graph import Graph, Node, Op, current
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import shapes
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64, Shape
from fastops.files.listing import MOST_AXES, Step

Builder = Callable[..., Any]  # of (*inputs, **attributes); it gives a Value, or several
Saver = Callable[[Node, Graph], Step]


class Operation(NamedTuple):
    build: Builder
    optional: int  # the place from which inputs may be absent


OPERATIONS: dict[str, Operation] = {}
SAVERS: dict[Op, Saver] = {}


def _as_it_is(node: Node, _: Graph) -> Step:
    return Step(node.op.name, node.inputs, node.attributes)


def operation(name: str, *ops: Op, save: Saver = _as_it_is, optional: int = 2**31) -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        OPERATIONS[name] = Operation(build, optional)
        SAVERS.update(dict.fromkeys(ops, save))
        return build

    return register


# Checks.


def culprit(otherwise: str, node: Node | None = None) -> str:
    """For messages: the layer of a node, by default of the one that is being made."""
    layer = (node or current()).layers[0]
    return f"layer {layer!r}" if layer else otherwise


def floats(*values: Any) -> list[Any]:
    """In the widest of their dtypes, which differ only once a model has been converted."""
    if any(x.dtype == INT64 for x in filter(None, values)):
        raise ValueError("it takes floats, got integers")
    dtype = max(x.dtype for x in filter(None, values))
    return [x and ew.cast(x, dtype) for x in values]


def alike(*values: Value) -> Sequence[Value]:
    return values if all(x.dtype == INT64 for x in values) else floats(*values)


def integers(x: Value) -> Value:
    if x.dtype != INT64:
        raise ValueError(f"indices must be integers, got {x.dtype}")
    return x


def check_rank(name: str, x: Value, rank: int, filled: bool = False) -> None:
    if x.ndim != rank or (filled and not x.size):
        raise ValueError(f"{name} must have {rank} axes{' and an element' * filled}, got shape {x.shape}")


def dense(name: str, x: Value | None, shape: Shape) -> Any:
    if x is not None:
        checks.same_shape(name, x.shape, shape)
    return x and shapes.arrange(x)


def items(name: str, given: Any, length: int | None = None) -> Sequence[Any]:
    if not isinstance(given, (list, tuple)) or len(given) > MOST_AXES or length not in (None, len(given)):
        raise ValueError(f"{name} must be a list of {length or f'at most {MOST_AXES}'} items, got {given!r:.80}")
    return given


def checked_shape(given: Any) -> Shape:
    return tuple(checks.size("a size", size) for size in items("shape", given))


def pair(name: str, given: Any, least: int = 1) -> Any:
    return tuple(checks.size(name, each, least, checks.LARGEST_SETTING) for each in items(name, given, 2))


def real(name: str, given: Any) -> Any:
    """Any number. JSON has no "inf", "-inf" and "nan", so those are text."""
    if given in ("inf", "-inf", "nan") if isinstance(given, str) else isinstance(given, float):
        return float(given)
    return given if isinstance(given, symbolic.Size) else float(checks.integer(name, given))


def checked_dtype(given: Any) -> np.dtype:
    return np.dtype(checks.choice("dtype", given, ("float32", "float64", "int64")))


def image(x: Value) -> Value:
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ValueError(f"x must have shape (N, C, H, W) with at least one pixel, got {x.shape}")
    return floats(x)[0]
