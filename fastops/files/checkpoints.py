"""Saves and loads models with their optimizers. docs/files.md describes the format."""

import json
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from fastops._core import native
from fastops._disk import output, shards, tensor_file
from fastops._disk.tensor_file import StoredTensor
from fastops._run.randomness import MaskStream, NoiseStream
from fastops._support import checks, migrations
from fastops._support.changes import Change, commit
from fastops.files.metadata import (
    CONSTANT_PREFIX,
    OPTIMIZER_PREFIX,
    VERSION_KEY,
    VERSION_METADATA,
    check_version,
    parse_json,
)
from fastops.layers import state_dicts
from fastops.layers.base import Layer
from fastops.layers.snapshot import unregistered_parameters
from fastops.optimizers import Optimizer

TRAINING_KEY, EXTRA_KEY, CHECKSUM_KEY = "fastops_training", "fastops_extra", "fastops_metadata_crc32c"
FOR_PADDLE = "pass framework='paddle'"

Optimizers = Optimizer | Sequence[Optimizer] | None
Rename = Callable[[str], str | None]


def save(path: str | os.PathLike[str], model: Layer, optimizer: Optimizers = None, *, extra: Any = None) -> None:
    """Writes the model, the optimizer or a list of them, and any JSON value `extra` to one safetensors file.

    The file is replaced atomically, and written straight from the arrays.
    """
    with checks.blaming("save"):
        path, optimizers = _checked_arguments(path, model, optimizer)
        tensors, metadata = model._live_state(), dict(VERSION_METADATA)
        _check_all_is_registered(model, tensors)
        with checks.blaming("extra must be a JSON value"):
            metadata[EXTRA_KEY] = json.dumps(extra, default=_plain_number)
        records = []
        for number, each in enumerate(optimizers):
            names = _parameter_names(model, each)
            groups = [
                {**group, "params": names[at.start : at.stop]} for group, at in zip(each.param_groups, each._places)
            ]
            settings = {"groups": groups} if groups[1:] else {"settings": groups[0]}
            records.append({"type": type(each).__name__, **settings, **each._counts()})
            for index, arrays in each._live_state().items():
                tensors.update({f"{OPTIMIZER_PREFIX}{number}.{names[index]}.{key}": a for key, a in arrays.items()})
        if optimizers:
            streams = _streams(model, optimizers)
            states = {kind: {key: stream.snapshot() for key, stream in streams[kind].items()} for kind in streams}
            metadata[TRAINING_KEY] = json.dumps({"optimizers": records, **states})
        metadata[CHECKSUM_KEY] = _checksum(metadata)
        parts = tensor_file.encode(tensors, metadata)
    output.write(path, parts)


def load(
    path: str | os.PathLike[str],
    model: Layer,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    framework: str = "pytorch",
) -> Any:
    """Loads a file from `save`, or other safetensors weights, into a model. Returns `extra`.

    `path` may also be the index of sharded weights, or their folder. `framework="paddle"` says that the keys and
    shapes are Paddle's, which its files do not show. `rename(key)` gives the model's key for a key of the file, or None
    to drop it. Without `strict`, keys that the model lacks are skipped, and those that the file lacks give a warning.
    After an error nothing has changed.
    """
    with checks.blaming("load"):
        path, optimizers = _checked_arguments(path, model, optimizer)
        paddle = checks.choice("framework", framework, ("pytorch", "paddle")) == "paddle"
        if rename is not None and not callable(rename):
            raise TypeError(f"rename must be a function of a key, got {type(rename).__name__}")
        live = model._live_state()
        if strict:
            _check_all_is_registered(model, live)
    with checks.blaming(f"load: {path}"), ExitStack() as open_files:
        weights = shards.open_weights(path, open_files)
        check_version(weights.metadata)
        if paddle and VERSION_KEY in weights.metadata:
            raise ValueError("fastops wrote this file, so it is not Paddle's; leave framework out")
        extra = parse_json(weights.metadata, EXTRA_KEY)
        of_model = (key for key in weights.tensors if not key.startswith((OPTIMIZER_PREFIX, CONSTANT_PREFIX)))
        keys = _renamed(of_model, rename)
        targets = model._paddle_views() if paddle else live
        tensors = _with_ties(weights, keys, rename, targets)
        for tensor in tensors.values() if strict else ():
            tensor.check_dtype()
        if paddle:
            found = state_dicts.match_paddle(targets, tensors, strict)
        else:
            found = state_dicts.match(targets, tensors, strict, model._paddle_views, FOR_PADDLE)
        training = _training_changes(weights, keys, model, optimizers, strict) if optimizers else []
        if CHECKSUM_KEY in weights.metadata and weights.metadata[CHECKSUM_KEY] != _checksum(weights.metadata):
            raise ValueError(f"the file is damaged: extra or the optimizers' settings do not match {CHECKSUM_KEY!r}")
        if found.missing:
            hint = "" if paddle else state_dicts.paddle_hint(live, tensors, model._paddle_views(), FOR_PADDLE)
            message = f"load: {path} lacks {state_dicts.listed(found.missing)}, which keep their values{hint}"
            warnings.warn(message, stacklevel=2)
        commit(*found.copies, *training)
    return extra


def _checked_arguments(path: Any, model: Any, optimizer: Any) -> tuple[str, list[Optimizer]]:
    path = checks.path(path)
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a Layer, got {type(model).__name__}")
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, (list, tuple)) else [optimizer]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise TypeError(f"optimizer must be an optimizer or a list of them, got {type(each).__name__}")
    return path, optimizers


def _check_all_is_registered(model: Layer, live: dict[str, np.ndarray]) -> None:
    if keys := unregistered_parameters(model, live):
        raise ValueError(
            f"the model holds {state_dicts.listed(keys)}, which its state dict leaves out. Make each such layer or "
            "Parameter an attribute, or put it into a list or dict of a Module. What is no part of the model, such "
            "as a teacher, can be held as a predictor from freeze"
        )


def _checksum(metadata: dict[str, str]) -> str:
    text = metadata.get(EXTRA_KEY, "") + metadata.get(TRAINING_KEY, "")
    return str(native.checksum(np.frombuffer(text.encode(errors="replace"), np.uint8)))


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


def _streams(model: Layer, optimizers: list[Optimizer]) -> dict[str, dict[str, MaskStream]]:
    """The random state of dropout layers, and that of Modules and optimizers, each by its owner's first key."""
    layers = {path: thing for path, thing in model._reachable() if isinstance(thing, Layer)}
    found = {path: stream for path, layer in layers.items() if (stream := layer._own_stream())}
    noise: dict[str, MaskStream] = {key: stream for key, stream in found.items() if isinstance(stream, NoiseStream)}
    dropout = {key: stream for key, stream in found.items() if key not in noise}
    noise.update((f"{OPTIMIZER_PREFIX}{number}", each._stream) for number, each in enumerate(optimizers))
    return {"dropout": dropout, "noise": noise}


def _renamed(keys: Iterable[str], rename: Rename | None) -> dict[str, str]:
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


def _with_ties(
    weights: shards.Weights, keys: dict[str, str], rename: Rename | None, wanted: Collection[str]
) -> dict[str, StoredTensor]:
    """The tensors by the model's keys. Other notes can look like ties, so one only supplies a key that is missing."""
    tensors = {new: weights.tensors[old] for new, old in keys.items()}
    if all(key in tensors for key in wanted):
        return tensors
    ties = weights.ties()
    return {new: ties[old] for new, old in _renamed(ties, rename).items() if new in wanted} | tensors


def _training_changes(
    weights: shards.Weights, keys: dict[str, str], model: Layer, optimizers: list[Optimizer], strict: bool
) -> list[Change]:
    """Checks the state of each optimizer and of each random stream, and returns what takes it over."""
    tensors, training, changes = weights.tensors, parse_json(weights.metadata, TRAINING_KEY) or {"optimizers": []}, []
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
            names, groups = (
                [keys.get(name) for name in _parameter_names(model, each)],
                migrations.optimizer_record(record)["groups"],
            )
            own = [names[at.start : at.stop] for at in each._places]
            if len(groups) != len(own):
                raise ValueError(
                    f"the file's {found[number]} has {len(groups)} param_groups, but this one has {len(own)}"
                )
            for group, members in zip(groups, own):
                if strict and set(members) != set(group["params"]) & set(keys.values()):
                    raise ValueError(
                        f"the file's {found[number]} is for other parameters: {state_dicts.listed(group['params'])}"
                    )
            fields = (*each._moments, "step", *each._accumulation.FIELDS)
            entries = [
                {field: tensors.get(f"{OPTIMIZER_PREFIX}{number}.{name}.{field}") for field in fields} for name in names
            ]
            groups = [{**group, "params": members} for group, members in zip(groups, own)]
            changes += each._loading({**record, "state": dict(enumerate(entries)), "param_groups": groups})
        for kind, streams in _streams(model, optimizers).items():
            # Streams have no tensors for `rename` to see, so where their keys differ they go by position.
            snapshots = migrations.training_record(training)[kind]
            if streams.keys() != snapshots.keys() and len(streams) == len(snapshots):
                snapshots = dict(zip(streams, snapshots.values()))
            for key in streams.keys() & snapshots.keys():
                snapshot = [checks.integer(f"a {kind} state", snapshots[key][word], 0) for word in (0, 1)]
                changes.append(partial(streams[key].restore, snapshot))
        return changes
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"the file is damaged: its optimizer state is incomplete ({error})") from None
