"""Quantised files in each form that ONNX Runtime's tools write."""

import logging
import os
import pickle
import random

import narrow_forms
import numpy as np
import pytest
from helpers import assert_close, kernels_of
from mutants import load_and_run, mutated_onnx
from onnx_graphs import check_calls, normal, onnx, onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from strategies import EXAMPLES

import fastops as fo

NETWORK = """<ir_version: 10, opset_import: ["": 21]> m (float[n, 32, 6, 6] x) => (float[n, 96] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)  b = Relu(a)  c = Conv(b, w2, b2)  d = Add(c, b)  e = Clip(d, low, high)
    f = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(e)  g = Sigmoid(f)  h = Concat<axis=1>(f, g)
    i = AveragePool<kernel_shape=[3, 3]>(h)  j = Flatten(i)  k = Gemm<transB=1>(j, w3, b3)  l = LeakyRelu(k)
    y = MatMul(l, w4) }"""
SHAPES = dict(w1=(96, 32, 3, 3), b1=(96,), w2=(96, 96, 1, 1), b2=(96,), w3=(128, 192), b3=(128,), w4=(128, 96))
X = normal(40, 32, 6, 6)
STATIC = {
    "QDQ": {},
    "QDQ by channel": dict(per_channel=True, activation_type=QuantType.QUInt8),
    "operators": dict(quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8),
}
STATIC["operators with unsigned weights"] = STATIC["operators"] | dict(weight_type=QuantType.QUInt8)
DYNAMIC = {
    "dynamic": dict(weight_type=QuantType.QUInt8),
    "dynamic products": dict(per_channel=True, op_types_to_quantize=["MatMul"]),
}
FORMS = [*STATIC, *DYNAMIC, "QDQ by channel, optimised", "dynamic products, optimised"]


def reference(path):
    """Without VNNI, ONNX Runtime's default saturates."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options).run(None, {"x": X})[0]


def error(y, wanted):
    return np.linalg.norm(y - wanted) / np.linalg.norm(wanted)


def int8_kernels(predict):
    return [each.kernel for each in predict.pipeline if "int8" in each.detail and each.kernel in ("conv", "gemm")]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("quantised"), onnx.parser.parse_model(NETWORK)
    arrays = {name: normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5) for name, shape in SHAPES.items()}
    arrays.update(low=np.array(-1, np.float32), high=np.array(3, np.float32))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    paths = {name: str(folder / f"{name}.onnx") for name in ("floats", *FORMS)}
    onnx.save(model, paths["floats"])
    logging.disable(logging.WARNING)
    for name, settings in STATIC.items():
        feeds = iter([{"x": X}])
        reader = type("Reader", (), {"get_next": lambda _, feeds=feeds: next(feeds, None)})()
        quantization.quantize_static(paths["floats"], paths[name], reader, **settings)
    for name, settings in DYNAMIC.items():
        quantization.quantize_dynamic(paths["floats"], paths[name], **settings)
    logging.disable(logging.NOTSET)
    for name in FORMS[-2:]:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = paths[name]
        onnxruntime.InferenceSession(paths[name.removesuffix(", optimised")], options)
    return paths


@pytest.mark.parametrize("name", FORMS)
def test_a_loaded_model_rounds_as_the_file_says(paths, name):
    """Now and then a tie falls the other way."""
    model, theirs = fo.load_model(paths[name]), reference(paths[name])
    for run in model, fo.freeze(model, precision="float32"):
        assert error(run(X), theirs) < 0.25 * error(theirs, reference(paths["floats"]))
    assert not int8_kernels(run)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("form_name", ["avx512_vnni", "avx2_int8"])
def test_a_predictor_takes_int8_at_no_more_error(paths, name, use_form, form_name, any_size):
    use_form(form_name)
    predict, exact = fo.freeze(fo.load_model(paths[name]), winograd=False), reference(paths["floats"])
    allowed = error(reference(paths[name]), exact)
    if form_name == "avx2_int8":  # which rounds the file's integers again, as it would round floats
        own = fo.freeze(fo.load_model(paths["floats"]), precision="int8", winograd=False)
        allowed += error(own(X), exact)
    assert error(predict(X), exact) < allowed
    assert int8_kernels(predict) == ["conv", "conv"] * ("products" not in name) + ["gemm", "gemm"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(predict))(X), predict(X))


@pytest.mark.parametrize("form_name", [*narrow_forms.INT8, None])
def test_a_range_clips_before_a_residual(write, use_form, any_size, form_name):
    text = """(float[n, 24, 5, 5] x) => (float[n, 24, 5, 5] y, float[n, 24, 5, 5] z) {
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)  w = DequantizeLinear(integers, step)
        c = Conv(d, w, b)  cq = QuantizeLinear(c, small, zero)  cd = DequantizeLinear(cq, small, zero)  y = Add(cd, x)
        m = DequantizeLinear(matrix, step)  p = MatMul(d, m)  pq = QuantizeLinear(p, small, zero)
        z = DequantizeLinear(pq, small, zero) }"""
    arrays = dict(integers=np.int8(normal(24, 24, 1, 1) * 9), matrix=np.int8(normal(5, 5) * 9), b=normal(24))
    path = write(text, step=np.array(0.04, "f"), small=np.array(0.005, "f"), zero=np.array(9, np.int8), **arrays)
    use_form(form_name) if form_name else fo.set_isa("generic")
    predict, x = fo.freeze(fo.load_model(path)), normal(2, 24, 5, 5)
    convolved = np.einsum("oc,nchw->nohw", arrays["integers"][..., 0, 0] * 0.04, x) + normal(24)[:, None, None]
    for y, wanted, residual in zip(predict(x), (convolved, x @ (arrays["matrix"] * 0.04)), (x, 0)):
        np.testing.assert_allclose(y, wanted.clip(-137 * 0.005, 118 * 0.005) + residual, 0, 0.07 if form_name else 1e-5)
    assert ("combine" in kernels_of(predict.pipeline)) == (form_name is None)


def test_the_files_own_integers_are_multiplied(write, use_form):
    use_form("avx512_vnni")
    text = """(float[n, 128] x) => (float[n, 128] y) {
        q, step, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)  f = Cast<to=1>(sums)
        scale = Mul(step, scales)  y = Mul(f, scale) }"""
    w, scales = np.int8(np.random.default_rng(0).integers(-128, 128, (128, 128))), abs(normal(128))
    predict = fo.freeze(fo.load_model(write(text, w=w, scales=scales)))
    assert_close(predict(np.eye(128, dtype=np.float32)), w * scales)
    assert int8_kernels(predict) == ["gemm"]


def test_weights_whose_inputs_the_file_does_not_round_stay_floats(write, form, any_size):
    text = "(float[n, 128] x) => (float[n, 128] y) { w = DequantizeLinear(integers, step)  y = MatMul(x, w) }"
    path = write(text, integers=(w := np.int8(normal(128, 128) * 9)), step=np.array(0.1, "f"))
    assert_close(fo.freeze(fo.load_model(path))(normal(3, 128)), normal(3, 128) @ (w * 0.1))


@pytest.mark.parametrize(("bits", "zeros"), [(4, ""), (4, "packed"), (4, "floats"), (8, "packed"), (2, "")])
def test_weights_of_few_bits(write, rng, use_form, bits, zeros):
    text = f"y = com.microsoft.MatMulNBits<K=150, N=130, bits={bits}, block_size=32>(x, w, scales, {zeros}, , b)"
    arrays = dict(w=rng.integers(0, 256, (130, 5, 4 * bits), np.uint8), scales=abs(normal(130, 5)), b=normal(130))
    arrays.update(packed=rng.integers(0, 256, (130, -(-5 * bits // 8)), np.uint8), floats=normal(130, 5) + 8)
    path = write(f"(float[n, 150] x) => (float[n, 130] y) {{ {text} }}", **arrays)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": (x := normal(3, 150))})
    assert_close((model := fo.load_model(path))(x), expected, slack=5)
    use_form("avx512_vnni")
    assert error((predict := fo.freeze(model))(x), expected) < 0.03
    assert int8_kernels(predict) == ["gemm"] * (bits < 8)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_table_of_few_bits(write, rng, bits):
    text = f"y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(table, ids, scales)"
    arrays = dict(table=rng.integers(0, 256, (9, 4 * bits), np.uint8), scales=normal(9, 2))
    check_calls(write(f"(int64[n] ids) => (float[n, 32] y) {{ {text} }}", **arrays), (np.array([8, 0, 3]),))


def test_a_dynamically_quantised_lstm(write, tmp_path):
    text = (
        '(float[t, 2, 30] x) => (float[t, 2, 2, 20] y) { y = LSTM<hidden_size=20, direction="bidirectional">(x, w, r) }'
    )
    path, x = write(text, w=normal(2, 80, 30) / 5, r=normal(2, 80, 20) / 5), normal(6, 2, 30)
    quantization.quantize_dynamic(path, rounded := str(tmp_path / "int8.onnx"), per_channel=True)
    exact, theirs = (onnxruntime.InferenceSession(each).run(None, {"x": x})[0] for each in (path, rounded))
    assert 0 < error(fo.freeze(fo.load_model(rounded))(x), exact) < error(theirs, exact)


def test_a_quantised_model_trains_and_is_then_rounded_anew(paths, use_form):
    use_form("avx512_vnni")
    model = fo.load_model(paths["dynamic products"])
    before, weight = fo.freeze(model)(X), dict(model.named_parameters())["w4.dequantised"]
    assert_close(weight.data, normal(128, 96) / 96**0.5, slack=3e3)
    weight.data[...] *= 2
    assert error((predict := fo.freeze(model))(X), 2 * before) < 0.02 and len(int8_kernels(predict)) == 2
    step = fo.train_step(lambda x: (model(x) ** 2).mean(), fo.Adam(model.parameters(), 1e-3))
    assert step(X) > [step(X) for _ in range(5)][-1]


def test_our_file_keeps_the_integers(paths, tmp_path):
    predict = fo.freeze(model := fo.load_model(paths["QDQ by channel"]))
    for source in predict, model:
        fo.export(tmp_path / "ours", source, X[:2])
        assert os.path.getsize(tmp_path / "ours") < 0.32 * os.path.getsize(paths["floats"])
        again = fo.load_model(tmp_path / "ours")
        assert_close((fo.freeze(again) if source is predict else again)(X), source(X))


@pytest.mark.parametrize("name", ["QDQ", "operators", "dynamic products, optimised"])
def test_mutated_files_load_or_raise(paths, tmp_path, name):
    loaded = []
    for seed in range(EXAMPLES // 3):
        onnx.save(mutated_onnx(onnx.load(paths[name]), random.Random(seed)), tmp_path / "mutated.onnx")
        loaded.append(load_and_run(tmp_path / "mutated.onnx", [X[:1]]))
    assert 0 < sum(loaded) < len(loaded)
