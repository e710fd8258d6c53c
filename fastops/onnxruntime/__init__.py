"""ONNX Runtime's interface, over `load_model` and `freeze`; docs/onnx.md is the manual.

    sys.modules["onnxruntime"] = fastops.onnxruntime

is enough for a library that was written for it. Under that name Python imports `capi` a second time, so the modules in
there only pass names on.
"""

import fastops
from fastops.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from fastops.onnxruntime._session import PROVIDER, InferenceSession, ModelMetadata, NodeArg

__version__ = "1.23.0"  # of the interface, which libraries check before they load newer operators
__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "InferenceSession", "ModelMetadata", "NodeArg",
    "RunOptions", "SessionOptions", "disable_telemetry_events", "enable_telemetry_events", "get_all_providers",
    "get_available_providers", "get_device", "get_version_string", "preload_dlls", "set_default_logger_severity",
    "set_default_logger_verbosity", "set_seed",
]  # fmt: skip


def get_available_providers() -> list[str]:
    return [PROVIDER]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def set_seed(seed: int) -> None:
    """Of the random operators that have none of their own. It is `fastops.seed`."""
    fastops.seed(seed % 2**64)


def _nothing_to_set(*_: object, **__: object) -> None:
    """There is no log, no telemetry, and no library for a GPU."""


set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _nothing_to_set
disable_telemetry_events = enable_telemetry_events = _nothing_to_set
