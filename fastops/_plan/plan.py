"""The forward program of a graph, and its backward programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastops._plan import moves
from fastops._plan.builder import Builder, Constants
from fastops._plan.gradients import Gradients
from fastops._plan.graph import Graph, Value
from fastops._plan.program import Program

if TYPE_CHECKING:
    from fastops.parameter import Parameter


def remember(cache: dict[Any, Any], key: Any, value: Any, capacity: int) -> None:
    """Stores a value and drops the oldest ones beyond the capacity. Safe from many threads."""
    cache[key] = value
    for old in list(cache)[:-capacity]:
        cache.pop(old, None)


class Backward(NamedTuple):
    program: Program  # takes the forward program's inputs and then the seeds; gives the inputs' gradients
    written: list[Parameter]


class Plan:
    """A graph, lowered for particular arrays. `program` takes the saved arena and then those arrays."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Value],
        arrays: Sequence[np.ndarray],
        outputs: Sequence[Value],
        constants: Constants | None,
        blaming: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        graph.fuse(outputs, constants is not None)
        self.nodes, self.inputs, self.outputs = graph.nodes, inputs, outputs
        b = Builder(constants)
        b.input(None)
        for value, array in zip(inputs, arrays):
            value.buffer = b.input(array)
        for node in self.nodes:
            b.layers = node.layers
            with blaming(node.layers[0]):
                node.output.buffer = node.forward(b)
        self.program = b.assemble(moves.deliver(b, [value.buffer for value in outputs]))

    def derive(self, seeds: Sequence[np.ndarray | None], wanted: Sequence[bool], accumulate: bool) -> Backward:
        """The backward program for these gradients of the outputs, and these wanted gradients of the inputs."""
        b = Builder()
        b.input_count = 1 + len(self.inputs)
        buffers = [b.input(seed) for seed in seeds]
        grads = Gradients(b, self.nodes, [value for value, want in zip(self.inputs, wanted) if want], accumulate)
        grads.derive([(value, seed) for value, seed in zip(self.outputs, buffers) if seed is not None])
        program = b.assemble(moves.deliver(b, [grads.sums.get(value) for value in self.inputs]))
        return Backward(program, grads.written)
