import json
import os
import pickle
import signal
import socket
import stat
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import SANITIZED, Several, assert_same_state, batches, on_linux, on_posix, run_python, small_cnn, train
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fastops as fo
from fastops._disk import tensor_file
from fastops._support import system


def optimizers(model):
    return [fo.AdamW(model[:3].parameters(), 0.01), fo.SGD(model[3:].parameters(), 0.01, 0.9)]


@pytest.fixture
def trained():
    model = small_cnn()
    members = optimizers(model)
    train(model, Several(members), batches(2))
    return model, members


DOTTED = pytest.param("mödel 模型 %s.", marks=pytest.mark.skipif(os.name == "nt", reason="Windows drops a last dot"))
NOT_TEXT = pytest.param("\udcff", marks=pytest.mark.skipif(sys.platform != "linux", reason="names must be text there"))


@pytest.mark.parametrize("name", ["model.safetensors", "mödel 模型 %s", DOTTED, "x" * 255, "model.json", NOT_TEXT])
def test_a_resumed_run_gives_the_same_bits(tmp_path, trained, name):
    model, members = trained
    members[0].lr, extra = 0.003, {"epoch": 2, "note": "naïve \ud800", "more": [None, 1.5, True]}
    fo.save(tmp_path / name, model, members, extra=extra)
    losses = train(model, Several(members), batches(3, seed=2))
    fo.seed(99)
    resumed = small_cnn()
    fresh = optimizers(resumed)
    assert fo.load(str(tmp_path / name), resumed, fresh) == extra
    assert train(resumed, Several(fresh), batches(3, seed=2)) == losses
    assert_same_state(resumed.state_dict(), model.state_dict())
    assert os.listdir(tmp_path) == [name]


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
    (with_header({"w": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}}), "damaged.*'w'"),
    (with_header({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}), "damaged.*'w' has 8 bytes"),
    (with_header({"w": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}}), "damaged.*'w' starts"),
    (with_header({key: {"dtype": "F64", "shape": [], "data_offsets": [0, 8]} for key in "vw"}), "damaged.*'w' starts"),
    (with_header({"w": [1]}), "damaged.*'w'"),
    (with_header({"__metadata__": {"fastops_extra": 1}}), "damaged.*metadata"),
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
    with pytest.raises(FileNotFoundError, match=r"nowhere(/|\\\\)m"):
        fo.save(tmp_path / "nowhere/m", model)
    assert os.listdir(tmp_path) == ["m"]


@on_posix
@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_save_leaves_the_earlier_file(tmp_path, killed):
    """A limit on file size fails the write as a full disk does or, with its signal's default, kills mid-write."""
    fo.save(tmp_path / "m", fo.FC(2, 2))
    before = (tmp_path / "m").read_bytes()
    code = f"""
        import resource, signal, fastops as fo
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


@on_posix
def test_saving_keeps_links_and_permissions(tmp_path):
    fo.save(tmp_path / "m", fo.FC(2, 2))
    (tmp_path / "m").chmod(0o640)
    (tmp_path / "link").symlink_to("m")
    fo.save(tmp_path / "link", fo.FC(2, 2), extra=1)
    assert fo.load(tmp_path / "m", fo.FC(2, 2)) == 1 and (tmp_path / "m").stat().st_mode & 0o777 == 0o640


def test_every_dtype_of_a_buffer_is_stored_as_safetensors_reads_it(tmp_path):
    def make(values):
        layer = fo.Layer()
        for code in *tensor_file.DTYPES.values(), ">f4":
            layer.register_buffer(f"名 {code}", np.array(values).astype(code))
        layer.register_buffer("empty", np.zeros((3, 0)))
        return layer

    layer, other = make([[0, 1, 100]]), make([[7, 7, 7]])
    fo.save(tmp_path / "m", layer)
    fo.load(tmp_path / "m", other)
    assert_same_state(other.state_dict(), layer.state_dict())
    assert {key: a.tolist() for key, a in load_file(tmp_path / "m").items()} == {
        key: a.tolist() for key, a in layer.state_dict().items()
    }


def test_a_mutated_header_loads_or_raises(tmp_path, rng):
    model = fo.Sequential(fo.FC(2, 2), fo.Dropout())
    optimizer = fo.Adam(model.parameters())
    train(model, optimizer, [(np.ones((1, 2)), [0])])
    fo.save(tmp_path / "m", model, optimizer)
    whole, refused = (tmp_path / "m").read_bytes(), 0
    for _ in range(1500):
        content = bytearray(whole)
        content[rng.integers(8 + int.from_bytes(whole[:8], "little"))] = rng.choice(list(b'0129-."[]{},:ae\xff'))
        (tmp_path / "m").write_bytes(content)
        before = pickle.dumps((model, optimizer))
        try:
            fo.load(tmp_path / "m", model, optimizer)
        except ValueError:
            refused += 1
            assert pickle.dumps((model, optimizer)) == before
    assert refused > 1000


def test_a_file_that_shrinks_after_its_header_was_read_changes_nothing(tmp_path):
    fo.save(tmp_path / "m", fo.FC(300, 300))
    model = fo.FC(300, 300)
    before = model.state_dict()
    with pytest.raises(ValueError, match="truncated while"):
        fo.load(tmp_path / "m", model, rename=lambda key: os.truncate(tmp_path / "m", 300_000) or key)
    assert_same_state(model.state_dict(), before)


@on_linux
@pytest.mark.skipif(SANITIZED, reason="AddressSanitizer reserves terabytes of address space")
def test_saving_and_loading_hold_no_copy_of_the_file():
    run_python("""
        import resource, numpy as np, pytest, fastops as fo
        model = fo.FC(5000, 2000)  # 40 MB, and twice that in Adam
        optimizer, model.weight.grad = fo.Adam(model.parameters()), model.weight.data
        optimizer.step()
        corner, fresh = model.weight.data[-1, -1], fo.Adam(model.parameters())

        def spare(megabytes):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.RLIM_INFINITY))

        spare(8)
        fo.save("m", model, optimizer)
        model.weight.data[...] = 0
        with pytest.raises(MemoryError):
            fo.load("m", model, fresh)  # its moments do not exist yet
        assert model.weight.data[-1, -1] == 0 and not fresh.state_dict()["state"]
        fo.load("m", model, optimizer)
        assert model.weight.data[-1, -1] == corner
        spare(88)
        fo.load("m", model, fresh)
    """)


@on_posix
def test_a_fifo_is_written_to_and_stays(tmp_path, monkeypatch):
    model, path = fo.FC(300, 300), tmp_path / "pipe"
    os.mkfifo(path)
    fo.save(tmp_path / "m", model)
    with ThreadPoolExecutor(1) as pool:
        content = pool.submit(path.read_bytes)
        fo.save(path, model)
    assert content.result() == (tmp_path / "m").read_bytes()
    monkeypatch.setattr(system, "PATIENCE", 0)
    with pytest.raises(OSError, match="Nothing reads"):
        fo.save(path, model)
    with pytest.raises(ValueError, match="not a regular file"):
        fo.load(path, model)
    assert path.is_fifo() and sorted(os.listdir(tmp_path)) == ["m", "pipe"]


@on_posix
def test_a_device_is_written_to_and_stays(tmp_path):
    """A terminal of the test's own, since a fault here would replace the device."""
    reader, device = os.openpty()
    try:
        (tmp_path / "link").symlink_to(os.ttyname(device))
        fo.save(tmp_path / "link", fo.FC(1, 1))
        assert os.read(reader, 4096) and stat.S_ISCHR((tmp_path / "link").stat().st_mode)
    finally:
        os.close(reader), os.close(device)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError):
        fo.save(tmp_path, fo.FC(1, 1))


@on_posix
def test_a_socket_is_refused_and_stays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        with pytest.raises(OSError, match="Not a regular file"):
            fo.save("socket", fo.FC(1, 1))
    assert (tmp_path / "socket").is_socket()


def test_an_extra_beyond_the_header_limit(tmp_path, monkeypatch):
    model, extra = fo.FC(1, 1), "x" * 10**8
    fo.save(tmp_path / "m", model, extra=1)
    with pytest.raises(ValueError, match="extra is too large.*100,000,000"):
        fo.save(tmp_path / "m", model, extra=extra)
    assert fo.load(tmp_path / "m", model) == 1 and os.listdir(tmp_path) == ["m"]
    monkeypatch.setattr(tensor_file, "LARGEST_HEADER", 2 * 10**8)  # as commit 38f40c7 wrote with an old safetensors
    fo.save(tmp_path / "m", model, extra=extra)
    monkeypatch.undo()
    assert fo.load(tmp_path / "m", model) == extra
