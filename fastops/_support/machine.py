"""How much of the machine this process may use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fastops._core import native
from fastops._support import system

TOPOLOGY = system.topology()


def usable_cpus() -> set[int]:
    """When OpenMP binds threads, the affinity mask shrinks to one of its places."""
    return native.bound_cpus() or native.affinity() or system.cpus_of(0)


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Lowers the thread count for this thread's calls."""
    before = native.team_limit()
    try:
        native.set_team_limit(threads)
        yield
    finally:
        native.set_team_limit(before)


def share(mine: set[int], known: Sequence[set[int]], ranks: int, launcher: set[int], quota: int) -> int:
    """The threads for one of a machine's `ranks`, of which only some masks, its own among them, are `known`."""
    sharers = sum(1 for theirs in known if theirs & mine)  # pinned ranks keep their own cores
    threads = native.count_cores(mine) // sharers
    if ranks > len(known):  # the others are somewhere on the launcher's cores
        threads = min(threads, native.count_cores(launcher.union(*known)) // ranks)
    return max(1, min(threads, quota // ranks) if quota else threads)
