"""The steps of an LSTM or a GRU."""

from collections.abc import Sequence
from typing import Any

from fastops._graph.graph import Graph, Node
from fastops._graph.value import Value
from fastops._ops import recurrent
from fastops._support import checks
from fastops.files.listing import Step
from fastops.files.operations.table import check_rank, dense, floats, operation


def _save_recurrence(node: Node, _: Graph) -> Step:
    walk = node.attributes["walk"]
    attributes = dict(kind=walk.kind, time_axis=walk.time_axis, reverse=bool(walk.reverse))
    return Step("recurrence", node.inputs, attributes, node.outputs[: 1 + (walk.kind == "lstm")])


@operation("recurrence", recurrent.RECURRENCE, save=_save_recurrence, optional=2)
def recurrence(
    gates: Value, weight: Value, bias: Any, h: Any, cell: Any, *, kind: Any, time_axis: Any, reverse: Any
) -> Sequence[Value]:
    """Each step's h and an LSTM's last cell, from the input's part of the gates."""
    kind, time_axis = checks.choice("kind", kind, (*recurrent.GATES,)), checks.integer("time_axis", time_axis, 0, 1)
    walk = recurrent.Walk(kind, time_axis, checks.flag("reverse", reverse))
    check_rank("the gates", gates, 3)
    check_rank("the weight", weight, 2, filled=True)
    (steps, samples), hidden = walk.sizes(gates.shape), weight.shape[1]
    if not steps or (cell and kind != "lstm"):
        raise ValueError("it takes at least one step, and only an LSTM has a cell")
    checks.same_shape("the weight", weight.shape, (recurrent.GATES[kind] * hidden, hidden))
    checks.same_shape("a row of the gates", gates.shape[2:], weight.shape[:1])
    gates, weight, bias, h, cell = floats(gates, weight, bias, h, cell)
    others = dense("bias", bias, weight.shape[:1]), *(dense("a state", each, (samples, hidden)) for each in (h, cell))
    return recurrent.RECURRENCE(gates, weight, *others, walk=walk)[: 1 + (kind == "lstm")]
