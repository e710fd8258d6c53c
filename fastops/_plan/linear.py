"""The shape rule of the fully connected product."""

from math import prod

from fastops._plan.buffer import Shape


def split(shape: Shape, in_num_col_dims: int) -> tuple[Shape, int]:
    """The axes of x that make the rows, and the number of values in a row."""
    if len(shape) < 2:
        raise ValueError(f"x must have at least 2 axes, got shape {shape}; for one sample pass x[None]")
    k = len(shape) - 1 if in_num_col_dims == -1 else in_num_col_dims
    if not 1 <= k < len(shape):
        raise ValueError(f"in_num_col_dims must be -1 or from 1 to {len(shape) - 1} for x of shape {shape}, got {k}")
    return shape[:k], prod(shape[k:])
