"""What a pattern matches, and the names that it gives."""

import numpy as np
import pytest

from fastops._graph.graph import Graph
from fastops._graph.pattern import Is, Matcher, OneOf
from fastops._graph.value import Value
from fastops._ops.elementwise import cos, divide, multiply, sin

X, Y = Value((3,), np.dtype("f4")), Value((3,), np.dtype("f4"))


@pytest.fixture
def matches():
    with Graph().building() as graph:
        yield lambda pattern, y, readers=None: Matcher(graph.producers, graph.numbers.get, readers).matches(
            pattern, y, {}
        )


def test_operands_change_places_only_where_they_commute(matches):
    for y in multiply(X, sin(Y)), multiply(sin(Y), X):
        assert matches(Is(multiply, "x", Is(sin, "y")), y) == [{"x": X, "y": Y}]
    assert [len(matches(Is(divide, "x", Is(sin)), y)) for y in (divide(X, sin(Y)), divide(sin(Y), X))] == [1, 0]


def test_a_name_stands_for_one_thing(matches):
    pattern, gate = Is(multiply, "x", Is(sin, "x", name="gate")), sin(X)
    (found,) = matches(pattern, multiply(X, gate))
    assert found["gate"].outputs == (gate,) and not matches(pattern, multiply(Y, gate))


def test_constants_match_to_their_precision(matches):
    pattern = Is(divide, None, 2**0.5)
    assert matches(pattern, divide(X, float(np.float32(2**0.5))))
    assert not matches(pattern, divide(X, 1.414)) and not matches(pattern, divide(X, Y))


def test_choices_and_readers(matches):
    pattern, y = OneOf(Is(sin, "x"), Is(cos, "x", readers=1)), cos(X)
    assert matches(pattern, y, {y: 1}) == [{"x": X}] and not matches(pattern, y, {y: 2})
