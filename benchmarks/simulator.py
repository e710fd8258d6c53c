"""How jobs would scale to more cores than this machine has. docs/performance.md gives the method and its limits.

A job is planned for n threads and run on the real cores, which gives each task's time. Those tasks are then replayed
on n simulated cores, by the rules of fastops/kernels/host/stream.c.
"""

import heapq
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, product
from math import gcd
from time import perf_counter, sleep
from typing import Any, NamedTuple

import cases
import numpy as np
from libraries import use_fastops
from report import duration, markdown

import fastops as fo
from fastops._core import native
from fastops._plan.builder import Builder

GROUPS, QUICK_VISITS = 8, 4  # as in stream.c
PAUSE = 1.5e-6  # between its other visits: 32 of the slowest pause instructions
SIMULATED_CORES, SECONDS = (8, 32), 30
JOBS = {
    "ResNet-20 step, batch 128": cases.cnn_step("ResNet-20", cases.resnet(3), 128),
    "ResNet-50 on photos, batch 1": cases.SUITES["trained"][0],
    "MiniLM, 1,000 glosses": cases.SUITES["text"][0],
}
Wave = list[np.ndarray]  # the seconds of each primitive's tasks


class Costs(NamedTuple):
    transfer: float  # of a cache line from one core to another
    region: float  # for starting and ending two threads


class Run(NamedTuple):
    """Of one program."""

    threads: int
    outline: list[tuple[int, int, bool]]
    seconds: np.ndarray

    def waves(self) -> Iterator[Wave]:
        members, at = [], 0
        for tasks, rounds, ends_wave in self.outline:
            members += [(tasks, rounds)] * (tasks > 0)
            if ends_wave and members:
                for turn in range(max(rounds for _, rounds in members)):
                    sizes = [tasks for tasks, rounds in members if turn < rounds]
                    yield np.split(self.seconds[at : at + sum(sizes)], np.cumsum(sizes)[:-1])
                    at += sum(sizes)
                members = []


def measure_costs() -> Costs:
    """From waves of two empty tasks. Each wave hands the count of finished tasks over twice."""

    def seconds(threads: int, waves: int) -> float:
        fo.set_num_threads(threads)
        b, dtype = Builder(), np.dtype(np.float32)
        for _ in range(waves):
            b.emit("combine", dtype, 2, 1e6, y=b.temp((1,), dtype), size=0, block=1)
            b.end_wave()
        program, workspace = b.assemble([]), native.Workspace()
        sleep(1)  # a team that gains nothing is sent to rest, so it starts afresh and makes few runs
        return float(np.median([_timed(lambda: program.run((), workspace)) for _ in range(100)]))

    few, many = (seconds(2, waves) - seconds(1, waves) for waves in (1, 201))
    return Costs((many - few) / 400, few)


def _timed(step: Callable[[], Any]) -> float:
    begin = perf_counter()
    step()
    return perf_counter() - begin


def homes_of(wave: Wave, threads: int) -> list[deque[float]]:
    homes, shift = [deque[float]() for _ in range(threads)], 0
    for seconds in wave:
        tasks = len(seconds)
        for task, time in enumerate(seconds.tolist()):
            wide, narrow = ((task + 1) * threads - 1) // tasks, (task * threads // tasks + shift) % threads
            homes[wide if tasks >= threads else narrow].append(time)
        shift += tasks < threads
    return homes


def wave_seconds(wave: Wave, threads: int, transfer: float) -> float:
    """Each write to a counter that others use waits for its line, and those to one counter wait for each other."""
    homes, group_size = homes_of(wave, threads), -(-threads // GROUPS)
    unfinished = [sum(map(len, homes[first : first + group_size])) for first in range(0, threads, group_size)]
    free_at = [0.0] * (len(unfinished) + 1)  # each group's counter, and then the wave's
    stride = next(step for step in count(threads * 3 // 8 | 1) if gcd(step, threads) == 1)

    def add(counter: int, now: float) -> float:
        free_at[counter] = max(free_at[counter], now) + transfer
        return free_at[counter]

    events = [(0.0, thread, thread, 0, 0) for thread in range(threads)]  # when, who, where, tasks done, quick visits
    while any(unfinished):
        now, thread, home, done, quick = heapq.heappop(events)
        if homes[home]:
            now += homes[home].popleft() + transfer * (home != thread)
            heapq.heappush(events, (now, thread, home, done + 1, QUICK_VISITS + 1))
            continue
        if done:
            group = home // group_size
            unfinished[group] -= done
            now = add(group, now) if group_size > 1 else now
            now = now if unfinished[group] and group_size > 1 else add(-1, now)
        if (home := (home + stride) % threads) != thread:
            heapq.heappush(events, (now + transfer + PAUSE * (quick <= 1), thread, home, 0, quick - 1))
    return free_at[-1] + transfer


def run_seconds(run: Run, costs: Costs) -> float:
    if run.threads == 1:
        return float(run.seconds.sum())
    start = costs.region + 2 * (run.threads - 2) * costs.transfer  # libgomp counts its threads in, and out
    return start + sum(wave_seconds(wave, run.threads, costs.transfer) for wave in run.waves())


def runs_of(step: Callable[[], Any]) -> list[Run]:
    runs = []

    def observe(program: Any, seconds: np.ndarray) -> None:
        runs.append(Run(program.threads, program.outline, seconds))

    native.task_observers.add(observe)
    step()
    native.task_observers.discard(observe)
    return runs


def serial_seconds(step: Callable[[], Any]) -> float:
    """What a step spends outside the kernels."""
    with fo.profile() as report:
        took = _timed(step)
    return took - sum(timing.seconds for timing in report.timings)


def row(name: str, case: cases.Case, costs: Costs, real_cores: int) -> list[str]:
    step, teams = next(getattr(use_fastops, case.kind)(case))[1], (real_cores, *SIMULATED_CORES)
    wanted = [(_timed, 1), (_timed, real_cores), *product((runs_of, serial_seconds), teams)]
    samples: dict[tuple[Any, int], list[Any]] = {each: [] for each in wanted}
    for threads in 1, *teams:
        fo.set_num_threads(threads), step()
    end = perf_counter() + SECONDS
    while perf_counter() < end:  # in turns, since the machine's speed drifts
        for measure, threads in samples:
            fo.set_num_threads(threads)
            if samples[_timed, 1] and samples[_timed, 1][0] < 0.5:
                step()  # to fill the caches
            samples[measure, threads].append(measure(step))
    one, all_real = (float(np.median(samples[_timed, threads])) for threads in (1, real_cores))

    def simulated(threads: int) -> float:
        seconds = np.median(samples[serial_seconds, threads])
        for same in zip(*samples[runs_of, threads]):
            seconds += run_seconds(same[0]._replace(seconds=np.median([run.seconds for run in same], 0)), costs)
        # Python's work may move to another thread, but it is still done one piece at a time.
        return float(max(seconds, np.median(samples[serial_seconds, real_cores])))

    cells = [name, duration(one), duration(all_real), duration(simulated(real_cores))]
    return cells + [f"{one / cores / simulated(cores):.0%}" for cores in SIMULATED_CORES]


def table(cores: int) -> str:
    """In a process whose OpenMP gives no team more threads than there are cores."""
    environment = dict(os.environ, OMP_THREAD_LIMIT=str(cores))
    return subprocess.check_output([sys.executable, __file__], env=environment, text=True)


def main() -> None:
    cores, costs = int(os.environ["OMP_THREAD_LIMIT"]), measure_costs()
    columns = ["Job", "1 core", f"{cores} cores", f"{cores} cores, simulated"]
    columns += [f"Efficiency on {each}, simulated" for each in SIMULATED_CORES]
    note = f"A cache line took {costs.transfer * 1e9:.0f} ns between cores, and a region {duration(costs.region)}."
    print(markdown("Many cores", columns, [row(name, case, costs, cores) for name, case in JOBS.items()], note))


if __name__ == "__main__":
    main()
