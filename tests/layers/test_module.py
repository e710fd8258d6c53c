"""The contract of Module: arguments, results, children, sharing, and what is live."""

import copy
import dataclasses
import gc
import pickle
import threading
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import Formula, Scale, assert_close, assert_same_state, finite_difference, kernels_of, randomise

import fastops as fo
import fastops.functional as F
from fastops import inference

X = np.linspace(-1, 1, 12).reshape(3, 4)


class Gated(fo.Module):
    def __init__(self, width=4, **options):
        super().__init__(**options)
        self.blocks = [fo.FC(width, width) for _ in range(3)]
        self.gain = fo.Parameter(np.ones(width))

    def forward(self, x, mask):
        for block in self.blocks:
            x = x + block(x) * np.tanh(self.gain * x)
        return x * mask[:, None], x.mean(axis=1)


class Counting(fo.Module):
    """Lists each run of its forward in `traces`."""

    def __init__(self, function, **parts):
        super().__init__(dtype=np.float64)
        self.function, self.traces = function, set()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        self.traces.add(object())
        return self.function(self, *args, **kwargs)


def check_gradients(model, *arrays):
    """Of the sum of the sines of its results, for its arguments and parameters."""
    rng, parameters = np.random.default_rng(0), model.parameters()
    start = [p.data.copy() for p in parameters]

    def total(*values):
        for parameter, value in zip(parameters, values[len(arrays) :]):
            parameter.data = value
        y = model(*values[: len(arrays)])
        return sum(np.sin(each).sum() for each in (y if isinstance(y, tuple) else [y]))

    y = model(*arrays)
    dx = model.backward(tuple(map(np.cos, y)) if isinstance(y, tuple) else np.cos(y))
    gradients = [*(dx if len(arrays) > 1 else [dx]), *(p.grad.copy() for p in parameters)]
    for index, gradient in enumerate(gradients):
        directions = [rng.normal(size=g.shape) * (place == index) for place, g in enumerate(gradients)]
        slope = finite_difference(total, [*arrays, *start], directions)
        assert (gradient * directions[index]).sum() == pytest.approx(slope, rel=1e-6, abs=1e-7)
    total(*arrays, *start)


def test_a_module_is_a_layer():
    model = Gated(name="gated")
    assert (model.bs, len(model.pipeline_fwd), model.need_reset_bwd, model.dtype) == (0, 0, True, np.float32)
    y, mean = model(X, np.ones(3))
    assert type(y) is np.ndarray and y.dtype == mean.dtype == np.float32
    assert model.size_info() == "gated: bs: 3, ic: 4, ih: 1, iw: 1, oc: 4, oh: 1, ow: 1" and model.blocks[1].oc == 4
    assert len(model.blocks[1].pipeline_fwd) == 1 and model.need_reset_bwd
    with fo.profile() as report:
        dx, dmask = model.backward((y, None))
    assert [timing.primitive for timing in report.timings] == list(model.pipeline_bwd) and not model.need_reset_bwd
    assert (dx.shape, dmask.shape, model.gain.grad.dtype) == (X.shape, (3,), np.float64)
    with pytest.raises(RuntimeError, match="one backward"):
        model.backward((y, None))
    assert list(model.state_dict())[:3] == ["gain", "blocks.0.weight", "blocks.0.bias"]
    assert model.named_children() == [(f"blocks.{index}", block) for index, block in enumerate(model.blocks)]
    check_gradients(Gated(dtype=np.float64), X, np.arange(3.0))


def test_what_makes_a_new_plan():
    model = Counting(lambda self, x, scale=1.0, power=1, how="", extra=None: x**power * scale + len(how))
    assert_close(model(X, 2.0), X * 2)
    assert len(model.traces) == 2  # to compare them
    for scale in 3.0, np.float32(0.5), np.float64(-1):
        assert_close(model(X, scale), X * scale)
    assert len(model.traces) == 3  # float32 is another signature
    for options, expected in ({"power": 2}, X**2), ({"power": True}, X), ({"how": "ab"}, X + 2), ({"extra": None}, X):
        before = len(model.traces)
        for _ in range(2):
            assert_close(model(X, **options), expected)
        assert len(model.traces) == before + 1


def test_kinds_of_arguments_and_their_gradients():
    def forward(x, ids, mask, scale, unused):
        assert (x.dtype, ids.dtype, mask.dtype, scale.shape) == (np.float32, np.int64, bool, ())
        return x[ids] * mask * scale, ids * 2, ~mask

    model = Formula(forward)
    y, doubled, flipped = model(X.tolist(), np.array([2, 2], np.uint8), [True, False, True, True], 0.5, X)
    assert (y.dtype, doubled.tolist(), flipped.tolist()) == (np.float32, [4, 4], [False, True, False, False])
    assert (doubled.dtype, flipped.dtype) == (np.int64, bool)
    dx, no_ids, no_mask, unused = model.backward((np.ones((2, 4)), None, None))
    assert dx.tolist() == [[0] * 4, [0] * 4, [1, 0, 1, 1]] and no_ids is no_mask is None and not unused.any()


def test_gradients_come_in_the_order_of_the_definition():
    model = Gated()
    model(mask=np.ones(3), x=X)
    assert [dx.shape for dx in model.backward([None, np.ones(3)])] == [(3, 4), (3,)]


def test_structures_in_and_out():
    Pair = namedtuple("Pair", "first second")
    model = Formula(lambda x, state: {"y": x * state[0], "state": Pair(x, [state[1]["c"] + 1, None]), "n": 3})
    for run in model, fo.freeze(model):
        result = run(X, (2 * X, {"c": X}))
        assert list(result) == ["y", "state", "n"] and result["n"] == 3 and result["state"].second[1] is None
        assert_close(result["y"], 2 * X * X)
        assert not np.shares_memory(result["state"].first, X)
    for wrong, message in ({"z": X}, "keys among"), (X, "dict"), ({"state": (X,)}, "tuple of 2"), ({}, "got None"):
        with pytest.raises(TypeError, match=message):
            model.backward(wrong)
    with pytest.raises(ValueError, match=r"dy\['y'\] must have shape \(3, 4\)"):
        model.backward({"y": X[0]})
    for actual, expected in zip(
        model.backward({"y": X, "state": (None, [X, None])}), [2 * X * X, X * X, X], strict=True
    ):
        assert_close(actual, expected)


def test_a_constant_never_widens(dtype):
    def forward(x, n):
        values = [x * np.ones(4), np.float64(2) + x, n / 2, n * 0.5, np.where(x > 0, 1.0, 0), np.exp(n), n.mean()]
        total = np.zeros((3, 4))
        total += x
        return [*values, total]

    assert {y.dtype for y in Formula(forward, dtype)(X, np.arange(3))} == {dtype}


def test_children_in_lists_tuples_and_dicts_and_later_ones():
    model = Counting(
        lambda self, x: sum(layer(x) for layer in self.layers) * self.table["scale"][0],
        layers=[], table={"scale": (fo.Parameter(2.0), "text"), 7: fo.Dropout()}, history=[],
    )  # fmt: skip
    model.layers.append(fo.Identity())
    assert_close(model(X), 2 * X)
    model.layers.append(fc := fo.FC(4, 4))
    y = model(X)
    assert fc.dtype == np.float64 and list(model.state_dict()) == ["table.scale.0", "layers.1.weight", "layers.1.bias"]
    assert_close(y, 2 * (X + fc(X)))
    traces = len(model.traces)
    model.history.append(0.5)
    model.steps = 1
    model(X)
    assert len(model.traces) == traces and not model.eval().table[7].training
    model.layers[1] = fo.Identity()
    assert_close(model(X), 4 * X)
    assert fo.Sequential(model)["0.layers.1"] is model.layers[1]


def test_what_is_live():
    def forward(self, x):
        scaled = x * self.scale * self.gain.data
        return scaled + (1 - self.shift) * self.keep + self.norm.running_mean * 2 + fixed

    fixed = np.zeros(4)
    model = Counting(forward, scale=2.0, gain=fo.Parameter(np.ones(4)), norm=fo.BatchNorm(4))
    model.register_buffer("shift", np.zeros(4))
    model.register_buffer("keep", np.ones(4, bool))
    assert_close(model(X), 2 * X + 1)
    model.gain.data[...], model.shift[...], model.keep[0], fixed[...] = 3, -1, False, 9
    model.norm.running_mean, model.scale = np.ones(4), 2.0
    assert_close(model(X), 6 * X + [11, 13, 13, 13])
    model.shift = np.ones(4)
    assert_close(model(X), 6 * X + 11)
    assert len(model.traces) == 2
    fixed[...], model.scale = 0, 1.0
    assert_close(model(X), 3 * X + 2)
    model.backward(X)
    assert_close(model.gain.grad, (X * X).sum(0))


def test_modes_are_followed_and_both_plans_kept():
    model = Counting(lambda self, x: self.drop(x) + self.training, drop=fo.Dropout(1.0))
    for _ in range(3):
        assert_close(model.train()(X), np.ones_like(X))
        assert_close(model.eval()(X), X)
    assert len(model.traces) == 4


def test_inheritance_methods_and_layers_made_on_the_way():
    class Child(Gated):
        def forward(self, x):
            return self.head(super().forward(x, np.ones(len(x)))[0])

        def head(self, x):
            return fo.Sequential(fo.Tanh(), fo.Softmax(axis=0))(x) * self.blocks[0].weight.T[0]

    check_gradients(Child(dtype=np.float64), X)


def test_shared_layers_and_parameters_add_their_gradients(tmp_path):
    cell, tied, norm = fo.FC(4, 4), fo.FC(4, 4), fo.LayerNorm(4)
    tied.weight = cell.weight
    inner = Formula(lambda x: cell(np.tanh(cell(x))), cell=cell)
    model = fo.Sequential(cell, norm, fo.Tanh(), inner, tied, Scale(4), norm, inner, dtype=np.float64)
    assert [name for name, _ in model.named_parameters()] == [
        "0.weight",
        "0.bias",
        "1.weight",
        "1.bias",
        "4.bias",
        "5.factor",
    ]
    check_gradients(model, X)
    model[5].factor = cell.bias
    check_gradients(model, X)
    once = [p.grad.copy() for p in model.parameters()]
    model.backward(np.cos(model(X)), accumulate=True)
    for parameter, grad in zip(model.parameters(), once):
        assert_close(parameter.grad, 2 * grad)
    state, optimizer = model.state_dict(), fo.Adam(model.parameters())
    assert np.array_equal(state["0.weight"], state["7.cell.weight"])
    optimizer.step()
    fo.save(tmp_path / "m", model, optimizer)
    fo.load(tmp_path / "m", model, optimizer)
    before = model.state_dict()
    with pytest.raises(ValueError, match="'0.weight' and '4.weight' are one shared array"):
        model.load_state_dict({**state, "4.weight": state["4.weight"] + 1})
    assert_same_state(model.state_dict(), before)
    for key in "0", "3.cell":
        with pytest.raises(ValueError, match="more than once"):
            model(X, taps=[key])


def test_one_batch_norm_twice_updates_in_order():
    norm, twin = fo.BatchNorm(4), fo.BatchNorm(4)
    y = Formula(lambda a, b: norm(a) + norm(b), norm=norm)(X, X**2)
    assert_close(y, twin(X) + twin(X**2))
    assert_same_state(norm.state_dict(), twin.state_dict())


def test_one_weight_under_two_frozen_batch_norms(rng):
    conv, x = fo.Conv2d(2, 2, 3, padding=1), rng.normal(size=(2, 2, 5, 5))
    model = randomise(fo.Sequential(conv, fo.BatchNorm(2), conv, fo.BatchNorm(2), conv), rng).eval()
    assert_close(fo.freeze(model)(x), model(x))


def test_a_cycle_is_refused():
    model = Gated()
    with pytest.raises(ValueError, match="cycle"):
        model.parent = fo.Sequential(model)
    model.blocks.append(model)
    with pytest.raises(ValueError, match="cycle"):
        model(X, np.ones(3))


def test_taps():
    model = Gated(dtype=np.float64)
    _, maps = model(X, np.ones(3), taps=["blocks.0"])
    dx, _ = model.backward(None, taps={"blocks.0": X})
    assert_close(dx, X @ model.blocks[0].weight.data)
    assert model.blocks[1].weight.grad is None
    assert_close(maps["blocks.0"], model.blocks[0](X))
    model.spare = fo.ReLU()
    with pytest.raises(ValueError, match="did not run"):
        model(X, np.ones(3), taps=["spare"])


def test_in_containers_and_numpy_layers():
    table = fo.Parameter(X)
    lookup = Formula(lambda ids: table[ids], table=table)
    model = fo.Sequential(lookup, Scale(4), fo.Add(Formula(np.tanh), fo.Identity()))
    y = model(np.array([2, 0], np.int32))
    scaled = X[[2, 0]] * model[1].factor.data
    assert_close(y, np.tanh(scaled) + scaled)  # the Module without parameters follows its float64 input
    assert model.backward(y) is None and not table.grad[1].any() and table.grad[0].all()
    assert_close(fo.freeze(model)([2, 0]), y)
    with pytest.raises(TypeError, match="layer '1'.*tuple of 2"):
        fo.Sequential(Formula(lambda x: (x, x)), fo.ReLU())(X)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(duplicate):
    model = Gated()
    y = model(X, np.ones(3))[0]
    twin, predict = duplicate(model), duplicate(fo.freeze(model))
    model.gain.data *= 2
    assert np.array_equal(twin(X, np.ones(3))[0], y)
    assert_close(predict(X, mask=[1, 1, 1])[0], y)
    twin.blocks.pop()
    assert len(twin.parameters()) == 5 and not np.array_equal(twin(X, np.ones(3))[0], y)


def test_a_dropped_module_and_step_are_freed_without_the_collector():
    gc.disable()
    try:
        model = Gated()
        model.backward(model(X, np.ones(3)))
        step = fo.train_step(lambda x, model=model: model(x, np.ones(3))[1].sum(), fo.Adam(model.parameters()))
        step(X)
        alive = [weakref.ref(p.data.base) for p in model.parameters()]
        del model, step
        assert not any(reference() is not None for reference in alive)
    finally:
        gc.enable()


def test_a_predictor_traces_in_many_threads(rng):
    model = Gated().eval()
    predict, inputs = fo.freeze(model), [rng.normal(size=(rows, 4)) for rows in range(60)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: predict(x, np.ones(len(x)))[0], inputs * 2))
    for x, y in zip(inputs * 2, results):
        assert_close(y, model(x, np.ones(len(x)))[0])


@pytest.mark.parametrize(
    ("function", "splits"),
    [
        (lambda x: F.softmax(np.tanh(x @ np.eye(4)) * x.sum(1, keepdims=True))[:, ::2], True),
        (lambda x: x - x.mean(0), False),
        (lambda x: x / len(x), False),
        (lambda x: x * np.arange(len(x))[:, None], False),
        (lambda x: x[::-1], False),
        (lambda x: np.tanh(x) if len(x) > 50 else np.sin(x), False),
        (lambda x: x.reshape(4, -1).T, False),
        (lambda x: x.reshape(100, 2, 2) * 2, False),
    ],
)
def test_a_batch_is_split_only_where_that_cannot_show(rng, monkeypatch, function, splits):
    monkeypatch.setattr(inference, "LARGEST_VALUE", 400)
    model, x = Formula(function), rng.normal(size=(100, 4))
    with fo.profile() as report:
        y = fo.freeze(model)(x)
    assert (max(timing.calls for timing in report.timings) > 1) == splits
    assert_close(y, model(x))


def test_eager_runs_on_real_arrays():
    seen = []

    def forward(self, x, scale):
        x += 1
        seen.append((type(x), x.dtype, scale))
        return self.body(x) * scale + F.randn_like(x)

    model = Counting(forward, body=fo.Sequential(fo.Add(fo.FC(4, 4), Formula(np.tanh)), fo.Softplus(inplace=True)))
    twin, x = copy.deepcopy(model), X.copy()
    with fo.eager():
        y, maps = model(x, 2.0, taps=["body.0.0"])
        with pytest.raises(RuntimeError, match="eager"):
            model.backward(y)
        plain = fo.Sequential(fo.FC(4, 2), Scale(2))
        assert plain.backward(plain(X)).shape == X.shape
    assert seen == [(np.ndarray, np.float64, 2.0)] and np.array_equal(x, X)
    traced_y, traced_maps = twin(x, 2.0, taps=["body.0.0"])
    assert_close(y, traced_y)
    assert_close(maps["body.0.0"], traced_maps["body.0.0"])


def test_seeded_leaves_the_global_seed_and_other_threads_alone():
    def make():
        model = Formula(lambda x: x)
        model.fc, model.drop = fo.FC(4, 4), fo.Dropout()
        model.function = lambda x: model.drop(model.fc(x)) + F.rand_like(x)
        return model

    fo.seed(5)
    five = make()(X)
    fo.seed(1)
    first, second = make()(X), make()(X)
    fo.seed(1)
    others = []
    with fo.seeded(5):
        inside = make()
        thread = threading.Thread(target=lambda: others.append(make()))
        thread.start()
        thread.join()
    assert np.array_equal(inside(X), five) and np.array_equal(others[0](X), first)
    assert np.array_equal(make()(X), second)


def test_parameters_outside_a_trace():
    p = fo.Parameter(X)
    assert np.array_equal(np.tanh(p) * p + p.T.T[0], np.tanh(X) * X + X[0]) and (p.shape, len(p)) == (X.shape, 3)
    assert fo.Parameter(0.0) and p == p and p != fo.Parameter(X) and p in [0, p]
    with pytest.raises(TypeError, match=r"p\.data -= step"):
        p -= 1


def test_chains_fuse_and_views_copy_nothing():
    def pipeline(function, *shapes):
        model = Formula(function)
        model(*(np.ones(shape, np.float32) for shape in shapes))
        return kernels_of(model.pipeline_fwd)

    def long_chain(x):
        for _ in range(200):
            x = F.detach(np.sin(x)) * 1.1
        return x

    assert pipeline(long_chain, (9, 5)) == ["map"]
    assert pipeline(lambda x, b: np.where(x > b, x / (1 + np.exp(-x)), b[None] * x) ** 2 + 1, (9, 5), (5,)) == ["map"]
    assert pipeline(lambda x: np.flip(x.T.T[1:, None, ::2], 0).reshape(8, 3) * 2, (9, 5)) == ["map"]
    assert pipeline(lambda x, w, b: F.relu(x[::2] @ w + b) * 2, (9, 50), (50, 40), (40,)) == ["gemm", "map"]


def test_chains_with_more_arrays_than_one_pass_takes(rng):
    arrays = list(rng.normal(size=(40, 70)))
    model = Formula(lambda *xs: tuple(np.sin(x * xs[0] + sum(xs)) for x in xs), np.float64)
    assert_close(np.array(model(*arrays)), np.sin(np.array(arrays) * arrays[0] + sum(arrays)), slack=10)
    check_gradients(model, *arrays)


def test_a_large_chain_keeps_only_its_input(rng):
    x = rng.normal(size=(300, 500))
    model = Formula(lambda x: x / (1 + np.exp(-x)), np.float64)
    dx = model.backward(np.ones_like(model(x)))
    assert_close(dx, fo.reference.sigmoid(x) + fo.reference.sigmoid_grad(x, x))
    assert model._runner.plan.program.saved_bytes <= 2 * x.nbytes + 128  # and the result, for the quotient's gradient
    assert kernels_of(model.pipeline_bwd) == ["map"]


def test_the_gradients_of_slices_share_one_array():
    model = Formula(lambda x: sum(np.sin(x[:, step]) for step in range(30)))
    model.backward(model(np.ones((2, 30, 3))))
    assert "combine" not in kernels_of(model.pipeline_bwd)  # no zeros are filled in


def test_long_sums_and_large_arrays(isa):
    x = np.full((1 << 22, 2), 0.7, np.float32)
    table = fo.Parameter(np.zeros((3, 2), np.float32))
    model = Formula(lambda x, ids: (x.mean(), x.T.sum(1), x.reshape(2, -1, 2).sum(1), x * 2 + 1, table[ids]))
    mean, first, second, streamed, _ = model(x, np.ones(len(x), int))
    model.backward((None, None, None, None, x), need_dx=False)
    for total in mean * len(x), first, second * 2, table.grad[1]:
        np.testing.assert_allclose(total, 0.7 * len(x), rtol=2e-6)
    assert np.array_equal(streamed, x * 2 + 1)


def test_a_module_whose_init_leaves_out_supers():
    @dataclasses.dataclass
    class Scaled(fo.Module):
        factor: float

        def forward(self, x):
            return x * self.factor

    model = Scaled(2.0)
    assert_close(model(X), 2 * X)
    model.factor = 3.0
    assert_close(model(X), 3 * X)


def test_containers_nest_deeply():
    model = fo.ReLU()
    for _ in range(250):
        model = fo.Sequential(model)
    assert_close(model(X), np.maximum(X, 0))


@pytest.mark.parametrize("name", ["_apply", "_backward", "_call", "_forward", "_run", "_stage", "_step", "_watch"])
def test_users_private_names_do_not_collide_with_ours(name):
    model = Formula(np.sin, **{name: "the user's"})
    assert not hasattr(fo.Module, name)
    assert_close(model.backward(model(X)), np.sin(X) * np.cos(X), np.float32)
