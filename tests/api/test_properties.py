"""Random models, inputs and orders of calls."""

import copy

import numpy as np
import pytest
from helpers import Scale, assert_close, assert_same_state, randomise, small_integers
from hypothesis import assume, given
from hypothesis import strategies as st
from oracle import Oracle
from strategies import choose_runtime, dtypes, layouts, seeded

import fastops as fo
from fastops import reference as ref

channels = st.sampled_from([1, 2, 3, 8, 16, 19, 32, 35])


def draw_layer(draw, shape, depth, keep_shape):
    """A layer for inputs of this shape."""
    width, image = shape[1], len(shape) == 4
    outputs = width if keep_shape else draw(channels)

    def convolution():
        kernel, dilation = draw(st.sampled_from([1, 3, 3, 5])), draw(st.integers(1, 2))
        groups = draw(st.sampled_from([g for g in (1, 1, 2, width) if width % g == outputs % g == 0]))
        stride = 1 if keep_shape else draw(st.integers(1, 3))
        return fo.Conv2d(width, outputs, kernel, stride, kernel // 2 * dilation, dilation, groups, draw(st.booleans()))

    def pooling():
        kind = draw(st.sampled_from([fo.MaxPool2d, fo.AvgPool2d]))
        if keep_shape:
            return kind(3, 1, 1)
        kernel = draw(st.integers(1, min(3, *shape[2:])))
        return kind(kernel, draw(st.integers(1, 3)), draw(st.integers(0, kernel // 2)), ceil_mode=draw(st.booleans()))

    def branches(kind):
        return kind(*(draw_chain(draw, shape, depth - 1, True) for _ in range(draw(st.integers(1, 3)))))

    weighted = convolution if image else lambda: fo.FC(width, outputs, draw(st.booleans()))
    makers = [
        weighted,
        weighted,
        fo.ReLU,
        fo.ReLU,
        fo.Softplus,
        fo.Tanh,
        fo.GELU,
        fo.ELU,
        fo.Identity,
        lambda: Scale(width),
    ]
    makers += [
        lambda: fo.Softplus(2, 1.3),
        lambda: fo.Softmax(1),
        lambda: fo.LRN(3, 0.5),
        lambda: fo.LayerNorm(shape[-1], 0.5),
    ]
    makers += [lambda: fo.BatchNorm(width, 0.5).train(np.prod(shape) > width and draw(st.booleans()))] * 2
    makers += [pooling] * 2 * image + [lambda: branches(fo.Add)] * 3 * bool(depth)
    if not keep_shape:
        makers += [fo.Flatten, fo.GlobalAvgPool2d] * image + [lambda: branches(fo.Concat)] * bool(depth)
    return draw(st.sampled_from(makers))()


def draw_chain(draw, shape, depth, keep_shape):
    layers = []
    for _ in range(draw(st.integers(0 if keep_shape else 1, 3 if keep_shape else 6))):
        layers.append(draw_layer(draw, shape, depth, keep_shape))
        shape = Oracle(layers[-1], np.ones(shape)).y.shape
    return fo.Sequential(*layers)


def draw_model(draw, rng, dtype):
    shape = (draw(st.integers(1, 5)), draw(channels), *draw(st.sampled_from([(), (1, 1), (4, 4), (5, 7), (9, 2)])))
    model = draw_chain(draw, shape, 2, False)
    model.dtype = dtype
    return randomise(model, rng), rng.normal(size=shape).astype(dtype)


def keys_of(model):
    return [path for path, _ in model._walk() if path]


def near_a_kink(model, x, oracle, dy, taps):
    """Whether so small a change as rounding would switch a ReLU, a threshold or a maximum."""
    wobble = np.random.default_rng(0).normal(size=x.shape) * 30 * np.finfo(x.dtype).eps
    exact = oracle.backward(dy, taps)
    others = [Oracle(model, x * (1 + sign * wobble)).backward(dy, taps) for sign in (1, -1)]
    return any(np.abs(other - exact).max() > 1e-3 * (np.abs(exact).max() + 1e-3) for other in others)


@seeded
@given(st.data(), dtypes, layouts, layouts)
def test_fused_unfused_frozen_and_reference_agree(data, dtype, x_layout, dy_layout):
    rng = choose_runtime(data.draw)
    model, x = draw_model(data.draw, rng, dtype)
    for parameter in model.parameters():
        parameter.requires_grad = data.draw(st.sampled_from([True, True, False]))
    some = data.draw(st.lists(st.sampled_from(keys_of(model)), max_size=3, unique=True))
    expected = Oracle(model, x)
    dy = None if some and data.draw(st.booleans()) else rng.normal(size=expected.y.shape).astype(dtype)
    taps = {key: rng.normal(size=expected.maps[key].shape).astype(dtype) for key in some}
    assume(not near_a_kink(model, x, expected, dy, taps))
    expected_dx, slack = expected.backward(dy, taps), 10  # a model is up to some thirty layers deep

    for keys in some, keys_of(model):  # a tap on every layer leaves nothing to fuse
        twin, need_dx = copy.deepcopy(model), data.draw(st.booleans())
        y, maps = twin(x_layout(x), taps=keys)
        for key, actual in {"": y, **maps}.items():
            assert_close(actual, expected.maps[key], dtype, slack, scale=1)
        dx = twin.backward(
            None if dy is None else dy_layout(dy), need_dx=need_dx, taps={key: dy_layout(g) for key, g in taps.items()}
        )
        assert (dx is not None) == need_dx
        if need_dx:
            assert_close(dx, expected_dx, dtype, slack, scale=1)
        for ours, theirs in zip(twin.parameters(), model.parameters()):
            assert (ours.grad is not None) == (theirs.requires_grad and theirs in expected.grads)
            if ours.grad is not None:
                assert_close(ours.grad, expected.grads[theirs], dtype, slack, scale=1 + expected.scales[theirs])

    y, maps = fo.freeze(model)(x_layout(x), taps=some)
    expected = Oracle(model.eval(), x)
    for key, actual in {"": y, **maps}.items():
        assert_close(actual, expected.maps[key], dtype, slack, scale=1)


CALLS = [
    "forward",
    "forward",
    "backward",
    "backward",
    "other size",
    "mode",
    "child",
    "bad x",
    "bad dy",
    "bad tap",
    "edit",
]


@seeded
@given(st.data(), st.lists(st.sampled_from(CALLS), min_size=3, max_size=14))
def test_any_order_of_calls(data, calls):
    """A twin that is spared the wrong calls, and never keeps a plan, must see the same."""
    rng = choose_runtime(data.draw)
    model, x = draw_model(data.draw, rng, np.float64)
    x, twin = np.concatenate([x, x + 1]), None  # the twin exists while a backward is permitted
    for call in calls:
        before = model.state_dict()
        if call in ("forward", "other size"):
            twin, given_x = copy.deepcopy(model), np.concatenate([x, x]) if call == "other size" else x
            y = model(given_x)
            assert np.array_equal(y, twin(given_x))
            assert_same_state(model.state_dict(), twin.state_dict())
        elif call == "backward" and twin is not None:
            assert np.array_equal(model.backward(y), twin.backward(y))
            assert all(np.array_equal(p.grad, q.grad) for p, q in zip(model.parameters(), twin.parameters()))
            twin = None
        elif call == "mode":
            model.train(not model.training)
            twin = None
        elif call == "child":
            model[0](x)
            twin = None
        elif call == "edit" and twin is None:
            for parameter in model.parameters():
                parameter.data *= 0.9
        elif call != "edit":
            wrong, error = {
                "backward": (lambda: model.backward(x), RuntimeError),
                "bad x": (lambda: model(x * 1j), TypeError),
                "bad dy": (lambda: model.backward(np.ones((99, 1))), RuntimeError if twin is None else ValueError),
                "bad tap": (lambda: model(x, taps=["nothing"]), KeyError),
            }[call]
            with pytest.raises(error):
                wrong()
            assert_same_state(model.state_dict(), before)


sizes = st.one_of(st.integers(0, 20), st.integers(1, 140), st.sampled_from([256, 513, 2100]))


@seeded
@given(st.data(), sizes, sizes, sizes, dtypes, st.sampled_from(["oi", "io"]), st.sampled_from([None, "relu"]))
def test_fc_is_exact_on_small_integers(data, m, k, n, dtype, weight_format, activation):
    assume(m * k * n < 2e8)
    rng, options = choose_runtime(data.draw), dict(weight_format=weight_format, activation=activation)
    shapes = (m, k), (n, k) if weight_format == "oi" else (k, n), (n,), (m, n)
    x, w, bias, dy = (data.draw(layouts)(small_integers(rng, shape, dtype)) for shape in shapes)
    y = fo.fc(x, w, bias, **options)
    assert np.array_equal(y, ref.fc(x, w, bias, **options))
    for actual, expected in zip(fo.fc_grad(dy, x, w, y=y, **options), ref.fc_grad(dy, x, w, y=y, **options)):
        assert np.array_equal(actual, expected)
