"""Solves Burgers' equation with a physics-informed network (Raissi, Perdikaris and Karniadakis, 2019).

    u_t + u u_x = viscosity * u_xx  for x in [-1, 1] and t in [0, 1],  u(x, 0) = -sin(pi x),  u(-1, t) = u(1, t) = 0

The network sees no values of the solution. It is compared with the exact one, from the Cole-Hopf transform.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import fastops as fo
import fastops.functional as F

VISCOSITY, POINTS, WIDTH, PEAK_LR = 0.01 / np.pi, 1000, 40, 5e-3


class Solution(fo.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = [fo.FC(2, WIDTH), fo.FC(WIDTH, WIDTH), fo.FC(WIDTH, WIDTH)]
        self.out = fo.FC(WIDTH, 1)

    def forward(self, x: Any, t: Any) -> Any:
        """Its form meets the initial and boundary conditions, so only the equation is left to learn."""
        features = np.stack([4 * x, 2 * t - 1], axis=1)
        for layer in self.hidden:
            features = np.tanh(layer(features))
        return t * (1 - x**2) * self.out(features)[:, 0] - np.sin(np.pi * x)


def exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """A weighted mean of the initial values around x, with the integrals as sums over an even grid."""
    spread = np.linspace(-12, 12, 601)
    start = x[:, None] - np.sqrt(4 * VISCOSITY * t[:, None]) * spread
    weights = F.softmax(-(spread**2) - np.cos(np.pi * start) / (2 * np.pi * VISCOSITY))
    return -(weights * np.sin(np.pi * start)).sum(1)


def draw(x: np.ndarray, t: np.ndarray, learned: np.ndarray, reference: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    top, bottom = figure.subplots(2, 3)
    pictures = {"Network": (learned, 1), "Exact": (reference, 1), "Network − exact": (learned - reference, 0.05)}
    for axes, (title, (u, limit)) in zip(top, pictures.items()):
        figure.colorbar(axes.pcolormesh(t, x, u, cmap="RdBu_r", vmin=-limit, vmax=limit), ax=axes)
        axes.set(title=title, xlabel="t", ylabel="x")
    for axes, column in zip(bottom, (25, 50, 100)):
        axes.plot(x[:, column], reference[:, column], color="0.7", linewidth=4, label="exact")
        axes.plot(x[:, column], learned[:, column], "--", color="tab:red", label="network")
        axes.set(title=f"t = {t[0, column]:.2f}", xlabel="x", ylabel="u", ylim=(-1.1, 1.1))
    bottom[0].legend(loc="upper right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder for the picture")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    fo.seed(arguments.seed)
    model, rng = Solution(), np.random.default_rng(arguments.seed)

    def residual(x: Any, t: Any) -> Any:
        u = model(x, t)
        u_x, u_t = F.grad(u, x), F.grad(u, t)
        return np.mean((u_t + u * u_x - VISCOSITY * F.grad(u_x, x)) ** 2)

    optimizer = fo.Adam(model.parameters(), fo.schedules.linear(PEAK_LR, arguments.steps))
    step, begin = fo.train_step(residual, optimizer, clip_norm=1.0), time.perf_counter()
    for _ in (progress := tqdm(range(arguments.steps), unit="step")):
        loss = step(rng.uniform(-1, 1, POINTS), rng.uniform(0, 1, POINTS))
        progress.set_postfix(residual=f"{loss:.1e}", refresh=False)
    seconds = time.perf_counter() - begin

    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101), indexing="ij")
    learned, reference = (u(x.ravel(), t.ravel()).reshape(x.shape) for u in (fo.freeze(model), exact))
    print(f"{seconds:.1f} s; relative L2 error {np.linalg.norm(learned - reference) / np.linalg.norm(reference):.2%}")
    draw(x, t, learned, reference, arguments.output / "pinn.png")
    print(f"picture: {arguments.output / 'pinn.png'}")


if __name__ == "__main__":
    main()
