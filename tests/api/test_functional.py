"""fastops.functional on plain arrays, and the losses' reductions and kinds of target."""

import numpy as np
import pytest
from functional_cases import ACTIVATIONS, loss_cases
from helpers import LAYOUTS, Formula, assert_close, finite_difference

import fastops as fo
import fastops.functional as F
from fastops import reference as ref

ALONG_AXES = [("softmax", (0,)), ("log_softmax", ()), ("logsumexp", ((0, 2), True)), ("normalize", (1,))]


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS + ALONG_AXES)
def test_values(isa, dtype, rng, name, options):
    x = 3 * rng.normal(size=(3, 5, 37)).astype(dtype)
    for layout in LAYOUTS.values():
        y = getattr(F, name)(layout(x), *options)
        assert type(y) is np.ndarray and y.dtype == dtype
        assert_close(y, getattr(ref, name)(x, *options))


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS)
def test_activations_and_their_slopes_take_their_limits(isa, dtype, name, options):
    x, model = np.array([-np.inf, np.inf, np.nan], dtype), Formula(lambda x: getattr(F, name)(x, *options), dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(model(x), getattr(ref, name)(x, *options))
    at_infinity = model.backward(np.ones(3))[:2]
    model([-1e4, 1e4, 0])
    np.testing.assert_array_equal(at_infinity, model.backward(np.ones(3))[:2])


def test_masked_rows():
    x = np.array([[-np.inf, 1, 1], [-np.inf] * 3, [1000, 1000, -1000], [np.inf, 0, 1]])
    np.testing.assert_allclose(F.logsumexp(x), [1 + np.log(2), -np.inf, 1000 + np.log(2), np.inf])
    assert F.logsumexp(np.ones((2, 0))).tolist() == [-np.inf] * 2 and not F.normalize(np.zeros(3)).any()
    np.testing.assert_allclose(F.log_softmax(x[[0, 3]]), [[-np.inf, -np.log(2), -np.log(2)], [0, -np.inf, -np.inf]])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(isa, dtype, rng, reduction):
    for name, x, target, options in loss_cases(rng, dtype):
        options = dict(options, reduction=reduction)
        expected, gradient = getattr(ref, name)(x, target, **options)
        value = getattr(F, name)(x, target, **options)
        assert value.dtype == dtype
        assert_close(value, expected)
        model = Formula(lambda x, target, name=name, options=options: getattr(F, name)(x, target, **options), dtype)
        assert_close(model(x, target), expected)
        assert_close(model.backward(np.ones_like(value))[0], gradient)
        if hasattr(fo, name):
            value, grad = getattr(fo, name)(x, target, **options)
            assert type(value) is (np.ndarray if reduction == "none" else float)
            assert_close(value, expected, dtype)
            assert_close(grad, gradient)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_gradients_for_both_operands(rng, reduction):
    pairs = [(rng.normal(size=(2, 3, 4, 4)), rng.normal(size=(2, 2, 2, 2))) for _ in range(2)]
    cases = [(getattr(F, name), [x, target], options) for name, x, target, options in loss_cases(rng, np.float64)]
    cases.append((lambda *maps, **options: F.fsp_loss(maps[:2], maps[2:], **options), [*pairs[0], *pairs[1]], {}))
    for loss, arrays, options in cases:
        model = Formula(lambda *xs, f=loss, o=options: np.sin(f(*xs, **o, reduction=reduction)).sum(), np.float64)
        model(*arrays)
        gradients = model.backward(1.0)
        moves = [x.dtype.kind == "f" and x.shape[1:] != (1,) for x in arrays]
        directions = [rng.normal(size=x.shape) if free else 0 for x, free in zip(arrays, moves)]
        slope = sum((g * d).sum() for g, d, free in zip(gradients, directions, moves) if free)
        assert slope == pytest.approx(finite_difference(model, arrays, directions), rel=1e-5, abs=1e-7)


def test_cross_entropy_with_other_targets():
    logits = [[2, 0, -1], [0, 1, 1]]
    for target, expected in ([[0], [2]], 0.5159), ([0.0, 2.0], 0.5159), ([[0.7, 0.3, 0], [0, 0, 1]], 0.8159):
        assert fo.cross_entropy(logits, target)[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: F.leaky_relu(x, s), lambda x, s: F.elu(x, s), lambda x, s: F.softplus(x, s, 0.2),
        lambda x, s: F.huber_loss(x, -x, delta=s), lambda x, s: F.kd_loss(x, x * x, temperature=s),
        lambda x, s: F.cross_entropy(x, [0, 2], label_smoothing=s), lambda x, s: F.normalize(x / 9, eps=s),
        lambda x, s: F.cross_entropy(x, F.softmax(-x), label_smoothing=s),
    ],
)  # fmt: skip
def test_settings_may_be_known_only_at_run_time(rng, function):
    x, model = rng.normal(size=(2, 3)), Formula(function, np.float64)
    for setting in 0.3, 0.8:
        assert_close(model(x, setting), function(x, setting))


def test_products_of_traced_weights(isa, dtype, rng):
    x, w, bias = (rng.normal(size=shape).astype(dtype) for shape in [(2, 4, 7, 6), (3, 2, 2, 6), (6,)])
    geometry, w = ((2, 1), 1, 1, 2), w.T
    model = Formula(lambda x, w, bias: F.conv2d(x, w, bias, *geometry), dtype)
    y = model(x, w, bias)
    assert np.array_equal(y, F.conv2d(x, w, bias, *geometry))
    assert_close(y, ref.conv2d(x, w, bias, *geometry))
    for gradient, expected in zip(model.backward(y), ref.conv2d_grad(y, x, w, *geometry), strict=True):
        assert_close(gradient, expected)
    released = Formula(lambda x: (fo.fc(x, x, activation="relu"), fo.fsp(x, fo.softplus(x)), fo.FSP()(x, x)), dtype)
    for y, expected in zip(released(x), [ref.relu(ref.fc(x, x)), ref.fsp(x, ref.softplus(x)), ref.fsp(x, x)]):
        assert_close(y, expected)
    assert_close(F.linear(bias, w[:, 0, 0][None, :, 0]), ref.linear(bias, w[:, 0, 0][None, :, 0]))


def test_noise(isa, dtype):
    x = np.empty(400_000, dtype)
    uniform, normal, other = F.rand_like(x), F.randn_like(x), F.randn_like(x)
    assert uniform.dtype == normal.dtype == dtype and uniform.min() >= 0 and uniform.max() < 1
    assert np.abs(np.sort(uniform) - np.linspace(0, 1, x.size)).max() < 0.003  # Kolmogorov's bound at 0.1%
    for power, moment, spread in (1, 0, 1), (2, 1, 2**0.5), (3, 0, 15**0.5), (4, 3, 96**0.5):
        assert abs(np.mean(normal**power) - moment) < 4 * spread / x.size**0.5
    for partner in other, np.roll(normal, 1), np.roll(normal, 256):
        assert abs(np.mean(normal * partner)) < 4 / x.size**0.5
    fo.seed(0)
    fo.set_num_threads(3)
    assert np.array_equal(F.rand_like(x), uniform)


def test_second_derivatives_through_layers(rng):
    net = fo.Sequential(fo.FC(3, 5), fo.Softplus(), fo.Dropout(), fo.FC(5, 4), fo.ReLU(), fo.Softmax())
    model, x = Formula(lambda x: np.square(F.grad(net(x)[:, 0], x)).sum(), np.float64, net=net), rng.normal(size=(6, 3))

    def penalty(x, weight):
        fo.seed(0)
        net[0].weight.data = weight
        return model(x)

    arrays = [x, net[0].weight.data.copy()]
    directions = [rng.normal(size=each.shape) for each in arrays]
    assert penalty(*arrays) > 0
    slope = (model.backward(1.0) * directions[0]).sum() + (net[0].weight.grad * directions[1]).sum()
    assert slope == pytest.approx(finite_difference(penalty, arrays, directions), rel=1e-6)


def test_a_detached_gradient_may_come_through_any_layer(rng):
    net, x = fo.Sequential(fo.Conv2d(2, 3, 2), fo.MaxPool2d(2), dtype=np.float64), rng.normal(size=(2, 2, 5, 5))
    model = Formula(lambda x: x * F.detach(F.grad(net(x), x)), net=net)
    y, dx = model(x), model.backward(np.ones_like(x))
    slope = net.backward(np.ones_like(net(x)))
    assert_close(y, x * slope)
    assert_close(dx, slope)
