"""Whole networks that others wrote, against ONNX Runtime."""

import runpy

import numpy as np
import pytest
from helpers import ROOT, assert_close, kernels_of, needs, unavailable

import fastops as fo

onnx, onnxruntime = needs("onnx"), needs("onnxruntime")
onnxruntime.set_default_logger_severity(3)
zoo = runpy.run_path(str(ROOT / "benchmarks/zoo.py"))


def images(count):
    return np.random.default_rng(count).normal(size=(count, *zoo["IMAGE"])).astype(np.float32)


def check(path, predict, **inputs):
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    assert expected.std() > 0.1 * abs(expected).mean()
    assert_close(predict(**inputs), expected, slack=10)


@pytest.mark.parametrize("name", zoo["CLASSICS"])
def test_classic_networks(tmp_path, name):
    """As the onnx package has them, and with weights that differ."""
    expected = onnx.numpy_helper.to_array(
        onnx.load_tensor(str(zoo["classic_path"](name)).replace(".onnx", "_output_0.pb"))
    )
    x = (np.arange(images(1).size) / images(1).size).reshape(images(1).shape)
    assert_close(fo.freeze(fo.load_model(zoo["classic_path"](name)))(x), expected, slack=10)
    zoo["write_classic"](name, path := str(tmp_path / "model.onnx"))
    model = fo.load_model(path)
    check(path, fo.freeze(model), **{model.inputs[0].name: images(1)})
    (tmp_path / "model.onnx").unlink()  # up to half a gigabyte


@pytest.mark.parametrize("name", zoo["EXPORTS"])
def test_pytorchs_exports(tmp_path, name):
    for module in "torch", "transformers", "onnxscript":
        needs(module)
    zoo["write_export"](name, path := str(tmp_path / "model.onnx"))
    model = fo.load_model(path)
    with fo.profile() as report:
        check(path, fo.freeze(model), x=images(1))
    assert kernels_of(each.primitive for each in report.timings).count("attention") == 12 * ("ViT" in name)
    fo.export(tmp_path / "ours", model, images(1))
    check(path, fo.freeze(fo.load_model(tmp_path / "ours")), x=images(3))


def test_minilm(tmp_path, rng):
    try:
        path = needs("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        unavailable(f"needs a download: {error}")

    def tokens(*shape):
        mask = np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (shape[0], 1))
        ids, types = rng.integers(0, 30000, shape), rng.integers(0, 2, shape)
        return dict(input_ids=ids, attention_mask=mask.astype(np.int64), token_type_ids=types)

    model, example = fo.load_model(path), tokens(1, 5)
    check(path, model, **example)
    assert kernels_of(model.pipeline_fwd).count("layer_norm") == 13
    assert kernels_of(model.pipeline_fwd).count("attention") == 6
    assert sum("gelu" in primitive.detail for primitive in model.pipeline_fwd) == 6
    check(path, fo.freeze(model), **tokens(4, 33))
    for again in tmp_path / "ours", tmp_path / "ours.onnx":
        fo.export(again, model, *example.values())
        check(path, fo.freeze(fo.load_model(again)), **tokens(3, 17))
    check(str(again), model, **tokens(2, 9))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    check(path, fo.load_model(options.optimized_model_filepath), **tokens(2, 9))
