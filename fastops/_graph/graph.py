"""Nodes, operations, and the graph that collects them."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._graph.schema import INTERNAL, Input, check_inputs, checked_attributes
from fastops._graph.value import Held, Value
from fastops._support import symbolic
from fastops._support.arrays import Prepared, aligned_copy
from fastops._support.checks import Check

Gradients = Sequence[Value | None]


class Node(NamedTuple):
    """An operation with its values. It never changes: a pass makes new nodes."""

    op: Op
    inputs: tuple[Any, ...]  # Values, and None for an absent one
    attributes: dict[str, Any]  # numbers, text, dtypes, None and tuples of those; a Body or a Callee
    outputs: tuple[Value, ...]
    layers: tuple[str, ...]  # the keys of the layers that have a part in it

    @property
    def operands(self) -> list[Value]:
        """The inputs whose contents it reads."""
        unread = self.op.layout_input
        return [*filter(None, self.inputs if unread is None else self.inputs[:unread] + self.inputs[unread + 1 :])]

    def input(self, name: str) -> Any:
        return self.inputs[self.op.input_names.index(name)]

    def with_inputs(self, **new: Value) -> Node:
        named = [new.get(name, x) for name, x in zip(self.op.input_names, self.inputs)]
        return self._replace(inputs=(*named, *self.inputs[len(named) :]))

    def with_attributes(self, **new: Any) -> Node:
        return self._replace(attributes={**self.attributes, **new})


class Body:
    """What a loop repeats. Its `parameters` stand for the loop's inputs; it reads only those and numbers."""

    def __init__(self, parameters: Sequence[Value], nodes: Sequence[Node], results: Sequence[Value]) -> None:
        self.parameters, self.nodes, self.results = tuple(parameters), tuple(nodes), tuple(results)


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each after those in its body."""
    for node in nodes:
        if "body" in node.attributes:
            yield from with_bodies(node.attributes["body"].nodes)
        yield node


def layers_of(*nodes: Node) -> tuple[str, ...]:
    """The layers of the node that takes the place of these."""
    return tuple(dict.fromkeys(key for node in nodes for key in node.layers))


class Op:
    """All that there is to know of one operation. There are three ways in, and each ends in the next:

    - `checked` takes inputs and attributes from outside, as from a file, and holds them to the schema.
    - Calling it takes shortcuts, and adds what its kernels need before them: memory orders, and checks of indices.
    - `node` adds just this node to the graph that is being built, once `infer` has agreed to its shapes.

    One that has a schema can be stored. Its name, inputs and attributes are then part of the file format.
    """

    name = ""  # by default that of its class
    inputs: Mapping[str, Input] = {}
    attributes: Mapping[str, Check] = {}
    saved_outputs = 0  # the last so many outputs of its node are only for its gradient, and `vjp` takes none for them
    is_variadic = False  # its one input may be repeated
    commutes = False  # its two inputs may change places
    is_differentiable = True  # else its outputs count as constants
    has_lowering = True  # else it is always decomposed before it runs
    is_samplewise = False  # for `keeps_samples_apart`, where that holds of every node
    has_epilogue = False  # it can add a residual and apply an activation before it stores output 0
    layout_input: int | None = None  # an input of which only the memory order is used

    def __init__(self, name: str = "") -> None:
        self.name, self.input_names = name or self.name or type(self).__name__, tuple(self.inputs)
        self._public_inputs = [(key, each) for key, each in self.inputs.items() if each is not INTERNAL]
        if self.inputs or self.attributes:
            OPS[self.name] = self

    def checked(self, /, *inputs: Value | None, **attributes: Any) -> Any:
        check_inputs(self.schema_of(inputs), inputs)
        return self(*inputs, **checked_attributes(self.attributes, attributes))

    def schema_of(self, inputs: Sequence[object]) -> list[tuple[str, Input]]:
        return self._public_inputs * max(len(inputs), 1) if self.is_variadic else self._public_inputs

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        return self.node(*inputs, **attributes)

    def node(self, *inputs: Any, **attributes: Any) -> Any:
        graph = current()
        stays_whole = self.has_lowering if graph.file_ops is None else self.name in graph.file_ops
        if not stays_whole:
            self.infer(*inputs, **attributes)
            if (result := self.decompose(*inputs, **attributes)) is not None:
                return result
        outputs = graph.add(self, inputs, attributes)
        outputs = outputs[: len(outputs) - self.saved_outputs]
        return outputs[0] if len(outputs) == 1 else outputs

    def infer(self, *inputs: Any, **attributes: Any) -> Value | Sequence[Value]:
        """The outputs; by default one like the first input. Raises ValueError for what its kernels cannot take."""
        return Value(inputs[0].shape, inputs[0].dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Any) -> Gradients:
        """Adds the nodes that take the outputs' gradients to the inputs'. Those that nothing reads are dropped."""
        raise no_second_derivative(self.name)

    def unfused(self, *inputs: Any, **attributes: Any) -> Value:
        """Output 0 in plain operations, if what `vjp` adds has no gradient. Second derivatives then go through this."""
        raise NotImplementedError

    def lower(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes a Lowering, the node and its inputs' buffers. Emits primitives, and returns the outputs' buffers."""
        raise NotImplementedError

    def decompose(self, *inputs: Any, **attributes: Any) -> Value | None:
        """The same in other operations. It stands in where there is no lowering, or where a file has no such name."""
        return None

    def as_stored(self, node: Node) -> Node:
        """The node as a file holds it, with what `checked` takes and gives."""
        if OPS.get(self.name) is not self:
            raise TypeError(f"export: a file cannot hold {self.name}, which layer {node.layers[0]!r} runs in eval mode")
        attributes = {name: node.attributes[name] for name in self.attributes}
        inputs = node.inputs[: len(self._public_inputs)]
        return node._replace(inputs=inputs, attributes=attributes, outputs=node.outputs[:1])

    def writes(self, node: Node) -> Sequence[Value]:
        """The inputs that it changes."""
        return ()

    def has_effects(self, node: Node) -> bool:
        """Whether it must run even if nothing reads its outputs."""
        return bool(self.writes(node))

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        """Whether row i of output 0 depends on no other row than i of the inputs that are `batched`."""
        return self.is_samplewise


OPS: dict[str, Op] = {}  # those that can be stored, by name; `_ops.find` imports the families that fill it


class NoDerivative(TypeError):
    """A gradient has reached an operation that has none, such as the kernel of another gradient."""


def no_second_derivative(name: str) -> TypeError:
    return NoDerivative(
        f"F.grad: the gradient through {name.removesuffix('_grad')} cannot be differentiated again. "
        "F.detach makes the gradient a constant"
    )


class Graph:
    """Nodes in an order in which they can run, and the values that come from outside."""

    def __init__(self) -> None:
        self.inputs: list[Value | None] = []
        self.held: dict[Value, Held] = {}
        self.numbers: dict[Value, Any] = {}  # the values that are single constants, or symbolic sizes
        self.nodes: list[Node] = []
        self.enclosing: list[list[Node]] = []  # the nodes around those, while a body is built `apart`
        self.producers: dict[Value, Node] = {}
        self.layers: tuple[str, ...] = ("",)  # credited with the nodes that follow
        # While gradients are derived, a node that is there already is used again, and identities are left out.
        # Users' values stay distinct, since F.grad tells them apart.
        self.simplifying = False
        self.differentiates_again = False  # whether that may be done to the gradient that is being derived
        self.is_serving = False  # whether the nodes that follow are a predictor's, whose layers never change
        self.precision: str | None = None  # to which the products that follow may quantise their operands
        self.winograd = False  # whether the convolutions that follow may take Winograd's form
        self.file_ops: Container[str] | None = None  # only if it is for a file, and never runs: the names that has
        self.symbols: symbolic.Symbols | None = None  # only if it is for a plan that serves many sizes
        # For a file: makes a size that depends on values, from its example.
        self.new_size: Callable[[int], Any] = int
        self.twins: dict[Value, Value] = {}  # what holds a value in the kernels' dtypes; see _compile/legalise.py
        self.legalised = 0  # nodes
        self._known: dict[Hashable, tuple[Value, ...]] = {}
        self._similar: dict[Hashable, tuple[Node, ...]] = {}
        self._indexed = 0  # nodes, in that
        self._prepared: Prepared = {}  # from the constants

    @property
    def for_file(self) -> bool:
        return self.file_ops is not None

    def culprit(self, otherwise: str) -> str:
        """Whom an error at run time will name: the layer whose nodes are being added."""
        return f"layer {self.layers[0]!r}" if self.layers[0] else otherwise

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
        if type(number) is symbolic.Size:  # a program has it among its sizes
            is_whole = dtype.kind == "i" and number.kind is not float
            number = number * 1.0 if dtype.kind == "f" else +number if is_whole else int(number)
        if type(number) is symbolic.Size:
            (value,) = self._known.setdefault(("size", number.key, dtype), (Value((), dtype),))
            self.numbers[value] = number
            return value
        number = int(number) if dtype.kind == "i" else float(number)
        if (key := ("number", repr(number), dtype)) not in self._known:
            with np.errstate(over="ignore"):
                self._known[key] = (self.hold(np.array(number, dtype), self._prepared),)
            self.numbers[self._known[key][0]] = number
        return self._known[key][0]

    def add(self, op: Op, inputs: tuple[Any, ...], attributes: dict[str, Any]) -> tuple[Value, ...]:
        if self.simplifying and (known := self._equal_node(op, inputs, attributes)) is not None:
            return known.outputs
        inferred = op.infer(*inputs, **attributes)
        outputs = (inferred,) if isinstance(inferred, Value) else tuple(inferred)
        self.append(Node(op, inputs, attributes, outputs, self.layers))
        return outputs

    def _equal_node(self, op: Op, inputs: tuple[Any, ...], attributes: dict[str, Any]) -> Node | None:
        """Nodes are indexed only when a gradient first asks. A file's are not, as its sizes cannot be compared."""
        if self.for_file:
            return None
        for node in self.nodes[self._indexed :]:
            key = self._key(node.op, node.inputs, node.attributes)
            self._similar[key] = (*self._similar.get(key, ()), node)
        self._indexed = len(self.nodes)
        for node in self._similar.get(self._key(op, inputs, attributes), ()):
            if node.attributes == attributes:
                return node
        return None

    def _key(self, op: Op, inputs: tuple[Any, ...], attributes: dict[str, Any]) -> Hashable:
        return (op, inputs) if self.symbols else (op, inputs, *attributes.values())

    def reindex(self) -> None:
        """Call it after changing what is in the graph."""
        self._similar, self._indexed = {}, 0

    def forget(self, values: Container[Value]) -> None:
        """These numbers and constants no longer are what they were made as, so they are not used again."""
        self._known = {key: found for key, found in self._known.items() if found[0] not in values}

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        for value in node.outputs:
            self.producers[value] = node

    def legal(self, value: Value) -> Value:
        return self.twins.get(value, value)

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
        vars(twin).update(
            (name, copy(part)) for name, part in vars(self).items() if name not in ("_prepared", "symbols")
        )
        return twin

    @contextmanager
    def apart(self) -> Iterator[list[Node]]:
        """The nodes that are added in the block go to this list instead. They may read all values that there are."""
        before = self.nodes, self._similar, self._indexed, self.legalised
        self.enclosing.append(self.nodes)
        self.nodes, self._similar, self._indexed, self.legalised = [], {}, 0, 0
        try:
            yield self.nodes
        finally:
            self.nodes, self._similar, self._indexed, self.legalised = before
            self.enclosing.pop()

    def copy_nodes(self, nodes: Iterable[Node], twins: dict[Value, Value]) -> None:
        """Appends the nodes again, on the `twins` of their inputs. An output that has no twin yet gets one."""
        for node in nodes:
            outputs = [twins.get(y) or twins.setdefault(y, Value(y.shape, y.dtype)) for y in node.outputs]
            self.append(node._replace(inputs=tuple([twins.get(x, x) for x in node.inputs]), outputs=tuple(outputs)))

    @contextmanager
    def building(self) -> Iterator[Graph]:
        token = _BUILDING.set(self)
        try:
            yield self
        finally:
            _BUILDING.reset(token)


_BUILDING: ContextVar[Graph] = ContextVar("the graph that is being built")
current = _BUILDING.get
