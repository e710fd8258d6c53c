"""Layers for sequences, tables and dense prediction: against the reference, and against finite differences."""

import copy
import pickle

import numpy as np
import pytest
from helpers import LAYOUTS, Formula, assert_close, kernels_of, leaves, randomise
from more_layer_cases import LAYERS, build, grouped, recurrent, resized

import fastops as fo
import fastops.functional as F
from fastops import inference
from fastops import reference as ref
from fastops._plan import winograd


def like(result, arrays):
    return tuple(like(part, arrays) for part in result) if isinstance(result, tuple) else next(arrays)


def check(layer, x, formula, rng, slack=1.0):
    """The results are the formula's, and the gradients are its slopes in random directions."""
    arrays = [x.astype(np.float64), *(p.data.astype(np.float64) for p in layer.parameters())]
    y = layer(x)
    for each, expected in zip(leaves(y), leaves(formula(layer, *arrays)), strict=True):
        assert each.dtype == layer.dtype
        assert_close(each, expected, slack=slack)
    dys = [rng.normal(size=each.shape).astype(each.dtype) for each in leaves(y)]
    gradients = [layer.backward(like(y, iter(dys))), *(p.grad for p in layer.parameters())]
    for index, grad in enumerate(gradients):
        if grad is None:
            assert x.dtype.kind == "i"
            continue
        direction, ends = rng.normal(size=grad.shape), []
        for step in 1e-7, -1e-7:
            moved = [array + step * direction if place == index else array for place, array in enumerate(arrays)]
            ends.append(leaves(formula(layer, *moved)))
        slope = sum(((ahead - behind) * dy).sum() for ahead, behind, dy in zip(*ends, dys)) / 2e-7
        scale = float(np.linalg.norm(grad) + np.linalg.norm(dys[0]))
        assert (grad * direction).sum() == pytest.approx(
            slope, abs=slack * scale * (1e-5 if grad.itemsize == 4 else 1e-6)
        )


@pytest.mark.parametrize("name", LAYERS)
def test_matches_the_reference_and_its_slopes(isa, dtype, rng, name):
    layer, x = build(name, dtype, rng)
    for layout in "plain", "channels_last", "gapped":
        check(layer, LAYOUTS[layout](x), LAYERS[name][2], rng)
    for frozen, expected in zip(leaves(fo.freeze(layer)(x)), leaves(layer.eval()(x)), strict=True):
        assert_close(frozen, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_pickles_runs_eagerly_and_takes_an_empty_batch(rng, name):
    layer, x = build(name, np.float32, rng)
    with fo.eager():
        eager = layer(x)
    for y, twin, slow in zip(
        leaves(layer(x)), leaves(pickle.loads(pickle.dumps(layer))(x)), leaves(eager), strict=True
    ):
        assert np.array_equal(y, twin)
        assert_close(slow, y)
    layer.backward(y := layer(x[:0] if getattr(layer, "batch_first", True) else x[:, :0]))
    assert not any(each.size for each in leaves(y)) and not any(p.grad.any() for p in layer.parameters())


@pytest.mark.parametrize(
    ("make", "shape", "formula"),
    [
        (lambda: fo.GroupNorm(16, 96), (1, 96, 100, 90), grouped),
        (lambda: fo.GroupNorm(2, 8), (40, 8, 30), grouped),
        (lambda: fo.LSTM(3, 530), (3, 7, 3), recurrent),
        (lambda: fo.GRU(3, 200, batch_first=True), (101, 4, 3), recurrent),
        (lambda: fo.Upsample((61, 50), mode="bilinear"), (3, 20, 30, 31), resized),
    ],
)
def test_many_blocks_give_the_same_bits_on_any_thread_count(isa, dtype, rng, make, shape, formula):
    layer, x, results = randomise(make(), rng), rng.normal(size=shape).astype(dtype), []
    layer.dtype = dtype
    check(layer, x, formula, rng, slack=2)
    for threads in 1, 2, 5:
        fo.set_num_threads(threads)
        y = layer(x)
        results.append([*leaves(y), layer.backward(y), *(p.grad.copy() for p in layer.parameters())])
    assert all(np.array_equal(a, b) for other in results[1:] for a, b in zip(results[0], other))


def test_long_sums_of_group_norm_far_from_zero(isa, rng):
    x = (1000 + rng.normal(size=(1, 4, 10**6))).astype(np.float32)
    layer = fo.GroupNorm(2, 4)
    assert_close(layer(x), ref.group_norm(x, 2, 1, 0), slack=2)
    layer.backward(np.full_like(x, 0.7))
    assert_close(layer.bias.grad, np.full(4, 0.7e6))


@pytest.mark.parametrize("side", [2, 4])
def test_a_transposed_convolution_takes_winograds_form_in_a_step(isa, dtype, rng, monkeypatch, side):
    layer, x = fo.ConvTranspose2d(19, 5, 3, padding=(0, 2), dtype=dtype), rng.normal(size=(2, 19, 6, 9))
    model = fo.Sequential(fo.Conv2d(19, 19, 1, dtype=dtype), layer)
    model.backward(np.cos(model(x)))
    expected = [p.data - p.grad for p in model.parameters()]
    monkeypatch.setattr(winograd, "best_side", lambda _, x, y, g, prepared: side * (g.taps == (3, 3)))
    step = fo.train_step(lambda x: np.sin(model(x)).sum(), fo.SGD(model.parameters(), 1))
    step(x)
    assert kernels_of(step.pipeline).count("winograd") == 2
    for parameter, data in zip(model.parameters(), expected):
        assert_close(parameter.data, data, slack=5)


def test_two_norms_without_parameters_fold_apart_into_one_filter(rng):
    conv, x = fo.Conv2d(3, 4, 1), rng.normal(size=(2, 3, 4, 4))
    model = fo.Add(*(fo.Sequential(conv, randomise(fo.BatchNorm(4, affine=False), rng)) for _ in range(2)))
    predict = fo.freeze(model)
    assert "batch_norm" not in kernels_of(predict.pipeline)
    assert_close(predict(x), model.eval()(x))


@pytest.mark.parametrize("kind", [fo.ReLU, fo.ELU, fo.SiLU, fo.LeakyReLU, fo.ReLU6, fo.Hardswish, fo.Hardsigmoid])
def test_inplace(rng, kind):
    x, plain, layer = rng.normal(size=(4, 5)), kind(), kind(inplace=True)
    given = x.copy()
    assert layer(given) is given and np.array_equal(given, plain(x))
    assert np.array_equal(layer.backward(x), plain.backward(x))
    assert np.array_equal(fo.Sequential(layer)(kept := x.copy()), given) and np.array_equal(kept, x)


def test_a_norm_without_parameters_follows_its_input():
    for layer in fo.LayerNorm(3, elementwise_affine=False), fo.GroupNorm(1, 3, affine=False):
        assert layer(np.eye(3)).dtype == np.float64 and not layer.state_dict()


@pytest.mark.parametrize("kind", [fo.LSTM, fo.GRU])
def test_a_recurrent_plan_does_not_grow_with_the_length(rng, kind):
    layer, lengths = kind(3, 8, 2, bidirectional=True), []
    step = fo.train_step(lambda x: layer(x)[0].mean(), fo.Adam(layer.parameters()))
    for steps in 5, 1000:
        step(rng.normal(size=(steps, 2, 3)))
        lengths.append(len(step.pipeline))
    assert lengths[1] < 1.5 * lengths[0]


def test_a_sequence_may_be_run_in_pieces(rng):
    layer, x = fo.LSTM(3, 8, 2), rng.normal(size=(9, 2, 3))
    (whole, last), (first, state) = layer(x), layer(x[:4])
    second, state = layer(x[4:], state)
    assert_close(np.concatenate([first, second]), whole)
    assert_close(np.stack(state), np.stack(last))


def test_dropout_acts_between_recurrent_layers_in_training(rng):
    layer, x = fo.GRU(3, 8, 2, dropout=0.5), rng.normal(size=(4, 2, 3))
    twin = copy.deepcopy(layer)
    (y, h), (again, _), (served, served_h) = layer(x), layer(x), fo.freeze(layer)(x)
    assert y.all() and not np.allclose(y, again) and np.array_equal(twin(x)[0], y)
    assert_close(h[0], served_h[0])
    layer.dropout = 0
    assert_close(layer(x)[0], served)


def test_a_predictor_runs_a_large_batch_of_sequences_in_parts(rng, monkeypatch):
    table, lstm = fo.Embedding(9, 4), fo.LSTM(4, 8, 2, batch_first=True)
    model, ids = Formula(lambda ids: lstm(table(ids))[0][:, -1], table=table, lstm=lstm), rng.integers(0, 9, (50, 6))
    monkeypatch.setattr(inference, "LARGEST_VALUE", 10_000)
    with fo.profile() as report:
        y = fo.freeze(model)(ids)
    assert sum(calls for primitive, calls, _ in report.timings if primitive.kernel == "recurrence") > 4
    assert_close(y, model(ids))


def reassigned(layer, **settings):
    for name, value in settings.items():
        setattr(layer, name, value)
    return layer


X = np.ones((2, 3, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fo.LSTM(3, 5)(X), ValueError, r"LSTM: x must have shape \(steps, N, 3\)"),
        (lambda: fo.GRU(4, 5)(X[:0]), ValueError, "at least one step"),
        (lambda: fo.GRU(4, 5)(X, np.ones((1, 2, 5))), ValueError, r"hx must have shape \(1, 3, 5\)"),
        (lambda: fo.GRU(4, 5)(X, (X, X)), TypeError, "hx must be one array"),
        (lambda: fo.LSTM(4, 5)(X, np.ones((2, 1, 3, 5))), TypeError, "pair"),
        (lambda: fo.LSTM(4, 5, proj_size=5), ValueError, "proj_size must be below"),
        (lambda: fo.GRU(4, 5, proj_size=2), TypeError, "GRU.*proj_size"),
        (lambda: reassigned(fo.GRU(4, 5), hidden_size=6)(X), ValueError, "weight_ih_l0 must have shape"),
        (lambda: reassigned(fo.GRU(4, 5), num_layers=2)(X), ValueError, "cannot change"),
        (lambda: fo.Sequential(fo.GRU(4, 5), fo.ReLU())(X), TypeError, "tuple"),
        (lambda: fo.GroupNorm(2, 3), ValueError, "num_groups must divide"),
        (lambda: fo.GroupNorm(2, 4)(X), ValueError, r"\(N, 4, ...\)"),
        (lambda: fo.Conv1d(3, 3, 3, 2, "same"), ValueError, "stride of 1"),
        (lambda: fo.Conv2d(3, 3, 3, padding="causal"), ValueError, "'same', 'valid', got"),
        (lambda: fo.Conv1d(3, 3, 5)(X), ValueError, "length of at least 5"),
        (lambda: fo.ConvTranspose2d(3, 3, 1, output_padding=1), ValueError, "output_padding"),
        (lambda: fo.ConvTranspose2d(3, 3, 1, padding=2)(X[..., None]), ValueError, "no pixel"),
        (lambda: fo.Upsample(), ValueError, "either size or scale_factor"),
        (lambda: fo.Upsample(4, mode="bilinear")(X), ValueError, r"\(N, C, H, W\)"),
        (lambda: fo.Upsample(())(X), ValueError, "a number for each axis"),
        (lambda: fo.Upsample(4, align_corners=True), ValueError, "align_corners"),
        (lambda: fo.Upsample(scale_factor=1e9)(X), ValueError, r"2\*\*24"),
        (lambda: fo.MaxPool1d(3, dilation=2)(X), ValueError, "does not fit"),
        (lambda: fo.Flatten(2, 1)(X), ValueError, "start_dim"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_no_second_derivative():
    layer = fo.GRU(4, 5)
    with pytest.raises(TypeError, match="through gru cannot be differentiated again"):
        fo.train_step(lambda x: F.grad(leaves(layer(x))[0], x).sum(), fo.SGD(layer.parameters(), 0.1))(X)
