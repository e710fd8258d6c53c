"""Turns what users pass into clean arrays and numbers, or into errors that say what was expected."""

import operator
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from math import inf, isfinite, nan
from pathlib import PureWindowsPath
from typing import Any, TypeVar, cast

import numpy as np

from fastops._support import symbolic
from fastops._support.arrays import FLOAT32, FLOAT64, INT64, Shape, check_size

LARGEST_SETTING = 2**31 - 1  # of a count, kernel, stride, padding or dilation
Check = Callable[[str, Any], Any]  # takes an argument's name and value; returns the clean value or raises
Constructor = TypeVar("Constructor", bound=Callable[..., None])


class blaming:
    """A `with` block that puts the name of a function or layer in front of errors about its arguments."""

    def __init__(self, culprit: str) -> None:
        self.culprit = culprit

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, (TypeError, ValueError)):
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{self.culprit}: {error}") from None


def shared_constructor(init: Constructor) -> Constructor:
    """For an inherited `__init__`: Python's errors about its arguments name the class called, not the private base."""

    @wraps(init)
    def construct(self: object, /, *args: Any, **kwargs: Any) -> None:
        try:
            init(self, *args, **kwargs)
        except TypeError as error:
            if not str(error).startswith(init.__qualname__):
                raise
            raise TypeError(type(self).__name__ + str(error).removeprefix(init.__qualname__)) from None

    return cast(Constructor, construct)


def _columns(value: Any) -> list[tuple[object, Any]]:
    """The name and dtype of each column of a pandas DataFrame; none for anything else."""
    is_table = hasattr(value, "iloc") and hasattr(value, "to_numpy") and value.ndim == 2
    return list(value.dtypes.items()) if is_table else []


def _as_array(value: Any) -> np.ndarray:
    """`np.asarray`, except that numbers beside bools do not become objects, as pandas would make them."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    dtypes = {dtype for _, dtype in _columns(value)}
    if dtypes and all(dtype.kind in "fiub" for dtype in dtypes):
        if all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return value.to_numpy(np.result_type(*dtypes))
        return value.to_numpy(FLOAT64, na_value=nan)  # nullable columns
    array = np.asarray(value)
    if array.dtype == object and array.ndim:  # such as one row of a DataFrame
        return np.array(array.tolist())
    return array


def _is_masked(value: Any, depth: int = 2) -> bool:
    """Whether a masked array hides an element. The rows of a list are searched too."""
    if isinstance(value, (list, tuple)):
        kinds = set(map(type, value)) - {int, float, bool, np.ndarray} if depth else ()
        return bool(kinds) and any(_is_masked(row, depth - 1) for row in value)
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


def is_sparse(value: Any) -> bool:
    """Whether it is one of SciPy's sparse matrices."""
    return hasattr(type(value), "tocsr")


def real_array(name: str, value: Any) -> np.ndarray:
    if type(value) is not np.ndarray and is_sparse(value):
        raise TypeError(f"{name} must be a dense array; a sparse matrix can only be multiplied, as in FC and F.linear")
    if type(value) is not np.ndarray and "numpy.ma" in sys.modules and _is_masked(value):  # importing it is slow
        raise TypeError(
            f"{name} has masked values, which would count like any others. Leave those rows out; "
            "or pass x.filled(0) and ~np.ma.getmaskarray(x), and choose with np.where"
        )
    try:
        array = _as_array(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "fiub":
        given = f"dtype {array.dtype}" if array.ndim or isinstance(value, np.ndarray) else repr(value)
        odd = [f"column {key!r} of dtype {dtype}" for key, dtype in _columns(value) if dtype.kind not in "fiub"]
        advice = "; if it holds numbers, convert it with .astype(float)" if array.dtype == object and array.ndim else ""
        raise TypeError(f"{name} must be an array of real numbers, got {', '.join(odd[:8]) or given}{advice}")
    return array


def plain(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Aligned and of this native dtype, in the same memory order; a copy only if need be."""
    if array.dtype == dtype and array.flags.aligned:
        return array
    check_size(array.shape, dtype.itemsize)
    with np.errstate(over="ignore", under="ignore"):
        return array.astype(dtype)


def integers(name: str, array: np.ndarray) -> np.ndarray:
    """As `plain`, for int64."""
    if array.size and array.dtype.kind == "u" and array.itemsize == 8 and array.max() >= 2**63:
        raise ValueError(f"{name} must be below 2**63, got {array.max()}")
    return plain(array, INT64)


def shaped_array(name: str, value: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    array = real_array(name, value)
    same_shape(name, array.shape, shape)
    return plain(array, dtype)


def same_shape(name: str, shape: Shape, wanted: Shape, like: str = "") -> None:
    if not symbolic.agree(shape, wanted):
        raise ValueError(f"{name} must have {f'the shape of {like},' if like else 'shape'} {wanted}, got {shape}")


def compute_dtype(given: Sequence[Any], converted: Sequence[Any] = ()) -> np.dtype:
    """float32 if no float ndarray among the arguments is wider than that, else float64.

    Where no argument is a float ndarray, the arrays that they were converted to decide; integers give float64.
    """
    for values in given, converted:
        widths = [value.itemsize for value in values if isinstance(value, np.ndarray) and value.dtype.kind == "f"]
        if widths:
            return FLOAT32 if max(widths) <= 4 else FLOAT64
    return FLOAT64


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        dtype = np.dtype(value)
    except TypeError:
        dtype = np.dtype(object)
    if dtype not in (FLOAT32, FLOAT64):
        raise TypeError(f"{name} must be float32 or float64, got {value!r}")
    return FLOAT32 if dtype == FLOAT32 else FLOAT64


def integer(name: str, value: Any, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    if type(value) is not int and (isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be {f'at least {least}' if value < least else f'at most {most}'}, got {value}")
    return operator.index(value)


def size(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> Any:
    """An integer, which may be symbolic."""
    checked = integer(name, symbolic.example(value), least, most)
    if type(value) is not symbolic.Size:
        return checked
    symbolic.keep_within(value, least, most)
    return value


def count(name: str, value: Any) -> int:
    return integer(name, value, 1, LARGEST_SETTING)


def per_axis(name: str, value: Any, axes: int, least: int = 1) -> Shape:
    """A kernel, stride, padding or dilation: one integer for all axes, or one for each."""
    values = tuple(value) if isinstance(value, (tuple, list)) or np.ndim(value) else (value,) * axes
    if len(values) != axes:
        wanted = "an integer or a pair of integers" if axes == 2 else "an integer, or a tuple of one"
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return tuple(integer(name, each, least, LARGEST_SETTING) for each in values)


def pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    first, second = per_axis(name, value, 2, least)
    return first, second


def padding(name: str, value: Any) -> tuple[int, int]:
    return pair(name, value, 0)


def convolution_padding(name: str, value: Any, axes: int = 2) -> Shape | str:
    if isinstance(value, str):
        return choice(name, value, ("same", "valid", "causal") if axes == 1 else ("same", "valid"))
    return per_axis(name, value, axes, 0)


def number(name: str, value: Any, least: float = -inf, most: float = inf, finite: bool = True) -> float:
    if type(value) is not float and (np.ndim(value) or np.asarray(value).dtype.kind not in "fiu"):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not least <= value <= most or (finite and not isfinite(value)):
        bounds = f" from {least} to {most}" if most < inf else f" of at least {least}" if least > -inf else ""
        raise ValueError(f"{name} must be a {'finite number' if finite else 'number'}{bounds}, got {value}")
    return float(value)


def real(name: str, value: Any) -> Any:
    """A finite number, which may be symbolic."""
    checked = number(name, symbolic.example(value))
    return value * 1.0 if type(value) is symbolic.Size else checked


def non_negative(name: str, value: Any) -> float:
    return number(name, value, 0)


def fraction(name: str, value: Any) -> float:
    return number(name, value, 0, 1)


def positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return float(value)


def non_zero(name: str, value: Any) -> float:
    if number(name, value) == 0:
        raise ValueError(f"{name} must be a finite number other than 0, got {value}")
    return float(value)


def threshold(name: str, value: Any) -> float | None:
    return None if value is None else number(name, value, finite=False)


def axis(value: Any, shape: Shape) -> int:
    """Counted from the front."""
    if type(value) is int and 0 <= value < len(shape):
        return value
    if not -len(shape) <= integer("axis", value) < len(shape):
        raise ValueError(f"axis {value} is out of range for shape {shape}")
    return int(value) % len(shape)


def axes(value: Any, shape: Shape) -> Shape:
    """One axis, several, or None for all."""
    if value is None:
        return tuple(range(len(shape)))
    found = tuple(axis(each, shape) for each in (value if np.iterable(value) else [value]))
    if len(set(found)) < len(found):
        raise ValueError(f"axis must name each axis once, got {value}")
    return found


def path(value: Any) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise TypeError(f"path must be a str or a Path, got {type(value).__name__}")
    return os.fsdecode(value)


def stays_inside(name: str) -> bool:
    """Whether a path that a file gives leads to somewhere in its folder, on every system."""
    path = PureWindowsPath(name)  # it has both separators, and drives
    return not path.anchor and all(part.rstrip(". ") for part in path.parts)  # Windows drops dots and spaces at an end


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_, int)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: tuple[str | None, ...]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def one_of(*options: str) -> Check:
    return partial(choice, options=options)


def optional(check: Check) -> Check:
    """None, or what passes `check`."""
    return lambda name, value: None if value is None else check(name, value)
