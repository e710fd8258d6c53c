"""Opens the weights that a path stands for: one safetensors file, an index of several, or a folder with either."""

import json
import os
from contextlib import ExitStack
from typing import NamedTuple

from fastops._disk.source import Source
from fastops._disk.tensor_file import StoredTensor, read_header
from fastops._support import checks

SUFFIXES = (".safetensors.index.json", ".safetensors")


class Weights(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]

    def ties(self) -> dict[str, StoredTensor]:
        """PyTorch's savers store a tied tensor once, and note each other name in the metadata as {other: stored}."""
        noted = {name: self.tensors[stored] for name, stored in self.metadata.items() if stored in self.tensors}
        return {name: tensor for name, tensor in noted.items() if name not in self.tensors}


def open_weights(path: str, open_files: ExitStack) -> Weights:
    """Only headers are read. The tensors can be read until `open_files` closes."""
    if os.path.isdir(path):
        # A kill during `folder.replacing` can leave links that lead nowhere.
        names = [name for name in os.listdir(path) if os.path.exists(os.path.join(path, name))]
        path = os.path.join(path, _pick(names))
    file = open_files.enter_context(Source(path))
    # A checkpoint may have any name, but its first bytes are a length, which has zeros where JSON has none.
    if path.endswith(".json") and b"\0" not in file.read(8):
        return _open_shards(file, os.path.dirname(path), open_files)
    return Weights(*read_header(file))


def _pick(names: list[str]) -> str:
    for suffix in SUFFIXES:
        if f"model{suffix}" in names:
            return f"model{suffix}"
    for suffix in SUFFIXES:
        found = sorted(name for name in names if name.endswith(suffix) and not name.startswith("."))
        if len(found) > 1:
            raise ValueError(f"the folder holds several *{suffix} files, {found}; name one")
        if found:
            return found[0]
    raise ValueError(f"the folder holds no *{' or *'.join(SUFFIXES)} file")


def _open_shards(index_file: Source, folder: str, open_files: ExitStack) -> Weights:
    index_file.seek(0)
    try:
        index = json.load(index_file)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not an index of shards: it is not JSON ({error})") from None
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError("it is not an index of shards: it has no weight_map from keys to file names")

    shards, metadata = {}, {}
    for name in sorted(set(places.values())):
        with checks.blaming(f"shard {name!r}"):
            if not checks.stays_inside(name):
                raise ValueError("it must lie in the index's folder")
            if not os.path.exists(os.path.join(folder, name)):
                raise ValueError("it is missing")
            shards[name], notes = read_header(open_files.enter_context(Source(os.path.join(folder, name))))
        metadata.update(notes)
    if isinstance(index.get("metadata"), dict):
        metadata.update((key, text) for key, text in index["metadata"].items() if isinstance(text, str))
    for key, name in places.items():
        if key not in shards[name]:
            raise ValueError(f"shard {name!r} lacks {key!r}, which the index puts there")
    return Weights({key: shards[places[key]][key] for key in sorted(places)}, metadata)
