"""train_step against the loop that it replaces, and its contract."""

import copy
import pickle

import numpy as np
import pytest
from helpers import Formula, assert_close, assert_same_state, batches, interruptions, kernels_of, small_cnn

import fastops as fo
import fastops.functional as F

X, LABELS = np.linspace(-1, 1, 12).reshape(3, 4), np.array([0, 1, 1])
OPTIMIZERS = {
    "adam": lambda p: [fo.Adam(p, 0.01, weight_decay=0.1)],
    "sgd": lambda p: [fo.SGD(p, 0.1)],
    "two": lambda p: [fo.AdamW(p[:3]), fo.SGD(p[3:-1], 0.05, 0.9, nesterov=True)],
}


def step_of(model, optimizer, **options):
    return fo.train_step(lambda x, labels: F.cross_entropy(model(x), labels), optimizer, **options)


def mlp():
    return fo.Sequential(fo.FC(4, 5), fo.BatchNorm(5), fo.Dropout(0.25), fo.FC(5, 2), dtype=np.float64)


@pytest.mark.parametrize("clip_norm", [None, 0.3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_follows_the_loop(isa, name, clip_norm):
    model = small_cnn(np.float64)
    twin = copy.deepcopy(model)
    step = step_of(model, OPTIMIZERS[name](model.parameters()), clip_norm=clip_norm)
    optimizers = OPTIMIZERS[name](twin.parameters())
    for x, labels in batches(3) + batches(1, rows=5):
        loss, grad = fo.cross_entropy(twin(x), labels)
        twin.backward(grad, need_dx=False)
        if clip_norm:
            fo.clip_grad_norm([p for each in optimizers for p in each._params], clip_norm)
        for optimizer in optimizers:
            optimizer.step()
        value = step(x, labels)
        assert type(value) is float and value == pytest.approx(loss, rel=1e-9)
    for key, array in twin.state_dict().items():
        assert_close(model.state_dict()[key], array, slack=1e4, scale=1)


def test_the_bits_do_not_follow_the_threads(dtype):
    results = []
    for threads in 1, 2, 5:
        fo.set_num_threads(threads)
        fo.seed(0)
        model, table = small_cnn(dtype), fo.Parameter(np.ones((5, 3, 12, 12), dtype))

        def loss(x, labels, model=model, table=table):
            y = model(x * table[labels] + F.randn_like(x))
            return F.cross_entropy(y, labels) + (y - y.max(0)).var() + F.mse_loss(x, table[labels])

        step = fo.train_step(loss, fo.Adam([*model.parameters(), table]), clip_norm=1)
        results.append([step(*batch) for batch in batches(3, rows=300)] + [table.data.tobytes()])
    assert results[0] == results[1] == results[2]


def test_the_bits_stay_through_trials_on_one_thread():
    x, labels = np.random.default_rng(0).normal(size=(64, 128)), np.arange(64) % 3
    results = []
    for threads in 1, 2:
        fo.set_num_threads(threads)
        fo.seed(0)
        model = fo.Sequential(fo.FC(128, 128), fo.Tanh(), fo.FC(128, 3))
        step = step_of(model, fo.Adam(model.parameters()))
        results.append([step(x, labels) for _ in range(1000)])  # a team of two has a trial every 400 runs or so
    assert step._last_program.threads == fo.get_num_threads()
    assert results[0] == results[1]


def test_one_pipeline_that_layers_and_the_profile_show():
    model = mlp()
    step = step_of(model, fo.Adam(model.parameters()))
    assert len(step.pipeline) == 0
    step(X, LABELS)
    with fo.profile() as report:
        step(X, LABELS)
    assert [timing.primitive for timing in report.timings] == list(step.pipeline)
    assert {"cross_entropy", "adam", "batch_norm_grad"} < set(kernels_of(step.pipeline))
    assert (model.bs, model[0].oc, len(model[0].pipeline_fwd), len(model[0].pipeline_bwd)) == (3, 5, 1, 2)


def test_further_results_are_those_from_before_the_update():
    w = fo.Parameter(np.ones(4))
    step = fo.train_step(lambda x: ((w * x).sum(), w, {"right": (x > 0).sum(), "mask": x > 0}), fo.SGD([w], 1))
    loss, before, extra = step(X[2])
    assert loss == pytest.approx(X[2].sum()) and before.tolist() == [1] * 4 and extra["mask"].dtype == bool
    assert type(extra["right"]) is float and extra["right"] == 4
    assert_close(w.data, 1 - X[2])


def test_gradients_that_are_other_weights_or_each_other():
    a, b, c, d = parameters = [fo.Parameter(np.full(3, value)) for value in (1.0, 2.0, 3.0, 4.0)]
    fo.train_step(lambda: (a * b + np.square(c + d) / 14).sum(), fo.SGD(parameters, 1), clip_norm=21**0.5 / 2)()
    np.testing.assert_allclose([p.data[0] for p in parameters], [0, 1.5, 2.5, 3.5], atol=1e-6)


def test_settings_and_floats_change_without_a_new_plan():
    model, traces = mlp(), []
    twin = copy.deepcopy(model)
    optimizer, other = (fo.SGD(each.parameters(), 0.1, 0.5) for each in (model, twin))

    def loss(x, labels, smoothing):
        traces.append(1)
        return F.cross_entropy(model(x), labels, label_smoothing=smoothing)

    step = fo.train_step(loss, optimizer)
    for number, settings in enumerate([{}, {"lr": 0.3}, {"nesterov": True}, {"nesterov": False, "momentum": 0}, {}]):
        for each, layers in (optimizer, model), (other, twin):
            layers[2].p, each.weight_decay, layers.steps = number % 3 / 4, number / 10, number
            for name, value in settings.items():
                setattr(each, name, value)
        expected, grad = fo.cross_entropy(twin(X), LABELS, label_smoothing=number / 10)
        twin.backward(grad)
        other.step()
        assert step(X, LABELS, smoothing=number / 10) == pytest.approx(expected)
    assert len(traces) == 2


def test_it_follows_modes_freezing_loading_and_replaced_layers():
    model = mlp()
    optimizer = fo.Adam(model.parameters())
    step, fresh = step_of(model, optimizer), optimizer.state_dict()
    step(X, LABELS)
    before = model.eval().state_dict()
    model[0].weight.requires_grad = False
    expected = fo.cross_entropy(model(X), LABELS)[0]
    assert step(X, LABELS) == pytest.approx(expected)
    changed = {key for key, array in model.state_dict().items() if not np.array_equal(array, before[key])}
    assert changed == {"0.bias", "1.weight", "1.bias", "3.weight", "3.bias"}
    optimizer.load_state_dict(fresh)
    model[2], model.dtype = fo.Tanh(), np.float32
    expected = fo.cross_entropy(model(X), LABELS)[0]
    assert step(X, LABELS) == pytest.approx(expected, rel=1e-5)
    assert {int(entry["step"]) for entry in optimizer.state_dict()["state"].values()} == {1}


def test_attributes_of_layers_that_are_only_read():
    model = fo.FC(4, 2, dtype=np.float64)
    model.strength = 1.0
    step = fo.train_step(lambda: model.strength * model.bias.sum(), fo.SGD(model.parameters(), 0))
    step()
    model.strength = 3.0
    assert step() == pytest.approx(3 * model.bias.data.sum())


def test_a_frozen_teacher_with_taps(rng):
    teacher, student, ((x, _),) = small_cnn(np.float64), small_cnn(np.float64, 0), batches(1)
    predict, twin, keys = fo.freeze(teacher), copy.deepcopy(student), ["stem", "pool"]

    def loss(x):
        (soft, wanted), (logits, maps) = predict(x, taps=keys), student(x, taps=keys)
        return F.kd_loss(logits, soft) + F.fsp_loss(list(maps.values()), list(wanted.values()))

    step = fo.train_step(loss, fo.SGD(student.parameters(), 1))
    (soft, wanted), (logits, maps) = predict(x, taps=keys), twin(x, taps=keys)
    (first, dy), (second, pair) = fo.kd_loss(logits, soft), fo.fsp_loss(list(maps.values()), list(wanted.values()))
    twin.backward(dy, taps=dict(zip(keys, pair)))
    assert step(x) == pytest.approx(first + second)
    for ours, theirs in zip(student.parameters(), twin.parameters()):
        assert_close(ours.data, theirs.data - theirs.grad, slack=100, scale=1)
    assert kernels_of(step.pipeline).count("batch_norm_moments") == 3  # the teacher's are folded


def test_gradients_pass_through_a_predictor():
    model, image = small_cnn(np.float64).eval(), fo.Parameter(batches(1)[0][0])
    predict, before = fo.freeze(model), image.data.copy()
    fo.train_step(lambda: predict(image).sum(), fo.SGD([image], 1))()
    assert_close(before - image.data, model.backward(np.ones_like(model(before))), slack=1e3)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize(("bad", "message"), [(5, "got 5 in row 7"), (-1, "got -1"), (0.5, "whole numbers")])
def test_a_bad_label_changes_nothing(threads, earlier_steps, bad, message):
    fo.set_num_threads(threads)
    model, ((x, labels),) = small_cnn(), batches(1, rows=64)
    optimizer, labels = fo.Adam(model.parameters()), labels.astype(type(bad))
    step = step_of(model, optimizer)
    for _ in range(earlier_steps):
        step(x, labels)
    twin, other = copy.deepcopy((model, optimizer))
    with pytest.raises(ValueError, match=message):
        step(x, np.where(np.arange(64) == 7, bad, labels))
    assert_same_state(model.state_dict(), twin.state_dict())
    np.testing.assert_equal(optimizer.state_dict(), other.state_dict())
    twins_step = step_of(twin, other)
    assert [step(x, labels) for _ in range(3)] == [twins_step(x, labels) for _ in range(3)]


class Noisy(fo.Module):
    def __init__(self):
        super().__init__()
        self.layers = [fo.FC(4, 4), fo.Dropout()]

    def forward(self, x):
        return self.layers[1](self.layers[0](x)) + F.randn_like(x)


def test_all_noise_follows_the_seed_and_resumes(tmp_path):
    def make(seed):
        fo.seed(seed)
        model = Noisy()
        optimizer = fo.Adam(model.parameters())
        return model, optimizer, fo.train_step(lambda x: (model(x) * F.rand_like(x)).mean(), optimizer)

    model, optimizer, step = make(0)
    first = [step(X), step(X)]
    fo.save(tmp_path / "m", model, optimizer)
    later = [step(X), step(X)]
    assert len({*first, *later}) == 4
    step = make(0)[2]
    assert [step(X), step(X)] == first
    model, optimizer, step = make(1)
    step(X)
    fo.load(tmp_path / "m", model, optimizer)
    assert [step(X), step(X)] == later


def test_ctrl_c_in_the_first_step_leaves_it_made_or_not():
    def make():
        fo.seed(0)
        w = fo.Parameter(np.ones(2))
        return fo.train_step(lambda: np.square(w).sum(), fo.SGD([w], 0.1, 0.9))

    step = make()
    losses = [step() for _ in range(4)]
    for step in interruptions(make, lambda step: step()):
        assert [step() for _ in range(3)] in (losses[:3], losses[1:])
    assert fo.Layer.__getattribute__ is object.__getattribute__  # a hook that stayed would slow every layer


def test_mistakes():
    model = mlp()
    optimizer = fo.Adam(model.parameters())
    for loss, error, message in [
        (model, ValueError, r"float scalar.*\(3, 2\)"),
        (lambda x: model(x).argmax(), ValueError, "float scalar"),
        (lambda x: x.sum(), ValueError, "none of the optimizer's parameters"),
        (lambda x: model(x + np.random.normal()).sum(), TypeError, "F.randn_like"),
        (lambda x: Formula(lambda y: y[9])(model(x)), IndexError, "index 9"),
    ]:
        with pytest.raises(error, match=message):
            fo.train_step(loss, optimizer)(X)
    assert model[1].num_batches_tracked == 0 and not optimizer.state_dict()["state"]
    for arguments, options, message in [
        ((1, optimizer), {}, "loss must be a function"),
        ((sum, model), {}, "optimizer must be"),
        ((sum, optimizer), {"clip_norm": "1"}, "clip_norm"),
        ((sum, optimizer), {"group": 2}, "DataParallel"),
    ]:
        with pytest.raises(TypeError, match=message):
            fo.train_step(*arguments, **options)
    with fo.eager(), pytest.raises(RuntimeError, match="call its loss"):
        step_of(model, optimizer)(X, LABELS)


def test_an_argument_may_be_a_view_of_the_weights(rng):
    fo.set_num_threads(3)
    values, results = rng.normal(size=(300, 300)), []
    for argument in np.copy, np.asarray:
        first, second = fo.Parameter(values), fo.Parameter(values)
        step = fo.train_step(lambda x, a=first, b=second: np.sin(x @ b + a).sum(), fo.SGD([first, second], 0.01))
        results.append([step(argument(first.data)) for _ in range(30)])
    assert results[0] == results[1]


class SelfTraining(fo.Module):
    def __init__(self):
        super().__init__()
        self.network = mlp()
        self.step = fo.train_step(self.loss, fo.Adam(self.parameters(), 0.1), clip_norm=0.5)

    def forward(self, x):
        return self.network(x)

    def loss(self, x, labels):
        return F.cross_entropy(self(x + F.randn_like(x)), labels)


def test_a_model_that_holds_its_step_copies_pickles_and_freezes():
    model = SelfTraining()
    model.step(X, LABELS)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    lone_step = pickle.loads(pickle.dumps(model.step))
    losses = [model.step(X, LABELS) for _ in range(3)]
    for step in lone_step, *(twin.step for twin in twins):
        assert [step(X, LABELS) for _ in range(3)] == losses
    assert_same_state(twins[1].state_dict(), model.state_dict())
    assert_close(fo.freeze(model)(X), model.eval()(X))
