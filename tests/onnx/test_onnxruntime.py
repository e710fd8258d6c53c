"""fastops.onnxruntime beside the real one."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, run_python, threaded
from onnx_graphs import normal, onnx, onnxruntime

import fastops as fo
from fastops import onnxruntime as ours
from fastops.onnxruntime.capi import onnxruntime_pybind11_state as errors

FEED = {"x": normal(2, 3), "ids": np.int32([1, 0])}


@pytest.fixture
def path(write):
    text = """(float[batch, 3] x, int32[?] ids, float[3, 300] w) => (float[300, batch] y, float[?, 3] rows) {
        p = MatMul(x, w)  y = Transpose(p)  rows = Gather(x, ids) }"""
    model = onnx.load(path := write(text, w=normal(3, 300)))
    onnx.helper.set_model_props(model, {"character": "a\nß"})
    model.producer_name, model.model_version, model.doc_string = "a test", 7, "of a model"
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("source", [str, Path, lambda path: Path(path).read_bytes()], ids=["text", "path", "bytes"])
def test_it_describes_and_runs_a_model_as_onnx_runtime_does(path, source):
    session, theirs = ours.InferenceSession(source(path)), onnxruntime.InferenceSession(path)
    for method in "get_inputs", "get_outputs", "get_overridable_initializers":
        found, wanted = ([(x.name, x.type, x.shape) for x in getattr(each, method)()] for each in (session, theirs))
        assert found == wanted or method == "get_outputs" and found[0] == wanted[0]
    for name, value in vars(session.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    lists = {name: x.tolist() for name, x in FEED.items()}
    for names, feed in (None, FEED), (["rows", "y"], lists), ([], FEED), (["y"], FEED | {"w": normal(3, 300) + 1}):
        for y, wanted in zip(session.run(names, feed), theirs.run(names, feed), strict=True):
            assert y.dtype == wanted.dtype and y.flags.c_contiguous and y.flags.writeable
            assert_close(y, wanted)


@pytest.mark.parametrize(
    ("names", "feed", "error", "message"),
    [
        (None, {"x": FEED["x"]}, ValueError, r"Required inputs \(\['ids'\]\) are missing"),
        (None, FEED | {"other": 1}, errors.InvalidArgument, "no input 'other'"),
        (["p"], FEED, errors.InvalidArgument, "no output 'p'"),
        (None, FEED | {"x": np.zeros((2, 3))}, errors.InvalidArgument, r"must be tensor\(float\), got float64"),
        (None, FEED | {"x": normal(2, 4)}, errors.InvalidArgument, "must have shape"),
        (None, FEED | {"ids": np.int32([5])}, errors.InvalidArgument, "index 5 is out of range"),
        (None, FEED | {"ids": [[1], [1, 2]]}, errors.InvalidArgument, "input 'ids'"),
    ],
)
def test_a_call_that_does_not_fit_raises_and_changes_nothing(path, names, feed, error, message):
    with pytest.raises(error, match=message):
        (session := ours.InferenceSession(path)).run(names, feed)
    assert_close(session.run(["rows"], FEED)[0], FEED["x"][::-1])


def test_files_that_cannot_be_loaded(write, tmp_path):
    with pytest.raises(errors.NoSuchFile):
        ours.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ours.InferenceSession(b"not a model")
    with pytest.raises(errors.InvalidGraph, match="does not support own.Special"):
        ours.InferenceSession(write("(float[3] x) => (float[3] y) { y = own.Special(x) }"))


def test_a_provider_that_it_lacks_gives_onnx_runtimes_warning(path):
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    for module in ours, onnxruntime:
        with pytest.warns(UserWarning, match="Specified provider 'CUDAExecutionProvider' is not in available"):
            assert module.InferenceSession(path, providers=providers).get_providers() == providers[1:]
    assert (ours.get_available_providers(), ours.get_device()) == (providers[1:], "CPU")


def test_options_are_followed_or_refused(path):
    for name, value in (
        ("optimized_model_filepath", "other.onnx"),
        ("enable_profiling", True),
        ("intra_op_num_threads", -1),
    ):
        setattr(options := ours.SessionOptions(), name, value)
        with pytest.raises(ValueError, match=name):
            ours.InferenceSession(path, options)
    options = ours.SessionOptions()
    with pytest.raises(ValueError, match="optimization.enable_gelu_approximation"):
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    with pytest.raises(ValueError, match="no custom operators"):
        options.register_custom_ops_library("ops.so")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    options.add_free_dimension_override_by_name("batch", 5)
    assert (session := ours.InferenceSession(path, options)).get_inputs()[0].shape == [5, 3]
    with pytest.raises(errors.InvalidArgument, match=r"shape \[5, 3\]"):
        session.run(None, FEED)
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, FEED, ours.RunOptions(terminate=True))


def test_without_optimisations_a_quantised_file_rounds_as_it_says(write):
    text = """(float[n, 128] x) => (float[n, 128] y) { q = QuantizeLinear(x, step)  d = DequantizeLinear(q, step)
        w = DequantizeLinear(integers, step)  y = MatMul(d, w) }"""
    path, found = write(text, step=np.array(0.1, "f"), integers=np.int8(normal(128, 128) * 9)), []
    for module in ours, onnxruntime:
        options = module.SessionOptions()
        options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL
        found += module.InferenceSession(path, options).run(None, {"x": normal(2, 128)})
    assert_close(*found)


@threaded
def test_a_session_keeps_to_its_threads_and_serves_many(path):
    fo.set_num_threads(4)
    feed, tasks = {"x": normal(3000, 3), "ids": FEED["ids"]}, []
    for threads in 1, 0:
        session = ours.InferenceSession(path, ours.SessionOptions(intra_op_num_threads=threads))
        with ThreadPoolExecutor(3) as pool:
            for y, _ in pool.map(session.run, [None] * 6, [feed] * 6):
                assert_close(y, (feed["x"] @ normal(3, 300)).T)
        session.run(None, feed)
        tasks.append(session._predict._last_stage.program.threads)
    assert tasks[0] == 1 < tasks[1] and fo.get_num_threads() == 4


def test_the_switch_is_enough_for_a_library(path):
    run_python(f"""
        import sys, fastops
        sys.modules["onnxruntime"] = fastops.onnxruntime
        import onnxruntime
        from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        try:
            InferenceSession({path!r}, SessionOptions()).run(["absent"], {{}})
        except InvalidArgument:
            assert InferenceSession.__module__.startswith("fastops")
        else:
            raise SystemExit("it ran")
    """)
