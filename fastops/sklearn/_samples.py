"""What the estimators learn from."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array, check_consistent_length


class Samples(NamedTuple):
    x: Any  # C-contiguous or CSR, in the dtype of the network
    targets: np.ndarray  # each row's class as a number, or (rows, outputs) floats
    weights: np.ndarray | None

    def at(self, rows: Any) -> "Samples":
        return Samples(self.x[rows], self.targets[rows], None if self.weights is None else self.weights[rows])

    def shares(self, order: np.ndarray, batch_size: int) -> list[float]:
        """1 over each batch's total weight, or 0 unless that is positive."""
        starts = range(0, len(order), batch_size)
        if self.weights is None:
            return [1 / min(batch_size, len(order) - start) for start in starts]
        totals = np.add.reduceat(self.weights[order], starts, dtype=float).tolist()
        return [1 / total if total > 0 else 0 for total in totals]

    def merged(self) -> "Samples":
        """The distinct samples that have any weight, each with its total, in an order that follows from them alone.

        As one batch they have the same loss. But now the rounding is the same too, whether a sample was repeated or
        weighted, where training in float32 would magnify the difference.
        """
        x, weights = self.x, np.ones(len(self.targets)) if self.weights is None else self.weights
        copies = defaultdict(list)
        for row in np.flatnonzero(weights):
            parts = (
                (part[x.indptr[row] : x.indptr[row + 1]] for part in (x.indices, x.data)) if issparse(x) else [x[row]]
            )
            copies[tuple(part.tobytes() for part in (*parts, self.targets[row]))].append(row)
        groups = [copies[key] for key in sorted(copies)]
        totals = np.array([sum(weights[row] for row in rows) for rows in groups], x.dtype)
        return self.at([rows[0] for rows in groups])._replace(weights=totals)


def checked_weights(sample_weight: Any, x: Any) -> np.ndarray | None:
    if sample_weight is None:
        return None
    given = np.full(x.shape[0], sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(given, ensure_2d=False, dtype=x.dtype, order="C", input_name="sample_weight")
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must be a number, or have one axis; got shape {weights.shape}")
    check_consistent_length(x, weights)
    if weights.sum() <= 0:
        raise ValueError(f"sample_weight must have a sum above zero, got {weights.sum()}")
    return weights
