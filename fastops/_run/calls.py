"""What a call of a layer does when it is not simply run: be traced, run eagerly, or keep nothing for backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

from fastops._run.model import Arrays, Model, Module, child_path, outside_numpy_layers
from fastops._trace.trace import Result

LISTED_TAPS = 60  # in a message


class Tap(NamedTuple):
    layer: Model
    value: str | None = None  # one of a loaded model's, and not its result


class Calls:
    """Layers hand their calls to the one in CALLS. A layer's `_hand_call_to` says which of the three kinds it is."""

    def __init__(self) -> None:
        self.depth = 0  # of the Modules, and the step, that are running
        self.log: list[tuple[Model, Any]] = []  # each layer that has run, with its result
        self.values: dict[int, Callable[[str], Any]] = {}  # by a loaded model's id: finds a value of its last run

    def call(self, layer: Model, args: Arrays, kwargs: dict[str, Any], taps: Any) -> Any:
        if taps is None:
            return self.run(layer, args, kwargs)
        tapped, since = find_taps(layer, tap_keys(taps)), len(self.log)
        result = self.run(layer, args, kwargs)
        return result, every_tap(self.tap_results(tapped, since), list(tapped))

    def child(self, layer: Model, x: Any) -> Any:
        """A container's call of one of its children."""
        return self.run(layer, (x,), {})

    def run(self, layer: Model, args: Arrays, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def built_in(self, layer: Model, inputs: Sequence[Any]) -> Any:
        raise NotImplementedError

    def module(self, module: Module, args: Arrays, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @contextmanager
    def keeping(self, *values: list[Any]) -> Iterator[None]:
        """A container will need what is in these lists after the children that it calls in the block."""
        yield

    def admit(self, layer: Model) -> None:
        """Raises if a NumPy layer cannot run here."""
        if self.depth:
            raise TypeError(
                f"{layer.name} is a NumPy layer, which cannot run inside a Module or a train_step. "
                "Make it a subclass of fo.Module, and delete its backward"
            )

    def tap_results(self, tapped: dict[str, Tap], since: int) -> dict[str, Any]:
        """Of the tapped layers that have run."""
        found: dict[str, Any] = {}
        for key, (layer, value) in tapped.items():
            results = [result for ran, result in self.log[since:] if ran is layer]
            if len(results) > 1:
                raise ran_twice(key)
            found.update((key, result if value is None else self.values[id(layer)](value)) for result in results)
        return found

    def in_charge_of(self, function: Callable[[], Result]) -> Result:
        """Takes the calls of layers that a function makes."""
        context = copy_context()
        context.run(CALLS.set, self)
        return context.run(function)


CALLS: ContextVar[Calls | None] = ContextVar("what takes the calls of layers", default=None)


def tap_keys(taps: Any) -> tuple[str, ...]:
    keys = None if isinstance(taps, (str, bytes)) or not hasattr(taps, "__iter__") else tuple(taps)
    if keys is None or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"taps must be a list of dotted keys such as ['stage1.0'], got {taps!r}")
    return tuple(dict.fromkeys(keys))


def find_taps(model: Model, keys: Sequence[str], opaque: bool = False) -> dict[str, Tap]:
    """An `opaque` model is itself run as a NumPy layer."""
    layers = outside_numpy_layers(list(model._walk())) if keys and not opaque else []
    taps = {path: Tap(layer) for path, layer in layers[1:]}
    taps.update((child_path(path, name), Tap(layer, name)) for path, layer in layers for name in layer._value_names())
    for key in keys:
        if key not in taps:
            known = ", ".join(map(repr, sorted(taps)[:LISTED_TAPS])) or "none"
            known += f" and {len(taps) - LISTED_TAPS} more" * (len(taps) > LISTED_TAPS)
            raise KeyError(f"taps: the model has no layer {key!r} that can be tapped; it has {known}")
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
