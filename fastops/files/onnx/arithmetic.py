"""ONNX's elementwise operators, activations, reductions and products."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

import fastops.functional as F
from fastops._ops import activations
from fastops._support import checks, symbolic
from fastops._trace.traced import Traced, floats
from fastops.files.listing import Step
from fastops.files.onnx.elements import BOUNDS, DTYPES, MINIFLOATS, STRING, SUB_BYTE, UINT64
from fastops.files.onnx.table import Array, Facts, arange, lifted, operator, sizes

# fmt: off
PLAIN: dict[str, Callable[..., Array]] = {
    "Abs": np.abs, "Add": np.add, "And": np.logical_and, "Cos": np.cos, "Equal": np.equal, "Exp": np.exp,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Log": np.log, "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not, "Or": np.logical_or,
    "Reciprocal": np.reciprocal, "Sign": np.sign, "Sin": np.sin, "Sqrt": np.sqrt, "Sub": np.subtract, "Tanh": np.tanh,
    "Where": np.where, "Xor": np.logical_xor, "Sigmoid": F.sigmoid, "HardSwish": F.hardswish, "Softplus": F.softplus,
    "Expm1": np.expm1, "Log1p": np.log1p, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Tan": np.tan,
    "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan, "Sinh": np.sinh, "Cosh": np.cosh, "Asinh": np.arcsinh,
    "Acosh": np.arccosh, "Atanh": np.arctanh, "Det": np.linalg.det, "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor, "BitwiseNot": np.invert,
    "Identity": lambda x: x,
    "IsNaN": lambda x: x != x,
    "Relu": lambda x: F.relu(x) if x.dtype.kind == "f" else np.maximum(x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * np.tanh(F.softplus(x)),
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "Sum": lambda *xs: reduce(np.add, xs),
    "Mean": lambda *xs: reduce(np.add, xs) / len(xs),
}
# fmt: on
for _name, _function in PLAIN.items():
    operator(_name)(lambda *inputs, _function=_function: _function(*inputs))

operator("Erf", folds=False)(lambda x: Traced(activations.erf(*floats([x]))))
operator("Elu")(lambda x, alpha=1.0: F.elu(x, alpha))
operator("Celu")(lambda x, alpha=1.0: np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0))
operator("Selu")(lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: gamma * F.elu(x, alpha))
operator("LeakyRelu")(lambda x, alpha=0.01: F.leaky_relu(x, alpha))
operator("PRelu", weights=[1])(lambda x, slope: np.where(x < 0, x * slope, x))
operator("Swish")(lambda x, alpha=1.0: F.silu(x) if alpha == 1 else x * F.sigmoid(alpha * x))
operator("ThresholdedRelu")(lambda x, alpha=1.0: np.where(x > alpha, x, 0))
operator("Gelu", choices={"approximate": ("none", "tanh")})(lambda x, approximate="none": F.gelu(x, approximate))
operator("MatMul", weights=[1])(lambda a, b: a @ b)


@operator("HardSigmoid")
def hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return (
        F.hardsigmoid(x) if (np.float32(alpha), beta) == (np.float32(1 / 6), 0.5) else np.clip(alpha * x + beta, 0, 1)
    )


@operator("Clip")
def clip(x: Array, min: Array = None, max: Array = None) -> Array:
    if any(isinstance(each, Traced) for each in (x, min, max)):
        return np.clip(lifted(x), min, max)
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


@operator("IsInf")
def is_inf(x: Array, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@operator("Div")
def divide(a: Array, b: Array) -> Array:
    """Integers are rounded towards zero."""
    return a / b if a.dtype.kind == "f" else a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


@operator("Mod")
def remainder(a: Array, b: Array, fmod: int = 0) -> Array:
    return np.where(a < 0, -(abs(a) % abs(b)), abs(a) % abs(b)) if fmod else a % b


@operator("Pow")
def power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return cast_like(base**exponent, base)
    if exponent.dtype.kind == "f":  # a whole power must not be rounded down from just below
        whole, real = power(base, exponent.astype(np.int64)), base.astype(np.float64) ** exponent
        return np.where(exponent % 1 == 0, whole, real.astype(np.int64))
    # By squaring. Past 63 only 0, 1 and -1 do not overflow, and for those only the exponent's parity counts.
    bits, result, square = np.where(abs(exponent) > 63, 62 + exponent % 2, abs(exponent)), base * 0 + 1, base
    for _ in range(6):
        result, square, bits = result * np.where(bits % 2 == 1, square, 1), square * square, bits // 2
    return np.where((exponent < 0) & (abs(base) != 1), 0, result)


# `saturate` and `round_mode` are for 8-bit floats alone, to which nothing is cast.
@operator("Cast", choices={"to": DTYPES.keys() - {*MINIFLOATS, *SUB_BYTE, STRING}})
def cast(x: Array, to: Any, saturate: int = 1, round_mode: str = "up") -> Array:
    """To an element type, or to a dtype. A narrow integer wraps around, and stays an int64."""
    if to not in BOUNDS:
        return x.astype(np.int64 if to == UINT64 else DTYPES.get(to, to))
    (low, high), whole = BOUNDS[to], x.astype(np.int64)
    return whole if x.dtype == bool or (x.dtype.kind == "f" and high > 2**16) else ((whole - low) & (high - low)) + low


@operator("CastLike")  # the reader makes it a Cast where it knows the type
def cast_like(x: Array, like: Array, saturate: int = 1, round_mode: str = "up") -> Array:
    return x if x.dtype == like.dtype else cast(x, np.int64 if like.dtype.kind in "iu" else like.dtype)


@operator("BitShift", choices={"direction": ("LEFT", "RIGHT")})
def shift(x: Array, bits: Array, *, direction: str) -> Array:
    return (np.left_shift if direction == "LEFT" else np.right_shift)(x.astype(np.int64), bits.astype(np.int64))


@operator("Hardmax")
def hardmax(x: Array, axis: int | None = None, *, opset: int) -> Array:
    def first_largest(x: Array, axis: int) -> Array:
        rows = np.moveaxis(x, axis, -1)
        return np.moveaxis(arange(rows.shape[-1]) == np.argmax(rows, -1, keepdims=True), -1, axis).astype(x.dtype)

    return _softmax(first_largest, x, axis, opset=opset)


@operator("LpNormalization", choices={"p": (1, 2)})
def normalised(x: Array, axis: int = -1, p: int = 2) -> Array:
    norm = REDUCTIONS[f"ReduceL{p}"](x, (axis,), True)
    return x / np.where(norm == 0, 1, norm)


def _training(step: Step, facts: Facts) -> Iterator[str]:
    if len(step.inputs) > 2 and step.inputs[2] and facts.arrays.get(step.inputs[2], np.array(True)).any():
        yield "a training_mode that may be true"


@operator("Dropout", outputs=2, refusals=_training)
def dropout(x: Array, ratio: Any = None, training_mode: Any = None, seed: int = 0, opset: int = 0) -> list[Array]:
    return [x, np.ones_like(x, bool if opset >= 10 else x.dtype)]


def _softmax(function: Callable[..., Array], x: Array, axis: int | None = None, *, opset: int) -> Array:
    """Before opset 13 it takes all the axes from `axis` on together."""
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    first = checks.axis(1 if axis is None else axis, x.shape)
    return function(x.reshape(*x.shape[:first], math.prod(x.shape[first:])), -1).reshape(x.shape)


operator("Softmax")(partial(_softmax, F.softmax))
operator("LogSoftmax")(partial(_softmax, F.log_softmax))


def _extreme(sign: int, x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    """The extreme of no elements is the other end of the dtype's range."""
    if symbolic.is_empty(x.shape[each] for each in axis):
        if x.dtype.kind == "i":
            raise ValueError("there is no extreme of no integers")
        return np.full_like(x.sum(axis, keepdims=keepdims), sign < 0 if x.dtype == bool else -sign * math.inf, x.dtype)
    return (np.max if sign > 0 else np.min)(x, axis, keepdims=keepdims)


# Each takes (x, axes, keepdims).
REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceSum": lambda x, axes, keep: x.sum(axes, keepdims=keep),
    "ReduceMean": lambda x, axes, keep: x.mean(axes, keepdims=keep) if x.dtype.kind == "f" else _mean(x, axes, keep),
    "ReduceMax": partial(_extreme, 1),
    "ReduceMin": partial(_extreme, -1),
    "ReduceProd": lambda x, axes, keep: np.prod(x, axes, keepdims=keep),
    "ReduceL1": lambda x, axes, keep: abs(x).sum(axes, keepdims=keep),
    "ReduceL2": lambda x, axes, keep: _norm(x if x.dtype.kind == "f" else x.astype(np.float64), axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: np.square(x).sum(axes, keepdims=keep),
    "ReduceLogSum": lambda x, axes, keep: np.log(x.sum(axes, keepdims=keep)),
    "ReduceLogSumExp": F.logsumexp,
}


def _mean(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return divide(x.sum(axes, keepdims=keepdims), np.ones_like(x).sum(axes, keepdims=keepdims))


def _norm(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if isinstance(x, Traced):  # unlike a square root, it has a gradient at 0
        return np.linalg.norm(x, None, axes, keepdims)
    return np.sqrt(np.square(x).sum(axes, keepdims=keepdims))


def _reduce(
    function: Callable[..., Array], x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    given = [] if axes is None else sizes(axes)
    y = function(x, checks.axes(given if given or noop_with_empty_axes else None, x.shape), bool(keepdims))
    return y if x.dtype == object else cast_like(y, x)


def _place(
    function: Callable[..., Array], x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Array:
    if select_last_index:
        return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
    return function(x, axis, keepdims=bool(keepdims))


for _name, _function in REDUCTIONS.items():
    operator(_name, known=[1])(partial(_reduce, _function))
operator("ArgMax")(partial(_place, np.argmax))
operator("ArgMin")(partial(_place, np.argmin))
operator("GlobalAveragePool")(lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True))
operator("GlobalMaxPool")(lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True))


@operator("CumSum", known=[1])
def cumulative_sum(x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> Array:
    (along,), way = sizes(axis), -1 if reverse else 1
    y = np.cumsum(np.moveaxis(x, along, 0)[::way], 0, x.dtype)
    y = np.pad(y, [(exclusive, 0), *[(0, 0)] * (y.ndim - 1)])[: y.shape[0]]
    return np.moveaxis(y[::way], 0, along)


@operator("TopK", known=[1], outputs=2)
def top_k(x: Array, k: Any = None, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Array]:
    """Of equal elements, the earlier comes first."""
    (count,), rows = sizes(k) if np.ndim(k) else [k], np.moveaxis(x, axis, -1)
    if not symbolic.holds((count >= 0) & (count <= rows.shape[-1])):
        raise ValueError(f"K must be from 0 to {rows.shape[-1]}, got {count}")
    places = np.argsort((~rows if x.dtype.kind == "i" else -rows) if largest else rows, kind="stable")[..., :count]
    return [np.moveaxis(y, -1, axis) for y in (np.take_along_axis(rows, places, -1), places)]


@operator("Gemm", weights=[1, 2])
def gemm(
    a: Array, b: Array, c: Array = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    if b.ndim != 2:
        raise ValueError(f"B must be a matrix, got shape {b.shape}")
    y = (a.swapaxes(-1, -2) if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    return cast_like(y if c is None or not beta else y + (c if beta == 1 else beta * c), a)


@operator("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    return np.einsum(equation, *operands)
