"""Recognises attention where an exporter has spelled it out, in the manner of patterns.py."""

from math import inf, isfinite
from typing import NamedTuple

from fastops import _sizes
from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import attention, products, reductions, rowwise, shapes, sums
from fastops._ops import elementwise as ew
from fastops._plan.buffer import Shape
from fastops.files.onnx.patterns import either_way, operands

MOST_MASKS = 3  # that are applied to the scores in turn
HIDING = -1e30  # a score is lost in a term this low, so adding that is the same as putting it in the score's place


class Scores(NamedTuple):
    """scale * q k^T + mask."""

    q: Value
    k: Value
    scale: float
    mask: Value | None = None


def fused(y: Value) -> Value:
    if not (factors := _factors(y)):
        return y
    weights, v = factors
    softmax = current().made_by(_unguarded(_unstacked(weights)), rowwise.softmax)
    if not softmax or softmax.attributes["axis"] != softmax.inputs[0].ndim - 1:
        return y
    scores = _scores(softmax.inputs[0], MOST_MASKS)
    if not scores or not isfinite(scores.scale) or _sizes.same(scores.q.shape[-1], 0):
        return y
    v = _stacked(v, scores.q.shape[:-2])
    return shapes.reshape(attention.attention(scores.q, scores.k, v, scores.mask, scale=scores.scale), y.shape)


def _number(x: Value) -> float | None:
    graph, x = current(), _unspread(x)
    if isinstance(number := graph.numbers.get(x), float):
        return number
    return float(graph.held[x].array.item()) if graph.is_constant(x) and x.size == 1 else None


def _unspread(x: Value) -> Value:
    return next(iter(operands(x, sums.BROADCAST)), x)


def _unstacked(x: Value) -> Value:
    """The same stack of matrices, before any reshapes of its leading axes."""
    while (source := operands(x, shapes.RESHAPE)) and _sizes.same(source[0].shape[-2:], x.shape[-2:]):
        x = source[0]
    return x


def _stacked(x: Value, leading: Shape) -> Value:
    return shapes.reshape(_unstacked(x), leading + x.shape[-2:])


def _factors(y: Value) -> tuple[Value, Value] | None:
    """The two stacks of matrices of which y is the product."""
    node = current().made_by(_unstacked(y), products.PRODUCT)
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
        if (number := _number(factor)) is not None and _sizes.same(source.shape, x.shape):
            return _unstacked(source), number
    source, divisor = operands(x, ew.divide) or (x, x)
    if source is not x and (number := _number(divisor)) and _sizes.same(source.shape, x.shape):
        return _unstacked(source), 1 / number
    return x, 1.0


def _masked(y: Value) -> list[tuple[Value, Value]]:
    """The ways to read y as scores plus a term."""
    ways = [(scores, term) for scores, term in either_way(y, ew.add)]
    if chosen := operands(y, ew.where):
        condition, yes, no = chosen
        if (fill := _number(yes)) is not None and fill <= HIDING:
            ways.append((no, ew.where(_unspread(condition), current().number(fill, y.dtype), 0)))
        elif (fill := _number(no)) is not None and fill <= HIDING:
            ways.append((yes, ew.where(_unspread(condition), 0, current().number(fill, y.dtype))))
    return [(scores, _unspread(term)) for scores, term in ways if _sizes.same(scores.shape, y.shape)]


def _scores(y: Value, masks_left: int) -> Scores | None:
    product, scale = _unscaled(y)
    if factors := _factors(product):
        (q, of_q), (turned_k, of_k) = map(_unscaled, factors)
        if turn := current().made_by(turned_k, shapes.TRANSPOSE):
            *others, second_last, last = turn.attributes["axes"]
            k = shapes.transpose(turn.inputs[0], (*others, last, second_last))
        else:
            k = shapes.swap_last_two(turned_k)
        return Scores(_stacked(q, y.shape[:-2]), _stacked(k, y.shape[:-2]), scale * of_q * of_k)
    for scores, term in _masked(y) if masks_left else ():
        if found := _scores(scores, masks_left - 1):
            return found._replace(mask=ew.add(found.mask, term) if found.mask else term)
    return None
