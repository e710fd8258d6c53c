"""What an operation lowers itself with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastops._graph.graph import Graph
from fastops._graph.value import Value
from fastops._plan import moves
from fastops._plan.buffer import Buffer, Storage
from fastops._plan.builder import Builder
from fastops._support.arrays import Shape


class Lowering(Builder):
    """A Builder that knows the graph around the node that is being lowered."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.symbols)
        self.graph = graph
        self.needed: set[Value] = set()  # an output that is not among these need not be made
        self.targets: dict[Value, Buffer] = {}  # where values must end up, so that they are best made there
        self.bools: set[Value] = set()  # conditions that only the caller reads, and that a map may give as bools
        self.joined: dict[Value, Buffer] = {}  # concatenated images, and their parts, whose pixels have gaps there
        self.taken: set[Storage] = set()  # the temporaries that a `private` node has given away
        self.ends: dict[Value, int] = {}  # how many primitives there were once a value was made
        self.fused: dict[str, Any] = {}  # the node's addend, gate, and activation with its numbers, where it has them
        self.stores: list[tuple[Buffer, Buffer]] = []  # values, and the buffers that get them at the very end
        self.is_spent: Callable[[Buffer], bool] = lambda _: False  # whether no later node reads a buffer's storage

    @contextmanager
    def inside(self) -> Iterator[None]:
        """The block lowers a body, of whose results nothing may be used again outside."""
        before = self.needed, self.targets, self.joined, self.taken, self.quantised, self.is_spent, self.layers
        self.targets, self.taken, self.quantised = {}, set(), {}
        yield
        self.needed, self.targets, self.joined, self.taken, self.quantised, self.is_spent, self.layers = before

    def output(self, value: Value, order: Shape | None = None) -> Buffer:
        """Dense memory for one of the node's outputs."""
        target = self.targets.get(value)
        return target if target and target.is_dense(order) else self.temp(value.shape, value.dtype, order)

    def output_if_needed(self, value: Value, order: Shape | None = None) -> Buffer | None:
        return self.output(value, order) if value in self.needed else None

    def epilogue(self, result: Buffer) -> dict[str, Any]:
        """The kernel arguments of what was fused into the node."""
        return {
            name: moves.conform(self, part, result) if isinstance(part, Buffer) else part
            for name, part in self.fused.items()
        }
