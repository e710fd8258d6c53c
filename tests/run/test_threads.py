"""Teams of any size give the same bits, also on fewer cores."""

import os
import sys

import numpy as np
import pytest
from helpers import Formula, assert_same_state, batches, on_linux, run_python, small_cnn, threaded, train

import fastops as fo
from fastops._core import native
from fastops._plan.target import Target
from fastops._support import symbolic

pytestmark = threaded
TEAMS = 1, 2, 3, 5, 8, 9, 17, 33, 64


@pytest.fixture
def eager_teams(monkeypatch):
    """The smallest work is cut for all threads, and they all come."""
    for name in "SMALLEST_TASK", "SMALLEST_REGION", "HANDOVER":
        monkeypatch.setattr(Target, name, 1)
    native.task_observers.add(observer := lambda *_: None)  # a team whose tasks are timed is never halved
    for each in symbolic.CACHES:
        each.cache_clear()
    yield
    native.task_observers.discard(observer)
    for each in symbolic.CACHES:
        each.cache_clear()


def on_each_team(compute, teams=TEAMS):
    """Returns the kernels of the last team, each with its tasks."""
    results = []
    for threads in teams:
        fo.set_num_threads(threads)
        fo.seed(0)
        results.append(compute())
        assert_same_state(results[-1], results[0])
    with fo.profile() as report:
        compute()
    return {timing.primitive.kernel: timing.primitive.tasks for timing in report.timings}


def test_a_training_step_on_1_to_64_threads(eager_teams):
    def compute():
        model = small_cnn(np.float32)
        step = fo.train_step(lambda x, y: fo.functional.cross_entropy(model(x), y), fo.Adam(model.parameters()))
        return {"losses": np.array([step(*batch) for batch in batches(2)]), **model.state_dict()}

    assert max(on_each_team(compute, range(1, 65)).values()) >= 32


def test_a_training_loop_on_teams_of_the_usual_sizes():
    def compute():
        train(model := small_cnn(np.float32), fo.Adam(model.parameters()), batches(3))
        return model.state_dict()

    on_each_team(compute)


@pytest.mark.parametrize("threads", TEAMS)
def test_a_failed_check_stops_any_team(eager_teams, threads):
    fo.set_num_threads(threads)
    model, x = fo.Sequential(fo.FC(40, 300), fo.ReLU(), fo.FC(300, 5)), np.ones((70, 40), np.float32)
    step = fo.train_step(lambda x, y: fo.functional.cross_entropy(model(x), y), fo.Adam(model.parameters()))
    step(x, np.arange(70) % 5)
    before = {key: array.copy() for key, array in model.state_dict().items()}
    for _ in range(20):
        with pytest.raises(ValueError, match="label"):
            step(x, np.arange(70) % 6)
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize("kind", [fo.LSTM, fo.GRU])
@pytest.mark.parametrize(("samples", "hidden", "batch_first"), [(1, 128, False), (3, 203, True), (9, 70, False)])
def test_threads_share_the_units_of_a_few_sequences(isa, dtype, eager_teams, kind, samples, hidden, batch_first):
    x = np.random.default_rng(0).normal(size=(samples, 4, 6) if batch_first else (4, samples, 6))

    def compute():
        layer = kind(6, hidden, bidirectional=True, batch_first=batch_first, dtype=dtype)

        def formula(x, start):
            y, last = layer(x, (start, start) if kind is fo.LSTM else start)
            return y * last[-1].sum()

        model = Formula(formula, dtype, layer=layer)
        y = model(x, np.full((2, samples, hidden), 0.1))
        served = fo.freeze(layer)(x)[0]
        return dict(enumerate([y, served, *model.backward(y), *(p.grad for p in layer.parameters())]))

    tasks = on_each_team(compute, (1, 2, 3, 24))
    assert tasks["recurrence"] > samples < tasks["recurrence_grad"]


@pytest.mark.parametrize(("tables", "rows", "count"), [(1, 1000, 700), (1, 7, 90), (3, 50, 300), (40, 9, 30)])
def test_each_task_of_a_scatter_reads_only_its_own_indices(isa, dtype, eager_teams, rng, tables, rows, count):
    x, indices = np.zeros((tables, rows, 19)), rng.integers(-rows, rows, count)
    dy = rng.normal(size=(tables, count, 19)).astype(dtype)

    def compute():
        model = Formula(lambda x, indices: x[:, indices], dtype)
        model(x, indices)
        return {"dx": model.backward(dy)[0]}

    assert ("sort_by_block" in on_each_team(compute)) == (tables < 32)  # two tasks to a table just scan
    np.add.at(x, (slice(None), indices), dy)
    np.testing.assert_allclose(compute()["dx"], x, atol=100 * np.finfo(dtype).eps)


def test_the_team_grows_with_the_work():
    fo.set_num_threads(48)
    teams = []
    for rows in 1, 16, 64, 4096:
        predict = fo.freeze(fo.FC(128, 128))
        predict(np.ones((rows, 128), np.float32))
        teams.append(predict._last_stage.program.threads)
    assert teams == sorted(teams) and teams[0] == 1 < teams[2] < teams[3] == 48


@pytest.mark.skipif(sys.platform == "darwin", reason="needs a count of the threads")
def test_a_thread_that_ends_takes_its_helpers_with_it():
    run_python("""
        import time, numpy as np, fastops as fo
        from concurrent.futures import ThreadPoolExecutor
        from helpers import count_threads
        x = np.ones((200, 200), np.float32)
        fo.set_num_threads(3)
        def serve():
            with ThreadPoolExecutor(4) as pool:
                assert set(pool.map(lambda _: fo.fc(x, x)[0, 0], range(8))) == {200}
        serve()
        before = count_threads()
        for _ in range(60):
            serve()
        time.sleep(0.5)
        assert count_threads() <= before + 8  # LLVM's OpenMP keeps them for later callers
    """)


@on_linux
def test_threads_are_let_go_only_after_many_small_runs():
    run_python("""
        import time, numpy as np, fastops as fo
        from helpers import count_threads
        large, small, idle = np.ones((900, 900)), np.ones((24, 96)), count_threads()
        def helpers():
            time.sleep(0.1)
            return count_threads() - idle
        fo.set_num_threads(12)
        fo.fc(large, large)
        assert helpers() == 11
        fo.fc(small, large[:96, :96])
        assert helpers() == 11
        for _ in range(1000):
            fo.fc(small, large[:96, :96])
            time.sleep(0.0003)
        assert helpers() == 11 if "/libomp" in open("/proc/self/maps").read() else helpers() < 11  # LLVM's ends none
    """)


@on_linux
def test_64_threads_on_one_core_complete():
    run_python(f"""
        import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        import numpy as np, fastops as fo
        fo.set_num_threads(64)
        x = np.ones((300, 300))
        assert all((fo.fc(x, x) == 300).all() for _ in range(200))
    """)
