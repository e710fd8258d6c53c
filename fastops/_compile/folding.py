"""Folds what scales and shifts each channel into the weights before it, where none of them can change."""

import numpy as np

from fastops._graph.graph import Graph, Node
from fastops._graph.value import Held, Value
from fastops._ops import shapes
from fastops._ops.batch_norm import batch_norm
from fastops._ops.convolution import conv2d
from fastops._ops.elementwise import multiply
from fastops._ops.products import product
from fastops._plan import stored

BIAS = 2  # the place of that input in a product, a convolution and a batch norm; in the first two the factor follows


def _fixed(graph: Graph, value: Value) -> Held | None:
    """The array that never changes, of which the value is a view."""
    if transposition := graph.made_by(value, shapes.transpose):  # a reshape after it could be a copy
        value = transposition.inputs[0]
    while view := graph.made_by(value, shapes.reshape):
        value = view.inputs[0]
    held = graph.held.get(value)
    return held if held and held.prepared is not None and stored.is_dense(held.array) else None


def _vectors(graph: Graph, *values: Value | None) -> list[np.ndarray] | None:
    """Of values with one number for each channel, and of None, which gives an empty one. None unless all are fixed."""
    held = [_fixed(graph, value) if value else Held(np.empty(0), {}) for value in values]
    if not all(each and sum(size > 1 for size in each.array.shape) <= 1 for each in held):
        return None
    return [each.array.reshape(-1).astype(np.float64) for each in held if each]


def frozen_norm(graph: Graph, producer: Node, norm: Node) -> Node | None:
    by_channel = producer.op is conv2d or (producer.op is product and producer.outputs[0].ndim == 2)
    state = _vectors(graph, *norm.inputs[1:5]) if by_channel and all(norm.inputs[1:5]) else None
    if not state or norm.attributes["by_batch"]:
        return None
    gain, shift, mean, variance = state
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + norm.attributes["eps"])
        return _scaled(graph, producer, scale, shift - mean * scale)


def arithmetic(graph: Graph, producer: Node, node: Node, other: Value) -> Node | None:
    """A product or a sum with a number for each channel, as in a batch norm that Caffe's exporters split in three."""
    y = node.outputs[0]
    is_frozen_norm = producer.op is batch_norm and not producer.attributes["by_batch"]
    if not (producer.op is conv2d or is_frozen_norm) or y.shape[1] < 2:
        return None
    by_channel = (1,) * (y.ndim - other.ndim) + other.shape == (1, y.shape[1]) + (1,) * (y.ndim - 2)
    if not by_channel or not (found := _vectors(graph, other)) or not np.isfinite(found).all():
        return None
    scale, shift = (found[0], np.zeros(other.size)) if node.op is multiply else (np.ones(other.size), found[0])
    return _scaled(graph, producer, scale, shift)


def _scaled(graph: Graph, producer: Node, scale: np.ndarray, shift: np.ndarray) -> Node | None:
    (x, weights, bias, *others), is_norm = producer.inputs, producer.op is batch_norm
    held, own = _fixed(graph, weights), _vectors(graph, bias, weights if is_norm else others[0])
    if not held or held.prepared is None or not own or producer.attributes.keys() & {"fused", "activation"}:
        return None
    with np.errstate(all="ignore"):
        bias = graph.constant(shift + own[0] * scale if own[0].size else shift, x.dtype)
        scale = scale * own[1] if own[1].size else scale
    if is_norm:
        return producer._replace(inputs=(x, graph.constant(scale, x.dtype), bias, *others))
    held.prepared.setdefault(key := ("factor", scale.tobytes()), scale)  # its address names the packed weights
    return producer._replace(inputs=(x, weights, bias, graph.hold(held.prepared[key], held.prepared), *others[1:]))
