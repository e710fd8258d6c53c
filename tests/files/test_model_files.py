"""What `export` takes and refuses, and what a loaded model can do."""

import copy
import pickle
import re

import numpy as np
import pytest
from helpers import ROOT, Formula, Scale, assert_close, assert_same_state, needs, randomise, run_python, small_cnn
from stored_models import Everything, export_everything, inputs_for_everything, split

import fastops as fo
import fastops.functional as F
from fastops import _ops
from fastops.files import graph_file, listing

X = np.random.default_rng(1).normal(size=(4, 3, 12, 12)).astype(np.float32)


@pytest.fixture(params=["safetensors", "onnx"])
def path(request, tmp_path):
    if request.param == "onnx":
        needs("onnx")
    return tmp_path / f"model.{request.param}"


@pytest.fixture
def pair(path, rng):
    """A model in eval mode, and what its file becomes."""
    model = randomise(small_cnn(), rng)
    fo.export(path, model, X[:1])
    return model.eval(), fo.load_model(path)


def through(path, model, *examples, **options):
    fo.export(path, model, *examples, **options)
    return fo.load_model(path)


def test_every_operation_gives_the_same_bits_at_other_sizes(tmp_path):
    model = export_everything(tmp_path / "model")
    loaded = fo.load_model(tmp_path / "model")
    for inputs in inputs_for_everything(), inputs_for_everything(5, 8, 1):
        for actual, expected in zip(loaded(*inputs), model(*inputs), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    assert_same_state(*(dict(sorted(each.state_dict().items())) for each in (loaded, model)))
    assert [(key, p.requires_grad) for key, p in loaded.named_parameters()] == [
        (key, p.requires_grad) for key, p in model.named_parameters()
    ]


def test_the_fixtures_and_the_docs_have_every_operation():
    graphs = [split(path.read_bytes())[1] for path in ROOT.glob("tests/fixtures/graph_*.safetensors")]
    assert _ops.find("no such operation") is None  # so all families have been imported
    names = {*graph_file.OPERATIONS, *graph_file.SIZE_OPERATIONS}
    names |= {*listing.LOOPS, listing.END_LOOP}
    assert names == {node["op"] for graph in graphs for node in graph["nodes"]}
    documented = " ".join(re.findall("`([^`\n]+)`", (ROOT / "docs/model-files.md").read_text(encoding="utf-8"))).split()
    assert names <= set(documented)


def test_export_stores_eval_behaviour_and_changes_nothing(path, rng):
    model = randomise(small_cnn(), rng)
    y, before = model(X), model.state_dict()
    loaded = through(path, model, X)
    assert model.training and model.backward(y).shape == X.shape
    assert_same_state(model.state_dict(), before)
    assert_close(loaded.train()(X), model.eval()(X))
    assert_close(through(path, fo.freeze(model), X)(X), model(X))


def test_it_loads_and_runs_without_the_models_code(pair, path, tmp_path):
    np.savez(tmp_path / "case.npz", x=X, y=pair[0](X))
    run_python(f"""
        import sys, numpy as np
        case, before = np.load({str(tmp_path / "case.npz")!r}), set(sys.modules)
        import fastops as fo
        assert np.allclose(fo.freeze(fo.load_model({str(path)!r}))(case["x"]), case["y"], atol=1e-4)
        assert {path.suffix == ".onnx"} or not {{"onnx", "logging", "numpy.random"}} & set(sys.modules) - before
    """)


def test_a_frozen_one_has_the_originals_pipeline(pair):
    kernels = []
    for model in pair:
        (predict := fo.freeze(model))(X)
        with fo.profile() as report:
            predict(X)
        kernels.append([(timing.primitive.kernel, timing.primitive.detail) for timing in report.timings])
    assert kernels[0] == kernels[1]


def test_load_reads_its_weights(tmp_path):
    model, fresh = export_everything(tmp_path / "model"), Everything()
    fo.load(tmp_path / "model", fresh)
    assert_same_state(fresh.state_dict(), model.state_dict())
    assert model.state_dict().keys() <= needs("safetensors.numpy").load_file(tmp_path / "model").keys()


def test_inputs_by_position_and_by_name(path):
    class Masked(fo.Module):
        def forward(self, x, mode, mask, scale):
            return {"kept": x * mask[:, None] * scale, "rows": mask.sum()} if mode == "mask" else x

    x, mask = np.arange(6.0).reshape(3, 2), np.array([True, False, True])
    loaded = through(path, Masked(), x[:2], "mask", mask[:2], 1.0)
    assert [port.name for port in loaded.inputs + loaded.outputs] == ["x", "mask", "scale", "kept", "rows"]
    for run in loaded, fo.freeze(loaded):
        for kept, rows in run(x, mask, 2.0), run(x.tolist(), scale=2, mask=mask):
            assert kept.tolist() == [[0, 2], [0, 0], [8, 10]] and rows == 2
        for args, kwargs in [((x,), {}), ((x, mask, 2.0, x), {}), ((x, mask), {"x": x}), ((x, mask), {"gain": 1.0})]:
            with pytest.raises(TypeError, match=r"takes the inputs \['x', 'mask', 'scale'\]"):
                run(*args, **kwargs)


def test_sizes_that_were_not_free_are_refused(path):
    model = fo.Conv2d(3, 2, 3)
    for dynamic, fine, refused in [(None, X[:1], X[..., :9]), ([(2, 3)], X[..., 1:, :9], X[:1]), ([()], X, X[:3])]:
        loaded = through(path, model, X, dynamic=dynamic)
        assert_close(loaded(fine), model(fine))
        for x in refused, X[0]:
            with pytest.raises(ValueError, match="input 'x': it must have shape"):
                loaded(x)


def test_sizes_that_only_the_example_made_equal_are_required(tmp_path):
    loaded = through(tmp_path / "model", Formula(lambda a, b: (a + b) / (a + b).shape[0]), np.ones(3), np.ones(3))
    assert loaded(np.ones(4), np.ones(4)).tolist() == [0.5] * 4
    with pytest.raises(ValueError, match="needs (1 to equal 4|4 to equal 1)"):
        loaded(np.ones(1), np.ones(4))


def test_integers_and_indices_are_checked(path):
    loaded = through(path, fo.Embedding(5, 2), np.zeros(3, int))
    with pytest.raises(TypeError, match="must hold integers"):
        loaded(np.zeros(3))
    with pytest.raises(IndexError, match="index 5 is out of range"):
        loaded([0, 5])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / len(x),
        lambda x: x / int(x.shape[0]),
        lambda x: x / float(x.size),
        lambda x: sum(x[i] for i in range(x.shape[0])),
        lambda x: sum(row for row in x),
        lambda x: x if x.shape[0] > 1 else -x,
        lambda x: x if x.shape == (4, 2) else -x,
        lambda x: x if x.shape[0] % 2 else -x,
        lambda x: x / max(x.shape[0], 1),
        lambda x: x + np.zeros(x.shape),
    ],
)
def test_python_cannot_follow_a_free_size(path, function):
    with pytest.raises(TypeError, match="free size <.*dynamic") as caught:
        fo.export(path, Formula(function), np.ones((4, 2)))
    assert any(entry.name == "<lambda>" and entry.path.name == "test_model_files.py" for entry in caught.traceback)
    assert not path.exists()
    assert_close(
        through(path, Formula(function), X[:, :2, 0, 0], dynamic=[()])(X[:, :2, 0, 0]), function(X[:, :2, 0, 0])
    )


@pytest.mark.parametrize(
    ("model", "examples", "dynamic", "error", "message"),
    [
        (fo.Sequential({"own": Scale(3)}), [X], None, TypeError, r"layer 'own' \(Scale\) is a NumPy layer"),
        (Scale(3), [X], None, TypeError, "Scale is a NumPy layer"),
        (Formula(lambda x: x + np.random.normal(size=3)), [np.ones(3)], None, TypeError, "random"),
        (Formula(lambda x: x.reshape(1, 5)), [np.ones((1, 4))], None, ValueError, r"cannot reshape \(1, 4\)"),
        (Formula(np.squeeze), [np.ones((1, 4))], None, TypeError, "name the axes"),
        (fo.ReLU(), [], None, TypeError, "takes 1 example"),
        (fo.ReLU(), [X], (0, 2), TypeError, "dynamic must list"),
        (fo.ReLU(), [X], [(0,), (1,)], ValueError, "an entry for each"),
        (fo.ReLU(), [X], [(4,)], ValueError, "dynamic: axis 4"),
        (np.tanh, [X], None, TypeError, "model must be a Layer"),
    ],
)
def test_a_refused_export_leaves_the_file(path, model, examples, dynamic, error, message):
    path.write_bytes(b"earlier")
    with pytest.raises(error, match=message):
        fo.export(path, model, *examples, dynamic=dynamic)
    assert path.read_bytes() == b"earlier"


def test_onnx_says_when_its_package_is_missing():
    run_python("""
        import sys, numpy as np, pytest, fastops as fo
        sys.modules["onnx"] = None
        with pytest.raises(ImportError, match="extra 'onnx'"):
            fo.export("model.onnx", fo.ReLU(), np.ones(2))
    """)


def test_the_kind_of_file_is_told_by_its_contents(pair, path, tmp_path):
    other = path.rename(tmp_path / ("renamed" if path.suffix == ".onnx" else "renamed.onnx"))
    assert_close(fo.load_model(other)(X), pair[0](X))


def test_gradients_are_the_originals(pair):
    dy = np.cos(np.arange(20.0)).reshape(4, 5)
    dx, grads = zip(*((model(X), model.backward(dy), dict(model.named_parameters()))[1:] for model in pair))
    assert_close(dx[1], dx[0])
    assert grads[0].keys() == grads[1].keys()
    for key in grads[0]:
        assert_close(grads[1][key].grad, grads[0][key].grad)


def test_it_is_fine_tuned_saved_and_exported_again(pair, tmp_path):
    (_, loaded), labels = pair, np.arange(4)
    statistics = {key: array for key, array in loaded.state_dict().items() if "running" in key}
    optimizer = fo.Adam(loaded.parameters(), 0.01)
    step = fo.train_step(lambda x, labels: F.cross_entropy(loaded(x), labels), optimizer)
    first, *_, last = [step(X, labels) for _ in range(30)]
    assert last < first / 5 and len(statistics) == 6
    assert_same_state({key: loaded.state_dict()[key] for key in statistics}, statistics)
    fo.save(tmp_path / "checkpoint", loaded, optimizer)
    assert_close(through(tmp_path / "tuned", loaded, X[:1])(X), y := loaded(X))
    step(X, labels), fo.load(tmp_path / "checkpoint", loaded, optimizer)
    assert np.array_equal(loaded(X), y)


def test_taps_keep_the_layers_keys_inside_other_models_too(pair):
    (model, loaded), keys = pair, ["stem", "block.0.1", "pool"]
    expected = model(X, taps=keys)[1]
    assert set(keys) <= set(loaded.value_names)
    with fo.eager():
        eager = loaded(X, taps=keys)[1]
    nested = fo.Sequential({"net": loaded, "end": fo.Tanh()})(X, taps=[f"net.{key}" for key in keys])[1]
    for found in loaded(X, taps=keys)[1], fo.freeze(loaded)(X, taps=keys)[1], eager, nested:
        for actual, wanted in zip(found.values(), expected.values(), strict=True):
            assert_close(actual, wanted)
    for each in pair:
        each(X, taps=["pool"])
    assert_close(*(each.backward(None, taps={"pool": expected["pool"]}) for each in pair))
    with pytest.raises(KeyError, match="no layer 'missing'"):
        loaded(X, taps=["missing"])


def test_it_teaches_by_fsp(pair):
    teacher, student = fo.freeze(pair[1]), small_cnn(dropout=0)

    def loss(x):
        (_, ours), (_, theirs) = (model(x, taps=["stem", "relu"]) for model in (student, teacher))
        return F.fsp_loss(list(ours.values()), list(theirs.values()))

    step = fo.train_step(loss, fo.Adam(student.parameters(), 0.02))
    first, *_, last = [step(X) for _ in range(40)]
    assert last < first / 2


def test_copies_and_pickles_stand_alone(pair):
    _, loaded = pair
    y, twins = loaded(X), [copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))]
    predict = pickle.loads(pickle.dumps(fo.freeze(loaded)))
    loaded.load_state_dict({key: array + 1 for key, array in loaded.state_dict().items()})
    assert not np.allclose(loaded(X), y)
    for twin in *twins, predict:
        assert_close(twin(X), y)


@pytest.mark.parametrize(("stored", "wanted"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_it_takes_another_dtype(path, rng, stored, wanted):
    cnn = randomise(small_cnn(), rng)
    model = Formula(lambda x, n: cnn(x) * (n > 0)[:, None] + F.mse_loss(x, 2 * x), stored, cnn=cnn.eval())
    loaded = through(path, model, X, np.arange(4))
    assert loaded.dtype == stored
    loaded.dtype = model.dtype = wanted
    assert loaded(X, np.arange(4)).dtype == wanted
    assert_close(loaded(X, np.arange(4)), model(X, np.arange(4)), np.float32)


def test_noise_is_new_in_every_run_and_follows_the_seed(tmp_path):
    loaded = through(tmp_path / "model", Formula(F.randn_like), np.ones(2))
    fo.seed(1)
    first, second = loaded(np.ones(9999)), loaded(np.ones(9999))
    fo.seed(1)
    assert np.array_equal(loaded(np.ones(9999)), first) and not np.array_equal(first, second)
    assert abs(first.std() - 1) < 0.05


def test_a_file_holds_no_path(tmp_path):
    export_everything(tmp_path / "model")
    assert b"stored_models" not in (tmp_path / "model").read_bytes()
