"""Functions for a Module's forward and a step's loss: `import fastops.functional as F`.

Each takes traced values or plain arrays, and returns one result. docs/api.md lists them.
"""

from collections.abc import Callable, Sequence
from functools import cache
from math import inf, nan
from typing import Any

import numpy as np

from fastops._compile.gradient import gradients_of_sum
from fastops._graph import schema
from fastops._graph.schema import FLOAT, INTERNAL, optional
from fastops._graph.value import Value
from fastops._ops import (
    activations,
    convolution,
    ctc,
    indexing,
    losses,
    noise,
    pooling,
    products,
    reductions,
    resizing,
    rowwise,
    sequences,
    shapes,
    sums,
)
from fastops._ops import elementwise as ew
from fastops._run.attention import attend, dropout_rate
from fastops._run.eager import noise_state
from fastops._run.function import Function
from fastops._support import checks, symbolic
from fastops._trace import control, hosts, sparse, traced
from fastops._trace.traced import Traced
from fastops._trace.tracer import ACTIVE
from fastops.functions import fsp, softplus
from fastops.losses import _DEFINITIONS, _four_maps
from fastops.parameter import Parameter
from fastops.transforms import jit

__all__ = [
    "attention", "avg_pool2d", "bce_with_logits", "cond", "conv1d", "conv2d", "cosine_similarity", "cross_entropy",
    "ctc_loss", "detach", "dropout", "elu", "fsp", "fsp_loss", "gelu", "grad", "hardsigmoid", "hardswish", "huber_loss",
    "interpolate", "kd_loss", "kl_div", "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax", "logsumexp",
    "max_pool2d", "mse_loss", "normalize", "one_hot", "rand_like", "randn_like", "relu", "rms_norm", "scan",
    "sequence_pool", "sequence_positions", "sigmoid", "silu", "softmax", "softplus",
]  # fmt: skip

Array = Any  # a traced value, a Parameter, or anything that np.asarray takes
IntOrPair = int | tuple[int, int]


def relu(x: Array) -> Array:
    """max(x, 0)."""
    return _RELU.run((), (x,))[0]


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """x where x > 0, else negative_slope * x."""
    return _LEAKY_RELU.run((negative_slope,), (x,))[0]


def elu(x: Array, alpha: float = 1.0) -> Array:
    """x where x > 0, else alpha (e^x - 1)."""
    return _ELU.run((alpha,), (x,))[0]


def gelu(x: Array, approximate: str = "none") -> Array:
    """x times the standard normal distribution function or, with "tanh", times its approximation."""
    return _GELU.run((approximate,), (x,))[0]


def silu(x: Array) -> Array:
    """x * sigmoid(x)."""
    return _SILU.run((), (x,))[0]


def sigmoid(x: Array) -> Array:
    """1 / (1 + e^-x)."""
    return _SIGMOID.run((), (x,))[0]


def hardswish(x: Array) -> Array:
    """x * hardsigmoid(x)."""
    return _HARDSWISH.run((), (x,))[0]


def hardsigmoid(x: Array) -> Array:
    """x / 6 + 1 / 2, clipped to [0, 1]."""
    return _HARDSIGMOID.run((), (x,))[0]


def softmax(x: Array, axis: int = -1) -> Array:
    """e^x, scaled to sum to 1 along `axis`."""
    return _SOFTMAX.run((axis,), (x,))[0]


def log_softmax(x: Array, axis: int = -1) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    return _LOG_SOFTMAX.run((axis,), (x,))[0]


def logsumexp(x: Array, axis: int | tuple[int, ...] | None = -1, keepdims: bool = False) -> Array:
    """log(sum(e^x)), without overflow."""
    return _scalar(_LOGSUMEXP.run((axis, keepdims), (x,))[0])


def normalize(x: Array, axis: int | tuple[int, ...] | None = -1, *, eps: float = 1e-12) -> Array:
    """x over its L2 norm along `axis`, or over `eps` where the norm is smaller."""
    return _NORMALIZE.run((axis, eps), (x,))[0]


def linear(x: Array, w: Array, bias: Array | None = None) -> Array:
    """x @ w.T + bias, for x of shape (..., in) and w of shape (out, in). x may be a sparse matrix."""
    if sparse.is_sparse(x):
        return _sparse_linear(x, w, bias)
    return _LINEAR.run((), (x, w, bias))[0]


def conv2d(
    x: Array,
    w: Array,
    bias: Array | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
) -> Array:
    """As the layer `Conv2d`, with w of shape (out, in / groups, kernel height, kernel width)."""
    return _CONV2D.run((stride, padding, dilation, groups), (x, w, bias))[0]


def conv1d(
    x: Array,
    w: Array,
    bias: Array | None = None,
    stride: int = 1,
    padding: int | str = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Array:
    """As the layer `Conv1d`, with w of shape (out, in / groups, kernel size)."""
    return _CONV1D.run((stride, padding, dilation, groups), (x, w, bias))[0]


def max_pool2d(
    x: Array,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    ceil_mode: bool = False,
) -> Array:
    """As the layer `MaxPool2d`."""
    return _MAX_POOL.run(("max", kernel_size, stride, padding, dilation, ceil_mode, False, None), (x,))[0]


def avg_pool2d(
    x: Array,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """As the layer `AvgPool2d`."""
    return _AVG_POOL.run(
        ("average", kernel_size, stride, padding, 1, ceil_mode, count_include_pad, divisor_override), (x,)
    )[0]


def interpolate(
    x: Array,
    size: IntOrPair | None = None,
    scale_factor: float | tuple[float, float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Array:
    """As the layer `Upsample`. The size may be another value's, as in `skip.shape[2:]`."""
    size = (size,) * (np.ndim(x) - 2) if type(size) is symbolic.Size else size
    options = size, scale_factor, mode, align_corners, recompute_scale_factor
    if ACTIVE.get() is not None:  # looking for a plan would need the sizes' numbers
        return _INTERPOLATE.prepare_and_run(options, (traced.lift(x),), None)[0]
    return _INTERPOLATE.run(options, (x,))[0]


def layer_norm(
    x: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """As the layer `LayerNorm`."""
    return _LAYER_NORM.run((normalized_shape, eps, True), (x, weight, bias))[0]


def rms_norm(
    x: Array, normalized_shape: int | Sequence[int], weight: Array | None = None, eps: float | None = None
) -> Array:
    """As the layer `RMSNorm`."""
    return _RMS_NORM.run((normalized_shape, eps, False), (x, weight, None))[0]


def dropout(x: Array, p: float = 0.5, training: bool = True) -> Array:
    """While `training`, zeroes each element with probability `p` and divides the others by 1 - p."""
    with checks.blaming("dropout"):
        rate = dropout_rate("p", p)
        if rate is None or not checks.flag("training", training):
            return _UNCHANGED.run((), (x,))[0]
    return _DROPOUT.run((), (x if ACTIVE.get() is None else traced.lift(x), noise_state(), rate))[0]


def one_hot(labels: Array, num_classes: int = -1) -> Array:
    """Integers of shape (..., num_classes): 1 at each label. By default the largest label is the last class."""
    return _one_hot(
        labels if traced.holds_operands(labels) else checks.real_array("one_hot: labels", labels), num_classes
    )


def cosine_similarity(x1: Array, x2: Array, axis: int = 1, eps: float = 1e-8, *, dim: int | None = None) -> Array:
    """Of the vectors along `axis`, which PyTorch calls `dim`. A norm below `eps` counts as that."""
    return _scalar(_COSINE_SIMILARITY.run((axis if dim is None else dim, eps), (x1, x2))[0])


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    offsets: Array | None = None,
    window: int | None = None,
    relative_bias: Array | None = None,
) -> Array:
    """softmax(scale * q k^T + mask) v, on (N, heads, L, d); or with `offsets` on a ragged batch, (rows, heads, d).

    In a mask of bools, True lets a query see a key. A query that sees none gives zeros. With a `window`, it sees only
    the keys that are at most so far away. `relative_bias`, (heads, 2 R + 1), has a term for each distance from -R to R.
    """
    with checks.blaming("attention"):
        rate = dropout_rate("dropout_p", dropout_p)
    return attend(q, k, v, mask, offsets, rate, scale, is_causal, False, window, relative_bias)[0]


def sequence_pool(x: Array, offsets: Array, mode: str = "mean") -> Array:
    """The "mean", "sum", "max" or "first" of each sequence's rows in a ragged batch; zeros for an empty one."""
    return _SEQUENCE_POOL.run((mode,), (x, offsets))[0]


def sequence_positions(x: Array, offsets: Array) -> Array:
    """The place of each row of x in its sequence, as integers."""
    with checks.blaming("sequence_positions"):
        shape = np.shape(x) if traced.holds_operands(x) else checks.real_array("x", x).shape
        rows = sequences.rows_of(shape)
        if ACTIVE.get() is not None:  # where the rows may be a symbolic size, which is no setting
            return Traced(sequences.sequence_positions.checked(traced.alike([offsets])[0].value, rows=rows))
    return _SEQUENCE_POSITIONS.run((rows,), (offsets,))[0]


def cross_entropy(
    logits: Array,
    labels: Array,
    *,
    weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """The value of `fastops.cross_entropy`. `weight` gets no gradient."""
    return _loss("cross_entropy", (ignore_index, label_smoothing, reduction), logits, labels, weight)


def bce_with_logits(
    logits: Array,
    targets: Array,
    *,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    reduction: str = "mean",
) -> Array:
    """The value of `fastops.bce_with_logits`."""
    return _loss("bce_with_logits", (reduction,), logits, targets, weight, pos_weight)


def mse_loss(prediction: Array, target: Array, *, reduction: str = "mean") -> Array:
    """The mean squared difference."""
    return _loss("mse_loss", (reduction,), prediction, target)


def l1_loss(prediction: Array, target: Array, *, reduction: str = "mean") -> Array:
    """The mean absolute difference."""
    return _loss("l1_loss", (reduction,), prediction, target)


def huber_loss(prediction: Array, target: Array, *, delta: float = 1.0, reduction: str = "mean") -> Array:
    """Half the squared difference up to `delta`, and linear beyond."""
    return _loss("huber_loss", (delta, reduction), prediction, target)


def kd_loss(
    student_logits: Array, teacher_logits: Array, *, temperature: float = 4.0, reduction: str = "mean"
) -> Array:
    """The value of `fastops.kd_loss`."""
    return _loss("kd_loss", (temperature, reduction), student_logits, teacher_logits)


def fsp_loss(student_pair: Sequence[Array], teacher_pair: Sequence[Array], *, reduction: str = "mean") -> Array:
    """The value of `fastops.fsp_loss`."""
    return _loss("fsp_loss", (reduction,), *_four_maps(student_pair, teacher_pair))


def kl_div(input: Array, target: Array, *, reduction: str = "mean", log_target: bool = False) -> Array:
    """target * (log(target) - input), for logarithms `input`. "batchmean" divides the sum by the number of rows."""
    return _scalar(_KL_DIV.run((reduction, log_target), (input, target))[0])


def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """Connectionist temporal classification, of (T, N, C) `log_probs`. The targets are (N, S), or lie back to back."""
    operands = log_probs, targets, input_lengths, target_lengths
    return _scalar(_CTC_LOSS.run((blank, reduction, zero_infinity), operands)[0])


def detach(x: Array) -> Array:
    """x as a constant: no gradient passes it. In a trace, a plain array becomes a traced value."""
    with checks.blaming("detach"):
        if ACTIVE.get() is None:
            return np.array(checks.real_array("x", x))
        x = traced.lift(x)
        return Traced(ew.detach(x.value))


def rand_like(x: Array) -> Array:
    """Uniform noise in [0, 1), new in every run. It follows `fastops.seed`."""
    return _noise(_RAND, noise.uniform_like, x)


def randn_like(x: Array) -> Array:
    """Standard normal noise, new in every run. It follows `fastops.seed`."""
    return _noise(_RANDN, noise.normal_like, x)


def grad(y: Array, x: Array) -> Array:
    """In a trace: the gradient of `y.sum()` for x, or for each of a list. It can be trained through."""
    if (tracer := ACTIVE.get()) is None:
        raise TypeError("grad: it needs a trace, so call it in a Module's forward or a step's loss, outside fo.eager()")
    xs, graph = list(x) if isinstance(x, (list, tuple)) else [x], tracer.graph
    with checks.blaming("grad"):
        for name, given in ("y", y), *(("x", each) for each in xs):
            if not isinstance(given, (Traced, Parameter)) or given.dtype.kind != "f":
                kind = given.dtype if isinstance(given, Traced) else type(given).__name__
                raise TypeError(f"{name} must be a traced float value or a Parameter, got {kind}")
        y, read = traced.lift(y).value, {each for node in sum(graph.enclosing, graph.nodes) for each in node.inputs}
        sources = [tracer.parameter(each) if isinstance(each, Parameter) else traced.lift(each).value for each in xs]
        if any(source is not y and source in graph.producers and source not in read for source in sources):
            raise ValueError(
                "nothing was computed from x. A slice is a new value: take it first, and compute y from it"
            )
    found = [Traced(ew.cast(dx, traced.lift(each).dtype)) for each, dx in zip(xs, gradients_of_sum(y, sources))]
    return type(x)(found) if type(x) in (list, tuple) else found[0]


def scan(
    body: Callable[[Any, Any], Any], carry: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `carry, y = body(carry, x)` for each row x of `xs`, and returns the last carry and the stacked ys.

    All three may be tuples, lists and dicts of arrays, or None. `body` is traced once, whatever the length.
    """
    if ACTIVE.get() is not None:
        return control.scan(body, carry, xs, length, checks.flag("scan: reverse", reverse))
    empty = lambda carry, xs: control.scan(body, carry, xs, 0, False)  # noqa: E731 - only a trace knows y's shapes
    return control.scan_arrays(body, carry, xs, length, reverse) or jit(empty)(carry, xs)


def cond(flag: Array, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if flag else if_false(*operands)`. Both are traced, but only one runs."""
    if ACTIVE.get() is not None and isinstance(flag, traced.Operand):
        return control.cond(flag, if_true, if_false, operands)
    return (if_true if flag else if_false)(*operands)


def _scalar(result: Array) -> Array:
    return result[()] if isinstance(result, np.ndarray) and not result.ndim else result


def _number(name: str, x: Value | float) -> Value | float:
    return x if isinstance(x, Value) else checks.number(name, x)


def _leaky_relu(x: Value, slope: Value | float) -> Value:
    return activations.leaky_relu(x, _number("negative_slope", slope))


def _elu(x: Value, alpha: Value | float) -> Value:
    if isinstance(alpha, Value):
        return ew.where(ew.less(0, x), x, ew.multiply(activations.elu(x, alpha=1.0), alpha))
    return activations.elu.checked(x, alpha=alpha)


def _gelu(x: Value, approximate: str) -> Value:
    return activations.GELU_FORMS[checks.choice("approximate", approximate, (*activations.GELU_FORMS,))](x)


def _logsumexp(x: Value, axis: Any, keepdims: bool) -> Value:
    return reductions.logsumexp(x, checks.axes(axis, x.shape), checks.flag("keepdims", keepdims))


def _normalize(x: Value, axis: Any, eps: Value | float) -> Value:
    norm = reductions.norm(x, checks.axes(axis, x.shape), True)
    return ew.divide(x, ew.at_least(ew.where(ew.equal(norm, inf), nan, norm), _number("eps", eps)))  # not zeros


def _linear(x: Value, w: Value, bias: Value | None) -> Value:
    if w.ndim != 2 or not symbolic.agree(x.shape[-1:], w.shape[1:]):
        raise ValueError(f"x must have shape (..., in) and w (out, in), got {x.shape} and {w.shape}")
    schema.check_shape("bias", bias, w.shape[:1])
    rows = x if x.ndim > 1 else shapes.reshape(x, (1, x.size))
    return shapes.reshape(products.product(rows, shapes.swap_last_two(w), bias), (*x.shape[:-1], w.shape[0]))


@jit
def _sparse_linear(x: Any, w: Array, bias: Array | None) -> Array:
    with checks.blaming("linear"):
        weight, *biases = traced.floats([w] if bias is None else [w, bias])
        return Traced(sparse.linear(x, weight, next(iter(biases), None)))


def _conv2d(x: Value, w: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any, groups: Any) -> Value:
    stride, padding = checks.pair("stride", stride), checks.convolution_padding("padding", padding)
    window = convolution.window_of(w.shape[2:], stride, padding, checks.pair("dilation", dilation), groups)
    return convolution.conv2d(x, w, bias, **{**window, "groups": checks.count("groups", groups)})


def _conv1d(x: Value, w: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any, groups: Any) -> Value:
    stride, dilation = checks.per_axis("stride", stride, 1), checks.per_axis("dilation", dilation, 1)
    padding = checks.convolution_padding("padding", padding, 1)
    return convolution.conv1d(x, w, bias, stride, padding, dilation, checks.count("groups", groups))


def _pool(x: Value, kind: str, kernel: Any, stride: Any, padding: Any, dilation: Any, *others: Any) -> Value:
    kernel, padding, (ceil_mode, count_padding, divisor) = (
        checks.pair("kernel_size", kernel),
        checks.padding("padding", padding),
        others,
    )
    stride = kernel if stride is None else checks.pair("stride", stride)
    pooling.check_padding(kernel, padding)
    sides = zip(kernel, stride, padding, padding, checks.pair("dilation", dilation))
    axes = [pooling.Sliding(*side, checks.flag("ceil_mode", ceil_mode)) for side in sides]
    divisor = checks.optional(checks.count)("divisor_override", divisor)
    return pooling.sliding_pool(x, axes, kind, checks.flag("count_include_pad", count_padding), divisor)


def _norm(x: Value, weight: Value | None, bias: Value | None, shape: Any, eps: float | None, centred: bool) -> Value:
    shape = tuple(checks.size("normalized_shape", size, 1) for size in (shape if np.iterable(shape) else [shape]))
    schema.check_shape("weight", weight, shape)
    eps = float(np.finfo(x.dtype).eps) if eps is None and not centred else checks.non_negative("eps", eps)
    return rowwise.layer_norm(
        x, weight or sums.filled(shape, 1, x.dtype), bias or sums.filled(shape, 0, x.dtype), eps, centred
    )


@jit
def _one_hot(labels: Any, count: Any) -> Array:
    with checks.blaming("one_hot"):
        labels, count = traced.lift(labels), checks.size("num_classes", count, -1)
        if labels.dtype.kind != "i":
            raise TypeError(f"labels must be integers, got dtype {labels.dtype}")
        count = hosts.size_of((labels.max() + 1).value, 2) if symbolic.same(count, -1) else count
    rule = "labels must not be negative, and must be below num_classes, {size}; got {index}"
    checked = Traced(indexing.check_indices(labels.value, None, count, "one_hot", rule))
    return (checked[..., None] == Traced(indexing.places(count))).astype(np.int64)


def _cosine_similarity(a: Value, b: Value, axis: Any, eps: Value | float) -> Value:
    shape = sums.broadcast_shapes(a.shape, b.shape)
    return sums.sum_over(ew.multiply(*(_normalize(sums.broadcast(x, shape), axis, eps) for x in (a, b))), axis)


@cache
def _loss_function(name: str) -> Function:
    formula, operands = _DEFINITIONS[name]
    return Function(name, lambda *arguments: ew.cast(formula(*arguments), arguments[0].dtype), operands)


def _loss(name: str, options: tuple[Any, ...], *operands: Array) -> Array:
    return _scalar(_loss_function(name).run(options, operands)[0])


def _noise(function: Function, formula: Callable[[Value, Value], Value], x: Array) -> Array:
    if (tracer := ACTIVE.get()) is not None:
        like = traced.operand(x, "x")
        return Traced(formula(Value(like.shape, traced.float_dtype([like])), tracer.noise_state()))
    return function.run((), (x, noise_state()))[0]


_RELU, _SILU, _SIGMOID = map(Function.of, (activations.relu, activations.silu, activations.sigmoid))
_HARDSWISH, _HARDSIGMOID = Function.of(activations.hardswish), Function.of(activations.hardsigmoid)
_SOFTMAX, _LOG_SOFTMAX = Function.of(rowwise.softmax), Function.of(rowwise.log_softmax)
_SEQUENCE_POOL, _SEQUENCE_POSITIONS = Function.of(sequences.sequence_pool), Function.of(sequences.sequence_positions)
_LEAKY_RELU = Function("leaky_relu", _leaky_relu, dict(x=FLOAT))
_ELU, _GELU = Function("elu", _elu, dict(x=FLOAT)), Function("gelu", _gelu, dict(x=FLOAT))
_LOGSUMEXP = Function("logsumexp", _logsumexp, dict(x=FLOAT))
_NORMALIZE = Function("normalize", _normalize, dict(x=FLOAT))
_LINEAR = Function("linear", _linear, dict(x=FLOAT, w=FLOAT, bias=optional(FLOAT)))
_CONV2D = Function("conv2d", _conv2d, dict(x=FLOAT, w=FLOAT, bias=optional(FLOAT)))
_CONV1D = Function("conv1d", _conv1d, dict(x=FLOAT, w=FLOAT, bias=optional(FLOAT)))
_MAX_POOL, _AVG_POOL = (Function(name, _pool, dict(x=FLOAT)) for name in ("max_pool2d", "avg_pool2d"))
_INTERPOLATE = Function("interpolate", resizing.resize, dict(x=FLOAT))
_LAYER_NORM, _RMS_NORM = (
    Function(name, _norm, dict(x=FLOAT, weight=optional(FLOAT), bias=optional(FLOAT)))
    for name in ("layer_norm", "rms_norm")
)
_DROPOUT = Function("dropout", noise.dropout, dict(x=FLOAT, state=INTERNAL, rate=INTERNAL))
_UNCHANGED = Function("dropout", shapes.alias, dict(x=FLOAT))
_COSINE_SIMILARITY = Function("cosine_similarity", _cosine_similarity, dict(x1=FLOAT, x2=FLOAT))
_KL_DIV = Function("kl_div", losses.kl_div, dict(input=FLOAT, target=FLOAT))
_CTC_LOSS = Function("ctc_loss", ctc.ctc_loss, ctc.ctc.inputs)
_RAND = Function("rand_like", noise.uniform_like, dict(x=FLOAT, state=INTERNAL))
_RANDN = Function("randn_like", noise.normal_like, dict(x=FLOAT, state=INTERNAL))
