"""Lowers attention and its gradient."""

from itertools import compress
from typing import Any, NamedTuple

from fastops._plan import gemm, moves
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder
from fastops._plan.target import Target
from fastops._support.arrays import Shape
from fastops._support.symbolic import ceil_div, even_block, maximum, minimum, round_up

QUERY_BLOCK, KEY_BLOCK = 64, 96  # as in fastops/kernels/attention.h
WHOLE_HEADS, QUERY_BLOCKS, KEY_BLOCKS = range(3)  # as in fastops/kernels/attention.c
FORWARD_PRODUCTS, BACKWARD_PRODUCTS, TWO_PASS_PRODUCTS = 2, 5, 7  # for each block of scores


class Operands(NamedTuple):
    """q, k and v are (sequences, heads, rows, features). With `offsets`, all sequences lie in the first."""

    q: Buffer
    k: Buffer
    v: Buffer
    mask: Buffer | None
    offsets: Buffer | None
    key: Buffer | None
    rate: Buffer | None
    reach: int = 0  # unless it is 0, a query sees only the keys that are nearer than this
    is_relative: bool = False  # the mask is (1, heads, 1, distances)

    @property
    def sequences(self) -> int:
        return self.offsets.size - 1 if self.offsets else self.q.shape[0]

    @property
    def scores(self) -> Shape:
        return (*self.q.shape[:3], self.k.shape[2])

    @property
    def is_empty(self) -> bool:
        return not (self.q.size and self.v.size and self.sequences)


def order_like(x: Buffer) -> Shape:
    """A memory order with the features last, so that heads split off a projection join again without a copy."""
    return (*(axis for axis in x.order if axis != 3), 3)


def forward(
    b: Builder, x: Operands, y: Buffer, largest: Buffer | None, inverse: Buffer | None, is_served: bool, **settings: Any
) -> None:
    if x.is_empty:
        moves.combine(b, None, y)
        return
    x, arguments = _with_contiguous_features(b, x), dict(settings, y=y, **_strides(y=y))
    # The kernel for one query adds in another order, and only a predictor's bits may differ from those of training.
    if (
        is_served
        and not (largest or x.offsets or x.key or x.reach or x.is_relative or settings["causal"])
        and x.q.shape[2] == 1
    ):
        _single_queries(b, x, **arguments)
    else:
        _emit(b, "attention", x, QUERY_BLOCKS, FORWARD_PRODUCTS, largest=largest, inverse=inverse, **arguments)


def _single_queries(b: Builder, x: Operands, /, **arguments: Any) -> None:
    (sequences, heads, _, keys), depth, width, table = x.scores, x.q.shape[3], x.v.shape[3], b.table(x.q.dtype)
    each_key = ceil_div(depth + width, table.lanes) * Target.PASS_CYCLES / 2 + Target.COSTLY_CYCLES / table.lanes
    cycles = sequences * heads * (keys * each_key + Target.HEAD_CYCLES)
    block = b.block(sequences * heads, cycles)
    b.emit(
        "attention_row", x.q.dtype, ceil_div(sequences * heads, block), cycles,
        detail=("{}x{} of 1x{}x{}" + " +mask" * bool(x.mask), sequences, heads, keys, depth),
        flops=2 * sequences * heads * keys * (depth + width), scratch=[(keys + table.lanes + 4) * table.itemsize],
        head_block=block, **_operands(x), **arguments,
    )  # fmt: skip


def backward(b: Builder, x: Operands, gradients: dict[str, Buffer], **arguments: Any) -> None:
    """`gradients` are some of dq, dk, dv and d_mask."""
    if x.is_empty:
        for gradient in gradients.values():
            moves.combine(b, None, gradient)
        return
    x, heads = _with_contiguous_features(b, x), x.sequences * x.q.shape[1]
    strided = {name: each for name, each in gradients.items() if name != "d_mask"}
    arguments.update(_strides(y=arguments["y"], **strided))
    arguments.update(mask_rows=gradients["d_mask"].shape[2] if "d_mask" in gradients else 0)
    # Both forms give the same bits, so the choice may follow the threads.
    idle = round_up(heads, b.threads) * BACKWARD_PRODUCTS > heads * TWO_PASS_PRODUCTS
    if sums_distances := x.is_relative and "d_mask" in gradients:  # to which every block of a head adds
        moves.combine(b, None, gradients["d_mask"])
    for takes_two_passes in b.cases(idle & (x.q.shape[2] > QUERY_BLOCK) & (not sums_distances)):
        if not takes_two_passes:
            _emit(b, "attention_grad", x, WHOLE_HEADS, BACKWARD_PRODUCTS, part=WHOLE_HEADS, **gradients, **arguments)
            continue
        if dq := gradients.get("dq"):
            _emit(b, "attention_grad", x, QUERY_BLOCKS, 3, part=QUERY_BLOCKS, dq=dq, **arguments)
        if others := {name: each for name, each in gradients.items() if name != "dq"}:
            _emit(b, "attention_grad", x, KEY_BLOCKS, 4, part=KEY_BLOCKS, **others, **arguments)


def dropout_factors(b: Builder, key: Buffer, rate: Buffer, y: Buffer) -> None:
    sequences, heads, queries, keys = y.shape
    cycles = y.size / b.table(y.dtype).lanes * (Target.RANDOM_CYCLES + Target.TRANSPOSE_CYCLES)
    block = b.block(sequences * queries, cycles, QUERY_BLOCK)
    b.emit(
        "attention_dropout", y.dtype, ceil_div(sequences * queries, block) if y.size else 0, cycles,
        detail=("{}", y.size), scratch=[QUERY_BLOCK * KEY_BLOCK * y.dtype.itemsize], key=key, rate=rate, y=y,
        sequences=sequences, heads=heads, queries=queries, keys=keys, row_block=block, head_block=heads,
    )  # fmt: skip


def _with_contiguous_features(b: Builder, x: Operands) -> Operands:
    q, k, v = (each if 1 in (each.strides[3], each.shape[3]) else moves.dense(b, each) for each in x[:3])
    return x._replace(q=q, k=k, v=v)


def _strides(**buffers: Buffer) -> dict[str, int]:
    return {f"{name}_strides{axis}": x.strides[axis] for name, x in buffers.items() for axis in range(3)}


def _operands(x: Operands) -> dict[str, Any]:
    """Their part of the kernels' `attending`."""
    sizes = zip(("sequences", "heads", "queries", "keys"), (x.sequences, *x.scores[1:]))
    found = dict(sizes, depth=x.q.shape[3], width=x.v.shape[3], **x._asdict(), **_strides(q=x.q, k=x.k, v=x.v))
    if found.pop("is_relative") and x.mask:
        found.update(distances=x.mask.shape[3], mask_strides1=x.mask.strides[1], mask_strides3=x.mask.strides[3])
    elif x.mask:
        mask = x.mask.broadcast_to(x.scores)
        found.update(_strides(mask=mask), mask_strides3=mask.strides[3])
    return found


def _emit(b: Builder, kernel: str, x: Operands, pieces: int, products: int, /, **arguments: Any) -> None:
    """Tasks are made of `pieces`. A ragged batch's sequences are taken to be equally long."""
    (_, heads, queries, keys), depth, width = x.scores, x.q.shape[3], x.v.shape[3]
    table, sequences = b.table(x.q.dtype), x.sequences
    length, seen = (ceil_div(queries, sequences),) * 2 if x.offsets else (queries, keys)
    own, seen = seen if pieces == KEY_BLOCKS else length, minimum(seen, 2 * x.reach + QUERY_BLOCK) if x.reach else seen
    share = sequences * heads / (1 + arguments["causal"])
    softmax = seen * ceil_div(length, table.lanes) * Target.COSTLY_CYCLES
    cycles = share * (products * (gemm.tile_cycles(table, seen, length, depth) + Target.HEAD_CYCLES) + softmax)

    # Rows are cut first: a row's heads lie side by side in a projection.
    rows = queries if x.offsets else sequences * own
    unit = minimum(own, {WHOLE_HEADS: own, QUERY_BLOCKS: QUERY_BLOCK, KEY_BLOCKS: KEY_BLOCK}[pieces])
    goal = b.task_goal(cycles) * (Target.UNEVEN_TASKS if x.offsets or arguments["causal"] else 1)
    # One sequence may have nearly all of a ragged batch's work, so its heads are always shared out.
    head_parts = minimum(minimum(goal, b.threads), heads) if x.offsets else 1
    row_block = even_block(rows, ceil_div(rows * head_parts, goal), unit)
    head_block = even_block(heads, ceil_div(heads, maximum(head_parts, ceil_div(goal, ceil_div(rows, row_block)))))

    panel, features = table.panel(QUERY_BLOCK), maximum(depth, width)
    room, scores = KEY_BLOCK * round_up(features, panel) * table.itemsize, KEY_BLOCK * QUERY_BLOCK * table.itemsize
    further = [room] if kernel == "attention" else [room] * 4 + [scores]
    size = ("{} rows", queries) if x.offsets else ("{}x{}", queries, keys)
    notes = "".join(
        compress([" causal", " local", " +mask", " +dropout"], [arguments["causal"], x.reach, x.mask, x.key])
    )
    b.emit(
        kernel, x.q.dtype, ceil_div(rows, row_block) * ceil_div(heads, head_block), cycles,
        detail=("{}x{} of " + size[0] + "x{}" + notes, sequences, heads, *size[1:], depth),
        flops=share * products * length * seen * (depth + width),
        scratch=[8 * (3 * KEY_BLOCK + features), room, scores, *further],
        panel=panel, row_block=row_block, head_block=head_block, **_operands(x), **arguments,
    )  # fmt: skip
