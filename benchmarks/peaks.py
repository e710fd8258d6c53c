"""The machine's limits, which speeds are stated as shares of."""

from collections.abc import Callable
from time import monotonic

import numpy as np
from worker import seconds_per_call

from fastops._core import native
from fastops._plan import maps
from fastops._plan.builder import Builder

CHAINS = 12  # PEAK_CHAINS of fastops/kernels/peak.c
PAUSE = 25  # seconds between two measurements


def _best_seconds(step: Callable[[], object]) -> float:
    return min(seconds_per_call(step, 0.1) for _ in range(5))


def _fma_rate(dtype: np.dtype) -> float:
    b, repeats = Builder(), 200_000
    tasks = 8 * b.threads
    y = b.temp((tasks,), dtype)
    b.emit("fma_peak", dtype, tasks, tasks * repeats, y=y, repeats=repeats, factor=0.5)
    program, workspace = b.assemble([y]), native.Workspace()
    return 2 * tasks * repeats * CHAINS * b.table(dtype).lanes / _best_seconds(lambda: program.run((), workspace))


def _copy_rate() -> float:
    x, out = np.ones(1 << 26, np.float32), np.ones(1 << 26, np.float32)
    b = Builder()
    from_x, to = b.input(x), b.input(out)
    maps.emit(b, to.dtype, [maps.Instruction("copy", (0,), 1)], [from_x], [], {1: to})
    program, workspace = b.assemble([]), native.Workspace()
    return 2 * x.nbytes / _best_seconds(lambda: program.run((x, out), workspace))


class Peaks:
    """The best rates of a whole run, since a host's other guests can take half of a core for minutes."""

    def __init__(self, dtype: str) -> None:
        self._dtype, self._measured = np.dtype(dtype), monotonic()
        self.flops = _fma_rate(self._dtype)  # a second, of multiply-adds in registers, on the chosen instruction set
        self.bytes = _copy_rate()  # a second, read and written, of a pass over arrays far larger than the cache

    def update(self) -> None:
        if monotonic() > self._measured + PAUSE:
            self.flops, self.bytes = max(self.flops, _fma_rate(self._dtype)), max(self.bytes, _copy_rate())
            self._measured = monotonic()
