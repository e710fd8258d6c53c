"""The machine's caches steer the blocks, and never the bits."""

import numpy as np
from convolution_cases import random_problem, step_gradients
from helpers import Formula, assert_same_state, channels_last

import fastops as fo
from fastops._plan import target
from fastops._plan.target import KB, MB


def describe_caches(folder, *caches):
    for index, facts in enumerate(caches):
        (folder / f"cache/index{index}").mkdir(parents=True)
        for name, fact in zip(["type", "level", "size", "shared_cpu_map"], facts):
            (folder / f"cache/index{index}" / name).write_text(f"{fact}\n")
    return folder


def test_a_thread_gets_its_share_of_each_data_cache(tmp_path):
    siblings = "00000001,00000001"
    caches = ("Data", 1, "48K", siblings), ("Instruction", 1, "128K", 1), ("Unified", 2, "2048K", siblings)
    describe_caches(tmp_path, *caches, ("Unified", 3, "99999K", "ff"))
    assert target.read_caches(True, tmp_path) == (24 * KB, MB)
    assert target.read_caches(False, tmp_path) == (48 * KB, 2 * MB)


def test_cores_that_share_a_cache_divide_it(tmp_path):
    describe_caches(tmp_path, ("Data", 1, "32K", "1"), ("Unified", 2, "2048K", "f"))
    assert target.read_caches(False, tmp_path) == (32 * KB, 512 * KB)


def test_caches_that_are_unknown_or_absurd(tmp_path):
    assert target.read_caches(False, tmp_path / "none") == (32 * KB, 512 * KB)
    caches = ("Data", 1), ("Unified", 2, "65536K", 1)
    assert target.read_caches(False, describe_caches(tmp_path, *caches)) == (32 * KB, 2 * MB)


def test_only_the_older_intel_cores_count_as_early(tmp_path):
    cpuinfo = tmp_path / "cpuinfo"
    assert not target.is_early_intel(cpuinfo)
    for vendor, flags, stall in (
        ("GenuineIntel", "", True),
        ("GenuineIntel", "gfni", False),
        ("AuthenticAMD", "", False),
    ):
        cpuinfo.write_text(f"vendor_id\t: {vendor}\nflags\t\t: avx2 {flags} fma\n")
        assert target.is_early_intel(cpuinfo) == stall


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
