"""Reads the arrays of an ONNX file: from its messages, straight from its bytes, or from the files beside it."""

import os
from math import prod
from pathlib import Path

import numpy as np
import onnx

from fastops._disk.source import Source
from fastops._graph.schema import MOST_AXES
from fastops._support import checks
from fastops._support.arrays import aligned_empty
from fastops._support.symbolic import ceil_div
from fastops.files.onnx.elements import DTYPES, STRING


class ArrayReader:
    def __init__(self, file: Source | None, path: str | None) -> None:
        """Without a path there is no folder for further files."""
        self._file, self._path = file, path
        self.aligned: dict[int, np.ndarray] = {}  # by their ids, the arrays that a Parameter can take over
        self.strings: dict[str, int] = {}  # with the numbers that stand for them

    def number_of(self, text: str) -> int:
        return self.strings.setdefault(text, len(self.strings))

    def read(self, tensor: onnx.TensorProto, name: str, span: range | None = None) -> np.ndarray:
        """`span` is where its raw data lie in the file, if it lacks them."""
        shape, element = tuple(tensor.dims), tensor.data_type
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise ValueError(f"the file is damaged: tensor {name!r} has the shape {shape}")
        if element == STRING:
            return np.array([self.number_of(text.decode()) for text in tensor.string_data], np.int64).reshape(shape)
        if tensor.data_location == tensor.EXTERNAL:
            raw = self._external({entry.key: entry.value for entry in tensor.external_data}, _bytes_of(element, shape))
        elif span is None or self._file is None:
            return onnx.numpy_helper.to_array(tensor).astype(DTYPES[element], copy=False)
        elif len(span) == _bytes_of(element, shape):
            raw = _read(self._file, span)
        else:
            raise ValueError(f"the file is damaged: tensor {name!r} has the shape {shape}, but {len(span):,} bytes")
        if onnx.helper.tensor_dtype_to_np_dtype(element) != DTYPES[element]:
            whole = onnx.TensorProto(dims=shape, data_type=element, raw_data=raw.tobytes())
            return onnx.numpy_helper.to_array(whole).astype(DTYPES[element])
        array = raw.view(DTYPES[element]).reshape(shape)
        self.aligned[id(array)] = array
        return array

    def _external(self, entries: dict[str, str], nbytes: int) -> np.ndarray:
        """If the model is a link, as in Hugging Face's cache, the weights may link into the folder that it leads to."""
        location, offset = entries["location"], int(entries.get("offset", 0))
        if self._path is None:
            raise ValueError(f"its weight file {location!r} cannot be found from bytes; pass the model's path")
        outside = ValueError(f"its weight file {location!r} lies outside the model's folder")
        if not checks.stays_inside(location):  # first, since resolving a network path would already reach its server
            raise outside
        folder = os.path.dirname(self._path)
        target = os.path.realpath(os.path.join(folder, location))
        homes = os.path.realpath(folder), os.path.dirname(os.path.realpath(self._path))
        if not any(map(Path(target).is_relative_to, homes)):
            raise outside
        if not os.path.isfile(target):
            raise ValueError(f"its weight file {location!r} is missing")
        if not 0 <= offset <= os.path.getsize(target) - nbytes or int(entries.get("length", nbytes)) != nbytes:
            raise ValueError(f"its weight file {location!r} is truncated, or belongs to another model")
        with Source(target) as file:
            raw = _read(file, range(offset, offset + nbytes))
            file.check_unchanged()
        return raw


def _bytes_of(element: int, shape: tuple[int, ...]) -> int:
    name = onnx.TensorProto.DataType.Name(element)
    bits = 4 if name.endswith(("INT4", "4E2M1")) else 2 if name.endswith("INT2") else 0
    return ceil_div(prod(shape) * (bits or 8 * onnx.helper.tensor_dtype_to_np_dtype(element).itemsize), 8)


def _read(file: Source, span: range) -> np.ndarray:
    raw = aligned_empty((len(span),), np.dtype(np.uint8)).view()
    file.read_span(span, raw)
    return raw
