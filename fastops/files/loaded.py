"""The Module that a model file becomes. Its forward goes through the file's steps, and is traced like any other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from fastops._core import native
from fastops._graph.graph import OPS
from fastops._graph.schema import MOST_AXES
from fastops._graph.value import Value
from fastops._ops.elementwise import cast
from fastops._plan.stored import Pieces, StandIn, StoredWeights
from fastops._run import arguments
from fastops._run.arguments import Arrays, StaticArguments
from fastops._run.calls import CALLS, Calls
from fastops._run.randomness import MaskStream
from fastops._run.trace import trace
from fastops._support import checks, symbolic
from fastops._support.arrays import BOOL, FLOAT32, INT64, Shape
from fastops._support.changes import Change
from fastops._support.keys import child_path
from fastops._trace import structure, traced
from fastops._trace.traced import Traced, active
from fastops._trace.tracer import ACTIVE, Tracer
from fastops.files.listing import END_LOOP, LOOPS, MOST_NODES, Listing, Name, Port, Step, Tensor, describe
from fastops.layers.base import Layer
from fastops.layers.module import Module
from fastops.parameter import Parameter

MOST_TRACED_NODES = 5 * MOST_NODES  # that the steps come to: a gradient or an unrolled recurrence makes many
_RESTORING = Lock()


class TrialOver(Exception):
    """The check of a file as it loads can go no further. The first call checks the rest."""


class Pass(NamedTuple):
    """One trace's way through the steps."""

    steps: Iterator[tuple[int, Step]]  # those that are left
    values: dict[Name, Any]
    path: str
    is_trial: bool
    earlier_values: int  # of the graph
    taken: Iterator[int]  # counts its steps


class LoadedModel(Module):
    """Takes its `inputs` by position or by name, and returns an array or a tuple. It always has eval behaviour.

    Its state has the file's keys, which are any text, so they are not attributes.
    """

    # Weights that a file has as int8 are stand-ins until anything but `freeze` asks for them. From then on, these are
    # the checksums of their floats, and their integers.
    _awaits_floats = False
    _integers: dict[str, tuple[int, Pieces]] = {}
    _optional_inputs: dict[str, Port] = {}  # each has a tensor as its default, and can be given by name

    def __init__(self, listing: Listing, tensors: dict[Name, Tensor]) -> None:
        """The arrays of parameters and buffers must be aligned and contiguous, and become its own."""
        listing.check_references(tensors)
        parameters, arrays = dict[str, Parameter](), dict[str, np.ndarray]()
        for array, role, keys, _ in tensors.values():
            if role == "buffer":
                arrays.update(dict.fromkeys(keys, array))
            elif keys:
                parameters.update(dict.fromkeys(keys, Parameter._around(array, role == "parameter")))
        self._parameters, self._arrays, self._listing = parameters, arrays, listing
        self._keys = {name: each.keys[0] for name, each in tensors.items() if each.keys}
        self._constants = {name: each.array for name, each in tensors.items() if not each.keys}
        self._integers = {
            keys[0]: (native.checksum(array), pieces)
            for array, _, keys, pieces in tensors.values()
            if pieces is not None and not isinstance(array, StandIn)
        }
        Layer.__init__(self, name=listing.name)  # without a stream of noise, whose generator is slow to import

    @property
    def inputs(self) -> list[Port]:
        """The name, dtype and shape of each, in order."""
        return [port for _, port in self._listing.inputs]

    @property
    def outputs(self) -> list[Port]:
        return [port for _, port in self._listing.outputs]

    @property
    def value_names(self) -> Collection[str]:
        """What `taps` can name, in the order of the graph."""
        return self._listing.taps.keys()

    def forward(self, *given: Any) -> Any:  # type: ignore[override]
        calls, tracer = CALLS.get(), ACTIVE.get()
        assert calls is not None
        if tracer is None:  # under fo.eager(): it has no code of its own to debug
            calls.values[id(self)] = lambda name: self._run_as_model(given, {}, [name])[1][name]
            return self._run_as_model(given, {}, None)
        values = self._trace_steps(tracer, given)
        calls.values[id(self)] = lambda name: self._handed_out(values[self._listing.taps[name]])
        results = self._results(values)
        return results[0] if len(results) == 1 else tuple(results)

    # What each kind of file defines.

    def _apply_step(self, step: Step, inputs: list[Any], run: Pass) -> Sequence[Any]:
        """The step's outputs. Raises ValueError for what does not fit."""
        raise NotImplementedError

    def _apply_loop(
        self, step: Step, inputs: list[Any], values: dict[Name, Any], trace_body: Callable[[], Step | None]
    ) -> tuple[Sequence[Name], Sequence[Any]]:
        """The names that the loop's last step gives, and their values."""
        raise NotImplementedError

    def _handed_out(self, value: Any) -> Traced:
        """A step's output as a traced value, for a result or a tap."""
        raise NotImplementedError

    def _steps_to_trace(self, tracer: Tracer, values: dict[Name, Any]) -> Iterator[tuple[int, Step]]:
        return enumerate(self._listing.steps)

    def _is_cheap_to_try(self, step: Step, inputs: list[Any]) -> bool:
        return True

    # Tracing.

    def _float_dtype(self, stored: np.dtype) -> np.dtype:
        """Once the model has been given another dtype, all its floats have that."""
        return stored if stored.kind != "f" or self.dtype == self._listing.dtype else self.dtype

    def _sources(self, tracer: Tracer, given: Sequence[Any]) -> dict[Name, Any]:
        values: dict[Name, Any] = {None: None, **self._constants}
        for name, key in self._keys.items():
            if key in (parameters := self._registered_parts()):
                values[name] = Traced(tracer.parameter(parameters[key]))
            else:
                buffer = tracer.buffer(self._arrays[key])
                values[name] = Traced(cast(buffer, BOOL) if self._arrays[key].dtype == BOOL else buffer)
        optional = given[-1] if len(given) > len(self.inputs) else {}
        ports = [*self._listing.inputs, *((name, self._optional_inputs[name]) for name in optional)]
        for (name, port), x in zip(ports, [*given[: len(self.inputs)], *optional.values()]):
            with checks.blaming(f"{self.name}: input {port.name!r}"):
                values[name] = self._argument(x, port)
        return values

    def _argument(self, given: Any, port: Port) -> Traced:
        x = traced.lift(given)
        check_shape(x.shape, port)
        if x.dtype.kind == "f" and port.dtype.kind in "iu" and not symbolic.is_empty(x.shape):
            raise TypeError(f"it must hold integers, got dtype {x.dtype}; convert it with astype(int)")
        if port.dtype.kind == "f":
            return x.astype(self._float_dtype(np.promote_types(port.dtype, np.float32)))
        return x.astype(bool if port.dtype.kind == "b" else INT64)

    def _trace_steps(self, tracer: Tracer, given: Sequence[Any], is_trial: bool = False) -> dict[Name, Any]:
        """Adds the steps to the graph, and returns every value by its name."""
        values, (path,) = self._sources(tracer, given), tracer.graph.layers
        steps, earlier = self._steps_to_trace(tracer, values), len(tracer.graph.producers)
        self._trace_until_end(Pass(steps, values, path, is_trial, earlier, count()))
        tracer.graph.layers = (path,)
        return values

    def _trace_until_end(self, run: Pass) -> Step | None:
        """Of the listing, or of the loop that it is in, whose last step it then returns."""
        graph, values = active().graph, run.values
        for index, step in run.steps:
            if step.operator == END_LOOP:
                return step
            graph.layers = (child_path(run.path, step.label),)
            inputs = [values[name] for name in step.inputs]
            names: Sequence[Name] = step.outputs
            if run.is_trial and not self._is_cheap_to_try(step, inputs):
                raise TrialOver
            try:
                if step.operator in LOOPS:
                    names, outputs = self._apply_loop(step, inputs, values, partial(self._trace_until_end, run))
                else:
                    outputs = self._apply_step(step, inputs, run)
                if any(name is not None for name in names[len(outputs) :]):
                    raise ValueError(f"it has {len(outputs)} outputs, but {len(names)} are listed")
                if any(getattr(y, "ndim", 0) > MOST_AXES for y in outputs):
                    raise ValueError(f"a value may have at most {MOST_AXES} axes")
                if max(len(graph.producers) - run.earlier_values, next(run.taken)) > MOST_TRACED_NODES:
                    raise ValueError(f"the graph comes to more than {MOST_TRACED_NODES:,} operations")
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                raise ValueError(f"{self.name}: {describe(index, step)}: {error}") from None
            values.update((name, y) for name, y in zip(names, outputs) if name is not None)
        return None

    def _results(self, values: dict[Name, Any]) -> list[Traced]:
        return [self._result(values[name], port) for name, port in self._listing.outputs]

    def _result(self, value: Any, port: Port) -> Traced:
        y = self._handed_out(value)
        if port.dtype.kind == "b":
            return y.astype(bool)
        if port.dtype.kind == "f":
            return Traced(cast(y.value, self._float_dtype(port.dtype)))
        return Traced(cast(cast(y.value, INT64), port.dtype))

    def _finish_loading(self, shapes: Sequence[Shape] | None) -> None:
        if shapes is not None:
            self._try_out(shapes)
        vars(self)["_awaits_floats"] = self._has_stand_ins()

    def _has_stand_ins(self) -> bool:
        return any(isinstance(p._data, StandIn) for p in self._parameters.values())

    def _try_out(self, shapes: Sequence[Shape]) -> None:
        """Traces it for inputs of these shapes, so that every step is checked now. Nothing is planned."""
        dtype = self.dtype

        def run(*given: Traced) -> None:
            with active().users_code(dtype, self._noise_stream()):
                self._results(self._trace_steps(active(), given, is_trial=True))

        try:
            dtypes = [dtype if port.dtype.kind == "f" else INT64 for port in self.inputs]
            trace(run, [*map(Value, shapes, dtypes)], dtype, file_ops=OPS)
        except TrialOver:
            return
        except (TypeError, ValueError) as error:
            raise ValueError(f"its graph is damaged or not supported: {error}") from None

    # Being a Module.

    def _bind(self, args: Arrays, kwargs: dict[str, Any]) -> Arrays:
        """One argument for each input, in order, and then a dict of any optional ones."""
        ports, given = self._listing.inputs, list[Any]()
        if self._optional_inputs and args and isinstance(args[-1], dict):  # they have been bound before
            args, kwargs = args[:-1], {**args[-1], **kwargs}
        optional = {name: x for name, x in kwargs.items() if name in self._optional_inputs}
        structure.flatten(args, given, lambda x: x is not None and not isinstance(x, tuple))  # as an LSTM's (h, c)
        names = [port.name for _, port in ports]
        if len(given) > len(ports) or kwargs.keys() - optional.keys() != set(names[len(given) :]):
            got = f"{len(given)} by position" + (f" and {list(kwargs)}" if kwargs else "")
            raise TypeError(f"{self.name}: it takes the inputs {names}, got {got}")
        given += [kwargs[name] for name in names[len(given) :]]
        with checks.blaming(self.name):
            bound = tuple(self._bound(port.name, x) for (_, port), x in zip(ports, given))
            return (*bound, {name: self._bound(name, x) for name, x in optional.items()}) if optional else bound

    def _bound(self, name: str, x: Any) -> Any:
        return x if isinstance(x, float) or traced.holds_operands(x) else arguments.native_array(f"input {name!r}", x)

    def _clean_arguments(self, args: Arrays, kwargs: dict[str, Any]) -> tuple[Arrays, StaticArguments | None]:
        return super()._clean_arguments(self._bind(args, kwargs), {})

    def _apply_within(self, calls: Calls, args: Arrays, kwargs: dict[str, Any]) -> Any:
        return super()._apply_within(calls, self._bind(args, kwargs), {})

    def _value_names(self) -> Collection[str]:
        return self.value_names

    def __getstate__(self) -> dict[str, Any]:
        return Layer.__getstate__(self)  # a Module's would ask for the floats

    def _children(self) -> dict[str, Any]:
        return {}

    def _registered_parts(self) -> dict[str, Any]:
        if self._awaits_floats:
            self._restore_floats()
        return self._parameters

    def _restore_floats(self) -> None:
        with _RESTORING:
            integers = dict(self._integers)
            for key, p in self._parameters.items():
                if isinstance(stand_in := p._data, StandIn):
                    p._hold(floats := stand_in.stored.floats())
                    integers[key] = native.checksum(floats), stand_in.stored.pieces
            vars(self).update(_integers=integers, _awaits_floats=False)

    def _hold_integers(self) -> None:
        for p, pieces in self._given_integers().items():
            p._hold(StandIn.of(StoredWeights(p.shape, None if pieces else p._data, pieces)))
        vars(self).update(_integers={}, _awaits_floats=False)

    def _given_integers(self) -> dict[Parameter, Pieces]:
        found = [(self._parameters[key], *known) for key, known in self._integers.items()]
        return {
            p: pieces if native.checksum(p._data) == checksum else {}  # it has been trained since
            for p, checksum, pieces in found
            if p.dtype == FLOAT32
        }

    def _own_buffers(self) -> dict[str, np.ndarray]:
        return self._arrays

    def _storing_buffers(self, buffers: dict[str, np.ndarray]) -> Change:
        return partial(self._arrays.update, buffers)

    def _inferred_dtype(self) -> np.dtype:
        return self._listing.dtype

    def _casts_to(self) -> np.dtype:
        return self.dtype

    def _noise_stream(self) -> MaskStream | None:
        return self._own_stream()

    def _reporting_reads(self) -> AbstractContextManager[None]:
        return nullcontext()

    def __repr__(self) -> str:
        lines = [*(f"input {port}" for port in self.inputs), *(f"output {port}" for port in self.outputs)]
        return "\n  ".join([f"LoadedModel(name={self.name!r}, nodes={len(self._listing.steps)})", *lines])


def check_shape(shape: Shape, port: Port) -> None:
    if port.shape is None:
        return
    fixed = [(size, wanted) for size, wanted in zip(shape, port.shape) if wanted is not None]
    if len(shape) != len(port.shape) or not all(symbolic.agree(*pair) for pair in fixed):
        wanted = str(port.shape).replace("None", "any")
        raise ValueError(f"it must have shape {wanted}, got {shape}; only the axes that were exported as free can vary")
