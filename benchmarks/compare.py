"""One case across the libraries: first agreement, then time."""

import statistics
from dataclasses import replace

import numpy as np
from cases import Case
from report import Result
from worker import Worker

# Of the largest value. A training case compares two steps' losses; Adam's first step is the sign of each
# gradient, so it magnifies the rounding of those near zero.
TOLERANCES = {"float32": 1e-4, "float64": 1e-8}
TRAINING_SLACK = 20
TRAINING_KINDS = (
    "train",
    "train_step",
    "users_model",
    "network",
    "estimator",
    "sparse_model",
    "ode",
    "critic",
    "transcriber",
)
# In a lower precision, a served result is held to this cosine to our float32, and a loss to this share of it.
LEAST_COSINES, ROUNDED_LOSS = {"int8": 0.99, "bfloat16": 0.999}, 0.02
PEERS_LEAST_COSINE = 0.9  # a peer is timed however coarse it is, and its cosine is reported


def _check_agreement(case: Case, results: dict[str, list[np.ndarray]]) -> None:
    tolerance = TOLERANCES[case.dtype] * (TRAINING_SLACK if case.kind in TRAINING_KINDS else 1)
    for name, arrays in results.items():
        for ours, theirs in zip(results["fastops"], arrays, strict=True):
            largest = (ROUNDED_LOSS if case.precision else tolerance) * np.abs(theirs).max()
            message = f"{name} and fastops disagree on {case.table}: {case.name}"
            np.testing.assert_allclose(ours, theirs, 0, largest, False, message)


def _checked_cosines(case: Case, results: dict[str, list[np.ndarray]]) -> dict[str, float]:
    vectors = {name: np.concatenate(arrays).astype(np.float64) for name, arrays in results.items()}
    exact = vectors.pop("float32")
    cosines = {name: y @ exact / np.linalg.norm(y) / np.linalg.norm(exact) for name, y in vectors.items()}
    for name, cosine in cosines.items():
        least = LEAST_COSINES[case.precision] if name == "fastops" else PEERS_LEAST_COSINE
        assert cosine >= least, f"{name} has a cosine of {cosine} to float32 on {case.table}: {case.name}"
    return cosines


def measure(case: Case, workers: dict[str, Worker], rounds: int, seconds: float) -> Result:
    """The worker "float32" is fastops again, without the case's precision."""
    asked = {name: case for name in workers if name != "float32"}
    if case.precision:
        asked["float32"] = replace(case, precision=None)
    prepared = {name: answer for name, own in asked.items() if (answer := workers[name]("prepare", own, seconds))}
    results, cosines = {name: arrays for name, (_, arrays) in prepared.items()}, {}
    if case.precision and case.kind not in TRAINING_KINDS:
        cosines = _checked_cosines(case, results)
    else:
        _check_agreement(case, results)
    times = [{name: workers[name]("measure", seconds) for name in prepared} for _ in range(rounds)]
    medians = {name: statistics.median(turn[name] for turn in times) for name in prepared}
    modes = {name: mode for name, (mode, _) in prepared.items()}
    return Result(case, medians, modes, cosines, workers["fastops"]("skipped") if case.data else 0)
