"""Fuses a node into the one that makes its operand: a bias, a residual, an activation, or a frozen batch norm."""

from collections.abc import Sequence

from fastops._compile import folding
from fastops._compile.folding import BIAS
from fastops._compile.liveness import count_readers
from fastops._graph.graph import Graph, Node, Op, layers_of
from fastops._graph.value import Value
from fastops._ops import activations
from fastops._ops.batch_norm import ARRANGE_FOR_NORM, batch_norm
from fastops._ops.elementwise import Elementwise, add, at_least, at_most, multiply
from fastops._ops.products import product
from fastops._plan.moves import Activation

ACTIVATIONS: dict[Op, Activation] = {
    activations.relu: Activation.RELU,
    activations.plain_softplus: Activation.SOFTPLUS,
    activations.gelu: Activation.GELU,
}
# Of (the activation's result, dy).
GATES: dict[Op, Activation] = {activations.relu_grad: Activation.RELU, activations.softplus_gate: Activation.SOFTPLUS}
CEILINGS = (at_most, activations.capped)  # after a ReLU, as in ReLU6
ACTIVATING = (*ACTIVATIONS, at_least, *CEILINGS)  # at_least is a ReLU if its bound is 0


def fuse(graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> list[Node]:
    """A fused node has further inputs, which its attribute `fused` names, and may have an `activation` or more."""
    fusion = _Fusion(graph, nodes, kept)
    for node in nodes:
        fusion.append(node)
    return [node for node in fusion.placed if node is not None]


class _Fusion:
    def __init__(self, graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> None:
        self.graph, self.readers = graph, count_readers(nodes, kept)
        self.placed: list[Node | None] = []
        self.made_at: dict[Value, int] = {}
        self.read_so_far: set[Value] = set()

    def append(self, node: Node) -> None:
        for value in self.candidates(node):
            if self.merge(node, value):
                break
        else:
            if not self.add_as_output(node):
                self.put(node, len(self.placed))
        self.read_so_far.update(node.inputs)

    def put(self, node: Node, at: int) -> None:
        self.placed[at : at + 1] = [node]
        for value in node.outputs:
            self.made_at[value] = at

    def add_as_output(self, node: Node) -> bool:
        """Backward reads a GELU's input, so there a product stores both."""
        if node.op is not activations.gelu or node.inputs[0] not in self.made_at:
            return False
        at = self.made_at[node.inputs[0]]
        producer = self.placed[at]
        if producer is None or producer.op is not product or producer.inputs[1].ndim != 2:
            return False
        if producer.outputs[1:] or "activation" in producer.attributes:
            return False
        self.put(producer._replace(outputs=producer.outputs + node.outputs, layers=layers_of(producer, node)), at)
        return True

    def only_for_reader(self, value: Value) -> Node | None:
        """The node that makes a value as its first output, if just one reader wants that."""
        node = self.placed[self.made_at[value]] if self.readers[value] == 1 and value in self.made_at else None
        return node if node is not None and node.outputs[0] is value else None

    def candidates(self, node: Node) -> Sequence[Value]:
        if node.op is batch_norm:
            arranged = self.only_for_reader(node.inputs[0])
            return arranged.operands if arranged and arranged.op is ARRANGE_FOR_NORM else ()
        if node.op in (add, multiply):
            return node.inputs
        if node.op in ACTIVATING:
            return node.inputs[:1]
        return node.inputs[1:] if node.op in GATES else ()

    def merge(self, node: Node, value: Value) -> bool:
        producer = self.only_for_reader(value)
        if producer is None or not producer.op.has_epilogue or value.shape != node.outputs[0].shape:
            return False
        merged = self.merged(producer, node, value)
        if merged is None:
            return False
        merged = merged._replace(outputs=(node.outputs[0], *producer.outputs[1:]), layers=layers_of(producer, node))
        at = self.made_at[value]
        if any(self.made_at.get(operand, -1) > at for operand in merged.inputs):  # then it takes the later place
            passed_by = not self.read_so_far.isdisjoint(producer.outputs[1:])
            if passed_by or any(self.readers[state] > 1 for state in producer.op.writes(producer)):
                return False
            self.placed[at], at = None, len(self.placed)
        if node.op is batch_norm:
            self.placed[self.made_at[node.inputs[0]]] = None
        self.put(merged, at)
        return True

    def merged(self, producer: Node, node: Node, value: Value) -> Node | None:
        if node.op is batch_norm:
            return None if self.readers[node.outputs[1]] else folding.frozen_norm(self.graph, producer, node)
        if node.op in ACTIVATING:
            return self.activate(producer, node)
        other = node.inputs[node.inputs[0] is value]
        merged = None if node.op is multiply else self.absorb(producer, node, value, other)
        if merged or node.op in GATES or any(self.readers[each] for each in producer.outputs[1:]):
            return merged
        return folding.arithmetic(self.graph, producer, node, other)

    def activate(self, producer: Node, node: Node) -> Node | None:
        attributes, bound = producer.attributes, self.graph.numbers.get(node.inputs[-1])
        if node.op in CEILINGS:
            after_relu = attributes.get("activation") is Activation.RELU and "gate" not in attributes.get("fused", ())
            fits = after_relu and "ceiling" not in attributes and bound is not None and bound > 0
            return producer._replace(attributes={**attributes, "ceiling": bound}) if fits else None
        if "activation" in attributes or (node.op is at_least and bound != 0):
            return None
        return producer._replace(attributes={**attributes, "activation": ACTIVATIONS.get(node.op, Activation.RELU)})

    def absorb(self, producer: Node, node: Node, value: Value, other: Value) -> Node | None:
        if "activation" in producer.attributes:
            return None
        fused = producer.attributes.get("fused", ())
        if node.op in GATES:
            attributes = {**producer.attributes, "fused": (*fused, "gate"), "activation": GATES[node.op]}
        elif fused or ((chain := self.only_for_reader(other)) and isinstance(chain.op, Elementwise)):
            return None  # a chain is one pass with or without the sum at its end
        elif _takes_bias(producer, other):
            return producer._replace(inputs=(*producer.inputs[:BIAS], other, *producer.inputs[BIAS + 1 :]))
        else:
            attributes = {**producer.attributes, "fused": ("addend",)}
        if other.shape != value.shape:
            return None
        return producer._replace(inputs=(*producer.inputs, other), attributes=attributes)


def _takes_bias(producer: Node, term: Value) -> bool:
    if producer.op is not product or producer.inputs[1].ndim != 2 or producer.inputs[BIAS] is not None:
        return False
    return term.shape[-1:] == (term.size,) == producer.outputs[0].shape[-1:]
