"""The base of all layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, ClassVar, overload

import numpy as np
from numpy.typing import ArrayLike

from fastops import _checks
from fastops._plan.buffer import Shape, aligned_copy, aligned_empty
from fastops._plan.graph import Graph, Value
from fastops._plan.nodes.elementwise import Cast
from fastops._plan.pipeline import Pipeline
from fastops._run import compiled, custom, randomness
from fastops._run.runner import Runner
from fastops._run.wiring import Wiring
from fastops.layers.state import Stateful
from fastops.parameter import Parameter

LONGEST_LAYER_LIST = 1000  # a longer list in a NumPy layer holds data, such as a history, and is not searched


def _size(name: str, meaning: str) -> Any:
    return property(lambda layer: layer._last_sizes()[name], doc=f"{meaning} in the last forward; 0 before it.")


class Layer(Stateful):
    """A layer holds its parameters, its sizes, and the pipelines of primitives that it runs.

    For a layer of your own, subclass this with `forward(self, x)` and
    `backward(self, dy, *, need_dx=True, accumulate=False)` in NumPy. Attributes that are Parameters or Layers are
    registered under their names.
    """

    _is_custom: ClassVar[bool] = False
    _input_count: ClassVar[int] = 1
    _gradient_names: ClassVar[tuple[str, ...]] = ("dy",)
    _runner: Runner | None = None  # runs this layer as a model
    _owner: Runner | None = None  # ran it last, as its own model or at `_owner_key` in another
    _owner_key = ""
    _custom_record: custom.CustomRecord | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if any(not method.__module__.startswith("fastops.layers.") for method in (cls.forward, cls.backward)):
            cls._is_custom = True
            custom.track(cls)

    @overload
    def forward(self, x: ArrayLike, *, taps: None = None) -> np.ndarray: ...
    @overload
    def forward(self, x: ArrayLike, *, taps: Sequence[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]: ...
    def forward(self, x: ArrayLike, *, taps: Sequence[str] | None = None) -> Any:
        """The output or, with `taps`, the output and a dict of those children's outputs.

        Leave `x` unchanged until `backward`.
        """
        return (self._runner or self._new_runner()).forward(self, (x,), taps)

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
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
        return self._witness.pipeline(self._owner_key, "pipeline_fwd") if self._witness else Pipeline()

    @property
    def pipeline_bwd(self) -> Pipeline:
        """Likewise for backward; empty while `need_reset_bwd` is true."""
        return self._witness.pipeline(self._owner_key, "pipeline_bwd") if self._witness else Pipeline()

    @property
    def need_reset_bwd(self) -> bool:
        """True until a backward has been planned for the current forward plan."""
        return self._witness is None or self._witness.need_reset_bwd()

    def size_info(self) -> str:
        """The name and the sizes, in one line."""
        return compiled.size_info(self.name, self._last_sizes())

    def __repr__(self) -> str:
        settings = [f"{name}={getattr(self, name)!r}" for name in self._settings]
        head = f"{type(self).__name__}({', '.join(settings + [f'name={self._name!r}'] * (self._name is not None))})"
        return head + "".join(f"\n{key}: {child!r}" for key, child in self._children().items()).replace("\n", "\n  ")

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in vars(self).items()
            if key not in ("_runner", "_owner", "_owner_key", "_custom_record")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, array in self._own_buffers().items():  # a pickle may hand over read-only or shared memory
            vars(self)[name] = aligned_copy(array, array.dtype)
        self._changed()

    # What a built-in layer defines.

    def _describe(self, graph: Graph, x: Value) -> Value:
        """Adds this layer's nodes to the graph and returns its output. Raises ValueError for a wrong shape."""
        raise NotImplementedError(f"{self.name}: a layer of your own must define forward and backward")

    def _wire(self, wiring: Wiring, path: str, inputs: tuple[int, ...]) -> int:
        return wiring.step(self, path, inputs)

    def _refresh(self) -> None:
        """Called before a forward if any model, or the seed, has changed since the last one."""

    def _running_state(self) -> list[np.ndarray]:
        """The arrays that a forward changes."""
        return list(self._own_buffers().values())

    def _sizes_for(self, x: Shape, y: Shape) -> dict[str, int]:
        return compiled.sizes(x, y)

    def _create_parameter(self, name: str, *, fill: float = 0, bound: float = 0) -> None:
        """Constant, or uniform in (-bound, bound)."""
        with _checks.blaming(self.name):
            data = aligned_empty(self._parameter_shapes()[name], self.dtype)
        data[...] = randomness.generator(randomness.WEIGHTS).uniform(-bound, bound, data.shape) if bound else fill
        self._built_in_state += (name,)
        setattr(self, name, Parameter(data))

    def _create_buffer(self, name: str, array: np.ndarray) -> None:
        """One that kernels read or write."""
        vars(self)[name] = aligned_copy(array, array.dtype)
        self._buffers += (name,)
        self._built_in_state += (name,)

    def _create_weight_and_bias(self, bias: bool) -> None:
        """As PyTorch's Linear and Conv2d do."""
        with _checks.blaming(self.name):
            bias = _checks.flag("bias", bias)
            bound = prod(self._parameter_shapes()["weight"][1:]) ** -0.5
        self._create_parameter("weight", bound=bound)
        self._create_parameter("bias", bound=bound if bias else 0)
        if not bias:
            setattr(self, "bias", None)  # noqa: B010

    # What the runner calls.

    @property
    def _casts_to(self) -> np.dtype | None:
        """None where the function rule holds."""
        return self.dtype if self._built_in_state else self._asked_dtype

    def _describe_cast(self, graph: Graph, inputs: list[Value]) -> Value:
        """`_describe`, after the checks and casts that keep kernels within their arrays."""
        dtype = self._casts_to or np.result_type(*(value.dtype for value in inputs))
        shapes = self._parameter_shapes()
        for name in self._built_in_state:
            held = getattr(self, name)
            if held is not None:
                array = held._data if isinstance(held, Parameter) else held
                _checks.same_shape(name, array.shape, shapes[name])
                if array.dtype.kind == "f" and array.dtype != dtype:
                    raise TypeError(f"{name} must have the layer's dtype, {dtype}, got {array.dtype}")
        return self._describe(graph, *(x if x.dtype == dtype else graph.add(Cast(x, dtype)) for x in inputs))

    def _new_runner(self) -> Runner:
        if type(self)._describe is Layer._describe:
            raise NotImplementedError(f"{self.name}: a layer of your own must define both forward and backward")
        return vars(self).get("_runner") or vars(self).setdefault("_runner", Runner(self.name))

    @property
    def _witness(self) -> Runner | custom.CustomRecord | None:
        return self._custom_record or self._owner

    def _last_sizes(self) -> dict[str, int]:
        shapes = self._witness.shapes(self._owner_key) if self._witness else None
        return self._sizes_for(*shapes) if shapes else compiled.sizes((0,) * 4, (0,) * 4)

    def _dismiss(self, reason: str) -> None:
        for witness in self._owner, self._custom_record:
            if witness is not None:
                witness.dismiss(reason)

    def _mask_streams(self) -> Iterator[randomness.MaskStream]:
        """Those of all dropout layers inside this one, also in the lists and dicts of NumPy layers."""
        stack: list[object] = [self]
        seen = set()
        while stack:
            if id(thing := stack.pop()) in seen:
                continue
            seen.add(id(thing))
            if isinstance(thing, randomness.MaskStream):
                yield thing
            elif isinstance(thing, Layer):
                stack += reversed([*thing._children().values(), *vars(thing).values()])
            elif isinstance(thing, (list, tuple, dict)) and len(thing) <= LONGEST_LAYER_LIST:
                stack += reversed(thing.values() if isinstance(thing, dict) else thing)

    def _run_marks(self) -> list[Any]:
        """Differs after this layer, or any inside it, has run or changed mode."""
        return [(layer._training, layer._witness, layer._witness and layer._witness.runs) for _, layer in self._walk()]
