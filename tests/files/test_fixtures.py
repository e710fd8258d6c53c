"""What users stored with a release opens whole. Never write these files anew.

Pickles name private classes and attributes, so renaming one needs a migration. tools/write_fixtures.py wrote
each folder with the commit that it is named for.
"""

import pickle

import numpy as np
import pytest
from helpers import ROOT, Several, assert_close, assert_same_state, needs, train
from stored_layers import Tagger, Trainer

import fastops as fo
from fastops._core import native
from fastops._plan import forms

FIXTURES = ROOT / "tests/fixtures"
RELEASES = [FIXTURES / "38f40c7", FIXTURES / "85bf80b"]
releases = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def pickles_in(release, name):
    path = release / f"{name}.pickle"
    return pickle.loads(path.read_bytes()) if path.exists() else {}


def cases(name, with_release=False):
    found = {f"{each.name} {key}": (each, case) for each in RELEASES for key, case in pickles_in(each, name).items()}
    values = [pair if with_release else pair[1] for pair in found.values()]
    return pytest.mark.parametrize("release, pickled" if with_release else "pickled", values, ids=found)


def assert_alike(actual, expected):
    """Another instruction set rounds differently, and some of the models mix float32 into float64."""
    assert (actual is None) == (expected is None)
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif expected is not None:
        assert np.asarray(actual).dtype == np.asarray(expected).dtype
        assert_close(actual, expected, np.float32, scale=1)


@cases("layers")
def test_layers(pickled):
    case = pickle.loads(pickled)
    layer = case["layer"]
    assert repr(layer) == case["text"]
    assert_same_state(layer.state_dict(), case["state"])
    for parameter, grad in zip(layer.parameters(), case["stored_grads"], strict=True):
        np.testing.assert_array_equal(parameter.grad, grad)
    assert_alike(layer(*map(np.copy, case["inputs"])), case["y"])
    assert_alike(layer.backward(case["dy"]), case["dx"])
    for parameter, grad in zip(layer.parameters(), case["grads"], strict=True):
        assert_alike(parameter.grad, grad)
    for key, array in layer.state_dict().items():
        assert_alike(array, case["next_state"][key])


def test_every_layer_of_a_release_has_a_pickle():
    assert [len(set(pickles_in(each, "layers")) & set(fo.__all__)) for each in RELEASES] == [22, 41]


@cases("optimizers")
@pytest.mark.parametrize("through_state_dict", [False, True])
def test_optimizers_go_on(pickled, through_state_dict):
    case = pickle.loads(pickled)
    model, optimizer = case["model"], case["optimizer"]
    if through_state_dict:
        optimizer = type(optimizer)(model.parameters(), lr=9)
        optimizer.load_state_dict(case["state"])
    assert_close(train(model, optimizer, [(case["x"], case["labels"])] * 3), case["losses"], slack=1e3)


@cases("predictors")
def test_predictors(pickled):
    case = pickle.loads(pickled)
    (y, maps), (expected_y, expected_maps) = case["predict"](case["x"], taps=case["taps"]), case["result"]
    assert_alike(y, expected_y)
    for key in case["taps"]:
        assert_alike(maps[key], expected_maps[key])


@releases
def test_a_parameter_and_a_pipeline(release):
    stored = pickle.loads((release / "others.pickle").read_bytes())
    parameter, values = stored["parameter"], stored["values"]
    assert np.array_equal(parameter.data, values) and np.array_equal(parameter.grad, 2 * values)
    assert not parameter.requires_grad and repr(stored["pipeline"]) == stored["text"]


@releases
def test_a_checkpoint_from_an_interrupted_first_step(release):
    """It may hold only one of the first parameter's two moments."""
    case = pickle.loads(pickles_in(release, "optimizers")["interrupted"])
    model = fo.Sequential(fo.FC(4, 2), dtype=np.float64)
    optimizer = fo.Adam(model.parameters())
    fo.load(release / "interrupted.safetensors", model, optimizer)
    assert_close(train(model, optimizer, [(case["x"], case["labels"])] * 3), case["losses"], slack=1e3)


@cases("narrow")
def test_predictors_of_a_lower_precision(isa, tmp_path, pickled):
    case = pickle.loads(pickled)
    fo.export(tmp_path / "model", case["predict"], case["x"])
    for run in case["predict"], fo.load_model(tmp_path / "model"):
        assert np.linalg.norm(run(case["x"]) - case["exact"]) < 0.02 * np.linalg.norm(case["exact"])


@cases("modules", with_release=True)
def test_a_module_with_its_step_and_its_files(release, pickled):
    needs("onnx")
    case, model = pickle.loads(pickled), Tagger()
    resumed = Trainer(model, fo.AdamW(model.parameters()))
    assert fo.load(release / "checkpoint.safetensors", model, resumed.optimizer) == {"epoch": 1}
    for run in *case["served"], *(fo.load_model(release / name) for name in ("model.safetensors", "model.onnx")):
        assert_alike(run(case["ids"]), case["y"])
    for trainer in case["trainer"], resumed:
        assert_close([trainer.step(case["ids"], case["labels"]) for _ in range(3)], case["losses"], np.float32, 100)


@cases("text", with_release=True)
def test_text_models(release, pickled):
    needs("tokenizers")
    from fastops import text

    case = pickle.loads(pickled)
    folder = release / ("RobertaForSequenceClassification" if case["model"].labels else "BertModel")
    for predict in *case["predictors"], text.freeze(case["model"]), text.freeze(folder):
        assert predict.max_length == 40
        assert_close(predict(case["texts"]), case["results"][0], slack=10)


@cases("estimators")
@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_estimators(pickled):
    needs("sklearn")
    case = pickle.loads(pickled)
    estimator, expected = case["estimator"], case["predictions"]
    (assert_alike if expected.dtype.kind == "f" else np.testing.assert_equal)(estimator.predict(case["x"]), expected)
    if case["later_coefs"]:
        assert_alike(tuple(estimator.partial_fit(case["x"], case["y"]).coefs_), tuple(case["later_coefs"]))


def test_a_checkpoint_of_format_1():
    model = fo.Sequential(
        fo.Conv2d(1, 2, 2), fo.BatchNorm(2), fo.Flatten(), fo.Dropout(), fo.FC(8, 2), dtype=np.float64
    )
    members = [fo.Adam(model[:2].parameters()), fo.SGD(model[2:].parameters(), 1)]
    extra = fo.load(FIXTURES / "version_1.safetensors", model, members)
    x = np.arange(36).reshape(4, 1, 3, 3) % 7
    assert (members[0].lr, members[1].momentum, model[1].num_batches_tracked) == (0.02, 0.9, 3)
    assert_close(fo.freeze(model)(x), extra["logits"])
    assert_close(train(model, Several(members), [(x, [0, 1, 1, 0])] * 3), extra["next_losses"], slack=1e4)


def test_a_model_file_of_graph_version_1():
    """It is `stored_models.Everything`, and with the next three holds every operation."""
    model, expected = fo.load_model(FIXTURES / "graph_1.safetensors"), np.load(FIXTURES / "graph_1.npz")
    for actual, wanted in zip(model(expected["x"], expected["ids"]), ("terms", "flat", "loss", "flags"), strict=True):
        assert_alike(actual * 1, expected[wanted] * 1)
    assert len(model.parameters()) == 23 and not model.state_dict()["keep"][1] and "images.3" in model.value_names


def test_a_model_file_with_attention():
    """It is `stored_models.Attending`."""
    expected = np.load(FIXTURES / "graph_1_attention.npz")
    assert_alike(
        fo.load_model(FIXTURES / "graph_1_attention.safetensors")(expected["x"], expected["offsets"]), expected["y"]
    )


def test_a_model_file_with_loops_and_solvers():
    """It is `stored_models.Solving`. The expected values are NumPy's."""
    expected = np.load(FIXTURES / "graph_1_solving.npz")
    terms, parts = fo.load_model(FIXTURES / "graph_1_solving.safetensors")(expected["x"], expected["ids"])
    assert_close(terms, expected["terms"], slack=1e3)
    np.testing.assert_allclose(parts, expected["parts"], 1e-6, 1e-9)


def test_a_model_file_of_graph_version_2(isa):
    """It is `stored_models.Deployed` in int8. The expected values are NumPy's, and those of the floats."""
    model, expected = fo.load_model(FIXTURES / "graph_2.safetensors"), np.load(FIXTURES / "graph_2.npz")
    for run in model, fo.freeze(model):
        attended, rows = run(expected["x"], expected["ids"])
        assert_close(attended, expected["attended"], slack=5)
        assert 0 < np.linalg.norm(rows - expected["rows"]) < 0.02 * np.linalg.norm(expected["rows"])


def test_pickles_of_loaded_models():
    *models, x, y = pickle.loads((FIXTURES / "loaded_models.pickle").read_bytes())
    assert len(models) == 4  # from both kinds of file, and their predictors
    for model in models:
        assert_alike(model(x), y)


def test_a_pickle_of_an_int8_predictor(isa):
    """It holds integers as AVX-512 packs them. Where there is no form, they become floats, and x is not rounded."""
    predict, x, y = pickle.loads((FIXTURES / "int8_predictor.pickle").read_bytes())
    assert_close(predict(x), y, slack=1 if forms.INT8_WORD in forms.chosen(native.current_isa()) else 2000)


def test_a_model_with_its_optimizer_and_predictor():
    model, optimizer, predict, x, logits, losses = pickle.loads((FIXTURES / "version_0_1.pickle").read_bytes())
    assert_close(predict(x), logits, slack=1e3)
    assert_close(train(model, optimizer, [(x, [0, 1])] * 2), losses, slack=1e4)
