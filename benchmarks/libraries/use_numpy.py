from functools import partial
from typing import Any

import functions
import numpy as np
from cases import Case

from libraries import Modes


def start(threads: int) -> str:
    return np.__version__  # OpenBLAS takes its threads from the environment


def _layouts(w: np.ndarray) -> list[tuple[str, np.ndarray]]:
    return [("(out, in)", w.T), ("(in, out)", np.ascontiguousarray(w.T))]


def _fc(x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> list[Any]:
    y = x @ w
    y += bias
    return [y]


def fc(case: Case) -> Modes:
    m, k, n = case.sizes
    x, w, bias = case.arrays((m, k), (n, k), (n,))
    for name, weights in _layouts(w):
        yield name, partial(_fc, x, weights, bias), partial(_fc, x, weights, bias)


def fc_with_grad(case: Case) -> Modes:
    m, k, n = case.sizes
    x, w, bias, dy = case.arrays((m, k), (n, k), (n,), (m, n))

    def step(w: np.ndarray, product: Any) -> list[Any]:
        dw = product(x.T, dy).T if w.flags.c_contiguous else product(dy.T, x)
        return [*_fc(x, w, bias), product(dy, w.T), dw, dy.sum(0)]

    for name, weights in _layouts(w):
        for product in np.matmul, np.dot:  # matmul skips BLAS for outer products
            yield f"{name}, {product.__name__}", partial(step, weights, product), partial(step, weights, product)


def product(case: Case) -> Modes:
    side, part = case.sizes
    x, w, dy = case.arrays(*[(side, side)] * 3)
    step = partial(np.matmul, *{"forward": (x, w.T), "dx": (dy, w), "dw": (dy.T, x)}[part])
    yield "", step, lambda: [step()]


def softplus(case: Case) -> Modes:
    x, out = case.arrays(case.sizes, case.sizes)
    spare = np.empty_like(x)

    def by_parts() -> list[Any]:
        np.log1p(np.exp(np.negative(np.abs(x, out=out), out=out), out=out), out=out)
        return [np.add(out, np.maximum(x, 0, out=spare), out=out)]

    yield "by parts", by_parts, by_parts
    yield "logaddexp", lambda: np.logaddexp(x, 0, out=out), lambda: [np.logaddexp(x, 0, out=out)]


def softplus_grad(case: Case) -> Modes:
    x, out, dy = case.arrays(case.sizes, case.sizes, case.sizes)

    def step() -> list[Any]:
        return [np.divide(dy, np.add(np.exp(np.negative(x, out=out), out=out), 1, out=out), out=out)]

    yield "", step, step


def fsp(case: Case) -> Modes:
    n, cx, cy, side = case.sizes
    x, y, dout = case.arrays((n, cx, side, side), (n, cy, side, side), (n, cx, cy))

    def step() -> list[Any]:
        a, b, d = x.reshape(n, cx, -1), y.reshape(n, cy, -1), dout / side**2
        return [a @ b.swapaxes(1, 2) / side**2, (d @ b).reshape(x.shape), (d.swapaxes(1, 2) @ a).reshape(y.shape)]

    yield "", step, step


def function(case: Case) -> Modes:
    f = functions.FUNCTIONS[case.table][case.name]
    step = partial(f, *functions.arguments(f, case.dtype))
    yield "", step, lambda: functions.results(step())
