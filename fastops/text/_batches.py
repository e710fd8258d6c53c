"""Tokens to ragged batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain

import numpy as np

from fastops._support import migrations
from fastops.text._tokenizer import Tokens

Batch = tuple[np.ndarray, ...]  # ids, offsets and type ids; and perhaps each text's tokens that are not pooled
Padding = migrations.Dropped  # 85bf80b's pickles of text predictors name it

MOST_ROWS = 1536  # enough to repay reading the weights, while the values between layers stay in the cache


def joined(texts: Sequence[Tokens], prompted: int = 0) -> Batch:
    offsets = np.array([0, *accumulate(len(text.ids) for text in texts)], np.int64)
    ids = np.fromiter(chain.from_iterable(text.ids for text in texts), np.int64, offsets[-1])
    types = np.fromiter(chain.from_iterable(text.types for text in texts), np.int64, offsets[-1])
    return (ids, offsets, types, np.full(len(texts), prompted)) if prompted else (ids, offsets, types)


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
