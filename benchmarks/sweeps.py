"""Shapes drawn at random from a seed, to find the kinds of shape on which fastops loses."""

from collections.abc import Callable, Iterator
from itertools import cycle, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np

Pair = tuple[int, int]


def joined(sizes: Any, separator: str = "×") -> str:
    return separator.join(map(str, sizes))


class Draw:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def size(self, least: int, most: int) -> int:
        """Log-uniform, and one time in three a power of two."""
        value = self.rng.uniform(np.log2(least), np.log2(most + 1))
        return min(max(2 ** round(value) if self.rng.random() < 1 / 3 else int(2**value), least), most)

    def one_of(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]


def products(seed: int, count: int) -> list[tuple[int, int, int]]:
    """(rows, in, out): odd sizes, few rows, tall and thin, narrow outputs."""
    draw = Draw(seed)
    shapes = iter(lambda: (draw.size(1, 20000), draw.size(1, 5000), draw.size(1, 5000)), None)
    return list(islice((shape for shape in shapes if 2e4 < prod(shape) < 1e9), count))


class Convolution(NamedTuple):
    x: tuple[int, int, int, int]
    outputs: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def weight(self) -> tuple[int, ...]:
        return self.outputs, self.x[1] // self.groups, *self.kernel

    @property
    def y(self) -> tuple[int, ...]:
        axes = zip(self.x[2:], self.kernel, self.stride, self.padding, self.dilation)
        return self.x[0], self.outputs, *((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes)

    @property
    def flops(self) -> int:
        """Without the taps that fall on padding."""
        axes = zip(self.x[2:], self.y[2:], self.kernel, self.stride, self.padding, self.dilation)
        places = [(np.add.outer(np.arange(out) * s, np.arange(k) * d) - p, size) for size, out, k, s, p, d in axes]
        return 2 * self.x[0] * prod(self.weight[:2]) * prod(int(((at >= 0) & (at < n)).sum()) for at, n in places)

    def __str__(self) -> str:
        settings = ("stride", self.stride, 1), ("padding", self.padding, 0), ("dilation", self.dilation, 1)
        unusual = [f"{name} {joined(dict.fromkeys(pair))}" for name, pair, usual in settings if set(pair) != {usual}]
        groups = [f"{self.groups} groups"] * (self.groups > 1)
        return ", ".join([f"{joined(self.x)} to {self.outputs}", joined(self.kernel), *unusual, *groups])


def square(
    batch: int, inputs: int, side: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> Convolution:
    """With the padding that keeps the image's size."""
    pairs = [(number, number) for number in (kernel, stride, kernel // 2 * dilation, dilation)]
    return Convolution((batch, inputs, side, side), outputs, *pairs, groups)


def _kinds_of_convolution(d: Draw) -> list[Callable[[], Convolution]]:
    def image(inputs: int, outputs: int, kernels: tuple[int, ...], groups: int = 1) -> Convolution:
        return square(d.size(1, 64), inputs, d.size(4, 112), outputs, d.one_of(*kernels), d.one_of(1, 1, 2), groups)

    def grouped() -> Convolution:
        groups, inputs = d.size(2, 64), d.size(2, 32)
        return image(groups * inputs, groups * d.one_of(inputs, d.size(1, 32)), (1, 3, 3, 5), groups)

    def depthwise(multiplier: int) -> Convolution:
        channels = d.size(3, 512)
        return image(channels, channels * multiplier, (3, 5, 7), channels)

    def dilated() -> Convolution:
        inputs = d.size(8, 256)
        outputs, groups = d.one_of((d.size(8, 256), 1), (inputs, inputs))
        return square(d.size(1, 8), inputs, d.size(16, 97), outputs, 3, 1, groups, d.size(2, 36))

    def whole() -> Convolution:
        height, width = d.size(2, 64), d.size(2, 300)
        kernel = d.one_of((height, width), (min(height, 5), width), (height, 1))
        return Convolution((d.size(1, 64), d.size(1, 256), height, width), d.size(8, 256), kernel)

    def patches() -> Convolution:
        patch, count = d.one_of(2, 4, 8, 14, 16, 32), d.size(4, 56)
        x = d.size(1, 32), d.one_of(1, 3, 3, d.size(8, 128)), patch * count, patch * count
        return Convolution(x, d.size(32, 768), (patch, patch), (patch, patch))

    def row() -> Convolution:
        taps, dilation = d.one_of((d.size(2, 5), d.size(2, 512)), (d.size(3, 64), 1))
        x, stride = (d.size(1, 32), d.size(1, 256), 1, d.size(64, 16000)), d.one_of(1, 1, 4) if dilation == 1 else 1
        return Convolution(x, d.size(1, 256), (1, taps), (1, stride), (0, taps // 2 * dilation), (1, dilation))

    return [
        lambda: image(d.size(8, 512), d.size(8, 512), (1, 3, 3, 5)),
        lambda: image(d.one_of(1, 3), d.size(4, 128), (3, 5, 7, 11)),
        lambda: depthwise(1),
        lambda: depthwise(d.size(2, 8)),
        *(grouped, dilated, whole, patches, row),
    ]


def convolutions(seed: int, count: int) -> list[Convolution]:
    def is_ordinary(c: Convolution) -> bool:
        return min(c.y) > 0 and max(map(prod, (c.x, c.y, c.weight))) < 8e6 and 1e6 < c.flops < 4e9

    kinds = islice(cycle(_kinds_of_convolution(Draw(seed))), count)
    return [next(filter(is_ordinary, iter(kind, None))) for kind in kinds]


class AxisWork(NamedTuple):
    operation: str
    setting: Any  # the axes, or a pool's kernel, stride and padding
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of the axes in memory, slowest first

    def laid_out(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array.transpose(self.order)).transpose(np.argsort(self.order))

    def __str__(self) -> str:
        layout = "" if self.order == tuple(sorted(self.order)) else f", in order {joined(self.order, '')}"
        return f"{self.operation} {self.setting} of {joined(self.shape)}{layout}"


def _settings(draw: Draw, rank: int) -> Iterator[tuple[str, Any]]:
    for axis in range(rank):
        yield draw.one_of("softmax", "softmax", "log_softmax"), axis
        yield draw.one_of("sum", "mean", "max", "var"), (axis,)
    yield "layer_norm", draw.one_of(1, 1, rank - 1)  # so many last axes
    yield "batch_norm", ()
    if rank == 4:
        yield draw.one_of("sum", "mean", "max", "var"), draw.one_of((2, 3), (0, 2, 3), (1, 2, 3), (0, 1, 2, 3))
        yield from ((pool, draw.one_of((2, 2, 0), (3, 2, 1), (3, 1, 1))) for pool in ("max_pool", "average_pool"))
        yield "global_pool", ()
        yield "lrn", 5


def axis_work(seed: int, rounds: int) -> list[AxisWork]:
    """Each round has every axis of a matrix and of an image, in both layouts, and a new shape for each."""
    draw, found = Draw(seed), []
    sizes = {2: [(4, 50000), (2, 50000)], 4: [(2, 64), (2, 512), (4, 256), (4, 256)]}
    for order in [(0, 1), (1, 0), (0, 1, 2, 3), (0, 2, 3, 1)] * rounds:
        for operation, setting in _settings(draw, len(order)):
            shapes = iter(lambda order=order: tuple(draw.size(*limits) for limits in sizes[len(order)]), None)
            found.append(AxisWork(operation, setting, next(s for s in shapes if 2e4 < prod(s) < 5e6), order))
    return found
