from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, Protocol, TypeVar

import numpy as np
from typing_extensions import Self

_Result = TypeVar("_Result")

MAX_THREADS: int
PRIMITIVE_BYTES: int
TAPE_OPERATIONS: list[str]  # by their codes in include/fastops/sizes.h

def built_isas() -> list[tuple[str, bool]]:
    """Each instruction set's name, best first, and whether this machine runs it."""

def choose_isa(index: int) -> None: ...
def current_isa() -> int: ...
def built_forms() -> list[tuple[str, str, str, bool, bool, int]]:
    """The fields of each `fo_form` in include/fastops/table.h, best first."""

def table_address(isa: int, itemsize: int) -> int: ...
def read_table(address: int) -> tuple[int, bool, bool, int, list[int], dict[str, tuple[str, int, int]]]:
    """The numbers of an `fo_table`, each tile width's rows, and each kernel's C fields, their size and address."""

def openmp_version() -> int: ...
def describe_cpu(number: int, core: int, speed: int) -> None: ...
def count_cores(cpus: set[int]) -> int: ...
def init_team(requested: int, quota: int) -> None: ...
def set_team_size(threads: int) -> None: ...
def team_size() -> int: ...
def openmp_limit() -> int: ...
def team_limit() -> int: ...
def set_team_limit(threads: int) -> None: ...
def bound_cpus() -> set[int]:
    """The CPUs among which OpenMP binds its threads, if it does; see include/fastops/team.h."""

def affinity() -> set[int]:
    """The CPUs that this thread may run on; none where the system does not say."""

def sysctl(name: str) -> int: ...
def is_early_intel() -> bool: ...
def address_of(array: np.ndarray) -> int: ...
def signature(arrays: tuple[Any, ...]) -> bytes | None:
    """What a plan depends on: the instruction set, the thread count, and each array's dtype, shape and strides.

    None unless every item is None or an aligned, native-order `ndarray`.
    """

def without_sizes(signature: bytes) -> tuple[int, ...]:
    """The instruction set, the thread count, and each array's dtype and rank."""

def with_headroom(nbytes: int) -> int:
    """What to allocate for a block that has grown, and so may grow again."""

# Each is called with the executable and the seconds of each of its primitives, after every run.
observers: set[Callable[[Any, np.ndarray], None]]
task_observers: set[Callable[[Any, np.ndarray], None]]  # the same with the seconds of each task, in running order

class Layout:
    """A dense array to be made; strides count elements. If symbolic, each number is a place among a tape's outputs."""

    dtype: np.dtype
    def __init__(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, is_symbolic: bool = False
    ) -> None: ...
    def sizes(self) -> tuple[int, ...]: ...
    def allocate(self, aligned: bool = True) -> np.ndarray: ...

class Workspace:
    """Blocks of bytes that runs borrow; runs at the same time get one each."""

    def __init__(self, largest_kept: int = ...) -> None: ...
    def take(self, nbytes: int) -> np.ndarray: ...
    def give(self, block: np.ndarray) -> None: ...

class Arena:
    """Gives each of at most so many blocks the first gap that it fits, as a tape does."""

    def __init__(self, blocks: int) -> None: ...
    def place(self, nbytes: int) -> int: ...
    def vacate(self, offset: int, nbytes: int) -> None: ...
    def size(self) -> int: ...

class Tape:
    """The steps of include/fastops/sizes.h. Its registers are the words, the constants, and each step's result."""

    def __init__(self, words: int, constants: bytes, steps: bytes, outputs: bytes, blocks: int) -> None: ...

class _TapeWriter(Protocol):
    def index_of(self, number: Any, is_float: bool, /) -> int:
        """Its place among the outputs, or 0 for a plain number."""

    def finish(self) -> Tape | None:
        """None for a program of one size."""

class Executable:
    """Primitives as include/fastops/stream.h describes them.

    Each is (kind, address, tasks, rounds, scratch stride, each field's word, the fields that are doubles, arguments,
    scratch, ends wave). An argument is a number, None or a Buffer, and the scratch a Storage or None; all have their
    places. Slots 0 to 3 are zero, the transient arena, the fault and the sizes; then come the inputs, the outputs and
    the cursors. Each of `hosts` is a function, and the cursor and the layout of each array that it is called with.
    The `figures` are the threads that it repays and those that it may have, the cycles that they share, and the bytes
    of the transient and the saved arena.
    When a check fails, the dense arrays `restored` get their values back, and `run` raises what the subclass's
    `explain(check, position, value)` returns. They do so too when a host's function raises.
    """

    threads: int
    transient_bytes: int
    saved_bytes: int
    words: bytes  # of the call that this copy is for; empty for a program of one size
    size_bytes: int  # what a copy holds of its own
    restored: tuple[np.ndarray, ...]
    outline: list[tuple[int, int, bool]]  # each primitive's tasks and rounds, and whether it ends its wave
    used: int  # larger for an executable that was made or run later
    def __init__(
        self,
        primitives: Sequence[tuple[int, int, int, int, int, dict[str, int], frozenset[str], dict[str, Any], Any, bool]],
        figures: tuple[int, int, int, int, int],
        input_count: int,
        layouts: tuple[Layout | None, ...],
        restored: tuple[np.ndarray, ...],
        tape: _TapeWriter,
        cursor_count: int,
        hosts: tuple[tuple[Callable[..., object], tuple[tuple[int, Layout], ...]], ...],
    ) -> None: ...
    def at(self, words: bytes) -> Self | None:
        """A copy for the call that these describe. None if a guard fails, or the arithmetic overflows."""

    def layout(self, output: int) -> Layout: ...
    def run(
        self, inputs: tuple[Any, ...], workspace: Workspace, out: np.ndarray | None = None, is_timed: bool = True
    ) -> tuple[Any, ...]:
        """Returns the outputs. The inputs must have the signature that was planned for, and `out` pass `can_write`."""

    def can_write(self, out: Any, inputs: tuple[Any, ...], in_place: bool) -> bool: ...

class Dispatcher:
    """Runs `programs[options, signature(arrays)]`, or else calls the subclass's `prepare_and_run`."""

    workspace: Workspace
    in_place: bool
    def __init__(self, programs: dict[Any, Any], workspace: Workspace, in_place: bool) -> None: ...
    def run(self, options: tuple[Any, ...], arrays: tuple[Any, ...], out: Any = None) -> tuple[Any, ...]: ...

class Gate:
    """A context that raises RuntimeError when it is entered twice at once."""

    def __init__(self, name: str) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...

def read(file: int, start: int, count: int, target: np.ndarray | None, earlier: int | None) -> int | None:
    """Reads bytes into `target`, or drops them. An `earlier` checksum goes on over them. Raises EOFError or OSError."""

def checksum(array: np.ndarray, earlier: int = 0) -> int:
    """The CRC-32C of its bytes in C order, after bytes whose checksum was `earlier`."""

ABSENT: Any  # what a guard finds where there is no value

def class_attribute(kind: type, name: str) -> Any:
    """As the class or a base stores it, or ABSENT. No descriptor runs."""

def instance_dict(thing: object) -> dict[str, Any] | None:
    """Its `__dict__`, without running any code of its class's."""

class Guard:
    """Holds while `fetch` gives what it gave at first: that object, or an equal number, text or tuple."""

    holder: Any
    key: Any
    expected: Any
    def __init__(self, holder: Any, key: Any = None) -> None: ...
    def fetch(self) -> Any: ...

class ItemGuard(Guard):
    """Of a dict and a key."""

class CellGuard(Guard):
    """Of a closure's cell."""

class ClassGuard(Guard):
    """Of `class_attribute(holder, key)`."""

class AttributeGuard(Guard):
    """Of `getattr(holder, key)`."""

class CallGuard(Guard):
    """Of `key(holder)`."""

class FunctionGuard(Guard):
    """Of a Python function's code and defaults."""

class ContentsGuard(Guard):
    """Of a collection's items, or of a dict's keys and values."""

class LayoutGuard(Guard):
    """Of an array's address, dtype, shape and strides."""

class ChecksumGuard(Guard):
    """Of an array's contents."""

class Guards:
    passes: int  # how often `hold` was true
    def __init__(self, members: Iterable[Guard] = ()) -> None: ...
    def hold(self) -> bool: ...
    def failed(self) -> Guard | None: ...
    def clear(self, *_: object) -> None:
        """Lets go of all that they refer to. They never hold again."""

class Attention(IntEnum):
    """What a Watcher reports of a module's functions."""

    IGNORED = 0
    BUILTINS = 1  # the built-in functions that they call
    WATCHED = 2  # those, and their own calls
    MUTED = 3  # nothing, not even of the functions that they call
    AS_CALLER = 4

class Watcher:
    """Reports this thread's calls to its subclass, by the `attention` for each module's name.

    `attention_for(frame)` is asked about other modules. `entered(frame)` is called as a watched function starts or
    resumes, and returns the attention for it. `called_builtin(frame, function)` is called before that runs.
    """

    def __init__(self, attention: dict[Any, Attention]) -> None: ...
    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def run(self, function: Callable[[], Any]) -> tuple[Any, bool]:
        """Its result, and whether all of it was seen. Under a debugger's prompt, for one, Python calls no hooks."""

def attribute_hook(active: ContextVar[Any], report: Callable[[Any, Any, str], Any]) -> Callable[[Any, str], Any]:
    """A `__getattribute__` that asks `report(tracer, thing, name)` while the active tracer is in a user's code."""

def without_collecting(function: Callable[..., _Result], *args: Any) -> _Result:
    """Calls it with the garbage collector paused."""
