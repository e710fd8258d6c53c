"""Fuses a node into the one that makes its operand: a bias, a residual, an activation, or a frozen batch norm."""

from collections.abc import Sequence

import numpy as np

from fastops._compile.liveness import count_readers
from fastops._graph.graph import Graph, Node, Op
from fastops._graph.lowering import Activation
from fastops._graph.value import Value
from fastops._ops import activations, shapes
from fastops._ops.batch_norm import ARRANGE_FOR_NORM, BATCH_NORM
from fastops._ops.convolution import CONVOLUTION
from fastops._ops.elementwise import Elementwise, add
from fastops._ops.products import PRODUCT

ACTIVATIONS: dict[Op, Activation] = {activations.relu: Activation.RELU, activations.plain_softplus: Activation.SOFTPLUS}
# Of (the activation's result, dy).
GATES: dict[Op, Activation] = {activations.relu_grad: Activation.RELU, activations.softplus_gate: Activation.SOFTPLUS}
BIAS = 2  # the place of that input in a product and a convolution; the factor follows it


def fuse(graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> list[Node]:
    """A fused node has further inputs, which its attribute `fused` names, and may have an `activation`."""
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
            self.put(node, len(self.placed))
        self.read_so_far.update(node.inputs)

    def put(self, node: Node, at: int) -> None:
        self.placed[at : at + 1] = [node]
        for value in node.outputs:
            self.made_at[value] = at

    def only_for_reader(self, value: Value) -> Node | None:
        """The node that makes a value as its first output, if just one reader wants that."""
        node = self.placed[self.made_at[value]] if self.readers[value] == 1 and value in self.made_at else None
        return node if node is not None and node.outputs[0] is value else None

    def candidates(self, node: Node) -> Sequence[Value]:
        if node.op is BATCH_NORM:
            arranged = self.only_for_reader(node.inputs[0])
            return arranged.operands if arranged and arranged.op is ARRANGE_FOR_NORM else ()
        return node.inputs if node.op is add or node.op in ACTIVATIONS else node.inputs[1:] if node.op in GATES else ()

    def merge(self, node: Node, value: Value) -> bool:
        producer = self.only_for_reader(value)
        if producer is None or not producer.op.has_epilogue or value.shape != node.outputs[0].shape:
            return False
        merged = self.fold(producer, node) if node.op is BATCH_NORM else self.absorb(producer, node, value)
        if merged is None:
            return False
        layers = tuple(dict.fromkeys(producer.layers + node.layers))
        merged, at = (
            merged._replace(outputs=(node.outputs[0], *producer.outputs[1:]), layers=layers),
            self.made_at[value],
        )
        if any(self.made_at.get(operand, -1) > at for operand in merged.inputs):  # then it takes the later place
            passed_by = not self.read_so_far.isdisjoint(producer.outputs[1:])
            if passed_by or any(self.readers[state] > 1 for state in producer.op.writes(producer)):
                return False
            self.placed[at], at = None, len(self.placed)
        if node.op is BATCH_NORM:
            self.placed[self.made_at[node.inputs[0]]] = None
        self.put(merged, at)
        return True

    def absorb(self, producer: Node, node: Node, value: Value) -> Node | None:
        if "activation" in producer.attributes:
            return None
        if node.op in ACTIVATIONS:
            return producer._replace(attributes={**producer.attributes, "activation": ACTIVATIONS[node.op]})
        other, fused = node.inputs[node.inputs[0] is value], producer.attributes.get("fused", ())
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

    def fold(self, producer: Node, norm: Node) -> Node | None:
        """Where nothing of it can change, batch norm is a factor for the weights before it, and a new bias."""
        by_channel = producer.op is CONVOLUTION or (producer.op is PRODUCT and producer.outputs[0].ndim == 2)
        if not by_channel or norm.attributes["by_batch"] or self.readers[norm.outputs[1]]:
            return None
        weights, bias, factor = producer.inputs[1 : BIAS + 2]
        if turn := self.graph.made_by(weights, shapes.TRANSPOSE):
            weights = turn.inputs[0]
        held = [self.graph.held.get(value) for value in (weights, *norm.inputs[1:5], *filter(None, [bias]))]
        fixed = [each for each in held if each and each.prepared is not None]
        if len(fixed) < len(held) or factor or producer.attributes.keys() & {"fused", "activation"}:
            return None
        (gain, shift, mean, variance, *biases), prepared = (each.array for each in fixed[1:]), fixed[4].prepared
        assert prepared is not None
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance.astype(np.float64) + norm.attributes["eps"])
            scale = prepared.setdefault(("factor", id(variance)), scale)  # its address names the packed weights
            shift = shift - mean * scale + sum(each.reshape(-1) * scale for each in biases)
        folded = self.graph.constant(shift, gain.dtype), self.graph.hold(scale, prepared)
        return producer._replace(inputs=(*producer.inputs[:BIAS], *folded, *producer.inputs[BIAS + 2 :]))


def _takes_bias(producer: Node, term: Value) -> bool:
    if producer.op is not PRODUCT or producer.inputs[1].ndim != 2 or producer.inputs[BIAS] is not None:
        return False
    return term.shape[-1:] == (term.size,) == producer.outputs[0].shape[-1:]
