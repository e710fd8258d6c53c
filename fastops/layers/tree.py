"""Changing what a layer is made of: its settings, mode, dtype, parameters, buffers and children."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastops._run.model import child_path
from fastops._run.model_trace import ModelTrace
from fastops._support import checks, clock
from fastops._support.arrays import aligned_copy
from fastops._support.changes import Change, commit
from fastops._trace.trace import ACTIVE
from fastops.layers.holder import Holder
from fastops.parameter import Parameter

Self = TypeVar("Self", bound="Tree")


class Tree(Holder):
    """Every change that a plan depends on passes through here, and ends in `_changed`."""

    # The check of each attribute that a built-in layer's plans depend on; it runs at every assignment.
    _settings: ClassVar[dict[str, checks.Check]] = {}
    _optional_parameters: ClassVar[tuple[str, ...]] = ()  # these may be None
    _live_settings: ClassVar[tuple[str, ...]] = ()  # plans read these in every run, from `_live_setting`
    _built_in_state: tuple[str, ...] = ()  # the parameters and buffers that kernels read; their shapes are fixed
    _name: str | None = None
    _asked_dtype: np.dtype | None = None  # only if it was asked for
    _training = True
    _version = 0
    _traced_reads: Collection[str] = ()  # the attributes that users' traced code has read

    @checks.shared_constructor
    def __init__(self, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        if isinstance(trace := ACTIVE.get(), ModelTrace):
            trace.made_here[id(self)] = self
        if name is not None:
            self.name = name
        if dtype is not None:
            self.dtype = dtype
        self._changed()

    @property
    def name(self) -> str:
        """For messages and `size_info`; by default the class's name."""
        return type(self).__name__ if self._name is None else self._name

    @name.setter
    def name(self, value: str) -> None:
        if not isinstance(value, str):
            raise TypeError(f"{self.name}: name must be a str, got {value!r}")
        vars(self).update(_name=value, _version=clock.tick())

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the parameters. Assigning one converts this layer and all inside it."""
        return self._inferred_dtype() if self._asked_dtype is None else self._asked_dtype

    @dtype.setter
    def dtype(self, value: DTypeLike) -> None:
        with checks.blaming(self.name):
            dtype = checks.float_dtype("dtype", value)
        commit(*self._conversion_to(dtype))

    @property
    def training(self) -> bool:
        """This layer's own mode; `train` and `eval` set that of its children too."""
        return self._training

    @training.setter
    def training(self, value: bool) -> None:
        if bool(value) != self._training:
            dismiss = partial(self._dismiss, "the mode has changed since the forward")
            commit(self._storing(_training=bool(value)), clock.tick, dismiss)

    def train(self: Self, mode: bool = True) -> Self:
        """Switches this layer and all inside it to training mode; `train(False)` is `eval()`."""
        if not checks.flag(f"{self.name}.train: mode", mode):
            return Tree.eval(self)
        self.training = True
        for child in self._children().values():
            child.train()
        return self

    def eval(self: Self) -> Self:
        """Switches to eval mode: batch norm uses its running statistics, and dropout does nothing."""
        self.training = False
        for child in self._children().values():
            child.eval()
        return self

    def parameters(self) -> list[Parameter]:
        """The parameters of this layer and of all inside it."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """The parameters with their dotted names. One that is shared comes once, under its first name."""
        names: dict[Parameter, str] = {}
        for path, layer in self._walk():
            for name, parameter in layer._own_parameters().items():
                names.setdefault(parameter, child_path(path, name))
        return [(name, parameter) for parameter, name in names.items()]

    def named_children(self) -> list[tuple[str, Any]]:
        """The layers directly inside this one, with their keys."""
        return list(self._children().items())

    def zero_grad(self) -> None:
        """Sets every `grad` to None. Only `accumulate=True` needs it: otherwise backward overwrites."""
        for parameter in self.parameters():
            parameter.grad = None

    def register_buffer(self, name: str, array: ArrayLike) -> None:
        """Keeps a copy of `array` as the attribute `name`: part of the state dict, but not learned."""
        with checks.blaming(f"{self.name}.register_buffer"):
            check_key(name)
            if hasattr(self, name) and name not in self._buffers:
                raise ValueError(f"name must be new, but {name!r} is an attribute already")
            copy = self._buffer_from("array", array)
        if name in self._buffers:
            setattr(self, name, copy)
        else:
            self._check_not_traced(name)
            commit(self._storing(**{name: copy}, _buffers=(*self._buffers, name)), partial(self._note_assignment, name))

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if ACTIVE.get() is not None and not (name == "training" and bool(value) == self._training):
            self._check_not_traced(name)
        if name in self._buffers:
            self._set_buffer(name, value)
        elif name in self._settings:
            with checks.blaming(self.name):
                value = self._settings[name](name, value)
            if value != old or name not in vars(self):
                commit(self._storing(**{name: value}), partial(self._take_setting, name))
        elif name in self._built_in_state:
            with checks.blaming(self.name):
                self._check_parameter(name, value)
            conversion = [] if value is None else value._conversion_to(self.dtype)
            commit(*conversion, self._storing(**{name: value}), self._changed)
        elif isinstance(value, (Parameter, Tree)) or isinstance(old, (Parameter, Tree)):
            self._set_part(name, value, old)
        elif name in self._traced_reads and not _is_same_constant(value, old) and not _is_property(self, name):
            commit(partial(object.__setattr__, self, name, value), self._changed)
        else:
            object.__setattr__(self, name, value)

    def _check_not_traced(self, name: str) -> None:
        trace = ACTIVE.get()
        if isinstance(trace, ModelTrace) and self._version and id(self) not in trace.made_here:
            raise TypeError(
                f"{self.name}: {name} cannot be assigned in traced code, which runs only once. "
                "Return the value, and assign it outside"
            )

    def _note_assignment(self, name: str) -> None:
        if name in self._traced_reads:
            self._changed()

    def _take_setting(self, name: str) -> None:
        if name in self._live_settings:
            self._live_setting(name)[...] = vars(self)[name]
        if name in self._live_settings and name not in self._traced_reads and self._version:
            self._dismiss("a setting has been changed since the forward")
        else:
            self._changed()

    def _live_setting(self, name: str) -> np.ndarray:
        return vars(self).setdefault("_live_arrays", {}).setdefault(name, np.array(vars(self)[name], np.float64))

    def _buffer_from(self, name: str, value: Any) -> np.ndarray:
        """A NumPy layer's is an ordinary array. Plans may hold the address of any other, so it cannot be resized."""
        array = checks.real_array(name, value)
        return np.array(array, order="C") if self._is_custom else aligned_copy(array, array.dtype)

    def _set_buffer(self, name: str, value: Any) -> None:
        old = vars(self)[name]
        with checks.blaming(self.name):
            if name in self._built_in_state:  # plans hold its address
                old[...] = checks.shaped_array(name, value, old.shape, old.dtype)
            elif value is not old:
                new = self._buffer_from(name, value)
                if name in self._traced_reads and (new.shape, new.dtype) == (old.shape, old.dtype):
                    old[...] = new  # the plans stay
                else:
                    commit(self._storing(**{name: new}), partial(self._note_assignment, name))

    def _set_part(self, name: str, value: Any, old: Any) -> None:
        """Assigns a custom layer's Parameter or child, or something else in the place of one."""
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise TypeError(f"{self.name}: {name} must stay a Parameter; to change its values, assign to {name}.data")
        if isinstance(value, Tree) and not self._is_custom and any(layer is self for _, layer in value._walk()):
            raise ValueError(f"{self.name}: {name} would make a cycle, since it holds this layer")
        commit(partial(object.__setattr__, self, name, value), *self._conversion_of(value), self._changed)

    def __delattr__(self, name: str) -> None:
        if name in self._settings or name in self._built_in_state:
            raise AttributeError(f"{self.name}: {name} cannot be deleted")
        self._check_not_traced(name)
        object.__delattr__(self, name)
        vars(self)["_buffers"] = tuple(other for other in self._buffers if other != name)
        self._changed()

    def _check_parameter(self, name: str, value: Any) -> None:
        shape = self._parameter_shapes()[name]
        if value is None and name in self._optional_parameters:
            return
        if not isinstance(value, Parameter):
            raise TypeError(
                f"{name} must be a Parameter, got {type(value).__name__}; to set values, assign to {name}.data"
            )
        checks.same_shape(name, value._data.shape, shape)

    def _storing(self, /, **attributes: Any) -> Change:
        return partial(vars(self).update, attributes)

    def _storing_buffers(self, buffers: dict[str, np.ndarray]) -> Change:
        return self._storing(**buffers)

    def _conversion_to(self, dtype: np.dtype) -> list[Change]:
        """Makes the arrays of this layer and of all inside it in another dtype, and returns what puts them in place."""
        changes: list[Change] = []
        for parameter in self.parameters():
            changes += parameter._conversion_to(dtype)
        for _, layer in self._walk():
            floats = {name: array for name, array in layer._own_buffers().items() if array.dtype.kind == "f"}
            buffers = {name: aligned_copy(array, dtype) for name, array in floats.items() if array.dtype != dtype}
            changes += layer._storing(_asked_dtype=dtype), layer._storing_buffers(buffers), layer._changed
        return changes

    def _conversion_of(self, part: object) -> list[Change]:
        """A new Parameter or child takes the dtype that this layer was given."""
        if self._asked_dtype is None or not isinstance(part, (Parameter, Tree)):
            return []
        return part._conversion_to(self._asked_dtype)

    def _inferred_dtype(self) -> np.dtype:
        return next((p._data.dtype for p in self.parameters()), checks.FLOAT32)

    def _edit_checks(self) -> list[Callable[[], object]]:
        """What a plan must call before each run, so that changes which pass no assignment are noticed."""
        return []

    def _parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes that a built-in layer's settings ask of its parameters."""
        return {}

    def _changed(self) -> None:
        vars(self)["_version"] = clock.tick()
        self._dismiss("the model has been changed since the forward")

    def _dismiss(self, reason: str) -> None:
        """Called when a backward for the last forward would no longer be right."""


def _is_same_constant(value: object, old: object) -> bool:
    return type(value) is type(old) and isinstance(value, (int, float, str, np.generic)) and value == old


def _is_property(layer: Tree, name: str) -> bool:
    """Then it is what its setter assigns that counts."""
    return isinstance(getattr(type(layer), name, None), property)


def check_key(key: Any) -> None:
    if not isinstance(key, str):
        raise TypeError(f"a name must be a str, got {key!r}")
    if not key or "." in key:
        raise ValueError(f"a name must not be empty or hold a dot, which separates the levels of a key; got {key!r}")
