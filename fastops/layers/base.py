"""The base of all layers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial, wraps
from math import prod
from typing import Any, ClassVar, TypeVar, overload
from weakref import ref

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastops._compile import casts
from fastops._core import native
from fastops._graph.value import Value
from fastops._guards import kinds
from fastops._ops.host import Log
from fastops._plan.pipeline import Pipeline
from fastops._plan.stored import Pieces
from fastops._run import arguments, randomness
from fastops._run.arguments import Arrays, StaticArguments
from fastops._run.calls import CALLS, Calls, Tap, TracedCalls, chosen_taps, every_tap, tap_keys, tracing
from fastops._run.eager import EagerCalls, own_copy
from fastops._run.last_run import LastRun, Membership
from fastops._run.randomness import MaskStream
from fastops._run.stage import Stage, Stages
from fastops._run.trace import Trace, trace
from fastops._run.words import Call
from fastops._support import checks, clock, symbolic
from fastops._support.arrays import FLOAT32, FLOAT64, Shape, aligned_copy, aligned_empty
from fastops._support.changes import Change, commit
from fastops._support.keys import check_key, child_path, is_inside
from fastops._trace import structure, traced
from fastops._trace.traced import Traced, active, is_traced
from fastops._trace.tracer import ACTIVE, Frozen, once_a_trace
from fastops.layers import hosting, numpy_layers, state_dicts, tuples
from fastops.layers.kept import without_kept
from fastops.layers.runner import Lean, Runner
from fastops.layers.sizes import debug_logger, size_info, sizes
from fastops.parameter import Parameter

Self = TypeVar("Self", bound="Layer")
LONGEST_LAYER_LIST = 1000  # a longer list holds data, such as a history, unless it starts with a layer or a Parameter
_PLAIN_ARGUMENTS = {Traced, type(None), bool, int, float, symbolic.Size}  # reading one runs none of users' code
_BUILT_IN_METHODS: set[object] = set()  # a forward or backward that is not among these makes a NumPy layer


def _size(name: str, meaning: str) -> Any:
    return property(lambda layer: layer._last_sizes()[name], doc=f"{meaning} in the last forward; 0 before it.")


class Layer:
    """A layer holds its parameters, its sizes, and the pipelines of primitives that it runs.

    For a layer of your own, subclass `Module`. To write the gradient by hand, subclass this with `forward(self, x)` and
    `backward(self, dy, *, need_dx=True, accumulate=False)` in NumPy. Attributes that are Parameters or Layers are
    registered under their names.
    """

    # What kind of layer it is.
    _is_module: ClassVar[bool] = False
    _is_custom: ClassVar[bool] = False  # a NumPy layer
    _input_count: ClassVar[int] = 1
    _dy_name: ClassVar[str] = "dy"
    _settings: ClassVar[Mapping[str, checks.Check]] = {}  # the attributes that plans depend on, each with its check
    _live_settings: ClassVar[tuple[str, ...]] = ()  # plans read these in every run, from `_live_setting`
    _optional_parameters: ClassVar[tuple[str, ...]] = ()  # these may be None

    # Its state, which pickles hold under these names.
    _name: str | None = None
    _asked_dtype: np.dtype | None = None  # only if it was asked for
    _training = True
    _version = 0  # every change that a plan depends on ends in `_changed`, which gives it a new one
    _buffers: tuple[str, ...] = ()  # names
    _built_in_state: tuple[str, ...] = ()  # the parameters and buffers that kernels read; their shapes are fixed

    # What it gathers as it runs, and copies and pickles leave out.
    _runner: Runner | None = None  # runs this layer as a model
    _run_membership: Membership | None = None  # in the model or step that ran it last
    _numpy_run: LastRun | None = None  # a NumPy layer's own
    _separated_at = -1  # the clock when the dropout layers in a NumPy layer were last told apart
    _traced_reads: Collection[str] = ()  # the attributes that users' traced code has read
    _never_copied: ClassVar[tuple[str, ...]] = (
        "_runner", "_run_membership", "_numpy_run", "_separated_at", "_traced_reads", "_live_arrays", "_copies"
    )  # fmt: skip
    _bookkeeping: ClassVar[tuple[str, ...]] = (*_never_copied, "_version")  # no part of the model, so never guarded

    @checks.shared_constructor
    def __init__(self, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        if (tracer := ACTIVE.get()) is not None:
            tracer.made_here[id(self)] = self
        if name is not None:
            self.name = name
        if dtype is not None:
            self.dtype = dtype
        self._changed()

    def __init_subclass__(cls, built_in: bool = False, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if built_in:
            _BUILT_IN_METHODS.update(() if cls._is_module else (cls.forward, cls.backward))
        elif not {cls.forward, cls.backward} <= _BUILT_IN_METHODS | {Layer.forward, Layer.backward}:
            cls._is_custom = True
            for name, around in ("forward", Layer._track_forward), ("backward", Layer._track_backward):
                setattr(cls, name, _tracked(getattr(cls, name), name, around))

    # 1. Forward and backward.

    @overload
    def forward(self, x: ArrayLike, *, taps: None = None) -> np.ndarray: ...
    @overload
    def forward(self, x: ArrayLike, *, taps: Sequence[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]: ...
    def forward(self, x: ArrayLike, *, taps: Sequence[str] | None = None) -> Any:
        """The output or, with `taps`, the output and a dict of those children's outputs."""
        return self._dispatch_call((x,), {}, taps)

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        return self.forward(*inputs, **keywords)

    def backward(
        self,
        dy: ArrayLike | None,
        *,
        need_dx: bool = True,
        accumulate: bool = False,
        taps: Mapping[str, ArrayLike] | None = None,
    ) -> np.ndarray | None:
        """Writes each parameter's `grad`, or adds to it with `accumulate`, and returns the gradient for x.

        `taps` adds gradients at children that the forward tapped; `dy` may then be None.
        """
        return self._backward_as_model(dy, (bool(need_dx),), accumulate, taps)[0]

    # 2. What the last run was like.

    bs = _size("bs", "The batch size")
    ic = _size("ic", "The input's channels")
    ih = _size("ih", "The input's height")
    iw = _size("iw", "The input's width")
    oc = _size("oc", "The output's channels")
    oh = _size("oh", "The output's height")
    ow = _size("ow", "The output's width")

    @property
    def pipeline_fwd(self) -> Pipeline:
        """The primitives of the last forward that this layer has a part in."""
        last_run, path = self._last_run_and_path()
        return last_run.pipeline_fwd(path) if last_run else Pipeline()

    @property
    def pipeline_bwd(self) -> Pipeline:
        """Likewise for backward; empty while `need_reset_bwd` is true."""
        last_run, path = self._last_run_and_path()
        return last_run.pipeline_bwd(path) if last_run else Pipeline()

    @property
    def need_reset_bwd(self) -> bool:
        """True until a backward has been planned for the current forward plan."""
        last_run, _ = self._last_run_and_path()
        return last_run is None or last_run.need_reset_bwd

    def size_info(self) -> str:
        """The name and the sizes, in one line."""
        return size_info(self.name, self._last_sizes())

    def _last_run_and_path(self) -> tuple[LastRun | None, str]:
        """The last run that this layer had a part in, and its path there."""
        if self._numpy_run or not self._run_membership:
            return self._numpy_run, ""
        return self._run_membership.last_run, self._run_membership.path

    def _last_sizes(self) -> dict[str, int]:
        last_run, path = self._last_run_and_path()
        shapes = last_run and last_run.shapes(path)
        return self._sizes_for(*shapes) if shapes else sizes((0,) * 4, (0,) * 4)

    # 3. Its name, dtype and mode.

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
            return Layer.eval(self)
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

    def __repr__(self) -> str:
        """A setting is left out while it has the default that stands on its class."""
        values = {name: getattr(self, name) for name in self._settings}
        settings = [f"{name}={value!r}" for name, value in values.items() if value != getattr(type(self), name, ...)]
        if self._name is not None:
            settings.append(f"name={self._name!r}")
        children = "".join(f"\n{key}: {child!r}" for key, child in self._children().items())
        return f"{type(self).__name__}({', '.join(settings)})" + children.replace("\n", "\n  ")

    # 4. Its parameters, buffers and children.

    def parameters(self) -> list[Parameter]:
        """The parameters of this layer and of all inside it."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """The parameters with their dotted names. One that is shared comes once, under its first name."""
        names: dict[Parameter, str] = {}
        for path, layer in self._layers():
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

    @once_a_trace
    def _own_parameters(self) -> dict[str, Parameter]:
        return {name: value for name, value in vars(self).copy().items() if isinstance(value, Parameter)}

    def _own_buffers(self) -> dict[str, np.ndarray]:
        return {name: vars(self)[name] for name in self._buffers}

    def _own_stream(self) -> MaskStream | None:
        """The stream of its dropout masks or its noise."""
        stream = vars(self).get("_stream")
        return stream if isinstance(stream, MaskStream) else None

    def _children(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).copy().items() if isinstance(value, Layer)}

    def _walk(self) -> Iterator[tuple[str, Layer]]:
        """This layer and all inside it, parents first, with their dotted keys. A shared one comes under each."""
        seen: dict[int, _Place] = {}
        stack: list[tuple[Layer, _Place]] = [(self, ("", None, None))]
        while stack:
            layer, place = stack.pop()
            path = place[0]
            if seen.setdefault(id(layer), place) is not place:
                _check_sharing(self.name, layer, seen[id(layer)], place)
            for name, parameter in layer._own_parameters().items():
                if seen.setdefault(id(parameter), own := (child_path(path, name), layer, place)) is not own:
                    _check_sharing(self.name, parameter, seen[id(parameter)], own)
            yield path, layer
            for key, child in reversed(layer._children().items()):
                stack.append((child, (child_path(path, key), layer, place)))

    @once_a_trace
    def _layers(self) -> list[tuple[str, Layer]]:
        return list(self._walk())

    def _reachable(self) -> Iterator[tuple[str, Any]]:
        """Each layer, Parameter and stream once, with its key: also those in lists that a NumPy layer keeps."""
        stack: list[tuple[str, object]] = [("", self)]
        seen = set()
        while stack:
            path, thing = stack.pop()
            if id(thing) in seen:
                continue
            seen.add(id(thing))
            if isinstance(thing, (Layer, Parameter, MaskStream)):
                yield path, thing
            if isinstance(thing, Layer):
                inside = [*thing._children().items(), *vars(thing).copy().items()]
                stack += [(child_path(path, key), item) for key, item in reversed(inside)]
            elif may_hold_layers(thing):
                stack += [(child_path(path, str(key)), item) for key, item in reversed(items_of(thing).items())]

    def _mask_streams(self) -> Iterator[MaskStream]:
        return (thing for _, thing in self._reachable() if isinstance(thing, MaskStream))

    # 5. State dicts, copies and pickles.

    def state_dict(self) -> dict[str, np.ndarray]:
        """C-contiguous copies of all parameters and buffers, with PyTorch's names and shapes."""
        return {key: array.copy() for key, array in self._live_state().items()}

    def load_state_dict(self, state: Mapping[str, ArrayLike], *, strict: bool = True) -> tuple[list[str], list[str]]:
        """Copies the arrays in, all or none. Returns the missing and the unexpected keys, which `strict` forbids."""
        with checks.blaming(f"{self.name}.load_state_dict"):
            advice = "use convert_weights_from_paddle"
            found = state_dicts.match(self._live_state(), state, strict, self._paddle_views, advice)
        commit(*found.copies)
        return found.missing, found.unexpected

    def convert_weights_from_paddle(self, state: Mapping[str, ArrayLike]) -> None:
        """Loads the state dict of the same network in PaddlePaddle, all or none. uint16 is Paddle's bfloat16."""
        with checks.blaming(f"{self.name}.convert_weights_from_paddle"):
            found = state_dicts.match_paddle(self._paddle_views(), state, strict=True)
        commit(*found.copies)

    def convert_weights_to_paddle(self) -> dict[str, np.ndarray]:
        """A state dict with Paddle's names and shapes."""
        return {key: view.copy() for key, view in self._paddle_views().items()}

    def _own_arrays(self) -> dict[str, np.ndarray]:
        return {name: parameter._data for name, parameter in self._own_parameters().items()} | self._own_buffers()

    def _live_state(self) -> dict[str, np.ndarray]:
        return {child_path(path, name): x for path, layer in self._walk() for name, x in layer._own_arrays().items()}

    def _paddle_views(self) -> dict[str, np.ndarray]:
        return {
            child_path(path, key): view
            for path, layer in self._walk()
            for name, array in layer._own_arrays().items()
            for key, view in layer._in_paddle(name, array).items()
        }

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in self._never_copied}
        if not self._is_custom:
            return state
        return without_kept(type(self), state, {*self._buffers, *self._children(), *self._own_parameters()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A pickle may hand over read-only or shared memory.
        self._storing_buffers({name: aligned_copy(array, array.dtype) for name, array in self._own_buffers().items()})()
        self._changed()

    # 6. What a built-in layer defines, and what it builds that with.

    def _describe(self, x: Value) -> Value:
        """Adds this layer's nodes to the graph and returns its output. Raises ValueError for a wrong shape."""
        raise NotImplementedError(f"{self.name}: a layer of your own must define forward and backward")

    def _parameter_shapes(self) -> dict[str, Shape]:
        """The shapes that its settings ask of its parameters and buffers."""
        return {}

    def _given_integers(self) -> dict[Parameter, Pieces]:
        """Its weights that came from a file as int8, with those integers; or with none, if they must be rounded."""
        return {}

    def _hold_integers(self) -> None:
        """Has those stand for their floats, in a model that becomes a predictor's."""

    def _sizes_for(self, x: Shape, y: Shape) -> dict[str, int]:
        return sizes(x, y)

    def _in_paddle(self, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
        """A view of one of its arrays in Paddle's shape, under each name that Paddle has for it."""
        return {name: array}

    def _create_parameter(self, name: str, *, fill: float = 0, bound: float = 0, present: bool = True) -> None:
        """Constant, or uniform in (-bound, bound); or None."""
        with checks.blaming(self.name):
            shape = self._parameter_shapes()[name]
            data = aligned_empty(shape, self.dtype) if present else None
        if data is not None:
            drawn = bound and not randomness.BLANK.get()
            data[...] = randomness.generator(randomness.WEIGHTS).uniform(-bound, bound, data.shape) if drawn else fill
        self._built_in_state += (name,)
        setattr(self, name, None if data is None else Parameter._around(data.view(), True))

    def _create_weight_and_bias(self, bias: bool) -> None:
        """As PyTorch's Linear and Conv2d do."""
        with checks.blaming(self.name):
            bias = checks.flag("bias", bias)
            bound = prod(self._parameter_shapes()["weight"][1:]) ** -0.5
        self._create_parameter("weight", bound=bound)
        self._create_parameter("bias", bound=bound, present=bias)

    def _create_buffer(self, name: str, array: np.ndarray) -> None:
        """One that kernels read or write."""
        vars(self)[name] = aligned_copy(array, array.dtype)
        self._buffers += (name,)
        self._built_in_state += (name,)

    def _state_values(self) -> list[Any]:
        """The value of each of its parameters and buffers, or None for an absent one."""
        tracer, state = active(), [vars(self)[name] for name in self._built_in_state]
        return [
            tracer.parameter(x) if isinstance(x, Parameter) else None if x is None else tracer.buffer(x) for x in state
        ]

    def _check_state(self, dtype: np.dtype) -> None:
        """Its settings may have been assigned since its parameters and buffers were made."""
        shapes = self._parameter_shapes()
        for name in self._built_in_state:
            if (held := vars(self)[name]) is not None:
                checks.same_shape(name, held.shape, shapes[name])
                if held.dtype.kind == "f" and held.dtype != dtype:
                    raise TypeError(f"{name} must have the layer's dtype, {dtype}, got {held.dtype}")

    def _live_setting(self, name: str) -> np.ndarray:
        return vars(self).setdefault("_live_arrays", {}).setdefault(name, np.array(vars(self)[name], np.float64))

    # 7. Changes. Each is checked and prepared first, and then committed whole.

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
            self._set_built_in_parameter(name, value)
        elif isinstance(value, (Parameter, Layer)) or isinstance(old, (Parameter, Layer)):
            self._set_part(name, value, old)
        elif name in self._traced_reads and not _is_same_constant(value, old) and not _is_property(self, name):
            commit(partial(object.__setattr__, self, name, value), self._changed)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._settings or name in self._built_in_state:
            raise AttributeError(f"{self.name}: {name} cannot be deleted")
        self._check_not_traced(name)
        object.__delattr__(self, name)
        vars(self)["_buffers"] = tuple(other for other in self._buffers if other != name)
        self._changed()

    def _check_not_traced(self, name: str) -> None:
        if (tracer := ACTIVE.get()) is not None and self._version and id(self) not in tracer.made_here:
            raise TypeError(
                f"{self.name}: {name} cannot be assigned in traced code, which runs only once. "
                "Return the value, and assign it outside"
            )

    def _take_setting(self, name: str) -> None:
        if name in self._live_settings:
            self._live_setting(name)[...] = vars(self)[name]
        if name in self._live_settings and name not in self._traced_reads and self._version:
            self._dismiss("a setting has been changed since the forward")
        else:
            self._changed()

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

    def _set_built_in_parameter(self, name: str, value: Any) -> None:
        with checks.blaming(self.name):
            shape = self._parameter_shapes()[name]
            if isinstance(value, Parameter):
                checks.same_shape(name, value.shape, shape)
            elif value is not None or name not in self._optional_parameters:
                given = type(value).__name__
                raise TypeError(f"{name} must be a Parameter, got {given}; to set values, assign to {name}.data")
        conversion = [] if value is None else value._conversion_to(self.dtype)
        commit(*conversion, self._storing(**{name: value}), self._changed)

    def _set_part(self, name: str, value: Any, old: Any) -> None:
        """Assigns a user's Parameter or child, or something else in the place of one."""
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise TypeError(f"{self.name}: {name} must stay a Parameter; to change its values, assign to {name}.data")
        if isinstance(value, Layer) and not self._is_custom and any(layer is self for _, layer in value._walk()):
            raise ValueError(f"{self.name}: {name} would make a cycle, since it holds this layer")
        commit(partial(object.__setattr__, self, name, value), *self._conversion_of(value), self._changed)

    @once_a_trace
    def _inferred_dtype(self) -> np.dtype:
        return next((p.dtype for _, layer in self._walk() for p in layer._own_parameters().values()), FLOAT32)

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
        if self._asked_dtype is None or not isinstance(part, (Parameter, Layer)):
            return []
        return part._conversion_to(self._asked_dtype)

    def _storing(self, /, **attributes: Any) -> Change:
        return partial(vars(self).update, attributes)

    def _storing_buffers(self, buffers: dict[str, np.ndarray]) -> Change:
        return self._storing(**buffers)

    def _note_assignment(self, name: str) -> None:
        if name in self._traced_reads:
            self._changed()

    def _changed(self) -> None:
        vars(self)["_version"] = clock.tick()
        self._dismiss("the model has been changed since the forward")

    def _dismiss(self, reason: str) -> None:
        """A backward for the last forward would no longer be right."""
        for last_run in self._numpy_run, self._run_membership and self._run_membership.last_run:
            if last_run:
                last_run.dismiss(reason)

    # 8. Running as a model: find the stage for the call, or trace it, and hand it to the runner.

    def _dispatch_call(self, args: Arrays, kwargs: dict[str, Any], taps: Any) -> Any:
        """Every forward but a NumPy layer's comes here."""
        calls = CALLS.get()
        if calls is None or isinstance(calls, Lean):
            return self._run_as_model(args, kwargs, taps, calls)
        if isinstance(calls, EagerCalls):
            return self._call_eagerly(calls, args, kwargs, taps)
        return self._call_in_trace(tracing(), args, kwargs, taps)

    def _run_as_model(self, args: Arrays, kwargs: dict[str, Any], taps: Any, lean: Lean | None = None) -> Any:
        runner, keys = self._runner or self._new_runner(), () if taps is None else tap_keys(taps)
        stages = runner.stages if lean is None else runner.lean_stages
        with runner.last_run.gate:
            stage, arrays = self._plan_call(stages, keys, args, kwargs)
            if stage.is_probe:
                runner.last_run.claim(runner.plan.members if runner.plan else stage.members)
                run = partial(runner.forward, lean=lean)
                stage, outputs, runner.log = self._run_probing(stage, stages, keys, arrays, run)
                return stage.results.pack(outputs, taps is not None)
            return stage.results.pack(runner.forward(stage, arrays, lean), taps is not None)

    def _run_probing(
        self, probe: Any, stages: Stages, taps: tuple[str, ...], arrays: Arrays, run: Callable[..., Arrays]
    ) -> tuple[Stage, Arrays, Log]:
        return probe.run_call(arrays, stages.find, partial(self._plan_stage, stages, taps, arrays), run)

    def _backward_as_model(self, dy: Any, wanted: bool | tuple[bool, ...], accumulate: bool, taps: Any) -> Arrays:
        runner = self._runner or self._new_runner()
        if taps is not None and isinstance(taps, Mapping) and runner.plan:
            self._find_taps([key for key in taps if key not in runner.plan.results.taps])  # a KeyError for a wrong name
        return runner.backward(self.name, self._dy_name, dy, wanted, accumulate, taps)

    def _new_runner(self) -> Runner:
        if type(self)._describe is Layer._describe and not self._is_module:
            raise NotImplementedError(f"{self.name}: a layer of your own must define both forward and backward")
        return vars(self).get("_runner") or vars(self).setdefault("_runner", Runner(self.name))

    def _plan_call(
        self, stages: Stages, taps: tuple[str, ...], args: Arrays, kwargs: dict[str, Any]
    ) -> tuple[Stage, Arrays]:
        """Checks the arguments and plans for them. Nothing else changes."""
        stage = None if kwargs else stages.find((native.signature(args), None, taps))
        if stage is not None:
            return stage, args
        arrays, static = self._clean_arguments(args, kwargs)
        return self._plan_stage(stages, taps, arrays, static), arrays

    def _clean_arguments(self, args: Arrays, kwargs: dict[str, Any]) -> tuple[Arrays, StaticArguments | None]:
        """The arrays of a call, and all else about it that a plan depends on."""
        with checks.blaming(self.name):
            if checks.is_sparse(args[0]):
                return arguments.split(args, {})
            tuples.check_argument(args[0])
            return (arguments.native_array("x", args[0]),), None

    def _plan_stage(
        self, stages: Stages, taps: tuple[str, ...], arrays: Arrays, static: StaticArguments | None
    ) -> Stage:
        def record(call: Call) -> Trace:
            function = partial(self._traced_function, taps, stages.frozen)
            inputs = self._inputs_for(call.arrays)
            made = trace(function, inputs, self.dtype, call.static, symbols=call.symbols, is_watched=call.is_watched)
            casts.hoist(made.graph, made.outputs, floats_too=not self._is_module)
            return made

        def build(made: Trace, arrays: Arrays) -> Stage:
            _log_sizes(made.calls)
            return Stage(made, arrays, stages)

        return stages.plan((native.signature(arrays), static, taps), arrays, record, build)

    def _inputs_for(self, arrays: Arrays) -> list[Value | None]:
        """Integers and bools are for a Module or a sparse matrix. Other layers follow the function rule."""
        dtype, inputs = self.dtype, list[Value | None]()
        for x in arrays:
            if (
                x is None
                or self._is_module
                or (x.dtype.kind != "f" and (len(arrays) > self._input_count or self._holds_modules()))
            ):
                inputs.append(arguments.input_for(x, dtype))
            else:
                inputs.append(Value(x.shape, checks.compute_dtype([np.empty(0, x.dtype)])))
        return inputs

    def _holds_modules(self) -> bool:
        return any(layer._is_module for _, layer in self._walk())

    def _traced_function(
        self, taps: tuple[str, ...], frozen: Frozen | None, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """What `trace` records of this model: its result and its taps."""
        calls = tracing()
        if not self._is_module:
            calls.tracer.dtype = FLOAT64  # the function rule, for integers
        calls.tracer.cuts = self if frozen is not None and not taps else None
        is_opaque = frozen is not None and self._is_custom  # a predictor runs its forward; a runner is run by that
        with calls.tracer.serving(frozen):
            self._add_guards(calls, "")
            tapped = chosen_taps({}, taps) if is_opaque else self._find_taps(taps)
            result = self._enter_as_child(calls, *args) if is_opaque else self._enter_within(calls, args, kwargs)
            return result, every_tap(calls.tap_results(tapped), taps)

    # 9. Running inside a trace, or inside an eager block.

    def _call_in_trace(self, calls: TracedCalls, args: Arrays, kwargs: dict[str, Any], taps: Any) -> Any:
        """The results are the caller's own, so an in-place operator reaches no other result, and no tap."""
        tracer, unwatched = calls.tracer, calls.tracer.recorder.unwatched
        was_in_users_code, tracer.in_users_code = tracer.in_users_code, False
        try:
            is_plain = taps is None and _PLAIN_ARGUMENTS.issuperset(map(type, [*args, *kwargs.values()]))
            if is_plain and unwatched(self._is_all_built_in):
                result = unwatched(self._enter_within, calls, args, kwargs)
            else:
                result = self._enter_with_taps(calls, args, kwargs, taps)
        finally:
            tracer.in_users_code = was_in_users_code
        return structure.map_leaves(result, is_traced, lambda y: Traced(y.value))

    @once_a_trace
    def _is_all_built_in(self) -> bool:
        """Whether a call of it runs none of users' code."""
        return not self._users_functions() and all(child._is_all_built_in() for child in self._children().values())

    def _users_functions(self) -> list[Any]:
        """What a call runs that is not our own code, apart from its children's."""
        return [] if kinds.is_fixed(type(self)) else [type(self).forward]

    def _call_eagerly(self, calls: EagerCalls, args: Arrays, kwargs: dict[str, Any], taps: Any) -> Any:
        if calls.nested:
            return arguments.map_data(self._enter_with_taps(calls, args, kwargs, taps), own_copy)
        if not self._holds_modules():
            return self._run_as_model(args, kwargs, taps)
        try:
            return self._enter_with_taps(calls, args, kwargs, taps)
        finally:
            calls.log.clear()
            self._new_runner().last_run.no_backward = (
                "the last forward ran inside fo.eager(), which keeps nothing for it"
            )

    def _enter_with_taps(self, calls: Calls, args: Arrays, kwargs: dict[str, Any], taps: Any) -> Any:
        if taps is None:
            return self._enter_within(calls, args, kwargs)
        tapped, since = self._find_taps(tap_keys(taps)), len(calls.log)
        result = self._enter_within(calls, args, kwargs)
        return result, every_tap(calls.tap_results(tapped, since), list(tapped))

    def _enter_as_child(self, calls: Calls, x: Any) -> Any:
        """A container's call of this layer."""
        if self._is_custom and isinstance(calls, TracedCalls):
            return self._enter_as_host(calls, (x,), {}, as_one_array=True)
        if self._is_custom:
            return calls.note(self, self.forward(np.asarray(x)))
        if self._input_count != 1:
            name = calls.label(self, self.name)
            raise TypeError(f"{name} takes {self._input_count} inputs, so it cannot be in a container")
        return self._enter_within(calls, (x,), {})

    def _enter_as_host(self, calls: TracedCalls, args: Arrays, kwargs: dict[str, Any], as_one_array: bool) -> Any:
        """A NumPy layer's call in a trace."""
        tracer = calls.tracer
        was_in_users_code, tracer.in_users_code = tracer.in_users_code, False
        try:
            self._add_guards(calls)
            outer = calls.enter(self, args, kwargs)
            try:
                result = hosting.add_node(calls, self, args, kwargs)
                if as_one_array:
                    result = hosting.as_one_array(calls, calls.label(self, self.name), result)
                return calls.note(self, result)
            finally:
                calls.leave(outer)
        finally:
            tracer.in_users_code = was_in_users_code

    def _enter_within(self, calls: Calls, args: Arrays, kwargs: dict[str, Any]) -> Any:
        if isinstance(calls, TracedCalls) and calls.paths.get(id(self)) not in calls.members:
            self._add_guards(calls)
            self._join_trace(calls)
        outer = calls.enter(self, args, kwargs)
        try:
            return calls.note(self, self._apply_within(calls, args, kwargs))
        finally:
            calls.leave(outer)

    def _apply_within(self, calls: Calls, args: Arrays, kwargs: dict[str, Any]) -> Any:
        """Its own work. A container calls its children here, and a Module its forward."""
        if not isinstance(calls, TracedCalls):
            return self._on_arrays(args)
        calls.check_not_stacked(args)
        try:
            return Traced(self._describe_checked(args))
        except (TypeError, ValueError):
            with checks.blaming(calls.label(self, self.name)):
                raise

    def _on_arrays(self, inputs: Sequence[Any]) -> Any:
        """What `_describe` describes, done now."""
        return self._run_as_model(tuple(inputs), {}, None)

    def _describe_checked(self, args: Arrays) -> Value:
        for x in args:
            if isinstance(x, tuple) and traced.holds_operands(x):
                raise TypeError(f"it takes one array, but was given {tuples.describe(x)}; {tuples.ADVICE}")
        tracer, inputs = active(), [traced.operand(x, "x") for x in args]
        dtype, first = self._casts_to() or traced.float_dtype(inputs), len(tracer.graph.nodes)
        self._check_state(dtype)
        y = self._describe(*(traced.as_dtype(x, dtype) for x in inputs))
        if tracer.graph.is_serving and any(node.op.writes(node) for node in tracer.graph.nodes[first:]):
            raise TypeError(
                "a predictor would run it in training mode, because its forward reaches it through a closure or "
                "a global, or makes it; make it an attribute, and call it through self"
            )
        return y

    def _casts_to(self) -> np.dtype | None:
        """The dtype that it computes in; None where the function rule holds."""
        return self.dtype if any(vars(self)[name] is not None for name in self._built_in_state) else self._asked_dtype

    def _add_guards(self, calls: TracedCalls, path: str | None = None) -> None:
        """Names this layer and all inside it, and makes the plan depend on them."""
        if id(self) in calls.paths:
            return
        path, tracer, guards = calls.new_path(self.name) if path is None else path, calls.tracer, calls.guards
        layers = self._layers()
        for key, layer in layers:
            if id(layer) not in calls.paths:
                calls.paths[id(layer)] = child_path(path, key)
                if not tracer.graph.is_serving and id(layer) not in tracer.made_here:
                    guards.watch(layer, layer._own_parameters().values())
                    guards.before_each_call += layer._edit_checks()
                    if stream := layer._own_stream():
                        guards.streams[stream] = None
        if not tracer.graph.is_serving and any(layer._is_custom for _, layer in layers):
            guards.streams.update((stream, None) for stream in self._mask_streams() if not stream.awaits_key)

    def _edit_checks(self) -> list[Callable[[], object]]:
        """What a plan must call before each run, so that changes which pass no assignment are noticed."""
        return []

    def _join_trace(self, calls: TracedCalls) -> None:
        """Makes the plan answer for the sizes, pipelines and gradients of this layer and of all inside it."""
        if calls.tracer.graph.is_serving:
            return
        for _, layer in _outside_numpy_layers(self._layers()):
            if id(layer) in calls.guards.marks and (layer is self or not layer._is_custom):
                membership = layer._run_membership or vars(layer).setdefault("_run_membership", Membership())
                calls.members[calls.paths[id(layer)]] = ref(membership)
                calls.parameters.update(dict.fromkeys(layer._own_parameters().values()))

    def _find_taps(self, keys: Sequence[str]) -> dict[str, Tap]:
        layers = _outside_numpy_layers(list(self._walk())) if keys else []
        taps = {path: Tap(layer) for path, layer in layers[1:]}
        for path, layer in layers:
            taps.update((child_path(path, name), Tap(layer, name)) for name in layer._value_names())
        return chosen_taps(taps, keys)

    def _value_names(self) -> Collection[str]:
        """What can be tapped in it besides its children."""
        return ()

    # 10. Running as a NumPy layer, whose forward and backward are the user's.

    def _track_forward(self, last_run: LastRun, forward: numpy_layers.Method, args: Any, kwargs: Any) -> Any:
        if self._separated_at != (now := clock.now):
            randomness.separate(self._mask_streams())
            vars(self)["_separated_at"] = now
        earlier = last_run.report
        result = numpy_layers.run_forward(last_run, self.name, forward, args, kwargs)
        if last_run.report is not earlier and (logger := debug_logger()):
            logger.debug("%s", self.size_info())
        return result

    def _track_backward(self, last_run: LastRun, backward: numpy_layers.Method, args: Any, kwargs: Any) -> Any:
        return numpy_layers.run_backward(last_run, self.name, backward, args, kwargs, self.parameters(), self.zero_grad)

    def _run_marks(self) -> list[Any]:
        """A record that differs after this layer, or any inside it, has run or changed mode."""
        runs = [(layer._training, layer._last_run_and_path()[0]) for _, layer in self._walk()]
        return [(training, last_run, last_run and last_run.changes) for training, last_run in runs]


def _tracked(method: numpy_layers.Method, name: str, around: numpy_layers.Method) -> numpy_layers.Method:
    """Only a NumPy layer's own class does the bookkeeping, not a base class that it reaches through super()."""

    @wraps(method)
    def wrapper(layer: Layer, *args: Any, **kwargs: Any) -> Any:
        if getattr(type(layer), name) is not wrapper:
            return method(layer, *args, **kwargs)
        if isinstance(calls := CALLS.get(), TracedCalls):
            if name == "backward":
                raise TypeError(f"{layer.name}: traced code cannot call a backward; use F.grad")
            return calls.tracer.recorder.unwatched(layer._enter_as_host, calls, args, kwargs, False)
        last_run = layer._numpy_run or vars(layer).setdefault("_numpy_run", LastRun(layer.name))
        with last_run.gate:
            return around(layer, last_run, partial(method, layer), args, kwargs)

    return wrapper


def _log_sizes(calls: TracedCalls) -> None:
    if logger := debug_logger():
        layers = {calls.paths[id(layer)]: layer for layer, _ in calls.log}
        for path, x in calls.input_shapes.items():
            if path in layers:
                shapes = (tuple(map(symbolic.example, shape)) for shape in (x, calls.output_shapes[path]))
                logger.debug("%s", size_info(layers[path].name, layers[path]._sizes_for(*shapes)))


def _outside_numpy_layers(layers: Sequence[tuple[str, Layer]]) -> list[tuple[str, Layer]]:
    """The part of a model's walk that the model runs itself: a NumPy layer, but nothing inside one."""
    found, closed = list(layers[:1]), None
    for path, layer in layers[1:]:
        if closed is None or not is_inside(path, closed):
            found.append((path, layer))
            closed = path if layer._is_custom else None
    return found


_Place = tuple[str, Any, Any]  # where a walk has met something: its path, its parent, and the parent's place


def _ancestry(place: _Place) -> Iterator[tuple[str, Layer]]:
    """Each layer above a place, with the path of its part that leads there."""
    path, parent, above = place
    while parent is not None:
        yield path, parent
        path, parent, above = above


def _check_sharing(model: str, thing: Layer | Parameter, first: _Place, second: _Place) -> None:
    """Gradients add up wherever one plan, or one container, sees all uses. A NumPy layer runs each child apart."""
    apart = [[path for path, above in _ancestry(place) if above._is_custom] for place in (first, second)]
    holders = [{id(above) for _, above in _ancestry(place) if above._is_custom} for place in (first, second)]
    if any(above is thing for _, above in _ancestry(second)):
        problem = "that makes a cycle"
    elif isinstance(thing, Layer) and thing._is_custom:
        problem = "a NumPy layer runs once a call, so each place needs one of its own"
    elif apart[0] != apart[1] and (isinstance(thing, Layer) or holders[0] & holders[1]):
        problem = "a NumPy layer's children cannot share it. Make that layer a Module"
    else:
        return
    kind = "Parameter" if isinstance(thing, Parameter) else "layer"
    raise ValueError(f"{model}: one {kind} occurs twice, as {first[0]!r} and {second[0]!r}; {problem}")


def may_hold_layers(thing: Any) -> bool:
    if not isinstance(thing, (list, tuple, dict)):
        return False
    first = next(iter(thing.values() if isinstance(thing, dict) else thing), None)
    return len(thing) <= LONGEST_LAYER_LIST or isinstance(first, (Layer, Parameter))


def items_of(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _is_same_constant(value: object, old: object) -> bool:
    return type(value) is type(old) and isinstance(value, (int, float, str, np.generic)) and value == old


def _is_property(layer: Layer, name: str) -> bool:
    """For a property, it is what its setter assigns that counts."""
    return isinstance(getattr(type(layer), name, None), property)
