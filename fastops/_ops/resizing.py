"""Resizing with PyTorch's settings, for `Upsample` and `F.interpolate`."""

from math import floor
from typing import Any

import numpy as np

from fastops._graph.value import Value
from fastops._ops.pooling import adaptive_pool
from fastops._ops.resampling import Interpolation, interpolate
from fastops._ops.shapes import as_one_row, as_sequences
from fastops._support import checks, symbolic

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
    def check_all(name: str, value: Any) -> Any:
        is_many = isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim)
        return tuple(check(name, each) for each in value) if is_many else check(name, value)

    return checks.optional(check_all)


SETTINGS = {
    "size": _one_or_each(lambda name, value: checks.size(name, value, 1, checks.LARGEST_SETTING)),
    "scale_factor": _one_or_each(
        lambda name, value: checks.positive(name, checks.number(name, value, most=checks.LARGEST_SETTING))
    ),
    "mode": checks.one_of(*MODES),
    "align_corners": checks.optional(checks.flag),
    "recompute_scale_factor": checks.optional(checks.flag),
}


def check_settings(size: Any, scale_factor: Any, mode: str, align_corners: bool | None) -> None:
    if (size is None) == (scale_factor is None):
        raise ValueError(f"it takes either size or scale_factor, got {size} and {scale_factor}")
    if align_corners is not None and MODES[mode][0] not in ("linear", "cubic"):
        raise ValueError(f"align_corners is for the linear and cubic modes, not for {mode!r}")


def resize(x: Value, *settings: Any) -> Value:
    size, scale_factor, mode, align_corners, recompute = (
        check(name, each) for (name, check), each in zip(SETTINGS.items(), settings)
    )
    check_settings(size, scale_factor, mode, align_corners)
    kind, ranks = MODES[mode]
    if x.ndim not in ranks or symbolic.is_empty(x.shape[2:]):
        wanted = " or ".join({3: "(N, C, L)", 4: "(N, C, H, W)"}[rank] for rank in ranks)
        raise ValueError(f"with mode={mode!r}, x must have shape {wanted} and a pixel, got {x.shape}")
    given = scale_factor if size is None else size
    if len(each := given if isinstance(given, tuple) else (given,) * (x.ndim - 2)) != x.ndim - 2:
        raise ValueError(f"{given} must have a number for each axis after the channels of x, of shape {x.shape}")

    def along(inputs: int, wanted: Any) -> Interpolation:
        outputs = (
            wanted if size is not None else inputs * int(wanted) if wanted.is_integer() else floor(inputs * wanted)
        )
        if symbolic.holds(outputs < 1):
            raise ValueError(f"scale_factor {wanted} leaves nothing of an axis of {inputs}")
        scale = None if size is not None or recompute or align_corners else wanted
        if kind == "linear" and scale and 1 < scale < 2:  # PyTorch copies an axis that keeps its size
            grows = symbolic.minimum(outputs - inputs, 1)
            scale = scale * grows + (1 - grows)
        return Interpolation(kind, inputs, outputs, scale, "align_corners" if align_corners else "half_pixel")

    axes = [*map(along, x.shape[2:], each)]
    if kind != "area":
        return interpolate(x, axes)
    sides = tuple(axis.outputs for axis in axes)
    return adaptive_pool(x, sides) if x.ndim == 4 else as_sequences(adaptive_pool(as_one_row(x), (1, *sides)))
