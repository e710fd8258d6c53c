"""What lowerings write to: buffers, primitives, and the rules for cutting work into tasks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._plan import arena, forms, registry, target
from fastops._plan.buffer import FAULT, FIRST_INPUT, FIXED, Buffer, Storage, ceil_div, even_block, round_up
from fastops._plan.pipeline import Primitive
from fastops._plan.program import Call, Explain, Program
from fastops._plan.stored import StandIn, StoredWeights
from fastops._plan.target import Target
from fastops._support.arrays import INT64, Prepared, Shape, aligned_empty, check_size, dense_strides


class Unchanging(NamedTuple):
    """Weights that never change, so that what is made from them can be kept."""

    prepared: Prepared
    key: Hashable


@lru_cache(256)
def task_goal(threads: int, cycles: float) -> int:
    """How many tasks so much work is worth. This follows the thread count, so it must not shape a sum."""
    tasks = max(1, min(int(cycles // Target.SMALLEST_TASK), threads))
    if threads == 1 or tasks < threads:
        return tasks
    return tasks * max(1, min(int(cycles // (Target.SPARE_TASK * tasks)), Target.TASKS_PER_THREAD))


class Builder:
    """One program in the making."""

    def __init__(self) -> None:
        self.isa, self.threads, self.target = native.current_isa(), native.team_size(), target.current()
        self.layers: tuple[str, ...] = ()  # credited with the primitives that follow
        self.input_count = 0
        self.cuts: dict[Hashable, tuple[int, int]] = {}  # of matrix products into tasks: a network repeats its layers
        self.forms = forms.chosen(self.isa)
        self.quantised: dict[Hashable, Buffer] = {}  # operands in a lower precision, which several products may read
        self._stored: list[StoredWeights] = []
        self._calls: list[Call] = []
        self._saved: list[Storage] = []
        self._checks: list[Explain] = []

    def table(self, dtype: np.dtype) -> registry.Table:
        if dtype.names:
            return registry.narrow_table(self.isa, self.forms[dtype])
        return registry.table(self.isa, dtype.itemsize)

    def input(self, array: np.ndarray | None) -> Any:
        """The buffer of the program's next input, or None for None."""
        self.input_count += 1
        return None if array is None else Buffer.of(array, Storage(slot=FIRST_INPUT + self.input_count - 1))

    def fixed(self, array: np.ndarray, prepared: Prepared | None = None) -> Buffer:
        storage = Storage(slot=FIXED)
        storage.prepared = prepared
        if isinstance(array, StandIn):
            storage.stored = array.stored
            self._stored.append(array.stored)
            return Buffer(storage, array.shape, dense_strides(array.shape), array.dtype)
        storage.fix(array)
        return Buffer.of(array, storage)

    def indices(self, values: Any) -> Buffer:
        return self.fixed(np.array(values, np.int64, order="C"))

    def temp(self, shape: Shape, dtype: np.dtype, order: Shape | None = None) -> Buffer:
        check_size(shape, dtype.itemsize)
        return Buffer(Storage(prod(shape) * dtype.itemsize), shape, dense_strides(shape, order), dtype)

    def temp_like(self, other: Buffer) -> Buffer:
        return self.temp(other.shape, other.dtype, other.order)

    def save(self, buffer: Buffer) -> None:
        """Keeps a buffer for backward."""
        if buffer.storage.slot is None and not buffer.storage.saved:
            buffer.storage.saved = True
            self._saved.append(buffer.storage)

    def prepared(
        self, source: Unchanging | None, form: Hashable, like: Buffer, fill: Callable[[Builder, Buffer], None]
    ) -> Buffer:
        """A dense buffer that is made from weights alone: in every run or, if they never change, once."""
        if source is None:
            buffer = self.temp(like.shape, like.dtype)
            fill(self, buffer)
            return buffer
        key = (source.key, form, like.shape, like.dtype, self.isa)
        if key not in source.prepared:
            array, once = aligned_empty(like.shape, like.dtype), Builder()
            fill(once, once.fixed(array))
            once.assemble([]).run((), native.Workspace())
            source.prepared.setdefault(key, array)
        return self.fixed(source.prepared[key])

    def task_goal(self, cycles: float) -> int:
        return task_goal(self.threads, cycles)

    def block(self, items: int, cycles: float, multiple: int = 1) -> int:
        """The items of one task, when all of them take `cycles`."""
        return even_block(items, ceil_div(items, self.task_goal(cycles)), multiple)

    @staticmethod
    @lru_cache(256)
    def split_count(items: int, cycles: float, partial_bytes: int, run: float = 1) -> int:
        """Split-K: how many partial sums a long sum has. That follows the shape alone, and never the thread count.

        The kernel adds to its part once for every `run` items, and no part takes more than LONGEST_CHAIN of those.
        """
        most = min(
            Target.MOST_SPLITS,
            items,
            max(1, min(int(cycles // Target.SMALLEST_SPLIT), Target.SPLIT_BYTES // max(partial_bytes, 1))),
        )
        for_threads = 1 << most.bit_length() >> 1  # a power of two divides evenly among most teams
        return max(for_threads, min(items, ceil(items / (run * Target.LONGEST_CHAIN))))

    def split(self, items: int, cycles: float, partial_bytes: int, multiple: int = 1, run: float = 1) -> int:
        """The items of one such split."""
        if items == 0:
            return multiple
        return round_up(ceil_div(items, self.split_count(items, cycles, partial_bytes, run)), multiple)

    def emit(
        self,
        kernel: str,
        dtype: np.dtype,
        tasks: int = 1,
        cycles: float = 0,
        /,
        **arguments: Any,
    ) -> None:
        """Appends a primitive. The keywords are the kernel's fields, and three optional ones.

        `scratch` lists the bytes that a task carves from its thread's scratch. `detail` and `flops` are for readers.
        """
        scratch, detail, flops = arguments.pop("scratch", ()), arguments.pop("detail", ""), arguments.pop("flops", 0)
        if tasks == 0:
            return
        stride, storage = 0, None
        if scratch and (stride := sum([-(-part // arena.LINE) for part in scratch]) * arena.LINE):
            check_size((stride, self.threads), 1)
            storage = Storage(stride * self.threads)
        if dtype.names:
            detail += f" {dtype.names[0]}"
        for name in "bias", "addend", "gate", "gelu":
            if arguments.get(name) is not None:
                detail += f" +{name}"
        if arguments.get("activation"):
            detail += f" +{arguments['activation'].name.lower()}"
        if "ceiling" in arguments:
            detail += f" up to {arguments['ceiling']:g}"
        primitive = Primitive(kernel, detail.strip(), tasks, self.layers, flops)
        self._calls.append(Call(primitive, self.table(dtype).kernel(kernel), arguments, storage, stride, cycles))

    @property
    def emitted(self) -> int:
        return len(self._calls)

    def end_wave(self) -> None:
        """What follows will wait for all that is there, whatever it touches."""
        if self._calls:
            self._calls[-1].ends_wave = True

    def guard(self, explain: Explain) -> dict[str, Any]:
        """The `guard` of a kernel that checks users' values; it must run as one task."""
        self._checks.append(explain)
        return dict(fault=Buffer(Storage(slot=FAULT), (3,), (1,), INT64), number=len(self._checks))

    def emit_flat(self, kernel: str, like: Buffer, vector_cycles: float, **arguments: Any) -> None:
        """Appends a primitive that walks dense arrays of one layout element by element."""
        cycles = like.size / self.table(like.dtype).lanes * vector_cycles
        block = self.block(like.size, cycles, Target.FLAT_BLOCK)
        arguments.setdefault("detail", str(like.size))
        self.emit(kernel, like.dtype, ceil_div(like.size, block), cycles, size=like.size, block=block, **arguments)

    def assemble(self, outputs: Sequence[Buffer | None]) -> Program:
        for weights in self._stored:
            weights.drop_unread_floats()
        return Program(self._calls, self._saved, self.input_count, outputs, self.threads, self._checks)
