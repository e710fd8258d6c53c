import json
import os
import pickle
import signal
import zipfile

import numpy as np
import pytest
from helpers import ROOT, assert_close, assert_same_state, batches, run_python, small_cnn, train
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fastops as fo


def optimizers(model):
    return [fo.AdamW(model[:3].parameters(), 0.01), fo.SGD(model[3:].parameters(), 0.01, 0.9)]


class Both:
    def __init__(self, members):
        self.step = lambda: [member.step() for member in members]


@pytest.fixture
def trained():
    model = small_cnn()
    members = optimizers(model)
    train(model, Both(members), batches(2))
    return model, members


@pytest.mark.parametrize("name", ["model.safetensors", "mödel 模型 %s.", "x" * 255, os.fsdecode(b"\xff")])
def test_a_resumed_run_gives_the_same_bits(tmp_path, trained, name):
    model, members = trained
    members[0].lr, extra = 0.003, {"epoch": 2, "note": "naïve \ud800", "more": [None, 1.5, True]}
    fo.save(tmp_path / name, model, members, extra=extra)
    losses = train(model, Both(members), batches(3, seed=2))
    fo.seed(99)
    resumed = small_cnn()
    fresh = optimizers(resumed)
    assert fo.load(str(tmp_path / name), resumed, fresh) == extra
    assert train(resumed, Both(fresh), batches(3, seed=2)) == losses
    assert_same_state(resumed.state_dict(), model.state_dict())
    assert os.listdir(tmp_path) == [name]


def test_the_version_1_fixture_opens():
    """Never write this file anew: it stands for what users have stored."""
    model = fo.Sequential(
        fo.Conv2d(1, 2, 2), fo.BatchNorm(2), fo.Flatten(), fo.Dropout(), fo.FC(8, 2), dtype=np.float64
    )
    members = [fo.Adam(model[:2].parameters()), fo.SGD(model[2:].parameters(), 1)]
    extra = fo.load(ROOT / "tests/fixtures/version_1.safetensors", model, members)
    x = np.arange(36).reshape(4, 1, 3, 3) % 7
    assert (members[0].lr, members[1].momentum, model[1].num_batches_tracked) == (0.02, 0.9, 3)
    assert_close(fo.freeze(model)(x), extra["logits"])
    assert_close(train(model, Both(members), [(x, [0, 1, 1, 0])] * 3), extra["next_losses"], slack=1e4)


def test_a_pickle_from_version_0_1_opens():
    """Pickles name private classes and attributes, so renaming one needs a migration in `__setstate__`."""
    model, optimizer, predict, x, logits, losses = pickle.loads(
        (ROOT / "tests/fixtures/version_0_1.pickle").read_bytes()
    )
    assert_close(predict(x), logits, slack=1e3)
    assert_close(train(model, optimizer, [(x, [0, 1])] * 2), losses, slack=1e4)


def test_a_file_without_an_optimizer_holds_just_the_state_dict(tmp_path, trained):
    fo.save(tmp_path / "m", trained[0], extra={"loss": np.float32(0.5)})
    assert_same_state(dict(sorted(load_file(tmp_path / "m").items())), dict(sorted(trained[0].state_dict().items())))
    assert fo.load(tmp_path / "m", small_cnn()) == {"loss": 0.5}
    with pytest.raises(ValueError, match="no optimizer state"):
        fo.load(tmp_path / "m", *trained)


def test_rename_and_strict(tmp_path):
    old, new = (
        fo.Sequential({"a": fo.FC(2, 3), "head": fo.FC(3, 4)}),
        fo.Sequential({"b": fo.FC(2, 3), "head": fo.FC(3, 9)}),
    )
    fo.save(tmp_path / "m", old)

    def rename(key):
        return None if key.startswith("head") else key.replace("a.", "b.")

    with pytest.raises(ValueError, match="missing keys 'head.weight'"):
        fo.load(tmp_path / "m", new, rename=rename)
    with pytest.raises(ValueError, match="for both"):
        fo.load(tmp_path / "m", new, rename=lambda key: "b.bias")
    with pytest.warns(UserWarning, match="lacks 'head.weight', 'head.bias'"):
        assert fo.load(tmp_path / "m", new, strict=False, rename=rename) is None
    assert_same_state(new["b"].state_dict(), old["a"].state_dict())


def edited(change):
    def damage(path):
        with safe_open(path, "np") as file:
            metadata = file.metadata()
        tensors = load_file(path)
        change(tensors, metadata)
        save_file(tensors, path, metadata)

    return damage


def with_header(header):
    text = json.dumps(header).encode()
    return lambda path: path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", pickle.dumps({}))


MOMENT = ".optimizer.1.head.4.bias.momentum_buffer"
DAMAGE = [
    (lambda path: path.write_bytes(b""), "empty"),
    *((lambda path, n=n: path.write_bytes(path.read_bytes()[:n]), "truncated") for n in (3, 8, 100, -1)),
    (lambda path: path.write_bytes(path.read_bytes() + b"more"), "damaged"),
    (lambda path: path.write_text("just some text, and no tensors"), "not a safetensors file"),
    (lambda path: path.write_bytes((2**62).to_bytes(8, "little") + b"{}"), "claims"),
    (with_header({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}), "damaged"),
    (with_header({"w": {"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]}}), "F8_E4M3"),
    (lambda path: path.write_bytes(pickle.dumps({"w": np.ones(3)})), "never unpickles.*convert_weights_from_paddle"),
    (zipped, "never unpickles.*safetensors.torch"),
    (edited(lambda _, metadata: metadata.update(fastops_format_version="2")), "newer format version 2"),
    (edited(lambda _, metadata: metadata.update(fastops_extra="{")), "not JSON"),
    (edited(lambda _, metadata: metadata.update(fastops_training='{"optimizers": 1}')), "damaged"),
    (edited(lambda tensors, _: tensors.pop("head.4.bias")), "missing keys 'head.4.bias'"),
    (edited(lambda tensors, _: tensors.update({"head.4.bias": np.ones(9)})), r"head.4.bias.*\(5,\).*\(9,\)"),
    (edited(lambda tensors, _: tensors.update({MOMENT: np.ones(9)})), r"momentum_buffer.*\(5,\).*\(9,\)"),
    (edited(lambda tensors, _: tensors.pop(".optimizer.0.stem.0.0.weight.exp_avg")), "incomplete"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE)
def test_a_bad_file_names_its_fault_and_changes_nothing(tmp_path, trained, damage, message):
    fo.save(tmp_path / "m", *trained)
    damage(tmp_path / "m")
    model = small_cnn()
    members = optimizers(model)
    before = pickle.dumps((model, members))
    with pytest.raises(ValueError, match=message):
        fo.load(tmp_path / "m", model, members)
    assert pickle.dumps((model, members)) == before


def test_mismatched_arguments(tmp_path, trained):
    model, members = trained
    fo.save(tmp_path / "m", model, members[0])
    with pytest.raises(ValueError, match="AdamW.*SGD"):
        fo.load(tmp_path / "m", model, members[1])
    with pytest.raises(ValueError, match="other parameters"):
        fo.load(tmp_path / "m", model, fo.AdamW(model.parameters()))
    with pytest.raises(ValueError, match="only the model's parameters"):
        fo.save(tmp_path / "other", small_cnn(), members)
    with pytest.raises(TypeError, match="extra must be a JSON value"):
        fo.save(tmp_path / "other", model, extra={"x": np.ones(2)})
    with pytest.raises(FileNotFoundError, match="nowhere/m"):
        fo.save(tmp_path / "nowhere/m", model)
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_save_leaves_the_earlier_file(tmp_path, killed):
    """A limit on file size fails the write as a full disk does or, with its signal's default, kills mid-write."""
    fo.save(tmp_path / "m", fo.FC(2, 2))
    before = (tmp_path / "m").read_bytes()
    code = f"""
        import resource, signal, fastops as fo, safetensors.numpy
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        fo.save({str(tmp_path / "m")!r}, fo.FC(100, 100))
    """
    result = run_python(code, check=False)
    assert (tmp_path / "m").read_bytes() == before
    if killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "OSError" in result.stderr and os.listdir(tmp_path) == ["m"]


def test_saving_keeps_links_and_permissions(tmp_path):
    fo.save(tmp_path / "m", fo.FC(2, 2))
    (tmp_path / "m").chmod(0o640)
    (tmp_path / "link").symlink_to("m")
    fo.save(tmp_path / "link", fo.FC(2, 2), extra=1)
    assert fo.load(tmp_path / "m", fo.FC(2, 2)) == 1 and (tmp_path / "m").stat().st_mode & 0o777 == 0o640
