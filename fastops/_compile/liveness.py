"""Which nodes must run, and which values must be kept."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from fastops._graph.graph import Node
from fastops._graph.value import Value
from fastops._ops.elementwise import Elementwise

SMALLEST_RECOMPUTED_BYTES = 512 << 10  # a smaller array waits for backward in the cache


def prune(nodes: Sequence[Node], wanted: Iterable[Value]) -> list[Node]:
    """The nodes that a wanted value or a write depends on."""
    live, kept = set(wanted), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs) or node.op.has_effects(node):
            live.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def count_readers(nodes: Sequence[Node], wanted: Iterable[Value]) -> Counter[Value]:
    return Counter([*wanted, *(value for node in nodes for value in node.inputs)])


def recompute(forward: Sequence[Node], results: Collection[Value], backward: Sequence[Node]) -> list[Node]:
    """The backward nodes, with the inner values of large elementwise chains made again rather than kept.

    Only chains of one large array are: backward then keeps that alone, as it does for a built-in activation.
    """
    inner = _inner_values(forward, results)
    if not inner:
        return list(backward)
    twins: dict[Value, Value] = {}
    nodes = []
    for node in backward:
        pending = [value for value in node.inputs if value in inner]
        while pending:
            producer = inner[pending[-1]]
            if missing := [value for value in producer.inputs if value in inner and value not in twins]:
                pending += missing
            elif (value := pending.pop()) not in twins:
                twins[value] = Value(value.shape, value.dtype)
                inputs = tuple(twins.get(x, x) for x in producer.inputs)
                nodes.append(producer._replace(inputs=inputs, outputs=(twins[value],)))
        nodes.append(node._replace(inputs=tuple(twins.get(value, value) for value in node.inputs)))
    return nodes


def _inner_values(forward: Sequence[Node], results: Collection[Value]) -> dict[Value, Node]:
    """The large values that need never reach memory and follow from one large array, with their nodes."""
    stored = set(results)
    for node in forward:
        if not isinstance(node.op, Elementwise):
            stored.update(node.inputs)
    roots: dict[Value, set[Value]] = {}
    inner = {}
    for node in forward:
        if isinstance(node.op, Elementwise) and (y := node.outputs[0]) not in stored:
            large = [x for x in node.inputs if x.shape and x.size * x.dtype.itemsize >= SMALLEST_RECOMPUTED_BYTES]
            if len(sources := set[Value]().union(*(roots.get(x, [x]) for x in large))) == 1:
                roots[y], inner[y] = sources, node
    return inner
