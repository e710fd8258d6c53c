"""Which files of a folder are a checkpoint's, and how they come from the Hub."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from fastops._disk import folder as folders
from fastops._support import checks

SENTENCE_SETTINGS = [  # sentence-transformers reads the first that has any
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
TOKENIZER_FILES = ["tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"]
CONFIG = "config.json"
SETTINGS = [CONFIG, "modules.json", "config_sentence_transformers.json", *SENTENCE_SETTINGS, *TOKENIZER_FILES]
WORD_PIECES, BYTE_PAIRS, SENTENCE_PIECES = ["vocab.txt"], ["vocab.json", "merges.txt"], ["sentencepiece.bpe.model"]
VOCABULARIES = {  # by a tokenizer's class or else the model's type; all others have word pieces
    **dict.fromkeys(["bart", "gpt2", "longformer", "roberta"], BYTE_PAIRS),
    **dict.fromkeys(["camembert", "xlm-roberta", "xlmroberta"], SENTENCE_PIECES),
}
ADAPTER = "adapter_config.json"
WEIGHTS, INDEX, SHARDS = "model.safetensors", "model.safetensors.index.json", "model-*.safetensors"

Read = Callable[[str], bytes | None]


def own_files(read: Read) -> dict[str, bytes]:
    """All but the weights. A vocabulary of another kind, or a folder that modules.json does not name, is the user's."""
    tokenizer = str(_parsed(read, "tokenizer_config.json", {}).get("tokenizer_class") or "").removesuffix("Fast")
    family = str(_parsed(read, CONFIG, {}).get("model_type"))
    vocabulary = VOCABULARIES.get(tokenizer.lower().removesuffix("tokenizer") or family, WORD_PIECES)
    modules = [f"{path}/config.json" for path in _module_folders(read)]
    found = {name: read(name) for name in (*SETTINGS, *vocabulary, *modules)}
    return {name: contents for name, contents in found.items() if contents is not None}


def _module_folders(read: Read, kind: str = "") -> list[str]:
    modules = [module for module in _parsed(read, "modules.json", []) if isinstance(module, dict)]
    return [
        each["path"] for each in modules if _is_plain_name(each.get("path")) and str(each.get("type")).endswith(kind)
    ]


def _dense_weights(read: Read) -> list[str]:
    return [f"{path}/{WEIGHTS}" for path in _module_folders(read, ".Dense")]


def reader(folder: Path) -> Read:
    return lambda name: (folder / name).read_bytes() if (folder / name).is_file() else None


def _parsed(read: Read, name: str, default: Any) -> Any:
    """A damaged file is for `Checkpoint` to name."""
    with suppress(ValueError):
        if isinstance(value := json.loads(read(name) or b""), type(default)):
            return value
    return default


def _is_plain_name(name: Any) -> bool:
    return isinstance(name, str) and checks.stays_inside(name) and PureWindowsPath(name).parts == (name,)


def recover(folder: Path) -> None:
    folders.recover(folder, CONFIG)


@contextmanager
def replacing_checkpoint(folder: Path, files: dict[str, bytes]) -> Iterator[Path]:
    """Gives the path for the weights. Then they and the files take the place of the folder's checkpoint, as one."""
    recover(folder)
    read = reader(folder)
    old = set(own_files(read))
    if "model_type" in _parsed(read, CONFIG, {}):
        shards = _parsed(read, INDEX, {}).get("weight_map", {}).values()
        old |= {
            name
            for name in (WEIGHTS, INDEX, *filter(_is_plain_name, shards), *_dense_weights(read))
            if os.path.lexists(folder / name)
        }
    else:  # at most a tokenizer has been saved there
        old = {
            name for name in old if "tokenizer_config.json" in old and name not in set(SETTINGS) - {*TOKENIZER_FILES}
        }
    for name in sorted({*files, *SETTINGS, WEIGHTS, INDEX, ADAPTER, *_dense_weights(files.get)} - old):
        if (folder / name).exists() and (name not in files or read(name) != files[name]):
            raise FileExistsError(
                f"save_pretrained: {folder / name} is no part of a checkpoint there, but would be overwritten or read "
                "as part of the new one. Move it, or save to another folder"
            )
    for name in sorted({*files, *old}):
        if "/" in name and (folder / name).parent.is_symlink():
            raise FileExistsError(f"save_pretrained: {(folder / name).parent} links to a folder; save to another one")
    with folders.replacing(folder, old, CONFIG) as new:
        for name, contents in files.items():
            (new / name).parent.mkdir(exist_ok=True)
            with open(new / name, "wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
        yield new / WEIGHTS


def looks_like_a_path(name: str) -> bool:
    """No model on the Hub has such a name."""
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name or ":" in name


def download_settings(name: str) -> Path:
    import huggingface_hub as hub  # a folder's model starts sooner without it

    patterns = [*SETTINGS, *WORD_PIECES, *BYTE_PAIRS, *SENTENCE_PIECES, "[0-9]_*/config.json", ADAPTER]
    folder = Path(hub.snapshot_download(name, allow_patterns=patterns))
    # Offline, that gives whatever is cached, and checks it only if it has a listing of the repository.
    if hub.try_to_load_from_cache(name, "modules.json", revision=folder.name) is None:
        try:
            hub.get_cached_repo_tree(name, revision=folder.name)
        except hub.errors.CachedRepoTreeNotFoundError:
            raise FileNotFoundError(
                f"text.load: the Hub cannot be reached, and its cache does not show whether {name} has a modules.json, "
                f"which would change the vectors. Load it once online; or, if it has none, pass the folder {folder}"
            ) from None
    return folder


def download_weights(name: str, revision: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(name, revision=revision, allow_patterns=[WEIGHTS, INDEX, SHARDS, f"[0-9]_*/{WEIGHTS}"])
    )
