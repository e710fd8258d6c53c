"""Fits the Lotka-Volterra equations to noisy counts of hares and lynxes, by differentiating through their solver.

    hares' = birth * hares - hunting * hares * lynxes        lynxes' = feeding * hares * lynxes - death * lynxes

The counts are simulated, so the fitted rates can be compared with the true ones. The fit sees only the first half.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import fastops as fo
import fastops.functional as F

TRUTH = {"birth": 0.55, "hunting": 0.028, "feeding": 0.024, "death": 0.8, "hares": 33.0, "lynxes": 6.0}
STEP, STEPS, COUNT_EVERY = 0.1, 600, 5  # in years, and in steps


def solve(logs: Any, steps: int) -> Any:
    """The logarithms of both populations after each Runge-Kutta step, from those of the numbers in TRUTH."""
    birth, hunting, feeding, death = np.exp(logs[:4])

    def slope(y: Any) -> Any:
        hares, lynxes = np.exp(y)
        return np.stack([birth - hunting * lynxes, feeding * hares - death])

    def advance(y: Any, _: None) -> tuple[Any, Any]:
        k1 = slope(y)
        k2 = slope(y + STEP / 2 * k1)
        k3 = slope(y + STEP / 2 * k2)
        k4 = slope(y + STEP * k3)
        return y + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4), y

    return F.scan(advance, logs[4:], length=steps)[1]


def fit(counts: np.ndarray) -> np.ndarray:
    """On ever more of the series: over several cycles at once, a wrong period is a local minimum."""
    guess = fo.Parameter(np.log([1, 1 / counts[:, 1].mean(), 1 / counts[:, 0].mean(), 1, *counts[0]]))

    def error(seen: Any) -> Any:
        return F.mse_loss(solve(guess, COUNT_EVERY * seen.shape[0])[::COUNT_EVERY], np.log(seen))

    for length in range(len(counts) // 4, len(counts) + 1, len(counts) // 4):
        fo.minimize(error, [guess], counts[:length], bounds=[(-7, 5)] * guess.size)
    return guess.data


def draw(counts: np.ndarray, true: np.ndarray, fitted: np.ndarray, path: Path) -> None:
    figure, years = Figure(figsize=(10, 4), layout="constrained"), STEP * np.arange(STEPS)
    axes = figure.subplots()
    for column, (name, colour) in enumerate([("hares", "tab:blue"), ("lynxes", "tab:orange")]):
        axes.plot(years, true[:, column], color="0.85", linewidth=4, label=None if column else "true")
        axes.plot(years, fitted[:, column], color=colour, label=f"{name}, fitted")
        axes.plot(years[::COUNT_EVERY][: len(counts)], counts[:, column], ".", color=colour, label=f"{name}, counted")
    axes.set(xlabel="years", ylabel="thousands", title="A fit to the first half, and its forecast")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--noise", type=float, default=0.2, help="the deviation of a count's logarithm")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder for the picture")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    simulate = fo.jit(lambda logs: np.exp(solve(logs, STEPS)))
    true = simulate(np.log([*TRUTH.values()]))
    exact = true[: STEPS // 2 : COUNT_EVERY]
    counts = exact * np.random.default_rng(arguments.seed).lognormal(0, abs(arguments.noise), exact.shape)

    begin = time.perf_counter()
    logs = fit(counts)
    print(f"fitted in {time.perf_counter() - begin:.2f} s")
    for (name, value), found in zip(TRUTH.items(), np.exp(logs)):
        print(f"{name:<8} true {value:<6} fitted {found:.3g}")
    draw(counts, true, simulate(logs), arguments.output / "ode.png")
    print(f"picture: {arguments.output / 'ode.png'}")


if __name__ == "__main__":
    main()
