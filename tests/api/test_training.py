"""Groups, accumulation and averages: what is stored, and what is refused."""

import pickle

import numpy as np
import pytest
from helpers import Formula, assert_close, assert_same_state, batches, small_cnn

import fastops as fo
import fastops.functional as F


def convolutional():
    return small_cnn(), batches(8)


def sparse_table():
    rng = np.random.default_rng(0)
    model = fo.Sequential(fo.Embedding(50, 4, sparse=True), fo.Flatten(), fo.FC(8, 5))
    return model, [(rng.integers(0, 50, (3, 2)), rng.integers(0, 5, 3)) for _ in range(8)]


def with_optimizer(model, kind, **options):
    first, *others = model.parameters()
    groups = [{"params": others}, {"params": [first], "lr": 0.003, "weight_decay": 0}]
    return model, kind(groups, fo.schedules.cosine(0.01, 5, 1), **options)


def step_of(model, optimizer):
    return fo.train_step(lambda x, labels: F.cross_entropy(model(x), labels), optimizer, accumulate=3)


@pytest.mark.parametrize(
    ("make", "kind", "how"),
    [
        *((convolutional, fo.RMSprop, how) for how in ("checkpoint", "pickle")),  # no state dict has dropout's state
        *((sparse_table, fo.Adam, how) for how in ("checkpoint", "pickle", "state_dict")),
    ],
)
def test_a_run_resumes_in_the_middle_of_an_accumulation(tmp_path, make, kind, how):
    (model, data), path = make(), tmp_path / "checkpoint"
    step = step_of(*(pair := with_optimizer(model, kind)))
    for batch in data[:4]:
        step(*batch)
    fo.save(path, *pair)
    pickled, state = pickle.dumps(pair), pair[1].state_dict()
    losses = [step(*batch) for batch in data[4:]]

    resumed, optimizer = pickle.loads(pickled) if how == "pickle" else with_optimizer(make()[0], kind, eps=0.5)
    if how != "pickle":
        fo.load(path, resumed, optimizer if how == "checkpoint" else None)
    if how == "state_dict":
        optimizer.load_state_dict(state)
    step = step_of(resumed, optimizer)
    assert [step(*batch) for batch in data[4:]] == losses
    assert_same_state(resumed.state_dict(), model.state_dict())


def test_accumulated_sparse_rows_are_those_of_one_large_batch():
    results = []
    for accumulate in 1, 3:
        fo.seed(0)
        model, data = sparse_table()
        optimizer = fo.Adam(model.parameters(), 0.1)
        step = fo.train_step(lambda x, y, model=model: F.cross_entropy(model(x), y), optimizer, accumulate=accumulate)
        for group in data[:3], data[3:6]:
            for batch in group if accumulate > 1 else [map(np.concatenate, zip(*group))]:
                step(*batch)
        results.append(model[0].weight.data)
    assert_close(*results, slack=10)


def test_a_groups_settings_can_be_assigned_between_steps():
    a, b = fo.Parameter(np.zeros(1)), fo.Parameter(np.zeros(1))
    optimizer = fo.SGD([{"params": [a]}, {"params": b, "lr": 10}], lr=1)
    step = fo.train_step(lambda x: ((a + b) * x).sum(), optimizer)
    step(np.ones(1))
    for group in optimizer.param_groups:
        group["lr"] *= 2
    step(np.ones(1))
    assert (a.data.item(), b.data.item()) == (-3, -30)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: fo.Adam([{"params": [p]}, {"params": [p]}]), "twice"),
        (lambda p: fo.Adam([{"params": [p], "momentum": 0.9}]), "not 'momentum'"),
        (lambda p: fo.Adam([{"lr": 1}]), "'params'"),
        (lambda p: fo.Adam([{"params": [p], "lr": -1}]), "lr"),
        (lambda p: fo.train_step(lambda: p.sum(), fo.Adam([p], lambda n: np.nan))(), "lr"),
        (lambda p: fo.train_step(lambda: p.sum(), fo.Adam([p]), accumulate=0), "accumulate"),
        (lambda p: fo.schedules.cosine(0.1, 10, warmup=11), "warmup"),
        (lambda p: fo.EMA(Formula(np.sin), 1.5), "decay"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make(p := fo.Parameter(np.ones(2)))
    assert p.data.tolist() == [1, 1]


def test_an_average_follows_parameters_and_copies_buffers(dtype):
    model = small_cnn(dtype)
    average, step = (
        fo.EMA(model, 0.75),
        fo.train_step(lambda x, labels: F.cross_entropy(model(x), labels), fo.SGD(model.parameters(), 0.1)),
    )
    expected = {key: p.data.astype(float) for key, p in model.named_parameters()}
    for x, labels in batches(3):
        step(x, labels)
        average.update()
        expected = {key: 0.75 * expected[key] + 0.25 * p.data for key, p in model.named_parameters()}
        twin = small_cnn(dtype).eval()
        twin.load_state_dict({**model.state_dict(), **expected})
        assert_close(average.model(x), twin(x), slack=10)
    assert model.training and not average.model.training
    assert_same_state(pickle.loads(pickle.dumps(average)).model.state_dict(), average.model.state_dict())


def test_further_losses_follow_the_reference(isa, dtype, rng):
    logs, labels = F.log_softmax(rng.normal(size=(50, 3, 6)).astype(dtype)), rng.integers(1, 6, (3, 19))
    frames, counts = [50, 9, 41], [19, 0, 8]
    expected = [fo.reference.ctc_loss(logs[: frames[n], n], labels[n, : counts[n]]) for n in range(3)]
    assert_close(F.ctc_loss(logs, labels, frames, counts, reduction="none"), np.array(expected))
    target = F.relu(logs[::-1] + 2)
    assert_close(F.kl_div(logs, target, reduction="none"), fo.reference.kl_div(logs, target))
    assert_close(F.cosine_similarity(logs, target), fo.reference.cosine_similarity(logs, target))
