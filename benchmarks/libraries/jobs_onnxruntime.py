"""The models of jobs.py in ONNX Runtime."""

from collections.abc import Callable
from typing import Any

import jobs
import numpy as np
import onnxruntime

from libraries.use_onnxruntime import OPTIONS


def _session(path: str) -> Callable[..., Any]:
    session = onnxruntime.InferenceSession(path, OPTIONS)
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def onnx_file(path: str) -> Callable[..., Any]:
    run = _session(path)
    return lambda *arrays: run(*arrays)[0]


def with_past(path: str) -> Callable[..., Any]:
    session, shape = _session(path), (1, jobs.GPT2_HEADS, 0, jobs.GPT2_FEATURES)

    def run(token: np.ndarray, position: int, cache: Any) -> Any:
        outputs = session(token, np.full((1, 1), position), *cache)
        return outputs[0], outputs[1:]

    return jobs.generating(run, [np.zeros(shape, np.float32)] * 2 * jobs.GPT2_BLOCKS)
