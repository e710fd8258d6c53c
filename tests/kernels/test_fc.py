import itertools
import os

import numpy as np
import pytest
from helpers import LAYOUTS, assert_close, small_integers

import fastops as fo
from fastops import reference as ref


def check_exactly(rng, dtype, rows, features, outputs, weight_format):
    x, dy = small_integers(rng, (rows, features), dtype), small_integers(rng, (rows, outputs), dtype)
    w = small_integers(rng, (outputs, features) if weight_format == "oi" else (features, outputs), dtype)
    bias, options = small_integers(rng, outputs, dtype), dict(weight_format=weight_format)
    got = fo.fc(x, w, bias, **options), *fo.fc_grad(dy, x, w, **options)
    for actual, expected in zip(got, (ref.fc(x, w, bias, **options), *ref.fc_grad(dy, x, w, **options))):
        assert actual.dtype == dtype and actual.flags.c_contiguous
        assert np.array_equal(actual, expected), (rows, features, outputs)


@pytest.mark.parametrize("weight_format", ["oi", "io"])
def test_every_partial_tile(isa, dtype, rng, weight_format):
    for rows, outputs in itertools.product(range(1, 14), [1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 31, 32, 33, 48, 49, 64, 67]):
        check_exactly(rng, dtype, rows, int(rng.integers(1, 70)), outputs, weight_format)


@pytest.mark.parametrize("weight_format", ["oi", "io"])
@pytest.mark.parametrize(
    "shape",
    [(1, 5000, 70), (3, 700, 900), (70, 1100, 130), (300, 530, 270), (9000, 5, 3), (20000, 33, 1), (2, 40000, 3),
     (130, 3, 1100), (40, 900, 800), (3000, 300, 20), (700, 1, 700), (5, 0, 4), (0, 5, 4), (4, 5, 0)],
)  # fmt: skip
def test_blocked_and_degenerate_shapes(isa, dtype, rng, shape, weight_format):
    check_exactly(rng, dtype, *shape, weight_format)


@pytest.mark.parametrize("features", [2, 3, 7])
def test_gradients_for_few_inputs_with_their_epilogues(isa, dtype, rng, features):
    """They are made with the lanes along another axis. The second backward adds to the first's gradient."""
    layer = fo.FC(features, 1181, dtype=dtype)
    model = fo.Sequential(fo.ReLU(), layer)
    x, dy, w = (small_integers(rng, shape, dtype) for shape in [(67, features), (67, 1181), (1181, features)])
    layer.weight.data = w
    for times in 1, 2:
        model(x)
        np.testing.assert_array_equal(model.backward(dy, accumulate=True), dy @ w * (x > 0))
        np.testing.assert_array_equal(layer.weight.grad, times * dy.T @ np.maximum(x, 0))


@pytest.mark.parametrize("activation", ["relu", "softplus"])
@pytest.mark.parametrize("shape", [(3, 40, 21), (50, 20, 64), (70, 2300, 33), (100, 600, 64)])
def test_fused_activation(isa, dtype, rng, activation, shape):
    rows, features, outputs = shape
    x, w, bias, dy = (
        rng.normal(size=s).astype(dtype) for s in [(rows, features), (outputs, features), outputs, (rows, outputs)]
    )
    y = fo.fc(x, w, bias, activation=activation)
    assert_close(y, ref.fc(x, w, bias, activation=activation))
    for actual, expected in zip(*(lib.fc_grad(dy, x, w, activation=activation, y=y) for lib in (fo, ref))):
        assert_close(actual, expected)


@pytest.mark.parametrize("weight_format", ["oi", "io"])
def test_any_strides_and_spatial_operands(isa, dtype, rng, weight_format):
    for shape, first, second in itertools.product([(36,), (3, 4, 3)], LAYOUTS.values(), LAYOUTS.values()):
        x, dy, bias = (small_integers(rng, s, dtype) for s in [(15, *shape), (15, 19), (1, 19)])
        w = small_integers(rng, (19, *shape) if weight_format == "oi" else (*shape, 19), dtype)
        options = dict(weight_format=weight_format)
        assert np.array_equal(fo.fc(first(x), second(w), first(bias), **options), ref.fc(x, w, bias, **options))
        for actual, expected in zip(
            fo.fc_grad(second(dy), first(x), second(w), **options), ref.fc_grad(dy, x, w, **options)
        ):
            assert np.array_equal(actual, expected)


@pytest.mark.parametrize("size", [1.0, 1e-25])  # the second's products underflow to -0
def test_the_bits_do_not_follow_the_addresses(isa, dtype, rng, size):
    def moved(array, offset):
        room = np.full(array.size + offset + 16, np.nan, dtype)
        room[offset:][: array.size] = array.ravel()
        return room[offset:][: array.size].reshape(array.shape)

    for m, k, n in (8, 784, 30), (1, 2112, 9), (70, 208, 3):
        x, w = size * rng.random((m, k)), -size * rng.random((n, k))
        assert len({fo.fc(moved(x, at % 5), moved(w, at)).tobytes() for at in range(16)}) == 1


def test_broadcast_operands(isa, dtype):
    x, w = np.broadcast_to(np.arange(40, dtype=dtype), (30, 40)), np.broadcast_to(dtype.type(2), (20, 40))
    assert np.array_equal(fo.fc(x, w), np.full((30, 20), 1560))


@pytest.mark.parametrize("k", [1, 2, 3, -1])
def test_rows_from_several_axes(rng, k):
    x = rng.normal(size=(2, 3, 4, 5))
    w = rng.normal(size=(6, np.prod(x.shape[k:])))
    y = fo.fc(x, w, in_num_col_dims=k)
    assert y.shape == (*x.shape[:k], 6)
    assert_close(y, ref.fc(x, w, in_num_col_dims=k))
    for actual, expected in zip(*(lib.fc_grad(y, x, w, in_num_col_dims=k) for lib in (fo, ref))):
        assert_close(actual, expected)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3)))
def test_only_needed_gradients_are_computed(needs):
    with fo.profile() as report:
        grads = fo.fc_grad(
            np.ones((2, 3)), np.ones((2, 4)), np.ones((3, 4)), **dict(zip(["need_dx", "need_dw", "need_db"], needs))
        )
    assert [grad is not None for grad in grads] == list(needs)
    assert len(report.timings) == sum(needs)


@pytest.mark.parametrize("rows", [2, 40])
def test_nan_and_infinity_stay_in_their_rows(isa, dtype, rows):
    x, w = np.ones((rows + 2, 37), dtype), np.ones((21, 37), dtype)
    x[0, -1], x[1, 0], w[-1] = np.nan, np.inf, -1
    for activation in None, "relu", "softplus":
        with np.errstate(invalid="ignore"):
            assert_close(fo.fc(x, w, activation=activation), ref.fc(x, w, activation=activation))


def test_long_sums_keep_their_precision(isa):
    x = np.full((1 << 20, 2), 0.1, np.float32)
    _, dw, db = fo.fc_grad(x, x, np.ones((2, 2), np.float32), need_dx=False)
    np.testing.assert_allclose(dw, 0.01 * len(x), rtol=1e-5)
    np.testing.assert_allclose(db, 0.1 * len(x), rtol=1e-5)


@pytest.mark.skipif(not os.environ.get("FASTOPS_TEST_HUGE"), reason="needs 8.6 GB; set FASTOPS_TEST_HUGE=1")
def test_past_two_to_the_31_elements():
    ones = np.ones((46341, 1), np.float32)
    y = fo.fc(ones, ones, ones[:, 0])
    assert y[-1, -1] == 2 and y.min() == 2
    assert fo.softplus(y, out=y)[-1, -1] == pytest.approx(2.126928)
