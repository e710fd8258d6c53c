"""The parameters that the classifier and the regressor share, and their checks."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_scalar

from fastops.sklearn import _network

AUTO_BATCH = 200
# Each number's type, its bounds, and which of those it may equal.
RANGES = {
    **dict.fromkeys(["alpha", "power_t", "tol"], (Real, 0, np.inf, "left")),
    **dict.fromkeys(["learning_rate_init", "epsilon"], (Real, 0, np.inf, "neither")),
    **dict.fromkeys(["validation_fraction", "beta_1", "beta_2", "dropout"], (Real, 0, 1, "left")),
    **dict.fromkeys(["max_iter", "max_fun", "n_iter_no_change", "batch_size"], (Integral, 1, None, "left")),
    "momentum": (Real, 0, 1, "both"),
}
SPECIAL_VALUES = {"batch_size": "auto", "n_iter_no_change": np.inf}
CHOICES: dict[str, tuple[object, ...]] = {
    "activation": tuple(_network.ACTIVATIONS),
    "solver": ("lbfgs", "sgd", "adam"),
    "learning_rate": ("constant", "invscaling", "adaptive"),
    "loss": ("squared_error", "poisson"),
    **dict.fromkeys(["shuffle", "warm_start", "nesterovs_momentum", "early_stopping"], (False, True)),
}


@dataclass(eq=False, repr=False)
class Settings(BaseEstimator):
    """The dataclass writes the constructor that scikit-learn asks for, which only stores its arguments."""

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 1e-4
    batch_size: Any = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: float = 0.0
    dtype: Any = np.float32

    def _checked_settings(self, incremental: bool) -> list[int]:
        """Returns the hidden layers' widths."""
        for name, value in self.get_params(deep=False).items():
            if name in CHOICES and value not in CHOICES[name]:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, CHOICES[name]))}, got {value!r}")
            if name in RANGES and not (name in SPECIAL_VALUES and value == SPECIAL_VALUES[name]):
                kind, least, most, included = RANGES[name]
                if np.isnan(check_scalar(value, name, kind, min_val=least, max_val=most, include_boundaries=included)):
                    raise ValueError(f"{name} must be a number, got nan")
        if self.dtype is None or np.dtype(self.dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {self.dtype!r}")
        if self.dropout and self.solver == "lbfgs":
            raise ValueError("dropout needs a stochastic solver, 'sgd' or 'adam': L-BFGS cannot follow a noisy loss")
        if self.early_stopping and incremental:
            raise ValueError("partial_fit does not support early_stopping=True")
        if self.early_stopping and self.solver != "lbfgs" and not self.validation_fraction:
            raise ValueError("early_stopping needs a validation_fraction above 0")
        sizes = self.hidden_layer_sizes if np.iterable(self.hidden_layer_sizes) else [self.hidden_layer_sizes]
        return [int(check_scalar(size, "hidden_layer_sizes", Integral, min_val=1)) for size in sizes]

    def _batch_size(self) -> int:
        return AUTO_BATCH if self.batch_size == "auto" else self.batch_size
