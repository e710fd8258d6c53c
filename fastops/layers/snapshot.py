"""All that a model holds, registered or not, and a copy of it that no longer refers to the original."""

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from operator import is_not
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from fastops._guards import kinds
from fastops._support.keys import child_path
from fastops.layers.base import Layer, may_hold_layers
from fastops.parameter import Parameter

Model = TypeVar("Model", bound=Layer)
_PLAIN = frozenset(kinds.CONSTANTS)


def held(model: Layer, closures: bool = False) -> Iterator[tuple[str, Any]]:
    """Each object once, with its key: through layers, collections, users' own objects and perhaps `closures`."""
    pending: list[tuple[str, Any]] = [("", model)]
    seen: dict[int, Any] = {}
    while pending:
        path, thing = pending.pop()
        if id(thing) not in seen:
            seen[id(thing)] = thing
            yield path, thing
            inside = _closure(thing) if closures and _is_users_function(thing) else _contents(thing)
            for key, part in reversed(inside.items()):
                if type(part) not in _PLAIN and not (type(part) is tuple and _PLAIN.issuperset(map(type, part))):
                    pending.append((child_path(path, str(key)), part))


def unregistered_parameters(model: Any, state: dict[str, np.ndarray]) -> list[str]:
    """The keys of those that it holds, but that its live `state` lacks."""
    known = set(map(id, state.values()))
    return [key for key, thing in held(model, True) if isinstance(thing, Parameter) and id(thing._data) not in known]


def snapshot(model: Model, known: dict[int, Any]) -> Model:
    """As `copy.deepcopy(model, known)`, but a function in it that refers to the model's parts gets their copies."""
    things = [thing for _, thing in held(model)]
    parts = {id(thing) for thing in things if not isinstance(thing, (FunctionType, ModuleType, type, tuple))}
    rebinding = _Rebinding(parts, known)
    for function in filter(_is_users_function, things):
        rebinding.leads_to_model(function)
    twin = copy.deepcopy(model, known)
    rebinding.fill()
    return twin


def evaluate_unregistered(model: Layer) -> None:
    """Puts the layers into eval mode that the model's own `eval` does not reach, as in a NumPy layer's list."""
    registered = {id(layer) for _, layer in model._walk()}
    for _, thing in held(model):
        if isinstance(thing, Layer) and id(thing) not in registered:
            thing.eval()


class _Globals(dict[str, Any]):
    """A rebound function's globals: a few of its own, and otherwise its module's as they are now."""

    def __init__(self, outer: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in outer.items() if name.startswith("__")})
        self.outer = outer

    def __missing__(self, name: str) -> Any:
        return self.outer[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.outer


class _Rebinding:
    """`deepcopy` shares functions. This makes twins for some, and once that has run, fills them and swaps them in."""

    def __init__(self, parts: set[int], memo: dict[int, Any]) -> None:
        self.leads, self.memo = dict.fromkeys(parts, True), memo
        self.twins: dict[FunctionType, FunctionType] = {}

    def leads_to_model(self, thing: Any) -> bool:
        if id(thing) in self.leads or type(thing) in kinds.CONSTANTS:
            return self.leads.get(id(thing), False)
        self.leads[id(thing)] = False  # for cycles
        if _is_users_function(thing):
            inside = [*_closure(thing).values(), *_globals(thing).values()]
        else:
            inside = (
                [*_contents(thing).values()] if may_hold_layers(thing) or type(thing) in (MethodType, partial) else []
            )
        self.leads[id(thing)] = leads = any([self.leads_to_model(part) for part in inside])
        if leads and type(thing) is FunctionType:
            cells = [CellType() if self.leads_to_model(_value(cell)) else cell for cell in thing.__closure__ or ()]
            scope = _Globals(thing.__globals__) if any(map(self.leads_to_model, _globals(thing).values())) else None
            self.twins[thing] = FunctionType(thing.__code__, scope or thing.__globals__, closure=tuple(cells))
        return leads

    def fill(self) -> None:
        for function, twin in self.twins.items():
            vars(twin).update(vars(function))
            twin.__defaults__ = function.__defaults__ and tuple(map(self.copied, function.__defaults__))
            twin.__kwdefaults__ = {name: self.copied(x) for name, x in (function.__kwdefaults__ or {}).items()}
            for cell, own in zip(function.__closure__ or (), twin.__closure__ or ()):
                if own is not cell:
                    own.cell_contents = self.copied(cell.cell_contents)
            for name, value in _globals(function).items():
                if self.leads_to_model(value):
                    twin.__globals__[name] = self.copied(value)
        for key, made in self.memo.items() if self.twins else ():
            for name, part in _contents(made).items() if key != id(self.memo) else ():  # that entry has the originals
                if (swapped := self.swapped(part)) is not part:
                    _replace(made, name, swapped)

    def copied(self, thing: Any) -> Any:
        return self.swapped(copy.deepcopy(thing, self.memo)) if self.leads.get(id(thing)) else thing

    def swapped(self, thing: Any) -> Any:
        if type(thing) is FunctionType:
            return self.twins.get(thing, thing)
        if isinstance(thing, tuple) and any(map(is_not, parts := [*map(self.swapped, thing)], thing)):
            return tuple.__new__(type(thing), parts)
        return thing


def _replace(holder: Any, key: Any, part: Any) -> None:
    """Replaces one of the holder's `_contents`. A tuple is replaced whole, in what holds it."""
    if type(holder) is partial:
        parts = {**_contents(holder), key: part}
        args = tuple(parts.pop(place) for place in range(len(holder.args)))
        holder.__setstate__((parts.pop("func"), args, parts, vars(holder)))  # type: ignore[attr-defined]
    elif isinstance(holder, (dict, list, deque, np.ndarray)):
        (holder.flat if isinstance(holder, np.ndarray) else holder)[key] = part
    elif not isinstance(holder, kinds.COLLECTIONS):
        object.__setattr__(holder, key, part)


def _is_users_function(thing: Any) -> bool:
    return type(thing) is FunctionType and not kinds.is_fixed(thing) and not kinds.is_standard(thing.__code__)


def _value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has not been assigned
        return None


def _closure(function: FunctionType) -> dict[Any, Any]:
    cells = zip(function.__code__.co_freevars, map(_value, function.__closure__ or ()))
    return {**dict(cells), **dict(enumerate(function.__defaults__ or ())), **(function.__kwdefaults__ or {})}


def _globals(function: FunctionType) -> dict[str, Any]:
    """The globals that it names. Other modules' functions are left out: they cannot name this module's model."""
    codes, scope, found = [function.__code__], function.__globals__, dict[str, Any]()
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        found.update((name, scope[name]) for name in code.co_names if name in scope)
    return {name: x for name, x in found.items() if type(x) is not FunctionType or x.__globals__ is scope}


def _contents(thing: Any) -> dict[Any, Any]:
    kind = type(thing)
    if kind is Parameter or (kind is np.ndarray and thing.dtype != object):
        return {}
    if isinstance(thing, Layer):
        own = {name: part for name, part in vars(thing).copy().items() if name not in thing._bookkeeping}
        return {**thing._children(), **own}
    if issubclass(kind, kinds.COLLECTIONS) or kind is np.ndarray:
        return dict(thing if isinstance(thing, dict) else enumerate(thing.flat if kind is np.ndarray else thing))
    if kind is MethodType:
        return {"__self__": thing.__self__}
    if kind is partial:
        return {"func": thing.func, **dict(enumerate(thing.args)), **thing.keywords}
    is_record = issubclass(kind, SimpleNamespace) or is_dataclass(kind) or kind.__name__ in ("UserDict", "UserList")
    if isinstance(thing, type) or (kinds.is_library(kind) and not is_record):
        return {}
    slots = [name for base in kind.__mro__ for name, each in vars(base).items() if type(each) is MemberDescriptorType]
    return {name: getattr(thing, name, None) for name in slots if name != "__dict__"} | getattr(thing, "__dict__", {})
