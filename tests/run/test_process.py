"""fastops as a guest in a process."""

import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import (
    ROOT,
    SANITIZED,
    assert_same_state,
    batches,
    needs,
    on_linux,
    on_posix,
    run_python,
    small_cnn,
    threaded,
    train,
)

import fastops as fo
from fastops import inference
from fastops._core import native
from fastops._support import machine, system

NO_LIMIT = {"OMP_NUM_THREADS": None}


def on_each_thread_count(compute):
    results = []
    for threads in 1, 2, 3, 7:
        fo.set_num_threads(threads)
        fo.seed(0)
        results.append(compute())
    for other in results[1:]:
        assert_same_state(other, results[0])


def test_training_gives_the_same_bits_on_any_thread_count(isa, dtype):
    def compute():
        model, data = small_cnn(dtype, width=40), batches(2, rows=37)
        losses = train(model, fo.Adam(model.parameters()), data)
        norm = fo.clip_grad_norm(model.parameters(), 1)
        return {**model.state_dict(), "numbers": np.array([*losses, norm]), "served": fo.freeze(model)(data[0][0])}

    on_each_thread_count(compute)


def test_functions_give_the_same_bits_on_any_thread_count(isa, dtype, rng):
    for m, k, n in (1, 3000, 333), (9, 700, 1000), (333, 257, 190), (30000, 7, 5), (64, 5000, 20), (200, 30, 77):
        x, w, dy = (rng.normal(size=shape).astype(dtype) for shape in [(m, k), (n, k), (m, n)])

        def compute(x=x, w=w, dy=dy):
            y, maps = fo.fc(x, w, w[:, 0], activation="softplus"), w[None, :64, None]
            losses = fo.mse_loss(y, dy), fo.kd_loss(y, dy), fo.cross_entropy(y, dy.argmax(1)), fo.bce_with_logits(y, dy)
            results = [y, *fo.fc_grad(dy, x, w, activation="softplus", y=y), fo.fsp(maps, maps), fo.softplus(x, 2)]
            return dict(
                enumerate(
                    [*results, fo.fc(x, w.T.copy(), weight_format="io"), *(part for loss in losses for part in loss)]
                )
            )

        on_each_thread_count(compute)


def test_a_batch_that_is_served_in_parts_gives_the_same_bits_on_any_thread_count(rng, monkeypatch):
    monkeypatch.setattr(inference, "LARGEST_VALUE", 100_000)
    predict, x = fo.freeze(small_cnn(width=32)), rng.normal(size=(41, 3, 12, 12))
    on_each_thread_count(lambda: {"y": predict(x)})


def test_separate_models_and_functions_from_many_threads():
    models = [small_cnn() for _ in range(4)]
    twins = [small_cnn() for _ in models]
    for model, twin in zip(models, twins):
        twin.load_state_dict(model.state_dict())
        twin["head.1"].p = model["head.1"].p = 0

    def job(model):
        return train(model, fo.Adam(model.parameters()), batches(10, rows=32))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, models)) == list(map(job, twins))


@pytest.mark.parametrize(
    "second_call", [lambda m, x: m(x), lambda m, x: m[0](x), lambda m, x: m[1](x), lambda m, x: m.backward(x)]
)
def test_two_calls_at_once_on_one_layer_raise(second_call):
    inside, release, x = threading.Event(), threading.Event(), np.ones((2, 2))

    class Waiting(fo.Layer):
        def forward(self, x):
            inside.set()
            release.wait(30)
            return x

    model = fo.Sequential(fo.ReLU(), Waiting())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(model, x)
        assert inside.wait(30)
        try:
            with pytest.raises(RuntimeError, match="two calls at once"):
                second_call(model, x)
        finally:
            release.set()
        assert np.array_equal(first.result(), x)


@on_posix
def test_children_forked_after_parallel_work_compute_correctly():
    run_python("""
        import multiprocessing, os, threading, numpy as np, fastops as fo
        fo.set_num_threads(3)
        x = np.random.default_rng(0).normal(size=(300, 300))
        model = fo.FC(300, 300)

        def compute(_=None):
            return float(fo.fc(x, x).sum() + model(x).sum())

        if __name__ == "__main__":
            expected = compute()
            for method in "fork", "forkserver":
                with multiprocessing.get_context(method).Pool(2) as pool:
                    assert np.array_equal(pool.apply(fo.freeze(model), [x]), fo.freeze(model)(x))
                    assert method != "fork" or pool.map(compute, range(4)) == [expected] * 4
                assert compute() == expected

            stop = threading.Event()
            busy = threading.Thread(target=lambda: [compute() for _ in iter(stop.is_set, True)])
            busy.start()  # so that the forks below come while another thread is inside the model
            for _ in range(10):
                if not (child := os.fork()):
                    os._exit(compute() != expected)
                assert os.waitpid(child, 0)[1] == 0
            stop.set()
    """)


@pytest.mark.skipif(SANITIZED, reason="these libraries' runtimes do not load under AddressSanitizer")
@pytest.mark.parametrize(
    "order", ["fastops, torch, sklearn.cluster", "torch, sklearn.cluster, fastops", "sklearn.cluster, fastops, torch"]
)
def test_import_order(order):
    needs("torch", in_this_process=False), needs("sklearn", in_this_process=False)
    run_python(f"""
        import os, numpy as np
        import {order}
        x = np.random.default_rng(0).normal(size=(300, 300))
        for _ in range(3):
            np.testing.assert_allclose(fastops.fc(x, x), torch.tensor(x) @ torch.tensor(x).T, atol=1e-10)
            sklearn.cluster.KMeans(2, n_init=1).fit(x)
        if os.name == "posix":
            if not (child := os.fork()):
                os._exit(not np.allclose(fastops.fc(x, x)[0, 0], (x[0] ** 2).sum()))
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_import_is_light_and_leaves_no_trace():
    run_python("""
        import os, sys, numpy
        environment, before = dict(os.environ), set(sys.modules)
        import fastops
        assert dict(os.environ) == environment and sys.float_info.min / 2 > 0
        added = {name.split(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names)
        expected = {"fastops", "numpy", "threadpoolctl"} if os.name == "nt" else {"fastops", "numpy"}
        assert not {name for name in added if "cython" not in name} - expected, added
    """)


def test_every_name_is_there_though_imported_late():
    run_python("""
        import sys, fastops as fo
        assert set(fo.__all__) <= set(dir(fo)) and "fastops.optimizers" not in sys.modules
        assert not hasattr(fo, "nothing")
        from fastops import *
        assert set(fo.__all__) <= set(globals())
    """)


def threads_reported(before_import="", after_import="", **env):
    code = f"import os\n{before_import}\nimport fastops as fo\n{after_import}\nprint(fo.get_num_threads())"
    return int(run_python(code, env={**NO_LIMIT, **env}).stdout)


@threaded
@on_linux
def test_default_threads_follow_affinity_and_environment():
    pin = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    cores = native.count_cores(os.sched_getaffinity(0))
    assert threads_reported() == min(cores, system.quota_cores() or cores)
    assert threads_reported(pin) == threads_reported("", f"fo.get_num_threads(); {pin}") == 1
    assert threads_reported(OMP_NUM_THREADS="1") == 1
    assert threads_reported(OMP_NUM_THREADS="5,2") == 5
    assert threads_reported("", "fo.set_num_threads(3)", OMP_NUM_THREADS="1") == 3


@threaded
@on_linux
def test_threadpoolctl_limits_the_threads_that_really_run():
    needs("threadpoolctl")
    run_python("""
        import numpy as np, fastops as fo
        from threadpoolctl import threadpool_limits
        from helpers import count_threads
        x, running = np.ones((500, 500)), count_threads()
        fo.set_num_threads(4)
        with threadpool_limits(1, "openmp"):
            fo.fc(x, x)
            assert fo.get_num_threads() == 1 and count_threads() == running
        fo.fc(x, x)
        assert fo.get_num_threads() == 4 and count_threads() == running + 3
    """, env=NO_LIMIT)  # fmt: skip


@threaded
def test_threadpoolctl_limits_the_default_team():
    needs("threadpoolctl")
    run_python("""
        import fastops as fo, threadpoolctl
        before = fo.get_num_threads()
        with threadpoolctl.threadpool_limits(1, "openmp"):
            assert fo.get_num_threads() == 1
        assert fo.get_num_threads() == before
    """, env=NO_LIMIT)  # fmt: skip


def test_a_process_that_is_spawned_serves_a_model():
    run_python("""
        import multiprocessing, numpy as np, fastops as fo
        if __name__ == "__main__":
            predict, x = fo.freeze(fo.FC(300, 300)), np.random.default_rng(0).normal(size=(300, 300))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert np.array_equal(pool.apply(predict, [x]), predict(x))
    """)


@threaded
@on_posix
@pytest.mark.parametrize("variable", [None, "1"])
def test_a_limit_that_equals_openmps_own_is_followed(variable):
    needs("threadpoolctl")
    run_python("""
        import fastops as fo
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_info, threadpool_limits
        (own,) = [pool["num_threads"] for pool in threadpool_info() if pool["internal_api"] == "openmp"]
        fo.set_num_threads(own + 6)
        assert [pool["num_threads"] for pool in threadpool_info() if pool["internal_api"] == "openmp"] == [own]

        def limited():
            for limit in 1, own, own + 1, own + 9:
                with threadpool_limits(limit):
                    assert fo.get_num_threads() == min(limit, own + 6)
                assert fo.get_num_threads() == own + 6

        limited()
        ThreadPoolExecutor(1).submit(limited).result()
    """, env={"OMP_NUM_THREADS": variable})  # fmt: skip


@threaded
@pytest.mark.parametrize(
    ("code", "variable", "source"),
    [("", None, "the (cores that|cgroup's)"), ("", "3", "OMP_NUM_THREADS$"), ("fo.set_num_threads(3)", "1", "set_num"),
     ("fo.set_num_threads(3); __import__('threadpoolctl').threadpool_limits(1)", None, "this thread's limit.*else 3")],
)  # fmt: skip
def test_show_config_says_where_the_thread_count_came_from(code, variable, source):
    needs("threadpoolctl")
    output = run_python(f"import fastops as fo\n{code}\nfo.show_config()", env={"OMP_NUM_THREADS": variable}).stdout
    assert re.search(f"thread count from: {source}", output)


@threaded
@on_linux
def test_bound_threads_do_not_hide_the_other_cores():
    code = "from fastops._support import machine; print(sorted(machine.usable_cpus()))"
    assert run_python(code, env={"OMP_PROC_BIND": "true"}).stdout.strip() == str(sorted(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    ("known", "ranks", "quota", "threads"),
    [([range(16)] * 2, 2, 0, 8), ([range(16)] * 2, 4, 0, 4), ([range(16)], 4, 0, 4), ([range(16)] * 2, 4, 8, 2),
     ([range(4), range(4, 8)], 4, 0, 4), ([range(12), range(12, 16)], 2, 0, 12), ([range(16)] * 20, 20, 0, 1)],
)  # fmt: skip
def test_a_ranks_share_of_sixteen_cores(known, ranks, quota, threads):
    assert machine.share(set(known[0]), list(map(set, known)), ranks, set(range(16)), quota) == threads


def test_overlapping_profiles_each_end_with_their_block():
    def calls(report):
        return sum(timing.calls for timing in report.timings)

    x, blocks = np.ones(4), [fo.profile(), fo.profile()]
    with ThreadPoolExecutor(1) as pool:
        first = blocks[0].__enter__()
        fo.softplus(x)
        second = pool.submit(blocks[1].__enter__).result()
        fo.softplus(x)
        blocks[0].__exit__(None, None, None)
        fo.softplus(x), fo.softplus(x)
        pool.submit(blocks[1].__exit__, None, None, None).result()
    fo.softplus(x)
    assert (calls(first), calls(second)) == (2, 3) and not native.observers


@threaded
def test_a_smaller_team_than_planned_completes():
    code = (
        "import numpy as np, fastops as fo; fo.set_num_threads(7); assert (fo.fc(*np.ones((2, 400, 400))) == 400).all()"
    )
    run_python(code, env={"OMP_THREAD_LIMIT": "2"})


@on_linux
def test_a_quota_of_one_core_gives_one_thread_by_default():
    fake = (
        "import pathlib; real = pathlib.Path.read_bytes\n"
        "pathlib.Path.read_bytes = lambda p: b'100000 100000' if str(p) == '/sys/fs/cgroup/cpu.max' else real(p)"
    )
    assert threads_reported(fake) == 1


def test_instruction_set_from_the_environment():
    assert (
        "chosen: generic" in run_python("import fastops; fastops.show_config()", env={"FASTOPS_ISA": "generic"}).stdout
    )
    assert "FASTOPS_ISA must be one of" in run_python("import fastops", env={"FASTOPS_ISA": "mmx"}, check=False).stderr


def test_an_uncompiled_folder_explains_itself(tmp_path):
    shutil.copytree(ROOT / "fastops", tmp_path / "fastops", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    code = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]; import fastops"
    assert "no compiled kernels" in run_python(code, env={"PYTHONPATH": str(tmp_path)}, check=False).stderr


@on_linux
@pytest.mark.skipif(SANITIZED, reason="AddressSanitizer reserves terabytes of address space")
def test_a_failed_allocation_leaves_the_model_usable():
    run_python("""
        import resource, numpy as np, pytest, fastops as fo
        from helpers import small_cnn, batches
        model, ((x, _),) = small_cnn(dropout=0), batches(1)
        expected, predict = model.backward(model(x)), fo.freeze(model)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        many, column = np.broadcast_to(np.float32(1), (10**6, 3, 12, 12)), np.ones((10**6, 1))
        for call in lambda: model(many), lambda: fo.fc(column, column), lambda: fo.FC(10**6, 10**6):
            with pytest.raises(MemoryError):
                call()
        assert np.array_equal(model.backward(model(x)), expected) and model.bs == 8
    """)


def test_ctrl_c_leaves_the_model_usable():
    run_python("""
        import copy, signal, threading, numpy as np, pytest, fastops as fo
        from helpers import small_cnn, batches, train
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model, data = small_cnn(), batches(2) + batches(12, rows=3)
        optimizer = fo.Adam(model.parameters())
        for delay in np.linspace(0.001, 0.02, 40):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
                while True:
                    train(model.eval().train(), optimizer, data)
            assert train(*copy.deepcopy((model, optimizer)), data[:2]) == train(model, optimizer, data[:2])
    """)
