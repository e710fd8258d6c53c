"""A damaged file, or one that changes while it is read or written, raises and changes nothing."""

import json
import os
import threading

import numpy as np
import pytest
from helpers import assert_same_state, needs, train

import fastops as fo
from fastops._core import native
from fastops._disk.tensor_file import StoredTensor
from fastops._support import system


def filled(value, width=300):
    model = fo.Sequential(*(fo.FC(width, width) for _ in range(3)))
    for parameter in model.parameters():
        parameter.data[...] = value
    return model


def values_in(model):
    return set(np.unique(np.concatenate([p.data.ravel() for p in model.parameters()])))


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def test_the_checksum_is_crc32c(isa, rng):
    assert native.checksum(np.frombuffer(b"123456789", np.uint8)) == 0xE3069283
    data = rng.integers(0, 256, 40_000, np.uint8)
    for start, stop in (0, 0), (1, 8), (3, 1000), (5, 12_293), (0, 40_000):
        assert native.checksum(data[start:stop]) == crc32c(data[start:stop].tobytes())
    assert native.checksum(data[777:], native.checksum(data[:777])) == native.checksum(data)


@pytest.mark.parametrize("threads", [1, 2, 3, 11])
def test_threads_share_a_read(tmp_path, rng, threads):
    fo.set_num_threads(threads)
    (data := rng.integers(0, 256, 5_000_003, np.uint8)).tofile(tmp_path / "bytes")
    with open(tmp_path / "bytes", "rb") as file:
        for target in None, np.zeros(len(data) - 5, np.uint8):
            total = native.read(system.handle_of(file), 5, len(data) - 5, target, native.checksum(data[:5]))
            assert total == native.checksum(data)
        assert np.array_equal(target, data[5:])
        with pytest.raises(EOFError):
            native.read(system.handle_of(file), 6, len(data) - 5, target, None)
    with open(tmp_path / "bytes", "ab") as file, pytest.raises(OSError, match="Bad file descriptor"):
        native.read(system.handle_of(file), 0, len(data), None, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("place", [slice(-8000, None), slice(-500_000, -499_999)], ids=["tail", "one byte"])
def test_zeroed_bytes(tmp_path, dtype, place):
    path, target = tmp_path / "model", filled(2)
    target.dtype = dtype
    for write in lambda: fo.save(path, filled(0.1)), lambda: fo.export(path, filled(0.1), np.ones((1, 300))):
        write()
        content = np.fromfile(path, np.uint8)
        content[place] = 0
        content.tofile(path)
        with pytest.raises(ValueError, match="does not match its checksum"):
            fo.load(path, target)
        assert values_in(target) == {2}
    with pytest.raises(ValueError, match="does not match its checksum"):
        fo.load_model(path)


@pytest.mark.parametrize("old, new", [(b"0.125", b"0.625"), (b"77", b"71")], ids=["lr", "extra"])
def test_a_changed_digit_in_the_metadata(tmp_path, old, new):
    model = fo.FC(2, 2)
    train(model, optimizer := fo.Adam(model.parameters(), 0.125), [(np.ones((1, 2)), [0])])
    fo.save(tmp_path / "model", model, optimizer, extra={"epoch": 77})
    content = (tmp_path / "model").read_bytes()
    (tmp_path / "model").write_bytes(content.replace(b": " + old, b": " + new, 1))
    with pytest.raises(ValueError, match="damaged"):
        fo.load(tmp_path / "model", model, optimizer)
    assert optimizer.lr == 0.125


def test_other_readers_see_format_1_and_may_edit_it(tmp_path):
    needs("safetensors")
    from safetensors import safe_open
    from safetensors.numpy import load_file, save_file

    fo.save(tmp_path / "model", model := filled(1, 4))
    tensors = load_file(tmp_path / "model")
    with safe_open(tmp_path / "model", "np") as file:
        checksums = json.loads(file.metadata()["fastops_crc32c"])
        assert file.metadata()["fastops_format_version"] == "1"
    assert checksums == {key: crc32c(array.tobytes()) for key, array in tensors.items()}
    save_file({key: 3 * array for key, array in tensors.items()}, tmp_path / "edited")
    fo.load(tmp_path / "edited", model)
    assert values_in(model) == {3}


@pytest.mark.parametrize("reads_before", range(1, 8))
def test_a_writer_that_already_has_the_file_open(tmp_path, monkeypatch, reads_before):
    """It overwrites the file after so many reads, and hides that by restoring its time."""
    path, target, reads, read = tmp_path / "model", filled(2), [], native.read
    fo.save(path, filled(3))
    newer = path.read_bytes()
    fo.save(path, filled(1))
    status = path.stat()

    def overwriting(*args):
        reads.append(args)
        if len(reads) == reads_before + 1:
            writer.seek(-600_000, os.SEEK_END), writer.write(newer[-600_000:]), writer.flush()
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return read(*args)

    monkeypatch.setattr(native, "read", overwriting)
    with open(path, "r+b") as writer:
        try:
            fo.load(path, target)
        except ValueError:
            assert values_in(target) == {2}
        else:
            assert values_in(target) == {1} and reads_before >= len(reads)


def test_a_writer_that_comes_while_the_model_is_being_filled(tmp_path, monkeypatch):
    path, target, read_into = tmp_path / "model", filled(2), StoredTensor.read_into
    fo.save(path, filled(3))
    writer = threading.Thread(target=path.write_bytes, args=[path.read_bytes()])
    fo.save(path, filled(1))

    def slowly(self, array):
        if writer.ident is None:
            writer.start()
            writer.join(0.2)
        read_into(self, array)

    monkeypatch.setattr(StoredTensor, "read_into", slowly)
    try:
        fo.load(path, target)
    except ValueError:  # the system gives no lease
        assert values_in(target) == {2}
    else:
        assert values_in(target) == {1}
    writer.join()
    fo.load(path, target)
    assert values_in(target) == {3}


def test_weights_that_change_while_they_are_saved_leave_the_old_file(tmp_path, monkeypatch):
    model, checksum = filled(1), native.checksum
    fo.save(tmp_path / "model", model)
    before = model.state_dict()

    def training(*args):
        model[0].weight.data[0, 0] += 1
        return checksum(*args)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="changed while it was being saved"):
        patch.setattr(native, "checksum", training)
        fo.save(tmp_path / "model", model)
    fo.load(tmp_path / "model", model)
    assert_same_state(model.state_dict(), before)
    assert os.listdir(tmp_path) == ["model"]
