"""The operators of ai.onnx.ml that prepare a network's features and name its results. Strings are numbers here."""

from collections.abc import Iterator
from math import isnan
from typing import Any

import numpy as np

from fastops._ops import indexing
from fastops._trace.traced import Traced
from fastops.files.listing import Step
from fastops.files.onnx.elements import FLOAT, INT64, STRING
from fastops.files.onnx.table import ML, Array, Facts, apply, lifted, operator

# Those whose inputs may be strings.
OF_STRINGS = {"Concat", "Equal", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Slice", "Split", "Squeeze"}
OF_STRINGS |= {
    "Transpose",
    "Unsqueeze",
    "Where",
    *(ML + name for name in ("ArrayFeatureExtractor", "LabelEncoder", "OneHotEncoder")),
}


@operator(ML + "Scaler", folds=False)
def scaled(x: Array, *, offset: Any = (0.0,), scale: Any = (1.0,)) -> Array:
    return ((lifted(x) - np.float32(offset)) * np.float32(scale)).astype(np.float32)


@operator(ML + "Binarizer", folds=False)
def binarised(x: Array, *, threshold: float = 0) -> Array:
    return (x > threshold).astype(x.dtype)


@operator(ML + "Imputer", folds=False)
def imputed(
    x: Array, *, imputed_value_floats: Any = (), imputed_value_int64s: Any = (), replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Array:  # fmt: skip
    missing = replaced_value_float if imputed_value_floats else replaced_value_int64
    return np.where(
        x != x if isnan(missing) else x == missing, np.array(imputed_value_floats or imputed_value_int64s), lifted(x)
    )


@operator(ML + "Normalizer", folds=False, choices={"norm": ("MAX", "L1", "L2")})
def normalised(x: Array, *, norm: str = "MAX") -> Array:
    x = lifted(x).astype(np.float32)
    if norm != "MAX":
        return apply("LpNormalization", x, -1, int(norm[1]))
    return x / np.where((largest := x.max(-1, keepdims=True)) == 0, 1, largest)


@operator(ML + "ArrayFeatureExtractor", folds=False)
def extracted(x: Array, places: Array) -> Array:
    return np.take(lifted(x) if x.ndim > 1 else lifted(x)[None], places.reshape(-1), -1)


@operator(ML + "FeatureVectorizer", folds=False)
def joined(*parts: Array, inputdimensions: Any) -> Array:
    rows = [lifted(x).astype(np.float32).reshape(x.shape[0] if x.ndim > 1 else 1, -1) for x in parts]
    fitted = [
        np.pad(x[:, :n], [(0, 0), (0, max(n - x.shape[1], 0))]) for x, n in zip(rows, inputdimensions, strict=True)
    ]
    return np.concatenate(fitted, 1)


@operator(ML + "OneHotEncoder", folds=False)
def one_hot(x: Array, *, cats_int64s: Any = (), cats_strings: Any = (), zeros: int = 1) -> Array:
    y = lifted(x).astype(np.int64)[..., None] == np.array(cats_int64s or cats_strings)
    if zeros:
        return y.astype(np.float32)
    unknown, rule = (~y.any(-1, keepdims=True)).astype(np.int64), "an input is none of its categories"
    return y.astype(np.float32) + Traced(indexing.check_indices(unknown.value, None, 1, rule=rule))


def _label_type(step: Step) -> int:
    if "values_tensor" in step.attributes:
        return step.attributes["tensor_types"]["values_tensor"]
    return STRING if "values_strings" in step.attributes else FLOAT if "values_floats" in step.attributes else INT64


def _first_version(step: Step, _: Facts) -> Iterator[str]:
    if not any(name.startswith("keys_") for name in step.attributes):
        yield "no keys"


@operator(ML + "LabelEncoder", folds=False, gives=_label_type, refusals=_first_version)
def relabelled(
    x: Array, *, keys_floats: Any = None, keys_int64s: Any = None, keys_strings: Any = None, keys_tensor: Any = None,
    values_floats: Any = None, values_int64s: Any = None, values_strings: Any = None, values_tensor: Any = None,
    default_float: float = -0.0, default_int64: int = -1, default_string: int = 0, default_tensor: Any = None,
    tensor_types: Any = None, types: tuple[int, ...],
) -> Array:  # fmt: skip
    keys = np.asarray(next(x for x in (keys_floats, keys_int64s, keys_strings, keys_tensor) if x is not None))
    labels = np.asarray(next(x for x in (values_floats, values_int64s, values_strings, values_tensor) if x is not None))
    default = default_string if types[-1] == STRING else default_float if labels.dtype.kind == "f" else default_int64
    table = np.append(default if default_tensor is None else default_tensor, labels)
    x = lifted(x)[..., None]
    places = (((x == keys) | ((x != x) & (keys != keys))) * np.arange(1, len(table))).max(-1)  # the last key wins
    return np.take(lifted(table.astype(np.float32) if types[-1] == FLOAT else table), places)


@operator(ML + "ZipMap", folds=False)
def zipped(x: Array, *, classlabels_int64s: Any = (), classlabels_strings: Any = ()) -> Array:
    """It stays an array. Only `fastops.onnxruntime` makes a dict of each row."""
    return lifted(x).reshape(x.shape[0] if x.ndim > 1 else 1, len(classlabels_int64s or classlabels_strings))
