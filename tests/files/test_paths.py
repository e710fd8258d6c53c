"""Paths as users write them on each system, and files that other programs hold."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same_state, needs, on_windows, write_files

import fastops as fo
from fastops._disk import folder
from fastops._support import checks, system

ESCAPES = ["../m", "..\\m", "a/../../m", "a\\..\\..\\m", "a/..\\../m", "/m", "\\m", "C:\\m", "C:m", ".. /m"]


@pytest.mark.parametrize("name", ["m.safetensors", "m.onnx"])
def test_names_in_any_script_and_every_spelling_of_a_path(tmp_path, monkeypatch, name):
    needs("onnx")
    model, x, place = fo.FC(3, 2), np.ones((1, 3)), tmp_path / "Jos\xe9's \u6a21\u578b \U0001f600"
    place.mkdir()
    monkeypatch.chdir(tmp_path)
    relative = os.path.join(place.name, name)
    spellings = [place / name, (place / name).as_posix(), os.fsencode(place / name), relative]
    if os.name == "nt":
        spellings += [f"\\\\?\\{place / name}", place.drive + relative]
    for path in spellings:
        fo.export(path, model, x)
        assert np.array_equal(fo.load_model(path)(x), model(x))
        fo.save(path, model)
        fo.load(path, other := fo.FC(3, 2))
        assert_same_state(other.state_dict(), model.state_dict())
        assert os.listdir(place) == [name]


@pytest.mark.parametrize("name", ESCAPES)
def test_a_shard_cannot_leave_its_folder(tmp_path, name):
    fo.save(tmp_path / "m", model := fo.FC(2, 2))
    (tmp_path / "shards/a").mkdir(parents=True)
    index = {"weight_map": dict.fromkeys(model.state_dict(), name)}
    (tmp_path / "shards/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="must lie in the index's folder"):
        fo.load(tmp_path / "shards", model)


def test_the_names_that_stay_inside():
    assert all(map(checks.stays_inside, ["m", "a/m", "a\\m", "./m", "..m", "m..", "\u6a21\u578b"]))
    assert not any(map(checks.stays_inside, ["..", "\\\\server\\share\\m", "//server/share/m", "\\\\?\\C:\\m"]))


def test_a_save_outlasts_a_reader(tmp_path):
    fo.save(tmp_path / "m", model := fo.FC(2, 2), extra=1)
    with open(tmp_path / "m", "rb") as reader:
        threading.Timer(0.2, reader.close).start()
        fo.save(tmp_path / "m", model, extra=2)
    assert fo.load(tmp_path / "m", model) == 2 and os.listdir(tmp_path) == ["m"]


@on_windows
def test_a_file_that_stays_open_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "PATIENCE", 0.05)
    fo.save(tmp_path / "m", model := fo.FC(2, 2), extra=1)
    with open(tmp_path / "m", "rb"), pytest.raises(PermissionError, match="another program has the file open"):
        fo.save(tmp_path / "m", model, extra=2)
    assert fo.load(tmp_path / "m", model) == 1 and os.listdir(tmp_path) == ["m"]


def test_only_one_at_a_time_is_in_a_folder(tmp_path):
    inside, counts = [], []

    def visit(_):
        with system.alone_in(tmp_path):
            inside.append(1)
            threading.Event().wait(0.005)
            counts.append(len(inside)), inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(visit, range(24)))
    assert counts == [1] * 24 and not os.listdir(tmp_path)


OLD, NEW = {"key": "1", "both": "1", "old/x": "1"}, {"key": "2", "both": "2", "new/x": "2"}


def visible(place):
    files = {path.relative_to(place).as_posix(): path for path in place.rglob("*") if path.is_file()}
    return {name: path.read_text().removesuffix("\n") for name, path in files.items() if not name.startswith(".")}


@pytest.fixture
def without_links(monkeypatch, tmp_path):
    monkeypatch.setattr(system, "RENAMES_LINKS", False)
    write_files(tmp_path / "folder", OLD)
    return tmp_path / "folder"


def test_without_links_a_kill_leaves_no_mixture(without_links, tmp_path, monkeypatch):
    """A kill is a copy of the folder as it is before each change of a name."""
    moments, replace = [], os.replace

    def noting(*names):
        moments.append(shutil.copytree(without_links, tmp_path / str(len(moments))))
        replace(*names)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", noting)
        with folder.replacing(without_links, OLD, "key") as new:
            write_files(new, NEW)
    assert visible(without_links) == NEW and sorted(os.listdir(without_links)) == ["both", "key", "new"]
    for moment in moments:
        assert visible(moment) in (OLD, NEW) or "key" not in visible(moment)
        folder.recover(moment, "key")
    assert [visible(moment) for moment in moments] == [OLD] * 4 + [NEW] * 3


def test_without_links_read_only_files_are_replaced(without_links):
    for name in OLD:
        (without_links / name).chmod(0o444)
    with folder.replacing(without_links, OLD, "key") as new:
        write_files(new, NEW)
    assert visible(without_links) == NEW and sorted(os.listdir(without_links)) == ["both", "key", "new"]


@pytest.mark.parametrize("held", OLD)
def test_without_links_a_file_that_is_held_keeps_all_the_old_ones(without_links, monkeypatch, held):
    replace = os.replace

    def refusing(source, target):
        if source == without_links / held:
            raise PermissionError
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing), monkeypatch.setattr(system, "PATIENCE", 0)
    with pytest.raises(PermissionError), folder.replacing(without_links, OLD, "key") as new:
        write_files(new, NEW)
    assert visible(without_links) == OLD and sorted(os.listdir(without_links)) == ["both", "key", "old"]
