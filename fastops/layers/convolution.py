"""Convolution."""

from typing import Any

from numpy.typing import DTypeLike

from fastops import _checks
from fastops._graph.value import Value
from fastops._ops.convolution import conv2d
from fastops._plan.buffer import Shape
from fastops._plan.window import Geometry
from fastops._trace.trace import Trace
from fastops.layers.base import Layer
from fastops.parameter import Parameter

IntOrPair = int | tuple[int, int]


class Conv2d(Layer):
    """2-D cross-correlation of (N, C, H, W) images with weight (out, in / groups, kernel height, kernel width)."""

    _settings = {
        "in_channels": _checks.count,
        "out_channels": _checks.count,
        "kernel_size": _checks.pair,
        "stride": _checks.pair,
        "padding": _checks.padding,
        "dilation": _checks.pair,
        "groups": _checks.count,
    }
    _optional_parameters = ("bias",)
    weight: Parameter
    bias: Parameter | None
    kernel_size: Any  # these four are stored as pairs
    stride: Any
    padding: Any
    dilation: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation
        self._create_weight_and_bias(bias)

    def _parameter_shapes(self) -> dict[str, Shape]:
        inputs, outputs = self.in_channels, self.out_channels
        if inputs % self.groups or outputs % self.groups:
            raise ValueError(
                f"groups must divide in_channels, {inputs}, and out_channels, {outputs}; got {self.groups}"
            )
        return {"weight": (outputs, inputs // self.groups, *self.kernel_size), "bias": (outputs,)}

    def _describe(self, trace: Trace, x: Value) -> Value:
        geometry = Geometry(self.kernel_size, self.stride, self.padding, self.dilation, self.groups)
        weight, bias = self._state_values(trace)
        return conv2d(x, weight, bias, geometry, trace.winograd)
