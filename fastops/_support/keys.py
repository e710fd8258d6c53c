"""Dotted keys, such as "stage1.0.weight". That of the model itself is ""."""

from typing import Any


def child_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path and key else path or key


def is_inside(key: str, path: str) -> bool:
    return not path or key == path or key.startswith(f"{path}.")


def label(path: str, name: str) -> str:
    """How errors name a layer."""
    return f"layer '{path}' ({name})" if path not in ("", name) else name


def check_key(key: Any) -> None:
    if not isinstance(key, str):
        raise TypeError(f"a name must be a str, got {key!r}")
    if not key or "." in key:
        raise ValueError(f"a name must not be empty or hold a dot, which separates the levels of a key; got {key!r}")
