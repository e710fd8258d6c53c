"""Texts to tokens.

Truncating and joining a pair are done here, because tokenizers 0.23 also makes every combination of the pieces that it
cuts off: 4 GB for two texts of 100 kB.
"""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastops.text import _vocabulary
from fastops.text._checkpoint import Checkpoint, blaming
from fastops.text._spans import Aligner, Span

try:
    import tokenizers
except ImportError as error:
    raise ImportError("fastops.text needs the extra 'text': in a checkout, run pip install '.[text]'") from error

Text = str | Sequence[str]  # one, or a pair
Cut = TypeVar("Cut", str, list[Any])

CHARACTERS_PER_TOKEN = 8  # so much of a long text is read at first, which is nearly always enough
LONGEST_WORD = 128  # in tokens; cutting a text changes only those of its last word
PAIR_CHARACTERS = 1 << 16  # of two long texts, the longer keeps one token more; up to here they are counted exactly
CHUNK_CHARACTERS, CHUNKS_AHEAD = 4096, 3  # together somewhat more than a batch
LONG_RUN = 256  # characters; WordPiece makes one unknown token of a word of more than 100


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    spans: list[Span] | None = None  # each token's characters in its text, if they were asked for


class Prompt(NamedTuple):
    text: str = ""
    tokens: int = 0  # that it has in a text, with the special ones before it


NO_PROMPT = Prompt()


class Tokenizer:
    """It never changes, and many threads may use it."""

    def __init__(self, checkpoint: Checkpoint, refuses: bool = False) -> None:
        self._checkpoint, design = checkpoint, checkpoint.design
        with blaming("its tokenizer"):
            spec, has_types, self._cuts_left, length = _vocabulary.describe(checkpoint, refuses)
            try:
                made: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            except Exception as error:  # 0.23 raises just that
                raise ValueError(error) from None
            self._library = made.compile() if hasattr(made, "compile") else made
            self._room = design.positions - (design.padding_id + 1 if design.positions_follow_padding else 0)
            length = checkpoint.sentence_settings().get("max_seq_length") or length or self._room
            self.max_length = int(min(length, self._room))
            self._frames = {count: self._frame(count, typed=has_types and design.types > 1) for count in (1, 2)}
            self._added = [token["content"].lower() for token in spec["added_tokens"]]
            self._aligner = Aligner(spec, self._library.id_to_token, self._ids)
            self._has_word_pieces = "max_input_chars_per_word" in spec["model"]
            settings = checkpoint.model_settings()
            # sentence-transformers gives every model these two.
            self._prompts = {"query": "", "document": "", **(settings.get("prompts") or {})}
            self._default_prompt = settings.get("default_prompt_name") or None

    def cutting_at(self, tokens: int) -> Tokenizer:
        least = sum(len(each.ids) for each in self._frames[2][0])
        if isinstance(tokens, bool) or not isinstance(tokens, (int, np.integer)):
            raise TypeError(f"max_length must be an integer, got {tokens!r}")
        if not least <= tokens <= self._room:
            raise ValueError(f"max_length must be from {least} to the model's {self._room} positions, got {tokens}")
        other = object.__new__(Tokenizer)
        vars(other).update(vars(self), max_length=int(tokens))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._checkpoint,), {"max_length": self.max_length}

    def __deepcopy__(self, _: object) -> Tokenizer:
        return self

    def prompt(self, text: str | None, name: str | None) -> Prompt:
        """As sentence-transformers chooses it: the text, or else the named one, or else the checkpoint's default."""
        if text is None:
            name = self._default_prompt if name is None else name
            if name is not None and name not in self._prompts:
                raise ValueError(f"prompt_name {name!r} is none of the checkpoint's, which has {[*self._prompts]}")
            text = self._prompts.get(name)
        if not isinstance(text := "" if text is None else text, str):
            raise TypeError(f"prompt must be a string, got {text!r:.80}")
        specials, _ = self._frames[1]
        return Prompt(text, len(specials[0].ids + self._ids(_checked(0, text)[0]))) if text else NO_PROMPT

    def each(
        self, texts: Iterable[Text], ahead: bool = False, prompt: Prompt = NO_PROMPT, spans: bool = False
    ) -> Iterator[Tokens]:
        """With `ahead`, another thread works on later texts whenever the caller lets go of the GIL."""
        if isinstance(texts, (bytes, Mapping, Set)) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
            raise TypeError(f"texts must be a list of strings, or of pairs of strings; got {type(texts).__name__}")
        checked = (_checked(index, text) for index, text in enumerate(texts))
        tokens = partial(self._tokens, prompt=prompt.text, with_spans=spans)
        return self._each_ahead(checked, tokens) if ahead else map(tokens, checked)

    def _each_ahead(
        self, texts: Iterable[Sequence[str]], tokens: Callable[[Sequence[str]], Tokens]
    ) -> Iterator[Tokens]:
        """Only the caller's thread takes from `texts`, which may be a database's cursor."""
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as helper:
            waiting: deque[Any] = deque()
            for chunk in _chunks(texts):
                waiting.append(helper.submit(lambda texts: [*map(tokens, texts)], chunk))
                if len(waiting) > CHUNKS_AHEAD:
                    yield from waiting.popleft().result()
            for future in waiting:
                yield from future.result()

    def _frame(self, count: int, typed: bool) -> tuple[list[Tokens], list[int]]:
        """The special tokens before, between and after so many texts, and each text's type, from an example."""
        own, example = self._ids("a"), self._example(count)
        ids, types = example.ids, [kind * typed for kind in example.type_ids]
        specials, kinds, start = [], [], 0
        for _ in range(count):
            end = ids.index(own[0], start)
            specials.append(Tokens(ids[start:end], types[start:end]))
            kinds.append(types[end])
            start = end + len(own)
        return [*specials, Tokens(ids[start:], types[start:])], kinds

    def _example(self, count: int) -> Any:
        """A batch would start the library's threads, which then trouble a fork."""
        as_one = count == 2 and not isinstance(self._library, tokenizers.Tokenizer)  # as 1.x takes a pair
        return self._library.encode(("a", "a")) if as_one else self._library.encode(*"a" * count)

    def _encode(self, text: str) -> Any:
        return self._library.encode(text, add_special_tokens=False)

    def _ids(self, text: str) -> list[int]:
        return self._encode(text).ids

    def _cut(self, whole: Cut, length: int) -> Cut:
        return whole[max(len(whole) - length, 0) :] if self._cuts_left else whole[:length]

    def _enough_ids(self, text: str, characters: int, with_spans: bool) -> tuple[list[int], float, list[Span]]:
        """At least as many ids as can be kept, about how many the whole text has, and perhaps their spans."""
        while True:
            found = self._encode(part := self._cut(text, characters))
            ids = found.ids  # each read makes a new list
            if len(text) <= characters or len(ids) >= self.max_length + LONGEST_WORD:
                skipped = max(len(text) - characters, 0) * self._cuts_left
                spans = (getattr(found, "offsets", None) or self._aligner.spans(part, ids)) if with_spans else []
                return ids, len(ids) * max(len(text) / characters, 1), [(skipped + a, skipped + b) for a, b in spans]
            if len(text) > 4 * characters and not with_spans:
                text = self._without_long_runs(text, set(self._cut(text, characters)))
            characters *= 4

    def _without_long_runs(self, text: str, characters: set[str]) -> str:
        """Shortens the runs of these characters whose length changes no token: blanks, and overlong words."""
        if len(characters) > LONG_RUN:
            return text
        dropped, blank, letters = set[str](), set[str](), set[str]()
        for character in characters:
            if not (run := self._ids(character * LONG_RUN)):
                (dropped if self._ids(f"a{character}a") == self._ids("aa") else blank).add(character)
            elif self._has_word_pieces and run == self._ids(character * 2 * LONG_RUN):
                letters.add(character)
        if any(set(token) <= {each.lower() for each in letters} for token in self._added):  # it could lie in a word
            letters.clear()
        for counted in filter(None, [dropped, blank, letters]):
            text = _shortened(text, counted, dropped - counted)
        return text

    def _tokens(self, texts: Sequence[str], prompt: str = "", with_spans: bool = False) -> Tokens:
        (specials, types), texts = self._frames[len(texts)], [prompt + texts[0], *texts[1:]]
        room = max(self.max_length - sum(len(each.ids) for each in specials), 0)
        characters = (self.max_length + LONGEST_WORD) * CHARACTERS_PER_TOKEN
        parts = [self._enough_ids(text, characters, with_spans) for text in texts]
        kept = [room]
        if len(parts) == 2:  # the longer one is cut first
            if min(len(ids) for ids, _, _ in parts) > room // 2 and max(map(len, texts)) > characters:
                parts = [self._enough_ids(text, PAIR_CHARACTERS, with_spans) for text in texts]
            shorter = min(len(parts[0][0]), len(parts[1][0]), room // 2)
            kept = [shorter, room - shorter] if parts[0][1] <= parts[1][1] else [room - shorter, shorter]
        tokens = Tokens(
            [*specials[0].ids], [*specials[0].types], [(0, 0)] * len(specials[0].ids) if with_spans else None
        )
        for (ids, _, spans), length, kind, after, shift in zip(parts, kept, types, specials[1:], (len(prompt), 0)):
            ids = self._cut(ids, length)
            tokens.ids.extend(ids + after.ids)
            tokens.types.extend([kind] * len(ids) + after.types)
            if tokens.spans is not None:
                own = [(max(start - shift, 0), max(end - shift, 0)) for start, end in self._cut(spans, length)]
                tokens.spans.extend(own + [(0, 0)] * len(after.ids))
        return tokens


def _chunks(texts: Iterable[Sequence[str]]) -> Iterator[list[Sequence[str]]]:
    chunk, characters = list[Sequence[str]](), 0
    for parts in texts:
        chunk.append(parts)
        characters += sum(map(len, parts)) + CHARACTERS_PER_TOKEN  # an empty text has tokens too
        if characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield chunk


def _shortened(text: str, counted: set[str], among: set[str]) -> str:
    """Of each long run of both kinds of character, it keeps the end, and a start with LONG_RUN counted ones."""
    one, either = (f"[{re.escape(''.join(each))}]" for each in (counted, counted | among))
    start = re.compile(f"(?:[^{one[1:]}*{one}){{{LONG_RUN}}}")

    def shorten(run: re.Match[str]) -> str:
        head = start.match(run[0])
        return head[0] + run[0][head.end() :][-LONG_RUN:] if head else run[0]

    return re.sub(f"(?<!{either}){either}{{{2 * LONG_RUN},}}", shorten, text)


def is_one(texts: Any, classifies: bool) -> bool:
    """Whether it is one text or, for a classifier, one pair."""
    is_pair = isinstance(texts, tuple) and len(texts) == 2 and all(isinstance(part, str) for part in texts)
    return isinstance(texts, str) or (classifies and is_pair)


def _checked(index: int, text: Any) -> Sequence[str]:
    text = text.tolist() if isinstance(text, np.ndarray) else text
    is_pair = isinstance(text, (tuple, list)) and len(text) == 2
    parts = [*text] if is_pair else [text]
    if not all(isinstance(part, str) for part in parts):
        raise TypeError(f"text {index} must be a string or a pair of strings, got {text!r:.80}")
    try:
        for part in parts:
            part.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"text {index} is not Unicode: it has half a surrogate pair at {error.start}") from None
    return parts
