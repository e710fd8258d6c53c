"""Fuses a batch norm, a ReLU and a max pool with their gradients, where one program holds both directions.

The normalised image and its gradient are then never stored. The gate and the batch norm's sums need only the pixels
that were chosen, so they work on the pooled size.
"""

from collections.abc import Sequence

from fastops._graph.graph import Node, Op
from fastops._graph.value import Value
from fastops._ops import batch_norm, shapes
from fastops._ops.activations import relu, relu_grad
from fastops._ops.pooling import MAX_POOL, NORM_POOL, NORM_POOL_GRAD, POOL_GRAD
from fastops._plan.buffer import CHANNELS_LAST

Readers = dict[Value, list[Node | None]]  # None stands for the program's caller


def fuse(nodes: Sequence[Node], kept: Sequence[Value]) -> Sequence[Node]:
    if not any(node.op is POOL_GRAD for node in nodes):
        return nodes
    readers: Readers = {value: [None] for value in kept}
    for node in nodes:
        for value in node.operands:
            readers.setdefault(value, []).append(node)
    replaced: dict[int, list[Node]] = {}
    for node in nodes:
        if node.op is batch_norm.batch_norm:
            replaced.update(_replacements(node, readers))
    return [new for node in nodes for new in replaced.get(id(node), [node])]


def _replacements(norm: Node, readers: Readers) -> dict[int, list[Node]]:
    """By the id of each node that goes. There are none unless all of the pattern is there, with no other readers."""
    found: dict[Op, Node] = {batch_norm.batch_norm: norm}
    for maker, output, wanted in [
        (batch_norm.batch_norm, 0, [relu]),
        (relu, 0, [MAX_POOL, relu_grad]),
        (MAX_POOL, 1, [POOL_GRAD]),
        (POOL_GRAD, 0, [relu_grad]),
        (relu_grad, 0, [batch_norm.ARRANGE_FOR_NORM]),
        (batch_norm.ARRANGE_FOR_NORM, 0, [batch_norm.GRAD_SUMS, batch_norm.INPUT_GRAD]),
    ]:
        reading = readers.get(found[maker].outputs[output], [])
        if [node and node.op for node in reading] != wanted:
            return {}
        if any(found.setdefault(node.op, node) is not node for node in filter(None, reading)):
            return {}
    pool, unpool, sums, grad = (found[op] for op in (MAX_POOL, POOL_GRAD, batch_norm.GRAD_SUMS, batch_norm.INPUT_GRAD))
    (x, _, bias, *_), moments, (pooled, places) = norm.inputs, norm.outputs[1], pool.outputs
    if sums.inputs[2] is not moments or found[relu_grad].inputs[0] is not pool.inputs[0]:
        return {}
    chosen, gated, dense = (Value(pooled.shape, pooled.dtype) for _ in range(3))
    forward, backward = norm.layers + found[relu].layers + pool.layers, unpool.layers + grad.layers
    new = {
        MAX_POOL: [Node(NORM_POOL, (x, moments, bias), pool.attributes, (pooled, places, chosen), forward)],
        relu_grad: [
            found[relu_grad]._replace(inputs=(pooled, unpool.inputs[0]), outputs=(gated,)),
            Node(shapes.arrange, (gated,), {"order": CHANNELS_LAST}, (dense,), unpool.layers),
        ],
        batch_norm.GRAD_SUMS: [sums._replace(inputs=(chosen, dense, moments))],
        batch_norm.INPUT_GRAD: [
            Node(NORM_POOL_GRAD, (x, dense, places, moments, grad.inputs[3]), pool.attributes, grad.outputs, backward)
        ],
    }
    return {id(node): new.get(op, []) for op, node in found.items() if node is not norm}
