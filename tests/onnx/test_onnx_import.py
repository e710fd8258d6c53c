"""ONNX's own node cases, what is refused, and small graphs against ONNX Runtime."""

import pickle
import re
import warnings

import numpy as np
import pytest
from changing import check_series
from helpers import ROOT, assert_close, kernels_of, leaves, link, run_python
from onnx_graphs import check, normal, onnx, onnxruntime

import fastops as fo
from fastops.files.onnx.dequantising import REWRITES
from fastops.files.onnx.model import RULES
from fastops.onnxruntime import InferenceSession


def as_array(x):
    if isinstance(x, list):
        return [*map(as_array, x)]
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def test_the_node_cases():
    """None is wrong. One that does not run is refused, nearly always at load. docs/onnx.md has the counts."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    passed, tested = 0, set()
    for case in cases:
        try:
            session, names = InferenceSession(case.model.SerializeToString()), [x.name for x in case.model.graph.input]
            results = [session.run(None, dict(zip(names, as_array(inputs)))) for inputs, _ in case.data_sets]
        except ValueError as error:
            assert "fastops does not support" in str(error) or "runtimes disagree" in str(error), case.name
            continue
        for result, (_, expected) in zip(results, case.data_sets):
            for y, wanted in zip(leaves(result), leaves(as_array(expected)), strict=True):
                assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape), case.name
                if y.dtype.kind in "Oiub":
                    np.testing.assert_array_equal(y, wanted, case.name)
                elif "bernoulli" not in case.name:  # which are one runtime's draws
                    rtol = 2**-6 if y.dtype.name == "bfloat16" else case.rtol  # as in ONNX's own runner
                    np.testing.assert_allclose(
                        y.astype(float), wanted.astype(float), rtol, case.atol, err_msg=case.name
                    )
        passed += "bernoulli" not in case.name
        tested.update(node.op_type for node in case.model.graph.node)
    untested = {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceErase"}  # ONNX has no case for these
    untested |= {"Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"}
    assert tested | untested > set(filter(onnx.defs.has, RULES))
    if onnx.__version__.startswith("1.24."):
        assert f"{passed:,} of all {len(cases):,}" in (ROOT / "docs/onnx.md").read_text(encoding="utf-8")


def test_the_docs_list_the_table():
    listed = re.findall(r"\| `([\w ]+)` \|$", (ROOT / "docs/onnx.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(" ".join(listed).split()) == sorted(
        name.rpartition(".")[2] for name in {*RULES, *REWRITES, "Constant"} if "fastops" not in name
    )


WINDOWS = [
    "pads=[0, 1, 2, 0]",
    "pads=[2, 0, 0, 1], strides=[2, 3]",
    'auto_pad="SAME_UPPER", strides=[2, 2]',
    'auto_pad="SAME_LOWER", strides=[3, 1]',
    'auto_pad="VALID"',
    "pads=[1, 1, 2, 1], dilations=[2, 1]",
]


@pytest.mark.parametrize("window", WINDOWS)
def test_unequal_padding(write, isa, window):
    counts_right = not onnxruntime.__version__.startswith("1.23.")  # the last for Python 3.10 miscounts such padding
    for node in [
        f"Conv<{window}, group=2>(x, w, b)",
        f"ConvTranspose<{window}>(x, w, c)",
        f"MaxPool<{window}, kernel_shape=[3, 2]>(x)",
        f"MaxPool<{window}, kernel_shape=[3, 2], ceil_mode={int('auto' not in window)}>(x)",
        f"AveragePool<{window}, kernel_shape=[3, 2]>(x)",
        f"AveragePool<{window}, kernel_shape=[3, 2], count_include_pad={int(counts_right)}>(x)",
    ]:
        text = f"(float[n, 6, 10, 7] x) => (float[n, ?, ?, ?] y) {{ y = {node} }}"
        check(write(text, w=normal(6, 3, 3, 3), b=normal(6), c=normal(3)), normal(2, 6, 10, 7))


@pytest.mark.parametrize(
    "mode", ['"linear"', '"cubic"', *(f'"nearest", nearest_mode="{way}"' for way in ("floor", "ceil"))]
)
@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "half_pixel_symmetric"])
def test_resize(write, mode, coordinates):
    node = f'Resize<mode={mode}, coordinate_transformation_mode="{coordinates}">(x, , scales)'
    for scales in (1, 1, 2, 4), (1, 1, 0.25, 2.5):
        path = write(f"(float[n, 3, h, w] x) => (float[n, 3, ?, ?] y) {{ y = {node} }}", scales=np.float32(scales))
        check(path, normal(2, 3, 18, 5))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", ["", "n"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "GRU with linear_before_reset"])
def test_recurrent_layers(write, kind, lengths, direction):
    ways, gates, is_lstm = 1 + (direction == "bidirectional"), 20 if kind == "LSTM" else 15, kind == "LSTM"
    settings = f'hidden_size=5, direction="{direction}"' + ", linear_before_reset=1" * ("with" in kind)
    node = f"y, last = {kind.split()[0]}<{settings}>(x, w, r, b, {lengths}, h{', h' * is_lstm})"
    arrays = dict(w=normal(ways, gates, 3), r=normal(ways, gates, 5), b=normal(ways, 2 * gates), h=normal(ways, 2, 5))
    path = write(f"(float[4, 2, 3] x, int32[2] n) => (float[4, ?, 2, 5] y, float[?, 2, 5] last) {{ {node} }}", **arrays)
    kernels = kernels_of(check(path, normal(4, 2, 3), np.int32([4, 2])))
    if kind != "GRU" and not lengths:  # the weights were put in our order, and packed, once
        assert kernels.count("recurrence") == ways and not {"take", "pack_filter"} & set(kernels)


def test_shape_arithmetic_folds_away(write):
    path = write("""(float[n, h, 6] x) => (float[?, ?] y) <int64 zero = {0}, int64[1] axis = {0}, int64[1] two = {2}> {
        shape = Shape(x)  n = Gather(shape, zero)  rows = Unsqueeze(n, axis)  size = ReduceProd(shape)
        twice = Mul(rows, two)  rest = Div(size, twice)  wanted = Concat<axis=0>(twice, rest)
        flat = Reshape(x, wanted)  y = Relu(flat) }""")
    assert kernels_of(check(path, normal(3, 5, 6))) == ["map"]
    assert fo.load_model(path + ".safetensors")(normal(7, 2, 6)).shape == (14, 6)


def test_comparisons_of_free_sizes_hold_when_it_is_exported_again(write):
    path = write("""(float[n] x) => (float[?] y) <int64[1] zero = {0}, int64[1] three = {3}> {
        n = Shape(x)  short = Less(n, three)  least = Min(n, three)  end = Where(short, zero, least)
        y = Slice(x, end, n) }""")
    check(path, normal(2))
    assert [len(fo.load_model(path + ".safetensors")(normal(n))) for n in (1, 2, 3, 7)] == [1, 2, 0, 4]


@pytest.mark.parametrize("settings", ["", "<exclusive=1>", "<reverse=1>"])
def test_a_cumulative_sum_of_integers_along_a_free_axis(write, settings):
    path = write(f"(int64[2, n] x) => (int64[2, n] y) <int64 axis = {{1}}> {{ y = CumSum{settings}(x, axis) }}")
    check(path, np.arange(-3, 7).reshape(2, 5))


def test_an_input_may_decide_a_shape(write):
    model = fo.load_model(write("(float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"))
    for run in model, fo.freeze(model):
        assert [run(normal(6), shape=np.array(shape)).shape for shape in ([2, 3], [-1, 1])] == [(2, 3), (6, 1)]


LAYER_NORM = """m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  squares = {}  v = ReduceMean<axes=[-1]>(squares)
    e = Add(v, eps)  s = Sqrt(e)  {}  scaled = Mul(w, unit)  y = Add(scaled, b)"""
ERF = "q = {}  e = Erf(q)  g = Add(e, one)  "


@pytest.mark.parametrize(
    ("nodes", "primitive"),
    [
        (LAYER_NORM.format("Pow(d, two)", "unit = Div(d, s)"), "layer_norm 6x9 +bias"),
        (LAYER_NORM.format("Mul(d, d)", "r = Reciprocal(s)  unit = Mul(d, r)"), "layer_norm 6x9 +bias"),
        (ERF.format("Div(x, root)") + "p = Mul(x, g)  y = Mul(p, half)", "map gelu 54"),
        (ERF.format("Div(x, root)") + "p = Mul(half, g)  y = Mul(x, p)", "map gelu 54"),
        (ERF.format("Mul(inverse, x)") + "p = Mul(x, half)  y = Mul(p, g)", "map gelu 54"),
        (ERF.format("Div(x, two)") + "p = Mul(x, g)  y = Mul(p, half)", "map divide erf add multiply multiply 54"),
        ("g = Sigmoid(x)  y = Mul(g, x)", "map silu 54"),
        ("g = HardSigmoid<alpha=0.16666667>(x)  y = Mul(x, g)", "map hardswish 54"),
    ],
)
def test_spelled_out_operations_are_fused(write, nodes, primitive):
    numbers = dict(eps=0.01, one=1, two=2, half=0.5, root=2**0.5, inverse=0.5**0.5)
    arrays = {name: np.array(number, np.float32) for name, number in numbers.items()}
    path = write(f"(float[n, 3, 9] x) => (float[n, 3, 9] y) {{ {nodes} }}", 11, w=normal(9), b=normal(9) + 1, **arrays)
    assert [f"{each.kernel} {each.detail}" for each in check(path, normal(2, 3, 9))] == [primitive]


def test_paddles_hardswish_between_learned_numbers(write):
    constants = """scale = Constant<value=float[1] {1.5}>()  shift = Constant<value=float[1] {-0.5}>()
        three = Constant<value=float[1] {3}>()  divisor = Constant<value=float[1] {6}>()
        zero = Constant<value=float {0}>()  six = Constant<value=float {6}>()"""
    nodes = """c = Conv(x, w)  d = Mul(scale, c)  e = Add(d, shift)
        f = Add(e, three)  g = Clip(f, zero, six)  h = Mul(e, g)  y = Div(h, divisor)"""
    path = write(f"(float[n, 4, 5, 5] x) => (float[n, 8, 5, 5] y) {{ {constants} {nodes} }}", 13, w=normal(8, 4, 1, 1))
    last = check(path, normal(2, 4, 5, 5))[-1]
    assert last.kernel == "conv" and last.detail.endswith("+bias +hardswish")


def test_a_size_is_not_folded_into_weights(write):
    nodes = "c = Conv(x, w)  s = Shape<start=3>(x)  f = Cast<to=1>(s)  y = Mul(c, f)"
    path = write(f"(float[1, 4, 5, n] x) => (float[1, 8, 5, n] y) {{ {nodes} }}", 15, w=normal(8, 4, 1, 1))
    check_series(fo.freeze(fo.load_model(path)), [normal(1, 4, 5, n) for n in (7, 11, 13)], same_pipelines=False)


def test_a_patterns_inner_values_can_be_tapped(write):
    model = fo.load_model(write("(float[3] x) => (float[3] y) { gate = Sigmoid(x)  y = Mul(gate, x) }"))
    y, taps = model(x := normal(3), taps=["gate"])
    assert list(model.value_names) == ["x", "gate", "y"]
    assert_close(taps["gate"] * x, y)


def test_a_pad_before_a_convolution_costs_nothing(write):
    text = "(float[n, 4, 6, 6] x) => (float[n, 5, ?, ?] y) { p = Pad(x, pads)  y = Conv<strides=[2, 2]>(p, w) }"
    path = write(text, pads=np.array([0, 0, 0, 1, 0, 0, 1, 2]), w=normal(5, 4, 3, 3))
    assert kernels_of(check(path, normal(1, 4, 6, 6))) == ["copy", "conv"]


def test_weights_that_an_exporter_merged_are_told_apart(write):
    text = """(float[n, 2, 3, 3] x) => (float[n, 2, 3, 3] y) { twin = Identity(gain)
        a = Conv(x, w)  b = BatchNormalization(a, ones, gain, mean, ones)
        c = Conv(b, w)  y = BatchNormalization(c, twin, gain, mean, ones) }"""
    path = write(text, w=normal(2, 2, 1, 1), ones=np.ones(2, np.float32), gain=normal(2), mean=normal(2) / 3)
    check(path, normal(3, 2, 3, 3))
    model = fo.load_model(path)
    assert {key for key, _ in model.named_parameters()} == {"w", "ones", "gain", "twin"}
    assert sum(key.startswith("ones.statistic") for key in model.state_dict()) == 2


def test_integers_keep_their_dtype_and_round_towards_zero(write):
    text = """(int32[n] a, uint8[n] raw) => (int32[n] q, int64[n] p) <int32 b = {-3}> {
        q = Div(a, b)  wide = Cast<to=7>(raw)  p = Pow(wide, wide) }"""
    q, p = fo.load_model(write(text))(np.int32([7, -7, 6]), np.uint8([0, 3, 15]))
    assert (q.dtype, q.tolist(), p.tolist()) == (np.int32, [-2, 2, -2], [1, 27, 15**15])


def test_all_that_is_not_supported_comes_in_one_message(write):
    path = write("""(float[1, 1, 4, 4] x, complex64[2] z, bool flag, string[2] s) => (float[?] y, int64[?] i) {
        a = Shrink(x)  b = own.Special(x)  c = Shrink(x)  e, i = MaxPool<kernel_shape=[1, 1]>(x)
        f = Resize<antialias=1>(x, , , a)  g = Relu<slope=1.0>(x)  h = Cast<to=17>(x)  j = Dropout(x, , flag)
        k = LSTM<input_forget=1, activations=["Elu", "Tanh", "Tanh"]>(x, x, x)  y = Cast<to=1>(s)
        l = com.microsoft.QGemm<beta=2.0>(x)  m = com.microsoft.Gelu(x, x) }""")
    with pytest.raises(ValueError) as caught:
        fo.load_model(path)
    for part in [
        "Shrink;", "own.Special", "MaxPool with its output Indices", "of complex64", "Resize with antialias=1",
        "Relu with slope", "Cast with to=float8e4m3fn", "Dropout with a training_mode", "LSTM with input_forget",
        "LSTM with activations", "Cast with strings", "QGemm with beta", "Gelu with more than 1 inputs",
    ]:  # fmt: skip
        assert str(caught.value).count(part) == 1, part


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("y = Add(x, x)", 6, "Add of opset 6"),
        ("y = Add(x, x)", 999, "opset 999, which is newer"),
        ("y = Gelu(x)", 13, "opset 13 has no operator Gelu"),
        ("a = Add(x, y)  y = Relu(a)", 20, "cyclic"),
        ("y = Add(x, nothing)", 20, "'nothing', which nothing makes"),
        ("y = Add(x)", 20, "damaged"),
        ("y = Transpose<perm=[1, 0]>(x)", 20, r"damaged.*\(Transpose"),
    ],
)
def test_damaged_and_foreign_graphs(write, nodes, opset, message):
    with pytest.raises(ValueError, match=message):
        fo.load_model(write(f"(float[3] x) => (float[3] y) {{ {nodes} }}", opset))


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"\x08\x07\x3a\xff"])
def test_what_is_not_onnx(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match="not an ONNX model"):
        fo.load_model(tmp_path / "model.onnx")


@pytest.fixture
def with_large_weights():
    """A model's message, with small and large initializers in turn, and its arrays."""
    arrays = dict(a=normal(3), w=normal(300, 300), b=normal(300), h=normal(300, 300).astype(np.float16))
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 20]> m (float[N, 300] x) => (float[N, 300] y, float[3] z) {
            twin = Identity(w)  wide = Cast<to=1>(h)  s = Sum(w, twin, wide)  y = Gemm(x, s, b)  z = Neg(a) }"""
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model, arrays


def test_large_weights_are_read_straight_from_the_file(tmp_path, with_large_weights):
    model, arrays = with_large_weights
    later = onnx.ModelProto(graph=onnx.GraphProto(initializer=[model.graph.initializer.pop()]))
    # Messages in a row are merged, and the fields between them are unknown ones of each wire type.
    unknown = b"\xf8\x07\x81\x01" + b"\xf9\x07" + bytes(8) + b"\xfa\x07\x01a" + b"\xfd\x07" + bytes(4)
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString() + unknown + later.SerializeToString())
    loaded, x = fo.load_model(path), normal(2, 300)
    state = loaded.state_dict()
    for name, array in arrays.items():
        np.testing.assert_array_equal(state[name], array)
    assert_close(loaded(x)[0], x @ (2 * arrays["w"] + arrays["h"]) + arrays["b"])
    assert len({p.data.ctypes.data for p in loaded.parameters()}) == 5


def test_damage_around_large_weights(tmp_path, with_large_weights):
    model, path = with_large_weights[0], tmp_path / "m.onnx"
    whole = model.SerializeToString()
    model.graph.initializer[1].dims[0] += 1
    for content in whole[:100_000], whole[:-1], whole + b"\x3a" + b"\xff" * 30, model.SerializeToString():
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            fo.load_model(path)


def test_functions_are_inlined_within_limits(write):
    def doubling(depth, calls=2):
        header = '<domain: "own", opset_import: ["": 20, "own": 1]>'
        bodies = [f"t = own.f{i + 1}(x)  y = {f'own.f{i + 1}' if calls == 2 else 'Relu'}(t)" for i in range(depth)]
        functions = " ".join(
            f"{header} f{i} (x) => (y) {{ {body} }}" for i, body in enumerate([*bodies, "y = Add(x, x)"])
        )
        return write("(float[1] x) => (float[1] y) { y = own.f0(x) }", functions=functions)

    assert fo.load_model(doubling(3))([1.0]) == 2**8
    for depth, calls, message in (30, 2, "1,073,741,824 nodes"), (40, 1, "nest more than 32 deep"):
        with pytest.raises(ValueError, match=message):
            fo.load_model(doubling(depth, calls))


@pytest.fixture
def external(write, tmp_path):
    """Saves a model in a folder, with its weights at a location that it names."""
    model = onnx.load(write("(float[2] x) => (float[3] y) { y = MatMul(x, w) }", w=normal(2, 3)))
    (tmp_path / "folder").mkdir()
    for place in "weights", "folder/weights":
        (tmp_path / place).write_bytes(b"skip" + normal(2, 3).tobytes())

    def saved(location, offset=4):
        tensor = model.graph.initializer[0]
        tensor.ClearField("raw_data"), tensor.ClearField("external_data")
        tensor.data_location = tensor.EXTERNAL
        (
            tensor.external_data.add(key="location", value=location),
            tensor.external_data.add(key="offset", value=str(offset)),
        )
        (tmp_path / "folder/model.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "folder/model.onnx"

    return saved


def test_external_weights(external, tmp_path):
    assert_close(fo.load_model(external("weights"))([1.0, 0.0]), normal(2, 3)[0])
    for location in "../weights", "..\\weights", "C:weights", str(tmp_path / "weights"):
        with pytest.raises(ValueError, match="outside the model's folder"):
            fo.load_model(external(location))
    for location, offset, message in (
        ("absent", 4, "missing"),
        ("weights", 5, "truncated"),
        ("weights", -4, "truncated"),
    ):
        with pytest.raises(ValueError, match=message):
            fo.load_model(external(location, offset))


def test_external_weights_behind_links(external, tmp_path):
    external("weights")
    (tmp_path / "snapshot").mkdir()  # Hugging Face's cache has links to both files
    for name in "model.onnx", "weights":
        link(tmp_path / "snapshot" / name, tmp_path / "folder" / name)
    assert_close(fo.load_model(tmp_path / "snapshot/model.onnx")([1.0, 0.0]), normal(2, 3)[0])
    link(tmp_path / "folder/link", tmp_path / "weights")
    with pytest.raises(ValueError, match="outside the model's folder"):
        fo.load_model(external("link"))


def test_a_pickle_does_not_need_the_onnx_package(write, tmp_path):
    model = fo.load_model(write("(float[2] x) => (float[3] y) { y = MatMul(x, w) }", w=np.ones((2, 3), np.float32)))
    (tmp_path / "pickle").write_bytes(pickle.dumps(fo.freeze(model)))
    run_python(f"""
        import pickle, sys
        sys.modules["onnx"] = None
        assert pickle.load(open({str(tmp_path / "pickle")!r}, "rb"))([1.0, 2.0]).tolist() == [3, 3, 3]
    """)
