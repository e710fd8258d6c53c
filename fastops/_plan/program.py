"""Assembles primitives into a program that C can run."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._plan import arena, registry
from fastops._plan.buffer import FIRST_INPUT, FIXED, TRANSIENT, Buffer, Storage, check_size
from fastops._plan.pipeline import Pipeline, Primitive

SMALLEST_REGION = 14_000  # cycles of shareable work below which a pipeline stays on the calling thread


class Call(NamedTuple):
    """A primitive whose temporaries have no place yet."""

    primitive: Primitive
    kernel: registry.Kernel
    arguments: dict[str, Any]
    scratch: Storage | None  # for all threads, `scratch_stride` bytes each
    scratch_stride: int
    cycles: float

    @property
    def operands(self) -> dict[str, Storage]:
        return {name: value.storage for name, value in self.arguments.items() if isinstance(value, Buffer)}


class Program(native.Executable):
    """Each of `results` must be a whole temporary of its own; see `moves.deliver`."""

    def __init__(
        self, calls: list[Call], saved: list[Storage], input_count: int, results: Sequence[Buffer | None], threads: int
    ) -> None:
        for index, result in enumerate(results):
            if result is not None:
                result.storage.slot = FIRST_INPUT + input_count + index
        self.saved_bytes = arena.place(dict.fromkeys(saved, (0, 0)), FIRST_INPUT)
        if sum(call.cycles for call in calls if call.primitive.tasks > 1) < SMALLEST_REGION:
            threads = 1
        waves = _waves(calls) if threads > 1 else list(range(len(calls)))

        lifetimes: dict[Storage, tuple[int, int]] = {}
        for wave, call in zip(waves, calls):
            for storage in *call.operands.values(), call.scratch:
                assert storage is None or storage.slot != TRANSIENT, f"{call.primitive} reads what forward did not save"
                if storage is not None and storage.slot is None:
                    lifetimes[storage] = (lifetimes.get(storage, (wave, wave))[0], wave)
        transient_bytes = arena.place(lifetimes, TRANSIENT)
        check_size((self.saved_bytes + transient_bytes,), 1)

        encoded = [(*_encode(call), wave != following) for call, wave, following in zip(calls, waves, [*waves[1:], -1])]
        layouts = tuple(None if out is None else native.Layout(out.shape, out.strides, out.dtype) for out in results)
        super().__init__(encoded, threads, input_count, layouts, transient_bytes)
        self.primitives, self.results = Pipeline(call.primitive for call in calls), results
        # It holds these arrays' addresses, so it keeps them alive.
        storages = [storage for call in calls for storage in (*call.operands.values(), call.scratch) if storage]
        self._arrays: list[np.ndarray] = [storage.array for storage in storages if storage.array is not None]


def _waves(calls: list[Call]) -> list[int]:
    """Numbers the runs of primitives in which none writes what another touches. Threads need not wait within a run."""
    waves, wave = [], 0
    overlapping = _overlapping({storage for call in calls for storage in call.operands.values()})
    touched: dict[Storage, bool] = {}  # and whether it was written
    for call in calls:
        uses = [(overlapping.get(used, used), name in call.kernel.written) for name, used in call.operands.items()]
        if any(memory in touched and (writes or touched[memory]) for memory, writes in uses):
            wave, touched = wave + 1, {}
        for memory, writes in uses:
            touched[memory] = writes or touched.get(memory, False)
        waves.append(wave)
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
    for name, value in call.arguments.items():
        index = call.kernel.fields[name]
        if isinstance(value, Buffer):
            assert value.storage.slot is not None
            words[index], slots[index] = value.storage.offset + value.offset * value.dtype.itemsize, value.storage.slot
        elif name in call.kernel.floats:
            (words[index],) = struct.unpack("q", struct.pack("d", value))
        elif value is not None:
            words[index] = int(value)
    if call.scratch is not None and call.scratch.slot is not None:
        words[-1], slots[-1] = call.scratch.offset, call.scratch.slot
    return call.kernel.address, call.primitive.tasks, call.scratch_stride, words, slots
