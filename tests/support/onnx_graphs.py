"""Compares small ONNX graphs with ONNX Runtime."""

import numpy as np
from helpers import assert_close, needs

import fastops as fo

onnx, onnxruntime = needs("onnx"), needs("onnxruntime")
onnxruntime.set_default_logger_severity(3)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _assert_outputs_are(outputs, expected, slack):
    for y, wanted in zip(outputs if isinstance(outputs, tuple) else [outputs], expected, strict=True):
        assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape)
        if y.dtype.kind == "f":
            assert_close(y, wanted, slack=slack)
        else:
            np.testing.assert_array_equal(y, wanted)


def check(path, *inputs):
    """Loaded, frozen, and exported again as either kind. Returns the frozen one's primitives."""
    session, model = onnxruntime.InferenceSession(path), fo.load_model(path)
    expected = session.run(None, {port.name: x for port, x in zip(model.inputs, inputs)})
    runs = [model, predict := fo.freeze(model)]
    for again in path + ".safetensors", path + ".onnx":
        fo.export(again, model, *inputs)
        runs.append(fo.load_model(again))
    for run in runs:
        _assert_outputs_are(run(*inputs), expected, slack=5)
    with fo.profile() as report:
        predict(*inputs)
    return [timing.primitive for timing in report.timings]


def check_calls(path, *calls, slack=5):
    """One loaded model and one predictor, on each tuple of inputs in turn. Returns the predictor."""
    session, model = onnxruntime.InferenceSession(path), fo.load_model(path)
    predict = fo.freeze(model)
    for inputs in calls:
        expected = session.run(None, {port.name: x for port, x in zip(model.inputs, inputs)})
        for outputs in model(*inputs), predict(*inputs):
            _assert_outputs_are(outputs, expected, slack)
    return predict
