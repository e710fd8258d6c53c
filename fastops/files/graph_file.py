"""Our own model file: safetensors, with the graph as JSON in its metadata. docs/model-files.md gives the format."""

import json
import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from fastops import _ops
from fastops._compile.loops import loop, while_loop
from fastops._disk import tensor_file
from fastops._disk.source import Source
from fastops._disk.tensor_file import StoredTensor
from fastops._graph.graph import OPS, Op
from fastops._graph.schema import ANY, MOST_AXES, checked_attributes
from fastops._graph.value import Value
from fastops._ops.elementwise import Comparison, cast
from fastops._plan.stored import StandIn, StoredWeights
from fastops._run.randomness import NoiseStream
from fastops._support import checks, symbolic
from fastops._support.arrays import BOOL, FLOAT32, FLOAT64, INT64, aligned_empty
from fastops._trace import control, hosts
from fastops._trace.traced import Traced, active
from fastops._trace.tracer import Tracer
from fastops.files import int8_weights
from fastops.files.free_sizes import STORED_OPERATORS, last_count, parts
from fastops.files.listing import (
    END_LOOP,
    LOOPS,
    ROLES,
    SIZE_OF,
    WHILE,
    Capture,
    Listing,
    Name,
    Port,
    Step,
    Tensor,
    check_node_count,
    describe,
)
from fastops.files.loaded import LoadedModel, Pass, check_shape
from fastops.files.metadata import CONSTANT_PREFIX, VERSION_METADATA, check_version, parse_json

GRAPH_KEY, GRAPH_VERSION = "fastops_graph", 2  # which a file has only if it has int8 weights
MOST_NESTING = 16  # of the JSON's lists and objects; the format itself takes 6
MOST_NESTED_GRADS = 8  # each one may triple the graph
SIZE_OPERATIONS = ("axis", "require", SIZE_OF, *STORED_OPERATORS)  # their values are numbers, known when a plan is made
LOOP_ATTRIBUTES: dict[str, Callable[[str, Any], Any]] = dict(
    carries=partial(checks.integer, least=0), length=checks.size, reverse=checks.flag
)
PORT_DTYPES = {np.dtype(code).name: np.dtype(code) for code in tensor_file.DTYPES.values()}

OPERATIONS: Container[str] = OPS  # those that stay whole in an export


class StoredModel(LoadedModel):
    def __init__(self, listing: Listing, tensors: dict[Name, Tensor]) -> None:
        super().__init__(listing, tensors)
        if any(step.operator == "uniform" for step in listing.steps):
            self._stream = NoiseStream()

    def _apply_step(self, step: Step, inputs: list[Any], run: Pass) -> Sequence[Any]:
        attributes = {name: _decoded(each, run.values) for name, each in step.attributes.items()}
        if step.operator in SIZE_OPERATIONS or not (op := _ops.find(step.operator)):
            return _size_step(step.operator, *inputs, **attributes)
        if "dtype" in attributes:
            attributes["dtype"] = self._float_dtype(PORT_DTYPES[attributes["dtype"]]).name
        operands = [None if x is None else _as_number(_value(x), self.dtype) for x in inputs]
        if step.operator == "uniform":
            operands.insert(0, active().noise_state())
        made = op.checked(*(alike := _widened(op, operands)), **attributes)
        if isinstance(op, Comparison):
            made = _as_number(made, FLOAT64 if alike[0].dtype == INT64 else alike[0].dtype)
        return [made] if isinstance(made, Value) else made

    def _apply_loop(
        self, step: Step, inputs: list[Any], values: dict[Name, Any], trace_body: Callable[[], Step | None]
    ) -> tuple[Sequence[Name], Sequence[Any]]:
        attributes = {name: _decoded(x, values) for name, x in step.attributes.items()}
        if is_while := step.operator == WHILE:  # its first carry is its flag
            attributes, inputs = dict(carries=len(inputs), length=0, reverse=False), [inputs[0], *inputs]
        attributes = checked_attributes(LOOP_ATTRIBUTES, attributes)
        count, ends = attributes["carries"], list[Any]()
        when = None if inputs[0] is None else _as_number(_value(inputs[0]), self.dtype)
        operands = [_as_number(_value(x), self.dtype) for x in inputs[1:]]
        if len(operands) != len(step.outputs) or count > len(operands):
            raise ValueError("it takes a flag or none, and then an array for each of its outputs")
        if (when and (when.dtype != INT64 or not symbolic.agree(when.size, 1) or operands[count:])) or not all(
            x.ndim for x in operands[count:]
        ):
            raise ValueError("its flag must be one int64, and it then takes no stacks; each stack must have an axis")

        def body(carries: Sequence[Value], rows: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
            values.update(zip(step.outputs, [*carries, *rows]))
            with control.in_body():
                ends.append(trace_body())
            results = [_as_number(_value(values[name]), self.dtype) for name in ends[0].inputs]
            if len(results) < count or (when and results[count:]):
                raise ValueError(f"its body must give {count} carries and, under a flag, nothing else")
            floats = [cast(y, x.dtype) if x.dtype.kind == y.dtype.kind else y for x, y in zip(carries, results)]
            return floats, results[count:]

        if is_while:
            last = while_loop(body, operands)
            return ends[0].outputs, last
        last, stacks = loop(body, operands[:count], operands[count:], attributes["length"], attributes["reverse"], when)
        return ends[0].outputs, [*last, *stacks]

    def _sources(self, tracer: Tracer, given: Sequence[Any]) -> dict[Name, Any]:
        constants = {name: tracer.constant(x, self._float_dtype(x.dtype)) for name, x in self._constants.items()}
        return super()._sources(tracer, given) | constants

    def _handed_out(self, value: Any) -> Traced:
        return value if isinstance(value, Traced) else Traced(_value(value))

    def _result(self, value: Any, port: Port) -> Traced:
        y = super()._result(value, port)
        with checks.blaming(f"{self.name}: output {port.name!r}"):
            check_shape(y.shape, port)
        return y


def _value(x: Any) -> Value:
    if not isinstance(x, (Value, Traced)):
        raise ValueError("a size stands where an array should")
    return x if isinstance(x, Value) else x.value


def _as_number(x: Value, dtype: np.dtype) -> Value:
    """A file has the kernels' dtypes, in which a bool is a float."""
    return cast(x, dtype) if x.dtype == BOOL else x


def _widened(op: Op, inputs: list[Value | None]) -> list[Any]:
    """Floats that must be alike differ once a model has been converted, since a loss's total stays float64."""
    floats = {x for x, (_, kind) in zip(inputs, op.schema_of(inputs)) if x and x.dtype.kind == "f" and kind != ANY}
    widest = max((x.dtype for x in floats), default=FLOAT32)
    return [cast(x, widest) if x in floats else x for x in inputs]


def _decoded(attribute: Any, values: dict[Name, Any]) -> Any:
    if isinstance(attribute, list):
        return tuple([_decoded(each, values) for each in attribute])
    if attribute in ("inf", "-inf", "nan"):  # JSON has no such numbers
        return float(attribute)
    if not isinstance(attribute, dict):
        return attribute
    if not isinstance(size := values.get(attribute["size"]), (int, float, symbolic.Size)):
        raise ValueError(f"the value {attribute['size']!r} must be a size that was calculated before")
    return size


def _size_step(operator: str, /, *inputs: Any, a: Any, b: Any = 0) -> Sequence[Any]:
    if operator == "axis":
        (x,) = inputs
        return [x.shape[checks.axis(a, x.shape)]]
    if operator == SIZE_OF:
        (count,) = map(_value, inputs)
        if count.dtype != INT64 or count.shape:
            raise ValueError("it takes one int64")
        return [hosts.size_of(count, checks.size("a", a))]
    if inputs or not all(isinstance(each, (int, float, symbolic.Size)) for each in (a, b)):
        raise ValueError("it takes two numbers, and no input")
    if operator == "require":
        if not symbolic.agree(a, b):
            raise ValueError(f"the inputs' sizes do not fit each other or the model, which needs {a} to equal {b}")
        return []
    if operator in ("//", "/") and symbolic.holds(b != 0):
        result = a // b if operator == "//" else a / b
    elif operator == "//":
        raise ZeroDivisionError("division by zero")
    else:
        result = symbolic.calculate(operator, a, b)
    return [checks.size("a size", result, -(2**63)) if symbolic.is_whole(result) else result]


# Writing.


def encode(captured: Capture) -> Iterable[bytes | memoryview]:
    listing, writer = captured.listing, _Writer([x for x, _ in captured.listing.inputs])
    inputs = [
        {**writer.port(x, port), "example": [symbolic.example(size) for size in x.shape]} for x, port in listing.inputs
    ]
    arrays, tensors = dict[str, np.ndarray](), []
    for x, (array, role, keys, pieces) in captured.tensors.items():
        keys = keys or (f"{CONSTANT_PREFIX}{writer.number(x)}",)
        arrays.update({} if pieces else dict.fromkeys(keys, array))
        tensors.append({"value": writer.number(x), "role": role, "keys": keys})
        if pieces is not None:
            tensors[-1].update(shape=array.shape, int8=int8_weights.encode(writer.number(x), pieces, arrays))
    required = [(Step("require", (), {"a": a, "b": b}), last_count(a, b) >= 0) for a, b in captured.requirements]
    steps = [
        *(step for step, is_late in required if not is_late),
        *listing.steps,
        *(step for step, is_late in required if is_late),
    ]
    for place, step in enumerate(steps):
        if step.operator in LOOPS:  # the sizes that its body calculates may be read again after it
            for inner in _body_of(steps[place:]):
                writer.attribute(tuple(inner.attributes.values()))
        writer.add(step)
    check_node_count(len(writer.nodes))
    _check_grads(listing.steps)
    graph = {
        "version": GRAPH_VERSION if any("int8" in each for each in tensors) else 1,
        "name": listing.name,
        "dtype": listing.dtype.name,
        "inputs": inputs,
        "tensors": tensors,
        "nodes": writer.nodes,
        "outputs": [writer.port(y, port) for y, port in listing.outputs],
        "taps": {key: writer.number(x) for key, x in listing.taps.items()},
    }
    text = json.dumps(graph, separators=(",", ":"), allow_nan=False)
    return tensor_file.encode(arrays, {**VERSION_METADATA, GRAPH_KEY: text})


def _body_of(steps: Sequence[Step]) -> Sequence[Step]:
    """Of the loop that the first step begins."""
    depths = accumulate((step.operator in LOOPS) - (step.operator == END_LOOP) for step in steps)
    return steps[: next(place for place, depth in enumerate(depths) if not depth)]


class _Writer:
    def __init__(self, inputs: list[Value]) -> None:
        self.inputs, self.nodes = inputs, list[dict[str, Any]]()
        self.numbers: dict[Hashable, int] = {}  # of values, and of the keys of sizes

    def number(self, name: Hashable) -> int:
        return self.numbers.setdefault(name, len(self.numbers))

    def port(self, value: Value, port: Port) -> dict[str, Any]:
        shape = [None if isinstance(size, symbolic.Size) else size for size in value.shape]
        dtype = port.dtype if port.dtype == bool or value.dtype.kind == "i" else value.dtype  # floats take any numbers
        return {"value": self.number(value), "name": port.name, "dtype": dtype.name, "shape": shape}

    def add(self, step: Step) -> None:
        node = {
            "op": step.operator,
            "inputs": [x and self.number(x) for x in step.inputs],
            "attributes": {name: self.attribute(each) for name, each in step.attributes.items()},
            "outputs": [self.number(y) for y in step.outputs],
        }
        self.nodes.append({**node, "layer": step.label} if step.label else node)

    def attribute(self, given: Any) -> Any:
        if isinstance(given, tuple):
            return [self.attribute(each) for each in given]
        if isinstance(given, symbolic.Size):
            if (name := symbolic.key(given)) not in self.numbers:
                symbol, a, b = parts(given)
                inputs, operands = ((self.inputs[a],), {"a": b}) if symbol == "axis" else ((), {"a": a, "b": b})
                self.add(Step(symbol, inputs, operands, (name,)))
            return {"size": self.number(name)}
        if isinstance(given, np.dtype):
            return given.name
        given = given.item() if isinstance(given, np.generic) else given
        return repr(given) if isinstance(given, float) and not math.isfinite(given) else given


def _check_grads(steps: list[Step]) -> None:
    depths: dict[Name, int] = {}
    for step in steps:
        depth = max((depths.get(x, 0) for x in step.inputs), default=0) + (step.operator == "grad")
        if depth > MOST_NESTED_GRADS:
            raise ValueError(f"its gradients of gradients nest more than {MOST_NESTED_GRADS} deep, which is the limit")
        depths.update(dict.fromkeys(step.outputs, depth) if depth else {})


# Reading.


def read(file: Source) -> StoredModel:
    stored, metadata = tensor_file.read_header(file)
    check_version(metadata)
    if GRAPH_KEY not in metadata:
        raise ValueError("it holds weights but no graph: build the model and use fastops.load, or write it with export")
    graph = parse_json(metadata, GRAPH_KEY)
    match graph:
        case {"version": int(version)} if version > GRAPH_VERSION:
            known = f"this fastops reads up to {GRAPH_VERSION}"
            raise ValueError(f"its graph has the newer version {version}, and {known}; upgrade fastops")
        case {
            "version": 1 | 2, "name": str(name), "dtype": "float32" | "float64" as dtype, "inputs": list(inputs),
            "tensors": list(tensors), "nodes": list(nodes), "outputs": list(outputs), "taps": dict(taps),
        } if _are_values(taps.values()):  # fmt: skip
            check_node_count(len(nodes))
            _check_nesting(graph)
        case _:
            raise _damaged("the graph", "a version, a name, a dtype, inputs, tensors, nodes, outputs and taps")
    steps = [_step(index, node) for index, node in enumerate(nodes)]
    _check_grads(steps)
    listing = Listing(name, np.dtype(dtype), [*map(_port, inputs)], steps, [*map(_port, outputs)], taps)
    examples = [_example(each) for each in inputs]
    model = StoredModel(listing, _tensors(tensors, stored))
    model._finish_loading(examples)
    return model


def _damaged(what: str, wanted: str) -> ValueError:
    return ValueError(f"the file is damaged: {what} must have {wanted}")


def _are_values(names: Any) -> bool:
    return all(type(name) is int for name in names)


def _are_sizes(shape: list[Any]) -> bool:
    return len(shape) <= MOST_AXES and all(type(size) is int and size >= 0 for size in shape)


def _check_nesting(graph: Any) -> None:
    level = [graph]
    for _ in range(MOST_NESTING):
        parts = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [part for part in parts if type(part) is list or type(part) is dict]
    if level:
        raise ValueError(f"its graph nests more than {MOST_NESTING} deep, which is the limit")


def _port(entry: Any) -> tuple[Name, Port]:
    match entry:
        case {"value": int(value), "name": str(name), "dtype": str(dtype), "shape": list(shape)} if (
            dtype in PORT_DTYPES and dtype != "float16" and _are_sizes([0 if n is None else n for n in shape])
        ):
            return value, Port(name, PORT_DTYPES[dtype], tuple(shape))
    raise _damaged("each input and output", f"a value, a name, a dtype and a shape of at most {MOST_AXES} axes")


def _example(entry: dict[str, Any]) -> tuple[int, ...]:
    if not isinstance(shape := entry.get("example"), list) or not _are_sizes(shape):
        raise _damaged("each input", "the shape of an example")
    return tuple(shape)


def _step(index: int, node: Any) -> Step:
    match node:
        case {"op": str(name), "inputs": list(inputs), "attributes": dict(attributes), "outputs": list(outputs)} if (
            _are_values([*(x for x in inputs if x is not None), *outputs]) and isinstance(node.get("layer", ""), str)
        ):
            step = Step(name, tuple(inputs), attributes, tuple(outputs), node.get("layer", ""))
            if name not in (*SIZE_OPERATIONS, *LOOPS, END_LOOP) and not _ops.find(name):
                raise ValueError(f"{describe(index, step)} is unknown: the file is damaged, or from a newer fastops")
            return step
    raise _damaged(f"node {index}", "an op, inputs, attributes and outputs")


def _tensors(entries: list[Any], stored: dict[str, StoredTensor]) -> dict[Name, Tensor]:
    """Each of the file's tensors is read once at most, so they take no more memory than it has bytes."""
    tensors: dict[Name, Tensor] = {}
    for entry in entries:
        match entry:
            case {"value": int(value), "role": str(role), "keys": [*keys]} if (
                keys and role in ROLES and value not in tensors and all(isinstance(key, str) for key in keys)
            ):
                pieces = int8_weights.decode(entry, lambda key: _taken(stored, key)) if "int8" in entry else None
                if pieces:
                    array: np.ndarray = StandIn.of(StoredWeights(tuple(entry["shape"]), None, pieces))
                else:
                    array = _array([_taken(stored, key) for key in keys], role)
                tensors[value] = Tensor(array, role, () if role == "constant" else tuple(keys), pieces)
            case _:
                raise _damaged("each tensor", "a value of its own, a role and keys")
    return tensors


def _taken(stored: dict[str, StoredTensor], key: str) -> StoredTensor:
    if key not in stored:
        raise ValueError(f"the file is damaged: its tensor {key!r} is missing, or is listed twice")
    return stored.pop(key)


def _array(copies: list[StoredTensor], role: str) -> np.ndarray:
    """A shared array is stored under each of its keys."""
    tensor = copies[0]
    allowed = tensor_file.DTYPES if role == "buffer" else ("F32", "F64", "I64")[: 2 + (role == "constant")]
    if tensor.dtype not in allowed or len(tensor.shape) > MOST_AXES:
        raise _damaged(f"the {role} {tensor.name!r}", f"one of the dtypes {', '.join(allowed)}, and few axes")
    array = aligned_empty(tensor.shape, np.dtype(tensor_file.DTYPES[tensor.dtype]).newbyteorder("="))
    tensor.read_into(array)
    return array.view()
