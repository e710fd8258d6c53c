"""Networks with planned training steps. An estimator holds only arrays, and borrows one of these for each fit.

Planning takes about as long as a whole fit on a small table, and the fits of a search or a cross-validation mostly
have one form.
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


class Form(NamedTuple):
    widths: tuple[int, ...]
    activation: str
    output: str
    dropout: float
    dtype: np.dtype
    solver: str


class Trainer:
    def __init__(self, form: Form, seed: int) -> None:
        self.form, shapes = form, list(pairwise(form.widths))
        coefs, intercepts = [np.zeros(shape) for shape in shapes], [np.zeros(shape[1]) for shape in shapes]
        with fo.seeded(seed):
            self.network = Network(coefs, intercepts, form.activation, form.dropout, form.dtype)
            self.objective, groups = Objective(self.network, form.output), (self.network.coefs, self.network.intercepts)
            # Only the first decays its weights.
            self.optimizers: list[Any] = [
                fo.SGD(each, 1.0) if form.solver == "sgd" else fo.Adam(each) for each in groups
            ]
        self.step = fo.train_step(self.objective, self.optimizers)

    def load(self, coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], alpha: float) -> None:
        for parameter, array in zip(self.network.parameters(), [*coefs, *intercepts], strict=True):
            parameter.data = array
        self.alpha = self.objective.alpha[...] = alpha
        self._scale = np.nan

    def scale_gradients(self, scale: float) -> None:
        """Those of the next steps, the penalty's too."""
        if scale != self._scale:
            self._scale = self.objective.scale[...] = scale
            self.optimizers[0].weight_decay = self.alpha * scale

    def can_be_shared(self, batch_rows: int) -> bool:
        """Not with dropout, whose masks must follow from each estimator's own `random_state`."""
        size = sum((inputs + batch_rows) * outputs for inputs, outputs in pairwise(self.form.widths))
        return size <= LARGEST_IDLE and not self.form.dropout


_idle: dict[Form, Trainer] = {}  # the one used last comes last
_lock = Lock()


def borrow(form: Form, seed: int) -> Trainer:
    with _lock:
        trainer = _idle.pop(form, None)
    return trainer or Trainer(form, seed)


def give_back(trainer: Trainer) -> None:
    with _lock:
        _idle[trainer.form] = trainer
        if len(_idle) > MOST_IDLE:
            del _idle[next(iter(_idle))]
