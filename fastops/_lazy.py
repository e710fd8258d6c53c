"""Names that a package imports when they are first used."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any


def names_of(package: dict[str, Any], homes: dict[str, list[str]]) -> Callable[[str], Any]:
    """`__getattr__` for a package, from its globals and the names that each of its modules has."""
    modules = {name: f"{package['__name__']}.{home}" for home, names in homes.items() for name in names}

    def find(name: str) -> Any:
        if name in modules:
            return package.setdefault(name, getattr(import_module(modules[name]), name))
        module = f"{package['__name__']}.{name}"
        try:
            if name.isidentifier():
                return import_module(module)
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
        raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")

    class Package(ModuleType):
        @property
        def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
            """Programs pick a layer with `vars(fo)[name]`, so that and `dir` import everything."""
            for name in package["__all__"]:
                getattr(self, name)
            return package

        def __reduce__(self) -> tuple[Any, ...]:
            """cloudpickle knows only plain modules, and sends those that a function reads to joblib's workers."""
            return import_module, (self.__name__,)

    sys.modules[package["__name__"]].__class__ = Package
    return find
