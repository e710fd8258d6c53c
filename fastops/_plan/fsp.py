"""Lowers the flow-of-solution-procedure matrix and its gradients."""

from fastops._plan import gemm, moves
from fastops._plan.buffer import CHANNELS_LAST, Buffer, Shape
from fastops._plan.builder import Builder


def result_shape(x: Shape, y: Shape) -> Shape:
    for name, shape in ("x", x), ("y", y):
        if len(shape) != 4:
            raise ValueError(f"{name} must have 4 axes (N, C, H, W), got shape {shape}")
    if (x[0], *x[2:]) != (y[0], *y[2:]):
        raise ValueError(f"x and y must agree in N, H and W, got shapes {x} and {y}")
    return x[0], x[1], y[1]


def _matrices(b: Builder, maps: Buffer) -> Buffer:
    images, channels, height, width = maps.shape
    return moves.reshape(b, maps, images, channels, height * width)


def _scale(maps: Buffer) -> float:
    pixels = maps.shape[2] * maps.shape[3]
    return 1 / pixels if pixels else float("nan")  # the mean of nothing, as in NumPy


def forward(b: Builder, x: Buffer, y: Buffer) -> Buffer:
    result = b.temp(result_shape(x.shape, y.shape), x.dtype)
    gemm.matmul(b, _matrices(b, x), _matrices(b, y).transpose(0, 2, 1), result, _scale(x))
    return result


def grad(b: Builder, dout: Buffer, maps: Buffer, other: Buffer) -> Buffer:
    """The gradient for `maps`, which dout's second axis belongs to. It is channels-last if `maps` is."""
    result = b.temp(maps.shape, maps.dtype, CHANNELS_LAST if maps.order[3] == 1 else None)
    gemm.matmul(b, dout, _matrices(b, other), _matrices(b, result), _scale(maps))
    return result
