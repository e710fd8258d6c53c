"""Whose code a function is, and how far an object's state can be watched."""

import io
import os
import pickle
import sys
import types
from _random import Random
from collections import deque
from collections.abc import Collection
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from fastops._core.native import Attention

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
LIBRARIES = {"fastops", "numpy", "scipy", *sys.stdlib_module_names}
# What these do shows in no result, though they read clocks and fill caches.
MUTED_PACKAGES = {
    "_frozen_importlib", "_frozen_importlib_external", "_pytest", "abc", "bdb", "importlib", "linecache", "logging",
    "pdb", "re", "traceback", "typing", "warnings",
}  # fmt: skip
# Built-in functions whose results do not follow from their arguments: by module, and by name.
IMPURE_MODULES = {"_socket", "_sqlite3", "nt", "posix", "select", "time"}
IMPURE_NAMES = {"date.today", "datetime.now", "datetime.today", "datetime.utcnow", "open", "start_new_thread"}
IMPURE_NAMES |= {"eval", "exec", "globals", "fromfile", "input", "locals", "start_joinable_thread"}
PURE_NAMES = {"fspath", "sleep", "_path_normpath"}
# With these, code reads attributes that it does not name.
REFLECTION = (getattr, hasattr, vars, dir, attrgetter, methodcaller, pickle.dumps)
REFLECTING_NAMES = {"__getattribute__", "__reduce_ex__"}

COLLECTIONS = (dict, list, set, deque, tuple, frozenset)
CONSTANTS = (type(None), bool, int, float, complex, str, bytes)
# All that these hold is other objects, which the garbage collector can list.
WRAPPERS: tuple[type, ...] = (
    types.MethodType, types.MappingProxyType, types.MethodWrapperType, partial, property, classmethod, staticmethod,
    slice, type({}.keys()), type({}.values()), type({}.items()),
)  # fmt: skip
_STATELESS_NAMES = {"ellipsis", "NotImplementedType", "lock", "RLock", "_abc_data", "_lru_list_elem", "_tuplegetter"}
HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Py_TPFLAGS


def package_of(thing: Any) -> str:
    """The package that defines a class or a function."""
    return str(getattr(thing, "__module__", None) or "builtins").partition(".")[0]


def is_library(thing: Any) -> bool:
    """Whether compiled code of its package is known to keep no state of its own."""
    return package_of(thing) in LIBRARIES


def is_fixed(thing: Any) -> bool:
    """Whether a class or a function is compiled, ours or NumPy's: no program edits it, and its code is not watched."""
    if type(thing) is types.FunctionType:  # a decorator may have given it the module of what it wraps
        return str(thing.__globals__.get("__name__")).partition(".")[0] in ("fastops", "numpy")
    is_python = isinstance(thing, type) and thing.__flags__ & HEAP_TYPE and not thing.__flags__ & IMMUTABLE_TYPE
    return not is_python or package_of(thing) in ("fastops", "numpy")


def is_ours(function: Any) -> bool:
    return package_of(function) == "fastops" and not is_layer(function)


def is_layer(thing: Any) -> bool:
    return hasattr(type(thing), "_is_module")


def is_standard(code: types.CodeType) -> bool:
    return code.co_filename.startswith(("<frozen ", STANDARD_LIBRARY)) and not is_installed(code)


def is_installed(code: types.CodeType) -> bool:
    return "-packages" + os.sep in code.co_filename


def attention_for(module: Any, code: types.CodeType) -> Attention:
    package = str(module).partition(".")[0]
    if package == "fastops" or package.startswith("namedtuple_"):
        return Attention.IGNORED
    if package == "numpy":
        return Attention.BUILTINS
    if package in MUTED_PACKAGES:
        return Attention.MUTED
    return Attention.AS_CALLER if package in sys.stdlib_module_names and is_standard(code) else Attention.WATCHED


def is_impure(builtin: Any) -> bool:
    name = builtin.__qualname__
    return name in IMPURE_NAMES or (builtin.__module__ in IMPURE_MODULES and name not in PURE_NAMES)


def is_output(thing: Any) -> bool:
    if thing is sys.stdout or thing is sys.stderr:
        return True
    return issubclass(type(thing), io.IOBase) and (thing.closed or not thing.readable())


def compiled_base(kind: type) -> type:
    """The first of a class and its bases that is not written in Python."""
    for base in kind.__mro__:
        has_own_new = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if has_own_new or base.__flags__ & IMMUTABLE_TYPE or not base.__flags__ & HEAP_TYPE:
            return base
    return object


def has_hidden_state(thing: Any) -> bool:
    """Whether it can change without a change of its attributes or items, as an iterator or a file can."""
    base = compiled_base(type(thing))
    if issubclass(base, (type, types.ModuleType, types.SimpleNamespace, BaseException, np.ndarray, *COLLECTIONS)):
        return False
    if (
        base in (object, types.FunctionType, *WRAPPERS)
        or base.__name__ in _STATELESS_NAMES
        or base.__name__.endswith("_descriptor")
    ):
        return False
    if callable(thing):
        return not is_library(thing if hasattr(thing, "__module__") else base)
    is_value = base.__hash__ not in (None, object.__hash__) and is_library(base)
    return not (is_value or package_of(base) in ("fastops", "typing") or is_output(thing))


def is_read_unwatched(thing: Any) -> bool:
    """Whether NumPy, whose code is not watched, may read its attributes, or call library code that does."""
    if package_of(kind := type(thing)) == "numpy":
        return not callable(thing) or kind in (np.vectorize, np.poly1d)
    return is_library(kind) and issubclass(kind, Collection)


def is_generator(thing: Any) -> bool:
    """Whether it is a generator of random numbers."""
    if issubclass(type(thing), Random):
        return True
    random = sys.modules.get("numpy.random")
    return random is not None and issubclass(type(thing), (random.Generator, random.RandomState, random.BitGenerator))


def generator_state(generator: Any) -> Any:
    if issubclass(type(generator), Random):
        return Random.getstate(generator), getattr(generator, "gauss_next", None)
    return pickle.dumps(generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator)
