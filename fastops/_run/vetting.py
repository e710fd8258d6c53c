"""Finds users' code whose changes no guard has seen."""

from collections.abc import Callable

from fastops._compile.compare import outline
from fastops._run.model_trace import ModelTrace


class Vetting:
    """Users' code is traced twice at first. If the traces differ, it computes something that a plan would freeze.

    Code that changes what it reads is left alone: it runs once for each call, and a second run would show.
    """

    MOST_STATES = 64

    def __init__(self, name: str) -> None:
        self._name, self._states = name, set[int]()

    def trace(self, record: Callable[[], ModelTrace]) -> ModelTrace:
        first = record()
        is_new = first.reads.state not in self._states or any(each.parameters() for each in first.made_here.values())
        if first.ran_users_code and is_new and first.reads.is_steady():
            self.compare(first, record())
            if len(self._states) >= self.MOST_STATES:
                self._states.clear()
            self._states.add(first.reads.state)
        return first

    def compare(self, first: ModelTrace, second: ModelTrace) -> None:
        if first.parameters.keys() != second.parameters.keys():
            raise TypeError(
                f"{self._name}: it uses other Parameters each time it runs; make layers and Parameters in __init__"
            )
        if _outline(first) != _outline(second):
            raise TypeError(
                f"{self._name}: it computes something else each time it runs, but is traced once. Pass in what "
                "changes, and for random numbers use F.randn_like or F.rand_like"
            )


def _outline(trace: ModelTrace) -> object:
    return outline(trace.graph, trace.outputs)
