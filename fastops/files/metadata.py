"""What checkpoints and model files have in common beyond safetensors."""

import json
from typing import Any

FORMAT_VERSION = 1
VERSION_KEY = "fastops_format_version"
OPTIMIZER_PREFIX, CONSTANT_PREFIX = ".optimizer.", ".constant."  # no key of a model starts with a dot
# The keys and shapes are PyTorch's, and Hugging Face's loaders ask for that "format".
VERSION_METADATA = {"format": "pt", VERSION_KEY: str(FORMAT_VERSION)}


def check_version(metadata: dict[str, str]) -> None:
    text = metadata.get(VERSION_KEY, str(FORMAT_VERSION))
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"the file is damaged: its format version is {text!r}")
    if int(text) > FORMAT_VERSION:
        raise ValueError(
            f"it has the newer format version {text}, and this fastops reads up to {FORMAT_VERSION}; upgrade fastops"
        )


def parse_json(metadata: dict[str, str], key: str) -> Any:
    try:
        return json.loads(metadata.get(key, "null"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the file is damaged: {key} is not JSON ({error})") from None
