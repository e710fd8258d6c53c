"""Tells users, once, when their code is traced again and again."""

import sys
import warnings
from typing import Any, Protocol

from fastops._core import native
from fastops._guards.recorder import Outside
from fastops._trace.structure import Structure
from fastops._trace.trace import users_frame

FEWEST_CALLS = 10  # a plan that served fewer has not repaid its tracing
MOST_IN_A_ROW = 8  # of such plans, before the warning


class PerformanceWarning(UserWarning):
    """A call gives the right result, but far more slowly than it could."""

    __module__ = "fastops"


class Reading(Protocol):
    outside: Outside
    guards: native.Guards

    def change(self) -> str | None: ...


class Retracing:
    """Of one model, predictor or step."""

    def __init__(self, name: str) -> None:
        self._name, self._in_a_row, self._has_warned = name, 0, False
        self._latest: tuple[Reading, Structure | None] | None = None

    def note(self, reads: Reading, arguments: Structure | None) -> None:
        """Call it for each new trace, with the form of its (args, kwargs)."""
        if self._has_warned:
            return
        latest, self._latest = self._latest, (reads, arguments)
        advice = latest and _advice(*latest, arguments)
        if latest and latest[0].guards.passes >= FEWEST_CALLS:
            self._in_a_row = 0
        elif advice:
            self._in_a_row += 1
        if self._in_a_row >= MOST_IN_A_ROW:
            self._has_warned, self._latest = True, None
            message = f"{self._name} is traced again and again, which takes milliseconds each time, because {advice}"
            warnings.warn(message, PerformanceWarning, _users_level())


def _advice(earlier: Reading, earlier_arguments: Structure | None, arguments: Structure | None) -> str | None:
    if culprit := earlier.outside.unwatchable:
        return f"changes of {culprit} cannot be watched. Read it outside, and pass in the array or float that you need"
    if culprit := earlier.change():
        return f"{culprit} keeps changing. Pass it as an argument, an array or a float; or keep it in a buffer"
    for (name, old), (_, new) in zip(_named(earlier_arguments), _named(arguments)):
        if old != new and old.parts is new.parts is None and old.kind is new.kind:
            return f"{name} keeps changing, and is now {new.keys!r}. Pass a number as a float or in an array"
    return None


def _named(arguments: Structure | None) -> list[tuple[str, Structure]]:
    if arguments is None:
        return []
    args, kwargs = arguments.parts or ()
    keywords: Any = kwargs.keys
    names = [*(f"argument {place + 1}" for place in range(len(args.parts or ()))), *keywords]
    return list(zip(names, [*(args.parts or ()), *(kwargs.parts or ())]))


def _users_level() -> int:
    level, frame, wanted = 1, sys._getframe(1), users_frame()
    while frame is not wanted and frame.f_back:
        level, frame = level + 1, frame.f_back
    return level
