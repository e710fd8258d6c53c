"""Each form of int8 and bfloat16 against the reference on operands that are rounded the same way."""

import narrow_forms
import numpy as np
import pytest
from helpers import LAYOUTS, assert_close, randomise
from narrow_cases import (
    CONVOLUTIONS,
    ROUNDERS,
    check_convolution,
    check_convolution_training,
    check_fc,
    check_fc_training,
    normal,
    served,
    three_products,
)

import fastops as fo
from fastops import reference
from fastops._plan import conv_dx
from fastops.reference import as_bfloat16

pytestmark = pytest.mark.usefixtures("any_size")
with_int8 = pytest.mark.parametrize("form", narrow_forms.INT8, indirect=True)
with_bfloat16 = pytest.mark.parametrize("form", narrow_forms.BFLOAT16, indirect=True)


def test_fc_over_every_partial_tile(form, rng):
    for m in range(1, 14):
        for n in m, 16 + m, 32 + m, 51 + m:
            check_fc(form, rng, m, rng.integers(1, 50), n)


@pytest.mark.parametrize("sizes", [(130, 1024, 150), (3, 2500, 300), (20, 33, 1100)])
def test_fc_in_many_blocks(form, rng, sizes):
    check_fc(form, rng, *sizes)


def test_fc_takes_any_layout(form, rng):
    for layout in LAYOUTS.values():
        check_fc(form, rng, 19, 43, 37, layout)


def test_weights_are_read_through_views(form, rng):
    w, x, (samples, weights) = fo.Parameter(normal(rng, 50, 70)), normal(rng, 9, 23), ROUNDERS[form.precision]
    for view in lambda w: w[3:26, 5:45], lambda w: w.T[::2][:23, ::-1]:
        assert_close(served(form, Holding(w, view), x), samples(x) @ weights(view(w.data).T).T)


class Holding(fo.Module):
    def __init__(self, w, view):
        super().__init__()
        self.w, self.view = w, view

    def forward(self, x):
        return x @ self.view(self.w)


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(form, rng, case):
    fo.set_num_threads(3)
    check_convolution(form, rng, *case)


@pytest.mark.parametrize("activation", [fo.ReLU, fo.Softplus, fo.GELU])
def test_the_epilogue_takes_a_norm_a_residual_and_an_activation(form, rng, activation):
    samples, weights = ROUNDERS[form.precision]
    for layer, x in (fo.FC(70, 70), normal(rng, 15, 70)), (fo.Conv2d(21, 21, 3, padding=1), normal(rng, 2, 21, 5, 6)):
        norm = randomise(fo.BatchNorm(x.shape[1]), rng).eval()
        model = fo.Sequential(fo.Add(fo.Sequential(layer, norm), fo.Identity()), activation())
        y = served(form, model, x)
        (predict := fo.freeze(model, winograd=False, precision=form.precision))(x)
        assert "+bias +addend +" in predict.pipeline[-1].detail
        # bfloat16 rounds the weights with the norm in them. int8's scales take the norm.
        factor = (norm.weight.data / np.sqrt(norm.running_var.astype(float) + norm.eps)).reshape(
            -1, *[1] * (x.ndim - 1)
        )
        w = layer.weight.data
        layer.weight.data = weights(w) if form.precision == "int8" else weights(w * factor) / factor
        assert_close(y, activation()(norm(layer(samples(x))) + x))


@with_int8
@pytest.mark.parametrize("depth", [8, 100, 1 << 17])
def test_the_largest_sums_are_exact(form, rng, depth):
    """Every activation is 255, and every four weights that meet in an int16 are as large as they can be."""
    w = np.ones((12, depth), np.float32)
    w[1], w[2, 1::2], w[3, np.arange(depth) % 8 > 0] = -1, 0, 0
    w[4:] = rng.uniform(0.9, 1, (8, depth)) * np.resize([1, -1], 8)[:, None]
    x = np.ones((3, depth), np.float32) * np.float32([[1], [-1], [1]])
    x[2, ::3] = -1
    layer = fo.FC(depth, 12, bias=False)
    layer.weight.data = w
    y = served(form, layer, x)
    expected = reference.as_int8_samples(x) @ reference.as_int8_weights(w).T
    np.testing.assert_allclose(y, expected, 1e-6, 1e-15)  # where we sum to exactly 0, BLAS's float64 may not
    np.testing.assert_allclose(y[:2], x[:2] @ w.T, 0.02)


def test_samples_of_any_size_keep_their_precision(form, rng):
    layer, sizes = fo.FC(64, 40, bias=False), np.float32([0, 1e-30, 1e-10, 1, 1e10, 1e37])[:, None]
    x = normal(rng, 1, 64)
    y = served(form, layer, x * sizes)
    assert not y[0].any()
    assert_close(y[1:] / sizes[1:], layer(x).repeat(5, 0), slack=4000)


def small_networks(rng):
    yield fo.Sequential(fo.FC(200, 90), fo.ReLU(), fo.FC(90, 33)), normal(rng, 37, 200)
    convolutions = fo.Conv2d(24, 40, 3, padding=1), fo.ReLU(), fo.Conv2d(40, 8, 1)
    yield fo.Sequential(*convolutions), normal(rng, 3, 24, 30, 31)


def test_any_thread_count_gives_the_same_bits(form, rng):
    for model, x in small_networks(rng):
        predict, results = fo.freeze(model, winograd=False, precision=form.precision), []
        for threads in 1, 2, 7:
            fo.set_num_threads(threads)
            results.append(predict(x).tobytes())
        assert len(set(results)) == 1


@pytest.mark.parametrize("intruder", [np.nan, np.inf, -np.inf, 1e30])
def test_a_sample_does_not_reach_its_batch_mates(form, rng, intruder):
    fo.set_num_threads(7)  # more than the images, so each image's range is found in parts
    for model, x in small_networks(rng):
        predict = fo.freeze(model, winograd=False, precision=form.precision)
        clean = predict(x)
        for place in 0, x[1].size - 1:
            spoilt = x.copy()
            spoilt[1].flat[place] = intruder
            y = predict(spoilt)
            np.testing.assert_array_equal(np.delete(y, 1, 0), np.delete(clean, 1, 0))
            assert np.isfinite(y[1]).all() == np.isfinite(intruder)


@pytest.mark.parametrize("intruder", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_output(form, rng, intruder):
    layer, x = fo.FC(40, 20), normal(rng, 5, 40)
    clean = served(form, layer, x)
    layer.weight.data[7, 39] = intruder
    y = served(form, layer, x)
    assert not np.isfinite(y[:, 7]).any()
    np.testing.assert_array_equal(np.delete(y, 7, 1), np.delete(clean, 7, 1))


def test_an_empty_batch(form):
    for layer, shape in (fo.FC(20, 30), (0, 20)), (fo.Conv2d(20, 30, 1), (0, 20, 3, 3)):
        assert fo.freeze(layer, precision=form.precision)(np.ones(shape)).shape == (0, 30, *shape[2:])
        step = fo.train_step(lambda x, layer=layer: layer(x).sum(), fo.SGD(layer.parameters(), 1), precision="bfloat16")
        before = layer.weight.data.copy()
        assert step(np.ones(shape)) == 0 and np.array_equal(layer.weight.data, before)


@with_bfloat16
def test_fcs_three_products_in_training(form, rng):
    for m, k, n in *rng.integers(1, 80, (25, 3)), (1, 2, 1), (2, 1, 1), (131, 1100, 150), (2600, 21, 35), (5, 700, 901):
        check_fc_training(rng, m, k, n)
    for layout in LAYOUTS.values():
        check_fc_training(rng, 19, 43, 37, layout)


@with_bfloat16
@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolutions_three_products_in_training(form, rng, monkeypatch, case, folds):
    monkeypatch.setattr(conv_dx, "_folded_cycles", lambda *_: -1 if folds else np.inf)
    check_convolution_training(rng, *case)


@with_bfloat16
def test_a_transposed_convolutions_three_products_in_training(form, rng):
    layer, x = fo.ConvTranspose2d(9, 21, 3, 2, bias=False), normal(rng, 3, 9, 5, 6)
    dy = normal(rng, *layer(x).shape)
    found = three_products(layer, x, dy)
    layer.weight.data = as_bfloat16(layer.weight.data)
    for each, expected in zip(found, (layer(as_bfloat16(x)), layer.backward(as_bfloat16(dy)), layer.weight.grad)):
        assert_close(each, expected)


@with_bfloat16
def test_training_gives_the_same_bits_on_any_thread_count(form, rng):
    for layer, x in (fo.FC(300, 130), normal(rng, 101, 300)), (fo.Conv2d(24, 40, 3), normal(rng, 5, 24, 12, 11)):
        dy, results = normal(rng, *layer(x).shape), []
        for threads in 1, 2, 7:
            fo.set_num_threads(threads)
            results.append(b"".join(each.tobytes() for each in three_products(layer, x, dy)))
        assert len(set(results)) == 1
