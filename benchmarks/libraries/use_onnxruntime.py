import onnxruntime
import zoo
from cases import Case

from libraries import Modes, onnx_models

OPTIONS = onnxruntime.SessionOptions()
export = onnx_models.export


def start(threads: int) -> str:
    OPTIONS.intra_op_num_threads = threads
    OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.__version__


def serve(case: Case, path: str | None = None) -> Modes:
    if case.dtype == "float32":  # it has no float64 convolution
        session = onnxruntime.InferenceSession(path or onnx_models.serialised(case), OPTIONS)
        feed = {session.get_inputs()[0].name: case.batch()[0]}
        yield "", lambda: session.run(None, feed), lambda: session.run(None, feed)


def imported(case: Case) -> Modes:
    return serve(case, zoo.cached(case.name))
