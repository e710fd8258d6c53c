"""Finds each token's characters in its text, which tokenizers 1.x does not tell.

A normaliser changes case and form, and drops accents, blanks and controls. So tokens and text are both folded further
than any normaliser goes, and the tokens' characters are then found in order, past what may have been dropped.
"""

import json
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from fastops.text._families import Config

Span = tuple[int, int]
# Byte-level tokens spell a printable byte as its letter in Latin-1, and the others as the letters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + place: byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())


def _may_vanish(character: str) -> bool:
    return unicodedata.category(character)[0] in "CMZ" or character in "\ufffd▁"


class _Reader:
    """Goes through a text once."""

    def __init__(self, text: str) -> None:
        parts = [_folded(character) for character in text]
        self.text, self.folded, self.at = text, "".join(parts), 0
        self.owners = [place for place, part in enumerate(parts) for _ in part] + [len(text)]

    def next_kept(self, wanted: str = "") -> int:
        at = self.at
        while at < len(self.folded) and self.folded[at] != wanted and _may_vanish(self.folded[at]):
            at += 1
        return at

    def take(self, characters: str) -> Span:
        """What a normaliser has put in, such as a blank at the start, has an empty span."""
        found = []
        for character in _folded(characters):
            if self.folded.startswith(character, at := self.next_kept(character)):
                found.append(self.owners[at])
                self.at = at + 1
        return (found[0], found[-1] + 1) if found else (self.owners[self.at],) * 2

    def take_unknown(self, unknown: int, ids_of: Callable[[str], list[int]]) -> Span:
        """The longest stretch in which no token follows the unknown one, without the blanks around it."""

        def is_past(part: str) -> bool:
            return unknown in ids_of(part)[:-1]

        text, kept, reach = self.text, self.owners[self.next_kept()], 16
        start = next((at for at in range(self.owners[self.at], kept) if unknown in ids_of(text[at])), kept)
        while start + reach < len(text) and not is_past(text[start : start + reach]):
            reach *= 4
        ends = range(start + 1, min(start + reach, len(text)) + 1)
        end = start + bisect_left(ends, True, key=lambda end: is_past(text[start:end]))
        while end > start + 1 and unicodedata.category(text[end - 1])[0] in "CZ":
            end -= 1
        self.at = bisect_left(self.owners, end)
        return start, end


class Aligner:
    def __init__(self, spec: Config, spell: Callable[[int], str], ids_of: Callable[[str], list[int]]) -> None:
        model, self._spell, self._ids_of = spec["model"], spell, ids_of
        self._added = {token["id"]: token["content"] for token in spec["added_tokens"]}
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._unknown = model["vocab"].get(model["unk_token"]) if "unk_token" in model else model.get("unk_id")
        self._has_bytes = '"ByteLevel"' in json.dumps(spec.get("pre_tokenizer"))
        self._trims = '"trim_offsets": true' in json.dumps(spec.get("post_processor"))

    def spans(self, text: str, ids: Sequence[int]) -> list[Span]:
        return [*(self._of_bytes if self._has_bytes else self._of_letters)(_Reader(text), ids)]

    def _of_letters(self, reader: _Reader, ids: Sequence[int]) -> Iterator[Span]:
        for number in ids:
            spelled, start = self._spell(number), reader.owners[reader.next_kept()]
            if number == self._unknown and not reader.text.startswith(spelled, start):
                yield reader.take_unknown(number, self._ids_of)
            elif spelled == "▁":  # alone, it marks the word that follows
                yield start, min(start + 1, len(reader.text))
            else:
                yield reader.take(self._added.get(number) or spelled.removeprefix(self._prefix).removeprefix("▁"))

    def _of_bytes(self, reader: _Reader, ids: Sequence[int]) -> Iterator[Span]:
        """A token may have part of a character, and then spans all of it."""
        added, spell = self._added, self._spell
        parts = [added[at].encode() if at in added else spell(at).translate(_BYTES).encode("latin-1") for at in ids]
        characters = b"".join(parts).decode(errors="surrogateescape")
        of_byte = [span for each in characters for span in [reader.take(each)] * len(each.encode(errors="replace"))]
        for part, end in zip(parts, accumulate(map(len, parts))):
            kept = part.strip(b" ") if self._trims else part
            first = end - len(part) + part.index(kept)
            yield (of_byte[first][0], of_byte[first + len(kept) - 1][1]) if kept else (of_byte[end - 1][1],) * 2
