"""Times training steps under this Python and under another, such as Windows' under wine.

Usage: python benchmarks/systems.py OTHER_PYTHON. Both need fastops and SciPy. They take turns on the same cores.
"""

import statistics
import sys
from contextlib import ExitStack
from subprocess import PIPE, Popen

import cases
import report
from worker import Server

import fastops as fo

ROUNDS, SECONDS = 9, 0.15
STEPS = [case for suite in ("mlp", "step", "models", "layers", "cnn") for case in cases.SUITES[suite]]


def serve() -> None:
    """Answers each number of a step with its seconds."""
    server, prepared = Server(), None
    server.start("fastops", fo.get_num_threads())
    for line in sys.stdin:
        if line != prepared:
            server.prepare(STEPS[int(prepared := line)])
        print(server.measure(SECONDS), flush=True)


def seconds(process: Popen[str], step: int) -> float:
    print(step, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main(other: str) -> None:
    rows, speeds = [], []
    with ExitStack() as stack:
        both = [
            stack.enter_context(Popen([python, __file__], stdin=PIPE, stdout=PIPE, text=True))
            for python in (sys.executable, other)
        ]
        for step, case in enumerate(STEPS):
            rounds = [[seconds(process, step) for process in both] for _ in range(ROUNDS)]
            here, there = map(statistics.median, zip(*rounds))
            speeds.append(here / there)
            rows.append([f"{case.table}: {case.name}", *map(report.duration, (here, there)), f"{speeds[-1]:.2f}"])
    print(report.markdown("Steps on two systems", ["Step", "Here", "There", "Speed there"], rows))
    print(f"Geometric mean {statistics.geometric_mean(speeds):.2f}, lowest {min(speeds):.2f}")


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else serve()
