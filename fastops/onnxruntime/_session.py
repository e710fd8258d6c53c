"""A predictor behind the methods of ONNX Runtime's InferenceSession."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastops._core import native
from fastops._disk.source import Source
from fastops._support import checks, machine
from fastops.files.models import check_onnx_is_there
from fastops.inference import take_over
from fastops.onnxruntime._errors import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile
from fastops.onnxruntime._options import FOLDER_KEY, GraphOptimizationLevel, RunOptions, SessionOptions

check_onnx_is_there("fastops.onnxruntime")

from fastops.files.onnx import reading  # noqa: E402
from fastops.files.onnx.elements import DTYPES  # noqa: E402
from fastops.files.onnx.interface import Interface, ModelMetadata, NodeArg  # noqa: E402
from fastops.files.onnx.model import OnnxModel  # noqa: E402

__all__ = ["PROVIDER", "InferenceSession", "ModelMetadata", "NodeArg"]
PROVIDER = "CPUExecutionProvider"
Providers = Sequence[str | tuple[str, dict[Any, Any]]]


class InferenceSession:
    """Many threads may run it at once."""

    def __init__(
        self, path_or_bytes: str | bytes | os.PathLike[str], sess_options: SessionOptions | None = None,
        providers: Providers | None = None, provider_options: Sequence[dict[Any, Any]] | None = None, **_: Any,
    ) -> None:  # fmt: skip
        self._options = options = _checked(sess_options)
        self.set_providers(providers, provider_options)
        model, self._interface = _read(path_or_bytes, options._entries.get(FOLDER_KEY))
        self._threads, self._strings, self._sizes = options.intra_op_num_threads, model._strings, dict(options._sizes)
        inputs, outputs, dtypes = self._interface.inputs, self._interface.outputs, self._interface.dtypes
        self._inputs = [(each.name, dtypes[each.name]) for each in inputs]
        self._places = {each.name: place for place, each in enumerate(outputs)}
        self._sequences = model._sequences
        self._is_plain = not (self._interface.keys or self._sizes or self._sequences) and all(
            dtype in DTYPES.values() for dtype in dtypes.values()
        )
        # Without optimisations, a quantised file rounds just as it says.
        is_literal = options.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL
        self._predict = take_over(model, not is_literal, "float32" if is_literal else None)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        if run_options is not None and run_options.terminate:
            raise Fail("the run options say to terminate")
        if output_names and (unknown := [name for name in output_names if name not in self._places]):
            raise InvalidArgument(f"the model has no output {unknown[0]!r}; it has {[*self._places]}")
        further: dict[str, int] = {}  # the strings that the model does not know
        arrays, replaced = self._arguments(input_feed, further)
        limit = native.team_limit()
        try:
            with machine.limited_to(min(self._threads or limit, limit)):
                made = self._predict(*arrays, replaced) if replaced else self._predict(*arrays)
        except (IndexError, TypeError, ValueError) as error:
            is_of_input = isinstance(error, IndexError) or f"{self._predict._model.name}: input " in str(error)
            raise (InvalidArgument if is_of_input else Fail)(str(error)) from None
        made = made if type(made) is tuple else (made,)
        return [self._result(name, made[self._places[name]], further) for name in output_names or self._places]

    def _arguments(self, feed: Mapping[str, Any], further: dict[str, int]) -> tuple[list[Any], dict[str, Any]]:
        """The model's inputs, and the initializers that are replaced."""
        arrays = [feed.get(name) for name, _ in self._inputs]
        if self._is_plain and len(feed) == len(arrays):
            for x, (_, dtype) in zip(arrays, self._inputs):
                if type(x) is not np.ndarray or x.dtype is not dtype:
                    break
            else:
                return arrays, {}
        if missing := [name for name, _ in self._inputs if name not in feed]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({[*feed]}).")
        ports = {each.name: each for each in self.get_inputs() + self._interface.initializers}
        if unknown := [name for name in feed if name not in ports]:
            raise InvalidArgument(f"the model has no input {unknown[0]!r}; it has {[*ports]}")
        given = {
            name: [self._argument(ports[name], each, further) for each in x]
            if name in self._sequences
            else self._argument(ports[name], x, further)
            for name, x in feed.items()
        }
        return [given.pop(name) for name, _ in self._inputs], given

    def _argument(self, port: NodeArg, given: Any, further: dict[str, int]) -> np.ndarray:
        """A list takes the input's dtype, but an array must have it."""
        dtype = self._interface.dtypes[port.name]
        try:
            if dtype.kind == "O":
                return self._strings.encoded(given, further)
            x = np.asarray(given, dtype if isinstance(given, (list, tuple)) else None)
            if x.dtype.newbyteorder("=") != dtype:
                raise TypeError(f"it must be {port.type}, got {x.dtype}")
            if self._sizes and any(type(wanted) is int and size != wanted for size, wanted in zip(x.shape, port.shape)):
                raise ValueError(f"it must have shape {port.shape}, got {x.shape}")
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"input {port.name!r}: {error}") from None
        return x if dtype in DTYPES.values() else x.astype(np.float32 if "float" in dtype.name else np.int8)

    def _result(self, name: str, y: Any, further: dict[str, int]) -> Any:
        if self._is_plain:
            return y if y.flags.c_contiguous else y.copy()
        if isinstance(y, list):
            return [self._result(name, each, further) for each in y]
        if (keys := self._interface.keys.get(name)) is not None:
            return [dict(zip(keys, row)) for row in y.tolist()]
        if (dtype := self._interface.dtypes[name]).kind == "O":
            return np.array([*self._strings.texts, *further], object)[y, ...]
        with np.errstate(over="ignore"):
            return y.astype(dtype, "C", copy=False)

    def get_inputs(self) -> list[NodeArg]:
        return self._sized(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._sized(self._interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._sized(self._interface.initializers)

    def _sized(self, ports: list[NodeArg]) -> list[NodeArg]:
        return [replace(port, shape=[self._sizes.get(str(size), size) for size in port.shape]) for port in ports]

    def get_modelmeta(self) -> ModelMetadata:
        return self._interface.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        """As ONNX Runtime does, it warns of those that it lacks, and runs on the CPU."""
        if isinstance(providers, str) or not all(isinstance(each, (str, tuple)) for each in providers or ()):
            raise ValueError(f"providers must be a list of names, or of (name, options); got {providers!r}")
        if provider_options is not None and len(provider_options) != len(providers or provider_options):
            raise ValueError("'providers' and 'provider_options' should be the same length if both are given.")
        for name in (each if isinstance(each, str) else each[0] for each in providers or ()):
            if name != PROVIDER:
                warnings.warn(
                    f"Specified provider '{name}' is not in available provider names.Available providers: '{PROVIDER}'",
                    stacklevel=3,
                )

    def disable_fallback(self) -> None:
        """There is only the CPU to fall back on."""

    enable_fallback = disable_fallback


def _checked(options: SessionOptions | None) -> SessionOptions:
    if not isinstance(options := SessionOptions() if options is None else options, SessionOptions):
        raise TypeError(f"sess_options must be fastops.onnxruntime's SessionOptions, got {type(options)}")
    if options.optimized_model_filepath:
        raise ValueError("optimized_model_filepath is not supported; fastops.export writes a model")
    if options.enable_profiling:
        raise ValueError("enable_profiling is not supported; fastops.profile times the runs inside it")
    checks.integer("intra_op_num_threads", options.intra_op_num_threads, 0)
    return options


def _read(source: Any, folder: str | None) -> tuple[OnnxModel, Interface]:
    if not isinstance(source, (str, bytes, os.PathLike)):
        raise TypeError(f"Unable to load from type '{type(source)}'")
    try:
        if isinstance(source, bytes):
            return reading.read(source, folder and os.path.join(folder, "model"))
        with checks.blaming(path := os.fspath(source)), Source(path) as file:
            return reading.read(file, path)
    except FileNotFoundError as error:
        raise NoSuchFile(error.errno, error.strerror, error.filename) from None
    except ValueError as error:
        raise (InvalidProtobuf if "not an ONNX model" in str(error) else InvalidGraph)(str(error)) from None
