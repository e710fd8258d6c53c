"""Marks the names of people, organisations and places in a text file.

    python examples/entities.py letter.txt

It prints the text with each name as [Ada Lovelace|PER], and then the commonest names on the standard error.
"""

import argparse
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastops import text

# A model reads only so far. A passage ends with its paragraph, or else with a sentence, or else with a word.
LINES = r"\S(?:(?!\n\s*\n).){0,800}"
PASSAGE = re.compile(rf"{LINES}(?=\n\s*\n|\Z)|{LINES}[.!?](?=\s)|{LINES}(?=\s)|{LINES}", re.DOTALL)


class Span(NamedTuple):
    start: int
    end: int
    tag: str


def tagged_tokens(tagger: text.TextPredictor, content: str) -> Iterator[Span]:
    """In no order. What the model cuts off a passage is a passage of the next round."""
    passages = [match.span() for match in PASSAGE.finditer(content)]
    while passages:
        results, rest = tagger.tokens([content[slice(*each)] for each in passages], progress=len(passages) > 200), []
        for (first, last), (logits, spans) in zip(passages, results):
            for label, (start, end) in zip(logits.argmax(1), (spans + first).tolist()):
                if start < end:  # or it is a special token
                    yield Span(start, end, tagger.labels[label])
            if len(spans) == tagger.max_length and first < (reached := first + int(spans.max())) < last:
                rest.append((reached, last))
        passages = rest


def names_in(tagger: text.TextPredictor, content: str) -> list[Span]:
    """A word has the tag of its first token: B-PER begins a name, I-PER goes on with one, and O is none."""
    words: list[Span] = []
    for token in sorted(tagged_tokens(tagger, content)):
        if words and words[-1].end >= token.start and re.fullmatch(r"\w\w", content[token.start - 1 : token.start + 1]):
            words[-1] = words[-1]._replace(end=token.end)
        else:
            words.append(token)
    names: list[Span] = []
    for before, word in zip([None, *words], words):
        kind, goes_on = re.sub("^[BIES]-", "", word.tag), not word.tag.startswith(("B-", "S-"))
        is_next = before and names and names[-1][1:] == (before.end, kind)
        if goes_on and is_next and content.count("\n", before.end, word.start) < 2:
            names[-1] = names[-1]._replace(end=word.end)
        elif kind != "O":
            names.append(word._replace(tag=kind))
    return names


def mark(arguments: argparse.Namespace) -> None:
    try:
        content = arguments.path.read_text(arguments.encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{arguments.path}: {error}. If it is text, name its encoding, as in --encoding cp1252"
        ) from None
    tagger = text.freeze(arguments.model, precision=arguments.precision)
    if "O" not in tagger.labels:
        raise ValueError(f"{arguments.model} does not tag names: its labels are {tagger.labels}")
    begin = time.perf_counter()
    names, printed = names_in(tagger, content), 0
    seconds = time.perf_counter() - begin

    for start, end, kind in names:
        print(f"{content[printed:start]}[{content[start:end]}|{kind}]", end="")
        printed = end
    print(content[printed:].removesuffix("\n"), flush=True)
    counts = Counter((kind, " ".join(content[start:end].split())) for start, end, kind in names)
    for (kind, name), count in counts.most_common(arguments.top):
        print(f"{count:6}  {kind:5} {name}", file=sys.stderr)
    print(f"{len(names):,} names in {len(content.split()):,} words, in {seconds:.2f} s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="a text file")
    parser.add_argument("--top", type=int, default=10, help="names to list")
    parser.add_argument("--model", default="dslim/bert-base-NER", help="a name or a folder")
    parser.add_argument("--precision", choices=["int8", "bfloat16"])
    parser.add_argument("--encoding", default="utf-8-sig", help="of the file")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack a file's letters
    try:
        mark(arguments)
    except (OSError, LookupError, ValueError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
