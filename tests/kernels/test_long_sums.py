"""Every sum keeps its precision at any length. Equal terms are the worst case: each addition rounds the same way."""

import math

import numpy as np
import pytest
from helpers import assert_close

import fastops as fo
from fastops import reference as ref

pytestmark = pytest.mark.usefixtures("isa")
MILLION = 10**6


@pytest.fixture
def sevens(dtype):
    """Makes arrays of 0.7."""
    return lambda *shape: np.full(shape, 0.7, dtype)


def assert_all(actual, expected, dtype=None, slack=1):
    assert_close(actual, np.full(np.shape(actual), expected), dtype, slack)


def with_ones(layer, dtype):
    layer.dtype = dtype
    for parameter in layer.parameters():
        parameter.data[...] = 1
    return layer


@pytest.mark.parametrize("image", [(1, MILLION), (MILLION, 1), (1000, 1000)])
def test_average_pooling(sevens, image):
    x = sevens(1, 1, *image)
    assert_all(fo.AvgPool2d(image)(x), 0.7)
    assert_all(fo.GlobalAvgPool2d()(x), 0.7)


def test_the_gradient_of_overlapping_windows(sevens):
    x = sevens(1, 1, 1, 7999)
    x[..., 3999] = 1
    for layer, expected in (fo.AvgPool2d((1, 4000), 1), 0.7), (fo.MaxPool2d((1, 4000), 1), 2800):
        assert_all(layer.backward(sevens(*layer(x).shape))[..., 3999], expected)


def test_softmax(sevens, dtype):
    x, layer = sevens(1, 2 * MILLION), fo.Softmax()
    x[0, 0] = 1
    assert_close(layer(x), ref.softmax(x))
    assert_close(layer.backward(x), ref.softmax_grad(x, x), slack=3)  # 1 - 0.7 is a third of its terms


def test_losses_over_many_classes(sevens, dtype):
    x, other = sevens(1, 2 * MILLION), sevens(1, 2 * MILLION)
    x[0, 0], other[0, ::2] = 1, 2
    for name, second, options in ("cross_entropy", [5], dict(label_smoothing=0.9)), ("kd_loss", other, {}):
        expected, expected_grad = getattr(ref, name)(x, second, **options)
        value, grad = getattr(fo, name)(x, second, **options)
        assert_close(value, expected, dtype)
        assert_close(grad, expected_grad)


def test_losses_over_many_rows(sevens, dtype):
    x = sevens(4 * MILLION, 2)
    assert_all(fo.cross_entropy(x, np.zeros(len(x), int), weight=sevens(2))[0], math.log(2), dtype)
    assert_all(fo.mse_loss(x, 0 * x)[0], 0.49, dtype)
    assert_all(fo.bce_with_logits(x, 0 * x)[0], math.log1p(math.exp(0.7)), dtype)


@pytest.mark.parametrize(("rows", "features"), [(2, MILLION), (MILLION, 2)])
def test_layer_norm(sevens, dtype, rows, features):
    layer, x = fo.LayerNorm(features, eps=0, dtype=dtype), sevens(rows, features)
    x[:, ::2] = 0
    signs = np.where(x, 1.0, -1.0)
    assert_close(layer(x), signs)
    assert_close(layer.backward(x), 0 * signs, scale=1)
    assert_close(layer.bias.grad, np.where(x[0], 0.7 * rows, 0))
    assert_close(layer.weight.grad, np.where(x[0], 0.7 * rows, 0))


def test_batch_norm(sevens, dtype):
    layer, x = fo.BatchNorm(1, eps=0, momentum=1, dtype=dtype), sevens(16 * MILLION, 1)
    x[::2] = 0
    assert_close(layer(x)[:2], [[-1], [1]])
    assert_close(layer.backward(x)[:2], [[0], [0]], scale=1)
    assert_all(layer.running_mean, 0.35)
    assert_all([*layer.weight.grad, *layer.bias.grad], 0.35 * len(x))


def test_a_wide_response_norm(sevens):
    y = fo.LRN(4001, alpha=1, beta=1, k=0)(sevens(1, 4001))
    assert_all(y[0, 2000], 1 / 0.7)


@pytest.mark.parametrize("outputs", [1, 3])
def test_fc_of_a_long_row(sevens, dtype, outputs):
    features = 8 * MILLION // outputs
    x, layer = sevens(2, features), with_ones(fo.FC(features, outputs), dtype)
    layer.bias.data = bias = MILLION * np.arange(outputs)
    expected = np.tile(0.7 * features + bias, (2, 1))
    assert_close(layer(x), expected)
    assert_close(fo.freeze(fo.Sequential(layer, fo.ReLU()))(x), expected)
    assert_close(fo.fc(x, np.ones((features, outputs), dtype), bias, weight_format="io"), expected)


def test_the_gradients_of_fc(sevens, dtype):
    rows = 8 * MILLION
    _, dw, db = fo.fc_grad(sevens(rows, 1), np.ones((rows, 2), dtype), sevens(1, 2), need_dx=False)
    assert_all([*dw[0], *db], 0.7 * rows)
    model = with_ones(fo.Sequential(fo.FC(1, 2), fo.ReLU(), fo.FC(2, 2 * MILLION, bias=False)), dtype)
    assert_all(model.backward(sevens(*model(sevens(2, 1)).shape)), 2 * 0.7 * 2 * MILLION)  # through a fused gate


def test_fsp(sevens, dtype):
    x = sevens(8, 1, 1, 2 * MILLION)
    assert_all(fo.fsp(x, np.ones_like(x)), 0.7)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_large_kernel(sevens, dtype, groups):
    layer = with_ones(fo.Conv2d(2, 2, (300, 400), groups=groups), dtype)
    assert_all(fo.Sequential(layer, fo.ReLU())(sevens(1, 2, 300, 408)), 1 + 0.7 * layer.weight.data[0].size)


def test_the_input_gradient_of_a_large_kernel(sevens, dtype):
    layer, x = with_ones(fo.Conv2d(1, 1, (1, 2000)), dtype), sevens(1, 1, 1, 3999)
    assert_all(layer.backward(sevens(*layer(x).shape))[..., 1999], 1400)


def test_a_frozen_convolution_of_many_channels(sevens, dtype):
    layer = with_ones(fo.Conv2d(8192, 16, 3, bias=False), dtype)
    assert_all(fo.freeze(layer)(sevens(1, 8192, 14, 14)), 0.7 * 9 * 8192)


@pytest.mark.parametrize("groups", [1, 2])
def test_the_gradients_of_a_convolution(sevens, dtype, groups):
    layer, x = with_ones(fo.Conv2d(2, 2, 1, groups=groups), dtype), np.ones((4, 2, 1000, 1000), dtype)
    layer.backward(sevens(*layer(x).shape), need_dx=False)
    assert_all([*layer.weight.grad.flat, *layer.bias.grad], 0.7 * 4 * MILLION)


def test_the_norm_of_gradients(sevens, dtype):
    parameter = fo.Parameter(sevens(9 * MILLION))
    parameter.grad = parameter.data
    assert_all(fo.clip_grad_norm([parameter], np.inf), 2100, dtype)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_infinities_and_nans_come_through(sevens, special):
    for place in 0, 63, 64, 999:
        x = sevens(1, 1, 1, 1000)
        x[..., place] = special
        np.testing.assert_equal(fo.GlobalAvgPool2d()(x).item(), special)
        np.testing.assert_equal(fo.fc_grad(x.reshape(-1, 1), x.reshape(-1, 1), sevens(1, 1))[2].item(), special)
