"""Losses and activations at infinity, and where a loss is tiny. Each value here is worked out by hand."""

import math

import numpy as np
import pytest

import fastops as fo
from fastops import reference as ref

pytestmark = pytest.mark.usefixtures("isa")
INF, NAN, LOG2 = math.inf, math.nan, math.log(2)
TINY = math.exp(-20)


def assert_each(actual, expected):
    """Each element to its own precision, however small. TINY's square is left out of the expected values."""
    np.testing.assert_allclose(actual, expected, rtol=3e-6, atol=0)


LOSSES = [
    ("bce_with_logits", [-INF, 0], [0, 1], {}, LOG2 / 2, [0, -0.25]),
    ("bce_with_logits", [INF, 0], [1, 0], dict(pos_weight=3), LOG2 / 2, [0, 0.25]),
    ("bce_with_logits", [INF, -INF], [0, 0.5], {}, INF, [0.5, -0.25]),
    ("bce_with_logits", [-INF], [1], dict(pos_weight=0), 0, [0]),
    ("bce_with_logits", [0, 0], [0, 1], dict(pos_weight=[INF, 1]), LOG2, [0.25, -0.25]),  # a class that never occurs
    ("bce_with_logits", [NAN], [1], dict(pos_weight=0), NAN, [NAN]),
    ("bce_with_logits", [20, -20], [1, 0], {}, TINY, [-TINY / 2, TINY / 2]),
    ("cross_entropy", [[20, 0]], [0], {}, 2.0611536e-9, [[-TINY, TINY]]),
    ("cross_entropy", [[0] * 40 + [60]], [40], {}, 40 * TINY**3, [[TINY**3] * 40 + [-40 * TINY**3]]),
    ("cross_entropy", [[0, 20]], [1], dict(weight=[5, 3]), TINY, [[TINY, -TINY]]),
    ("cross_entropy", [[20, 20, 0]], [1], {}, LOG2, [[0.5, -0.5, TINY / 2]]),
    ("cross_entropy", [[INF, 0]], [0], {}, 0, [[0, 0]]),
    ("cross_entropy", [[INF, 0]], [1], {}, INF, [[1, -1]]),
    ("cross_entropy", [[0, -INF]], [1], {}, INF, [[1, -1]]),
    ("cross_entropy", [[INF, INF]], [0], {}, NAN, [[NAN, NAN]]),
    ("cross_entropy", [[-INF, -INF]], [0], {}, NAN, [[NAN, NAN]]),
    ("cross_entropy", [[-INF, NAN], [0, 0]], [-100, 0], {}, LOG2, [[0, 0], [-0.5, 0.5]]),
    ("cross_entropy", [[0, -INF], [0, 0]], [1, 0], dict(weight=[1, 0]), LOG2, [[0, 0], [-0.5, 0.5]]),
    ("cross_entropy", [[0, 0]], [0], dict(weight=[1, INF]), LOG2, [[-0.5, 0.5]]),  # 1 / the count of each class
    ("cross_entropy", [[0, 0]], [0], dict(weight=[0, 1]), NAN, [[0, 0]]),
    ("cross_entropy", [[0, -INF]], [0], dict(label_smoothing=0.5), INF, [[0.25, -0.25]]),
    ("cross_entropy", [[0, 0, -INF]], [0], dict(label_smoothing=0.75, weight=[1, 1, 0]), 0.75 * LOG2,
     [[-0.125, 0.125, 0]]),
    ("cross_entropy", [[0, -3e38, -3e38, -3e38]], [0], dict(label_smoothing=0.4), 9e37, [[0.3, -0.1, -0.1, -0.1]]),
    ("kd_loss", [[0, 0]], [[0, -INF]], dict(temperature=1), LOG2, [[-0.5, 0.5]]),
    ("kd_loss", [[0, 0]], [[INF, 0]], dict(temperature=2), 4 * LOG2, [[-1, 1]]),
    ("kd_loss", [[INF, 0]], [[INF, 5]], {}, 0, [[0, 0]]),
    ("kd_loss", [[0, -INF]], [[0, 0]], dict(temperature=1), INF, [[0.5, -0.5]]),
    ("kd_loss", [[0, NAN]], [[0, -INF]], {}, NAN, [[NAN, NAN]]),
    ("kd_loss", [[20, 0]], [[0, -INF]], dict(temperature=1), TINY, [[-TINY, TINY]]),
    ("kd_loss", [[40, 0]], [[20, 0]], dict(temperature=1), 19 * TINY, [[TINY, -TINY]]),
    ("mse_loss", [INF, 0], [0, 0], {}, INF, [INF, 0]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "x", "other", "options", "value", "grad"), LOSSES, ids=map(str, range(len(LOSSES))))
def test_losses(dtype, name, x, other, options, value, grad):
    for module in fo, ref:
        with np.errstate(invalid="ignore"):
            actual, actual_grad = getattr(module, name)(np.array(x, dtype), other, **options)
        assert_each(actual, value)
        assert_each(actual_grad, grad)


@pytest.mark.parametrize(("nudge", "temperature"), [(2**-10, 1), (2**-10, 4), (1, 1000)])
def test_the_divergence_of_close_distributions(dtype, rng, nudge, temperature):
    teacher = rng.normal(0, 3, (5, 37)).astype(dtype)
    student = teacher + rng.normal(0, nudge, teacher.shape).astype(dtype)
    expected = ref.kd_loss(student, teacher, temperature=temperature)[0]
    assert fo.kd_loss(student, teacher, temperature=temperature)[0] == pytest.approx(expected, rel=1e-5, abs=0)


ACTIVATIONS = [
    (fo.GELU, [0, INF], [0, 1]),
    (fo.ReLU, [0, INF], [0, 1]),
    (fo.Tanh, [-1, 1], [0, 0]),
    (fo.Sigmoid, [0, 1], [0, 0]),
    (fo.Softplus, [0, INF], [0, 1]),
    (lambda: fo.Softplus(-2), [-INF, 0], [1, 0]),
    (lambda: fo.Softplus(1e-35), [0, INF], [0, 1]),
    (lambda: fo.ELU(2), [-2, INF], [0, 1]),
    (lambda: fo.Dropout(1), [0, 0], [0, 0]),
    (fo.Softmax, [0, 1], [0, 0]),
]


@pytest.mark.parametrize(("make", "values", "slopes"), ACTIVATIONS)
def test_activations(dtype, make, values, slopes):
    layer, x = make(), np.tile(np.array([-INF, INF], dtype), (19, 1))
    assert layer(x).tolist() == [values] * 19
    assert layer.backward(np.ones_like(x)).tolist() == [slopes] * 19
    assert np.isnan(layer(np.full_like(x, NAN))).all()


def test_softmax_has_a_limit_only_for_one_largest_infinity(dtype):
    for place in range(35):
        x = np.zeros((4, 35), dtype)
        x[:3, place], x[1, place - 1], x[2, place - 17], x[3] = INF, INF, NAN, -INF
        y = fo.Softmax()(x)
        assert y[0].tolist() == np.eye(35)[place].tolist() and np.isnan(y[1:]).all()


def test_clipping_to_infinity_only_measures(dtype):
    parameter = fo.Parameter(np.zeros(2, dtype))
    parameter.grad = [1, INF]
    assert fo.clip_grad_norm([parameter], INF) == INF and parameter.grad.tolist() == [1, INF]


@pytest.mark.parametrize("case", [case for case in LOSSES if case[0] == "cross_entropy"])
def test_short_rows_have_the_same_limits_when_there_are_enough_to_turn(dtype, case):
    _, logits, labels, options, value, grad = case
    found, found_grad = fo.cross_entropy(np.tile(np.array(logits, dtype), (20, 1)), labels * 20, **options)
    assert_each(found, value)
    assert_each(found_grad, np.tile(grad, (20, 1)) / 20)
