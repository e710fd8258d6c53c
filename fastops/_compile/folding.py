"""Folds what scales and shifts each channel into the weights before it, where none of them can change."""

from operator import index

import numpy as np

from fastops._graph.graph import Graph, Node
from fastops._graph.value import Held, Value
from fastops._ops import shapes
from fastops._ops.batch_norm import batch_norm
from fastops._ops.convolution import conv2d
from fastops._ops.elementwise import multiply
from fastops._ops.products import product
from fastops._plan import stored
from fastops._support import symbolic


def _fixed(graph: Graph, value: Value) -> Held | None:
    """The array that never changes, of which the value is a view."""
    if transposition := graph.made_by(value, shapes.transpose):  # a reshape after it could be a copy
        value = transposition.inputs[0]
    while view := graph.made_by(value, shapes.reshape):
        value = view.inputs[0]
    held = graph.held.get(value)
    return held if held and held.prepared is not None and stored.is_dense(held.array) else None


def _vectors(graph: Graph, *values: Value | None) -> list[np.ndarray] | None:
    """Each value's numbers, one for each channel; an absent value has none. Gives None unless all are fixed."""
    held = [_fixed(graph, value) if value else Held(np.empty(0), {}) for value in values]
    if not all(each and sum(size > 1 for size in each.array.shape) <= 1 for each in held):
        return None
    return [_contents(each).reshape(-1).astype(np.float64) for each in held if each]


def _contents(held: Held) -> np.ndarray:
    if held.placed:
        index(held.placed.address)  # the plan then serves no other array
    return held.array


def single_weight(graph: Graph, value: Value) -> float | None:
    """The number in a vector of one element that never changes. A plain number might be symbolic in another plan."""
    held = _fixed(graph, value) if symbolic.same(value.shape, (1,)) else None
    return float(_contents(held).item()) if held and held.array.ndim else None


def frozen_norm(graph: Graph, producer: Node, norm: Node) -> Node | None:
    by_channel = producer.op is conv2d or (producer.op is product and producer.outputs[0].ndim == 2)
    given = [norm.input(name) for name in ("weight", "bias", "mean", "variance")]
    state = _vectors(graph, *given) if by_channel and all(given) else None
    if not state or norm.attributes["by_batch"]:
        return None
    gain, shift, mean, variance = state
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + norm.attributes["eps"])
        return _scaled(graph, producer, scale, shift - mean * scale)


def arithmetic(graph: Graph, producer: Node, node: Node, other: Value) -> Node | None:
    """A product or a sum with a weight for each channel, as in a batch norm that Caffe's exporters split in three, or
    with one for all."""
    y = node.outputs[0]
    is_frozen_norm = producer.op is batch_norm and not producer.attributes["by_batch"]
    if not (producer.op is conv2d or is_frozen_norm) or y.shape[1] < 2:
        return None
    by_channel = (1,) * (y.ndim - other.ndim) + other.shape == (1, y.shape[1]) + (1,) * (y.ndim - 2)
    if not (by_channel or single_weight(graph, other)):
        return None
    if not (found := _vectors(graph, other)) or not np.isfinite(found).all():
        return None
    ones = np.ones(y.shape[1])
    scale, shift = (found[0] * ones, 0 * ones) if node.op is multiply else (ones, found[0] * ones)
    return _scaled(graph, producer, scale, shift)


def _scaled(graph: Graph, producer: Node, scale: np.ndarray, shift: np.ndarray) -> Node | None:
    """The producer, with its result times `scale` plus `shift`."""
    gain = "weight" if producer.op is batch_norm else "factor"  # the input that multiplies each channel
    held = _fixed(graph, producer.input("right" if producer.op is product else "weight"))
    own = _vectors(graph, producer.input("bias"), producer.input(gain))
    if not held or held.prepared is None or not own or producer.attributes.keys() & {"fused", "activation", "low"}:
        return None
    (own_bias, own_gain), dtype = own, producer.outputs[0].dtype
    with np.errstate(all="ignore"):
        bias = graph.constant(shift + own_bias * scale if own_bias.size else shift, dtype)
        scale = scale * own_gain if own_gain.size else scale
    if producer.op is batch_norm:
        return producer.with_inputs(weight=graph.constant(scale, dtype), bias=bias)
    held.prepared.setdefault(key := ("factor", scale.tobytes()), scale)  # its address names the packed weights
    return producer.with_inputs(bias=bias, factor=graph.hold(held.prepared[key], held.prepared))
