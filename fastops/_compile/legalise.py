"""Type legalisation: gives each value a dtype that the kernels have, which are float32, float64 and int64.

A narrower integer is held as int64. A bool is held as a float that is 0 or 1, as wide as what it meets, so that it can
join a chain of elementwise nodes. A cast that is then between equal dtypes goes.
"""

import numpy as np

from fastops._graph.graph import Graph, Node
from fastops._graph.value import Value
from fastops._ops.elementwise import Elementwise, cast
from fastops._support.arrays import BOOL, FLOAT32, FLOAT64, INT64

KERNEL_DTYPES = {FLOAT32, FLOAT64, INT64}


def legalise(graph: Graph, width: np.dtype = FLOAT32) -> None:
    """Rewrites the nodes that are new since the last call. A bool takes `width` where nothing else decides."""
    meets_floats = any(x and x.dtype.kind == "f" for x in [*graph.inputs, *graph.held])
    for x in graph.inputs:
        if x and x.dtype not in KERNEL_DTYPES:
            graph.twins[x] = _twin(x, width if meets_floats else FLOAT32)
    graph.inputs = [x and graph.legal(x) for x in graph.inputs]
    legalise_nodes(graph, width)


def legalise_nodes(graph: Graph, width: np.dtype = FLOAT32) -> None:
    pending, layers = graph.nodes[graph.legalised :], graph.layers
    del graph.nodes[graph.legalised :]
    illegal = {*graph.twins, *(x for x in graph.held if x.dtype == BOOL)}
    illegal.update([y for node in pending for y in node.outputs if y.dtype not in KERNEL_DTYPES])
    with graph.building():
        for node in pending:
            if illegal.isdisjoint(node.inputs) and illegal.isdisjoint(node.outputs):
                graph.nodes.append(node)
            else:
                graph.layers = node.layers
                _rewrite(graph, node, _width_of_bools(graph, node, width))
                illegal.update(y for y in node.outputs if y in graph.twins)
    graph.legalised, graph.layers = len(graph.nodes), layers
    graph.reindex()


def legal_result(graph: Graph, value: Value, width: np.dtype = FLOAT32) -> Value:
    """What holds a result. A constant one has passed through no node."""
    return _operand(graph, value, width) if value in graph.held else graph.legal(value)


def _twin(value: Value, width: np.dtype) -> Value:
    return Value(value.shape, width if value.dtype == BOOL else INT64)


def _width_of_bools(graph: Graph, node: Node, default: np.dtype) -> np.dtype:
    numbers = [x.dtype for x in node.inputs if x.dtype != BOOL] if isinstance(node.op, Elementwise) else []
    if numbers:  # integers travel through the float64 kernel
        return numbers[0] if numbers[0].kind == "f" else FLOAT64
    return next((graph.twins[x].dtype for x in node.inputs if x in graph.twins and x.dtype == BOOL), default)


def _operand(graph: Graph, x: Value, width: np.dtype) -> Value:
    if x.dtype != BOOL:
        return graph.legal(x)
    return graph.constant(graph.held[x].array, width) if x in graph.held else cast(graph.twins[x], width)


def _rewrite(graph: Graph, node: Node, width: np.dtype) -> None:
    inputs = tuple(x and _operand(graph, x, width) for x in node.inputs)
    if node.op is cast:
        (x,), (y,) = inputs, node.outputs
        graph.twins[y] = x if y.dtype == BOOL else cast(x, y.dtype if y.dtype.kind == "f" else INT64)
        return
    graph.twins.update((y, _twin(y, width)) for y in node.outputs if y.dtype not in KERNEL_DTYPES)
    graph.append(node._replace(inputs=inputs, outputs=tuple(map(graph.legal, node.outputs))))
