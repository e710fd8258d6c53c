"""ONNX's element types, by its numbers for them."""

from typing import NamedTuple

import numpy as np

FLOAT, UINT8, INT8, INT32, INT64, STRING, BOOL, FLOAT16, DOUBLE = 1, 2, 3, 6, 7, 8, 9, 10, 11
UINT64, UINT4, INT4 = 13, 21, 22


class Minifloat(NamedTuple):
    fraction_bits: int
    least_exponent: int  # of a normal number
    largest: float


MINIFLOATS = {
    17: Minifloat(3, -6, 448), 18: Minifloat(3, -7, 240), 19: Minifloat(2, -14, 57344), 20: Minifloat(2, -15, 57344),
    23: Minifloat(1, 0, 6),
}  # fmt: skip
_UNSIGNED_BITS, _SIGNED_BITS = {UINT8: 8, 4: 16, 12: 32, UINT4: 4, 25: 2}, {INT8: 8, 5: 16, INT32: 32, INT4: 4, 26: 2}
# Of the integers that are narrower than the int64 in which they are computed.
BOUNDS = {number: (0, 2**bits - 1) for number, bits in _UNSIGNED_BITS.items()}
BOUNDS |= {number: (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for number, bits in _SIGNED_BITS.items()}
SUB_BYTE = UINT4, INT4, 25, 26

# What holds each in an array. Narrower floats are computed in float32, and a string is its place in the model's list.
DTYPES: dict[int, np.dtype] = {
    **dict.fromkeys([FLOAT, FLOAT16, 16, *MINIFLOATS], np.dtype("float32")),
    **{number: np.dtype(f"uint{max(bits, 8)}") for number, bits in _UNSIGNED_BITS.items()},
    **{number: np.dtype(f"int{max(bits, 8)}") for number, bits in _SIGNED_BITS.items()},
    **dict.fromkeys([INT64, STRING], np.dtype("int64")),
    UINT64: np.dtype("uint64"), BOOL: np.dtype(bool), DOUBLE: np.dtype("float64"),
}  # fmt: skip
