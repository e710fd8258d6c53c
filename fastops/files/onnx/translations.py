"""The table from the operations of a file to ONNX's operators. Each function takes (o, *inputs, **attributes).

The families of layers add to it. An operation that is not in it is decomposed, or else refused.
"""

from collections.abc import Callable
from math import inf, pi
from typing import Any

import numpy as np

from fastops._ops.indexing import NO_LIMIT
from fastops._support import symbolic
from fastops._support.arrays import FLOAT32, FLOAT64, INT64, Shape
from fastops.files.onnx.emitter import Emitter, Loop

OPSET = 20
REFUSED = {
    "uniform": "noise (F.rand_like, F.randn_like)",
    "grad": "F.grad",
    "polygamma": "digamma",
    **dict.fromkeys(["check_offsets", "sequence_pool", "sequence_positions"], "a ragged batch (offsets)"),
}


class Named(str):
    """The name of an input, with what is known of its value."""

    shape: Shape
    dtype: np.dtype


TRANSLATIONS: dict[str, Callable[..., Any]] = {}


def translates(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: TRANSLATIONS.setdefault(name, function)


# Elementwise operations.

# fmt: off
for _name, _operator in {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "absolute": "Abs",
    "sign": "Sign", "maximum": "Max", "minimum": "Min", "at_least": "Max", "at_most": "Min", "capped": "Min",
    "sqrt": "Sqrt", "root": "Sqrt", "exp": "Exp", "log": "Log", "power": "Pow", "sin": "Sin", "cos": "Cos",
    "erf": "Erf", "relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid", "gelu": "Gelu", "softmax": "Softmax",
    "log_softmax": "LogSoftmax", "concatenate": "Concat", "round_down": "Floor", "rint": "Round", "arcsin": "Asin",
    "arccos": "Acos", "sinh": "Sinh", "cosh": "Cosh", "arcsinh": "Asinh", "arccosh": "Acosh", "det": "Det",
    "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
}.items():
    TRANSLATIONS[_name] = lambda o, *inputs, _operator=_operator, **options: o.first(_operator, *inputs, **options)
for _name, _operator in {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}.items():
    TRANSLATIONS[_name] = lambda o, a, b, _operator=_operator: o.as_float(
        o.first(_operator, a, b), FLOAT64 if a.dtype == INT64 else a.dtype)
TRANSLATIONS.update(
    alias=lambda o, x: x,
    detach=lambda o, x: x,
    number=lambda o, value, dtype: o.number(value, np.dtype(dtype)),
    cast=lambda o, x, dtype: o.Cast(x, to=dtype),
    where=lambda o, condition, yes, no: o.Where(o.condition(condition), yes, no),
    transpose=lambda o, x, axes: o.Transpose(x, perm=axes),
    broadcast=lambda o, x, shape: o.Expand(x, shape),
    take=lambda o, x, indices: o.Gather(x, indices, axis=1),
    embedding=lambda o, table, indices, padding, sparse: o.Gather(table, indices),
    total=lambda o, x, scale: o.Mul(o.ReduceSum(o.Cast(x, to=FLOAT64), keepdims=0), o.number(scale, FLOAT64)),
    sum=lambda o, x, axes, keepdims: o.ReduceSum(x, axes, keepdims=keepdims),
    max=lambda o, x, axes, keepdims: o.ReduceMax(x, axes, keepdims=keepdims),
    min=lambda o, x, axes, keepdims: o.ReduceMin(x, axes, keepdims=keepdims),
    prod=lambda o, x, axes, keepdims: o.ReduceProd(x, axes, keepdims=keepdims),
    nonzero=lambda o, x, count: o.Reshape(o.NonZero(o.condition(x)), (-1,)),
    argmax=lambda o, x, axis, keepdims: o.ArgMax(x, axis=axis, keepdims=keepdims),
    argmin=lambda o, x, axis, keepdims: o.ArgMin(x, axis=axis, keepdims=keepdims),
)
# fmt: on


@translates("weighted")
def weighted(o: Emitter, weight: str, x: str) -> str:
    if (constant := o.made_by(weight, "Constant")) and constant.attributes["value"].all():
        return o.Mul(weight, x)
    return o.Where(o.Equal(weight, 0), 0, o.Mul(weight, x))


@translates("log1p")
def _log1p(o: Emitter, x: str) -> str:
    """x over what is left of it in 1 + x corrects that sum's rounding."""
    kept, logarithm = o.Sub(total := o.Add(x, 1), 1), o.Log(total)
    return o.Where(o.Equal(kept, x), logarithm, o.Where(o.Equal(kept, 0), x, o.Mul(logarithm, o.Div(x, kept))))


@translates("logaddexp")
def _logaddexp(o: Emitter, a: str, b: str) -> str:
    gap = o.Where(o.Equal(a, b), 0, o.Abs(o.Sub(a, b)))  # equal infinities would give NaN
    return o.Add(o.Max(a, b), _log1p(o, o.Exp(o.Neg(gap))))


@translates("expm1")
def _expm1(o: Emitter, x: str) -> str:
    return o.Mul(o.Tanh(o.Mul(x, 0.5)), o.Add(o.Exp(x), 1))  # nothing cancels near 0


# ONNX Runtime has the next five, or what it fuses them into, only in float32.


@translates("softplus")
def _softplus(o: Emitter, x: str) -> str:
    return o.Softplus(x) if o.dtype == FLOAT32 else _logaddexp(o, x, o.number(0, o.dtype))


@translates("silu")
def _silu(o: Emitter, x: str) -> str:
    return o.Mul(x, o.Sigmoid(x)) if o.dtype == FLOAT32 else o.Div(x, o.Add(o.Exp(o.Neg(x)), 1))


@translates("elu")
def _elu(o: Emitter, x: str, alpha: float) -> str:
    return o.Elu(x, alpha=alpha) if o.dtype == FLOAT32 else o.Where(o.Greater(x, 0), x, o.Mul(_expm1(o, x), alpha))


@translates("hardsigmoid")
def _hardsigmoid(o: Emitter, x: str) -> str:
    return o.HardSigmoid(x, alpha=1 / 6, beta=0.5) if o.dtype == FLOAT32 else o.Clip(o.Div(o.Add(x, 3), 6), 0, 1)


@translates("hardswish")
def _hardswish(o: Emitter, x: str) -> str:
    return o.HardSwish(x) if o.dtype == FLOAT32 else o.Mul(x, _hardsigmoid(o, x))


@translates("scaled_softplus")
def _scaled_softplus(o: Emitter, x: str, alpha: float, threshold: float) -> str:
    y = o.Div(_softplus(o, scaled := o.Mul(x, alpha)), alpha)
    return y if threshold == inf else o.Where(o.Greater(scaled, threshold), x, y)


@translates("remainder")
def _remainder(o: Emitter, a: str, b: str) -> str:
    """With the sign of b. For integers, as in NumPy, a b of 0 gives 0."""
    if o.dtype == INT64:
        return o.Mod(a, o.Where(o.Equal(b, 0), 1, b))
    rest = o.Mod(a, b, fmod=1)
    return o.Where(o.Less(o.Mul(o.Sign(rest), b), 0), o.Add(rest, b), rest)


@translates("floor_divide")
def _floor_divide(o: Emitter, a: str, b: str) -> str:
    whole, by_zero = o.Sub(a, _remainder(o, a, b)), o.Equal(b, 0)
    if o.dtype == INT64:
        return o.Where(by_zero, 0, o.Div(whole, o.Where(by_zero, 1, b)))
    return o.Round(o.Div(o.Where(by_zero, a, whole), b))


@translates("arctan2")
def _arctan2(o: Emitter, y: str, x: str) -> str:
    def is_negative(z: str) -> str:
        return o.Or(o.Less(z, 0), o.Less(o.Div(1, z), 0))  # the second for -0

    angle = o.Where(o.Equal(y, 0), 0, o.Atan(o.Abs(o.Div(y, x))))
    return o.Mul(o.Where(is_negative(x), o.Sub(pi, angle), angle), o.Where(is_negative(y), -1, 1))


def _shifted(o: Emitter, x: str, bits: str, direction: str) -> str:
    """ONNX shifts only unsigned integers, and by less than their width."""
    unsigned = (o.Cast(each, to=np.dtype(np.uint64)) for each in (x, o.Clip(bits, 0, 63)))
    return o.Where(o.Equal(o.Clip(bits, 0, 63), bits), o.Cast(o.BitShift(*unsigned, direction=direction), to=INT64), 0)


TRANSLATIONS["left_shift"] = lambda o, x, bits: _shifted(o, x, bits, "LEFT")


@translates("right_shift")
def _right_shift(o: Emitter, x: str, bits: str) -> str:
    signs = o.Where(o.Less(x, 0), -1, 0)
    return o.BitwiseXor(_shifted(o, o.BitwiseXor(x, signs), bits, "RIGHT"), signs)


# Along an axis.


@translates("scan")
def _scan(o: Emitter, a: Named | None, b: Named | None, axis: int, reverse: bool) -> str:
    if a is None:
        return o.CumSum(b, o.number(axis, INT64), reverse=reverse)
    shape = (*a.shape[:axis], *a.shape[axis + 1 :])
    loop = Loop(o, None, [o.Expand(int(b is None), shape)], [a.dtype], a.shape[axis], reverse)
    y = o.Mul(loop.carries[0], loop.row(a, axis))
    y = y if b is None else o.Add(y, loop.row(b, axis))
    _, stack = loop.close([y], [(y, shape, a.dtype)])
    return o.Transpose(stack, perm=(*range(1, axis + 1), 0, *range(axis + 1, len(a.shape))))


@translates("argsort")
def _argsort(o: Emitter, x: Named) -> str:
    keys = x if x.dtype == INT64 else o.Where(o.IsNaN(x), inf, x)
    return o.add("TopK", 2, keys, x.shape[-1:], largest=0)[1]


TRANSLATIONS["sort"] = lambda o, x: o.GatherElements(x, _argsort(o, x), axis=-1)


@translates("correlate")
def _correlate(o: Emitter, x: str, taps: str) -> str:
    return o.Reshape(o.Conv(o.Reshape(x, (1, 1, -1)), o.Reshape(taps, (1, 1, -1))), (-1,))


# Products.


@translates("matmul")
def _matmul(o: Emitter, left: Named, right: Named, bias: str | None, scale: float) -> str:
    if len(left.shape) == 2 and symbolic.same(scale, 1):
        transposition = o.made_by(right, "Transpose")
        return o.Gemm(left, transposition.inputs[0] if transposition else right, bias, transB=bool(transposition))
    y = o.MatMul(left, right)
    y = y if symbolic.same(scale, 1) else o.Mul(y, scale)
    return o.Add(y, bias) if bias else y


@translates("attention")
def _attention(o: Emitter, q: Named, k: Named, v: str, mask: str | None, _: None, scale: float, causal: bool) -> str:
    scores = o.MatMul(o.Mul(q, scale), o.Transpose(k, perm=(0, 1, 3, 2)))
    scores = o.Add(scores, mask) if mask else scores
    if causal:
        queries, keys = (o.Range(*(o.number(n, INT64) for n in (0, x.shape[2], 1))) for x in (q, k))
        scores = o.Where(o.Less(o.Unsqueeze(queries, (1,)), keys), -inf, scores)
    weights = o.Softmax(scores, axis=3)
    if mask:  # it may hide all keys from a query
        weights = o.Where(o.Equal(o.ReduceMax(scores, (3,)), -inf), 0, weights)
    return o.MatMul(weights, v)


# Shapes and indices.


@translates("reshape")
def reshape(o: Emitter, x: str, shape: Shape) -> str:
    """A single symbolic size is -1, which other tools follow more easily."""
    marked = tuple(-1 if isinstance(size, symbolic.Size) else size for size in shape)
    if marked.count(-1) == 1 and not symbolic.is_empty(shape):
        return o.Reshape(x, marked)
    return o.Reshape(x, shape, allowzero=1)


@translates("slice")
def _slice(o: Emitter, x: Named, axis: int, start: int, count: int, step: int) -> str:
    """Going down, it may have to end before place 0, which only counting from the end can say."""
    # For an index, since Gather checks it and Slice would clip it.
    if symbolic.is_symbolic(start, x.shape[axis]) and symbolic.same(count, 1):
        beyond = (x.shape[axis] - start) * symbolic.minimum(symbolic.maximum(-start, 0), 1)
        return o.Gather(x, (start + beyond,), axis=axis)
    if step < 0:
        start -= x.shape[axis]
    return o.Slice(x, (start,), (start + count * step,), (axis,), (step,))


TRANSLATIONS["pad"] = lambda o, x, axis, before, after: o.Pad(x, (before, after), None, (axis,))


@translates("check_indices")
def _check_indices(o: Emitter, x: str, axis: int | None, size: int) -> str:
    """Each looks itself up, since Gather checks. It also counts from the end, which only an axis allows."""
    if symbolic.same(size, NO_LIMIT):
        return o.Add(x, o.Gather((0,), o.Cast(o.Less(x, 0), to=INT64)))
    return o.Gather(o.Range(0, size, 1), x if axis is not None else o.Where(o.Less(x, 0), o.Sub(x, size), x))


@translates("scatter")
def _scatter(o: Emitter, x: str, updates: Named, indices: str, kind: str) -> str:
    places = o.Expand(o.Unsqueeze(indices, (0, 2)), updates.shape)
    return o.ScatterElements(x, places, updates, axis=1, reduction="none" if kind == "set" else kind)


@translates("places")
def _places(o: Emitter, size: int, before: int, after: int, mode: str) -> str:
    places = o.Range(-before, size + after, 1)
    if not before and not after:
        return places
    if mode in ("edge", "wrap"):
        return o.Clip(places, 0, size - 1) if mode == "edge" else o.Mod(places, size)
    period = 2 * size if mode == "symmetric" else symbolic.maximum(2 * size - 2, 1)
    return o.Min(rising := o.Mod(places, period), o.Sub(period - (mode == "symmetric"), rising))
