"""What is measured: the suites, their networks and their data. No library under test is imported here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import programs
import sweeps
import texts
import trained
import zoo
from estimators import FITS, GARMENT_FITS
from functions import FUNCTIONS
from models import MODELS
from networks import ENCODERS, LONG, NETWORKS, SPARSE
from sweeps import AxisWork, Convolution, joined, square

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
    flops: int = 0
    elements_moved: int = 0
    dtype: str = "float32"
    precision: str | None = None  # that it allows; our own float32 is then timed too
    data: str | None = None  # a key of trained.DATA, in place of random numbers
    pretrained: str | None = None  # the model on the hub, in place of random weights

    def arrays(self, *shapes: tuple[int, ...]) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.dtype(self.dtype)) for shape in shapes]

    def convolution_arrays(self) -> list[np.ndarray]:
        """x and dy, both channels-last, and the weight."""
        c = self.sizes[0]
        x, dy, w = self.arrays(*((n, h, w, channels) for n, channels, h, w in (c.x, c.y)), c.weight)
        return [np.moveaxis(x, 3, 1), np.moveaxis(dy, 3, 1), w]

    def gradient_for(self, shape: tuple[int, ...]) -> np.ndarray:
        """For the result of an AxisWork, in the layout of its input if it has as many axes."""
        work, dy = self.sizes[0], np.random.default_rng(1).standard_normal(shape, np.dtype(self.dtype))
        return work.laid_out(dy) if len(shape) == len(work.shape) else dy

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The inputs and labels of a case whose sizes are (network, input shape), to be taken in turn."""
        shape = self.sizes[1]
        if self.data:
            return trained.DATA[self.data](shape, self.dtype)
        return [(self.arrays(shape)[0], np.arange(shape[0]) % 3)]

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        return self.batches()[0]

    def weights(self) -> list[np.ndarray]:
        """Each layer's arrays in PyTorch's order, without num_batches_tracked."""
        if self.pretrained:
            return [array.astype(self.dtype) for array in trained.resnet_weights(self.pretrained)]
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


def mlp(*widths: int, activation: str = "softplus") -> Network:
    return [layer for pair in zip(widths, widths[1:]) for layer in (("fc", *pair), (activation,))][:-1]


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


def resnet50() -> Network:
    network, inputs = [*unit(3, 64, 7, 2), ("maxpool", 3, 2, 1)], 64
    for blocks, width in (3, 64), (4, 128), (6, 256), (3, 512):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            branch = unit(inputs, width, 1) + unit(width, width, 3, stride) + unit(width, 4 * width, 1)[:2]
            network += [("add", branch, [] if block else unit(inputs, 4 * width, 1, stride)[:2]), ("relu",)]
            inputs = 4 * width
    return [*network, ("mean",), ("fc", inputs, 1000)]


def depthwise_network() -> Network:
    network = unit(1, 32)
    for inputs, outputs, stride in (32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2):
        network += unit(inputs, inputs, 3, stride, inputs) + unit(inputs, outputs, 1)
    return [*network, ("mean",), ("fc", 256, 10)]


def fc_cases(shapes: Any, suffix: str = "") -> list[Case]:
    return [
        Case(table + suffix, joined(shape), kind, tuple(shape), products * 2 * prod(shape))
        for table, kind, products in [("fc", "fc", 1), ("fc + fc_grad", "fc_with_grad", 3)]
        for shape in shapes
    ]


def mlp_step(batch: int, *widths: int, table: str = "MLP training loop", kind: str = "train") -> Case:
    products = 3 * sum(a * b for a, b in zip(widths, widths[1:])) - widths[0] * widths[1]
    name = f"{joined(widths, '-')}, batch {batch}"
    return Case(table, name, kind, (mlp(*widths), (batch, widths[0])), 2 * batch * products)


def whole_mlp_step(batch: int, *widths: int) -> Case:
    return mlp_step(batch, *widths, table="MLP train_step", kind="train_step")


def cnn_step(name: str, network: Network, batch: int) -> Case:
    return Case("CNN train_step", f"{name}, batch {batch}", "train_step", (network, (batch, 1, 28, 28)))


def convolution_cases(convolutions: list[Convolution], suffix: str = "") -> list[Case]:
    return [
        Case(f"Convolution, {part}{suffix}", str(each), "convolution", (each, part), each.flops)
        for each in convolutions
        for part in ("forward", "dx", "dw")
    ]


def axis_cases(work: list[AxisWork]) -> list[Case]:
    tables = {"softmax": "Softmax", "norm": "Norms", "lrn": "Norms", "pool": "Pooling"}
    return [
        Case(
            tables.get(each.operation.split("_")[-1], "Reductions") + suffix,
            str(each),
            "axis_work",
            (each, bool(suffix)),
        )
        for each in work
        for suffix in ("", " with gradient")
    ]


def sweep_suites(seed: int) -> dict[str, list[Case]]:
    return {
        "shapes": fc_cases(sweeps.products(seed, 100), ", random shapes"),
        "convs": convolution_cases(sweeps.convolutions(seed, 100), ", random shapes"),
        "axes": axis_cases([AxisWork("softmax", 1, (4, 2, 512, 512), (0, 1, 2, 3)), *sweeps.axis_work(seed, 2)]),
    }


def attention_case(shape: tuple[int, ...], causal: bool, with_gradient: bool) -> Case:
    flops = (14 if with_gradient else 4) * prod(shape) * shape[2] // (1 + causal)
    table, name = "Attention" + " with gradient" * with_gradient, joined(shape) + ", causal" * causal
    return Case(table, name, "attention", (shape, causal, with_gradient), flops)


def served(name: str, network: Network, *shape: int, table: str = "Frozen inference") -> Case:
    size = f", {joined(shape[2:])}" if len(shape) == 4 else ""
    return Case(table, f"{name}{size}, batch {shape[0]}", "serve", (network, shape))


def on_photos(depth: int, batch: int, *sides: int) -> Case:
    case = served(
        f"ResNet-{depth}", {18: resnet18, 50: resnet50}[depth](), batch, 3, *sides, table="Pretrained ResNets"
    )
    return replace(case, data="photos", pretrained=f"timm/resnet{depth}.a1_in1k")


def on_garments(batch: int, *widths: int) -> Case:
    sizes = mlp(784, *widths, 10, activation="relu"), (batch, 784)
    name = f"{joined((784, *widths, 10), '-')}, batch {batch}"
    return Case("ReLU MLPs that are learning", name, "train_step", sizes, data="garments")


OTHER_SIZES = "Frozen inference, other sizes"
SUITES: dict[str, list[Case]] = {
    "fc": fc_cases(
        [(1, 256, 256), (1, 1024, 1024), (8, 784, 256), (32, 128, 128), (64, 784, 256), (128, 512, 10),
         (128, 1024, 1024), (256, 4096, 1000), (1024, 1024, 1024), (2048, 2048, 2048), (4096, 4096, 4096)]
    ),
    "products": [
        Case("FC's three products", f"{part}, {side}³", "product", (side, part), 2 * side**3)
        for side in (1024, 2048)
        for part in ("forward", "dx", "dw")
    ],
    "softplus": [
        Case(kind, f"2^{power}", kind, (2**power,), elements_moved=arrays * 2**power)
        for kind, arrays in [("softplus", 2), ("softplus_grad", 3)]
        for power in (10, 16, 20, 24)
    ],
    "fsp": [
        Case("fsp + fsp_grad", f"({joined(sizes, ', ')})", "fsp", sizes, 6 * prod(sizes) * sizes[3])
        for sizes in [(64, 16, 16, 32), (64, 16, 32, 16), (64, 32, 64, 8), (32, 64, 128, 28)]
    ],
    "mlp": [
        mlp_step(32, 64, 64, 64, 10), mlp_step(64, 784, 256, 128, 10), mlp_step(256, 784, 1024, 1024, 10),
        mlp_step(50, 123, 301, 77, 7), mlp_step(7, 30, 333, 333, 3), mlp_step(200, 400, 250, 250, 250, 26),
    ],
    "step": [
        whole_mlp_step(32, 64, 64, 64, 10), whole_mlp_step(64, 784, 256, 128, 10),
        whole_mlp_step(16, 13, 100, 100, 3), whole_mlp_step(50, 123, 177, 77, 7),
        whole_mlp_step(128, 30, 200, 200, 5), whole_mlp_step(200, 200, 200, 200, 200, 26),
        whole_mlp_step(256, 784, 1024, 1024, 10),
    ],
    "models": [Case("Users' models", name, "users_model", ()) for name in MODELS],
    "layers": [
        *(Case("Ready-made layers", name, "network", ()) for name in NETWORKS),
        *(Case("Sparse embeddings", name, "network", ()) for name in SPARSE),
    ],
    "programs": [
        *(Case("Steps on sparse matrices", name, "sparse_model", ()) for name in programs.SPARSE_MODELS),
        *(Case("Steps through 300 Runge-Kutta steps", name, "ode", ()) for name in programs.ODES),
        *(Case("Planning of a loop", name, "plan_ode", ()) for name in programs.ODES),
        *(Case("Steps with a gradient penalty", name, "critic", ()) for name in programs.CRITICS),
        Case("Steps with ctc_loss", "40-128-128-29, batch 16, 30 to 200 frames", "transcriber", ()),
        *(Case("value_and_grad on 10,000 rows", name, "likelihood", ()) for name in programs.LIKELIHOODS),
    ],
    "functions": [Case(table, name, "function", ()) for table, names in FUNCTIONS.items() for name in names],
    "sklearn": [Case("Estimators", str(fit), "estimator", (fit,)) for fit in FITS],
    "plan": [
        Case("Planning", f"{name}, {how}", "plan" if how == "loop" else "plan_step", (network, shape))
        for name, network, shape in [
            ("ResNet-20", resnet(3), (2, 1, 8, 8)), ("MLP of 30 layers", mlp(*[16] * 31), (4, 16)),
            ("MLP of 300 layers", mlp(*[16] * 301), (4, 16)),
        ]
        for how in ("loop", "train_step")
    ] + [Case("Planning", name, "plan_network", ()) for name in LONG],
    "conv": convolution_cases([
        square(64, 1, 28, 32, 3), square(8, 3, 224, 64, 7, 2), square(64, 16, 28, 16, 3), square(64, 16, 28, 32, 3, 2),
        square(64, 64, 7, 64, 3), square(64, 40, 14, 72, 3), square(16, 256, 14, 256, 3), square(64, 64, 14, 128, 1),
        square(64, 64, 28, 64, 3, groups=64), square(8, 96, 56, 192, 3, groups=96),
        square(8, 128, 56, 128, 3, groups=32), square(2, 256, 65, 64, 3, dilation=36),
        square(2, 256, 65, 256, 3, groups=256, dilation=36),
        Convolution((2, 1, 64, 300), 100, (5, 300)), Convolution((8, 8, 64, 128), 16, (64, 1)),
    ]),
    "cnn": [
        cnn_step("two convolutions", two_convolutions(), 64), cnn_step("ResNet-8", resnet(1), 64),
        cnn_step("ResNet-20", resnet(3), 64),
        cnn_step("ResNet-8 (64, 128, 256)", resnet(1, (64, 128, 256)), 32),
        cnn_step("ResNet-8 (48, 80, 200)", resnet(1, (48, 80, 200)), 40),
        cnn_step("ResNet-8 (24, 40, 72)", resnet(1, (24, 40, 72)), 50), cnn_step("ResNet-8", resnet(1), 8),
        cnn_step("two convolutions (24, 40)", two_convolutions(24, 40), 200),
        cnn_step("depthwise network", depthwise_network(), 64),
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
    "trained": [
        on_photos(50, 1, 224, 224), on_photos(50, 8, 224, 224), on_photos(50, 1, 160, 160), on_photos(50, 3, 288, 352),
        on_photos(18, 1, 224, 224),
        on_garments(128, 512, 512), on_garments(256, 1024, 1024), on_garments(64, 1024, 1024),
        on_garments(200, 800, 800, 800),
        *(Case("Estimators on Fashion-MNIST", str(fit), "estimator", (fit,), data="garments") for fit in GARMENT_FITS),
    ],
    "onnx": [
        Case(f"Imported {'transformers' if 'ViT' in name else 'convolutional networks'}, batch 1", name, "imported",
             (None, (1, *zoo.IMAGE)))
        for name in zoo.CLASSICS + zoo.EXPORTS
    ],
    "attention": [
        *(attention_case(*each, with_gradient) for with_gradient in (False, True) for each in [
            ((64, 12, 20, 32), False), ((16, 4, 64, 32), False), ((4, 12, 197, 64), False), ((2, 8, 1024, 64), True),
            ((1, 1, 8192, 64), False),
        ]),
        *(Case("Encoders' train_step", name, "network", ()) for name in ENCODERS),
    ],
    "text": [Case("Text to vectors", name, "text", (load,)) for name, load in texts.LOADS.items()],
}  # fmt: skip


def allowing(precision: str, cases: list[Case]) -> list[Case]:
    """Those of the cases that take it."""
    kinds = ["serve", "imported", "text"] + ["train_step", "users_model", "network"] * (precision == "bfloat16")
    return [replace(c, table=f"{c.table}, {precision}", precision=precision) for c in cases if c.kind in kinds]


SUITES["precision"] = [
    *allowing("int8", SUITES["text"][:6] + SUITES["serve"][:4] + SUITES["trained"][0:5:4]),
    *allowing("bfloat16", SUITES["text"][:4] + SUITES["serve"][:4] + SUITES["step"][1::5]),
]

# What guards, the kept input and checksums cost shows against an earlier release.
TINY, LOADED = (
    mlp(64, 64, 64, 10),
    [("MLP of 64 MB", mlp(*[2048] * 5), (1, 2048)), ("ResNet-20", resnet(3), (1, 1, 8, 8))],
)
SUITES["overhead"] = [
    Case("Overhead", f"{what}, batch {batch}", kind, (TINY, (batch, 64)))
    for what, kind, batch in [
        ("train_step", "train_step", 32), ("train_step of a Module", "module_step", 32), ("training loop", "train", 32),
        ("frozen", "serve", 1), ("frozen Module", "serve_module", 1),
    ]
] + [
    Case("Overhead", f"{kind}, {name}", kind, (network, shape))
    for kind in ("load", "load_model") for name, network, shape in LOADED
]  # fmt: skip
