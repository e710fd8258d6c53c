"""State dicts, in PyTorch's names and shapes and in Paddle's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastops import _checks
from fastops._run.wiring import child_path
from fastops.layers.tree import Tree

OPTIONAL = "num_batches_tracked"
PADDLE_BOOKKEEPING = "StructuredToParameterName@@"
Copies = list[tuple[np.ndarray, np.ndarray]]  # (destination, checked source)


class Stateful(Tree):
    def state_dict(self) -> dict[str, np.ndarray]:
        """C-contiguous copies of all parameters and buffers, with PyTorch's names and shapes."""
        return {key: array.copy() for key, array in self._live_state().items()}

    def load_state_dict(self, state: Mapping[str, ArrayLike], *, strict: bool = True) -> tuple[list[str], list[str]]:
        """Copies the arrays in, all or none. Returns the missing and the unexpected keys, which `strict` forbids."""
        with _checks.blaming(f"{self.name}.load_state_dict"):
            copies, missing, unexpected = match(self._live_state(), state, strict)
        commit(copies)
        return missing, unexpected

    def convert_weights_from_paddle(self, state: Mapping[str, ArrayLike]) -> None:
        """Loads the state dict of the same network in PaddlePaddle, all or none."""
        with _checks.blaming(f"{self.name}.convert_weights_from_paddle"):
            copies, _, _ = match(self._paddle_views(), state, strict=True, ignored=PADDLE_BOOKKEEPING)
        commit(copies)

    def convert_weights_to_paddle(self) -> dict[str, np.ndarray]:
        """A state dict with Paddle's names and shapes."""
        return {key: view.copy() for key, view in self._paddle_views().items()}

    def _in_paddle(self, name: str, array: np.ndarray) -> tuple[str, np.ndarray] | None:
        """Paddle's name for one of this layer's arrays and a view of it in Paddle's shape, or None if it has none."""
        return name, array

    def _named_arrays(self) -> Iterator[tuple[str, Any, str, np.ndarray]]:
        for path, layer in self._walk():
            arrays = {name: parameter.data for name, parameter in layer._own_parameters().items()}
            for name, array in (arrays | layer._own_buffers()).items():
                yield path, layer, name, array

    def _live_state(self) -> dict[str, np.ndarray]:
        return {child_path(path, name): array for path, _, name, array in self._named_arrays()}

    def _paddle_views(self) -> dict[str, np.ndarray]:
        entries = ((path, layer._in_paddle(name, array)) for path, layer, name, array in self._named_arrays())
        return {child_path(path, entry[0]): entry[1] for path, entry in entries if entry}


def listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:8])) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


def match(
    targets: dict[str, np.ndarray], state: Any, strict: bool, ignored: str | None = None
) -> tuple[Copies, list[str], list[str]]:
    """Checks a state against the arrays that it is for. Returns the copies to make, and the keys without a partner."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of arrays, got {type(state).__name__}")
    missing = [key for key in targets if key not in state and key.rpartition(".")[2] != OPTIONAL]
    unexpected = [key for key in state if key not in targets and key != ignored]
    if strict and (missing or unexpected):
        problems = [
            f"{kind} keys {listed(keys)}" for kind, keys in (("missing", missing), ("unexpected", unexpected)) if keys
        ]
        raise ValueError(f"the state does not match the model: {'; '.join(problems)}")
    # The sources are copied, since they may be views of the destinations.
    copies = [
        (target, _checks.shaped_array(repr(key), state[key], target.shape, target.dtype).copy())
        for key, target in targets.items()
        if key in state
    ]
    return copies, missing, unexpected


def commit(copies: Copies) -> None:
    for destination, source in copies:
        destination[...] = source
