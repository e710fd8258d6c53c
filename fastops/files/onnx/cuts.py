"""Cuts a predictor's graph at each step that learns a shape, as a detector's post-processing does.

The node that learns it also keeps the data that later steps read. The next trace begins there, and takes them from the
call's log. So each stretch of the graph has plans of its own, and is traced and run once.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastops._graph.value import Value
from fastops._ops import sums
from fastops._ops.host import Callee, Kinds, Results
from fastops._support.arrays import BOOL, FLOAT32
from fastops._trace import hosts
from fastops._trace.traced import Traced, active
from fastops._trace.tracer import Stream
from fastops.files.listing import Name, Step
from fastops.files.onnx.flow import OF_SHAPES, Flow
from fastops.files.onnx.table import bodies_of


class _Form(NamedTuple):
    """Of a cut's results. Those of the step's own node come first, then the values, the shapes and the stream."""

    step: int
    own: Hashable
    own_count: int
    bools: tuple[bool, ...]  # which of the values are


class _Needs(NamedTuple):
    """What the steps from a cut on take from those before it."""

    values: list[Name]
    shapes: list[Name]  # data of which only the shape is read
    steps: list[tuple[int, Step]]  # that make all that is no data, and are traced again


class _Cut(Callee):
    name, is_cut = "a cut", True

    def __init__(
        self, stream: Stream | None, own: Any = None, inputs: int = 0, step: int = 0, bools: tuple[bool, ...] = ()
    ) -> None:
        """A trace that begins here needs only the stream."""
        self._stream, self._own, self._inputs, self._step, self._bools = stream, own, inputs, step, bools

    @property
    def shown(self) -> str:
        return self._own.shown if self._own else self.name

    def __call__(self, *arrays: np.ndarray) -> Results:
        own, kept = self._own(*arrays[: self._inputs]), [*arrays[self._inputs :]]
        kept += [self._stream.state] if self._stream else []
        form = _Form(self._step, own.form, len(own.arrays), self._bools)
        return Results(form, [*own.arrays, *(x.copy("K") for x in kept)])

    def replay(self, logged: Results) -> Results:
        if self._stream:  # it was set back with the run that was undone
            self._stream.state[:] = logged.arrays[-1]
        return logged

    def identity(self) -> Hashable:
        return self._own, self._step


class Cuts:
    """Of one trace."""

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[Name], flow: Flow, values: dict[Name, Any], stream: Stream | None
    ) -> None:
        self._steps, self._outputs, self._flow, self._values, self._stream = steps, outputs, flow, values, stream

    def each_step(self) -> Iterator[tuple[int, Step]]:
        """The steps that this trace takes, with their places. Each may be cut while it is traced."""
        tracer, first = active(), 0
        if self._stream:
            tracer.noise_state()
        numbers = [number for number, (kinds, _) in enumerate(tracer.foreseen) if isinstance(kinds.form, _Form)]
        if numbers:
            tracer.learned_count, form = numbers[-1], tracer.foreseen[numbers[-1]][0].form
            assert isinstance(form, _Form) and (needs := self._needs(form.step))
            own = self._resume(form, needs)
            yield from needs.steps
            tracer.next_cut, first = own, form.step + 1
            yield form.step, self._steps[form.step]
        for place in range(first, len(self._steps)):
            tracer.next_cut = lambda callee, inputs, place=place: self._cut(place, callee, inputs)
            yield place, self._steps[place]
        tracer.next_cut = None

    def _cut(self, place: int, callee: Callee, inputs: Sequence[Value]) -> list[Traced]:
        needs = self._needs(place)
        if needs is None or not all(isinstance(self._values[name], Traced) for name in needs.values + needs.shapes):
            return hosts.learn(callee, inputs)
        kept = [self._values[name].value for name in needs.values]
        shapes = [sums.filled((*self._values[name].shape, 0), 0, FLOAT32) for name in needs.shapes]
        cut = _Cut(self._stream, callee, len(inputs), place, tuple([x.dtype == BOOL for x in kept]))
        return hosts.learn(cut, [*inputs, *kept, *shapes])

    def _resume(self, form: _Form, needs: _Needs) -> Callable[..., list[Traced]]:
        """Fills in the values. Gives what stands in for the step's own node."""
        made = hosts.learn(_Cut(self._stream), [])
        kept = iter(made[form.own_count :])
        self._values.update(
            (name, x.astype(bool) if is_bool else x) for name, is_bool, x in zip(needs.values, form.bools, kept)
        )
        self._values.update((name, Traced(Value(x.shape[:-1], x.dtype))) for name, x in zip(needs.shapes, kept))

        def own(callee: Callee, _: Sequence[Value]) -> list[Traced]:
            callee.kinds = Kinds(form.own, (), ())
            return made[: form.own_count]

        return own

    def _needs(self, place: int) -> _Needs | None:
        if place not in self._flow.cuts:
            self._flow.cuts[place] = self._find_needs(place)
        return self._flow.cuts[place]

    def _find_needs(self, place: int) -> _Needs | None:
        """None if a subgraph would have to be traced again."""
        data, needs = self._flow.data, _Needs([], [], [])
        read, measured = set(self._outputs), set[Name]()
        for index in reversed(range(len(self._steps))):
            step = self._steps[index]
            if index < place:
                needs.values.extend(y for y in step.outputs if y in data and y in read)
                needs.shapes.extend(y for y in step.outputs if y in data and y in measured and y not in read)
                if not any(y in read or y in measured for y in step.outputs if y and y not in data):
                    continue
                if bodies_of(step):
                    return None
                needs.steps.append((index, step))
            (measured if step.operator in OF_SHAPES else read).update(step.inputs)
        return needs._replace(steps=needs.steps[::-1])
