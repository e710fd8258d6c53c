"""The loss of connectionist temporal classification."""

from collections.abc import Sequence
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import FLOAT, INTEGER
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import shapes
from fastops._ops.losses import REDUCTION, reduced
from fastops._ops.lowering import Lowering
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.pipeline import dimensions
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64
from fastops._support.symbolic import ceil_div, round_up

BAD_INPUT_LENGTH, BAD_TARGET_LENGTH = -1, -2  # as in fastops/kernels/ctc.c


def _bad_labelling(steps: int, classes: int, blank: int, position: int, value: int) -> ValueError:
    if position == BAD_INPUT_LENGTH:
        return ValueError(f"ctc_loss: input_lengths must be from 0 to {steps}, got {value}")
    if position == BAD_TARGET_LENGTH:
        return ValueError(f"ctc_loss: target_lengths must not be negative or reach beyond targets, got {value}")
    rule = f"targets must be from 0 to {classes - 1}, and not the blank ({blank})"
    return ValueError(f"ctc_loss: {rule}; got {value} in sample {position}")


class Ctc(Op):
    """Each sample's loss, for log_probs (steps, samples, classes). Its node also gives their gradients."""

    name = "ctc_loss"
    inputs = dict(log_probs=FLOAT, targets=INTEGER, input_lengths=INTEGER, target_lengths=INTEGER)
    attributes = dict(blank=checks.integer, zero_infinity=checks.flag)
    saved_outputs = 1

    def infer(
        self, log_probs: Value, targets: Value, *lengths: Value, blank: int, zero_infinity: bool
    ) -> Sequence[Value]:
        schema.check_rank("log_probs", log_probs, 3)
        _, samples, classes = log_probs.shape
        if not symbolic.holds((blank >= 0) & (blank < classes)):
            raise ValueError(f"blank must be one of the {classes} classes, got {blank}")
        if targets.ndim not in (1, 2) or (targets.ndim == 2 and not symbolic.agree(targets.shape[0], samples)):
            raise ValueError(
                f"targets must have shape ({samples}, S), or lie back to back in a vector; got {targets.shape}"
            )
        for name, x in zip(("input_lengths", "target_lengths"), lengths):
            schema.check_shape(name, x, (samples,))
        return Value((samples,), log_probs.dtype), Value(log_probs.shape, log_probs.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [ew.chain(shapes.reshape(dy, (dy.size, 1)), node.outputs[1])]

    def lower(self, b: Lowering, node: Node, log_probs: Buffer, *integers: Buffer) -> list[Buffer | None]:
        (steps, samples, classes), blank, targets = log_probs.shape, node.attributes["blank"], integers[0]
        losses, slopes, firsts = (
            b.output(node.outputs[0]),
            b.output_if_needed(node.outputs[1]),
            b.temp((samples,), INT64),
        )
        shared: dict[str, Any] = {name: moves.dense(b, x) for name, x in zip(self.input_names[1:], integers)}
        shared.update(steps=steps, samples=samples, classes=classes, blank=blank, firsts=firsts)
        shared.update(longest=targets.shape[-1], is_padded=len(targets.shape) == 2)
        b.emit("check_ctc", INT64, **shared, **b.guard(_bad_labelling, steps, classes, blank))
        lanes, itemsize = b.table(losses.dtype).lanes, losses.dtype.itemsize
        room = round_up(2 * targets.shape[-1] + 1, lanes) + 2 * lanes
        cycles = steps * ceil_div(2 * targets.size + samples, lanes) * 10 * Target.COSTLY_CYCLES
        block = b.block(samples, cycles)
        b.emit(
            "ctc", losses.dtype, ceil_div(samples, block), cycles, detail=dimensions(*log_probs.shape),
            scratch=[*[room * itemsize] * 4, ((steps + 1) * room + lanes) * itemsize],
            log_probs=moves.dense(b, log_probs), losses=losses, slopes=slopes, block=block, room=room,
            zero_infinity=node.attributes["zero_infinity"], **shared,
        )  # fmt: skip
        return [losses, slopes]


ctc = Ctc()


def ctc_loss(
    log_probs: Value, targets: Value, input_lengths: Value, target_lengths: Value, blank: int, reduction: str,
    zero_infinity: bool,
) -> Value:  # fmt: skip
    """As PyTorch's, the mean is that of each loss over its number of labels."""
    is_batch = log_probs.ndim != 2
    if not is_batch:
        log_probs = shapes.reshape(log_probs, (log_probs.shape[0], 1, log_probs.shape[1]))
        input_lengths, target_lengths = (shapes.reshape(x, (x.size,)) for x in (input_lengths, target_lengths))
    losses = ctc.checked(log_probs, targets, input_lengths, target_lengths, blank=blank, zero_infinity=zero_infinity)
    if REDUCTION("reduction", reduction) == "mean":
        losses = ew.divide(losses, ew.at_least(ew.cast(target_lengths, losses.dtype), 1))
    return ew.cast(reduced(losses if is_batch else shapes.reshape(losses, ()), reduction), losses.dtype)
