"""Clipping and the optimizers' updates. They have no results to speak of: they write their inputs, which are dense."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastops._graph.graph import Node, Op
from fastops._graph.value import Value
from fastops._ops.lowering import Lowering
from fastops._plan import reduce
from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support.arrays import FLOAT64
from fastops._support.symbolic import ceil_div


class Gradient(NamedTuple):
    """With `rows` the parameter is a table, and `values` is for those of its rows, up to the first -1."""

    values: Value
    rows: Value | None = None


class Clip(Op):
    """Scales the gradients to a joint norm of at most `max_norm`, and gives the square of the norm from before."""

    name = "clip"

    def infer(self, max_norm: Value, *gradients: Value) -> Value:
        return Value((), FLOAT64)

    def lower(self, b: Lowering, node: Node, max_norm: Buffer, *gradients: Buffer) -> Buffer:
        total = reduce.sum_in_double(b, gradients, squares=True)
        for grad in gradients:
            b.emit_flat("clip", grad, Target.PASS_CYCLES, grad=grad, squared_norm=total, max_norm=max_norm)
        return total

    def writes(self, node: Node) -> Sequence[Value]:
        return node.inputs[1:]


class Update(Op):
    """Takes rates, corrections or None, a Gradient, weights and moments. The kernel calls the moments `fields`."""

    def __init__(self, name: str, *fields: str) -> None:
        super().__init__(name)
        self.fields = fields

    def infer(self, *inputs: Value | None, **attributes: Any) -> Sequence[Value]:
        return ()

    def lower(
        self,
        b: Lowering,
        node: Node,
        rates: Buffer,
        corrections: Buffer | None,
        grad: Buffer,
        rows: Buffer | None,
        w: Buffer,
        *moments: Buffer,
    ) -> list[Buffer | None]:
        arguments = dict(zip(self.fields, moments), w=w, grad=grad, rates=rates, **node.attributes)
        if corrections is not None:
            arguments["corrections"] = corrections
        each = Target.UPDATE_CYCLES + Target.MOMENT_CYCLES * len(moments)
        if rows is None:
            b.emit_flat(self.name, w, each, **arguments)
            return []
        count, columns = grad.shape
        cycles = count * ceil_div(columns, b.table(w.dtype).lanes) * each
        block = b.block(count, cycles)
        arguments.update(rows=rows, columns=columns, size=grad.size, block=block * columns)
        b.emit(
            self.name,
            w.dtype,
            ceil_div(count, block),
            cycles,
            detail=("{} of {}x{}", count, w.shape[0], columns),
            **arguments,
        )
        return []

    def writes(self, node: Node) -> Sequence[Value]:
        return node.inputs[4:]


class AdamAdvance(Op):
    """Counts a step for each `active` parameter, and gives a row of two bias corrections for each."""

    name = "adam_advance"

    def infer(self, rates: Value, steps: Value, *, active: tuple[int, ...]) -> Value:
        return Value((len(active), 2), FLOAT64)

    def lower(self, b: Lowering, node: Node, rates: Buffer, steps: Buffer) -> Buffer:
        active, corrections = b.numbers(node.attributes["active"]), b.output(node.outputs[0])
        b.emit(self.name, FLOAT64, steps=steps, active=active, count=active.size, corrections=corrections, rates=rates)
        return corrections

    def writes(self, node: Node) -> Sequence[Value]:
        return node.inputs[1:]


clip, adam_advance = Clip(), AdamAdvance()
sgd, adam = Update("sgd", "velocity"), Update("adam", "mean", "square")
rmsprop = Update("rmsprop", "square", "velocity")
