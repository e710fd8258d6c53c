import sys
from functools import partial
from typing import Any

import texts
import zoo
from cases import Case

from libraries import Modes, in_turn, onnx_models

sys.modules["openvino_telemetry"] = None  # OpenVINO does without it, and a benchmark should report to no one
import openvino  # noqa: E402

CORE = openvino.Core()
SETTINGS = {
    name: {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": pinned, "ENABLE_HYPER_THREADING": True}
    for name, pinned in [("pinned", True), ("unpinned", False)]
}
PRECISIONS = {"serve": ("int8", "bfloat16"), "text": ("bfloat16",)}
export = onnx_models.export


def start(threads: int) -> str:
    # Left alone, it computes in bfloat16 where the CPU can.
    CORE.set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads})
    return openvino.__version__.split("-")[0]


def _settings(precision: str | None) -> dict[str, dict[str, Any]]:
    hint = {"INFERENCE_PRECISION_HINT": "bf16"} if precision == "bfloat16" else {}
    return {name: settings | hint for name, settings in SETTINGS.items()}


def serve(case: Case, path: str | None = None) -> Modes:
    if case.dtype != "float32":
        return
    model, inputs = CORE.read_model(path or onnx_models.source(case)), [x for x, _ in case.batches()]

    if path:  # it is faster on fixed shapes
        model.reshape(inputs[0].shape)

    def predict(request: Any, x: Any) -> Any:
        return request.infer([x], share_inputs=True, share_outputs=True)[0]

    for name, settings in _settings(case.precision).items():
        run = partial(predict, CORE.compile_model(model, "CPU", settings).create_infer_request())
        yield name, in_turn(run, inputs), lambda run=run: [run(x).copy() for x in inputs]


def imported(case: Case) -> Modes:
    return serve(case, zoo.cached(case.name))


def _embedder(folder: str, settings: dict[str, Any]) -> texts.Embed:
    request = CORE.compile_model(f"{folder}/onnx/model.onnx", "CPU", settings).create_infer_request()
    inputs = [each.any_name for each in request.model_inputs]
    return texts.padding(folder, inputs, lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0])


def embedders(folder: str | None = None, precision: str | None = None, model: str = "MiniLM") -> dict[str, Any]:
    folder = folder or texts.onnx_folder(model)
    return {name: partial(_embedder, folder, settings) for name, settings in _settings(precision).items()}


def text(case: Case) -> Modes:
    return case.sizes[0].modes(embedders(None, case.precision, case.sizes[0].model) if case.dtype == "float32" else {})
