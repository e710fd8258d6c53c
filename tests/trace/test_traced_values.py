"""Gradients and dtypes at the edges of a trace: zeros beside NaN, large integers, and returned gradients."""

import numpy as np
import pytest
from helpers import Formula, assert_close

import fastops as fo
import fastops.functional as F

TIMES = np.array([1700000001, 1700000030])
ELEMENTWISE = [
    np.exp, np.expm1, np.log, np.log1p, np.sqrt, np.square, np.reciprocal, np.abs, np.sin, np.cos, np.tanh, F.relu,
    F.elu, F.gelu, F.silu, F.sigmoid, F.softplus, F.hardswish, F.hardsigmoid, F.leaky_relu, lambda x: x * x,
    lambda x: 1 / x, lambda x: x**2.5, lambda x: 2**x, lambda x: x**x, lambda x: x / (x + 1), lambda x: 7 % x,
    lambda x: np.logaddexp(x, 2 * x), lambda x: np.maximum(x, 2 * x), lambda x: F.gelu(x, "tanh"),
    lambda x: F.softplus(x, 2, 5), lambda x: F.softplus(x * 1), lambda x: F.bce_with_logits(x, x / 9, reduction="none"),
    lambda x: F.huber_loss(x, 2 * x, reduction="none"), lambda x: F.mse_loss(x, 2 * x, reduction="none"),
]  # fmt: skip


@pytest.mark.parametrize("function", ELEMENTWISE)
def test_the_branch_that_where_does_not_take_adds_nothing(isa, dtype, function):
    x = np.array([1.5, np.nan, np.inf, -np.inf, 0, -1, 1e30], dtype)
    taken = np.arange(len(x)) == 0

    def slopes(x, taken):
        first = F.grad(np.where(taken, function(x), 0), x)
        return first, F.grad(first, x)

    for found, alone in zip(Formula(slopes, dtype)(x, taken), Formula(slopes, dtype)(x[:1], taken[:1])):
        assert found.tolist() == [*alone, *[0] * 6]


def test_a_missing_target_leaves_the_weights_finite():
    p, t = fo.Parameter([1.0, 1.0]), np.array([3, np.nan])
    step = fo.train_step(lambda t, known: np.where(known, (p - t) ** 2, 0).sum(), fo.SGD([p], 1.0))
    assert step(t, ~np.isnan(t)) == 4 and p.data.tolist() == [5, 1]


def test_a_zero_passes_a_softplus_that_is_fused_into_a_product(isa):
    model = fo.Sequential(Formula(lambda x: F.softplus(x * 1)), fo.FC(40, 40))
    model(np.full((3, 40), np.nan))
    assert not model.backward(np.zeros((3, 40))).any()


def test_mixed_derivatives_of_a_power_agree_at_a_zero_exponent():
    def both(b, e):
        y = b**e
        return F.grad(F.grad(y, b), e), F.grad(F.grad(y, e), b)

    assert_close(Formula(both, np.float64)(np.array([4.0]), np.array([0.0])), [[0.25], [0.25]])
    assert Formula(lambda b, e: F.grad(b**e, b))(np.zeros(1), np.zeros(1)) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t - 1.7e9,
        lambda t: -1.7e9 + t,
        lambda t: t - np.array([1.7e9, 1700000010.5]),
        lambda t: t % 60.0,
        lambda t: t // 7.0 * 0 + (t > 1700000010.5),
        lambda t: np.sin(t),
        lambda t: t.std(),
        lambda t: (t * 4).astype(np.int32),
        lambda t: (t * -4).astype(np.int32),
        lambda t: t.sum(dtype=np.int32),
        lambda t: t.sum(dtype=bool),
        lambda t: (t - t).sum(dtype=bool),
        lambda t: (t % 4 / 2).sum(dtype=int),
    ],
)
def test_integers_are_rounded_after_the_operation_and_dtypes_count(function):
    found, expected = Formula(function)(TIMES), np.asarray(function(TIMES))
    assert found.dtype == {"f": np.float32, "i": np.int64, "b": bool}[expected.dtype.kind]
    np.testing.assert_allclose(found, expected, 1e-6 * (expected.dtype.kind == "f"))


@pytest.mark.parametrize(
    "function", [lambda t: t.mean(dtype=int), lambda t: t.var(dtype=bool), lambda t: t.sum(dtype="i1"), np.reciprocal]
)
def test_other_integer_results_are_refused(function):
    with pytest.raises(TypeError, match="cannot|write 1 / x"):
        Formula(function)(TIMES)


def test_a_gradient_without_a_derivative_can_be_returned(rng):
    gru, x, labels = fo.GRU(4, 3), rng.normal(size=(5, 4)), np.arange(5) % 3
    network = Formula(lambda x: gru(x)[0], gru=gru)
    weight = network.parameters()[0]
    dx = network.backward(fo.cross_entropy(network(x), labels)[1])
    expected = weight.grad.copy()
    model = Formula(lambda x: (loss := F.cross_entropy(network(x), labels), F.grad(loss, weight)), network=network)
    loss, gradient = model(x)
    assert_close(gradient, expected)
    with pytest.raises(TypeError, match="cannot be differentiated again"):
        model.backward((None, gradient))
    assert_close(model.backward((np.ones_like(loss), None)), dx)
