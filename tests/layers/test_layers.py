"""Each layer against the reference, and the reference against finite differences."""

import itertools

import numpy as np
import pytest
from helpers import LAYOUTS, assert_close, small_integers
from layer_cases import LAYERS, build
from oracle import Oracle, check_model

import fastops as fo
from fastops import reference as ref


@pytest.mark.parametrize("name", LAYERS)
def test_matches_the_reference_for_any_strides(isa, dtype, rng, name):
    layer, x = build(name, dtype, rng)
    for layout in LAYOUTS.values():
        check_model(layer, x, rng, layout=layout)


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_finite_differences(isa, rng, name):
    layer, x = build(name, np.float64, rng)
    dy = rng.normal(size=layer(x).shape)
    pairs = [(x, layer.backward(dy)), *((p.data, p.grad) for p in layer.parameters())]
    for array, grad in pairs:
        direction, original, ends = rng.normal(size=array.shape), array.copy(), []
        for step in 1e-7, -1e-7:
            array[...] = original + step * direction
            ends.append((layer(x) * dy).sum())
        array[...] = original
        assert (ends[0] - ends[1]) / 2e-7 == pytest.approx((grad * direction).sum(), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_frozen_equals_eval(isa, dtype, rng, name):
    layer, x = build(name, dtype, rng)
    assert_close(fo.freeze(layer)(x), Oracle(layer.eval(), x).y)


def check_convolution(rng, dtype, shape, outputs, *geometry):
    layer = fo.Conv2d(shape[1], outputs, *geometry, dtype=dtype)
    for parameter in layer.parameters():
        parameter.data = small_integers(rng, parameter.data.shape, dtype)
    x = small_integers(rng, shape, dtype)
    y, expected = layer(x), Oracle(layer, x)
    dy = small_integers(rng, y.shape, dtype)
    assert np.array_equal(y, expected.y), layer
    assert np.array_equal(layer.backward(dy), expected.backward(dy)), layer
    assert all(np.array_equal(p.grad, expected.grads[p]) for p in layer.parameters()), layer


def test_random_convolutions(isa, dtype, rng):
    for _ in range(60):
        kernel, stride, dilation = (tuple(rng.integers(1, top, 2)) for top in (5, 4, 3))
        padding, groups = tuple(rng.integers(0, 4, 2)), int(rng.choice([1, 1, 2, 5, 19]))
        inputs, outputs = groups * rng.choice([1, 1, 3, 8, 17] if groups < 19 else [1, 1, 2], 2)
        size = [max(1, (k - 1) * d + 1 - 2 * p) + int(rng.integers(0, 9)) for k, d, p in zip(kernel, dilation, padding)]
        check_convolution(
            rng, dtype, (int(rng.integers(1, 4)), inputs, *size), outputs, kernel, stride, padding, dilation, groups
        )


@pytest.mark.parametrize(
    "case",
    [((5, 16, 40, 40), 16, 3, 1, 1), ((1, 3, 2, 2500), 5, 3, 1, 1), ((2, 256, 6, 6), 150, 3, 1, 1),
     ((40, 64, 7, 7), 64, 3, 2, 1), ((2, 3, 64, 64), 64, 7, 2, 3), ((3, 300, 9, 9), 200, 1, 2),
     ((4, 40, 30, 30), 40, 5, 2, 2, 1, 40), ((2, 3, 32, 32), 24, 16, 16),
     ((2, 256, 9, 9), 256, 3, 1, 1, 1, 256), ((1, 8, 40, 40), 8, 3, 1, 18, 18),
     ((1, 2, 200, 200), 3, 2, 1000, 1)],
)  # fmt: skip
def test_convolutions_of_many_blocks(isa, dtype, rng, case):
    check_convolution(rng, dtype, *case)


def test_every_pooling_geometry(isa, dtype, rng):
    for kernel, stride, padding, ceil_mode in itertools.product([1, 2, 3, (4, 2)], [1, 2, 3], [0, 1], [False, True]):
        if 2 * padding <= np.min(kernel):
            x = small_integers(rng, (2, int(rng.choice([3, 16, 37])), *rng.integers(4, 9, 2)), dtype)  # with many ties
            check_model(fo.MaxPool2d(kernel, stride, padding, ceil_mode=ceil_mode), x, rng)
            for counted in False, True:
                check_model(
                    fo.AvgPool2d(kernel, stride, padding, ceil_mode=ceil_mode, count_include_pad=counted), x, rng
                )


@pytest.mark.parametrize("shape", [(2, 1), (33, 16), (5000, 3), (9, 32, 20, 20), (7, 100, 9, 9), (6, 4, 5)])
@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_statistics(isa, dtype, rng, shape, momentum):
    layer, axes = fo.BatchNorm(shape[1], momentum=momentum, dtype=dtype), (0, *range(2, len(shape)))
    mean, variance = np.zeros(shape[1]), np.ones(shape[1])
    for step in 1, 2:
        x, share = rng.normal(3, 2, shape).astype(dtype), momentum or 1 / step
        check_model(layer, x, rng, slack=3)
        mean += share * (x.mean(axes, np.float64) - mean)
        variance += share * (x.var(axes, np.float64, ddof=1) - variance)
    assert_close(layer.running_mean, mean)
    assert_close(layer.running_var, variance)
    assert layer.num_batches_tracked == 2


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 1])
def test_dropout(isa, dtype, rng, p):
    layer, x = fo.Dropout(p), rng.uniform(1, 2, (301, 333)).astype(dtype)
    y = layer(x)
    kept = y != 0
    assert_close(y, ref.dropout(x, kept, p))
    assert_close(layer.backward(np.asfortranarray(x)), y)
    assert kept.mean() == pytest.approx(1 - p, abs=0.01)
    for other in np.roll(kept, 1), np.roll(kept, 256), layer(x) != 0, fo.Dropout(p)(x) != 0:  # all independent of it
        assert (kept & other).mean() == pytest.approx((1 - p) ** 2, abs=0.01)
    assert np.array_equal(layer.eval()(x), x)


def test_seed_fixes_weights_and_masks():
    def make(seed):
        fo.seed(seed)
        return fo.Sequential(fo.FC(30, 30), fo.Dropout())

    x = np.ones((4, 30))
    assert np.array_equal(make(1)(x), make(1)(x)) and not np.array_equal(make(1)(x), make(2)(x))
    model = make(1)
    first = model(x)
    assert not np.array_equal(model(x), first)
    fo.seed(1)
    assert np.array_equal(model(x), first)


def test_initial_weights_are_uniform_within_the_fan_in_bound():
    for layer, fan_in in (fo.FC(400, 300), 400), (fo.Conv2d(32, 300, 5, groups=2), 400):
        for parameter in layer.parameters():
            assert np.abs(parameter.data).max() <= np.float32(fan_in**-0.5)
            assert parameter.data.std() == pytest.approx((3 * fan_in) ** -0.5, rel=0.1)
