"""Tells users, once, when their code is traced again and again."""

import sys
import warnings
from typing import Any

from fastops._run.arguments import StaticArguments
from fastops._run.guards import Guards
from fastops._trace.structure import Structure
from fastops._trace.tracer import users_frame

FEWEST_CALLS = 10  # a plan that served fewer has not repaid its tracing
MOST_IN_A_ROW = 8  # of such plans, before the warning
KEEPING_SIZES_FREE = (
    "Write x.shape[0] for len(x), give like=x to np.arange and np.zeros, and slice a buffer or F.detach(array), "
    "not a plain array"
)


class PerformanceWarning(UserWarning):
    """A call gives the right result, but far more slowly than it could."""

    __module__ = "fastops"


class Retracing:
    """Counts the short-lived plans of one model, predictor or step."""

    def __init__(self, name: str) -> None:
        self._name, self._in_a_row, self._has_warned = name, 0, False
        self._latest: tuple[Guards, Structure | None] | None = None

    def note(self, guards: Guards, static: StaticArguments | None, culprit: str = "") -> None:
        """Call it for each new trace. A `culprit` says why each size needs its own."""
        if self._has_warned:
            return
        arguments = static.structure if static else None
        latest, self._latest = self._latest, (guards, arguments)
        advice = latest and (_advice(*latest, arguments) or (culprit and f"{culprit}. {KEEPING_SIZES_FREE}"))
        if latest and latest[0].outside.guards.passes >= FEWEST_CALLS:
            self._in_a_row = 0
        elif advice:
            self._in_a_row += 1
        if self._in_a_row >= MOST_IN_A_ROW:
            self._has_warned, self._latest = True, None
            message = f"{self._name} is traced again and again, which takes milliseconds each time, because {advice}"
            warnings.warn(message, PerformanceWarning, _users_level())


def _advice(earlier: Guards, earlier_arguments: Structure | None, arguments: Structure | None) -> str | None:
    if culprit := earlier.outside.unwatchable:
        return f"changes of {culprit} cannot be watched. Read it outside, and pass in the array or float that you need"
    if culprit := earlier.change():
        return f"{culprit} keeps changing. Pass it as an argument, an array or a float; or keep it in a buffer"
    for (name, old), (_, new) in zip(_named(earlier_arguments), _named(arguments)):
        if old != new and old.parts is new.parts is None and old.kind is new.kind:
            return f"{name} keeps changing, and is now {new.keys!r}. Pass it as a number or in an array"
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
