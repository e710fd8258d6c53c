"""Nodes that normalise along one axis: softmax, layer norm and local response norm."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

from fastops._plan import moves
from fastops._plan.buffer import Buffer, ceil_div, round_up
from fastops._plan.builder import Builder
from fastops._plan.gradients import Gradients
from fastops._plan.graph import Node, Value

if TYPE_CHECKING:
    from fastops.parameter import Parameter


class Rowwise(Node):
    """Works on x as a dense matrix, in the axis order `order`, whose rows have `columns` values."""

    columns: int
    order: tuple[int, ...] | None = None

    @property
    def rows(self) -> int:
        return prod(self.output.shape) // max(self.columns, 1)

    def _along(self, axis: int) -> None:
        shape = self.output.shape
        self.columns, self.order = shape[axis], (*(a for a in range(len(shape)) if a != axis), axis)

    def _cycles(self, b: Builder, vector_cycles: float) -> float:
        return self.rows * (40 + ceil_div(self.columns, b.table(self.output.dtype).lanes) * vector_cycles)

    def _emit(self, b: Builder, kernel: str, vector_cycles: float, block: int = 0, **arguments: Any) -> None:
        cycles = self._cycles(b, vector_cycles)
        block = block or b.block(self.rows, cycles)
        arguments.update(rows=self.rows, columns=self.columns, block=block, detail=f"{self.rows}x{self.columns}")
        b.emit(kernel, self.output.dtype, ceil_div(self.rows, block), cycles, **arguments)

    def _temp(self, b: Builder) -> Buffer:
        return b.temp(self.output.shape, self.output.dtype, self.order)

    def _in_input_order(self, b: Builder, result: Buffer) -> Buffer:
        return moves.dense(b, result, self.inputs[0].buffer.order)


class Softmax(Rowwise):
    def __init__(self, x: Value, axis: int) -> None:
        if not -len(x.shape) <= axis < len(x.shape):
            raise ValueError(f"axis {axis} is out of range for x of shape {x.shape}")
        super().__init__([x], x.shape)
        self._along(axis % len(x.shape))
        self.mixes_samples = axis % len(x.shape) == 0

    def forward(self, b: Builder) -> Buffer:
        self.y = b.save(self._temp(b))
        self._emit(b, "softmax", 14, x=moves.dense(b, self.inputs[0].buffer, self.order), y=self.y)
        return self._in_input_order(b, self.y)

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        dx = self._temp(b)
        self._emit(b, "softmax_grad", 6, y=self.y, dy=moves.dense(b, dy, self.order), dx=dx)
        grads.give(self.inputs[0], self._in_input_order(b, dx))


class LayerNormalise(Rowwise):
    def __init__(self, x: Value, weight: Parameter, bias: Parameter, eps: float) -> None:
        features = weight._data.shape
        if x.shape[-len(features) :] != features:
            raise ValueError(f"the shape of x must end in {features}, got {x.shape}")
        super().__init__([x], x.shape, [weight, bias])
        self.weight, self.bias, self.eps, self.columns = weight, bias, eps, weight._data.size
        self.mixes_samples = x.shape == features

    def forward(self, b: Builder) -> Buffer:
        x, moments = b.save(moves.dense(b, self.inputs[0].buffer)), b.save(b.temp((self.rows, 2), self.output.dtype))
        self.saved: dict[str, Any] = dict(x=x, moments=moments, weight=b.fixed(self.weight._data))
        y = self._temp(b)
        self._emit(b, "layer_norm", 10, y=y, bias=b.fixed(self.bias._data), eps=self.eps, **self.saved)
        return y

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        slab = b.slab(self.rows, self._cycles(b, 12), 2 * self.columns * dy.dtype.itemsize)
        partials = b.temp((ceil_div(self.rows, slab), 2 * self.columns), dy.dtype)
        learning = self.weight.requires_grad or self.bias.requires_grad
        dx = self._temp(b) if grads.wants(self.inputs[0]) else None
        arguments = dict(self.saved, dy=moves.dense(b, dy), dx=dx, partials=partials if learning else None)
        self._emit(b, "layer_norm_grad", 12, slab, **arguments)
        grads.parameter(self.bias, lambda db: moves.sum_rows(b, partials.slice(1, 0, self.columns), db))
        grads.parameter(self.weight, lambda dw: moves.sum_rows(b, partials.slice(1, self.columns, self.columns), dw))
        if dx is not None:
            grads.give(self.inputs[0], dx)


class ResponseNormalise(Rowwise):
    def __init__(self, x: Value, size: int, alpha: float, beta: float, k: float) -> None:
        if len(x.shape) < 2:
            raise ValueError(f"x must have shape (N, C, ...), got {x.shape}")
        super().__init__([x], x.shape)
        self._along(1)
        before, after = min(size // 2, self.columns), min((size - 1) // 2, self.columns)
        self.settings: dict[str, Any] = dict(before=before, after=after, gain=alpha / size, beta=beta, k=k)

    def _run(self, b: Builder, dy: Buffer | None) -> Buffer:
        y, size = self._temp(b), self.settings["before"] + self.settings["after"] + 1
        padded = (round_up(self.columns, b.table(y.dtype).lanes) + size) * y.dtype.itemsize
        self._emit(b, "lrn", 30 + 2 * size, x=self.x, dy=dy, y=y, scratch=[padded, padded], **self.settings)
        return y

    def forward(self, b: Builder) -> Buffer:
        self.x = b.save(moves.dense(b, self.inputs[0].buffer, self.order))
        y = self._run(b, None)
        return y if len(y.shape) == 4 else self._in_input_order(b, y)

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        grads.give(self.inputs[0], self._run(b, moves.dense(b, dy, self.order)))
