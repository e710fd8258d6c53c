"""SciPy's sparse matrices in a trace. They are never made dense, and have no gradient."""

from __future__ import annotations

from math import prod
from typing import Any, NoReturn

import numpy as np

from fastops._graph import schema
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import shapes
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64
from fastops._trace.structure import Composite
from fastops._trace.traced import ONLY_MULTIPLIED, Traced, UntraceableAttribute, active, as_dtype, float_dtype, operand


class Sparse(Composite):
    """A matrix of `width` columns in compressed rows, or its transpose."""

    ndim = 2

    def __init__(self, values: Any, indices: Any, starts: Any, width: int, is_transposed: bool) -> None:
        self._values, self._indices, self._starts = values, indices, starts
        self._width, self._is_transposed = width, is_transposed

    @classmethod
    def of(cls, matrix: Any) -> Sparse:
        """Other formats than CSR and CSC are converted. The kernels check the contents."""
        if matrix.ndim != 2:
            raise ValueError(f"a sparse matrix must have two axes, got shape {matrix.shape}")
        if matrix.format == "coo":  # SciPy's conversion trusts its coordinates
            matrix = type(matrix)((matrix.data, (matrix.row, matrix.col)), shape=matrix.shape)
        is_transposed = matrix.format == "csc"
        matrix = matrix if is_transposed else matrix.tocsr()
        rows, width = matrix.shape[::-1] if is_transposed else matrix.shape
        if matrix.indptr.shape != (rows + 1,) or matrix.data.shape != matrix.indices.shape:
            sizes = f"{matrix.data.size} values, {matrix.indices.size} indices and {matrix.indptr.size} in indptr"
            raise ValueError(f"a sparse matrix of shape {matrix.shape} is malformed: it has {sizes}")
        return cls(
            checks.real_array("a sparse matrix", matrix.data), matrix.indices, matrix.indptr, int(width), is_transposed
        )

    def parts(self) -> tuple[Any, ...]:
        return self._values, self._indices, self._starts, self._width, self._is_transposed

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self._starts.shape[0] - 1, self._width)[:: -1 if self._is_transposed else 1]

    @property
    def dtype(self) -> np.dtype:
        return self._values.dtype

    @property
    def T(self) -> Sparse:
        return Sparse(*self.parts()[:-1], not self._is_transposed)  # type: ignore[call-arg]

    def transpose(self) -> Sparse:
        return self.T

    def __matmul__(self, x: Any) -> Traced:
        return matmul(self, x)

    dot = __matmul__

    def __rmatmul__(self, x: Any) -> Traced:
        return matmul(x, self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UntraceableAttribute(f"a traced sparse matrix has only shape, dtype, T and @, and not {name}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Traced:
        return matmul(*inputs) if ufunc is np.matmul and not options else self.__array__()

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(ONLY_MULTIPLIED)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = __getitem__ = __array__

    def times(self, x: Value) -> Value:
        """For a matrix x."""
        from fastops._ops.csr import csr_product  # most models never need it

        values, indices, starts = (as_dtype(operand(each), t) for each, t in zip(self.parts(), (x.dtype, INT64, INT64)))
        return csr_product(x, values, indices, starts, width=self._width, transposed=self._is_transposed)


def is_sparse(x: Any) -> bool:
    return isinstance(x, Sparse) or checks.is_sparse(x)


def as_traced(matrix: Any) -> Sparse:
    """One that is no argument is a constant, whose contents are guarded."""
    if isinstance(matrix, Sparse):
        return matrix
    tracer = active()
    if (key := (Sparse, id(matrix))) not in tracer.known or not tracer.recorder.is_outside(matrix):
        tracer.recorder.read_whole(matrix)
        tracer.known[key] = tracer.recorder.unwatched(Sparse.of, matrix), matrix
    return tracer.known[key][0]


def matmul(a: Any, b: Any) -> Traced:
    """Of which one is sparse."""
    is_left = is_sparse(a)
    matrix, x = (as_traced(a), operand(b)) if is_left else (as_traced(b).T, operand(a))
    dense = as_dtype(x, float_dtype([x]))
    axis = max(dense.ndim - 2, 0) if is_left else dense.ndim - 1
    if not dense.ndim:
        raise ValueError("a sparse matrix cannot be multiplied by a value of shape () with @")
    dense = shapes.move_axis(dense, axis, 0)
    y = matrix.times(shapes.reshape(dense, (dense.shape[0], prod(dense.shape[1:]))))
    return Traced(shapes.move_axis(shapes.reshape(y, (y.shape[0], *dense.shape[1:])), 0, axis))


def linear(x: Any, weight: Value, bias: Value | None) -> Value:
    """x @ weight.T + bias."""
    if weight.ndim != 2 or not symbolic.agree(x.shape[1:], weight.shape[1:]):
        raise ValueError(f"x must have shape (N, in) and the weight (out, in), got {x.shape} and {weight.shape}")
    schema.check_shape("bias", bias, weight.shape[:1])
    y = as_traced(x).times(shapes.swap_last_two(weight))
    return ew.add(y, bias) if bias else y
