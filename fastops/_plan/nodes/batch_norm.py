"""Batch normalisation."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastops._plan import moves
from fastops._plan.buffer import Buffer, ceil_div
from fastops._plan.builder import Builder
from fastops._plan.gradients import Gradients
from fastops._plan.graph import Node, Value
from fastops._plan.nodes.weighted import Weighted

if TYPE_CHECKING:
    from fastops.parameter import Parameter

NORM_RUN = 32  # as in fastops/kernels/batch_norm.c


class Statistics(NamedTuple):
    running_mean: np.ndarray
    running_var: np.ndarray
    batches: np.ndarray


class BatchNormalise(Node):
    has_epilogue = True

    def __init__(
        self,
        x: Value,
        weight: Parameter,
        bias: Parameter,
        statistics: Statistics,
        eps: float,
        momentum: float | None,
        training: bool,
    ) -> None:
        self.channels = channels = weight._data.size
        if len(x.shape) < 2 or x.shape[1] != channels:
            raise ValueError(f"x must have shape (N, {channels}) or (N, {channels}, H, W), got {x.shape}")
        self.rows = prod(x.shape) // channels
        if training and self.rows == 1:
            raise ValueError(f"training needs more than one value in each channel, got shape {x.shape}; call eval()")
        super().__init__([x], x.shape, [weight, bias])
        self.weight, self.bias, self.statistics, self.eps, self.momentum = weight, bias, statistics, eps, momentum
        self.uses_batch = training and self.rows > 0
        self.order = (0, *range(2, len(x.shape)), 1)

    def fuse_into(self, producer: Node, value: Value, frozen: bool) -> bool:
        if not (frozen and isinstance(producer, Weighted) and producer.can_fold):
            return False
        with np.errstate(all="ignore"):
            scale = self.weight._data / np.sqrt(self.statistics.running_var.astype(np.float64) + self.eps)
            producer.folded = scale, self.bias._data - self.statistics.running_mean * scale
        return True

    def _cycles(self, b: Builder) -> float:
        return self.rows * ceil_div(self.channels, b.table(self.output.dtype).lanes) * 2 * moves.PASS_CYCLES

    def _sum_slabs(self, b: Builder, kernel: str, **arguments: Any) -> dict[str, Any]:
        """Emits one of the two summing kernels, and returns its `norm_slabs`."""
        slab = b.slab(self.rows, self._cycles(b), 8 * self.channels * self.x.dtype.itemsize, NORM_RUN, run=NORM_RUN)
        partials = b.temp((ceil_div(self.rows, slab), 2 * self.channels), self.x.dtype)
        slabs = dict(x=self.x, partials=partials, rows=self.rows, channels=self.channels, row_slab=slab)
        detail = f"{self.rows}x{self.channels}"
        b.emit(kernel, self.x.dtype, partials.shape[0], self._cycles(b), detail=detail, **slabs, **arguments)
        return slabs

    def _map_rows(self, b: Builder, kernel: str, **arguments: Any) -> None:
        block = b.block(self.rows, self._cycles(b))
        b.emit(
            kernel, self.x.dtype, ceil_div(self.rows, block), self._cycles(b), detail=f"{self.rows}x{self.channels}",
            x=self.x, moments=self.moments, rows=self.rows, channels=self.channels, row_block=block, **arguments,
        )  # fmt: skip

    def forward(self, b: Builder) -> Buffer:
        self.x = b.save(moves.dense(b, self.inputs[0].buffer, self.order))
        self.moments = b.save(b.temp((3, self.channels), self.x.dtype))
        slabs = self._sum_slabs(b, "batch_norm_sums") if self.uses_batch else dict(channels=self.channels)
        b.emit(
            "batch_norm_moments", self.x.dtype, weight=b.fixed(self.weight._data), moments=self.moments, eps=self.eps,
            momentum=-1 if self.momentum is None else self.momentum, **slabs,
            **{name: b.fixed(array) for name, array in self.statistics._asdict().items()},
        )  # fmt: skip
        y = b.temp(self.x.shape, self.x.dtype, self.order)
        self._map_rows(b, "batch_norm", y=y, bias=b.fixed(self.bias._data), **self.epilogue(b, y))
        return y

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        dy = moves.dense(b, dy, self.order)
        sums = b.temp((2 * self.channels,), dy.dtype)
        if self.uses_batch or self.weight.requires_grad or self.bias.requires_grad:
            moves.sum_rows(b, self._sum_slabs(b, "batch_norm_grad_sums", dy=dy, moments=self.moments)["partials"], sums)
        grads.parameter(self.bias, lambda db: moves.copy(b, sums.slice(0, 0, self.channels), db))
        grads.parameter(self.weight, lambda dw: moves.copy(b, sums.slice(0, self.channels, self.channels), dw))
        arguments = dict(dy=dy, sums=sums if self.uses_batch else None)
        grads.compute(
            self.inputs[0],
            self.order,
            lambda dx, post: self._map_rows(b, "batch_norm_grad", dx=dx, **arguments, **post),
        )
