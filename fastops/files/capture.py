"""Traces a model with symbolic sizes, and lists the graph as the steps of a file."""

from collections.abc import Container, Sequence
from functools import partial
from inspect import signature
from itertools import count
from typing import Any

import numpy as np

from fastops._compile import casts, loops
from fastops._compile.liveness import prune
from fastops._graph.graph import Node, current
from fastops._graph.value import Value
from fastops._ops.noise import NEXT_KEY
from fastops._plan import stored
from fastops._run import arguments
from fastops._run.arguments import Arrays
from fastops._run.calls import TracedCalls, tracing
from fastops._run.trace import Trace, check_repeatable, trace
from fastops._support import checks
from fastops._support.arrays import FLOAT32, INT64
from fastops._support.keys import child_path
from fastops._trace import structure
from fastops._trace.traced import Traced, is_traced
from fastops._trace.tracer import Frozen
from fastops.files.free_sizes import FreeSizes, last_count
from fastops.files.graph_file import LOOP_ATTRIBUTES
from fastops.files.listing import (
    END_LOOP,
    SIZE_OF,
    Capture,
    Listing,
    Port,
    Step,
    Tensor,
    check_node_count,
    unique,
)
from fastops.files.loaded import LoadedModel
from fastops.layers.base import Layer
from fastops.layers.snapshot import evaluate_unregistered, snapshot


def capture(
    model: Layer, examples: Arrays, dynamic: Sequence[Sequence[int]] | None, operations: Container[str]
) -> Capture:
    """Any but the named `operations` are decomposed, where they can be."""
    model = snapshot(model, {id(p): p for p in model.parameters()}).eval()  # the user's keeps its mode
    evaluate_unregistered(model)
    if not model._is_module and len(examples) != model._input_count:
        raise TypeError(f"export: {model.name} takes {model._input_count} example(s), got {len(examples)}")
    if any(map(checks.is_sparse, examples)):
        raise TypeError("export: a file takes no sparse matrix as an input. A constant one can be stored")
    arrays, static = model._clean_arguments(examples, {})
    with checks.blaming("export"):
        names, free_axes = _inputs(model, examples, dynamic)

    frozen = Frozen(dict.fromkeys(map(id, model._live_state().values()), {}), winograd=False)

    def run(symbols: FreeSizes | None, *args: Any) -> tuple[Any, dict[str, Traced]]:
        if symbols:
            current().new_size = symbols.counted
        result, _ = model._traced_function((), frozen, *args)
        return result, _taps(tracing())

    def record(symbols: FreeSizes | None = None) -> Trace:
        inputs = model._inputs_for(arrays)
        for number, (x, axes) in enumerate(zip(filter(None, inputs), free_axes, strict=True)) if symbols else ():
            shape: list[Any] = [
                symbols.axis(number, a, n) if symbols and a in axes else n for a, n in enumerate(x.shape)
            ]
            x.shape = tuple(shape)
        return trace(partial(run, symbols), inputs, model.dtype, static, operations)

    if (plain := record()).tracer.ran_users_code:  # an error of the model itself is raised as it is
        check_repeatable(model.name, plain, record())
    symbols = FreeSizes()
    try:
        made = record(symbols)
    except ValueError as error:
        raise ValueError(f"export: {error}. Sizes in <> are free; leave those that are not out of dynamic") from error
    finally:
        symbols.check_fixes()
    listing, tensors = _listed(model, made, names, [x for x in arrays if x is not None])
    return Capture(listing, tensors, list(symbols.requirements.values()))


def _inputs(model: Layer, examples: Arrays, dynamic: Any) -> tuple[list[str], list[Sequence[int]]]:
    """The name and the free axes of each array."""
    if isinstance(model, LoadedModel):
        examples, names = model._bind(examples, {}), [port.name for port in model.inputs]
        if dynamic is None and all(port.shape is not None for port in model.inputs):
            dynamic = [[axis for axis, size in enumerate(port.shape or ()) if size is None] for port in model.inputs]
    else:
        takes = signature(model.forward)
        starred = [each.name for each in takes.parameters.values() if each.kind == each.VAR_POSITIONAL]
        names = [name for name in takes.bind(*examples).arguments if name not in starred]
        names += [f"{name}.{index}" for name in starred for index in range(len(examples) - len(names))]
    is_array = arguments.is_data if model._is_module else lambda _: True
    found = [(number, *leaf) for number, x in enumerate(examples) for leaf in _leaves(x, names[number], is_array)]
    if dynamic is None:
        return [name for _, name, _ in found], [range(min(np.ndim(x), 1)) for _, _, x in found]
    if not isinstance(dynamic, (list, tuple)) or not all(isinstance(axes, (list, tuple)) for axes in dynamic):
        raise TypeError(f"dynamic must list the free axes of each argument, as in [(0, 2, 3)]; got {dynamic!r}")
    if len(dynamic) == len(examples):
        dynamic = [dynamic[number] for number, _, _ in found]
    elif len(dynamic) != len(found):
        raise ValueError(f"dynamic must have an entry for each of the {len(examples)} arguments, got {len(dynamic)}")
    with checks.blaming("dynamic"):
        return [name for _, name, _ in found], [checks.axes(a, np.shape(x)) for a, (_, _, x) in zip(dynamic, found)]


def _leaves(thing: Any, name: str, is_leaf: Any) -> list[tuple[str, Any]]:
    """Each leaf with its dotted name."""
    if is_leaf(thing):
        return [(name, thing)]
    parts = thing.items() if isinstance(thing, dict) else enumerate(thing) if isinstance(thing, (tuple, list)) else ()
    return [leaf for key, part in parts for leaf in _leaves(part, child_path(name, str(key)), is_leaf)]


def _listed(
    model: Layer, made: Trace, names: list[str], arrays: list[np.ndarray]
) -> tuple[Listing, dict[Value, Tensor]]:
    graph, taken, (result, tapped) = made.graph, set[str](), structure.build(made.structure, iter(made.results))
    results = _results(model, result)
    wanted = made.outputs[: len(results)]
    casts.hoist(graph, wanted, floats_too=not model._is_module)
    inputs = [
        (value, Port(unique(name, taken), value.dtype if x.dtype.kind == "f" else x.dtype, value.shape))
        for name, value, x in zip(names, filter(None, graph.inputs), arrays)
    ]
    steps = _steps(graph.nodes, wanted, {})
    outputs = [(value, Port(unique(name, taken), y.dtype, y.shape)) for value, (name, y) in zip(wanted, results)]
    read = dict.fromkeys([*(x for step in steps for x in step.inputs), *(y for y, _ in outputs)])
    numbers = [
        Step("number", (), {"value": graph.numbers[x], "dtype": x.dtype.name}, (x,)) for x in read if x in graph.numbers
    ]
    tensors = _tensors(model, made, [x for x in read if x in graph.held and x not in graph.numbers])
    steps = _with_numbers(steps, numbers)
    check_node_count(len(steps))
    live = {*(x for x, _ in inputs), *(y for step in steps for y in step.outputs)}
    taps = {key: x for key, x in zip(tapped, made.outputs[len(results) :]) if x in live}
    widths = [value.dtype for value, port in inputs if value.dtype != INT64 and port.dtype != bool]
    dtype = max(widths, default=model.dtype if model.parameters() else wanted[0].dtype)
    return Listing(model.name, FLOAT32 if dtype == INT64 else dtype, inputs, steps, outputs, taps), tensors


def _steps(nodes: Sequence[Node], wanted: Sequence[Value], outer: dict[Value, Value]) -> list[Step]:
    """A loop's body stands in line, and reads the `outer` values themselves."""
    steps = []
    for node in prune([node for node in nodes if node.op is not NEXT_KEY], wanted):
        node = node._replace(inputs=tuple([outer.get(x, x) for x in node.inputs]))
        if not isinstance(node.op, loops.Loop):
            node = node.op.as_stored(node)
            steps.append(Step(node.op.name, node.inputs, node.attributes, node.outputs, node.layers[0]))
            continue
        body, attributes = node.attributes["body"], {name: node.attributes[name] for name in LOOP_ATTRIBUTES}
        inputs, own = loops.parts_of(node, node.inputs[1:]), loops.parts_of(node, body.parameters)
        shared = dict(zip(own.shared, inputs.shared))
        given = (node.inputs[0], *inputs.carries, *inputs.stacks)
        if node.op is loops.while_loop:
            given, attributes = given[1:], {}
        steps.append(Step(node.op.name, given, attributes, (*own.carries, *own.stacks), node.layers[0]))
        steps += _steps(body.nodes, body.results, shared)
        steps.append(Step(END_LOOP, tuple([shared.get(y, y) for y in body.results]), {}, node.outputs))
    return steps


def _with_numbers(steps: list[Step], numbers: list[Step]) -> list[Step]:
    """Each number comes first, or else right after the last size that it needs and that depends on values."""
    groups: dict[int, list[Step]] = {}
    for number in numbers:
        groups.setdefault(max(last_count(number.attributes["value"]), -1), []).append(number)
    ordered, counts = groups.get(-1, []), count()
    for step in steps:
        ordered += [step, *groups.get(next(counts), [])] if step.operator == SIZE_OF else [step]
    return ordered


def _results(model: Layer, result: Any) -> list[tuple[str, Traced]]:
    leaves = _leaves(result, "" if isinstance(result, dict) else "output", is_traced)
    if not leaves:
        raise ValueError(f"export: {model.name} returns no array")
    return [(port.name, y) for port, (_, y) in zip(model.outputs, leaves)] if isinstance(model, LoadedModel) else leaves


def _tensors(model: Layer, made: Trace, read: list[Value]) -> dict[Value, Tensor]:
    """The whole state dict, whether the graph reads it or not, and then all other arrays that it reads."""
    roles = {id(p._data): "parameter" if p.requires_grad else "fixed parameter" for p in model.parameters()}
    values = {**{id(held.array): value for value, held in made.graph.held.items()}, **made.tracer.buffers}
    integers = {id(p._data): pieces for _, layer in model._walk() for p, pieces in layer._given_integers().items()}
    tensors: dict[Value, Tensor] = {}
    for key, array in model._live_state().items():
        pieces = array.stored.whole_pieces() if isinstance(array, stored.StandIn) else integers.get(id(array))
        value = values.setdefault(id(array), Value(array.shape, array.dtype))
        earlier = tensors[value].keys if value in tensors else ()
        tensors[value] = Tensor(stored.contents(array), roles.get(id(array), "buffer"), (*earlier, key), pieces)
    return tensors | {
        x: Tensor(stored.contents(made.graph.held[x].array), "constant") for x in read if x not in tensors
    }


def _taps(calls: TracedCalls) -> dict[str, Traced]:
    """The outputs of the layers that ran once and gave one array, by their keys, and loaded models' values."""
    named = [(layer, name, calls.values[id(layer)](name)) for layer, _ in calls.log for name in layer._value_names()]
    found: dict[str, list[Any]] = {}
    for layer, name, y in [*named, *((layer, "", result) for layer, result in calls.log)]:
        found.setdefault(child_path(calls.paths[id(layer)], name), []).append(y)
    return {key: y for key, (y, *others) in found.items() if key and not others and is_traced(y)}
