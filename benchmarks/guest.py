"""How fastops behaves beside other work and over a long life, and how it scales with threads."""

import dataclasses
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import cases
import numpy as np
from footprint import memory
from libraries import use_fastops
from report import duration, markdown
from worker import seconds_per_call

import fastops as fo


def _step(case: cases.Case) -> Callable[[], Any]:
    return next(getattr(use_fastops, case.kind)(case))[1]


def _mean_seconds(step: Callable[[], Any], span: float = 1.0) -> float:
    """The mean, not the median: the harm of a bad neighbour is in the rare long calls."""
    step()
    begin, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - begin) < span:
        step()
        calls += 1
    return spent / calls


def _on_threads(threads: int, measure: Callable[[], float]) -> float:
    before = fo.get_num_threads()
    fo.set_num_threads(threads)
    try:
        return measure()
    finally:
        fo.set_num_threads(before)


def scaling_table(threads: int) -> str:
    rows = []
    for suite, index in (
        ("fc", 4),
        ("fc", 8),
        ("softplus", 2),
        ("mlp", 0),
        ("mlp", 1),
        ("mlp", 2),
        ("cnn", 2),
        ("serve", 2),
    ):
        case = cases.SUITES[suite][index]
        timer = partial(seconds_per_call, _step(case), 0.2)
        one, many = np.median([[_on_threads(count, timer) for count in (1, threads)] for _ in range(5)], 0)
        rows.append([f"{case.table}: {case.name}", duration(one), duration(many), f"{one / many:.2f}"])
    return markdown("One thread against all", ["Case", "1 thread", f"{threads} threads", "Gain"], rows)


def _beside_a_busy_process(step: Callable[[], Any]) -> str:
    alone = _on_threads(1, lambda: _mean_seconds(step))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            time.sleep(0.2)
            return f"{_mean_seconds(step, 3) / alone:.2f}×"
        finally:
            busy.kill()


def _oversubscribed(step: Callable[[], Any]) -> str:
    times = [(_on_threads(64, partial(_mean_seconds, step, 2)), _mean_seconds(step, 2)) for _ in range(3)]
    return f"{np.median([crowded / usual for crowded, usual in times]):.2f}×"


def _alternating_with_numpy(step: Callable[[], Any]) -> str:
    matrix = np.ones((384, 384), np.float32)
    apart = _mean_seconds(step) + _mean_seconds(lambda: matrix @ matrix)
    together = _mean_seconds(lambda: (step(), matrix @ matrix), 3)
    time.sleep(0.5)  # until OpenBLAS's threads stop spinning
    return f"{together / apart:.2f}×"


def _idle(step: Callable[[], Any]) -> str:
    step()
    begin = time.process_time()
    time.sleep(1)
    return duration(time.process_time() - begin)


def _growth(action: Callable[[int], Any], count: int) -> str:
    """The first third warms the caches of plans and freed blocks."""
    for index in range(count):
        if index == count // 3:
            before = memory("VmRSS")
        action(index)
    return f"{memory('VmRSS') - before:+.1f} MB"


def _many_shapes() -> str:
    model = use_fastops.build(cases.resnet(1, (8, 16)), "float32")
    predict, optimizer, rng = fo.freeze(model), fo.Adam(model.parameters()), np.random.default_rng(0)

    def action(_: int) -> None:
        x = np.ones((rng.integers(2, 9), 1, *rng.integers(4, 40, 2)), np.float32)
        model.backward(fo.softplus(model(x) - predict(x)))
        optimizer.step()

    return _growth(action, 3000)


def _decay() -> str:
    parameter = fo.Parameter(np.ones(1 << 18, np.float32))
    optimizer, parameter.grad = fo.Adam([parameter]), parameter.data
    optimizer.step()
    parameter.grad = np.zeros(1 << 18)
    stretches = []
    for _ in range(15):
        begin = time.perf_counter()
        for _ in range(100):
            optimizer.step()
        stretches.append(time.perf_counter() - begin)
    return f"{np.mean(stretches[8:]) / np.mean(stretches[:7]):.2f}×"  # the moment turns subnormal near step 800


def _ten_times_the_batch(case: cases.Case) -> str:
    network, (batch, *sample) = case.sizes
    measured = []
    for rows in batch, 10 * batch:
        tracemalloc.start()  # it sees every arena, since they are NumPy arrays
        step = _step(dataclasses.replace(case, sizes=(network, (rows, *sample))))
        step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        measured.append((seconds_per_call(step, 1), peak))
    return "{:.1f}× the time, {:.1f}× the memory".format(*np.divide(measured[1], measured[0]))


def table() -> str:
    mlp = cases.SUITES["mlp"][1]
    step = _step(mlp)
    rows = [
        ["MLP step beside one busy process, against its one-thread time", _beside_a_busy_process(step)],
        ["MLP step on 64 threads, against one for each core", _oversubscribed(step)],
        ["ResNet-8 step, the same", _oversubscribed(_step(cases.SUITES["cnn"][1]))],
        ["MLP step and a 384³ NumPy matmul in turn, against the two alone", _alternating_with_numpy(step)],
        ["CPU time in the idle second after a step", _idle(step)],
        ["Memory over the last 2,000 of 3,000 random input shapes", _many_shapes()],
        ["Memory over the last 2,000 of 3,000 models made, trained and dropped", _growth(lambda _: _step(mlp)(), 3000)],
        ["Adam step once its moments have decayed, against before", _decay()],
        ["MLP step, batch 640 against 64", _ten_times_the_batch(mlp)],
        ["ResNet-8 step, batch 640 against 64", _ten_times_the_batch(cases.SUITES["cnn"][1])],
    ]
    return markdown("As a guest", ["Situation", "Measured"], rows, f"The MLP is {mlp.name}.")
