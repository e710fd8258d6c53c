"""`precision=` as users meet it: what takes it, what a predictor keeps, and where its pickle opens."""

import copy
import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import narrow_forms
import numpy as np
import pytest
from helpers import Scale, assert_close, randomise, run_python

import fastops as fo
import fastops.functional as F
from fastops._plan import forms
from fastops._plan.builder import Builder
from fastops._support.arrays import FLOAT32, FLOAT64, INT64

ROUGHLY = 5000  # times float32's tolerance: 5% of the largest value


@pytest.fixture
def int8(use_form):
    """The best form that this CPU has."""
    return use_form(next((name for name in narrow_forms.NATIVE if name in narrow_forms.INT8), "avx2_int8"))


@pytest.fixture
def bfloat16(use_form):
    return use_form("avx512_bf16")


def mlp():
    return fo.Sequential(fo.FC(512, 384), fo.ReLU(), fo.FC(384, 512), fo.ReLU(), fo.FC(512, 10))


def cnn(rng):
    stem, wide = fo.Conv2d(3, 64, 5), fo.Conv2d(64, 128, 3, 2, 1)
    layers = stem, fo.ReLU(), wide, fo.BatchNorm(128), fo.ReLU(), fo.Conv2d(128, 128, 3, padding=1)
    return randomise(fo.Sequential(*layers, fo.Conv2d(128, 128, 3, groups=128)), rng).eval()


def taken(run, *arguments):
    """The precision of each product in a call."""
    run(*arguments)
    details = [primitive.detail.split() for primitive in run.pipeline if primitive.flops]
    return [next((word for word in words if word in forms.WORDS), None) for words in details]


def test_the_choice_follows_the_weights_and_not_the_batch_or_the_threads(form, rng):
    precision = form.precision
    dense, convolutional = (fo.freeze(model, precision=precision) for model in (mlp(), cnn(rng)))
    beats_winograd = precision if form.name in ("avx512_vnni", "avx_vnni", "neon_dot") else None
    for threads, rows in (1, 1), (3, 1), (2, 9):
        fo.set_num_threads(threads)
        assert taken(dense, np.ones((rows, 512))) == [precision, precision, None]
        assert taken(convolutional, np.ones((rows, 3, 10, 11))) == [None, precision, beats_winograd, None]


def test_an_input_that_meets_few_weights_is_not_rounded(form):
    x = np.ones((1, 512, 4, 4))
    for outputs, stride, is_rounded in (64, 1, True), (24, 1, False), (64, 2, False), (128, 2, True):
        predict = fo.freeze(fo.Conv2d(512, outputs, 1, stride), precision=form.precision)
        assert taken(predict, x) == [form.precision if is_rounded else None]


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_without_a_form_or_in_float64_nothing_is_rounded(rng, precision):
    model, x = mlp(), rng.normal(size=(5, 512))
    wide = copy.deepcopy(model)
    wide.dtype = np.float64
    np.testing.assert_array_equal(fo.freeze(wide, precision=precision)(x), fo.freeze(wide)(x))
    fo.set_isa("generic")
    np.testing.assert_array_equal(fo.freeze(model, precision=precision)(x), fo.freeze(model)(x))


def test_a_form_that_is_no_faster_is_not_chosen(monkeypatch, bfloat16):
    monkeypatch.setattr(forms, "named", None)
    for gains, expected in (True, "bfloat16"), (False, None):
        monkeypatch.setattr(forms, "built", lambda gains=gains: [bfloat16._replace(gains=gains)])
        assert taken(fo.freeze(mlp(), precision="bfloat16"), np.ones((2, 512)))[0] == expected


def test_products_that_read_one_array_round_it_once(form):
    model = fo.Add(*(fo.FC(256, 256) for _ in range(3)))
    (predict := fo.freeze(model, precision=form.precision))(np.ones((2, 256), np.float32))
    assert sum(primitive.kernel in ("quantise", "round_pairs") for primitive in predict.pipeline) == 1


@pytest.mark.parametrize("suffix", [None, "safetensors"])
def test_an_int8_predictor_holds_a_quarter_of_the_memory(int8, tmp_path, suffix):
    model, x = fo.Sequential(fo.FC(1024, 1024), fo.BatchNorm(1024), fo.FC(1024, 768)), np.ones((1, 1024), np.float32)
    floats = sum(p.data.nbytes for p in model.parameters())
    if suffix:
        fo.export(tmp_path / f"model.{suffix}", model, x)
        model = fo.load_model(tmp_path / f"model.{suffix}")
    before = model.state_dict()
    tracemalloc.start()
    try:
        (predict := fo.freeze(model, precision="int8"))(x)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.24 < held / floats < 0.29 and 0.24 < len(pickle.dumps(predict)) / floats < 0.27
    assert all(np.array_equal(array, before[key]) for key, array in model.state_dict().items())


@pytest.mark.parametrize("other", narrow_forms.INT8)
def test_a_pickle_gives_the_same_integers_in_every_form(int8, use_form, rng, other):
    layers = fo.Conv2d(67, 130, 2, padding=1), fo.BatchNorm(130), fo.Flatten(), fo.FC(130 * 9, 75)
    model, x = randomise(fo.Sequential(*layers), rng), rng.normal(size=(3, 67, 2, 2))
    predict = fo.freeze(model, precision="int8")
    unused, y, used = pickle.dumps(predict), predict(x), pickle.dumps(predict)
    assert len(used) < len(unused) / 3
    use_form(other)
    for again in pickle.loads(unused), pickle.loads(used), copy.deepcopy(predict), predict:
        np.testing.assert_array_equal(again(x), y)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(again))(x), y)


def test_a_pickle_opens_where_there_is_no_form(int8, monkeypatch, rng):
    for model, x in (mlp(), rng.normal(size=(4, 512))), (cnn(rng), rng.normal(size=(2, 3, 12, 12))):
        (predict := fo.freeze(model, precision="int8"))(x)
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(forms, "named", [])
            there = pickle.loads(pickle.dumps(predict))
            assert not any(taken(there, x))
            assert_close(there(x), model(x), slack=ROUGHLY)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(there))(x), predict(x))


class Tied(fo.Module):
    def __init__(self):
        super().__init__()
        self.table, self.half, self.both = fo.Embedding(300, 128), fo.FC(256, 128), fo.FC(128, 128)

    def forward(self, ids, read=False):
        if read:
            return self.table(ids), self.half.weight[:, 128:] + 0
        x = self.both(self.table.weight[:5] @ self.half.weight[:, :128])
        return x @ self.table.weight.T, self.both.weight * 1


def test_weights_that_are_also_read_as_floats_stay_exact(int8):
    model, ids = Tied(), np.arange(5)
    predict = fo.freeze(model, precision="int8")
    assert taken(predict, ids) == ["int8"] * 3
    for each in predict, pickle.loads(pickle.dumps(predict)):
        assert_close(each(ids)[0], model(ids)[0], slack=ROUGHLY)
        for found, expected in zip([each(ids)[1], *each(ids, True)], [model(ids)[1], *model(ids, True)]):
            np.testing.assert_array_equal(found, expected)


class Flat(fo.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x @ self.inner.weight.data.T

    def backward(self, dy, **_):
        raise AssertionError("it is only served")


def test_numpy_layers_keep_their_floats(int8, rng):
    shared = fo.FC(256, 256)
    model, x = fo.Sequential(fo.FC(256, 256), Scale(256), Flat(shared), fo.FC(256, 256)), rng.normal(size=(3, 256))
    predict = fo.freeze(model, precision="int8")
    assert taken(predict, x) == ["int8"] * 2
    assert_close(pickle.loads(pickle.dumps(predict))(x), model(x), slack=ROUGHLY)


def test_recurrent_layers_and_attention(form, rng):
    x = rng.normal(size=(5, 2, 128))
    for model in fo.Sequential(fo.TransformerEncoderLayer(128, 4, 256)).eval(), First(fo.LSTM(128, 64)):
        predict = fo.freeze(model, precision=form.precision)
        assert form.precision in taken(predict, x)
        assert_close(pickle.loads(pickle.dumps(predict))(x), model(x), slack=ROUGHLY)


class First(fo.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y = self.inner(x)
        return y[0] if isinstance(y, tuple) else y


def test_threads_may_make_the_first_calls_together(int8, rng):
    model, batches = mlp(), [rng.normal(size=(rows, 512)) for rows in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(fo.freeze(model, precision="int8"), batches))
    for found, expected in zip(together, map(fo.freeze(model, precision="int8"), batches)):
        np.testing.assert_array_equal(found, expected)


def test_an_int8_predictor_serves_inside_other_models(int8, rng, tmp_path):
    model, x = mlp(), rng.normal(size=(6, 512)).astype(np.float32)
    y = (teacher := fo.freeze(model, precision="int8"))(x)
    student = fo.FC(512, 10)
    step = fo.train_step(lambda x: (F.mse_loss(student(x), t := teacher(x)), t), fo.SGD(student.parameters(), 0.1))
    np.testing.assert_array_equal(step(x)[1], y)
    outer = First(teacher)
    outer(x), model(x)
    assert np.corrcoef(outer.backward(y).ravel(), model.backward(y).ravel())[0, 1] > 0.97
    fo.export(tmp_path / "outer.safetensors", outer, x)
    assert_close(fo.load_model(tmp_path / "outer.safetensors")(x), y, slack=ROUGHLY)


def test_training_in_bfloat16_follows_float32(bfloat16, rng):
    x, labels, losses = rng.normal(size=(16, 512)), np.arange(16) % 10, {}
    for precision in None, "bfloat16":
        fo.seed(0)
        model = Classifier()
        step = copy.deepcopy(fo.train_step(model, fo.Adam(model.parameters(), 1e-4), precision=precision))
        losses[precision] = [step(x, labels) for _ in range(5)]
        assert taken(step, x, labels).count("bfloat16") == (5 if precision else 0)
    np.testing.assert_allclose(losses["bfloat16"], losses[None], 0.002)
    assert losses[None][-1] < 0.95 * losses[None][0]


class Classifier(fo.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, labels):
        return F.cross_entropy(self.body(x), labels)


def test_a_teacher_and_products_of_activations_stay_float32(bfloat16, any_size):
    teacher, w = fo.freeze(fo.FC(20, 20)), fo.Parameter(np.ones(20, np.float32))
    step = fo.train_step(lambda x: ((y := teacher(x) * w) @ y.T).sum(), fo.SGD([w], 0.0), precision="bfloat16")
    assert set(taken(step, np.ones((7, 20)))) == {None}


@pytest.mark.parametrize("precision", ["float16", "INT8", 8, np.int8, True, ["int8"]])
def test_other_precisions_are_refused(precision):
    layer = fo.FC(2, 2)
    with pytest.raises(ValueError, match="freeze: precision must be one of None, 'float32', 'bfloat16', 'int8'"):
        fo.freeze(layer, precision=precision)
    for wrong in precision, "int8":
        with pytest.raises(ValueError, match="train_step: precision must be one of None, 'bfloat16', got"):
            fo.train_step(layer, fo.SGD(layer.parameters(), 1), precision=wrong)


def test_kernels_check_their_operands_types(form):
    b, word = Builder(), forms.WORDS[form.precision]
    (other,) = {forms.INT8_WORD, forms.BFLOAT16_WORD} - {word}
    for table, wrong in (word, FLOAT32), (word, other), (FLOAT32, word), (FLOAT32, FLOAT64), (FLOAT64, INT64):
        with pytest.raises(TypeError, match="kernel gemm takes .* as a, but was given"):
            b.emit("gemm", table, a=b.temp((4, 4), wrong))
    with pytest.raises(TypeError, match="kernel gemm takes float32 as c"):
        b.emit("gemm", word, c=b.temp((4, 4), word))


def test_show_config_lists_the_forms_and_a_variable_limits_them():
    code = "import fastops; fastops.show_config()"
    shown = run_python(code, env={"FASTOPS_FORMS": None, "FASTOPS_ISA": "generic"}).stdout
    assert f"forms available: {', '.join(narrow_forms.NATIVE) or 'none'}\n" in shown
    assert "form chosen for int8: none" in shown
    for form in list(narrow_forms.NATIVE.values())[-2:]:
        shown = run_python(code, env={"FASTOPS_FORMS": form.name, "FASTOPS_ISA": form.isa}).stdout
        assert f"form chosen for {form.precision}: {form.name}\n" in shown
    assert "FASTOPS_FORMS must be one of" in run_python(code, env={"FASTOPS_FORMS": "amx"}, check=False).stderr


@pytest.mark.parametrize("weight", [1, -0.3])
def test_weights_that_all_round_the_same_way(form, any_size, weight):
    layer = fo.FC(4095, 64, bias=False)
    layer.weight.data[...] = weight
    y = fo.freeze(layer, precision="int8")(np.ones((16, 4095), np.float32))
    np.testing.assert_allclose(y, 4095 * weight, 0.005)


@pytest.mark.parametrize("shape", [(50, 64), (2, 64, 5, 5)])
def test_an_input_channel_on_a_scale_of_its_own(form, any_size, rng, shape):
    layer, x = fo.Conv2d(64, 64, 1) if shape[2:] else fo.FC(64, 128), rng.normal(size=shape).astype(np.float32)
    x[:, 7] = 5000 + 1000 * x[:, 7]
    layer.weight.data[:, 7] /= 5000
    predict = fo.freeze(layer, precision="int8")
    for each in predict, pickle.loads(pickle.dumps(predict)):
        assert np.linalg.norm(each(x) - layer(x)) < 0.05 * np.linalg.norm(layer(x))
