"""Layers whose forward is written in NumPy, traced, and differentiated for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial, wraps
from operator import is_not
from typing import Any
from weakref import WeakMethod

import numpy as np
from numpy.typing import DTypeLike

from fastops._ops import shapes
from fastops._run import arguments
from fastops._run.arguments import Arrays, StaticArguments
from fastops._run.calls import Calls, TracedCalls, tracing
from fastops._run.eager import EagerCalls, eager_argument
from fastops._run.randomness import MaskStream, NoiseStream
from fastops._support import checks
from fastops._support.changes import commit
from fastops._support.keys import label
from fastops._trace import structure, traced
from fastops._trace.traced import Traced
from fastops._trace.tracer import ACTIVE, once_a_trace
from fastops.layers.base import LONGEST_LAYER_LIST, Layer, items_of, may_hold_layers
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
    _known_parts: dict[str, Layer | Parameter] | None = {}  # as last found; None just after unpickling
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
        gradients = self._backward_as_model(dy, bool(need_dx), accumulate, taps)
        if not need_dx or not (plan := self._new_runner().plan):
            return None
        gradients = tuple([dx for dx, is_argument in zip(gradients, plan.is_argument) if is_argument])
        return gradients if len(gradients) > 1 else gradients[0] if gradients else None

    def __setattr__(self, name: str, value: Any) -> None:
        had_lists = may_hold_layers(vars(self).get(name))
        super().__setattr__(name, value)
        if had_lists or may_hold_layers(value):
            self._registered_parts()

    def __getstate__(self) -> dict[str, Any]:
        self._registered_parts()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_known_parts": None})

    @once_a_trace
    def _inferred_dtype(self) -> np.dtype:
        """float64 only if all parameters are, since `np.ones` gives that without being asked."""
        return min((p._data.dtype for p in self.parameters()), default=checks.FLOAT32)

    @once_a_trace
    def _casts_to(self) -> np.dtype | None:
        return self.dtype if self._asked_dtype is not None or self.parameters() else None

    def _apply_within(self, calls: Calls, args: Arrays, kwargs: dict[str, Any]) -> Any:
        if not isinstance(calls, EagerCalls):
            return self._trace_forward(tracing(), args, kwargs)
        dtype = self._casts_to() if calls.nested > 1 else self.dtype
        with checks.blaming(self.name):
            args, kwargs = arguments.map_data((args, kwargs), partial(eager_argument, dtype=dtype))
        return calls.run_users_code(partial(self._users_forward, *args, **kwargs), dtype, self._noise_stream())

    def _trace_forward(self, calls: TracedCalls, args: Arrays, kwargs: dict[str, Any]) -> Any:
        calls.check_not_stacked(args)
        tracer, name, functions = calls.tracer, self.name, self._users_functions()
        with checks.blaming(name):
            leaves: list[Any] = []
            form = structure.flatten((args, kwargs), leaves, arguments.is_data)
            found = [
                x if isinstance(x, float) or checks.is_sparse(x) else traced.operand(x, "an argument") for x in leaves
            ]
            # One without parameters or a dtype of its own follows its arguments, as a built-in layer does.
            widths = [x.dtype for x in found if isinstance(x, Traced) and x.dtype.kind == "f"]
            dtype = (
                tracer.recorder.unwatched(self._casts_to)
                or max(widths, default=None)
                or (tracer.dtype if calls.depth else self.dtype)
            )
            args, kwargs = structure.build(form, (_as_argument(x, dtype) for x in found))
        forward = partial(self._users_forward, *args, **kwargs)
        callee = type(self) if id(self) in tracer.made_here else self  # whose attributes are the trace's own
        with self._reporting_reads(), tracer.users_code(dtype, self._noise_stream()):
            what = f"{name}: the result of forward"
            return calls.run_users_code(forward, what, callee if functions else None, functions)

    def _users_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(self).forward
        return getattr(forward, "__wrapped__", forward)(self, *args, **kwargs)

    def _clean_arguments(self, args: Arrays, kwargs: dict[str, Any]) -> tuple[Arrays, StaticArguments | None]:
        try:
            return arguments.split(args, arguments.in_order(type(self).forward, kwargs))
        except (TypeError, ValueError):
            with checks.blaming(self.name):
                raise

    def _reporting_reads(self) -> AbstractContextManager[None]:
        return reporting_reads()

    def _noise_stream(self) -> MaskStream | None:
        return self._own_stream() or vars(self).setdefault("_stream", NoiseStream())

    @once_a_trace
    def _own_parameters(self) -> dict[str, Parameter]:
        return {key: part for key, part in self._registered_parts().items() if isinstance(part, Parameter)}

    @once_a_trace
    def _children(self) -> dict[str, Any]:
        return {key: part for key, part in self._registered_parts().items() if isinstance(part, Layer)}

    @once_a_trace
    def _registered_parts(self) -> dict[str, Layer | Parameter]:
        """Its Parameters and children by their keys. One that has been put into a list since is taken in now."""
        lists: list[_Seen] = []
        never_copied = self._never_copied
        attributes = {name: value for name, value in vars(self).copy().items() if name not in never_copied}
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
                edited = len(now) > LONGEST_LAYER_LIST or any(_parts_in(items_of(added), "", [], ()))
                items += added
            if edited:
                self._registered_parts()
                return


class BuiltInModule(Module):
    """A built-in layer that takes integers, or several arrays, and so has a Module's rules for its arguments."""

    def _label(self) -> str:
        """How errors name it, while its forward runs."""
        tracer = ACTIVE.get()
        return self.name if tracer is None else label(tracer.graph.layers[0], self.name)


def _as_argument(x: Traced | np.ndarray | float, dtype: np.dtype) -> Any:
    if isinstance(x, float) or checks.is_sparse(x):
        return x
    if x.dtype.kind != "f":
        return Traced(traced.lift(x).value)
    value = traced.as_dtype(x, dtype)
    return Traced(value if isinstance(x, Traced) else shapes.alias(value))  # F.grad tells equal constants apart


def _parts_in(
    items: dict[Any, Any], prefix: str, lists: list[_Seen], above: tuple[int, ...]
) -> Iterator[tuple[str, Layer | Parameter]]:
    """Also appends to `lists` each list or dict that must be watched for new parts.

    That is one which is an attribute, holds a part, or is empty. Any other holds data.
    """
    for key, item in items.items():
        if not isinstance(item, (Layer, Parameter, list, tuple, dict)):
            continue
        parts: list[tuple[str, Any]] = []
        if isinstance(item, (Layer, Parameter)):
            parts = [(f"{prefix}{key}", item)]
        elif may_hold_layers(item) and id(item) not in above:
            inside = items_of(item)
            parts = list(_parts_in(inside, f"{prefix}{key}.", lists, (*above, id(item))))
            if not isinstance(item, tuple) and (parts or not above or not item):
                lists.append((item, list(inside.values())))
        if parts and (not str(key) or "." in str(key)):
            raise ValueError(f"the key {key!r} of a layer or Parameter must not be empty or hold a dot")
        yield from parts


def _traced(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Only the Module's own class is called this way; a base class's forward, through super(), is plain code."""

    @wraps(forward)
    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if type(module).forward is not call:
            return forward(module, *args, **kwargs)
        taps = kwargs.pop("taps", None)
        return module._dispatch_call(args, kwargs, taps)

    return call
