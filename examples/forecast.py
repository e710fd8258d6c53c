"""An LSTM and a causal convolution forecast one chaotic series, and a picture compares them.

The series is simulated: Mackey and Glass's delay equation (1977), observed with noise.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import trange

import fastops as fo
import fastops.functional as F

PAST, AHEAD = 64, 60  # the steps that a forecast sees, and those that it gives
LENGTH, HELD_OUT, NOISE, BATCH = 12_000, 2_000, 0.05, 32


def mackey_glass(length: int, delay: int = 17, substeps: int = 10) -> np.ndarray:
    """By Euler's method, after it has settled, and scaled to unit variance."""
    x = [1.2] * (delay * substeps + 1)
    for _ in range((length + 500) * substeps):
        earlier = x[-1 - delay * substeps]
        x.append(x[-1] + (0.2 * earlier / (1 + earlier**10) - 0.1 * x[-1]) / substeps)
    series = np.array(x[::substeps][-length:])
    return (series - series.mean()) / series.std()


# Both take (N, PAST) and give (N, PAST, AHEAD): a forecast from each step, which sees only the steps up to it.


class Recurrent(fo.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.lstm, self.head = fo.LSTM(1, width, 2, batch_first=True), fo.FC(width, AHEAD, in_num_col_dims=-1)

    def forward(self, past: np.ndarray) -> np.ndarray:
        states, _ = self.lstm(past[:, :, None])
        return self.head(states)


class Convolutional(fo.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.first, self.head = fo.Conv1d(1, width, 3, padding="causal"), fo.Conv1d(width, AHEAD, 1)
        self.blocks = [fo.Conv1d(width, width, 3, padding="causal", dilation=step) for step in (2, 4, 8, 16)]

    def forward(self, past: np.ndarray) -> np.ndarray:
        x = self.first(past[:, None])
        for block in self.blocks:
            x = x + F.silu(block(x))
        return self.head(x).swapaxes(1, 2)


def train(model: fo.Module, windows: np.ndarray, steps: int) -> None:
    half = PAST // 2  # earlier forecasts have seen too little
    optimizer, rng = fo.Adam(model.parameters(), fo.schedules.linear(5e-3, steps)), np.random.default_rng(0)
    step = fo.train_step(lambda past, future: F.mse_loss(model(past)[:, half:], future), optimizer, clip_norm=1.0)
    for _ in (progress := trange(steps, desc=model.name, unit="step")):
        batch = windows[rng.integers(0, len(windows), BATCH)]
        loss = step(batch[:, :PAST], sliding_window_view(batch[:, half + 1 :], AHEAD, axis=1))
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)


def draw(windows: np.ndarray, forecasts: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    ahead, shown = np.arange(1, AHEAD + 1), len(windows) // 2
    left.plot(np.arange(1 - PAST, AHEAD + 1), windows[shown], ".", color="gray", label="observed")
    for name, forecast in forecasts.items():
        left.plot(ahead, forecast[shown], label=name)
        right.plot(ahead, np.sqrt(((forecast - windows[:, PAST:]) ** 2).mean(0)))
    left.axvline(0.5, color="black", linewidth=0.8)
    left.set(xlabel="steps from the last one seen", title="One held-out forecast")
    right.axhline(NOISE, color="gray", linestyle=":", label="the noise alone")
    right.set(xlabel="steps ahead", ylim=(0, None), title="RMS error of all held-out forecasts")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="of training, for each model")
    parser.add_argument("--picture", type=Path, default=Path("results/forecast.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    series = (mackey_glass(LENGTH) + np.random.default_rng(0).normal(0, NOISE, LENGTH)).astype(np.float32)
    windows, held = (sliding_window_view(part, PAST + AHEAD) for part in np.split(series, [-HELD_OUT]))
    fo.seed(0)
    forecasts, seconds = {}, {}
    for name, model in ("LSTM", Recurrent()), ("causal convolution", Convolutional()):
        begin = time.perf_counter()
        train(model, windows, arguments.steps)
        forecasts[name], seconds[name] = fo.freeze(model)(held[:, :PAST])[:, -1], time.perf_counter() - begin
    forecasts["linear fit"] = held[:, :PAST] @ np.linalg.lstsq(windows[:, :PAST], windows[:, PAST:], rcond=None)[0]

    for name, forecast in forecasts.items():
        error = np.sqrt(((forecast - held[:, PAST:]) ** 2).mean())
        print(f"{name}: held-out error {error:.3f}" + (f", after {seconds[name]:.1f} s" if name in seconds else ""))
    draw(held, forecasts, arguments.picture)
    print(f"picture: {arguments.picture}")


if __name__ == "__main__":
    main()
