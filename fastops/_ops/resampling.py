"""Interpolation of channels-last images. It is linear, so its gradient is the same with the terms transposed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import FLOAT
from fastops._graph.value import Value
from fastops._ops.lowering import Lowering
from fastops._ops.shapes import as_one_row, as_sequences
from fastops._plan import moves, pool
from fastops._plan.buffer import CHANNELS_LAST, Buffer, ceil_div
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape

KEPT_ROWS = 4  # as in fastops/kernels/resample.c
CUBIC_SLOPE = -0.75  # of Keys's kernel at a distance of 1, as PyTorch and OpenCV have it
# Where output i lies among the inputs, from (i, inputs, outputs, the step between outputs). The names are ONNX's.
COORDINATES: dict[str, Callable[[np.ndarray, int, int, float], np.ndarray]] = {
    "half_pixel": lambda i, n, m, step: (i + 0.5) * step - 0.5,
    "half_pixel_symmetric": lambda i, n, m, step: (i + 0.5 - m / 2) * step + n / 2 - 0.5,
    "pytorch_half_pixel": lambda i, n, m, step: ((i + 0.5) * step - 0.5) * (m > 1),
    "align_corners": lambda i, n, m, step: i * ((n - 1) / max(m - 1, 1)),
    "asymmetric": lambda i, n, m, step: i * step,
}
TIE = 1e-9  # above the rounding error of a coordinate, and below its distance from any tie that it misses
# What is added to a coordinate before it is rounded down to the nearest input.
ROUNDINGS = {"floor": TIE, "ceil": 1 - TIE, "round_prefer_floor": 0.5 - TIE, "round_prefer_ceil": 0.5 + TIE}
KINDS = ("nearest", "nearest-exact", "linear", "cubic", *ROUNDINGS)  # the first two are PyTorch's


class Interpolation(NamedTuple):
    """Along one axis. Without a `scale`, that is the outputs over the inputs."""

    kind: str
    inputs: int
    outputs: int
    scale: float | None = None
    coordinates: str = "half_pixel"
    slope: float = CUBIC_SLOPE

    def terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The inputs of each output, which may lie outside, and their weights; both (outputs, terms)."""
        places, step = np.arange(self.outputs)[:, None], 1 / self.scale if self.scale else self.inputs / self.outputs
        if self.kind.startswith("nearest"):  # in float32, which decides the ties as PyTorch does
            centres = (places + 0.5 * (self.kind == "nearest-exact")).astype(np.float32) * np.float32(step)
            return centres.astype(np.int64), np.ones(places.shape)
        centres = COORDINATES[self.coordinates](places, self.inputs, self.outputs, step)
        if self.kind in ROUNDINGS:
            return np.floor(centres + ROUNDINGS[self.kind]).astype(np.int64), np.ones(places.shape)
        sources = np.floor(centres).astype(np.int64) + (np.arange(2) if self.kind == "linear" else np.arange(-1, 3))
        gap, a = np.abs(sources - centres), self.slope
        if self.kind == "linear":
            return sources, 1 - gap
        return sources, np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2)

    def table(self, transposed: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The kernel's `axis_terms`."""
        sources, weights = self.terms()
        targets, terms = np.nonzero(weights)
        sources, weights = sources[targets, terms].clip(0, self.inputs - 1), weights[targets, terms]
        if transposed:
            order = np.argsort(sources, kind="stable")
            sources, targets, weights = targets[order], sources[order], weights[order]
        return np.searchsorted(targets, np.arange(1 + (self.inputs if transposed else self.outputs))), sources, weights


def _scale(name: str, given: Any) -> Any:
    checks.number(name, symbolic.example(given), 1 / checks.LARGEST_SETTING, checks.LARGEST_SETTING)
    return given


class Resample(Op):
    """Its attributes are the fields of an `Interpolation`, each as a pair. Its node has two of those."""

    name = "resample"
    inputs = dict(x=FLOAT)
    attributes = dict(
        kind=schema.each(checks.one_of(*KINDS), 2),
        outputs=schema.sides,
        scale=schema.each(checks.optional(_scale), 2),
        coordinates=schema.each(checks.one_of(*COORDINATES), 2),
        slope=schema.each(partial(checks.number, least=-1e6, most=1e6), 2),
    )
    is_samplewise = True

    def __call__(self, x: Value, **fields: Any) -> Value:
        schema.check_image(x)
        return self.node(x, axes=axes_in(fields, x.shape[2:]), transposed=False)

    def infer(self, x: Value, *, axes: tuple[Interpolation, Interpolation], transposed: bool) -> Value:
        pool.check_side(max(size for axis in axes for size in (axis.inputs, axis.outputs)))
        return Value((*x.shape[:2], *(axis.inputs if transposed else axis.outputs for axis in axes)), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [self.node(dy, axes=node.attributes["axes"], transposed=not node.attributes["transposed"])]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        (images, channels, height, width), y = x.shape, b.output(node.outputs[0], CHANNELS_LAST)
        tables: dict[str, Any] = {}
        for name, axis in zip(("down", "across"), node.attributes["axes"]):
            starts, sources, weights = axis.table(node.attributes["transposed"])
            tables[f"{name}_starts"], tables[f"{name}_sources"] = b.indices(starts), b.indices(sources)
            tables[f"{name}_weights"] = b.fixed(weights.astype(x.dtype))
        rows, vectors = images * y.shape[2], ceil_div(channels, b.table(x.dtype).lanes)
        across_first = y.shape[2] > height and not node.attributes["transposed"]
        mixed_rows, length = (height, y.shape[3]) if across_first else (y.shape[2], width)
        terms = tables["down_sources"].size * length + mixed_rows * tables["across_sources"].size
        block = b.block(rows, cycles := images * terms * vectors * Target.PASS_CYCLES)
        b.emit(
            self.name, x.dtype, ceil_div(rows, block), cycles,
            detail=f"{images}x{channels}x{height}x{width} to {y.shape[2]}x{y.shape[3]}",
            scratch=[(KEPT_ROWS if across_first else 1) * length * channels * x.dtype.itemsize],
            x=moves.dense(b, x, CHANNELS_LAST), y=y, images=images, height=height, width=width, channels=channels,
            out_height=y.shape[2], out_width=y.shape[3], row_block=block, across_first=across_first, **tables,
        )  # fmt: skip
        return y

    def as_stored(self, node: Node) -> Node:
        return node._replace(attributes=attributes_of(node.attributes["axes"]))


resample = Resample()


def axes_in(fields: dict[str, Any], inputs: Shape) -> tuple[Interpolation, ...]:
    pairs = {**fields, "inputs": inputs}
    return tuple(Interpolation(*axis) for axis in zip(*(pairs[name] for name in Interpolation._fields)))


def attributes_of(axes: Sequence[Interpolation]) -> dict[str, Any]:
    return {name: pair for name, pair in zip(Interpolation._fields, zip(*axes)) if name != "inputs"}


def unchanged(size: int) -> Interpolation:
    return Interpolation("floor", size, size, 1.0, "asymmetric")


def interpolate(x: Value, axes: Sequence[Interpolation]) -> Value:
    """Resizes (N, C, H, W) images or (N, C, L) sequences."""
    if x.ndim == 3:
        return as_sequences(interpolate(as_one_row(x), (unchanged(1), *axes)))
    return resample(x, **attributes_of(axes))
