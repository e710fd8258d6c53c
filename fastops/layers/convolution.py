"""Convolutions."""

from functools import partial
from typing import Any, ClassVar

from numpy.typing import DTypeLike

from fastops._graph.value import Value
from fastops._ops import convolution
from fastops._ops.elementwise import add
from fastops._ops.shapes import reshape
from fastops._support import checks
from fastops._support.arrays import Shape
from fastops.layers.base import Layer
from fastops.parameter import Parameter

IntOrPair = int | tuple[int, int]


def _settings_for(axes: int) -> dict[str, checks.Check]:
    each = partial(checks.per_axis, axes=axes)
    return {
        "in_channels": checks.count,
        "out_channels": checks.count,
        "kernel_size": each,
        "stride": each,
        "padding": partial(checks.convolution_padding, axes=axes),
        "dilation": each,
        "groups": checks.count,
        "padding_mode": checks.one_of(*convolution.PADDING_MODES),
    }


class _Convolution(Layer):
    _optional_parameters = ("bias",)
    weight: Parameter
    bias: Parameter | None
    kernel_size: Any  # these four are stored as tuples, but for a padding that is a word
    stride: Any
    padding: Any
    dilation: Any
    padding_mode = "zeros"

    @checks.shared_constructor
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Shape,
        stride: int | Shape = 1,
        padding: int | Shape | str = 0,
        dilation: int | Shape = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation
        self.padding_mode = padding_mode
        with checks.blaming(self.name):
            self._window()
        self._create_weight_and_bias(bias)

    def _parameter_shapes(self) -> dict[str, Shape]:
        inputs, outputs = self.in_channels, self.out_channels
        if inputs % self.groups or outputs % self.groups:
            raise ValueError(
                f"groups must divide in_channels, {inputs}, and out_channels, {outputs}; got {self.groups}"
            )
        return {"weight": (outputs, inputs // self.groups, *self.kernel_size), "bias": (outputs,)}

    def _window(self) -> dict[str, Any]:
        return convolution.window_of(self.kernel_size, self.stride, self.padding, self.dilation, self.groups)


class Conv2d(_Convolution):
    """2-D cross-correlation of (N, C, H, W) images with weight (out, in / groups, kernel height, kernel width)."""

    _settings = _settings_for(2)

    def _describe(self, x: Value) -> Value:
        weight, bias = self._state_values()
        return convolution.padded_conv2d(x, weight, bias, self._window(), self.padding_mode)


class Conv1d(_Convolution):
    """The same for (N, C, L) sequences. With `padding="causal"`, no output depends on a later input."""

    _settings = _settings_for(1)

    def _describe(self, x: Value) -> Value:
        weight, bias = self._state_values()
        return convolution.conv1d(
            x, weight, bias, self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        )


class ConvTranspose2d(_Convolution):
    """The gradient of a `Conv2d` for its input, as a layer; weight is (in, out / groups, kernel height, kernel width).

    `output_padding` adds rows and columns at the end, since a stride gives several sizes of image the same output.
    """

    _settings: ClassVar[dict[str, checks.Check]] = {
        **_settings_for(2),
        "padding": checks.padding,
        "output_padding": checks.padding,
        "padding_mode": checks.one_of("zeros"),
    }
    output_padding: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        output_padding: IntOrPair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: IntOrPair = 1,
        padding_mode: str = "zeros",
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*sizes, bias, padding_mode, name=name, dtype=dtype)
        self.output_padding = output_padding
        with checks.blaming(self.name):
            self._check_output_padding()

    def _parameter_shapes(self) -> dict[str, Shape]:
        weight = (self.in_channels, self.out_channels // self.groups, *self.kernel_size)
        return {**super()._parameter_shapes(), "weight": weight}

    def _check_output_padding(self) -> None:
        if any(extra >= max(*steps) for extra, *steps in zip(self.output_padding, self.stride, self.dilation)):
            raise ValueError(f"output_padding must be below the stride or the dilation, got {self.output_padding}")

    def _describe(self, x: Value) -> Value:
        self._check_output_padding()
        weight, bias = self._state_values()
        y = convolution.conv_transpose2d(x, weight, output_padding=self.output_padding, **self._window())
        return y if bias is None else add(y, reshape(bias, (bias.size, 1, 1)))
