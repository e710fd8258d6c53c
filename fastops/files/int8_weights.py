"""How our model file holds a weight as integers. docs/model-files.md gives the format."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from fastops._disk.tensor_file import DTYPES, StoredTensor
from fastops._graph.schema import MOST_AXES
from fastops._plan.stored import Pieces, Quantised, View, cover
from fastops._support.arrays import Shape, aligned_empty
from fastops.files.metadata import CONSTANT_PREFIX


def _key(value: int, piece: int, part: str) -> str:
    return f"{CONSTANT_PREFIX}{value}.{piece}.{part}"


def encode(value: int, pieces: Pieces, arrays: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """Adds their arrays."""
    entries = []
    for number, (view, piece) in enumerate(pieces.items()):
        _, channels, columns = view.shape
        parts = dict(
            integers=piece.integers(columns)[..., :channels], scales=piece.scales[:columns], balance=piece.balance
        )
        arrays.update((_key(value, number, part), array) for part, array in parts.items() if array is not None)
        entries.append({**view._asdict(), "balanced": piece.balance is not None, "fits_int16": piece.fits_int16})
    return entries


def decode(entry: dict[str, Any], take: Callable[[str], StoredTensor]) -> Pieces:
    def read(number: int, part: str, dtype: str, shape: Shape) -> np.ndarray:
        if (tensor := take(_key(entry["value"], number, part))).dtype != dtype or tuple(tensor.shape) != shape:
            raise ValueError(f"the file is damaged: its tensor {tensor.name!r} must be {dtype} of shape {shape}")
        tensor.read_into(array := aligned_empty(shape, np.dtype(DTYPES[dtype]).newbyteorder("=")))
        return array

    damaged = ValueError(f"the file is damaged: the integers of {entry['keys'][0]!r} do not make up a parameter")
    shape, pieces = entry.get("shape"), Pieces()
    if not (isinstance(entry["int8"], list) and _are_sizes(shape, 1) and "parameter" in entry["role"]):
        raise damaged
    for number, each in enumerate(entry["int8"]):
        match each:
            case {
                "offset": offset, "shape": [taps, channels, columns] as sides, "strides": [_, _, _] as strides,
                "balanced": bool(is_balanced), "fits_int16": bool(fits),
            } if _are_sizes(sides, 1) and _are_sizes([offset, *strides], 0):  # fmt: skip
                if offset + sum((size - 1) * stride for size, stride in zip(sides, strides)) >= prod(entry["shape"]):
                    raise damaged
                integers = read(number, "integers", "I8", (columns, taps, channels))
                scales = read(number, "scales", "F32", (columns,))
                balance = read(number, "balance", "F32", (channels,)) if is_balanced else None
                view = View(offset, tuple(sides), tuple(strides)).plain()
                pieces[view] = Quantised.of(integers, scales, balance, fits)
            case _:
                raise damaged
    size = prod(entry["shape"])
    if pieces and (sum(prod(view.shape) for view in pieces) < size or not cover(pieces, size)):
        raise damaged
    return pieces


def _are_sizes(sizes: Any, least: int) -> bool:
    return (
        isinstance(sizes, list)
        and len(sizes) <= MOST_AXES
        and all(type(n) is int and least <= n < 2**62 for n in sizes)
    )
