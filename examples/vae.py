"""Trains a variational autoencoder (Kingma and Welling, ICLR 2014) on Fashion-MNIST, and draws samples from it."""

import argparse
import time
from pathlib import Path
from typing import Any

import fashion_mnist
import numpy as np
from matplotlib.figure import Figure

import fastops as fo
import fastops.functional as F

BATCH, HIDDEN, LATENT = 128, 400, 20


class VAE(fo.Module):
    def __init__(self, pixels: int) -> None:
        super().__init__()
        self.encoder = fo.Sequential(fo.FC(pixels, HIDDEN), fo.ReLU(), fo.FC(HIDDEN, 2 * LATENT))
        self.decoder = fo.Sequential(fo.FC(LATENT, HIDDEN), fo.ReLU(), fo.FC(HIDDEN, pixels))

    def forward(self, x: Any) -> tuple[Any, Any]:
        """The negative evidence lower bound of an image, on average, and each image's reconstruction."""
        mean, log_variance = np.split(self.encoder(x), 2, axis=1)
        logits = self.decoder(mean + np.exp(log_variance / 2) * F.randn_like(mean))
        divergence = (mean**2 + np.exp(log_variance) - log_variance - 1).sum() / 2
        return (F.bce_with_logits(logits, x, reduction="sum") + divergence) / len(x), F.sigmoid(logits)


def draw(rows: dict[str, np.ndarray], side: int, path: Path) -> None:
    """Each entry holds (lines, 16, pixels) images."""
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    for axes, (title, images) in zip(
        figure.subplots(len(rows), height_ratios=list(map(len, rows.values()))), rows.items()
    ):
        sheet = images.reshape(len(images), -1, side, side).transpose(0, 2, 1, 3).reshape(len(images) * side, -1)
        axes.imshow(sheet, cmap="gray_r", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder for the picture")
    arguments = parser.parse_args()
    (images, _), (test_images, _) = fashion_mnist.load_or_exit(arguments)
    if arguments.epochs < 1 or len(test_images) < 16:
        parser.error("training needs at least one epoch, and the picture 16 test images")
    arguments.output.mkdir(parents=True, exist_ok=True)
    train, test = (fashion_mnist.brightness(x).reshape(len(x), -1) for x in (images, test_images))

    fo.seed(arguments.seed)
    model, rng = VAE(train.shape[1]), np.random.default_rng(arguments.seed)
    step = fo.train_step(lambda x: model(x)[0], fo.Adam(model.parameters()))
    for epoch in range(1, arguments.epochs + 1):
        begin, order = time.perf_counter(), rng.permutation(len(train))
        losses = [step(train[order[start : start + BATCH]]) for start in range(0, len(train), BATCH)]
        seconds, (held_out, rebuilt) = time.perf_counter() - begin, fo.freeze(model)(test)
        print(f"epoch {epoch}: {seconds:.1f} s, loss {np.mean(losses):.1f}, test loss {held_out:.1f} nats an image")

    samples = F.sigmoid(model.decoder(rng.normal(size=(64, LATENT)))).reshape(4, 16, -1)
    rows = {
        "Test images, and below them their reconstructions": np.stack([test[:16], rebuilt[:16]]),
        "Samples": samples,
    }
    draw(rows, images.shape[-1], arguments.output / "vae.png")
    print(f"picture: {arguments.output / 'vae.png'}")


if __name__ == "__main__":
    main()
