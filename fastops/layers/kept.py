"""What a NumPy layer's forward keeps for its backward. That is users' data, so copies and pickles leave it out.

It is found in the class's bytecode: what forward assigns, backward reads, and nothing else reads before assigning it.
So running statistics stay, and so does whatever a forward sets up once.
"""

import copy
from collections.abc import Iterator
from inspect import unwrap
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from fastops._guards import bytecode, kinds
from fastops._guards.bytecode import APPENDING, UNKNOWN, Access, Use

Place = tuple[Any, ...]  # the names and keys after `self`; UNKNOWN stands for any item
Methods = dict[str, list[CodeType]]  # with those of the bases, which super() may reach


def without_kept(kind: type, state: dict[str, Any], spared: set[str]) -> dict[str, Any]:
    """The attributes of a layer of this class, for a copy. The `spared` ones are its buffers and parts."""
    methods = _methods(kind)
    forward, backward = _called_from("forward", methods), _called_from("backward", methods)
    others = [name for name in methods if name not in forward | backward and not name.startswith("__")]
    needed = [place for name in ("forward", *others) for place in _earlier_values(name, methods, ())]
    wanted = [place for place, use in _uses_in(backward, methods) if not _writes(use)]
    initialised = {place for place, use in _uses_in({"__init__"}, methods) if _writes(use)}
    for place in {place for place, use in _uses_in(forward, methods) if _writes(use)}:
        is_for_backward = "backward" not in methods or any(_overlap(place, other) for other in wanted)
        if is_for_backward and place[0] not in spared and not any(_overlap(place, other) for other in needed):
            state = _without(state, place, leaves_none=place[:1] in initialised)
    return state


def _methods(kind: type) -> Methods:
    methods: Methods = {}
    for base in kind.__mro__:
        for name, found in vars(base).items():
            function = found.fget if isinstance(found, property) else found
            function = unwrap(function) if isinstance(function, FunctionType) else None
            if isinstance(function, FunctionType) and not kinds.is_fixed(function) and function.__code__.co_argcount:
                methods.setdefault(name, []).append(function.__code__)
    return methods


def _called_from(start: str, methods: Methods) -> set[str]:
    found, pending = set[str](), [start]
    while pending:
        if (name := pending.pop()) in methods and name not in found:
            found.add(name)
            pending += [each for code in methods[name] for part in _with_nested(code) for each in part.co_names]
            pending = [each for each in pending if each not in ("forward", "backward")]  # those are its children's
    return found


def _with_nested(code: CodeType) -> list[CodeType]:
    return [code, *(each for part in code.co_consts if isinstance(part, CodeType) for each in _with_nested(part))]


def _uses(code: CodeType, self: str) -> Iterator[tuple[Place, Use]]:
    for use in bytecode.analyse(code).uses:
        if use.path.root == self and use.path.steps:
            keys = [step.key if isinstance(step.key, (int, str)) else UNKNOWN for step in use.path.steps]
            yield (*keys[:-1], UNKNOWN) if _writes(use) and use.access is Access.CALL else tuple(keys), use


def _uses_in(names: set[str], methods: Methods) -> list[tuple[Place, Use]]:
    codes = [code for name in names for code in methods.get(name, ())]
    return [each for code in codes for part in _with_nested(code) for each in _uses(part, code.co_varnames[0])]


def _writes(use: Use) -> bool:
    appends = use.access is Access.CALL and len(use.path.steps) > 1 and use.path.steps[-1].key in APPENDING
    return appends or use.access is Access.STORE


def _earlier_values(name: str, methods: Methods, callers: tuple[str, ...]) -> Iterator[Place]:
    """The places that a method may read before it has assigned them."""
    for code in () if name in callers else methods.get(name, ()):
        uses = list(_uses(code, code.co_varnames[0]))
        inner = [place for part in _with_nested(code)[1:] for place, _ in _uses(part, code.co_varnames[0])]
        for place, use in [*uses, *((place, None) for place in inner)]:
            for read in [place, *_earlier_values(place[0], methods, (*callers, name))]:
                stores = [u for p, u in uses if u.access is Access.STORE and UNKNOWN not in p and read[: len(p)] == p]
                if not stores if use is None else not _writes(use) and bytecode.analyse(code).may_reach(use, stores):
                    yield read


def _overlap(first: Place, second: Place) -> bool:
    return all(a == b or a is UNKNOWN or b is UNKNOWN for a, b in zip(first, second))


def _without(holder: Any, place: Place, leaves_none: bool) -> Any:
    """A shallow copy, wherever something has to go."""
    key, items = place[0], holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    if key is UNKNOWN and isinstance(holder, np.ndarray):
        return np.zeros_like(holder)
    if key is UNKNOWN and isinstance(holder, kinds.COLLECTIONS) and hasattr(holder, "clear"):
        (holder := copy.copy(holder)).clear()
    elif key in items and type(items[key]) not in kinds.CONSTANTS and not kinds.is_layer(holder):
        holder = copy.copy(holder)
        items = holder if isinstance(holder, dict) else vars(holder)
        if place[1:] or leaves_none:
            items[key] = _without(items[key], place[1:], False) if place[1:] else None
        else:
            del items[key]
    return holder
