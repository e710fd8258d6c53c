"""A checkpoint's small files: what they say, and all that is refused in them.

Only JSON, vocabularies and safetensors are ever read, so no code of a checkpoint's can run.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastops.text import _files
from fastops.text._encoder import ACTIVATIONS, Design
from fastops.text._families import FAMILIES, Config
from fastops.text._files import ADAPTER, INDEX, SENTENCE_SETTINGS, WEIGHTS

CLASSIFIER, ENCODERS = "ForSequenceClassification", ("Model", "ForMaskedLM", "ForPreTraining")  # after a family's stem
POOLINGS = {
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
    "cls": "first",
    "cls_token": "first",
}
# Settings that would change the result, with the only values that are followed. A missing or empty one is too.
PLAIN_MODEL: Config = {
    "position_embedding_type": "absolute",
    **dict.fromkeys(["auto_map", "is_decoder", "add_cross_attention", "pruned_heads", "quantization_config"]),
}
PLAIN_MODEL |= dict.fromkeys(["configuration_files", "is_causal", "transformers_weights"])
# sentence-transformers passes a module's settings to its constructor, so there any but these is refused.
ANY: Any = object()
OF_TRANSFORMER: Config = dict.fromkeys(["do_lower_case", "max_seq_length", "unpad_inputs"], ANY)
OF_POOLING: Config = dict.fromkeys(["embedding_dimension", "pooling_mode", "word_embedding_dimension"], ANY)
OF_NORMALIZE: Config = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")
TASKS = {  # the settings of a Transformer, by whether it classifies
    classifies: {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": result}},
        "module_output_name": name,
    }
    for classifies, task, result, name in [
        (False, "feature-extraction", "last_hidden_state", "token_embeddings"),
        (True, "sequence-classification", "logits", "scores"),
    ]
}


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """A damaged file may hold anything where a setting should be."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{culprit}: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise ValueError(f"{culprit}: {error}") from None


class Checkpoint:
    """All but the weights. It never changes."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        if "config.json" not in files:
            raise ValueError("it has no config.json, so it is not a checkpoint of transformers")
        config = self.json("config.json")
        with blaming("config.json"):
            self.family = FAMILIES[_one_of("model_type", config.get("model_type"), [*FAMILIES])]
            check_plain(config, PLAIN_MODEL)
            known = [self.family.stem + ending for ending in (CLASSIFIER, *ENCODERS)]
            classifies = _one_of("the architecture", (config.get("architectures") or known[1:])[0], known) == known[0]
            settings = self.family.design(config)
            check_plain(config, {"num_attention_heads": settings["heads"]})  # DistilBERT's other name for them
            _one_of("the activation", settings["activation"], [*ACTIVATIONS])
            if settings["heads"] < 1 or settings["width"] % settings["heads"]:
                raise ValueError(f"the width, {settings['width']}, does not divide into {settings['heads']} heads")
            labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        default = dict(pooling="first", labels=labels) if classifies else dict(pooling="mean")
        self.design = Design(**settings, **(self._sentence_modules(classifies) or default))

    def __deepcopy__(self, _: object) -> Checkpoint:
        return self

    @classmethod
    def open(cls, name_or_folder: str | os.PathLike[str]) -> tuple[Checkpoint, Path]:
        """The checkpoint and the path of its weights. From the Hub, those come only once the rest has been accepted."""
        if not isinstance(name_or_folder, (str, os.PathLike)):
            raise TypeError(f"text.load: it takes a model's name or a folder, got {type(name_or_folder).__name__}")
        name, folder = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
        on_hub = not folder.is_dir()
        if on_hub:
            if name is not name_or_folder or name.startswith((".", "/", "~")) or name.count("/") > 1 or folder.exists():
                raise FileNotFoundError(f"text.load: {name} is not a folder")
            folder = _files.download_settings(name)
        with blaming(f"text.load: {name}"):
            if (folder / ADAPTER).exists():
                raise ValueError(f"{ADAPTER} is not supported; merge the adapter into the weights first")
            checkpoint = cls(_files.own_files(_files.reader(folder)))
        if on_hub:
            folder = _files.download_weights(name, revision=folder.name)
        for weights in folder / WEIGHTS, folder / INDEX:
            if weights.exists():
                return checkpoint, weights
        raise ValueError(
            f"text.load: {name} has no {WEIGHTS}. A pytorch_model.bin is a pickle, which could run code: open it in "
            "transformers, and write it again with save_pretrained"
        )

    def json(self, name: str, default: Any = None) -> Any:
        with blaming(name):
            return json.loads(self.files[name]) if name in self.files else default or {}

    def sentence_settings(self) -> Config:
        return next(filter(None, map(self.json, SENTENCE_SETTINGS)), {})

    def _sentence_modules(self, classifies: bool) -> Config:
        """What sentence-transformers does after the encoder, if anything."""
        with blaming("modules.json"):
            modules = [(each["type"], each["path"]) for each in self.json("modules.json")]
            for (kind, path), wanted in zip(modules, ["Transformer", "Pooling", "Normalize", *[None] * len(modules)]):
                if not kind.startswith("sentence_transformers.") or kind.rpartition(".")[2] != wanted:
                    raise ValueError(f"{kind} is not supported; only Transformer, Pooling and Normalize are, in turn")
                if path and wanted == "Transformer":
                    raise ValueError(f"the encoder must lie in the checkpoint's own folder, not in {path}")
        with blaming("the settings of sentence-transformers"):
            own = [self.json(f"{path}/config.json") for _, path in modules[1:]]
            _check_known(self.sentence_settings(), OF_TRANSFORMER | TASKS[classifies and not own])
            self._check_model_settings(self.json("config_sentence_transformers.json"))
        if not own:
            return {}
        for (_, path), settings in zip(modules[2:], own[1:]):
            with blaming(f"{path}/config.json"):
                _check_known(settings, OF_NORMALIZE)
        with blaming(f"{modules[1][1]}/config.json"):
            if not own[0].get("include_prompt", True):
                raise ValueError("include_prompt = False is not supported, since a prefix here is part of its text")
            _check_known(
                {key: x for key, x in own[0].items() if "_mode_" not in key}, OF_POOLING | {"include_prompt": ANY}
            )
            flagged = [
                key.removeprefix("pooling_mode_") for key, on in own[0].items() if on is True and "_mode_" in key
            ]
            modes = own[0].get("pooling_mode") or flagged
            mode = _one_of("the pooling", modes if isinstance(modes, str) else " and ".join(modes), [*POOLINGS])
        return dict(pooling=POOLINGS[mode], normalises=len(own) == 2)

    @staticmethod
    def _check_model_settings(settings: Config) -> None:
        _one_of("model_type", settings.get("model_type", "CrossEncoder"), ["SentenceTransformer", "CrossEncoder"])
        check_plain(settings, {"truncate_dim": None})
        name, prompts = settings.get("default_prompt_name"), settings.get("prompts") or {}
        if name and (name not in prompts or prompts[name]):
            raise ValueError(f"default_prompt_name = {name!r} is not supported, unless that prompt is empty")

    def files_for(self, blocks: int, labels: int, dtype: str) -> dict[str, bytes]:
        """For a model that now has so many blocks and labels."""
        config = self.json("config.json")
        config.update({self.family.depth_setting: blocks, "dtype": dtype})
        config["architectures"] = [self.family.stem + (CLASSIFIER if labels else "Model")]
        config.pop("torch_dtype", None)
        if labels != self.design.labels:
            config = {key: value for key, value in config.items() if key not in ("num_labels", "problem_type")}
            config["id2label"] = {index: f"LABEL_{index}" for index in range(labels)}
            config["label2id"] = {name: index for index, name in config["id2label"].items()}
        return {**_files.own_files(self.files.get), "config.json": json.dumps(config, indent=2).encode()}


def _one_of(what: str, given: Any, known: list[str]) -> str:
    if given not in known:
        raise ValueError(f"{what} {given!r} is not supported; only {', '.join(known)} are")
    return given


def _check_known(settings: Config, known: Config) -> None:
    check_plain(settings, {key: known.get(key) for key in settings if known.get(key) is not ANY})


def check_plain(settings: Config, plain: Config) -> None:
    for key, followed in plain.items():
        if settings.get(key) and settings[key] != followed:
            raise ValueError(f"{key} = {settings[key]!r:.200} is not supported")
