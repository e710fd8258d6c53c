"""Models made of ready-made layers, each written once over `nn`, which a library fills with its own.

`nn` has PyTorch's names, and `concatenate` and the losses too. A model's forward takes a batch and gives the loss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Network(NamedTuple):
    build: Callable[[Any], Any]
    batch: Callable[[np.random.Generator], list[np.ndarray]]
    count: int = 1  # of the batches that take turns

    def batches(self, dtype: str) -> list[list[np.ndarray]]:
        rng = np.random.default_rng(0)
        return [[x.astype(dtype) if x.dtype.kind == "f" else x for x in self.batch(rng)] for _ in range(self.count)]


def initial_state(shapes: dict[str, tuple[int, ...]], dtype: str) -> dict[str, np.ndarray]:
    """For the parameters. One axis means a bias, or a normalisation's weight."""
    rng, state = np.random.default_rng(1), {}
    for key, shape in sorted(shapes.items()):
        values = rng.uniform(-1, 1, shape) * (np.prod(shape[1:]) ** -0.5 if shape[1:] else 0.1)
        state[key] = (values + (key.endswith("weight") and not shape[1:])).astype(dtype)
    return state


def u_net(nn: Any, width: int, classes: int) -> Any:
    def unit(inputs: int, outputs: int) -> list[Any]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(width // 4, outputs), nn.SiLU()]

    def block(inputs: int, outputs: int) -> Any:
        return nn.Sequential(*unit(inputs, outputs), *unit(outputs, outputs))

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.top, self.middle, self.bottom = block(3, width), block(width, 2 * width), block(2 * width, 4 * width)
            self.pool, self.widen = nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")
            self.lift, self.middle_up = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2), block(4 * width, 2 * width)
            self.top_up, self.head = block(3 * width, width), nn.Conv2d(width, classes, 1)

        def forward(self, x: Any, labels: Any) -> Any:
            top = self.top(x)
            middle = self.middle(self.pool(top))
            x = self.middle_up(nn.concatenate([self.lift(self.bottom(self.pool(middle))), middle], 1))
            return nn.cross_entropy(self.head(self.top_up(nn.concatenate([self.widen(x), top], 1))), labels)

    return UNet()


def sequence_classifier(nn: Any, kind: str, inputs: int, hidden: int, bidirectional: bool = False) -> Any:
    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.steps = getattr(nn, kind)(inputs, hidden, 2, batch_first=True, bidirectional=bidirectional)
            self.head = nn.Linear(hidden * (1 + bidirectional), 5)

        def forward(self, x: Any, labels: Any) -> Any:
            return nn.cross_entropy(self.head(self.steps(x)[0][:, -1]), labels)

    return Classifier()


def recommender(nn: Any, users: int, items: int, width: int, sparse: bool = False) -> Any:
    class Recommender(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.users, self.items = (nn.Embedding(rows, width, sparse=sparse) for rows in (users, items))
            self.head = nn.Sequential(nn.Linear(2 * width, 64), nn.ReLU(), nn.Linear(64, 1))

        def forward(self, user: Any, item: Any, rating: Any) -> Any:
            taste, kind = self.users(user), self.items(item)
            return nn.mse_loss((taste * kind).sum(1) + self.head(nn.concatenate([taste, kind], 1))[:, 0], rating)

    return Recommender()


def mobile_net(nn: Any) -> Any:
    """After MobileNetV3-Small (Howard et al., 2019), with fewer blocks."""

    def unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[Any]:
        return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, False), nn.BatchNorm2d(outputs)]

    class Block(nn.Module):
        def __init__(self, inputs: int, wide: int, outputs: int, kernel: int, stride: int, activation: Any) -> None:
            super().__init__()
            depthwise = unit(wide, wide, kernel, stride, wide)
            self.expand = nn.Sequential(*unit(inputs, wide), activation(), *depthwise, activation())
            squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, wide // 4, 1), nn.ReLU()
            self.excite = nn.Sequential(*squeeze, nn.Conv2d(wide // 4, wide, 1), nn.Hardsigmoid())
            self.project, self.residual = nn.Sequential(*unit(wide, outputs)), (inputs, stride) == (outputs, 1)

        def forward(self, x: Any) -> Any:
            wide = self.expand(x)
            y = self.project(wide * self.excite(wide))
            return x + y if self.residual else y

    class MobileNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = nn.Sequential(
                *unit(3, 16, 3, 2), nn.Hardswish(), Block(16, 72, 24, 3, 2, nn.ReLU), Block(24, 88, 24, 3, 1, nn.ReLU),
                Block(24, 96, 40, 5, 2, nn.Hardswish), Block(40, 240, 40, 5, 1, nn.Hardswish),
                Block(40, 120, 48, 5, 1, nn.Hardswish), *unit(48, 288), nn.Hardswish(), nn.AdaptiveAvgPool2d(1),
                nn.Flatten(), nn.Linear(288, 10),
            )  # fmt: skip

        def forward(self, x: Any, labels: Any) -> Any:
            return nn.cross_entropy(self.body(x), labels)

    return MobileNet()


def encoder(nn: Any, width: int, tokens: int) -> Any:
    class Encoder(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.positions = nn.Embedding(1000, width), nn.Embedding(tokens, width)
            layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", 1e-5, True) for _ in range(2))
            self.layers, self.head = nn.Sequential(*layers), nn.Linear(width, 5)

        def forward(self, ids: Any, labels: Any) -> Any:
            return nn.cross_entropy(self.head(self.layers(self.words(ids) + self.positions.weight).mean(1)), labels)

    return Encoder()


def _encoding(width: int, tokens: int, batch: int) -> Network:
    """Without dropout, so that all libraries can be held to the same losses."""
    return Network(
        partial(encoder, width=width, tokens=tokens),
        lambda rng: [rng.integers(0, 1000, (batch, tokens)), rng.integers(0, 5, batch)],
    )


def _labelled(shape: tuple[int, ...], labels: tuple[int, ...], classes: int) -> Any:
    return lambda rng: [rng.normal(size=shape), rng.integers(0, classes, labels)]


def _segmentation(width: int, classes: int, batch: int) -> Network:
    return Network(
        partial(u_net, width=width, classes=classes), _labelled((batch, 3, 64, 64), (batch, 64, 64), classes)
    )


def _sequences(kind: str, batch: int, steps: int, inputs: int, hidden: int, bidirectional: bool = False) -> Network:
    build = partial(sequence_classifier, kind=kind, inputs=inputs, hidden=hidden, bidirectional=bidirectional)
    return Network(build, _labelled((batch, steps, inputs), (batch,), 5))


def _ratings(users: int, items: int, width: int, sparse: bool = False) -> Network:
    return Network(
        partial(recommender, users=users, items=items, width=width, sparse=sparse),
        lambda rng: [rng.integers(0, users, 256), rng.integers(0, items, 256), rng.normal(size=256)],
        count=4000,  # or their rows would wait in the cache
    )


NETWORKS = {
    "U-Net of 16, 64×64, 4 classes, batch 8": _segmentation(16, 4, 8),
    "U-Net of 24, 64×64, 21 classes, batch 4": _segmentation(24, 21, 4),
    "LSTM 2×64, 50 steps, batch 32": _sequences("LSTM", 32, 50, 16, 64),
    "GRU 2×64, 50 steps, batch 32": _sequences("GRU", 32, 50, 16, 64),
    "LSTM 2×72, both ways, 45 steps, batch 30": _sequences("LSTM", 30, 45, 10, 72, True),
    "LSTM 2×256, 100 steps, batch 64": _sequences("LSTM", 64, 100, 100, 256),
    "recommender 6,000×4,000×32, batch 256": _ratings(6000, 4000, 32),
    "recommender 50,000×20,000×48, batch 256": _ratings(50_000, 20_000, 48),
    "MobileNetV3-like, 64×64, batch 32": Network(mobile_net, _labelled((32, 3, 64, 64), (32,), 10)),
    "MobileNetV3-like, 32×32, batch 16": Network(mobile_net, _labelled((16, 3, 32, 32), (16,), 10)),
}
SPARSE = {f"{rows:,} users, batch 256": _ratings(rows, 10_000, 32, True) for rows in (10_000, 2_000_000)}
LONG = {f"LSTM 2×64, {steps:,} steps, train_step": _sequences("LSTM", 4, steps, 16, 64) for steps in (50, 1000)}
ENCODERS = {
    f"two layers of {width}, {tokens} tokens, batch {batch}": _encoding(width, tokens, batch)
    for width, tokens, batch in [(128, 64, 16), (96, 50, 20), (256, 200, 4)]
}
BY_NAME = NETWORKS | SPARSE | LONG | ENCODERS
