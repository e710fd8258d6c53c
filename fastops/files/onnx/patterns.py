"""Recognises LayerNorm, GELU, SiLU, hardswish and log-softmax where an exporter has spelled them out.

It looks at our own graph, in which the exporters' many spellings have become few. Only a pattern's last value is
replaced. The others stay, for taps and other readers, and are dropped with the dead nodes if nothing needs them.
"""

from collections.abc import Sequence
from math import isclose, prod, sqrt

import numpy as np

from fastops._graph.graph import Op, current
from fastops._graph.value import Value
from fastops._ops import activations, reductions, rowwise, shapes, sums
from fastops._ops import elementwise as ew
from fastops._support import symbolic

GATED = {activations.sigmoid: activations.silu, activations.hardsigmoid: activations.hardswish}


def fused(y: Value) -> Value:
    return _gated(y) or _gelu(y) or _layer_norm(y) or _with_affine(y) or _log_softmax(y) or y


def operands(y: Value | None, op: Op) -> Sequence[Value]:
    """Empty unless `op` makes y."""
    node = y and current().made_by(y, op)
    return node.inputs if node else ()


def either_way(y: Value | None, op: Op) -> list[Sequence[Value]]:
    return [pair, pair[::-1]] if (pair := operands(y, op)) else []


def _is(x: Value, number: float) -> bool:
    """To the precision of its dtype."""
    found = current().numbers.get(x)
    return isinstance(found, float) and isclose(found, number, rel_tol=np.finfo(x.dtype).eps)


def _gated(y: Value) -> Value | None:
    for x, gate in either_way(y, ew.multiply):
        for op, whole in GATED.items():
            if operands(gate, op) == (x,):
                return whole(x)
    return None


def _scaled_from(y: Value, factor: float) -> Value | None:
    """The x of which y is this multiple."""
    found = [x for x, number in either_way(y, ew.multiply) if _is(number, factor)]
    quotient = operands(y, ew.divide)
    return found[0] if found else quotient[0] if quotient and _is(quotient[1], 1 / factor) else None


def _erf_gate_of(gate: Value | None) -> Value | None:
    """The x of which it is 1 + erf(x / sqrt(2))."""
    for term, one in either_way(gate, ew.add):
        if _is(one, 1) and (inner := operands(term, activations.erf)):
            return _scaled_from(inner[0], sqrt(0.5))
    return None


def _gelu(y: Value) -> Value | None:
    """The half may go with x, with the gate or with their product."""
    pairs: list[Sequence[Value | None]] = [*either_way(_scaled_from(y, 0.5), ew.multiply)]
    for x, gate in either_way(y, ew.multiply):
        pairs += [(_scaled_from(x, 0.5), gate), (x, _scaled_from(gate, 0.5))]
    return next((activations.gelu(x) for x, gate in pairs if x and _erf_gate_of(gate) is x), None)


def _row_mean_of(y: Value) -> tuple[Value, int] | None:
    """The x of which y is the mean over the last axes, with their number."""
    total, count = operands(y, ew.divide) or (y, y)
    if node := current().made_by(total, sums.sum_over):
        (x,), axes = node.inputs, node.attributes["axes"]
        last = axes == tuple(range(x.ndim - len(axes), x.ndim)) and total.ndim == x.ndim
        if last and isinstance(size := prod(x.shape[-len(axes) :]), int) and size and _is(count, size):
            return x, len(axes)
    return None


def _centred_from(y: Value) -> tuple[Value, int] | None:
    x, mean = operands(y, ew.subtract) or (y, y)
    found = _row_mean_of(mean)
    return found if found and found[0] is x else None


def _layer_norm(y: Value) -> Value | None:
    """Without a weight and a bias, which `_with_affine` takes in as they come."""
    pairs = [operands(y, ew.divide)] if operands(y, ew.divide) else []
    for centred, inverse in either_way(y, ew.multiply):
        pairs += [(centred, q[1])] if (q := operands(inverse, ew.divide)) and _is(q[0], 1) else []
    for centred, deviation in pairs:
        for variance, small in either_way(next(iter(operands(deviation, ew.sqrt)), None), ew.add):
            eps, source, squares = current().numbers.get(small), _centred_from(centred), _row_mean_of(variance)
            if isinstance(eps, float) and 0 <= eps < np.inf and source and squares and squares[1] == source[1]:
                factors = operands(squares[0], ew.square) or operands(squares[0], ew.multiply)
                if factors and all(_centred_from(factor) == source for factor in factors):
                    x, shape = source[0], source[0].shape[-source[1] :]
                    ones, zeros = (current().constant(np.full(shape, fill), x.dtype) for fill in (1, 0))
                    return rowwise.layer_norm(x, ones, zeros, eps)
    return None


def _log_softmax(y: Value) -> Value | None:
    shifted, logarithm = operands(y, ew.subtract) or (y, y)
    x, top = operands(shifted, ew.subtract) or (y, y)
    largest = current().made_by(top, reductions.MAX)
    total = current().made_by(next(iter(operands(logarithm, ew.log)), y), sums.sum_over)
    if largest and total and largest.inputs == (x,) and operands(total.inputs[0], ew.exp) == (shifted,):
        axes = total.attributes["axes"]
        if axes == largest.attributes["axes"] and len(axes) == 1 and top.ndim == logarithm.ndim == x.ndim:
            return rowwise.log_softmax(x, axis=axes[0])
    return None


def _is_filled(x: Value, number: float) -> bool:
    return current().is_constant(x) and bool((current().held[x].array == number).all())


def _with_affine(y: Value) -> Value | None:
    for op in ew.multiply, ew.add:
        for normalised, other in either_way(y, op):
            if node := current().made_by(normalised, rowwise.layer_norm):
                x, weight, bias = node.inputs
                if (
                    symbolic.same(other.shape, weight.shape)
                    and _is_filled(bias, 0)
                    and (op is ew.add or _is_filled(weight, 1))
                ):
                    affine = (weight, shapes.arrange(other)) if op is ew.add else (shapes.arrange(other), bias)
                    return rowwise.layer_norm.node(x, *affine, **node.attributes)[0]
    return None
