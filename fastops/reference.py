"""The plain NumPy definition of each operation: slow, readable, and the oracle of the tests.

Everything is computed in float64, and nothing is checked. `name_grad(dy, ...)` is the gradient of `name`.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

Array = np.ndarray


def _f64(x: Any) -> Array:
    return np.asarray(x, np.float64)


def _weighted(weight: Any, x: Any) -> Array:
    """weight * x, where a weight of 0 gives 0 for an infinite x too."""
    return weight * np.where((weight == 0) & np.isinf(x), 0, x)


def _pair(value: Any) -> tuple[int, int]:
    return tuple(value) if np.ndim(value) else (value, value)


# Lower precision: the values that an operand is rounded to. These follow the kernels' float32 arithmetic.


def as_bfloat16(x: Any) -> Array:
    """To the nearest, and ties to even."""
    bits = np.asarray(x, np.float32).view(np.uint32)
    return _f64(((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))


def as_int8_samples(x: Any) -> Array:
    """Each x[i] takes 256 evenly spaced values that span its range and include zero."""
    rows, share = np.asarray(x, np.float32).reshape(len(x), math.prod(np.shape(x)[1:])), np.float32(1 / 255)
    low, high = rows.min(1, initial=0, keepdims=True), rows.max(1, initial=0, keepdims=True)
    scale = np.maximum(high * share - low * share, np.finfo(np.float32).tiny)
    zero = np.rint(-low * (1 / scale))
    return ((np.minimum(np.rint(_f64(rows * (1 / scale)) + zero), 255) - zero) * scale).reshape(np.shape(x))


def as_int8_weights(w: Any) -> Array:
    """Of (outputs, inputs, ...). Each output has a scale, at which no four neighbouring inputs can overflow int16.

    Those are inputs {0, 1, 4, 5} of each eight, and {2, 3, 6, 7}. Their weights of one sign come to 126 at most.
    The scale is then fitted to the integers by least squares.
    """
    w = np.asarray(w, np.float32)
    eights = np.pad(np.moveaxis(w, 1, -1), [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[1] % 8)]).reshape(len(w), -1, 8)
    fours = [eights[..., [k, k + 2]] * np.float32(1 / 126) for k in (0, 1, 4, 5)]
    largest = np.max([sum(np.maximum(sign * each, 0) for each in fours) for sign in (1, -1)], (0, 2, 3))
    scale = np.maximum(largest, np.finfo(np.float32).tiny).reshape(-1, *[1] * (w.ndim - 1))
    exact, axes = _f64(w * (1 / scale)), tuple(range(1, w.ndim))
    whole = np.rint(exact)
    squares = np.maximum((whole * whole).sum(axes, keepdims=True), 1)
    return whole * scale * (1 + (whole * (exact - whole)).sum(axes, keepdims=True) / squares)


# FC, softplus and FSP


def _matrices(x: Array, w: Array, k: int, weight_format: str) -> tuple[Array, Array]:
    """x as (rows, in) and w as (in, out)."""
    rows, features = math.prod(x.shape[:k]), math.prod(x.shape[k:])
    w = w.reshape(features, w.shape[-1]) if weight_format == "io" else w.reshape(len(w), features).T
    return x.reshape(rows, features), w


def fc(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    in_num_col_dims: int = 1,
    weight_format: str = "oi",
    activation: str | None = None,
) -> Array:
    rows, matrix = _matrices(_f64(x), _f64(w), in_num_col_dims, weight_format)
    y = rows @ matrix + (0 if bias is None else _f64(bias))
    y = relu(y) if activation == "relu" else softplus(y) if activation == "softplus" else y
    return y.reshape(*np.shape(x)[:in_num_col_dims], matrix.shape[1])


def fc_grad(
    dy: Any,
    x: Any,
    w: Any,
    *,
    in_num_col_dims: int = 1,
    weight_format: str = "oi",
    activation: str | None = None,
    y: Any = None,
    need_dx: bool = True,
    need_dw: bool = True,
    need_db: bool = True,
) -> tuple[Any, Any, Any]:
    rows, matrix = _matrices(_f64(x), _f64(w), in_num_col_dims, weight_format)
    dy = relu_grad(dy, y) if activation == "relu" else _f64(dy) * -np.expm1(-_f64(y)) if activation else _f64(dy)
    dy = dy.reshape(len(rows), matrix.shape[1])
    dx, dw = (
        (dy @ matrix.T).reshape(np.shape(x)),
        (rows.T @ dy if weight_format == "io" else dy.T @ rows).reshape(np.shape(w)),
    )
    return dx if need_dx else None, dw if need_dw else None, dy.sum(0) if need_db else None


def softplus(x: Any, beta: float = 1.0, threshold: float | None = None) -> Array:
    z = beta * _f64(x)
    y = (np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))) / beta
    return y if threshold is None else np.where(z > threshold, _f64(x), y)


def softplus_grad(dy: Any, x: Any, beta: float = 1.0, threshold: float | None = None) -> Array:
    z = beta * _f64(x)
    return _f64(dy) * (sigmoid(z) if threshold is None else np.where(z > threshold, 1, sigmoid(z)))


def fsp(x: Any, y: Any) -> Array:
    return np.einsum("nchw,ndhw->ncd", _f64(x), _f64(y)) / math.prod(np.shape(x)[2:])


def fsp_grad(dout: Any, x: Any, y: Any, *, need_dx: bool = True, need_dy: bool = True) -> tuple[Any, Any]:
    dout = _f64(dout) / math.prod(np.shape(x)[2:])
    dx, dy = np.einsum("ncd,ndhw->nchw", dout, _f64(y)), np.einsum("ncd,nchw->ndhw", dout, _f64(x))
    return dx if need_dx else None, dy if need_dy else None


# Activations


def relu(x: Any) -> Array:
    return np.maximum(_f64(x), 0)


def relu_grad(dy: Any, x: Any) -> Array:
    return np.where(_f64(x) <= 0, 0, _f64(dy))


def sigmoid(x: Any) -> Array:
    decay = np.exp(-np.abs(_f64(x)))
    return np.where(_f64(x) < 0, decay, 1) / (1 + decay)


def sigmoid_grad(dy: Any, x: Any) -> Array:
    return dy * sigmoid(x) * sigmoid(-_f64(x))


def tanh(x: Any) -> Array:
    return np.tanh(_f64(x))


def tanh_grad(dy: Any, x: Any) -> Array:
    return 4 * sigmoid_grad(dy, 2 * _f64(x))


def elu(x: Any, alpha: float = 1.0) -> Array:
    return np.where(_f64(x) > 0, x, alpha * np.expm1(np.minimum(_f64(x), 0)))


def elu_grad(dy: Any, x: Any, alpha: float = 1.0) -> Array:
    return dy * np.where(_f64(x) > 0, 1, alpha * np.exp(np.minimum(_f64(x), 0)))


def _normal_cdf(x: Array) -> Array:
    return np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Array:
    return np.where(_f64(x) > 0, x, _weighted(negative_slope, _f64(x)))


def silu(x: Any) -> Array:
    return _weighted(sigmoid(x), _f64(x))


def hardsigmoid(x: Any) -> Array:
    return np.clip(_f64(x) / 6 + 0.5, 0, 1)


def hardswish(x: Any) -> Array:
    return _weighted(hardsigmoid(x), _f64(x))


def gelu(x: Any, approximate: str = "none") -> Array:
    x = _f64(x)
    return _weighted(
        _normal_cdf(x) if approximate == "none" else sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), x
    )


def gelu_grad(dy: Any, x: Any) -> Array:
    x = _f64(x)
    return dy * (_normal_cdf(x) + _weighted(np.exp(-x * x / 2), x) / math.sqrt(2 * math.pi))


def log_softmax(x: Any, axis: int = -1) -> Array:
    """A single +inf takes all the probability."""
    x = _f64(x)
    first = x.argmax(axis, keepdims=True)
    largest, others = np.take_along_axis(x, first, axis), np.ones(x.shape, bool)
    np.put_along_axis(others, first, ~(largest > -np.inf), axis)  # -inf and NaN do not cancel
    shifted = np.subtract(x, largest, out=np.zeros_like(x), where=others)
    return shifted - np.log1p((np.exp(shifted) * others).sum(axis, keepdims=True))


def softmax(x: Any, axis: int = -1) -> Array:
    return np.exp(log_softmax(x, axis))


def logsumexp(x: Any, axis: Any = -1, keepdims: bool = False) -> Array:
    top = np.nan_to_num(_f64(x).max(axis, keepdims=True, initial=-np.inf), posinf=0, neginf=0)
    return np.log(np.exp(_f64(x) - top).sum(axis, keepdims=keepdims)) + (top if keepdims else top.squeeze(axis))


def normalize(x: Any, axis: Any = -1, *, eps: float = 1e-12) -> Array:
    return x / np.maximum(np.sqrt((_f64(x) ** 2).sum(axis, keepdims=True)), eps)


def cosine_similarity(x1: Any, x2: Any, axis: int = 1, eps: float = 1e-8) -> Array:
    a, b = (normalize(x, axis, eps=eps) for x in np.broadcast_arrays(x1, x2))
    return (a * b).sum(axis)


def linear(x: Any, w: Any, bias: Any = None) -> Array:
    return _f64(x) @ _f64(w).T + (0 if bias is None else bias)


def softmax_grad(dy: Any, x: Any, axis: int = -1) -> Array:
    y = softmax(x, axis)
    return y * (dy - (dy * y).sum(axis, keepdims=True))


def dropout(x: Any, kept: Any, p: float = 0.5) -> Array:
    """`kept` is the mask. This is its own gradient."""
    return _weighted(np.asarray(kept) * (1 / (1 - p) if p < 1 else 0), _f64(x))


# Convolution and pooling


def _taps(x: Array, w: Array, stride: Any, padding: Any, dilation: Any) -> Iterator[tuple[int, int, Any]]:
    """Each tap, and the pixels of the padded x that it meets."""
    (sy, sx), (py, px), (dy, dx), (ky, kx) = _pair(stride), _pair(padding), _pair(dilation), w.shape[2:]
    height, width = x.shape[2] + 2 * py - (ky - 1) * dy, x.shape[3] + 2 * px - (kx - 1) * dx
    for i, j in np.ndindex(ky, kx):
        yield i, j, np.s_[..., i * dy : i * dy + height : sy, j * dx : j * dx + width : sx]


def _grouped(x: Array, groups: int, padding: Any = 0) -> Array:
    """(N, groups, C / groups, H, W), padded."""
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in _pair(padding))])
    return x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])


def conv2d(
    x: Any, w: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Array:
    x, w = _f64(x), _f64(w)
    padded, filters = _grouped(x, groups, padding), w.reshape(groups, -1, *w.shape[1:])
    y: Any = sum(
        np.einsum("ngchw,goc->ngohw", padded[at], filters[..., i, j], optimize=True)
        for i, j, at in _taps(x, w, stride, padding, dilation)
    )
    return y.reshape(len(x), len(w), *y.shape[3:]) + (0 if bias is None else _f64(bias)[:, None, None])


def conv2d_grad(
    dy: Any, x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> tuple[Array, Array, Array]:
    """(dx, dw, db)."""
    dy, x, w, (py, px) = _f64(dy), _f64(x), _f64(w), _pair(padding)
    padded, filters, grouped = _grouped(x, groups, padding), w.reshape(groups, -1, *w.shape[1:]), _grouped(dy, groups)
    dx, dw = np.zeros_like(padded), np.zeros_like(filters)
    for i, j, at in _taps(x, w, stride, padding, dilation):
        dx[at] += np.einsum("ngohw,goc->ngchw", grouped, filters[..., i, j], optimize=True)
        dw[..., i, j] = np.einsum("ngohw,ngchw->goc", grouped, padded[at], optimize=True)
    return dx[..., py : py + x.shape[2], px : px + x.shape[3]].reshape(x.shape), dw.reshape(w.shape), dy.sum((0, 2, 3))


def conv_transpose2d(
    x: Any, w: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0, groups: int = 1
) -> Array:
    axes = zip(np.shape(x)[2:], np.shape(w)[2:], _pair(stride), _pair(padding), _pair(output_padding))
    sizes = [(size - 1) * step + kernel - 2 * cut + extra for size, kernel, step, cut, extra in axes]
    y = conv2d_grad(x, np.zeros((len(x), np.shape(w)[1] * groups, *sizes)), w, stride, padding, 1, groups)[0]
    return y if bias is None else y + _per_channel(bias, y)


def resize_linear(x: Any, size: Any, align_corners: bool = False) -> Array:
    """Resizes the axes after the channels."""
    for axis, (old, new) in enumerate(zip(np.shape(x)[2:], size), 2):
        places = np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * old / new - 0.5
        shares = np.array([np.interp(places, np.arange(old), unit) for unit in np.eye(old)])
        x = np.moveaxis(np.moveaxis(_f64(x), axis, -1) @ shares, -1, axis)
    return x


Windows = list[list[tuple[slice, int]]]  # for both axes: each window's pixels, and its size with the padding


def sliding_windows(
    shape: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False
) -> Windows:
    axes = []
    for size, k, s, p in zip(
        shape[2:], _pair(kernel_size), _pair(kernel_size if stride is None else stride), _pair(padding)
    ):
        starts = range(-p, min(size, size + p - k + (s if ceil_mode else 1)), s)
        axes.append([(slice(max(start, 0), start + k), min(k, size + p - start)) for start in starts])
    return axes


def adaptive_windows(shape: Any, output_size: Any) -> Windows:
    cuts = [
        [slice(i * size // n, -(-(i + 1) * size // n)) for i in range(n)]
        for size, n in zip(shape[2:], _pair(output_size))
    ]
    return [[(cut, cut.stop - cut.start) for cut in axis] for axis in cuts]


def _each_window(windows: Windows) -> Iterator[tuple[Any, Any, int]]:
    for (i, (rows, height)), (j, (columns, width)) in (
        (a, b) for a in enumerate(windows[0]) for b in enumerate(windows[1])
    ):
        yield np.s_[:, :, i, j], np.s_[:, :, rows, columns], height * width


def max_pool2d(x: Any, windows: Windows) -> Array:
    y = np.empty((*np.shape(x)[:2], *map(len, windows)))
    for output, window, _ in _each_window(windows):
        y[output] = _f64(x)[window].max((2, 3))
    return y


def max_pool2d_grad(dy: Any, x: Any, windows: Windows) -> Array:
    dx = np.zeros(np.shape(x))
    for output, window, _ in _each_window(windows):
        *batch, height, width = dx[window].shape
        first = _f64(x)[window].reshape(*batch, height * width).argmax(2)
        chosen = np.arange(height * width).reshape(height, width) == first[..., None, None]
        dx[window] += np.where(chosen, dy[output][..., None, None], 0)
    return dx


def avg_pool2d(x: Any, windows: Windows, count_include_pad: bool = True) -> Array:
    y = np.empty((*np.shape(x)[:2], *map(len, windows)))
    for output, window, size in _each_window(windows):
        pixels = _f64(x)[window]
        y[output] = pixels.sum((2, 3)) / (size if count_include_pad else math.prod(pixels.shape[2:]))
    return y


def avg_pool2d_grad(dy: Any, x: Any, windows: Windows, count_include_pad: bool = True) -> Array:
    dx = np.zeros(np.shape(x))
    for output, window, size in _each_window(windows):
        dx[window] += _f64(dy)[output][..., None, None] / (
            size if count_include_pad else math.prod(dx[window].shape[2:])
        )
    return dx


# Recurrent layers: one direction of one layer, over (steps, N, features). Each gives every step's h.


def lstm(x: Any, h: Any, c: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> tuple[Array, Array]:
    """Each step's h, and the last cell."""
    outputs = []
    for step in x:
        enter, forget, proposal, show = np.split(linear(step, w_ih, b_ih) + linear(h, w_hh, b_hh), 4, 1)
        c = sigmoid(forget) * c + sigmoid(enter) * np.tanh(proposal)
        outputs.append(h := sigmoid(show) * np.tanh(c))
    return np.stack(outputs), c


def gru(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Array:
    outputs = []
    for step in x:
        new, old = np.split(linear(step, w_ih, b_ih), 3, 1), np.split(linear(h, w_hh, b_hh), 3, 1)
        reset, update = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
        outputs.append(h := update * h + (1 - update) * np.tanh(new[2] + reset * old[2]))
    return np.stack(outputs)


# Attention and ragged batches


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    offsets: Any = None,
    window: int | None = None,
    relative_bias: Any = None,
) -> Array:
    q, k, v = _f64(q), _f64(k), _f64(v)
    if offsets is not None:
        sequences = zip(*(np.split(x.swapaxes(0, 1), offsets[1:-1], 1) for x in (q, k, v)))
        results = [
            attention(*each, is_causal=is_causal, scale=scale, window=window, relative_bias=relative_bias)
            for each in sequences
        ]
        return np.concatenate(results, 1).swapaxes(0, 1)
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if np.asarray(mask).dtype == bool else mask)
    ahead = np.arange(k.shape[-2]) - np.arange(q.shape[-2])[:, None]
    if relative_bias is not None:
        most = np.shape(relative_bias)[1] // 2
        scores = scores + _f64(relative_bias)[:, ahead.clip(-most, most) + most]
    if window is not None:
        scores = np.where(abs(ahead) <= window, scores, -np.inf)
    if is_causal:
        scores = np.where(np.tri(scores.shape[-2], scores.shape[-1]) == 1, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(float).min))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ v  # the sum is 0 where no key is seen


def sequence_pool(x: Any, offsets: Any, mode: str = "mean") -> Array:
    x, pooled = _f64(x), np.zeros((len(offsets) - 1, *np.shape(x)[1:]))
    for index, (start, end) in enumerate(zip(offsets[:-1], offsets[1:])):
        if end > start:
            pooled[index] = x[start] if mode == "first" else getattr(np, mode)(x[start:end], axis=0)
    return pooled


def sequence_positions(x: Any, offsets: Any) -> Array:
    return np.arange(len(x)) - np.repeat(offsets[:-1], np.diff(offsets))


# Normalisation


def _standardise(x: Any, axes: tuple[int, ...], eps: float) -> tuple[Array, Array]:
    x = _f64(x)
    deviation = np.sqrt(x.var(axes, keepdims=True) + eps)
    return (x - x.mean(axes, keepdims=True)) / deviation, deviation


def _standardise_grad(dy: Array, x: Any, axes: tuple[int, ...], eps: float) -> Array:
    normal, deviation = _standardise(x, axes, eps)
    return (dy - dy.mean(axes, keepdims=True) - normal * (dy * normal).mean(axes, keepdims=True)) / deviation


def _per_channel(values: Any, x: Any) -> Array:
    return _f64(values).reshape(-1, *[1] * (np.ndim(x) - 2))


def _batch_normal(x: Any, statistics: Any, eps: float) -> tuple[Array, Array]:
    if statistics is None:
        return _standardise(x, (0, *range(2, np.ndim(x))), eps)
    deviation = np.sqrt(_per_channel(statistics[1], x) + eps)
    return (x - _per_channel(statistics[0], x)) / deviation, deviation


def batch_norm(x: Any, weight: Any, bias: Any, statistics: Any = None, eps: float = 1e-5) -> Array:
    """`statistics` is (running mean, running variance) in eval mode, and None in training."""
    return _batch_normal(x, statistics, eps)[0] * _per_channel(weight, x) + _per_channel(bias, x)


def batch_norm_grad(
    dy: Any, x: Any, weight: Any, statistics: Any = None, eps: float = 1e-5
) -> tuple[Array, Array, Array]:
    """(dx, dweight, dbias)."""
    (normal, deviation), axes, scaled = (
        _batch_normal(x, statistics, eps),
        (0, *range(2, np.ndim(x))),
        dy * _per_channel(weight, x),
    )
    dx = _standardise_grad(scaled, x, axes, eps) if statistics is None else scaled / deviation
    return dx, (dy * normal).sum(axes), _f64(dy).sum(axes)


def group_norm(x: Any, groups: int, weight: Any, bias: Any, eps: float = 1e-5) -> Array:
    normal = _standardise(np.reshape(x, (len(x), groups, -1)), (2,), eps)[0].reshape(np.shape(x))
    return normal * _per_channel(weight, x) + _per_channel(bias, x)


def rms_norm(x: Any, weight: Any, eps: float) -> Array:
    return x / np.sqrt((_f64(x) ** 2).mean(tuple(range(-np.ndim(weight), 0)), keepdims=True) + eps) * weight


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Array:
    return _standardise(x, tuple(range(-np.ndim(weight), 0)), eps)[0] * weight + bias


def layer_norm_grad(dy: Any, x: Any, weight: Any, eps: float = 1e-5) -> tuple[Array, Array, Array]:
    """(dx, dweight, dbias)."""
    features, samples = tuple(range(-np.ndim(weight), 0)), tuple(range(np.ndim(x) - np.ndim(weight)))
    dx = _standardise_grad(_f64(dy) * weight, x, features, eps)
    return dx, (dy * _standardise(x, features, eps)[0]).sum(samples), _f64(dy).sum(samples)


def _channel_sums(x: Array, before: int, after: int) -> Array:
    return np.stack([x[:, max(c - before, 0) : c + after + 1].sum(1) for c in range(x.shape[1])], 1)


def lrn(x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Array:
    return x * (k + alpha / size * _channel_sums(_f64(x) ** 2, size // 2, (size - 1) // 2)) ** -beta


def lrn_grad(dy: Any, x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Array:
    x = _f64(x)
    base = k + alpha / size * _channel_sums(x**2, size // 2, (size - 1) // 2)
    pull = _channel_sums(dy * x * base ** (-beta - 1), (size - 1) // 2, size // 2)
    return dy * base**-beta - 2 * alpha * beta / size * x * pull


# Losses: (value, gradient)


def _reduced(losses: Array, grad: Array, reduction: str, count: float | None = None) -> tuple[Any, Array]:
    """From each loss and the gradient of their sum. The mean is over `count`, by default their number."""
    if reduction == "none":
        return losses, grad
    count = 1 if reduction == "sum" else losses.size if count is None else count
    return (float(losses.sum() / count), grad / count) if count else (math.nan, np.zeros_like(grad))


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    weight: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> tuple[Any, Array]:
    log_p, labels = np.moveaxis(log_softmax(logits, 1), 1, -1), np.asarray(labels)
    classes, count = np.arange(log_p.shape[-1]), None
    weights = np.ones(len(classes)) if weight is None else _f64(weight)
    if labels.dtype.kind == "f" and labels.shape == np.shape(logits):
        wanted, ignored = np.moveaxis(_f64(labels), 1, -1), np.zeros(log_p.shape[:-1], bool)
    else:
        labels = labels.reshape(*log_p.shape[:-1], 1)
        wanted, ignored = labels == classes, labels[..., 0] == ignore_index
        weights = _weighted(labels != ignore_index, weights)
        count = _weighted(wanted, weights).sum()
    target = _weighted((1 - label_smoothing) * wanted + label_smoothing / len(classes), weights)
    whole = target.sum(-1, keepdims=True)  # the gradient is whole * p - target, which cancels where p is nearly 1
    grad = np.where(log_p > -1, whole * np.expm1(log_p) + (whole - target), whole * np.exp(log_p) - target)
    grad[ignored] = 0
    return _reduced(-(target * np.where(target == 0, 0, log_p)).sum(-1), np.moveaxis(grad, -1, 1), reduction, count)


def bce_with_logits(
    logits: Any, targets: Any, *, weight: Any = None, pos_weight: Any = None, reduction: str = "mean"
) -> tuple[Any, Array]:
    x, off = _f64(logits), 1 - _f64(targets)
    on = _weighted(_f64(targets), 1 if pos_weight is None else _f64(pos_weight))
    if weight is not None:
        on, off = _weighted(_f64(weight), on), _weighted(_f64(weight), off)
    losses = _weighted(on, softplus(-x)) + _weighted(off, softplus(x))
    return _reduced(losses, off * sigmoid(x) - on * sigmoid(-x), reduction)


def mse_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> tuple[Any, Array]:
    gap = _f64(prediction) - _f64(target)
    return _reduced(gap**2, 2 * gap, reduction)


def l1_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> tuple[Any, Array]:
    gap = _f64(prediction) - _f64(target)
    return _reduced(np.abs(gap), np.sign(gap), reduction)


def huber_loss(prediction: Any, target: Any, *, delta: float = 1.0, reduction: str = "mean") -> tuple[Any, Array]:
    gap = _f64(prediction) - _f64(target)
    losses = np.where(np.abs(gap) < delta, gap**2 / 2, delta * (np.abs(gap) - delta / 2))
    return _reduced(losses, np.clip(gap, -delta, delta), reduction)


def kd_loss(
    student_logits: Any, teacher_logits: Any, *, temperature: float = 4.0, reduction: str = "mean"
) -> tuple[Any, Array]:
    student, teacher = log_softmax(_f64(student_logits) / temperature), log_softmax(_f64(teacher_logits) / temperature)
    p, q = np.exp(teacher), np.exp(student)
    gap = np.subtract(teacher, student, out=np.zeros_like(p), where=p != 0)  # 0 log 0 = 0
    return _reduced(temperature**2 * (p * gap).sum(1), temperature * (q - p), reduction)


def kl_div(input: Any, target: Any) -> Array:
    """Of each element."""
    return _weighted(target, np.log(np.where(_f64(target) == 0, 1, target)) - _f64(input))


def ctc_loss(log_probs: Any, labels: Any, blank: int = 0) -> float:
    """Of one sample, whose log_probs are (steps, classes). A path goes through the labels with blanks between them."""
    path = np.full(2 * len(labels) + 1, blank)
    path[1::2] = labels
    may_skip = np.append([False] * 2, path[2:] != path[:-2])[: len(path)]
    reached = np.where(np.arange(len(path)) == 0, 0, -np.inf)
    for step in _f64(log_probs):
        before = np.append([-np.inf] * 2, reached)
        reached = np.logaddexp.reduce([reached, before[1:-1], np.where(may_skip, before[:-2], -np.inf)]) + step[path]
    return -np.logaddexp.reduce(reached[-2:])


def fsp_loss(student_pair: Any, teacher_pair: Any, *, reduction: str = "mean") -> tuple[Any, tuple[Array, ...]]:
    def windows(pair: Any) -> list[Windows]:
        return [adaptive_windows(np.shape(m), np.minimum(*(np.shape(n)[2:] for n in pair))) for m in pair]

    student, teacher = (list(map(max_pool2d, pair, windows(pair))) for pair in (student_pair, teacher_pair))
    value, dout = mse_loss(fsp(*student), fsp(*teacher), reduction=reduction)
    return value, tuple(map(max_pool2d_grad, fsp_grad(dout, *student), student_pair, windows(student_pair)))


# Updates


def sgd(
    w: Any,
    grad: Any,
    velocity: Any,
    lr: float,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> tuple[Array, Array]:
    """The next (w, velocity); the velocity starts at 0."""
    grad = _f64(grad) + weight_decay * _f64(w)
    velocity = momentum * velocity + grad
    return w - lr * (grad + momentum * velocity if nesterov else velocity), velocity


def adam(
    w: Any,
    grad: Any,
    mean: Any,
    square: Any,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
) -> tuple[Array, Array, Array]:
    """The next (w, mean, square); the moments start at 0 and `step` at 1. `decoupled` makes it AdamW."""
    w, grad = (_f64(w) * (1 - lr * weight_decay), _f64(grad)) if decoupled else (_f64(w), grad + weight_decay * _f64(w))
    mean, square = betas[0] * mean + (1 - betas[0]) * grad, betas[1] * square + (1 - betas[1]) * grad**2
    return w - lr * mean / (1 - betas[0] ** step) / (np.sqrt(square / (1 - betas[1] ** step)) + eps), mean, square


def rmsprop(
    w: Any,
    grad: Any,
    square: Any,
    velocity: Any,
    lr: float = 0.01,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
) -> tuple[Array, Array, Array]:
    """The next (w, square, velocity); the last two start at 0."""
    grad = _f64(grad) + weight_decay * _f64(w)
    square = alpha * square + (1 - alpha) * grad**2
    velocity = momentum * velocity + grad / (np.sqrt(square) + eps)
    return w - lr * velocity, square, velocity
