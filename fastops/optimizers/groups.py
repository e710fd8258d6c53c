"""Groups of parameters with settings of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from fastops._support import checks
from fastops.parameter import Parameter

LABELS = ("name",)  # keys that are kept, and mean nothing


def learning_rate(name: str, value: Any) -> Any:
    """A number, or a function of the number of updates so far."""
    return value if callable(value) else checks.non_negative(name, value)


def parameter_list(params: Any) -> list[Parameter]:
    if isinstance(params, Parameter):
        return [params]
    if not isinstance(params, Iterable) or hasattr(params, "parameters"):
        raise TypeError(f"params must be a list of Parameters, such as model.parameters(); got {type(params).__name__}")
    params = list(params)
    for item in params:
        if not isinstance(item, Parameter):
            raise TypeError(f"params must hold Parameters, got {type(item).__name__}")
    if len(set(params)) < len(params):
        raise ValueError("params must hold each Parameter once, but one occurs twice")
    return params


def grouped(
    params: Any, settings: Mapping[str, checks.Check]
) -> tuple[list[Parameter], list[range], list[dict[str, Any]]]:
    """All parameters, each group's places among them, and the settings that it has of its own."""
    is_listed = isinstance(params, Iterable) and not isinstance(params, Parameter) and not hasattr(params, "parameters")
    params = list(params) if is_listed else params
    groups = (
        params if is_listed and params and all(isinstance(each, Mapping) for each in params) else [{"params": params}]
    )
    found, places, own = list[Parameter](), [], []
    for group in groups:
        if "params" not in group:
            raise ValueError(f"each group must have the key 'params', got {list(group)}")
        members = parameter_list(group["params"])
        places.append(range(len(found), len(found) + len(members)))
        found += members
        own.append({key: checked_item(settings, key, value) for key, value in group.items() if key != "params"})
    if not found:
        raise ValueError("params must hold at least one Parameter, got none")
    return parameter_list(found), places, own


def checked_item(settings: Mapping[str, checks.Check], key: str, value: Any) -> Any:
    if key not in settings and key not in LABELS:
        raise ValueError(f"a group can set {', '.join([*settings, *LABELS])}, but not {key!r}")
    return settings[key](key, value) if key in settings else value


class ParamGroup(MutableMapping[str, Any]):
    """An item of `optimizer.param_groups`: its "params", and its settings as they are now, which may be assigned."""

    def __init__(self, read: Callable[[], dict[str, Any]], write: Callable[[str, Any], None]) -> None:
        self._read, self._write = read, write

    def __getitem__(self, key: str) -> Any:
        return self._read()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._write(key, value)

    def __delitem__(self, key: str) -> None:
        raise TypeError("a group's settings cannot be deleted")

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __repr__(self) -> str:
        return repr(self._read())
