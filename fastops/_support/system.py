"""All that the Python code needs of Linux, macOS or Windows. kernels/host/system.c is the same for C."""

import ctypes
import errno
import os
import signal
import stat
import struct
import sys
import time
from _thread import LockType
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from math import ceil
from pathlib import Path
from typing import NamedTuple, TypeVar

from fastops._core import native

T = TypeVar("T")
FULL_SPEED, EFFICIENCY_SPEED = 1024, 410  # as Linux counts capacity; Intel's small cores have vectors half as wide
PATIENCE = 2  # seconds that a FIFO's reader may take to arrive, or on Windows a file's to leave
IS_WINDOWS, IS_MACOS = sys.platform == "win32", sys.platform == "darwin"
RENAMES_LINKS = not IS_WINDOWS  # there, making one needs a privilege, and one to a folder cannot be replaced


# Cores and caches.


class Cache(NamedTuple):
    nbytes: int
    sharers: int  # hardware threads


class Topology(NamedTuple):
    """Both are empty where the system does not say."""

    cpus: dict[int, tuple[int, int]]  # each one's core, as its lowest CPU, and its speed
    caches: dict[int, Cache]  # those for data that a fast core has, by their level


def topology() -> Topology:
    if sys.platform == "win32":
        return windows_topology(_processor_records())
    return macos_topology(native.sysctl) if IS_MACOS else linux_topology(Path("/sys/devices"))


def linux_topology(devices: Path) -> Topology:
    folder, small = devices / "system/cpu", _numbers(devices / "cpu_atom/cpus")
    cpus: dict[int, tuple[int, int]] = {}
    has_siblings = _text(folder / "smt/active").strip() == "1"
    for cpu in _numbers(folder / "online"):
        if cpu not in cpus:
            siblings = has_siblings and _numbers(f"{folder}/cpu{cpu}/topology/thread_siblings_list")
            capacity = [EFFICIENCY_SPEED] if cpu in small else _numbers(f"{folder}/cpu{cpu}/cpu_capacity")
            cpus.update(dict.fromkeys(siblings or [cpu], (cpu, min([*capacity, FULL_SPEED]))))
    caches, fastest = {}, max(cpus, key=lambda cpu: cpus[cpu][1], default=0)
    for index in (f"{folder}/cpu{fastest}/cache/index{number}" for number in range(4)):
        kind, level, size, mask = (_text(f"{index}/{name}") for name in ("type", "level", "size", "shared_cpu_map"))
        with suppress(ValueError):
            if kind.strip() != "Instruction":
                caches[int(level)] = Cache(int(size.rstrip("K\n")) << 10, int(mask.replace(",", ""), 16).bit_count())
    return Topology(cpus, caches)


def macos_topology(sysctl: Callable[[str], int]) -> Topology:
    """Only the performance cores count: every further CPU passes for a sibling of the first. macOS has no masks."""
    level = "hw.perflevel0" if sysctl("hw.perflevel0.physicalcpu") else "hw"  # it has levels from version 12
    cores = max(sysctl(f"{level}.physicalcpu"), 1)
    siblings = max(sysctl(f"{level}.logicalcpu") // cores, 1)
    caches = {
        1: Cache(sysctl(f"{level}.l1dcachesize"), siblings),
        2: Cache(sysctl(f"{level}.l2cachesize"), sysctl(f"{level}.cpusperl2") or siblings),
    }
    return Topology({cpu: (cpu if cpu < cores else 0, FULL_SPEED) for cpu in range(sysctl("hw.logicalcpu"))}, caches)


def windows_topology(records: bytes) -> Topology:
    """From SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records. An affinity mask holds one group of up to 64 CPUs."""
    core_record, cache_record, instruction_cache = 0, 2, 1
    classes: dict[int, int] = {}  # of each core, by its mask; a higher one is faster
    found: list[tuple[int, int, int]] = []
    while records:
        kind, length = struct.unpack_from("<II", records)
        if kind == core_record:
            efficiency_class, mask, group = struct.unpack_from("<9xB22xQH", records)
            if group == 0:
                classes[mask] = efficiency_class
        elif kind == cache_record:
            level, nbytes, holds, mask, group = struct.unpack_from("<8xB3xII20xQH", records)
            if group == 0 and holds != instruction_cache:
                found.append((level, nbytes, mask))
        records = records[length:]
    cpus, fastest = {}, max(classes, key=classes.__getitem__, default=0)
    for mask, efficiency_class in classes.items():
        siblings = [cpu for cpu in range(64) if mask >> cpu & 1]
        speed = FULL_SPEED if efficiency_class == classes[fastest] else EFFICIENCY_SPEED
        cpus.update({cpu: (siblings[0], speed) for cpu in siblings})
    return Topology(cpus, {level: Cache(nbytes, mask.bit_count()) for level, nbytes, mask in found if mask & fastest})


def cpus_of(pid: int) -> set[int]:
    """A process's affinity mask, or with 0 our own; all CPUs where the system does not say."""
    if sys.platform == "linux":
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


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


def _numbers(path: Path | str) -> list[int]:
    """Those of a list such as "0-3,8"."""
    ranges = [part.split("-") for part in _text(path).strip().split(",") if part]
    return [number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)]


# Files and processes.


def take_lease(file: FileIO) -> bool:
    """Makes writers wait in `open`. Linux allows it to a local file's owner, while nobody is writing."""
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # news of a writer; the usual signal ends the process
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            return True
    return False


def end_lease(file: FileIO) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


# Both branches define the same names.
if sys.platform != "win32":
    import fcntl

    def hold_across_fork(lock: LockType) -> None:
        """So that no child inherits it locked."""
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def handle_of(file: FileIO) -> int:
        """What `native.read` takes."""
        return file.fileno()

    def once_free(action: Callable[[], T]) -> T:
        """Opens or renames a file, which on Windows another program may hold for a moment."""
        return action()

    def copy_permissions(source: str, target: str) -> None:
        os.chmod(target, stat.S_IMODE(os.stat(source).st_mode))

    def allow_deleting(path: Path) -> None:
        """Windows does not delete a file that is read-only."""

    def open_stream(path: str, is_fifo: bool) -> int:
        """A descriptor for writing to a FIFO or a character device."""
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)  # else it would wait for ever
            except OSError as error:
                if error.errno != errno.ENXIO or not is_fifo:
                    raise
                if time.monotonic() > deadline:
                    raise OSError(errno.ENXIO, "Nothing reads from this FIFO") from None
                time.sleep(0.01)
            else:
                os.set_blocking(descriptor, True)
                return descriptor

    @contextmanager
    def alone_in(folder: Path) -> Iterator[None]:
        """Other processes wait, such as the ranks of one job."""
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

else:
    import msvcrt

    ALL_RELATIONS, ACCESS_LIST = 0xFFFF, 4

    def _processor_records() -> bytes:
        ask, size = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_uint32()
        ask(ALL_RELATIONS, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        return records.raw if ask(ALL_RELATIONS, records, ctypes.byref(size)) else b""

    def hold_across_fork(lock: LockType) -> None:
        pass

    def handle_of(file: FileIO) -> int:
        return msvcrt.get_osfhandle(file.fileno())

    def once_free(action: Callable[[], T]) -> T:
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return action()
            except PermissionError as error:  # any reader causes it, a virus scanner too
                if time.monotonic() > deadline:
                    reason = "Access is denied, or another program has the file open"
                    raise PermissionError(errno.EACCES, reason, error.filename) from None
                time.sleep(0.01)

    def copy_permissions(source: str, target: str) -> None:
        """Where the file system has no access lists, there is nothing to copy."""
        security, size = ctypes.WinDLL("advapi32"), ctypes.c_uint32()
        security.GetFileSecurityW(source, ACCESS_LIST, None, 0, ctypes.byref(size))
        descriptor = ctypes.create_string_buffer(size.value)
        if security.GetFileSecurityW(source, ACCESS_LIST, descriptor, size, ctypes.byref(size)):
            security.SetFileSecurityW(target, ACCESS_LIST, descriptor)

    def allow_deleting(path: Path) -> None:
        if not path.is_symlink():
            path.chmod(stat.S_IREAD | stat.S_IWRITE)

    def open_stream(path: str, is_fifo: bool) -> int:
        return os.open(path, os.O_WRONLY | os.O_BINARY)

    @contextmanager
    def alone_in(folder: Path) -> Iterator[None]:
        """A file cannot be deleted while it is open, so one that can has no owner."""
        lock = folder / ".fastops-lock"
        while True:
            with suppress(PermissionError):
                lock.unlink(missing_ok=True)
            try:
                held = once_free(lambda: lock.open("xb"))
                break
            except FileExistsError:
                time.sleep(0.01)
        try:
            yield
        finally:
            held.close()
            with suppress(OSError):  # the next owner has it
                lock.unlink()
