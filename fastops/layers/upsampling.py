"""Upsampling."""

from math import floor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastops._graph.value import Value
from fastops._ops.pooling import adaptive_pool
from fastops._ops.resampling import Interpolation, interpolate
from fastops._ops.shapes import as_one_row, as_sequences
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops.layers.base import Layer

# Each mode's kind of interpolation, and the numbers of axes that x may have.
MODES = {
    "nearest": ("nearest", (3, 4)),
    "nearest-exact": ("nearest-exact", (3, 4)),
    "area": ("area", (3, 4)),
    "linear": ("linear", (3,)),
    "bilinear": ("linear", (4,)),
    "bicubic": ("cubic", (4,)),
}


def _one_or_each(check: checks.Check) -> checks.Check:
    return checks.optional(
        lambda name, value: tuple(check(name, each) for each in value) if np.ndim(value) else check(name, value)
    )


def _factor(name: str, value: Any) -> float:
    return checks.positive(name, checks.number(name, value, most=checks.LARGEST_SETTING))


class Upsample(Layer):
    """Resizes (N, C, H, W) images or (N, C, L) sequences, up or down, to a `size` or by a `scale_factor`."""

    _settings = {
        "size": _one_or_each(checks.count),
        "scale_factor": _one_or_each(_factor),
        "mode": checks.one_of(*MODES),
        "align_corners": checks.optional(checks.flag),
        "recompute_scale_factor": checks.optional(checks.flag),
    }
    size: int | Shape | None = None
    scale_factor: float | tuple[float, ...] | None = None
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def __init__(
        self,
        size: int | Shape | None = None,
        scale_factor: float | tuple[float, ...] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor
        with checks.blaming(self.name):
            self._check_settings()

    def _check_settings(self) -> None:
        if (self.size is None) == (self.scale_factor is None):
            raise ValueError(f"it takes either size or scale_factor, got {self.size} and {self.scale_factor}")
        if self.align_corners is not None and MODES[self.mode][0] not in ("linear", "cubic"):
            raise ValueError(f"align_corners is for the linear and cubic modes, not for {self.mode!r}")

    def _describe(self, x: Value) -> Value:
        self._check_settings()
        kind, ranks = MODES[self.mode]
        if x.ndim not in ranks or symbolic.is_empty(x.shape[2:]):
            wanted = " or ".join({3: "(N, C, L)", 4: "(N, C, H, W)"}[rank] for rank in ranks)
            raise ValueError(f"with mode={self.mode!r}, x must have shape {wanted} and a pixel, got {x.shape}")
        given: Any = self.scale_factor if self.size is None else self.size
        if len(each := given if isinstance(given, tuple) else (given,) * (x.ndim - 2)) != x.ndim - 2:
            raise ValueError(f"{given} must have a number for each axis after the channels of x, of shape {x.shape}")
        axes = [self._along(kind, inputs, wanted) for inputs, wanted in zip(x.shape[2:], each)]
        if kind != "area":
            return interpolate(x, axes)
        size = tuple(axis.outputs for axis in axes)
        return adaptive_pool(x, size) if x.ndim == 4 else as_sequences(adaptive_pool(as_one_row(x), (1, *size)))

    def _along(self, kind: str, inputs: int, wanted: Any) -> Interpolation:
        outputs = wanted if self.size else inputs * int(wanted) if wanted.is_integer() else floor(inputs * wanted)
        if symbolic.holds(outputs < 1):
            raise ValueError(f"scale_factor {wanted} leaves nothing of an axis of {inputs}")
        scale = None if self.size or self.recompute_scale_factor or self.align_corners else wanted
        if kind == "linear" and scale and 1 < scale < 2:  # PyTorch copies an axis that keeps its size
            grows = symbolic.minimum(outputs - inputs, 1)
            scale = scale * grows + (1 - grows)
        return Interpolation(kind, inputs, outputs, scale, "align_corners" if self.align_corners else "half_pixel")
