"""Values, the nodes that connect them, and the fusion pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastops._plan import moves
from fastops._plan.activations import Kind
from fastops._plan.buffer import Buffer, Shape, check_size
from fastops._plan.builder import Builder

if TYPE_CHECKING:
    from fastops._plan.gradients import Gradients
    from fastops.parameter import Parameter


class Value:
    """An array between two nodes. Lowering gives it a buffer, unless it was fused away."""

    buffer: Buffer

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        check_size(shape, dtype.itemsize)
        self.shape, self.dtype = shape, dtype


class Node:
    """An operation with its values. The constructor is its shape rule, and raises ValueError."""

    has_epilogue = False  # it can add a residual and apply an activation before it stores its result
    mixes_samples = False  # in eval mode, an output depends on other samples of the batch

    def __init__(self, inputs: Sequence[Value], shape: Shape, parameters: Sequence[Parameter | None] = ()) -> None:
        self.inputs, self.output = list(inputs), Value(shape, inputs[0].dtype)
        self.parameters = [parameter for parameter in parameters if parameter is not None]
        self.layers: tuple[str, ...] = ()
        self.residual: Value | None = None
        self.activation = Kind.NONE
        self.activation_layers: tuple[str, ...] = ()

    @property
    def operands(self) -> list[Value]:
        return self.inputs if self.residual is None else [*self.inputs, self.residual]

    @property
    def is_plain(self) -> bool:
        """Whether its epilogue is still free."""
        return self.has_epilogue and self.residual is None and not self.activation

    def forward(self, b: Builder) -> Buffer:
        """Emits the forward primitives, saves what backward will read, and returns the result."""
        raise NotImplementedError

    def backward(self, b: Builder, dy: Buffer, grads: Gradients) -> None:
        """Emits the wanted gradients of the inputs and parameters. A fused epilogue has been undone already."""
        raise NotImplementedError

    def fuse_into(self, producer: Node, value: Value, frozen: bool) -> bool:
        """Tries to become part of the node that makes the operand `value`, which nothing else reads."""
        return False

    def epilogue(self, b: Builder, result: Buffer) -> dict[str, Any]:
        """The kernel arguments of what was fused into this node."""
        post: dict[str, Any] = {}
        if self.residual is not None:
            post["addend"] = moves.conform(b, self.residual.buffer, result)
        if self.activation:
            post["activation"] = self.activation
            b.save(result)  # the activation's slope is taken from its output
        return post


class Graph:
    """Nodes in an order in which they can run."""

    def __init__(self, winograd: bool = False) -> None:
        self.nodes: list[Node] = []
        self.layer = ""  # the key of the layer that is describing itself
        self.winograd = winograd

    def add(self, node: Node) -> Value:
        node.layers = (self.layer,)
        self.nodes.append(node)
        return node.output

    def fuse(self, outputs: Sequence[Value], frozen: bool) -> None:
        """Merges each node that can into the producer of a value that only it reads."""
        readers = Counter([*outputs, *(value for node in self.nodes for value in node.operands)])
        producers: dict[Value, Node] = {}  # in running order
        for node in self.nodes:
            for value in node.operands:
                if readers[value] == 1 and value in producers and node.fuse_into(producers[value], value, frozen):
                    # The merged node takes the later place, where a residual is ready.
                    merged = producers.pop(value)
                    merged.output, merged.layers = node.output, merged.layers + node.layers
                    node = merged
                    break
            producers[node.output] = node
        self.nodes = list(producers.values())
