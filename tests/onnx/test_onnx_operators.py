"""The operators that ONNX's own node cases do not reach, against ONNX Runtime."""

import numpy as np
import pytest
from helpers import assert_close, finite_difference, kernels_of, needs, needs_skl2onnx
from onnx_graphs import check, check_calls, normal, onnx, onnxruntime

import fastops as fo
from fastops.onnxruntime import InferenceSession

NAMES = {"float32": "float", "int32": "int32", "int64": "int64", "uint8": "uint8", "bool": "bool"}


@pytest.fixture
def node(write):
    """Checks one node. Its keyword arguments are the graph's inputs, and `weights` its initializers."""

    def checked(text, weights=None, opset=20, **inputs):
        outputs = [name.strip() for name in text.partition("=")[0].split(",") if name.strip()]
        takes = ", ".join(f"{NAMES[x.dtype.name]}[] {name}" for name, x in inputs.items())
        gives = ", ".join(f"{'int32' if name == 'lengths' else 'float'}[] {name}" for name in outputs)
        return check_calls(
            write(f"({takes}) => ({gives}) {{ {text} }}", opset, **weights or {}), (*inputs.values(),), slack=20
        )

    return checked


X, W = normal(2, 5, 12), dict(w=normal(12, 12), b=normal(12), g=normal(12) + 2, c=normal(12) - 1)


@pytest.mark.parametrize(
    "text",
    [
        "y = com.microsoft.Gelu(x)",
        "y = com.microsoft.BiasGelu(x, b)",
        "y = com.microsoft.FastGelu(x, b)",
        "y = com.microsoft.QuickGelu<alpha=1.5>(x)",
        "y = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, w)",
        "y = com.microsoft.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, x)",
        "y = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, x, g, c, b)",
        "y, , , sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, g, b)",
        "y = SimplifiedLayerNormalization<axis=-1, epsilon=0.1>(x, g)",
    ],
)
def test_fused_operators(node, text):
    node(text, W, x=X)


@pytest.mark.parametrize(
    "activation",
    ['"Relu"', '"Clip", activation_params=[0.0, 1.5]', '"HardSigmoid", activation_params=[0.3, 0.4]', '"Tanh"'],
)
def test_fused_convolutions(node, activation):
    text = f"y = com.microsoft.FusedConv<activation={activation}, pads=[1, 1, 1, 1]>(x, w, b, x)"
    predict = node(text, dict(w=normal(4, 4, 3, 3), b=normal(4)), x=normal(2, 4, 5, 5))
    assert ("map" in kernels_of(predict.pipeline)) == ("Relu" not in activation and "Clip" not in activation)


def test_a_fused_gemm(node):
    node('y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, w, b)', W, x=X[0])


SEEN = np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
MASKS = [np.int32([3, 5]), np.int32([3, 5, 0, 1]), SEEN, np.int32(np.tri(5) * [[[1]], [[1]]])]


@pytest.mark.parametrize("mask", MASKS, ids=["lengths", "ends and starts", "keys", "queries and keys"])
def test_attention_with_its_projections(node, mask):
    weights = dict(w=normal(12, 36) / 3, b=normal(36))
    predict = node("y = com.microsoft.Attention<num_heads=3>(x, w, b, mask)", weights, x=X, mask=mask)
    assert "attention" in kernels_of(predict.pipeline)


def test_attention_with_a_past_and_other_widths(node):
    text = "y, present = com.microsoft.Attention<num_heads=3, unidirectional=1, scale=0.3>(x, w, b, , past)"
    node(text, dict(w=normal(12, 36) / 3, b=normal(36)), x=X, past=normal(2, 2, 3, 6, 4))
    text = "y = com.microsoft.Attention<num_heads=3, qkv_hidden_sizes=[6, 6, 9]>(x, w, b, , , added)"
    node(text, dict(w=normal(12, 21) / 3, b=normal(21)), x=X, added=normal(1, 3, 5, 5))


def test_multi_head_attention(node):
    text = "y = com.microsoft.MultiHeadAttention<num_heads=3>(q, k, v, b, mask, added)"
    node(text, dict(b=normal(33)), q=normal(2, 4, 12), k=X, v=normal(2, 5, 9), mask=SEEN, added=normal(2, 3, 4, 5))
    text = "y, keys, values = com.microsoft.MultiHeadAttention<num_heads=3, unidirectional=1>(q, k, v, , , , pk, pv)"
    node(text, q=X, k=X + 1, v=X * 2, pk=normal(2, 3, 6, 4), pv=normal(2, 3, 6, 4) + 1)


ANGLES = dict(cos=np.cos(normal(20, 8)), sin=np.sin(normal(20, 8)))


@pytest.mark.parametrize(
    "settings", ["", ", do_rotary=1", ", do_rotary=1, rotary_interleaved=1, local_window_size=2", ", softcap=0.5"]
)
@pytest.mark.parametrize(("rows", "earlier"), [(5, 0), (1, 6)])
def test_grouped_attention_with_a_cache(node, settings, rows, earlier):
    tables = ", cos, sin" * ("rotary" in settings)
    text = f"y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{settings}>"
    node(
        f"{text}(q, k, v, pk, pv, lasts, total{tables})", ANGLES, q=normal(2, rows, 64), k=normal(2, rows, 32),
        v=normal(2, rows, 32) + 1, pk=normal(2, 2, earlier, 16), pv=normal(2, 2, earlier, 16) - 1,
        lasts=np.full(2, rows + earlier - 1, np.int32), total=np.array(rows + earlier, np.int32),
    )  # fmt: skip


@pytest.mark.parametrize("places", [np.array([3]), np.array([[0, 4, 2], [7, 8, 9]])])
@pytest.mark.parametrize("settings", ["interleaved=1", "num_heads=2, rotary_embedding_dim=16"])
def test_rotary_positions(node, places, settings):
    node(
        f"y = com.microsoft.RotaryEmbedding<{settings}>(x, places, cos, sin)", ANGLES, x=normal(2, 3, 48), places=places
    )


def test_embeddings_with_their_norm(node):
    tables = dict(W, words=normal(9, 12), places=normal(7, 12), kinds=normal(2, 12))
    text = "y, lengths, sum = com.microsoft.EmbedLayerNormalization(ids, types, words, places, kinds, g, b, mask)"
    node(text, tables, ids=SEEN * 7 + 1, types=SEEN, mask=np.sort(SEEN)[:, ::-1].copy())


@pytest.mark.parametrize(
    "window",
    ["pads=[1, 0, 1, 2, 1, 0]", "strides=[2, 1, 2], dilations=[2, 1, 1]", 'auto_pad="SAME_LOWER", strides=[3, 2, 1]'],
)
def test_three_spatial_axes(write, window):
    arrays = dict(w=normal(6, 3, 3, 2, 3), b=normal(6))
    for text in (
        f"Conv<{window}, group=2>(x, w, b)",
        f"ConvTranspose<{window}, group=2>(x, w, b)",
        f"MaxPool<{window}, kernel_shape=[3, 2, 2]>(x)",
    ):
        check(
            write(f"(float[n, 6, 7, 4, 5] x) => (float[n, 6, ?, ?, ?] y) {{ y = {text} }}", **arrays),
            normal(2, 6, 7, 4, 5),
        )


@pytest.mark.parametrize(
    ("kind", "gates", "settings"),
    [
        ("RNN", 1, ""),
        ("RNN", 1, ', activations=["Relu", "Tanh"], clip=0.7'),
        ("GRU", 3, ', activations=["Sigmoid", "Relu", "Sigmoid", "Tanh"], linear_before_reset=1'),
        ("LSTM", 4, ", clip=0.7"),
    ],
)
def test_other_recurrent_forms_are_loops(write, kind, gates, settings):
    text = f'y, last = {kind}<hidden_size=5, direction="bidirectional"{settings}>(x, w, r, b, n)'
    arrays = dict(w=normal(2, 5 * gates, 3), r=normal(2, 5 * gates, 5) / 3, b=normal(2, 10 * gates))
    path = write(f"(float[t, 2, 3] x, int32[2] n) => (float[t, 2, 2, 5] y, float[2, 2, 5] last) {{ {text} }}", **arrays)
    assert kernels_of(check(path, normal(4, 2, 3), np.int32([4, 2]))).count("loop") == 2


@pytest.mark.parametrize(("length", "onesided"), [(20, 1), (16, 0), (1100, 1)])
def test_short_time_transforms_and_their_gradients(write, length, onesided):
    text = f"(float[1, n, 1] x) => (float[1, ?, ?, 2] y) {{ y = STFT<onesided={onesided}>(x, step, window) }}"
    path, x = write(text, step=np.array(7), window=normal(length)), normal(1, length + 30, 1)
    frames = np.lib.stride_tricks.sliding_window_view(x[0, :, 0], length)[::7] * normal(length)
    expected, model = (np.fft.rfft if onesided else np.fft.fft)(np.float64(frames)), fo.load_model(path)
    assert_close(model(x)[0], np.stack([expected.real, expected.imag], 2), slack=5)
    model.dtype, x = np.float64, np.float64(x)
    slope = finite_difference(lambda x: (model(x) ** 2).sum(), [x], [np.cos(x)])
    assert (model.backward(2 * model(x)) * np.cos(x)).sum() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize(
    ("text", "mean", "deviation"),
    [
        ("RandomNormal<shape=[100, 100], mean=2.0, scale=3.0>()", 2, 3),
        ("RandomNormalLike(x)", 0, 1),
        ("RandomUniform<shape=[100, 100], low=-1.0, high=5.0>()", 2, 3**0.5),
        ("RandomUniformLike(x)", 0.5, 12**-0.5),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Multinomial<sample_size=100>(x)", 49.5, (9999 / 12) ** 0.5),
    ],
)
def test_random_numbers(write, text, mean, deviation):
    x = np.full((100, 100), 0.2, np.float32)
    predict = fo.freeze(fo.load_model(write(f"(float[100, 100] x) => (float[100, 100] y) {{ y = {text} }}")))
    y = predict(x)
    assert abs(y.mean() - mean) < 0.05 * deviation and y.std() == pytest.approx(deviation, rel=0.05)
    assert (predict(x) != y).any()


def test_a_seed_gives_the_same_draws_after_each_load(write):
    path = write("(float[9] x) => (float[9] y) { y = RandomNormalLike<seed=3.0>(x) }")
    first, second = ([model(normal(9)).tolist() for _ in range(2)] for model in map(fo.load_model, [path] * 2))
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_of_many_boxes(write, rng, centred):
    text = f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, least)"
    settings = dict(most=np.array([150]), overlap=np.float32([0.3]), least=np.float32([0.2]))
    path = write(f"(float[2, n, 4] boxes, float[2, 3, n] scores) => (int64[?, 3] y) {{ {text} }}", **settings)
    corners = rng.random((2, 600, 2), np.float32) * 20
    boxes = np.concatenate([corners, corners * (1 - centred) + rng.random((2, 600, 2), np.float32) * 4], 2)
    check_calls(path, (boxes, rng.random((2, 3, 600), np.float32)), (boxes[:, :5], np.zeros((2, 3, 5), np.float32)))


@pytest.mark.parametrize(
    "settings", ["sampling_ratio=2", 'coordinate_transformation_mode="output_half_pixel"', 'mode="max"']
)
def test_regions_of_interest(node, rng, settings):
    corners = rng.random((6, 2), np.float32) * 20 - 2
    rois = np.hstack([corners, corners + 1 + rng.random((6, 2), np.float32) * 12])
    text = f"y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5, {settings}>(x, rois, images)"
    node(text, x=normal(2, 3, 9, 11), rois=rois, images=np.arange(6) % 2)


def test_narrow_integers_wrap_around(write):
    text = "(uint8[n] a, uint8[n] b) => (float[n] y) { less = Sub(a, b)  more = Mul(less, a)  y = Cast<to=1>(more) }"
    assert fo.load_model(write(text))(np.uint8([3, 200]), np.uint8([5, 100])).tolist() == [250, 32]


def test_float16_is_computed_in_float32(write):
    text = "(float16[n, 300] x) => (float16[n, 300] y) { p = MatMul(x, w)  y = Softmax(p) }"
    path, x = write(text, w=(w := np.float16(normal(300, 300) / 9))), np.float16(normal(2, 300))
    expected = fo.reference.softmax(np.float64(x) @ np.float64(w))
    assert_close(fo.load_model(path)(x), expected, slack=5)
    (y,) = InferenceSession(path).run(None, {"x": x})
    assert y.dtype == np.float16 and np.allclose(y, expected, 1e-3, 1e-7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("labels", [[3, 7, 11], ["no", "yes", "yes"]], ids=["numbers", "two strings"])
def test_scikit_learns_pipelines(tmp_path, rng, labels):
    skl2onnx, pandas = needs_skl2onnx(), needs("pandas")
    from sklearn import compose, impute, neural_network, pipeline, preprocessing

    table = pandas.DataFrame(dict(zip("abc", normal(3, 60)), town=rng.choice(["Brno", "Kyiv", "Oslo"], 60)))
    table.loc[::7, "a"] = np.nan
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler(), preprocessing.Normalizer())
    columns = compose.make_column_transformer(
        (numbers, ["a", "b"]), (preprocessing.Binarizer(), ["c"]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["town"])
    )  # fmt: skip
    fitted = pipeline.make_pipeline(columns, neural_network.MLPClassifier(8, max_iter=30)).fit(table, labels * 20)
    onnx.save(skl2onnx.to_onnx(fitted, table[:1]), path := str(tmp_path / "model.onnx"))
    table.loc[0, "town"] = "Lima"
    feed = {name: table[name].to_numpy(object if name == "town" else None)[:, None] for name in table}
    (found, rows), (wanted, expected) = (
        kind(path).run(None, feed) for kind in (InferenceSession, onnxruntime.InferenceSession)
    )
    np.testing.assert_array_equal(found, wanted, strict=True)
    assert rows == [pytest.approx(row, abs=1e-6) for row in expected]
    places, chances = (model := fo.load_model(path))(**feed)
    assert [model.strings[at] if wanted.dtype == object else at for at in places] == [*wanted]
    assert_close(chances, np.array([[*row.values()] for row in expected]), slack=5)


def test_an_unknown_category_raises_if_the_file_says_so(write):
    text = "(int64[n] x) => (float[n, 2] y) { y = ai.onnx.ml.OneHotEncoder<cats_int64s=[4, 9], zeros=0>(x) }"
    assert (model := fo.load_model(write(text)))([9, 4]).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match="none of its categories"):
        model([9, 5])


def test_a_layout_for_one_cpu_is_refused_with_advice(write):
    model = onnx.load(path := write("(float[3] x) => (float[3] y) { y = own.ReorderInput(x) }"))
    model.graph.node[0].domain = "com.microsoft.nchwc"
    onnx.save(model, path)
    with pytest.raises(ValueError, match="ORT_ENABLE_EXTENDED"):
        fo.load_model(path)
