"""Training with and without Winograd's form: one layer's rounding error, and a ResNet-8's accuracy on Fashion-MNIST."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from report import markdown
from tqdm import tqdm

import fastops as fo
from fastops import reference

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import fashion_mnist  # noqa: E402
from resnets import small_resnet  # noqa: E402

BATCH, PEAK_LR = 64, 5e-3
FORMS = {"Direct": False, "Winograd": True}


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


def accuracy(train: fashion_mnist.Split, test: fashion_mnist.Split, epochs: int, seed: int, winograd: bool) -> list:
    """On the test images, and the seconds of training. AdamW's rate rises for a tenth of the steps, and falls to 0."""
    fo.seed(seed)
    model, rng, begin = small_resnet(1), np.random.default_rng(seed), time.perf_counter()
    optimizer = fo.AdamW(model.parameters(), weight_decay=0.05)
    step = fo.train_step(lambda x, labels: fo.functional.cross_entropy(model(x), labels), optimizer, winograd=winograd)
    used = len(train[0]) // BATCH * BATCH
    batches = np.concatenate([rng.permutation(len(train[0]))[:used] for _ in range(epochs)]).reshape(-1, BATCH)
    for done, rows in enumerate(tqdm(batches, f"seed {seed}, {winograd=}", unit="step")):
        optimizer.lr = PEAK_LR * min((done + 1) / 0.1, (len(batches) - done) / 0.9) / len(batches)
        step(train[0][rows], train[1][rows])
    seconds = time.perf_counter() - begin
    return [(fo.freeze(model, winograd=winograd)(test[0]).argmax(1) == test[1]).mean(), seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    splits = fashion_mnist.load_or_exit(arguments)

    rows = []
    for channels, side in (16, 28), (64, 28), (256, 7):
        found = [", ".join(f"{error:.1e}" for error in errors(channels, side, form)) for form in FORMS.values()]
        rows.append([f"32×{channels}×{side}×{side} to {channels}", *found])
    print(markdown("Largest error of y, dx and dw", ["Layer", *FORMS], rows))

    runs = np.array(
        [
            [accuracy(*splits, arguments.epochs, seed, form) for form in FORMS.values()]
            for seed in range(arguments.seeds)
        ]
    )
    named = [*enumerate(runs), ("Mean", runs.mean(0))]
    rows = [[name, *(f"{share:.2%} in {seconds:.0f} s" for share, seconds in pair)] for name, pair in named]
    print(markdown("Test accuracy", ["Seed", *FORMS], rows))


if __name__ == "__main__":
    main()
