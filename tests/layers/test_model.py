"""The contract of Layer and the containers."""

import copy
import gc
import logging
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from helpers import Scale, assert_close, assert_same_state, batches, channels_last, randomise, small_cnn, train
from oracle import Oracle, check_model

import fastops as fo

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def mlp():
    return fo.Sequential(fo.FC(4, 5, name="fc1"), fo.Softplus(), fo.FC(5, 2))


def test_sizes_and_pipelines(caplog):
    model = mlp()
    assert (model.bs, model[0].oc, len(model.pipeline_fwd), model.need_reset_bwd) == (0, 0, 0, True)
    with caplog.at_level(logging.DEBUG, "fastops"):
        model.backward(model(X))
        model(X)
    assert caplog.messages.count("fc1: bs: 3, ic: 4, ih: 1, iw: 1, oc: 5, oh: 1, ow: 1") == 1
    assert (model.ic, model.oc, model[1].ic, model[1].oc) == (4, 2, 5, 5)
    assert len(model.pipeline_fwd) == 2 and model[1].pipeline_fwd == model[0].pipeline_fwd
    assert "softplus" in str(model[1].pipeline_bwd) and not model.need_reset_bwd and not model[0].need_reset_bwd
    model(X[:2])
    assert model[2].bs == 2 and model.need_reset_bwd and model[0].need_reset_bwd


def test_pipelines_are_what_runs():
    model, ((x, _),) = small_cnn(), batches(1)
    with fo.profile() as report:
        for _ in range(100):  # once may be less than a tick of Windows' clock
            model.backward(model(x))
    assert [timing.primitive for timing in report.timings] == [*model.pipeline_fwd, *model.pipeline_bwd]
    assert all(timing.seconds > 0 for timing in report.timings) and "conv_filter_grad" in str(report)
    assert model["pool"].size_info() == "MaxPool2d: bs: 8, ic: 12, ih: 12, iw: 12, oc: 12, oh: 6, ow: 6"


@pytest.mark.parametrize("make", [mlp, lambda: fo.Sequential(fo.FC(4, 5), Scale(5), fo.FC(5, 2))])
@pytest.mark.parametrize(
    "between",
    [lambda m: m.backward(np.ones((3, 2))), lambda m: m.eval(), lambda m: m.eval().train(), lambda m: m[1].eval(),
     lambda m: m[1](np.ones((3, 5))), lambda m: m[:1](X), lambda m: m.__setitem__(1, fo.ReLU()),
     lambda m: setattr(m, "dtype", np.float64)],
)  # fmt: skip
def test_each_forward_permits_one_backward(make, between, rng):
    model = make()
    with pytest.raises(RuntimeError, match="backward"):
        model.backward(np.ones((3, 2)))
    y = model(X)
    with pytest.raises(RuntimeError, match="backward"):
        model[0].backward(np.ones((3, 5)))
    between(model)
    with pytest.raises(RuntimeError, match="backward"):
        model.backward(y)
    check_model(model, X.astype(model.dtype), rng)


@pytest.mark.parametrize("last", [fo.ReLU, fo.Softplus, fo.Softmax, fo.Tanh, fo.Identity, fo.Flatten, lambda: Scale(5)])
def test_results_belong_to_the_caller(last):
    model, dy = fo.Sequential(fo.Identity(), fo.FC(4, 5), fo.ReLU(), last()), np.arange(15.0).reshape(3, 5)
    y, maps = model(X, taps=["0", "2", "3"])
    arrays = [X, y, *maps.values()]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    for array in arrays[1:]:
        array[...] = np.nan
    expected = Oracle(model, X).backward(dy)
    dx = model.backward(dy)
    model.backward(model(2 * X))
    assert_close(dx, expected)
    assert np.isnan(y).all()


@pytest.mark.parametrize(
    "make", [fo.Identity, fo.Flatten, fo.Sequential, lambda: fo.Dropout().eval(), lambda: fo.Add(fo.Identity())]
)
def test_layers_that_do_nothing_still_copy(make):
    layer = make()
    assert not np.shares_memory(layer(X), X) and not np.shares_memory(layer.backward(X), X)


def test_inplace_is_a_hint_inside_a_container():
    x = X.copy()
    y = fo.Add(fo.Softplus(inplace=True), fo.Identity())(x)
    assert np.array_equal(x, X)
    assert_close(y, fo.softplus(X) + X)


def test_elementwise_results_keep_the_memory_order(rng):
    x = rng.normal(size=(2, 3, 4, 5))
    for array in np.asfortranarray(x), channels_last(x), x.transpose(2, 0, 3, 1):
        for layer in fo.ReLU(), fo.Dropout(), fo.Softmax(), fo.Identity():
            assert layer(array).strides == array.strides
        assert fo.softplus(array).strides == fo.softplus_grad(array.copy(), array).strides == array.strides


@pytest.mark.parametrize(
    "make", [lambda: small_cnn(np.float64, 0), lambda: fo.Sequential(Scale(3), fo.Conv2d(3, 2, 1), dtype=np.float64)]
)
def test_gradients_overwrite_accumulate_and_freeze(make):
    model, ((x, _),) = make(), batches(1)
    params = model.parameters()
    assert all(p.grad is None for p in params)
    dy = model(x)
    model.backward(dy, accumulate=True)
    storage, once = [p.grad for p in params], [p.grad.copy() for p in params]
    params[0].requires_grad = False
    model(x)
    model.backward(dy, accumulate=True)
    for p, grad in zip(params, once):
        assert_close(p.grad, grad * (2 if p.requires_grad else 1))
    model(x)
    assert model.backward(dy, need_dx=False) is None and params[0].grad is None
    assert all(p.grad is kept and np.array_equal(kept, grad) for p, kept, grad in list(zip(params, storage, once))[1:])
    model.zero_grad()
    assert all(p.grad is None for p in params)


def test_frozen_layers_cost_no_work():
    model = mlp()
    for p in model[0].parameters():
        p.requires_grad = False
    model.backward(model(X), need_dx=False)
    assert len(model[0].pipeline_bwd) == 0 and len(model.pipeline_bwd) == 2


@pytest.mark.parametrize("with_dy", [True, False])
def test_taps(rng, with_dy):
    model, ((x, _),) = randomise(small_cnn(np.float64, 0), rng), batches(1)
    model["head.1"] = fo.Identity()
    keys = ["stem.0.0", "stem", "block.0.2", "block.1", "relu"]
    expected = Oracle(model, x)
    y, maps = model.forward(x, taps=keys)
    assert list(maps) == keys
    for key in keys:
        assert_close(maps[key], expected.maps[key])
    dy, taps = y if with_dy else None, {key: rng.normal(size=maps[key].shape) for key in keys[:-1]}
    assert_close(model.backward(dy, taps=taps), expected.backward(dy, taps))
    for p in model.parameters():
        assert (p.grad is None) == (p not in expected.grads)
        if p.grad is not None:
            assert_close(p.grad, expected.grads[p], scale=1)


def test_indexing_slicing_and_assignment(rng):
    model = small_cnn(np.float64, 0)
    assert len(model) == 5 and list(model)[-1] is model[-1] is model["head"] and model["stem.0.1"] is model[0][0][1]
    assert list(model[1:3].state_dict())[0] == "block.0.0.0.weight" and model[1:3][0] is model[1]
    model["head.1"], model["head.4"] = fo.Tanh(), fo.FC(20, 2)
    assert model["head.4"].weight.data.dtype == np.float64
    check_model(model, batches(1)[0][0], rng)
    for key, error in (5, IndexError), ("head.9", KeyError), (1.5, TypeError):
        with pytest.raises(error):
            model[key]
    with pytest.raises(TypeError, match="never run"):
        model.head = fo.FC(2, 2)


def test_a_replaced_layer_is_no_longer_part_of_the_model():
    model = mlp()
    model(X)
    old, model[0] = model[0], fo.FC(4, 5)
    y = model(X)
    old.eval()(X[:1])
    assert model.backward(y).shape == X.shape and (old.bs, model[0].bs) == (1, 3)


def test_fc_counts_its_rows_as_the_batch():
    layer = fo.FC(4, 5, in_num_col_dims=-1)
    layer(np.ones((2, 3, 4)))
    assert (layer.bs, layer.ic, layer.oc) == (6, 4, 5)


def test_what_cannot_occur_twice():
    scale, model, gated = Scale(4), mlp(), Gated()
    with pytest.raises(ValueError, match="'0' and '1.0'.*runs once a call"):
        fo.Sequential(scale, fo.Add(scale))
    with pytest.raises(ValueError, match="cycle"):
        model[1] = model
    assert isinstance(model[1], fo.Softplus)
    with pytest.raises(ValueError, match="layer occurs twice"):
        fo.Sequential(gated.inner, gated)
    gated.other = fo.FC(4, 2)
    gated.other.weight = gated.inner.weight
    with pytest.raises(ValueError, match="Parameter occurs twice.*Module"):
        gated.parameters()


def test_plans_follow_every_change(rng):
    model = mlp()
    changes = [
        lambda: setattr(model[1], "beta", 3),
        lambda: setattr(model[0], "weight", fo.Parameter(np.ones((5, 4)))),
        lambda: setattr(model[2], "bias", None),
        lambda: setattr(model[2].weight, "data", np.ones((2, 5))),
        lambda: fo.set_isa("generic"),
        lambda: fo.set_num_threads(3),
    ]
    for change in changes:
        check_model(model, X, rng)
        change()
    check_model(model, X, rng)


def test_dtype_rules():
    half, ints = X.astype(np.float16), np.arange(12).reshape(3, 4)
    assert fo.fc(half, X, [1.0, 2.0, 3.0]).dtype == fo.fc(ints, X).dtype == fo.ReLU()(half).dtype == np.float32
    assert fo.fc(X, X.astype(np.float64)).dtype == fo.softplus(ints).dtype == fo.softplus(1.0).dtype == np.float64
    assert fo.softplus(np.float32(1)).dtype == fo.Tanh()(list(X)).dtype == np.float32
    for x in ints, ints > 3, X.astype(np.float64), X.tolist():
        model = fo.Sequential(fo.Flatten(), mlp())
        assert model(x).dtype == model[1](x).dtype == model[1].backward(np.ones((3, 2))).dtype == np.float32
        assert_close(model(x), Oracle(model, x).y)
    mixed = fo.Sequential(fo.FC(4, 5), fo.FC(5, 2, dtype="float64"))
    assert mixed(X).dtype == np.float64
    assert_close(mixed.backward(np.ones((3, 2))), Oracle(mixed, X).backward(np.ones((3, 2))))


def test_memory_maps_and_subclasses(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped, model = np.load(tmp_path / "x.npy", mmap_mode="r"), mlp()
    for result, expected in (model(mapped), model(X)), (fo.softplus(mapped), fo.softplus(X)):
        assert type(result) is np.ndarray and np.array_equal(result, expected)


def test_state_dict():
    model, other = small_cnn(), small_cnn()
    train(model, fo.Adam(model.parameters()), batches(1))
    state = model.state_dict()
    assert list(state)[:6] == [
        "stem.0.0.weight",
        *(f"stem.0.1.{n}" for n in ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]),
    ]
    assert other.load_state_dict(state) == ([], [])
    assert_same_state(other.state_dict(), state)
    del state["stem.0.1.num_batches_tracked"], state["head.4.bias"]
    state["spare"] = 1
    assert other.load_state_dict(state, strict=False) == (["head.4.bias"], ["spare"])
    state["stem.0.0.weight"][...] = 0
    assert other["stem.0.0"].weight.data.any() and model["stem.0.0"].weight.data.any()


def test_paddle_names_and_shapes(rng):
    model, other = randomise(small_cnn(), rng), small_cnn()
    state = model.convert_weights_to_paddle()
    assert (
        np.array_equal(state["head.2.weight"], model["head.2"].weight.data.T)
        and state["head.2.weight"].flags.c_contiguous
    )
    assert [key for key in state if key.startswith("stem.0.1")] == [
        f"stem.0.1.{n}" for n in ["weight", "bias", "_mean", "_variance"]
    ]
    other.convert_weights_from_paddle({**state, "StructuredToParameterName@@": {"a": "b"}})
    assert_same_state(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m, 5))])
def test_copies_are_independent(duplicate):
    model = fo.Sequential(Scale(3), small_cnn(), name="modèle %s {0}")
    train(model, fo.SGD(model.parameters(), 0.1), batches(1))
    twin, before = duplicate(model), model.state_dict()
    losses = train(twin, fo.SGD(twin.parameters(), 0.1), batches(2))
    assert_same_state(model.state_dict(), before)
    assert losses == train(model, fo.SGD(model.parameters(), 0.1), batches(2))
    assert twin.size_info().startswith("modèle %s {0}: bs: 8")


def test_a_dropped_model_is_freed_without_the_collector():
    gc.disable()
    try:
        model = fo.Sequential(Scale(3), small_cnn())
        train(model, fo.Adam(model.parameters()), batches(1))
        fo.clip_grad_norm(model.parameters(), 1)
        alive = [weakref.ref(view.base) for p in model.parameters() for view in (p.data, p.grad)]
        del model
        assert not any(reference() is not None for reference in alive)
    finally:
        gc.enable()


def test_a_steady_step_allocates_only_what_it_returns():
    model, data = small_cnn(), [(x.astype(np.float32), labels) for x, labels in batches(2, rows=64)]
    optimizer = fo.Adam(model.parameters())
    train(model, optimizer, data)
    tracemalloc.start()
    train(model, optimizer, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000  # a single feature map has 442,368 bytes


class Gated(fo.Layer):
    """Holds built-in layers and a buffer, and narrows its input."""

    def __init__(self):
        super().__init__()
        self.inner = fo.FC(4, 2)
        self.register_buffer("calls", np.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return 2 * self.inner(x)

    def backward(self, dy, *, need_dx=True, accumulate=False):
        return self.inner.backward(2 * dy, need_dx=need_dx, accumulate=accumulate)


class Doubled(fo.FC):
    def forward(self, x):
        return 2 * super().forward(x)

    def backward(self, dy, **options):
        return super().backward(2 * dy, **options)


def test_custom_layers_with_children_and_built_in_bases():
    gated, doubled = Gated(), Doubled(2, 3)
    model = fo.Sequential({"gate": gated, "relu": fo.ReLU(), "out": doubled})
    plain = fo.Sequential(copy.deepcopy(gated.inner), fo.ReLU(), fo.FC(2, 3))
    plain[0].load_state_dict({key: 2 * array for key, array in gated.inner.state_dict().items()})
    plain[2].load_state_dict({key: 2 * array for key, array in doubled.state_dict().items()})
    assert_close(model(X), plain(X))
    assert_close(model.backward(np.ones((3, 3))), plain.backward(np.ones((3, 3))))
    assert list(model.state_dict()) == ["gate.calls", "gate.inner.weight", "gate.inner.bias", "out.weight", "out.bias"]
    assert (gated.calls, gated.bs, gated.ic, gated.oc, model["gate.inner"].oc, model.oc) == (1, 3, 4, 2, 2, 3)
    assert [primitive.kernel for primitive in model.pipeline_fwd] == ["numpy", "map", "numpy"]
    assert_close(fo.freeze(model)(X), plain(X))
    assert_close(fo.freeze(doubled)(X[:, :2]), plain[2](X[:, :2]))
    model(X)
    gated.inner(X)
    with pytest.raises(RuntimeError, match="backward"):
        model.backward(np.ones((3, 3)))
