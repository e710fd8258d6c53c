"""ONNX's operators of quantisation, exactly as it defines them. dequantising.py spares most files from running them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastops._support import checks, symbolic
from fastops._trace.traced import Traced
from fastops.files.listing import Step
from fastops.files.onnx.elements import BOUNDS, DOUBLE, DTYPES, FLOAT, FLOAT16, INT32, MINIFLOATS, UINT8
from fastops.files.onnx.table import Array, Facts, apply, arange, lifted, operator
from fastops.files.onnx.windows import AUTO_PAD

# The reader's own operators for floats that are quantised and dequantised again. In an int8 predictor they do not
# round, since its products do that for themselves, more finely. But they still clip: a file's range may hide a ReLU.
ROUNDINGS = ROUND, ROUND_DYNAMICALLY = "fastops.Round", "fastops.RoundDynamically"


def fitted(part: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or a zero point, to broadcast with x."""
    if not part.ndim or (part.ndim == 1 and symbolic.same(part.size, 1)):
        return part.reshape(())
    axis = checks.axis(axis, x.shape)
    if block_size:
        places = arange(x.shape[axis]) // block_size
        return np.take(lifted(part) if isinstance(places, Traced) else part, places, axis)
    return part.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def _levels(x: Array, zero: Array, to: int) -> Array:
    """The nearest that the type has, less the zero point, as floats."""
    if to in BOUNDS:
        return np.minimum(np.maximum(np.rint(x), BOUNDS[to][0] - zero), BOUNDS[to][1] - zero)
    form = MINIFLOATS[to]
    x = np.clip(x + zero, -form.largest, form.largest)
    step = np.exp2(np.floor(np.log2(np.maximum(abs(x), 2.0**form.least_exponent))) - form.fraction_bits)
    return np.rint(x / step) * step - zero


def _other_types(step: Step, _: Facts) -> Iterator[str]:
    if step.attributes["types"][-1] not in (*BOUNDS, *MINIFLOATS):
        yield "an unknown type for its result"


def _quantised_type(step: Step) -> int:
    return step.attributes.get("output_dtype") or UINT8


QUANTISING: dict[str, Any] = {"saturate": [1], "precision": [0, FLOAT, FLOAT16, DOUBLE]}


@operator("QuantizeLinear", choices=QUANTISING, gives=_quantised_type, refusals=_other_types)
def quantise(
    x: Array, scale: Array, zero: Array = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0,
    precision: int = 0, saturate: int = 1, types: tuple[int, ...],
) -> Array:  # fmt: skip
    zero = 0 if zero is None else fitted(zero, x, axis, block_size).astype(np.float32)
    y = _levels(x.astype(np.float32) / fitted(scale, x, axis, block_size), zero, types[-1]) + zero
    return y.astype(np.int64 if isinstance(y, Traced) else DTYPES[types[-1]]) if types[-1] in BOUNDS else y


@operator("DequantizeLinear", gives=lambda _: FLOAT)
def dequantise(
    x: Array, scale: Array, zero: Array = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    y = x.astype(np.float32)
    if zero is not None and (isinstance(zero, Traced) or zero.any()):
        y = y - fitted(zero, x, axis, block_size).astype(np.float32)
    return y * fitted(scale, x, axis, block_size)


@operator(ROUND)
def rounded(
    x: Array, scale: Array, zero: Array = None, *, axis: int, block_size: int, to: int, is_exact: bool
) -> Array:
    scale = fitted(scale, x, axis, block_size)
    zero = 0 if zero is None else fitted(zero, x, axis, block_size).astype(np.float32)
    if is_exact or to not in BOUNDS:
        return _levels(x / scale, zero, to) * scale
    return apply("Clip", x, *((np.float32(bound) - zero) * scale for bound in BOUNDS[to]))


def _spread_over_bytes(x: Array) -> tuple[Array, Array]:
    """The scale and the zero point."""
    low, high = np.minimum(x.min(), 0), np.maximum(x.max(), 0)
    scale = np.where(high > low, (high - low) / 255, 1)
    return scale, np.rint(np.clip(-low / scale, 0, 255))


@operator("DynamicQuantizeLinear", folds=False, outputs=3)
def quantise_dynamically(x: Array) -> list[Array]:
    scale, zero = _spread_over_bytes(x := lifted(x))
    return [(_levels(x / scale, zero, UINT8) + zero).astype(np.int64), scale, zero.astype(np.int64)]


@operator(ROUND_DYNAMICALLY, folds=False)
def rounded_dynamically(x: Array, *, is_exact: bool) -> Array:
    if not is_exact:
        return x
    scale, zero = _spread_over_bytes(x := lifted(x))
    return _levels(x / scale, zero, UINT8) * scale


def _centred(x: Array, zero: Array, axis: int) -> Array:
    """In float64, in which sums of products are exact."""
    y = lifted(x).astype(np.float64)
    return y if zero is None else y - (fitted(zero, x, axis, 0) if zero.ndim < 2 else zero)


@operator("MatMulInteger", folds=False)
def multiply_integers(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    return apply("Cast", (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).astype(np.int64), INT32)


@operator("ConvInteger", folds=False, choices=AUTO_PAD)
def convolve_integers(
    x: Array, w: Array, x_zero: Array = None, w_zero: Array = None, *, auto_pad: str = "NOTSET", dilations: Any = (),
    group: int = 1, kernel_shape: Any = (), pads: Any = (), strides: Any = (),
) -> Array:  # fmt: skip
    window = dict(auto_pad=auto_pad, dilations=dilations, kernel_shape=kernel_shape, pads=pads, strides=strides)
    y = apply("Conv", _centred(x, x_zero, 1), _centred(w, w_zero, 0), group=group, **window)
    return apply("Cast", y.astype(np.int64), INT32)
