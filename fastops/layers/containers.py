"""Layers that are made of other layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastops._graph.value import Value
from fastops._run.arguments import Arrays
from fastops._run.calls import Calls
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._support.changes import commit
from fastops._support.keys import check_key, child_path
from fastops._trace.traced import Traced
from fastops.layers.base import Layer


class Container(Layer):
    """Its children are named "0", "1", ..., or by the keys of one dict."""

    _items: dict[str, Layer] = {}

    @checks.shared_constructor
    def __init__(
        self, *layers: Layer | Mapping[str, Layer], name: str | None = None, dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(name=name)
        named = len(layers) == 1 and isinstance(layers[0], Mapping)
        items: Any = layers[0] if named else {str(index): layer for index, layer in enumerate(layers)}
        self._adopt(dict(items))
        if dtype is not None:
            self.dtype = dtype

    def _adopt(self, items: dict[str, Layer]) -> None:
        with checks.blaming(self.name):
            for key, layer in items.items():
                check_key(key)
                if not isinstance(layer, Layer):
                    hint = "; unpack a list with *" if isinstance(layer, (list, tuple)) else ""
                    raise TypeError(f"child {key!r} must be a Layer, got {layer!r}{hint}")
        self._items = items
        self.parameters()  # raises for a cycle, and for what cannot be shared

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._items.values())

    def __getitem__(self, key: int | str) -> Any:
        """The child at a position, or the layer at a dotted key."""
        parent, name = self._locate(key)
        return parent._children()[name]

    def __setitem__(self, key: int | str, layer: Layer) -> None:
        """Replaces the child at a position, or the layer at a dotted key."""
        parent, name = self._locate(key)
        if not isinstance(parent, Container):
            raise TypeError(f"{self.name}: {key!r} is an attribute of a layer of your own; assign it there")
        parent._check_not_traced(name)
        before = parent._items
        try:
            parent._adopt({**before, name: layer})
            self.parameters()
            commit(*parent._conversion_of(layer), parent._changed)
        except BaseException:
            parent._items = before
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Layer):
            raise TypeError(
                f"{self.name}: a layer assigned to the attribute {name!r} would never run; "
                f"replace a child with model[key] = layer"
            )
        super().__setattr__(name, value)

    def _locate(self, key: int | str) -> tuple[Layer, str]:
        if not isinstance(key, str):
            with checks.blaming(self.name):
                index = checks.integer("an index that is not a dotted key", key)
            if not -len(self) <= index < len(self):
                raise IndexError(f"{self.name}: index {index} is out of range for {len(self)} children")
            return self, list(self._items)[index]
        parent, name = self, ""
        for part in key.split("."):
            if name in parent._children():
                parent, name = parent._children()[name], ""
            name = child_path(name, part) if part else "."  # a Module's keys have dots of their own
        if name not in parent._children():
            raise KeyError(f"{self.name} has no layer {key!r}: {name!r} is not among {list(parent._children())}")
        return parent, name

    def _children(self) -> dict[str, Any]:
        return self._items


class Sequential(Container):
    """Feeds each child's output to the next. A slice shares its layers with the whole."""

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return Sequential(dict(list(self._items.items())[key]))
        return super().__getitem__(key)

    def _apply_within(self, calls: Calls, args: Arrays, kwargs: dict[str, Any]) -> Any:
        (x,) = args
        for child in self:
            x = child._enter_as_child(calls, x)
        return x if self._items else super()._apply_within(calls, args, kwargs)

    def _describe(self, x: Value) -> Value:
        return x  # only an empty one comes here


class _Branches(Container):
    def _adopt(self, items: dict[str, Layer]) -> None:
        if not items:
            raise ValueError(f"{self.name}: expected at least one branch, got none")
        super()._adopt(items)

    def _apply_within(self, calls: Calls, args: Arrays, kwargs: dict[str, Any]) -> Any:
        outputs = [child._enter_as_child(calls, *args) for child in self]
        return super()._apply_within(calls, tuple(outputs), kwargs)

    def _describe(self, *outputs: Value) -> Value:
        return self._on_arrays([Traced(output) for output in outputs]).value

    def _check_agreement(self, outputs: Sequence[Any], what_counts: list[Shape], rule: str) -> None:
        if not all(symbolic.agree(each, what_counts[0]) for each in what_counts):
            shapes = ", ".join(f"{key!r} gives {output.shape}" for key, output in zip(self._items, outputs))
            raise ValueError(f"the branches' outputs must {rule}, but {shapes}")


class Add(_Branches):
    """Gives one input to every branch and sums their outputs: `Add(body, Identity())` is a residual block."""

    def _on_arrays(self, inputs: Sequence[Any]) -> Any:
        self._check_agreement(inputs, [x.shape for x in inputs], "have one shape")
        return reduce(np.add, inputs)


class Concat(_Branches):
    """Gives one input to every branch and joins their outputs along axis 1."""

    def _on_arrays(self, inputs: Sequence[Any]) -> Any:
        if any(x.ndim < 2 for x in inputs):
            raise ValueError(f"the branches' outputs must have an axis 1, got shapes {[x.shape for x in inputs]}")
        self._check_agreement(inputs, [(x.shape[0], *x.shape[2:]) for x in inputs], "agree on every axis but axis 1")
        return np.concatenate(inputs, axis=1)
