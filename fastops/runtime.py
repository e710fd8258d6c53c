"""The instruction set and the threads."""

import os
import warnings
from math import ceil
from pathlib import Path

from fastops import _checks
from fastops._core import native
from fastops._version import __version__


def available_isas() -> list[str]:
    """The instruction sets that this build has and this machine runs, best first."""
    return [name for name, supported in native.built_isas() if supported]


def get_isa() -> str:
    """The instruction set that the kernels use."""
    return native.built_isas()[native.current_isa()][0]


def set_isa(name: str) -> None:
    """Switches the whole process to one of `available_isas()`."""
    with _checks.blaming("set_isa"):
        _checks.choice("name", name, tuple(available_isas()))
    native.choose_isa(native.built_isas().index((name, True)))


def get_num_threads() -> int:
    """The threads that a call from this thread may use."""
    return native.team_size()


def set_num_threads(n: int) -> None:
    """Sets the thread count for the whole process. It may exceed the cores, and it changes no result."""
    global _user_chose_threads
    with _checks.blaming("set_num_threads"):
        native.set_team_size(_checks.integer("n", n, 1, native.MAX_THREADS))
    _user_chose_threads = True


def show_config() -> None:
    """Prints the version, the instruction sets built and chosen, OpenMP and the thread count."""
    openmp = native.openmp_version()
    print(f"fastops {__version__}")
    print(f"instruction sets built: {', '.join(name for name, _ in native.built_isas())}")
    print(f"instruction sets available: {', '.join(available_isas())}")
    print(f"instruction set chosen: {get_isa()}")
    print(f"OpenMP: {openmp or 'not built in, so one thread'}")
    print(f"threads: {get_num_threads()}")


def _quota_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that the tightest CPU quota of this process's cgroups allows, rounded up; 0 without one."""

    def words(path: Path) -> list[str]:
        try:
            return os.fsdecode(path.read_bytes()).split()
        except OSError:
            return []

    quotas = []
    # A container may see its own group at the root, so every level is read. Version 1 mounts under cpu/.
    for group in {"/", *(line.split(":", 2)[-1] for line in words(membership))}:
        path = Path(group.lstrip("/"))
        for level in path, *path.parents:
            old = root / "cpu" / level
            for quota in (
                words(root / level / "cpu.max"),
                words(old / "cpu.cfs_quota_us") + words(old / "cpu.cfs_period_us"),
            ):
                if len(quota) == 2 and quota[0].isdigit():
                    quotas.append(ceil(int(quota[0]) / int(quota[1])))
    return min(quotas, default=0)


def _requested_threads() -> int:
    text = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if text.isdecimal() and int(text) > 0:
        return min(int(text), native.MAX_THREADS)
    if text:
        warnings.warn(f"fastops ignores OMP_NUM_THREADS={text!r}: expected a positive integer", stacklevel=2)
    return 0


def _start() -> bool:
    """Applies the environment, and returns whether that holds a thread count."""
    with _checks.blaming("fastops"):
        set_isa(
            _checks.choice("FASTOPS_ISA", os.environ.get("FASTOPS_ISA") or available_isas()[0], tuple(available_isas()))
        )
    requested = _requested_threads()
    native.init_team(requested, _quota_cores())
    return requested > 0


_user_chose_threads = _start()
