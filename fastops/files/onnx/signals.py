"""ONNX's Fourier transforms, windows and random numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastops._ops import noise
from fastops._ops.fourier import fourier
from fastops._support import checks, symbolic
from fastops._trace.traced import Traced, active
from fastops.files.onnx.arithmetic import cast
from fastops.files.onnx.elements import DOUBLE, DTYPES, FLOAT, INT32
from fastops.files.onnx.table import Array, arange, lifted, number, operator

LONGEST_MULTIPLIED = 1024  # samples of a real frame, up to which a matrix product beats NumPy's FFT and its copies
# The imaginary part of a real signal's first bin. PyTorch exports atan2 so that exactly 0 would give a phase of -pi,
# where it has pi itself, and so has ONNX Runtime by its rounding. Vocoders such as Kokoro's read that phase.
NUDGE = 1e-30


def _resized(x: Array, length: int) -> Array:
    """(..., n, 1 or 2) as (..., length, 2), cut or filled with zeros."""
    more = symbolic.maximum(length - x.shape[-2], 0)
    return np.pad(lifted(x)[..., :length, :], [*[(0, 0)] * (x.ndim - 2), (0, more), (0, 2 - x.shape[-1])])


def _transformed(x: Array, length: int, onesided: int) -> Array:
    """Along the last axis but one; the last has the real and perhaps the imaginary parts."""
    bins = length // 2 + 1 if onesided else length
    if symbolic.is_symbolic(length) or length > LONGEST_MULTIPLIED or not symbolic.same(x.shape[-2:], (length, 1)):
        return Traced(fourier.checked(_resized(x, length).value, inverse=False))[..., :bins, :]
    turns = np.outer(np.arange(length), np.arange(bins)) % length / length
    basis = np.stack([np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)], 2).round(15) + 0.0  # whole zeros
    nudge = NUDGE * (np.arange(2 * bins) == 1)
    return (lifted(x)[..., 0] @ basis.reshape(length, 2 * bins) + nudge).reshape(*x.shape[:-2], bins, 2)


@operator("DFT", folds=False, known=[1, 2])
def transform(
    x: Array, length: Array = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Array:
    axis = checks.axis(int(number(axis, 1 if opset < 20 else -2)), x.shape)
    x = np.moveaxis(lifted(x), axis, -2)
    is_half = inverse and onesided  # of the spectrum of a real signal
    length = checks.size("dft_length", number(length, 2 * (x.shape[-2] - 1) if is_half else x.shape[-2]), 1)
    if not inverse:
        return np.moveaxis(_transformed(x, length, onesided), -2, axis)
    if is_half:
        x = _resized(x, length // 2 + 1)
        x = np.concatenate([x, x[..., 1 : (length + 1) // 2, :][..., ::-1, :] * np.array([1, -1])], -2)
    y = Traced(fourier.checked(_resized(x, length).value, inverse=True))
    return np.moveaxis(y[..., : 1 if is_half else 2], -2, axis)


@operator("STFT", folds=False, known=[1, 3])
def short_time_transform(
    x: Array, step: Array, window: Array = None, length: Array = None, *, onesided: int = 1
) -> Array:
    x = lifted(x) if x.ndim == 3 else lifted(x)[..., None]
    step = checks.size("frame_step", number(step), 1)
    length = number(length, (x[0] if window is None else window).shape[0])
    if not symbolic.holds((length > 0) & (length <= x.shape[1])):
        raise ValueError(f"a signal of {x.shape[1]} samples has no frame of {length}")
    frames = np.take(x, arange((x.shape[1] - length) // step + 1)[:, None] * step + arange(length), 1)
    return _transformed(frames if window is None else frames * window[:, None], length, onesided)


def _window(terms: tuple[float, ...], size: Array, output_datatype: int = FLOAT, periodic: int = 1) -> Array:
    angles = lifted(arange(number(size))).astype(np.float64) * (2 * np.pi) / (number(size) - (not periodic))
    return cast(sum(term * np.cos(order * angles) for order, term in enumerate(terms)), output_datatype)


WINDOWS: dict[str, Any] = dict(folds=False, known=[0], choices={"output_datatype": DTYPES})
operator("HannWindow", **WINDOWS)(partial(_window, (0.5, -0.5)))
operator("BlackmanWindow", **WINDOWS)(partial(_window, (0.42, -0.5, 0.08)))


@operator("HammingWindow", **WINDOWS)
def hamming(
    size: Array, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = FLOAT, periodic: int = 1, opset: int
) -> Array:
    return _window((alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46), size, output_datatype, periodic)


@operator("MelWeightMatrix", known=range(5), choices={"output_datatype": DTYPES})
def mel_weights(
    bands: Array, length: Array, rate: Array, lowest: Array, highest: Array, output_datatype: int = FLOAT
) -> Array:
    """Triangles between whole bins."""
    bands, length, rate = (checks.integer("a size", int(number(x)), 1, 1 << 20) for x in (bands, length, rate))
    low, high = (2595 * np.log10(1 + float(number(x)) / 700) for x in (lowest, highest))
    edges = (length + 1) * 700 * (10 ** ((low + np.arange(bands + 2) * (high - low) / (bands + 2)) / 2595) - 1) // rate
    bins, start, top, end = np.arange(length // 2 + 1)[:, None], edges[:-2], edges[1:-1], edges[2:]
    slopes = np.where(bins < top, (bins - start) / np.maximum(top - start, 1), (end - bins) / np.maximum(end - top, 1))
    return np.where(bins == top, 1, slopes.clip(0)).astype(DTYPES[output_datatype])


# The model's one stream takes its key from the first `seed`.
RANDOM: dict[str, Any] = dict(folds=False, draws=True, choices={"dtype": DTYPES})


def _drawn(draw: Callable[..., Any], shape: Any, dtype: int) -> Array:
    like: Array = np.broadcast_to(lifted(np.zeros((), np.float64 if dtype == DOUBLE else active().dtype)), shape)
    return Traced(draw(like.value, active().noise_state()))


@operator("RandomNormal", "RandomNormalLike", **RANDOM)
def normal(
    like: Array = None, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float = 0, shape: Any = (),
    types: tuple[int, ...],
) -> Array:  # fmt: skip
    return _drawn(noise.normal_like, shape if like is None else like.shape, dtype or types[0]) * scale + mean


@operator("RandomUniform", "RandomUniformLike", **RANDOM)
def uniform(
    like: Array = None, *, dtype: int = 0, high: float = 1, low: float = 0, seed: float = 0, shape: Any = (),
    types: tuple[int, ...],
) -> Array:  # fmt: skip
    return _drawn(noise.uniform_like, shape if like is None else like.shape, dtype or types[0]) * (high - low) + low


@operator("Bernoulli", **RANDOM)
def bernoulli(chances: Array, *, dtype: int = 0, seed: float = 0) -> Array:
    return cast(_drawn(noise.uniform_like, chances.shape, FLOAT) < chances, dtype or chances.dtype)


@operator("Multinomial", **RANDOM)
def multinomial(logits: Array, *, dtype: int = INT32, sample_size: int = 1, seed: float = 0) -> Array:
    """The largest logit, after Gumbel's noise has been added."""
    rows, classes = logits.shape
    return np.argmax(
        logits[:, None] - np.log(-np.log(_drawn(noise.uniform_like, (rows, sample_size, classes), DOUBLE))), 2
    )
