"""Corners of ONNX that real files reach, against ONNX Runtime: functions, masks, defaults, and our own exports."""

import tracemalloc

import numpy as np
import pytest
from helpers import Formula, assert_close, assert_same_state, kernels_of
from onnx_graphs import check, normal, onnxruntime

import fastops as fo
import fastops.functional as F


def function(text, opset=20):
    return f'<domain: "own", opset_import: ["": {opset}, "own": 1]> {text}'


@pytest.mark.parametrize("call, alpha", [("Leaky", 0.5), ("Leaky<slope=0.25>", 0.25), ("Outer", 0.125), ("Bare", 0.5)])
def test_a_functions_default_attributes(write, call, alpha):
    functions = [
        "Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }",
        "Outer <s: float = 0.125> (a) => (b) { b = own.Leaky<slope: float = @s>(a) }",
        "Bare <s> (a) => (b) { b = own.Leaky<slope: float = @s>(a) }",
    ]
    path = write(f"(float[2] x) => (float[2] y) {{ y = own.{call}(x) }}", functions=" ".join(map(function, functions)))
    assert fo.load_model(path)(np.float32([-1, 2])).tolist() == [-alpha, 2]


def test_a_function_keeps_its_own_opset(write):
    """In opset 18 the axes have become an input."""
    mean = function("Mean (a) => (b) { b = ReduceMean<axes=[1], keepdims=0>(a) }", 17)
    path = write("(float[2, 3] x) => (float[2] y) { y = own.Mean(x) }", 18, mean)
    assert_close(fo.load_model(path)(normal(2, 3)), normal(2, 3).mean(1))


ATTENDING = """(float[2, 5, 8] q, float[2, 8, 6] k, float[2, 6, 4] v, bool[5, 6] first, bool[2, 1, 6] second)
    => (float[2, 5, 4] y) {{ s = MatMul(q, k) {} p = Softmax<axis=-1>(u) y = MatMul(p, v) }}"""


@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e31, np.finfo(np.float32).min])
@pytest.mark.parametrize(
    "masking",
    [
        "t = Where(first, s, fill) u = Where(second, t, fill)",
        "t = Where(first, s, fill) hidden = Not(second) u = Where(hidden, fill, t)",
        "t = Add(s, bias) both = And(first, second) u = Where(both, t, fill)",
        "t = Where(second, s, fill) u = Add(t, bias)",
    ],
)
def test_attention_under_wheres(write, isa, fill, masking):
    """One sample has every key hidden, and a hidden key of the other is NaN."""
    first, second, k = np.tri(5, 6, dtype=bool), np.zeros((2, 1, 6), bool), normal(2, 8, 6)
    second[0, 0, 1:4], k[0, :, 4] = True, np.nan
    path = write(ATTENDING.format(masking), fill=np.array(fill, np.float32), bias=normal(5, 6).round())
    primitives = check(path, normal(2, 5, 8), k, normal(2, 6, 4), first, second)
    assert ("attention" in kernels_of(primitives)) == (fill < -1e30)


@pytest.mark.parametrize("kind, gates, states", [("LSTM", 4, "h, h"), ("GRU", 3, "h")])
@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_an_empty_sequence(write, kind, gates, states, direction):
    text = f"""(float[4, 3, 2] x, int32[3] lengths, float[1, 3, 5] h) => (float[4, 1, 3, 5] y, float[1, 3, 5] last) {{
        y, last = {kind}<hidden_size=5, direction="{direction}">(x, w, r, , lengths, {states}) }}"""
    path = write(text, w=normal(1, 5 * gates, 2), r=normal(1, 5 * gates, 5))
    check(path, normal(4, 3, 2), np.int32([2, 0, 4]), normal(1, 3, 5))
    assert not fo.load_model(path)(normal(4, 3, 2), np.int32([2, 0, 4]), normal(1, 3, 5))[1][0, 1].any()
    for length in -1, 5:
        with pytest.raises(IndexError, match="sequence_lens"):
            fo.load_model(path)(normal(4, 3, 2), np.int32([2, length, 4]), normal(1, 3, 5))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x[:, 4],
        lambda x: x[:, -3],
        lambda x: x[:, [0, 4]],
        lambda x: x[[0, 0], [1, 3]],
        lambda x: F.cross_entropy(x, np.array([3, 0])),
    ],
)
def test_an_exported_index_is_still_checked(tmp_path, formula):
    fo.export(path := str(tmp_path / "model.onnx"), model := Formula(formula), normal(2, 6), dynamic=[[1]])
    session, loaded = onnxruntime.InferenceSession(path), fo.load_model(path)
    for run in loaded, lambda x: session.run(None, {loaded.inputs[0].name: x})[0]:
        assert_close(run(normal(2, 7)), model(normal(2, 7)))
        with pytest.raises(Exception, match="(?i)out of (range|(data )?bounds)"):
            run(normal(2, 2))


def test_our_export_says_what_is_learned(tmp_path):
    model = Formula(lambda x: (model.norm(model.fc(x)) * model.mask + normal(3)) * model.gain, fc=fo.FC(4, 3))
    model.norm, model.gain = fo.BatchNorm(3), fo.Parameter(2.0)
    model.register_buffer("mask", np.float32([1, 0, 1]))
    fo.export(tmp_path / "model.onnx", model.eval(), normal(2, 4))
    loaded = fo.load_model(tmp_path / "model.onnx")
    assert dict(loaded.named_parameters()).keys() == dict(model.named_parameters()).keys()
    fo.train_step(lambda x: loaded(x).sum(), fo.SGD(loaded.parameters(), 0.1))(normal(2, 4))
    assert_same_state({"mask": loaded.state_dict()["mask"]}, {"mask": model.mask})


@pytest.mark.parametrize(
    "body, shape",
    [
        ("big = ConstantOfShape(shape)", [300_000_000]),
        ("big = ConstantOfShape(shape)", [200_000_000]),
        ("wide = Expand(one, shape) big = Exp(wide)", [300_000_000]),
        ("big = Tile(one, shape)", [300_000_000]),
        ("end = Squeeze(shape) places = Range(zero, end, step) big = Cast<to=1>(places)", [300_000_000]),
    ],
)
def test_a_huge_constant_costs_nothing_at_load(write, body, shape):
    text = f"""(float[1] x) => (float[1] y) {{ one = Constant<value=float[1] {{1}}>() {body}
        total = ReduceSum(big) y = Add(x, total) }}"""
    path = write(text, shape=np.array(shape), zero=np.array(0), step=np.array(1))
    tracemalloc.start()
    try:
        fo.load_model(path)
    except ValueError as error:
        assert "limit" in str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 50 << 20


def test_group_normalization_of_opset_18(write):
    """It has one scale and bias for each group."""
    text = "(float[2, 6, 3] x) => (float[2, 6, 3] y) { y = GroupNormalization<num_groups=2>(x, scale, bias) }"
    groups, scale, bias = normal(2, 6, 3).reshape(2, 2, 9), np.float32([2, 3]), np.float32([1, -1])
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    y = fo.load_model(write(text, 18, scale=scale, bias=bias))(normal(2, 6, 3))
    assert_close(y, (standard * scale[:, None] + bias[:, None]).reshape(2, 6, 3))


def test_layer_normalization_as_onnx_runtimes_optimiser_writes_it(write):
    text = "(float[n, 6] x) => (float[n, 6] y) { y = LayerNormalization<axis=-1, epsilon=0.01>(x, scale, bias) }"
    check(write(text, 11, scale=normal(6), bias=normal(1, 6)[0]), normal(3, 6))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_integers(write, mode):
    text = f'(int32[1, 2, 3, 4] x) => (int32[1, 2, 6, 8] y) {{ y = Resize<mode="{mode}">(x, , scales) }}'
    check(write(text, scales=np.float32([1, 1, 2, 2])), (100 * normal(1, 2, 3, 4)).astype(np.int32))


def test_an_initializer_that_is_also_an_input(write):
    text = "(float[n, 3] x, float[3] b, int64[2] shape) => (float[?, ?] y) { t = Add(x, b) y = Reshape(t, shape) }"
    path, x = write(text, b=normal(3), shape=np.array([-1, 3])), normal(2, 3)
    session, model = onnxruntime.InferenceSession(path), fo.load_model(path)
    assert [port.name for port in model.inputs] == ["x"]
    for given in {}, {"b": np.float32([7, 8, 9])}, {"shape": np.array([6, 1])}, {}:
        for run in model, fo.freeze(model):
            assert_close(run(x, **given), session.run(None, {"x": x, **given})[0])
