"""Winograd's form in int16, which stands in for int8 on CPUs without a dot product."""

import numpy as np
import pytest
from helpers import randomise
from narrow_cases import WINOGRAD, check_int16, in_int16, normal

import fastops as fo

pytestmark = pytest.mark.usefixtures("int16_form")
both_sides = pytest.mark.parametrize("side", [2, 4])


def plain(channels, outputs):
    return fo.Conv2d(channels, outputs, 3, padding=1, bias=False)


@both_sides
def test_partial_tiles_and_vectors(any_size, monkeypatch, rng, side):
    for images, channels, height, width, outputs in WINOGRAD:
        check_int16(monkeypatch, side, plain(channels, outputs), normal(rng, images, channels, height, width) + 0.5)


@both_sides
def test_no_sum_overflows_and_no_size_is_lost(any_size, monkeypatch, rng, side):
    layer, x = plain(1024, 8), np.ones((1, 1024, 4, 4), np.float32)
    layer.weight.data = np.ones(layer.weight.shape)
    check_int16(monkeypatch, side, layer, x)
    layer.weight.data[:, 1:] = x[:, 1:] = 0  # one element has the whole length
    check_int16(monkeypatch, side, layer, -x)
    sizes = np.array([0, 1e-25, 1e-19, 1e-12, 1, 1e15, 1e19, 1e30], np.float32)
    check_int16(monkeypatch, side, plain(40, 8), normal(rng, 8, 40, 6, 6) * sizes[:, None, None, None])


def test_channels_in_other_units(any_size, monkeypatch, rng):
    layer, units = plain(40, 24), 10.0 ** rng.uniform(-4, 4, (40, 1, 1))
    layer.weight.data = layer.weight.data / units
    check_int16(monkeypatch, 4, layer, (normal(rng, 2, 40, 8, 8) * units).astype(np.float32))


@pytest.mark.parametrize("intruder", [np.nan, np.inf])
def test_what_is_not_finite_spoils_only_its_image_or_its_output(any_size, monkeypatch, rng, intruder):
    layer, x = plain(20, 20), normal(rng, 3, 20, 5, 5)
    clean = in_int16(monkeypatch, 4, layer, x)
    x[1, 19, 2, 2] = layer.weight.data[7, 3, 1, 1] = intruder
    y = in_int16(monkeypatch, 4, layer, x)
    assert not np.isfinite(y[:, 7]).any() and not np.isfinite(y[1, :, 2, 2]).any()
    np.testing.assert_array_equal(np.delete(y[::2], 7, 1), np.delete(clean[::2], 7, 1))


def test_a_residual_block_on_any_thread_count(rng):
    block = fo.Sequential(fo.Add(fo.Sequential(plain(64, 64), fo.BatchNorm(64)), fo.Identity()), fo.ReLU())
    model, x = randomise(fo.Sequential(block, plain(64, 32)), rng).eval(), normal(rng, 2, 64, 20, 20)
    predict, results = fo.freeze(model, precision="int8"), set()
    for threads in 1, 2, 7:
        fo.set_num_threads(threads)
        results.add((y := predict(x)).tobytes())
    wide, narrow = (primitive.detail for primitive in predict.pipeline if primitive.flops)
    assert "int16 +bias +addend +relu" in wide and "int" not in narrow and len(results) == 1
    assert np.linalg.norm(y - model(x)) < 1e-3 * np.linalg.norm(y)
