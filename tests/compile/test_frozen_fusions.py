"""What only a frozen model fuses. Small integers make every form exact, Winograd's with tiles of 2 too."""

import copy

import numpy as np
import pytest
from helpers import Formula, assert_close, channels_last, kernels_of, randomise, small_integers

import fastops as fo
from fastops._plan import winograd


def whole(layer, rng):
    layer.load_state_dict({key: small_integers(rng, x.shape, x.dtype) for key, x in layer.state_dict().items()})
    return layer


def frozen(model, x):
    """The result and the primitives."""
    (predict := fo.freeze(model))(x)
    with fo.profile() as report:
        return predict(x), [timing.primitive for timing in report.timings]


def apart(model, x):
    with fo.eager():
        return Formula(model.eval(), x.dtype)(x)


@pytest.fixture(params=["direct", "Winograd"])
def form(request, monkeypatch):
    def side(table, x, y, g, prepared):
        return 2 * (request.param == "Winograd" and (g.taps, g.stride) == ((3, 3), (1, 1)) and g.groups < 4)

    monkeypatch.setattr(winograd, "best_side", side)
    return {"direct": "conv", "Winograd": "winograd"}[request.param]


@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (fo.ReLU6(), "+relu up to 6"),
        (Formula(lambda x: x.clip(0, 2.5)), "+relu up to 2.5"),
        (Formula(lambda x: x.clip(0, 9).clip(None, 4)), "+relu up to 9"),
        (Formula(lambda x: x.clip(0, -1)), "+relu"),
        (Formula(lambda x: x.clip(-1, 6)), "+bias"),
    ],
)
def test_a_ceiling_joins_the_relu(isa, dtype, rng, form, activation, fused):
    x = channels_last(small_integers(rng, (2, 19, 5, 9), dtype))
    for layer in fo.Conv2d(19, 21, 3), fo.Conv2d(19, 19, 3, groups=19), fo.FC(19 * 45, 7), fo.GroupNorm(1, 19):
        model = fo.Sequential(whole(layer, rng), copy.deepcopy(activation), dtype=dtype)
        y, primitives = frozen(model, x)
        assert np.array_equal(y, apart(model, x))
        assert isinstance(layer, fo.GroupNorm) or any(each.detail.endswith(fused) for each in primitives)
        assert np.isnan(fo.freeze(model)(x * np.nan)).all()


@pytest.mark.parametrize(
    ("after", "passes"),
    [
        (lambda y, a, b: y, 0),
        (lambda y, a, b: a * y + b, 0),
        (lambda y, a, b: y + b, 0),
        (lambda y, a, b: y * a * a, 1),
        (lambda y, a, b: (y + b) * a, 1),
        (lambda y, a, b: y * np.zeros(1) + b, 1),
    ],
)
def test_a_hardswish_joins_with_its_factor_and_term(isa, dtype, rng, form, after, passes):
    x = channels_last(rng.normal(size=(2, 19, 5, 9)).astype(dtype) * 4)
    for layer in fo.Conv2d(19, 37, 3), fo.Conv2d(19, 19, 3, groups=19), fo.FC(19 * 45, 7), fo.BatchNorm(19):
        scaled = Formula(lambda y: after(y, np.array([-1.5]), np.array([0.25])))
        y, primitives = frozen(model := fo.Sequential(layer, fo.Hardswish(), scaled, dtype=dtype), x)
        assert_close(y, apart(model, x))
        assert kernels_of(primitives).count("map") == passes


def test_groups_take_winograds_form_one_by_one(isa, dtype, rng, form):
    layer = whole(fo.Conv2d(21, 57, 3, padding=1, groups=3), rng)
    model = fo.Sequential(fo.Add(layer, whole(fo.Conv2d(21, 57, 1), rng)), fo.ReLU(), dtype=dtype)
    for shape in (2, 21, 7, 5), (3, 21, 1, 1), (1, 21, 6, 1):
        x = small_integers(rng, shape, dtype)
        y, primitives = frozen(model, x)
        assert np.array_equal(y, apart(model, x))
        assert kernels_of(primitives).count("winograd") == 3 * (form == "winograd")


def test_wide_groups_choose_winograds_form(rng):
    model, x = fo.Conv2d(128, 128, 3, padding=1, groups=2), rng.normal(size=(1, 128, 28, 28)).astype(np.float32)
    y, primitives = frozen(model, x)
    assert kernels_of(primitives).count("winograd") == 2
    assert_close(y, model(x))


def test_convolutions_write_into_their_concatenation(isa, dtype, rng, form):
    branches = fo.Conv2d(9, 5, 1), fo.Conv2d(9, 19, 3, padding=1), fo.Conv2d(9, 9, 3, padding=1, groups=9)
    model = fo.Concat(*(fo.Sequential(whole(each, rng), fo.ReLU()) for each in branches), fo.Identity(), dtype=dtype)
    for shape in (2, 9, 6, 7), (3, 9, 1, 1), (1, 9, 4, 1):
        x = channels_last(small_integers(rng, shape, dtype))
        y, primitives = frozen(model, x)
        assert np.array_equal(y, apart(model, x))
        assert kernels_of(primitives).count("copy") == 1
    twice = Formula(lambda x: np.concatenate([y := branches[0](x), model(x), y], 1), dtype)
    assert np.array_equal(fo.freeze(twice)(x), apart(twice, x))


class SplitNorm(fo.Module):
    def __init__(self, before):
        super().__init__()
        self.before, self.gain, self.shift = before, fo.Parameter(np.arange(6) - 2), fo.Parameter(np.ones((6, 1, 1)))

    def forward(self, x):
        return fo.functional.relu(self.gain[:, None, None] * self.before(x) + self.shift)


@pytest.mark.parametrize(
    ("before", "kernels"),
    [
        (lambda: fo.Sequential(fo.Conv2d(6, 6, 1), fo.BatchNorm(6)), ["conv"]),
        (lambda: fo.Conv2d(6, 6, 1, bias=False), ["conv"]),
        (lambda: fo.BatchNorm(6), ["batch_norm_moments", "batch_norm"]),
        (lambda: fo.Sequential(fo.Conv2d(6, 6, 1), fo.ReLU()), ["conv", "map"]),
    ],
)
def test_a_number_for_each_channel_folds_into_the_weights(dtype, rng, before, kernels):
    model, x = randomise(SplitNorm(before()), rng), channels_last(rng.normal(size=(2, 6, 6, 6)).astype(dtype))
    model.dtype = dtype
    y, primitives = frozen(model, x)
    assert kernels_of(primitives) == kernels
    assert_close(y, model.eval()(x))


def test_a_number_for_each_column_does_not(rng):
    layer, x = fo.Conv2d(6, 6, 1), rng.normal(size=(2, 6, 6, 6)).astype(np.float32)
    model = fo.Sequential(layer, Formula(lambda y: y * np.arange(6) + np.arange(6)[:, None]))
    assert_close(fo.freeze(model)(x), layer(x) * np.arange(6) + np.arange(6)[:, None])


def test_a_shuffle_of_channels_is_one_copy(isa, dtype, rng):
    def shuffled(x):
        return x.reshape(2, 4, 9, 5, 3).transpose(0, 2, 1, 3, 4).reshape(x.shape)

    x = channels_last(rng.normal(size=(2, 36, 5, 3)).astype(dtype))
    y, primitives = frozen(fo.Sequential(Formula(shuffled), fo.MaxPool2d(1)), x)
    assert np.array_equal(y, shuffled(x)) and kernels_of(primitives) == ["copy", "max_pool"]
