"""Runs a frozen model on any number of texts, a ragged batch at a time."""

from collections.abc import Iterable, Iterator, Sized

import numpy as np

import fastops as fo
from fastops.text._model import TextModel
from fastops.text._tokenizer import Text, Tokens

BATCH_ROWS = 1024  # tokens: enough to repay reading the weights, while the values between layers stay in the cache
FEWEST_SEQUENCES = 32  # that a plan has room for


class TextPredictor:
    """What `text.freeze` gives. Many threads may call it at once, and it pickles."""

    def __init__(self, model: TextModel) -> None:
        self.labels, self.max_length = model.labels, model.max_length
        self._predict, self._tokenizer = fo.freeze(model), model._tokenizer
        self._width, self._dtype = len(self.labels) or model.design.width, model.dtype

    def __call__(self, texts: Iterable[Text], *, progress: bool = False) -> np.ndarray:
        """A row for each text or pair, in their order; or for one string, just its vector or logits."""
        if isinstance(texts, str):
            return self([texts])[0]
        tokens, count = self._tokenizer.each(texts), len(texts) if isinstance(texts, Sized) else None
        if progress:
            from tqdm.auto import tqdm

            tokens = tqdm(tokens, total=count, unit=" texts")
        results, done = np.empty((count or 0, self._width), self._dtype), 0
        for batch in _batches(tokens):
            if done + len(batch) > len(results):  # in place, so that it is never there twice
                results.resize((done + done // 4 + len(batch), self._width), refcheck=False)
            results[done : done + len(batch)] = self._run(batch)
            done += len(batch)
        results.resize((done, self._width), refcheck=False)
        return results

    def _run(self, batch: list[Tokens]) -> np.ndarray:
        """Empty sequences, which cost next to nothing, round the number of texts up as the filler does the rows."""
        room = max(1 << len(batch).bit_length(), FEWEST_SEQUENCES) - 1
        return self._predict(*self._tokenizer.batch(batch + [Tokens([], [])] * (room - len(batch)), True))[: len(batch)]


def _batches(texts: Iterable[Tokens]) -> Iterator[list[Tokens]]:
    batch, rows = list[Tokens](), 0
    for text in texts:
        if batch and rows + len(text.ids) > BATCH_ROWS:
            yield batch
            batch, rows = [], 0
        batch.append(text)
        rows += len(text.ids)
    if batch:
        yield batch
