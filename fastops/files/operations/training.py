"""Losses and noise, which a served model seldom has."""

from typing import Any

from fastops._graph.value import Value
from fastops._ops import losses, noise
from fastops._trace.traced import active
from fastops.files.listing import Step
from fastops.files.operations.table import check_rank, checked_dtype, checked_shape, floats, integers, operation

operation("binary_cross_entropy", losses.binary)(lambda x, on, off: losses.binary(*floats(x, on, off)))
operation("whole_labels", losses.WHOLE_LABELS)(lambda x: losses.WHOLE_LABELS(*floats(x)))


@operation("cross_entropy", losses.CROSS_ENTROPY, optional=2)
def _cross_entropy(
    logits: Value, labels: Value, weight: Value | None, *, ignore_index: Any, smoothing: Any, reduction: Any
) -> Value:
    check_rank("logits", logits, 2)
    logits, weight = floats(logits, weight)
    return losses.cross_entropy(logits, integers(labels), weight, ignore_index, smoothing, reduction)


@operation("kd_loss", losses.DISTILLATION)
def _kd_loss(student: Value, teacher: Value, *, temperature: Any, reduction: Any) -> Value:
    student, teacher = floats(student, teacher)
    return losses.kd(student, teacher, temperature, reduction)


@operation("uniform", noise.UNIFORM, save=lambda node, _: Step("uniform", (), node.attributes))
def _uniform(*, shape: Any, dtype: Any) -> Value:
    return noise.uniform(floats(Value(checked_shape(shape), checked_dtype(dtype)))[0], active().noise_state())
