"""Work along an axis has a kernel for each way in which the axis can lie in memory."""

import copy
import itertools

import numpy as np
import pytest
from helpers import Formula, assert_close, assert_same_state, channels_last

import fastops as fo
from fastops import reference as ref

F = fo.functional
pytestmark = pytest.mark.usefixtures("isa")


def in_order(x, order):
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


@pytest.mark.parametrize("shape", [(3, 70, 37), (2, 1100, 2), (131, 1, 5)])
def test_each_axis_in_each_order(dtype, rng, shape):
    x, dy = rng.normal(0, 3, (2, *shape)).astype(dtype)
    for order, axis in itertools.product([(0, 1, 2), (2, 0, 1)], range(3)):
        layer, y, ours = fo.Softmax(axis), ref.softmax(x, axis), in_order(x, order)
        assert_close(layer(ours), y)
        assert_close(layer.backward(dy), y * (dy - (y * dy).sum(axis, keepdims=True)), scale=1)
        assert_close(F.log_softmax(ours, axis), np.log(y))
        total, most, least = Formula(lambda x, a=axis: (x.sum(a), x.max(a), x.min(a)), dtype)(ours)
        assert_close(total, x.sum(axis, np.float64))
        np.testing.assert_array_equal([most, least], [x.max(axis), x.min(axis)])


def test_softmax_down_columns_has_the_limits_of_that_along_rows(dtype):
    x = np.zeros((3, 5, 16), dtype)
    x[1, :3], x[0, 1], x[2, 2], x[:, 3], x[1:, 4] = np.inf, np.inf, np.nan, -np.inf, -60
    rows = np.ascontiguousarray(np.moveaxis(np.pad(x, [(0, 61), (0, 0), (0, 0)], constant_values=-np.inf), 0, -1))
    for function in F.softmax, F.log_softmax:
        with fo.profile() as report:
            down, along = function(x, 0), function(rows)
        assert [timing.primitive.kernel for timing in report.timings] == ["softmax_down", "softmax"]
        np.testing.assert_allclose(down, np.moveaxis(along, -1, 0)[:3], 1e-5)
        assert np.isnan(down[:, 1:4]).all() and not np.isnan(down[:, ::4]).any()


def test_an_extreme_keeps_a_nan_wherever_it_lies(dtype):
    extremes = Formula(lambda x: (x.max(0), x.min(0), x.max(1), x.min(1)), dtype)
    for place in range(0, 150, 7):
        x = np.ones((150, 150), dtype)
        x[place, place] = np.nan
        assert [np.flatnonzero(np.isnan(each)).tolist() for each in extremes(x)] == [[place]] * 4


def test_short_rows_of_every_length(dtype, rng):
    reductions = Formula(lambda x: (x.sum(1), x.max(1), x.min(1)), dtype)
    for length in [*range(1, 19), 31, 32, 33, 63, 64, 65]:
        x = rng.integers(1, 99, (37, length + 1)) * rng.choice([-1, 1], (37, 1)).astype(dtype)
        x[range(0, 30, 3), rng.integers(length, size=10)] = [np.nan] * 6 + [np.inf, -np.inf] * 2
        x = x.astype(dtype)[:, :length]
        np.testing.assert_array_equal(reductions(x), [x.sum(1), x.max(1), x.min(1)])


def test_long_sums_down_columns_and_along_planes(dtype):
    x, layer = np.full((200_000, 16), 0.7, dtype), fo.Softmax(0)
    x[0] = 1
    lead = np.exp(1 - float(x[1, 0]))  # NumPy's own sum down a column is one long chain
    assert_close(layer(x)[:2], np.outer([lead, 1], np.ones(16)) / (lead + len(x) - 1))
    x, layer = np.full((3, 2, 1000, 1001), 0.7, dtype), fo.BatchNorm(2, eps=0, momentum=1, dtype=dtype)
    x[:, :, ::2] = 0
    assert_close(layer(x + 1000)[0, 0, :2, 0], [-1, 1], slack=10)  # 1000.7 is itself rounded
    layer(x), layer.backward(x)
    assert_close([*layer.weight.grad, *layer.bias.grad], [0.35 * x[:, 0].size] * 4, dtype)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1)])
def test_a_step_fuses_batch_norm_relu_and_max_pool(dtype, rng, layout, window):
    def make():
        model = fo.Sequential(fo.BatchNorm(37), fo.ReLU(), fo.MaxPool2d(*window), dtype=dtype)
        model[0].weight.data, model[0].bias.data = np.arange(37) % 3 - 1, np.linspace(-1, 1, 37)  # also 0 and below
        return model

    x, model, twin = layout(rng.normal(size=(3, 37, 9, 8)).astype(dtype)), make(), make()
    y = twin(x)
    dy, moved = rng.normal(size=y.shape).astype(dtype), fo.Parameter(np.zeros((37, 1, 1), dtype))
    dx, slope = twin.backward(dy), rng.normal(size=x.shape).astype(dtype)

    def loss(x, slope, dy):
        y = model(x + moved * slope)
        return (y * dy).sum(), y

    step = fo.train_step(loss, fo.SGD([moved, *model.parameters()], 1.0))
    fo.SGD(twin.parameters(), 1.0).step()
    np.testing.assert_array_equal(step(x, layout(slope), dy)[1], y)
    assert not {"batch_norm", "batch_norm_grad"} & {primitive.kernel for primitive in step.pipeline}
    assert_close(-moved.data.ravel(), (dx * slope).sum((0, 2, 3)))
    for key, array in twin.state_dict().items():
        assert_close(model.state_dict()[key], array)


def test_nothing_is_fused_away_that_the_loss_reads(rng):
    model, x = (
        fo.Sequential(fo.BatchNorm(3), fo.ReLU(), fo.MaxPool2d(2), dtype=np.float64),
        rng.normal(size=(2, 3, 4, 4)),
    )
    twin, shift = copy.deepcopy(model), fo.Parameter(np.zeros((3, 4, 4)))

    def loss(x):
        inner = model[1](model[0](x + shift))
        return model[2](inner).sum(), inner

    inner = fo.train_step(loss, fo.SGD([shift, *model.parameters()], 0.0))(x)[1]
    np.testing.assert_array_equal(inner, twin[1](twin[0](x)))
    assert_same_state(model.state_dict(), twin.state_dict())
