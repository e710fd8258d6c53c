"""Recognises LayerNorm, GELU, SiLU, hardswish and log-softmax where an exporter has spelled them out.

It looks at our own graph, in which the exporters' many spellings have become few. Only a pattern's last value is
replaced. The others stay, for taps and other readers, and are dropped with the dead nodes if nothing needs them.
"""

from collections.abc import Callable
from math import inf, prod, sqrt
from typing import Any

import numpy as np

from fastops._graph.graph import Node, Op, current
from fastops._graph.pattern import Found, Is, Matcher, OneOf, Pattern
from fastops._graph.value import Value
from fastops._ops import activations, rowwise, shapes
from fastops._ops.elementwise import add, at_least, at_most, divide, exp, log, multiply, square, subtract
from fastops._ops.elementwise import sqrt as square_root
from fastops._ops.reductions import MAX
from fastops._ops.sums import sum_over
from fastops._support import symbolic

Recogniser = Callable[..., Value | None]  # of what its pattern names: the same value in one node, if it is that
_RECOGNISERS: dict[Op, list[tuple[Is, Recogniser]]] = {}  # by the operation in which a pattern ends


def _number_of(x: Value) -> Any:
    """Paddle's exporter writes its numbers as vectors of one element."""
    graph = current()
    return graph.held[x].array.item() if graph.is_constant(x) and x.shape == (1,) else graph.numbers.get(x)


def matches(pattern: Pattern, y: Value) -> list[Found]:
    return Matcher(current().producers, _number_of).matches(pattern, y, {})


def fused(y: Value) -> Value:
    graph = current()
    matcher, last = Matcher(graph.producers, _number_of), graph.producers.get(y)
    for pattern, recognise in _RECOGNISERS.get(last.op, ()) if last else ():
        for found in matcher.matches(pattern, y, {}):
            if (whole := recognise(**found)) and whole.ndim == y.ndim:
                return whole
    return y


def _recognises(pattern: Pattern) -> Callable[[Recogniser], Recogniser]:
    def register(recognise: Recogniser) -> Recogniser:
        for choice in pattern.choices if isinstance(pattern, OneOf) else [pattern]:
            assert isinstance(choice, Is)
            for op in choice.ops:
                _RECOGNISERS.setdefault(op, []).append((choice, recognise))
        return recognise

    return register


def _scaled(x: Pattern, factor: float) -> Pattern:
    return OneOf(Is(multiply, x, factor), Is(divide, x, 1 / factor))


def _mean(x: Pattern, name: str) -> Pattern:
    return Is(divide, Is(sum_over, x), name=name)


def _centred(mean_name: str) -> Pattern:
    return Is(subtract, "x", _mean("x", mean_name))


_ERF_GATE = Is(add, Is(activations.erf, _scaled("x", sqrt(0.5))), 1.0)
_CLIPPED = Is(at_most, Is(at_least, Is(add, "x", 3.0), 0.0), 6.0)
_SQUARES = OneOf(Is(square, _centred("second")), Is(multiply, _centred("second"), _centred("third")))
_DEVIATION = Is(square_root, Is(add, _mean(_SQUARES, "variance"), "small"))
_SHIFTED = Is(subtract, "x", Is(MAX, "x", name="largest"), name="shifted")

_recognises(Is(multiply, "x", Is(activations.sigmoid, "x")))(lambda x: activations.silu(x))
_recognises(Is(multiply, "x", Is(activations.hardsigmoid, "x")))(lambda x: activations.hardswish(x))
_recognises(_scaled(Is(multiply, "x", _CLIPPED), 1 / 6))(lambda x: activations.hardswish(x))


@_recognises(_scaled(Is(multiply, "x", _ERF_GATE), 0.5))
@_recognises(Is(multiply, _scaled("x", 0.5), _ERF_GATE))
@_recognises(Is(multiply, "x", _scaled(_ERF_GATE, 0.5)))
def _gelu(x: Value) -> Value:
    return activations.gelu(x)


@_recognises(Is(divide, _centred("first"), _DEVIATION))
@_recognises(Is(multiply, _centred("first"), Is(divide, 1.0, _DEVIATION)))
def _layer_norm(x: Value, small: Value, **means: Node) -> Value | None:
    """Without a weight and a bias, which `_with_affine` takes in as they come."""
    eps, (count, *others) = current().numbers.get(small), set(map(_last_axes_of, means.values()))
    if not count or others or not (type(eps) is float and 0 <= eps < inf):
        return None
    ones, zeros = (current().constant(np.full(x.shape[-count:], fill), x.dtype) for fill in (1, 0))
    return rowwise.layer_norm(x, ones, zeros, eps)


def _last_axes_of(mean: Node) -> int:
    """How many of the last axes it is the mean over; 0 if it is none such."""
    total, divisor = mean.inputs
    summing = current().producers[total]
    (x,), axes = summing.inputs, summing.attributes["axes"]
    are_last = axes == tuple(range(x.ndim - len(axes), x.ndim)) and total.ndim == x.ndim
    size = prod(x.shape[-len(axes) :])
    return len(axes) if are_last and type(size) is int and size and matches(float(size), divisor) else 0


@_recognises(Is((multiply, add), Is(rowwise.layer_norm, name="norm"), "other", name="last"))
def _with_affine(norm: Node, other: Value, last: Node) -> Value | None:
    weight, bias = norm.input("weight"), norm.input("bias")
    is_plain = _is_filled(bias, 0) and (last.op is add or _is_filled(weight, 1))
    if not is_plain or not symbolic.same(other.shape, weight.shape):
        return None
    affine = (weight, shapes.arrange(other)) if last.op is add else (shapes.arrange(other), bias)
    return rowwise.layer_norm.node(norm.input("x"), *affine, **norm.attributes)


def _is_filled(x: Value, number: float) -> bool:
    return current().is_constant(x) and bool((current().held[x].array == number).all())


@_recognises(Is(subtract, _SHIFTED, Is(log, Is(sum_over, Is(exp, _SHIFTED), name="total"))))
def _log_softmax(x: Value, largest: Node, shifted: Node, total: Node) -> Value | None:
    axes, keep_axes = total.attributes["axes"], largest.outputs[0].ndim == total.outputs[0].ndim == x.ndim
    return (
        rowwise.log_softmax(x, axes[0]) if keep_axes and len(axes) == 1 and axes == largest.attributes["axes"] else None
    )
