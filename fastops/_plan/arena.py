"""Places temporaries in an arena, reusing the memory of those that are no longer needed."""

from fastops._plan.buffer import Storage, round_up

LINE = 64


def place(lifetimes: dict[Storage, tuple[int, int]], slot: int) -> int:
    """Gives each storage an offset that no other uses between its first and last step. Returns the arena's size."""
    live: list[tuple[int, int, int]] = []  # (start, end, last step), by start
    size = 0
    for storage, (first, last) in sorted(lifetimes.items(), key=lambda item: (item[1][0], -item[0].nbytes)):
        live = [block for block in live if block[2] >= first]
        # An odd number of lines, so that equal arrays do not all fall into the same cache sets.
        nbytes, start = round_up(storage.nbytes, LINE) | LINE, 0
        for block_start, block_end, _ in live:
            if block_start - start >= nbytes:
                break
            start = block_end
        storage.slot, storage.offset = slot, start
        live = sorted([*live, (start, start + nbytes, last)])
        size = max(size, start + nbytes)
    return size
