"""A checkpoint's small files: where they are, what they say, and all that is refused in them.

Only JSON, vocabularies and safetensors are ever read, so no code of a checkpoint's can run.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastops.text._encoder import ACTIVATIONS, Design
from fastops.text._families import FAMILIES, Config

SMALL_FILES = [
    "config.json", "modules.json", "sentence_*_config.json", "config_sentence_transformers.json",
    "[0-9]_*/config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model",
]  # fmt: skip
WEIGHTS, INDEX, SHARDS = "model.safetensors", "model.safetensors.index.json", "model-*.safetensors"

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
PLAIN_SENTENCES: Config = {
    "module_input_name": "sentence_embedding",
    **dict.fromkeys(["default_prompt_name", "truncate_dim", "processing_kwargs", "query_length", "document_length"]),
    **dict.fromkeys(["query_expansion", "model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path"]),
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
            _check_plain(config, PLAIN_MODEL)
            known = [self.family.stem + ending for ending in (CLASSIFIER, *ENCODERS)]
            classifies = _one_of("the architecture", (config.get("architectures") or known[1:])[0], known) == known[0]
            settings = self.family.design(config)
            _one_of("the activation", settings["activation"], [*ACTIVATIONS])
            if settings["heads"] < 1 or settings["width"] % settings["heads"]:
                raise ValueError(f"the width, {settings['width']}, does not divide into {settings['heads']} heads")
            labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        default = dict(pooling="first", labels=labels) if classifies else dict(pooling="mean")
        self.design = Design(**settings, **(self._sentence_modules() or default))

    def __deepcopy__(self, _: object) -> Checkpoint:
        return self

    @classmethod
    def open(cls, name_or_folder: str | os.PathLike[str]) -> tuple[Checkpoint, Path]:
        """With the file of its weights. From the Hub, those come only once the rest has been accepted."""
        if not isinstance(name_or_folder, (str, os.PathLike)):
            raise TypeError(f"text.load: it takes a model's name or a folder, got {type(name_or_folder).__name__}")
        name, folder = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
        on_hub = not folder.is_dir()
        if on_hub:
            if name is not name_or_folder or name.startswith((".", "/", "~")) or name.count("/") > 1 or folder.exists():
                raise FileNotFoundError(f"text.load: {name} is not a folder")
            folder = _download(name, SMALL_FILES)
        with blaming(f"text.load: {name}"):
            checkpoint = cls({path.relative_to(folder).as_posix(): path.read_bytes() for path in _small_files(folder)})
        if on_hub:
            folder = _download(name, [WEIGHTS, INDEX, SHARDS], revision=folder.name)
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
        names = [name for name in self.files if name.startswith("sentence_") and name.endswith("_config.json")]
        return self.json(min(names)) if names else {}

    def _sentence_modules(self) -> Config:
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
            for settings in self.sentence_settings(), self.json("config_sentence_transformers.json"), *own:
                _check_plain(settings, PLAIN_SENTENCES)
        if not own:
            return {}
        with blaming(f"{modules[1][1]}/config.json"):
            flagged = [
                key.removeprefix("pooling_mode_") for key, on in own[0].items() if on is True and "_mode_" in key
            ]
            modes = own[0].get("pooling_mode") or flagged
            mode = _one_of("the pooling", modes if isinstance(modes, str) else " and ".join(modes), [*POOLINGS])
        return dict(pooling=POOLINGS[mode], normalises=len(own) == 2)

    def write(self, folder: Path, blocks: int, labels: int, dtype: str) -> None:
        """For a model that now has so many blocks and labels. What an earlier checkpoint left there goes."""
        config = self.json("config.json")
        config.update({self.family.depth_setting: blocks, "dtype": dtype})
        config["architectures"] = [self.family.stem + (CLASSIFIER if labels else "Model")]
        config.pop("torch_dtype", None)
        if labels != self.design.labels:
            config.pop("num_labels", None)
            config["id2label"] = {index: f"LABEL_{index}" for index in range(labels)}
            config["label2id"] = {name: index for index, name in config["id2label"].items()}
        files = {**self.files, "config.json": json.dumps(config, indent=2).encode()}
        for path in _small_files(folder):
            path.unlink()  # writing through it could change a file in the Hub's cache, to which it may be a link
        for name, contents in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(contents)


def _small_files(folder: Path) -> list[Path]:
    return [path for pattern in SMALL_FILES for path in folder.glob(pattern)]


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download  # a folder's model starts sooner without it

    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def _one_of(what: str, given: Any, known: list[str]) -> str:
    if given not in known:
        raise ValueError(f"{what} {given!r} is not supported; only {', '.join(known)} are")
    return given


def _check_plain(settings: Config, plain: Config) -> None:
    for key, followed in plain.items():
        if settings.get(key) and settings[key] != followed:
            raise ValueError(f"{key} = {settings[key]!r:.200} is not supported")
