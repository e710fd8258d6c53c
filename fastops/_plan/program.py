"""Assembles primitives into a program that C can run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastops._core import native
from fastops._plan import arena, registry
from fastops._plan.buffer import FAULT, FIRST_INPUT, FIXED, TRANSIENT, Buffer, Storage
from fastops._plan.pipeline import Pipeline, Primitive
from fastops._plan.target import Target
from fastops._support.arrays import check_size

DESCRIPTION_BYTES = 500  # about what Python keeps for each primitive


Explain = Callable[[int, int], Exception]  # makes the error of a failed check, from a position and a value


class Call:
    """A primitive whose temporaries have no place yet. `scratch` is for all threads, `scratch_stride` bytes each."""

    def __init__(
        self,
        primitive: Primitive,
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
    """Each of `results` must be a whole temporary of its own; see `moves.deliver`."""

    def __init__(
        self,
        calls: list[Call],
        saved: list[Storage],
        input_count: int,
        results: Sequence[Buffer | None],
        threads: int,
        checks: list[Explain],
    ) -> None:
        for index, result in enumerate(results):
            if result is not None:
                result.storage.slot = FIRST_INPUT + input_count + index
        self.saved_bytes = arena.place(dict.fromkeys(saved, (0, 0)), FIRST_INPUT)
        waves = _waves(calls) if threads > 1 and _shareable(calls) >= Target.SMALLEST_REGION else []
        handovers = len({wave for wave, call in zip(waves, calls) if call.primitive.tasks > 1}) - 1
        if not waves or _shareable(calls) - Target.HANDOVER * handovers < Target.SMALLEST_REGION:
            threads, waves = 1, list(range(len(calls)))

        lifetimes: dict[Storage, tuple[int, int]] = {}
        self._arrays: list[np.ndarray] = []  # it holds their addresses, so it keeps them alive
        self.written: list[np.ndarray] = []  # those of them that it changes
        written_before_check = 0
        for wave, call in zip(waves, calls):
            for storage, writes in call.uses:
                if storage.slot is None:
                    lifetimes[storage] = (lifetimes[storage][0] if storage in lifetimes else wave, wave)
                elif storage.array is not None:
                    self._arrays.append(storage.array)
                    if writes:
                        self.written.append(storage.array)
                elif storage.slot == FAULT:
                    written_before_check = len(self.written)
                else:
                    assert storage.slot != TRANSIENT, f"{call.primitive} reads what forward did not save"
            if call.scratch:
                lifetimes[call.scratch] = wave, wave
        transient_bytes = arena.place(lifetimes, TRANSIENT)
        check_size((self.saved_bytes + transient_bytes,), 1)

        encoded = [
            (c.kernel.address, c.primitive.tasks, c.scratch_stride, c.kernel.fields, c.kernel.floats, c.arguments,
             c.scratch, a != b)
            for c, a, b in zip(calls, waves, [*waves[1:], -1])
        ]  # fmt: skip
        layouts = tuple(None if out is None else native.Layout(out.shape, out.strides, out.dtype) for out in results)
        restored = tuple(self.written[:written_before_check])
        super().__init__(encoded, threads, input_count, layouts, transient_bytes, restored)
        self.primitives, self.results, self.checks = Pipeline(call.primitive for call in calls), results, checks
        tables = sum(array.nbytes for array in self._arrays if array.flags.owndata and array.dtype.kind == "i")
        self.nbytes = (len(calls) + 2) * (native.PRIMITIVE_BYTES + DESCRIPTION_BYTES) + tables

    def explain(self, check: int, position: int, value: int) -> Exception:
        return self.checks[check - 1](position, value)


def _shareable(calls: list[Call]) -> float:
    return sum(call.cycles for call in calls if call.primitive.tasks > 1)


def _waves(calls: list[Call]) -> list[int]:
    """Numbers the runs of primitives in which none writes what another touches. Threads need not wait within a run."""
    waves, wave = [], 0
    overlapping = _overlapping({storage for call in calls for storage, _ in call.uses if storage.slot == FIXED})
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
