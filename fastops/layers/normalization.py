"""Batch, layer and local response normalisation."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastops import _checks
from fastops._graph.value import Value
from fastops._ops import rowwise
from fastops._ops.batch_norm import batch_norm
from fastops._plan.buffer import Shape
from fastops._trace.trace import Trace
from fastops.layers.base import Layer
from fastops.parameter import Parameter


def _momentum(name: str, value: Any) -> float | None:
    return None if value is None else _checks.fraction(name, value)


def _features(name: str, value: Any) -> int | Shape:
    return (
        tuple(_checks.count(name, size) for size in value)
        if np.ndim(value) == 1 and len(value)
        else _checks.count(name, value)
    )


class BatchNorm(Layer):
    """Normalises each channel of (N, C) or (N, C, H, W): by the batch in training, by running statistics in eval.

    `momentum` is the new batch's share of the running statistics; None makes them the mean of all batches.
    """

    _settings = {"num_features": _checks.count, "eps": _checks.non_negative, "momentum": _momentum}
    weight: Parameter
    bias: Parameter
    running_mean: np.ndarray
    running_var: np.ndarray
    num_batches_tracked: np.ndarray

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self._create_parameter("weight", fill=1)
        self._create_parameter("bias")
        self._create_buffer("running_mean", np.zeros(num_features, self.dtype))
        self._create_buffer("running_var", np.ones(num_features, self.dtype))
        self._create_buffer("num_batches_tracked", np.zeros((), np.int64))

    def _parameter_shapes(self) -> dict[str, Shape]:
        channels = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], (self.num_features,))
        return {**channels, "num_batches_tracked": ()}

    def _describe(self, trace: Trace, x: Value) -> Value:
        return batch_norm(x, self._state_values(trace), self.eps, self.momentum, self.training)

    def _in_paddle(self, name: str, array: np.ndarray) -> tuple[str, np.ndarray] | None:
        if name == "num_batches_tracked":
            return None
        return {"running_mean": "_mean", "running_var": "_variance"}.get(name, name), array


class LayerNorm(Layer):
    """Normalises over the last axis, or over the last axes if `features` is a shape."""

    _settings = {"features": _features, "eps": _checks.non_negative}
    weight: Parameter
    bias: Parameter

    def __init__(
        self, features: int | Shape, eps: float = 1e-5, *, name: str | None = None, dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.features, self.eps = features, eps
        self._create_parameter("weight", fill=1)
        self._create_parameter("bias")

    def _parameter_shapes(self) -> dict[str, Shape]:
        return dict.fromkeys(["weight", "bias"], (self.features,) if isinstance(self.features, int) else self.features)

    def _describe(self, trace: Trace, x: Value) -> Value:
        weight, bias = self._state_values(trace)
        return rowwise.layer_norm(x, weight, bias, self.eps)

    def _in_paddle(self, name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
        return name, array.reshape(-1)


class LRN(Layer):
    """Local response normalisation: x / (k + alpha * the mean of x^2 over `size` neighbouring channels)^beta."""

    _settings = {"size": _checks.count, "alpha": _checks.number, "beta": _checks.number, "k": _checks.number}

    def __init__(
        self,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def _describe(self, trace: Trace, x: Value) -> Value:
        return rowwise.response_norm(x, self.size, self.alpha, self.beta, self.k)
