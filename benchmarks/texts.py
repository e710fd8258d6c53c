"""Encoders from text to vectors, on the glosses of WordNet 3.0 (Princeton University; Debian's wordnet-base)."""

import random
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

CHECKPOINTS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "MPNet": "sentence-transformers/all-mpnet-base-v2",
    "ModernBERT": "nomic-ai/modernbert-embed-base",
}
ONNX_EXPORT = "Xenova/all-MiniLM-L6-v2"  # the others are exported here
WORDNET, CACHE = Path("/usr/share/wordnet"), Path.home() / ".cache/fastops"
MAX_LENGTH, PEERS_BATCH = 256, 32
Embed = Callable[[list[str]], np.ndarray]


class Load(NamedTuple):
    texts: int
    at_once: int
    glosses_each: int = 1
    is_fresh: bool = False  # each turn has a model that has only just given its first vector
    model: str = "MiniLM"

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
for _model in "MPNet", "ModernBERT":
    LOADS[f"{_model}: 300 glosses in one call"] = Load(300, 300, model=_model)
    LOADS[f"{_model}: 32 paragraphs of 8 glosses in one call"] = Load(32, 32, 8, model=_model)


@cache
def glosses() -> list[str]:
    if not WORDNET.exists():
        raise SystemExit("The text suite needs WordNet: sudo apt-get install wordnet-base")
    lines = [line for path in sorted(WORDNET.glob("data.*")) for line in path.read_text().splitlines()]
    return [line.partition("|")[2].strip() for line in lines if not line.startswith(" ")]


def checkpoint_folder(model: str = "MiniLM") -> str:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download(CHECKPOINTS[model], allow_patterns=patterns, ignore_patterns="o*/*")


def onnx_folder(model: str = "MiniLM") -> str:
    from huggingface_hub import snapshot_download

    if model == "MiniLM":
        return snapshot_download(ONNX_EXPORT, allow_patterns=["*.json", "onnx/model.onnx", "onnx/model_quantized.onnx"])
    if not (folder := CACHE / model).joinpath("tokenizer.json").exists():
        (folder / "onnx").mkdir(parents=True, exist_ok=True)
        in_own_process("export_encoder", checkpoint_folder(model), str(folder / "onnx/model.onnx"))
        shutil.copy(f"{checkpoint_folder(model)}/tokenizer.json", folder)
    return str(folder)


def run_python(code: str, *arguments: object) -> None:
    """In a new process, and in this folder: the checkout's root would hide the installed package."""
    command = [sys.executable, "-W", "ignore", "-c", code, *map(str, arguments)]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)


def in_own_process(function: str, *arguments: str) -> None:
    """One of libraries/jobs_torch.py, so that no library under test shares a process with PyTorch."""
    run_python(f"from libraries import jobs_torch; jobs_torch.{function}(*{arguments!r})")


def padding(folder: str, inputs: list[str], run: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Embed:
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
            ids, mask, types = np.zeros((3, len(members), len(tokens[members[-1]])), np.int64)
            for row, index in enumerate(members):
                ids[row, : len(tokens[index])], mask[row, : len(tokens[index])] = tokens[index], 1
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            hidden = run({name: feed[name] for name in inputs})
            sums = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
            for index, vector in zip(members, sums / np.linalg.norm(sums, axis=1, keepdims=True)):
                vectors[index] = vector
        return np.stack(vectors)

    return embed
