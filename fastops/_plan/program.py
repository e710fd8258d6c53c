"""Assembles primitives into a program that C can run."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from math import floor
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._plan import arena, registry
from fastops._plan.buffer import FAULT, FIRST_INPUT, FIXED, SIZES, TRANSIENT, Buffer, Storage
from fastops._plan.pipeline import Pipeline, Planned, pipeline
from fastops._plan.registry import Kind
from fastops._plan.tape import Tape
from fastops._plan.target import Target
from fastops._support import symbolic
from fastops._support.arrays import check_size
from fastops._support.symbolic import Size, maximum, select

DESCRIPTION_BYTES, SIZE_BYTES = 700, 400  # about what Python keeps for each primitive, and for each symbolic size


class Check(NamedTuple):
    explain: Callable[..., Exception]  # makes the error, from the sizes, a position and a value
    sizes: tuple[int, ...]


class HostCall(NamedTuple):
    function: Callable[..., object]  # takes an array for each of the buffers, which lie under cursors
    buffers: Sequence[Buffer]


ENDLESS = 2**63 - 1  # the count of a loop that only its flag ends


class Call:
    """A primitive whose temporaries have no place yet. `scratch` is for all threads, `scratch_stride` bytes each."""

    def __init__(
        self,
        primitive: Planned,
        kernel: registry.Kernel,
        arguments: dict[str, Any],
        scratch: Storage | None,
        scratch_stride: int,
        cycles: float,
    ) -> None:
        self.primitive, self.kernel, self.arguments, self.cycles = primitive, kernel, arguments, cycles
        self.scratch, self.scratch_stride = scratch, scratch_stride
        self.ends_wave = "fault" in arguments  # nothing may start until a check has passed
        # Each storage that it touches, and whether it writes it.
        self.uses: list[tuple[Storage, bool]] = []
        for name, writes, dtypes in kernel.pointers:
            if (x := arguments.get(name)) is not None:
                if x.dtype not in dtypes:
                    raise TypeError(f"kernel {primitive.kernel} takes {dtypes[0]} as {name}, but was given {x.dtype}")
                if x.storage.stored:
                    x.storage.contents()
                self.uses.append((x.storage, writes))


class Program(native.Executable):
    """Each of `results` must be a whole temporary of its own; see `moves.deliver`.

    If the tape has symbols, what runs is a copy from `at`, which shares all attributes that Python sets.
    """

    def __init__(
        self,
        calls: list[Call],
        saved: list[Storage],
        input_count: int,
        results: Sequence[Buffer | None],
        threads: int,
        checks: list[Check],
        tape: Tape,
        cursors: list[Storage],
        hosts: list[HostCall],
    ) -> None:
        for index, result in enumerate(results):
            if result is not None:
                result.storage.slot = FIRST_INPUT + input_count + index
        first_cursor = FIRST_INPUT + input_count + len(results)
        for index, cursor in enumerate(cursors):
            cursor.slot = first_cursor + index
        saved_bytes = arena.stack(saved, FIRST_INPUT)
        waves, team, cycles = _schedule_stretches(calls, threads)

        lifetimes: dict[Storage, tuple[int, int]] = {}
        self._arrays: list[np.ndarray] = []  # it holds their addresses, so it keeps them alive
        self.written: list[np.ndarray] = []  # those of them that it changes
        written_before_check, loops, is_checking = 0, list[int](), False  # the waves at which open loops began
        may_stop = False
        for wave, call in zip(waves, calls):
            for storage, writes in call.uses:
                if storage.slot is None:
                    lifetimes[storage] = (lifetimes[storage][0] if storage in lifetimes else wave, wave)
                elif storage.slot == SIZES:
                    storage.offset = 8 * tape.append(storage.numbers)
                elif storage.array is not None:
                    self._arrays.append(storage.array)
                    if writes:
                        self.written.append(storage.array)
                elif storage.slot == FAULT:
                    written_before_check, is_checking = len(self.written), bool(loops)
                else:
                    assert storage.slot != TRANSIENT, f"{call.primitive} reads what forward did not save"
            if call.scratch:
                lifetimes[call.scratch] = wave, wave
            if call.kernel.kind is Kind.LOOP:
                loops.append(wave)
                if call.arguments["count"] is ENDLESS:  # Ctrl-C may stop it
                    written_before_check, is_checking, may_stop = len(self.written), True, True
            elif call.kernel.kind is Kind.REPEAT:  # what a loop takes from before, each of its iterations needs
                begin = loops.pop()
                lifetimes.update({x: (first, wave) for x, (first, last) in lifetimes.items() if first <= begin <= last})
                written_before_check = len(self.written) if is_checking else written_before_check
        transient_bytes = arena.place(lifetimes, TRANSIENT, tape.symbols)
        check_size((saved_bytes + transient_bytes,), 1)

        encoded = [
            (c.kernel.kind, c.kernel.address, c.primitive.tasks, c.primitive.rounds, c.scratch_stride,
             c.kernel.fields, c.kernel.floats, c.arguments, c.scratch, a != b)
            for c, a, b in zip(calls, waves, [*waves[1:], -1])
        ]  # fmt: skip
        layouts = tuple(None if result is None else _layout(result, tape) for result in results)
        figures = team, threads, cycles, transient_bytes, saved_bytes
        places = {cursor: index for index, cursor in enumerate(cursors)}
        called = tuple((call, tuple((places[x.storage], _layout(x, tape)) for x in xs)) for call, xs in hosts)
        restored = tuple({id(array): array for array in self.written[:written_before_check]}.values())
        super().__init__(encoded, figures, input_count, layouts, restored, tape, len(cursors), called)
        self.may_fail = bool(checks or hosts or may_stop)
        self.planned, self.checks = [call.primitive for call in calls], checks
        self._described: tuple[bytes, Pipeline] | None = None  # for the words that were last asked about
        tables = sum(array.nbytes for array in self._arrays if array.flags.owndata and array.dtype.kind == "i")
        self.nbytes = (len(calls) + 2) * (native.PRIMITIVE_BYTES + DESCRIPTION_BYTES) + tables + tape.nbytes
        self.nbytes += SIZE_BYTES * len(tape.symbols.sizes) if tape.symbols else 0

    @property
    def primitives(self) -> Pipeline:
        if (last := self._described) is None or last[0] != self.words:
            last = self._described = self.words, pipeline(self.planned, self.words)
        return last[1]

    def explain(self, check: int, position: int, value: int) -> Exception:
        explain, sizes = self.checks[check - 1]
        return explain(*symbolic.at(self.words)(sizes), position, value)


def _layout(result: Buffer, tape: Tape) -> native.Layout:
    if not symbolic.is_symbolic(*result.shape, *result.strides):
        return native.Layout(result.shape, result.strides, result.dtype)
    rank, first = len(result.shape), tape.append([*result.shape, *result.strides])
    places = tuple(range(first, first + 2 * rank))
    return native.Layout(places[:rank], places[rank:], result.dtype, is_symbolic=True)


def _schedule_stretches(calls: list[Call], team: int) -> tuple[list[int], int, int]:
    """As `_schedule`, for the first stretch. Each control primitive is given the figures of the one that follows."""
    controls = [place for place, call in enumerate(calls) if call.kernel.kind is not Kind.KERNEL]
    waves, threads, cycles = _schedule(calls[: controls[0]] if controls else calls, team)
    for place, end in pairwise([*controls, len(calls)]):
        # Cursors share the wave of the loop that they follow, or of the host's call that they lead to.
        kinds = calls[place - 1].kernel.kind, calls[place].kernel.kind
        joins = kinds[0] in (Kind.LOOP, Kind.CURSOR) and kinds[1] in (Kind.CURSOR, Kind.HOST)
        wave = waves[-1] + (not joins) if waves else 0
        own, *figures = _schedule(calls[place + 1 : end], team)
        calls[place].arguments.update(zip(("threads", "cycles"), figures))
        waves += wave, *(wave + 1 + each for each in own)
    return waves, threads, cycles


def _schedule(calls: list[Call], team: int) -> tuple[list[int], int, int]:
    """Each call's wave, the threads that the calls repay, and the cycles that those can share."""
    alone = list(range(len(calls))), 1, 0
    if team == 1:
        return alone
    shared = [call.primitive.tasks > 1 for call in calls]
    terms = [select(is_shared, floor(call.cycles), 0) for call, is_shared in zip(calls, shared)]
    if type(cycles := _total(terms)) is not Size and cycles < Target.SMALLEST_REGION:
        return alone
    waves, is_handed_over = _waves(calls), dict[int, Any]()
    for wave, is_shared in zip(waves, shared):
        is_handed_over[wave] = is_shared | is_handed_over.get(wave, False)
    rounds = [
        select(is_shared, rounds - 1, 0)
        for call, is_shared in zip(calls, shared)
        if type(rounds := call.primitive.rounds) is Size or rounds > 1
    ]
    handovers = maximum(_total([*is_handed_over.values(), *rounds]) - 1, 0)
    repaid = maximum(2 * cycles // (Target.SMALLEST_REGION + Target.HANDOVER * handovers), 1)
    threads = select(repaid >= team, team, 1 << repaid.bit_length() >> 1)  # few sizes, since changing costs time
    return alone if type(threads) is not Size and threads == 1 else (waves, threads, cycles)


def _total(terms: Collection[Any]) -> Any:
    """A network repeats its layers, so equal Sizes are counted, and not added one by one."""
    sizes = {term.key: term for term in terms if type(term) is Size}
    counts = Counter(term.key for term in terms if type(term) is Size)
    return sum([sizes[key] * count for key, count in counts.items()], sum([x for x in terms if type(x) is not Size]))


def _waves(calls: list[Call]) -> list[int]:
    """Numbers the runs of primitives in which none writes what another touches. Threads need not wait within a run."""
    waves, wave = [], 0
    fixed = {storage for call in calls for storage, _ in call.uses if storage.slot == FIXED}
    overlapping = _overlapping({storage for storage in fixed if type(storage.offset) is not Size})
    touched: dict[Storage, bool] = {}  # and whether it was written
    for call in calls:
        uses = (
            [(overlapping.get(storage, storage), writes) for storage, writes in call.uses] if overlapping else call.uses
        )
        for memory, writes in uses:
            if memory in touched and (writes or touched[memory]):
                wave, touched = wave + 1, {}
                break
        for memory, writes in uses:
            touched[memory] = writes or touched.get(memory, False)
        waves.append(wave)
        if call.ends_wave:
            wave, touched = wave + 1, {}
    return waves


def _overlapping(storages: set[Storage]) -> dict[Storage, Storage]:
    """For each fixed storage that overlaps a lower one, directly or through others, the lowest of those."""
    groups: dict[Storage, Storage] = {}
    spans, reached = {storage: storage.span() for storage in storages}, 0
    for storage, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        if start >= reached:
            first = storage
        else:
            groups[storage] = first
        reached = max(reached, end)
    return groups
