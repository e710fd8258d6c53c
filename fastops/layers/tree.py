"""What a layer is made of: settings, parameters, buffers and children."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastops import _checks
from fastops._changes import Change, commit
from fastops._plan.buffer import aligned_copy
from fastops._run import clock
from fastops._run.wiring import child_path
from fastops.parameter import Parameter

Self = TypeVar("Self", bound="Tree")


class Tree:
    """Every change that a plan depends on passes through here, and ends in `_changed`."""

    # The check of each attribute that a built-in layer's plans depend on; it runs at every assignment.
    _settings: ClassVar[dict[str, _checks.Check]] = {}
    _optional_parameters: ClassVar[tuple[str, ...]] = ()  # these may be None
    _buffers: tuple[str, ...] = ()  # names
    _built_in_state: tuple[str, ...] = ()  # the parameters and buffers that kernels read; their shapes are fixed
    _name: str | None = None
    _asked_dtype: np.dtype | None = None  # only if it was asked for
    _training = True
    _version = 0

    @_checks.shared_constructor
    def __init__(self, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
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
        self._name, self._version = value, clock.tick()

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the parameters. Assigning one converts this layer and all inside it."""
        if self._asked_dtype is not None:
            return self._asked_dtype
        return next((p._data.dtype for p in self.parameters()), _checks.FLOAT32)

    @dtype.setter
    def dtype(self, value: DTypeLike) -> None:
        with _checks.blaming(self.name):
            dtype = _checks.float_dtype("dtype", value)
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
        if not _checks.flag(f"{self.name}.train: mode", mode):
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
        """The parameters with their dotted names."""
        return [
            (child_path(path, name), p) for path, layer in self._walk() for name, p in layer._own_parameters().items()
        ]

    def zero_grad(self) -> None:
        """Sets every `grad` to None. Only `accumulate=True` needs it: otherwise backward overwrites."""
        for parameter in self.parameters():
            parameter.grad = None

    def register_buffer(self, name: str, array: ArrayLike) -> None:
        """Keeps a copy of `array` as the attribute `name`: part of the state dict, but not learned."""
        with _checks.blaming(f"{self.name}.register_buffer"):
            check_key(name)
            if hasattr(self, name) and name not in self._buffers:
                raise ValueError(f"name must be new, but {name!r} is an attribute already")
            copy = np.array(_checks.real_array("array", array), order="C")
        if name in self._buffers:
            setattr(self, name, copy)
        else:
            vars(self).update({name: copy, "_buffers": (*self._buffers, name)})

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if name in self._buffers:
            self._set_buffer(name, value)
        elif name in self._settings:
            with _checks.blaming(self.name):
                value = self._settings[name](name, value)
            if value != old or name not in vars(self):
                commit(self._storing(**{name: value}), self._changed)
        elif name in self._built_in_state:
            with _checks.blaming(self.name):
                self._check_parameter(name, value)
            conversion = [] if value is None else value._conversion_to(self.dtype)
            commit(*conversion, self._storing(**{name: value}), self._changed)
        elif isinstance(value, (Parameter, Tree)) or isinstance(old, (Parameter, Tree)):
            self._set_part(name, value, old)
        else:
            object.__setattr__(self, name, value)

    def _set_buffer(self, name: str, value: Any) -> None:
        old = vars(self)[name]
        with _checks.blaming(self.name):
            if name in self._built_in_state:  # plans hold its address
                old[...] = _checks.shaped_array(name, value, old.shape, old.dtype)
            elif value is not old:
                vars(self)[name] = np.array(_checks.real_array(name, value), order="C")

    def _set_part(self, name: str, value: Any, old: Any) -> None:
        """Assigns a custom layer's Parameter or child, or something else in the place of one."""
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise TypeError(f"{self.name}: {name} must stay a Parameter; to change its values, assign to {name}.data")
        commit(partial(object.__setattr__, self, name, value), *self._conversion_of(value), self._changed)

    def __delattr__(self, name: str) -> None:
        if name in self._settings or name in self._built_in_state:
            raise AttributeError(f"{self.name}: {name} cannot be deleted")
        object.__delattr__(self, name)
        self._buffers = tuple(other for other in self._buffers if other != name)
        self._changed()

    def _check_parameter(self, name: str, value: Any) -> None:
        shape = self._parameter_shapes()[name]
        if value is None and name in self._optional_parameters:
            return
        if not isinstance(value, Parameter):
            raise TypeError(
                f"{name} must be a Parameter, got {type(value).__name__}; to set values, assign to {name}.data"
            )
        _checks.same_shape(name, value._data.shape, shape)

    def _storing(self, /, **attributes: Any) -> Change:
        return partial(vars(self).update, attributes)

    def _conversion_to(self, dtype: np.dtype) -> list[Change]:
        """Makes the arrays of this layer and of all inside it in another dtype, and returns what puts them in place."""
        changes: list[Change] = []
        for _, layer in self._walk():
            for parameter in layer._own_parameters().values():
                changes += parameter._conversion_to(dtype)
            floats = {name: array for name, array in layer._own_buffers().items() if array.dtype.kind == "f"}
            buffers = {name: aligned_copy(array, dtype) for name, array in floats.items() if array.dtype != dtype}
            changes += layer._storing(_asked_dtype=dtype, **buffers), layer._changed
        return changes

    def _conversion_of(self, part: object) -> list[Change]:
        """A new Parameter or child takes the dtype that this layer was given."""
        if self._asked_dtype is None or not isinstance(part, (Parameter, Tree)):
            return []
        return part._conversion_to(self._asked_dtype)

    def _parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes that a built-in layer's settings ask of its parameters."""
        return {}

    def _changed(self) -> None:
        self._version = clock.tick()
        self._dismiss("the model has been changed since the forward")

    def _dismiss(self, reason: str) -> None:
        """Called when a backward for the last forward would no longer be right."""

    def _own_parameters(self) -> dict[str, Parameter]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Parameter)}

    def _own_buffers(self) -> dict[str, np.ndarray]:
        return {name: vars(self)[name] for name in self._buffers}

    def _children(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tree)}

    def _walk(self) -> Iterator[tuple[str, Any]]:
        """This layer and all inside it, parents first, with their dotted keys."""
        seen: dict[int, str] = {}

        def once(thing: Any, path: str) -> None:
            if id(thing) in seen:
                kind = "Parameter" if isinstance(thing, Parameter) else "layer"
                raise ValueError(
                    f"{self.name}: one {kind} occurs twice, as {seen[id(thing)]!r} and {path!r}; "
                    f"each place needs a {kind} of its own"
                )
            seen[id(thing)] = path

        stack: list[tuple[str, Tree]] = [("", self)]
        while stack:
            path, layer = stack.pop()
            once(layer, path)
            for name, parameter in layer._own_parameters().items():
                once(parameter, child_path(path, name))
            yield path, layer
            stack += [(child_path(path, key), child) for key, child in reversed(layer._children().items())]


def check_key(key: Any) -> None:
    if not isinstance(key, str):
        raise TypeError(f"a name must be a str, got {key!r}")
    if not key or "." in key:
        raise ValueError(f"a name must not be empty or hold a dot, which separates the levels of a key; got {key!r}")
