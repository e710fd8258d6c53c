from functools import partial
from typing import Any

import onnxruntime
import texts
import zoo
from cases import Case

from libraries import Modes, in_turn, onnx_models

OPTIONS = onnxruntime.SessionOptions()
PRECISIONS = {"serve": ("int8",), "text": ("int8",)}
export = onnx_models.export


def start(threads: int) -> str:
    OPTIONS.intra_op_num_threads = threads
    OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.__version__


def serve(case: Case, path: str | None = None) -> Modes:
    if case.dtype == "float32":  # it has no float64 convolution
        session = onnxruntime.InferenceSession(path or onnx_models.source(case), OPTIONS)
        feeds = [{session.get_inputs()[0].name: x} for x, _ in case.batches()]
        yield "", in_turn(partial(session.run, None), feeds), lambda: [session.run(None, feed)[0] for feed in feeds]


def imported(case: Case) -> Modes:
    return serve(case, zoo.cached(case.name))


def _embedder(folder: str, path: str) -> texts.Embed:
    session = onnxruntime.InferenceSession(path, OPTIONS)
    return texts.padding(folder, [each.name for each in session.get_inputs()], lambda feed: session.run(None, feed)[0])


def _with_fused_attention(folder: str, model: str) -> str:
    """By ONNX Runtime's own optimiser for transformers."""
    path = texts.CACHE / f"{model}-fused-{onnxruntime.__version__}.onnx"
    if not path.exists():
        from onnxruntime.transformers.optimizer import optimize_model

        path.parent.mkdir(parents=True, exist_ok=True)
        optimize_model(f"{folder}/onnx/model.onnx", "bert", 12, 384 if model == "MiniLM" else 768).save_model_to_file(
            str(path)
        )
    return str(path)


def _in_int8(name: str, plain: str) -> str:
    """By its dynamic quantiser, which it recommends for transformers."""
    path = texts.CACHE / f"{name.replace(' ', '-')}-{onnxruntime.__version__}.onnx"
    if not path.exists():
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(plain, path, per_channel=True, extra_options={"DefaultTensorType": TensorProto.FLOAT})
    return str(path)


def embedders(folder: str | None = None, precision: str | None = None, model: str = "MiniLM") -> dict[str, Any]:
    folder = folder or texts.onnx_folder(model)
    paths = {"as exported": f"{folder}/onnx/model.onnx", "optimised": _with_fused_attention(folder, model)}
    return {
        name: partial(_embedder, folder, _in_int8(f"{model} int8 {name}", path) if precision else path)
        for name, path in paths.items()
    }


def text(case: Case) -> Modes:
    return case.sizes[0].modes(embedders(None, case.precision, case.sizes[0].model) if case.dtype == "float32" else {})
