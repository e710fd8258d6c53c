"""Recognises attention where an exporter has spelled it out, in the manner of patterns.py."""

from math import inf, isfinite
from typing import NamedTuple

from fastops._graph.graph import current
from fastops._graph.pattern import Is, OneOf
from fastops._graph.value import Value
from fastops._ops import attention, products, reductions, rowwise, shapes, sums
from fastops._ops import elementwise as ew
from fastops._support import symbolic
from fastops._support.arrays import Shape
from fastops.files.onnx.patterns import matches

MOST_MASKS = 3  # that are applied to the scores in turn
HIDING = -1e30  # the kernel can put a term this low in its score's place

_SHARES = Is(rowwise.softmax, "scores", name="softmax")
_IS_NAN = Is(ew.subtract, 1.0, Is(ew.equal, _SHARES, _SHARES))  # PyTorch's test for a query that sees no key
_IS_LOWEST = Is(ew.equal, Is(reductions.MAX, "scores", name="largest"), "lowest")  # and ours
_GUARDED = Is(ew.where, OneOf(_IS_NAN, _IS_LOWEST), "zero", _SHARES)


class Scores(NamedTuple):
    """scale * q k^T + mask."""

    q: Value
    k: Value
    scale: float
    mask: Value | None = None
    replaces: bool = False  # a Where has hidden some


def fused(y: Value) -> Value:
    if not (factors := _factors(y)):
        return y
    weights, v = factors
    softmax = current().made_by(_unguarded(_unstacked(weights)), rowwise.softmax)
    if not softmax or softmax.attributes["axis"] != softmax.inputs[0].ndim - 1:
        return y
    scores = _scores(softmax.inputs[0], MOST_MASKS)
    if not scores or not isfinite(scores.scale) or symbolic.same(scores.q.shape[-1], 0):
        return y
    if scores.replaces and current().for_file:
        return y
    q, k, scale, mask, replaces = scores
    result = attention.attention(q, k, _stacked(v, q.shape[:-2]), mask, scale=scale, replaces=replaces)
    return shapes.reshape(result, y.shape)


def _number(x: Value) -> float | None:
    graph, x = current(), _unspread(x)
    if type(number := graph.numbers.get(x)) is float:
        return number
    return float(graph.held[x].array.item()) if graph.is_constant(x) and symbolic.same(x.size, 1) else None


def _unspread(x: Value) -> Value:
    spread = current().made_by(x, sums.broadcast)
    return spread.inputs[0] if spread else x


def _unstacked(x: Value) -> Value:
    """The same stack of matrices, before any reshapes of its leading axes."""
    while (node := current().made_by(x, shapes.reshape)) and symbolic.same(node.inputs[0].shape[-2:], x.shape[-2:]):
        x = node.inputs[0]
    return x


def _stacked(x: Value, leading: Shape) -> Value:
    return shapes.reshape(_unstacked(x), leading + x.shape[-2:])


def _factors(y: Value) -> tuple[Value, Value] | None:
    """The two stacks of matrices of which y is the product."""
    node = current().made_by(_unstacked(y), products.product)
    plain = node and node.input("right").ndim == 3 and node.attributes["scale"] == 1
    return node.inputs[:2] if node and plain else None


def _unguarded(weights: Value) -> Value:
    """Without the step that gives zeros to a query that sees no key, which our kernel does itself."""
    for found in matches(_GUARDED, weights):
        shares, largest = found["softmax"].outputs[0], found.get("largest")
        is_of_rows = (
            largest and largest.attributes["axes"] == (shares.ndim - 1,) and largest.outputs[0].ndim == shares.ndim
        )
        if _number(found["zero"]) == 0 and (not largest or (is_of_rows and _number(found["lowest"]) == -inf)):
            return shares
    return weights


def _unscaled(x: Value) -> tuple[Value, float]:
    """What x is a multiple of, and the factor."""
    x = _unstacked(x)
    for found in matches(Is((ew.multiply, ew.divide), "source", "number", name="node"), x):
        number, divides = _number(found["number"]), found["node"].op is ew.divide
        if number is not None and (number or not divides) and symbolic.same(found["source"].shape, x.shape):
            return _unstacked(found["source"]), 1 / number if divides else number
    return x, 1.0


def _masked(y: Value, masks_left: int) -> Scores | None:
    """Reads y as earlier scores plus a term, or with a fill in the place of some."""
    for found in matches(Is(ew.add, "earlier", "term"), y):
        if symbolic.same(found["earlier"].shape, y.shape) and (scores := _scores(found["earlier"], masks_left)):
            term = _unspread(found["term"])
            return scores._replace(mask=ew.add(scores.mask, term) if scores.mask else term)
    filled = OneOf(Is(ew.where, "hidden", "fill", "earlier"), Is(ew.where, "seen", "earlier", "fill"))
    for found in matches(filled, y):
        fill, earlier = _number(found["fill"]), found["earlier"]
        if (
            fill
            and fill <= HIDING
            and symbolic.same(earlier.shape, y.shape)
            and (scores := _scores(earlier, masks_left))
        ):
            low, kept = current().number(fill, y.dtype), scores.mask or current().number(0, y.dtype)
            if "hidden" in found:
                return scores._replace(mask=ew.where(_unspread(found["hidden"]), low, kept), replaces=True)
            return scores._replace(mask=ew.where(_unspread(found["seen"]), kept, low), replaces=True)
    return None


def _scores(y: Value, masks_left: int) -> Scores | None:
    product, scale = _unscaled(y)
    if factors := _factors(product):
        (q, of_q), (transposed_k, of_k) = map(_unscaled, factors)
        if transposition := current().made_by(transposed_k, shapes.transpose):
            *others, second_last, last = transposition.attributes["axes"]
            k = shapes.transpose(transposition.inputs[0], (*others, last, second_last))
        else:
            k = shapes.swap_last_two(transposed_k)
        return Scores(_stacked(q, y.shape[:-2]), _stacked(k, y.shape[:-2]), scale * of_q * of_k)
    return _masked(y, masks_left - 1) if masks_left else None
