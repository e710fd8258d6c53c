"""Elementwise activations. Each slope is an operation too, so that it can be shared and differentiated again."""

from collections.abc import Callable
from functools import partial
from math import inf, pi, sqrt
from typing import Any

import numpy as np

from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops.elementwise import (
    CHEAP,
    COSTLY,
    Elementwise,
    absolute,
    add,
    cast,
    chain,
    chain_both,
    clip,
    equal,
    exp,
    less,
    less_equal,
    multiply,
    negative,
    square,
    subtract,
    weighted,
    where,
)
from fastops._support import checks
from fastops._support.arrays import FLOAT64


def _is_input(x: Value) -> bool:
    """An input is kept anyway. Otherwise a slope is best taken from the result, which the next layer keeps."""
    return x not in current().producers


def _scaled_softplus_curvature(dy: Value, y: Value, x: Value, alpha: float, threshold: float) -> Value:
    z = multiply(x, alpha)
    return where(less(threshold, z), 0, chain(dy, multiply(sigmoid_slope(z), alpha)))


def _gelu_curvature(dy: Value, y: Value, x: Value) -> Value:
    density = multiply(exp(multiply(square(x), -0.5)), 1 / sqrt(2 * pi))
    return chain(dy, weighted(density, subtract(2, square(x))))


def _silu_curvature(dy: Value, y: Value, x: Value) -> Value:
    return chain(dy, weighted(sigmoid_slope(x), subtract(2, multiply(x, tanh(multiply(x, 0.5))))))


def _first_share(dy: Value, y: Value, a: Value, b: Value) -> Value:
    same_infinity = multiply(equal(a, b), equal(absolute(a), inf))
    return chain(dy, sigmoid(where(same_infinity, 0, subtract(a, b))))


class ScaledSoftplus(Elementwise):
    """Softplus with `alpha` for its beta, and x itself where alpha x is above `threshold`."""

    def __call__(self, *operands: Any, **attributes: float) -> Value:
        (x,), fits = operands, 1e-30 < abs(attributes["alpha"]) < 1e30  # else float32 cannot hold alpha x, or 1 / alpha
        return cast(super().__call__(x if fits else cast(x, FLOAT64), **attributes), x.dtype)


Slope = partial(Elementwise, takes=None)  # only gradients use it
# fmt: off
relu: Elementwise = Elementwise("relu", CHEAP, lambda dy, y, x: relu_grad(x if _is_input(x) else y, dy))
relu_grad: Elementwise = Slope("relu_grad", CHEAP, None, lambda g, _, x, dy: relu_grad(x, g))
plain_softplus: Elementwise = Elementwise(
    "softplus", COSTLY, lambda dy, y, x: softplus_grad(x, dy) if _is_input(x) else softplus_gate(y, dy))
softplus_grad: Elementwise = Slope(
    "softplus_grad", COSTLY,
    lambda g, _, x, dy: chain(chain_both(g, dy), sigmoid_slope(x)), lambda g, _, x, dy: softplus_grad(x, g))
# dy times the slope of softplus where it gave y.
softplus_gate: Elementwise = Slope(
    "softplus_gate", COSTLY,
    lambda g, _, y, dy: chain(chain_both(g, dy), exp(negative(y))), lambda g, _, y, dy: softplus_gate(y, g))
scaled_softplus: Elementwise = ScaledSoftplus(
    "scaled_softplus", 2 * COSTLY, lambda dy, y, x, **settings: chain(dy, scaled_softplus_slope(x, **settings)),
    alpha=checks.non_zero, threshold=partial(checks.number, finite=False))
scaled_softplus_slope: Elementwise = Slope("scaled_softplus_slope", 2 * COSTLY, _scaled_softplus_curvature)
tanh: Elementwise = Elementwise("tanh", COSTLY, lambda dy, y, x: chain(dy, tanh_slope(x)), ufunc=np.tanh)
tanh_slope: Elementwise = Slope(
    "tanh_slope", COSTLY, lambda dy, y, x: chain(dy, multiply(y, multiply(tanh(x), -2))))
sigmoid: Elementwise = Elementwise("sigmoid", COSTLY, lambda dy, y, x: chain(dy, sigmoid_slope(x)))
sigmoid_slope: Elementwise = Slope(
    "sigmoid_slope", COSTLY, lambda dy, y, x: chain(dy, multiply(y, tanh(multiply(x, -0.5)))))
elu: Elementwise = Elementwise(
    "elu", COSTLY, lambda dy, y, x, alpha: chain(dy, elu_slope(x, alpha=alpha)), alpha=checks.number)
elu_slope: Elementwise = Slope(
    "elu_slope", COSTLY, lambda dy, y, x, alpha: where(less(0, x), 0, chain(dy, y)))
erf: Elementwise = Elementwise(
    "erf", 3 * COSTLY, lambda dy, y, x: chain(dy, multiply(exp(negative(square(x))), 2 / sqrt(pi))))
gelu: Elementwise = Elementwise("gelu", 2 * COSTLY, lambda dy, y, x: chain(dy, gelu_slope(x)))
gelu_slope: Elementwise = Slope("gelu_slope", 2 * COSTLY, _gelu_curvature)
silu: Elementwise = Elementwise("silu", COSTLY, lambda dy, y, x: chain(dy, silu_slope(x)))
silu_slope: Elementwise = Slope("silu_slope", COSTLY, _silu_curvature)
logaddexp: Elementwise = Elementwise(
    "logaddexp", 2 * COSTLY, _first_share, lambda dy, y, a, b: _first_share(dy, y, b, a), ufunc=np.logaddexp)
hardsigmoid: Elementwise = Elementwise(
    "hardsigmoid", 2 * CHEAP, lambda dy, y, x: where(less(absolute(x), 3), multiply(dy, 1 / 6), 0))
hardswish: Elementwise = Elementwise("hardswish", 2 * CHEAP, lambda dy, y, x: chain(dy, hardswish_slope(x)))
hardswish_slope: Elementwise = Slope(
    "hardswish_slope", 2 * CHEAP, lambda dy, y, x: where(less(absolute(x), 3), multiply(dy, 1 / 3), 0))
# min(x, bound), where x has no gradient at the bound.
capped: Elementwise = Elementwise(
    "capped", CHEAP, lambda dy, y, x, bound: where(less_equal(bound, x), 0, dy), None, computed_as="minimum")
# fmt: on


def softplus(x: Value, beta: float = 1.0, threshold: float | None = None) -> Value:
    if beta == 1 and threshold is None:
        return plain_softplus(x)
    return scaled_softplus(x, alpha=beta, threshold=inf if threshold is None else threshold)


def leaky_relu(x: Value, slope: Value | float) -> Value:
    return where(less(0, x), x, weighted(slope, x))


def tanh_gelu(x: Value) -> Value:
    near = clip(x, -30, 30)  # beyond, the gate is 0 or 1, and the cube could overflow
    gate = sigmoid(multiply(near, add(multiply(square(near), 0.044715 * sqrt(8 / pi)), sqrt(8 / pi))))
    return weighted(gate, x)


def relu6(x: Value) -> Value:
    return capped(relu(x), 6)


GELU_FORMS: dict[str, Callable[[Value], Value]] = {"none": gelu, "tanh": tanh_gelu}
