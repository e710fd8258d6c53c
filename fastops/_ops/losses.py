"""The losses. A mean or a sum is one float64, whatever the operands' dtype; "none" gives an array like theirs."""

import struct
from collections.abc import Sequence
from functools import partial
from math import nan, prod
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import FLOAT, INTEGER, optional
from fastops._graph.value import Value
from fastops._ops import activations, indexing, pooling, products, rowwise, sums
from fastops._ops import elementwise as ew
from fastops._ops.lowering import Lowering
from fastops._ops.reductions import total
from fastops._ops.shapes import move_axis, reshape
from fastops._plan import moves, reduce
from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import FLOAT64, INT64, Shape
from fastops._support.symbolic import ceil_div, round_up, select

Scalar = Value | float  # a setting that may be known only at run time
REDUCTION = checks.one_of("mean", "sum", "none")


def reduced(losses: Value, reduction: str) -> Value:
    if REDUCTION("reduction", reduction) == "none":
        return losses
    return total(
        losses, scale=1.0 if reduction == "sum" else nan if symbolic.is_empty(losses.shape) else 1 / losses.size
    )


def _difference(prediction: Value, target: Value) -> Value:
    checks.same_shape("target", target.shape, prediction.shape, like="prediction")
    return ew.subtract(prediction, target)


def mse(prediction: Value, target: Value, reduction: str) -> Value:
    return reduced(ew.square(_difference(prediction, target)), reduction)


def l1(prediction: Value, target: Value, reduction: str) -> Value:
    return reduced(ew.absolute(_difference(prediction, target)), reduction)


def huber(prediction: Value, target: Value, delta: Scalar, reduction: str) -> Value:
    delta = delta if isinstance(delta, Value) else checks.positive("delta", delta)
    size = ew.absolute(_difference(prediction, target))
    near = ew.at_most(size, delta)
    beyond = ew.weighted(delta, ew.subtract(size, near))
    return reduced(ew.add(ew.multiply(ew.square(near), 0.5), beyond), reduction)


# Of (logits, the weight of the positive term, that of the negative one).
# fmt: off
binary: ew.Elementwise = ew.Elementwise(
    "binary_cross_entropy", 2 * ew.COSTLY,
    lambda dy, y, x, on, off: ew.chain(dy, _binary_slope(x, on, off)),
    lambda dy, y, x, on, off: ew.chain(dy, activations.softplus(ew.negative(x))),
    lambda dy, y, x, on, off: ew.chain(dy, activations.softplus(x)),
    formula=lambda x, on, off: ew.add(
        ew.weighted(on, activations.softplus(ew.negative(x))), ew.weighted(off, activations.softplus(x))))
_binary_slope: ew.Elementwise = ew.Elementwise(
    "binary_cross_entropy_slope", ew.COSTLY,
    lambda dy, y, x, on, off: ew.chain(dy, ew.multiply(ew.add(on, off), activations.sigmoid_slope(x))),
    lambda dy, y, x, on, off: ew.chain(dy, ew.negative(activations.sigmoid(ew.negative(x)))),
    lambda dy, y, x, on, off: ew.chain(dy, activations.sigmoid(x)), takes=None)
# fmt: on


def bce_with_logits(
    logits: Value, targets: Value, weight: Value | None, pos_weight: Value | None, reduction: str
) -> Value:
    checks.same_shape("targets", targets.shape, logits.shape, like="logits")
    for name, given in ("weight", weight), ("pos_weight", pos_weight):
        if given is not None:
            added = logits.ndim - given.ndim
            if added < 0 or not all(
                symbolic.same(size, 1) or symbolic.agree(size, full)
                for size, full in zip(given.shape, logits.shape[added:])
            ):
                raise ValueError(f"{name} must broadcast to the shape of logits, {logits.shape}; got {given.shape}")
    on, off = targets if pos_weight is None else ew.weighted(targets, pos_weight), ew.subtract(1, targets)
    if weight is not None:
        on, off = ew.weighted(weight, on), ew.weighted(weight, off)
    return reduced(binary(logits, on, off), reduction)


class RowLoss(Op):
    """A loss of (N, C) logits whose kernel gives its gradient too, as the second output."""

    saved_outputs = 1

    def outputs_for(self, name: str, logits: Value, reduction: str) -> Sequence[Value]:
        if logits.ndim != 2 or symbolic.same(logits.shape[1], 0):
            raise ValueError(f"{name} must have shape (N, C) with at least one class, got {logits.shape}")
        each = reduction == "none"
        return Value(logits.shape[:1], logits.dtype) if each else Value((), FLOAT64), Value(logits.shape, logits.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        slope = node.outputs[1]
        scale = ew.cast(reshape(dy, (dy.size, 1)) if dy.ndim else dy, slope.dtype)
        return [ew.chain(scale, slope), self.for_target(node, scale) if wanted[1] else None]

    def for_target(self, node: Node, scale: Value) -> Value | None:
        return None

    def emit(self, b: Lowering, node: Node, /, **arguments: Any) -> list[Buffer | None]:
        value, slope = node.outputs
        (rows, classes), lanes, reduction = slope.shape, b.table(slope.dtype).lanes, node.attributes["reduction"]
        cycles = rows * (Target.LOSS_ROW_CYCLES + Target.LOSS_CYCLES * ceil_div(classes, lanes))
        transposes = arguments.get("transposes", False)
        transposed_cycles = ceil_div(rows, lanes) * (Target.TRANSPOSED_LOSS_CYCLES + Target.LOSS_CYCLES * classes)
        cycles = select(transposes, transposed_cycles, cycles)
        scratch = select(transposes, classes * lanes, round_up(classes, lanes)) * slope.dtype.itemsize
        block, grad = b.split(rows, cycles, 8, select(transposes, lanes, 1)), b.output(slope)
        tasks = ceil_div(rows, block)
        result = b.output(value) if reduction == "none" else b.temp((tasks,), FLOAT64)
        b.emit(
            self.name, slope.dtype, tasks, cycles, detail=("{}", rows), scratch=[scratch], grad=grad, rows=rows,
            classes=classes, block=block, **{"losses" if reduction == "none" else "partials": result}, **arguments,
        )  # fmt: skip
        if reduction != "none":
            result = reduce.sum_partials(b, result, nan if reduction == "mean" and not rows else 1)
        return [result, grad]


def _bad_label(classes: int, ignored: int, row: int, label: int) -> ValueError:
    rule = f"labels must be from 0 to {classes - 1}, or ignore_index ({ignored})"
    return ValueError(f"cross_entropy: {rule}; got {label} in row {row}")


class CrossEntropy(RowLoss):
    """`weight` has a number for each class. A label that is out of range stops the run."""

    name = "cross_entropy"
    inputs = dict(logits=FLOAT, labels=INTEGER, weight=optional(FLOAT))
    attributes = dict(ignore_index=checks.integer, smoothing=checks.fraction, reduction=REDUCTION)

    def infer(self, logits: Value, labels: Value, weight: Value | None, *, reduction: str, **_: Any) -> Sequence[Value]:
        outputs = self.outputs_for("logits", logits, reduction)
        schema.check_shape("labels", labels, logits.shape[:1])
        schema.check_shape("weight", weight, logits.shape[1:])
        return outputs

    def unfused(
        self, logits: Value, labels: Value, weight: Value | None, *, ignore_index: int, smoothing: float, reduction: str
    ) -> Value:
        labels = reshape(labels, (labels.size, 1))
        counts = ew.cast(ew.logical_not(ew.equal(labels, ignore_index)), logits.dtype)
        targets = ew.multiply(ew.cast(ew.equal(labels, indexing.places(logits.shape[1])), logits.dtype), counts)
        losses = ew.weighted(
            reshape(counts, logits.shape[:1]), _against_probabilities(logits, targets, weight, smoothing)
        )
        if reduction != "mean":
            return reduced(losses, reduction)
        weights = total(targets if weight is None else ew.multiply(targets, weight), scale=1.0)
        return ew.divide(total(losses, scale=1.0), ew.where(ew.equal(weights, 0), 1, weights))

    def lower(
        self, b: Lowering, node: Node, logits: Buffer, labels: Buffer, weight: Buffer | None
    ) -> list[Buffer | None]:
        (rows, classes), ignored = logits.shape, node.attributes["ignore_index"]
        guard = b.guard(_bad_label, classes, ignored)
        checked = b.temp((rows,), INT64)
        shared = dict(weight=weight and moves.dense(b, weight), summary=b.temp((2,), FLOAT64), ignored=ignored)
        b.emit(
            "weigh_labels", logits.dtype, labels=moves.dense(b, labels), checked=checked, rows=rows, classes=classes,
            **shared, **guard,
        )  # fmt: skip
        options = dict(smoothing=node.attributes["smoothing"], mean=node.attributes["reduction"] == "mean")
        options["transposes"] = not options["smoothing"] and (classes <= Target.FEW_CLASSES) & (
            rows >= Target.ENOUGH_ROWS
        )
        return self.emit(b, node, logits=moves.dense(b, logits), labels=checked, **shared, **options)


class Distillation(RowLoss):
    name = "kd_loss"
    inputs = dict(student=FLOAT, teacher=FLOAT)
    attributes = dict(temperature=checks.positive, reduction=REDUCTION)

    def infer(self, student: Value, teacher: Value, *, temperature: float, reduction: str) -> Sequence[Value]:
        outputs = self.outputs_for("student_logits", student, reduction)
        checks.same_shape("teacher_logits", teacher.shape, student.shape, like="student_logits")
        return outputs

    @staticmethod
    def share(node: Node) -> float:
        return 1 / symbolic.maximum(node.inputs[0].shape[0], 1) if node.attributes["reduction"] == "mean" else 1

    def for_target(self, node: Node, scale: Value) -> Value:
        temperature = node.attributes["temperature"]
        student, teacher = (rowwise.log_softmax(ew.divide(logits, temperature), axis=1) for logits in node.inputs)
        gap = ew.where(ew.less(0, ew.exp(teacher)), ew.subtract(teacher, student), 0)
        pull = rowwise.SOFTMAX_GRAD(ew.exp(teacher), gap, axis=1)
        return ew.multiply(pull, ew.multiply(scale, temperature * self.share(node)))

    def unfused(self, student: Value, teacher: Value, *, temperature: float, reduction: str) -> Value:
        student, teacher = (rowwise.log_softmax(ew.divide(x, temperature), axis=1) for x in (student, teacher))
        gap = ew.where(ew.less(0, ew.exp(teacher)), ew.subtract(teacher, student), 0)
        return reduced(ew.multiply(sums.sum_over(ew.multiply(ew.exp(teacher), gap), (1,)), temperature**2), reduction)

    def lower(self, b: Lowering, node: Node, student: Buffer, teacher: Buffer) -> list[Buffer | None]:
        operands = dict(student=moves.dense(b, student), teacher=moves.dense(b, teacher))
        return self.emit(b, node, temperature=node.attributes["temperature"], scale=self.share(node), **operands)


class WholeLabels(Op):
    """Floats as int64. One that is not whole stops the run."""

    name = "whole_labels"
    inputs = dict(x=FLOAT)

    def infer(self, x: Value) -> Value:
        return Value(x.shape, INT64)

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        def explain(row: int, bits: int) -> Exception:
            (label,) = struct.unpack("d", struct.pack("q", bits))
            return ValueError(
                f"cross_entropy: labels must be whole numbers, got {label:g} in row {row}; "
                "probabilities must have the shape of the logits"
            )

        y = b.temp(x.shape, INT64)
        b.emit("to_integers", x.dtype, x=moves.dense(b, x), y=y, size=x.size, block=x.size, **b.guard(explain))
        return y

    def decompose(self, x: Value) -> Value:
        return ew.cast(x, INT64)  # without the check


cross_entropy_of_rows, distillation, whole_labels = CrossEntropy(), Distillation(), WholeLabels()


def cross_entropy(
    logits: Value, labels: Value, weight: Value | None, ignore_index: int, smoothing: Scalar, reduction: str
) -> Value:
    if logits.ndim < 2 or symbolic.same(logits.shape[1], 0):
        raise ValueError(f"logits must have shape (N, C) or (N, C, ...) with at least one class, got {logits.shape}")
    classes, places = logits.shape[1], (logits.shape[0], *logits.shape[2:])
    if weight is not None:
        checks.same_shape("weight", weight.shape, (classes,))
        weight = ew.detach(weight)
    ignore_index = checks.integer("ignore_index", ignore_index)
    if not isinstance(smoothing, Value):
        smoothing = checks.fraction("label_smoothing", smoothing)
    if labels.dtype != INT64 and _fits(labels.shape, logits.shape):
        return reduced(_against_probabilities(logits, ew.cast(labels, logits.dtype), weight, smoothing), reduction)
    if not _fits(labels.shape, places if labels.ndim < logits.ndim else sums.with_ones(logits.shape, (1,))):
        raise ValueError(
            f"labels must have shape {places} for logits of shape {logits.shape}, or be probabilities: "
            f"floats of the logits' shape; got {labels.shape}"
        )
    rows = reshape(move_axis(logits, 1, logits.ndim - 1), (prod(places), classes))
    labels = reshape(labels if labels.dtype == INT64 else whole_labels(labels), rows.shape[:1])

    at = partial(cross_entropy_of_rows.checked, rows, labels, weight, ignore_index=ignore_index, reduction=reduction)
    if isinstance(smoothing, Value):  # the loss is linear in it
        sharp, flat = at(smoothing=0), at(smoothing=1)
        share = ew.cast(smoothing, sharp.dtype)
        loss = ew.add(ew.weighted(ew.subtract(1, share), sharp), ew.weighted(share, flat))
    else:
        loss = at(smoothing=smoothing)
    return reshape(loss, places) if reduction == "none" else loss


def _fits(shape: Shape, wanted: Shape) -> bool:
    """As `symbolic.agree`, but an export requires nothing unless all of it fits."""
    is_equal = len(shape) == len(wanted) and all(symbolic.holds(a == b) for a, b in zip(shape, wanted))
    return is_equal and symbolic.agree(shape, wanted)


def _against_probabilities(logits: Value, targets: Value, weight: Value | None, smoothing: Scalar) -> Value:
    if smoothing:
        targets = ew.add(targets, ew.multiply(ew.subtract(1 / logits.shape[1], targets), smoothing))
    if weight is not None:
        targets = ew.multiply(targets, reshape(weight, (weight.size, *[1] * (logits.ndim - 2))))
    return sums.sum_over(ew.weighted(targets, ew.negative(rowwise.log_softmax(logits, axis=1))), (1,))


def kd(student: Value, teacher: Value, temperature: Scalar, reduction: str) -> Value:
    if isinstance(temperature, Value):
        loss = kd(ew.divide(student, temperature), ew.divide(teacher, temperature), 1.0, reduction)
        return ew.multiply(loss, ew.cast(ew.square(temperature), loss.dtype))
    return distillation.checked(student, teacher, temperature=temperature, reduction=reduction)


def _fsp_of_pair(name: str, first: Value, second: Value) -> Value:
    """The larger map is first pooled to the height and width of the smaller one."""
    x, y = first.shape, second.shape
    if len(x) != 4 or len(y) != 4 or not symbolic.agree(x[0], y[0]) or symbolic.is_empty(x[2:] + y[2:]):
        raise ValueError(f"{name} must hold two (N, C, H, W) maps with one N and at least one pixel, got {x} and {y}")
    size = tuple(map(symbolic.minimum, x[2:], y[2:]))
    return products.fsp(*(pooling.adaptive_pool(maps, size, "max") for maps in (first, second)))


def fsp(first: Value, second: Value, teacher_first: Value, teacher_second: Value, reduction: str) -> Value:
    student = _fsp_of_pair("student_pair", first, second)
    teacher = _fsp_of_pair("teacher_pair", teacher_first, teacher_second)
    checks.same_shape("teacher_pair's FSP matrix", teacher.shape, student.shape, like="student_pair's")
    return mse(student, teacher, reduction)


def kl_div(log_q: Value, target: Value, reduction: str, log_target: bool) -> Value:
    checks.same_shape("target", target.shape, log_q.shape, like="input")
    p = ew.exp(target) if checks.flag("log_target", log_target) else target
    log_p = target if log_target else ew.log(ew.where(ew.equal(p, 0), 1, p))
    losses = ew.weighted(p, ew.subtract(log_p, log_q))
    if checks.choice("reduction", reduction, ("mean", "batchmean", "sum", "none")) != "batchmean":
        return ew.cast(reduced(losses, reduction), log_q.dtype)
    return ew.divide(ew.cast(reduced(losses, "sum"), log_q.dtype), prod(log_q.shape[:1]))
