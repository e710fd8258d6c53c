"""Embedding."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastops._graph.schema import FLOAT
from fastops._ops.embedding import embedding
from fastops._run import randomness
from fastops._run.function import LABELS, Function
from fastops._support import checks
from fastops._support.arrays import Shape
from fastops.layers.module import BuiltInModule
from fastops.parameter import Parameter

_EMBEDDING = Function("embedding", embedding, dict(weight=FLOAT, x=LABELS))


class Embedding(BuiltInModule):
    """The rows of `weight` that integers of any shape name. The row `padding_idx` starts as zeros, and has no gradient.

    With `sparse`, a `train_step` updates only the rows that it has looked up.
    """

    _settings = {
        "num_embeddings": checks.count,
        "embedding_dim": checks.count,
        "padding_idx": checks.optional(checks.integer),
        "sparse": checks.flag,
    }
    weight: Parameter
    padding_idx: int | None = None
    sparse = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.sparse = padding_idx, sparse
        with checks.blaming(self.name):
            padding = self._padding_row()
        self._create_parameter("weight")
        table = self.weight._data
        if not randomness.BLANK.get():
            randomness.generator(randomness.WEIGHTS).standard_normal(dtype=table.dtype, out=table)
        if padding >= 0:
            table[padding], self.padding_idx = 0, padding

    def forward(self, x: Any) -> Any:  # type: ignore[override]
        """(...) integers give (..., embedding_dim)."""
        with checks.blaming(label := self._label()):
            self._check_state(self.dtype)
            padding, dtype = self._padding_row(), getattr(x, "dtype", type(x).__name__)
            if isinstance(x, (int, np.integer)) and not isinstance(x, bool):
                x = np.array(x)
            elif getattr(dtype, "kind", "") != "i":
                raise TypeError(f"x must hold integers, got {dtype}; convert it with astype(int)")
        return _EMBEDDING.run((padding, self.sparse, label), (self.weight, x))[0]

    def _parameter_shapes(self) -> dict[str, Shape]:
        return {"weight": (self.num_embeddings, self.embedding_dim)}

    def _padding_row(self) -> int:
        """-1 if there is none."""
        if self.padding_idx is None:
            return -1
        rows = self.num_embeddings
        return checks.integer("padding_idx", self.padding_idx, -rows, rows - 1) % rows
