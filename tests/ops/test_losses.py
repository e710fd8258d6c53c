import numpy as np
import pytest
from helpers import LAYOUTS, assert_close
from loss_cases import cases

import fastops as fo
from fastops import reference as ref


@pytest.mark.parametrize("shape", [(1, 1), (5, 10), (7, 16), (3, 131), (37, 3), (2001, 21), (900, 33)])
def test_match_the_reference(isa, dtype, rng, shape):
    for name, x, other, options in cases(rng, dtype, *shape):
        expected, expected_grad = getattr(ref, name)(x, other, **options)
        for layout in LAYOUTS.values():
            value, grad = getattr(fo, name)(layout(x), layout(other), **options)
            assert type(value) is float and grad.dtype == dtype
            assert_close(value, expected, dtype, scale=0.1)
            assert_close(grad, expected_grad, scale=0.1 / shape[0])


def test_gradients_match_finite_differences(isa, rng):
    for name, x, other, options in cases(rng, np.float64, 6, 19):
        loss, direction = getattr(fo, name), rng.normal(size=x.shape)
        slope = (
            loss(x + 1e-6 * direction, other, **options)[0] - loss(x - 1e-6 * direction, other, **options)[0]
        ) / 2e-6
        assert slope == pytest.approx((loss(x, other, **options)[1] * direction).sum(), rel=1e-6)


@pytest.mark.parametrize("sizes", [((6, 6), (6, 6)), ((8, 8), (4, 4)), ((3, 4), (7, 9)), ((5, 2), (3, 7))])
def test_fsp_loss(isa, dtype, rng, sizes):
    student = [rng.normal(size=(3, channels, *size)).astype(dtype) for channels, size in zip((5, 18), sizes)]
    teacher = [rng.normal(size=(3, channels, side, side)).astype(dtype) for channels, side in ((5, 9), (18, 5))]
    (value, grads), (expected, expected_grads) = fo.fsp_loss(student, teacher), ref.fsp_loss(student, teacher)
    assert_close(value, expected, dtype)
    for grad, expected_grad in zip(grads, expected_grads):
        assert_close(grad, expected_grad)
    directions = [rng.normal(size=m.shape) for m in student]
    ends = [fo.fsp_loss([m + step * d for m, d in zip(student, directions)], teacher)[0] for step in (1e-7, -1e-7)]
    assert (ends[0] - ends[1]) / 2e-7 == pytest.approx(sum((g * d).sum() for g, d in zip(grads, directions)), rel=1e-4)


def test_extreme_logits(isa, dtype):
    logits = np.array([[1e4, -1e4, -np.inf], [-1e4, 1e4, -np.inf]], dtype)
    value, grad = fo.cross_entropy(logits, [0, 0])
    assert value == 1e4 and grad.tolist() == [[0, 0, 0], [-0.5, 0.5, 0]]
    assert fo.kd_loss(logits, logits)[0] == 0
    assert fo.bce_with_logits(logits[:, :2], np.ones((2, 2), dtype))[0] == 5e3
    for column in range(19):
        logits = np.zeros((2, 19), dtype)
        logits[0, column] = np.nan
        value, grad = fo.cross_entropy(logits, [3, 3])
        assert np.isnan(value) and np.isnan(grad[0]).all() and np.isfinite(grad[1]).all()


def test_the_mean_of_nothing_is_nan_with_a_zero_gradient():
    value, grad = fo.cross_entropy(np.ones((2, 3)), [-100, -100])
    assert np.isnan(value) and not grad.any()
    empty = np.ones((0, 3))
    for value, grad in fo.cross_entropy(empty, []), fo.mse_loss(empty, empty), fo.kd_loss(empty, empty):
        assert np.isnan(value) and grad.shape == (0, 3)
