"""How products and convolutions read their weights."""

import numpy as np

from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder, Unchanging


def unchanging(weights: Buffer, factor: Buffer | None) -> Unchanging | None:
    """Names the weights, times a factor for each output that was folded into them, if they never change."""
    storage = weights.storage
    if storage.prepared is None:
        return None
    view = storage.offset, weights.offset, weights.shape, weights.strides
    return Unchanging(storage.prepared, (view, factor and factor.storage.offset))


def scaled(b: Builder, weights: Buffer, factor: Buffer | None, axis: int) -> Buffer:
    """Weights that never change, times the factors along an axis. Only packing needs them, so they are not kept."""
    if factor is None:
        return weights
    whole, factors, size = weights.storage.array, factor.storage.array, weights.dtype.itemsize
    assert whole is not None and factors is not None
    view = np.ndarray(weights.shape, whole.dtype, whole, weights.offset * size, [s * size for s in weights.strides])
    result = np.empty_like(view)  # the product is float64, which NumPy rounds a piece at a time
    with np.errstate(all="ignore"):
        return b.fixed(np.multiply(view, factors.reshape(-1, *[1] * (view.ndim - axis - 1)), result))
