"""Trains a small GPT on the characters of a text file, and samples from it with a cache of keys and values.

The cache grows with every character, and one plan serves all of its lengths.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import trange

import fastops as fo
import fastops.functional as F

WIDTH, HEADS, BLOCKS, CONTEXT, BATCH, PEAK_LR = 128, 4, 4, 128, 16, 3e-3
FEWEST_CHARACTERS = 1000


class Block(fo.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = fo.LayerNorm(WIDTH), fo.LayerNorm(WIDTH)
        self.qkv, self.out = fo.FC(WIDTH, 3 * WIDTH, in_num_col_dims=-1), fo.FC(WIDTH, WIDTH, in_num_col_dims=-1)
        self.up, self.down = fo.FC(WIDTH, 4 * WIDTH, in_num_col_dims=-1), fo.FC(4 * WIDTH, WIDTH, in_num_col_dims=-1)

    def forward(self, x: Any, past: Any = None) -> tuple[Any, Any]:
        """x is (N, length, WIDTH). With the `past` keys and values, each (N, HEADS, earlier, features), length is 1."""
        samples, length, _ = x.shape
        qkv = self.qkv(self.norm1(x)).reshape(samples, length, 3, HEADS, WIDTH // HEADS)
        q, k, v = (qkv[:, :, part].swapaxes(1, 2) for part in range(3))
        if past is not None:
            k, v = np.concatenate([past[0], k], 2), np.concatenate([past[1], v], 2)
        x = x + self.out(F.attention(q, k, v, is_causal=past is None).swapaxes(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x)))), (k, v)


class GPT(fo.Module):
    def __init__(self, characters: int, context: int = CONTEXT) -> None:
        super().__init__()
        self.tokens, self.positions = fo.Embedding(characters, WIDTH), fo.Embedding(context, WIDTH)
        self.blocks = [Block() for _ in range(BLOCKS)]
        self.norm, self.head = fo.LayerNorm(WIDTH), fo.FC(WIDTH, characters, in_num_col_dims=-1)
        for table in self.tokens, self.positions:
            table.weight.data *= 0.1

    def forward(self, ids: Any, cache: Any = None) -> tuple[Any, Any]:
        """The logits, and the cache for the next token."""
        start = 0 if cache is None else cache[0][0].shape[2]
        x, grown = self.tokens(ids) + self.positions.weight[start : start + ids.shape[1]], []
        for block, past in zip(self.blocks, cache or [None] * BLOCKS):
            x, present = block(x, past)
            grown.append(present)
        return self.head(self.norm(x)), tuple(grown)


def train(model: GPT, ids: np.ndarray, steps: int, rng: np.random.Generator) -> None:
    def loss(windows: Any) -> Any:
        return F.cross_entropy(model(windows[:, :-1])[0].swapaxes(1, 2), windows[:, 1:])

    matrices, vectors = [p for p in model.parameters() if p.ndim > 1], [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = fo.AdamW(groups, fo.schedules.linear(PEAK_LR, steps, warmup=steps // 20))
    step = fo.train_step(loss, optimizer, clip_norm=1.0)
    for _ in (bar := trange(steps, unit="step", mininterval=1)):
        starts = rng.integers(0, len(ids) - CONTEXT, (BATCH, 1))
        bar.set_postfix_str(f"loss {step(ids[starts + np.arange(CONTEXT + 1)]):.2f}", refresh=False)


def bits_per_character(predict: Any, ids: np.ndarray) -> float:
    windows = [ids[start : start + CONTEXT + 1] for start in range(0, len(ids) - 1, CONTEXT)]
    total = sum(F.cross_entropy(predict(each[None, :-1])[0][0], each[1:], reduction="sum") for each in windows)
    return float(total / (len(ids) - 1) / np.log(2))


def sample(predict: Any, prompt: list[int], temperature: float, rng: np.random.Generator) -> Iterator[int]:
    """Each time the context is full, it starts again from the later half."""
    ids = prompt[-CONTEXT:]
    while True:
        logits, cache = predict(np.array([ids]))
        while True:
            scores = logits[0, -1] / temperature + rng.gumbel(size=logits.shape[-1])
            ids.append(int(scores.argmax()))
            yield ids[-1]
            if len(ids) > CONTEXT:
                break
            logits, cache = predict(np.array([ids[-1:]]), cache)
        ids = ids[-CONTEXT // 2 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="a text in UTF-8; the last twentieth is held out")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--prompt", help="what the sample goes on from; by default the text's first characters")
    parser.add_argument("--characters", type=int, default=1000, help="of the sample")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        text = arguments.file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.file} as UTF-8 text: {error}")
    if "\0" in text:
        parser.error(f"{arguments.file} has NUL characters, so it is not UTF-8 text")
    if len(text) < FEWEST_CHARACTERS:
        parser.error(f"{arguments.file} has {len(text)} characters; it needs at least {FEWEST_CHARACTERS}")
    alphabet, prompt = sorted(set(text)), arguments.prompt or text[:20]
    if unknown := sorted(set(prompt) - set(alphabet)):
        parser.error(f"the prompt has characters that the text lacks: {unknown}")
    if not arguments.temperature > 0 or min(arguments.steps, arguments.characters) < 1:
        parser.error("the temperature, the steps and the characters must be above 0")

    fo.seed(arguments.seed)
    rng = np.random.default_rng(arguments.seed)
    numbers = {character: number for number, character in enumerate(alphabet)}
    ids, model = np.array([numbers[character] for character in text]), GPT(len(alphabet))
    split = len(ids) - len(ids) // 20
    train(model, ids[:split], arguments.steps, rng)
    predict = fo.freeze(model)
    print(f"held out: {bits_per_character(predict, ids[split:]):.2f} bits a character, of {np.log2(len(alphabet)):.2f}")

    begin, drawn = time.perf_counter(), sample(predict, [numbers[each] for each in prompt], arguments.temperature, rng)
    sampled = "".join(alphabet[next(drawn)] for _ in range(arguments.characters))
    print(f"sampled {len(sampled) / (time.perf_counter() - begin):,.0f} characters a second, planning included:\n")
    sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack the text's letters
    print(prompt + sampled)


if __name__ == "__main__":
    main()
