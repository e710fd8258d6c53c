"""The encoder together with its checkpoint: loading, tokenizing and saving."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import fastops as fo
from fastops._run.randomness import blank_weights
from fastops.text._batches import Batch, joined
from fastops.text._checkpoint import Checkpoint, blaming
from fastops.text._encoder import Dense, Encoder, Projection
from fastops.text._families import LAYER_TYPES, POOLER, UNUSED, Config
from fastops.text._files import WEIGHTS, replacing_checkpoint
from fastops.text._tokenizer import Tokenizer, is_one

OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # of a LayerNorm's parameters


class TextModel(Encoder):
    """What `text.load` gives. It is called as `model(*model.tokenize(texts))`."""

    def __init__(self, checkpoint: Checkpoint, keeps_pooler: bool) -> None:
        tokenizer = Tokenizer(checkpoint, refuses=True)
        super().__init__(checkpoint.design, keeps_pooler)
        self._checkpoint, self._tokenizer = checkpoint, tokenizer

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, weights: Path) -> TextModel:
        design, prefix, stored = checkpoint.design, f"{checkpoint.family.prefix}.", list[str]()
        fo.load(weights, fo.Identity(), rename=lambda key: stored.append(key.removeprefix(prefix)))
        with blaming(f"text.load: {weights.parent}"), blank_weights():
            model = cls(checkpoint, keeps_pooler=f"{POOLER}.weight" in stored)
        names = checkpoint.family.layer_names(design.blocks, design.task if design.labels else None)
        layers = {theirs.removeprefix(prefix): ours for ours, theirs in names.items()}

        def rename(key: str) -> str | None:
            layer, _, name = key.removeprefix(prefix).rpartition(".")
            if layer in layers:
                return f"{layers[layer]}.{OLD_NAMES.get(name, name)}"
            return None if UNUSED.fullmatch(key.removeprefix(prefix)) else key

        fo.load(weights, model, rename=rename)
        if design.projections:
            model.dense = [_read_dense(each, weights.parent) for each in design.projections]
        return model.eval()

    @property
    def max_length(self) -> int:
        """The tokens, special ones included, to which a text or a pair is cut."""
        return self._tokenizer.max_length

    @property
    def labels(self) -> list[str]:
        """The names of a classifier's logits, as its checkpoint gives them."""
        if self.design.task == "answers" and self._logit_count() == 2:
            return ["start", "end"]
        count, named = self._logit_count(), self._checkpoint.json("config.json").get("id2label") or {}
        return [named[str(index)] if len(named) == count else f"LABEL_{index}" for index in range(count)]

    def tokenize(self, texts: Any, *, prompt: str | None = None, prompt_name: str | None = None) -> Batch:
        """(ids, offsets, type_ids) of texts, or of pairs of texts. A prompt that is not pooled adds a fourth array."""
        chosen = self._tokenizer.prompt(prompt, prompt_name)
        tokens = self._tokenizer.each([texts] if is_one(texts, self.design.labels > 0) else texts, prompt=chosen)
        return joined([*tokens], 0 if self.design.pools_prompt else chosen.tokens)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that `text.load` and transformers open. It may have other `blocks` or labels by now."""
        design, nested, changes = self.design, dict[str, Any](), self._changed_settings()
        names = self._checkpoint.family.layer_names(len(self.blocks), design.task if design.labels else None)
        parameters, dense = dict(self.named_parameters()), self.dense if design.projections else []
        for key, array in self.state_dict().items():
            layer, _, name = key.rpartition(".")
            if dense and key.startswith("dense."):
                continue
            if layer not in names:
                raise ValueError(f"save_pretrained: a checkpoint of transformers has no place for {key!r}; use fo.save")
            place = nested
            for part in names[layer].split("."):
                place = place.setdefault(part, {})
            place[name] = parameters.get(key) or fo.Parameter(array)  # a shared one is listed once
        renamed = fo.Module(dtype=self.dtype)
        for name, parts in nested.items():
            setattr(renamed, name, parts)
        files = self._checkpoint.files_for(len(self.blocks), self._logit_count(), changes)
        with replacing_checkpoint(Path(folder).expanduser(), files) as weights:
            fo.save(weights, renamed)
            for each in dense:
                fo.save(weights.parent / each.design.folder / WEIGHTS, each)

    def _changed_settings(self) -> dict[str, Config]:
        """By their files."""
        design, changes = self.design, {"config.json": dict[str, Any](dtype=self.dtype.name)}
        if design.modern:
            if [block.attention_norm is None for block in self.blocks] != [at == 0 for at in range(len(self.blocks))]:
                raise ValueError(
                    "save_pretrained: ModernBERT's first block, which alone has no norm, must stay the first"
                )
            changes["config.json"]["layer_types"] = [LAYER_TYPES[block.window is not None] for block in self.blocks]
        dense = self.dense if design.projections else []
        if tuple([getattr(each, "design", None) for each in dense]) != design.projections:
            raise ValueError(
                "save_pretrained: the Dense modules must stay as they are listed, though their layers may change"
            )
        for each in dense:
            sizes = dict(in_features=each.linear.in_features, out_features=each.linear.out_features)
            changes[f"{each.design.folder}/config.json"] = dict(sizes, bias=each.linear.bias is not None)
        return changes

    def _width(self) -> int:
        """Of its result."""
        return self._logit_count() or (
            self.dense[-1].linear.out_features if self.design.projections else self.design.width
        )

    def _logit_count(self) -> int:
        return self.classifier.out_features if self.design.labels else 0


def _read_dense(design: Projection, folder: Path) -> Dense:
    if not (weights := folder / design.folder / WEIGHTS).exists():
        raise ValueError(f"text.load: {weights} is missing. A pytorch_model.bin is a pickle, which could run code")
    with blaming(f"text.load: {weights.parent}"), blank_weights():
        dense = Dense(design)
    fo.load(weights, dense)
    return dense
