"""Layers whose forward is written in NumPy, traced, and differentiated for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from operator import is_not
from typing import Any
from weakref import WeakMethod

import numpy as np
from numpy.typing import DTypeLike

from fastops._guards import kinds
from fastops._run import arguments
from fastops._run.calls import CALLS, Calls
from fastops._run.model import Arrays, label
from fastops._run.randomness import MaskStream, NoiseStream
from fastops._support import checks
from fastops._support.changes import commit
from fastops._trace.trace import ACTIVE
from fastops.layers.base import Layer
from fastops.layers.holder import LONGEST_LAYER_LIST, contents, is_searched
from fastops.layers.tree import Tree
from fastops.layers.watching import reporting_reads
from fastops.parameter import Parameter

_Seen = tuple[Any, list[object]]  # a list or a dict, with the items that it had


class Module(Layer, built_in=True):
    """Subclass this, and write `forward` with NumPy's functions, `fastops.functional` and other layers.

    It is traced, and runs as one pipeline until what it read changes; `backward` is derived. Layers and Parameters are
    registered as attributes, and inside lists, tuples and dicts. docs/tracing.md says what can be written.
    """

    _is_module = True
    _never_copied = (*Layer._never_copied, "_known_parts", "_known_lists")
    _bookkeeping = (*_never_copied, "_version")
    _known_parts: dict[str, Tree | Parameter] | None = {}  # as last found; None just after unpickling
    _known_lists: list[_Seen] = []

    @checks.shared_constructor
    def __init__(self, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self._noise_stream()

    def __init_subclass__(cls, **keywords: Any) -> None:
        if cls.backward is not Module.backward:
            raise TypeError(
                f"{cls.__name__}: a Module's backward is derived. To write one by hand, subclass fo.Layer instead"
            )
        super().__init_subclass__(built_in=True, **keywords)
        if cls.forward is not Module.forward:
            cls.forward = _traced(cls.forward)  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes arrays, numbers and settings; returns an array, or a tuple, list or dict of them."""
        raise NotImplementedError(f"{self.name}: a Module must define forward")

    def backward(self, dy: Any, *, need_dx: bool = True, accumulate: bool = False, taps: Any = None) -> Any:
        """As a Layer's. `dy` has the structure of the result, with None for no gradient.

        Returns dx, or a tuple of them for several array arguments, with None for integer and bool ones.
        """
        runner = self._runner or self._new_runner()
        gradients = runner.backward(self, dy, bool(need_dx), accumulate, taps)
        if not need_dx:
            return None
        gradients = tuple([dx for dx, is_argument in zip(gradients, runner.last.is_argument) if is_argument])
        return gradients if len(gradients) > 1 else gradients[0] if gradients else None

    def __setattr__(self, name: str, value: Any) -> None:
        had_lists = is_searched(vars(self).get(name))
        super().__setattr__(name, value)
        if had_lists or is_searched(value):
            self._registered_parts()

    def __getstate__(self) -> dict[str, Any]:
        self._registered_parts()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_known_parts": None})

    def _inferred_dtype(self) -> np.dtype:
        """float64 only if all parameters are, since `np.ones` gives that without being asked."""
        return min((p._data.dtype for p in self.parameters()), default=checks.FLOAT32)

    @property
    def _casts_to(self) -> np.dtype | None:
        return self.dtype if self._asked_dtype is not None or self.parameters() else None

    def _hand_call_to(self, calls: Calls, /, *args: Any, **kwargs: Any) -> Any:
        return calls.module(self, args, kwargs)

    def _users_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(self).forward
        return getattr(forward, "__wrapped__", forward)(self, *args, **kwargs)

    def _users_functions(self) -> list[Any]:
        """What a call runs that is not our own code."""
        return [] if kinds.is_fixed(type(self)) else [type(self).forward]

    def _clean_arguments(self, args: Arrays, kwargs: dict[str, Any]) -> tuple[Arrays, Any]:
        try:
            return arguments.split(args, arguments.in_order(type(self).forward, kwargs))
        except (TypeError, ValueError):
            with checks.blaming(self.name):
                raise

    def _check_runnable(self) -> None:
        """Its forward says so itself if it is missing."""

    def _reporting_reads(self) -> AbstractContextManager[None]:
        return reporting_reads()

    def _noise_stream(self) -> MaskStream | None:
        return self._own_stream() or vars(self).setdefault("_stream", NoiseStream())

    def _own_parameters(self) -> dict[str, Parameter]:
        return {key: part for key, part in self._registered_parts().items() if isinstance(part, Parameter)}

    def _children(self) -> dict[str, Any]:
        return {key: part for key, part in self._registered_parts().items() if isinstance(part, Tree)}

    def _registered_parts(self) -> dict[str, Tree | Parameter]:
        """Its Parameters and children by their keys. One that has been put into a list since is taken in now."""
        lists: list[_Seen] = []
        attributes = {name: value for name, value in vars(self).copy().items() if name not in self._never_copied}
        with checks.blaming(self.name):
            found = dict(_parts_in(attributes, "", lists, ()))
        known = found if self._known_parts is None else self._known_parts
        storing = self._storing(_known_parts=found, _known_lists=lists)
        # It has no version yet if its __init__ left out super()'s.
        if self._version and list(found) == list(known) and not any(map(is_not, found.values(), known.values())):
            storing()
            return found
        old = set(map(id, known.values()))
        conversions = [change for part in found.values() if id(part) not in old for change in self._conversion_of(part)]
        commit(*conversions, storing, self._changed)
        return found

    def _edit_checks(self) -> list[Callable[[], object]]:
        method = WeakMethod(self._notice_edits)
        return [lambda: (notice := method()) and notice()] if self._known_lists else []

    def _notice_edits(self) -> None:
        for container, items in self._known_lists:
            now = container.values() if isinstance(container, dict) else container
            edited = any(map(is_not, now, items)) or len(now) < len(items)
            if not edited and len(now) > len(items):  # a history that grows must not cost a whole search at each step
                added = list(now)[len(items) :]
                edited = len(now) > LONGEST_LAYER_LIST or any(_parts_in(contents(added), "", [], ()))
                items += added
            if edited:
                self._registered_parts()
                return


class BuiltInModule(Module):
    """A built-in layer that takes integers, or several arrays, and so has a Module's rules for its arguments."""

    def _label(self) -> str:
        """How errors name it, while its forward runs."""
        trace = ACTIVE.get()
        return self.name if trace is None else label(trace.graph.layers[0], self)


def _parts_in(
    items: dict[Any, Any], prefix: str, lists: list[_Seen], above: tuple[int, ...]
) -> Iterator[tuple[str, Tree | Parameter]]:
    """Appends to `lists` those in which parts may yet turn up: all but the filled, inner ones that have none."""
    for key, item in items.items():
        parts: list[tuple[str, Any]] = []
        if isinstance(item, (Tree, Parameter)):
            parts = [(f"{prefix}{key}", item)]
        elif is_searched(item) and id(item) not in above:
            inside = contents(item)
            parts = list(_parts_in(inside, f"{prefix}{key}.", lists, (*above, id(item))))
            if not isinstance(item, tuple) and (parts or not above or not item):
                lists.append((item, list(inside.values())))
        if parts and (not str(key) or "." in str(key)):
            raise ValueError(f"the key {key!r} of a layer or Parameter must not be empty or hold a dot")
        yield from parts


def _traced(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Only the Module's own class is called this way; a base class's forward, through super(), is plain code."""

    @functools.wraps(forward)
    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if type(module).forward is not call:
            return forward(module, *args, **kwargs)
        taps = kwargs.pop("taps", None)
        if (calls := CALLS.get()) is not None:
            return calls.call(module, args, kwargs, taps)
        return (module._runner or module._new_runner()).forward(module, args, kwargs, taps)

    return call
