"""What the faster forms cost in accuracy, on Fashion-MNIST: Winograd's form, bfloat16 and int8."""

import argparse
import sys
from pathlib import Path
from typing import Any

import cases
import numpy as np
from libraries.use_fastops import build
from report import markdown
from tqdm import tqdm

import fastops as fo
from fastops import reference

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import fashion_mnist  # noqa: E402

BATCH = 64
GREY_STEM = [*cases.unit(1, 64, 7, 2), ("maxpool", 3, 2, 1)]
NETWORKS = {  # each with its highest learning rate
    "MLP 784-256-128-10": ([("flatten",), *cases.mlp(784, 256, 128, 10)], 2e-3),
    "MLP 784-1024-1024-10": ([("flatten",), *cases.mlp(784, 1024, 1024, 10)], 1e-3),
    "two convolutions": (cases.two_convolutions(), 2e-3),
    "ResNet-8": (cases.resnet(1), 5e-3),
    "ResNet-20": (cases.resnet(3), 5e-3),
    "ResNet-18": (cases.resnet(2, (64, 128, 256, 512), GREY_STEM), 2e-3),
}
TRAININGS = [
    ("ResNet-8", "direct", {"winograd": False}),
    ("ResNet-8", "Winograd", {}),
    ("MLP 784-1024-1024-10", "float32", {}),
    ("MLP 784-1024-1024-10", "bfloat16", {"precision": "bfloat16"}),
]


def errors(channels: int, side: int, winograd: bool) -> list[float]:
    """Of y, dx and dw against float64, each as a share of its largest value. x is a ReLU's output."""
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 32, channels, side, side), np.float32)
    x, layer = fo.Parameter(np.maximum(x, 0)), fo.Conv2d(channels, channels, 3, padding=1, bias=False)

    def loss(dy: np.ndarray) -> tuple[np.ndarray, ...]:
        total = ((y := layer(x)) * dy).sum()
        return total, y, fo.functional.grad(total, x), fo.functional.grad(total, layer.weight)

    _, *ours = fo.train_step(loss, fo.SGD(layer.parameters(), 0.0), winograd=winograd)(dy)
    operands = x.data, layer.weight.data
    exact = reference.conv2d(*operands, None, 1, 1), *reference.conv2d_grad(dy, *operands, 1, 1)[:2]
    return [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, exact)]


def trained(name: str, split: fashion_mnist.Split, epochs: int, seed: int, **options: Any) -> fo.Layer:
    """AdamW's rate rises for a tenth of the steps, and falls to 0."""
    fo.seed(seed)
    (network, peak), (images, labels), rng = NETWORKS[name], split, np.random.default_rng(seed)
    optimizer = fo.AdamW((model := build(network, "float32")).parameters(), weight_decay=0.05)
    step = fo.train_step(lambda x, labels: fo.functional.cross_entropy(model(x), labels), optimizer, **options)
    used = len(images) // BATCH * BATCH
    batches = np.concatenate([rng.permutation(len(images))[:used] for _ in range(epochs)]).reshape(-1, BATCH)
    for done, rows in enumerate(tqdm(batches, f"{name}, seed {seed}", unit="step", leave=False)):
        optimizer.lr = peak * min((done + 1) / 0.1, (len(batches) - done) / 0.9) / len(batches)
        step(images[rows], labels[rows])
    return model


def accuracy(model: fo.Layer, split: fashion_mnist.Split, precision: str | None = None) -> float:
    return (fo.freeze(model, precision=precision)(split[0]).argmax(1) == split[1]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    (train, test), epochs, seeds = fashion_mnist.load_or_exit(arguments), arguments.epochs, range(arguments.seeds)
    fo.show_config()

    rows = []
    for channels, side in (16, 28), (64, 28), (256, 7):
        found = [", ".join(f"{error:.1e}" for error in errors(channels, side, form)) for form in (False, True)]
        rows.append([f"32×{channels}×{side}×{side} to {channels}", *found])
    print(markdown("Largest error of y, dx and dw", ["Layer", "Direct", "Winograd"], rows))

    rows, plain = [], {}
    for name, label, options in TRAININGS:
        models = [trained(name, train, epochs, seed, **options) for seed in seeds]
        plain.update({} if options else {name: models[0]})
        shares = [accuracy(model, test) for model in models]
        rows.append([f"{name}, {label}", *(f"{share:.2%}" for share in (*shares, np.mean(shares)))])
    print(markdown("Test accuracy, by training", ["Network", *(f"Seed {seed}" for seed in seeds), "Mean"], rows))

    rows = []
    for name in NETWORKS:
        model = plain[name] if name in plain else trained(name, train, epochs, 0)
        rows.append([name, *(f"{accuracy(model, test, precision):.2%}" for precision in (None, "bfloat16", "int8"))])
    print(markdown("Test accuracy, by serving", ["Network", "float32", "bfloat16", "int8"], rows))


if __name__ == "__main__":
    main()
