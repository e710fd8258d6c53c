"""Joins connected elementwise nodes of one shape into `map` nodes, each of which is one pass over memory.

A chain stays open until something outside it reads one of its values. So open chains depend only on nodes that have
been put out, and no order of closing them can make a cycle.
"""

from collections.abc import Sequence

from fastops._compile.liveness import count_readers
from fastops._graph.graph import Graph, Node, layers_of
from fastops._graph.value import Value
from fastops._ops.elementwise import MAP, Elementwise, instruction_of
from fastops._plan.maps import MOST_INPUTS, MOST_OUTPUTS
from fastops._support import symbolic


class _Chain:
    def __init__(self) -> None:
        self.members: list[tuple[int, Node]] = []  # with their places in the graph
        self.loads: set[Value] = set()  # what it reads from memory
        self.exits: set[Value] = set()  # its values that have readers outside it, so far


def join(graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> list[Node]:
    if not any(isinstance(node.op, Elementwise) for node in nodes):
        return list(nodes)
    joiner = _Joiner(graph, nodes, kept)
    read = {value for node in nodes if not node.op.writes(node) for value in node.inputs}
    for index, node in enumerate(nodes):
        if isinstance(node.op, Elementwise):
            joiner.extend(index, node)
        else:
            # No chain may be put off past a write to something that it may read.
            joiner.close_chains_of(node.inputs if read.isdisjoint(node.op.writes(node)) else list(joiner.chain_of))
            joiner.nodes.append(node)
    joiner.close_chains_of(list(joiner.chain_of))
    return joiner.nodes


class _Joiner:
    def __init__(self, graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> None:
        self.numbers, self.outside_readers = graph.numbers, count_readers(nodes, kept)
        self.chain_of: dict[Value, _Chain] = {}  # for the values of open chains
        self.nodes: list[Node] = []

    def extend(self, index: int, node: Node) -> None:
        y, chain_of = node.outputs[0], self.chain_of
        self.close_chains_of([x for x in node.inputs if x in chain_of and not _are_alike(x, y)])
        while True:
            chains = sorted({id(chain_of[x]): chain_of[x] for x in node.inputs if x in chain_of}.values(), key=_length)
            loads = {x for x in node.inputs if x not in chain_of and x not in self.numbers}
            spent = {x for x in node.inputs if x in chain_of and self.outside_readers[x] == node.inputs.count(x)}
            loads, exits = loads.union(*(c.loads for c in chains)), {y}.union(*(c.exits for c in chains)) - spent
            if len(loads) <= MOST_INPUTS and len(exits) <= MOST_OUTPUTS:
                break
            self.close(chains[-1])
        self.outside_readers.subtract(x for x in node.inputs if x in chain_of)
        chain = chains.pop() if chains else _Chain()
        for joining in [*(other.members for other in chains), [(index, node)]]:
            chain.members += joining
            chain_of.update((member.outputs[0], chain) for _, member in joining)
        chain.loads, chain.exits = loads, exits

    def close_chains_of(self, values: Sequence[Value]) -> None:
        for value in values:
            if value in self.chain_of:
                self.close(self.chain_of[value])

    def close(self, chain: _Chain) -> None:
        members = [node for _, node in sorted(chain.members, key=lambda member: member[0])]
        operands = dict.fromkeys(x for node in members for x in node.inputs)
        loads, numbers = [x for x in operands if x in chain.loads], [x for x in operands if x in self.numbers]
        made = [node.outputs[0] for node in members]
        place = {value: index for index, value in enumerate([*loads, *numbers, *made])}
        outputs = tuple(value for value in made if value in chain.exits)
        attributes = dict(
            steps=tuple(instruction_of(node, tuple(place[x] for x in node.inputs)) for node in members),
            constants=tuple(self.numbers[x] for x in numbers),
            results=tuple(place[value] for value in outputs),
        )
        self.nodes.append(Node(MAP, tuple(loads), attributes, outputs, layers_of(*members)))
        for value in made:
            del self.chain_of[value]


def _are_alike(x: Value, y: Value) -> bool:
    return x.dtype.itemsize == y.dtype.itemsize and symbolic.same(x.shape, y.shape)


def _length(chain: _Chain) -> int:
    return len(chain.members)
