"""Reads and writes safetensors files: atomically, and with errors that name the cause."""

import json
import os
import stat
from contextlib import suppress

import numpy as np

DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip
HOW_TO_CONVERT = (
    "it is a pickle or a zip archive, as .pt and .pdparams files are, and fastops never unpickles. To convert it: "
    "with PyTorch, safetensors.torch.save_file(torch.load(path), 'model.safetensors'); with Paddle, "
    "model.convert_weights_from_paddle(paddle.load(path, return_numpy=True)) and then fastops.save"
)


def write(path: str, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """After a kill or a full disk, `path` holds either its earlier contents or all of the new ones."""
    from safetensors.numpy import save

    # safetensors takes the bytes as they lie, so another order would be scrambled.
    content = save({name: np.asarray(array, order="C") for name, array in tensors.items()}, metadata)
    target = os.path.realpath(path)  # a link keeps pointing at the file
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".fastops-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), path) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    with suppress(OSError):  # some file systems cannot sync a folder; the file is whole either way
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(path: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, with bfloat16 widened to float32, and the metadata. Raises ValueError for any other file."""
    from safetensors import SafetensorError, deserialize

    with open(path, "rb") as file:
        start, size = file.read(9), os.fstat(file.fileno()).st_size
        header_end = 8 + int.from_bytes(start[:8], "little")
        if not start:
            raise ValueError("the file is empty")
        if len(start) == 9 and (start[8:] != b"{" or header_end > size) and start.startswith((b"PK\x03\x04", b"\x80")):
            raise ValueError(HOW_TO_CONVERT)
        if len(start) == 9 and start[8:] != b"{":
            raise ValueError(f"it is not a safetensors file: it starts with {start!r}")
        if header_end > size:
            raise ValueError(
                f"the file is truncated or damaged: its header claims {header_end} bytes, but it holds {size}"
            )
        file.seek(0)
        content = file.read()
    try:
        entries = deserialize(content)
    except SafetensorError as error:
        raise ValueError(f"the file is truncated or damaged: {error}") from None
    metadata = json.loads(content[8:header_end]).get("__metadata__") or {}
    return {name: _array(name, **entry) for name, entry in sorted(entries, key=lambda item: item[0])}, metadata


def _array(name: str, dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    if dtype == "BF16":  # the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    if dtype not in DTYPES:
        raise ValueError(f"tensor {name!r} has dtype {dtype}; expected BF16 or one of {', '.join(DTYPES)}")
    return np.frombuffer(data, DTYPES[dtype]).reshape(shape)
