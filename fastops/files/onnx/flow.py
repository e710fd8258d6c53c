"""Sorts a graph's values by when they are known.

*Data* follow from the elements of inputs, and are always traced. Where a shape needs one, it is learned as the plan
runs. All else that a shape needs is *shaping*, and is calculated in plain arrays while the plan is made. That is
decided here, once, so that every trace of a call learns the same values in the same order.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from fastops.files.listing import Listing, Name, Step
from fastops.files.onnx.table import RULES, Body, bodies_of, with_bodies

OF_SHAPES = ("SequenceLength", "Shape", "Size")  # they read no elements
CONDITIONS = {"If": 1, "Loop": 2}  # so many of their first inputs are best known, but need not be


class Flow:
    def __init__(self, listing: Listing, given: Iterable[Name] = ()) -> None:
        """`given` are the initializers that this call replaces."""
        steps = [*with_bodies(listing.steps)]
        self.unrolled = {step.outputs for step in steps if step.operator == "Loop" and _counts_shape(step)}
        self.data: set[Name] = {*given, *(name for name, _ in listing.inputs)}
        self.cuts: dict[int, Any] = {}  # what cuts.py has found out, by the places of steps
        self._follow_data(listing.steps)
        self.shaping = _needed(listing.steps, set(), self.data, conditions=True)
        learned = {x for step in steps for x in _known_inputs(step) if x in self.data}
        learns = learned or any(RULES[step.operator].learns or step.operator in CONDITIONS for step in steps)
        # The values that follow from shapes, if any of those can change.
        self.sized: set[Name] = learned
        if learns or any(port.shape is None or None in port.shape for _, port in listing.inputs):
            for step in steps:
                if step.operator in OF_SHAPES or not self.sized.isdisjoint(step.inputs):
                    self.sized.update(filter(None, step.outputs), *(body.inputs for body in bodies_of(step)))

    def _follow_data(self, steps: Sequence[Step]) -> None:
        data = self.data
        for step in steps:
            rule, bodies, made = RULES[step.operator], bodies_of(step), step.outputs
            if step.operator == "If":
                for body in bodies:
                    self._follow_data(body.steps)
                sources = zip(*(body.outputs for body in bodies))
                made = tuple([y for y, own in zip(made, sources) if not data.isdisjoint([step.inputs[0], *own])])
            elif bodies and step.outputs in self.unrolled:
                made = self._follow_unrolled(step, *bodies)
            elif bodies:
                data.update(bodies[0].inputs)
                self._follow_data(bodies[0].steps)
            elif step.operator in OF_SHAPES or (rule.folds and data.isdisjoint(_read_elements(step))):
                continue
            data.update(filter(None, made))

    def _follow_unrolled(self, step: Step, body: Body) -> tuple[Any, ...]:
        """Gives those of its outputs that are data. Its condition counts as its first carry."""
        carries = [*zip(body.inputs[1:], step.inputs[1:], body.outputs)]
        while True:
            self._follow_data(body.steps)
            if not (new := {own for own, *sources in carries if not self.data.isdisjoint(sources)} - self.data):
                break
            self.data |= new
        if not self.data.isdisjoint([step.inputs[0], body.inputs[1]]):
            return step.outputs
        return tuple(
            [y for y, own in zip(step.outputs, body.inputs[2:] + body.outputs[len(carries) :]) if own in self.data]
        )


def _read_elements(step: Step) -> Sequence[Any]:
    return step.inputs[:1] if step.operator == "CastLike" else step.inputs


def _known_inputs(step: Step) -> list[Name]:
    return [name for place in RULES[step.operator].known for name in step.inputs[place : place + 1] if name]


def _counts_shape(loop: Step) -> bool:
    """Whether a shape in its body follows from its counter or its carries."""
    (body,) = bodies_of(loop)
    return not _needed(body.steps, set(), set(), conditions=False).isdisjoint(body.inputs)


def _needed(steps: Sequence[Step], found: set[Name], data: set[Name], conditions: bool) -> set[Name]:
    """Adds the values that must be known when a plan is made, as far back as they are no data."""

    def need(names: Iterable[Name]) -> None:
        found.update(name for name in names if name and name not in data)

    for step in reversed(steps):
        need(_known_inputs(step))
        if conditions and step.operator in CONDITIONS:
            need(step.inputs[: CONDITIONS[step.operator]])
        for body in bodies_of(step):
            is_loop = step.operator == "Loop"
            need(own for own, y in zip(body.outputs[is_loop:], step.outputs) if y in found)
            need(x for x, y in zip(step.inputs[2 : len(body.inputs)], step.outputs) if is_loop and y in found)
            need(body.outputs[:1] if is_loop and conditions and body.inputs[0] not in data else ())
            _needed(body.steps, found, data, conditions)
            carries = [*zip(body.inputs[1:], step.inputs[1:], body.outputs)] if is_loop else []
            while new := {x for own, *both in carries if own in found for x in both if x and x not in data} - found:
                found |= new
                _needed(body.steps, found, data, conditions)
        if not bodies_of(step) and not found.isdisjoint(step.outputs) and step.operator not in OF_SHAPES:
            need(_read_elements(step))
    return found
