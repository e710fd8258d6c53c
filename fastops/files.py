"""Saves and loads models with their optimizers. docs/files.md describes the format."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastops import _checks, _tensor_file
from fastops._run.randomness import MaskStream
from fastops.layers import state
from fastops.layers.activation import Dropout
from fastops.layers.base import Layer
from fastops.optimizers import Optimizer

FORMAT_VERSION = 1
VERSION_KEY, TRAINING_KEY, EXTRA_KEY = "fastops_format_version", "fastops_training", "fastops_extra"
OPTIMIZER_PREFIX = ".optimizer."  # no key of a model starts with a dot

Optimizers = Optimizer | Sequence[Optimizer] | None
Rename = Callable[[str], str | None]


def save(path: str | os.PathLike[str], model: Layer, optimizer: Optimizers = None, *, extra: Any = None) -> None:
    """Writes the model, the optimizer or a list of them, and any JSON value `extra` to one safetensors file.

    The file is replaced atomically.
    """
    with _checks.blaming("save"):
        path, optimizers = _checked_arguments(path, model, optimizer)
        tensors, metadata = model._live_state(), {VERSION_KEY: str(FORMAT_VERSION)}
        with _checks.blaming("extra must be a JSON value"):
            metadata[EXTRA_KEY] = json.dumps(extra, default=_plain_number)
        records = []
        for number, each in enumerate(optimizers):
            names, saved = _parameter_names(model, each), each.state_dict()
            records.append({"type": type(each).__name__, "settings": {**saved["param_groups"][0], "params": names}})
            for index, arrays in saved["state"].items():
                tensors.update({f"{OPTIMIZER_PREFIX}{number}.{names[index]}.{key}": a for key, a in arrays.items()})
        if optimizers:
            dropout = {key: stream.snapshot() for key, stream in _streams(model).items()}
            metadata[TRAINING_KEY] = json.dumps({"optimizers": records, "dropout": dropout})
    _tensor_file.write(path, tensors, metadata)


def load(
    path: str | os.PathLike[str],
    model: Layer,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    rename: Rename | None = None,
) -> Any:
    """Loads a file from `save`, or a safetensors file from PyTorch, into a model. Returns `extra`.

    `rename(key)` gives the model's key for a key of the file, or None to drop it. Without `strict`, keys that the
    model lacks are skipped, and those that the file lacks give a warning. After an error nothing has changed.
    """
    with _checks.blaming("load"):
        path, optimizers = _checked_arguments(path, model, optimizer)
        if rename is not None and not callable(rename):
            raise TypeError(f"rename must be a function of a key, got {type(rename).__name__}")
    with _checks.blaming(f"load: {path}"):
        tensors, metadata = _tensor_file.read(path)
        _check_version(metadata.get(VERSION_KEY, str(FORMAT_VERSION)))
        extra = _json(metadata, EXTRA_KEY)
        keys = _renamed([key for key in tensors if not key.startswith(OPTIMIZER_PREFIX)], rename)
        copies, missing, _ = state.match(model._live_state(), {new: tensors[old] for new, old in keys.items()}, strict)
        states, streams = _read_training(metadata, tensors, keys, model, optimizers, strict) if optimizers else ([], [])
    if missing:
        warnings.warn(f"load: {path} lacks {state.listed(missing)}, which keep their values", stacklevel=2)
    state.commit(copies)
    for each, checked in zip(optimizers, states):
        each._take_state(checked)
    for stream, snapshot in streams:
        stream.restore(snapshot)
    return extra


def _checked_arguments(path: Any, model: Any, optimizer: Any) -> tuple[str, list[Optimizer]]:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a Layer, got {type(model).__name__}")
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, (list, tuple)) else [optimizer]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise TypeError(f"optimizer must be an optimizer or a list of them, got {type(each).__name__}")
    return os.fsdecode(path), optimizers


def _plain_number(value: Any) -> Any:
    if isinstance(value, (np.integer, np.floating, np.bool_)):
        return value.item()
    raise TypeError(f"got a {type(value).__name__}")


def _parameter_names(model: Layer, optimizer: Optimizer) -> list[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    if not all(parameter in names for parameter in optimizer._params):
        raise ValueError(
            f"optimizer must hold only the model's parameters, but this {type(optimizer).__name__} has others"
        )
    return [names[parameter] for parameter in optimizer._params]


def _streams(model: Layer) -> dict[str, MaskStream]:
    return {path: layer._stream for path, layer in model._walk() if isinstance(layer, Dropout)}


def _check_version(text: str) -> None:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"the file is damaged: its format version is {text!r}")
    if int(text) > FORMAT_VERSION:
        raise ValueError(
            f"it has the newer format version {text}, and this fastops reads up to {FORMAT_VERSION}; upgrade fastops"
        )


def _json(metadata: dict[str, str], key: str) -> Any:
    try:
        return json.loads(metadata.get(key, "null"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the file is damaged: {key} is not JSON ({error})") from None


def _renamed(keys: list[str], rename: Rename | None) -> dict[str, str]:
    """The file's key for each key of the model."""
    sources: dict[str, str] = {}
    for key in keys:
        new = rename(key) if rename else key
        if new is None:
            continue
        if not isinstance(new, str):
            raise TypeError(f"rename must return a str or None, got {new!r} for {key!r}")
        if sources.setdefault(new, key) != key:
            raise ValueError(f"rename gives {new!r} for both {sources[new]!r} and {key!r}")
    return sources


def _read_training(
    metadata: dict[str, str],
    tensors: dict[str, np.ndarray],
    keys: dict[str, str],
    model: Layer,
    optimizers: list[Optimizer],
    strict: bool,
) -> tuple[list[Any], list[tuple[MaskStream, list[int]]]]:
    """The checked state of each optimizer, and of each dropout layer."""
    training, states = _json(metadata, TRAINING_KEY) or {"optimizers": []}, []
    try:
        found, given = (
            [record["type"] for record in training["optimizers"]],
            [type(each).__name__ for each in optimizers],
        )
        if found != given:
            raise ValueError(
                f"the file holds {f'the optimizers {found}' if found else 'no optimizer state'}, but {given} was given"
            )
        for number, (record, each) in enumerate(zip(training["optimizers"], optimizers)):
            names, saved = [keys.get(name) for name in _parameter_names(model, each)], record["settings"]["params"]
            if strict and set(names) != set(saved) & set(keys.values()):
                raise ValueError(f"the file's {found[number]} is for other parameters: {state.listed(saved)}")
            fields = (*each._moments, "step")
            entries = [
                {field: tensors.get(f"{OPTIMIZER_PREFIX}{number}.{name}.{field}") for field in fields} for name in names
            ]
            arrays = {i: entry for i, entry in enumerate(entries) if any(array is not None for array in entry.values())}
            states.append(
                each._checked_state({"state": arrays, "param_groups": [{**record["settings"], "params": names}]})
            )
        # Dropout layers have no tensors for `rename` to see, so where their keys differ they go by position.
        streams, snapshots = _streams(model), training["dropout"]
        if streams.keys() != snapshots.keys() and len(streams) == len(snapshots):
            snapshots = dict(zip(streams, snapshots.values()))
        return states, [
            (stream, [_checks.integer("a dropout state", snapshots[key][word], 0) for word in (0, 1)])
            for key, stream in streams.items()
            if key in snapshots
        ]
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"the file is damaged: its optimizer state is incomplete ({error})") from None
