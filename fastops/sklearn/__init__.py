"""scikit-learn's multi-layer perceptrons, trained by fastops. docs/scikit-learn.md is their manual."""

try:
    from fastops.sklearn import _onnx
    from fastops.sklearn._estimators import MLPClassifier, MLPRegressor
except ImportError as error:
    raise ImportError(
        "fastops.sklearn needs scikit-learn 1.7 or later, and tqdm: install fastops with its extra, as in "
        f'`pip install ".[sklearn]"`. ({error})'
    ) from error

_onnx.register()

__all__ = ["MLPClassifier", "MLPRegressor"]
