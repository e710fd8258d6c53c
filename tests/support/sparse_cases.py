"""Products and convolutions on operands with zeros, and a switch between the sparse and the dense tiles."""

import numpy as np
from guard_pages import forget_plans
from helpers import channels_last

import fastops as fo
from fastops._plan import winograd
from fastops._plan.target import Target

# Rows, inputs and outputs: partial vectors and stretches, several blocks of each kind, and a B that is streamed.
PRODUCTS = [(13, 33, 161), (70, 97, 230), (130, 600, 301), (300, 65, 203), (1100, 40, 128), (40, 1100, 530)]
# Images, channels, side and outputs, and then the kernel, stride, padding and dilation.
CONVOLUTIONS = [
    (2, 40, 9, 163, 1, 1, 0, 1),
    (1, 600, 7, 128, 1, 2, 0, 1),
    (9, 33, 6, 200, 3, 1, 1, 1),
    (3, 130, 11, 123, 3, 2, 1, 1),
    (1, 64, 30, 128, 3, 1, 2, 2),
    (2, 48, 3, 128, 2, 1, 3, 1),
]


def choose(monkeypatch, skips):
    """Every task that can skip zeros then does so, whatever that costs, or none does."""
    monkeypatch.setattr(Target, "SPARSE_HANDICAPS", dict.fromkeys(Target.SPARSE_HANDICAPS, 1e-9 * skips))
    monkeypatch.setattr(Target, "SPARSE_BLOCK", 0)
    monkeypatch.setattr(Target, "SPARSE_VECTORS", 1)
    monkeypatch.setattr(winograd, "best_side", lambda *_: 0)
    forget_plans()


def with_zeros(rng, shape, dtype, density):
    """The zeros have both signs."""
    return (rng.normal(size=shape) * (rng.random(shape) < density)).astype(dtype)


def product_arrays(rng, dtype, density, m, k, n):
    x, dy = (with_zeros(rng, shape, dtype, density) for shape in [(m, k), (m, n)])
    return dict(x=x, w=rng.normal(size=(n, k)).astype(dtype), bias=rng.normal(size=n).astype(dtype), dy=dy)


def products(x, w, bias, dy):
    layer = fo.FC(*w.shape[::-1], bias=False, dtype=w.dtype)
    layer.weight.data = w
    return [
        *(fo.fc(x, w, bias, activation=activation) for activation in ("relu", "softplus")),
        fo.fc(x, w.T.copy(), weight_format="io"),
        fo.fc(np.asfortranarray(x), w),
        *fo.fc_grad(dy, x, w)[:2],
        *(fo.freeze(layer)(rows) for rows in (x, x[:1], x[:5])),
        fo.freeze(fo.Sequential(layer, fo.GELU()))(x),
    ]


def convolution_arrays(rng, dtype, density, images, channels, side, outputs, kernel, stride, padding, dilation):
    out = (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    shapes = (images, channels, side, side), (images, outputs, out, out)
    x, dy = (channels_last(with_zeros(rng, shape, dtype, density)) for shape in shapes)
    w, bias = (rng.normal(size=shape).astype(dtype) for shape in [(outputs, channels, kernel, kernel), outputs])
    return dict(x=x, w=w, bias=bias, dy=dy, geometry=(kernel, stride, padding, dilation))


def convolutions(x, w, bias, dy, geometry):
    layer = fo.Conv2d(*w.shape[1::-1], *geometry, dtype=w.dtype)
    layer.weight.data, layer.bias.data = w, bias
    residual = fo.Sequential(fo.Add(layer, fo.Conv2d(*w.shape[1::-1], *geometry, bias=False)), fo.ReLU(), dtype=w.dtype)
    residual.parameters()[-1].data = -w[::-1]
    return [layer(x), layer.backward(dy), layer.weight.grad.copy(), fo.freeze(residual)(x)]
