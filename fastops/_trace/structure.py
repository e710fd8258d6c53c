"""Tuples, lists and dicts of arrays, as a flat list and the form that puts them back."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """A `kind` of None is a leaf. Something that is no leaf and has no parts is its `keys`, as it is."""

    kind: type | None
    keys: Hashable = None
    parts: tuple["Structure", ...] | None = None


LEAF = Structure(None)


class Composite:
    """One thing that is made of several arrays and settings, which are the arguments of its class."""

    shape: tuple[int, ...]

    def parts(self) -> tuple[Any, ...]:
        raise NotImplementedError


def flatten(thing: Any, leaves: list[Any], is_leaf: Callable[[Any], bool]) -> Structure:
    """Appends the leaves in order."""
    if isinstance(thing, Composite):
        return Structure(type(thing), None, tuple([flatten(part, leaves, is_leaf) for part in thing.parts()]))
    if is_leaf(thing):
        leaves.append(thing)
        return LEAF
    if isinstance(thing, dict):
        return Structure(dict, tuple(thing), tuple([flatten(part, leaves, is_leaf) for part in thing.values()]))
    if isinstance(thing, (tuple, list)):
        return Structure(type(thing), None, tuple([flatten(part, leaves, is_leaf) for part in thing]))
    return Structure(type(thing), thing)


def build(form: Structure, leaves: Iterator[Any]) -> Any:
    kind: Any
    kind, keys, parts = form
    if kind is None:
        return next(leaves)
    if parts is None:
        return keys
    built = [build(part, leaves) for part in parts]
    if isinstance(keys, tuple):
        return dict(zip(keys, built))
    return kind(*built) if hasattr(kind, "_fields") or issubclass(kind, Composite) else kind(built)


def map_leaves(thing: Any, is_leaf: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    leaves: list[Any] = []
    form = flatten(thing, leaves, is_leaf)
    return build(form, map(convert, leaves))


def match(form: Structure, thing: Any, name: str) -> list[tuple[str, Any]]:
    """The name and the part of `thing` for each leaf of `form`. None, or a missing key, stands for all below it."""
    kind, keys, parts = form
    if parts is None:
        return [(name, thing)] if kind is None else []
    if isinstance(keys, tuple):
        if thing is not None and not (isinstance(thing, Mapping) and thing.keys() <= set(keys)):
            given = list(thing) if isinstance(thing, Mapping) else type(thing).__name__
            raise TypeError(f"{name} must be a dict with keys among {list(keys)}, like the result; got {given}")
        things = {key: None if thing is None else thing.get(key) for key in keys}
    else:
        if thing is not None and not (isinstance(thing, (tuple, list)) and len(thing) == len(parts)):
            given = f"{len(thing)} items" if isinstance(thing, (tuple, list)) else type(thing).__name__
            raise TypeError(f"{name} must be a tuple of {len(parts)} gradients or Nones, like the result; got {given}")
        things = dict(enumerate([None] * len(parts) if thing is None else thing))
    return [leaf for part, (key, each) in zip(parts, things.items()) for leaf in match(part, each, f"{name}[{key!r}]")]
