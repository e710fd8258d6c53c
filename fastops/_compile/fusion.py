"""A fusion is a pattern, and a function that takes what the pattern names and puts fewer nodes in its place."""

from collections.abc import Callable, Sequence

from fastops._compile.liveness import count_readers
from fastops._graph.graph import Graph, Node, Op
from fastops._graph.pattern import Is, Matcher
from fastops._graph.value import Value
from fastops._ops.elementwise import Elementwise


class Schedule:
    """A program's nodes in running order, while a pass rewrites them. `readers` stays as it was before the pass."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> None:
        self.graph, self.readers = graph, count_readers(nodes, kept)
        self.slots = [[node] for node in nodes]  # each node's place, which may come to hold none or several
        self.producers = {value: node for node in nodes for value in node.outputs}
        self.places = {value: place for place, node in enumerate(nodes) for value in node.outputs}

    def place_of(self, node: Node) -> int:
        return self.places[node.outputs[0]]

    def between(self, first: Node, last: Node) -> list[Node]:
        return [node for slot in self.slots[self.place_of(first) + 1 : self.place_of(last)] for node in slot]

    def replace(self, *changes: tuple[Node, Sequence[Node]]) -> None:
        """Each old node gives its place to its new ones."""
        for place, new in [(self.place_of(old), new) for old, new in changes]:
            self.slots[place] = list(new)
            for node in new:
                self.producers.update(dict.fromkeys(node.outputs, node))
                self.places.update(dict.fromkeys(node.outputs, place))

    def ends_chain(self, value: Value) -> bool:
        """Whether a sum with it would only lengthen an elementwise chain, which is one pass with or without that."""
        node = self.producers.get(value)
        return node is not None and isinstance(node.op, Elementwise) and self.readers[value] == 1


Rewrite = Callable[..., bool]  # of the schedule and of each name in a pattern; it returns whether it has fused


class Fusions:
    """One pass. At each node in turn, it tries the patterns that end there until one is fused."""

    def __init__(self, needs: Op | None = None) -> None:
        """Without a node of `needs`, it does not even look."""
        self._needs, self._by_last_op = needs, dict[Op, list[tuple[Is, Rewrite]]]()

    def of(self, pattern: Is) -> Callable[[Rewrite], Rewrite]:
        def register(rewrite: Rewrite) -> Rewrite:
            for op in pattern.ops:
                self._by_last_op.setdefault(op, []).append((pattern, rewrite))
            return rewrite

        return register

    def __call__(self, graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> Sequence[Node]:
        ends = [node for node in nodes if node.op in self._by_last_op]
        if not ends or (self._needs and not any(node.op is self._needs for node in nodes)):
            return nodes
        schedule = Schedule(graph, nodes, kept)
        matcher = Matcher(schedule.producers, graph.numbers.get, schedule.readers)
        for node in ends:
            for pattern, rewrite in self._by_last_op[node.op]:
                if any(rewrite(schedule, **found) for found in matcher.matches(pattern, node.outputs[0], {})):
                    break
        return [node for slot in schedule.slots for node in slot]
