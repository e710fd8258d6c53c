"""FC, FSP, and the layers that only reshape."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastops._graph.value import Value
from fastops._ops import products, shapes
from fastops._run.arguments import Arrays
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._trace import sparse
from fastops.layers import tuples
from fastops.layers.base import Layer
from fastops.layers.sizes import sizes
from fastops.parameter import Parameter


def _row_axes(name: str, value: Any) -> int:
    if checks.integer(name, value) < 1 and value != -1:
        raise ValueError(f"{name} must be -1 or at least 1, got {value}")
    return int(value)


class FC(Layer):
    """Fully connected: `x @ weight.T + bias`, with weight (out, in).

    The first `in_num_col_dims` axes of x make the rows and the rest are flattened; -1 means all but the last.
    """

    _settings = {"in_features": checks.count, "out_features": checks.count, "in_num_col_dims": _row_axes}
    _optional_parameters = ("bias",)
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        in_num_col_dims: int = 1,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.in_features, self.out_features, self.in_num_col_dims = in_features, out_features, in_num_col_dims
        self._create_weight_and_bias(bias)

    def _parameter_shapes(self) -> dict[str, Shape]:
        return {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}

    def _describe(self, x: Value) -> Value:
        (rows, features), (weight, bias) = products.split_rows(x.shape, self.in_num_col_dims), self._state_values()
        if not symbolic.agree(features, self.in_features):
            fits_last = x.ndim > 2 and symbolic.holds(x.shape[-1] == self.in_features)
            advice = "; to apply it to the last axis, make it with in_num_col_dims=-1" if fits_last else ""
            raise ValueError(
                f"x must have {self.in_features} values in a row, got {features} (shape {x.shape}){advice}"
            )
        return products.product(shapes.reshape(x, (*rows, features)), shapes.swap_last_two(weight), bias)

    def _describe_checked(self, args: Arrays) -> Value:
        if not sparse.is_sparse(args[0]):
            return super()._describe_checked(args)
        self._check_state(self.dtype)
        return sparse.linear(args[0], *self._state_values())

    def _sizes_for(self, x: Shape, y: Shape) -> dict[str, int]:
        rows = prod(y[:-1])
        return sizes(x if len(x) == 4 else (rows, self.in_features), y if len(y) == 4 else (rows, y[-1]))

    def _in_paddle(self, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array.T if name == "weight" else array}


class FSP(Layer, built_in=True):
    """The flow-of-solution-procedure matrix of two feature maps; see `fastops.fsp`."""

    _input_count = 2
    _dy_name = "dout"

    def forward(self, x: ArrayLike, y: ArrayLike) -> np.ndarray:  # type: ignore[override]
        """(N, Cx, H, W) and (N, Cy, H, W) give (N, Cx, Cy)."""
        return self._dispatch_call((x, y), {}, None)

    def backward(self, dout: ArrayLike, *, need_dx: bool = True, need_dy: bool = True) -> Any:  # type: ignore[override]
        """Returns (dx, dy)."""
        return self._backward_as_model(dout, (bool(need_dx), bool(need_dy)), False, None)

    def _describe(self, *maps: Value) -> Value:
        return products.fsp(*maps)

    def _clean_arguments(self, args: Arrays, kwargs: dict[str, Any]) -> tuple[Arrays, None]:
        with checks.blaming(self.name):
            for x in args:
                tuples.check_argument(x)
            arrays = [checks.real_array(name, x) for name, x in zip("xy", args)]
            return tuple(checks.plain(x, self._casts_to() or checks.compute_dtype(args, arrays)) for x in arrays), None

    def _sizes_for(self, x: Shape, y: Shape) -> dict[str, int]:
        return sizes(x, (*y, 1))


class Flatten(Layer):
    """Merges the axes from `start_dim` to `end_dim`, in logical order: by default all but the first."""

    _settings = {"start_dim": checks.integer, "end_dim": checks.integer}
    start_dim, end_dim = 1, -1

    def __init__(
        self, start_dim: int = 1, end_dim: int = -1, *, name: str | None = None, dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.start_dim, self.end_dim = start_dim, end_dim

    def _describe(self, x: Value) -> Value:
        if not x.shape and self.start_dim == 1:
            raise ValueError("x must have a batch axis, got shape ()")
        shape = (*x.shape, 1) if x.ndim == 0 or x.ndim == self.start_dim == 1 else x.shape  # (N,) gives (N, 1)
        first, last = checks.axis(self.start_dim, shape), checks.axis(self.end_dim, shape)
        if first > last:
            raise ValueError(f"start_dim {self.start_dim} comes after end_dim {self.end_dim} in shape {x.shape}")
        return shapes.reshape(x, (*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :]))


class Identity(Layer):
    """Passes its input on; in a container it costs nothing."""

    def _describe(self, x: Value) -> Value:
        return x
