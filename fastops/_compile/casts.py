"""Moves casts to where they cost least."""

from collections.abc import Sequence

from fastops._compile.liveness import count_readers
from fastops._graph.graph import Graph, Node
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, shapes
from fastops._ops.elementwise import cast
from fastops._support.arrays import INT64

VIEWS = (shapes.alias, ew.detach, shapes.reshape, shapes.transpose)
SELECTIONS = (shapes.view, indexing.take)


def hoist(graph: Graph, outputs: Sequence[Value], floats_too: bool) -> None:
    """An integer input that is only cast to floats is converted before the run, straight from the array's dtype."""
    of_inputs = [node for node in graph.nodes if node.op is cast and node.inputs[0] in graph.inputs]
    readers = count_readers(graph.nodes if of_inputs else (), outputs)
    for node in of_inputs:
        (x,), (y,) = node.inputs, node.outputs
        if readers[x] == 1 and y.dtype != INT64 and (floats_too or x.dtype == INT64):
            graph.inputs[graph.inputs.index(x)] = y
            graph.nodes.remove(graph.producers.pop(y))
            graph.legalised -= 1
            graph.reindex()


def postpone(graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> Sequence[Node]:
    """Converts only the part of a held array that is used, such as a few rows of a float64 table in a float32 model.

    The nodes that this leaves without a reader are still there.
    """
    if not any(node.op is cast for node in nodes):
        return nodes
    uncast: dict[Value, Value] = {}
    result: list[Node] = []
    for node in nodes:
        x, y = next(iter(node.inputs), None), next(iter(node.outputs), None)
        if node.op is cast and x in graph.held and y:
            uncast[y] = x
        elif (
            x in uncast
            and y
            and node.op in (*VIEWS, *SELECTIONS)
            and not (node.op is indexing.take and y.size >= x.size)
        ):
            uncast[y] = twin = Value(y.shape, uncast[x].dtype)
            result.append(node._replace(inputs=(uncast[x], *node.inputs[1:]), outputs=(twin,)))
            if node.op in SELECTIONS:
                node = Node(cast, (twin,), {"dtype": y.dtype}, (y,), node.layers)
        result.append(node)
    return result
