"""Upsampling."""

from numpy.typing import DTypeLike

from fastops._graph.value import Value
from fastops._ops import resizing
from fastops._support import checks
from fastops._support.arrays import Shape
from fastops.layers.base import Layer


class Upsample(Layer):
    """Resizes (N, C, H, W) images or (N, C, L) sequences, up or down, to a `size` or by a `scale_factor`."""

    _settings = resizing.SETTINGS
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
            resizing.check_settings(size, scale_factor, mode, align_corners)

    def _describe(self, x: Value) -> Value:
        return resizing.resize(x, *(getattr(self, name) for name in self._settings))
