"""Pooling."""

from typing import Any

from numpy.typing import DTypeLike

from fastops import _checks
from fastops._graph.value import Value
from fastops._ops.pooling import average_pool, max_pool
from fastops._ops.reductions import mean
from fastops._plan import pool
from fastops._trace.trace import Trace
from fastops.layers.base import Layer
from fastops.layers.convolution import IntOrPair


def _check_image(x: Value) -> None:
    if len(x.shape) != 4 or 0 in x.shape[2:]:
        raise ValueError(f"x must have shape (N, C, H, W) with at least one pixel, got {x.shape}")


class _SlidingPool(Layer):
    _settings = {
        "kernel_size": _checks.pair,
        "stride": _checks.pair,
        "padding": _checks.padding,
        "ceil_mode": _checks.flag,
    }
    kernel_size: Any  # these three are stored as pairs
    stride: Any
    padding: Any

    @_checks.shared_constructor
    def __init__(
        self,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
        *,
        ceil_mode: bool = False,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.kernel_size, self.padding, self.ceil_mode = kernel_size, padding, ceil_mode
        self.stride = kernel_size if stride is None else stride
        with _checks.blaming(self.name):
            self._check_padding()

    def _check_padding(self) -> None:
        if any(2 * padding > kernel for padding, kernel in zip(self.padding, self.kernel_size)):
            raise ValueError(f"padding must be at most half of kernel_size, {self.kernel_size}; got {self.padding}")

    def _windows(self, x: Value, count_padding: bool) -> pool.Windows:
        self._check_padding()
        _check_image(x)
        axes = zip(x.shape[2:], self.kernel_size, self.stride, self.padding)
        windows = pool.Windows(*(pool.sliding(*axis, self.ceil_mode, count_padding) for axis in axes))
        if not all(windows):
            raise ValueError(
                f"kernel_size {self.kernel_size} with padding {self.padding} does not fit x of shape {x.shape}"
            )
        return windows


class MaxPool2d(_SlidingPool):
    """The largest value of each window. Of equal ones, the first gets the gradient."""

    def _describe(self, trace: Trace, x: Value) -> Value:
        return max_pool(x, windows=self._windows(x, False))


class AvgPool2d(_SlidingPool):
    """The mean of each window; `count_include_pad` counts the padding's zeros in it."""

    _settings = {**_SlidingPool._settings, "count_include_pad": _checks.flag}

    def __init__(
        self,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode, name=name, dtype=dtype)
        self.count_include_pad = count_include_pad

    def _describe(self, trace: Trace, x: Value) -> Value:
        return average_pool(x, windows=self._windows(x, self.count_include_pad))


class GlobalAvgPool2d(Layer):
    """(N, C, H, W) to (N, C): the mean of each channel."""

    def _describe(self, trace: Trace, x: Value) -> Value:
        _check_image(x)
        return mean(x, (2, 3), keepdims=False)
