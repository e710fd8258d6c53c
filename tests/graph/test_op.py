"""An operation checks itself, whoever calls it, and a file that lacks it gets its decomposition."""

import numpy as np
import pytest

from fastops._graph.graph import Graph
from fastops._graph.value import Value
from fastops._ops.elementwise import square
from fastops._ops.group_norm import group_norm


def value(*shape, dtype="f4"):
    return Value(shape, np.dtype(dtype))


X, WEIGHT, SETTINGS = value(2, 6, 5), value(6), {"groups": 3, "eps": 1e-5}


@pytest.mark.parametrize("call", [group_norm, group_norm.checked])
@pytest.mark.parametrize(("x", "weight"), [(value(2, 4, 5), value(4)), (value(6), WEIGHT), (X, value(5))])
def test_shapes_are_checked_for_layers_and_files_alike(call, x, weight):
    with Graph().building():
        assert call(X, WEIGHT, WEIGHT, **SETTINGS).shape == X.shape
        with pytest.raises(ValueError, match="shape|groups"):
            call(x, weight, weight, **SETTINGS)


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        ((X, WEIGHT), SETTINGS, "takes 3 inputs"),
        ((X, None, WEIGHT), SETTINGS, "missing: weight"),
        ((X, value(6, dtype="f8"), WEIGHT), SETTINGS, "one dtype"),
        ((X, WEIGHT, WEIGHT), {"groups": 3}, "takes the attributes"),
        ((X, WEIGHT, WEIGHT), {**SETTINGS, "groups": 0}, "groups must be"),
    ],
)
def test_the_schema(inputs, settings, message):
    with Graph().building() as graph, pytest.raises((TypeError, ValueError), match=message):
        group_norm.checked(*inputs, **settings)
    assert not graph.nodes


@pytest.mark.parametrize(("known", "made"), [(None, "square"), ({"square"}, "square"), ({"multiply"}, "multiply")])
def test_it_is_decomposed_only_for_a_file_that_lacks_it(known, made):
    with Graph().building() as graph:
        graph.file_ops = known
        square(X)
    assert [node.op.name for node in graph.nodes] == [made]
