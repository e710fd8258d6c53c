"""Pooling."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastops._graph import schema
from fastops._graph.value import Value
from fastops._ops.pooling import adaptive_pool, check_padding, sliding_pool
from fastops._ops.reductions import mean
from fastops._plan.pool import Sliding
from fastops._support import checks
from fastops._support.arrays import Shape
from fastops.layers.base import Layer


def _settings_for(axes: int, **others: checks.Check) -> dict[str, checks.Check]:
    each = partial(checks.per_axis, axes=axes)
    return {"kernel_size": each, "stride": each, "padding": partial(each, least=0), "ceil_mode": checks.flag, **others}


class _SlidingPool(Layer):
    kernel_size: Any  # these three are stored as tuples, with a number for each axis
    stride: Any
    padding: Any

    def _set_windows(self, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> None:
        self.kernel_size, self.padding, self.ceil_mode = kernel_size, padding, ceil_mode
        self.stride = kernel_size if stride is None else stride
        with checks.blaming(self.name):
            self._check_padding()

    def _check_padding(self) -> None:
        check_padding(self.kernel_size, self.padding)

    def _describe(self, x: Value) -> Value:
        self._check_padding()
        return self._pool(x)

    def _axes(self, dilation: Shape) -> list[Sliding]:
        axes = zip(self.kernel_size, self.stride, self.padding, self.padding, dilation)
        return [Sliding(*axis, self.ceil_mode) for axis in axes]

    def _pool(self, x: Value) -> Value:
        raise NotImplementedError


class _MaxPool(_SlidingPool):
    dilation: Any = (1, 1)

    @checks.shared_constructor
    def __init__(
        self,
        kernel_size: int | Shape,
        stride: int | Shape | None = None,
        padding: int | Shape = 0,
        dilation: int | Shape = 1,
        *,
        ceil_mode: bool = False,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self._set_windows(kernel_size, stride, padding, ceil_mode)
        self.dilation = dilation

    def _pool(self, x: Value) -> Value:
        return sliding_pool(x, self._axes(self.dilation), "max")


class MaxPool2d(_MaxPool):
    """The largest value of each window. Of equal ones, the first gets the gradient."""

    _settings = _settings_for(2, dilation=checks.pair)


class MaxPool1d(_MaxPool):
    """`MaxPool2d` for (N, C, L) sequences."""

    _settings = _settings_for(1, dilation=partial(checks.per_axis, axes=1))
    dilation = (1,)


class _AvgPool(_SlidingPool):
    divisor_override: int | None = None

    @checks.shared_constructor
    def __init__(
        self,
        kernel_size: int | Shape,
        stride: int | Shape | None = None,
        padding: int | Shape = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self._set_windows(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def _pool(self, x: Value) -> Value:
        return sliding_pool(x, self._axes((1, 1)), "average", self.count_include_pad, self.divisor_override)


class AvgPool2d(_AvgPool):
    """The mean of each window; `count_include_pad` counts the padding's zeros in it."""

    _settings = _settings_for(2, count_include_pad=checks.flag, divisor_override=checks.optional(checks.count))


class AvgPool1d(_AvgPool):
    """`AvgPool2d` for (N, C, L) sequences."""

    _settings = _settings_for(1, count_include_pad=checks.flag, divisor_override=checks.optional(checks.count))


def _output_size(name: str, value: Any) -> tuple[int | None, ...]:
    sizes = tuple(value) if isinstance(value, (tuple, list)) or np.ndim(value) else (value, value)
    checks.pair(name, [1 if size is None else size for size in sizes])
    return tuple(None if size is None else int(size) for size in sizes)


class AdaptiveAvgPool2d(Layer):
    """The means of as many windows as `output_size` asks for. None keeps an axis as it is."""

    _settings = {"output_size": _output_size}
    output_size: Any  # stored as a pair

    def __init__(
        self,
        output_size: int | tuple[int | None, int | None],
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.output_size = output_size

    def _describe(self, x: Value) -> Value:
        return adaptive_pool(x, tuple(size or own for size, own in zip(self.output_size, x.shape[2:])))


class GlobalAvgPool2d(Layer):
    """(N, C, H, W) to (N, C): the mean of each channel."""

    def _describe(self, x: Value) -> Value:
        schema.check_image(x)
        return mean(x, (2, 3), keepdims=False)
