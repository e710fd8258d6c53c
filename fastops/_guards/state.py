"""The objects that traced code has reached outside its trace, and the guards on them.

An object is *known* once it has been reached from outside; what the traced code makes itself is not, and needs no
guard. It has *escaped* once it has gone where no path follows it, as into a local variable or a call. Then all its
items are guarded, and each attribute that any of the code reads of values without a path.
"""

from __future__ import annotations

import gc
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._core.native import ABSENT
from fastops._guards import kinds
from fastops._guards.bytecode import ANY_NAME, UNKNOWN

MOST_OBJECTS = 20_000  # beyond these two, running the Python is likely to be cheaper than comparing
MOST_COMPARED_BYTES = 128 << 20
# Our own properties that are traced themselves, or that `Reads` follows.
FOLLOWED_PROPERTIES = {"T", "data", "dtype", "name", "ndim", "shape", "size", "training"}
_FIXED_NAMES: dict[int, tuple[type, set[str]]] = {}  # by id, each class that no program edits, and its names that count


class Origin(NamedTuple):
    """Where the code reaches something, for messages."""

    text: str
    frame: types.FrameType | None = None
    line: int = 0

    def __str__(self) -> str:
        return self.text + (f" ({self.frame.f_code.co_filename}, line {self.line})" if self.frame else "")


class State:
    def __init__(self) -> None:
        self.origin = Origin("what it reads")  # of all that is reached next
        self.guards: dict[native.Guard, str] = {}  # each with the name of what it guards
        self.unwatchable: str | None = None  # something that was read, and that no guard can cover
        self.known: dict[int, Any] = {}
        self.generators: dict[int, tuple[Any, Any, Origin]] = {}  # with their states
        self.owners: set[int] = set()  # of the known arrays' memory
        self.unchanging: set[int] = set()  # the ids of the arrays in predictors' snapshots
        self.compared_owners: set[int] = set()  # of those whose contents plain NumPy may read or write
        self.cells: dict[str, list[types.CellType]] = defaultdict(list)  # of known functions, by variable
        self._functions: dict[int, dict[types.FunctionType, list[native.Guard]]] = defaultdict(dict)  # by code
        self._first_seen: dict[tuple[Any, int, Any], native.Guard] = {}
        self._escaped: dict[int, tuple[Any, Origin]] = {}
        self._holders: list[tuple[Any, Origin]] = []  # the escaped objects that have attributes
        self._names: set[str] = set()
        self._probed: set[str] = set()
        self._compared_bytes = 0

    def give_up(self, what: str = "") -> None:
        self.unwatchable = self.unwatchable or str(self.origin._replace(text=what or self.origin.text))

    def note(self, kind: type[native.Guard], holder: Any, key: Any = None) -> native.Guard:
        """A guard on the value as the trace first found it. It does not count until it is required."""
        if (place := (kind, id(holder), key)) not in self._first_seen:
            self._first_seen[place] = kind(holder, key)
        return self._first_seen[place]

    def require(self, guard: native.Guard) -> None:
        if guard not in self.guards:
            text, key = self.origin.text, guard.key
            is_part = isinstance(key, str) and key not in text and not key.startswith("__")
            self.guards[guard] = str(self.origin._replace(text=f"{key!r} of {text}" if is_part else text))

    def read(self, kind: type[native.Guard], holder: Any, key: Any = None) -> Any:
        """The guarded value as it is now, or ABSENT."""
        self.require(guard := self.note(kind, holder, key))
        return self.know(guard.fetch())

    def know(self, thing: Any) -> Any:
        if type(thing) in kinds.CONSTANTS or id(thing) in self.known or thing is ABSENT:
            return thing
        self.known[id(thing)] = thing
        if type(thing) is types.FunctionType:
            self._functions[id(thing.__code__)].setdefault(thing, [])
            for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
                self.cells[name].append(cell)
            self.know(vars(thing).get("__wrapped__"))
        elif issubclass(type(thing), np.ndarray):
            self.owners.add(id(owner_of(thing)))
        elif kinds.is_generator(thing):
            self.generators[id(thing)] = thing, kinds.generator_state(thing), self.origin
        return thing

    def is_outside(self, thing: Any) -> bool:
        return id(thing) in self.known or (issubclass(type(thing), np.ndarray) and id(owner_of(thing)) in self.owners)

    def enter(self, code: types.CodeType) -> bool:
        """Guards the known functions of this code, and says whether there are any."""
        functions = self._functions.get(id(code), {})
        for function, ways_to_it in list(functions.items()):
            for guard in self.note(native.FunctionGuard, function), *ways_to_it:
                self.require(guard)
            keywords = function.__kwdefaults__ or {}
            for default in (
                *(function.__defaults__ or ()),
                *(self.read(native.ItemGuard, keywords, k) for k in keywords),
            ):
                self.know(default)
        return bool(functions)

    # Steps along a path. Each gives UNKNOWN where it cannot tell the value, and has then let the holder escape.

    def item(self, holder: Any, key: Any, kind: str = "item") -> Any:
        """`kind` is that of a bytecode.Lookup."""
        method = native.class_attribute(type(holder), {"item": "__getitem__", "get": "get", "len": "__len__"}[kind])
        base = getattr(method, "__objclass__", None)  # of a method that no class written in Python has replaced
        if kind == "len" and base in kinds.COLLECTIONS:
            return self.read(native.CallGuard, holder, len)
        if base is dict and key is not UNKNOWN and (value := self.read(native.ItemGuard, holder, key)) is not ABSENT:
            return value
        if base is dict and key is not UNKNOWN and (kind == "get" or type(holder) is dict):
            return UNKNOWN
        if base in (list, tuple) and type(key) is int and -len(holder) <= key < len(holder):
            if base is list:
                self.require(self.note(native.ContentsGuard, holder))
            return self.know(holder[key])
        self.escape(self.attribute(holder, "get") if kind == "get" else None, holder)
        return UNKNOWN

    def attribute(self, owner: Any, name: Any, is_named: bool = True) -> Any:
        """Unless it `is_named` along a path, the code may never read it of this owner."""
        kind, own = type(owner), native.instance_dict(owner)
        if not isinstance(name, str):
            self.escape(*self._all_attributes(owner), owner)
            return UNKNOWN
        if issubclass(kind, type) and native.class_attribute(owner, name) is not ABSENT:
            return self._bound(owner, name, self.class_attribute(owner, name))
        inherited = native.class_attribute(kind, name)
        hooked = type(native.class_attribute(kind, "__getattribute__")) is types.FunctionType and not kinds.is_layer(
            owner
        )
        if hooked or kinds.is_generator(owner) or kinds.has_hidden_state(owner) or name in kinds.REFLECTING_NAMES:
            return self._opaque_attribute(owner, name)
        if not (kinds.is_layer(owner) or kinds.is_fixed(kind)):  # even these two can be assigned
            self.require(self.note(native.CallGuard, owner, type))
        if own is not None and not issubclass(kind, type) and not hasattr(type(inherited), "__set__"):
            if not (kinds.is_layer(owner) or issubclass(kind, (types.ModuleType, types.FunctionType))):
                self.require(self.note(native.CallGuard, owner, native.instance_dict))
            if name in own.get("_buffers", ()) and kinds.is_layer(owner):
                return UNKNOWN  # it is read as a traced value
            if name not in own and issubclass(kind, types.ModuleType) and is_named:
                with suppress(Exception):  # the code itself will meet it, if it gets so far
                    getattr(owner, name)  # a package may import it at its first use
            if (value := self.read(native.ItemGuard, own, name)) is not ABSENT:
                return value
        return self._bound(owner, name, self.class_attribute(kind, name))

    def class_attribute(self, kind: type, name: str) -> Any:
        """The attribute, and those of the base classes that it hides, which `super()` reaches."""
        definers = [base for base in kind.__mro__ if name in vars(base) and not kinds.is_fixed(base)]
        for base in definers[1:]:
            if not hasattr(type(hidden := self.read(native.ClassGuard, base, name)), "__get__"):
                self.escape(hidden)
        if kinds.is_fixed(kind):
            return self.know(native.class_attribute(kind, name))
        return self.read(native.ClassGuard, kind, name)

    def _bound(self, owner: Any, name: str, found: Any) -> Any:
        """What an attribute of its class gives for `owner`. Python code that this runs is watched by itself."""
        kind = type(found)
        if found is not ABSENT and not hasattr(kind, "__get__"):
            return found
        if kind in (types.MemberDescriptorType, types.GetSetDescriptorType) or kind.__name__ == "_tuplegetter":
            return self._getter(owner, name)
        function = found.fget if kind is property else found.__func__ if kind in (classmethod, staticmethod) else found
        if type(function) is types.FunctionType and function.__globals__.get("__name__", "").startswith("fastops."):
            if kind is property:
                return UNKNOWN if name in FOLLOWED_PROPERTIES else self._getter(owner, name, only_if_steady=True)
            if name == "state_dict":
                self.give_up()
        if type(function) is types.FunctionType and not kinds.is_fixed(function):
            self.know(function), self.know(type(owner))
        else:
            self.escape(found, owner)
        return UNKNOWN

    def _getter(self, owner: Any, name: str, only_if_steady: bool = False) -> Any:
        holder = weakref.proxy(owner) if kinds.is_layer(owner) else owner
        if only_if_steady and not native.Guards([native.AttributeGuard(holder, name)]).hold():
            return UNKNOWN
        value = self.read(native.AttributeGuard, holder, name)
        return UNKNOWN if value is ABSENT else value

    def _opaque_attribute(self, owner: Any, name: str) -> Any:
        if issubclass(type(owner), threading.local) and name in vars(owner):
            return self._getter(owner, name)
        if not kinds.is_generator(owner):
            self.escape(*self._all_attributes(owner), owner)
        return UNKNOWN

    # Escapes.

    def read_names(self, names: Iterable[str], probed: Iterable[str] = ()) -> None:
        """The code reads these attributes of values that have no path, and may find the `probed` ones missing."""
        new = (set(names) - self._names) | (set(probed) - self._probed) & (self._names | set(names))
        self._names.update(names)
        self._probed.update(probed)
        before = self.origin
        for holder, origin in list(self._holders) if new else ():
            self.origin = origin
            self.escape(*self._attributes(holder, new))
        self.origin = before

    def escape(self, *things: Any) -> None:
        pending = list(things)
        while pending:
            thing = pending.pop()
            if type(thing) in kinds.CONSTANTS or thing is UNKNOWN or thing is ABSENT or id(thing) in self._escaped:
                continue
            if len(self._escaped) > MOST_OBJECTS:
                self.give_up()
                return
            self._escaped[id(thing)] = self.know(thing), self.origin
            pending += self._inside(thing)

    def escape_whole(self, thing: Any) -> None:
        """With all its own attributes."""
        self.escape(*[self.attribute(thing, name, False) for name in vars(thing)])

    def compare(self, array: np.ndarray) -> None:
        """Guards an array's contents."""
        if id(array) in self.unchanging:
            return
        self.require(self.note(native.LayoutGuard, array))
        self.compared_owners.add(id(owner_of(array)))
        if guard := self.note_contents(array):
            self.require(guard)
        else:
            self.give_up()

    def note_contents(self, array: np.ndarray) -> native.Guard | None:
        if (native.ChecksumGuard, id(array), None) not in self._first_seen:
            if self._compared_bytes + array.nbytes > MOST_COMPARED_BYTES:
                return None
            self._compared_bytes += array.nbytes
        return self.note(native.ChecksumGuard, array)

    def _inside(self, thing: Any) -> list[Any]:
        """Guards what can change in an object that has escaped, and returns what escapes with it."""
        kind, inside = type(thing), list[Any]()
        if any(thing is each for each in kinds.REFLECTION) or kind in (attrgetter, methodcaller):
            self.read_names([ANY_NAME])
        if kinds.is_generator(thing):
            return []
        if thing is sys.modules or (kind is types.BuiltinFunctionType and kinds.is_impure(thing)):
            self.give_up()
            return []
        if issubclass(kind, np.ndarray):
            self.compare(thing)
            inside += thing.flat if thing.dtype == object else ()
        elif issubclass(kind, kinds.COLLECTIONS):
            inside += self._items(thing)
        elif kind is types.MethodType and type(thing.__func__) is types.FunctionType:
            return [thing.__func__, thing.__self__]
        elif issubclass(kind, weakref.ref):
            return [self.read(native.CallGuard, thing, weakref.ref.__call__)]
        elif kind is ContextVar:
            return [self.read(native.CallGuard, thing, ContextVar.get)]
        elif kinds.has_hidden_state(thing):
            self.give_up()
        elif issubclass(kind, kinds.WRAPPERS) or kind.__name__ == "_lru_cache_wrapper":
            return [part for part in gc.get_referents(thing) if part is not native.instance_dict(thing)]
        elif callable(thing) and hasattr(kind, "__self__"):  # a compiled method
            inside += [] if isinstance(thing.__self__, types.ModuleType) else [thing.__self__]
        if native.instance_dict(thing) is not None or not kinds.is_fixed(kind) or kinds.package_of(kind) == "fastops":
            self._holders.append((thing, self.origin))
            self._know_special_methods(thing if issubclass(kind, type) else kind)
            inside += self._attributes(thing, [ANY_NAME] if kinds.is_read_unwatched(thing) else self._names)
        return inside + _parts(thing) if kinds.is_layer(thing) else inside

    def _items(self, collection: Any) -> list[Any]:
        if not isinstance(collection, (tuple, frozenset)):
            self.require(self.note(native.ContentsGuard, collection))
        if isinstance(collection, OrderedDict):  # its order is not that of its storage
            self.require(self.note(native.CallGuard, collection, tuple))
        if isinstance(collection, defaultdict):
            self.know(collection.default_factory)
        return [*dict.keys(collection), *dict.values(collection)] if isinstance(collection, dict) else list(collection)

    def _know_special_methods(self, kind: type) -> None:
        """Operators call these without naming them. Each is guarded only if it runs."""
        for base in kind.__mro__:
            for name, found in list(vars(base).items()) if not kinds.is_fixed(base) else ():
                function = found.__func__ if type(found) in (classmethod, staticmethod) else found
                if name.startswith("__") and type(function) is types.FunctionType:
                    self.know(function)
                    self._functions[id(function.__code__)][function].append(self.note(native.ClassGuard, kind, name))

    def _attributes(self, owner: Any, names: Iterable[str]) -> list[Any]:
        if self.unwatchable and issubclass(type(owner), types.ModuleType):  # it would lead to a whole package
            return []
        present = _attribute_names(owner)
        if ANY_NAME in names or not kinds.REFLECTING_NAMES.isdisjoint(names):
            return self._all_attributes(owner)
        wanted = [name for name in names if name in present or name in self._probed or name == "__dict__"]
        return [self.attribute(owner, name, False) for name in wanted]

    def _all_attributes(self, owner: Any) -> list[Any]:
        """A library's module is left out, since from there every other would be reached."""
        if issubclass(type(owner), types.ModuleType) and owner.__name__.partition(".")[0] in kinds.LIBRARIES:
            return []
        holder = weakref.proxy(owner) if kinds.is_layer(owner) else owner
        if native.instance_dict(owner) is not None:
            self.require(self.note(native.CallGuard, holder, _own_names))
        if type(native.class_attribute(type(owner), "__getattribute__")) is types.FunctionType:
            return [native.instance_dict(owner)] if not kinds.is_layer(owner) else self._named_attributes(owner)
        return [] if kinds.has_hidden_state(owner) else self._named_attributes(owner)

    def _named_attributes(self, owner: Any) -> list[Any]:
        names = [name for name in _attribute_names(owner) if isinstance(name, str) and not name.startswith("__")]
        return [self.attribute(owner, name, False) for name in names]


def owner_of(array: np.ndarray) -> np.ndarray:
    """The array that it is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _own_names(owner: Any) -> tuple[str, ...]:
    """Without the bookkeeping that all layers have."""
    ours = getattr(owner.__class__, "_bookkeeping", ())
    return tuple(name for name in vars(owner) if name not in ours)


def _attribute_names(owner: Any) -> set[str]:
    """The object's own attributes, those of users' classes, and the slots and properties of ours."""
    names = set(native.instance_dict(owner) or ()).difference(getattr(type(owner), "_bookkeeping", ()))
    for base in (owner if issubclass(type(owner), type) else type(owner)).__mro__:
        if id(base) not in _FIXED_NAMES and kinds.is_fixed(base):
            ours = {"grad", "requires_grad"} if kinds.package_of(base) == "fastops" else set()
            _FIXED_NAMES[id(base)] = base, ours.intersection(vars(base))
        names.update(_FIXED_NAMES[id(base)][1] if id(base) in _FIXED_NAMES else vars(base))
    return names


def _parts(layer: Any) -> list[Any]:
    """Its children and Parameters, which its own methods hand out."""
    values = list((native.instance_dict(layer) or {}).values())
    values += [part for value in values if type(value) is dict for part in value.values()]
    return [value for value in values if kinds.is_layer(value) or hasattr(type(value), "requires_grad")]
