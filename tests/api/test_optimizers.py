import copy
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_same_state, batches, small_cnn, train

import fastops as fo
from fastops import reference as ref

SIZES = [1, 37, 70001]


def parameters(rng, dtype):
    return [fo.Parameter(rng.normal(size=size).astype(dtype)) for size in SIZES]


@pytest.mark.parametrize("options", [{}, dict(momentum=0.9, weight_decay=0.1), dict(momentum=0.8, nesterov=True)])
def test_sgd(isa, dtype, rng, options):
    params = parameters(rng, dtype)
    optimizer, expected = fo.SGD(params, 0.1, **options), [(p.data.copy(), 0) for p in params]
    for step in range(4):
        optimizer.lr = 0.1 / (step + 1)
        for index, p in enumerate(params):
            p.grad = rng.normal(size=p.data.shape)
            expected[index] = ref.sgd(expected[index][0], p.grad, expected[index][1], optimizer.lr, **options)
        optimizer.step()
    for p, (w, _) in zip(params, expected):
        assert_close(p.data, w)


@pytest.mark.parametrize(("kind", "decay"), [(fo.Adam, 0), (fo.Adam, 0.1), (fo.AdamW, 0.1)])
def test_adam_counts_each_parameters_own_steps(isa, dtype, rng, kind, decay):
    params, options = parameters(rng, dtype), dict(lr=0.1, betas=(0.8, 0.95), eps=1e-3, weight_decay=decay)
    optimizer, expected, steps = kind(params, **options), [(p.data.copy(), 0, 0) for p in params], [0, 0, 0]
    for step in range(6):
        for index, p in enumerate(params):
            p.grad = None if step % 4 == index else rng.normal(size=p.data.shape)
            if p.grad is not None:
                steps[index] += 1
                w, *moments = expected[index]
                expected[index] = ref.adam(w, p.grad, *moments, steps[index], **options, decoupled=kind is fo.AdamW)
        optimizer.step()
    for p, (w, _, _) in zip(params, expected):
        assert_close(p.data, w)


@pytest.mark.parametrize("options", [{}, dict(alpha=0.8, eps=1e-3, weight_decay=0.1, momentum=0.7)])
def test_rmsprop(isa, dtype, rng, options):
    params = parameters(rng, dtype)
    optimizer, expected = fo.RMSprop(params, **options), [(p.data.copy(), 0, 0) for p in params]
    for _ in range(4):
        for index, p in enumerate(params):
            p.grad = rng.normal(size=p.data.shape)
            expected[index] = ref.rmsprop(expected[index][0], p.grad, *expected[index][1:], **options)
        optimizer.step()
    for p, (w, _, _) in zip(params, expected):
        assert_close(p.data, w)


def test_decayed_moments_reach_zero_without_lingering_as_subnormals():
    p = fo.Parameter(np.ones(40, np.float32))
    optimizer, p.grad = fo.Adam([p]), np.ones(40)
    optimizer.step()
    p.grad = np.zeros(40)
    for _ in range(850):
        optimizer.step()
    mean = optimizer.state_dict()["state"][0]["exp_avg"]
    assert ((mean == 0) | (mean >= np.finfo(np.float32).tiny)).all() and mean.max() < 1e-36


def test_clip_grad_norm(isa, dtype, rng):
    params = [*parameters(rng, dtype), fo.Parameter(np.ones(3, np.float32)), fo.Parameter([1.0])]
    for p in params[:-1]:
        p.grad = rng.normal(size=p.data.shape) * 1e25
    before = [p.grad.astype(np.float64) for p in params[:-1]]
    norm = np.sqrt(sum((grad**2).sum() for grad in before))
    assert fo.clip_grad_norm(params, np.inf) == pytest.approx(norm, rel=1e-12)
    assert all(np.array_equal(p.grad, grad) for p, grad in zip(params, before))
    assert fo.clip_grad_norm(iter(params), 2) == pytest.approx(norm, rel=1e-12)
    for p, grad in zip(params, before):
        assert_close(p.grad, grad * 2 / norm)
    assert fo.clip_grad_norm(params[-1:], 1) == 0


@pytest.mark.parametrize("make", [lambda p: fo.SGD(p, 0.01, 0.9), fo.Adam])
def test_state_dicts_and_copies_continue_alike(make):
    model = small_cnn()
    optimizer = make(model.parameters())
    train(model, optimizer, batches(2))
    optimizer.lr = 0.003
    restored = copy.deepcopy(model)
    twins = [
        copy.deepcopy((model, optimizer)),
        pickle.loads(pickle.dumps((model, optimizer))),
        (restored, make(restored.parameters())),
    ]
    twins[-1][1].load_state_dict(optimizer.state_dict())
    train(model, optimizer, batches(2))
    for twin, its_optimizer in twins:
        train(twin, its_optimizer, batches(2))
        assert_same_state(twin.state_dict(), model.state_dict())


def test_follows_a_change_of_settings_and_dtype():
    layer = fo.FC(1, 1, bias=False)
    optimizer, layer.weight.data, layer.weight.grad = fo.SGD(layer.parameters(), 1), [[0]], [[1]]
    optimizer.step()
    optimizer.momentum = 0.5
    optimizer.step()
    layer.dtype = np.float64
    optimizer.step()
    assert layer.weight.data.tolist() == [[-3.5]] and layer.weight.data.dtype == np.float64


def test_adam_and_adamw_take_each_others_state_only_without_weight_decay():
    params = [fo.Parameter([1.0])]
    for source, target in (fo.Adam, fo.AdamW), (fo.AdamW, fo.Adam):
        optimizer = target(params)
        optimizer.load_state_dict(source(params, 0.5, weight_decay=0).state_dict())
        assert optimizer.lr == 0.5
        with pytest.raises(ValueError, match=f"load it into {source.__name__}$"):
            optimizer.load_state_dict(source(params, weight_decay=0.1).state_dict())


def test_unknown_options_and_several_groups_are_refused():
    optimizer = fo.SGD([fo.Parameter([1.0])], 0.1, 0.9)
    (group,) = optimizer.state_dict()["param_groups"]
    for groups, message in ([{**group, "caution": True}], "caution=True"), ([group, group], "2 param_groups"):
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict({"state": {}, "param_groups": groups})
    harmless = {**group, "lr": 0.5, "caution": False, "name": "head", "initial_lr": 1}
    optimizer.load_state_dict({"state": {0: {"momentum_buffer": None}}, "param_groups": [harmless]})
    assert optimizer.lr == 0.5


def test_sgds_fourth_argument_is_weight_decay():
    optimizer = fo.SGD([fo.Parameter([1.0])], 0.1, 0.9, 0.01, True)
    assert (optimizer.momentum, optimizer.weight_decay, optimizer.nesterov) == (0.9, 0.01, True)


def test_loading_a_state_keeps_the_plans_of_a_step():
    layer = fo.FC(2, 2)
    optimizer, x = fo.Adam(layer.parameters(), 0.1), np.eye(2)
    step = fo.train_step(lambda x: np.sin(layer(x)).sum(), optimizer)
    step(x)
    weights, state, pipeline = layer.state_dict(), optimizer.state_dict(), step.pipeline
    expected, optimizer.lr = [step(x) for _ in range(3)], 9
    layer.load_state_dict(weights), optimizer.load_state_dict(state)
    assert [step(x) for _ in range(3)] == expected and step.pipeline is pipeline
