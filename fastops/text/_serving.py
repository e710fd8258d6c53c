"""Runs a frozen model on any number of texts, a ragged batch at a time."""

from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np

import fastops as fo
from fastops._support import machine, migrations
from fastops.inference import Predictor
from fastops.text._batches import groups, joined
from fastops.text._model import TextModel
from fastops.text._tokenizer import Tokens, is_one

# Tokenising takes about a fiftieth of a small model's work, so from here on it repays a thread of its own.
FEWEST_THREADS_TO_SPARE, FEWEST_TEXTS_AHEAD = 8, 256


class TextPredictor:
    """What `text.freeze` gives. Many threads may call it at once, and it pickles."""

    def __init__(self, model: TextModel, predict: Predictor) -> None:
        self.labels = model.labels
        self._predict, self._tokenizer = predict, model._tokenizer
        self._width, self._dtype = len(self.labels) or model.design.width, model.dtype

    @property
    def max_length(self) -> int:
        """The tokens, special ones included, to which a text or a pair is cut. It may be assigned."""
        return self._tokenizer.max_length

    @max_length.setter
    def max_length(self, tokens: int) -> None:
        self._tokenizer = self._tokenizer.cutting_at(tokens)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("labels", "max_length") and not name.startswith("_"):
            raise AttributeError(f"a TextPredictor has no setting {name!r}; max_length is its only one")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.text_predictor(state))

    @property
    def pipeline(self) -> Sequence[object]:
        """The primitives of the last batch."""
        return self._predict.pipeline

    def __call__(self, texts: Any, *, progress: bool = False) -> np.ndarray:
        """A row for each text or pair, in their order; or for one string or a classifier's pair, just its row."""
        if is_one(texts, bool(self.labels)):
            return self([texts])[0]
        count = len(texts) if isinstance(texts, Sized) else None
        threads = fo.get_num_threads()
        if threads < FEWEST_THREADS_TO_SPARE or (count is not None and count < FEWEST_TEXTS_AHEAD):
            return self._run(self._tokenizer.each(texts), count, progress)
        with machine.limited_to(threads - 1):
            return self._run(self._tokenizer.each(texts, ahead=True), count, progress)

    def _run(self, tokens: Iterable[Tokens], count: int | None, progress: bool) -> np.ndarray:
        if progress:
            from tqdm.auto import tqdm

            tokens = tqdm(tokens, total=count, unit=" texts")
        results, done = np.empty((count or 0, self._width), self._dtype), 0
        for batch in groups(tokens):
            if done + len(batch) > len(results):  # in place, so that it is never there twice
                results.resize((done + done // 4 + len(batch), self._width), refcheck=False)
            results[done : done + len(batch)] = self._predict(*joined(batch), lean=True)
            done += len(batch)
        results.resize((done, self._width), refcheck=False)
        return results
