"""The base of all layers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any, ClassVar, overload

import numpy as np
from numpy.typing import ArrayLike

from fastops._core import native
from fastops._graph.value import Value
from fastops._plan.pipeline import Pipeline
from fastops._run import arguments, custom, randomness, tuples
from fastops._run.calls import CALLS, Calls
from fastops._run.model import Arrays, size_info, sizes
from fastops._run.runner import Owner, Runner
from fastops._support import checks
from fastops._support.arrays import Shape, aligned_copy, aligned_empty
from fastops._trace import traced
from fastops._trace.trace import Trace
from fastops.layers.kept import without_kept
from fastops.layers.state import Stateful
from fastops.parameter import Parameter

_BUILT_IN_METHODS: set[object] = set()  # a forward or backward that is not among these makes a NumPy layer


def _size(name: str, meaning: str) -> Any:
    return property(lambda layer: layer._last_sizes()[name], doc=f"{meaning} in the last forward; 0 before it.")


class Layer(Stateful):
    """A layer holds its parameters, its sizes, and the pipelines of primitives that it runs.

    For a layer of your own, subclass `Module`. To write the gradient by hand, subclass this with `forward(self, x)` and
    `backward(self, dy, *, need_dx=True, accumulate=False)` in NumPy. Attributes that are Parameters or Layers are
    registered under their names.
    """

    _is_module: ClassVar[bool] = False
    _input_count: ClassVar[int] = 1
    _gradient_names: ClassVar[tuple[str, ...]] = ("dy",)
    # The attributes that copies and pickles leave out.
    _never_copied: ClassVar[tuple[str, ...]] = (
        "_runner", "_owner", "_owner_key", "_custom_record", "_traced_reads", "_live_arrays"
    )  # fmt: skip
    _bookkeeping = (*_never_copied, "_version")
    _runner: Runner | None = None  # runs this layer as a model
    _owner: Owner | None = None  # ran it last, as its own model or at `_owner_key` in another
    _owner_key = ""
    _custom_record: custom.CustomRecord | None = None

    def __init_subclass__(cls, built_in: bool = False, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if built_in:
            _BUILT_IN_METHODS.update(() if cls._is_module else (cls.forward, cls.backward))
        elif not {cls.forward, cls.backward} <= _BUILT_IN_METHODS | {Layer.forward, Layer.backward}:
            cls._is_custom = True
            custom.track(cls)

    @overload
    def forward(self, x: ArrayLike, *, taps: None = None) -> np.ndarray: ...
    @overload
    def forward(self, x: ArrayLike, *, taps: Sequence[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]: ...
    def forward(self, x: ArrayLike, *, taps: Sequence[str] | None = None) -> Any:
        """The output or, with `taps`, the output and a dict of those children's outputs."""
        if (calls := CALLS.get()) is not None:
            return calls.call(self, (x,), {}, taps)
        return (self._runner or self._new_runner()).forward(self, (x,), None, taps)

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
        return (self._runner or self._new_runner()).backward(self, dy, (bool(need_dx),), accumulate, taps)[0]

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
        return self._last_run.pipeline(self._owner_key, "pipeline_fwd") if self._last_run else Pipeline()

    @property
    def pipeline_bwd(self) -> Pipeline:
        """Likewise for backward; empty while `need_reset_bwd` is true."""
        return self._last_run.pipeline(self._owner_key, "pipeline_bwd") if self._last_run else Pipeline()

    @property
    def need_reset_bwd(self) -> bool:
        """True until a backward has been planned for the current forward plan."""
        return self._last_run is None or self._last_run.need_reset_bwd()

    def size_info(self) -> str:
        """The name and the sizes, in one line."""
        return size_info(self.name, self._last_sizes())

    def __repr__(self) -> str:
        # An option has its default on the class, where pickles from before it find that too.
        values = {name: getattr(self, name) for name in self._settings}
        settings = [f"{name}={value!r}" for name, value in values.items() if value != getattr(type(self), name, ...)]
        head = f"{type(self).__name__}({', '.join(settings + [f'name={self._name!r}'] * (self._name is not None))})"
        return head + "".join(f"\n{key}: {child!r}" for key, child in self._children().items()).replace("\n", "\n  ")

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

    # What a built-in layer defines.

    def _describe(self, trace: Trace, x: Value) -> Value:
        """Adds this layer's nodes to the graph and returns its output. Raises ValueError for a wrong shape."""
        raise NotImplementedError(f"{self.name}: a layer of your own must define forward and backward")

    def _hand_call_to(self, calls: Calls, /, *args: Any, **kwargs: Any) -> Any:
        """Hands a call to what traces it, or runs it eagerly. A container calls its children here."""
        return calls.built_in(self, args)

    def _on_arrays(self, inputs: Sequence[Any]) -> Any:
        """What `_describe` describes, done now."""
        return self._run_as_model(tuple(inputs), {}, None)

    def _sizes_for(self, x: Shape, y: Shape) -> dict[str, int]:
        return sizes(x, y)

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

    def _create_buffer(self, name: str, array: np.ndarray) -> None:
        """One that kernels read or write."""
        vars(self)[name] = aligned_copy(array, array.dtype)
        self._buffers += (name,)
        self._built_in_state += (name,)

    def _create_weight_and_bias(self, bias: bool) -> None:
        """As PyTorch's Linear and Conv2d do."""
        with checks.blaming(self.name):
            bias = checks.flag("bias", bias)
            bound = prod(self._parameter_shapes()["weight"][1:]) ** -0.5
        self._create_parameter("weight", bound=bound)
        self._create_parameter("bias", bound=bound, present=bias)

    # What the runner calls.

    @property
    def _casts_to(self) -> np.dtype | None:
        """None where the function rule holds."""
        return self.dtype if any(vars(self)[name] is not None for name in self._built_in_state) else self._asked_dtype

    def _value_names(self) -> Collection[str]:
        """What can be tapped in it besides its children."""
        return ()

    def _run_as_model(
        self, args: Arrays, kwargs: dict[str, Any], taps: Any, lean: native.Workspace | None = None
    ) -> Any:
        return self._new_runner().forward(self, args, kwargs, taps, lean)

    def _clean_arguments(self, args: Arrays, kwargs: dict[str, Any]) -> tuple[Arrays, Any]:
        """The arrays of a call, and all else about it that a plan depends on."""
        with checks.blaming(self.name):
            tuples.check_argument(args[0])
            return (arguments.native_array("x", args[0]),), None

    def _describe_cast(self, trace: Trace, inputs: Sequence[Any]) -> Value:
        """`_describe`, after the checks and casts that keep kernels within their arrays."""
        dtype = self._casts_to or traced.float_dtype(inputs)
        self._check_state(dtype)
        return self._describe(trace, *(traced.as_dtype(x, dtype) for x in inputs))

    def _check_state(self, dtype: np.dtype) -> None:
        """Its settings may have been assigned since its parameters and buffers were made."""
        shapes = self._parameter_shapes()
        for name in self._built_in_state:
            held = vars(self)[name]
            if held is not None:
                array = held._data if isinstance(held, Parameter) else held
                checks.same_shape(name, array.shape, shapes[name])
                if array.dtype.kind == "f" and array.dtype != dtype:
                    raise TypeError(f"{name} must have the layer's dtype, {dtype}, got {array.dtype}")

    def _state_values(self, trace: Trace) -> list[Any]:
        """The value of each of its parameters and buffers, or None for an absent one."""
        state = [vars(self)[name] for name in self._built_in_state]
        return [
            trace.parameter(x) if isinstance(x, Parameter) else None if x is None else trace.buffer(x) for x in state
        ]

    def _check_runnable(self) -> None:
        if type(self)._describe is Layer._describe:
            raise NotImplementedError(f"{self.name}: a layer of your own must define both forward and backward")

    def _ran_eagerly(self) -> None:
        self._new_runner().forbid_backward("the last forward ran inside fo.eager(), which keeps nothing for it")

    def _new_runner(self) -> Runner:
        self._check_runnable()
        return vars(self).get("_runner") or vars(self).setdefault("_runner", Runner(self.name))

    @property
    def _last_run(self) -> Owner | custom.CustomRecord | None:
        return self._custom_record or self._owner

    def _last_sizes(self) -> dict[str, int]:
        shapes = self._last_run.shapes(self._owner_key) if self._last_run else None
        return self._sizes_for(*shapes) if shapes else sizes((0,) * 4, (0,) * 4)

    def _dismiss(self, reason: str) -> None:
        for record in self._owner, self._custom_record:
            if record is not None:
                record.dismiss(reason)

    def _run_marks(self) -> list[Any]:
        """Differs after this layer, or any inside it, has run or changed mode."""
        return [
            (layer._training, layer._last_run, layer._last_run and layer._last_run.runs) for _, layer in self._walk()
        ]
