"""What can be proved by looking at graphs: that two do the same, and that one treats its samples apart."""

from collections.abc import Hashable, Sequence

from fastops._compile.liveness import prune
from fastops._core import native
from fastops._graph.graph import Graph
from fastops._graph.value import Value


def outline(graph: Graph, results: Sequence[Value | None]) -> list[Hashable]:
    """Equal for graphs that compute the same function of their inputs, whatever the length of axis 0."""
    constants, names = set(map(id, graph.constants())), dict[Value | None, Hashable]()
    for value, (array, _) in graph.held.items():
        names[value] = (array.shape, native.checksum(array)) if id(array) in constants else array.shape
    names.update((value, index) for index, value in enumerate(graph.inputs))
    lines: list[Hashable] = []
    for node in prune(graph.nodes, filter(None, results)):
        settings = [x[1:] if name == "shape" else repr(x) for name, x in node.attributes.items()]
        lines.append((node.op, *map(names.get, node.inputs), *settings))
        names.update((value, (len(lines), index)) for index, value in enumerate(node.outputs))
    return [*lines, *map(names.get, results)]


def largest_batched_bytes(graph: Graph, results: Sequence[Value]) -> int:
    """The size of the largest value that has a row for each sample, or 0 unless the samples can be run apart.

    They can if row i of each result follows from row i of the inputs that have axes, and from no other row.
    """
    batched = {value for value in graph.inputs if value and value.ndim}
    if len({value.shape[0] for value in batched}) != 1:
        return 0
    nodes = prune(graph.nodes, results)
    rows, read = next(iter(batched)).shape[:1], {value for node in nodes for value in node.inputs}
    for node in nodes:
        flags = [value in batched for value in node.inputs]
        if node.op.writes(node):
            return 0
        if any(flags):
            y, *others = node.outputs
            if not node.op.keeps_samples_apart(node, flags) or y.shape[:1] != rows or not read.isdisjoint(others):
                return 0
            batched.add(y)
    return max(value.size * value.dtype.itemsize for value in batched) if batched.issuperset(results) else 0
