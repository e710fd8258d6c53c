"""Finds users' code that a trace would silently freeze."""

from collections.abc import Callable

from fastops._compile.compare import outline
from fastops._run.model_trace import ModelTrace


class Vetting:
    """Users' code is traced twice at first. If the traces differ, it computes something that a plan would freeze."""

    MOST_STATES = 64

    def __init__(self, name: str) -> None:
        self._name, self._states = name, set[int]()

    def trace(self, record: Callable[[], ModelTrace]) -> ModelTrace:
        first = record()
        if first.ran_users_code and first.reads.state not in self._states:
            second = record()
            if first.parameters.keys() != second.parameters.keys():
                raise TypeError(
                    f"{self._name}: it uses other Parameters each time it runs; make layers and Parameters in __init__"
                )
            if _outline(first) != _outline(second):
                raise TypeError(
                    f"{self._name}: it computes something else each time it runs, but is traced once. NumPy's random "
                    "numbers would be the same at every step: use F.randn_like or F.rand_like, or pass them in"
                )
            if len(self._states) >= self.MOST_STATES:
                self._states.clear()
            self._states.add(first.reads.state)
        return first


def _outline(trace: ModelTrace) -> object:
    return outline(trace.graph, [each.value for each in trace.exits])
