"""np.linalg in a trace, and NumPy's further products."""

from collections import namedtuple
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from fastops._graph.value import Value
from fastops._ops import lapack, sums
from fastops._support import checks, symbolic
from fastops._trace import contractions, creating, statistics
from fastops._trace.traced import FUNCTIONS, IS_NUMPY_1, Array, Traced, alike, floats, implements, lift

Eigh, Slogdet = namedtuple("Eigh", "eigenvalues eigenvectors"), namedtuple("Slogdet", "sign logabsdet")
QR, SVD = namedtuple("QR", "Q R"), namedtuple("SVD", "U S Vh")

implements("np.linalg.matmul")(contractions.matmul)
implements("np.matvec")(lambda a, b: contractions.matmul(a, lift(b)[..., None])[..., 0])
implements("np.vecmat")(lambda a, b: contractions.matmul(lift(a)[..., None, :], b)[..., 0, :])
implements(np.outer, "np.linalg.outer")(lambda a, b: lift(a).reshape(-1, 1) * lift(b).ravel())
FUNCTIONS[np.linalg.multi_dot] = lambda arrays: reduce(contractions.dot, arrays)
FUNCTIONS[np.vdot] = lambda a, b: contractions.matmul(lift(a).ravel(), lift(b).ravel())
FUNCTIONS[np.inner] = lambda a, b: np.tensordot(lift(a), b, (-1, -1)) if np.ndim(a) and np.ndim(b) else lift(a) * b


@implements("np.vecdot", "np.linalg.vecdot")
def vecdot(a: Any, b: Any, *, axis: Any = -1) -> Array:
    a, b = (np.moveaxis(x, axis, -1) for x in alike([a, b]))
    if not symbolic.agree(a.shape[-1], b.shape[-1]):
        raise ValueError(f"the vectors must have one length, got {a.shape[-1]} and {b.shape[-1]}")
    return contractions.matmul(a, b) if a.ndim == b.ndim == 1 else (a * b).sum(-1).astype(a.dtype)


@implements(np.tensordot, "np.linalg.tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = lift(a), lift(b)
    first, second = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = checks.axes(first, a.shape), checks.axes(second, b.shape)
    inner = tuple(a.shape[axis] for axis in first)
    if not symbolic.agree(inner, tuple(b.shape[axis] for axis in second)):
        raise ValueError(f"axes {first} of shape {a.shape} do not fit axes {second} of shape {b.shape}")
    a, b = np.moveaxis(a, first, range(-len(first), 0)), np.moveaxis(b, second, range(len(second)))
    rows, columns = a.shape[: a.ndim - len(first)], b.shape[len(second) :]
    return (a.reshape(prod(rows), prod(inner)) @ b.reshape(prod(inner), prod(columns))).reshape(rows + columns)


@implements(np.cross, "np.linalg.cross")
def cross(a: Any, b: Any, *, axis: Any = -1) -> Array:
    a, b = (np.moveaxis(lift(x), axis, 0) for x in (a, b))
    if not symbolic.agree((a.shape[0], b.shape[0]), (3, 3)):
        raise ValueError(f"it takes vectors of 3 elements, got {a.shape[0]} and {b.shape[0]}")
    return np.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis)


@implements("np.linalg.vector_norm")
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    axes = checks.axes(axis, x.shape)
    y = statistics.norm(statistics.as_rows(x, axes), ord, -1)
    return y.reshape(sums.reduced_shape(x.shape, axes, keepdims))


implements("np.linalg.matrix_norm")(lambda x, *, keepdims=False, ord="fro": statistics.norm(x, ord, (-2, -1), keepdims))


def _run(op: lapack.Lapack, a: Any, **attributes: Any) -> Any:
    made = op(floats([a])[0], **attributes)
    return Traced(made) if isinstance(made, Value) else [*map(Traced, made)]


def _lower(a: Any, side: str) -> Any:
    """LAPACK reads the lower triangle."""
    return a if checks.choice("UPLO", side.upper(), ("L", "U")) == "L" else lift(a).mT


FUNCTIONS[np.linalg.inv] = lambda a: _run(lapack.inv, a)
FUNCTIONS[np.linalg.det] = lambda a: _run(lapack.det, a)
FUNCTIONS[np.linalg.slogdet] = lambda a: Slogdet(*_run(lapack.slogdet, a))
FUNCTIONS[np.linalg.eigh] = lambda a, UPLO="L": Eigh(*_run(lapack.eigh, _lower(a, UPLO)))
FUNCTIONS[np.linalg.eigvalsh] = lambda a, UPLO="L": _run(lapack.eigvalsh, _lower(a, UPLO))
implements("np.linalg.svdvals")(lambda a: _run(lapack.svdvals, a))


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Array:
    return _run(lapack.cholesky, a.mT).mT if upper else _run(lapack.cholesky, a)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Array:
    a, b = map(Traced, floats([a, b]))
    are_vectors = b.ndim == (a.ndim - 1 if IS_NUMPY_1 else 1)
    b = b[..., None] if are_vectors else b
    batch = sums.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = Traced(lapack.solve(*(sums.broadcast(x.value, batch + x.shape[-2:]) for x in (a, b))))
    return y[..., 0] if are_vectors else y


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    return SVD(*_run(lapack.full_svd if full_matrices else lapack.svd, a)) if compute_uv else _run(lapack.svdvals, a)


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    mode = checks.choice("mode", mode, ("reduced", "complete", "r"))
    found = QR(*_run(lapack.complete_qr if mode == "complete" else lapack.qr, a))
    return found[1] if mode == "r" else found


def _rounding(a: Array) -> Any:
    """The share of the largest singular value below which one is taken to be 0."""
    return symbolic.maximum(*a.shape[-2:]) * float(np.finfo(a.dtype).eps)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Array:
    a = statistics.as_float(a)
    rcond = rcond if rcond is not None else rtol if rtol is not None else _rounding(a)
    return _run(lapack.pinv, a, rcond=checks.non_negative("rcond", float(rcond)))


def _rank(singular: Array, rtol: Any) -> Array:
    return (singular > singular[..., :1] * lift(rtol)[..., None]).sum(-1)


@implements(np.linalg.matrix_rank)
def matrix_rank(a: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    a = np.atleast_2d(statistics.as_float(a))
    singular = _run(lapack.svdvals, a)
    if tol is None:
        return _rank(singular, _rounding(a) if rtol is None else rtol)
    return (singular > lift(tol)[..., None]).sum(-1)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Array:
    a, n = lift(a), checks.integer("n", n)
    if a.ndim < 2 or not symbolic.agree(*a.shape[-2:]):
        raise ValueError(f"it takes square matrices, got shape {a.shape}")
    if n == 0:
        return np.broadcast_to(creating.eye(a.shape[-1], dtype=a.dtype), a.shape).copy()
    if n < 0:
        return matrix_power(_run(lapack.inv, a), -n)
    if n == 1:
        return a.copy()
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Array, ...]:
    """As in NumPy, there are residuals only at full rank, so their shape depends on values."""
    a, b = map(Traced, floats([a, b]))
    if a.ndim != 2 or b.ndim not in (1, 2) or not symbolic.agree(a.shape[0], b.shape[0]):
        raise ValueError(f"shapes {a.shape} and {b.shape} do not fit a system of equations")
    rcond = _rounding(a) if rcond is None else rcond if rcond >= 0 else np.finfo(a.dtype).eps
    x, singular = pinv(a, rcond) @ b, _run(lapack.svdvals, a)
    rank = _rank(singular, rcond)
    residuals = np.atleast_1d(np.square(a @ x - b).sum(0))
    has_residuals = (rank == a.shape[1]) & (rank < a.shape[0])
    return x, residuals[np.broadcast_to(has_residuals, residuals.shape)], rank, singular
