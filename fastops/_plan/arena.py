"""Places temporaries in an arena, reusing the memory of those that are no longer needed."""

from collections.abc import Iterable
from heapq import heappop, heappush
from math import inf
from typing import Any

from fastops._core import native
from fastops._plan.buffer import Storage
from fastops._support.symbolic import Size, Symbols, example, is_symbolic, round_up

LINE = 64


class _AtRunTime:
    """Stands in for native.Arena, whose work the program then does for its own sizes."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols, self._last = symbols, list[Size]()

    def place(self, nbytes: int) -> Any:
        return self._step("place", nbytes)

    def vacate(self, offset: int, nbytes: int) -> None:
        self._step("vacate", offset, nbytes)

    def size(self) -> Any:
        return self._step("arena_size", 0)

    def _step(self, name: str, *operands: Any) -> Size:
        """Each has the one before as a last operand, which keeps them in order."""
        self._last = [Size(self._symbols, name, (*operands, *self._last), 0, (0, inf))]
        return self._last[0]


def place(lifetimes: dict[Storage, tuple[int, int]], slot: int, symbols: Symbols | None = None) -> int:
    """Gives each storage an offset that no other uses between its first and last step. Returns the arena's size."""
    arena = (
        _AtRunTime(symbols)
        if symbols and is_symbolic(*(storage.nbytes for storage in lifetimes))
        else native.Arena(len(lifetimes))
    )
    live: list[tuple[int, int, Storage]] = []  # a heap, by last step
    in_order = sorted(lifetimes.items(), key=lambda item: (item[1][0], -example(item[0].nbytes)))
    for number, (storage, (first, last)) in enumerate(in_order):
        while live and live[0][0] < first:
            dead = heappop(live)[2]
            arena.vacate(dead.offset, dead.nbytes)
        storage.slot, storage.offset = slot, arena.place(storage.nbytes)
        heappush(live, (last, number, storage))
    return arena.size()


def stack(storages: Iterable[Storage], slot: int) -> int:
    """As `place`, for storages that all stay. The offsets are plain formulas, so a backward can calculate them too."""
    size = 0
    for storage in storages:
        storage.slot, storage.offset = slot, size
        size += round_up(storage.nbytes, LINE) | LINE  # as `room_for` in fastops/kernels/host/sizes.c
    return size
