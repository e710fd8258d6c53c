"""Every traced operation, as a step of a random formula.

A step takes (F, rng, x, y), where y broadcasts against x, and its choices follow from `rng` and the shapes alone. So it
does the same to traced values, with `fastops.functional`, and to float64 arrays, with `REFERENCE`.
"""

from math import prod
from types import SimpleNamespace

import further_formulas
import numpy as np
from formula_parts import a_slice, an_axis, filled, positive, reducing, some, some_axes, untied, whole_numbers

import fastops.functional as F
from fastops import reference

REFERENCE = SimpleNamespace(**{name: getattr(reference, name) for name in F.__all__ if hasattr(reference, name)})
for name in "mse_loss", "l1_loss", "huber_loss", "bce_with_logits":
    setattr(REFERENCE, name, lambda *args, name=name, **options: getattr(reference, name)(*args, **options)[0])
REFERENCE.scan, REFERENCE.cond = F.scan, F.cond  # on arrays they are Python's loop and branch


def basic_index(F, rng, x, y):
    key = [int(rng.integers(-size, size)) if size and rng.random() < 0.3 else a_slice(rng, size) for size in x.shape]
    first, last = sorted(rng.integers(0, x.ndim + 1, 2))
    key[first:last] = [...]
    key.insert(rng.integers(len(key) + 1), None)
    return x[tuple(key)]


def array_index(F, rng, x, y):
    x, shapes = filled(x), [(), (3,), (2, 1), (2, 3)]
    probe = np.broadcast_to(filled(y).reshape(-1)[0], (2, 3))
    key = [
        some(rng, [slice(None), a_slice(rng, size), 0, rng.integers(-size, size, some(rng, shapes))])
        if rng.random() < 0.75
        else whole_numbers(rng, probe, size)
        for size in x.shape
    ]
    key.insert(rng.integers(len(key) + 1), some(rng, [None, ...]))
    return x[tuple(key)]


def take(F, rng, x, y):
    x = filled(x)
    axis = some(rng, [None, an_axis(rng, x)])
    indices = whole_numbers(rng, filled(y).reshape(-1)[:4], x.size if axis is None else x.shape[axis])
    return np.take(x, some(rng, [indices, [0, -1, 0]]), axis, mode=some(rng, ["raise", "wrap", "clip"]))


def take_along_axis(F, rng, x, y):
    x, axis = filled(x), an_axis(rng, x)
    return np.take_along_axis(x, np.argmax(untied(rng, x), axis, keepdims=True), axis)


def reshape(F, rng, x, y):
    sizes = [int(size) for size in rng.permutation(x.shape)]
    cut = rng.integers(len(sizes) + 1)
    return x.reshape(*sizes[:cut], -1 if x.size else prod(sizes[cut:]), order=some(rng, "CCF"))


def join(F, rng, x, y):
    x, y = x + 0 * y, np.broadcast_to(y, np.broadcast_shapes(x.shape, y.shape))
    return some(rng, [np.concatenate, np.stack])([x, np.ones(x.shape), y], an_axis(rng, x))


def split(F, rng, x, y):
    axis = an_axis(rng, x)
    first, second = np.split(np.concatenate([x, np.sin(x)], axis), 2, axis)
    return np.concatenate(np.split(first * second, [1, 3], axis)[::-1], axis)


def pad(F, rng, x, y):
    mode, widths = some(rng, ["constant", "edge", "reflect", "symmetric", "wrap"]), rng.integers(0, 3, (x.ndim, 2))
    options = {"constant_values": some(rng, [0, 1.5, (1, 2)])} if mode == "constant" else {}
    return np.pad(x if mode == "constant" else filled(x), widths, mode, **options)


def product(F, rng, x, y):
    depth, transposed = x.shape[-1], np.tanh(np.swapaxes(x, -1, max(x.ndim - 2, 0)))
    weights = rng.normal(size=(*some(rng, [(), (2, *[1] * max(x.ndim - 2, 0))]), depth, 3))
    right = some(rng, [transposed, weights, rng.normal(size=depth)])
    return some(rng, [np.matmul, np.dot] if x.ndim + right.ndim < 6 else [np.matmul])(np.tanh(x), right)


def einsum(F, rng, x, y):
    x, y = np.tanh(x), np.tanh(np.broadcast_to(y, np.broadcast_shapes(x.shape, y.shape)))
    left, right = "abcdefghij"[y.ndim - x.ndim : y.ndim], list("abcdefghij"[: y.ndim])
    right[rng.integers(y.ndim)] = "z"
    letters = sorted({*left, *right})
    kept = "".join(rng.permutation(letters)[: rng.integers(min(len(letters), 4) + 1)])
    return np.einsum(f"{left},{''.join(right)}" + some(rng, [f"->{kept}", f"->{kept}", ""]), x, y)


def integers(F, rng, x, y):
    n, m = (np.tanh(x) * 9.7 + 0.01).astype(int), whole_numbers(rng, filled(y).reshape(-1)[:1], 3)[0]
    whole = (n * m - 3) // 4 + abs(n) % (m * m + 1) + np.maximum(n, m) - np.sign(n) ** 3 + np.clip(-n, -2, 3)
    return x * (whole / 7 + np.where(n <= m, n, 2) + (n == m) + (filled(n).max() + n.sum() + filled(n).min()) % 3)


def logic(F, rng, x, y):
    mask = some(rng, [(x > 0.13) & ~(y <= -0.21), (x < y + 0.37) | (y >= 0.53), (x > 0.13) ^ (y != 9), x == 9])
    return np.where(mask, x, y * 2) + mask * y + mask.sum() * 0.01 + mask.astype(x.dtype) + (1 - mask)


def loss(F, rng, x, y):
    name, y = some(rng, ["mse_loss", "l1_loss", "huber_loss", "bce_with_logits"]), y + 0 * x
    return getattr(F, name)(x + 0 * y + 0.11, positive(y), reduction=some(rng, ["sum", "none"]))


def applying(name, *settings):
    return lambda F, rng, x, y: getattr(F, name)(x + 0.013, *(some(rng, choices) for choices in settings))


def along_an_axis(name):
    return lambda F, rng, x, y: getattr(F, name)(filled(x) + 0.013, an_axis(rng, x))


STEPS = {
    "add": lambda F, rng, x, y: x + y,
    "subtract": lambda F, rng, x, y: 0.5 - (y - x),
    "multiply": lambda F, rng, x, y: np.tanh(x) * y * rng.normal(size=x.shape[-1:]),
    "divide": lambda F, rng, x, y: x / positive(y) + 2 / positive(x),
    "floor": lambda F, rng, x, y: (x + 0.013) // 0.77 + (x + 0.013) % (positive(y) + 1),
    "negative": lambda F, rng, x, y: -(+x),
    "exp": lambda F, rng, x, y: np.exp(np.tanh(x)) + np.expm1(np.sin(y)),
    "log": lambda F, rng, x, y: np.log(positive(x)) * np.log1p(positive(y)),
    "arctanh": lambda F, rng, x, y: np.arctanh(0.9 * np.sin(x)),
    "logaddexp": lambda F, rng, x, y: np.logaddexp(x, y),
    "sqrt": lambda F, rng, x, y: np.sqrt(positive(x)) + np.reciprocal(positive(y)),
    "power": lambda F, rng, x, y: positive(x) ** some(rng, [np.tanh(y), -2, -0.5, 0, 0.5, 1.7, 3, 9]) + 2 ** np.sin(y),
    "abs": lambda F, rng, x, y: abs(x + 0.013) * np.sign(y + 0.013),
    "sin": lambda F, rng, x, y: np.sin(x) * np.cos(y),
    "maximum": lambda F, rng, x, y: np.maximum(x, y + 0.019) - np.minimum(y, 0.31),
    "clip": lambda F, rng, x, y: np.clip(x, -positive(y), some(rng, [0.71, None])),
    "like": lambda F, rng, x, y: x + np.zeros_like(y) * np.ones_like(x) + np.full_like(x, y.sum()),
    "sum": reducing(np.sum),
    "mean": lambda F, rng, x, y: reducing(np.mean)(F, rng, filled(x), y),
    "var": lambda F, rng, x, y: reducing(np.var)(F, rng, np.sin(filled(x)), y),
    "std": lambda F, rng, x, y: reducing(np.std)(F, rng, untied(rng, x), y),
    "max": lambda F, rng, x, y: reducing(some(rng, [np.max, np.min]))(F, rng, untied(rng, x), y),
    "argmax": lambda F, rng, x, y: x + some(rng, [np.argmax, np.argmin])(untied(rng, x), keepdims=True),
    "norm": lambda F, rng, x, y: np.linalg.norm(untied(rng, x), some(rng, [None, 1, 3, np.inf]), an_axis(rng, x)),
    "matrix_norm": lambda F, rng, x, y: np.linalg.norm(untied(rng, x[None]), some(rng, ["fro", -1, np.inf]), (-1, 0)),
    "transpose": lambda F, rng, x, y: some(rng, [x.T, x.transpose(*rng.permutation(x.ndim))]),
    "swapaxes": lambda F, rng, x, y: some(rng, [np.swapaxes, np.moveaxis])(x, an_axis(rng, x), an_axis(rng, x)),
    "squeeze": lambda F, rng, x, y: np.expand_dims(x.squeeze(), some(rng, [0, -1, (0, 1)])),
    "broadcast_to": lambda F, rng, x, y: np.broadcast_to(x, (2, *x.shape)),
    "flip": lambda F, rng, x, y: np.flip(x, some_axes(rng, x)),
    "linear": lambda F, rng, x, y: F.linear(x, np.tanh(np.stack([x.sum(tuple(range(x.ndim - 1)))] * 2)), [1, 2]),
    **{step.__name__: step for step in (basic_index, array_index, take, take_along_axis, reshape, join, split, pad)},
    **{step.__name__: step for step in (product, einsum, integers, logic, loss)},
    **{name: applying(name) for name in ("relu", "silu", "sigmoid", "hardswish", "hardsigmoid")},
    "leaky_relu": applying("leaky_relu", [0.01, 0.3]),
    "elu": applying("elu", [1.0, 0.4]),
    "gelu": applying("gelu", ["none", "tanh"]),
    "softplus": applying("softplus", [1.0, 2.5]),
    **{name: along_an_axis(name) for name in ("softmax", "log_softmax", "logsumexp", "normalize")},
    **further_formulas.STEPS,
}  # fmt: skip


def run(steps, F, inputs):
    """Each (name, seed) takes earlier values and adds one. Returns those that were added."""
    values = list(inputs)
    for name, seed in steps:
        rng = np.random.default_rng(seed)
        x = values[-1] if rng.random() < 0.7 else some(rng, values)
        x = x if x.ndim else x.reshape(1)
        x = x if x.ndim <= 4 and x.size <= 3000 else x.reshape(-1)[:97]
        y = some(rng, [x, *(other for other in values if _fits(other.shape, x.shape))])
        values.append(np.asarray(result) if isinstance(result := STEPS[name](F, rng, x, y), float) else result)
    return values[len(inputs) :]


def _fits(first, second):
    pairs = list(zip(first[::-1], second[::-1]))
    return len(first) <= 4 and prod(first) * prod(second) < 1e6 and all(a == b or 1 in (a, b) for a, b in pairs)
