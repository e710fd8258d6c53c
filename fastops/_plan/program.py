"""Assembles primitives into a program that C can run."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastops._core import native
from fastops._plan import arena, registry
from fastops._plan.buffer import FIRST_INPUT, FIXED, TRANSIENT, Buffer, Storage, check_size
from fastops._plan.pipeline import Pipeline, Primitive

SMALLEST_REGION = 14_000  # cycles of shareable work below which a pipeline stays on the calling thread
HANDOVER = 12_000  # cycles that each further shared primitive must save: it moves data between the cores' caches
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
        # Each storage that it touches, and whether it writes it.
        self.uses = [(arg.storage, name in kernel.written) for name, arg in arguments.items() if type(arg) is Buffer]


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
        if sum(call.cycles - HANDOVER for call in calls if call.primitive.tasks > 1) + HANDOVER < SMALLEST_REGION:
            threads = 1
        waves = _waves(calls) if threads > 1 else list(range(len(calls)))

        lifetimes: dict[Storage, tuple[int, int]] = {}
        self._arrays: list[np.ndarray] = []  # it holds their addresses, so it keeps them alive
        for wave, call in zip(waves, calls):
            for storage, _ in [*call.uses, (call.scratch, True)] if call.scratch else call.uses:
                assert storage.slot != TRANSIENT, f"{call.primitive} reads what forward did not save"
                if storage.slot is None:
                    lifetimes[storage] = (lifetimes.get(storage, (wave, wave))[0], wave)
                elif storage.array is not None:
                    self._arrays.append(storage.array)
        transient_bytes = arena.place(lifetimes, TRANSIENT)
        check_size((self.saved_bytes + transient_bytes,), 1)

        encoded = [(*_encode(call), wave != following) for call, wave, following in zip(calls, waves, [*waves[1:], -1])]
        layouts = tuple(None if out is None else native.Layout(out.shape, out.strides, out.dtype) for out in results)
        last_check = max((index for index, call in enumerate(calls) if "fault" in call.arguments), default=0)
        super().__init__(encoded, threads, input_count, layouts, transient_bytes, _written(calls[:last_check]))
        self.primitives, self.results, self.checks = Pipeline(call.primitive for call in calls), results, checks
        self.written = _written(calls)
        tables = sum(array.nbytes for array in self._arrays if array.flags.owndata and array.dtype.kind == "i")
        self.nbytes = (len(calls) + 2) * (native.PRIMITIVE_BYTES + DESCRIPTION_BYTES) + tables

    def explain(self, check: int, position: int, value: int) -> Exception:
        return self.checks[check - 1](position, value)


def _written(calls: list[Call]) -> tuple[np.ndarray, ...]:
    """The arrays outside the program that these calls change."""
    return tuple(used.array for call in calls for used, writes in call.uses if writes and used.array is not None)


def _waves(calls: list[Call]) -> list[int]:
    """Numbers the runs of primitives in which none writes what another touches. Threads need not wait within a run."""
    waves, wave = [], 0
    overlapping = _overlapping({storage for call in calls for storage, _ in call.uses})
    touched: dict[Storage, bool] = {}  # and whether it was written
    for call in calls:
        uses = [(overlapping.get(storage, storage), writes) for storage, writes in call.uses]
        if any(memory in touched and (writes or touched[memory]) for memory, writes in uses):
            wave, touched = wave + 1, {}
        for memory, writes in uses:
            touched[memory] = writes or touched.get(memory, False)
        waves.append(wave)
        if "fault" in call.arguments:  # nothing may start until a check has passed
            wave, touched = wave + 1, {}
    return waves


def _overlapping(storages: set[Storage]) -> dict[Storage, Storage]:
    """For each fixed storage, one that stands for all whose bytes it overlaps, directly or through others."""
    groups: dict[Storage, Storage] = {}
    spans, reached = {storage: storage.span() for storage in storages if storage.slot == FIXED}, 0
    for storage, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        if start >= reached:
            first = storage
        groups[storage], reached = first, max(reached, end)
    return groups


def _encode(call: Call) -> tuple[int, int, int, list[int], list[int]]:
    count = len(call.kernel.fields) + 1  # the last word is the scratch
    words, slots = [0] * count, [FIXED] * count
    fields, floats = call.kernel.fields, call.kernel.floats
    for name, value in call.arguments.items():
        index = fields[name]
        if type(value) is Buffer:
            assert value.storage.slot is not None
            words[index], slots[index] = value.storage.offset + value.offset * value.dtype.itemsize, value.storage.slot
        elif name in floats:
            (words[index],) = struct.unpack("q", struct.pack("d", value))
        elif value is not None:
            words[index] = int(value)
    if call.scratch is not None and call.scratch.slot is not None:
        words[-1], slots[-1] = call.scratch.offset, call.scratch.slot
    return call.kernel.address, call.primitive.tasks, call.scratch_stride, words, slots
