"""Fuses a node into the one that makes its operand: a bias, a residual, an activation, or a frozen batch norm.

The fused node has further inputs, which its attribute `fused` names, and may have an `activation`. That may have the
numbers that kernels/epilogue.h lists.
"""

from collections.abc import Callable
from typing import Any

from fastops._compile import folding
from fastops._compile.fusion import Fusions, Schedule
from fastops._graph.graph import Node, Op, layers_of
from fastops._graph.pattern import Is
from fastops._graph.value import Value
from fastops._ops import activations
from fastops._ops.batch_norm import ARRANGE_FOR_NORM, batch_norm
from fastops._ops.convolution import conv2d
from fastops._ops.elementwise import add, at_least, at_most, multiply
from fastops._ops.products import product
from fastops._plan.moves import Activation
from fastops._support.symbolic import same

ACTIVATIONS: dict[Op, Activation] = {
    activations.relu: Activation.RELU,
    activations.plain_softplus: Activation.SOFTPLUS,
    activations.gelu: Activation.GELU,
    activations.hardswish: Activation.HARDSWISH,
}
GATES: dict[Op, Activation] = {activations.relu_grad: Activation.RELU, activations.softplus_gate: Activation.SOFTPLUS}
PRODUCER = Is(lambda op: op.has_epilogue, name="producer", readers=1)
Merge = Callable[..., Node | None]  # of the schedule and the pattern's names: the producer with the last node's work

fuse = Fusions()


def _epilogue(pattern: Is) -> Callable[[Merge], Merge]:
    """Registers a fusion whose pattern leads from PRODUCER to a node named `last`."""

    def register(merge: Merge) -> Merge:
        @fuse.of(pattern)
        def rewrite(schedule: Schedule, producer: Node, last: Node, **others: Any) -> bool:
            keeps_shape = same(producer.outputs[0].shape, last.outputs[0].shape)
            merged = keeps_shape and merge(schedule, producer, last, **others)
            if not merged:
                return False
            merged = merged._replace(outputs=(last.outputs[0], *producer.outputs[1:]), layers=layers_of(producer, last))
            place = schedule.place_of(producer)
            waits = any(schedule.places.get(x, -1) > place for x in merged.inputs)  # for an operand that comes later
            if waits and not _may_wait(schedule, producer, last):
                return False
            stays, goes = (last, producer) if waits else (producer, last)
            inner = [(node, ()) for node in others.values() if isinstance(node, Node)]
            schedule.replace((goes, []), *inner, (stays, [merged]))
            return True

        return merge

    return register


def _may_wait(schedule: Schedule, producer: Node, last: Node) -> bool:
    """Whether nothing before `last` needs the producer's other outputs, and nothing else reads what it writes."""
    others = set(producer.outputs[1:])
    if others and any(not others.isdisjoint(node.inputs) for node in schedule.between(producer, last)):
        return False
    return all(schedule.readers[state] == 1 for state in producer.op.writes(producer))


def _with_operand(producer: Node, name: str, operand: Value, **attributes: Any) -> Node | None:
    if "activation" in producer.attributes or not same(operand.shape, producer.outputs[0].shape):
        return None
    fused = (*producer.attributes.get("fused", ()), name)
    return producer._replace(inputs=(*producer.inputs, operand)).with_attributes(fused=fused, **attributes)


def _is_of_matrices(node: Node) -> bool:
    return node.op is product and node.input("right").ndim == 2


@_epilogue(Is(add, PRODUCER, "term", name="last"))
def _bias_or_residual(schedule: Schedule, producer: Node, last: Node, term: Value) -> Node | None:
    if producer.attributes.keys() & {"fused", "activation"} or schedule.ends_chain(term):
        return None
    is_row = term.shape[-1:] == (term.size,) == producer.outputs[0].shape[-1:]
    if is_row and _is_of_matrices(producer) and producer.input("bias") is None and "low" not in producer.attributes:
        return producer.with_inputs(bias=term)
    return _with_operand(producer, "addend", term) or _each_channel(schedule, producer, last, term)


@_epilogue(Is(multiply, PRODUCER, "term", name="last"))
def _each_channel(schedule: Schedule, producer: Node, last: Node, term: Value) -> Node | None:
    others_are_read = any(schedule.readers[each] for each in producer.outputs[1:])
    return None if others_are_read else folding.arithmetic(schedule.graph, producer, last, term)


@_epilogue(Is(batch_norm, Is(ARRANGE_FOR_NORM, PRODUCER, name="arranged", readers=1), name="last"))
def _frozen_norm(schedule: Schedule, producer: Node, last: Node, arranged: Node) -> Node | None:
    return None if schedule.readers[last.outputs[1]] else folding.frozen_norm(schedule.graph, producer, last)


@_epilogue(Is(at_least, PRODUCER, 0.0, name="last"))
@_epilogue(Is(tuple(ACTIVATIONS), PRODUCER, name="last"))
def _activation(schedule: Schedule, producer: Node, last: Node) -> Node | None:
    if "activation" in producer.attributes:
        return None
    return producer.with_attributes(activation=ACTIVATIONS.get(last.op, Activation.RELU))


@_epilogue(Is(at_most, Is(at_least, PRODUCER, "low", name="raised", readers=1), "high", name="last"))
def _bounds(schedule: Schedule, producer: Node, last: Node, raised: Node, low: Value, high: Value) -> Node | None:
    """The range to which a quantised file clips a product, even before a residual."""
    attributes, (lowest, highest) = producer.attributes, map(schedule.graph.numbers.get, (low, high))
    is_int8 = "quantisation" in attributes and attributes["quantisation"].precision == "int8"
    takes = is_int8 and (producer.op is conv2d or _is_of_matrices(producer)) and not producer.outputs[1:]
    fits = takes and type(lowest) is type(highest) is float and lowest < highest
    if not fits or attributes.keys() & {"fused", "activation", "low"}:
        return None
    return producer.with_attributes(low=lowest, high=highest)


@_epilogue(Is((at_most, activations.capped), PRODUCER, "bound", name="last"))
def _ceiling(schedule: Schedule, producer: Node, last: Node, bound: Value) -> Node | None:
    """An upper bound after a ReLU, as in ReLU6."""
    attributes, ceiling = producer.attributes, schedule.graph.numbers.get(bound, 0)
    after_relu = attributes.get("activation") is Activation.RELU and "gate" not in attributes.get("fused", ())
    fits = after_relu and "ceiling" not in attributes and ceiling > 0
    return producer.with_attributes(ceiling=ceiling) if fits else None


@_epilogue(Is((multiply, add), PRODUCER, "term", name="last"))
def _stretch_and_lift(schedule: Schedule, producer: Node, last: Node, term: Value) -> Node | None:
    """PaddleOCR's networks learn a factor and a term after each hardswish."""
    attributes = producer.attributes
    if attributes.get("activation") is not Activation.HARDSWISH or "lift" in attributes:
        return None
    if not (weight := folding.single_weight(schedule.graph, term)):
        return None
    if last.op is add:
        return producer.with_attributes(stretch=attributes.get("stretch", 1.0), lift=weight)
    return None if "stretch" in attributes else producer.with_attributes(stretch=weight)


@_epilogue(Is(tuple(GATES), "activated", PRODUCER, name="last"))
def _gate(schedule: Schedule, producer: Node, last: Node, activated: Value) -> Node | None:
    """An activation's gradient, from its result."""
    return _with_operand(producer, "gate", activated, activation=GATES[last.op])


@fuse.of(Is(activations.gelu, Is(product, name="producer"), name="gelu"))
def _gelu_as_output(schedule: Schedule, producer: Node, gelu: Node) -> bool:
    """Where backward reads a GELU's input too, a product stores both."""
    if not _is_of_matrices(producer) or producer.outputs[1:] or producer.attributes.keys() & {"activation", "low"}:
        return False
    both = producer._replace(outputs=producer.outputs + gelu.outputs, layers=layers_of(producer, gelu))
    schedule.replace((gelu, []), (producer, [both]))
    return True
