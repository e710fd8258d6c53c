"""One recording of a function, and the arrays that it reads without being passed them."""

import os
import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from types import FrameType
from typing import Protocol, TypeVar
from weakref import ref

import numpy as np

from fastops._graph.graph import Graph
from fastops._graph.value import Value
from fastops._support import checks
from fastops._support.arrays import FLOAT32, FLOAT64, INT64, Prepared, aligned_copy

Result = TypeVar("Result")
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Learned(Protocol):
    """A Parameter."""

    _data: np.ndarray


class Trace:
    def __init__(self, dtype: np.dtype) -> None:
        self.graph = Graph()
        self.dtype = dtype  # of parameters, and of floats that come from integers; each Module sets its own
        self.token = object()  # its values hold this, and not the trace, which holds them
        self.frozen: dict[int, Prepared] = {}  # by the ids of predictors' arrays, which never change
        self.parameters: dict[Learned, Value] = {}  # those that are not frozen
        self.refreshes: list[partial[None]] = []  # to be called before each run
        self.editable: set[Value] = set()  # the held arrays of users', which may change between forward and backward
        self.overwritten: list[tuple[ref[np.ndarray], str, FrameType]] = []  # by `array += x`, with that line

    def parameter(self, parameter: Learned) -> Value:
        value = self.graph.hold(parameter._data, self.frozen.get(id(parameter._data)))
        if id(parameter._data) not in self.frozen:
            self.parameters[parameter] = value
        return value

    def buffer(self, array: np.ndarray) -> Value:
        """An array whose edits show in the next run. Kernels read one of an odd dtype from a copy."""
        if array.dtype not in (FLOAT32, FLOAT64, INT64) or not array.flags.c_contiguous:
            dtype = INT64 if array.dtype.kind in "iu" else self.dtype
            if id(array) in self.frozen:
                return self.graph.constant(array, dtype)
            source, array = array, aligned_copy(array, dtype)
            self.refreshes.append(partial(np.copyto, array, source, "unsafe"))
        return self.graph.hold(array, self.frozen.get(id(array)))

    def constant(self, array: np.ndarray, dtype: np.dtype) -> Value:
        return self.graph.constant(checks.integers("an integer", array) if dtype == INT64 else array, dtype)

    def is_outside(self, array: np.ndarray) -> bool:
        """Whether the traced code has reached a plain array, rather than made it."""
        return False

    def noise_state(self) -> Value:
        """The state of the stream that noise is drawn from."""
        raise NotImplementedError

    def record(self, function: Callable[[], Result]) -> Result:
        """Runs a function with this trace active. That is in a context of its own, which not even Ctrl-C can leak."""

        def recorded() -> Result:
            ACTIVE.set(self)
            with self.graph.building():
                return function()

        return copy_context().run(recorded)


def users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame


ACTIVE: ContextVar[Trace | None] = ContextVar("the trace that is being recorded", default=None)
EAGER: ContextVar[bool] = ContextVar("whether a Module's forward is running on real arrays", default=False)
