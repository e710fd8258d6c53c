"""The network that all families share, on a ragged batch: a row for each token, and no padding."""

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
DENSE_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {  # by their classes in torch.nn
    "GELU": F.gelu, "Identity": np.positive, "LeakyReLU": F.leaky_relu, "ReLU": F.relu, "SiLU": F.silu,
    "Sigmoid": F.sigmoid, "Tanh": np.tanh,
}  # fmt: skip
FARTHEST = 128  # of MPNet's distances


def _bucket(ahead: int) -> int:
    """MPNet's: each distance up to 8 has its own, and from there on each doubling has two."""
    return 16 * (ahead > 0) + (abs(ahead) if abs(ahead) < 8 else min((ahead**2).bit_length() + 1, 15))


BUCKETS = tuple(map(_bucket, range(-FARTHEST, FARTHEST + 1)))


@dataclass(frozen=True)
class Modern:
    """ModernBERT's blocks. They normalise first, rotate queries and keys by their positions, and gate."""

    are_local: tuple[bool, ...]  # for each block
    window: int  # of those, to either side
    thetas: tuple[float, float]  # of the rotations in the others, and in those
    norm_bias: bool
    attention_bias: bool
    inner_bias: bool
    pooler_bias: bool
    inner_dropout: float


@dataclass(frozen=True)
class Projection:
    """A Dense module of sentence-transformers."""

    folder: str
    inputs: int
    outputs: int
    bias: bool
    activation: str
    has_residual: bool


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
    task: str = "texts"  # what its logits are for; or "tokens", or "answers", which have them for each token
    has_distances: bool = False  # MPNet learns a term of the scores for each
    modern: Modern | None = None
    projections: tuple[Projection, ...] = ()
    pools_prompt: bool = True

    @property
    def has_pooler(self) -> bool:
        """Whether its classifier runs a layer of that name first."""
        return self.labels > 0 and (self.task == "texts" or self.modern is not None)


class Block(fo.Module):
    def __init__(self, design: Design) -> None:
        super().__init__(dtype=np.float32)
        width, self.heads, self.activation = design.width, design.heads, ACTIVATIONS[design.activation]
        self.query, self.key, self.value, self.attended = (fo.FC(width, width) for _ in range(4))
        self.expand, self.contract = fo.FC(width, design.inner_width), fo.FC(design.inner_width, width)
        self.attention_norm, self.norm = fo.LayerNorm(width, design.eps), fo.LayerNorm(width, design.eps)
        self.attention_dropout = design.attention_dropout
        self.attended_dropout, self.dropout = fo.Dropout(design.attended_dropout), fo.Dropout(design.dropout)

    def forward(self, x: Any, offsets: Any, first_only: bool = False, by_distance: Any = None) -> Any:  # type: ignore[override]
        """(rows, width) give (rows, width) or, with `first_only`, just each text's first row."""
        heads = (x.shape[0], self.heads, x.shape[1] // self.heads)
        q, k, v = (project(x).reshape(heads) for project in (self.query, self.key, self.value))
        attended = F.attention(
            q, k, v, offsets=offsets, dropout_p=self.attention_dropout * self.training, relative_bias=by_distance
        )
        if first_only:
            x, attended = F.sequence_pool(x, offsets, "first"), F.sequence_pool(attended, offsets, "first")
        x = self.attention_norm(x + self.attended_dropout(self.attended(attended.reshape(x.shape))))
        return self.norm(x + self.dropout(self.contract(self.activation(self.expand(x)))))


class ModernBlock(fo.Module):
    def __init__(self, design: Design, modern: Modern, index: int) -> None:
        super().__init__(dtype=np.float32)
        width, self.heads, self.activation = design.width, design.heads, ACTIVATIONS[design.activation]
        self.window = modern.window if modern.are_local[index] else None
        norm = partial(fo.LayerNorm, width, design.eps, bias=modern.norm_bias)
        self.attention_norm, self.norm = norm() if index else None, norm()  # the embeddings have just had one
        self.projections = fo.FC(width, 3 * width, bias=modern.attention_bias)
        self.attended = fo.FC(width, width, bias=modern.attention_bias)
        self.expand = fo.FC(width, 2 * design.inner_width, bias=modern.inner_bias)
        self.contract = fo.FC(design.inner_width, width, bias=modern.inner_bias)
        self.attention_dropout = design.attention_dropout
        self.attended_dropout, self.dropout = fo.Dropout(design.attended_dropout), fo.Dropout(modern.inner_dropout)

    def forward(self, x: Any, offsets: Any, first_only: bool, rotations: Any) -> Any:  # type: ignore[override]
        """`rotations` are the cosines and the sines, for blocks without a window and for those with one."""
        rows, (cos, sin) = x.shape[0], rotations[self.window is not None]
        made = self.projections(x if self.attention_norm is None else self.attention_norm(x))
        halves = made.reshape(rows, 3, self.heads, 2, x.shape[1] // self.heads // 2)
        q, k = (halves[:, part] * cos + halves[:, part, :, ::-1] * sin for part in (0, 1))
        q, k, v = (each.reshape(rows, self.heads, x.shape[1] // self.heads) for each in (q, k, halves[:, 2]))
        rate = self.attention_dropout * self.training
        attended = F.attention(q, k, v, offsets=offsets, dropout_p=rate, window=self.window)
        if first_only:
            x, attended = F.sequence_pool(x, offsets, "first"), F.sequence_pool(attended, offsets, "first")
        x = x + self.attended_dropout(self.attended(attended.reshape(x.shape)))
        inner, gate = np.split(self.expand(self.norm(x)), 2, 1)
        return x + self.contract(self.dropout(self.activation(inner) * gate))


class Dense(fo.Module):
    """Its keys are those of sentence-transformers."""

    def __init__(self, design: Projection) -> None:
        super().__init__(dtype=np.float32)
        self.design, self.linear = design, fo.FC(design.inputs, design.outputs, bias=design.bias)
        is_projected = design.has_residual and design.inputs != design.outputs
        self.residual = fo.FC(design.inputs, design.outputs, bias=False) if is_projected else None

    def forward(self, x: Any) -> Any:  # type: ignore[override]
        y = DENSE_ACTIVATIONS[self.design.activation](self.linear(x))
        return y + (x if self.residual is None else self.residual(x)) if self.design.has_residual else y


class Encoder(fo.Module):
    dense: list[Dense]  # if its design has projections; they are read from files of their own

    def __init__(self, design: Design, keeps_pooler: bool = False) -> None:
        """Only a classifier runs the pooler; others may keep it, for transformers to find it again."""
        super().__init__(dtype=np.float32)
        self.design, width, modern = design, design.width, design.modern
        norm = partial(fo.LayerNorm, width, design.eps, bias=not modern or modern.norm_bias)
        self.words = fo.Embedding(design.words, width, design.padding_id)
        self.positions = None if modern else fo.Embedding(design.positions, width)
        self.types = fo.Embedding(design.types, width) if design.types else None
        self.norm, self.dropout = norm(), fo.Dropout(design.dropout)
        self.blocks: list[Any] = [
            ModernBlock(design, modern, at) if modern else Block(design) for at in range(design.blocks)
        ]
        if design.has_distances:
            self.distances = fo.Embedding(32, design.heads)
        if modern:
            self.last_norm = norm()
        if design.has_pooler or keeps_pooler:
            self.pooler = fo.FC(width, width, bias=not modern or modern.pooler_bias)
        if design.labels and modern:
            self.pooler_norm = norm()
        if design.labels:
            self.pooled_dropout, self.classifier_dropout = map(
                fo.Dropout, (design.pooled_dropout, design.classifier_dropout)
            )
            self.classifier = fo.FC(width, design.labels)

    def forward(  # type: ignore[override]
        self, ids: Any, offsets: Any, type_ids: Any = None, prompted: Any = None, *, lean: bool = False,
        tokens: bool = False,
    ) -> Any:  # fmt: skip
        """(rows,) tokens of N texts give (N, width) vectors, or (N, labels) logits; or either for each of the rows.

        Pooling leaves out each text's first `prompted` tokens. With `lean`, the last block leaves out the rows that
        pooling does not read. With `tokens` nothing is pooled.
        """
        design, is_pooled = self.design, not tokens and self.design.task == "texts"
        first_only = lean and is_pooled and design.pooling == "first" and prompted is None and len(self.blocks) > 0
        x = self._encoded(ids, offsets, type_ids, first_only)
        if is_pooled and not first_only:
            x = _pooled(x, offsets, design.pooling, prompted)
        if design.task == "texts" and not is_pooled:
            return x
        if not design.labels:
            for layer in self.dense if design.projections else ():
                x = layer(x)
            return F.normalize(x) if design.normalises else x
        if design.has_pooler:
            x = ACTIVATIONS[design.pooler_activation](self.pooler(self.pooled_dropout(x)))
        return self.classifier(self.classifier_dropout(self.pooler_norm(x) if design.modern else x))

    def _encoded(self, ids: Any, offsets: Any, type_ids: Any, first_only: bool) -> Any:
        design, x, places = self.design, self.words(ids), F.sequence_positions(ids, offsets)
        if self.types is not None:
            x = x + self.types(np.zeros_like(ids) if type_ids is None else type_ids)
        if self.positions is not None:
            x = x + self.positions(
                _after_padding(ids, places, design.padding_id) if design.positions_follow_padding else places
            )
        relative: Any = None  # what tells attention of positions
        if design.modern:
            relative = [_rotation(places, theta, design.width // design.heads) for theta in design.modern.thetas]
        elif design.has_distances:
            relative = self.distances(np.array(BUCKETS)).T
        x = self.dropout(self.norm(x))
        for number, block in enumerate(self.blocks, 1):
            x = block(x, offsets, first_only and number == len(self.blocks), relative)
        return self.last_norm(x) if design.modern else x


def _after_padding(ids: Any, places: Any, padding: int) -> Any:
    """RoBERTa does not count a "<pad>" that is written in a text."""
    counts = np.where(ids == padding, 0, 1)
    so_far = np.cumsum(counts)
    earlier = (so_far - counts)[np.arange(ids.shape[0], like=ids) - places]  # in the texts before
    return (so_far - earlier) * counts + padding


def _rotation(places: Any, theta: float, features: int) -> tuple[Any, Any]:
    """The factors of a head's two halves, and of those changing places, as (rows, 1, 1 or 2, features / 2)."""
    frequencies = 1 / np.float32(theta) ** (np.arange(0, features, 2, dtype=np.float32) / features)
    angles = places[:, None, None, None] * frequencies
    return np.cos(angles), np.sin(angles) * np.array([[-1.0], [1.0]])


def _pooled(x: Any, offsets: Any, mode: str, prompted: Any) -> Any:
    if prompted is None:
        return F.sequence_pool(x, offsets, mode)
    # Each text becomes two sequences: its prompt, and the rest.
    starts = np.stack([offsets[:-1], np.minimum(offsets[:-1] + prompted, offsets[1:])], 1).reshape(-1)
    return F.sequence_pool(x, np.concatenate([starts, offsets[-1:]]), mode)[1::2]
