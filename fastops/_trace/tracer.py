"""The state of one recording: its graph, and all that the traced code reads without being passed it."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import ref

import numpy as np

from fastops._graph.graph import Graph
from fastops._graph.value import Value
from fastops._guards.recorder import Recorder
from fastops._ops.elementwise import cast
from fastops._ops.host import Kinds
from fastops._support import checks
from fastops._support.arrays import FLOAT32, FLOAT64, INT64, Prepared, Shape, aligned_copy

Result = TypeVar("Result")
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Learned(Protocol):
    """A Parameter."""

    _data: np.ndarray


class Stream(Protocol):
    """A stream of random numbers."""

    state: np.ndarray


class Frozen(NamedTuple):
    """What the plans of one predictor share."""

    prepared: dict[int, Prepared]  # by the id of each array of its state; it is one dict for all
    winograd: bool
    precision: str | None = None
    plain_arrays: frozenset[int] = frozenset()  # the ids of all other arrays that the snapshot holds


class Tracer:
    def __init__(self, dtype: np.dtype) -> None:
        self.graph, self.recorder = Graph(), Recorder()
        self.dtype = dtype  # of parameters, and of floats that come from integers; each Module sets its own
        self.scope = object()  # of new values: the trace's, or a body's. Holding the tracer would make a cycle
        self.open_scopes = {self.scope}
        self.stream: Stream | None = None  # that noise is drawn from; each Module has its own
        self.in_users_code = self.ran_users_code = False

        self.frozen: dict[int, Prepared] = {}  # by the ids of predictors' arrays
        self.parameters: dict[Any, Value] = {}  # by Parameter, of those that are not frozen
        self.buffers: dict[int, Value] = {}  # by the id of the array
        self.writable: dict[int, tuple[Any, Value]] = {}  # by the same: users' traced value of one, and its first value
        self.streams: dict[Any, None] = {}  # in the order in which they take new keys
        self.refreshes: list[Callable[[], object]] = []  # to be called before each run
        self.editable: set[Value] = set()  # the held arrays of users', which may change between forward and backward
        self.overwritten: list[tuple[ref[np.ndarray], str, FrameType]] = []  # by `array += x`, with that line
        self.known: dict[tuple[object, int], Any] = {}  # see `once_a_trace`
        self.made_here: dict[int, Any] = {}  # the layers that the traced code has constructed, by id
        self.foreseen: Sequence[tuple[Kinds, tuple[Shape, ...]]] = ()  # of each host node whose results are learned
        self.learned_count = 0  # of those nodes, so far
        self.cuts: object = None  # the model that may cut the trace at them: a predictor's own, if it has no taps
        self.next_cut: Callable[..., Any] | None = None  # what stands in for `learn` at the next one

    @property
    def bodies(self) -> int:
        """Of loops and branches, that are open."""
        return len(self.open_scopes) - 1

    def parameter(self, parameter: Learned) -> Value:
        value = self.graph.hold(parameter._data, self.frozen.get(id(parameter._data)))
        if id(parameter._data) not in self.frozen:
            self.parameters[parameter] = value
        return value

    def buffer(self, array: np.ndarray) -> Value:
        """An array whose edits show in the next run."""
        if id(array) not in self.buffers:
            self.buffers[id(array)] = self._held_buffer(array)
        return self.buffers[id(array)]

    def is_buffer(self, value: Value) -> bool:
        """Whether it is the present value of a buffer that may be written."""
        return any(x.value is value for x, _ in self.writable.values())

    def _held_buffer(self, array: np.ndarray) -> Value:
        """Kernels read one of an odd dtype from a copy."""
        if array.dtype in (FLOAT32, FLOAT64, INT64) and array.flags.c_contiguous:
            return self.graph.hold(array, self.frozen.get(id(array)))
        dtype = INT64 if array.dtype.kind in "iu" else self.dtype
        if id(array) in self.frozen:
            return self.graph.constant(array, dtype)
        self.refreshes.append(partial(np.copyto, copy := aligned_copy(array, dtype), array, "unsafe"))
        return self.graph.hold(copy)

    def constant(self, array: np.ndarray, dtype: np.dtype) -> Value:
        """An array from outside is read in place, in every run, where that saves comparing it before each."""
        is_readable = array.ndim and array.size and array.dtype in (FLOAT32, FLOAT64, INT64) and array.flags.aligned
        if is_readable and not self.graph.for_file and self.recorder.may_hold(array):
            self.editable.add(value := self.graph.hold(array))
            return cast(value, dtype)
        return self.graph.constant(checks.integers("an integer", array) if dtype == INT64 else array, dtype)

    def noise_state(self) -> Value:
        assert self.stream is not None
        self.streams[self.stream] = None
        return self.graph.hold(self.stream.state)

    @contextmanager
    def users_code(self, dtype: np.dtype, stream: Stream | None) -> Iterator[None]:
        """The block runs a Module's forward, or a step's loss."""
        before = self.dtype, self.stream, self.in_users_code
        self.dtype, self.stream, self.in_users_code = dtype, stream, True
        try:
            yield
        finally:
            self.dtype, self.stream, self.in_users_code = before

    @contextmanager
    def serving(self, frozen: Frozen | None) -> Iterator[None]:
        """The block runs a predictor's layers. With None it changes nothing."""
        graph = self.graph
        before = graph.is_serving, graph.winograd, graph.precision
        if frozen is not None:
            self.frozen.update(frozen.prepared)
            self.recorder.trust(frozen.plain_arrays)
            graph.is_serving, graph.winograd, graph.precision = True, frozen.winograd, frozen.precision
        try:
            yield
        finally:
            graph.is_serving, graph.winograd, graph.precision = before


def once_a_trace(method: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """For what a layer is slow to find out. Traced code can change no layer but those that it makes."""

    @wraps(method)
    def remembered(layer: Any) -> Result:
        if (tracer := ACTIVE.get()) is None or id(layer) in tracer.made_here:
            return method(layer)
        if (key := (method, id(layer))) not in tracer.known:
            tracer.known[key] = method(layer), layer  # which keeps its id from being reused
        return tracer.known[key][0]

    return remembered


def users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame


def users_caller(callers: Sequence[tuple[FrameType, int]]) -> tuple[FrameType, int] | None:
    """The innermost frame and line that is neither ours nor NumPy's, if it is inside the trace."""
    for frame, line in callers:
        if frame.f_code.co_name == "in_charge_of":
            break
        if not frame.f_code.co_filename.startswith((PACKAGE, os.path.dirname(np.__file__) + os.sep)):
            return frame, line
    return None


ACTIVE: ContextVar[Tracer | None] = ContextVar("the tracer that is recording", default=None)
EAGER: ContextVar[bool] = ContextVar("whether a Module's forward is running on real arrays", default=False)
