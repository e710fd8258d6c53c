"""Places temporaries in an arena, reusing the memory of those that are no longer needed."""

from bisect import bisect_left
from heapq import heappop, heappush

from fastops._plan.buffer import Storage, round_up
from fastops._support.arrays import LARGEST_BYTES

LINE = 64


def place(lifetimes: dict[Storage, tuple[int, int]], slot: int) -> int:
    """Gives each storage an offset that no other uses between its first and last step. Returns the arena's size."""
    live: list[tuple[int, int, int]] = []  # a heap of (last step, start, end)
    gaps = [(0, LARGEST_BYTES**2)]  # (start, end), by start
    size = 0
    for storage, (first, last) in sorted(lifetimes.items(), key=lambda item: (item[1][0], -item[0].nbytes)):
        while live and live[0][0] < first:
            _release(gaps, *heappop(live)[1:])
        # An odd number of lines, so that equal arrays do not all fall into the same cache sets.
        nbytes = round_up(storage.nbytes, LINE) | LINE
        index = next(index for index, (start, end) in enumerate(gaps) if end - start >= nbytes)
        start, end = gaps[index]
        gaps[index : index + 1] = [(start + nbytes, end)] if start + nbytes < end else []
        storage.slot, storage.offset = slot, start
        heappush(live, (last, start, start + nbytes))
        size = max(size, start + nbytes)
    return size


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    index = bisect_left(gaps, (start, end))
    if gaps[index][0] == end:
        end = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        index -= 1
        start = gaps.pop(index)[0]
    gaps.insert(index, (start, end))
