"""Distils a ResNet-20 into a ResNet-8 on Fashion-MNIST, with FSP matrices (Yim et al., CVPR 2017).

The same student, from the same weights and for the same number of steps, is trained in three ways: alone; with
kd_loss; and in two stages, first on the teacher's FSP matrices and then on the labels.
"""

import argparse
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import fashion_mnist
import numpy as np
from matplotlib.figure import Figure
from resnets import small_resnet
from tqdm import tqdm

import fastops as fo
import fastops.functional as F

BATCH = 64
PEAK_LR = 5e-3
FSP_SHARE = 0.25  # of the student's steps
# Each FSP matrix is that of a stage's input and output.
PAIRS = [("stem", "layer1"), ("layer1", "layer2"), ("layer2", "layer3")]
TAPS = ["stem", "layer1", "layer2", "layer3"]


def labels_alone(model: fo.Layer, x: Any, labels: Any) -> Any:
    return F.cross_entropy(model(x), labels)


def labels_and_logits(model: fo.Layer, x: Any, labels: Any, teacher_logits: Any) -> Any:
    logits = model(x)
    return (F.cross_entropy(logits, labels) + F.kd_loss(logits, teacher_logits)) / 2


def fsp_matrices(teacher: Any, model: fo.Layer, x: Any) -> Any:
    (_, wanted), (_, maps) = teacher(x, taps=TAPS), model(x, taps=TAPS)
    return sum(F.fsp_loss((maps[a], maps[b]), (wanted[a], wanted[b])) for a, b in PAIRS)


@dataclass
class Run:
    name: str
    model: fo.Sequential
    steps: int = 0
    seconds: float = 0
    curve: list[tuple[int, float]] = field(default_factory=list)  # (steps, test accuracy)
    fsp_losses: list[float] = field(default_factory=list)


class Experiment:
    def __init__(self, images: int, test: fashion_mnist.Split, seed: int) -> None:
        self.images, self.test, self.seed = images, test, seed
        self.epoch = images // BATCH  # in steps

    def accuracy(self, model: fo.Layer) -> float:
        return float((fo.freeze(model)(self.test[0]).argmax(1) == self.test[1]).mean())

    def train(
        self, run: Run, loss_of: Callable[..., Any], data: list[np.ndarray], steps: int, on_labels: bool = True
    ) -> None:
        """On batches of `data`, by AdamW, whose rate rises for a tenth of the steps and then falls to zero."""
        optimizer = fo.AdamW(
            run.model.parameters(), fo.schedules.linear(PEAK_LR, steps, steps // 10), weight_decay=0.05
        )
        train_step, rng = fo.train_step(partial(loss_of, run.model), optimizer), np.random.default_rng(self.seed)
        for step in (progress := tqdm(range(steps), run.name if on_labels else "FSP stage", unit="step")):
            begin = time.perf_counter()
            if step % self.epoch == 0:
                order = rng.permutation(self.images)
            rows = order[step % self.epoch * BATCH :][:BATCH]
            loss = train_step(*(array[rows] for array in data))
            run.steps, run.seconds = run.steps + 1, run.seconds + time.perf_counter() - begin
            if not on_labels:
                run.fsp_losses.append(loss)
            elif (steps - 1 - step) % max(self.epoch // 2, 1) == 0:
                run.curve.append((run.steps, self.accuracy(run.model)))
            tested = {"test": f"{run.curve[-1][1]:.1%}"} if run.curve else {}
            progress.set_postfix({"loss": f"{loss:.4f}", **tested}, refresh=False)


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
    fashion_mnist.add_arguments(parser)
    parser.add_argument("--quick", action="store_true", help="2,048 images and two epochs, to see that it all runs")
    parser.add_argument("--epochs", type=int, default=4, help="of each network")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder for the pictures")
    arguments = parser.parse_args()
    train, test = fashion_mnist.load_or_exit(arguments)
    if arguments.quick:
        train, test, arguments.epochs = (train[0][:2048], train[1][:2048]), (test[0][:500], test[1][:500]), 2
    experiment = Experiment(len(train[0]), test, arguments.seed)
    steps = arguments.epochs * experiment.epoch
    if steps < 1:
        parser.error(f"training needs at least one epoch and {BATCH} images")
    arguments.output.mkdir(parents=True, exist_ok=True)

    fo.seed(arguments.seed)
    teacher, untrained = Run("teacher, ResNet-20", small_resnet(3)), small_resnet(1)
    alone, with_kd, with_fsp = students = [
        Run(f"student {how}", copy.deepcopy(untrained)) for how in ("alone", "with kd_loss", "with FSP")
    ]
    images, labels = train
    experiment.train(teacher, labels_alone, [images, labels], steps)
    frozen = fo.freeze(teacher.model)
    experiment.train(alone, labels_alone, [images, labels], steps)
    experiment.train(with_kd, labels_and_logits, [images, labels, frozen(images)], steps)
    experiment.train(with_fsp, partial(fsp_matrices, frozen), [images], int(FSP_SHARE * steps), on_labels=False)
    matched = copy.deepcopy(with_fsp.model)
    experiment.train(with_fsp, labels_alone, [images, labels], steps - with_fsp.steps)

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
