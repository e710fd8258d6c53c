"""Runs the passes over a graph's nodes, and has each node that is left emit its primitives."""

from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from fastops._compile import casts, chains, concatenations, epilogues, gradient, liveness, norms
from fastops._graph.graph import Graph, Node
from fastops._graph.value import Value
from fastops._ops.lowering import Lowering
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.program import Program
from fastops._support.arrays import ArraySpec
from fastops._support.symbolic import key

# Each takes the graph, the nodes in running order and the values that must be made, and gives other nodes.
PASSES: list[Callable[[Graph, Sequence[Node], Sequence[Value]], Sequence[Node]]] = [
    gradient.unmark,
    casts.postpone,
    lambda graph, nodes, kept: liveness.prune(nodes, kept),
    norms.fuse_pooling,
    epilogues.fuse,
    norms.fuse_residuals,
    chains.join,
]


class Compilation:
    """One program in the making. `buffers` says where each value lies that the nodes do not make themselves."""

    def __init__(
        self,
        graph: Graph,
        buffers: dict[Value, Buffer] | None = None,
        earlier_inputs: int = 0,
        b: Lowering | None = None,
    ) -> None:
        """With `b` it is a part of that one's program."""
        self.graph, self.buffers, self.b = graph, dict(buffers or {}), b or Lowering(graph)
        self.b.input_count += earlier_inputs
        self._given = {x.storage for x in self.buffers.values()}  # others may read these

    def take_inputs(self, values: Sequence[Value | None], arrays: Sequence[np.ndarray | ArraySpec | None]) -> None:
        """The program will be run on arrays with the signature of these."""
        for value, array in zip(values, arrays, strict=True):
            buffer = self.b.input(None if value is None else array)
            if value is not None:
                self.buffers[value] = buffer

    def lower(
        self, nodes: Sequence[Node], kept: Sequence[Value], stores: Sequence[tuple[Value, np.ndarray]] = ()
    ) -> None:
        """Makes the `kept` values, and writes each of `stores` to its array."""
        b, kept = self.b, [*kept, *(value for value, _ in stores)]
        for each in PASSES:
            nodes = each(self.graph, nodes, kept)
        read = {value for node in nodes for value in node.inputs}
        b.needed, b.bools = {*kept, *read}, b.bools - read
        targets: dict[Value, list[Buffer]] = {}
        for value, array in stores:
            targets.setdefault(value, []).append(b.fixed(array))
            b.targets[value] = targets[value][0]
        b.joined = concatenations.places(b, nodes, kept)
        last_reads = {value: place for place, node in enumerate(nodes) for value in node.inputs}
        last_reads.update(dict.fromkeys(kept, len(nodes)))
        needed_until = dict.fromkeys(self._given, len(nodes))
        b.is_spent = lambda x: needed_until.get(x.storage, len(nodes)) <= place
        for place, node in enumerate(nodes):  # noqa: B007
            self._lower_node(node)
            for value in node.outputs:
                if value in targets:
                    self._store(value, targets.pop(value))
                b.ends[value] = len(b.calls)
                if value in last_reads:
                    storage = self.buffers[value].storage
                    needed_until[storage] = max(needed_until.get(storage, 0), last_reads[value])
        for value, remaining in targets.items():
            self._store(value, remaining)
        b.is_spent = lambda _: False  # the first would make a cycle

    def keep(self, values: Sequence[Value], editable: Collection[Value]) -> None:
        """Saves values for backward. What lies in the memory of an `editable` value is copied there."""
        b, users = self.b, {self.buffer(value).storage for value in editable}
        copies: dict[Hashable, Buffer] = {}
        b.layers = ()  # no layer computes anything here
        for value in values:
            if (x := self.buffer(value)).storage in users:
                self.buffers[value] = copies[key(x)] = copies.get(key(x)) or moves.copy_of(b, x)
            b.save(self.buffers[value])

    def assemble(self, results: Sequence[Value | None]) -> Program:
        b = self.b
        delivered = moves.deliver(b, [self.buffer(value) if value else None for value in results])
        if b.stores:
            b.end_wave()  # an argument that is still being read may be a view of a buffer
        for x, buffer in b.stores:
            moves.copy(b, x, buffer)
        return b.assemble(delivered)

    def buffer(self, value: Value) -> Buffer:
        if value not in self.buffers:
            self.buffers[value] = self._source(value)
        return self.buffers[value]

    def _source(self, value: Value) -> Buffer:
        """Of a value that no node makes."""
        if value not in self.graph.held:  # a symbolic size
            return self.b.numbers([self.graph.numbers[value]], value.dtype).reshape()
        array, prepared, placed = self.graph.held[value]
        buffer = self.b.fixed(array, prepared)
        if placed is None:
            return buffer
        buffer.storage.offset = placed.address
        return Buffer.of(placed.layout, buffer.storage)

    def _lower_node(self, node: Node) -> None:
        b, inputs = self.b, [value and self.buffer(value) for value in node.inputs]
        fused = node.attributes.get("fused", ())
        b.layers, b.fused = node.layers, {name: inputs.pop() for name in reversed(fused)} if fused else {}
        for name in "activation", "ceiling", "stretch", "lift", "low", "high":
            if name in node.attributes:
                b.fused[name] = node.attributes[name]
        made = node.op.lower(b, node, *inputs)
        for value, buffer in zip(node.outputs, made if isinstance(made, list) else [made], strict=True):
            if buffer is not None:
                self.buffers[value] = buffer

    def _store(self, value: Value, targets: list[Buffer]) -> None:
        for target in targets:
            if self.buffer(value) is not target:
                moves.copy(self.b, self.buffer(value), target)
