"""The network that BERT, DistilBERT and RoBERTa share, on a ragged batch: a row for each token, and no padding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import fastops as fo
import fastops.functional as F

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu": F.gelu,
    "gelu_python": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
    "tanh": np.tanh,
}


@dataclass(frozen=True)
class Design:
    """Everything in which checkpoints differ, apart from their weights."""

    words: int
    positions: int
    types: int  # of tokens, which tell the texts of a pair apart; or 0
    width: int
    heads: int
    inner_width: int
    blocks: int
    activation: str
    eps: float
    dropout: float
    attention_dropout: float  # of the weights
    attended_dropout: float  # of attention's result
    padding_id: int
    positions_follow_padding: bool  # RoBERTa's begin after `padding_id`
    pooling: str  # a mode of F.sequence_pool
    normalises: bool = False
    labels: int = 0  # of a classifier, which has the next three too
    pooler_activation: str = "tanh"
    pooled_dropout: float = 0.0
    classifier_dropout: float = 0.0


class Block(fo.Module):
    def __init__(self, design: Design) -> None:
        super().__init__(dtype=np.float32)
        width, self.heads, self.activation = design.width, design.heads, ACTIVATIONS[design.activation]
        self.query, self.key, self.value, self.attended = (fo.FC(width, width) for _ in range(4))
        self.expand, self.contract = fo.FC(width, design.inner_width), fo.FC(design.inner_width, width)
        self.attention_norm, self.norm = fo.LayerNorm(width, design.eps), fo.LayerNorm(width, design.eps)
        self.attention_dropout = design.attention_dropout
        self.attended_dropout, self.dropout = fo.Dropout(design.attended_dropout), fo.Dropout(design.dropout)

    def forward(self, x: Any, offsets: Any, first_only: bool = False) -> Any:  # type: ignore[override]
        """(rows, width) give (rows, width) or, with `first_only`, just each text's first row."""
        heads = (x.shape[0], self.heads, x.shape[1] // self.heads)
        q, k, v = (project(x).reshape(heads) for project in (self.query, self.key, self.value))
        attended = F.attention(q, k, v, offsets=offsets, dropout_p=self.attention_dropout * self.training)
        if first_only:
            x, attended = F.sequence_pool(x, offsets, "first"), F.sequence_pool(attended, offsets, "first")
        x = self.attention_norm(x + self.attended_dropout(self.attended(attended.reshape(x.shape))))
        return self.norm(x + self.dropout(self.contract(self.activation(self.expand(x)))))


class Encoder(fo.Module):
    def __init__(self, design: Design, keeps_pooler: bool = False) -> None:
        """Only a classifier runs the pooler; others may keep it, for transformers to find it again."""
        super().__init__(dtype=np.float32)
        self.design, width = design, design.width
        self.words = fo.Embedding(design.words, width, design.padding_id)
        self.positions = fo.Embedding(design.positions, width)
        self.types = fo.Embedding(design.types, width) if design.types else None
        self.norm, self.dropout = fo.LayerNorm(width, design.eps), fo.Dropout(design.dropout)
        self.blocks = [Block(design) for _ in range(design.blocks)]
        if design.labels or keeps_pooler:
            self.pooler = fo.FC(width, width)
        if design.labels:
            self.pooled_dropout, self.classifier_dropout = map(
                fo.Dropout, (design.pooled_dropout, design.classifier_dropout)
            )
            self.classifier = fo.FC(width, design.labels)

    def forward(self, ids: Any, offsets: Any, type_ids: Any = None, *, lean: bool = False) -> Any:  # type: ignore[override]
        """(rows,) tokens of N texts give (N, width) vectors, or (N, labels) logits.

        With `lean`, the last block leaves out the rows that pooling does not read.
        """
        design, x = self.design, self.words(ids)
        if self.types is not None:
            x = x + self.types(np.zeros_like(ids) if type_ids is None else type_ids)
        x = self.dropout(self.norm(x + self.positions(self._position_ids(ids, offsets))))
        first_only = lean and design.pooling == "first" and len(self.blocks) > 0
        for number, block in enumerate(self.blocks, 1):
            x = block(x, offsets, first_only and number == len(self.blocks))
        pooled = x if first_only else F.sequence_pool(x, offsets, design.pooling)
        if not design.labels:
            return F.normalize(pooled) if design.normalises else pooled
        features = ACTIVATIONS[design.pooler_activation](self.pooler(self.pooled_dropout(pooled)))
        return self.classifier(self.classifier_dropout(features))

    def _position_ids(self, ids: Any, offsets: Any) -> Any:
        places, padding = F.sequence_positions(ids, offsets), self.design.padding_id
        if not self.design.positions_follow_padding:
            return places
        # RoBERTa does not count a "<pad>" that is written in a text. Attention with equal scores is a running mean.
        counts = np.where(ids == padding, 0.0, 1.0)[:, None, None]
        so_far = F.attention(counts, counts, counts, scale=0.0, is_causal=True, offsets=offsets)[:, 0, 0] * (places + 1)
        return np.where(ids == padding, 0, (so_far + 0.5).astype(int)) + padding
