"""Reads an ONNX file into a listing, and refuses in one message all that the table does not support."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from inspect import signature
from math import prod
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from fastops._disk.source import Source
from fastops._plan.buffer import FLOAT32, aligned_copy
from fastops.files.listing import MOST_AXES, Listing, Name, Port, Step, Tensor, check_node_count, unique
from fastops.files.onnx.arithmetic import DTYPES
from fastops.files.onnx.model import OF_SHAPES, OnnxModel
from fastops.files.onnx.table import NEWEST_OPSET, OLDEST_OPSET, RULES, Facts

STANDARD = ("", "ai.onnx")  # the names of its domain
MOST_NESTED_FUNCTIONS = 32
LARGEST_FILLED_BYTES = 2 << 30  # of all weights that ConstantOfShape nodes make; it is ONNX's own limit for a file
# float16 and the small integers, by ONNX's numbers. Only a Cast may read them, since we would not round as they do.
CAST_ONLY = {2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 10: "float16", 12: "uint32"}
CONSTANT_FORMS = {"value": None, "value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def read(file: BinaryIO, path: str) -> OnnxModel:
    try:
        return _Reader(_parsed(file), path).model()
    except (DecodeError, onnx.checker.ValidationError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ValueError(f"it is not an ONNX model, or it is truncated or damaged: {error}") from None


def _parsed(file: BinaryIO) -> onnx.ModelProto:
    proto = onnx.load_model(file, "protobuf", load_external_data=False)
    if not proto.HasField("graph") or not proto.opset_import:
        raise DecodeError("it has no graph, or no opset")
    functions = {(each.domain, each.name, getattr(each, "overload", "")): each for each in proto.functions}

    @cache
    def inlined_nodes(key: tuple[str, str, str], depth: int) -> int:
        if depth > MOST_NESTED_FUNCTIONS:
            raise ValueError(
                f"its functions are cyclic, or nest more than {MOST_NESTED_FUNCTIONS} deep, which is the limit"
            )
        return count(functions[key].node, depth + 1) if key in functions else 1

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        check_node_count(len(nodes))
        inner = [
            graph.node for node in nodes if functions for each in node.attribute for graph in (each.g, *each.graphs)
        ]
        own = sum(inlined_nodes((node.domain, node.op_type, getattr(node, "overload", "")), depth) for node in nodes)
        return own + sum(count(each, depth + 1) for each in inner if each)

    check_node_count(count(proto.graph.node, 0))
    return onnx.inliner.inline_local_functions(proto) if functions else proto


@cache
def _parameters(operator: str) -> frozenset[str]:
    return frozenset(signature(RULES[operator].function).parameters)


class _Reader:
    def __init__(self, proto: onnx.ModelProto, path: str) -> None:
        self.graph, self.path = proto.graph, path
        self.opset = next((each.version for each in proto.opset_import if each.domain in STANDARD), OLDEST_OPSET)
        self.context = onnx.checker.C.CheckerContext()
        self.context.ir_version, self.context.opset_imports = onnx.IR_VERSION, {"": self.opset}
        self.facts = Facts({}, {})
        self.learned: set[str] = set()  # the arrays that come from initializers
        self.unsupported: dict[str, None] = {}
        self.readers: dict[str, set[str]] = {each.name: {"an output"} for each in self.graph.output}
        for node in self.graph.node:
            for name in node.input:
                self.readers.setdefault(name, set()).add(node.op_type)

    def refuse(self, what: str) -> None:
        self.unsupported[what] = None

    def model(self) -> OnnxModel:
        graph = self.graph
        if self.opset > onnx.defs.onnx_opset_version():
            self.refuse(f"opset {self.opset}, which is newer than the installed onnx package; upgrade that")
        if graph.sparse_initializer:
            self.refuse("sparse initializers")
        for each in *graph.value_info, *graph.input:
            self.facts.ranks[each.name] = len(each.type.tensor_type.shape.dim)
        for tensor in graph.initializer:
            self.keep(tensor.name, self.array(tensor, tensor.name), learned=True)
        inputs = [(each.name, self.port(each)) for each in graph.input if each.name not in self.learned]
        outputs = [(each.name, self.port(each)) for each in graph.output]
        steps = [step for node in graph.node if (step := self.step(node))]
        shaping = self.shaping(steps, dict(inputs))
        if self.unsupported:
            raise ValueError(f"fastops does not support {'; '.join(self.unsupported)}. docs/onnx.md lists what it does")
        tensors = self.tensors(steps, shaping)
        floats = [*(port.dtype for _, port in inputs), *(each.array.dtype for each in tensors.values() if each.keys)]
        dtype = max([FLOAT32, *(dtype for dtype in floats if dtype.kind == "f")])
        names = [*(name for name, _ in inputs), *(name for step in steps for name in step.outputs if name)]
        listing = Listing(graph.name or "OnnxModel", dtype, inputs, steps, outputs, dict(zip(names, names)))
        model = OnnxModel(listing, tensors, shaping)
        shapes: list[Any] = [port.shape for _, port in inputs]
        if not model._shaping_inputs and all(shape is not None and None not in shape for shape in shapes):
            model._try_out(shapes)
        return model

    def dtype(self, number: int, name: str) -> np.dtype:
        if number in CAST_ONLY and self.readers.get(name, set()) <= {"Cast"}:
            return np.dtype(CAST_ONLY[number])
        if number not in DTYPES:
            self.refuse(f"tensors of {onnx.TensorProto.DataType.Name(number).lower()}")
        return DTYPES.get(number, FLOAT32)

    def port(self, info: onnx.ValueInfoProto) -> Port:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        if kind != "tensor_type":
            self.refuse(f"inputs and outputs of {kind or 'no stated type'}")
            return Port(info.name, FLOAT32, None)
        sizes = tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim)
        return Port(info.name, self.dtype(tensor.elem_type, info.name), sizes if tensor.HasField("shape") else None)

    def array(self, tensor: onnx.TensorProto, name: str) -> np.ndarray:
        dtype, shape = self.dtype(tensor.data_type, name), tuple(tensor.dims)
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise ValueError(f"the file is damaged: tensor {name!r} has the shape {shape}")
        if tensor.data_type not in DTYPES and tensor.data_type not in CAST_ONLY:
            return np.zeros((), dtype)  # it has been refused
        if tensor.data_location == tensor.EXTERNAL:
            return self.external({entry.key: entry.value for entry in tensor.external_data}, dtype, shape)
        return onnx.numpy_helper.to_array(tensor)

    def external(self, entries: dict[str, str], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        """If the model is a link, as in Hugging Face's cache, the weights may link into the folder that it leads to."""
        location, folder, offset = entries["location"], os.path.dirname(self.path), int(entries.get("offset", 0))
        target, nbytes = os.path.realpath(os.path.join(folder, location)), prod(shape) * dtype.itemsize
        homes = os.path.realpath(folder), os.path.dirname(os.path.realpath(self.path))
        inside = any(os.path.commonpath([home, target]) == home for home in homes)
        if os.path.isabs(location) or os.pardir in location.split("/") or not inside:
            raise ValueError(f"its weight file {location!r} lies outside the model's folder")
        if not os.path.isfile(target):
            raise ValueError(f"its weight file {location!r} is missing")
        if not 0 <= offset <= os.path.getsize(target) - nbytes or int(entries.get("length", nbytes)) != nbytes:
            raise ValueError(f"its weight file {location!r} is truncated, or belongs to another model")
        with Source(target) as file:
            return np.fromfile(file, dtype.newbyteorder("<"), prod(shape), offset=offset).reshape(shape)

    def keep(self, name: str, array: np.ndarray, learned: bool = False) -> None:
        if name in self.facts.arrays:
            raise ValueError(f"the file is damaged: the value {name!r} is made twice")
        self.facts.arrays[name], self.facts.ranks[name] = array, array.ndim
        self.learned.update([name] * learned)

    def step(self, node: onnx.NodeProto) -> Step | None:
        """None if it is refused, or is only an array."""
        name = node.op_type
        if node.domain not in STANDARD or (name not in RULES and name != "Constant"):
            self.refuse(name if node.domain in STANDARD else f"{node.domain}.{name}")
            return None
        if self.opset > onnx.defs.onnx_opset_version() or not self.fits_schema(node):
            return None
        attributes = {each.name: self.attribute(each, node) for each in node.attribute}
        outputs = tuple(each if each and each in self.readers else None for each in node.output)
        step = Step(name, tuple(each or None for each in node.input), attributes, outputs, node.name or node.output[0])
        if self.is_array(step, node.output[0]):
            return None
        for what in self.refusals(step):
            self.refuse(f"{name} with {what}")
        asked = {"opset": self.opset, "outputs": len(outputs)}
        attributes.update((key, each) for key, each in asked.items() if key in _parameters(name))
        return step._replace(outputs=(node.output[0] or None, *outputs[1:]))

    def fits_schema(self, node: onnx.NodeProto) -> bool:
        """An older opset will do for an operator that has not changed since."""
        name = node.op_type
        if not onnx.defs.has(name, self.opset):
            raise ValueError(f"the file is damaged: opset {self.opset} has no operator {name}")
        schema = onnx.defs.get_schema(name, self.opset)
        oldest = onnx.defs.get_schema(name, max(self.opset, OLDEST_OPSET)).since_version
        faults = [f"{name} with {each.name}" for each in node.attribute if each.name not in schema.attributes]
        if not oldest <= schema.since_version <= NEWEST_OPSET:
            faults = [f"{name} of opset {self.opset}, which is not among opsets {OLDEST_OPSET} to {NEWEST_OPSET}"]
        self.unsupported.update(dict.fromkeys(faults))
        if not faults and name != "Constant":  # its tensor may be large, or in another file
            node.domain = ""
            onnx.checker.check_node(node, self.context)
        return not faults

    def attribute(self, attribute: onnx.AttributeProto, node: onnx.NodeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.array(value, node.output[0])
        if isinstance(value, list):
            return tuple(each.decode() if isinstance(each, bytes) else each for each in value)
        return value.decode() if isinstance(value, bytes) else value

    def is_array(self, step: Step, name: str) -> bool:
        """Keeps the weights that exporters write as nodes. An Identity stands for weights that happened to be equal."""
        arrays = self.facts.arrays
        if step.operator == "Constant":
            ((form, value),) = step.attributes.items()
            if form not in CONSTANT_FORMS:
                self.refuse(f"Constant with {form}")
            self.keep(name, np.asarray(value, CONSTANT_FORMS[form]) if form in CONSTANT_FORMS else np.zeros(()))
        elif step.operator == "ConstantOfShape" and step.inputs[0] in arrays:
            fill = step.attributes.get("value", np.zeros((), FLOAT32))
            self.keep(name, np.broadcast_to(fill.reshape(()), arrays[step.inputs[0]].tolist()))
        elif step.operator == "Identity" and step.inputs[0] in arrays:
            self.keep(name, arrays[step.inputs[0]], step.inputs[0] in self.learned)
        else:
            return False
        return True

    def refusals(self, step: Step) -> Iterator[str]:
        rule = RULES[step.operator]
        for name, value in step.attributes.items():
            if name not in _parameters(step.operator):
                yield name
            elif name in rule.choices and value not in rule.choices[name]:
                yield f"{name}={onnx.TensorProto.DataType.Name(value).lower() if name == 'to' else value}"
        for place, output in enumerate(step.outputs):
            if output and place >= rule.outputs:
                yield f"its output {onnx.defs.get_schema(step.operator, self.opset).outputs[place].name}"
        yield from rule.refusals(step, self.facts)

    def shaping(self, steps: list[Step], inputs: dict[str, Port]) -> set[Name]:
        """The values that must be known when a plan is made."""
        found: set[Name] = set()
        for step in reversed(steps):
            rule = RULES[step.operator]
            found.update(name for place, name in enumerate(step.inputs) if name and place in rule.known)
            if not found.isdisjoint(step.outputs) and step.operator not in OF_SHAPES:
                found.update(filter(None, step.inputs[:1] if step.operator == "CastLike" else step.inputs))
                if not rule.folds:
                    self.refuse(f"a shape that depends on the result of {step.operator}")
        for name, port in inputs.items():
            if name in found and len(port.shape or ()) > 1:  # each new value makes a plan
                self.refuse(f"a shape that depends on the values of the input {name!r}")
        return found

    def tensors(self, steps: list[Step], shaping: set[Name]) -> dict[Name, Tensor]:
        """Initializers and weights are Parameters, and statistics buffers, if they are floats and have an axis."""
        arrays, weights, taken = self.facts.arrays, set(self.learned), {"__metadata__", *self.readers}
        statistics, uses = set(), Counter(name for step in steps for name in step.inputs)
        for index, step in enumerate(steps):
            rule, inputs = RULES[step.operator], list(step.inputs)
            weights.update(name for place, name in enumerate(inputs) if place in rule.weights)
            for place in (place for place in rule.statistics if inputs[place] in arrays):
                if uses[inputs[place]] > 1:
                    # An exporter has merged it with an equal array, which training would change.
                    arrays[twin := unique(f"{inputs[place]}.statistic", taken)] = arrays[inputs[place]]
                    inputs[place] = twin
                statistics.add(inputs[place])
            steps[index] = step._replace(inputs=tuple(inputs))
        read = {*(name for step in steps for name in step.inputs), *(each.name for each in self.graph.output)}
        arrays = {name: array for name, array in arrays.items() if name in read}
        if sum(array.nbytes for array in arrays.values() if 0 in array.strides) > LARGEST_FILLED_BYTES:
            raise ValueError(
                f"its ConstantOfShape nodes make more than {LARGEST_FILLED_BYTES:,} bytes, which is the limit"
            )
        self.facts.arrays.clear()
        tensors: dict[Name, Tensor] = {}
        for name in list(arrays):
            array = arrays.pop(name)
            state = name in weights or name in statistics
            if state and array.dtype.kind == "f" and array.ndim and name not in shaping:
                key = unique(name.lstrip("."), taken) if name.startswith(".") or name == "__metadata__" else name
                array = aligned_copy(array, np.promote_types(array.dtype, FLOAT32))
                tensors[name] = Tensor(array, "buffer" if name in statistics else "parameter", (key,))
            else:
                tensors[name] = Tensor(array, "constant")
        return tensors
