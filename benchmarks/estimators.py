"""Fits of scikit-learn's MLP and of ours, with equal epochs. The same `random_state` gives both the same batches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import trained

ROWS, EPOCHS = 6000, 10


class Fit(NamedTuple):
    columns: int
    hidden: tuple[int, ...]
    classes: int  # 0 for regression
    dtype: str
    solver: str = "adam"
    on_garments: bool = False

    def __str__(self) -> str:
        widths = "-".join(map(str, (self.columns, *self.hidden, self.classes or 1)))
        return f"{widths}, {'classifier' if self.classes else 'regressor'}, {self.solver}, {self.dtype}"

    def _random_data(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        x = rng.standard_normal((ROWS, self.columns)).astype(self.dtype)
        scores = np.tanh(x @ rng.standard_normal((self.columns, self.classes or 1)) / self.columns**0.5)
        return x, scores.argmax(1) if self.classes else scores[:, 0].astype(self.dtype)

    def modes(self, library: Any) -> Iterator[Any]:
        """`library` is the module that has the two estimators."""
        x, y = trained.garments((ROWS, self.columns), self.dtype)[0] if self.on_garments else self._random_data()
        kind = library.MLPClassifier if self.classes else library.MLPRegressor
        options = dict(hidden_layer_sizes=self.hidden, solver=self.solver, tol=0, random_state=0)

        def fit(epochs: int = EPOCHS) -> Any:
            return kind(max_iter=epochs, **options).fit(x, y)

        yield "", fit, lambda: [[fit(1).loss_]]


FITS = [
    Fit(columns, hidden, classes, dtype, solver)
    for columns, hidden, classes, solver in [
        (20, (100,), 2, "adam"), (20, (64, 32), 0, "adam"), (64, (100,), 10, "adam"), (64, (100,), 10, "sgd"),
        (200, (128, 64), 5, "adam"), (784, (100,), 10, "adam"), (784, (256, 128), 10, "adam"),
    ]
    for dtype in ("float32", "float64")
]  # fmt: skip
GARMENT_FITS = [fit._replace(on_garments=True) for fit in FITS if fit.columns == 784]
