"""What a model keeps for backward, and what its files, pickles and predictors hold: all of it, and nothing else."""

import copy
import dataclasses
import functools
import pickle
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Formula, Scale, assert_close, assert_same_state, needs

import fastops as fo
import fastops.functional as F

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
IMAGES = np.random.default_rng(1).normal(size=(2, 4, 5, 5)).astype(np.float32)
SECRET = np.full((3, 4), 12345.678, np.float32)


@dataclasses.dataclass
class Box:
    fc: object


class Slots:
    __slots__ = ["fc"]

    def __init__(self, fc):
        self.fc = fc


HOLDERS = {
    "namespace": lambda fc: (SimpleNamespace(fc=fc), lambda held: held.fc),
    "dataclass": lambda fc: (Box(fc), lambda held: held.fc),
    "slots": lambda fc: (Slots(fc), lambda held: held.fc),
    "in a list": lambda fc: ([Box(fc)], lambda held: held[0].fc),
    "deque": lambda fc: (deque([fc]), lambda held: held[0]),
    "closure": lambda fc: (lambda x: fc(x), lambda held: held),
    "partial": lambda fc: (functools.partial(fc), lambda held: held),
    "method": lambda fc: (fc.forward, lambda held: held),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_layer_that_the_state_dict_lacks_is_refused_by_name(tmp_path, hold):
    held, find = hold(fo.FC(4, 4))
    model = Formula(lambda x: model.head(find(model.held)(x)), head=fo.FC(4, 2))
    fo.save(tmp_path / "model", model)
    content, state = (tmp_path / "model").read_bytes(), model.state_dict()
    model.held = held
    for refused in fo.save, fo.load:
        with pytest.raises(ValueError, match=r"holds 'held.*weight'.*Make each such layer or Parameter an attribute"):
            refused(tmp_path / "model", model)
    assert (tmp_path / "model").read_bytes() == content
    fo.load(tmp_path / "model", model, strict=False)
    assert_same_state(model.state_dict(), state)


class Closing(fo.Module):
    def __init__(self, make):
        super().__init__()
        self.fc, self.scale = fo.FC(4, 2), 2.0
        self.act = make(self)

    def forward(self, x):
        return self.act(x)

    def scaled(self, x):
        return self.fc(x) * self.scale


class NumPyClosing(fo.Layer):
    def __init__(self, make):
        super().__init__()
        self.fc, self.scale = fo.FC(4, 2), 2.0
        self.act = make(self)

    forward, scaled = Closing.forward, Closing.scaled


def through_a_global(self):
    global MODEL
    MODEL = self
    return lambda x: MODEL.fc(x) * MODEL.scale


def nested(self):
    def inner(x):
        return self.scaled(x)

    return lambda x: inner(x)


@pytest.mark.parametrize("kind", [Closing, NumPyClosing])
@pytest.mark.parametrize(
    "make",
    [
        lambda self: lambda x: self.fc(x) * self.scale,
        lambda self: lambda x, fc=self.fc, *, model=self: fc(x) * model.scale,
        lambda self: self.scaled,
        lambda self: functools.partial(lambda model, x: model.scaled(x), self),
        lambda self: functools.partial(lambda x, by: by[0]["f"](x), by=[{"f": lambda x: self.scaled(x)}]),
        lambda self: functools.partial(lambda by, x: by[0].fc[0](x), (Slots((lambda x: self.scaled(x),)),)),
        lambda self: functools.partial(lambda x: self.scaled(x)),
        through_a_global,
        nested,
    ],
)
def test_a_predictor_is_a_snapshot_through_closures(kind, make):
    model = kind(make)
    expected, predict = model(X), fo.freeze(model)
    assert_close(predict(X), expected)
    model.fc.weight.data[...], model.scale = 0, 5.0
    assert_close(predict(X), expected)
    assert_close(predict(X[:2]), expected[:2])
    assert not model(X).std(0).any()


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
@pytest.mark.parametrize("used", [False, True])
def test_a_narrow_predictors_export_holds_its_weights(tmp_path, rng, precision, name, used):
    if name.endswith("onnx"):
        needs("onnx")
    layer, x = fo.FC(256, 128), rng.normal(size=(64, 256)).astype(np.float32)
    predict = fo.freeze(layer, precision=precision)
    if used:
        predict(x)
    fo.export(tmp_path / name, predict, x)
    loaded = fo.load_model(tmp_path / name)
    assert all(np.isfinite(array).all() for array in loaded.state_dict().values())
    for other in predict, layer:
        assert np.linalg.norm(loaded(x) - other(x)) < 0.02 * np.linalg.norm(other(x))


def gradients(model, x, edit):
    y = model(x)
    dy = np.arange(y.size, dtype=y.dtype).reshape(y.shape)
    edit(x)
    return [model.backward(dy), *(p.grad.copy() for p in model.parameters())]


@pytest.mark.parametrize(
    "make, x",
    [
        (lambda: fo.FC(4, 3), X),
        (lambda: fo.GELU(), X),
        (lambda: fo.LayerNorm(4), X),
        (lambda: fo.BatchNorm(4), IMAGES),
        (lambda: fo.Conv2d(4, 3, 3), IMAGES),
        (lambda: fo.MaxPool2d(2), IMAGES),
        (lambda: fo.Embedding(4, 3), np.array([3, 1, 1])),
        (lambda: fo.Sequential(fo.Flatten(), fo.FC(100, 3)), IMAGES),
        (lambda: Formula(lambda x: np.sin(x.T[1:]) * x[:, 0]), X),
        (lambda: Scale(4), X),
        (lambda: fo.Sequential(Scale(4), fo.FC(4, 2)), X),
        (lambda: fo.Sequential(fo.Identity(), Scale(4)), X),
    ],
)
def test_the_input_may_be_edited_between_forward_and_backward(make, x):
    model = make()
    expected = gradients(model, x.copy(), lambda x: None)
    for actual, wanted in zip(gradients(model, x.copy(), lambda x: x.fill(0)), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("make", [fo.Tanh, fo.Softmax, lambda: Formula(np.exp), lambda: fo.Sequential(fo.ReLU())])
def test_the_result_may_be_edited_too(make):
    model = make()
    model(X)
    expected = model.backward(X)
    model(X).fill(0)
    np.testing.assert_array_equal(model.backward(X), expected)


def test_so_may_a_buffer_or_an_outside_array():
    outside, model = np.full(4, 3, np.float32), Formula(lambda x: x * model.mask * outside)
    model.register_buffer("mask", np.full(4, 2, np.float32))
    model(X)
    model.mask[...], outside[...] = 0, 0
    np.testing.assert_array_equal(model.backward(np.ones_like(X)), np.full_like(X, 6))


class Centred(fo.Layer):
    """It keeps its batch in several ways, beside a running mean that forward needs again."""

    def __init__(self):
        super().__init__()
        self.mean, self.cache, self.stack, self.last = np.zeros(4), {}, [], None

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * np.sign(x).mean(0)
        self.cache["x"], self.last = x, (x, x.shape)
        self.stack.append(x)
        self.remember(x)
        return x - self.mean

    def remember(self, x):
        self.helped = x

    def backward(self, dy, *, need_dx=True, accumulate=False):
        return dy + 0 * (self.cache["x"] + self.last[0] + self.stack.pop() + self.helped)


@pytest.mark.parametrize("make", [lambda: Scale(4), Centred, lambda: fo.Sequential(Centred(), fo.FC(4, 2))])
def test_copies_hold_nothing_that_forward_kept_for_backward(make):
    model = make()
    y = model(SECRET)
    twins = [model, fo.freeze(model), copy.deepcopy(model)]
    assert not any(SECRET[0].tobytes() in pickle.dumps(twin) for twin in twins)
    twins = [pickle.loads(pickle.dumps(twin)) for twin in twins]
    assert model.backward(y).shape == SECRET.shape  # the original still has it
    expected = model.eval()(X)
    assert_close(twins[1](X), expected)
    twins[1](SECRET)
    assert SECRET[0].tobytes() not in pickle.dumps(twins[1])
    for twin in twins[::2]:
        assert_close(twin.eval()(X), expected)
        assert twin.backward(expected).shape == X.shape


def test_a_numpy_layer_that_no_gradient_reaches_gets_none():
    model = fo.Sequential(Scale(4), Formula(lambda x: F.detach(x)), fo.FC(4, 2))
    model[0].factor.grad = np.ones(4)
    assert not model.backward(model(X)).any()
    assert model[0].factor.grad is None and model[2].weight.grad.any()


def test_masked_arrays():
    targets, model = np.array([[1, 2, -9999.0, 4]]), fo.FC(4, 1)
    step = fo.train_step(lambda x: model(x).sum(), fo.SGD(model.parameters(), 0.1))
    calls = [lambda t: fo.mse_loss(X[:1], t)[0], lambda t: F.mse_loss(t, X[:1]), model, fo.freeze(model)]
    calls += [lambda t: Formula(lambda x: x * t)(np.ones(4)), lambda t: model([t[0], t[0]])]
    for call in calls:
        np.testing.assert_array_equal(call(np.ma.masked_equal(targets, 0)), call(targets))
    state = model.state_dict()
    for call in *calls, step, lambda t: model.load_state_dict({**state, "weight": t}):
        with pytest.raises(TypeError, match="masked"):
            call(np.ma.masked_equal(targets, -9999))
    assert_same_state(model.state_dict(), state)


def test_paddles_fp8_is_not_taken_for_integers():
    layer = fo.FC(4, 2)
    state = layer.state_dict()
    with pytest.raises(TypeError, match="'weight' is int8"):
        layer.convert_weights_from_paddle({"weight": np.full((4, 2), 56, np.int8), "bias": np.zeros(2)})
    assert_same_state(layer.state_dict(), state)
