"""Where the time goes, primitive by primitive."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._plan.pipeline import Primitive


class Timing(NamedTuple):
    primitive: Primitive
    calls: int
    seconds: float  # of all calls together


class Profile:
    """Prints as a table of the primitives in running order, and then of each kernel's total."""

    def __init__(self) -> None:
        self._runs: dict[Any, tuple[int, Any]] = {}
        self._lock = Lock()  # any thread may record

    @property
    def timings(self) -> list[Timing]:
        return [
            Timing(primitive, calls, float(seconds))
            for program, (calls, times) in self._runs.copy().items()
            for primitive, seconds in zip(program.primitives, times)
        ]

    def __str__(self) -> str:
        timings, kernels = self.timings, dict[str, float]()
        total = sum(timing.seconds for timing in timings) or 1
        lines = [" µs/call   calls   share  GFLOP/s  primitive"]
        for primitive, calls, seconds in timings:
            kernels[primitive.kernel] = kernels.get(primitive.kernel, 0) + seconds
            rate = f"{primitive.flops * calls / seconds / 1e9:.0f}" if primitive.flops and seconds else ""
            lines.append(f"{seconds / calls * 1e6:8.1f} {calls:7} {seconds / total:7.1%} {rate:>8}  {primitive}")
        lines.append("\n      ms   share  kernel")
        for kernel, seconds in sorted(kernels.items(), key=lambda item: -item[1]):
            lines.append(f"{seconds * 1e3:8.2f} {seconds / total:7.1%}  {kernel}")
        return "\n".join(lines)

    def _record(self, program: Any, times: np.ndarray) -> None:
        with self._lock:
            calls, before = self._runs.get(program, (0, 0))
            self._runs[program] = calls + 1, before + times


@contextmanager
def profile() -> Iterator[Profile]:
    """Times every primitive that the process runs inside the `with` block: layers, losses and optimizers alike."""
    report = Profile()
    try:
        native.observers.add(report._record)
        yield report
    finally:
        native.observers.discard(report._record)
