"""The course of a fit, which the classifier and the regressor share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import tqdm

import fastops as fo
from fastops.sklearn import _network, _solvers, _trainers
from fastops.sklearn._network import Network
from fastops.sklearn._samples import Samples
from fastops.sklearn._settings import AUTO_BATCH, Settings
from fastops.sklearn._trainers import Trainer


def is_stochastic(estimator: "BaseMLP") -> bool:
    if estimator.solver == "lbfgs":
        raise AttributeError("partial_fit needs a stochastic solver, 'sgd' or 'adam', not 'lbfgs'")
    return True


class BaseMLP(Settings):
    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    n_outputs_: int
    out_activation_: str
    _descent: _solvers.Descent | None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Any:
        """Trains from new weights or, with `warm_start`, from the present ones. Returns the estimator.

        With `X_val` and `y_val` it trains on all of X, and stops early by the score on those.
        """
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("X_val and y_val must be given together, and sample_weight_val only with them")
        if X_val is not None and self.solver == "lbfgs":
            raise ValueError("X_val is for early stopping, which needs the solver 'sgd' or 'adam', not 'lbfgs'")
        return self._fit(X, y, sample_weight, False, None if X_val is None else (X_val, y_val, sample_weight_val))

    @property
    def model_(self) -> Network:
        """The trained `fastops.Layer`, in eval mode. Until the next fit, `coefs_` and `intercepts_` are its arrays."""
        check_is_fitted(self, "coefs_")
        known, arrays = self.__dict__.get("_model"), [*self.coefs_, *self.intercepts_]
        if known is not None and all(p.data is array for p, array in zip(known.parameters(), arrays)):
            return known
        with fo.seeded(0):
            self._model = Network(self.coefs_, self.intercepts_, self.activation, self.dropout, self.dtype).eval()
        self.coefs_, self.intercepts_ = [p.data for p in self._model.coefs], [p.data for p in self._model.intercepts]
        return self._model

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_model", "_trainer")}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    # What the classifier and the regressor define.

    def _encode(
        self, x: Any, y: Any, sample_weight: Any, afresh: bool, is_held_out: bool = False
    ) -> tuple[Samples, int, str]:
        """The samples, the number of outputs, and their activation."""
        raise NotImplementedError

    def _score(self, outputs: np.ndarray, samples: Samples) -> float:
        """As `score`, whose checks would take longer than a small epoch."""
        raise NotImplementedError

    def _strata(self, samples: Samples) -> np.ndarray | None:
        return None

    def _fit(self, X: Any, y: Any, sample_weight: Any, incremental: bool, validation: Any = None) -> Any:
        hidden, random = self._checked_settings(incremental), check_random_state(self.random_state)
        afresh = not (hasattr(self, "coefs_") and (self.warm_start or incremental))
        dtype = np.float64 if self.solver == "lbfgs" else self.dtype  # its line search stalls on a rounded loss
        x, y = self._checked_data(X, y, afresh, dtype)
        samples, outputs, output = self._encode(x, y, sample_weight, afresh and not incremental)
        if not afresh and (outputs, output) != (self.n_outputs_, self.out_activation_):
            raise ValueError(
                f"the network has {self.n_outputs_} {self.out_activation_} outputs, but y needs {outputs} {output} ones"
            )
        held_out = None
        if validation is not None:
            x_val, y_val = self._checked_data(validation[0], validation[1], False, dtype)
            held_out, given, _ = self._encode(x_val, y_val, validation[2], False, is_held_out=True)
            if given != outputs or len(y_val) < 2:
                raise ValueError(
                    f"y_val must have {outputs} outputs as y has, and at least 2 samples; got {y_val.shape}"
                )
        if afresh:
            self._start_afresh([x.shape[1], *hidden, outputs], output, random)
        if not incremental or self._descent is None:
            self._descent = self._new_descent()
        with self._trainer_for(samples, random, incremental) as trainer:
            trainer.objective.bounds[...] = _loss_bounds(X)
            if self._descent is None:
                self._run_lbfgs(trainer, samples)
            else:
                with self._descent.running_on(trainer):
                    self._run_epochs(self._descent, trainer, samples, held_out, random, incremental)
        if not all(np.isfinite(array).all() for array in self.coefs_ + self.intercepts_):
            raise ValueError(
                "Solver produced non-finite parameter weights. Scale the data, or lower the learning rate."
            )
        return self

    def _checked_data(self, X: Any, y: Any, reset: bool, dtype: Any) -> tuple[Any, Any]:
        x, y = validate_data(self, X, y, reset=reset, accept_sparse="csr", dtype=dtype, order="C", multi_output=True)
        return x, column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y

    def _start_afresh(self, widths: list[int], output: str, random: np.random.RandomState) -> None:
        """Glorot's uniform weights, drawn in scikit-learn's order, so that one `random_state` starts both alike."""
        coefs, intercepts = [], []
        for inputs, outputs in pairwise(widths):
            bound = ((2 if self.activation == "logistic" else 6) / (inputs + outputs)) ** 0.5
            coefs.append(random.uniform(-bound, bound, (inputs, outputs)))
            intercepts.append(random.uniform(-bound, bound, outputs))
        for name in "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_":
            self.__dict__.pop(name, None)
        self.coefs_, self.intercepts_, self.out_activation_ = coefs, intercepts, output
        self.n_layers_, self.n_outputs_, self.n_iter_, self.t_ = len(widths), widths[-1], 0, 0
        self._stale_epochs = 0
        self._descent = None

    def _new_descent(self) -> _solvers.Descent | None:
        rate = self.learning_rate_init
        if self.solver == "sgd":
            return _solvers.Momentum(
                rate, self.learning_rate, self.power_t, self.momentum, bool(self.nesterovs_momentum)
            )
        return _solvers.Adam(rate, (self.beta_1, self.beta_2), self.epsilon) if self.solver == "adam" else None

    @contextmanager
    def _trainer_for(self, samples: Samples, random: np.random.RandomState, incremental: bool) -> Iterator[Trainer]:
        """With this estimator's weights, which it takes back at the end. One that cannot be shared waits here for the
        next `partial_fit`."""
        widths, solver = (samples.x.shape[1], *map(len, self.intercepts_)), getattr(self._descent, "solver", "lbfgs")
        design = _trainers.Design(widths, self.activation, self.out_activation_, self.dropout, samples.x.dtype, solver)
        trainer = self.__dict__.pop("_trainer", None)
        if trainer is None or trainer.design != design or not incremental:
            trainer = _trainers.borrow(design, int(random.randint(2**31)) + self.t_ if self.dropout else 0)
        trainer.load(self.coefs_, self.intercepts_, self.alpha)
        network = trainer.network
        self.coefs_, self.intercepts_ = [p.data for p in network.coefs], [p.data for p in network.intercepts]
        try:
            yield trainer
        finally:
            self.coefs_, self.intercepts_ = (
                [x.astype(self.dtype) for x in xs] for xs in (self.coefs_, self.intercepts_)
            )
        count = len(samples.targets)
        if trainer.can_be_shared(count if self._descent is None else min(count, self._batch_size())):
            _trainers.give_back(trainer)
        elif incremental:
            self._trainer = trainer

    def _progress(self, total: int, unit: str) -> tqdm:
        return tqdm(desc=type(self).__name__, total=total, unit=unit, disable=not self.verbose)

    def _run_lbfgs(self, trainer: Trainer, samples: Samples) -> None:
        with self._progress(self.max_iter, "iteration") as bar:
            options = dict(maxiter=self.max_iter, maxfun=self.max_fun, gtol=self.tol)
            samples = samples.merged() if len(samples.targets) <= AUTO_BATCH else samples
            self.n_iter_, self.loss_ = _solvers.lbfgs(trainer, samples, options, lambda loss: _advance(bar, loss=loss))

    def _run_epochs(
        self,
        descent: _solvers.Descent,
        trainer: Trainer,
        samples: Samples,
        held_out: Samples | None,
        random: np.random.RandomState,
        incremental: bool,
    ) -> None:
        order = np.arange(len(samples.targets))
        if self.early_stopping and held_out is None:
            split = dict(test_size=self.validation_fraction, random_state=random, stratify=self._strata(samples))
            order, others = train_test_split(order, **split)
            if len(others) < 2:
                raise ValueError("The validation set is too small. Raise validation_fraction, or give more samples.")
            held_out = samples.at(others)
        count, batch_size = len(order), self._batch_size()
        if batch_size > count and self.batch_size != "auto":
            warnings.warn(f"batch_size is larger than the {count} samples, and is clipped", stacklevel=4)
        if count <= min(batch_size, AUTO_BATCH) and not (incremental or self.dropout):
            samples = samples.at(order).merged()
            order = np.arange(len(samples.targets))
        self._open_records(held_out is not None)
        best = trainer.network.state_dict() if self.validation_scores_ else None
        with self._progress(epochs := 1 if incremental else self.max_iter, "epoch") as bar:
            try:
                for _ in range(epochs):
                    if self.shuffle:  # one batch needs no order, but a RandomState must move on as scikit-learn's does
                        places = random.permutation(count)
                        order = order[places] if count > batch_size else order
                    self.loss_ = descent.run_epoch(trainer, samples, order, batch_size)
                    self.n_iter_, self.t_ = self.n_iter_ + 1, self.t_ + count
                    if self._record_epoch(held_out, bar):
                        best = trainer.network.state_dict()
                    descent.end_epoch(self.t_)
                    if self._stale_epochs > self.n_iter_no_change:
                        if not descent.slow_down():
                            break
                        self._stale_epochs = 0
                else:
                    if not incremental:
                        message = f"Maximum iterations ({epochs}) reached and the optimization hasn't converged yet."
                        warnings.warn(f"Stochastic Optimizer: {message}", ConvergenceWarning, stacklevel=4)
            except KeyboardInterrupt:
                warnings.warn(_solvers.INTERRUPTED, stacklevel=4)
        if best is not None:
            trainer.network.load_state_dict(best)

    def _open_records(self, validates: bool) -> None:
        """A warm start carries them on, unless it judges by the other measure."""
        self.n_iter_ = 0
        self.loss_curve_: list[float] = getattr(self, "loss_curve_", [])
        if getattr(self, "best_validation_score_" if validates else "best_loss_", None) is None:
            records: Any = (None, [], -np.inf) if validates else (np.inf, None, None)
            self.best_loss_, self.validation_scores_, self.best_validation_score_ = records

    def _record_epoch(self, held_out: Samples | None, bar: tqdm) -> bool:
        """Says whether the weights have the best validation score so far."""
        self.loss_curve_.append(self.loss_)
        if held_out is None:
            stale, is_best = self.loss_ > self.best_loss_ - self.tol, False
            self.best_loss_ = min(self.best_loss_, self.loss_)
            _advance(bar, loss=self.loss_)
        else:
            self.validation_scores_.append(score := self._score(self._outputs(held_out.x), held_out))
            stale, is_best = score < self.best_validation_score_ + self.tol, score > self.best_validation_score_
            self.best_validation_score_ = max(self.best_validation_score_, score)
            _advance(bar, loss=self.loss_, score=score)
        self._stale_epochs = self._stale_epochs + 1 if stale else 0
        return is_best

    def _outputs(self, x: Any) -> np.ndarray:
        return _network.predict(x, self.coefs_, self.intercepts_, self.activation, self.out_activation_)

    def _outputs_for(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coefs_")
        return self._outputs(validate_data(self, X, reset=False, accept_sparse="csr", dtype=[np.float64, np.float32]))


def _loss_bounds(X: Any) -> tuple[float, float]:
    """The least and the greatest log loss. scikit-learn clips probabilities by the precision of its input."""
    is_single = all(dtype == np.float32 for dtype in getattr(X, "dtypes", [getattr(X, "dtype", None)]))
    eps = float(np.finfo(np.float32 if is_single else np.float64).eps)
    return -np.log1p(-eps), -np.log(eps)


def _advance(bar: tqdm, **figures: float) -> None:
    if not bar.disable:
        bar.set_postfix(figures, refresh=False)
        bar.update()
