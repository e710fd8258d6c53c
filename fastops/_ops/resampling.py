"""Interpolation of channels-last images. It is linear, so its gradient is the same with the terms transposed."""

from collections.abc import Sequence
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
from fastops._plan.buffer import CHANNELS_LAST, Buffer
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64, Shape
from fastops._support.symbolic import ceil_div, select

KEPT_ROWS = 4  # as in fastops/kernels/resample.c
CUBIC_SLOPE = -0.75  # of Keys's kernel at a distance of 1, as PyTorch and OpenCV have it
# How to find where an output lies among the inputs: by ONNX's names, in the order of fastops/kernels/tables.c.
COORDINATES = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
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

    @property
    def terms(self) -> int:
        """Of all outputs together, at most."""
        return self.outputs * {"linear": 2, "cubic": 4}.get(self.kind, 1)

    def tables(self, b: Lowering, transposed: bool, dtype: np.dtype) -> list[Buffer]:
        """The kernel's `axis_terms`."""
        targets = self.inputs if transposed else self.outputs
        made = dict(starts=(targets + 1, INT64), sources=(self.terms, INT64), weights=(self.terms, dtype))
        return b.tables(
            "resample_terms", dtype, made, kind=KINDS.index(self.kind), coordinates=COORDINATES.index(self.coordinates),
            inputs=self.inputs, outputs=self.outputs, step=1 / self.scale if self.scale else self.inputs / self.outputs,
            rounding=ROUNDINGS.get(self.kind, 0), slope=self.slope, transposed=transposed,
        )  # fmt: skip


def _scale(name: str, given: Any) -> Any:
    limits = 1 / checks.LARGEST_SETTING, checks.LARGEST_SETTING
    checks.number(name, symbolic.example(given), *limits)
    symbolic.keep_within(given, *limits)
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
        pool.check_sides(*(size for axis in axes for size in (axis.inputs, axis.outputs)))
        return Value((*x.shape[:2], *(axis.inputs if transposed else axis.outputs for axis in axes)), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [self.node(dy, axes=node.attributes["axes"], transposed=not node.attributes["transposed"])]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        (images, channels, height, width), y = x.shape, b.output(node.outputs[0], CHANNELS_LAST)
        tables: dict[str, Any] = {}
        down, across = node.attributes["axes"]
        for name, axis in ("down", down), ("across", across):
            names = f"{name}_starts", f"{name}_sources", f"{name}_weights"
            tables.update(zip(names, axis.tables(b, node.attributes["transposed"], x.dtype)))
        rows, vectors = images * y.shape[2], ceil_div(channels, b.table(x.dtype).lanes)
        across_first = not node.attributes["transposed"] and y.shape[2] > height
        mixed_rows, length = select(across_first, height, y.shape[2]), select(across_first, y.shape[3], width)
        terms = down.terms * length + mixed_rows * across.terms
        block = b.block(rows, cycles := images * terms * vectors * Target.PASS_CYCLES)
        b.emit(
            self.name, x.dtype, ceil_div(rows, block), cycles,
            detail=("{}x{}x{}x{} to {}x{}", *x.shape, *y.shape[2:]),
            scratch=[select(across_first, KEPT_ROWS, 1) * length * channels * x.dtype.itemsize],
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
