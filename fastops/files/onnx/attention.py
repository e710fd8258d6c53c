"""Recognises attention where an exporter has spelled it out, in the manner of patterns.py."""

from math import inf, isfinite
from typing import NamedTuple

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import attention, products, reductions, rowwise, shapes, sums
from fastops._ops import elementwise as ew
from fastops._support import symbolic
from fastops._support.arrays import Shape
from fastops.files.onnx.patterns import either_way, operands

MOST_MASKS = 3  # that are applied to the scores in turn
HIDING = -1e30  # the kernel can put a term this low in its score's place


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
    if isinstance(number := graph.numbers.get(x), float):
        return number
    return float(graph.held[x].array.item()) if graph.is_constant(x) and x.size == 1 else None


def _unspread(x: Value) -> Value:
    return next(iter(operands(x, sums.broadcast)), x)


def _unstacked(x: Value) -> Value:
    """The same stack of matrices, before any reshapes of its leading axes."""
    while (source := operands(x, shapes.reshape)) and symbolic.same(source[0].shape[-2:], x.shape[-2:]):
        x = source[0]
    return x


def _stacked(x: Value, leading: Shape) -> Value:
    return shapes.reshape(_unstacked(x), leading + x.shape[-2:])


def _factors(y: Value) -> tuple[Value, Value] | None:
    """The two stacks of matrices of which y is the product."""
    node = current().made_by(_unstacked(y), products.product)
    plain = node and node.inputs[1].ndim == 3 and node.inputs[2] is None and node.attributes["scale"] == 1
    return node.inputs[:2] if node and plain else None


def _unguarded(weights: Value) -> Value:
    """Without the step that gives zeros to a query that sees no key, which our kernel does itself."""
    condition, zero, shares = operands(weights, ew.where) or (weights,) * 3
    if _number(zero) != 0 or not (softmax := operands(shares, rowwise.softmax)):
        return weights
    if (negated := operands(condition, ew.subtract)) and _number(negated[0]) == 1:  # PyTorch asks for NaN
        return shares if operands(negated[1], ew.equal) == (shares, shares) else weights
    for top, lowest in either_way(condition, ew.equal):  # and we for the largest score
        largest = current().made_by(top, reductions.MAX)
        if largest and largest.inputs == softmax and _number(lowest) == -inf and top.ndim == shares.ndim:
            return shares if largest.attributes["axes"] == (shares.ndim - 1,) else weights
    return weights


def _unscaled(x: Value) -> tuple[Value, float]:
    """What x is a multiple of, and the factor."""
    x = _unstacked(x)
    for source, factor in either_way(x, ew.multiply):
        if (number := _number(factor)) is not None and symbolic.same(source.shape, x.shape):
            return _unstacked(source), number
    source, divisor = operands(x, ew.divide) or (x, x)
    if source is not x and (number := _number(divisor)) and symbolic.same(source.shape, x.shape):
        return _unstacked(source), 1 / number
    return x, 1.0


def _masked(y: Value, masks_left: int) -> Scores | None:
    """Reads y as earlier scores plus a term, or with a fill in the place of some."""
    for earlier, term in either_way(y, ew.add):
        if symbolic.same(earlier.shape, y.shape) and (found := _scores(earlier, masks_left)):
            return found._replace(mask=ew.add(found.mask, _unspread(term)) if found.mask else _unspread(term))
    condition, *branches = operands(y, ew.where) or (y,)
    for place, branch in enumerate(branches):
        fill, earlier = _number(branch), branches[1 - place]
        hides = fill is not None and fill <= HIDING and symbolic.same(earlier.shape, y.shape)
        if hides and fill and (found := _scores(earlier, masks_left)):
            terms = current().number(fill, y.dtype), found.mask or current().number(0, y.dtype)
            return found._replace(mask=ew.where(_unspread(condition), *terms[:: -1 if place else 1]), replaces=True)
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
