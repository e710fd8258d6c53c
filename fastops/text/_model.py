"""The encoder together with its checkpoint: loading, tokenizing and saving."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import fastops as fo
from fastops._run.randomness import blank_weights
from fastops.text._batches import Batch, joined
from fastops.text._checkpoint import Checkpoint, blaming
from fastops.text._encoder import Encoder
from fastops.text._families import POOLER, UNUSED
from fastops.text._files import replacing_checkpoint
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
        names = checkpoint.family.layer_names(design.blocks, design.labels > 0)
        layers = {theirs.removeprefix(prefix): ours for ours, theirs in names.items()}

        def rename(key: str) -> str | None:
            layer, _, name = key.removeprefix(prefix).rpartition(".")
            if layer in layers:
                return f"{layers[layer]}.{OLD_NAMES.get(name, name)}"
            return None if UNUSED.fullmatch(key.removeprefix(prefix)) else key

        fo.load(weights, model, rename=rename)
        return model.eval()

    @property
    def max_length(self) -> int:
        """The tokens, special ones included, to which a text or a pair is cut."""
        return self._tokenizer.max_length

    @property
    def labels(self) -> list[str]:
        """The names of a classifier's logits, as its checkpoint gives them."""
        count, named = self._logit_count(), self._checkpoint.json("config.json").get("id2label") or {}
        return [named[str(index)] if len(named) == count else f"LABEL_{index}" for index in range(count)]

    def tokenize(self, texts: Any) -> Batch:
        """(ids, offsets, type_ids) of texts, or of pairs of texts."""
        return joined([*self._tokenizer.each([texts] if is_one(texts, self.design.labels > 0) else texts)])

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that `text.load` and transformers open. It may have other `blocks` or labels by now."""
        names, nested = self._checkpoint.family.layer_names(len(self.blocks), self.design.labels > 0), dict[str, Any]()
        parameters = dict(self.named_parameters())
        for key, array in self.state_dict().items():
            layer, _, name = key.rpartition(".")
            if layer not in names:
                raise ValueError(f"save_pretrained: a checkpoint of transformers has no place for {key!r}; use fo.save")
            place = nested
            for part in names[layer].split("."):
                place = place.setdefault(part, {})
            place[name] = parameters.get(key) or fo.Parameter(array)  # a shared one is listed once
        renamed = fo.Module(dtype=self.dtype)
        for name, parts in nested.items():
            setattr(renamed, name, parts)
        files = self._checkpoint.files_for(len(self.blocks), self._logit_count(), self.dtype.name)
        with replacing_checkpoint(Path(folder).expanduser(), files) as weights:
            fo.save(weights, renamed)

    def _logit_count(self) -> int:
        return self.classifier.out_features if self.design.labels else 0
