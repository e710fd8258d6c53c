"""Factorisations and solvers of stacks of matrices. They are host nodes, which run NumPy's LAPACK.

The gradients are the formulas of Giles, "Collected matrix derivative results" (2008), and of Seeger et al.,
"Auto-differentiating linear algebra" (2017). Those of `cholesky` and `eigh` are symmetric, as PyTorch's are.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fastops._graph.graph import Gradients, Node
from fastops._graph.schema import FLOAT
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, products, shapes, sums
from fastops._ops.host import Host
from fastops._ops.shapes import swap_last_two as transposed
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._support.checks import Check
from fastops._support.symbolic import minimum

Shapes = Callable[..., Sequence[Shape]]  # of one matrix's results, from its rows and columns


class Lapack(Host):
    """`gradient(*gradients, *outputs, *inputs)` takes zeros for a gradient that is absent."""

    def __init__(
        self, name: str, function: Callable[..., Any], results: Shapes, gradient: Callable[..., Any],
        is_square: bool = True, operands: str = "a", **attributes: Check,
    ) -> None:  # fmt: skip
        self.inputs, self.attributes = dict.fromkeys(operands, FLOAT), attributes
        super().__init__(name)
        self._function, self._results, self._gradient, self._is_square = function, results, gradient, is_square

    def infer(self, a: Value, *others: Value, **attributes: Any) -> Sequence[Value]:
        if a.ndim < 2 or (self._is_square and not symbolic.agree(*a.shape[-2:])):
            raise ValueError(f"it takes {'square ' if self._is_square else ''}matrices, got shape {a.shape}")
        for b in others:
            if not symbolic.agree(b.shape[:-1], a.shape[:-1]):
                raise ValueError(f"shapes {a.shape} and {b.shape} do not fit a system of equations")
        return [Value((*a.shape[:-2], *shape), a.dtype) for shape in self._results(*(a, *others)[-1].shape[-2:])]

    def compute(self, *arrays: Any, **attributes: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._function(*arrays, **attributes)
        except np.linalg.LinAlgError as error:
            raise np.linalg.LinAlgError(f"np.linalg.{self.name}: {error}") from None

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Value | None) -> Gradients:
        seeds = sums.or_zeros(gradients, node.outputs)
        found = self._gradient(*seeds, *node.outputs, *node.inputs)
        return [found] if isinstance(found, Value) else found

    def as_stored(self, node: Node) -> Node:
        return node


def _product(*factors: Value) -> Value:
    return reduce(products.matmul, factors)


def _row(vector: Value) -> Value:
    return shapes.reshape(vector, (*vector.shape[:-1], 1, vector.shape[-1]))


def _times(scalars: Value, matrices: Value) -> Value:
    return ew.chain(sums.broadcast(shapes.reshape(scalars, (*scalars.shape, 1, 1)), matrices.shape), matrices)


def _against_diagonal(compare: ew.Elementwise, square: Value) -> Value:
    """A mask: the comparison of each element's column with its row."""
    places = indexing.places(square.shape[-1])
    return compare(places, shapes.reshape(places, (places.size, 1)))


def _lower_triangle(x: Value) -> Value:
    """With half of the diagonal."""
    return ew.where(_against_diagonal(ew.less, x), x, ew.where(_against_diagonal(ew.equal, x), ew.multiply(x, 0.5), 0))


def _symmetric(x: Value) -> Value:
    return ew.multiply(ew.add(x, transposed(x)), 0.5)


def _over_gaps(x: Value, values: Value, diagonal: Value) -> Value:
    """x[i, j] / (values[j] - values[i]), and the `diagonal`. A 0 stays so between equal values."""
    is_diagonal = _against_diagonal(ew.equal, x)
    gaps = ew.where(is_diagonal, 1, ew.subtract(_row(values), transposed(_row(values))))
    return ew.where(is_diagonal, _row(diagonal), ew.chain_divide(x, gaps))


def _solve_grad(dx: Value, x: Value, a: Value, b: Value) -> Gradients:
    d_b = solve(transposed(a), dx)
    return [ew.negative(_product(d_b, transposed(x))), d_b]


def _cholesky_grad(d_factor: Value, factor: Value, a: Value) -> Value:
    inverse = inv(factor)
    return _symmetric(_product(transposed(inverse), _lower_triangle(_product(transposed(factor), d_factor)), inverse))


def _cofactors(a: np.ndarray) -> np.ndarray:
    """The gradient of the determinant, which a singular matrix has too."""
    determinants = np.linalg.det(a)[..., None, None]
    if determinants.all():
        return determinants * np.linalg.inv(a).swapaxes(-1, -2)
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return np.linalg.det(u @ vh)[..., None, None] * (u * others[..., None, :]) @ vh


def _cofactors_grad(g: Value, c: Value, a: Value) -> Value:
    inverse = transposed(inv(a))
    return ew.subtract(_times(sums.sum_over(ew.multiply(g, c), (-2, -1)), inverse), _product(c, transposed(g), inverse))


def _eigh_grad(d_values: Value, d_vectors: Value, values: Value, vectors: Value, a: Value) -> Value:
    inner = _over_gaps(_product(transposed(vectors), d_vectors), values, d_values)
    return _symmetric(_product(vectors, inner, transposed(vectors)))


def _svd_grad(du: Value, ds: Value, dvh: Value, u: Value, s: Value, vh: Value, a: Value) -> Value:
    along_u, along_v = _product(transposed(u), du), _product(vh, transposed(dvh))
    skew_u, skew_v = (ew.subtract(x, transposed(x)) for x in (along_u, along_v))
    mixed = ew.add(ew.multiply(skew_u, _row(s)), ew.multiply(transposed(_row(s)), skew_v))
    within = _product(u, _over_gaps(mixed, ew.square(s), ds), vh)
    # What leaves the span of u, or of vh. For a square matrix both are zeros.
    beside_u = ew.chain_divide(ew.subtract(du, _product(u, along_u)), _row(s))
    beside_v = ew.chain_divide(ew.subtract(dvh, _product(transposed(along_v), vh)), transposed(_row(s)))
    if symbolic.same(*a.shape[-2:]):
        return within
    return ew.add(within, _product(beside_u, vh) if a.shape[-2] > a.shape[-1] else _product(u, beside_v))


def _qr_grad(dq: Value, dr: Value, q: Value, r: Value, a: Value) -> Value:
    rank, columns = r.shape[-2:]
    if rank < columns:  # the further columns are only multiplied by q.T
        (left, right), (d_left, d_right) = (
            [shapes.view(x, -1, 0, rank), shapes.view(x, -1, rank, columns - rank)] for x in (a, dr)
        )
        dq = ew.add(dq, _product(right, transposed(d_right)))
        d_square = _qr_grad(dq, d_left, q, shapes.view(r, -1, 0, rank), left)
        return shapes.concatenate(d_square, _product(q, d_right), axis=-1)
    lower = _lower_triangle(ew.subtract(_product(r, transposed(dr)), _product(transposed(dq), q)))
    return transposed(solve(r, transposed(ew.add(dq, _product(q, ew.add(lower, transposed(lower)))))))


def _pinv_grad(g: Value, p: Value, a: Value) -> Value:
    pt, gt = transposed(p), transposed(g)
    left, right = _product(gt, p, pt), _product(pt, p, gt)
    beside = ew.add(ew.subtract(left, _product(a, p, left)), ew.subtract(right, _product(right, p, a)))
    return ew.subtract(beside, _product(pt, g, pt))


def _full_svd_grad(du: Value, ds: Value, dvh: Value, u: Value, s: Value, vh: Value, a: Value) -> Value:
    """The vectors beyond the rank are arbitrary, and count as constants."""
    du, u = (shapes.view(x, -1, 0, s.shape[-1]) for x in (du, u))
    dvh, vh = (shapes.view(x, -2, 0, s.shape[-1]) for x in (dvh, vh))
    return _svd_grad(du, ds, dvh, u, s, vh, a)


def _complete_qr_grad(dq: Value, dr: Value, q: Value, r: Value, a: Value) -> Value:
    """Likewise."""
    dq, q = (shapes.view(x, -1, 0, minimum(*a.shape[-2:])) for x in (dq, q))
    dr, r = (shapes.view(x, -2, 0, minimum(*a.shape[-2:])) for x in (dr, r))
    return _qr_grad(dq, dr, q, r, a)


def _square(rows: int, columns: int) -> Sequence[Shape]:
    return [(rows, columns)]


def _reduced_svd(rows: int, columns: int) -> Sequence[Shape]:
    return (rows, rank := minimum(rows, columns)), (rank,), (rank, columns)


# fmt: off
solve: Lapack = Lapack("solve", np.linalg.solve, _square, _solve_grad, operands="ab")
inv: Lapack = Lapack(
    "inv", np.linalg.inv, _square, lambda g, y, a: ew.negative(_product(transposed(y), g, transposed(y))))
cholesky = Lapack("cholesky", np.linalg.cholesky, _square, _cholesky_grad)
det = Lapack("det", np.linalg.det, lambda *_: [()], lambda g, y, a: _times(g, COFACTORS(a)))
COFACTORS: Lapack = Lapack("cofactors", _cofactors, _square, _cofactors_grad, operands="")  # no file holds it
slogdet = Lapack(
    "slogdet", np.linalg.slogdet, lambda *_: [(), ()], lambda _, g, sign, y, a: _times(g, transposed(inv(a))))
eigh = Lapack("eigh", np.linalg.eigh, lambda n, _: [(n,), (n, n)], _eigh_grad)
eigvalsh = Lapack(
    "eigvalsh", np.linalg.eigvalsh, lambda n, _: [(n,)],
    lambda g, y, a: _product(ew.multiply(vectors := eigh(a)[1], _row(g)), transposed(vectors)))
svd = Lapack("svd", lambda a: np.linalg.svd(a, full_matrices=False), _reduced_svd, _svd_grad, False)
svdvals = Lapack(
    "svdvals", lambda a: np.linalg.svd(a, compute_uv=False), lambda *sides: _reduced_svd(*sides)[1:2],
    lambda g, y, a: _product(ew.multiply(svd(a)[0], _row(g)), svd(a)[2]), False)
qr = Lapack("qr", np.linalg.qr, lambda *sides: _reduced_svd(*sides)[::2], _qr_grad, False)
full_svd = Lapack("full_svd", np.linalg.svd, lambda m, n: [(m, m), (minimum(m, n),), (n, n)], _full_svd_grad, False)
complete_qr = Lapack(
    "complete_qr", lambda a: np.linalg.qr(a, "complete"), lambda m, n: [(m, m), (m, n)], _complete_qr_grad, False)
pinv = Lapack("pinv", np.linalg.pinv, lambda m, n: [(n, m)], _pinv_grad, False, rcond=checks.non_negative)
# fmt: on
