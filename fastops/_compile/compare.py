"""What can be proved by looking at graphs: that two do the same, and that one treats its samples apart."""

from collections.abc import Hashable, Sequence
from functools import reduce
from itertools import starmap
from typing import Any

from fastops._compile.liveness import prune
from fastops._core import native
from fastops._graph.graph import Body, Graph, Node
from fastops._graph.value import Value
from fastops._support import symbolic


def outline(graph: Graph, results: Sequence[Value | None], words: bytes = b"") -> list[Hashable]:
    """Equal for graphs that compute the same function of their inputs, whatever the length of axis 0.

    Symbolic sizes count as what they are in the call that the words describe.
    """
    constants, names, plain = set(map(id, graph.constants())), dict[Value | None, Hashable](), symbolic.at(words)
    for value, (array, _, placed) in graph.held.items():
        if value not in graph.numbers:
            contents = id(array) in constants and (plain(placed.checksum) if placed else native.checksum(array))
            names[value] = plain(value.shape), contents
    names.update((value, (repr(plain(number)), value.dtype)) for value, number in graph.numbers.items())
    names.update((value, index) for index, value in enumerate(graph.inputs))
    lines: list[Hashable] = []

    def setting(name: str, x: Any) -> Hashable:
        if isinstance(x, Body):
            names.update((value, (len(lines), "parameter", index)) for index, value in enumerate(x.parameters))
            return add_lines(x.nodes, x.results)
        return plain(x[1:]) if name == "shape" else repr(plain(x))

    def add_lines(nodes: Sequence[Node], results: Sequence[Value | None]) -> Hashable:
        for node in prune(nodes, filter(None, results)):
            lines.append((node.op, *map(names.get, node.inputs), *starmap(setting, node.attributes.items())))
            names.update((value, (len(lines), index)) for index, value in enumerate(node.outputs))
        return tuple(map(names.get, results))

    return [add_lines(graph.nodes, results), *lines]


def largest_batched_bytes(graph: Graph, results: Sequence[Value]) -> int:
    """The size of the largest value that has a row for each sample, or 0 unless the samples can be run apart.

    They can if row i of each result follows from row i of the inputs that have axes, and from no other row.
    """
    batched = {value for value in graph.inputs if value and value.ndim}
    rows = next((value.shape[:1] for value in graph.inputs if value in batched), None)
    if not batched or any(value.shape[:1] != rows for value in batched):
        return 0
    nodes = prune(graph.nodes, results)
    read = {value for node in nodes for value in node.inputs}
    for node in nodes:
        flags = [value in batched for value in node.inputs]
        if node.op.has_effects(node):
            return 0
        if any(flags):
            y, *others = node.outputs
            if not node.op.keeps_samples_apart(node, flags) or y.shape[:1] != rows or not read.isdisjoint(others):
                return 0
            batched.add(y)
    sizes = (value.size * value.dtype.itemsize for value in batched)
    return reduce(symbolic.maximum, sizes) if batched.issuperset(results) else 0
