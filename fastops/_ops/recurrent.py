"""One direction of one layer of an LSTM or a GRU.

Only the product with the state has to go step by step, and one primitive takes all steps, so a plan's size does not
follow the length. The product with the input, and the weights' gradients, are plain matrix products over all steps.
"""

from collections.abc import Sequence
from functools import partial
from math import floor
from typing import Any, NamedTuple

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current, no_second_derivative
from fastops._graph.schema import FLOAT, optional
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, sums, weights
from fastops._ops.lowering import Lowering
from fastops._ops.products import product
from fastops._ops.shapes import arrange, as_matrix, concatenate, place, reshape, resized, swap_last_two, view
from fastops._plan import gemm, moves
from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._support.symbolic import ceil_div, clipped, even_block, maximum, minimum, round_up, select

GATES = {"lstm": 4, "gru": 3}  # in the order of fastops/kernels/recurrent.c
RESULTS = {"lstm": 2, "gru": 1}


class Walk(NamedTuple):
    """Arrays over time have three axes: steps and samples in either order, and then features."""

    kind: str
    time_axis: int
    reverse: bool

    def sizes(self, shape: Shape) -> tuple[int, int]:
        """The steps and the samples."""
        return shape[self.time_axis], shape[1 - self.time_axis]

    def ends(self, shape: Shape) -> tuple[int, int]:
        """The places of the first step and of the last."""
        last = shape[self.time_axis] - 1
        return (last, 0) if self.reverse else (0, last)


def _emit(
    b: Lowering, kernel: str, walk: Walk, over_time: Shape, matrix: Buffer, rounds: int, carried: Sequence[str],
    **arguments: Any,
) -> None:  # fmt: skip
    """`matrix` is what each step multiplies by. Where tasks divide the units, `carried` link the `rounds`."""
    (steps, samples), (depth, columns), table = walk.sizes(over_time), matrix.shape, b.table(matrix.dtype)
    hidden, gates = sorted(matrix.shape)
    pointwise = ceil_div(gates + hidden, table.lanes) * Target.COSTLY_CYCLES
    step_cycles = gemm.tile_cycles(table, samples, columns, depth) + samples * pointwise
    cycles, panel, chain = steps * step_cycles, table.panel(columns), even_block(depth, Target.CHAIN_STEPS, 4)
    # A task reads its weights at every step, so there are few tasks.
    tasks = minimum(b.task_goal(cycles), b.threads)
    parts = select(samples < tasks * Target.LOWEST_TILE, clipped(floor(2 * step_cycles / Target.HANDOVER), 1, tasks), 1)
    unit_block = even_block(hidden, ceil_div(hidden, parts), panel)
    parts = ceil_div(hidden, unit_block)
    block = even_block(samples, minimum(ceil_div(samples, maximum(tasks // parts, 1)), Target.RECURRENT_SAMPLES))
    if (parts > 1) is not False:
        arguments.update({name: arguments[name] or b.temp((samples, hidden), matrix.dtype) for name in carried})
    shape = (1, 1, depth, columns)
    packed = gemm.pack_filter(
        b, weights.unchanging(matrix, None), matrix._replace(shape=shape), lambda _: matrix.reshape(*shape), panel
    )
    step_rows, sample_rows = (1, steps) if walk.time_axis else (samples, 1)
    rooms = [block * (round_up(size, table.lanes) | table.lanes) * table.itemsize for size in (hidden, hidden, gates)]
    b.emit(
        kernel, matrix.dtype, ceil_div(samples, block) * parts, cycles, rounds=select(parts > 1, rounds, 1),
        detail=(walk.kind + " {}x{}x{}", steps, samples, hidden),
        flops=2 * steps * samples * matrix.size, scratch=[8 * chain, 8 * block, 8 * block, *rooms], weights=packed,
        kind=list(GATES).index(walk.kind), steps=steps, samples=samples, hidden=hidden, block=block, panel=panel,
        unit_block=unit_block, chain=chain, first_row=walk.ends(over_time)[0] * step_rows, sample_rows=sample_rows,
        step_rows=-step_rows if walk.reverse else step_rows,
        fetch=(parts == 1) & (steps * samples * gates * table.itemsize > b.target.unfetched_bytes),
        **{name: each and moves.dense(b, each) for name, each in arguments.items()},
    )  # fmt: skip


class Recurrence(Op):
    """From the input's part of the gates, it gives each step's h and an LSTM's last cell.

    Its node also gives, for the gradient, the h before each step and the gates.
    """

    name = "recurrence"
    inputs = dict(gates=FLOAT, weight=FLOAT, bias=optional(FLOAT), h=optional(FLOAT), cell=optional(FLOAT))
    attributes = dict(
        kind=checks.one_of(*GATES), time_axis=partial(checks.integer, least=0, most=1), reverse=checks.flag
    )
    saved_outputs = 2

    def __call__(self, *inputs: Value | None, **walk: Any) -> Sequence[Value]:
        return self.node(*inputs, **walk)[: RESULTS[walk["kind"]]]

    def infer(
        self, gates: Value, weight: Value, bias: Value | None, h: Value | None, cell: Value | None, **attributes: Any
    ) -> Sequence[Value]:
        schema.check_rank("the gates", gates, 3)
        schema.check_rank("the weight", weight, 2, filled=True)
        walk, hidden = Walk(**attributes), weight.shape[1]
        (steps, samples), width, rows = walk.sizes(gates.shape), GATES[walk.kind] * hidden, gates.shape[:2]
        if symbolic.same(steps, 0) or (cell and walk.kind != "lstm"):
            raise ValueError("it takes at least one step, and only an LSTM has a cell")
        schema.check_shape("the weight", weight, (width, hidden))
        schema.check_shape("the gates", gates, (*rows, width))
        schema.check_shape("bias", bias, (width,))
        for state in h, cell:
            schema.check_shape("a state", state, (samples, hidden))
        shapes = (*rows, hidden), (samples, hidden), (*rows, hidden), (*rows, width + hidden)
        return [Value(shape, gates.dtype) for shape in shapes]

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value | None, d_cell: Value | None) -> Gradients:
        walk, (y, _, h_before, kept) = Walk(**node.attributes), node.outputs
        dy = dy or sums.zeros_like(y)
        dx, d_sums, *d_first = RECURRENCE_GRAD(dy, d_cell, node.inputs[1], h_before, kept, walk=walk)
        d_sums = dx if walk.kind == "lstm" else d_sums
        d_weight = product(swap_last_two(as_matrix(d_sums)), as_matrix(h_before))
        return [dx, d_weight, sums.sum_to(d_sums, d_sums.shape[2:]), *d_first]

    def lower(self, b: Lowering, node: Node, x: Buffer, weight: Buffer, *others: Buffer | None) -> list[Buffer | None]:
        outputs = [b.output(node.outputs[0]), *map(b.output_if_needed, node.outputs[1:])]
        arguments = dict(
            zip(("bias", "first_h", "first_cell", "y", "last_cell", "h_before", "kept"), [*others, *outputs])
        )
        walk, matrix = Walk(**node.attributes), weight.transpose(1, 0)
        _emit(b, self.name, walk, x.shape, matrix, x.shape[walk.time_axis], ["last_cell"], x=x, **arguments)
        return outputs

    def as_stored(self, node: Node) -> Node:
        return node._replace(outputs=node.outputs[: RESULTS[node.attributes["kind"]]])

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        states = all(rows for value, rows in zip(node.inputs[3:], batched[3:]) if value)
        return node.attributes["time_axis"] == 1 and batched[0] and not any(batched[1:3]) and states


class RecurrenceGrad(Op):
    """The gradients for the input's part of the gates, for a GRU's recurrent part, and for the first h and cell."""

    name = "recurrence_grad"

    def infer(self, dy: Value, d_cell: Value | None, weight: Value, *kept: Value, walk: Walk) -> Sequence[Value]:
        gates, state = (*dy.shape[:2], weight.shape[0]), (walk.sizes(dy.shape)[1], dy.shape[2])
        return [Value(shape, dy.dtype) for shape in (gates, gates, state, state)]

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Any) -> Gradients:
        raise no_second_derivative(node.attributes["walk"].kind)

    def lower(
        self, b: Lowering, node: Node, dy: Buffer, d_cell: Buffer | None, weight: Buffer, h_before: Buffer, kept: Buffer
    ) -> list[Buffer | None]:
        walk, dx = node.attributes["walk"], b.output(node.outputs[0])
        d_sums = b.output(node.outputs[1]) if walk.kind == "gru" else None
        outputs = [dx, d_sums, *map(b.output_if_needed, node.outputs[2:])]
        arguments = dict(zip(("dx", "d_sums", "d_first_h", "d_first_cell"), outputs))
        arguments.update(dy=dy, d_last_cell=d_cell, h_before=h_before, kept=kept)
        rounds = dy.shape[walk.time_axis] + 1
        _emit(b, self.name, walk, dy.shape, weight, rounds, ["d_first_h", "d_first_cell"], **arguments)
        return outputs


recurrence, RECURRENCE_GRAD = Recurrence(), RecurrenceGrad()


def recurrent_layer(
    x: Value, weight_ih: Value, weight_hh: Value, bias_ih: Value | None, bias_hh: Value | None,
    weight_hr: Value | None, h: Value | None, cell: Value | None, lengths: Value | None, kind: str, time_axis: int,
    reverse: bool,
) -> list[Value]:  # fmt: skip
    """Each step's h, the last h, and an LSTM's last cell. The shapes must have been checked."""
    ragged = lengths and _Lengths(lengths, x.shape, time_axis)
    walk = Walk(kind, time_axis, bool(reverse) and not ragged)
    (steps, samples), (first, last) = walk.sizes(x.shape), walk.ends(x.shape)
    if ragged:
        x = ragged.cleared(x, reverse)
    gates = product(arrange(x), swap_last_two(weight_ih), bias_ih)
    if weight_hr is not None:  # the steps carry the state from before its projection, which the weights take in
        if h is not None:
            shape = (samples, 1, gates.shape[2]) if time_axis else (1, samples, gates.shape[2])
            start = reshape(product(h, swap_last_two(weight_hh)), shape)
            gates, h = ew.add(gates, place([start], time_axis, [first], steps)), None
        weight_hh = product(weight_hh, weight_hr)
    if ragged and kind == "lstm":
        gates = ragged.holding_cell(gates)
    y, *last_cell = recurrence(gates, weight_hh, bias_hh, h, cell, **walk._asdict())
    y = y if weight_hr is None else product(y, swap_last_two(weight_hr))
    if ragged:
        return [ragged.cleared(y, reverse), ragged.at(y, ragged.last, (samples,)), *last_cell]
    return [y, reshape(view(y, time_axis, last, 1), (samples, y.shape[2])), *last_cell]


class _Lengths:
    """Sequences that end early. All steps run forwards, and what comes of the padding is dropped."""

    SHUT = 1e30  # a gate's input from which its sigmoid is exactly 0 or 1

    def __init__(self, lengths: Value, shape: Shape, time_axis: int) -> None:
        self.time_axis, self.steps, self.samples = time_axis, shape[time_axis], shape[1 - time_axis]
        rule, along = "lengths must be from 1 to the {size} steps, got {next}", resized((1, 1), time_axis, self.steps)
        last = indexing.check_indices(ew.subtract(lengths, 1), None, self.steps, current().culprit("recurrence"), rule)
        self.last = reshape(last, resized((1, 1), 1 - time_axis, self.samples))
        self.times = reshape(indexing.places(self.steps), along)
        self.counts = reshape(ew.less_equal(self.times, self.last), (*shape[:2], 1))

    def at(self, x: Value, times: Value, shape: Shape) -> Value:
        """Each sample's rows at these times."""
        samples = reshape(indexing.places(self.samples), self.last.shape)
        first, second = (samples, times) if self.time_axis else (times, samples)
        return indexing.gather(x, 0, 2, reshape(ew.add(ew.multiply(first, x.shape[1]), second), shape))

    def cleared(self, x: Value, reverse: bool) -> Value:
        """With zeros for the padding, and each sequence reversed within its length if that is asked for."""
        if reverse:
            times = ew.where(reshape(self.counts, x.shape[:2]), ew.subtract(self.last, self.times), self.times)
            x = self.at(x, times, x.shape[:2])
        return ew.where(self.counts, x, 0)

    def holding_cell(self, gates: Value) -> Value:
        """Over the padding the input gate is shut, and the forget gate open."""
        hidden = gates.shape[2] // 4
        held = [sums.filled((hidden,), each, gates.dtype) for each in (-self.SHUT, self.SHUT, 0, 0)]
        return ew.where(self.counts, gates, concatenate(*held, axis=0))
