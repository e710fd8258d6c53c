"""Tokens to ragged batches. Each size of batch needs a plan, so a last sequence may fill the rows up to one of few."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain

import numpy as np

from fastops.text._tokenizer import Tokens

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # ids, offsets and type ids

MOST_ROWS = 1536  # enough to repay reading the weights, while the values between layers stay in the cache
SIZES_PER_DOUBLING, WIDEST_STEP = 16, 64  # so a filler is 2% of the rows on average
FIRST_SIZES_PER_DOUBLING, FIRST_WIDEST_STEP = 2, 32
PLAN_ROWS = 128  # planning a small model takes as long as running it on so many rows
ROUNDED_PLAN_ROWS, ROUNDED_FIRST_STEP = 512, 32  # in a lower precision a row costs less, and a plan does not
FEWEST_SEQUENCES = 32


def joined(texts: Sequence[Tokens]) -> Batch:
    offsets = np.array([0, *accumulate(len(text.ids) for text in texts)], np.int64)
    ids = np.fromiter(chain.from_iterable(text.ids for text in texts), np.int64, offsets[-1])
    return ids, offsets, np.fromiter(chain.from_iterable(text.types for text in texts), np.int64, offsets[-1])


def groups(texts: Iterable[Tokens]) -> Iterator[list[Tokens]]:
    """In their order: without padding, sorting would gain nothing."""
    group, rows = list[Tokens](), 0
    for text in texts:
        if group and rows + len(text.ids) > MOST_ROWS:
            yield group
            group, rows = [], 0
        group.append(text)
        rows += len(text.ids)
    if group:
        yield group


def rows_in(texts: Iterable[Tokens]) -> int:
    return sum(len(text.ids) for text in texts)


def _blank(length: int) -> Tokens:
    return Tokens([0] * length, [0] * length)


def filler(rows: int, longest: int, sizes: int = SIZES_PER_DOUBLING, widest: int = WIDEST_STEP) -> Tokens:
    """Up to one of so many `sizes` between two powers of two. The model must take sequences as long as `longest`."""
    return _blank(-rows % max(min((1 << rows.bit_length()) // (2 * sizes), widest, longest), 1))


class Padding:
    """A server's. It begins with very few sizes, and adds one once the lack of it has cost as much as its plan will."""

    def __init__(self, longest: int, rounds: bool = False) -> None:
        self._longest, self._rounds, self._wasted = longest, rounds, Counter[int]()

    def __call__(self, texts: list[Tokens]) -> Batch:
        rows = rows_in(texts)
        close = filler(rows, self._longest)
        first, plan_rows = filler(rows, self._longest, FIRST_SIZES_PER_DOUBLING, FIRST_WIDEST_STEP), PLAN_ROWS
        if self._rounds:  # half a step, and then whole ones
            step = min(ROUNDED_FIRST_STEP // (2 if 2 * rows <= ROUNDED_FIRST_STEP else 1), self._longest)
            first, plan_rows = _blank(-rows % step), ROUNDED_PLAN_ROWS
        size = rows + len(close.ids)
        self._wasted[size] += len(first.ids) - len(close.ids)
        # Empty sequences, which cost next to nothing, round the number of texts up too.
        empty = [Tokens([], [])] * (max(1 << len(texts).bit_length(), FEWEST_SEQUENCES) - len(texts) - 1)
        return joined([*texts, first if 0 < self._wasted[size] < plan_rows else close, *empty])
