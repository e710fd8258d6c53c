"""Which primitives may run at once, and where temporaries lie."""

from itertools import combinations

import numpy as np
import pytest

import fastops as fo
from fastops._core import native
from fastops._plan import arena, moves
from fastops._plan.buffer import TRANSIENT, Storage
from fastops._plan.builder import Builder
from fastops._plan.program import _waves

FLOAT32 = np.dtype(np.float32)


def waves(*steps):
    """Each step is (what it reads, what it writes): arrays, buffers or None."""
    b = Builder()
    for step in steps:
        x, y = (b.fixed(memory) if isinstance(memory, np.ndarray) else memory for memory in step)
        b.emit("combine", FLOAT32, x=x, y=y)
    return _waves(b.calls)


def test_only_a_write_separates_waves():
    a, b, c, d = (Builder().temp((8,), FLOAT32) for _ in range(4))
    assert waves((a, b), (a, c), (None, d)) == [0, 0, 0]
    assert waves((a, b), (b, c)) == waves((a, b), (c, a)) == waves((a, b), (c, b)) == [0, 1]
    assert waves((a, a), (b, b)) == [0, 0]
    assert waves((a, b), (c, d), (b, None)) == [0, 0, 1]  # the writer need not be the neighbour
    assert waves((a, b), (a, None), (None, a)) == [0, 0, 1]
    assert waves((a, b), (b, c), (None, a)) == [0, 1, 1]  # an earlier wave is finished


def test_views_of_one_temporary_conflict():
    whole = Builder().temp((4, 6), FLOAT32)
    for view in whole.slice(0, 1, 2), whole.transpose(1, 0), whole.reshape(24), whole.slice(1, 5, 6, -1):
        assert waves((None, whole.slice(0, 0, 2)), (view, None)) == [0, 1]


MEMORY = np.zeros(64, np.float32)


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [
        (MEMORY, MEMORY[:], True),
        (MEMORY[:32], MEMORY[16:48], True),
        (MEMORY, MEMORY[63:], True),
        (MEMORY[:33], MEMORY[32:], True),
        (MEMORY[:32], MEMORY[32:], False),
        (MEMORY[31::-1], MEMORY[:1], True),
        (MEMORY[31::-1], MEMORY[32:], False),
        (MEMORY[::21], MEMORY[63:], True),
        (MEMORY.reshape(8, 8).T[:4], MEMORY[56:], True),
        (MEMORY.view(np.uint8)[125:129].view(np.float32), MEMORY[32:], True),
        (np.broadcast_to(MEMORY[:4], (9, 4)), MEMORY[4:], False),
        (MEMORY, MEMORY.copy(), False),
    ],
)
def test_fixed_arrays_conflict_by_their_bytes(first, second, overlap):
    for a, b in (first, second), (second, first):
        assert waves((None, a), (b, None)) == waves((a, None), (None, b)) == waves((None, a), (None, b)) == [0, overlap]
        assert waves((a, None), (b, None)) == [0, 0]


def test_no_wave_holds_a_race_between_random_views(rng):
    def view():
        start, length = rng.integers(0, 60), rng.integers(1, 9)
        return MEMORY[start : start + length][:: rng.choice([1, 2, -1, -3])]

    shared = 0
    for _ in range(300):
        steps = [(view(), view()) for _ in range(5)]
        for (wave, (x, y)), (other_wave, (other_x, other_y)) in combinations(zip(waves(*steps), steps), 2):
            if wave == other_wave:
                shared += 1
                assert not any(np.shares_memory(*pair) for pair in [(y, other_x), (y, other_y), (x, other_y)])
    assert shared > 300


def test_threads_see_what_was_written_through_an_overlapping_view():
    fo.set_num_threads(3)
    size = 1 << 17
    memory, source, result = np.zeros(3 * size, np.float32), np.zeros(2 * size, np.float32), np.zeros(size, np.float32)
    b = Builder()
    moves.copy(b, b.fixed(source), b.fixed(memory[: 2 * size]))
    moves.copy(b, b.fixed(memory[size : 2 * size][::-1]), b.fixed(result))
    program = b.assemble([])
    for value in range(1, 200):
        source[...] = value
        program.run((), native.Workspace())
        assert (result == value).all()


def placed(*blocks):
    """Each block is (bytes, first step, last step). Returns their offsets and the arena's size."""
    lifetimes = {Storage(nbytes): (first, last) for nbytes, first, last in blocks}
    size = arena.place(lifetimes, TRANSIENT)
    assert all(storage.slot == TRANSIENT for storage in lifetimes)
    return [storage.offset for storage in lifetimes], size


def test_memory_is_reused_only_after_the_last_step():
    assert placed((64, 0, 1), (64, 1, 2), (64, 2, 3), (64, 3, 3)) == ([0, 64, 0, 64], 128)
    assert placed() == ([], 0)


def test_a_gap_is_taken_only_by_what_fits():
    assert placed((192, 0, 0), (64, 0, 9), (193, 1, 9), (192, 2, 9)) == ([0, 192, 256, 0], 576)


def test_blocks_that_live_together_never_overlap(rng):
    for _ in range(200):
        firsts = rng.integers(0, 12, 15).tolist()
        blocks = [(int(rng.choice([0, 1, 64, 65, 4096, 5000])), at, at + int(rng.integers(0, 4))) for at in firsts]
        offsets, size = placed(*blocks)
        assert all(offset % arena.LINE == 0 and offset + block[0] <= size for offset, block in zip(offsets, blocks))
        assert size < sum(nbytes + 2 * arena.LINE for nbytes, _, _ in blocks)
        for (a, (a_bytes, a_first, a_last)), (b, (b_bytes, b_first, b_last)) in combinations(zip(offsets, blocks), 2):
            assert a_last < b_first or b_last < a_first or a + a_bytes <= b or b + b_bytes <= a


@pytest.mark.parametrize("threads", [1, 3])
def test_a_view_keeps_its_whole_temporary_alive(threads):
    fo.set_num_threads(threads)
    x, b = np.arange(1 << 17, dtype=np.float32), Builder()
    given, early, between, result = b.input(x), *(b.temp(x.shape, FLOAT32) for _ in range(3))
    half = x.size // 2
    moves.copy(b, given, early)
    moves.combine(b, None, between)  # zeros, which would land on `early` if only its views were still in use
    moves.copy(b, early.slice(0, half, half), between.slice(0, 0, half))
    moves.copy(b, early.slice(0, half // 2, half), between.slice(0, half, half))
    moves.copy(b, between, result)
    (y,) = b.assemble([result]).run((x,), native.Workspace())
    assert np.array_equal(y, np.concatenate([x[half:], x[half // 2 :][:half]]))


@pytest.mark.parametrize("threads", [1, 3])
def test_temporaries_of_one_wave_lie_apart(threads):
    """On one thread the second takes the first one's place."""
    fo.set_num_threads(threads)
    b = Builder()
    first, second = (b.temp((1 << 17,), FLOAT32) for _ in range(2))
    moves.combine(b, None, first)
    moves.combine(b, None, second)
    program = b.assemble([])
    assert (abs(first.storage.offset - second.storage.offset) >= first.nbytes) == (program.threads > 1)
