"""No change leaves a plan that points at an old array, and neither Ctrl-C nor an error leaves state half made."""

import copy

import numpy as np
import pytest
from helpers import Scale, assert_close, assert_same_state, interruptions, train
from oracle import check_model

import fastops as fo

X, LABELS = np.linspace(-1, 1, 12).reshape(3, 4), [0, 1, 1]


def adopt_in_a_numpy_layer(parameter):
    Scale(1, dtype=np.float32).other = parameter


def convert_in_another_model(parameter):
    other = Scale(1)
    other.other = parameter
    other.dtype = np.float32


def convert_and_back(parameter):
    adopt_in_a_numpy_layer(parameter)
    Scale(1, dtype=np.float64).other = parameter


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("wrap", [lambda layer: layer, fo.Sequential, lambda layer: fo.Sequential(layer, Scale(4))])
@pytest.mark.parametrize(
    "convert",
    [lambda p: setattr(fo.FC(4, 4), "weight", p), adopt_in_a_numpy_layer, convert_in_another_model, convert_and_back],
)
def test_a_parameter_that_another_layer_converts_ends_the_backward(wrap, convert, planned, rng):
    layer = fo.FC(4, 4, dtype=np.float64)
    model = wrap(layer)
    if planned:
        model.backward(model(X))
    y = model(X)
    convert(layer.weight)
    with pytest.raises(RuntimeError, match="changed dtype"):
        model.backward(y)
    model.dtype = np.float64
    check_model(model, X, rng)


def test_changes_to_other_models_leave_the_backward():
    layer = fo.FC(4, 4)
    y = layer(X)
    fo.FC(4, 4).weight = layer.weight
    fo.FC(4, 4).dtype = np.float64
    assert_close(layer.backward(y), y @ layer.weight.data)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_arrays_cannot_be_moved_or_reshaped_under_a_plan():
    model = fo.Sequential(fo.FC(4, 5), fo.BatchNorm(5), dtype=np.float64)
    model.backward(model(X))
    twin = copy.deepcopy(model)
    for each in model, twin:
        for array in each[0].weight.data, each[0].weight.grad, each[1].running_mean, each[1].num_batches_tracked:
            with pytest.raises(ValueError, match="resize"):
                array.resize(100_000, refcheck=False)
    y, weight = model(X[:2]), model[0].weight
    weight.data.shape, weight.grad.dtype = (4, 5), np.int16
    assert np.array_equal(model.backward(y), twin.backward(twin(X[:2])))
    for each in model, twin:
        fo.clip_grad_norm(each.parameters(), 1e-3)
        fo.Adam(each.parameters()).step()
    assert_same_state(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("last", [fo.Identity, lambda: Scale(5)])
def test_an_input_may_be_resized_before_the_backward(last):
    model, x = fo.Sequential(fo.FC(4, 5), last()), X.astype(np.float32)
    model.backward(y := model(x))
    expected = model[0].weight.grad.copy()
    model(x)
    x.resize(1, refcheck=False)
    model.backward(y)
    assert np.array_equal(model[0].weight.grad, expected)


def small(kind=fo.Adam, steps=0, seed=0):
    fo.seed(seed)
    model = fo.Sequential(fo.FC(4, 2), fo.Dropout(0.25))
    optimizer = fo.SGD(model.parameters(), 0.1, 0.9) if kind is fo.SGD else kind(model.parameters(), 0.1 + seed)
    train(model, optimizer, [(X, LABELS)] * steps)
    return model, optimizer


def future(model, optimizer):
    """Whatever differs in the state shows in the next losses."""
    return train(model, optimizer, [(X, LABELS)] * 3)


@pytest.mark.parametrize("kind", [fo.SGD, fo.Adam])
def test_ctrl_c_in_the_first_step(tmp_path, kind):
    def make():
        model, optimizer = small(kind)
        model[0].bias.grad = [1, -1]
        return model, optimizer

    stepped = make()
    stepped[1].step()
    either = future(*stepped), future(*make())
    for model, optimizer in interruptions(make, lambda pair: pair[1].step()):
        fo.save(tmp_path / "m", model, optimizer)
        expected, resumed = future(model, optimizer), small(kind, seed=1)
        fo.load(tmp_path / "m", *resumed)
        assert future(*resumed) == expected and expected in either


CHANGES = {
    "dtype": lambda model, optimizer, path: setattr(model, "dtype", np.float64),
    "setting": lambda model, optimizer, path: setattr(model[1], "p", 0),
    "mode": lambda model, optimizer, path: model[1].eval(),
    "parameter": lambda model, optimizer, path: setattr(model[0], "bias", None),
    "child": lambda model, optimizer, path: model.__setitem__(1, fo.Tanh()),
    "lr": lambda model, optimizer, path: setattr(optimizer, "lr", 0.5),
    "weights": lambda model, optimizer, path: model.load_state_dict({"0.weight": X[:2], "0.bias": [1, 2]}),
    "load": lambda model, optimizer, path: fo.load(path, model, optimizer),
}


@pytest.mark.parametrize("name", CHANGES)
def test_ctrl_c_leaves_the_old_state_or_the_new(tmp_path, name):
    def change(pair):
        CHANGES[name](*pair, tmp_path / "m")

    fo.save(tmp_path / "m", *small(steps=3, seed=1))
    old, changed = future(*small(steps=1)), small(steps=1)
    change(changed)
    new = future(*changed)
    assert old != new
    for pair in interruptions(lambda: small(steps=1), change):
        twin = copy.deepcopy(pair)  # it has no plans, so it shows what the attributes say
        assert future(*pair) == future(*twin) in (old, new)


def test_a_conversion_that_fails_changes_nothing(monkeypatch):
    model = fo.Sequential(fo.FC(4, 5), fo.BatchNorm(5))
    y, before = model(X), model.state_dict()

    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr("fastops.layers.base.aligned_copy", no_memory)
    with pytest.raises(MemoryError):
        model.dtype = np.float64
    assert_same_state(model.state_dict(), before)
    assert model.backward(y).dtype == np.float32
