"""Distils a ResNet-20 into a ResNet-8 on Fashion-MNIST, with FSP matrices (Yim et al., CVPR 2017).

The same student, from the same weights and for the same number of steps, is trained in three ways: alone; with
kd_loss; and in two stages, first on the teacher's FSP matrices and then on the labels.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fashion_mnist
import numpy as np
from matplotlib.figure import Figure
from resnets import small_resnet
from tqdm import tqdm

import fastops as fo

BATCH = 64
PEAK_LR = 5e-3
FSP_SHARE = 0.25  # of the student's steps
# Each FSP matrix is that of a stage's input and output.
PAIRS = [("stem", "layer1"), ("layer1", "layer2"), ("layer2", "layer3")]
TAPS = ["stem", "layer1", "layer2", "layer3"]

# Runs forward and backward on these training rows, and returns the loss.
Objective = Callable[[fo.Layer, np.ndarray], float]


@dataclass
class Run:
    name: str
    model: fo.Sequential
    steps: int = 0
    seconds: float = 0
    curve: list[tuple[int, float]] = field(default_factory=list)  # (steps, test accuracy)
    fsp_losses: list[float] = field(default_factory=list)


class Experiment:
    def __init__(self, train: fashion_mnist.Split, test: fashion_mnist.Split, seed: int) -> None:
        (self.images, self.labels), self.test, self.seed = train, test, seed
        self.epoch = len(self.images) // BATCH  # in steps

    def accuracy(self, model: fo.Layer) -> float:
        return float((fo.freeze(model)(self.test[0]).argmax(1) == self.test[1]).mean())

    def train(self, run: Run, objective: Objective, steps: int, on_labels: bool = True) -> None:
        """AdamW, with a rate that rises for a tenth of the steps and then falls to zero."""
        optimizer, rng = fo.AdamW(run.model.parameters(), weight_decay=0.05), np.random.default_rng(self.seed)
        for step in (progress := tqdm(range(steps), run.name if on_labels else "FSP stage", unit="step")):
            begin = time.perf_counter()
            if step % self.epoch == 0:
                order = rng.permutation(len(self.images))
            optimizer.lr = PEAK_LR * min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
            loss = objective(run.model, order[step % self.epoch * BATCH :][:BATCH])
            optimizer.step()
            run.steps, run.seconds = run.steps + 1, run.seconds + time.perf_counter() - begin
            if not on_labels:
                run.fsp_losses.append(loss)
            elif (steps - 1 - step) % max(self.epoch // 2, 1) == 0:
                run.curve.append((run.steps, self.accuracy(run.model)))
            tested = {"test": f"{run.curve[-1][1]:.1%}"} if run.curve else {}
            progress.set_postfix({"loss": f"{loss:.4f}", **tested}, refresh=False)

    def labels_alone(self, model: fo.Layer, rows: np.ndarray) -> float:
        loss, grad = fo.cross_entropy(model(self.images[rows]), self.labels[rows])
        model.backward(grad, need_dx=False)
        return loss

    def labels_and_logits(self, teacher: Any) -> Objective:
        teacher_logits = teacher(self.images)

        def objective(model: fo.Layer, rows: np.ndarray) -> float:
            logits = model(self.images[rows])
            hard, hard_grad = fo.cross_entropy(logits, self.labels[rows])
            soft, soft_grad = fo.kd_loss(logits, teacher_logits[rows])
            model.backward((hard_grad + soft_grad) / 2, need_dx=False)
            return (hard + soft) / 2

        return objective

    def fsp_matrices(self, teacher: Any) -> Objective:
        def objective(model: fo.Layer, rows: np.ndarray) -> float:
            x, total, grads = self.images[rows], 0.0, {}
            (_, wanted), (_, maps) = teacher(x, taps=TAPS), model(x, taps=TAPS)
            for pair in PAIRS:
                loss, pair_grads = fo.fsp_loss([maps[key] for key in pair], [wanted[key] for key in pair])
                total += loss
                for key, grad in zip(pair, pair_grads):
                    grads[key] = grads[key] + grad if key in grads else grad
            model.backward(None, need_dx=False, taps=grads)
            return total

        return objective


def draw_curves(teacher: Run, students: list[Run], path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    for run, style in zip([teacher, *students], ["k--", "o-", "s-", "^-"]):
        steps, accuracies = np.transpose(run.curve)
        left.plot(steps, 100 * accuracies, style, markersize=4, label=f"{run.name}: {accuracies[-1]:.2%}")
    left.set(xlabel="steps (the FSP student's count includes its first stage)", title="Test accuracy, %")
    left.legend(loc="lower right")
    right.semilogy(students[-1].fsp_losses, color="tab:green", linewidth=0.8)
    right.set(xlabel="steps", title="FSP loss in the first stage")
    figure.savefig(path, dpi=110)


def draw_matrices(models: dict[str, fo.Layer], image: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(11, 2 * len(models) + 0.5), layout="constrained")
    figure.suptitle("FSP matrices of one test image")
    grid = figure.subplots(len(models), len(PAIRS), width_ratios=[1, 2, 2])
    outputs = [fo.freeze(model)(image, taps=TAPS)[1] for model in models.values()]
    for column, (first, second) in zip(grid.T, PAIRS):
        matrices = []
        for maps in outputs:
            pool = fo.MaxPool2d(maps[first].shape[2] // maps[second].shape[2])
            matrices.append(fo.fsp(pool(maps[first]), maps[second])[0])
        for axes, matrix in zip(column, matrices):
            picture = axes.imshow(matrix, vmin=0, vmax=np.percentile(matrices[0], 99))  # the teacher's scale
            axes.set(xticks=[], yticks=[])
        column[0].set_title(f"{first} × {second}")
        figure.colorbar(picture, ax=column, shrink=0.5, extend="max")
    for axes, name in zip(grid[:, 0], models):
        axes.set_ylabel(name)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with the four IDX files")
    parser.add_argument("--download", action="store_true", help="fetch missing files from the publisher")
    parser.add_argument("--quick", action="store_true", help="2,048 images and two epochs, to see that it all runs")
    parser.add_argument("--epochs", type=int, default=4, help="of each network")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder for the pictures")
    arguments = parser.parse_args()
    try:
        train, test = fashion_mnist.load(arguments.data, arguments.download)
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n{fashion_mnist.HOW_TO_GET}")
    if arguments.quick:
        train, test, arguments.epochs = (train[0][:2048], train[1][:2048]), (test[0][:500], test[1][:500]), 2
    experiment = Experiment(train, test, arguments.seed)
    steps = arguments.epochs * experiment.epoch
    if steps < 1:
        parser.error(f"training needs at least one epoch and {BATCH} images")
    arguments.output.mkdir(parents=True, exist_ok=True)

    fo.seed(arguments.seed)
    teacher, untrained = Run("teacher, ResNet-20", small_resnet(3)), small_resnet(1)
    alone, with_kd, with_fsp = students = [
        Run(f"student {how}", copy.deepcopy(untrained)) for how in ("alone", "with kd_loss", "with FSP")
    ]
    experiment.train(teacher, experiment.labels_alone, steps)
    frozen = fo.freeze(teacher.model)
    experiment.train(alone, experiment.labels_alone, steps)
    experiment.train(with_kd, experiment.labels_and_logits(frozen), steps)
    experiment.train(with_fsp, experiment.fsp_matrices(frozen), int(FSP_SHARE * steps), on_labels=False)
    matched = copy.deepcopy(with_fsp.model)
    experiment.train(with_fsp, experiment.labels_alone, steps - with_fsp.steps)

    print(f"\n{'network':<22}{'parameters':>11}{'steps':>7}{'seconds':>9}{'test accuracy':>15}")
    for run in teacher, *students:
        size = sum(p.data.size for p in run.model.parameters())
        print(f"{run.name:<22}{size:>11,}{run.steps:>7}{run.seconds:>9.1f}{run.curve[-1][1]:>15.2%}")
    draw_curves(teacher, students, arguments.output / "distill_curves.png")
    shown = {"teacher": teacher.model, "student after FSP stage": matched, "student alone": alone.model}
    draw_matrices(shown, test[0][:1], arguments.output / "distill_fsp.png")
    print(f"pictures: {arguments.output / 'distill_curves.png'}, {arguments.output / 'distill_fsp.png'}")


if __name__ == "__main__":
    main()
