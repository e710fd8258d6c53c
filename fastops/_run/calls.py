"""Notes the calls of layers inside a trace or an eager block. To this a layer is only an identity and a name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

from fastops._graph.value import Value
from fastops._run import arguments
from fastops._run.guards import Guards
from fastops._run.last_run import Members
from fastops._support import checks
from fastops._support.arrays import Shape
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


class TracedCalls(Calls):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer, self.guards = tracer, Guards(tracer.streams, tracer.refreshes)
        self.paths: dict[int, str] = {}  # each layer's first name, by its id
        self.members: Members = {}  # the layers whose sizes and pipelines this trace answers for
        self.parameters: dict[Parameter, None] = {}  # theirs, whether the graph reads them or not
        self.input_shapes: dict[str, Shape] = {}
        self.output_shapes: dict[str, Shape] = {}
        self.entries: list[Traced | None] = []  # the arrays of the call
        self.numpy_results: dict[Value, tuple[int, int]] = {}  # of NumPy layers: the node's number, and which result
        self.stacked: dict[Value, str] = {}  # the tuples among those, with the error for a built-in layer that gets one

    def new_path(self, name: str) -> str:
        """A name for a layer that is called, but is no part of the model that is traced."""
        path = child_path(self.tracer.graph.layers[0], name)
        return f"{path}#{len(self.paths)}" if path in self.paths.values() else path

    def label(self, layer: object, name: str) -> str:
        return label(self.paths.get(id(layer), ""), name)

    def enter(self, layer: object, args: Any, kwargs: dict[str, Any]) -> tuple[str, ...]:
        graph, path = self.tracer.graph, self.paths[id(layer)]
        self.input_shapes[path] = arguments.first_shape(args[0] if len(args) == 1 and not kwargs else (args, kwargs))
        outer, graph.layers = graph.layers, (path,)
        return outer

    def leave(self, outer: tuple[str, ...]) -> None:
        self.tracer.graph.layers = outer

    def note(self, layer: object, result: Result) -> Result:
        self.output_shapes[self.paths[id(layer)]] = arguments.first_shape(result)
        if self.tracer.bodies:  # it may run any number of times, so it cannot be tapped
            super().note(layer, result)
        return super().note(layer, result)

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

    def check_not_stacked(self, args: Sequence[Any]) -> None:
        for x in args if self.stacked else ():
            if isinstance(x, Traced) and x.value in self.stacked:
                raise TypeError(self.stacked[x.value])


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
