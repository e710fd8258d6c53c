"""MiniLM-L6 from text to vectors, on the glosses of WordNet 3.0 (Princeton University; Debian's wordnet-base)."""

import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

CHECKPOINT, ONNX_EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
WORDNET, CACHE = Path("/usr/share/wordnet"), Path.home() / ".cache/fastops"
MAX_LENGTH, PEERS_BATCH = 256, 32
Embed = Callable[[list[str]], np.ndarray]


class Load(NamedTuple):
    texts: int
    at_once: int
    glosses_each: int = 1
    is_fresh: bool = False  # each turn has a model that has only just given its first vector

    def calls(self) -> list[list[str]]:
        chosen = random.Random(0).sample(glosses(), self.texts * self.glosses_each)
        texts = [". ".join(chosen[index :: self.texts]) for index in range(self.texts)]
        return [texts[start : start + self.at_once] for start in range(0, self.texts, self.at_once)]

    def modes(self, makers: dict[str, Callable[[], Embed]]) -> Iterator[tuple[str, Any, Any]]:
        calls = self.calls()

        def run(embed: Embed) -> list[np.ndarray]:
            return [np.concatenate([embed(texts) for texts in calls])]

        def from_the_start(make: Callable[[], Embed]) -> dict[str, float]:
            (embed := make())(["the first"])
            begin = perf_counter()
            run(embed)
            return {"seconds": perf_counter() - begin}

        for name, make in makers.items():
            steady = partial(run, make())
            yield name, partial(from_the_start, make) if self.is_fresh else steady, steady


LOADS = {
    "1,000 glosses in one call": Load(1000, 1000),
    "100 paragraphs of 8 glosses in one call": Load(100, 100, 8),
    "20 requests of 16 glosses": Load(320, 16),
    "300 glosses, one at a time": Load(300, 1),
    "20 requests of 16 glosses, just after loading": Load(320, 16, is_fresh=True),
    "300 glosses, one at a time, just after loading": Load(300, 1, is_fresh=True),
}


@cache
def glosses() -> list[str]:
    if not WORDNET.exists():
        raise SystemExit("The text suite needs WordNet: sudo apt-get install wordnet-base")
    lines = [line for path in sorted(WORDNET.glob("data.*")) for line in path.read_text().splitlines()]
    return [line.partition("|")[2].strip() for line in lines if not line.startswith(" ")]


def checkpoint_folder() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(
        CHECKPOINT, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="o*/*"
    )


def onnx_folder() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(ONNX_EXPORT, allow_patterns=["tokenizer.json", "onnx/model.onnx"])


def padding(folder: str, run: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Embed:
    """A peer's whole job around `run`: it sorts a call's texts by their tokens, and pads each batch to its longest."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding(), tokenizer.enable_truncation(MAX_LENGTH)

    def embed(texts: list[str]) -> np.ndarray:
        tokens = [
            each.ids for each in (tokenizer.encode_batch_fast(texts) if texts[1:] else [tokenizer.encode(*texts)])
        ]
        order, vectors = sorted(range(len(texts)), key=lambda index: len(tokens[index])), [None] * len(texts)
        for start in range(0, len(order), PEERS_BATCH):
            members = order[start : start + PEERS_BATCH]
            ids = np.zeros((len(members), len(tokens[members[-1]])), np.int64)
            for row, index in zip(ids, members):
                row[: len(tokens[index])] = tokens[index]
            mask = (ids != 0).astype(np.int64)
            hidden = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
            sums = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
            for index, vector in zip(members, sums / np.linalg.norm(sums, axis=1, keepdims=True)):
                vectors[index] = vector
        return np.stack(vectors)

    return embed
