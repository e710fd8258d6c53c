"""A Module's or a step's arguments: arrays, floats and ints are passed in each run; the rest is part of the plan."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._graph.value import Value
from fastops._ops.host import Kinds
from fastops._support import checks
from fastops._support.arrays import BOOL, INT64, ArraySpec, Shape, axis_order, check_size, dense_strides
from fastops._support.symbolic import Size
from fastops._trace import structure
from fastops._trace.sparse import Sparse
from fastops._trace.structure import Structure
from fastops._trace.traced import Operand

Arrays = tuple[Any, ...]
INTS = (int, np.int64)
FIXED_TYPES = (int, str, type(None), np.integer, np.bool_, Size)


class StaticArguments(NamedTuple):
    """All of a call but its arrays. A call with only positional arrays and None needs none."""

    structure: Structure | None  # of (args, kwargs), unless they are just the arrays; its leaves are those and the ints
    floats: tuple[bool, ...]  # which of the arrays have no gradient to return: single floats, and a sparse matrix's
    kinds: tuple[type | None, ...] = ()  # of each leaf: an int's type, or None for an array
    foreseen: tuple[Kinds, ...] = ()  # the results of its first host nodes, whose sizes end the ints
    ints: tuple[int, ...] = ()  # last, since a plan for many sizes is found without them


def is_data(x: Any) -> bool:
    """Anything that is neither fixed nor a structure must be an array or a float. A list of numbers is an array."""
    if isinstance(x, list):
        first = x[0] if x else 0
        return is_data(first) if isinstance(first, list) else _is_numbers(first)
    return not isinstance(x, (*FIXED_TYPES, tuple, dict)) or checks.is_sparse(x)  # a dok_array is a dict


def _is_passed(x: Any) -> bool:
    return -(2**63) <= x < 2**63 if type(x) in INTS else is_data(x)


def _is_numbers(x: Any) -> bool:
    return isinstance(x, (int, float, np.number, np.bool_)) or (isinstance(x, tuple) and all(map(_is_numbers, x)))


@cache
def _positions(function: Callable[..., Any]) -> dict[str, int]:
    return {name: index for index, name in enumerate(signature(function).parameters)}


def in_order(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """As the function lists them, so that the order of gradients does not depend on how a call was written."""
    if len(kwargs) < 2:
        return kwargs
    positions = _positions(function)
    return dict(sorted(kwargs.items(), key=lambda item: positions.get(item[0], len(positions))))


def native_array(name: str, x: Any) -> np.ndarray:
    """One that has a signature."""
    array = checks.real_array(name, x)
    return checks.plain(array, array.dtype.newbyteorder("="))


class _Part(np.ndarray):
    """The values or the indices of a sparse matrix. Its starts stand for it, and as integers get None."""


def _in_parts(matrix: Any) -> Sparse:
    values, indices, *others = Sparse.of(matrix).parts()
    return Sparse(values.view(_Part), indices.view(_Part), *others)


def split(args: Arrays, kwargs: dict[str, Any]) -> tuple[Arrays, StaticArguments | None]:
    if not kwargs and native.signature(args) is not None and all(x is None or x.dtype.kind in "fiub" for x in args):
        return args, None
    leaves: list[Any] = []
    parts = structure.flatten((args, kwargs), leaves, _is_passed)
    if any([checks.is_sparse(x) for x in leaves]):
        return split(*structure.map_leaves((args, kwargs), checks.is_sparse, _in_parts))
    kinds = tuple([type(x) if type(x) in INTS else None for x in leaves])
    ints = tuple([int(x) for x, kind in zip(leaves, kinds) if kind])
    leaves = [x for x, kind in zip(leaves, kinds) if not kind] if ints else leaves
    try:
        arrays = tuple([native_array("an argument", x) for x in leaves])
    except (TypeError, ValueError):
        named = {**{f"argument {index + 1}": x for index, x in enumerate(args)}, **kwargs}
        for name, x in named.items():  # once more, to say which
            for path, leaf in structure.match(structure.flatten(x, [], is_data), x, name):
                native_array(path, leaf)
        raise
    return arrays, StaticArguments(
        parts, tuple([isinstance(x, (float, np.floating, _Part)) for x in leaves]), kinds, (), ints
    )


def join(static: StaticArguments | None, leaves: Sequence[Any]) -> tuple[Arrays, dict[str, Any]]:
    if static is None or static.structure is None:
        return tuple(leaves), {}
    arrays, ints = iter(leaves), iter(static.ints)
    return structure.build(
        static.structure, (_as_int(next(ints), kind) if kind else next(arrays) for kind in static.kinds)
    )


def foreseeing(
    static: StaticArguments | None, arrays: Arrays, results: Sequence[tuple[Kinds, Shape]]
) -> StaticArguments:
    """Those of a call whose first host nodes give results of these kinds, and with these sizes."""
    static = static or StaticArguments(None, (False,) * len(arrays))
    sizes = [size for _, own in results for size in own]
    return StaticArguments(*static[:3], tuple([kinds for kinds, _ in results]), (*static.ints, *sizes))


def foreseen(static: StaticArguments | None) -> list[tuple[Kinds, tuple[Shape, ...]]]:
    """The kinds and the shapes of those results."""
    if static is None:
        return []
    sizes = iter(static.ints[sum(map(bool, static.kinds)) :])
    return [(kinds, tuple([tuple(islice(sizes, rank)) for rank in kinds.ranks])) for kinds in static.foreseen]


def _as_int(number: Any, kind: type) -> Any:
    return number if type(number) is Size else kind(number)


def input_for(array: np.ndarray | None, dtype: np.dtype) -> Value | None:
    """Floats take this dtype; integers and bools keep their kind."""
    return None if array is None else Value(array.shape, {"f": dtype, "b": BOOL}.get(array.dtype.kind, INT64))


def map_data(thing: Any, convert: Callable[[Any], Any]) -> Any:
    """The same structure with each array or float converted."""
    return structure.map_leaves(thing, is_data, convert)


def first_shape(thing: Any) -> tuple[int, ...]:
    leaves: list[Any] = []
    if not isinstance(thing, (Operand, Sparse)):
        structure.flatten(thing, leaves, is_data)
        thing = next((x for x in leaves if getattr(x, "ndim", 0)), None)
    return () if thing is None else thing.shape


def converted(arrays: Arrays, dtypes: Sequence[np.dtype | None]) -> Arrays:
    """Each array in its dtype; None leaves it as it is."""
    return tuple([x if dtype is None else _in_dtype(x, dtype) for x, dtype in zip(arrays, dtypes)])


def as_converted(arrays: Arrays, dtypes: Sequence[np.dtype | None]) -> Arrays:
    """What `converted` will give for arrays like these."""

    def spec(x: np.ndarray | ArraySpec, dtype: np.dtype) -> ArraySpec:
        strides = dense_strides(x.shape, axis_order(x.shape, x.strides))
        return ArraySpec(x.shape, tuple([stride * dtype.itemsize for stride in strides]), dtype)

    return tuple([x if dtype is None else spec(x, dtype) for x, dtype in zip(arrays, dtypes)])


def _in_dtype(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Dense, in the order of x."""
    if x.flags.c_contiguous:
        return checks.integers("an integer argument", x) if dtype == INT64 else checks.plain(x, dtype)
    check_size(x.shape, dtype.itemsize)
    y = native.Layout(x.shape, dense_strides(x.shape, axis_order(x.shape, x.strides)), dtype).allocate()
    with np.errstate(over="ignore", under="ignore"):
        y[...] = checks.integers("an integer argument", x) if x.dtype == np.uint64 and dtype == INT64 else x
    return y
