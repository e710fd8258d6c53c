"""Optimizers and gradient clipping. A step is one C call, with one pass over each parameter."""

from collections.abc import Callable, Iterable, Mapping
from math import sqrt
from typing import Any, ClassVar

import numpy as np

from fastops._graph.graph import Graph
from fastops._graph.schema import INTERNAL
from fastops._graph.value import Value
from fastops._ops import shapes, updates
from fastops._ops.updates import Gradient
from fastops._run.function import Function
from fastops._support import checks
from fastops.optimizers import groups
from fastops.optimizers.base import Optimizer, Params, Settings
from fastops.parameter import Parameter

Rate = float | Callable[[int], float]  # a schedule is a function of the number of updates so far


def _betas(name: str, value: Any) -> tuple[float, float]:
    if np.shape(value) != (2,) or 1 in (betas := (checks.fraction(name, value[0]), checks.fraction(name, value[1]))):
        raise ValueError(f"{name} must be two numbers from 0 up to but not including 1, got {value!r}")
    return betas


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum and L2 weight decay as in PyTorch."""

    _settings = {
        "lr": groups.learning_rate,
        "momentum": checks.non_negative,
        "weight_decay": checks.non_negative,
        "nesterov": checks.flag,
    }
    _moments = ("momentum_buffer",)
    momentum: float
    nesterov: bool

    def __init__(
        self,
        params: Params,
        lr: Rate,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)

    def _check_together(self, settings: Mapping[str, Any]) -> None:
        if settings["nesterov"] and not settings["momentum"]:
            raise ValueError("nesterov=True needs a momentum above 0, got 0")

    def _rate_values(self, settings: Settings) -> list[float]:
        return [settings[name] for name in ("lr", "weight_decay", "momentum", "nesterov")]

    def _moments_for(self, settings: Settings) -> tuple[str, ...]:
        return self._moments if settings["momentum"] > 0 else ()

    def _fixed_options(self) -> dict[str, Any]:
        return {"dampening": 0}

    def _add_group_updates(self, graph: Graph, rates: Value, gradients: dict[int, Gradient]) -> None:
        for index, grad in gradients.items():
            updates.sgd(rates, None, *grad, *self._weights_and_moments(graph, index))


class Adam(Optimizer):
    """Adam; `weight_decay` is added to the gradient."""

    _settings = {
        "lr": groups.learning_rate,
        "betas": _betas,
        "eps": checks.non_negative,
        "weight_decay": checks.non_negative,
    }
    _moments = ("exp_avg", "exp_avg_sq")
    _counts_steps = True
    _decoupled: ClassVar[bool] = False
    betas: tuple[float, float]
    eps: float

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _rate_values(self, settings: Settings) -> list[float]:
        return [settings["lr"], settings["weight_decay"], *settings["betas"], settings["eps"]]

    def _fixed_options(self) -> dict[str, Any]:
        return {"decoupled_weight_decay": self._decoupled}

    def _check_options(self, group: Mapping[str, Any]) -> None:
        options = dict(group)
        decoupled = bool(options.pop("decoupled_weight_decay", self._decoupled))
        if decoupled != self._decoupled and group["weight_decay"]:
            raise ValueError(
                f"the state has decoupled_weight_decay={decoupled}; load it into {'AdamW' if decoupled else 'Adam'}"
            )
        super()._check_options(options)
        if "foreach" in group and "amsgrad" not in group:  # nothing else tells these from PyTorch's Adam
            raise ValueError("the state is PyTorch's but lacks amsgrad, so it is RAdam's or Adamax's, not Adam's")

    def _add_group_updates(self, graph: Graph, rates: Value, gradients: dict[int, Gradient]) -> None:
        corrections = updates.adam_advance(rates, graph.hold(self._steps), active=tuple(gradients))
        for row, (index, grad) in enumerate(gradients.items()):
            own = shapes.cut(corrections, 0, range(row, row + 1))
            updates.adam(rates, own, *grad, *self._weights_and_moments(graph, index), decoupled=self._decoupled)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    _decoupled = True

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


class RMSprop(Optimizer):
    """Divides each gradient by the root of its squares' running mean, as in PyTorch."""

    _settings = {
        "lr": groups.learning_rate,
        "alpha": checks.fraction,
        "eps": checks.non_negative,
        "weight_decay": checks.non_negative,
        "momentum": checks.non_negative,
    }
    _moments = ("square_avg", "momentum_buffer")
    _counts_steps = True
    alpha: float
    eps: float
    momentum: float

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)

    def _rate_values(self, settings: Settings) -> list[float]:
        return [settings[name] for name in ("lr", "weight_decay", "momentum", "alpha", "eps")]

    def _moments_for(self, settings: Settings) -> tuple[str, ...]:
        return self._moments[: 1 + (settings["momentum"] > 0)]

    def _fixed_options(self) -> dict[str, Any]:
        return {"centered": False}

    def _add_group_updates(self, graph: Graph, rates: Value, gradients: dict[int, Gradient]) -> None:
        updates.adam_advance(rates, graph.hold(self._steps), active=tuple(gradients))  # only PyTorch reads the counts
        for index, grad in gradients.items():
            updates.rmsprop(rates, None, *grad, *self._weights_and_moments(graph, index))


def clip_grad_norm(params: Iterable[Parameter], max_norm: float) -> float:
    """Scales all gradients alike so that their joint L2 norm is at most `max_norm`. Returns the norm from before."""
    with checks.blaming("clip_grad_norm"):
        grads = [p._storage for p in groups.parameter_list(params) if p._grad is not None]
        limit = np.array(checks.number("max_norm", max_norm, 0, finite=False))
    return sqrt(_CLIP.run((), (limit, *grads))[0].item())


_CLIP = Function("clip_grad_norm", updates.clip, dict(grad=INTERNAL))
