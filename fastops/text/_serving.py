"""Runs a frozen model on any number of texts, a ragged batch at a time."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import nullcontext
from typing import Any

import numpy as np

import fastops as fo
from fastops._support import machine, migrations
from fastops.inference import Predictor
from fastops.text._batches import groups, joined
from fastops.text._model import TextModel
from fastops.text._tokenizer import Prompt, Tokens, is_one

# Tokenising takes about a fiftieth of a small model's work, so from here on it repays a thread of its own.
FEWEST_THREADS_TO_SPARE, FEWEST_TEXTS_AHEAD = 8, 256


class TextPredictor:
    """What `text.freeze` gives. Many threads may call it at once, and it pickles."""

    _tags, _pools_prompt = False, True  # it gives logits for each token; and pooling takes in a prompt's tokens
    _kept: int | None = None  # of a vector's elements, by default

    def __init__(self, model: TextModel, predict: Predictor) -> None:
        self.labels = model.labels
        self._predict, self._tokenizer = predict, model._tokenizer
        self._width, self._dtype = model._width(), model.dtype
        self._tags, self._pools_prompt = model.design.task != "texts", model.design.pools_prompt
        self._kept = None if self.labels else model._checkpoint.model_settings().get("truncate_dim")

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

    def __call__(
        self, texts: Any, *, prompt: str | None = None, prompt_name: str | None = None, truncate_dim: int | None = None,
        progress: bool = False,
    ) -> Any:  # fmt: skip
        """A row for each text or pair, in their order; or for one string or a classifier's pair, just its row.

        A checkpoint that tags tokens or finds answers gives a list of what `tokens` does.
        """
        width, is_single = self._kept_width(truncate_dim), is_one(texts, bool(self.labels))
        if self._tags:
            found = self.tokens(texts, prompt=prompt, prompt_name=prompt_name, progress=progress)
            return found if is_single else [*found]
        chosen = self._tokenizer.prompt(prompt, prompt_name)
        if is_single:
            return self._run(self._tokenizer.each([texts], prompt=chosen), 1, chosen, width)[0]
        count, threads = _count(texts), fo.get_num_threads()
        is_ahead = threads >= FEWEST_THREADS_TO_SPARE and (count is None or count >= FEWEST_TEXTS_AHEAD)
        with machine.limited_to(threads - 1) if is_ahead else nullcontext():
            return self._run(
                _shown(self._tokenizer.each(texts, is_ahead, chosen), count, progress), count, chosen, width
            )

    def tokens(
        self, texts: Any, *, prompt: str | None = None, prompt_name: str | None = None, progress: bool = False
    ) -> Any:
        """Yields (values, spans) for each text or pair; or for one string or a classifier's pair, gives just that.

        Both have a row for each token. `values` are the last layer's vectors, or the logits of a checkpoint that tags
        tokens or finds answers. `spans` are their (start, end) in their text, and (0, 0) for special tokens.
        """
        chosen, is_single = self._tokenizer.prompt(prompt, prompt_name), is_one(texts, bool(self.labels))
        tokens = self._tokenizer.each(texts := [texts] if is_single else texts, prompt=chosen, spans=True)
        found = self._rows(_shown(tokens, _count(texts), progress))
        return next(found) if is_single else found

    def _rows(self, tokens: Iterable[Tokens]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in groups(tokens):
            rows = self._predict(*(arrays := joined(batch)), tokens=True)
            for text, values in zip(batch, np.split(rows, arrays[1][1:-1])):
                yield values.copy(), np.array(text.spans, np.int64).reshape(-1, 2)

    def _kept_width(self, given: Any) -> int:
        if given is None:
            return min(self._kept or self._width, self._width)
        if isinstance(given, bool) or not isinstance(given, (int, np.integer)):
            raise TypeError(f"truncate_dim must be an integer, got {given!r}")
        if given < 1 or self.labels:
            raise ValueError(f"truncate_dim must be positive, and is for vectors, not logits; got {given}")
        return min(int(given), self._width)

    def _run(self, tokens: Iterable[Tokens], count: int | None, prompt: Prompt, width: int) -> np.ndarray:
        results, done = np.empty((count or 0, width), self._dtype), 0
        for batch in groups(tokens):
            if done + len(batch) > len(results):  # in place, so that it is never there twice
                results.resize((done + done // 4 + len(batch), width), refcheck=False)
            arrays = joined(batch, 0 if self._pools_prompt else prompt.tokens)
            results[done : done + len(batch)] = self._predict(*arrays, lean=True)[:, :width]
            done += len(batch)
        results.resize((done, width), refcheck=False)
        return results


def _count(texts: Any) -> int | None:
    return len(texts) if isinstance(texts, Sized) else None


def _shown(tokens: Iterable[Tokens], count: int | None, progress: bool) -> Iterable[Tokens]:
    if not progress:
        return tokens
    from tqdm.auto import tqdm

    return tqdm(tokens, total=count, unit=" texts")
