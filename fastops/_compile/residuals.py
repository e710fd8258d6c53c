"""Fuses a sum into the layer norm that reads it, where no epilogue has taken it: after dropout, for example."""

from collections.abc import Sequence

from fastops._compile.liveness import count_readers
from fastops._graph.graph import Node, layers_of
from fastops._graph.value import Value
from fastops._ops.elementwise import Elementwise, add
from fastops._ops.rowwise import layer_norm
from fastops._ops.shapes import arrange


def fuse(nodes: Sequence[Node], kept: Sequence[Value]) -> Sequence[Node]:
    """The norm gains the `addend`, and a third output: the sum, which also stands for its arranged twin."""
    if not any(node.op is layer_norm for node in nodes):
        return nodes
    readers, placed = count_readers(nodes, kept), dict[int, Node](enumerate(nodes))
    made_at = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    for index, norm in enumerate(nodes):
        arranged_at = made_at.get(norm.inputs[0]) if norm.op is layer_norm else None
        if arranged_at is None or (arranged := nodes[arranged_at]).op is not arrange:
            continue
        total, sum_at = arranged.inputs[0], made_at.get(arranged.inputs[0], arranged_at)
        if nodes[sum_at].op is not add or any(x.shape != total.shape for x in nodes[sum_at].inputs):
            continue
        terms = nodes[sum_at].inputs
        in_chain = any(
            readers[x] == 1 and x in made_at and isinstance(nodes[made_at[x]].op, Elementwise) for x in terms
        )
        between = [*nodes[sum_at + 1 : arranged_at], *nodes[arranged_at + 1 : index]]
        if in_chain or any(each.op.writes(each) or {total, norm.inputs[0]} & {*each.inputs} for each in between):
            continue  # a chain is one pass with or without the sum at its end
        del placed[sum_at], placed[arranged_at]
        placed[index] = norm._replace(
            inputs=(terms[0], *norm.inputs[1:], terms[1]),
            attributes={**norm.attributes, "fused": ("addend",)},
            outputs=(*norm.outputs, total, norm.inputs[0]),
            layers=layers_of(nodes[sum_at], norm),
        )
    return [*placed.values()]
