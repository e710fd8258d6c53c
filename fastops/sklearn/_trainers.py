"""Networks with planned training steps. An estimator holds only arrays, and borrows one of these for each fit.

Planning takes about as long as a whole fit on a small table, and the fits of a search or a cross-validation mostly
have one design.
"""

from collections.abc import Sequence
from itertools import pairwise
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

import fastops as fo
from fastops.sklearn._network import Network, Objective

MOST_IDLE = 8
LARGEST_IDLE = 1 << 20  # weights, and a batch's hidden values; planning is nothing beside a fit with more


class Design(NamedTuple):
    widths: tuple[int, ...]
    activation: str
    output: str
    dropout: float
    dtype: np.dtype
    solver: str


class Trainer:
    def __init__(self, design: Design, seed: int) -> None:
        self.design, shapes = design, list(pairwise(design.widths))
        coefs, intercepts = [np.zeros(shape) for shape in shapes], [np.zeros(shape[1]) for shape in shapes]
        with fo.seeded(seed):
            self.network = Network(coefs, intercepts, design.activation, design.dropout, design.dtype)
            self.objective, groups = (
                Objective(self.network, design.output),
                (self.network.coefs, self.network.intercepts),
            )
            # Only the first decays its weights.
            self.optimizers: list[Any] = [
                fo.SGD(each, 1.0) if design.solver == "sgd" else fo.Adam(each) for each in groups
            ]
        self.step = fo.train_step(self.objective, self.optimizers)

    def load(self, coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], alpha: float) -> None:
        for parameter, array in zip(self.network.parameters(), [*coefs, *intercepts], strict=True):
            parameter.data = array
        self.alpha = self.objective.alpha[...] = alpha
        self._scale = np.nan

    def scale_gradients(self, scale: float) -> None:
        """Scales the gradients of the next steps, the penalty's too."""
        if scale != self._scale:
            self._scale = self.objective.scale[...] = scale
            self.optimizers[0].weight_decay = self.alpha * scale

    def can_be_shared(self, batch_rows: int) -> bool:
        """Not with dropout, whose masks must follow from each estimator's own `random_state`."""
        size = sum((inputs + batch_rows) * outputs for inputs, outputs in pairwise(self.design.widths))
        return size <= LARGEST_IDLE and not self.design.dropout


_idle: dict[Design, Trainer] = {}  # the one used last comes last
_lock = Lock()


def borrow(design: Design, seed: int) -> Trainer:
    with _lock:
        trainer = _idle.pop(design, None)
    return trainer or Trainer(design, seed)


def give_back(trainer: Trainer) -> None:
    with _lock:
        _idle[trainer.design] = trainer
        if len(_idle) > MOST_IDLE:
            del _idle[next(iter(_idle))]
