"""How products and convolutions read their weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastops._graph.graph import Node, current
from fastops._graph.value import Value
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder, Unchanging
from fastops._plan.quantisation import Quantisation
from fastops._plan.stored import StandIn
from fastops._support.arrays import FLOAT32


def unchanging(weights: Buffer, factor: Buffer | None) -> Unchanging | None:
    """Names the weights, times a factor for each output that was folded into them, if they never change."""
    storage = weights.storage
    if storage.prepared is None:
        return None
    view = id(storage.stored) if storage.stored else storage.offset, weights.offset, weights.shape, weights.strides
    return Unchanging(storage.prepared, (view, factor and factor.storage.offset))


def scaled(b: Builder, weights: Buffer, factor: Buffer | None, axis: int) -> Buffer:
    """Weights that never change, times the factors along an axis. Only packing needs them, so they are not kept."""
    if factor is None:
        return weights
    whole, factors, size = weights.storage.contents(), factor.storage.contents(), weights.dtype.itemsize
    view = np.ndarray(weights.shape, whole.dtype, whole, weights.offset * size, [s * size for s in weights.strides])
    result = np.empty_like(view)  # the product is float64, which NumPy rounds a piece at a time
    with np.errstate(all="ignore"):
        return b.fixed(np.multiply(view, factors.reshape(-1, *[1] * (view.ndim - axis - 1)), result))


def allowed_quantisation(
    weights: Value, channels: int, columns: int, taps: int = 1, winograd: bool = False, inputs_per_output: int = 1
) -> dict[str, Any]:
    """The attribute of a new product, if it may round. Only weights count, since their shape is not the batch's."""
    graph = current()
    if (graph.precision is None and not graph.is_serving) or graph.for_file or weights.dtype != FLOAT32:
        return {}
    while (node := graph.producers.get(weights)) and len(node.operands) == 1:
        (weights,) = node.operands
    if weights not in graph.held:
        return {}
    precision = "int8" if isinstance(graph.held[weights].array, StandIn) else graph.precision  # as in a quantised file
    if precision in (None, "float32"):
        return {}
    return {"quantisation": Quantisation(precision, channels, columns, taps, winograd, inputs_per_output)}


def for_gradients(node: Node) -> dict[str, Any]:
    """The attributes of a product's gradients. int8 is too coarse for those."""
    return {name: x for name, x in node.attributes.items() if name != "quantisation" or x.precision == "bfloat16"}


def word_for(b: Builder, node: Node, unchanging: bool = False) -> np.dtype | None:
    """What the node's operands are rounded to, if anything."""
    return node.attributes["quantisation"].word(b, unchanging) if "quantisation" in node.attributes else None


@contextmanager
def bounded(b: Builder, y: Buffer, post: dict[str, Any], is_int8: bool) -> Iterator[tuple[Buffer, dict[str, Any]]]:
    """Where a product writes, and its epilogue. Only int8's tiles clip, so for others that is a pass of its own."""
    if is_int8 or "low" not in post:
        yield y, post
        return
    with moves.before_epilogue(b, y, **post) as plain:
        yield plain, {}
