"""An array that is learned, with its gradient."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastops import _checks
from fastops._plan.buffer import aligned_copy, aligned_empty


class Parameter:
    """Holds a C-contiguous copy of `data`: float64 if that is a float64 array, else float32.

    Plans hold the addresses of `data` and `grad`, so assigning to either copies the values in.
    """

    __slots__ = ("__weakref__", "_data", "_grad", "_storage", "requires_grad")

    def __init__(self, data: ArrayLike, requires_grad: bool = True) -> None:
        with _checks.blaming("Parameter"):
            array = _checks.real_array("data", data)
            self.requires_grad = _checks.flag("requires_grad", requires_grad)
        wide = isinstance(data, np.ndarray) and array.dtype.kind == "f" and array.itemsize > 4
        self._data = aligned_copy(array, _checks.FLOAT64 if wide else _checks.FLOAT32)
        self._grad: np.ndarray | None = None  # None, or _storage
        self._storage: np.ndarray | None = None

    @property
    def data(self) -> np.ndarray:
        """The values. An edit in place shows in the next call."""
        return self._data

    @data.setter
    def data(self, value: ArrayLike) -> None:
        self._data[...] = self._checked("data", value)

    @property
    def grad(self) -> np.ndarray | None:
        """The gradient from the last backward, or None."""
        return self._grad

    @grad.setter
    def grad(self, value: ArrayLike | None) -> None:
        if value is not None:
            self._grad_storage()[...] = self._checked("grad", value)
        self._grad = None if value is None else self._storage

    def __repr__(self) -> str:
        return f"Parameter(shape={self._data.shape}, dtype={self._data.dtype}, requires_grad={self.requires_grad})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._data, bool(self.requires_grad)), (None, {"grad": self._grad})

    def _checked(self, name: str, value: ArrayLike) -> np.ndarray:
        with _checks.blaming("Parameter"):
            return _checks.shaped_array(name, value, self._data.shape, self._data.dtype)

    def _grad_storage(self) -> np.ndarray:
        if self._storage is None:
            self._storage = aligned_empty(self._data.shape, self._data.dtype)
        return self._storage

    def _convert(self, dtype: np.dtype) -> None:
        if dtype != self._data.dtype:
            grad = self._grad
            self._data, self._storage = aligned_copy(self._data, dtype), None
            self.grad = grad
