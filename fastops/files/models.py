"""Writes whole models to files, and reads them. docs/model-files.md and docs/onnx.md are the manual.

Each part is imported where it is needed: ONNX's need an extra, and a process that only loads should start at once.
"""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from fastops._disk import output
from fastops._disk.source import Source
from fastops._support import checks
from fastops.files.loaded import LoadedModel
from fastops.inference import Predictor
from fastops.layers.base import Layer

ONNX_SUFFIX, ONNX_START = ".onnx", b"\x08"  # the tag of its first field, ir_version


def export(
    path: str | os.PathLike[str],
    model: Layer | Predictor,
    *examples: Any,
    dynamic: Sequence[Sequence[int]] | None = None,
) -> None:
    """Writes a model's eval behaviour with its weights: as ONNX if the name ends in .onnx, else as our own file.

    `examples` are its arguments. Axis 0 of each is free, unless `dynamic` lists the free axes of each instead.
    """
    from fastops.files import capture, graph_file

    with checks.blaming("export"):
        path = checks.path(path)
        if not isinstance(model, (Layer, Predictor)):
            raise TypeError(f"model must be a Layer, got {type(model).__name__}")
    encode, operations = graph_file.encode, graph_file.OPERATIONS
    if path.lower().endswith(ONNX_SUFFIX):
        check_onnx_is_there(path)
        from fastops.files.onnx import writing

        encode, operations = writing.encode, writing.OPERATIONS
    elif isinstance(model, Predictor):
        model._round_weights(examples)
    captured = capture.capture(model._model if isinstance(model, Predictor) else model, examples, dynamic, operations)
    with checks.blaming("export"):
        parts = encode(captured)
    output.write(path, parts)


def load_model(path: str | os.PathLike[str]) -> LoadedModel:
    """The Module in a file from `export`, or in an ONNX file. Nothing in the file is run as code."""
    with checks.blaming("load_model"):
        path = checks.path(path)
    with checks.blaming(f"load_model: {path}"), Source(path) as file:
        if _holds_onnx(file.bytes_at(0, 9), path):
            check_onnx_is_there(path)
            from fastops.files.onnx import reading

            return reading.read(file, path)[0]
        from fastops.files import graph_file

        return graph_file.read(file)


def _holds_onnx(start: bytes, path: str) -> bool:
    """By the file's first bytes, or else by its name, so that a damaged one gets the right message."""
    return start[6:] != b"\0\0{" and (start.startswith(ONNX_START) or path.lower().endswith(ONNX_SUFFIX))


def check_onnx_is_there(path: str) -> None:
    if find_spec("onnx") is None:
        raise ImportError(f"{path}: ONNX files need the onnx package; install that, or fastops with its extra 'onnx'")
