"""Derives the backward pass of a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fastops._plan import moves
from fastops._plan.buffer import Buffer, Shape
from fastops._plan.builder import Builder
from fastops._plan.graph import Node, Value

if TYPE_CHECKING:
    from fastops.parameter import Parameter


class Gradients:
    """Collects each value's gradient from its readers. Only what is both wanted and reached is computed."""

    def __init__(self, b: Builder, nodes: Sequence[Node], wanted_inputs: Sequence[Value], accumulate: bool) -> None:
        self._b, self._nodes, self._accumulate = b, nodes, accumulate
        self._producers = {node.output: node for node in nodes}
        self._wanted = set(wanted_inputs)
        for node in nodes:
            if any(p.requires_grad for p in node.parameters) or not self._wanted.isdisjoint(node.operands):
                self._wanted.add(node.output)
        self._pending: Counter[Value] = Counter()  # contributions that are still to come
        self._gated: set[Value] = set()  # their sums have passed the fused activation already
        self.sums: dict[Value, Buffer] = {}
        self.written: list[Parameter] = []

    def derive(self, seeds: Sequence[tuple[Value, Buffer]]) -> None:
        b = self._b
        self._pending.update(value for value, _ in seeds)
        reached = []
        for node in reversed(self._nodes):
            if self._pending[node.output] and self.wants(node.output):
                self._pending.update(node.operands)
                reached.append(node)
        for value, seed in seeds:
            self.give(value, seed)
        for node in reached:
            b.layers, dy = node.layers, self.sums.pop(node.output)
            if node.activation and node.output not in self._gated:
                y = node.output.buffer
                given, dy = moves.conform(b, dy, y), b.temp_like(y)
                moves.combine(b, given, dy, gate=y, activation=node.activation)
            if node.residual is not None:
                self.give(node.residual, dy)
            node.backward(b, moves.cast(b, dy, node.output.dtype), self)

    def wants(self, value: Value) -> bool:
        return value in self._wanted

    def give(self, value: Value, gradient: Buffer) -> None:
        """Adds a finished contribution to a value's gradient."""
        if value in self.sums:
            b, like = self._b, value.buffer
            gradient = moves.dense(b, moves.cast(b, gradient, like.dtype), like.order)
            self.compute(value, like.order, lambda dx, post: moves.combine(b, gradient, dx, **post))
        elif self.wants(value):
            self._pending[value] -= 1
            self.sums[value] = gradient

    def compute(self, value: Value, order: Shape | None, emit: Callable[[Buffer, dict[str, Any]], None]) -> None:
        """Has `emit(dx, epilogue)` make a contribution, if it is wanted.

        The epilogue adds the earlier contributions. In the last one it also undoes the activation that made the value.
        """
        if not self.wants(value):
            return
        b, post = self._b, dict[str, Any]()
        dx, layers = b.temp(value.shape, value.dtype, order), b.layers
        if value in self.sums:
            post["addend"] = moves.conform(b, self.sums[value], dx)
        self._pending[value] -= 1
        producer = self._producers.get(value)
        if not self._pending[value] and producer and producer.activation and value.buffer.is_dense(order):
            post.update(gate=value.buffer, activation=producer.activation)
            self._gated.add(value)
            b.layers += producer.activation_layers
        emit(dx, post)
        self.sums[value], b.layers = dx, layers

    def parameter(self, parameter: Parameter | None, emit: Callable[[Buffer], None]) -> None:
        """Has `emit(grad)` write a parameter's gradient, unless it is absent or frozen."""
        if parameter is None or not parameter.requires_grad:
            return
        b = self._b
        self.written.append(parameter)
        grad = b.fixed(parameter._grad_storage())
        if self._accumulate and parameter.grad is not None:
            fresh = b.temp_like(grad)
            emit(fresh)
            moves.combine(b, fresh, grad, addend=grad)
        else:
            emit(grad)
