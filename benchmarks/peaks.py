"""The machine's limits, which speeds are stated as shares of."""

from typing import NamedTuple

import numpy as np
from worker import seconds_per_call

from fastops._core import native
from fastops._plan import maps
from fastops._plan.builder import Builder

CHAINS = 12  # PEAK_CHAINS of fastops/kernels/peak.c


class Peaks(NamedTuple):
    flops: float  # a second, of multiply-adds in registers, on the chosen instruction set
    bytes: float  # a second, read and written, of a streaming pass over arrays far larger than the cache


def measure(dtype: str) -> Peaks:
    b, kind, rounds = Builder(), np.dtype(dtype), 200_000
    tasks = 8 * b.threads
    y = b.temp((tasks,), kind)
    b.emit("fma_peak", kind, tasks, tasks * rounds, y=y, rounds=rounds, factor=0.5)
    program, workspace = b.assemble([y]), native.Workspace()
    flops = 2 * tasks * rounds * CHAINS * b.table(kind).lanes
    x, out = np.ones(1 << 26, np.float32), np.ones(1 << 26, np.float32)
    b = Builder()
    from_x, to = b.input(x), b.input(out)
    maps.emit(b, to.dtype, [maps.Step("copy", (0,), 1)], [from_x], [], {1: to})
    copy = b.assemble([])
    best = [
        min(seconds_per_call(step, 0.1) for _ in range(5))
        for step in (lambda: program.run((), workspace), lambda: copy.run((x, out), workspace))
    ]
    return Peaks(flops / best[0], 2 * x.nbytes / best[1])
