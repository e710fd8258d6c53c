"""Decides which products take a lower precision, and lowers the rounding of their operands."""

from math import prod
from typing import NamedTuple

import numpy as np

from fastops._plan import moves
from fastops._plan.arena import LINE
from fastops._plan.buffer import SAMPLE_SCALE, Buffer
from fastops._plan.builder import Builder
from fastops._plan.forms import BFLOAT16_WORD, INT8_WORD, INT16_WORD, WORDS
from fastops._plan.pipeline import dimensions
from fastops._plan.stored import GROUP_STEPS
from fastops._plan.target import Target
from fastops._support import symbolic
from fastops._support.arrays import FLOAT32, Shape
from fastops._support.symbolic import ceil_div, even_block, maximum, minimum, round_up, select

DEEPEST_INT8_SUM = 1 << 17  # steps; a sum, less its zero point's share, then fits int32


class Quantisation(NamedTuple):
    """Permits a product and its gradients to round their operands. It also holds the sizes of the weights."""

    precision: str
    channels: int
    columns: int
    taps: int = 1
    has_winograd: bool = False  # in float32 it could take Winograd's form
    inputs_per_output: int = 1  # pixels, by the stride

    def word(self, b: Builder, unchanging: bool) -> np.dtype | None:
        """What the operands are best rounded to, if anything. Weights that change are rounded in every run."""
        word, depth = WORDS[self.precision], self.taps * self.channels
        if word not in b.forms or self.channels < Target.FEWEST_QUANTISED_CHANNELS:
            return None
        if self.taps * self.columns < Target.FEWEST_USES * self.inputs_per_output:
            return None
        fourfold = word == INT8_WORD and b.table(word).group_words == 1
        if self.has_winograd and not fourfold:
            repays = min(self.channels, self.columns) >= Target.FEWEST_INT16_CHANNELS
            return INT16_WORD if word == INT8_WORD and INT16_WORD in b.forms and unchanging and repays else None
        if word == INT8_WORD and not (
            unchanging and self.taps * round_up(self.channels, GROUP_STEPS) <= DEEPEST_INT8_SUM
        ):
            return None
        if not unchanging:
            side, area = Target.SMALLEST_REQUANTISED
        else:
            side, area = Target.SMALLEST_FOURFOLD if fourfold else Target.SMALLEST_TWOFOLD
        weights = depth * self.columns * min(self.taps, Target.COUNTED_TAPS)
        return word if min(depth, self.columns) >= side and weights >= area else None


def int8_words(channels: int) -> int:
    return round_up(channels, GROUP_STEPS) // 4


def _spaced(words: int) -> int:
    """The pitch of rows so long, at which a strip of them does not crowd into a few sets of L1."""
    return words + LINE // 4 * (4 * words % (Target.WAY_BYTES // 4) == 0)


def in_vectors(b: Builder, factors: np.ndarray) -> Buffer:
    return b.fixed(np.pad(factors, (0, -len(factors) % (LINE // factors.itemsize))))


def quantised(b: Builder, x: Buffer, balance: np.ndarray | None = None) -> tuple[Buffer, Buffer]:
    """The words of (rows, channels), or of (images, channels, height, width), and each row's or image's scale.

    The channels are first multiplied by the `balance`.
    """
    if ((key := (symbolic.key(x), id(balance))), INT8_WORD) in b.quantised:
        return b.quantised[key, INT8_WORD], b.quantised[key, SAMPLE_SCALE]
    (count, channels, *sides), order = x.shape, (0, *range(2, len(x.shape)), 1)
    pixels, words = prod(sides), int8_words(channels)
    if not x.slice(0, 0, 1).is_dense(order):
        x = moves.dense(b, x, order)
    y = b.temp((count, words if sides else _spaced(words), *sides), INT8_WORD, order).slice(1, 0, words)
    scales = b.temp((count,), SAMPLE_SCALE)
    cycles = x.size / b.table(x.dtype).lanes * Target.QUANTISE_CYCLES + count * Target.ROW_CYCLES
    # A range is exact however it is cut, so this may follow the threads.
    parts = minimum(ceil_div(minimum(b.task_goal(cycles), b.threads), maximum(count, 1)), pixels)
    block = select(parts > 1, 1, b.block(count, cycles))
    samples = dict(
        x=x, count=count, x_sample=x.strides[0], pixels=pixels, channels=channels, sample_block=block, parts=parts,
        detail=dimensions(*x.shape), balance=None if balance is None else in_vectors(b, balance),
    )  # fmt: skip
    tasks = ceil_div(count, block) * parts
    for has_parts in b.cases(parts > 1):
        ranges = b.temp((count, parts, 2), FLOAT32) if has_parts else None
        if has_parts:
            b.emit("sample_ranges", INT8_WORD, tasks, cycles / 2, ranges=ranges, **samples)
        b.emit(
            "quantise", INT8_WORD, tasks, cycles, y=y, y_sample=y.strides[0], scales=scales, ranges=ranges, **samples
        )
    b.quantised[key, INT8_WORD], b.quantised[key, SAMPLE_SCALE] = y, scales
    return y, scales


def in_pairs(b: Builder, x: Buffer, axis: int, order: Shape | None = None) -> Buffer:
    """x as bfloat16, with each two neighbours along `axis` in one word. That is its slowest axis or its fastest.

    The result is dense in `order`. Without one, x is a matrix, and keeps its own.
    """
    if (key := symbolic.key((x, axis, order))) in b.quantised:
        return b.quantised[key]
    is_matrix = order is None
    order = order or ((1, 0) if x.strides[0] == 1 != x.strides[1] else (0, 1))
    if not is_matrix or x.strides[order[1]] != 1:
        x = moves.dense(b, x, order)
    down, shape = axis == order[0], [ceil_div(size, 2) if at == axis else size for at, size in enumerate(x.shape)]
    room = [_spaced(size) if is_matrix and at == order[1] else size for at, size in enumerate(shape)]
    y = b.quantised[key] = b.temp(tuple(room), BFLOAT16_WORD, order).slice(order[-1], 0, shape[order[-1]])
    if y.size:
        source, words = (each.transpose(*order) for each in (x, y))
        source, words = (
            each.reshape(*((each.shape[0], prod(each.shape[1:])) if down else (prod(each.shape[:-1]), each.shape[-1])))
            for each in (source, words)
        )
        _round_matrix(b, source, words, down)
    return y


def _round_matrix(b: Builder, x: Buffer, y: Buffer, down: bool) -> None:
    (rows, columns), cycles = y.shape, x.size / b.table(x.dtype).lanes * Target.PASS_CYCLES
    row_block = b.block(rows, cycles)
    column_parts = ceil_div(b.task_goal(cycles), ceil_div(rows, row_block))
    column_block = even_block(columns, ceil_div(columns, column_parts), Target.FLAT_BLOCK)
    b.emit(
        "round_pairs", y.dtype, ceil_div(rows, row_block) * ceil_div(columns, column_block), cycles,
        detail=dimensions(*x.shape), x=x, y=y, rows=x.shape[0], columns=x.shape[1], x_row=x.strides[0],
        y_row=y.strides[0], down=down, row_block=row_block, column_block=column_block,
    )  # fmt: skip
