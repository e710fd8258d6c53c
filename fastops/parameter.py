"""An array that is learned, with its gradient."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastops._ops.elementwise import cast
from fastops._plan.stored import StandIn, StoredWeights
from fastops._support import checks, clock
from fastops._support.arrays import Shape, aligned_copy, aligned_empty
from fastops._support.changes import Change
from fastops._trace.traced import Operand, Traced
from fastops._trace.tracer import ACTIVE, EAGER, Tracer


class Parameter(Operand):
    """Holds a C-contiguous copy of `data`: float64 if that is a float64 array, else float32.

    Plans hold the addresses of `data` and `grad`, so assigning to either copies the values in.
    In formulas it stands for its data.
    """

    # Plans use `_data` and `_storage`. Users get views of them, which cannot be resized, and whose shapes and dtypes
    # no plan reads. Only `_conversion_to` replaces the arrays.
    __slots__ = ("__weakref__", "_data", "_data_view", "_grad", "_storage", "_storage_view", "requires_grad")

    def __init__(self, data: ArrayLike, requires_grad: bool = True) -> None:
        with checks.blaming("Parameter"):
            array = checks.real_array("data", data)
            self.requires_grad = checks.flag("requires_grad", requires_grad)
        wide = isinstance(data, np.ndarray) and array.dtype.kind == "f" and array.itemsize > 4
        self._hold(aligned_copy(array, checks.FLOAT64 if wide else checks.FLOAT32))

    @classmethod
    def _around(cls, array: np.ndarray, requires_grad: bool) -> Parameter:
        """Without a copy, for a float array as `aligned_copy` makes them."""
        parameter = cls.__new__(cls)
        parameter.requires_grad = requires_grad
        parameter._hold(array)
        return parameter

    @classmethod
    def _of_stored(cls, weights: StoredWeights, requires_grad: bool) -> Parameter:
        """A Parameter of an int8 predictor."""
        return cls._around(StandIn.of(weights), requires_grad)

    def _hold(self, array: np.ndarray) -> None:
        self._data, self._data_view = array, array.view()
        self._storage: np.ndarray | None = None  # the gradient's memory, from its first use on
        self._storage_view: np.ndarray | None = None
        self._grad: np.ndarray | None = None  # None, or _storage_view

    @property
    def data(self) -> np.ndarray:
        """The values. An edit in place shows in the next call."""
        tracer = ACTIVE.get()
        return self._data_view if tracer is None else self._in_trace(tracer)

    @data.setter
    def data(self, value: ArrayLike) -> None:
        self._data[...] = self._checked("data", value)

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self._data.shape

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._data.dtype

    @property
    def grad(self) -> np.ndarray | None:
        """The gradient from the last backward, or None."""
        return self._grad

    @grad.setter
    def grad(self, value: ArrayLike | None) -> None:
        if value is not None:
            self._grad_storage()[...] = self._checked("grad", value)
        self._grad = None if value is None else self._storage_view

    def __bool__(self) -> bool:
        """True, so that `if layer.bias:` asks whether there is one."""
        return True

    def __eq__(self, other: object) -> Any:
        """Identity, as lists and dicts need it; but in a trace it compares elements with numbers and arrays."""
        if ACTIVE.get() is None or other is None or isinstance(other, Parameter):
            return self is other
        return self.data == other

    def __ne__(self, other: object) -> Any:
        return not equal if isinstance(equal := self == other, bool) else ~equal

    __hash__ = object.__hash__

    def __iadd__(self, other: Any) -> Any:
        """Outside a trace, `p -= step` would rebind the name and leave the Parameter as it was."""
        if ACTIVE.get() is None and not EAGER.get():
            raise TypeError("Parameter: to change its values in place, write to its data, as in p.data -= step")
        return NotImplemented

    __isub__ = __imul__ = __itruediv__ = __iadd__

    def _in_trace(self, tracer: Tracer) -> Traced:
        return Traced(cast(tracer.parameter(self), tracer.dtype), owner="a Parameter")

    def _outside_trace(self) -> np.ndarray:
        return self._data_view

    def __repr__(self) -> str:
        return f"Parameter(shape={self._data.shape}, dtype={self._data.dtype}, requires_grad={self.requires_grad})"

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._data, StandIn):
            return self._of_stored, (self._data.stored, bool(self.requires_grad))
        grad = None if self._grad is None else self._storage
        return type(self), (self._data, bool(self.requires_grad)), (None, {"grad": grad})

    def _checked(self, name: str, value: ArrayLike) -> np.ndarray:
        with checks.blaming("Parameter"):
            if ACTIVE.get() is not None:
                raise TypeError(
                    f"{name} cannot be assigned in a traced function; return the value, and assign it outside"
                )
            return checks.shaped_array(name, value, self._data.shape, self._data.dtype)

    def _grad_storage(self) -> np.ndarray:
        if self._storage is None:
            storage = aligned_empty(self._data.shape, self._data.dtype)
            self._storage_view = storage.view()
            self._storage = storage
        return self._storage

    def _conversion_to(self, dtype: np.dtype) -> list[Change]:
        """Makes the arrays in another dtype, and returns what puts them in place."""
        if dtype == self._data.dtype:
            return []
        twin = Parameter(checks.plain(self._data, dtype))
        if self._grad is not None:
            twin._grad_storage()[...] = checks.plain(self._grad_storage(), dtype)
            twin._grad = twin._storage_view

        def take_over() -> None:
            self._data, self._data_view, self._grad = twin._data, twin._data_view, twin._grad
            self._storage, self._storage_view = twin._storage, twin._storage_view
            clock.tick()  # it does not know the models that hold it, so all of them look again

        return [take_over]
