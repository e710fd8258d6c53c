"""Has convolutions write straight into the image in which their channels are concatenated."""

from collections.abc import Sequence

from fastops._compile.liveness import count_readers
from fastops._graph.graph import Node
from fastops._graph.value import Value
from fastops._ops.lowering import Lowering
from fastops._ops.shapes import place
from fastops._plan.buffer import CHANNELS_LAST, Buffer


def places(b: Lowering, nodes: Sequence[Node], kept: Sequence[Value]) -> dict[Value, Buffer]:
    """The memory of each such image, and within it that of each part which nothing else reads."""
    joins = [n for n in nodes if n.op is place and n.attributes["axis"] == 1 and n.outputs[0].ndim == 4]
    readers, found = count_readers(nodes if joins else (), kept), {}
    for node in joins:
        (y,) = node.outputs
        if sum(part.size for part in node.inputs) == y.size and node.attributes["step"] == 1:
            found[y] = b.output(y, CHANNELS_LAST)
            for part, start in zip(node.inputs, node.attributes["starts"]):
                if readers[part] == 1:
                    found.setdefault(part, found[y].slice(1, start, part.shape[1]))
    return found
