"""Activations, softmax and dropout."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastops import _checks
from fastops._plan import activations
from fastops._plan.activations import Activation, Kind
from fastops._plan.graph import Graph, Value
from fastops._plan.nodes import elementwise, rowwise
from fastops._run.operation import check_writable
from fastops._run.randomness import MaskStream
from fastops.layers.base import Layer


class _Elementwise(Layer):
    _kind: ClassVar[Kind]

    def _function(self) -> Activation:
        return Activation(self._kind)

    def _describe(self, graph: Graph, x: Value) -> Value:
        return graph.add(elementwise.Activate(x, self._function()))


class ReLU(_Elementwise):
    """max(x, 0)."""

    _kind = Kind.RELU


class Tanh(_Elementwise):
    """tanh(x)."""

    _kind = Kind.TANH


class Sigmoid(_Elementwise):
    """1 / (1 + e^-x)."""

    _kind = Kind.SIGMOID


class GELU(_Elementwise):
    """x times the standard normal distribution function: the exact form, not the tanh approximation."""

    _kind = Kind.GELU


class ELU(_Elementwise):
    """x where x > 0, else alpha (e^x - 1)."""

    _settings = {"alpha": _checks.number}

    def __init__(self, alpha: float = 1.0, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.alpha = alpha

    def _function(self) -> Activation:
        return Activation(Kind.ELU, self.alpha)


class Softplus(_Elementwise):
    """log(1 + e^(beta x)) / beta; see `fastops.softplus`.

    With `inplace`, a call of this layer itself writes the result over x. In a container the plan decides.
    """

    _settings = {"beta": _checks.non_zero, "threshold": _checks.threshold, "inplace": _checks.flag}

    def __init__(
        self,
        beta: float = 1.0,
        threshold: float | None = None,
        *,
        inplace: bool = False,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.beta, self.threshold, self.inplace = beta, threshold, inplace

    def forward(self, x: ArrayLike, *, taps: Sequence[str] | None = None) -> Any:
        if not self.inplace:
            return Layer.forward(self, x, taps=taps)
        with _checks.blaming(self.name):
            if not isinstance(x, np.ndarray) or x.dtype.kind != "f" or x.itemsize not in (4, 8):
                given = x.dtype if isinstance(x, np.ndarray) else type(x).__name__
                raise TypeError(f"with inplace=True, x must be a float32 or float64 ndarray, got {given}")
            check_writable("with inplace=True, x", x)
        result = Layer.forward(self, x.copy(order="K"), taps=taps)  # backward reads the copy
        x[...] = result if taps is None else result[0]
        return x if taps is None else (x, result[1])

    def _function(self) -> Activation:
        return activations.softplus(self.beta, self.threshold)


class Softmax(Layer):
    """e^x, scaled to sum to 1 along `axis`."""

    _settings = {"axis": _checks.integer}

    def __init__(self, axis: int = -1, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.axis = axis

    def _describe(self, graph: Graph, x: Value) -> Value:
        return graph.add(rowwise.Softmax(x, self.axis))


class Dropout(Layer):
    """In training mode, zeroes each element with probability `p` and divides the others by 1 - p."""

    _settings = {"p": _checks.fraction}

    def __init__(self, p: float = 0.5, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.p = p
        self._stream = MaskStream()

    def _describe(self, graph: Graph, x: Value) -> Value:
        return graph.add(elementwise.Dropout(x, self.p, self._stream.state)) if self.training and self.p else x

    def _refresh(self) -> None:
        self._stream.refresh()

    def _running_state(self) -> list[np.ndarray]:
        return [self._stream.state]
