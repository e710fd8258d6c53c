"""A model flattened into steps between numbered ports. It depends on the model's structure, not on any shape."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    from fastops.layers.base import Layer


class Step(NamedTuple):
    path: str
    layer: Layer  # a weak proxy: a model owns its plans, and a cycle would keep both until a full collection
    label: str
    inputs: tuple[int, ...]
    output: int
    custom: bool


def _weak(layer: Layer) -> Layer:
    return cast("Layer", weakref.proxy(layer))


def child_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def label(path: str, layer: Layer) -> str:
    """How errors name a layer."""
    return f"layer '{path}' ({layer.name})" if path else layer.name


def fingerprint(model: Layer) -> tuple[Any, ...]:
    """Equal for as long as a model's plans hold."""
    marks: list[Any] = []
    for _, layer in model._walk():
        layer._refresh()
        marks += layer._version, layer._training, *(id(p._data) for p in layer._own_parameters().values())
    return tuple(marks)


class Wiring:
    """The model's inputs are ports 0, 1, ...; each step writes one new port."""

    def __init__(self, model: Layer, as_custom: bool = False) -> None:
        """A custom model is wired as the built-in layer that it extends, unless `as_custom`."""
        self.name = model.name
        self.steps: list[Step] = []
        self.inputs = tuple(range(model._input_count))
        self.ports: dict[str, tuple[int, int]] = {}  # each layer's first input and its output, by path
        self.members: list[tuple[str, Layer]] = []  # the built-in layers, as weak proxies
        self.streams = list(model._mask_streams())
        self._arrays = {p: p._data for p in model.parameters()}  # kept, so that no other array gets a fingerprint's id
        self.output = self.connect(model, "", 0) if as_custom else self._built_in(model, "", self.inputs)

    def has_its_arrays(self) -> bool:
        """False once a Parameter has been converted, which any layer that it is assigned to may do."""
        return all(parameter._data is array for parameter, array in self._arrays.items())

    def connect(self, layer: Layer, path: str, port: int) -> int:
        """Adds a child that reads `port`, and returns the port of its output."""
        if not layer._is_custom:
            return self._built_in(layer, path, (port,))
        self.ports[path] = port, self.step(layer, path, (port,), custom=True)
        return self.ports[path][1]

    def step(self, layer: Layer, path: str, inputs: tuple[int, ...], custom: bool = False) -> int:
        output = len(self.inputs) + len(self.steps)
        self.steps.append(Step(path, _weak(layer), label(path, layer), inputs, output, custom))
        return output

    def _built_in(self, layer: Layer, path: str, inputs: tuple[int, ...]) -> int:
        if len(inputs) != layer._input_count:
            raise TypeError(f"{label(path, layer)} takes {layer._input_count} inputs, so it cannot be in a container")
        self.members.append((path, _weak(layer)))
        self.ports[path] = inputs[0], layer._wire(self, path, inputs)
        return self.ports[path][1]

    def tap_ports(self, taps: tuple[str, ...]) -> list[int]:
        for key in taps:
            if not key or key not in self.ports:
                known = ", ".join(repr(path) for path in sorted(self.ports) if path) or "none"
                raise KeyError(f"taps: the model has no layer {key!r} that can be tapped; it has {known}")
        return [self.ports[key][1] for key in taps]


def tap_keys(taps: Any) -> tuple[str, ...]:
    keys = None if isinstance(taps, (str, bytes)) or not hasattr(taps, "__iter__") else tuple(taps)
    if keys is None or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"taps must be a list of dotted keys such as ['stage1.0'], got {taps!r}")
    return tuple(dict.fromkeys(keys))
