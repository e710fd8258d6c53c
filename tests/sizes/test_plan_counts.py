"""Sizes that change cost a few plans, however many there are; and what Python sees of them is what it sees of ints."""

import copy
import gc
import itertools
import math
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from changing import check_series, plans_in, traces_in
from helpers import Formula, assert_close, assert_same_state, needs, small_cnn

import fastops as fo
import fastops.functional as F

quietly = pytest.mark.filterwarnings("ignore::fastops.PerformanceWarning")


def counted(function, series):
    """The plans and the traces."""
    with fo.profile() as report:
        for args in series:
            function(*args) if isinstance(args, tuple) else function(args)
    return plans_in(report), traces_in(report)


def ones(*shape):
    return np.ones(shape, np.float32)


def mlp():
    return fo.Sequential(fo.FC(8, 40), fo.LayerNorm(40), fo.GELU(), fo.Dropout(), fo.FC(40, 3))


def test_one_plan_serves_every_batch_after_the_first(rng):
    model, batches = mlp(), [ones(rows, 8) for rows in rng.permutation(np.arange(2, 3000, 13))]
    step = fo.train_step(
        lambda x: F.cross_entropy(model(x), np.zeros(x.shape[0], int, like=x)), fo.Adam(model.parameters())
    )
    assert counted(lambda x: model.backward(model(x)), batches)[0] == 4
    assert counted(fo.freeze(model), batches) == (2, 2)
    assert counted(step, batches) == (2, 4)  # users' code is traced twice for each plan
    assert counted(lambda x: F.normalize(x, eps=0.123), batches)[0] == 2


def test_a_length_that_happens_to_equal_the_batch_needs_no_plan():
    model = Formula(lambda x: np.tanh(x + np.sin(x[0])))
    assert counted(fo.freeze(model), [ones(8, length, 4) for length in (20, 30, 8, 4)])[0] == 2


class Listener(fo.Module):
    def __init__(self):
        super().__init__()
        self.front = fo.Sequential(fo.Conv1d(4, 16, 5, 2, 2), fo.BatchNorm(16), fo.ReLU(), fo.MaxPool1d(2))
        self.lstm, self.block = fo.LSTM(16, 8, batch_first=True), fo.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.block(self.lstm(self.front(x).swapaxes(1, 2))[0], is_causal=True)[:, -1]


def segmenter():
    return fo.Sequential(
        fo.Conv2d(3, 8, 3, 2, 1), fo.GroupNorm(2, 8), fo.Conv2d(8, 8, 3, 1, 1, groups=8), fo.AvgPool2d(3, 2, 1),
        fo.Upsample(scale_factor=1.5, mode="bilinear"), fo.ConvTranspose2d(8, 4, 2, 2), fo.AdaptiveAvgPool2d(3),
    )  # fmt: skip


@pytest.mark.parametrize("kind", ["predictor", "step", "safetensors", "onnx"])
@pytest.mark.parametrize(("make", "shape", "free"), [(Listener, (4,), (0, 2)), (segmenter, (3,), (0, 2, 3))])
def test_several_sizes_at_once(make, shape, free, kind, rng, tmp_path):
    model, series = make(), [ones(rng.integers(2, 9), *shape, *rng.integers(24, 97, len(free) - 1)) for _ in range(60)]
    run = fo.freeze(model)
    if kind == "step":
        run = fo.train_step(lambda x: model(x).mean(), fo.SGD(model.parameters(), 0.01))
    elif kind != "predictor":
        needs(kind)
        fo.export(tmp_path / f"model.{kind}", model, series[0], dynamic=[free])
        run = fo.freeze(fo.load_model(tmp_path / f"model.{kind}"))
        check_series(copy.deepcopy(run), series[:4], same_pipelines=False)
    plans, traces = counted(run, series)
    assert plans <= 7 and traces <= 2 * plans


class Decoder(fo.Module):
    def __init__(self):
        super().__init__()
        self.project = fo.FC(8, 8, in_num_col_dims=-1)
        self.register_buffer("positions", np.sin(np.arange(400.0)[:, None] * np.arange(8)))

    def forward(self, x, cache, position):
        x = self.project(x + self.positions[position])
        keys = np.concatenate([cache[:, :position], x], 1)
        return F.attention(x, keys, keys) / (position + 1) ** 0.5


def test_a_position_in_a_cache_is_a_run_time_value(rng):
    cache, x = rng.normal(size=(2, 400, 8)).astype(np.float32), ones(2, 1, 8)
    assert check_series(fo.freeze(Decoder()), [(x, cache, position) for position in range(0, 300, 7)])[0] == 2
    assert counted(fo.freeze(Decoder()), [(x, cache, position) for position in np.arange(300)])[0] == 3
    assert counted(fo.freeze(Decoder()), [(x, cache[:, :position], position) for position in range(300)])[0] == 3


def test_a_step_counter_is_a_run_time_value():
    def factor(step):
        return min(step / 100, 1) * 0.99**step * (2 if step % 2 else 1) + abs(step - 7) // 3

    model = Formula(lambda x, step: x * factor(step), np.float64)
    with fo.profile() as report:
        assert [model(np.ones(1), step)[0] for step in range(-20, 300)] == [*map(factor, range(-20, 300))]
    assert plans_in(report) <= 7  # one for each way through the branches


FREE = {
    "arithmetic": lambda x, n: x * ((n * n - n) // 2 % 7 + 1) / math.ceil(n / 3) / np.sqrt(n),
    "bits": lambda x, n: x + (n >> 1) + divmod(n, 3)[1],
    "an assertion": lambda x, n: x if isinstance(n, int) and 0 < n <= 500 and x.shape == (n, 4) else None,
    "arange": lambda x, n: x + np.arange(1, 2 * n, 2, like=x)[:, None] + np.arange(0.5, n, like=x)[::-1, None],
    "zeros": lambda x, n: np.concatenate([x, np.zeros((n, 8), like=x), np.ones((n, 1), like=x)], 1),
    "full": lambda x, n: np.concatenate([x, np.full((n, 2), n, like=x)], 1),
    "masks": lambda x, n: (np.tril(np.ones((n, n), like=x)) - np.eye(n, k=1, like=x) + np.identity(n, like=x)) @ x,
    "slices": lambda x, n: x[n // 2 :].sum(0) + x[: n - 1].sum(0) + x[n - 1] + x[[0, -1]].sum(0),
    "padding": lambda x, n: np.pad(x, [(n % 3 + 1, n), (0, 0)], "reflect"),
}  # fmt: skip
if np.lib.NumpyVersion(np.__version__) < "2.5.0":  # later ones take the size's number before they dispatch
    FREE["tri"] = lambda x, n: np.tri(n, like=x) @ x
FIXING = {
    "len": lambda x, n: x / len(x),
    "arange": lambda x, n: x + np.arange(n)[:, None] + np.sin(np.arange(n))[:, None],
    "a mask": lambda x, n: F.softmax(np.where(np.tril(np.ones((n, n), bool)), x @ x.T, -np.inf)) @ x,
    "a plain array": lambda x, n: x * TABLE[:n, 1:],
    "math": lambda x, n: x * math.cos(n),
    "text": lambda x, n: x * len(str(n)) * (int(f"{n:03}"[-1]) + 2),
    "a dict": lambda x, n: x * dict.fromkeys(range(200), 3.0)[n],
    "type": lambda x, n: x * 2 if type(n) is int else x * 3,
    "float32": lambda x, n: x * (np.float32(0.1) * n),
}
TABLE = np.arange(1000.0).reshape(200, 5)


def with_length(function):
    return Formula(lambda x: function(x, x.shape[0]), np.float64)


def eagerly(model, x):
    with fo.eager():
        return model(x)


@pytest.mark.parametrize("name", FREE)
def test_what_keeps_a_size_free(name, rng):
    model, series = with_length(FREE[name]), [rng.normal(size=(n, 4)) for n in rng.permutation(np.arange(20, 60))]
    assert counted(fo.freeze(model), series) == (2, 4)
    for x in series[:6]:
        assert_close(model(x), eagerly(model, x))


@quietly
@pytest.mark.parametrize("name", FIXING)
def test_what_needs_the_number_is_traced_for_each_size_but_seldom_planned(name, rng):
    model, series = with_length(FIXING[name]), [rng.normal(size=(n, 4)) for n in rng.permutation(np.arange(20, 60))]
    plans, traces = check_series(model, series, same_pipelines=False)
    assert plans <= 12 and traces >= len(series)  # forward and backward count apart
    assert counted(model, series) == (0, 0)
    for x in series[:6]:
        assert_close(model(x), eagerly(model, x))


@quietly
def test_a_constant_that_is_packed_is_never_another_sizes(rng):
    model = fo.freeze(
        with_length(lambda x, n: x.T @ np.cos(np.arange(n * 40.0)).reshape(n, 40) + np.full((4, 4), n / 7).sum())
    )
    check_series(model, [rng.normal(size=(n, 4)) for n in range(20, 45)])
    model = fo.freeze(with_length(lambda x, n: x @ np.full((4, 40), n / 7)))
    check_series(model, [rng.normal(size=(n, 4)) for n in range(20, 45)])


def test_the_warning_names_the_line_that_fixes_a_size():
    model = Formula(lambda x: x / len(x))
    with pytest.warns(fo.PerformanceWarning, match=r"test_plan_counts.py, line \d+.*len\(x\).*like=x") as caught:
        counted(model, [ones(rows) for rows in range(2, 40)])
    assert len(caught) == 1 and caught[0].filename == __file__


@quietly
def test_an_int_that_python_needs_leaves_the_other_sizes_free():
    model = Formula(lambda x, times: sum(x * count for count in range(times)))
    series = [(ones(rows), 2 + rows % 2) for rows in range(2, 200)]
    assert counted(model, series)[1] < 30
    assert [model(*args)[0] for args in series[:2]] == [1, 3]


def test_a_size_that_outlives_its_trace_is_its_number():
    seen = []
    model = Formula(lambda x: seen.append(x.shape[0]) or -x)
    counted(model, [ones(3), ones(5), ones(6)])
    assert seen == [3, 3, 5, 5] and seen[-1] * 2 + 1 == 11 and f"{seen[-1]}" == "5" and {5: "found"}[seen[-1]]
    assert type(pickle.loads(pickle.dumps(seen[-1]))) is int and np.arange(seen[-1]).size == 5
    assert Formula(lambda x: x * seen[-1])(ones(2))[0] == 5


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((ones(7, 8), np.zeros(6, int)), r"labels must have shape \(7,\).*got \(6,\)"),
        ((ones(7, 9), np.zeros(7, int)), r"8 values in a row, got 9"),
        ((ones(7, 8), np.arange(7)), r"from 0 to 2.*got 3 in row 3"),
    ],
)
def test_sizes_that_do_not_fit_raise_as_they_did_at_first_and_change_nothing(bad, message):
    model = mlp()
    step, errors = (
        fo.train_step(lambda x, labels: F.cross_entropy(model(x), labels), fo.Adam(model.parameters())),
        set(),
    )
    for rows in range(2, 40):
        before = model.state_dict()
        with pytest.raises(ValueError, match=message) as caught:
            step(*bad)
        errors.add(str(caught.value))
        assert_same_state(model.state_dict(), before)
        step(ones(rows, 8), np.zeros(rows, int))
    assert len(errors) == 1


def test_errors_at_run_time_and_of_a_backward_name_the_present_sizes():
    model = Formula(lambda x, places: x[places])
    for rows in range(3, 9):
        with pytest.raises(IndexError, match=f"index 9 is out of range for axis 0, of size {rows}"):
            model(ones(rows, 2), np.array([0, 9]))
        model(ones(rows, 2), np.arange(rows))
        with pytest.raises(ValueError, match=rf"shape \({rows}, 2\), got \({rows + 1}, 2\)"):
            model.backward(ones(rows + 1, 2))
        assert (model.backward(ones(rows, 2))[0] == 1).all() and model.bs == rows


@pytest.mark.parametrize("huge", [2**31, 2**32, 2**62, 2**63 - 1, 2**64, -1])
def test_size_arithmetic_never_overflows(huge):
    model = Formula(lambda x, n: np.broadcast_to(x, (n, n * 2, 2)).sum() + x[n % 2])
    assert [model(ones(2), n) for n in (2, 3, 5)] == [17, 37, 101]
    with pytest.raises(ValueError, match="too large|at most|at least"):
        model(ones(2), huge)
    model = Formula(lambda x, n: x * (n * n * n * n % 11), np.float64)
    assert [model(ones(1), n)[0] for n in (2, 3, huge, 4)] == [n**4 % 11 for n in (2, 3, huge, 4)]


def test_memory_follows_the_largest_size_not_their_number():
    layer, x = fo.freeze(fo.Conv2d(3, 8, 3, padding=1)), ones(1, 3, 64, 64)
    sizes = list(itertools.product(range(64, 19, -1), repeat=2))
    for number, (height, width) in enumerate(sizes):
        if number == 500:
            gc.collect()
            tracemalloc.start()
        layer(x[..., :height, :width].copy())
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 1 << 20


def test_threads_share_a_predictor_at_different_sizes(rng):
    predict, wrong = fo.freeze(small_cnn()), []
    series = [rng.normal(size=(rows, 3, 12, 12)) for rows in range(1, 30)]
    expected = [copy.deepcopy(predict)(x) for x in series]

    def serve(order):
        wrong.extend(place for place in order if not np.array_equal(predict(series[place]), expected[place]))

    threads = [threading.Thread(target=serve, args=(rng.integers(0, 29, 80),)) for _ in range(4)]
    for method in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            method(thread)
    assert not wrong


def test_a_profile_has_rows_for_tracing_and_planning():
    model = fo.FC(8, 3)
    with fo.profile() as report:
        counted(model, [ones(rows, 8) for rows in (20, 30, 50)])
    assert [(row.primitive.kernel, row.calls) for row in report.planning] == [("tracing", 2), ("planning", 2)]
    assert [line.split()[-1] for line in str(report).splitlines()[1:3]] == ["tracing", "planning"]
    products = [row for row in report.timings if row.primitive.kernel.startswith("gemm")]
    assert sum(row.calls * row.primitive.flops for row in products) == 2 * 100 * 8 * 3


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_a_mask_of_a_free_length_exports(suffix, rng, tmp_path):
    def masked(x):
        places = np.arange(x.shape[1], like=x)
        return F.softmax(np.where(places[:, None] >= places, x @ x.swapaxes(1, 2), -np.inf)) @ x + np.zeros(
            x.shape, like=x
        )

    needs(suffix)
    fo.export(path := tmp_path / f"model.{suffix}", model := Formula(masked), ones(1, 3, 4), dynamic=[(0, 1)])
    for shape in (2, 7, 4), (1, 1, 4), (3, 20, 4):
        assert_close(fo.load_model(path)(x := rng.normal(size=shape)), model(x))
