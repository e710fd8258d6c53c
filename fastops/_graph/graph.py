"""Nodes, operations, and the graph that collects them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastops._core import native
from fastops._graph.lowering import Lowering
from fastops._graph.value import Held, Value
from fastops._plan.buffer import Buffer
from fastops._support import symbolic
from fastops._support.arrays import INT64, Prepared, aligned_copy

Gradients = Sequence[Value | None]


class Node(NamedTuple):
    """An operation with its values. It never changes: a pass makes new nodes."""

    op: Op
    inputs: tuple[Any, ...]  # Values, and None for an absent one
    attributes: dict[str, Any]  # numbers, text, None and tuples of those
    outputs: tuple[Value, ...]
    layers: tuple[str, ...]  # the keys of the layers that have a part in it

    @property
    def operands(self) -> list[Value]:
        """The inputs whose contents it reads."""
        unread = self.op.layout_input
        return [*filter(None, self.inputs if unread is None else self.inputs[:unread] + self.inputs[unread + 1 :])]


def layers_of(*nodes: Node) -> tuple[str, ...]:
    """For the node that takes the place of these."""
    return tuple(dict.fromkeys(key for node in nodes for key in node.layers))


class Op:
    """One operation's shape rule, gradient and lowering. Calling it adds a node to the graph that is being built."""

    differentiable = True  # else its outputs count as constants
    has_epilogue: ClassVar[bool] = False  # it can add a residual and apply an activation before it stores output 0
    layout_input: ClassVar[int | None] = None  # an input of which only the memory order is used

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        outputs = current().add(self, inputs, attributes)
        return outputs[0] if len(outputs) == 1 else outputs

    def infer(self, *inputs: Any, **attributes: Any) -> Value | Sequence[Value]:
        """The outputs; by default one like the first input. Raises ValueError for shapes that do not fit."""
        return Value(inputs[0].shape, inputs[0].dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Any) -> Gradients:
        """Adds the nodes that take the outputs' gradients to the inputs'. Those that nothing reads are dropped."""
        raise no_second_derivative(self.name)

    def lower(self, b: Lowering, node: Node, *inputs: Any) -> Buffer | list[Buffer | None]:
        """Emits the primitives, and returns each output's buffer."""
        raise NotImplementedError

    def writes(self, node: Node) -> Sequence[Value]:
        """The inputs that it changes. Such a node is never dropped or merged."""
        return ()

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        """Whether row i of output 0 depends on no other row than i of the inputs that are `batched`."""
        return False


class Composite(Op):
    """A formula that needs to know its sizes, to make tables of them. In a graph for a file it stays one node."""

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        if current().for_file:
            return super().__call__(*inputs, **attributes)
        self.infer(*inputs, **attributes)
        return self.expand(*inputs, **attributes)

    def expand(self, *inputs: Any, **attributes: Any) -> Value:
        raise NotImplementedError


class NoSecondDerivative(TypeError):
    """A gradient has reached the kernel of another gradient, which has none of its own."""


def no_second_derivative(name: str) -> TypeError:
    return NoSecondDerivative(
        f"F.grad: the gradient through {name.removesuffix('_grad')} cannot be differentiated again; only products, "
        "elementwise operations, activations, reductions and shapes can. F.detach makes the gradient a constant"
    )


class Graph:
    """Nodes in an order in which they can run, and the values that come from outside."""

    def __init__(self) -> None:
        self.inputs: list[Value | None] = []
        self.held: dict[Value, Held] = {}
        self.numbers: dict[Value, Any] = {}  # the values that are single constants, or free sizes
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self.layers: tuple[str, ...] = ("",)  # credited with the nodes that follow
        # While gradients are derived, a node that is there already is used again, and identities are left out.
        # Users' values stay distinct, since F.grad tells them apart.
        self.simplifying = False
        self.precision: str | None = None  # to which the products that follow may round their operands
        self.for_file = False  # it is written out or checked, and never lowered
        self._known: dict[Hashable, tuple[Value, ...]] = {}
        self._prepared: Prepared = {}  # from the constants

    def input(self, shape: tuple[int, ...], dtype: np.dtype) -> Value:
        self.inputs.append(value := Value(shape, dtype))
        return value

    def hold(self, array: np.ndarray, prepared: Prepared | None = None) -> Value:
        """The value of an array at whatever time the graph runs or, with `prepared`, of one that never changes."""
        if (key := ("array", id(array))) not in self._known:
            self._known[key] = (Value(array.shape, array.dtype),)
            self.held[self._known[key][0]] = Held(array, prepared)
        return self._known[key][0]

    def constant(self, array: np.ndarray, dtype: np.dtype) -> Value:
        """The value that an array has now. Equal ones are held once."""
        if array.ndim == 0:
            return self.number(array.item(), dtype)
        with np.errstate(over="ignore"):
            own = aligned_copy(array, dtype)
        key = "constant", own.shape, dtype, native.checksum(own)
        earlier = self.held[self._known[key][0]].array if key in self._known else None
        if earlier is None or not np.array_equal(earlier.view(np.uint8), own.view(np.uint8)):
            self._known[key] = (self.hold(own, self._prepared),)
        return self._known[key][0]

    def number(self, number: float | symbolic.Size, dtype: np.dtype) -> Value:
        if isinstance(number, symbolic.Size):  # it has no memory, since only a file will hold it
            (value,) = self._known.setdefault(("size", symbolic.key(number), dtype), (Value((), dtype),))
            self.numbers[value] = number
            return value
        number = int(number) if dtype == INT64 else float(number)
        if (key := ("number", repr(number), dtype)) not in self._known:
            with np.errstate(over="ignore"):
                self._known[key] = (self.hold(np.array(number, dtype), self._prepared),)
            self.numbers[self._known[key][0]] = number
        return self._known[key][0]

    def add(self, op: Op, inputs: tuple[Any, ...], attributes: dict[str, Any]) -> tuple[Value, ...]:
        key = None if self.for_file else (op, inputs, *attributes.values())  # a look-up would compare free sizes
        if self.simplifying and key in self._known:
            return self._known[key]
        inferred = op.infer(*inputs, **attributes)
        outputs = (inferred,) if isinstance(inferred, Value) else tuple(inferred)
        node = Node(op, inputs, attributes, outputs, self.layers)
        self.nodes.append(node)
        for value in outputs:
            self.producers[value] = node
        self._known.setdefault(key, outputs)
        return outputs

    def made_by(self, value: Value, op: Op) -> Node | None:
        node = self.producers.get(value)
        return node if node is not None and node.op is op else None

    def is_constant(self, value: Value) -> bool:
        return value in self.held and self.held[value].prepared is self._prepared

    def constants(self) -> list[np.ndarray]:
        return [held.array for value, held in self.held.items() if self.is_constant(value)]

    def constant_bytes(self) -> int:
        return sum(array.nbytes for array in [*self.constants(), *self._prepared.values()])

    def branch(self) -> Graph:
        """A graph that can grow while this one stays as it is."""
        twin = copy(self)
        vars(twin).update((name, copy(part)) for name, part in vars(self).items() if name != "_prepared")
        return twin

    @contextmanager
    def building(self) -> Iterator[Graph]:
        token = _BUILDING.set(self)
        try:
            yield self
        finally:
            _BUILDING.reset(token)


_BUILDING: ContextVar[Graph] = ContextVar("the graph that is being built")
current = _BUILDING.get
