"""Trains an MLP on scikit-learn's handwritten digits, and saves a picture of the result."""

import argparse
import math
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import fastops as fo

BATCH = 32


def draw(
    losses: list[float],
    accuracies: list[float],
    images: np.ndarray,
    labels: np.ndarray,
    guesses: np.ndarray,
    path: Path,
) -> None:
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=[3, 2])
    epochs = range(1, len(losses) + 1)
    left, right = top.subplots(1, 2)
    left.semilogy(epochs, losses)
    left.set(xlabel="epoch", title="Training loss")
    right.plot(epochs, 100 * np.array(accuracies))
    right.set(xlabel="epoch", title="Held-out accuracy, %")
    wrong, correct = np.flatnonzero(guesses != labels)[:4], np.flatnonzero(guesses == labels)
    bottom.suptitle("Held-out digits and their predictions; mistakes in red")
    for axes, index in zip(bottom.subplots(2, 12).flat, [*correct[: 24 - len(wrong)], *wrong]):
        axes.imshow(images[index].reshape(8, 8), cmap="gray_r")
        mistake = guesses[index] != labels[index]
        axes.set_title(
            f"{guesses[index]} (is {labels[index]})" if mistake else guesses[index],
            color="red" if mistake else "black",
            size=10,
        )
        axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--picture", type=Path, default=Path("results/digits.png"))
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")

    images, labels = load_digits(return_X_y=True)
    images = (images / 8 - 1).astype(np.float32)
    x, held_x, y, held_y = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)

    fo.seed(0)
    model = fo.Sequential(fo.FC(64, 128), fo.Softplus(), fo.FC(128, 64), fo.Softplus(), fo.FC(64, 10))
    schedule = fo.schedules.linear(5e-3, arguments.epochs * math.ceil(len(x) / BATCH))
    optimizer, rng = fo.Adam(model.parameters(), schedule), np.random.default_rng(0)
    losses, accuracies, begin = [], [], time.perf_counter()
    for _ in (progress := trange(arguments.epochs, unit="epoch")):
        total = 0.0
        for rows in np.split(rng.permutation(len(x)), range(BATCH, len(x), BATCH)):
            loss, grad = fo.cross_entropy(model(x[rows]), y[rows])
            model.backward(grad, need_dx=False)
            optimizer.step()
            total += loss * len(rows)
        guesses = model(held_x).argmax(1)
        losses.append(total / len(x))
        accuracies.append(float((guesses == held_y).mean()))
        progress.set_postfix(loss=f"{losses[-1]:.4f}", accuracy=f"{accuracies[-1]:.1%}", refresh=False)

    print(f"held-out accuracy: {accuracies[-1]:.1%} on {len(held_x)} digits, after {time.perf_counter() - begin:.2f} s")
    print(f"instruction set: {fo.get_isa()}, threads: {fo.get_num_threads()}")
    draw(losses, accuracies, held_x, held_y, guesses, arguments.picture)
    print(f"picture: {arguments.picture}")


if __name__ == "__main__":
    main()
