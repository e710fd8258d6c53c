"""Searches for the best MLP on a table, in one pipeline, with scikit-learn's classifier and then with fastops's."""

import argparse
import time
import warnings

from sklearn import datasets, neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import fastops.sklearn

GRID = {"mlp__hidden_layer_sizes": [(100,), (128, 64)], "mlp__alpha": [1e-4, 1e-2, 1.0]}
FOLDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=["digits", "breast_cancer", "wine"], default="digits", help="scikit-learn's")
    parser.add_argument("--epochs", type=int, default=100, help="of one fit, at most")
    parser.add_argument("--jobs", type=int, default=1, help="processes that share the fits")
    arguments = parser.parse_args()
    if min(arguments.epochs, arguments.jobs) < 1:
        parser.error("--epochs and --jobs must be at least 1")
    warnings.simplefilter("ignore", ConvergenceWarning)

    table, labels = getattr(datasets, f"load_{arguments.data}")(return_X_y=True, as_frame=True)
    x, held_x, y, held_y = train_test_split(table, labels, stratify=labels, random_state=0)
    print(f"{arguments.data}: {len(x)} rows of {x.shape[1]} columns, {FOLDS} folds for each setting")
    seconds = []
    for name, library in ("scikit-learn", neural_network), ("fastops", fastops.sklearn):  # only the import differs
        mlp = library.MLPClassifier(max_iter=arguments.epochs, random_state=0)
        pipeline = Pipeline([("scale", StandardScaler()), ("mlp", mlp)])
        begin = time.perf_counter()
        search = GridSearchCV(pipeline, GRID, cv=FOLDS, n_jobs=arguments.jobs).fit(x, y)
        seconds.append(time.perf_counter() - begin)
        best = search.best_estimator_["mlp"]
        print(
            f"{name:>12}: {seconds[-1]:5.2f} s, held-out accuracy {search.score(held_x, held_y):.1%}, "
            f"with hidden layers {best.hidden_layer_sizes} and alpha {best.alpha}"
        )
    print(
        f"fastops was {seconds[0] / seconds[1]:.1f} times as fast"
        + ", but only the first search starts the processes" * (arguments.jobs > 1)
    )


if __name__ == "__main__":
    main()
