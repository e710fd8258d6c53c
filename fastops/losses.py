"""Losses with their gradients for the first argument. `fastops.functional` has them for traced values.

Each returns a float, or with `reduction="none"` an array; the gradient is then that of the array's sum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastops._compile.gradient import gradient
from fastops._graph.graph import current
from fastops._graph.schema import FLOAT, Input, optional
from fastops._graph.value import Value
from fastops._ops import losses
from fastops._run.function import LABELS, Function

Loss = tuple[Any, np.ndarray]
_PAIRS = ["student_pair[0]", "student_pair[1]", "teacher_pair[0]", "teacher_pair[1]"]
# Each loss's formula and operands.
_DEFINITIONS: dict[str, tuple[Callable[..., Value], dict[str, Input]]] = {
    "cross_entropy": (losses.cross_entropy, dict(logits=FLOAT, labels=LABELS, weight=optional(FLOAT))),
    "bce_with_logits": (
        losses.bce_with_logits,
        dict(logits=FLOAT, targets=FLOAT, weight=optional(FLOAT), pos_weight=optional(FLOAT)),
    ),
    "mse_loss": (losses.mse, dict(prediction=FLOAT, target=FLOAT)),
    "l1_loss": (losses.l1, dict(prediction=FLOAT, target=FLOAT)),
    "huber_loss": (losses.huber, dict(prediction=FLOAT, target=FLOAT)),
    "kd_loss": (losses.kd, dict(student_logits=FLOAT, teacher_logits=FLOAT)),
    "fsp_loss": (losses.fsp, dict.fromkeys(_PAIRS, FLOAT)),
}


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Loss:
    """Softmax cross-entropy of (N, C) or (N, C, ...) logits, against labels or against probabilities of their shape.

    `weight` gives each class's weight, and the mean is over the labels' total weight. A label that is `ignore_index`
    counts for nothing.
    """
    value, grad = _CROSS_ENTROPY.run((ignore_index, label_smoothing, reduction), (logits, labels, weight))
    return value if reduction == "none" else value.item(), grad


def bce_with_logits(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    reduction: str = "mean",
) -> Loss:
    """Binary cross-entropy of sigmoid(logits). `weight` weighs each term, and `pos_weight` the positives."""
    value, grad = _BCE.run((reduction,), (logits, targets, weight, pos_weight))
    return value if reduction == "none" else value.item(), grad


def mse_loss(prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Loss:
    """The mean squared difference."""
    value, grad = _MSE.run((reduction,), (prediction, target))
    return value if reduction == "none" else value.item(), grad


def kd_loss(
    student_logits: ArrayLike, teacher_logits: ArrayLike, *, temperature: float = 4.0, reduction: str = "mean"
) -> Loss:
    """T^2 KL(teacher || student) of the (N, C) logits' softmaxes at temperature T, averaged over the batch."""
    value, grad = _KD.run((temperature, reduction), (student_logits, teacher_logits))
    return value if reduction == "none" else value.item(), grad


def fsp_loss(
    student_pair: Sequence[ArrayLike], teacher_pair: Sequence[ArrayLike], *, reduction: str = "mean"
) -> tuple[Any, tuple[np.ndarray, np.ndarray]]:
    """The mean squared difference of two pairs' FSP matrices; the gradient is a pair too.

    The larger map of a pair is first max-pooled to the size of the smaller one.
    """
    value, first, second = _FSP.run((reduction,), _four_maps(student_pair, teacher_pair))
    return value if reduction == "none" else value.item(), (first, second)


def _four_maps(student_pair: Sequence[Any], teacher_pair: Sequence[Any]) -> tuple[Any, ...]:
    for name, pair in ("student_pair", student_pair), ("teacher_pair", teacher_pair):
        if not isinstance(pair, (tuple, list)):
            raise TypeError(f"fsp_loss: {name} must be a tuple of two feature maps, got {type(pair).__name__}")
        if len(pair) != 2:
            raise ValueError(f"fsp_loss: {name} must hold two feature maps, got {len(pair)}")
    return (*student_pair, *teacher_pair)


def _with_gradient(name: str, learned: int = 1) -> Function:
    """The loss with its gradients for the first `learned` operands."""
    formula, operands = _DEFINITIONS[name]

    def both(*arguments: Any) -> list[Value | None]:
        loss = formula(*arguments)
        return [loss, *gradient(current(), [(loss, None)], arguments[:learned])]

    return Function(name, both, operands, instead=f"F.{name}")


_CROSS_ENTROPY, _BCE, _MSE, _KD = map(_with_gradient, ["cross_entropy", "bce_with_logits", "mse_loss", "kd_loss"])
_FSP = _with_gradient("fsp_loss", learned=2)
