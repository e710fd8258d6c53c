"""Fusions around normalisations."""

from fastops._compile.fusion import Fusions, Schedule
from fastops._graph.graph import Node, layers_of
from fastops._graph.pattern import Is
from fastops._graph.value import Value
from fastops._ops.activations import relu, relu_grad
from fastops._ops.batch_norm import ARRANGE_FOR_NORM, GRAD_SUMS, INPUT_GRAD, batch_norm
from fastops._ops.elementwise import add
from fastops._ops.pooling import MAX_POOL, NORM_POOL, POOL_GRAD
from fastops._ops.rowwise import layer_norm
from fastops._ops.shapes import arrange
from fastops._plan.buffer import CHANNELS_LAST

fuse_pooling, fuse_residuals = Fusions(needs=POOL_GRAD), Fusions()

_ACTIVATED = Is(relu, Is(batch_norm, "x", None, "bias", name="norm", readers=1), name="activation", readers=2)
_UNPOOLED = Is(POOL_GRAD, "dy", Is(MAX_POOL, _ACTIVATED, name="pool", output=1, readers=1), name="unpool", readers=1)
_GATED = Is(ARRANGE_FOR_NORM, Is(relu_grad, _ACTIVATED, _UNPOOLED, name="gate", readers=1), name="arranged", readers=2)


@fuse_pooling.of(Is(INPUT_GRAD, "x", _GATED, Is(batch_norm, name="norm", output=1), name="grad"))
def _norm_relu_pool(
    schedule: Schedule, x: Value, bias: Value, dy: Value, norm: Node, activation: Node, pool: Node, unpool: Node,
    gate: Node, arranged: Node, grad: Node,
) -> bool:  # fmt: skip
    """A batch norm, a ReLU and a max pool with their gradients, where one program holds both directions.

    The normalised image and its gradient are then never stored. The gate and the norm's sums need only the pixels that
    were chosen, so they work on the pooled size.
    """
    moments, (pooled, places) = norm.outputs[1], pool.outputs
    wanted = GRAD_SUMS, (x, arranged.outputs[0], moments)
    sums = next((node for node in schedule.between(arranged, grad) if (node.op, node.inputs) == wanted), None)
    if sums is None:
        return False
    chosen, gated, dense = (Value(pooled.shape, pooled.dtype) for _ in range(3))
    forward, backward = norm.layers + activation.layers + pool.layers, unpool.layers + grad.layers
    norm_pool = Node(NORM_POOL, (x, moments, bias), pool.attributes, (pooled, places, chosen), forward)
    small_gate = gate._replace(inputs=(pooled, dy), outputs=(gated,))
    small_arranged = Node(arrange, (gated,), {"order": CHANNELS_LAST}, (dense,), unpool.layers)
    inputs = dense, places, x, moments, grad.inputs[-1]
    schedule.replace(
        (activation, []), (unpool, []), (arranged, []),
        (pool, [norm_pool]),
        (gate, [small_gate, small_arranged]),
        (sums, [sums._replace(inputs=(chosen, dense, moments))]),
        (grad, [Node(POOL_GRAD, inputs, pool.attributes, grad.outputs, backward)]),
    )  # fmt: skip
    return True


@fuse_residuals.of(Is(layer_norm, Is(arrange, Is(add, "x", "addend", name="total"), name="arranged"), name="norm"))
def _residual(schedule: Schedule, x: Value, addend: Value, total: Node, arranged: Node, norm: Node) -> bool:
    """A sum that no epilogue has taken, as after dropout. The norm also gives the sum, under both of its names."""
    sums = total.outputs[0], arranged.outputs[0]
    if any(term.shape != sums[0].shape or schedule.ends_chain(term) for term in (x, addend)):
        return False
    others = [node for node in schedule.between(total, norm) if node is not arranged]
    if any(node.op.writes(node) or not {*sums}.isdisjoint(node.inputs) for node in others):
        return False
    fused = norm.with_inputs(x=x).with_attributes(fused=("addend",))
    fused = fused._replace(
        inputs=(*fused.inputs, addend), outputs=(*norm.outputs, *sums), layers=layers_of(total, norm)
    )
    schedule.replace((total, []), (arranged, []), (norm, [fused]))
    return True
