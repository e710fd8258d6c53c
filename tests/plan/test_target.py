"""The machine's caches steer the blocks, and never the bits."""

from pathlib import Path

import numpy as np
from convolution_cases import random_problem, step_gradients
from helpers import Formula, assert_same_state, channels_last, on_linux

import fastops as fo
from fastops._core import native
from fastops._plan import target
from fastops._plan.target import KB, MB
from fastops._support.system import Cache


def test_a_thread_gets_its_share_of_each_data_cache():
    caches = {1: Cache(48 * KB, 2), 2: Cache(2 * MB, 2), 3: Cache(99 * MB, 8)}
    assert target.caches_per_thread(caches, True) == (24 * KB, MB)
    assert target.caches_per_thread(caches, False) == (48 * KB, 2 * MB)


def test_cores_that_share_a_cache_divide_it():
    assert target.caches_per_thread({1: Cache(32 * KB, 1), 2: Cache(2 * MB, 4)}, False) == (32 * KB, 512 * KB)


def test_caches_that_are_unknown_or_absurd():
    assert target.caches_per_thread({}, False) == (32 * KB, 512 * KB)
    assert target.caches_per_thread({1: Cache(0, 0), 2: Cache(64 * MB, 1)}, False) == (32 * KB, 2 * MB)


@on_linux
def test_only_the_older_intel_cores_count_as_early():
    words = Path("/proc/cpuinfo").read_text().split()
    assert native.is_early_intel() == ("GenuineIntel" in words and "gfni" not in words)


def results_and_tasks(rng):
    def both_ways(layer, *shape):
        y = layer(channels_last(rng.normal(size=shape).astype(np.float32)))
        return [y, layer.backward(y), *(p.grad for p in layer.parameters())]

    with fo.profile() as report:
        results = [
            *both_ways(fo.FC(800, 130), 300, 800),
            *both_ways(fo.FC(700, 500), 3, 700),
            *both_ways(fo.Conv2d(96, 200, 3, 2, 2, 2), 3, 96, 9, 9),
            *both_ways(fo.Conv2d(40, 120, 5, 1, 2, groups=40), 3, 40, 19, 19),
            *both_ways(fo.Conv2d(3, 24, 7, 2, 3), 5, 3, 40, 40),
            *both_ways(fo.Softmax(0), 300, 2000),
            *both_ways(Formula(lambda x: np.tanh(x) * x.max(0) + x.sum(1, keepdims=True), np.float32), 300, 700),
            *step_gradients(*random_problem(rng, np.float32, 9, 80, 96, 13, 12, (1, 1)))[0],
        ]
    assert "winograd_filter_grad" in str(report)
    return dict(enumerate(results)), [timing.primitive.tasks for timing in report.timings]


def test_the_bits_follow_neither_the_caches_nor_the_threads(isa, monkeypatch):
    runs = []
    machines = (2, 16 * KB, 256 * KB), (2, 64 * KB, 2 * MB), (7, 32 * KB, 512 * KB, True), (1, 48 * KB, MB)
    for threads, *caches in machines:
        monkeypatch.setattr(target, "current", lambda _, caches=caches: target.Target(*caches))
        fo.set_num_threads(threads)
        fo.seed(0)
        runs.append(results_and_tasks(np.random.default_rng(0)))
        assert_same_state(runs[-1][0], runs[0][0])
    assert runs[0][1] != runs[1][1]
