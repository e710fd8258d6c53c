"""Where the time goes, primitive by primitive."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import add
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._plan.pipeline import Planned, Primitive, described
from fastops._run import timing


class _Row(NamedTuple):
    primitive: Primitive
    calls: int
    seconds: float  # of all calls together


class Timing(_Row):
    skipped = 0.0  # the share of the primitive's multiply-adds that were left out, since a factor was zero


class Profile:
    """Prints as a table of the primitives in running order, and then of each kernel's total.

    Tracing and planning come first, as rows of their own. A primitive that ran at several sizes shows the last.
    """

    def __init__(self) -> None:
        self._planning: dict[str, tuple[int, float]] = {}
        self._runs: dict[int, tuple[list[Planned], dict[bytes, tuple[int, Any]]]] = {}  # by program, and by its words
        self._lock = Lock()  # any thread may record

    @property
    def timings(self) -> list[Timing]:
        with self._lock:
            return [each for planned, runs in self._runs.values() for each in _timings(planned, runs)]

    @property
    def skipped(self) -> float:
        """The share of all multiply-adds that were left out, since a factor was zero."""
        work = [(each.primitive.flops * each.calls, each.skipped) for each in self.timings]
        return sum(flops * share for flops, share in work) / (sum(flops for flops, _ in work) or 1)

    @property
    def planning(self) -> list[Timing]:
        """The rows "tracing" and "planning", where there was any. Each call is one trace, or one plan."""
        with self._lock:
            return [Timing(Primitive(name, "", 0, ()), *totals) for name, totals in self._planning.items()]

    def __str__(self) -> str:
        timings, kernels = [*self.planning, *self.timings], dict[str, float]()
        total = sum(each.seconds for each in timings) or 1
        lines = [" µs/call   calls   share  GFLOP/s  skipped  primitive"]
        for each in timings:
            (primitive, calls, seconds), skipped = each, f"{each.skipped:.0%}" if each.skipped else ""
            kernels[primitive.kernel] = kernels.get(primitive.kernel, 0) + seconds
            rate = f"{primitive.flops * calls / seconds / 1e9:.0f}" if primitive.flops and seconds else ""
            name = primitive if primitive.tasks else primitive.kernel
            lines.append(
                f"{seconds / calls * 1e6:8.1f} {calls:7} {seconds / total:7.1%} {rate:>8} {skipped:>8}  {name}"
            )
        lines.append("\n      ms   share  kernel")
        for kernel, seconds in sorted(kernels.items(), key=lambda item: -item[1]):
            lines.append(f"{seconds * 1e3:8.2f} {seconds / total:7.1%}  {kernel}")
        if self.skipped:
            lines.append(f"\n{self.skipped:.0%} of all multiply-adds were skipped, since a factor was zero.")
        return "\n".join(lines)

    def _record(self, program: Any, measures: np.ndarray) -> None:
        """Each primitive has a row of `measures`: its seconds, and the multiply-adds that it skipped."""
        with self._lock:
            _, runs = self._runs.setdefault(id(program.planned), (program.planned, {}))
            calls, before = runs.pop(program.words, (0, 0))
            runs[program.words] = calls + 1, before + measures

    def _record_planning(self, activity: str, seconds: float) -> None:
        with self._lock:
            calls, before = self._planning.get(activity, (0, 0))
            self._planning[activity] = calls + 1, before + seconds


def _timings(planned: list[Planned], runs: dict[bytes, tuple[int, Any]]) -> list[Timing]:
    """A primitive's `flops` are the mean of its calls."""
    found: dict[int, tuple[Primitive, Any]] = {}
    for words, (calls, measures) in runs.items():
        for place, (primitive, (seconds, skipped)) in enumerate(zip(described(planned, words), measures.tolist())):
            if primitive.tasks:
                own = calls, seconds, primitive.flops * calls, 2 * skipped
                found[place] = primitive, [*map(add, own, found[place][1])] if place in found else own
    timings = []
    for _, (primitive, (calls, seconds, flops, skipped)) in sorted(found.items()):
        timings.append(Timing(primitive._replace(flops=flops // calls), calls, seconds))
        timings[-1].skipped = skipped / max(flops, 1)
    return timings


@contextmanager
def profile() -> Iterator[Profile]:
    """Times every primitive that the process runs inside the `with` block: layers, losses and optimizers alike."""
    report = Profile()
    try:
        native.observers.add(report._record)
        timing.observers.add(report._record_planning)
        yield report
    finally:
        native.observers.discard(report._record)
        timing.observers.discard(report._record_planning)
