"""What lowerings write to: buffers, primitives, and the rules for cutting work into tasks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from math import ceil, floor, prod
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._plan import arena, forms, registry, target
from fastops._plan.buffer import FAULT, FIRST_INPUT, FIXED, SIZES, Buffer, Storage
from fastops._plan.pipeline import Planned
from fastops._plan.program import Call, Check, HostCall, Program
from fastops._plan.stored import StandIn, StoredWeights
from fastops._plan.tape import Tape
from fastops._plan.target import Target
from fastops._support import symbolic
from fastops._support.arrays import FLOAT32, INT64, ArraySpec, Prepared, Shape, aligned_empty, check_size, dense_strides
from fastops._support.symbolic import (
    Size,
    Symbols,
    cached,
    ceil_div,
    clipped,
    even_block,
    maximum,
    minimum,
    round_up,
    select,
)


class Unchanging(NamedTuple):
    """Weights that never change, so that what is made from them can be kept."""

    prepared: Prepared
    key: Hashable


@cached
def task_goal(threads: int, cycles: float) -> int:
    """How many tasks so much work is worth. This follows the thread count, so it must not shape a sum."""
    if threads == 1:
        return 1
    tasks = clipped(floor(cycles / Target.SMALLEST_TASK), 1, threads)
    return tasks * clipped(floor(cycles / (Target.SPARE_TASK * threads)), 1, Target.TASKS_PER_THREAD)


class Builder:
    """One program in the making. With `symbols` it is for many sizes, and any number here may be symbolic."""

    def __init__(self, symbols: Symbols | None = None) -> None:
        self.symbols, self._tape = symbols, Tape(symbols)
        self.runs_if: Any = True  # the condition of the case that is being emitted
        self.isa, self.threads = native.current_isa(), native.team_size()
        self.target = target.current(self.threads)
        self.layers: tuple[str, ...] = ()  # credited with the primitives that follow
        self.input_count = 0
        self.cuts: dict[Hashable, tuple[int, int]] = {}  # of matrix products into tasks: a network repeats its layers
        self.forms = forms.chosen(self.isa)
        self.quantised: dict[Hashable, Buffer] = {}  # operands in a lower precision, which several products may read
        self._stored: list[StoredWeights] = []
        self.calls: list[Call] = []
        self.repeats: dict[Hashable, tuple[list[Storage], list[Call]]] = {}  # see repeats.py
        self._saved: list[Storage] = []
        self._checks: list[Check] = []
        self.cursors: list[Storage] = []  # see control.py
        self.hosts: list[HostCall] = []

    def table(self, dtype: np.dtype) -> registry.Table:
        if dtype.names:
            return registry.narrow_table(self.isa, self.forms[dtype])
        return registry.table(self.isa, dtype.itemsize)

    def input(self, array: np.ndarray | ArraySpec | None) -> Any:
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

    def numbers(self, values: Sequence[Any], dtype: np.dtype = INT64) -> Buffer:
        """A short vector. Among float64, an int stands for the bits of an int64."""
        if self.symbols is None or not symbolic.is_symbolic(*values):
            with np.errstate(over="ignore"):
                bits = (
                    values if dtype == INT64 else [np.int64(x).view(dtype) if isinstance(x, int) else x for x in values]
                )
                return self.fixed(np.array(bits, dtype))
        storage = Storage(slot=SIZES)
        storage.numbers = self._tape.singles(values) if dtype == FLOAT32 else list(values)
        return Buffer(storage, (len(values),), (1,), dtype)

    def tables(
        self, kernel: str, dtype: np.dtype, made: dict[str, tuple[int, np.dtype]], /, **arguments: Any
    ) -> list[Buffer]:
        """Vectors that a kernel fills from sizes alone, given by their lengths and dtypes. Plain sizes do that now."""
        sizes = [*arguments.values(), *(length for length, _ in made.values())]
        is_plain = not symbolic.is_symbolic(*sizes) and all(x.storage.slot == FIXED for x in sizes if type(x) is Buffer)
        if is_plain:
            b, tables = Builder(), [self.fixed(aligned_empty((length,), kind)) for length, kind in made.values()]
        else:
            b, tables = self, [self.temp((length,), kind) for length, kind in made.values()]
        b.emit(kernel, dtype, **dict(zip(made, tables)), **arguments)
        if is_plain:
            b.assemble([]).run((), native.Workspace(), None, False)
        return tables

    def temp(self, shape: Shape, dtype: np.dtype, order: Shape | None = None) -> Buffer:
        check_size(shape, dtype.itemsize)
        return Buffer(
            Storage(select(self.runs_if, prod(shape) * dtype.itemsize, 0)), shape, dense_strides(shape, order), dtype
        )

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

    def cases(self, condition: Any) -> Iterator[bool]:
        """Each outcome that the condition can have. What is emitted for one runs only at the sizes that give it.

        A plain `if` would make a guard, and a plan for each outcome. The loop's body must not return or break.
        """
        if self.symbols is None or type(condition) is not Size or condition.bounds[0] == condition.bounds[1]:
            yield bool(condition)
            return
        symbols, outer = condition.symbols, self.runs_if
        for outcome in True, False:
            with symbols.assuming(condition, outcome):
                self.runs_if = symbols.condition
                yield outcome
        self.runs_if = outer

    def task_goal(self, cycles: float) -> int:
        return task_goal(self.threads, cycles)

    def block(self, items: int, cycles: float, multiple: int = 1) -> int:
        """The items of one task, when all of them take `cycles`."""
        return even_block(items, ceil_div(items, self.task_goal(cycles)), multiple)

    @staticmethod
    @cached
    def split_count(items: int, cycles: float, partial_bytes: int, run: float = 1) -> int:
        """Split-K: how many partial sums a long sum has. That follows the shape alone, and never the thread count.

        The kernel adds to its part once for every `run` items, and no part takes more than LONGEST_CHAIN of those.
        """
        worth = clipped(floor(cycles / Target.SMALLEST_SPLIT), 1, Target.SPLIT_BYTES // maximum(partial_bytes, 1))
        most = minimum(minimum(Target.MOST_SPLITS, items), worth)
        for_threads = 1 << most.bit_length() >> 1  # a power of two divides evenly among most teams
        return maximum(for_threads, minimum(items, ceil(items / (run * Target.LONGEST_CHAIN))))

    def split(self, items: int, cycles: float, partial_bytes: int, multiple: int = 1, run: float = 1) -> int:
        """The items of one such split."""
        items = maximum(items, 1)
        count = self.split_count(items, cycles, partial_bytes, maximum(run, 1))
        return round_up(ceil_div(items, maximum(count, 1)), multiple)

    def emit(
        self,
        kernel: str,
        dtype: np.dtype,
        tasks: int = 1,
        cycles: float = 0,
        /,
        **arguments: Any,
    ) -> None:
        """Appends a primitive. The keywords are the kernel's fields, and four optional ones.

        `scratch` lists the bytes that a task carves from its thread's scratch. `detail` and `flops` are for readers.
        With several `rounds`, a kernel's task numbers run on through all of them.
        """
        scratch, detail, flops = arguments.pop("scratch", ()), arguments.pop("detail", ("",)), arguments.pop("flops", 0)
        rounds = arguments.pop("rounds", 1)
        if type(tasks) is not Size and tasks == 0:
            return
        stride, storage = 0, None
        if self.runs_if is not True:
            tasks = select(self.runs_if, tasks, 0)
        if scratch:
            stride = sum([ceil_div(part, arena.LINE) for part in scratch]) * arena.LINE
            stride = select(self.runs_if, stride, 0)
            check_size((stride, self.threads), 1)
            storage = Storage(stride * self.threads)
        text = f"{detail[0]} {dtype.names[0]}" if dtype.names else detail[0]
        for name in "bias", "addend", "gate", "gelu":
            if arguments.get(name) is not None:
                text += f" +{name}"
        if "low" in arguments:
            text += " +clip"
        if arguments.get("activation"):
            text += f" +{arguments['activation'].name.lower()}"
        if "ceiling" in arguments:
            text, detail = text + " up to {:g}", (*detail, arguments["ceiling"])
        primitive = Planned(kernel, (text, *detail[1:]), tasks, self.layers, flops, rounds)
        self.calls.append(Call(primitive, self.table(dtype).kernel(kernel), arguments, storage, stride, cycles))

    def end_wave(self) -> None:
        """What follows will wait for all that is there, whatever it touches."""
        if self.calls:
            self.calls[-1].ends_wave = True

    def guard(self, explain: Callable[..., Exception], *sizes: int) -> dict[str, Any]:
        """The `guard` of a kernel that checks users' values. All its tasks that fail must report the same.

        `explain` makes its error from the sizes, a position and a value.
        """
        self._checks.append(Check(explain, sizes))
        return dict(fault=Buffer(Storage(slot=FAULT), (3,), (1,), INT64), number=len(self._checks))

    def emit_flat(self, kernel: str, like: Buffer, vector_cycles: float, **arguments: Any) -> None:
        """Appends a primitive that walks dense arrays of one layout element by element."""
        cycles = like.size / self.table(like.dtype).lanes * vector_cycles
        block = self.block(like.size, cycles, Target.FLAT_BLOCK)
        arguments.setdefault("detail", ("{}", like.size))
        self.emit(kernel, like.dtype, ceil_div(like.size, block), cycles, size=like.size, block=block, **arguments)

    def assemble(self, outputs: Sequence[Buffer | None]) -> Program:
        for weights in self._stored:
            weights.drop_unread_floats()
        return Program(
            self.calls, self._saved, self.input_count, outputs, self.threads, self._checks, self._tape, self.cursors,
            self.hosts,
        )  # fmt: skip
