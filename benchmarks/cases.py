"""What is measured: the suites, their networks and their data. No library under test is imported here."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from models import MODELS

# A network is a list of layers: ("fc", in, out), ("conv", in, out, kernel, stride, groups), ("bn", channels),
# ("relu",), ("softplus",), ("maxpool", kernel, stride, padding), ("mean",), ("flatten",) or ("add", branch, branch).
# Convolutions have no bias, and half a kernel of padding.
Network = list[tuple[Any, ...]]


@dataclass(frozen=True)
class Case:
    table: str
    name: str
    kind: str  # each library has a function of this name, or sits the case out
    sizes: tuple[Any, ...]
    floor: float | None = None  # the least ratio that the project aims for
    flops: int = 0
    elements_moved: int = 0
    dtype: str = "float32"

    def arrays(self, *shapes: tuple[int, ...]) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.dtype(self.dtype)) for shape in shapes]

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        """The input and labels of a case whose sizes are (network, input shape)."""
        shape = self.sizes[1]
        return self.arrays(shape)[0], np.arange(shape[0]) % 3

    def weights(self) -> list[np.ndarray]:
        """Each layer's arrays in PyTorch's order, without num_batches_tracked."""
        rng, arrays = np.random.default_rng(1), []
        for kind, *sizes in leaves(self.sizes[0]):
            if kind == "bn":
                arrays += [rng.uniform(*bounds, sizes) for bounds in [(0.5, 1), (-0.2, 0.2), (-0.2, 0.2), (0.5, 1.5)]]
            elif kind in ("fc", "conv"):
                shape = (sizes[1], sizes[0]) if kind == "fc" else (sizes[1], sizes[0] // sizes[4], sizes[2], sizes[2])
                arrays.append(rng.standard_normal(shape, np.float32) * prod(shape[1:]) ** -0.5)
                arrays += [rng.uniform(-0.1, 0.1, sizes[1])] * (kind == "fc")
        return [array.astype(self.dtype, copy=False) for array in arrays]


def leaves(network: Network) -> Iterator[tuple[Any, ...]]:
    for layer in network:
        yield from leaves(layer[1] + layer[2]) if layer[0] == "add" else [layer]


def mlp(*widths: int) -> Network:
    return [layer for pair in zip(widths, widths[1:]) for layer in (("fc", *pair), ("softplus",))][:-1]


def unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> Network:
    return [("conv", inputs, outputs, kernel, stride, groups), ("bn", outputs), ("relu",)]


def two_convolutions(first: int = 32, second: int = 64, side: int = 28) -> Network:
    pool = ("maxpool", 2, 2, 0)
    head = [("flatten",), ("fc", second * (side // 4) ** 2, 128), ("relu",), ("fc", 128, 10)]
    return [*unit(1, first), pool, *unit(first, second), pool, *head]


def resnet(
    blocks: int, widths: tuple[int, ...] = (16, 32, 64), stem: Network | None = None, classes: int = 10
) -> Network:
    network, inputs = list(stem or unit(1, widths[0])), widths[0]
    for width in widths:
        for _ in range(blocks):
            stride = 1 if width == inputs else 2
            shortcut = [] if stride == 1 else unit(inputs, width, 1, 2)[:2]
            network += [("add", unit(inputs, width, 3, stride) + unit(width, width)[:2], shortcut), ("relu",)]
            inputs = width
    return [*network, ("mean",), ("fc", inputs, classes)]


def resnet18() -> Network:
    return resnet(2, (64, 128, 256, 512), [*unit(3, 64, 7, 2), ("maxpool", 3, 2, 1)], 1000)


def depthwise_network() -> Network:
    network = unit(1, 32)
    for inputs, outputs, stride in (32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2):
        network += unit(inputs, inputs, 3, stride, inputs) + unit(inputs, outputs, 1)
    return [*network, ("mean",), ("fc", 256, 10)]


def joined(sizes: Any, separator: str = "×") -> str:
    return separator.join(map(str, sizes))


def fc_cases(shapes: Any, suffix: str = "") -> list[Case]:
    return [
        Case(table + suffix, joined(shape), kind, tuple(shape), floor, products * 2 * prod(shape))
        for table, kind, floor, products in [("fc", "fc", 0.8, 1), ("fc + fc_grad", "fc_with_grad", 0.9, 3)]
        for shape in shapes
    ]


def random_shapes(count: int) -> list[list[int]]:
    """Log-uniform sizes: odd ones, few rows, tall and thin, narrow outputs."""
    rng = np.random.default_rng(2)
    shapes = (np.exp(rng.uniform(0, np.log([20000, 5000, 5000]))).astype(int).tolist() for _ in range(100 * count))
    return [shape for shape in shapes if 2e4 < prod(shape) < 1e9][:count]


def mlp_step(batch: int, floor: float, *widths: int, table: str = "MLP training loop", kind: str = "train") -> Case:
    products = 3 * sum(a * b for a, b in zip(widths, widths[1:])) - widths[0] * widths[1]
    name = f"{joined(widths, '-')}, batch {batch}"
    return Case(table, name, kind, (mlp(*widths), (batch, widths[0])), floor, 2 * batch * products)


def whole_mlp_step(batch: int, floor: float, *widths: int) -> Case:
    return mlp_step(batch, floor, *widths, table="MLP train_step", kind="train_step")


def cnn_step(name: str, network: Network, batch: int, floor: float | None) -> Case:
    return Case("CNN training loop", f"{name}, batch {batch}", "train", (network, (batch, 1, 28, 28)), floor)


def convolutions(
    batch: int, inputs: int, side: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[Case]:
    name = (
        f"{batch}×{inputs}×{side}×{side} to {outputs}, {kernel}×{kernel}"
        + "/2" * (stride == 2)
        + " depthwise" * (groups > 1)
    )
    flops = 2 * batch * (-(-side // stride)) ** 2 * outputs * inputs // groups * kernel**2
    sizes = batch, side, ("conv", inputs, outputs, kernel, stride, groups)
    return [
        Case(f"Convolution, {part}", name, "convolution", (*sizes, part), None, flops)
        for part in ("forward", "dx", "dw")
    ]


def served(name: str, network: Network, *shape: int, table: str = "Frozen inference") -> Case:
    size = f", {joined(shape[2:])}" if len(shape) == 4 else ""
    return Case(table, f"{name}{size}, batch {shape[0]}", "serve", (network, shape), 1.0)


OTHER_SIZES = "Frozen inference, other sizes"
SUITES: dict[str, list[Case]] = {
    "fc": fc_cases(
        [(1, 256, 256), (1, 1024, 1024), (8, 784, 256), (32, 128, 128), (64, 784, 256), (128, 512, 10),
         (128, 1024, 1024), (256, 4096, 1000), (1024, 1024, 1024), (2048, 2048, 2048)]
    ),
    "shapes": fc_cases(random_shapes(40), ", random shapes"),
    "softplus": [
        Case(kind, f"2^{power}", kind, (2**power,), floor, elements_moved=arrays * 2**power)
        for kind, floor, arrays in [("softplus", 1.5, 2), ("softplus_grad", 1.0, 3)]
        for power in (10, 16, 20, 24)
    ],
    "fsp": [
        Case("fsp + fsp_grad", f"({joined(sizes, ', ')})", "fsp", sizes, 1.0, 6 * prod(sizes) * sizes[3])
        for sizes in [(64, 16, 16, 32), (64, 16, 32, 16), (64, 32, 64, 8), (32, 64, 128, 28)]
    ],
    "mlp": [
        mlp_step(32, 4, 64, 64, 64, 10), mlp_step(64, 2.5, 784, 256, 128, 10), mlp_step(256, 1.4, 784, 1024, 1024, 10),
        mlp_step(50, 2, 123, 301, 77, 7), mlp_step(7, 2, 30, 333, 333, 3), mlp_step(200, 2, 400, 250, 250, 250, 26),
    ],
    "step": [
        whole_mlp_step(32, 7, 64, 64, 64, 10), whole_mlp_step(64, 2.5, 784, 256, 128, 10),
        whole_mlp_step(16, 3, 13, 100, 100, 3), whole_mlp_step(50, 3, 123, 177, 77, 7),
        whole_mlp_step(128, 3, 30, 200, 200, 5), whole_mlp_step(200, 3, 200, 200, 200, 200, 26),
    ],
    "models": [Case("Users' models", name, "users_model", ()) for name in MODELS],
    "plan": [
        Case("Planning", f"{name}, {how}", "plan" if how == "loop" else "plan_step", (network, shape))
        for name, network, shape in [
            ("ResNet-20", resnet(3), (2, 1, 8, 8)), ("MLP of 30 layers", mlp(*[16] * 31), (4, 16)),
            ("MLP of 300 layers", mlp(*[16] * 301), (4, 16)),
        ]
        for how in ("loop", "train_step")
    ],
    "conv": [
        case
        for sizes in [
            (64, 1, 28, 32, 3), (32, 3, 32, 32, 3), (8, 3, 224, 64, 7, 2), (64, 16, 28, 16, 3), (64, 16, 28, 32, 3, 2),
            (64, 32, 14, 32, 3), (64, 64, 7, 64, 3), (64, 40, 14, 72, 3), (16, 256, 14, 256, 3), (64, 64, 14, 128, 1),
            (64, 64, 28, 64, 3, 1, 64),
        ]
        for case in convolutions(*sizes)
    ],
    "cnn": [
        cnn_step("two convolutions", two_convolutions(), 64, 1.8), cnn_step("ResNet-8", resnet(1), 64, 1.4),
        cnn_step("ResNet-20", resnet(3), 64, 1.2), cnn_step("ResNet-8 (24, 40, 72)", resnet(1, (24, 40, 72)), 50, 1.2),
        cnn_step("ResNet-8", resnet(1), 8, 1.2),
        cnn_step("two convolutions (24, 40)", two_convolutions(24, 40), 200, 1.2),
        cnn_step("depthwise network", depthwise_network(), 64, None),
    ],
    "serve": [
        served("MLP 784-256-128-10", mlp(784, 256, 128, 10), 1, 784),
        served("two convolutions", two_convolutions(), 1, 1, 28, 28),
        served("ResNet-18", resnet18(), 1, 3, 224, 224),
        served("ResNet-20", resnet(3), 64, 1, 28, 28),
        served("MLP 784-256-128-10", mlp(784, 256, 128, 10), 50, 784, table=OTHER_SIZES),
        served("two convolutions", two_convolutions(), 37, 1, 28, 28, table=OTHER_SIZES),
        served("ResNet-18", resnet18(), 1, 3, 97, 130, table=OTHER_SIZES),
        served("ResNet-18", resnet18(), 8, 3, 160, 160, table=OTHER_SIZES),
        served("ResNet-20", resnet(3), 1, 1, 32, 32, table=OTHER_SIZES),
        served("ResNet-20", resnet(3), 300, 1, 28, 28, table=OTHER_SIZES),
    ],
}  # fmt: skip
