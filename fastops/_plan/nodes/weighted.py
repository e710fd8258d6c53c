"""Nodes that multiply by weights: the fully connected product and convolution."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from fastops._plan import conv, gemm, linear, moves, winograd
from fastops._plan.buffer import CHANNELS_LAST, Buffer, Shape
from fastops._plan.builder import Builder
from fastops._plan.gradients import Gradients
from fastops._plan.graph import Node, Value

if TYPE_CHECKING:
    from fastops.parameter import Parameter


class Weighted(Node):
    """In a frozen model, a following scale and shift of each output channel is folded into the weights."""

    has_epilogue = True

    def __init__(self, x: Value, shape: Shape, weight: Parameter, bias: Parameter | None) -> None:
        super().__init__([x], shape, [weight, bias])
        self.weight, self.bias = weight, bias
        self.folded: tuple[np.ndarray, np.ndarray] | None = None  # (scale, shift), in float64

    @property
    def can_fold(self) -> bool:
        return self.is_plain and self.folded is None

    @property
    def _key(self) -> Hashable:
        return self.weight, self.folded is not None

    def _weights(self, b: Builder) -> Buffer:
        w = self.weight._data
        if self.folded is not None:
            with np.errstate(all="ignore"):
                w = (w * self.folded[0].reshape(-1, *[1] * (w.ndim - 1))).astype(w.dtype)
        return b.fixed(w)

    def epilogue(self, b: Builder, result: Buffer) -> dict[str, Any]:
        bias = None if self.bias is None else self.bias._data
        if self.folded is not None:
            scale, shift = self.folded
            with np.errstate(all="ignore"):
                bias = (shift if bias is None else bias * scale + shift).astype(result.dtype)
        post = super().epilogue(b, result)
        return post if bias is None else dict(post, bias=b.fixed(bias))


class Linear(Weighted):
    def __init__(self, x: Value, weight: Parameter, bias: Parameter | None, in_num_col_dims: int) -> None:
        (outputs, features), (rows, given) = weight._data.shape, linear.split(x.shape, in_num_col_dims)
        if given != features:
            raise ValueError(f"x must have {features} values in a row, got {given} (shape {x.shape})")
        super().__init__(x, (*rows, outputs), weight, bias)
        self.rows = prod(rows)

    @property
    def can_fold(self) -> bool:
        return super().can_fold and len(self.output.shape) == 2  # otherwise axis 1 is not the outputs

    def forward(self, b: Builder) -> Buffer:
        outputs, features = self.weight._data.shape
        self.x = b.save(moves.reshape(b, self.inputs[0].buffer, self.rows, features))
        y = b.temp(self.output.shape, self.output.dtype)
        right: Buffer | gemm.Packed = b.fixed(self.weight._data).transpose(1, 0)
        if b.constants is not None:
            like, panel = y._replace(shape=(1, 1, 1, features, outputs)), b.table(y.dtype).panel(outputs)
            panels = gemm.pack_filter(
                b, self._key, like, lambda b: self._weights(b).transpose(1, 0).reshape(*like.shape), panel
            )
            right = gemm.Packed(panels, outputs)
        gemm.matmul(b, self.x, right, y.reshape(self.rows, outputs), **self.epilogue(b, y))
        return y

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        w = b.fixed(self.weight._data)
        dy = moves.reshape(b, dy, self.rows, w.shape[0])
        grads.parameter(self.weight, lambda dw: gemm.matmul(b, dy.transpose(1, 0), self.x, dw))
        grads.parameter(self.bias, lambda db: moves.sum_rows(b, dy, db))
        grads.compute(self.inputs[0], None, lambda dx, post: gemm.matmul(b, dy, w, dx.reshape(*self.x.shape), **post))


class Convolution(Weighted):
    def __init__(
        self, x: Value, weight: Parameter, bias: Parameter | None, g: conv.Geometry, allow_winograd: bool
    ) -> None:
        outputs, channels = weight._data.shape[0], weight._data.shape[1] * g.groups
        if len(x.shape) != 4 or x.shape[1] != channels:
            raise ValueError(f"x must have shape (N, {channels}, H, W), got {x.shape}")
        padded = [size + 2 * padding for size, padding in zip(x.shape[2:], g.padding)]
        span = [g.reach(axis, 1) for axis in (0, 1)]
        if padded[0] < span[0] or padded[1] < span[1] or 0 in x.shape[2:]:
            raise ValueError(
                f"the kernel spans {span[0]}x{span[1]} pixels, but x of shape {x.shape} has "
                f"{x.shape[2]}x{x.shape[3]}, or {padded[0]}x{padded[1]} with its padding"
            )
        sizes = [(padded[axis] - span[axis]) // g.stride[axis] + 1 for axis in (0, 1)]
        super().__init__(x, (x.shape[0], outputs, *sizes), weight, bias)
        self.geometry, self.allow_winograd = g, allow_winograd

    def _filter(self, b: Builder) -> Buffer:
        return conv.as_filter(self._weights(b), self.geometry.groups)

    def forward(self, b: Builder) -> Buffer:
        self.x = b.save(moves.dense(b, self.inputs[0].buffer, CHANNELS_LAST))
        y = b.temp(self.output.shape, self.output.dtype, CHANNELS_LAST)
        side = winograd.best_side(b, self.x, y, self.geometry) if self.allow_winograd else 0
        if side:
            winograd.forward(b, self.x, y, self.geometry, side, self._key, self._filter, **self.epilogue(b, y))
        else:
            conv.forward(b, self.x, y, self.geometry, self._key, self._filter, **self.epilogue(b, y))
        return y

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        dy, g, w = moves.dense(b, dy, CHANNELS_LAST), self.geometry, b.fixed(self.weight._data)
        pixels = dy.transpose(*CHANNELS_LAST).reshape(dy.size // w.shape[0], w.shape[0])
        grads.parameter(self.bias, lambda db: moves.sum_rows(b, pixels, db))
        grads.parameter(self.weight, lambda dw: conv.filter_grad(b, self.x, dy, dw, g))
        grads.compute(self.inputs[0], CHANNELS_LAST, lambda dx, post: conv.input_grad(b, dy, w, dx, g, **post))
