"""The classifier and the regressor: their targets, and what they predict."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import is_multilabel, unique_labels

from fastops.sklearn._base import BaseMLP, is_stochastic
from fastops.sklearn._samples import Samples, checked_weights


@dataclass(eq=False, repr=False)
class _WithLoss:
    loss: str = "squared_error"  # as a base class's field, it comes first among the regressor's


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """`sklearn.neural_network.MLPClassifier`, with its parameters, methods and fitted attributes.

    It adds `dropout`, `activation="softplus"`, `class_weight` and `dtype`, and `verbose` shows a progress bar.
    """

    class_weight: Any = field(default=None, kw_only=True)
    loss = "log_loss"

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Any:
        """Trains for one epoch. The first call needs all `classes`, which a later y may hold any of."""
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"partial_fit cannot follow class_weight={self.class_weight!r}, since it sees only some samples; "
                "pass a dict, as sklearn.utils.class_weight.compute_class_weight makes the values for"
            )
        if hasattr(self, "coefs_"):
            if classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
                raise ValueError(f"classes must stay {self.classes_}, as in the first call; got {classes}")
        elif classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        else:
            self._learn_classes(y if is_multilabel(y) else classes)
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> Any:
        """Each sample's class or, for multilabel targets, its row of indicators."""
        outputs = self._outputs_for(X)
        return self._label_binarizer.inverse_transform(outputs)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(samples, classes), in the order of `classes_`."""
        outputs = self._outputs_for(X)
        return np.hstack([1 - outputs, outputs]) if self.n_outputs_ == 1 else outputs

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _learn_classes(self, y: Any) -> None:
        self._label_binarizer = LabelBinarizer().fit(y)
        self.classes_ = self._label_binarizer.classes_

    def _encode(
        self, x: Any, y: Any, sample_weight: Any, afresh: bool, is_held_out: bool = False
    ) -> tuple[Samples, int, str]:
        weights = checked_weights(sample_weight, x)
        if afresh:
            self._learn_classes(y)
        elif (found := set(unique_labels(y))) - set(self.classes_):
            raise ValueError(f"y has classes that are not in classes_, {self.classes_}: {found - set(self.classes_)}")
        elif self.warm_start and not is_held_out and len(found) < len(self.classes_):
            raise ValueError(f"warm_start needs the same classes as the last fit, {self.classes_}; y has {found}")
        kind, classes = self._label_binarizer.y_type_, self.classes_
        if (y.ndim == 2) != (kind == "multilabel-indicator"):
            raise ValueError(f"the classifier was fitted on {kind} targets, but y has shape {y.shape}")
        if y.ndim == 2:
            targets = self._label_binarizer.transform(y).astype(bool).astype(int)
            factors = None if self.class_weight is None else compute_sample_weight(self.class_weight, targets)
        else:
            targets = np.searchsorted(classes, y)
            factors = None if self.class_weight is None else self._class_weights(y, weights, is_held_out)[targets]
        if factors is not None:
            weights = checked_weights(factors if weights is None else factors * weights, x)
        if kind == "multiclass":
            return Samples(x, targets, weights), len(classes), "softmax"
        targets = np.ascontiguousarray(targets, x.dtype).reshape(len(targets), -1)
        return Samples(x, targets, weights), targets.shape[1], "logistic"

    def _class_weights(self, y: np.ndarray, weights: np.ndarray | None, is_held_out: bool) -> np.ndarray:
        """Held-out samples, which may lack a class, take those of the training samples."""
        if not is_held_out:
            factors = compute_class_weight(self.class_weight, classes=self.classes_, y=y, sample_weight=weights)
            self._class_factors = np.where(np.isinf(factors), 0, factors)  # a class that has no weight stays without
        return self._class_factors

    def _score(self, outputs: np.ndarray, samples: Samples) -> float:
        targets = samples.targets
        right = outputs.argmax(1) == targets if targets.ndim == 1 else ((outputs > 0.5) == targets).all(1)
        return float(np.average(right, weights=samples.weights))

    def _strata(self, samples: Samples) -> np.ndarray | None:
        return samples.targets[:, 0] if self.n_outputs_ == 1 else None


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP, _WithLoss):
    """`sklearn.neural_network.MLPRegressor`, with its parameters, methods and fitted attributes.

    It adds `dropout`, `activation="softplus"` and `dtype`, and `verbose` shows a progress bar.
    """

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Trains for one epoch."""
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> np.ndarray:
        """(samples,), or (samples, outputs) for several."""
        outputs = self._outputs_for(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _encode(
        self, x: Any, y: Any, sample_weight: Any, afresh: bool, is_held_out: bool = False
    ) -> tuple[Samples, int, str]:
        targets = check_array(y, ensure_2d=False, dtype=x.dtype, order="C", input_name="y").reshape(x.shape[0], -1)
        if self.loss == "poisson" and targets.min() < 0:
            raise ValueError(f"loss='poisson' needs targets of at least 0, got {targets.min()}")
        samples = Samples(x, targets, checked_weights(sample_weight, x))
        return samples, targets.shape[1], "exp" if self.loss == "poisson" else "identity"

    def _score(self, outputs: np.ndarray, samples: Samples) -> float:
        """R². An output that is constant scores 1 if it is met, and else 0."""
        targets, weights = samples.targets.astype(np.float64), samples.weights
        error = np.average((targets - outputs) ** 2, 0, weights)
        spread = np.average((targets - np.average(targets, 0, weights)) ** 2, 0, weights)
        return float(1 - np.divide(error, spread, out=np.sign(error), where=spread != 0).mean())
