import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import Scale, assert_close, assert_same_state, batches, randomise, small_cnn
from oracle import Oracle

import fastops as fo
from fastops import inference
from fastops._plan import winograd


def kernels(predict, x):
    predict(x)
    with fo.profile() as report:
        predict(x)
    return [timing.primitive.kernel for timing in report.timings]


def any_size_model():
    return fo.Sequential(small_cnn(width=24)[:3], fo.Dropout(), fo.GlobalAvgPool2d(), fo.FC(24, 9), fo.BatchNorm(9))


def test_is_a_folded_snapshot_with_eval_behaviour(rng):
    model, x = randomise(any_size_model(), rng), batches(1)[0][0]
    before, predict = model.state_dict(), fo.freeze(model, winograd=False)
    assert kernels(predict, x.astype(np.float32))[1:] == ["conv", "conv", "depthwise", "reduce", "map", "gemm"]
    assert model.training and model.bs == 0
    assert_same_state(model.state_dict(), before)
    expected = model.eval()(x)
    for parameter in model.parameters():
        parameter.data[...] = 0
    assert_close(predict(x), expected)
    assert np.array_equal(pickle.loads(pickle.dumps(predict))(x), predict(x))


@pytest.mark.parametrize("images", [0, 3])
def test_batch_norm_without_statistics_uses_each_batch(rng, images):
    norm = fo.BatchNorm(5, track_running_stats=False)
    model = randomise(fo.Sequential(fo.Conv2d(2, 5, 1), norm, fo.ReLU()), rng)
    x = rng.normal(size=(images, 2, 4, 4)).astype(np.float32)
    y = fo.freeze(model)(x)
    assert y.shape == (images, 5, 4, 4)
    if images:
        assert_close(y, Oracle(model, x).y)


def test_taps_see_what_folding_would_hide(rng):
    model, x = randomise(small_cnn(), rng).eval(), batches(1)[0][0]
    predict, expected = fo.freeze(model), Oracle(model, x)
    for keys in [], ["stem.0.0"], ["block.0.0.1", "block", "head.1"], []:
        y, maps = predict(x, taps=keys)
        assert_close(y, expected.y)
        assert list(maps) == keys
        for key in keys:
            assert_close(maps[key], expected.maps[key])


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("activation", [fo.Identity, fo.ReLU, fo.Softplus])
def test_winograd_stays_within_its_documented_error(isa, dtype, rng, monkeypatch, side, activation):
    monkeypatch.setattr(winograd, "best_side", lambda *_: side)
    cases = [
        (1, 1, 1, 3, 3, 0),
        (3, 16, 16, 28, 28, 1),
        (2, 19, 70, 9, 6, (2, 0)),
        (1, 512, 130, 7, 7, 1),
        (2, 5, 5, 1, 1, 1),
    ]
    for images, inputs, outputs, height, width, padding in cases:
        layer = fo.Conv2d(inputs, outputs, 3, padding=padding)
        model = fo.Sequential(
            fo.Add(layer, fo.Identity()) if inputs == outputs and padding else layer, activation(), dtype=dtype
        )
        x, predict = rng.normal(size=(images, inputs, height, width)).astype(dtype), fo.freeze(model)
        assert "winograd" in kernels(predict, x)
        assert_close(predict(x), Oracle(model, x).y, scale=1)  # docs/serving.md: 1e-5 of the largest output


@pytest.mark.parametrize("custom", [False, True])
def test_any_size_from_many_threads(rng, custom):
    model = randomise(fo.Sequential(any_size_model(), Scale(9) if custom else fo.Identity()), rng).eval()
    predict = fo.freeze(model)
    inputs = [rng.normal(size=(rng.integers(0, 5), 3, *rng.integers(1, 30, 2))) for _ in range(90)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(predict, inputs * 3))
    for x, y in zip(inputs * 3, results):
        assert_close(y, model(x))


def test_a_large_batch_runs_in_parts(rng, monkeypatch):
    monkeypatch.setattr(inference, "LARGEST_VALUE", 200_000)
    model, x = randomise(any_size_model(), rng).eval(), rng.normal(size=(101, 3, 12, 12))
    with fo.profile() as report:
        y, maps = fo.freeze(model)(x, taps=["0"])
    assert max(timing.calls for timing in report.timings) > 3
    assert_close(y, model(x))
    assert_close(maps["0"], model[0](x))
    across_the_batch = fo.Sequential(model, fo.Softmax(0))
    assert_close(fo.freeze(across_the_batch)(x), across_the_batch(x))


@pytest.mark.parametrize("side", [0, 2, 4])
def test_the_error_follows_the_terms_where_they_cancel(isa, dtype, rng, monkeypatch, side):
    """docs/serving.md: the bound is on the largest sum of |weight * input|, and centring the input restores it."""
    monkeypatch.setattr(winograd, "best_side", lambda *_: side)
    for channels in 3, 64, 512:
        layer = fo.Conv2d(channels, 16, 3, bias=False, dtype=dtype)
        layer.weight.data -= layer.weight.data.mean((1, 2, 3), keepdims=True)
        x, predict = rng.normal(100, 1, (1, channels, 10, 10)).astype(dtype), fo.freeze(layer)
        terms = fo.reference.conv2d(np.abs(x), np.abs(layer.weight.data)).max()
        assert_close(predict(x), Oracle(layer, x).y, scale=terms)
        assert_close(predict(x - 100), Oracle(layer, x - 100).y)
