"""A NumPy layer inside a trace: a host node whose inputs are its arguments and its Parameters."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import ref

import numpy as np

from fastops._core import native
from fastops._graph.graph import Gradients, Node, NoDerivative
from fastops._graph.value import Value
from fastops._ops import host, sums
from fastops._ops.host import LOG, Results
from fastops._run.calls import TracedCalls
from fastops._run.randomness import MaskStream
from fastops._support import symbolic
from fastops._support.arrays import Shape
from fastops._trace import structure, traced
from fastops._trace.hosts import UsersCall
from fastops._trace.traced import Traced
from fastops.layers import tuples
from fastops.layers.runner import KeptNothing, Lean
from fastops.parameter import Parameter


class NumPyLayer(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def forward(self) -> Callable[..., Any]: ...
    @property
    def backward(self) -> Callable[..., Any]: ...
    def parameters(self) -> list[Parameter]: ...
    def _run_marks(self) -> list[Any]: ...
    def _mask_streams(self) -> Iterator[MaskStream]: ...


def add_node(calls: TracedCalls, layer: NumPyLayer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Stands in for the layer's forward."""
    tracer, name = calls.tracer, calls.label(layer, layer.name)
    if tracer.graph.for_file:
        raise TypeError(
            f"export: {name} is a NumPy layer, whose code a file cannot hold. "
            "Make it a subclass of fo.Module, and delete its backward"
        )
    if tracer.bodies or (not tracer.graph.is_serving and any(ran is layer for ran, _ in calls.log)):
        raise TypeError(
            f"{name} is a NumPy layer, which keeps one forward for its backward. So it can run only once a call, "
            "and not inside F.scan or F.cond. Make it a Module, or use fo.custom_op"
        )
    call = (_Served if tracer.graph.is_serving else _LayerCall)(calls, layer, name, args, kwargs)
    results = call.add_node(*map(tracer.parameter, call.parameters))
    calls.numpy_results.update((y.value, (call.number, place)) for place, y in enumerate(results))
    return call.nested(results)


class UnequalResults(TypeError, ValueError):
    """They cannot be stacked, and no built-in layer takes a tuple."""


def as_one_array(calls: TracedCalls, name: str, result: Any) -> Traced:
    """In a container a tuple is stacked, but only a NumPy layer can unpack it again."""
    if isinstance(result, Traced):
        return result
    if not isinstance(result, tuple):
        raise TypeError(f"{name}: the result of forward must be an array, got a {type(result).__name__}")
    returned = f"{name}: it returned {tuples.describe(result)}, but"
    if not all(symbolic.agree(np.shape(part), np.shape(result[0])) for part in result):
        raise UnequalResults(f"{returned} a container or a built-in layer takes one array; {tuples.ADVICE}")
    stacked = traced.lift(result)
    calls.stacked[stacked.value] = f"{returned} a built-in layer comes next and takes one array; {tuples.ADVICE}"
    return stacked


class _Handover(NamedTuple):
    """What a forward leaves for its backward."""

    layer: NumPyLayer
    marks: list[Any]
    shapes: list[Shape]  # of its array arguments
    draws: list[np.ndarray]  # the state of each stream inside it

    def is_current(self) -> bool:
        return self.layer._run_marks() == self.marks


class _LayerCall(UsersCall):
    def __init__(
        self, calls: TracedCalls, layer: NumPyLayer, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(name, args, kwargs)
        self.layer = ref(layer)  # its model owns the plan
        self.made_here = calls.tracer.made_here.get(id(layer))  # then nothing else keeps it
        self.parameters = [] if calls.tracer.graph.is_serving else layer.parameters()
        self.streams = [stream.state for stream in layer._mask_streams()]
        # The call's own arguments, and other NumPy layers' results, arrive in whatever dtype they have.
        entries = {id(entry): place for place, entry in enumerate(calls.entries)}
        self.sources = tuple([entries.get(id(x), calls.numpy_results.get(x.value)) for x in self.operands])

    @property
    def shown(self) -> str:
        return getattr(self.layer(), "name", self.name)

    def identity(self) -> Hashable:
        return super().identity(), id(self.layer()), self.sources

    def __call__(self, *arrays: np.ndarray) -> Results:
        layer, inputs = self.layer(), self._inputs(arrays)
        assert layer is not None
        result, draws = self._forward(layer, inputs), [state.copy() for state in self.streams]
        LOG.get().handovers[self.number] = _Handover(layer, layer._run_marks(), [x.shape for x in inputs], draws)
        return result

    def replay(self, logged: Results) -> Results:
        """A stream that it shares with a layer outside has been set back with that one's draws."""
        for state, draws in zip(self.streams, LOG.get().handovers[self.number].draws):
            state[...] = draws
        return logged

    def _inputs(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        log, inputs = LOG.get(), []
        for x, dtype, source in zip(arrays, self.dtypes, self.sources):
            if source is None:
                inputs.append(x.astype(dtype))
            else:
                own = log.arguments[source] if isinstance(source, int) else log.results[source[0]].arrays[source[1]]
                inputs.append(own.copy(order="K"))
        return inputs

    def _forward(self, layer: NumPyLayer, inputs: Sequence[np.ndarray]) -> Results:
        result = tuples.forward_on_own(layer, *structure.build(self.form, iter(inputs)))
        return self.results_of(result, lambda x: not tuples.holds_arrays(x) and not isinstance(x, dict))

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Value | None) -> Gradients:
        seeds = sums.or_zeros(gradients, node.outputs)
        return host.BACKWARD(*seeds, callee=self, like=node.inputs)

    def backward(self, wanted: Sequence[bool], *gradients: np.ndarray) -> list[np.ndarray | None]:
        """The program stores the Parameters' gradients, so the layer finds none, and leaves theirs as they were."""
        log = LOG.get()
        layer, _, shapes, _ = log.handovers[self.number]
        need_dx, dy = any(wanted[: len(shapes)]), self.nested([each.copy(order="K") for each in gradients])
        earlier = [None if p._grad is None else p._grad.copy() for p in self.parameters]
        try:
            for parameter in self.parameters:
                parameter._grad = None
            dx = layer.backward(dy, need_dx=need_dx, accumulate=log.accumulates)
            own = [None if p._grad is None else p._grad.copy() for p in self.parameters]
        finally:
            for parameter, grad in zip(self.parameters, earlier):
                parameter.grad = grad
        log.unreached.update(p for p, grad in zip(self.parameters, own) if grad is None)
        if not need_dx:
            return [*[None] * len(shapes), *own]
        if len(shapes) > 1 and not (isinstance(dx, (tuple, list)) and len(dx) == len(shapes)):
            raise TypeError(f"{self.name}: backward must return a tuple of {len(shapes)}, one for each array argument")
        parts = zip(dx if len(shapes) > 1 else [dx], shapes, wanted)
        return [*(self.checked_gradient(part, shape, "x") if want else None for part, shape, want in parts), *own]


class _Served(_LayerCall):
    """In a predictor. The layer keeps state on itself, so each running call borrows a copy."""

    def __call__(self, *arrays: np.ndarray) -> Results:
        original = self.layer()
        copies = vars(original).get("_copies") or vars(original).setdefault("_copies", _Copies())
        try:
            layer = copies.idle.pop()
        except IndexError:
            layer = copy.deepcopy(original)
        is_lean, forward = not copies.runs_backward, partial(self._forward, layer, self._inputs(arrays))
        try:
            results = Lean(copies.workspace).in_charge_of(forward) if is_lean else forward()
        except KeptNothing:
            if not is_lean:
                raise
            copies.runs_backward = True
            return self(*arrays)
        results = results._replace(arrays=[y.copy(order="K") for y in results.arrays])  # the next call may reuse them
        copies.idle.append(layer)
        return results

    def replay(self, logged: Results) -> Results:
        return logged

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Value | None) -> Gradients:
        raise NoDerivative(
            f"{self.name} is a NumPy layer in a predictor, which keeps nothing for its backward. "
            "Call the model itself, or F.detach the predictor's result"
        )


class _Copies:
    def __init__(self) -> None:
        self.idle: list[NumPyLayer] = []
        self.workspace = native.Workspace(256 << 20)  # for the layer's children
        self.runs_backward = False  # its forward calls a child's backward
