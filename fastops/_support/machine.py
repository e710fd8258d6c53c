"""How much of the machine this process may use."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from pathlib import Path

from fastops._core import native

FULL_SPEED, EFFICIENCY_SPEED = 1024, 410  # as Linux counts capacity; Intel's small cores have vectors half as wide


def usable_cpus(pid: int = 0) -> set[int]:
    """A process's affinity mask. When OpenMP binds threads, our own mask shrinks to one of its places."""
    if pid == 0 and (bound := native.bound_cpus()):
        return bound
    return os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Lowers the thread count for this thread's calls."""
    before = native.team_limit()
    try:
        native.set_team_limit(threads)
        yield
    finally:
        native.set_team_limit(before)


def read_cpus(devices: Path = Path("/sys/devices")) -> dict[int, tuple[int, int]]:
    """Each CPU's core, as its lowest CPU, and its speed. It is empty where Linux does not say."""
    folder, small = devices / "system/cpu", _numbers(devices / "cpu_atom/cpus")
    cpus: dict[int, tuple[int, int]] = {}
    has_siblings = _text(folder / "smt/active").strip() == "1"
    for cpu in _numbers(folder / "online"):
        if cpu not in cpus:
            siblings = has_siblings and _numbers(f"{folder}/cpu{cpu}/topology/thread_siblings_list")
            capacity = [EFFICIENCY_SPEED] if cpu in small else _numbers(f"{folder}/cpu{cpu}/cpu_capacity")
            cpus.update(dict.fromkeys(siblings or [cpu], (cpu, min([*capacity, FULL_SPEED]))))
    return cpus


def _numbers(path: Path | str) -> list[int]:
    """Those of a list such as "0-3,8"."""
    ranges = [part.split("-") for part in _text(path).strip().split(",") if part]
    return [number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)]


def share(mine: set[int], known: Sequence[set[int]], ranks: int, launcher: set[int], quota: int) -> int:
    """The threads for one of a machine's `ranks`, of which only some masks, its own among them, are `known`."""
    threads = native.count_cores(mine) // sum(
        1 for theirs in known if theirs & mine
    )  # pinned ranks keep their own cores
    if ranks > len(known):  # the others are somewhere on the launcher's cores
        threads = min(threads, native.count_cores(launcher.union(*known)) // ranks)
    return max(1, min(threads, quota // ranks) if quota else threads)


def quota_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that the tightest CPU quota of this process's cgroups allows, rounded up; 0 without one."""
    folders = {root, root / "cpu", root / "cpu,cpuacct"}
    for line in _text(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:  # version 2
            folders.update(_levels(root, group))
        elif "cpu" in controllers.split(","):  # version 1 is mounted under its controllers' names, in either order
            for name in "cpu", "cpu,cpuacct", controllers:
                folders.update(_levels(root / name, group))
    quotas = []
    for folder in folders:
        old = f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
        for quota in _text(folder / "cpu.max").split(), old.split():
            if len(quota) == 2 and quota[0].isdigit():
                quotas.append(ceil(int(quota[0]) / int(quota[1])))
    return min(quotas, default=0)


def _levels(mount: Path, group: str) -> list[Path]:
    """The folders of a group and its parents. A container's mount begins at its own group, part way down the path."""
    names = [name for name in group.split("/") if name not in ("", os.pardir)]
    while names and not os.path.isdir(mount / names[0]):
        del names[0]
    return [mount.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def _text(path: Path | str) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""
