"""A whole model as plain data, between a trace and a file: its steps in order, and the values that they pass on."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fastops._graph.schema import MOST_NESTED_LOOPS
from fastops._plan.stored import Pieces

MOST_NODES = 200_000  # of a file; a transformer of a hundred layers has some 20,000
ROLES = ("parameter", "fixed parameter", "buffer", "constant")  # a fixed one has requires_grad=False

# A loop's body lies between two steps. The first gives its carries and rows, and the second takes its results.
LOOP, WHILE, END_LOOP = "loop", "while", "end_loop"
LOOPS = LOOP, WHILE
SIZE_OF = "size_of"  # takes an int64, and gives it as a size

Name = Hashable  # of a value: a number in our file, text in ONNX, and the graph's Value on the way out


class Port(NamedTuple):
    """An input or an output. A free axis has None in `shape`, which is itself None if an ONNX file leaves it out."""

    name: str
    dtype: np.dtype
    shape: tuple[Any, ...] | None

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("free" if n is None else str(n) for n in self.shape)
        return f"{self.name}: {self.dtype} ({sizes})"


class Tensor(NamedTuple):
    """`keys` are those in the state dict, of which a shared array has several and a constant none."""

    array: np.ndarray
    role: str
    keys: tuple[str, ...] = ()
    pieces: Pieces | None = None  # if it may be int8: the integers that it is, as far as they are given


class Step(NamedTuple):
    """An absent input, or an output that nothing needs, is None."""

    operator: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    outputs: tuple[Any, ...] = ()
    label: str = ""  # the key of its layer, or the name of its node


class Listing:
    """It never changes, so the copies of a model share it."""

    def __init__(
        self,
        name: str,
        dtype: np.dtype,
        inputs: list[tuple[Any, Port]],
        steps: list[Step],
        outputs: list[tuple[Any, Port]],
        taps: dict[str, Any],
    ) -> None:
        self.name, self.dtype = name, dtype
        self.inputs, self.steps, self.outputs, self.taps = inputs, steps, outputs, taps

    def __deepcopy__(self, _: object) -> Listing:
        return self

    def check_references(self, tensors: Iterable[Name]) -> None:
        """Each value must be made once, and before it is read. So there is no cycle."""
        known: set[Name] = {None}  # without those of the loops that have ended
        made: set[Name] = set()

        def read(names: Iterable[Name], reader: str) -> None:
            for name in names:
                if name not in known:
                    later = any(name in step.outputs for step in self.steps)
                    cause = "before it is made: the graph is cyclic or out of order" if later else "which nothing makes"
                    raise ValueError(f"the file is damaged: {reader} reads the value {name!r}, {cause}")

        def make(names: Iterable[Name]) -> None:
            for name in names:
                if name in made and name is not None:
                    raise ValueError(f"the file is damaged: the value {name!r} is made twice")
                known.add(name)
                made.add(name)

        make([*(name for name, _ in self.inputs), *tensors])
        outside: list[set[Name]] = []  # what was known as each open loop began
        for index, step in enumerate(self.steps):
            read(step.inputs, describe(index, step))
            if step.operator in LOOPS and len(outside) < MOST_NESTED_LOOPS:
                outside.append(set(known))
            elif step.operator == END_LOOP and outside:
                known.intersection_update(outside.pop())
            elif step.operator in (*LOOPS, END_LOOP):
                raise ValueError(f"the file is damaged: {describe(index, step)} is unmatched, or nests too deep")
            make(step.outputs)
        if outside:
            raise ValueError("the file is damaged: a loop has no end")
        known.remove(None)
        read((name for name, _ in self.outputs), "an output")
        read(self.taps.values(), "a tap")
        if not self.outputs:
            raise ValueError("the file is damaged: the model has no output")
        if len({port.name for _, port in self.inputs}) < len(self.inputs):
            raise ValueError("the file is damaged: two inputs have one name")


class Capture(NamedTuple):
    """A model on its way out. Its values are the graph's, and its shapes and attributes hold symbolic sizes."""

    listing: Listing
    tensors: dict[Any, Tensor]
    requirements: list[tuple[Any, Any]]  # pairs of sizes that must be equal


def describe(index: int, step: Step) -> str:
    return f"node {index} ({step.operator}, {step.label!r})" if step.label else f"node {index} ({step.operator})"


def check_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise ValueError(f"the graph has {count:,} nodes, and the limit is {MOST_NODES:,}")


def unique(name: str, taken: set[str]) -> str:
    """The name, with a number after it if it is among those `taken`, which it joins."""
    found, number = name, len(taken)
    while found in taken or not found:
        found, number = f"{name}_{number}", number + 1
    taken.add(found)
    return found
