"""Each layer against the reference, and the reference against finite differences."""

import itertools

import numpy as np
import pytest
from helpers import LAYOUTS, Scale, assert_close, randomise, small_integers
from oracle import Oracle, check_model

import fastops as fo
from fastops import reference as ref

IMAGE = (3, 6, 7, 9)
# name: (a function that makes the layer, its input's shape)
LAYERS = {
    "fc": (lambda: fo.FC(378, 21), IMAGE),
    "fc_last_axis": (lambda: fo.FC(9, 70, False, in_num_col_dims=-1), IMAGE),
    "relu": (fo.ReLU, IMAGE),
    "tanh": (fo.Tanh, IMAGE),
    "sigmoid": (fo.Sigmoid, (5, 7)),
    "gelu": (fo.GELU, IMAGE),
    "elu": (lambda: fo.ELU(0.7), IMAGE),
    "softplus": (lambda: fo.Softplus(1.5, 2), IMAGE),
    **{f"softmax{axis}": (lambda axis=axis: fo.Softmax(axis), IMAGE) for axis in (0, 1, -1)},
    "softmax_wide": (fo.Softmax, (3, 101)),
    "flatten": (fo.Flatten, IMAGE),
    "identity": (fo.Identity, IMAGE),
    "layer_norm": (lambda: fo.LayerNorm(37), (2, 5, 37)),
    "layer_norm_2d": (lambda: fo.LayerNorm((7, 9)), IMAGE),
    "batch_norm": (lambda: fo.BatchNorm(6), IMAGE),
    "batch_norm_rows": (lambda: fo.BatchNorm(35), (70, 35)),
    "batch_norm_eval": (lambda: fo.BatchNorm(6).eval(), IMAGE),
    "lrn": (lambda: fo.LRN(5, 0.3), (2, 21, 3, 2)),
    "lrn_even": (lambda: fo.LRN(4, 0.3, 0.6, 2), IMAGE),
    "lrn_wide": (lambda: fo.LRN(21, 0.3), (4, 6)),
    "max_pool": (lambda: fo.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGE),
    "avg_pool": (lambda: fo.AvgPool2d((3, 2), 2, 1, ceil_mode=True), IMAGE),
    "global_pool": (fo.GlobalAvgPool2d, IMAGE),
    "conv": (lambda: fo.Conv2d(6, 20, 3, 2, 1), IMAGE),
    "depthwise": (lambda: fo.Conv2d(6, 6, 3, 1, 1, groups=6), IMAGE),
    "add": (lambda: fo.Add(fo.Tanh(), fo.Identity(), fo.Conv2d(6, 6, 1)), IMAGE),
    "concat": (lambda: fo.Concat(fo.Tanh(), fo.Identity(), fo.Conv2d(6, 3, 1)), IMAGE),
    "mlp": (
        lambda: fo.Sequential(fo.FC(9, 64), fo.Softplus(), fo.FC(64, 32), fo.ReLU(), fo.FC(32, 3), fo.Softplus()),
        (20, 9),
    ),
    "residual": (
        lambda: fo.Sequential(
            fo.Conv2d(6, 16, 1),
            fo.ReLU(),
            fo.Add(fo.Sequential(fo.Conv2d(16, 16, 3, 1, 1), fo.BatchNorm(16)), fo.Identity()),
            fo.ReLU(),
            fo.AvgPool2d(2),
        ),
        IMAGE,
    ),
    "norm_relu_pool": (lambda: fo.Sequential(fo.BatchNorm(6), fo.ReLU(), fo.MaxPool2d(2)), IMAGE),
    "custom_inside": (
        lambda: fo.Sequential(fo.Tanh(), fo.Add(Scale(6), fo.Conv2d(6, 6, 1), fo.Identity()), fo.GELU(), Scale(6)),
        IMAGE,
    ),
}


def build(name, dtype, rng):
    make, shape = LAYERS[name]
    layer = make()
    layer.dtype = dtype
    return randomise(layer, rng), rng.normal(size=shape).astype(dtype)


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
