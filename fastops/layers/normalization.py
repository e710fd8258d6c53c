"""Batch, group, layer, RMS and local response normalisation."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import rowwise
from fastops._ops.batch_norm import batch_norm
from fastops._ops.group_norm import group_norm
from fastops._support import checks
from fastops._support.arrays import Shape
from fastops.layers.base import Layer
from fastops.parameter import Parameter


def _features(name: str, value: Any) -> int | Shape:
    return (
        tuple(checks.count(name, size) for size in value)
        if np.ndim(value) == 1 and len(value)
        else checks.count(name, value)
    )


class _Norm(Layer):
    """Its weight and its bias may be None, and then count as ones and zeros."""

    _optional_parameters = ("weight", "bias")
    weight: Parameter | None
    bias: Parameter | None

    def _create_affine(self, option: str, affine: bool, bias: bool) -> None:
        with checks.blaming(self.name):
            affine, bias = checks.flag(option, affine), checks.flag("bias", bias)
        self._create_parameter("weight", fill=1, present=affine)
        self._create_parameter("bias", present=affine and bias)

    def _filled_state(self, x: Value) -> list[Value]:
        """The weight, the bias, and then any buffers."""
        shape = self._parameter_shapes()["weight"]
        weight, bias, *buffers = self._state_values()
        weight = weight or current().constant(np.broadcast_to(1.0, shape), x.dtype)
        bias = bias or current().constant(np.broadcast_to(0.0, shape), x.dtype)
        return [weight, bias, *buffers]


class BatchNorm(_Norm):
    """Normalises each channel of (N, C, ...): by the batch in training, by running statistics in eval.

    `momentum` is the new batch's share of the running statistics; None makes them the mean of all batches. Without
    `track_running_stats` there are none, and eval mode takes the batch's too.
    """

    _settings = {
        "num_features": checks.count,
        **batch_norm.attributes,
        "momentum": checks.optional(checks.fraction),
    }
    running_mean: Any = None  # these three are arrays, if it tracks them
    running_var: Any = None
    num_batches_tracked: Any = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self._create_affine("affine", affine, bias)
        if checks.flag(f"{self.name}: track_running_stats", track_running_stats):
            self._create_buffer("running_mean", np.zeros(num_features, self.dtype))
            self._create_buffer("running_var", np.ones(num_features, self.dtype))
            self._create_buffer("num_batches_tracked", np.zeros((), np.int64))

    def _parameter_shapes(self) -> dict[str, Shape]:
        channels = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], (self.num_features,))
        return {**channels, "num_batches_tracked": ()}

    def _describe(self, x: Value) -> Value:
        return batch_norm(x, *self._filled_state(x), eps=self.eps, momentum=self.momentum, training=self.training)

    def _in_paddle(self, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
        if name == "num_batches_tracked":
            return {}
        return {{"running_mean": "_mean", "running_var": "_variance"}.get(name, name): array}


class GroupNorm(_Norm):
    """Normalises each sample of (N, C, ...) over each of `num_groups` runs of channels."""

    _settings = {
        "num_groups": group_norm.attributes["groups"],
        "num_channels": checks.count,
        "eps": group_norm.attributes["eps"],
    }

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self._create_affine("affine", affine, bias)

    def _parameter_shapes(self) -> dict[str, Shape]:
        group_norm.check_groups(self.num_groups, self.num_channels)
        return dict.fromkeys(["weight", "bias"], (self.num_channels,))

    def _describe(self, x: Value) -> Value:
        weight, bias = self._filled_state(x)
        return group_norm(x, weight, bias, groups=self.num_groups, eps=self.eps)


class _RowNorm(_Norm):
    def _shapes_for(self, features: int | Shape) -> dict[str, Shape]:
        return dict.fromkeys(["weight", "bias"], (features,) if isinstance(features, int) else features)

    def _in_paddle(self, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array.reshape(-1)}


class LayerNorm(_RowNorm):
    """Normalises over the last axis, or over the last axes if `features` is a shape."""

    _settings = {"features": _features, "eps": rowwise.layer_norm.attributes["eps"]}

    def __init__(
        self,
        features: int | Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.features, self.eps = features, eps
        self._create_affine("elementwise_affine", elementwise_affine, bias)

    def _parameter_shapes(self) -> dict[str, Shape]:
        return self._shapes_for(self.features)

    def _describe(self, x: Value) -> Value:
        weight, bias = self._filled_state(x)
        return rowwise.layer_norm(x, weight, bias, self.eps)


class RMSNorm(_RowNorm):
    """Divides by the root of the mean square over the last axes. By default `eps` is the dtype's epsilon."""

    _settings = {"normalized_shape": _features, "eps": checks.optional(checks.non_negative)}

    def __init__(
        self,
        normalized_shape: int | Shape,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.normalized_shape, self.eps = normalized_shape, eps
        self._create_affine("elementwise_affine", elementwise_affine, bias=False)

    def _parameter_shapes(self) -> dict[str, Shape]:
        return self._shapes_for(self.normalized_shape)

    def _describe(self, x: Value) -> Value:
        weight, bias = self._filled_state(x)
        eps = float(np.finfo(x.dtype).eps) if self.eps is None else self.eps
        return rowwise.layer_norm(x, weight, bias, eps, centred=False)


class LRN(Layer):
    """Local response normalisation: x / (k + alpha * the mean of x^2 over `size` neighbouring channels)^beta."""

    _settings = {"size": checks.count, "alpha": checks.number, "beta": checks.number, "k": checks.number}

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

    def _describe(self, x: Value) -> Value:
        before, after = self.size // 2, (self.size - 1) // 2
        return rowwise.response_norm(x, before, after, self.alpha / self.size, self.beta, self.k)
