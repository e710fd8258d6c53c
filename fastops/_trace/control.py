"""Loops and branches in a trace, over tuples, lists and dicts of values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np

from fastops._compile.loops import loop, while_loop
from fastops._graph.schema import MOST_NESTED_LOOPS
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import sums
from fastops._support import checks, symbolic
from fastops._support.arrays import BOOL, INT64
from fastops._trace import structure, traced
from fastops._trace.structure import Structure
from fastops._trace.traced import Traced, active


def is_leaf(x: Any) -> bool:
    return not (x is None or isinstance(x, (tuple, list, dict)))


class Tree:
    """The values in a structure. A loop holds a bool as a float."""

    def __init__(self, thing: Any) -> None:
        self.given: list[Any] = []
        self.form = structure.flatten(_sorted(thing), self.given, is_leaf)
        self.leaves = [traced.lift(x) for x in self.given]

    @property
    def values(self) -> list[Value]:
        return [ew.cast(x.value, active().dtype) if x.dtype == BOOL else x.value for x in self.leaves]

    def around(self, values: Sequence[Value]) -> Any:
        """Its structure and dtypes, with other values."""
        return structure.build(self.form, (Traced(ew.cast(y, x.dtype)) for x, y in zip(self.leaves, values)))

    def check_like(self, other: "Tree", what: str) -> None:
        """Numbers and plain arrays take the other's dtype, and floats its width."""
        if _outline(self.form) != _outline(other.form):
            raise TypeError(f"{what} must have one structure, got {other} and {self}")
        for place, (x, y, given) in enumerate(zip(self.leaves, other.leaves, self.given)):
            follows = y.dtype.kind == "f" and (x.dtype.kind == "f" or not traced.holds_operands(given))
            if not symbolic.agree(x.shape, y.shape):
                raise ValueError(f"{what} must have the same shapes, got {other} and {self}")
            if x.dtype != y.dtype and not follows:
                raise TypeError(f"{what} must have the same dtypes, got {other} and {self}; write 0.0 for a float's 0")
            self.leaves[place] = Traced(ew.cast(x.value, y.dtype))

    def __str__(self) -> str:
        return str(structure.build(self.form, (f"{x.dtype} {x.shape}" for x in self.leaves))).replace("'", "")


def _sorted(thing: Any) -> Any:
    """Two dicts with the same keys are alike in any order."""
    if isinstance(thing, dict):
        return {key: _sorted(thing[key]) for key in sorted(thing, key=repr)}
    return type(thing)(map(_sorted, thing)) if type(thing) in (tuple, list) else thing


def _outline(form: Structure) -> Any:
    """A tuple is as good as a list."""
    return form if form.parts is None else (form.keys, [*map(_outline, form.parts)])


@contextmanager
def in_body() -> Iterator[None]:
    tracer = active()
    if tracer.bodies >= MOST_NESTED_LOOPS:
        raise ValueError(f"F.scan and F.cond nest at most {MOST_NESTED_LOOPS} deep")
    outer, tracer.scope = tracer.scope, (scope := object())
    tracer.open_scopes.add(scope)
    try:
        yield
    finally:
        tracer.scope = outer
        tracer.open_scopes.remove(scope)


def scan(body: Callable[[Any, Any], Any], carry: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    with checks.blaming("scan"):
        first, stacks = Tree(carry), Tree(xs)
        length = length_of([x.shape for x in stacks.leaves], length)
    results: list[Tree] = []

    def step(carries: Sequence[Value], rows: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        with in_body():
            result = body(first.around(carries), stacks.around(rows))
            with checks.blaming("scan"):
                new, y = map(Tree, as_pair(result))
                new.check_like(first, "the carry that the body takes and the one that it returns")
            results.append(y)
            return new.values, y.values

    last, ys = loop(step, first.values, stacks.values, length, reverse)
    return first.around(last), results[0].around(ys)


def repeat(body: Callable[[list[Any]], list[Any]], carries: list[Any]) -> list[Traced]:
    """Runs `carries = body(carries)` while the first of them, an int64, is not 0."""
    first = Tree(carries)

    def step(own: Sequence[Value], _: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        with in_body():
            (new := Tree(body(first.around(own)))).check_like(first, "a loop's carries before and after its body")
            return new.values, []

    return first.around(while_loop(step, first.values))


def length_of(shapes: Sequence[tuple[int, ...]], length: Any) -> int:
    lengths = [shape[0] for shape in shapes if shape] + ([] if length is None else [checks.size("length", length)])
    if not lengths and not shapes:
        raise ValueError("without xs it needs a length")
    if not all(shapes) or not all(symbolic.agree(each, lengths[0]) for each in lengths):
        raise ValueError(f"xs must have one length along axis 0, got shapes {shapes} and length={length}")
    return lengths[0]


def as_pair(result: Any) -> Sequence[Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(f"the body must return a pair (carry, y), in which y may be None; got {result!r:.80}")
    return result


def cond(flag: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Two loops that run once or never. The second carries the first's results, and keeps them unless it runs."""
    graph = active().graph
    with checks.blaming("cond"):
        taken = traced.condition(flag)
        if not symbolic.same(taken.size, 1):
            raise ValueError(f"flag must be one number, got shape {taken.shape}; to choose elements, use np.where")
    branches = []
    for branch in if_true, if_false:
        nodes: list[Any] = []
        try:
            with graph.apart() as nodes, in_body():
                own = structure.map_leaves(tuple(operands), traced.is_traced, lambda x: Traced(traced.lift(x).value))
                branches.append((nodes, Tree(branch(*own))))
                if branches[1:]:
                    with checks.blaming("cond"):
                        _unify(branches[0][1], branches[1][1], branches[0][0])
        except BaseException:  # a trace that ends in a branch runs as much of it as it has
            graph.nodes += nodes
            raise
    results = [sums.filled(x.shape, 0, active().dtype if x.dtype == BOOL else x.dtype) for x in branches[0][1].leaves]
    for (nodes, result), when in zip(branches, (taken, ew.logical_not(taken))):

        def step(*_: Sequence[Value], nodes: Any = nodes, result: Tree = result) -> Any:
            graph.nodes += nodes
            return result.values, []

        results = [*loop(step, results, [], 1, when=ew.cast(when, INT64))[0]]
    return branches[0][1].around(results)


def _unify(first: Tree, second: Tree, first_nodes: list[Any]) -> None:
    """A plain 0 in the first branch follows a float in the second, as it does the other way round."""
    with active().graph.apart() as casts:
        for place, (x, y, given) in enumerate(zip(first.leaves, second.leaves, first.given)):
            if y.dtype.kind == "f" and not traced.holds_operands(given):
                first.leaves[place] = Traced(ew.cast(x.value, y.dtype))
    first_nodes += casts
    second.check_like(first, "the results of the two branches")


def scan_arrays(body: Callable[[Any, Any], Any], carry: Any, xs: Any, length: Any, reverse: bool) -> Any:
    """Outside a trace it is Python's loop. Without an iteration it gives None."""
    stacks, ys, way = list[Any](), [], -1 if reverse else 1
    form = structure.flatten(xs, stacks, is_leaf)
    with checks.blaming("scan"):
        length = length_of([np.shape(x) for x in stacks], length)
    for place in range(length)[::way]:
        result = body(*structure.map_leaves((carry, structure.build(form, (x[place] for x in stacks))), is_leaf, copy))
        with checks.blaming("scan"):
            new, y = as_pair(result)
            if _shapes(carry) != _shapes(new):
                raise ValueError(f"the carry must keep its shapes, but {_shapes(carry)} became {_shapes(new)}")
        carry, leaves = new, list[Any]()
        y_form = structure.flatten(_sorted(y), leaves, is_leaf)
        ys.append(leaves)
    return (carry, structure.build(y_form, map(np.stack, zip(*ys[::way])))) if ys else None


def _shapes(thing: Any) -> list[tuple[int, ...]]:
    leaves: list[Any] = []
    structure.flatten(_sorted(thing), leaves, is_leaf)
    return [np.shape(x) for x in leaves]
