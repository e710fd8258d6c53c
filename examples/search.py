"""Finds the paragraphs of your text files that answer a query.

    python examples/search.py "how do I limit the number of threads?" README.md docs

Sentence vectors pick the candidates, and a reranker, which reads the query beside each, puts them in order.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from textwrap import fill, shorten
from typing import NamedTuple

import numpy as np

from fastops import text

SUFFIXES = (".md", ".rst", ".txt")  # of the files that are taken from a folder
MOST_WORDS = 150  # a longer paragraph is searched in parts, since a model reads only so far


class Paragraph(NamedTuple):
    path: Path
    line: int
    text: str


def files_in(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            yield from sorted(each for each in path.rglob("*") if each.suffix.lower() in SUFFIXES and each.is_file())
        else:
            yield path


def read_lines(path: Path, encoding: str) -> list[str]:
    try:
        return path.read_text(encoding).split("\n")
    except UnicodeError as error:
        raise SystemExit(f"{path}: {error}. If it is text, name its encoding, as in --encoding cp1252") from None


def paragraphs_of(path: Path, encoding: str) -> Iterator[Paragraph]:
    """Blank lines end them."""
    for _, lines in groupby(enumerate(read_lines(path, encoding), 1), lambda line: bool(line[1].strip())):
        words = [(number, word) for number, line in lines for word in line.split()]
        for start in range(0, len(words), MOST_WORDS):
            yield Paragraph(path, words[start][0], " ".join(word for _, word in words[start : start + MOST_WORDS]))


def search(arguments: argparse.Namespace) -> None:
    paths = list(dict.fromkeys(files_in(arguments.paths)))
    paragraphs = [each for path in paths for each in paragraphs_of(path, arguments.encoding)]
    if not paragraphs:
        raise SystemExit(f"There is no text to search. From a folder, only *{', *'.join(SUFFIXES)} files are taken.")
    embed, rerank = text.freeze(arguments.model), text.freeze(arguments.reranker)

    begin = time.perf_counter()
    vectors = embed([each.text for each in paragraphs], progress=len(paragraphs) > 200)
    embedded = time.perf_counter()
    similarities = vectors @ embed(arguments.query) / np.linalg.norm(vectors, axis=1)
    candidates = [paragraphs[index] for index in np.argsort(-similarities)[: max(arguments.candidates, arguments.top)]]
    scores = rerank([(arguments.query, each.text) for each in candidates])[:, -1]
    answered = time.perf_counter()

    for index in np.argsort(-scores)[: arguments.top]:
        path, line, content = candidates[index]
        print(f"{path}:{line}  (score {scores[index]:.1f})")
        print(fill(shorten(content, 500), 100, initial_indent="    ", subsequent_indent="    "), end="\n\n")
    print(f"{len(paragraphs):,} paragraphs of {len(paths):,} files embedded in {embedded - begin:.2f} s; ", end="")
    print(f"{len(candidates)} reranked in {answered - embedded:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("paths", nargs="+", type=Path, help="text files, or folders of them")
    parser.add_argument("--top", type=int, default=3, help="paragraphs to show")
    parser.add_argument("--candidates", type=int, default=30, help="paragraphs to rerank")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the files")
    arguments = parser.parse_args()
    if arguments.top < 1 or not arguments.query.strip():
        parser.error("it needs a query, and --top must be at least 1")
    sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack a file's letters
    try:
        search(arguments)
    except (OSError, LookupError, ValueError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
