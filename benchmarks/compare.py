"""One case across the libraries: first agreement, then time."""

import statistics

import numpy as np
from cases import Case
from report import Result
from worker import Worker

# Of the largest value. A training case compares two steps' losses; Adam's first step is the sign of each
# gradient, so it magnifies the rounding of those near zero.
TOLERANCES = {"float32": 1e-4, "float64": 1e-8}
TRAINING_SLACK = 20
TRAINING_KINDS = ("train", "train_step", "users_model", "network", "estimator")


def measure(case: Case, workers: dict[str, Worker], rounds: int, seconds: float) -> Result:
    prepared = {name: answer for name, worker in workers.items() if (answer := worker("prepare", case, seconds))}
    tolerance = TOLERANCES[case.dtype] * (TRAINING_SLACK if case.kind in TRAINING_KINDS else 1)
    for name, (_, results) in prepared.items():
        for ours, theirs in zip(prepared["fastops"][1], results, strict=True):
            message = f"{name} and fastops disagree on {case.table}: {case.name}"
            np.testing.assert_allclose(ours, theirs, 0, tolerance * np.abs(theirs).max(), False, message)
    times = [{name: workers[name]("measure", seconds) for name in prepared} for _ in range(rounds)]
    medians = {name: statistics.median(turn[name] for turn in times) for name in prepared}
    return Result(case, medians, {name: mode for name, (mode, _) in prepared.items()})
