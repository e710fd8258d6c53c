"""Lowers a convolution with few output pixels, such as one whose kernel covers the input, as matrix products.

The direct form transposes the whole filter to match the input. This one transposes the patches under the kernel,
which are fewer, and reads and writes the weights as users keep them.
"""

from math import prod
from typing import Any

from fastops._plan import gemm, moves, quantisation, window
from fastops._plan.buffer import CHANNELS_LAST, Buffer
from fastops._plan.builder import Builder
from fastops._plan.target import Target
from fastops._plan.window import Geometry
from fastops._support.arrays import Shape


def suits(y: Shape, g: Geometry) -> bool:
    plain = g.groups == 1 and not any(g.padding + g.surplus) and prod(g.taps) > 1
    return plain and 0 < y[0] * y[2] * y[3] * Target.OUTPUTS_PER_PATCH <= y[1]


def _patch_rows(b: Builder, x: Buffer, y: Shape, g: Geometry) -> Buffer:
    return moves.dense(b, window.patches(x, y, g)).reshape(y[0] * y[2] * y[3], x.shape[1] * prod(g.taps))


def _pixel_rows(y: Buffer) -> Buffer:
    return y.transpose(*CHANNELS_LAST).reshape(y.size // y.shape[1], y.shape[1])


def forward(b: Builder, x: Buffer, weight: Buffer, y: Buffer, g: Geometry, quantises: bool, **post: Any) -> None:
    """If it `rounds`, the product is in bfloat16."""
    rows = _patch_rows(b, x, y.shape, g)
    right = weight.reshape(y.shape[1], rows.shape[1]).transpose(1, 0)
    gemm.matmul(b, quantisation.in_pairs(b, rows, 1) if quantises else rows, right, _pixel_rows(y), **post)


def filter_grad(b: Builder, x: Buffer, dy: Buffer, dw: Buffer, g: Geometry, quantises: bool) -> None:
    left, rows = _pixel_rows(dy).transpose(1, 0), _patch_rows(b, x, dy.shape, g)
    gemm.matmul(
        b, quantisation.in_pairs(b, left, 1) if quantises else left, rows, dw.reshape(dy.shape[1], rows.shape[1])
    )
