"""Our model file with int8 weights."""

import copy
import os
import pickle
import tracemalloc

import narrow_cases
import narrow_forms
import numpy as np
import pytest
from helpers import assert_close, kernels_of
from stored_models import joined, split

import fastops as fo
from fastops._plan import int8_filter


class Mixed(fo.Module):
    """A table, a filter, a matrix that is read in three parts and one whose inputs are balanced."""

    def __init__(self):
        super().__init__()
        self.words, self.conv = fo.Embedding(300, 100), fo.Conv1d(100, 128, 3, padding=1)
        self.attend = fo.MultiheadAttention(128, 2, batch_first=True)
        self.fc, self.last = fo.FC(128, 200, in_num_col_dims=-1), fo.FC(200, 2, in_num_col_dims=-1)
        self.fc.weight.data[:, 5] /= 100

    def forward(self, ids):
        x = self.conv(self.words(ids).swapaxes(1, 2)).swapaxes(1, 2)
        return self.last(self.fc(self.attend(x, x + 1, x * 2, need_weights=False)[0]))


IDS = np.arange(14).reshape(2, 7) * 23


@pytest.fixture
def predict(tmp_path, monkeypatch, use_form):
    monkeypatch.setattr(int8_filter, "SMALLEST_TABLE", 1000)
    use_form("avx512_vnni")
    fo.export(tmp_path / "floats", model := Mixed(), IDS)
    fo.export(tmp_path / "int8", predict := fo.freeze(model, precision="int8"), IDS)
    return predict


def test_it_is_a_quarter_and_gives_the_same_bits_without_rounding(predict, tmp_path, monkeypatch):
    assert os.path.getsize(tmp_path / "int8") < 0.3 * os.path.getsize(tmp_path / "floats")
    assert [split((tmp_path / name).read_bytes())[1]["version"] for name in ("floats", "int8")] == [1, 2]
    expected = predict(IDS[:1])
    monkeypatch.delattr(int8_filter, "_quantise")
    served = fo.freeze(fo.load_model(tmp_path / "int8"))
    np.testing.assert_array_equal(served(IDS[:1]), expected)
    assert served.pipeline == predict.pipeline and "take_rows" in kernels_of(served.pipeline)


def test_serving_it_never_makes_the_floats(tmp_path, use_form):
    use_form("avx512_vnni")
    fo.export(tmp_path / "int8", fo.freeze(fo.FC(1500, 1500), precision="int8"), x := np.ones((1, 1500), np.float32))
    tracemalloc.start()
    fo.freeze(fo.load_model(tmp_path / "int8"))(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 1500**2


@pytest.mark.parametrize("name", [*narrow_forms.INT8, None])
def test_it_opens_on_any_cpu(predict, tmp_path, use_form, name):
    expected = predict(IDS)
    use_form(name) if name else fo.set_isa("generic")
    np.testing.assert_allclose(
        fo.freeze(fo.load_model(tmp_path / "int8"))(IDS), expected, 0, 0.02 * abs(expected).max()
    )


@pytest.mark.parametrize("handed", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_loaded_it_has_the_floats_that_its_integers_stand_for(predict, tmp_path, handed):
    model, exact = handed(fo.load_model(tmp_path / "int8")), fo.load_model(tmp_path / "floats")
    assert 0 < np.linalg.norm(model(IDS) - exact(IDS)) < 0.03 * np.linalg.norm(exact(IDS))
    for key, weight in exact.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[key], weight, 0, 0.02 * abs(weight).max())
    np.testing.assert_array_equal(fo.freeze(model)(IDS), predict(IDS))
    assert_close(fo.freeze(model, precision="float32")(IDS), model(IDS))
    fo.export(tmp_path / "again", model, IDS)
    np.testing.assert_array_equal(fo.freeze(fo.load_model(tmp_path / "again"))(IDS), predict(IDS))


@pytest.mark.parametrize(
    "edit",
    [
        lambda entry: entry.update(int8=3),
        lambda entry: entry.update(shape=[2**40, 2**20]),
        lambda entry: entry.update(role="buffer"),
        lambda entry: entry["int8"][0].update(offset=1),
        lambda entry: entry["int8"][0].update(strides=[0, 1, 1]),
        lambda entry: entry["int8"][0].update(strides=[0, -1, 100]),
        lambda entry: entry["int8"][0].update(shape=[1, 300, 100]),
        lambda entry: entry["int8"][0].update(balanced=True),
        lambda entry: entry["int8"].append(entry["int8"][0]),
        lambda entry: entry["int8"].clear(),
    ],
)
def test_damage_is_named(predict, tmp_path, edit):
    header, graph, tensors = split((tmp_path / "int8").read_bytes())
    edit(next(each for each in graph["tensors"] if each["keys"] == ["words.weight"]))
    (tmp_path / "damaged").write_bytes(joined(header, graph, tensors))
    with pytest.raises(ValueError, match="the file is damaged"):
        fo.load_model(tmp_path / "damaged")


@pytest.mark.parametrize("name", narrow_forms.INT8)
@pytest.mark.parametrize("width", [16, 21, 100])
def test_rows_of_a_table_are_those_of_the_reference(use_form, monkeypatch, rng, name, width):
    use_form(name)
    narrow_cases.check_table(monkeypatch, rng, width)
