"""Small forms of faults that users of similar libraries have reported."""

import sys

import numpy as np
import pytest

import fastops as fo

pytestmark = pytest.mark.usefixtures("isa")


def f32(values):
    return np.array(values, np.float32)


def test_softplus_does_not_overflow():
    x = f32([20, 50, 100])
    assert np.array_equal(fo.softplus(x, 5), x)
    assert np.array_equal(fo.softplus_grad(np.ones_like(x), x, 5), [1, 1, 1])


def test_softplus_tail():
    assert fo.softplus(f32([-20]))[0] == pytest.approx(2.0611536e-9, rel=1e-6, abs=0)


@pytest.mark.parametrize("inplace", [False, True])
def test_threshold_is_judged_on_the_input(inplace):
    layer, x = fo.Softplus(3, 1, inplace=inplace), f32([[0.2736]])
    assert (layer(x) is x) == inplace
    assert layer.backward(f32([[1]])).item() == pytest.approx(0.694406, abs=1e-6)


def test_exactly_at_the_threshold():
    assert fo.softplus(f32([0.5]), threshold=0.5)[0] == pytest.approx(0.974077, abs=1e-6)


def test_beta():
    assert fo.softplus(f32([1]), -1)[0] == pytest.approx(-0.313262, abs=1e-6)
    with pytest.raises(ValueError, match="beta"):
        fo.softplus(f32([1]), 0)


@pytest.mark.parametrize(
    ("make", "shape", "result"),
    [(lambda: fo.FC(100, 7), (100,), (7,)), (lambda: fo.BatchNorm(5), (5, 3, 3), (5, 3, 3)),
     (lambda: fo.Conv2d(5, 2, 2), (5, 3, 3), (2, 2, 2)), (lambda: fo.Conv2d(5, 5, 2, groups=5), (5, 3, 3), (5, 2, 2)),
     (lambda: fo.LayerNorm(4), (4,), (4,))],
)  # fmt: skip
def test_empty_batch(make, shape, result):
    layer = make()
    layer.backward(layer(np.arange(2 * np.prod(shape)).reshape(2, *shape)))  # leaves gradients to be overwritten
    before = layer.state_dict()
    y = layer(np.empty((0, *shape), np.float32))
    assert y.shape == (0, *result) and layer.backward(y).shape == (0, *shape)
    assert all(not p.grad.any() for p in layer.parameters())
    assert all(np.array_equal(before[key], array) for key, array in layer.state_dict().items())


def test_strided_weights():
    assert fo.fc(f32([[1, 1]]), f32([[1, 2], [3, 4]]).T).tolist() == [[4, 6]]


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: fo.FC(2, 1, bias=False), (1, 2)), (lambda: fo.Conv2d(2, 1, 1, bias=False), (1, 2, 1, 1))],
)
def test_no_stale_packed_weights(make, shape):
    layer = make()
    layer.weight.data[...] = 1
    assert layer(np.ones(shape)).item() == 2
    layer.weight.data[0, 0] = 5
    assert layer(np.ones(shape)).item() == 6


def test_old_contents_of_out():
    out = np.full((7, 17), np.nan, np.float32)
    assert fo.fc(np.ones((7, 3), np.float32), np.ones((17, 3), np.float32), out=out) is out
    assert (out == 3).all()


def test_rows_from_two_axes():
    y = fo.fc(np.arange(12, dtype=np.float32).reshape(2, 3, 2), f32([[1, 1]]), in_num_col_dims=2)
    assert y.shape == (2, 3, 1) and y.ravel().tolist() == [1, 5, 9, 13, 17, 21]


def test_fsp_scale():
    assert fo.fsp(f32([[[[1, 2]]]]), f32([[[[3, 4]], [[5, 6]]]])).tolist() == [[[5.5, 8.5]]]


def test_variance_does_not_cancel():
    x, expected = f32([10001, 10002, 10003, 10004]), [-1.341635, -0.447212, 0.447212, 1.341635]
    np.testing.assert_allclose(fo.BatchNorm(1)(x[:, None]).ravel(), expected, atol=1e-6)
    np.testing.assert_allclose(fo.BatchNorm(1)(np.tile(x, 50001)[:, None])[:4, 0], expected, atol=1e-5)
    np.testing.assert_allclose(fo.LayerNorm(4)(x[None]).ravel(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("window", "largest", "dx"),
    [
        ([1, 2, 2, 2], 2, [0, 1, 0, 0]),
        ([-np.inf] * 4, -np.inf, [1, 0, 0, 0]),
        ([1, np.nan, np.inf, 2], np.nan, [0, 1, 0, 0]),
    ],
)
def test_max_pool_ties_infinities_and_nans(window, largest, dx):
    layer = fo.MaxPool2d(2)
    np.testing.assert_array_equal(layer(f32(window).reshape(1, 1, 2, 2)).item(), largest)
    assert layer.backward(f32([[[[1]]]])).ravel().tolist() == dx


def test_float_mode_does_not_leak():
    smallest = sys.float_info.min
    assert smallest / 2 > 0
    for size in 4, 1 << 20:
        fo.softplus(np.zeros(size, np.float32))
        assert smallest / 2 > 0
