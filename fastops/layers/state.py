"""State dicts, in PyTorch's names and shapes and in Paddle's."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastops._disk.loading import copying
from fastops._disk.tensor_file import StoredTensor, widen_bfloat16
from fastops._run.model import child_path
from fastops._support import checks
from fastops._support.changes import Change, commit
from fastops.layers.tree import Tree

OPTIONAL = "num_batches_tracked"
PADDLE_BOOKKEEPING = "StructuredToParameterName@@"


class Match(NamedTuple):
    copies: list[Change]
    missing: list[str]
    unexpected: list[str]


class Stateful(Tree):
    def state_dict(self) -> dict[str, np.ndarray]:
        """C-contiguous copies of all parameters and buffers, with PyTorch's names and shapes."""
        return {key: array.copy() for key, array in self._live_state().items()}

    def load_state_dict(self, state: Mapping[str, ArrayLike], *, strict: bool = True) -> tuple[list[str], list[str]]:
        """Copies the arrays in, all or none. Returns the missing and the unexpected keys, which `strict` forbids."""
        with checks.blaming(f"{self.name}.load_state_dict"):
            found = self._match_state(state, strict, "use convert_weights_from_paddle")
        commit(*found.copies)
        return found.missing, found.unexpected

    def convert_weights_from_paddle(self, state: Mapping[str, ArrayLike]) -> None:
        """Loads the state dict of the same network in PaddlePaddle, all or none. uint16 is Paddle's bfloat16."""
        with checks.blaming(f"{self.name}.convert_weights_from_paddle"):
            found = self._match_paddle(state, strict=True)
        commit(*found.copies)

    def convert_weights_to_paddle(self) -> dict[str, np.ndarray]:
        """A state dict with Paddle's names and shapes."""
        return {key: view.copy() for key, view in self._paddle_views().items()}

    def _match_state(self, state: Mapping[str, Any], strict: bool, advice_for_paddle: str) -> Match:
        _check_mapping(state)
        try:
            return _match(self._live_state(), state, strict)
        except ValueError as error:
            raise ValueError(f"{error}{self._paddle_hint(state, advice_for_paddle)}") from None

    def _match_paddle(self, state: Mapping[str, Any], strict: bool) -> Match:
        _check_mapping(state)
        views = self._paddle_views()
        given = {key: value for key, value in state.items() if key != PADDLE_BOOKKEEPING}
        floats = [key for key, view in views.items() if key in given and view.dtype.kind == "f"]
        return _match(views, given | {key: _with_bfloat16(repr(key), given[key]) for key in floats}, strict)

    def _paddle_hint(self, state: Mapping[str, Any], advice: str) -> str:
        """A sentence for a message, if some array fits only by Paddle's names and shapes."""
        ours = {key: array.shape for key, array in self._live_state().items()}
        for key, view in self._paddle_views().items():
            if tuple(getattr(state.get(key), "shape", [None])) == view.shape != ours.get(key):
                return f". {key!r} has Paddle's name and shape: if the weights are Paddle's, {advice}"
        return ""

    def _in_paddle(self, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
        """A view of one of this layer's arrays in Paddle's shape, under each name that Paddle has for it."""
        return {name: array}

    def _named_arrays(self) -> Iterator[tuple[str, Any, str, np.ndarray]]:
        for path, layer in self._walk():
            arrays = {name: parameter._data for name, parameter in layer._own_parameters().items()}
            for name, array in (arrays | layer._own_buffers()).items():
                yield path, layer, name, array

    def _live_state(self) -> dict[str, np.ndarray]:
        return {child_path(path, name): array for path, _, name, array in self._named_arrays()}

    def _paddle_views(self) -> dict[str, np.ndarray]:
        return {
            child_path(path, key): view
            for path, layer, name, array in self._named_arrays()
            for key, view in layer._in_paddle(name, array).items()
        }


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
    """Checks a state against the arrays that it is for."""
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
