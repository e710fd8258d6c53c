"""The safetensors format, as a stream: a header's length in 8 bytes, the header as JSON, and then the tensors' bytes.

The safetensors package is not used because it copies or maps whole files, and aborts when memory runs out.
"""

import json
import os
from collections.abc import Iterator
from math import prod
from typing import BinaryIO, NamedTuple

import numpy as np

DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip
READABLE = {"BF16": "<u2", **DTYPES}
METADATA = "__metadata__"
LARGEST_HEADER = 100_000_000  # bytes; other readers refuse more. Ours does not, since users have stored more
PIECE_BYTES = 256 << 10  # what is read at once stays in L2 while it is converted
HOW_TO_CONVERT = (
    "it is a pickle or a zip archive, as .pt and .pdparams files are, and fastops never unpickles. To convert it "
    "with PyTorch: saved = torch.load(path, map_location='cpu'); state = saved.get('state_dict', saved); "
    "safetensors.torch.save_file({key: t.contiguous().clone() for key, t in state.items()}, 'model.safetensors'). "
    "With Paddle: model.convert_weights_from_paddle(paddle.load(path, return_numpy=True)), and then fastops.save"
)


class StoredTensor(NamedTuple):
    """A tensor whose values are still in an open file."""

    file: BinaryIO
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def check_dtype(self) -> None:
        if self.dtype not in READABLE:
            raise ValueError(f"tensor {self.name!r} has dtype {self.dtype}; expected one of {', '.join(READABLE)}")

    def pieces(self) -> Iterator[np.ndarray]:
        """The values in C order, some at a time, with bfloat16 widened to float32."""
        self.check_dtype()
        self.file.seek(self.start)
        for start in range(self.start, self.end, PIECE_BYTES):
            wanted = min(PIECE_BYTES, self.end - start)
            content = self.file.read(wanted)
            if len(content) < wanted:
                raise ValueError(f"the file was truncated while {self.name!r} was being read")
            piece = np.frombuffer(content, READABLE[self.dtype])
            yield widen_bfloat16(piece) if self.dtype == "BF16" else piece

    def read_into(self, target: np.ndarray) -> None:
        if target.flags.c_contiguous and self.dtype in DTYPES and target.dtype == DTYPES[self.dtype]:
            self.file.seek(self.start)
            if self.file.readinto(target.reshape(-1).view(np.uint8)) < target.nbytes:  # type: ignore[attr-defined]
                raise ValueError(f"the file was truncated while {self.name!r} was being read")
            return
        flat, start = target.reshape(-1) if target.flags.c_contiguous else target.flat, 0
        with np.errstate(all="ignore"):
            for piece in self.pieces():
                flat[start : start + len(piece)] = piece
                start += len(piece)


def widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    """A bfloat16 is the upper half of a float32."""
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def encode(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> list[bytes | memoryview]:
    """A file's contents, in parts that share the arrays' memory."""
    names = {np.dtype(code): name for name, code in DTYPES.items()}
    header: dict[str, object] = {METADATA: metadata}
    parts: list[bytes | memoryview] = []
    start = 0
    for key, array in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):  # so each is aligned
        dtype = array.dtype.newbyteorder("<")
        if dtype not in names or key == METADATA:
            raise ValueError(f"safetensors cannot hold {key!r}, of dtype {array.dtype}")
        header[key] = {"dtype": names[dtype], "shape": array.shape, "data_offsets": (start, start + array.nbytes)}
        parts.append(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data)
        start += array.nbytes
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    padding = b" " * (-len(text) % 8)
    if (length := len(text) + len(padding)) > LARGEST_HEADER:
        raise ValueError(
            f"extra is too large: the header would have {length:,} bytes, and safetensors allows {LARGEST_HEADER:,}. "
            "Keep large arrays in a layer's buffers, or in a file of their own"
        )
    return [length.to_bytes(8, "little"), text, padding, *parts]


def read_header(file: BinaryIO) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors and the metadata. Raises ValueError unless the header accounts for every byte of the file."""
    file.seek(0)
    start, size = file.read(9), os.fstat(file.fileno()).st_size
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
        file.seek(8)
        header = json.loads(file.read(header_end - 8).decode())
        metadata = header.pop(METADATA, None) or {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata must map names to text")
        tensors = {name: _entry(file, name, header[name], header_end) for name in sorted(header)}
        _check_coverage(list(tensors.values()), header_end, size)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the file is truncated or damaged: {error}") from None
    return tensors, metadata


def _entry(file: BinaryIO, name: str, entry: object, header_end: int) -> StoredTensor:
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
