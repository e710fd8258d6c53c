"""F.attention and the operations on ragged batches: against the reference, and against finite differences."""

import tracemalloc

import numpy as np
import pytest
from attention_cases import CASES, build
from helpers import LAYOUTS, Formula, assert_close, finite_difference, kernels_of, threaded

import fastops as fo
import fastops.functional as F
from fastops import reference as ref


def check_gradients(function, arrays, dy, gradients, rng):
    arrays = [x.astype(np.float64) for x in arrays]
    for index, gradient in enumerate(gradients):
        directions = [rng.normal(size=x.shape) * (place == index) for place, x in enumerate(arrays)]
        slope = finite_difference(lambda *moved: (function(*moved) * dy).sum(), arrays, directions)
        scale = float(np.linalg.norm(gradient) + np.linalg.norm(dy))
        tolerance = scale * (1e-5 if gradient.itemsize == 4 else 1e-7)
        assert (gradient * directions[index]).sum() == pytest.approx(slope, abs=tolerance), index


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(isa, dtype, rng, name):
    model, arrays = build(name, dtype, rng)
    y = model(*arrays)
    assert y.dtype == dtype
    assert_close(y, model.using(ref)(*arrays))
    np.testing.assert_array_equal(model.using(F)(*arrays), y)
    dy = rng.normal(size=y.shape).astype(dtype)
    check_gradients(model.using(ref), arrays, dy, model.backward(dy), rng)


@pytest.mark.parametrize("name", ["one", "one_query", "one_query_few_keys"])
def test_a_predictor_has_a_kernel_for_single_queries(isa, dtype, rng, name):
    model, arrays = build(name, dtype, rng)
    predict = fo.freeze(model)
    for layout in LAYOUTS.values():
        assert_close(predict(*map(layout, arrays)), model.using(ref)(*arrays))
        assert "attention_row" in kernels_of(predict.pipeline)


def test_a_single_query_that_sees_nothing_or_a_nan(isa, dtype, rng):
    q, (k, v) = rng.normal(size=(4, 1, 4)).astype(dtype), rng.normal(size=(2, 4, 37, 4)).astype(dtype)
    mask = np.zeros((4, 1, 37), dtype)
    mask[0], mask[1], k[2, 36, 1] = -np.inf, np.finfo(dtype).min, np.nan
    y = fo.freeze(Formula(lambda q, k, v, mask: F.attention(q, k, v, mask=mask, scale=-1e3), dtype))(q, k, v, mask)
    assert not y[0].any() and np.isnan(y[2]).all()
    assert_close(y[1, 0], v[1].mean(0))
    assert_close(y[3], ref.attention(q[3], k[3], v[3], scale=-1e3))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["short", "learned_mask", "ragged"])
def test_any_layout_gives_the_same_bits(isa, rng, name, layout):
    model, arrays = build(name, np.float32, rng)
    expected = [y := model(*arrays), *model.backward(y)]
    found = [model(*map(LAYOUTS[layout], arrays)), *model.backward(LAYOUTS[layout](y))]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


@threaded
@pytest.mark.parametrize(
    "name", ["blocks", "causal", "learned_mask", "learned_key_mask", "ragged", "ragged_causal", "window"]
)
def test_any_thread_count_gives_the_same_bits(rng, name):
    (model, arrays), results, passes = build(name, np.float32, rng, dropout_p=0.3), [], set()
    for threads in 1, 2, 7, 64:
        fo.set_num_threads(threads), fo.seed(1)
        results.append([y := model(*arrays), *model.backward(y)])
        passes.add(kernels_of(model.pipeline_bwd).count("attention_grad"))
    assert passes == {1, 2}
    for result in results[1:]:
        for one, other in zip(result, results[0], strict=True):
            np.testing.assert_array_equal(one, other)


def test_a_query_that_sees_nothing_gives_zeros(isa, dtype, rng):
    q, k, v = rng.normal(size=(3, 1, 2, 200, 4)).astype(dtype)
    allowed = np.ones((200, 200), bool)
    allowed[3], allowed[5, :150] = False, False  # the second sees nothing in its first block of keys
    model = Formula(lambda q, k, v, mask: F.attention(q, k, v, mask=mask), dtype)
    for mask in allowed, np.where(allowed, 0, -np.inf):
        y = model(q, k, v, mask)
        dq, dk, dv, _ = model.backward(np.ones_like(y))
        assert_close(y, ref.attention(q, k, v, mask=mask))
        assert not y[..., 3, :].any() and not dq[..., 3, :].any() and np.isfinite([dq, dk, dv]).all()


def test_the_lowest_number_as_a_mask_spreads_evenly_as_in_pytorch(dtype, rng):
    q, k, v = rng.normal(size=(3, 5, 4)).astype(dtype)
    model = Formula(lambda v: F.attention(q, k, v, mask=np.full(5, np.finfo(dtype).min)), dtype)
    assert_close(model(v), np.tile(v.mean(0), (5, 1)))
    assert_close(model.backward(np.ones((5, 4))), np.ones((5, 4)))


def test_large_scores_and_nan(isa, rng):
    q, k, v = rng.normal(size=(3, 12, 2, 4)).astype(np.float32)
    assert_close(F.attention(q, k, v, scale=-1e6), ref.attention(q, k, v, scale=-1e6))
    k[5, 1, 2] = np.nan
    spoilt = np.isnan(F.attention(q, k, v, offsets=[0, 4, 9, 12]))
    assert spoilt[4:9, 1].all() and spoilt.sum() == 5 * 4


@pytest.mark.parametrize("name", ["blocks", "padding", "ragged"])
def test_dropout_has_the_gradient_of_its_own_mask(isa, rng, name):
    model, arrays = build(name, np.float64, rng, dropout_p=0.4)

    def seeded(*arrays):
        fo.seed(3)
        return model(*arrays)

    dy = rng.normal(size=seeded(*arrays).shape)
    check_gradients(seeded, arrays, dy, model.backward(dy), rng)


def test_dropout_draws_each_weight_apart():
    zeros, identity = np.zeros((2, 2, 200, 1)), np.eye(200)
    first, second = (F.attention(zeros, zeros, identity, dropout_p=0.25) * 200 for _ in range(2))
    assert_close(np.unique(first), [0, 4 / 3])
    assert (first > 0).mean() == pytest.approx(0.75, abs=0.01)
    shifts = [(1, 0), (1, 1), (1, 2), (64, 2), (1, 3), (96, 3)]
    for other in second, *(np.roll(first, *shift) for shift in shifts):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02
    assert not F.attention(zeros, zeros, identity, dropout_p=1.0).any()


def test_scale_and_rate_may_be_run_time_numbers(rng):
    x, traces = rng.normal(size=(2, 9, 4)), []
    model = Formula(lambda x, s, p: traces.append(0) or F.attention(x, x, x, scale=s, dropout_p=p), np.float64)
    assert_close(model(x, 0.3, 0.0), ref.attention(x, x, x, scale=0.3))
    traces.clear()
    assert_close(model(x, 1.7, 0.0), ref.attention(x, x, x, scale=1.7))
    assert not model(x, 1.7, 1.0).any() and not traces


def test_memory_is_linear_in_the_length(rng):
    x, padding = rng.normal(size=(1, 1, 8192, 8)).astype(np.float32), np.zeros(8192, np.float32)
    model = Formula(lambda x, mask: F.attention(x, x, x, mask=mask, is_causal=True, dropout_p=0.1 * model.training))
    tracemalloc.start()
    try:
        model.backward(model(x, padding))
        y = F.attention(x, x, x, mask=np.broadcast_to(padding == 0, (8192, 8192)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8192**2 / 8
    assert_close(y[..., :50, :], ref.attention(x[..., :50, :], x, x))


OFFSETS = np.array([0, 0, 1, 8, 8, 300, 301, 301])


@pytest.mark.parametrize("columns", [(), (3,), (2, 75)])
@pytest.mark.parametrize("mode", ["mean", "sum", "max", "first"])
def test_pooling(isa, dtype, rng, mode, columns):
    x, model = rng.normal(size=(301, *columns)).astype(dtype), Formula(F.sequence_pool, dtype)
    y = model(x, OFFSETS, mode)
    assert_close(y, ref.sequence_pool(x, OFFSETS, mode))
    np.testing.assert_array_equal(F.sequence_pool(LAYOUTS["gapped"](x), OFFSETS.astype(np.uint16), mode), y)
    dy = rng.normal(size=y.shape)
    dx, none = model.backward(dy)
    assert none is None
    check_gradients(lambda x: ref.sequence_pool(x, OFFSETS, mode), [x], dy, [dx], rng)


def test_pooling_special_values():
    x = np.array([[1, np.nan, -np.inf], [1, 5, -np.inf], [0, 7, -np.inf]], np.float32)
    np.testing.assert_array_equal(F.sequence_pool(x, [0, 3], "max"), [[1, np.nan, -np.inf]])
    model = Formula(lambda x: F.sequence_pool(x, [0, 3], "max"))
    np.testing.assert_array_equal(model.backward(np.ones_like(model(x[:, 0]))), [0.5, 0.5, 0])
    assert F.sequence_pool(np.full(10**6, 0.7, np.float32), [0, 10**6]) == pytest.approx([0.7], rel=1e-6)
    assert F.sequence_pool(np.zeros((0, 3)), [0]).shape == (0, 3)


def test_positions():
    expected, ids = ref.sequence_positions(np.zeros(301), OFFSETS), np.zeros(301, np.int32)
    for found in F.sequence_positions(ids, list(OFFSETS)), Formula(F.sequence_positions)(ids, OFFSETS):
        assert found.dtype == np.int64
        np.testing.assert_array_equal(found, expected)


RAGGED = {
    "attention": lambda x, offsets: F.attention(x, x, x, offsets=offsets),
    "sequence_pool": F.sequence_pool,
    "sequence_positions": F.sequence_positions,
}


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        ([0, 4, 3, 6], ValueError, r"must not fall, but offsets\[2\], 3,"),
        ([0, 2**62, 6], ValueError, "must not fall"),
        ([0, 3, 5], ValueError, "must end at the number of rows, 6, got 5"),
        ([0, 3, 7], ValueError, "must end at the number of rows, 6, got 7"),
        ([0], ValueError, "must end at"),
        ([-1, 3, 6], ValueError, "must start at 0, got -1"),
        ([[0, 6]], ValueError, "must have shape"),
        (np.zeros(0, int), ValueError, "must have shape"),
        ([0.0, 6.0], TypeError, "must be integers"),
    ],
)
def test_bad_offsets(name, offsets, error, message):
    for function in RAGGED[name], Formula(RAGGED[name]), fo.freeze(Formula(RAGGED[name])):
        with pytest.raises(error, match=f"{name}: offsets {message}"):
            function(np.ones((6, 2, 3)), np.array(offsets))


def test_other_offsets_need_no_new_plan_and_bad_ones_change_nothing(rng):
    layer, x, traces = fo.FC(3, 3, in_num_col_dims=-1), rng.normal(size=(9, 2, 3)), []

    def loss(x, offsets):
        traces.append(0)
        return F.sequence_pool(F.attention(layer(x), x, x, offsets=offsets), offsets).sum()

    step = fo.train_step(loss, fo.SGD(layer.parameters(), 0.1))
    step(x, [0, 4, 9]), traces.clear()
    expected = ref.attention(
        ref.fc(x.reshape(18, 3), layer.weight.data, layer.bias.data).reshape(x.shape), x, x, offsets=[0, 7, 9]
    )
    assert step(x, [0, 7, 9]) == pytest.approx(ref.sequence_pool(expected, [0, 7, 9]).sum(), abs=1e-5)
    before = layer.weight.data.copy()
    with pytest.raises(ValueError, match="must not fall"):
        step(x, [0, 10, 9])
    assert not traces and (layer.weight.data == before).all()


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(2, 3, 4), (2, 3, 5), (2, 3, 5)], {}, ValueError, "q, k and v must have shapes"),
        ([(2, 3, 4), (2, 3, 4), (2, 2, 4)], {}, ValueError, "q, k and v must have shapes"),
        ([(2, 3, 4), (3, 3, 4), (3, 3, 4)], {}, ValueError, "broadcast"),
        ([(4,)] * 3, {}, ValueError, "q, k and v must have shapes"),
        ([(3, 0)] * 3, {}, ValueError, "d > 0"),
        ([(1, 2, 3, 4)] * 3, {"offsets": [0, 1]}, ValueError, r"\(rows, heads, d\)"),
        ([(2, 3, 4)] * 3, {"offsets": [0, 2], "mask": np.ones(2, bool)}, ValueError, "a mask or offsets"),
        ([(2, 3, 4)] * 3, {"mask": np.ones((2, 3), bool)}, ValueError, "the mask must broadcast"),
        ([(2, 3, 4)] * 3, {"mask": np.ones((3, 3), int)}, TypeError, "True lets a query see a key; got dtype int64"),
        ([(2, 3, 4)] * 3, {"dropout_p": 1.5}, ValueError, "dropout_p"),
        ([(2, 3, 4)] * 3, {"scale": np.nan}, ValueError, "scale"),
        ([(2, 3, 4)] * 3, {"is_causal": "yes"}, TypeError, "is_causal"),
    ],
)
def test_bad_arguments(shapes, options, error, message):
    with pytest.raises(error, match=f"attention: .*{message}"):
        F.attention(*map(np.ones, shapes), **options)


def test_a_second_derivative_of_ragged_dropout_is_refused_by_name():
    layer = fo.TransformerEncoderLayer(4, 2, 8, dropout=0.5)
    model = Formula(lambda x: F.grad(F.grad(layer(x, offsets=np.array([0, 1, 3])) ** 3, x), x), layer=layer)
    with pytest.raises(TypeError, match="attention.* cannot be differentiated again"):
        model(np.ones((3, 4)))
