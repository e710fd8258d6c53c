"""How long plans are kept, and how much they hold."""

import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from guard_pages import forget_plans
from helpers import Formula, assert_close

import fastops as fo
import fastops.functional as F
from fastops._plan import builder
from fastops._run import cache


@pytest.fixture
def assembled(monkeypatch):
    """A list that grows with each program that is made."""
    made, assemble = [], builder.Builder.assemble
    monkeypatch.setattr(builder.Builder, "assemble", lambda b, outputs: made.append(1) or assemble(b, outputs))
    return made


def mlp():
    return fo.Sequential(fo.FC(8, 16), fo.ReLU(), fo.Dropout(), fo.FC(16, 16), fo.Softplus(), fo.FC(16, 3))


def test_256_batch_sizes_stay_planned(assembled):
    model = mlp()
    optimizer, predict = fo.Adam(model.parameters()), fo.freeze(model)
    step = fo.train_step(lambda x, labels: F.cross_entropy(model(x), labels), optimizer)
    for again in False, True:
        assembled.clear()
        for rows in range(1, 257):
            x, labels = np.ones((rows, 8), np.float32), np.zeros(rows, int)
            model[2].p = rows % 5 / 10
            model.backward(fo.cross_entropy(model(x), labels)[1], need_dx=False)
            optimizer.step()
            step(x, labels)
            predict(x)
        assert bool(assembled) != again


@pytest.mark.filterwarnings("ignore::fastops.PerformanceWarning")
def test_the_least_recently_used_go_first_and_memory_is_bounded(assembled, monkeypatch):
    monkeypatch.setattr(cache, "BUDGET_BYTES", 2 << 20)
    forget_plans()  # or other tests' plans would shift the evictions
    layers, often = mlp(), np.ones((1, 8))
    model = Formula(lambda x, label="": layers(x), layers=layers)  # each label has plans of its own
    model.backward(model(np.ones((900, 8))))
    model(often)
    gc.collect()
    tracemalloc.start()
    for rows in range(2, 300):
        model.backward(model(np.ones((rows, 8)), str(rows)))
        assembled.clear()
        model(often)
        assert not assembled
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1 << 19 < kept < 1.3 * cache.BUDGET_BYTES
    model(np.ones((2, 8)), "2")
    assert assembled


def test_planning_takes_work_in_proportion_to_the_nodes():
    def calls(steps):
        cell, count = fo.FC(6, 6), [0]

        def loss(x):
            state = x[:, 0]
            for step in range(steps):
                state = np.tanh(cell(state) + x[:, step]) * F.sigmoid(state)
            return state.sum()

        def counter(frame, event, _):
            count[0] += 1
            return counter

        step, earlier = fo.train_step(loss, fo.Adam(cell.parameters())), sys.gettrace()
        sys.settrace(counter)
        try:
            step(np.ones((2, steps, 6)))
        finally:
            sys.settrace(earlier)
        return count[0]

    assert calls(400) < 11 * calls(40)  # lines of Python that ran


class Listed(fo.Layer):
    """A NumPy layer with layers in a list."""

    def __init__(self, *blocks):
        super().__init__()
        self.blocks = list(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def test_layers_in_a_numpy_layers_list(tmp_path):
    model, x = Listed(fo.FC(4, 4), fo.Dropout()), np.ones((9, 4))
    assert model.state_dict() == {} and model.parameters() == [] and model.named_children() == []
    for predict in fo.freeze(model), pickle.loads(pickle.dumps(fo.freeze(model))):
        assert_close(predict(x), model.blocks[0](x))
    assert model.blocks[1].training
    with pytest.raises(ValueError, match="holds 'blocks.0.weight', 'blocks.0.bias', which its state dict leaves out"):
        fo.save(tmp_path / "m", model)
    assert not list(tmp_path.iterdir())


def test_frozen_numpy_layers_keep_nothing_for_backward():
    blocks = [fo.Sequential(fo.FC(64, 256), fo.GELU(), Formula(np.sin), fo.FC(256, 64)) for _ in range(6)]
    predict, x = fo.freeze(Listed(*blocks)), np.ones((2048, 64), np.float32)
    tracemalloc.start()
    y = predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2048 * 256 * 4  # each block would keep three such arrays
    assert_close(y, fo.Sequential(*blocks)(x))


def test_a_frozen_numpy_layer_may_still_ask_for_a_backward():
    class Slope(Listed):
        def forward(self, x):
            return self.blocks[0].backward(np.ones_like(super().forward(x)))

    model, x = Slope(fo.Tanh()), np.linspace(-1, 1, 5)
    assert_close(fo.freeze(model)(x), 1 - np.tanh(x) ** 2)
