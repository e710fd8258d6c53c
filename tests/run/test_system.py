"""What each system says of its cores and caches, on machines that are made up and on this one."""

import os
import struct

import pytest
from helpers import on_linux, run_python, write_files

from fastops._core import native
from fastops._plan.target import KB, MB, caches_per_thread
from fastops._support import machine, system
from fastops._support.system import Cache


def cores_of(topology, mask):
    def describe(cpus):
        for number in range(64):
            native.describe_cpu(number, *cpus.get(number, (0, 0)))

    try:
        describe(topology.cpus)
        return native.count_cores(set(mask))
    finally:
        describe(machine.TOPOLOGY.cpus)


def test_this_machine_is_described():
    assert machine.usable_cpus() <= set(machine.TOPOLOGY.cpus) and len(machine.TOPOLOGY.cpus) <= os.cpu_count()
    assert 1 <= native.count_cores(machine.usable_cpus()) <= len(machine.usable_cpus())


def siblings(cores):
    return {f"cpu{core + twin}/topology/thread_siblings_list": f"{core},{core + cores}" for core in range(cores)
            for twin in (0, cores)} | {"smt/active": 1, "online": f"0-{2 * cores - 1}"}  # fmt: skip


def hybrid(large, small):
    pairs = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}" for cpu in range(2 * large)}
    last = 2 * large + small - 1
    return pairs | {"smt/active": 1, "online": f"0-{last}", "../../cpu_atom/cpus": f"{2 * large}-{last}"}


def capacities(*each):
    return {f"cpu{cpu}/cpu_capacity": value for cpu, value in enumerate(each)} | {"online": f"0-{len(each) - 1}"}


@pytest.mark.parametrize(
    ("files", "mask", "cores"),
    [
        (siblings(8), range(16), 8), (siblings(8), range(8), 8), (siblings(8), [0, 8, 1], 2), (siblings(1), [0, 1], 1),
        (hybrid(8, 8), range(24), 8), (hybrid(2, 8), range(12), 10), (hybrid(8, 4), range(16, 20), 4),
        (capacities(400, 400, 400, 400, 1024, 1024, 1024, 1024), range(8), 4),
        (capacities(1024, 900, 900, 900, 300, 300), range(6), 4), ({}, range(5), 5),
    ],
)  # fmt: skip
def test_the_default_counts_neither_siblings_nor_a_few_slow_cores(tmp_path, files, mask, cores):
    write_files(tmp_path / "system/cpu", files)
    assert cores_of(system.linux_topology(tmp_path), mask) == cores


def test_linux_gives_the_data_caches_of_a_fast_core(tmp_path):
    pair = "00000001,00000001"
    described = {
        0: [("Data", 1, "16K", 1)],
        1: [("Data", 1, "48K", pair), ("Instruction", 1, "128K", 1), ("Unified", 2, "2048K", "f"), ("Unified", 3)],
    }
    files = {
        f"cpu{cpu}/cache/index{index}/{name}": fact
        for cpu, caches in described.items()
        for index, facts in enumerate(caches)
        for name, fact in zip(["type", "level", "size", "shared_cpu_map"], facts)
    }
    write_files(tmp_path / "system/cpu", files | capacities(400, 1024))
    assert system.linux_topology(tmp_path).caches == {1: Cache(48 * KB, 2), 2: Cache(2 * MB, 4)}


def performance_level(cores, l2_sharers):
    facts = dict(physicalcpu=cores, logicalcpu=cores, l1dcachesize=128 * KB, l2cachesize=12 * MB, cpusperl2=l2_sharers)
    return {f"hw.perflevel0.{name}": value for name, value in facts.items()} | {"hw.l2cachesize": 4 * MB}


@pytest.mark.parametrize(
    ("numbers", "cores", "caches"),
    [
        (performance_level(4, 4) | {"hw.logicalcpu": 8, "hw.physicalcpu": 8}, 4, (64 * KB, 2 * MB)),
        (performance_level(2, 8) | {"hw.logicalcpu": 12, "hw.physicalcpu": 12}, 2, (64 * KB, 1536 * KB)),
        ({"hw.physicalcpu": 6, "hw.logicalcpu": 12, "hw.l1dcachesize": 32 * KB, "hw.l2cachesize": 256 * KB},
         6, (32 * KB, 256 * KB)),
    ],
)  # fmt: skip
def test_macos_counts_only_performance_cores(numbers, cores, caches):
    topology = system.macos_topology(lambda name: numbers.get(name, 0))
    assert cores_of(topology, range(numbers["hw.logicalcpu"])) == cores
    assert caches_per_thread(topology.caches, False) == caches


def record(kind, fields, mask, group=0):
    body = fields + struct.pack("<QH6x", mask, group)
    return struct.pack("<II", kind, 8 + len(body)) + body


def core(efficiency_class, mask, group=0):
    return record(0, struct.pack("<BB20xH", 0, efficiency_class, 1), mask, group)


def cache(level, nbytes, holds, mask):
    return record(2, struct.pack("<BBHII18xH", level, 8, 64, nbytes, holds, 1), mask)


@pytest.mark.parametrize(("large", "small", "cores"), [(8, 8, 8), (2, 8, 10), (4, 0, 4)])
def test_windows_counts_cores_as_linux_does(large, small, cores):
    records = [core(0, 1 << 2 * large + number) for number in range(small)]
    records += [core(1, 3 << 2 * number) for number in range(large)]
    records += [core(1, 1, group=1), record(1, bytes(24), 0xFF)]
    records += [cache(1, 48 * KB, 2, 3), cache(1, 32 * KB, 1, 3), cache(2, 1280 * KB, 0, 3)]
    records += [cache(2, 2 * MB, 0, 15 << 2 * large)]
    topology = system.windows_topology(b"".join(records))
    assert cores_of(topology, range(2 * large + small)) == cores
    assert topology.caches == {1: Cache(48 * KB, 2), 2: Cache(1280 * KB, 2)}


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


@on_linux
@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"cpu.max": "100000 100000"}, 1),
        ("0::/a/b", {"cpu.max": "max 100000"}, 0),
        ("0::/a/b", {}, 0),
        ("0::/a/b", {"a/b/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"other/cpu.max": "100000 100000"}, 0),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "b/cpu.max": "100000 100000"}, 0),
        ("0::/my job:1", {"my job:1/cpu.max": "200000 100000"}, 2),
        ("0::/docker/id/job", {"cpu.max": "400000 100000", "job/cpu.max": "200000 100000"}, 2),
        ("0::/a/b", version_1("cpu", 200000), 2),
        ("0::/a/b", version_1("cpu", -1), 0),
        ("4:cpu,cpuacct:/a", version_1("cpu,cpuacct/a", 300000), 3),
        ("4:cpuacct,cpu:/a", version_1("cpu,cpuacct/a", 300000), 3),
        ("4:cpu,cpuacct:/docker/id", version_1("cpu,cpuacct", 300000), 3),
        ("4:cpu:/docker/id/job", version_1("cpu", 800000) | version_1("cpu/job", 100000), 1),
        ("5:cpuset:/b\n4:cpu:/a", version_1("cpu/a", -1) | version_1("cpu/b", 100000), 0),
    ],
)
def test_cgroup_quota(tmp_path, groups, files, cores):
    write_files(tmp_path, {"membership": groups, **files})
    assert system.quota_cores(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize("variable", [None, "1"])
def test_a_mac_without_libomp_says_that_it_has_one_thread(variable):
    code = """
        from fastops import runtime
        runtime.system.IS_MACOS, runtime.native.openmp_version = True, lambda: 0
        runtime._start()
    """
    assert ("brew install libomp" in run_python(code, env={"OMP_NUM_THREADS": variable}).stderr) == (not variable)
