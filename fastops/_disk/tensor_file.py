"""The safetensors format, as a stream: a header's length in 8 bytes, the header as JSON, and then the tensors' bytes.

The safetensors package is not used because it copies or maps whole files, and aborts when memory runs out.
"""

import json
import os
from collections.abc import Callable, Iterator
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._disk.source import Source

DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip
READABLE = {"BF16": "<u2", **DTYPES}
METADATA, CHECKSUMS = "__metadata__", "fastops_crc32c"
LARGEST_HEADER = 100_000_000  # bytes; other readers refuse more. Ours does not, since users have stored more
PIECE_BYTES = 256 << 10  # what is read at once stays in L2 while it is converted
LARGEST_READ = 64 << 20  # bytes; Ctrl-C waits for it
HOW_TO_CONVERT = (
    "it is a pickle or a zip archive, as .pt and .pdparams files are, and fastops never unpickles. To convert it "
    "with PyTorch: saved = torch.load(path, map_location='cpu'); state = saved.get('state_dict', saved); "
    "safetensors.torch.save_file({key: t.contiguous().clone() for key, t in state.items()}, 'model.safetensors'). "
    "With Paddle: model.convert_weights_from_paddle(paddle.load(path, return_numpy=True)), and then fastops.save"
)


class StoredTensor(NamedTuple):
    """A tensor whose values are still in an open file."""

    file: Source
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    checksum: int | None = None  # other libraries' files have none

    def check_dtype(self) -> None:
        if self.dtype not in READABLE:
            raise ValueError(f"tensor {self.name!r} has dtype {self.dtype}; expected one of {', '.join(READABLE)}")

    def verify(self) -> None:
        """Reads it, and keeps nothing."""
        for _ in self._pieces(LARGEST_READ, lambda start, stop: None):
            pass

    def read_into(self, target: np.ndarray) -> None:
        if target.flags.c_contiguous and self.dtype in DTYPES and target.dtype == DTYPES[self.dtype]:
            whole = target.reshape(-1).view(np.uint8)
            for _ in self._pieces(LARGEST_READ, lambda start, stop: whole[start:stop]):
                pass
            return
        flat, done = target.reshape(-1) if target.flags.c_contiguous else target.flat, 0
        with np.errstate(all="ignore"):
            for content in self._pieces(PIECE_BYTES, lambda start, stop: np.empty(stop - start, np.uint8)):
                piece = content.view(READABLE[self.dtype])
                flat[done : done + len(piece)] = widen_bfloat16(piece) if self.dtype == "BF16" else piece
                done += len(piece)

    def _pieces(self, most: int, place: Callable[[int, int], np.ndarray | None]) -> Iterator[Any]:
        """Reads each range of its bytes into the array that `place` gives for it. Damage raises at the end."""
        self.check_dtype()
        size, checksum = self.end - self.start, None if self.checksum is None else 0
        for start in range(0, size, most):
            piece = place(start, stop := min(start + most, size))
            try:
                checksum = self.file.read_span(range(self.start + start, self.start + stop), piece, checksum)
            except EOFError:
                raise ValueError(f"the file was truncated while {self.name!r} was being read") from None
            yield piece
        self.file.check_unchanged()
        if checksum != self.checksum:
            raise ValueError(
                f"the file is damaged: tensor {self.name!r} does not match its checksum. "
                f"If it was edited on purpose, leave {CHECKSUMS!r} out of the metadata"
            )


def widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    """A bfloat16 is the upper half of a float32."""
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def encode(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> Iterator[bytes | memoryview]:
    """A file's contents, in parts that share the arrays' memory. All is checked before the first."""
    names = {np.dtype(code): name for name, code in DTYPES.items()}
    header: dict[str, object] = {}
    contents: dict[str, np.ndarray] = {}
    start = 0
    for key, array in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):  # so each is aligned
        dtype = array.dtype.newbyteorder("<")
        if dtype not in names or key == METADATA:
            raise ValueError(f"safetensors cannot hold {key!r}, of dtype {array.dtype}")
        header[key] = {"dtype": names[dtype], "shape": array.shape, "data_offsets": (start, start + array.nbytes)}
        contents[key] = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
        start += array.nbytes
    checksums = {key: native.checksum(content) for key, content in contents.items()}
    header = {METADATA: {**metadata, CHECKSUMS: json.dumps(checksums, separators=(",", ":"))}, **header}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    padding = b" " * (-len(text) % 8)
    if (length := len(text) + len(padding)) > LARGEST_HEADER:
        raise ValueError(
            f"extra is too large: the header would have {length:,} bytes, and safetensors allows {LARGEST_HEADER:,}. "
            "Keep large arrays in a layer's buffers, or in a file of their own"
        )
    return chain([length.to_bytes(8, "little"), text, padding], _unchanged(contents, checksums))


def _unchanged(contents: dict[str, np.ndarray], checksums: dict[str, int]) -> Iterator[memoryview]:
    """Otherwise the file would replace a sound one, and never load."""
    for key, content in contents.items():
        yield content.data
        if native.checksum(content) != checksums[key]:
            raise RuntimeError(f"{key!r} was changed while it was being saved; from another thread, save a deepcopy")


def read_header(file: Source) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors and the metadata. Raises ValueError unless the header accounts for every byte of the file."""
    start, size = file.bytes_at(0, 9), os.fstat(file.fileno()).st_size
    header_end = 8 + int.from_bytes(start[:8], "little")
    if not start:
        raise ValueError("the file is empty")
    if len(start) == 9 and (start[8:] != b"{" or header_end > size) and start.startswith((b"PK\x03\x04", b"\x80")):
        raise ValueError(HOW_TO_CONVERT)
    if len(start) == 9 and start[8:] != b"{":
        raise ValueError(f"it is not a safetensors file: it starts with {start!r}")
    try:
        if header_end > size:
            raise ValueError(f"its header claims {header_end} bytes, but it holds {size}")
        file.read_span(range(8, header_end), text := np.empty(header_end - 8, np.uint8))
        header = json.loads(str(text.data, "utf-8"))
        metadata = header.pop(METADATA, None) or {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata must map names to text")
        checksums = json.loads(metadata.get(CHECKSUMS, "{}"))
        if not isinstance(checksums, dict) or not all(type(each) is int for each in checksums.values()):
            raise ValueError("its checksums must map names to integers")
        tensors = {
            name: _entry(file, name, header[name], header_end)._replace(checksum=checksums.get(name))
            for name in sorted(header)
        }
        _check_coverage(list(tensors.values()), header_end, size)
    except (ValueError, RecursionError, EOFError) as error:
        raise ValueError(f"the file is truncated or damaged: {error}") from None
    return tensors, metadata


def _entry(file: Source, name: str, entry: object, header_end: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if (
            all(type(number) is int and number >= 0 for number in (*shape, start, end)) and start <= end
        ):
            # A dtype that cannot be read is an error only for a tensor that is wanted.
            if dtype in READABLE and prod(shape) * np.dtype(READABLE[dtype]).itemsize != end - start:
                raise ValueError(f"tensor {name!r} has {end - start} bytes, which does not fit {dtype} {shape}")
            return StoredTensor(file, name, dtype, tuple(shape), header_end + start, header_end + end)
    raise ValueError(f"tensor {name!r} lacks a valid dtype, shape or data_offsets")


def _check_coverage(tensors: list[StoredTensor], header_end: int, size: int) -> None:
    end = header_end
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.end)):
        if tensor.start != end:
            raise ValueError(f"tensor {tensor.name!r} starts at byte {tensor.start}, not {end}")
        end = tensor.end
    if end != size:
        raise ValueError(f"its tensors end at byte {end}, but it holds {size}")
