"""Patterns of nodes, written as the expressions that they match.

    Is(multiply, "x", Is(sigmoid, "x", name="gate"))

matches x * sigmoid(x) and sigmoid(x) * x, and gives the value `x` and the node `gate`. A name that occurs twice stands
for one thing. A float matches that constant, and None anything.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import isclose
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastops._graph.graph import Node, Op
from fastops._graph.value import Value

Found = dict[str, Any]  # the value or the node for each name


class Is:
    """What a node makes as its `output`: a node of one operation, of any in a tuple, or of any that passes a test.

    Inputs that are left out match anything. With `readers`, exactly so many may read the value.
    """

    def __init__(
        self,
        ops: Op | tuple[Op, ...] | Callable[[Op], bool],
        *inputs: Pattern,
        name: str = "",
        readers: int | None = None,
        output: int = 0,
    ) -> None:
        self.ops = (ops,) if isinstance(ops, Op) else ops if isinstance(ops, tuple) else ()
        self.accepts = ops if callable(ops) and not self.ops else self.ops.__contains__
        self.inputs, self.name, self.readers, self.output = inputs, name, readers, output


class OneOf:
    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


Pattern: TypeAlias = Is | OneOf | str | float | None


class Matcher(NamedTuple):
    producers: Mapping[Value, Node]
    number_of: Callable[[Value], Any]  # None unless it is a single constant
    readers: Mapping[Value, int] = {}

    def matches(self, pattern: Pattern, value: Value, found: Found) -> list[Found]:
        """Each way in which the value fits, given what has been `found` so far."""
        if isinstance(pattern, Is):
            node = self.producers.get(value)
            return self._of_node(pattern, node, value, found) if node and pattern.accepts(node.op) else []
        if isinstance(pattern, str):
            return [{**found, pattern: value}] if found.get(pattern, value) is value else []
        if isinstance(pattern, OneOf):
            return [each for choice in pattern.choices for each in self.matches(choice, value, found)]
        return [found] if pattern is None or self.is_number(value, pattern) else []

    def is_number(self, value: Value, wanted: float) -> bool:
        """Whether the value is that constant, to the precision of its dtype."""
        number = self.number_of(value)
        if type(number) is not float:
            return False
        return number == wanted or (
            value.dtype.kind == "f" and isclose(number, wanted, rel_tol=np.finfo(value.dtype).eps)
        )

    def _of_node(self, pattern: Is, node: Node, value: Value, found: Found) -> list[Found]:
        if node.outputs[pattern.output] is not value or found.get(pattern.name, node) is not node:
            return []
        if pattern.readers is not None and self.readers[value] != pattern.readers:
            return []
        found, ways = {**found, pattern.name: node} if pattern.name else found, []
        for inputs in (node.inputs, node.inputs[::-1]) if node.op.commutes else (node.inputs,):
            partial = [found]
            for part, x in zip(pattern.inputs, inputs):
                if len(partial) == 1:
                    partial = self.matches(part, x, partial[0])
                elif partial:
                    partial = [further for each in partial for further in self.matches(part, x, each)]
            ways += partial
        return ways
