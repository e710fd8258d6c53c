"""ONNX's If, Loop and Scan.

Each first tries to become a branch or a loop of our graph, whose shapes are the same whichever way it goes. If they are
not, the way is followed while the plan is made: only the branch that is taken is traced, and a loop is unrolled.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, Protocol

import numpy as np

from fastops._graph.graph import current
from fastops._support import symbolic
from fastops._trace import control, hosts
from fastops._trace.traced import Traced, active
from fastops.files.listing import Step
from fastops.files.onnx.table import Array, Arrays, Body, Facts, lifted, number, operator

MOST_UNROLLED = 10_000  # iterations
LONGEST_COUNTED = 1 << 24  # iterations; a larger trip count mostly stands for none, and Ctrl-C must be able to end it


class NeedsShapes(Exception):
    """A body cannot be traced once for all the times that it runs."""


class Tracing(Protocol):
    """What the model gives these rules."""

    is_unrolled: bool  # the step is a loop whose shapes follow from its counter or its carries

    def run(self, body: Body, *inputs: Array) -> list[Array]: ...

    def before_learning(self, is_count: bool = False) -> None:
        """Raises if no value can be learned here; an export can learn only counts."""


def _attempt(
    trace: Callable[[], list[Array]], errors: tuple[type[Exception], ...] = (NeedsShapes,)
) -> list[Array] | None:
    """If it fails, it leaves no node."""
    graph = current()
    try:
        with graph.apart() as nodes:
            results = trace()
    except errors:
        if active().bodies:  # the outermost one gives way first
            raise NeedsShapes from None
        return None
    graph.nodes += nodes
    return results


def _traced(arrays: Sequence[Array]) -> list[Array]:
    if any(isinstance(x, Arrays) for x in arrays):
        raise NeedsShapes
    return [lifted(x) for x in arrays]


def _carried(old: Sequence[Array], new: Sequence[Array]) -> list[Array]:
    carried = _traced(new)
    if not all(symbolic.same(x.shape, y.shape) for x, y in zip(old, carried)):
        raise NeedsShapes
    return carried


def _flag(x: Array) -> Array:
    return lifted(x).reshape(()).astype(bool)


def _truth(o: Tracing, flag: Array) -> bool:
    if isinstance(flag, Traced):
        o.before_learning()
        return hosts.flag_of(_flag(flag))
    if current().for_file:  # which will require the example's way
        return symbolic.agree(number(flag), symbolic.example(number(flag))) and bool(symbolic.example(number(flag)))
    return bool(number(flag, True) != 0)


@operator("If", outputs=float("inf"))
def branch(o: Tracing, flag: Array, *_: Array, then_branch: Body, else_branch: Body) -> list[Array]:
    if isinstance(flag, Traced) or (current().for_file and flag.dtype == object):
        ways = [lambda body=body: _traced(o.run(body)) for body in (then_branch, else_branch)]
        # The branch that is not taken need not fit the shapes at all.
        if both := _attempt(
            lambda: control.cond(_flag(flag), ways[0], ways[1], ()), (NeedsShapes, ValueError, TypeError)
        ):
            return both
    return o.run(then_branch if _truth(o, flag) else else_branch)


@operator("Loop", outputs=float("inf"))
def loop(o: Tracing, trips: Array, flag: Array, *inputs: Array, body: Body, is_counted: bool) -> list[Array]:
    """With `is_counted`, which the reader finds out, the body never ends the loop."""
    firsts = inputs[: len(body.inputs) - 2]
    rolled = None if o.is_unrolled else _Rolled(o, body, trips, flag, firsts, is_counted).trace()
    return rolled or _unrolled(o, body, trips, flag, firsts, is_counted)


class _Rolled:
    def __init__(
        self, o: Tracing, body: Body, trips: Array, flag: Array, firsts: Sequence[Array], is_counted: bool
    ) -> None:
        self.o, self.body, self.firsts = o, body, firsts
        self.trips, self.flag, self.is_counted = trips, flag, is_counted
        self.has_stacks = len(body.outputs) > 1 + len(firsts)

    def trace(self) -> list[Array] | None:
        trips, flag, graph = self.trips, self.flag, current()
        if self.is_counted and isinstance(trips, np.ndarray) and symbolic.holds(number(trips) <= LONGEST_COUNTED):
            length = symbolic.maximum(number(trips), 0)
            if not isinstance(flag, Traced):
                return _attempt(lambda: self.scan(length * number(flag, 1)))
            if not self.has_stacks:
                return _attempt(
                    lambda: control.cond(_flag(flag), lambda: self.scan(length), lambda: _traced(self.firsts), ())
                )
        if (last := _attempt(self.repeat)) is None:
            return None
        first_pass = graph.producers[last[1].value]
        draws = first_pass.op.has_effects(first_pass)  # so a second pass would go another way
        if not self.has_stacks and (graph.is_serving or active().bodies or draws):
            return last[2:]
        if draws:
            graph.nodes.remove(first_pass)
            return None
        # Stacks and gradients need the length. Of the first pass, only what decides that is ever run.
        self.o.before_learning(is_count=True)
        example = symbolic.example(number(trips)) if isinstance(trips, np.ndarray) else 0
        length = hosts.size_of(last[1].value, example if 0 < example <= LONGEST_COUNTED else 2)
        return _attempt(lambda: self.scan(length))

    def scan(self, length: int) -> list[Array]:
        def iterate(carries: list[Array], _: None) -> tuple[list[Array], list[Array]]:
            turn, *old = carries
            _, *results = self.o.run(self.body, turn, np.array(True), *old)
            return [turn + 1, *_carried(old, results[: len(old)])], _traced(results[len(old) :])

        (_, *last), stacks = control.scan(iterate, [0, *_traced(self.firsts)], None, length, False)
        return [*last, *stacks]

    def repeat(self) -> list[Array]:
        """A flag, the number of iterations, and the last carries."""

        def goes_on(flag: Array, turn: Array) -> Array:
            within = True if self.trips is None else turn < lifted(self.trips).reshape(())
            return (_flag(np.array(True) if flag is None else flag) & within).astype(np.int64)

        def iterate(carries: list[Array]) -> list[Array]:
            _, turn, *old = carries
            flag, *results = self.o.run(self.body, turn, np.array(True), *old)
            return [goes_on(flag, turn + 1), turn + 1, *_carried(old, results[: len(old)])]

        return control.repeat(iterate, [goes_on(self.flag, 0), 0, *_traced(self.firsts)])


def _unrolled(
    o: Tracing, body: Body, trips: Array, flag: Array, carries: Sequence[Array], is_counted: bool
) -> list[Array]:
    if isinstance(trips, Traced):
        o.before_learning()
        trips = hosts.numbers_of(trips)[0]
    most, rows = None if trips is None else int(number(trips)), list[Any]()
    for turn in _turns(most):
        if not (turn and is_counted) and not _truth(o, flag):
            break
        flag, *results = o.run(body, np.array(turn), np.array(True), *carries)
        carries, rows = results[: len(carries)], [*rows, results[len(carries) :]]
    if len(body.outputs) > 1 + len(carries) and not rows:  # only the body can tell the shapes of its rows
        with current().apart():
            results = o.run(body, np.array(0), np.array(True), *carries)[1 + len(carries) :]
        return [*carries, *(np.zeros((0, *y.shape), y.dtype) for y in results)]
    return [*carries, *map(np.stack, zip(*rows))]


def _turns(most: int | None) -> Iterator[int]:
    for turn in count() if most is None else range(most):
        if turn > MOST_UNROLLED:
            raise ValueError(
                f"its shapes change as it runs, so it is unrolled, for at most {MOST_UNROLLED:,} iterations"
            )
        yield turn


def _lengths(step: Step, _: Facts) -> Iterator[str]:
    if step.attributes["opset"] < 9 and step.inputs[0]:
        yield "sequence_lens"


@operator("Scan", outputs=float("inf"), refusals=_lengths)
def scan(
    o: Tracing, *inputs: Array, body: Body, num_scan_inputs: int, directions: Any = (), scan_input_axes: Any = (),
    scan_input_directions: Any = (), scan_output_axes: Any = (), scan_output_directions: Any = (), opset: int,
) -> list[Array]:  # fmt: skip
    states, ways = len(body.inputs) - num_scan_inputs, directions or scan_input_directions

    def iterate(old: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = o.run(body, *old, *rows)
        return _carried(old, results[:states]), _traced(results[states:])

    def one(given: Sequence[Array]) -> list[Array]:
        firsts, stacks = _traced(given[:states]), _traced(given[states:])
        stacks = [np.moveaxis(x, axis, 0)[::way] for x, axis, way in _oriented(stacks, scan_input_axes, ways)]
        length = control.length_of([x.shape for x in stacks], None)
        if not (results := _attempt(lambda: sum(control.scan(iterate, firsts, stacks, length, False), []))):
            rows: list[Any] = []
            for turn in _turns(int(length)):
                results = o.run(body, *firsts, *(x[turn] for x in stacks))
                firsts, rows = results[:states], [*rows, results[states:]]
            results = [*firsts, *map(np.stack, zip(*rows))]
        made = _oriented(results[states:], scan_output_axes, scan_output_directions)
        return [*results[:states], *(np.moveaxis(y[::way], 0, axis) for y, axis, way in made)]

    if opset >= 9:
        return one(inputs[: len(body.inputs)])
    batch = _traced(inputs[1 : 1 + len(body.inputs)])  # then all had an axis of samples
    return control.scan(lambda _, sample: (None, one(sample)), None, batch, None, False)[1]


def _oriented(stacks: Sequence[Array], axes: Any, reverse: Any) -> Iterator[tuple[Array, int, int]]:
    return zip(
        stacks, axes or [0] * len(stacks), [-1 if each else 1 for each in reverse or [0] * len(stacks)], strict=True
    )
