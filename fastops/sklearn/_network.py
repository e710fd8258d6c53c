"""The estimators' network and what it minimises, as Modules. Weights are (in, out), as in scikit-learn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.sparse import issparse

import fastops as fo
import fastops.functional as F

Array = Any  # traced, or plain
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x, "logistic": F.sigmoid, "tanh": np.tanh, "relu": F.relu, "softplus": F.softplus,
}  # fmt: skip
OUTPUTS: dict[str, Callable[[Array], Array]] = {**ACTIVATIONS, "softmax": F.softmax, "exp": np.exp}
PREDICTED_ROWS = 4096  # at once, which bounds the memory for hidden layers


def _poisson(log_rate: Array, counts: Array) -> Array:
    """Half the deviance."""
    return counts * (np.log(np.where(counts > 0, counts, 1)) - log_rate - 1) + np.exp(log_rate)


# For each output activation, the loss of what it is applied to: (rows, terms).
LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "softmax": lambda logits, labels: F.cross_entropy(logits, labels, reduction="none")[:, None],
    "logistic": lambda logits, targets: F.bce_with_logits(logits, targets, reduction="none"),
    "identity": lambda y, targets: (y - targets) ** 2 / 2,
    "exp": _poisson,
}


def predict(
    x: Any, coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], hidden: str, last: str
) -> np.ndarray:
    """In the precision of x, which may be sparse. It uses only functions, so any number of threads may call it."""
    layers = [(np.asarray(w, x.dtype), np.asarray(b, x.dtype)) for w, b in zip(coefs, intercepts)]
    result = np.empty((x.shape[0], len(intercepts[-1])), x.dtype)
    for start in range(0, len(result), PREDICTED_ROWS):
        y = x[start : start + PREDICTED_ROWS]
        for index, (w, b) in enumerate(layers):
            y = ACTIVATIONS[hidden](y) if index else y
            y = F.linear(y, w.T, b) if issparse(y) else fo.fc(y, w, b, weight_format="io")
        result[start : start + PREDICTED_ROWS] = OUTPUTS[last](y)
    return result


class Network(fo.Module):
    """An estimator's `model_`. It gives what the output activation is applied to, such as logits."""

    def __init__(
        self, coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], activation: str, dropout: float, dtype: Any
    ) -> None:
        super().__init__(dtype=dtype)
        self.coefs, self.intercepts = (
            tuple(fo.Parameter(np.asarray(x, dtype)) for x in xs) for xs in (coefs, intercepts)
        )
        self.activation, self.dropout = activation, fo.Dropout(dropout)

    def forward(self, x: Array) -> Array:  # type: ignore[override]
        x = x @ self.coefs[0] + self.intercepts[0]
        for w, b in zip(self.coefs[1:], self.intercepts[1:]):
            x = ACTIVATIONS[self.activation](x)
            x = (self.dropout(x) if self.dropout.p else x) @ w + b
        return x


def _weighted_sum(losses: Array, weights: Array | None) -> Array:
    return (losses if weights is None else losses * F.detach(weights)[:, None]).sum()


class Objective(fo.Module):
    """A batch's weighted sum of losses. The solvers add the penalty's gradient, which so costs no pass of its own."""

    alpha: Any  # these three are buffers, so a new value needs no new plan
    scale: Any
    bounds: Any  # of a log loss's value, but not of its gradient, as in scikit-learn

    def __init__(self, network: Network, output: str) -> None:
        super().__init__(dtype=network.dtype)
        self.network, self.output = network, output
        for name in "alpha", "scale":
            self.register_buffer(name, np.ones((), network.dtype))
        self.register_buffer("bounds", np.array([0, np.inf], network.dtype))

    def forward(  # type: ignore[override]
        self, x: Array, targets: Array, weights: Array | None, rows: Array | None
    ) -> tuple[Array, Array]:
        """That sum times `scale`; and what is reported, before it is divided by the batch's total weight.

        The batch is those `rows`, or all.
        """
        if rows is not None:
            x, targets, weights = x[rows], targets[rows], None if weights is None else weights[rows]
        losses = LOSSES[self.output](self.network(x), F.detach(targets))
        total = value = _weighted_sum(losses, weights)
        if self.output in ("softmax", "logistic"):
            value = _weighted_sum(F.detach(losses).clip(self.bounds[0], self.bounds[1]), weights)
        first, *others = (np.dot(flat, flat) for flat in (F.detach(w).ravel() for w in self.network.coefs))
        # scikit-learn descends on the sum of several outputs' squared errors, and reports their mean.
        reported = value / losses.shape[1] if self.output == "identity" else value
        return total * self.scale, reported + self.alpha / 2 * sum(others, first)

    def differentiate(self, x: Any, targets: np.ndarray, weights: np.ndarray | None) -> tuple[float, float]:
        """As forward, and writes the gradients."""
        value, reported = self(x, targets, weights, None)
        self.backward((np.ones_like(value), None), need_dx=False)
        return float(value), float(reported)
