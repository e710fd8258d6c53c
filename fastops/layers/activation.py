"""Activations, softmax and dropout."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import activations, noise, rowwise
from fastops._run.calls import CALLS
from fastops._run.function import check_writable
from fastops._run.randomness import MaskStream
from fastops._support import checks
from fastops.layers.base import Layer


class _InPlace(Layer, built_in=True):
    """With `inplace`, a call of the layer itself writes the result over x. In a model the plan decides."""

    _settings: ClassVar[dict[str, checks.Check]] = {"inplace": checks.flag}
    inplace = False

    @checks.shared_constructor
    def __init__(self, inplace: bool = False, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.inplace = inplace

    def forward(self, x: ArrayLike, *, taps: Sequence[str] | None = None) -> Any:
        if not self.inplace or ((calls := CALLS.get()) and calls.depth):
            return Layer.forward(self, x, taps=taps)
        with checks.blaming(self.name):
            if not isinstance(x, np.ndarray) or x.dtype.kind != "f" or x.itemsize not in (4, 8):
                given = x.dtype if isinstance(x, np.ndarray) else type(x).__name__
                raise TypeError(f"with inplace=True, x must be a float32 or float64 ndarray, got {given}")
            check_writable("with inplace=True, x", x)
        result = Layer.forward(self, x, taps=taps)
        x[...] = result if taps is None else result[0]
        return x if taps is None else (x, result[1])


class _Elementwise(Layer):
    _op: ClassVar[Callable[[Value], Value]]

    def _describe(self, x: Value) -> Value:
        return type(self)._op(x)


class ReLU(_InPlace, _Elementwise):
    """max(x, 0)."""

    _op = activations.relu


class ReLU6(_InPlace, _Elementwise):
    """x, clipped to [0, 6]."""

    _op = activations.relu6


class SiLU(_InPlace, _Elementwise):
    """x * sigmoid(x)."""

    _op = activations.silu


class Hardsigmoid(_InPlace, _Elementwise):
    """x / 6 + 1 / 2, clipped to [0, 1]."""

    _op = activations.hardsigmoid


class Hardswish(_InPlace, _Elementwise):
    """x * hardsigmoid(x)."""

    _op = activations.hardswish


class Tanh(_Elementwise):
    """tanh(x)."""

    _op = activations.tanh


class Sigmoid(_Elementwise):
    """1 / (1 + e^-x)."""

    _op = activations.sigmoid


class GELU(Layer):
    """x times the standard normal distribution function or, with "tanh", times its approximation."""

    _settings = {"approximate": checks.one_of(*activations.GELU_FORMS)}
    approximate = "none"

    def __init__(self, approximate: str = "none", *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.approximate = approximate

    def _describe(self, x: Value) -> Value:
        return activations.GELU_FORMS[self.approximate](x)


class LeakyReLU(_InPlace):
    """x where x > 0, else negative_slope * x."""

    _settings = {"negative_slope": checks.number, **_InPlace._settings}

    def __init__(
        self,
        negative_slope: float = 0.01,
        inplace: bool = False,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(inplace, name=name, dtype=dtype)
        self.negative_slope = negative_slope

    def _describe(self, x: Value) -> Value:
        return activations.leaky_relu(x, self.negative_slope)


class ELU(_InPlace):
    """x where x > 0, else alpha (e^x - 1)."""

    _settings = {**activations.elu.attributes, **_InPlace._settings}

    def __init__(
        self, alpha: float = 1.0, inplace: bool = False, *, name: str | None = None, dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(inplace, name=name, dtype=dtype)
        self.alpha = alpha

    def _describe(self, x: Value) -> Value:
        return activations.elu(x, alpha=self.alpha)


class Softplus(_InPlace):
    """log(1 + e^(beta x)) / beta; see `fastops.softplus`."""

    _settings = {"beta": checks.non_zero, "threshold": checks.threshold, **_InPlace._settings}

    def __init__(
        self,
        beta: float = 1.0,
        threshold: float | None = None,
        *,
        inplace: bool = False,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(inplace, name=name, dtype=dtype)
        self.beta, self.threshold = beta, threshold

    def _describe(self, x: Value) -> Value:
        return activations.softplus(x, self.beta, self.threshold)


class Softmax(Layer):
    """e^x, scaled to sum to 1 along `axis`."""

    _settings = {**rowwise.softmax.attributes}

    def __init__(self, axis: int = -1, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.axis = axis

    def _describe(self, x: Value) -> Value:
        return rowwise.softmax(x, self.axis)


class Dropout(_InPlace):
    """In training mode, zeroes each element with probability `p` and divides the others by 1 - p."""

    _settings = {"p": checks.fraction, **_InPlace._settings}
    _live_settings = ("p",)

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, name: str | None = None, dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(inplace, name=name, dtype=dtype)
        self.p = p
        self._stream = MaskStream()

    def _describe(self, x: Value) -> Value:
        if not self.training:
            return x
        return noise.dropout(x, current().hold(self._stream.state), current().hold(self._live_setting("p")))
