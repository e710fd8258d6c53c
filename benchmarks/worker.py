"""Each library in a process of its own, on the same cores, and stopped while it is another's turn."""

import importlib
import multiprocessing
import os
import signal
import statistics
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from cases import Case


def seconds_per_call(step: Callable[[], Any], duration: float) -> float:
    """The median over about `duration`, after a warm-up. A step that returns {"seconds": s} has timed itself."""
    begin, calls = perf_counter(), 0
    while perf_counter() - begin < duration / 3 or not calls:
        own, calls = step(), calls + 1
    self_timed, repeats = isinstance(own, dict), max(1, int(calls / (perf_counter() - begin) * 1e-3))
    del own
    samples, end = [], perf_counter() + duration
    while perf_counter() < end or len(samples) < 3:
        if self_timed:
            samples.append(step()["seconds"])
            continue
        begin = perf_counter()
        for _ in range(repeats):
            step()
        samples.append((perf_counter() - begin) / repeats)
    return statistics.median(samples)


class Server:
    """The worker's side."""

    def start(self, library: str, threads: int) -> str:
        self.module = importlib.import_module(f"libraries.use_{library}")
        return self.module.start(threads)

    def prepare(self, case: Case, duration: float = 0.1) -> tuple[str, list[np.ndarray]] | None:
        """Picks the library's fastest mode, and returns its name and a sample of its results."""
        if case.precision and case.precision not in getattr(self.module, "PRECISIONS", {}).get(case.kind, ()):
            return None
        modes = []
        for name, step, results in getattr(self.module, case.kind, lambda _: ())(case):
            samples = [np.array(result).ravel() for result in results()]
            modes.append((name, step, [sample[:: len(sample) // 20011 + 1].copy() for sample in samples]))
        if len(modes) > 1:
            times = [[seconds_per_call(step, duration) for _, step, _ in modes] for _ in range(2)]
            modes = [modes[np.min(times, 0).argmin()]]
        if not modes:
            return None
        name, self.step, samples = modes[0]
        return name, samples

    def measure(self, duration: float) -> float:
        return seconds_per_call(self.step, duration)

    def skipped(self) -> float:
        return self.module.skipped(self.step)

    def export(self, case: Case, path: str) -> None:
        self.module.export(case, path)


def _serve(connection: Any) -> None:
    warnings.simplefilter("ignore")
    np.empty(30 << 20, np.uint8)  # freeing this teaches malloc to keep large blocks, as in any long-lived process
    server = Server()
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(server, method)(*arguments))


class Worker:
    """`worker("prepare", case)` calls that method of the Server. Stopping it keeps its idle threads from spinning."""

    def __init__(self, library: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()
        self.version = self("start", library, threads)

    def __call__(self, method: str, *arguments: Any) -> Any:
        os.kill(self._process.pid, signal.SIGCONT)
        self._connection.send((method, arguments))
        result = self._connection.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
