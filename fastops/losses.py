"""Losses. Each returns the mean as a float, and its gradient for the first argument."""

from collections.abc import Sequence
from math import nan
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastops import _checks
from fastops._plan import fsp, moves, pool
from fastops._plan.buffer import CHANNELS_LAST, Buffer, ceil_div, round_up
from fastops._plan.builder import Builder
from fastops._run.operation import Operation

Loss = tuple[float, np.ndarray]
LOSS_RUN_VECTORS = 32  # as in fastops/kernels/loss.c


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Loss:
    """Softmax cross-entropy of (N, C) logits against (N,) integer labels.

    `weight` gives each class's weight, and the mean is over the labels' total weight. Rows whose label is
    `ignore_index` count for nothing.
    """
    value, grad, summary = _CROSS_ENTROPY.run((ignore_index, label_smoothing), (logits, labels, weight))
    bad_row, total_weight, _ = summary.tolist()
    if bad_row >= 0:
        raise ValueError(
            f"cross_entropy: labels must be from 0 to {grad.shape[1] - 1}, or ignore_index ({ignore_index}); "
            f"got {np.asarray(labels)[int(bad_row)]} in row {int(bad_row)}"
        )
    return value.item() if total_weight else nan, grad


def bce_with_logits(logits: ArrayLike, targets: ArrayLike, *, pos_weight: ArrayLike | None = None) -> Loss:
    """Binary cross-entropy of sigmoid(logits). `pos_weight`, a number or one for each class, weighs the positives."""
    value, grad = _BCE.run((), (logits, targets, pos_weight))
    return value.item(), grad


def mse_loss(prediction: ArrayLike, target: ArrayLike) -> Loss:
    """The mean squared difference."""
    value, grad = _MSE.run((), (prediction, target))
    return value.item(), grad


def kd_loss(student_logits: ArrayLike, teacher_logits: ArrayLike, *, temperature: float = 4.0) -> Loss:
    """T^2 KL(teacher || student) of the (N, C) logits' softmaxes at temperature T, averaged over the batch."""
    value, grad = _KD.run((temperature,), (student_logits, teacher_logits))
    return value.item(), grad


def fsp_loss(
    student_pair: Sequence[ArrayLike], teacher_pair: Sequence[ArrayLike]
) -> tuple[float, tuple[np.ndarray, np.ndarray]]:
    """The mean squared difference of two pairs' FSP matrices; the gradient is a pair too.

    The larger map of a pair is first max-pooled to the size of the smaller one.
    """
    for name, pair in ("student_pair", student_pair), ("teacher_pair", teacher_pair):
        if not isinstance(pair, (tuple, list)):
            raise TypeError(f"fsp_loss: {name} must be a tuple of two feature maps, got {type(pair).__name__}")
        if len(pair) != 2:
            raise ValueError(f"fsp_loss: {name} must hold two feature maps, got {len(pair)}")
    value, first, second = _FSP.run((), (*student_pair, *teacher_pair))
    return value.item(), (first, second)


def _sum(
    b: Builder, kernel: str, dtype: np.dtype, items: int, cycles: float, run: int, scale: float, **arguments: Any
) -> Buffer:
    """Runs a loss kernel over slabs of the items, and adds up the slabs' losses. It sums `run` items at a time."""
    block = b.slab(items, cycles, 8, run, run)
    partials = b.temp((ceil_div(items, block),), moves.FLOAT64)
    b.emit(kernel, dtype, partials.size, cycles, detail=str(items), partials=partials, block=block, **arguments)
    return moves.sum_partials(b, partials, scale if items else nan)


def _sum_over_rows(b: Builder, kernel: str, grad: Buffer, scale: float, **arguments: Any) -> Buffer:
    (rows, classes), lanes = grad.shape, b.table(grad.dtype).lanes
    cycles, scratch = rows * (100 + 20 * ceil_div(classes, lanes)), [round_up(classes, lanes) * grad.dtype.itemsize]
    return _sum(
        b,
        kernel,
        grad.dtype,
        rows,
        cycles,
        1,
        scale,
        grad=grad,
        rows=rows,
        classes=classes,
        scratch=scratch,
        **arguments,
    )


def _sum_over_elements(b: Builder, kernel: str, x: Buffer, **others: Buffer | None) -> list[Buffer]:
    grad = b.temp_like(x)
    operands = {name: other and moves.conform(b, other, grad) for name, other in dict(others, x=x).items()}
    lanes = b.table(x.dtype).lanes
    cycles, run = x.size / lanes * (25 if kernel == "bce_loss" else 8), LOSS_RUN_VECTORS * lanes
    return [_sum(b, kernel, x.dtype, x.size, cycles, run, 1 / max(x.size, 1), grad=grad, size=x.size, **operands), grad]


def _check_logits(name: str, logits: Buffer) -> None:
    if len(logits.shape) != 2 or logits.shape[1] == 0:
        raise ValueError(f"{name} must have shape (N, C) with at least one class, got {logits.shape}")


def _lower_cross_entropy(
    b: Builder, logits: Buffer, labels: Buffer, weight: Buffer | None, ignore_index: Any, smoothing: Any
) -> list[Buffer]:
    _check_logits("logits", logits)
    rows, classes = logits.shape
    if labels.shape != (rows,):
        raise ValueError(f"labels must have shape ({rows},) for logits of shape {logits.shape}, got {labels.shape}")
    if weight is not None:
        _checks.same_shape("weight", weight.shape, (classes,))
    grad, summary = b.temp(logits.shape, logits.dtype), b.temp((3,), moves.FLOAT64)
    shared: dict[str, Any] = dict(labels=labels, weight=weight and moves.dense(b, weight), summary=summary)
    shared["ignored"] = _checks.integer("ignore_index", ignore_index)
    b.emit("weigh_labels", logits.dtype, rows=rows, classes=classes, **shared)
    smoothing = _checks.fraction("label_smoothing", smoothing)
    return [
        _sum_over_rows(b, "cross_entropy", grad, 1, logits=moves.dense(b, logits), smoothing=smoothing, **shared),
        grad,
        summary,
    ]


def _lower_bce(b: Builder, logits: Buffer, targets: Buffer, pos_weight: Buffer | None) -> list[Buffer]:
    _checks.same_shape("targets", targets.shape, logits.shape, like="logits")
    if pos_weight is not None:
        added = len(logits.shape) - len(pos_weight.shape)
        if added < 0 or any(size not in (1, full) for size, full in zip(pos_weight.shape, logits.shape[added:])):
            raise ValueError(
                f"pos_weight must broadcast to the shape of logits, {logits.shape}; got {pos_weight.shape}"
            )
        strides = (0,) * added + tuple(
            stride * (size > 1) for size, stride in zip(pos_weight.shape, pos_weight.strides)
        )
        pos_weight = pos_weight._replace(shape=logits.shape, strides=strides)
    return _sum_over_elements(b, "bce_loss", logits, target=targets, pos_weight=pos_weight)


def _lower_mse(b: Builder, prediction: Buffer, target: Buffer) -> list[Buffer]:
    _checks.same_shape("target", target.shape, prediction.shape, like="prediction")
    return _sum_over_elements(b, "mse_loss", prediction, target=target)


def _lower_kd(b: Builder, student: Buffer, teacher: Buffer, temperature: Any) -> list[Buffer]:
    _check_logits("student_logits", student)
    _checks.same_shape("teacher_logits", teacher.shape, student.shape, like="student_logits")
    temperature = _checks.number("temperature", temperature)
    if temperature <= 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    grad, scale = b.temp(student.shape, student.dtype), temperature * temperature / max(student.shape[0], 1)
    operands = dict(student=moves.dense(b, student), teacher=moves.dense(b, teacher))
    return [_sum_over_rows(b, "kd_loss", grad, scale, temperature=temperature, **operands), grad]


def _pool_pair(b: Builder, name: str, maps: Sequence[Buffer], for_backward: bool) -> list[tuple[Buffer, Any]]:
    """Each map at the pair's smaller height and width, with (windows, places) if it was pooled."""
    x, y = (m.shape for m in maps)
    if len(x) != 4 or len(y) != 4 or x[0] != y[0] or 0 in x[2:] + y[2:]:
        raise ValueError(f"{name} must hold two (N, C, H, W) maps with one N and at least one pixel, got {x} and {y}")
    size, pooled = (min(x[2], y[2]), min(x[3], y[3])), list[tuple[Buffer, Any]]()
    for m in maps:
        if m.shape[2:] == size:
            pooled.append((m, None))
        else:
            windows = pool.Windows(*map(pool.adaptive, m.shape[2:], size))
            small, places = windows.maximum(b, moves.dense(b, m, CHANNELS_LAST), for_backward)
            pooled.append((small, (windows, places)))
    return pooled


def _lower_fsp(b: Builder, *maps: Buffer) -> list[Buffer]:
    (x, x_pooling), (y, y_pooling) = _pool_pair(b, "student_pair", maps[:2], True)
    student = fsp.forward(b, x, y)
    teacher = fsp.forward(b, *(small for small, _ in _pool_pair(b, "teacher_pair", maps[2:], False)))
    _checks.same_shape("teacher_pair's FSP matrix", teacher.shape, student.shape, like="student_pair's")
    value, dout = _sum_over_elements(b, "mse_loss", student, target=teacher)
    grads = [fsp.grad(b, dout, x, y), fsp.grad(b, dout.transpose(0, 2, 1), y, x)]
    for index, pooling in enumerate((x_pooling, y_pooling)):
        if pooling:
            small, grads[index] = (
                moves.dense(b, grads[index], CHANNELS_LAST),
                b.temp(maps[index].shape, x.dtype, CHANNELS_LAST),
            )
            pooling[0].grad(b, small, pooling[1], grads[index])
    return [value, *grads]


_CROSS_ENTROPY = Operation("cross_entropy", "logits labels# weight?", _lower_cross_entropy)
_BCE = Operation("bce_with_logits", "logits targets pos_weight?", _lower_bce)
_MSE = Operation("mse_loss", "prediction target", _lower_mse)
_KD = Operation("kd_loss", "student_logits teacher_logits", _lower_kd)
_FSP = Operation("fsp_loss", "student_pair[0] student_pair[1] teacher_pair[0] teacher_pair[1]", _lower_fsp)
