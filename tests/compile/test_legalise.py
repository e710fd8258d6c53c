"""Values have their logical dtypes in a trace, and the kernels' once they are legalised."""

import numpy as np
import pytest

from fastops._compile.legalise import KERNEL_DTYPES, legalise
from fastops._graph.graph import Graph
from fastops._graph.value import Value
from fastops._ops import elementwise as ew


def legalised(build, *dtypes):
    """The result's logical dtype, and the name and the dtype of each node that is left."""
    graph = Graph()
    graph.inputs = [Value((3,), np.dtype(dtype)) for dtype in dtypes]
    with graph.building():
        y = build(*graph.inputs)
    legalise(graph)
    assert {x.dtype for node in graph.nodes for x in (*node.inputs, *node.outputs)} <= KERNEL_DTYPES
    return y.dtype, [(node.op.name, node.outputs[0].dtype) for node in graph.nodes]


@pytest.mark.parametrize(("given", "held"), [("f4", "f4"), ("f8", "f8"), ("i8", "f8")])
def test_a_bool_is_as_wide_as_what_it_meets(given, held):
    found = legalised(lambda a, b: ew.where(ew.less(a, b), a, b), given, given)
    assert found == (given, [("less", held), ("where", given)])


def test_a_bool_is_converted_between_widths():
    found = legalised(lambda x, y: ew.where(ew.less(x, 0), y, 0), "f4", "f8")
    assert found == ("f8", [("less", "f4"), ("cast", "f8"), ("where", "f8")])


def test_a_cast_to_what_holds_a_value_takes_no_work():
    assert legalised(lambda x: ew.cast(ew.less(x, 0), x.dtype), "f4") == ("f4", [("less", "f4")])
    assert legalised(lambda x: ew.cast(x, np.dtype("i8")), "i4") == ("i8", [])
