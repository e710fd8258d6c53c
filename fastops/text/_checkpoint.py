"""A checkpoint's small files: what they say, and all that is refused in them.

Only JSON, vocabularies and safetensors are ever read, so no code of a checkpoint's can run.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastops.text import _files
from fastops.text._encoder import ACTIVATIONS, DENSE_ACTIVATIONS, Design, Projection
from fastops.text._families import FAMILIES, TASKS, Config
from fastops.text._files import ADAPTER, INDEX, SENTENCE_SETTINGS, WEIGHTS

ENCODERS = "Model", "ForMaskedLM", "ForPreTraining"  # after a family's stem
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
OF_DENSE = OF_NORMALIZE | dict.fromkeys(
    ["in_features", "out_features", "bias", "activation_function", "use_residual"], ANY
)
MODULES = re.compile("(Transformer )?|Transformer Pooling (Dense )*(Normalize )?")
OF_TASK = {  # the settings of a Transformer, by whether it classifies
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
            known = [self.family.stem + ending for ending in (*ENCODERS, *TASKS)]
            architecture = _one_of("the architecture", (config.get("architectures") or known)[0], known)
            task = TASKS.get(architecture.removeprefix(self.family.stem), "")
            settings = self.family.design(config, task)
            check_plain(config, {"num_attention_heads": settings["heads"]})  # DistilBERT's other name for them
            for activation in settings["activation"], settings.get("pooler_activation", "tanh") if task else "tanh":
                _one_of("the activation", activation, [*ACTIVATIONS])
            if settings["heads"] < 1 or settings["width"] % settings["heads"]:
                raise ValueError(f"the width, {settings['width']}, does not divide into {settings['heads']} heads")
            labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        default = (
            dict(pooling=settings.get("pooling", "first"), labels=labels, task=task) if task else dict(pooling="mean")
        )
        self.design = Design(**settings | (self._sentence_modules(task == "texts", settings["width"]) or default))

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
            if name is not name_or_folder or _files.looks_like_a_path(name) or folder.exists():
                raise FileNotFoundError(f"text.load: {name} is not a folder")
            folder = _files.download_settings(name)
        else:
            _files.recover(folder)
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

    def _sentence_modules(self, classifies: bool, width: int) -> Config:
        """What sentence-transformers does after the encoder, if anything."""
        with blaming("modules.json"):
            modules = [(each["type"], each["path"]) for each in self.json("modules.json")]
            kinds = [kind.rpartition(".")[2] for kind, _ in modules]
            for count, (kind, path) in enumerate(modules, 1):
                if not kind.startswith("sentence_transformers.") or not MODULES.fullmatch(
                    " ".join([*kinds[:count], ""])
                ):
                    raise ValueError(
                        f"{kind} is not supported; only Transformer, Pooling, Dense and Normalize are, in turn"
                    )
                if path and count == 1:
                    raise ValueError(f"the encoder must lie in the checkpoint's own folder, not in {path}")
        with blaming("the settings of sentence-transformers"):
            own = [self.json(f"{path}/config.json") for _, path in modules[1:]]
            _check_known(self.sentence_settings(), OF_TRANSFORMER | OF_TASK[classifies and not own])
            self._check_model_settings(self.model_settings())
        if not own:
            return {}
        projections: list[Projection] = []
        for kind, (_, path), settings in zip(kinds[2:], modules[2:], own[1:]):
            with blaming(f"{path}/config.json"):
                _check_known(settings, OF_DENSE if kind == "Dense" else OF_NORMALIZE)
                if kind == "Dense":
                    projections.append(_projection(path, settings, projections[-1].outputs if projections else width))
        with blaming(f"{modules[1][1]}/config.json"):
            _check_known(
                {key: x for key, x in own[0].items() if "_mode_" not in key}, OF_POOLING | {"include_prompt": ANY}
            )
            flagged = [
                key.removeprefix("pooling_mode_") for key, on in own[0].items() if on is True and "_mode_" in key
            ]
            modes = own[0].get("pooling_mode") or flagged
            mode = _one_of("the pooling", modes if isinstance(modes, str) else " and ".join(modes), [*POOLINGS])
        return dict(
            pooling=POOLINGS[mode],
            normalises=kinds[-1] == "Normalize",
            projections=tuple(projections),
            pools_prompt=bool(own[0].get("include_prompt", True)),
        )

    @staticmethod
    def _check_model_settings(settings: Config) -> None:
        _one_of("model_type", settings.get("model_type", "CrossEncoder"), ["SentenceTransformer", "CrossEncoder"])
        name, kept = settings.get("default_prompt_name"), settings.get("truncate_dim")
        prompts = settings.get("prompts") or {}
        if name and name not in prompts:
            raise ValueError(f"default_prompt_name = {name!r} is none of its prompts")
        if not all(isinstance(prompt or "", str) for prompt in prompts.values()):
            raise ValueError(f"prompts must be texts, got {prompts!r:.200}")
        if kept is not None and (type(kept) is not int or kept < 1):
            raise ValueError(f"truncate_dim must be a positive integer, got {kept!r:.80}")

    def model_settings(self) -> Config:
        return self.json("config_sentence_transformers.json")

    def files_for(self, blocks: int, labels: int, changes: dict[str, Config]) -> dict[str, bytes]:
        """For a model that now has so many blocks and labels, and these other settings, by their files."""
        changed = {name: self.json(name) | settings for name, settings in changes.items()}
        config, head = changed["config.json"], next(name for name, task in TASKS.items() if task == self.design.task)
        config.update(
            {self.family.depth_setting: blocks, "architectures": [self.family.stem + (head if labels else "Model")]}
        )
        config.pop("torch_dtype", None)
        if labels != self.design.labels:
            config.pop("num_labels", None), config.pop("problem_type", None)
            config["id2label"] = {index: f"LABEL_{index}" for index in range(labels)}
            config["label2id"] = {name: index for index, name in config["id2label"].items()}
        return _files.own_files(self.files.get) | {
            name: json.dumps(x, indent=2).encode() for name, x in changed.items()
        }


def _projection(folder: str, settings: Config, inputs: int) -> Projection:
    package, _, activation = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or activation not in DENSE_ACTIVATIONS:
        raise ValueError(f"activation_function = {settings['activation_function']!r} is not supported")
    if settings["in_features"] != inputs:
        raise ValueError(f"in_features must be {inputs}, got {settings['in_features']!r}")
    bias, has_residual = bool(settings.get("bias", True)), bool(settings.get("use_residual"))
    return Projection(folder, inputs, settings["out_features"], bias, activation, has_residual)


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
