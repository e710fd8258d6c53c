"""Traces calls of layers.

Only running a NumPy layer tells the shape of its result. So a model is traced one stage at a time: from one such
layer to the next. The containers are walked from end to end for each stage, but outside it they record nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from fastops._compile.legalise import legal_result, legalise
from fastops._compile.liveness import count_readers
from fastops._graph.value import Value
from fastops._guards import kinds
from fastops._guards.recorder import Recorder
from fastops._ops import shapes
from fastops._ops.elementwise import cast
from fastops._run import arguments, tuples
from fastops._run.calls import Calls
from fastops._run.model import Arrays, Model, Module, child_path, label, outside_numpy_layers
from fastops._run.randomness import MaskStream
from fastops._run.reads import Reads
from fastops._support import checks
from fastops._support.arrays import FLOAT32, FLOAT64, INT64, Prepared, Shape
from fastops._trace import structure, traced
from fastops._trace.structure import LEAF, Structure
from fastops._trace.trace import Result, Trace
from fastops._trace.traced import Traced
from fastops.parameter import Parameter


class Frozen(NamedTuple):
    """What the plans of one `freeze` share."""

    prepared: dict[int, Prepared]  # by the id of each of its arrays; it is one dict for all
    winograd: bool
    precision: str | None = None
    plain_arrays: frozenset[int] = frozenset()  # the ids of all other arrays that the snapshot holds


class Cut:
    """The NumPy layer at which a stage ends."""

    def __init__(self, layer: Model, path: str) -> None:
        self.layer, self.path, self.label = ref(layer), path, label(path, layer)
        self.feeds_built_in = False


class ModelTrace(Trace, Calls):
    def __init__(self, dtype: np.dtype) -> None:
        Trace.__init__(self, dtype)
        Calls.__init__(self)
        self.reads = Reads()
        self.paths: dict[int, str] = {}  # each layer's first name, by its id
        self.members: dict[str, ref[Model]] = {}  # the layers whose sizes and pipelines this trace answers for
        self.input_shapes: dict[str, Shape] = {}
        self.output_shapes: dict[str, Shape] = {}
        self.made_here: dict[int, Any] = {}  # the layers that the traced code has constructed, by id
        self.in_users_code = self.ran_users_code = self.holds_modules = False
        self.exits: list[Traced] = []  # what the stage hands out
        self.outputs: list[Value] = []
        self.entries: list[Traced | None] = []  # what it is handed
        self.cut: Cut | None = None
        self.cuts_ahead = 0  # NumPy layers before the stage begins; negative once it has ended
        self.forms: tuple[Structure, dict[str, Structure]] = LEAF, {}  # of the result and of each tap, in `exits`
        self._recorder = Recorder()
        self._stream: MaskStream | None = None
        self._serving = False
        self._kept: list[list[Any]] = []
        self._cut_result: Traced | None = None
        self._walks: dict[int, list[tuple[str, Model]]] = {}
        self._dtypes: dict[int, np.dtype | None] = {}

    def record(self, function: Callable[[], Result]) -> Result:
        try:
            result = super().record(lambda: self.in_charge_of(function))
            self.reads.take_guards(self._recorder.finish())
            return result
        finally:
            self._recorder.close()

    def watching(self, function: Callable[[], Result], callee: Any, *also_called: Any) -> Result:
        """Runs a function that calls users' code, and guards the Python state which that reads."""
        self.ran_users_code = True
        return self._recorder.watch(function, callee, *also_called)

    def constant(self, array: np.ndarray, dtype: np.dtype) -> Value:
        """An array from outside is read in place, in every run, where that saves comparing it before each."""
        is_readable = array.dtype in (FLOAT32, FLOAT64, INT64) and array.flags.aligned and array.ndim and array.size
        if not is_readable or self.graph.for_file or not self._recorder.may_hold(array):
            return super().constant(array, dtype)
        self.editable.add(value := self.graph.hold(array))
        return cast(value, dtype)

    def is_outside(self, array: np.ndarray) -> bool:
        return self._recorder.is_outside(array)

    def call(self, layer: Model, args: Arrays, kwargs: dict[str, Any], taps: Any) -> Any:
        """The results are the caller's own, so an in-place operator reaches no other result, and no tap."""
        if taps is None and not kwargs and all(map(is_traced, args)) and self._is_all_built_in(layer):
            result = self._recorder.unwatched(super().call, layer, args, kwargs, taps)
        else:
            result = super().call(layer, args, kwargs, taps)
        return structure.map_leaves(result, is_traced, lambda y: Traced(y.value))

    def _is_all_built_in(self, root: Model) -> bool:
        layers = self._recorder.unwatched(list, root._walk())
        return all(kinds.is_fixed(type(layer)) and not layer._is_module for _, layer in layers)

    def watch(self, root: Model, path: str | None = None) -> None:
        """Makes the plan depend on a layer and on all inside it, and names them."""
        if id(root) in self.paths:
            return
        if path is None:  # it is not part of the model that is traced
            path = child_path(self.graph.layers[0], root.name)
            path += f"#{len(self.paths)}" * (path in self.paths.values())
        layers, reads = self._walks.setdefault(id(root), list(root._walk())), self.reads
        self.holds_modules |= any(layer._is_module for _, layer in layers)
        for key, layer in layers:
            if id(layer) in self.paths:
                continue
            self.paths[id(layer)] = child_path(path, key)
            if not self._serving and id(layer) not in self.made_here:
                reads.watch(layer)
                reads.arrays.update((p, p._data) for p in layer._own_parameters().values())
                reads.before_each_call += layer._edit_checks()
                if stream := layer._own_stream():
                    reads.streams[stream] = None
        if not self._serving and any(layer._is_custom for _, layer in layers):
            reads.streams.update((stream, None) for stream in root._mask_streams() if not stream.awaits_key)

    def join(self, root: Model) -> None:
        """Makes a layer that is called, and all inside it, members."""
        if self._serving:
            return
        for _, layer in outside_numpy_layers(self._walks.get(id(root)) or list(root._walk())):
            if id(layer) in self.reads.marks and (layer is root or not layer._is_custom):
                self.members[self.paths[id(layer)]] = ref(layer)

    def run(self, layer: Model, args: Arrays, kwargs: dict[str, Any]) -> Any:
        before = self.in_users_code, self.graph.layers
        self.in_users_code = False
        try:
            if self.paths.get(id(layer)) not in self.members:
                self.watch(layer)
                self.join(layer)
            path = self.paths[id(layer)]
            self.graph.layers = (path,)
            if not self.cuts_ahead:
                self.input_shapes[path] = arguments.first_shape(
                    args[0] if len(args) == 1 and not kwargs else (args, kwargs)
                )
            return self._finish(layer, layer._hand_call_to(self, *args, **kwargs))
        finally:
            self.in_users_code, self.graph.layers = before

    def _finish(self, layer: Model, result: Any) -> Any:
        if not self.cuts_ahead:
            self.output_shapes[self.paths[id(layer)]] = arguments.first_shape(result)
            self.log.append((layer, result))
        return result

    def child(self, layer: Model, x: Any) -> Any:
        if layer._is_custom:
            return self._finish(layer, self._cut_at(layer, x))
        if layer._input_count != 1:
            name = label(self.paths[id(layer)], layer)
            raise TypeError(f"{name} takes {layer._input_count} inputs, so it cannot be in a container")
        return self.run(layer, (x,), {})

    def built_in(self, layer: Model, inputs: Sequence[Any]) -> Traced:
        if self.cuts_ahead:
            return self._skip(inputs)
        try:
            for x in inputs:
                if isinstance(x, tuple) and traced.holds_operands(x):
                    raise TypeError(f"it takes one array, but was given {tuples.describe(x)}; {tuples.ADVICE}")
            first = len(self.graph.nodes)
            y = layer._describe_cast(self, [traced.operand(x, "x") for x in inputs])
            if self._serving and any(node.op.writes(node) for node in self.graph.nodes[first:]):
                raise TypeError(
                    "a predictor would run it in training mode, because its forward reaches it through a closure or "
                    "a global, or makes it; make it an attribute, and call it through self"
                )
            return Traced(y)
        except (TypeError, ValueError):
            with checks.blaming(label(self.paths[id(layer)], layer)):
                raise

    def module(self, module: Module, args: Arrays, kwargs: dict[str, Any]) -> Any:
        if self.cuts_ahead:
            return self._skip(args)
        if id(module) not in self._dtypes:
            self._dtypes[id(module)] = module._casts_to
        with checks.blaming(module.name):
            leaves: list[Any] = []
            form = structure.flatten((args, kwargs), leaves, arguments.is_data)
            found = [x if isinstance(x, float) else traced.operand(x, "an argument") for x in leaves]
            # One without parameters or a dtype of its own follows its arguments, as a built-in layer does.
            widths = [x.dtype for x in found if isinstance(x, Traced) and x.dtype.kind == "f"]
            dtype = self._dtypes[id(module)] or max(widths, default=self.dtype if self.depth else module.dtype)
            args, kwargs = structure.build(form, (_as_argument(x, dtype) for x in found))
        forward, functions = partial(module._users_forward, *args, **kwargs), module._users_functions()
        with module._reporting_reads(), self.users_code(dtype, module._noise_stream()):
            callee = type(module) if id(module) in self.made_here else module  # whose attributes are the trace's own
            result = self.watching(forward, callee, *functions) if functions else forward()
            with checks.blaming(f"{module.name}: the result of forward"):
                return self.traced_result(result)

    @staticmethod
    def traced_result(result: Any) -> Any:
        """The same structure, with a traced value for each array and number."""
        if result is None:
            raise TypeError("expected an array, or a tuple, list or dict of arrays, got None; is a return missing?")
        return structure.map_leaves(
            result, lambda x: not (x is None or isinstance(x, (tuple, list, dict))), traced.lift
        )

    @contextmanager
    def users_code(self, dtype: np.dtype, stream: MaskStream | None) -> Iterator[None]:
        before = self.dtype, self._stream, self.in_users_code, self.depth
        self.dtype, self._stream, self.in_users_code, self.depth = dtype, stream, True, self.depth + 1
        try:
            yield
        finally:
            self.dtype, self._stream, self.in_users_code, self.depth = before

    @contextmanager
    def serving(self, frozen: Frozen) -> Iterator[None]:
        """For the layers of a predictor."""
        before = self._serving, self.graph.winograd, self.graph.precision
        self.frozen.update(frozen.prepared)
        self._recorder.trust(frozen.plain_arrays)
        self._serving, self.graph.winograd, self.graph.precision = True, frozen.winograd, frozen.precision
        try:
            yield
        finally:
            self._serving, self.graph.winograd, self.graph.precision = before

    def noise_state(self) -> Value:
        assert self._stream is not None
        self.reads.streams[self._stream] = None
        return self.graph.hold(self._stream.state)

    @contextmanager
    def keeping(self, *values: list[Any]) -> Iterator[None]:
        self._kept += values
        try:
            yield
        finally:
            del self._kept[-len(values) :]

    def _cut_at(self, layer: Model, x: Any) -> Traced:
        self.admit(layer)
        result, kept = self.stand_in(), list({id(each): each for values in self._kept for each in values}.values())
        if not self.cuts_ahead:
            self.exits = [traced.lift(each) for each in (x, *kept)]
            self.cut, self._cut_result = Cut(layer, self.paths[id(layer)]), result
        self.cuts_ahead -= 1
        if not self.cuts_ahead:  # the stage begins: what stood in for these values becomes its inputs
            for stand_in, entry in zip([result, *kept], self.entries, strict=True):
                assert entry is not None
                stand_in.value = entry.value
            self.entries = [result, *kept]
        return result

    def _skip(self, inputs: Sequence[Any]) -> Traced:
        if self.cut and any(x is self._cut_result for x in inputs):
            self.cut.feeds_built_in = True
        return self.stand_in()

    @staticmethod
    def stand_in() -> Traced:
        """For a value outside the stage."""
        return Traced(Value((), FLOAT32))

    def finish(self, width: np.dtype, floats_too: bool) -> None:
        """An integer argument that is only cast to floats is converted before the run, straight from its own dtype."""
        self.reads.arrays.update((p, p._data) for p in self.parameters if isinstance(p, Parameter))
        self.reads.before_each_call += self.refreshes
        legalise(graph := self.graph, width)
        self.outputs = [legal_result(graph, each.value, width) for each in self.exits]
        casts = [node for node in graph.nodes if node.op is cast and node.inputs[0] in graph.inputs]
        readers = count_readers(graph.nodes, self.outputs) if casts else {}
        for node in casts:
            (x,), (y,) = node.inputs, node.outputs
            if readers[x] == 1 and y.dtype != INT64 and (floats_too or x.dtype == INT64):
                graph.inputs[graph.inputs.index(x)] = y
                graph.nodes.remove(graph.producers.pop(y))


def is_traced(x: Any) -> bool:
    return isinstance(x, Traced)


def _as_argument(x: Traced | np.ndarray | float, dtype: np.dtype) -> Any:
    if isinstance(x, float):
        return x
    if x.dtype.kind != "f":
        return Traced(traced.lift(x).value)
    value = traced.as_dtype(x, dtype)
    return Traced(value if isinstance(x, Traced) else shapes.alias(value))  # F.grad tells equal constants apart
