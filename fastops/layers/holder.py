"""Finding what a layer holds, and all that lies inside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from fastops._run.model import child_path
from fastops._run.randomness import MaskStream
from fastops.parameter import Parameter

_Place = tuple[str, Any, Any]  # where a walk has met something: its path, its parent, and the parent's place
LONGEST_LAYER_LIST = 1000  # a longer list holds data, such as a history, unless it starts with a layer or a Parameter


class Holder:
    _is_custom: ClassVar[bool] = False  # a NumPy layer
    _bookkeeping: ClassVar[tuple[str, ...]] = ()  # the attributes that are no part of the model
    _buffers: tuple[str, ...] = ()  # names

    @property
    def name(self) -> str:
        return type(self).__name__

    def _own_parameters(self) -> dict[str, Parameter]:
        return {name: value for name, value in vars(self).copy().items() if isinstance(value, Parameter)}

    def _own_stream(self) -> MaskStream | None:
        """That of its dropout masks or its noise."""
        stream = vars(self).get("_stream")
        return stream if isinstance(stream, MaskStream) else None

    def _own_buffers(self) -> dict[str, np.ndarray]:
        return {name: vars(self)[name] for name in self._buffers}

    def _children(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).copy().items() if isinstance(value, Holder)}

    def _walk(self) -> Iterator[tuple[str, Any]]:
        """This layer and all inside it, parents first, with their dotted keys. A shared one comes under each."""
        seen: dict[int, _Place] = {}
        stack: list[tuple[Holder, _Place]] = [(self, ("", None, None))]
        while stack:
            layer, place = stack.pop()
            path = place[0]
            if seen.setdefault(id(layer), place) is not place:
                self._check_sharing(layer, seen[id(layer)], place)
            for name, parameter in layer._own_parameters().items():
                if seen.setdefault(id(parameter), own := (child_path(path, name), layer, place)) is not own:
                    self._check_sharing(parameter, seen[id(parameter)], own)
            yield path, layer
            for key, child in reversed(layer._children().items()):
                stack.append((child, (child_path(path, key), layer, place)))

    def _check_sharing(self, thing: Holder | Parameter, first: _Place, second: _Place) -> None:
        """Gradients add up wherever one plan, or one container, sees all uses. A NumPy layer runs each child apart."""
        apart = [[path for path, above in _ancestry(place) if above._is_custom] for place in (first, second)]
        holders = [{id(above) for _, above in _ancestry(place) if above._is_custom} for place in (first, second)]
        if any(above is thing for _, above in _ancestry(second)):
            problem = "that makes a cycle"
        elif isinstance(thing, Holder) and thing._is_custom:
            problem = "a NumPy layer runs once a call, so each place needs one of its own"
        elif apart[0] != apart[1] and (isinstance(thing, Holder) or holders[0] & holders[1]):
            problem = "a NumPy layer's children cannot share it. Make that layer a Module"
        else:
            return
        kind = "Parameter" if isinstance(thing, Parameter) else "layer"
        raise ValueError(f"{self.name}: one {kind} occurs twice, as {first[0]!r} and {second[0]!r}; {problem}")

    def _reachable(self) -> Iterator[tuple[str, Any]]:
        """Each layer, Parameter and stream once, with its key: also those in lists that a NumPy layer keeps."""
        stack: list[tuple[str, object]] = [("", self)]
        seen = set()
        while stack:
            path, thing = stack.pop()
            if id(thing) in seen:
                continue
            seen.add(id(thing))
            if isinstance(thing, (Holder, Parameter, MaskStream)):
                yield path, thing
            if isinstance(thing, Holder):
                inside = [*thing._children().items(), *vars(thing).copy().items()]
                stack += [(child_path(path, key), item) for key, item in reversed(inside)]
            elif is_searched(thing):
                stack += [(child_path(path, str(key)), item) for key, item in reversed(contents(thing).items())]

    def _mask_streams(self) -> Iterator[MaskStream]:
        return (thing for _, thing in self._reachable() if isinstance(thing, MaskStream))


def _ancestry(place: _Place) -> Iterator[tuple[str, Holder]]:
    """Each layer above a place, with the path of its part that leads there."""
    path, parent, above = place
    while parent is not None:
        yield path, parent
        path, parent, above = above


def is_searched(thing: Any) -> bool:
    """Whether it is a list, tuple or dict that may hold layers."""
    if not isinstance(thing, (list, tuple, dict)):
        return False
    first = next(iter(thing.values() if isinstance(thing, dict) else thing), None)
    return len(thing) <= LONGEST_LAYER_LIST or isinstance(first, (Holder, Parameter))


def contents(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))
