"""ONNX's Resize and Upsample, in both directions."""

from functools import partial, reduce
from math import floor
from typing import Any

import numpy as np

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import resampling
from fastops._ops.resampling import ROUNDINGS, Interpolation
from fastops._support import checks, symbolic
from fastops._support.arrays import FLOAT32, INT64
from fastops._trace.traced import Traced
from fastops.files.onnx.emitter import Emitter
from fastops.files.onnx.table import Array, lifted, operator, sizes
from fastops.files.onnx.translations import Named, translates
from fastops.files.onnx.windows import separably

# Reading.

RESIZING = {
    "antialias": [0],
    "exclude_outside": [0],
    "coordinate_transformation_mode": resampling.COORDINATES,
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": resampling.ROUNDINGS,
}


@operator("Upsample", folds=False, known=[1], choices={"mode": ("nearest", "linear")})
def upsample(x: Array, scales: Array, *, mode: str = "nearest") -> Traced:
    return resize(x, scales, mode=mode, opset=9)


# `roi` and `extrapolation_value` are for tf_crop_and_resize alone, which is refused.
@operator("Resize", folds=False, known=[1, 2, 3], choices=RESIZING)
def resize(
    x: Array, roi: Array = None, scales: Array = None, wanted: Array = None, *, antialias: int = 0, axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75, exclude_outside: int = 0,
    extrapolation_value: float = 0, keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor", opset: int,
) -> Traced:  # fmt: skip
    coordinates, axes = coordinate_transformation_mode, checks.axes(axes, x.shape)
    if opset < 11:
        scales, coordinates, nearest_mode = roi, "asymmetric", ""
    inputs, settings = [x.shape[axis] for axis in axes], {}
    if wanted is not None and wanted.size:
        targets = _fitted(inputs, sizes(wanted), keep_aspect_ratio_policy)
    else:
        targets = [(_scaled(size, scale), scale) for size, scale in zip(inputs, sizes(scales), strict=True)]
    for axis, size, (outputs, scale) in zip(axes, inputs, targets):
        if (
            coordinates == "align_corners"
            and scale is not None
            and not symbolic.holds(abs(size * scale - outputs) < 1e-4)
        ):
            raise ValueError(
                f"runtimes disagree on align_corners where a scale, {scale}, gives no whole size from {size}"
            )
        if not symbolic.same(outputs, size) or not (scale is None or symbolic.same(scale, 1)):
            kind = mode if mode != "nearest" else nearest_mode or ("floor" if symbolic.holds(scale >= 1) else "ceil")
            settings[axis] = resampling.Interpolation(kind, size, outputs, scale, coordinates, cubic_coeff_a)

    def resampled(images: Value, pair: list[resampling.Interpolation]) -> Any:
        return resampling.resample.checked(images, **resampling.attributes_of(pair))

    if x.dtype.kind == "f":
        return separably(x, settings, resampling.unchanged, resampled)
    y = separably(lifted(x).astype(np.float64), settings, resampling.unchanged, resampled)
    return y.astype(bool if x.dtype == bool else np.int64)  # towards zero, as in ONNX Runtime


def _scaled(size: int, scale: float) -> int:
    """The product is rounded to float32 first, as in ONNX Runtime, so that 10 times 0.7 is 7."""
    if type(scale) is float and scale.is_integer():
        return size * int(scale)
    is_stored = current().for_file and symbolic.is_symbolic(size, scale)  # a file cannot round to float32
    return floor(size * scale * (1 + 2**-24) if is_stored else symbolic.single(size * scale))


def _fitted(inputs: list[int], wanted: list[int], policy: str) -> list[tuple[int, Any]]:
    """Each axis's outputs and scale."""
    ratios = [outputs / size for outputs, size in zip(wanted, inputs, strict=True)]
    if policy == "stretch":
        return [(outputs, None) for outputs in wanted]
    scale = reduce(symbolic.minimum if policy == "not_larger" else symbolic.maximum, ratios)
    return [(floor(size * scale + 0.5), scale) for size in inputs]


# Writing.


@translates("resample")
def _resample(o: Emitter, x: Named, **fields: Any) -> str:
    y, pending = str(x), dict[int, Interpolation]()
    for axis, along in enumerate(resampling.axes_in(fields, x.shape[2:]), 2):
        if symbolic.same((along.inputs, 1 if along.scale is None else along.scale), (along.outputs, 1)):
            continue
        if along.kind.startswith("nearest") and not (type(along.scale) is float and along.scale.is_integer()):
            y = o.Gather(y, _nearest_places(o, along), axis=axis)
        else:
            pending[axis] = along._replace(kind="floor", coordinates="asymmetric") if "nearest" in along.kind else along
    forms = {(each.kind, each.coordinates, each.slope, each.scale is None) for each in pending.values()}
    for group in [pending] if len(forms) == 1 else [{axis: along} for axis, along in pending.items()]:
        y = _resize(o, y, group)
    return y


def _nearest_places(o: Emitter, along: Interpolation) -> str:
    """PyTorch's, whose ties are decided by a product in float32 where Resize has a quotient."""
    real = partial(o.number, dtype=FLOAT32)
    places = o.Range(real(0.5 * (along.kind == "nearest-exact")), real(along.outputs), real(1))
    step = along.inputs / along.outputs if along.scale is None else 1 / along.scale
    return o.Min(o.Cast(o.Mul(places, real(step)), to=INT64), o.number(along.inputs - 1, INT64))


def _resize(o: Emitter, x: str, axes: dict[int, Interpolation]) -> str:
    first, outputs = next(iter(axes.values())), tuple(along.outputs for along in axes.values())
    form = dict(mode="nearest", nearest_mode=first.kind) if first.kind in ROUNDINGS else dict(mode=first.kind)
    resize = partial(
        o.Resize, x, None, coordinate_transformation_mode=first.coordinates, cubic_coeff_a=first.slope, **form
    )
    if first.scale is None:
        return resize(None, outputs, axes=tuple(axes))
    scales: list[Any] = [axes[axis].scale if axis in axes else 1.0 for axis in range(4)]
    if all(type(scale) is float and float(np.float32(scale)) == scale for scale in scales):
        return resize(np.array(scales, FLOAT32))
    # In float32 a scale could give an output too few. Rounded up, it may give one too many, which is cut off.
    raised = [
        o.Unsqueeze(o.number(scale * (1 + 2**-23 * (axis in axes)), FLOAT32), (0,)) for axis, scale in enumerate(scales)
    ]
    return o.Slice(resize(o.Concat(*raised, axis=0)), (0,) * len(axes), outputs, tuple(axes))
