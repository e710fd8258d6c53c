"""Brings a step that has subgraphs into the form that its rule takes."""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from fastops.files.listing import Step
from fastops.files.onnx.table import Body, bodies_of


def without_unread(steps: Sequence[Step], doubtful: Collection[str], outputs: Iterable[str]) -> list[Step]:
    """Without the steps that make one of the `doubtful` values, unless something reads them."""
    read, kept = {*outputs}, []
    for step in reversed(steps):
        if step.outputs[0] not in doubtful or not read.isdisjoint(step.outputs):
            read.update(filter(None, step.inputs))
            kept.append(step)
    return kept[::-1]


def closed(step: Step, arrays: dict[str, np.ndarray], new_name: Callable[[str], str]) -> list[Step]:
    """The step lists what its subgraphs read from outside as further inputs. Others may follow it."""
    if not (bodies := bodies_of(step)):
        return [step]
    _check_counts(step, bodies)
    # Flow tells steps apart by their outputs.
    step = step._replace(outputs=(step.outputs[0] or new_name(step.label), *step.outputs[1:]))
    step, *after = _without_steady_carries(step, bodies[0], arrays, new_name) if step.operator == "Loop" else [step]
    outer = dict.fromkeys(name for body in bodies_of(step) for name in _outer_names(body))
    return [step._replace(inputs=(*step.inputs, *outer)), *after]


def _check_counts(step: Step, bodies: list[Body]) -> None:
    is_loop, has_lengths = step.operator == "Loop", step.operator == "Scan" and step.attributes["opset"] < 9
    given = 0 if step.operator == "If" else len(step.inputs) - has_lengths
    carries = given - (2 if is_loop else step.attributes.get("num_scan_inputs", 0))
    for body in bodies:
        fits = len(body.inputs) == given and len(body.outputs) - is_loop >= max(len(step.outputs), carries)
        if (
            not fits
            or carries < 0
            or not all(body.inputs + body.outputs)
            or not all(step.inputs[2 * is_loop + has_lengths :])
        ):
            raise ValueError(f"the file is damaged: the inputs or outputs of {step.label!r} do not fit its subgraph")


def _outer_names(body: Body) -> list[str]:
    known, outer = {None, *body.inputs}, list[str]()
    for step in body.steps:
        outer += [name for name in step.inputs if name not in known]
        known.update(step.outputs)
    return outer + [name for name in body.outputs if name not in known]


def _without_steady_carries(
    step: Step, body: Body, arrays: dict[str, np.ndarray], new_name: Callable[[str], str]
) -> list[Step]:
    """TensorFlow carries even a loop's weights. Read from outside, they are packed once."""
    sources = {name: name for name in body.inputs}
    for each in body.steps:
        if each.operator == "Identity" or (each.operator == "Cast" and each.inputs[0] == body.inputs[1]):
            sources[each.outputs[0]] = sources.get(each.inputs[0], each.inputs[0])
    flag = sources.get(body.outputs[0], body.outputs[0])
    is_counted = flag == body.inputs[1] or (flag in arrays and bool(arrays[flag].all()))
    outputs = [
        y or new_name(step.label) for y in (*step.outputs, *[None] * (len(body.outputs) - 1 - len(step.outputs)))
    ]
    steady = [at for at, own in enumerate(body.inputs[2:]) if sources.get(body.outputs[1 + at]) == own]
    steady = steady[len(steady) == len(outputs) :]  # a step needs an output

    def others(names: Sequence[str], first: int) -> tuple[str, ...]:
        return tuple([name for at, name in enumerate(names, -first) if at not in steady])

    def copies(names: Sequence[str]) -> list[Step]:
        return [Step("Identity", (step.inputs[2 + at],), {}, (names[at],), step.label) for at in steady]

    lean = Body(others(body.inputs, 2), (*copies(body.inputs[2:]), *body.steps), others(body.outputs, 1))
    attributes = dict(body=lean, is_counted=is_counted)
    return [
        step._replace(inputs=others(step.inputs, 2), attributes=attributes, outputs=others(outputs, 0)),
        *copies(outputs),
    ]
