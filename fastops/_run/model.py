"""What running needs of a layer, and how layers are named and sized."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from fastops._core import native
from fastops._graph.value import Value
from fastops._run.randomness import MaskStream
from fastops._support.arrays import Shape
from fastops._trace.trace import Trace
from fastops.parameter import Parameter

if TYPE_CHECKING:
    from logging import Logger

Arrays = tuple[Any, ...]


class Model(Protocol):
    """A Layer; fastops/layers/ says what each member does."""

    _is_custom: ClassVar[bool]
    _is_module: ClassVar[bool]
    _input_count: ClassVar[int]
    _gradient_names: ClassVar[tuple[str, ...]]
    _version: int
    _training: bool

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def _casts_to(self) -> np.dtype | None: ...
    @property
    def forward(self) -> Callable[..., Any]: ...
    @property
    def backward(self) -> Callable[..., Any]: ...
    def parameters(self) -> list[Parameter]: ...
    def _walk(self) -> Iterator[tuple[str, Any]]: ...
    def _own_parameters(self) -> dict[str, Parameter]: ...
    def _value_names(self) -> Collection[str]: ...
    def _own_stream(self) -> MaskStream | None: ...
    def _mask_streams(self) -> Iterator[MaskStream]: ...
    def _sizes_for(self, x: Shape, y: Shape) -> dict[str, int]: ...
    def _run_marks(self) -> list[Any]: ...
    def _dismiss(self, reason: str) -> None: ...
    def _ran_eagerly(self) -> None: ...
    def _on_arrays(self, inputs: Sequence[Any]) -> Any: ...
    def _edit_checks(self) -> list[Callable[[], object]]: ...
    def _clean_arguments(self, args: Arrays, kwargs: dict[str, Any]) -> tuple[Arrays, Any]: ...
    def _hand_call_to(self, calls: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def _describe_cast(self, trace: Trace, inputs: Sequence[Any]) -> Value: ...
    def _run_as_model(
        self, args: Arrays, kwargs: dict[str, Any], taps: Any, lean: native.Workspace | None = None
    ) -> Any: ...


class Module(Model, Protocol):
    def _users_functions(self) -> list[Any]: ...
    def _users_forward(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def _noise_stream(self) -> MaskStream | None: ...
    def _reporting_reads(self) -> AbstractContextManager[None]: ...


def child_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path and key else path or key


def is_inside(key: str, path: str) -> bool:
    return not path or key == path or key.startswith(f"{path}.")


def label(path: str, layer: Model) -> str:
    """How errors name a layer."""
    return f"layer '{path}' ({layer.name})" if path not in ("", layer.name) else layer.name


def outside_numpy_layers(layers: Sequence[tuple[str, Model]]) -> list[tuple[str, Model]]:
    """Of a model's walk, the model and what it runs itself. That ends with a NumPy layer, which runs its own."""
    found, closed = list(layers[:1]), None
    for path, layer in layers[1:]:
        if closed is None or not is_inside(path, closed):
            found.append((path, layer))
            closed = path if layer._is_custom else None
    return found


def sizes(x: Shape, y: Shape) -> dict[str, int]:
    """bs, ic, ih, iw, oc, oh and ow for an input and an output of these shapes."""

    def image(shape: Shape) -> Shape:
        return shape if len(shape) == 4 else (shape[0] if shape else 1, prod(shape[1:]), 1, 1)

    return dict(zip(("bs", "ic", "ih", "iw", "oc", "oh", "ow"), image(x) + image(y)[1:]))


def debug_logger() -> Logger | None:
    """Ours, if it listens. Nothing can before `logging` has been imported, which takes milliseconds."""
    logging = sys.modules.get("logging")
    return logger if logging and (logger := logging.getLogger("fastops")).isEnabledFor(logging.DEBUG) else None


def size_info(name: str, values: dict[str, int]) -> str:
    return f"{name}: " + ", ".join(f"{key}: {value}" for key, value in values.items())
