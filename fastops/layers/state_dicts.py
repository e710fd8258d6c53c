"""Matches state dicts with a model's arrays, in PyTorch's names and shapes and in Paddle's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastops._disk.loading import copying
from fastops._disk.tensor_file import StoredTensor, widen_bfloat16
from fastops._support import checks
from fastops._support.changes import Change

Arrays = dict[str, np.ndarray]
OPTIONAL = "num_batches_tracked"
PADDLE_BOOKKEEPING = "StructuredToParameterName@@"


class Match(NamedTuple):
    copies: list[Change]
    missing: list[str]
    unexpected: list[str]


def match(
    live: Arrays, state: Mapping[str, Any], strict: bool, paddle_views: Callable[[], Arrays], advice_for_paddle: str
) -> Match:
    """Checks a state against the arrays that it is for. An error says so if the state looks like Paddle's."""
    _check_mapping(state)
    try:
        return _match(live, state, strict)
    except ValueError as error:
        raise ValueError(f"{error}{paddle_hint(live, state, paddle_views(), advice_for_paddle)}") from None


def match_paddle(views: Arrays, state: Mapping[str, Any], strict: bool) -> Match:
    _check_mapping(state)
    given = {key: value for key, value in state.items() if key != PADDLE_BOOKKEEPING}
    floats = [key for key, view in views.items() if key in given and view.dtype.kind == "f"]
    return _match(views, given | {key: _with_bfloat16(repr(key), given[key]) for key in floats}, strict)


def paddle_hint(live: Arrays, state: Mapping[str, Any], views: Arrays, advice: str) -> str:
    """A sentence for a message, if some array fits only by Paddle's names and shapes."""
    for key, view in views.items():
        if tuple(getattr(state.get(key), "shape", [None])) == view.shape != getattr(live.get(key), "shape", None):
            return f". {key!r} has Paddle's name and shape: if the weights are Paddle's, {advice}"
    return ""


def listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:8])) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


def _check_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of arrays, got {type(state).__name__}")


def _with_bfloat16(name: str, value: ArrayLike | StoredTensor) -> np.ndarray | StoredTensor:
    """NumPy has no bfloat16, so Paddle hands over its bits as uint16."""
    array = value if isinstance(value, StoredTensor) else checks.real_array(name, value)
    if str(array.dtype) in ("I8", "int8"):
        raise TypeError(f"{name} is int8, as which Paddle hands over FP8; convert it to float32 in Paddle first")
    if isinstance(array, StoredTensor):
        return array._replace(dtype="BF16") if array.dtype == "U16" else array
    return widen_bfloat16(array) if (array.dtype.kind, array.itemsize) == ("u", 2) else array


def _match(targets: dict[str, np.ndarray], state: Mapping[str, Any], strict: bool) -> Match:
    names: dict[object, list[str]] = {}  # the keys of each array: a shared one has several
    for key, target in targets.items():
        names.setdefault((target.ctypes.data, target.shape, target.strides) if target.size else key, []).append(key)
    given = [[key for key in keys if key in state] for keys in names.values()]
    absent = {key for keys, found in zip(names.values(), given) if not found for key in keys}
    missing = [key for key in targets if key in absent and key.rpartition(".")[2] != OPTIONAL]
    unexpected = [key for key in state if key not in targets]
    if strict and (missing or unexpected):
        problems = [
            f"{kind} keys {listed(keys)}" for kind, keys in (("missing", missing), ("unexpected", unexpected)) if keys
        ]
        raise ValueError(f"the state does not match the model: {'; '.join(problems)}")
    copies = []
    for first, *others in filter(None, given):
        copies.append(copying(repr(first), targets[first], state[first]))
        for other in others:
            one, another = (_loaded(key, targets[key], state[key]) for key in (first, other))
            if not np.array_equal(one, another, equal_nan=True):
                raise ValueError(
                    f"{first!r} and {other!r} are one shared array, but the state gives them different values"
                )
    return Match(copies, missing, unexpected)


def _loaded(key: str, like: np.ndarray, source: Any) -> np.ndarray:
    array = np.empty_like(like)
    copying(repr(key), array, source)()
    return array
