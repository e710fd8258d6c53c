"""Notes the calls of layers inside a trace or an eager block. To this a layer is only an identity and a name.

Only running a NumPy layer tells the shape of its result. So a model is traced one stage at a time: from one such
layer to the next. The containers are walked from end to end for each stage, but outside it they record nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple
from weakref import ref

from fastops._graph.value import Value
from fastops._run import arguments
from fastops._run.guards import Guards
from fastops._run.last_run import Members
from fastops._support import checks
from fastops._support.arrays import FLOAT32, Shape
from fastops._support.keys import child_path, label
from fastops._trace import structure, traced
from fastops._trace.traced import Traced
from fastops._trace.tracer import Result, Tracer
from fastops.parameter import Parameter

LISTED_TAPS = 60  # in a message


class Tap(NamedTuple):
    layer: object
    value: str | None = None  # one of a loaded model's, and not its result


class Calls:
    """While one is in CALLS, a layer that is called reports to it, and does not run as a model of its own."""

    def __init__(self) -> None:
        self.depth = 0  # of the Modules, and the step, that are running
        self.log: list[tuple[Any, Any]] = []  # each layer that has run, with its result
        self.values: dict[int, Callable[[str], Any]] = {}  # by a loaded model's id: finds a value of its last run

    def enter(self, layer: object, args: Any, kwargs: dict[str, Any]) -> Any:
        """A layer has been called with these arguments. Returns what `leave` needs."""

    def leave(self, outer: Any) -> None:
        """It has returned, or raised."""

    def note(self, layer: object, result: Result) -> Result:
        self.log.append((layer, result))
        return result

    def label(self, layer: object, name: str) -> str:
        return name

    @contextmanager
    def keeping(self, *values: list[Any]) -> Iterator[None]:
        """A container will need what is in these lists after the children that it calls in the block."""
        yield

    def admit(self, layer: object, name: str) -> None:
        """Raises if a NumPy layer cannot run here."""
        if self.depth:
            raise TypeError(
                f"{name} is a NumPy layer, which cannot run inside a Module or a train_step. "
                "Make it a subclass of fo.Module, and delete its backward"
            )

    def tap_results(self, tapped: dict[str, Tap], since: int = 0) -> dict[str, Any]:
        """The results of the tapped layers that have run, from this place in the log on."""
        found: dict[str, Any] = {}
        for key, (layer, value) in tapped.items():
            results = [result for ran, result in self.log[since:] if ran is layer]
            if len(results) > 1:
                raise ran_twice(key)
            found.update((key, result if value is None else self.values[id(layer)](value)) for result in results)
        return found

    def in_charge_of(self, function: Callable[[], Result]) -> Result:
        """Runs a function in a context of its own, which not even Ctrl-C can leak."""
        context = copy_context()
        context.run(CALLS.set, self)
        return context.run(function)


CALLS: ContextVar[Calls | None] = ContextVar("what layers report their calls to", default=None)


class Cut:
    """The NumPy layer at which a stage ends."""

    def __init__(self, layer: object, name: str, path: str) -> None:
        self.layer: ref[Any] = ref(layer)
        self.name, self.path, self.label = name, path, label(path, name)
        self.feeds_built_in = False


class TracedCalls(Calls):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer, self.guards = tracer, Guards(tracer.streams, tracer.refreshes)
        self.paths: dict[int, str] = {}  # each layer's first name, by its id
        self.members: Members = {}  # the layers whose sizes and pipelines this trace answers for
        self.parameters: dict[Parameter, None] = {}  # theirs, whether the graph reads them or not
        self.input_shapes: dict[str, Shape] = {}
        self.output_shapes: dict[str, Shape] = {}
        self.entries: list[Traced | None] = []  # what the stage is handed
        self.cut: Cut | None = None
        self.handed: list[Traced] = []  # there: the NumPy layer's input, and what the containers around it still need
        self.cuts_ahead = 0  # NumPy layers before the stage begins; negative once it has ended
        self._kept: list[list[Any]] = []
        self._cut_result: Traced | None = None

    def new_path(self, name: str) -> str:
        """A name for a layer that is called, but is no part of the model that is traced."""
        path = child_path(self.tracer.graph.layers[0], name)
        return f"{path}#{len(self.paths)}" if path in self.paths.values() else path

    def label(self, layer: object, name: str) -> str:
        return label(self.paths.get(id(layer), ""), name)

    def enter(self, layer: object, args: Any, kwargs: dict[str, Any]) -> tuple[str, ...]:
        graph, path = self.tracer.graph, self.paths[id(layer)]
        if not self.cuts_ahead:
            x = args[0] if len(args) == 1 and not kwargs else (args, kwargs)
            self.input_shapes[path] = arguments.first_shape(x)
        outer, graph.layers = graph.layers, (path,)
        return outer

    def leave(self, outer: tuple[str, ...]) -> None:
        self.tracer.graph.layers = outer

    def note(self, layer: object, result: Result) -> Result:
        if not self.cuts_ahead:
            self.output_shapes[self.paths[id(layer)]] = arguments.first_shape(result)
            self.log.append((layer, result))
        return result

    def run_users_code(
        self, function: Callable[[], Any], what: str, callee: Any = None, also_called: Sequence[Any] = ()
    ) -> Any:
        """Calls the function, and makes each array and number of its result traced. Guards what `callee` reads."""
        self.tracer.ran_users_code |= callee is not None
        self.depth += 1
        try:
            result = function() if callee is None else self.tracer.recorder.watch(function, callee, *also_called)
        finally:
            self.depth -= 1
        with checks.blaming(what):
            if result is None:
                raise TypeError("expected an array, or a tuple, list or dict of arrays, got None; is a return missing?")
            return structure.map_leaves(result, _is_result, traced.lift)

    # Stages.

    def admit(self, layer: object, name: str) -> None:
        if self.tracer.graph.for_file:
            raise TypeError(
                f"export: {self.label(layer, name)} is a NumPy layer, whose code a file cannot hold. "
                "Make it a subclass of fo.Module, and delete its backward"
            )
        super().admit(layer, name)

    @contextmanager
    def keeping(self, *values: list[Any]) -> Iterator[None]:
        self._kept += values
        try:
            yield
        finally:
            del self._kept[-len(values) :]

    def cut_at(self, layer: object, name: str, x: Any) -> Traced:
        """Stands in for a NumPy layer's forward."""
        self.admit(layer, name)
        result, kept = self.stand_in(), list({id(each): each for values in self._kept for each in values}.values())
        if not self.cuts_ahead:
            self.cut, self._cut_result = Cut(layer, name, self.paths[id(layer)]), result
            self.handed = [traced.lift(each) for each in (x, *kept)]
        self.cuts_ahead -= 1
        if not self.cuts_ahead:  # the stage begins: what stood in for these values becomes its inputs
            for stand_in, entry in zip([result, *kept], self.entries, strict=True):
                assert entry is not None
                stand_in.value = entry.value
            self.entries = [result, *kept]
        return self.note(layer, result)

    def skip(self, inputs: Sequence[Any]) -> Traced:
        """Stands in for a layer outside the stage."""
        if self.cut and any(x is self._cut_result for x in inputs):
            self.cut.feeds_built_in = True
        return self.stand_in()

    @staticmethod
    def stand_in() -> Traced:
        return Traced(Value((), FLOAT32))


def tracing() -> TracedCalls:
    """The calls of the trace that is running."""
    calls = CALLS.get()
    assert isinstance(calls, TracedCalls)
    return calls


def _is_result(x: Any) -> bool:
    return not (x is None or isinstance(x, (tuple, list, dict)))


# Taps.


def tap_keys(taps: Any) -> tuple[str, ...]:
    keys = None if isinstance(taps, (str, bytes)) or not hasattr(taps, "__iter__") else tuple(taps)
    if keys is None or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"taps must be a list of dotted keys such as ['stage1.0'], got {taps!r}")
    return tuple(dict.fromkeys(keys))


def chosen_taps(taps: Mapping[str, Tap], keys: Sequence[str]) -> dict[str, Tap]:
    for key in keys:
        if key not in taps:
            known = ", ".join(map(repr, sorted(taps)[:LISTED_TAPS])) or "none"
            more = f" and {len(taps) - LISTED_TAPS} more" if len(taps) > LISTED_TAPS else ""
            raise KeyError(f"taps: the model has no layer {key!r} that can be tapped; it has {known}{more}")
    return {key: taps[key] for key in keys}


def every_tap(found: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    for key in keys:
        if key not in found:
            raise ValueError(f"taps: layer {key!r} did not run in this forward, so it has no output")
    return {key: found[key] for key in keys}


def ran_twice(key: str) -> ValueError:
    return ValueError(
        f"taps: layer {key!r} ran more than once, so it has no single output; return what you need instead"
    )
