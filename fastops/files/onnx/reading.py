"""Reads an ONNX file into a listing, and refuses in one message all that the table does not support."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from functools import cache
from inspect import signature
from math import prod
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fastops._core import native
from fastops._disk.source import Source
from fastops._graph.schema import MOST_AXES
from fastops._support.arrays import FLOAT32, aligned_copy, aligned_empty
from fastops.files.listing import ROLES, Listing, Name, Port, Step, Tensor, unique
from fastops.files.onnx import wire
from fastops.files.onnx.arithmetic import DTYPES
from fastops.files.onnx.functions import STANDARD, inlined, standard_opset
from fastops.files.onnx.model import OF_SHAPES, OnnxModel
from fastops.files.onnx.table import NEWEST_OPSET, OLDEST_OPSET, ROLES_KEY, RULES, Facts

LARGEST_FILLED_BYTES = 1 << 30  # of all arrays that ConstantOfShape nodes make from constants; VGG-19's are 575 MB
EARLY_OPERATORS = {"LayerNormalization": 17}  # ONNX Runtime's optimiser writes these in opsets before their first
FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer was listed as an input
# float16 and the small integers, by ONNX's numbers. Only a Cast may read them, since we would not round as they do.
CAST_ONLY = {2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 10: "float16", 12: "uint32"}
CONSTANT_FORMS = {"value": None, "value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
DAMAGE = DecodeError, onnx.checker.ValidationError, EOFError, TypeError, LookupError, AttributeError, RuntimeError


def read(file: Source, path: str) -> OnnxModel:
    try:
        return _Reader(file, path).model()
    except DAMAGE as error:
        raise ValueError(f"it is not an ONNX model, or it is truncated or damaged: {error}") from None
    finally:
        file.check_unchanged()


@cache
def _parameters(operator: str) -> frozenset[str]:
    return frozenset(signature(RULES[operator].function).parameters)


class _Reader:
    def __init__(self, file: Source, path: str) -> None:
        proto, self.left_out = wire.parse(file)
        if not proto.HasField("graph") or not proto.opset_import:
            raise DecodeError("it has no graph, or no opset")
        self.graph, self.file, self.path = proto.graph, file, path
        self.aligned: dict[int, np.ndarray] = {}  # by their ids, the arrays that a Parameter can take over
        self.nodes = inlined(proto, standard_opset(proto, OLDEST_OPSET))
        self.has_defaults = proto.ir_version >= FIRST_IR_WITH_DEFAULTS
        roles = next((each.value for each in proto.metadata_props if each.key == ROLES_KEY), None)
        self.roles = None if roles is None else {name: x for name, x in json.loads(roles).items() if x in ROLES[:-1]}
        self.folded: set[str] = set()  # the arrays whose values have been used while reading
        self.facts = Facts({}, {})
        self.learned: set[str] = set()  # the arrays that come from initializers
        self.unsupported: dict[str, None] = {}
        self.readers: dict[str, set[str]] = {each.name: {"an output"} for each in self.graph.output}
        for node, _ in self.nodes:
            for name in node.input:
                self.readers.setdefault(name, set()).add(node.op_type)

    def refuse(self, what: str) -> None:
        self.unsupported[what] = None

    def model(self) -> OnnxModel:
        graph = self.graph
        if graph.sparse_initializer:
            self.refuse("sparse initializers")
        for each in *graph.value_info, *graph.input:
            self.facts.ranks[each.name] = len(each.type.tensor_type.shape.dim)
        for place, tensor in enumerate(graph.initializer):
            self.keep(tensor.name, self.array(tensor, tensor.name, self.left_out.get(place)), learned=True)
        inputs = [(each.name, self.port(each)) for each in graph.input if each.name not in self.learned]
        outputs = [(each.name, self.port(each)) for each in graph.output]
        steps = [step for node, opset in self.nodes if (step := self.step(node, opset))]
        shaping = self.shaping(steps, dict(inputs))
        if self.unsupported:
            raise ValueError(f"fastops does not support {'; '.join(self.unsupported)}. docs/onnx.md lists what it does")
        tensors = self.tensors(steps, shaping)
        floats = [*(port.dtype for _, port in inputs), *(each.array.dtype for each in tensors.values() if each.keys)]
        dtype = max([FLOAT32, *(dtype for dtype in floats if dtype.kind == "f")])
        names = [*(name for name, _ in inputs), *(name for step in steps for name in step.outputs if name)]
        listing = Listing(graph.name or "OnnxModel", dtype, inputs, steps, outputs, dict(zip(names, names)))
        optional = [each for each in graph.input if self.has_defaults and each.name in self.learned - self.folded]
        ports = {each.name: self.port(each) for each in optional}
        model = OnnxModel(listing, tensors, shaping, ports)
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

    def array(self, tensor: onnx.TensorProto, name: str, span: range | None = None) -> np.ndarray:
        """`span` is where its raw data lie in the file, if it lacks them."""
        dtype, shape = self.dtype(tensor.data_type, name), tuple(tensor.dims)
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise ValueError(f"the file is damaged: tensor {name!r} has the shape {shape}")
        if tensor.data_type not in DTYPES and tensor.data_type not in CAST_ONLY:
            return np.zeros((), dtype)  # it has been refused
        if tensor.data_location == tensor.EXTERNAL:
            return self.external({entry.key: entry.value for entry in tensor.external_data}, dtype, shape)
        if span is None:
            return onnx.numpy_helper.to_array(tensor)
        if len(span) != prod(shape) * dtype.itemsize:
            raise ValueError(f"the file is damaged: tensor {name!r} has the shape {shape}, but {len(span):,} bytes")
        return self.read_array(self.file, span.start, dtype, shape)

    def read_array(self, file: Source, start: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        array = aligned_empty(shape, dtype).view()
        native.read(file.fileno(), start, array.nbytes, array.reshape(-1).view(np.uint8), None)
        self.aligned[id(array)] = array
        return array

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
            array = self.read_array(file, offset, dtype, shape)
            file.check_unchanged()
        return array

    def keep(self, name: str, array: np.ndarray, learned: bool = False) -> None:
        if name in self.facts.arrays:
            raise ValueError(f"the file is damaged: the value {name!r} is made twice")
        self.facts.arrays[name], self.facts.ranks[name] = array, array.ndim
        if learned:
            self.learned.add(name)

    def step(self, node: onnx.NodeProto, opset: int) -> Step | None:
        """None if it is refused, or is only an array."""
        name = node.op_type
        if node.domain not in STANDARD or (name not in RULES and name != "Constant"):
            self.refuse(name if node.domain in STANDARD else f"{node.domain}.{name}")
            return None
        if not self.fits_schema(node, opset := max(opset, EARLY_OPERATORS.get(name, 0))):
            return None
        attributes = {each.name: self.attribute(each, node) for each in node.attribute}
        outputs = tuple(each if each and each in self.readers else None for each in node.output)
        step = Step(name, tuple(each or None for each in node.input), attributes, outputs, node.name or node.output[0])
        if (is_array := self.is_array(step, node.output[0])) or name == "Dropout":
            self.folded.update(node.input[0 if is_array else 2 :])
        if is_array:
            return None
        for what in self.refusals(step, opset):
            self.refuse(f"{name} with {what}")
        asked = {"opset": opset, "outputs": len(outputs)}
        attributes.update((key, each) for key, each in asked.items() if key in _parameters(name))
        return step._replace(outputs=(node.output[0] or None, *outputs[1:]))

    def fits_schema(self, node: onnx.NodeProto, opset: int) -> bool:
        """An older opset will do for an operator that has not changed since."""
        name = node.op_type
        if opset > onnx.defs.onnx_opset_version():
            self.refuse(f"opset {opset}, which is newer than the installed onnx package; upgrade that")
            return False
        if not onnx.defs.has(name, opset):
            raise ValueError(f"the file is damaged: opset {opset} has no operator {name}")
        schema = onnx.defs.get_schema(name, opset)
        oldest = onnx.defs.get_schema(name, max(opset, OLDEST_OPSET)).since_version
        faults = [f"{name} with {each.name}" for each in node.attribute if each.name not in schema.attributes]
        if not oldest <= schema.since_version <= NEWEST_OPSET:
            faults = [f"{name} of opset {opset}, which is not among opsets {OLDEST_OPSET} to {NEWEST_OPSET}"]
        self.unsupported.update(dict.fromkeys(faults))
        # A Constant's tensor may be large, or in another file. The checker refuses a form that has been deprecated.
        if not faults and name != "Constant" and not schema.deprecated:
            node.domain, context = "", onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
            onnx.checker.check_node(node, context)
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

    def refusals(self, step: Step, opset: int) -> Iterator[str]:
        rule = RULES[step.operator]
        for name, value in step.attributes.items():
            if name not in _parameters(step.operator):
                yield name
            elif name in rule.choices and value not in rule.choices[name]:
                yield f"{name}={onnx.TensorProto.DataType.Name(value).lower() if name == 'to' else value}"
        for place, output in enumerate(step.outputs):
            if output and place >= rule.outputs:
                yield f"its output {onnx.defs.get_schema(step.operator, opset).outputs[place].name}"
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
        """Initializers and weights are Parameters, and statistics buffers, if they are floats and have an axis.

        Our own exports say what each array is.
        """
        arrays, weights, taken = self.facts.arrays, set(self.learned), {"__metadata__", *self.readers}
        statistics, uses = set(), Counter(name for step in steps for name in step.inputs)
        for index, step in enumerate(steps):
            rule, inputs = RULES[step.operator], list(step.inputs)
            weights.update(name for place, name in enumerate(inputs) if place in rule.weights)
            for place in (place for place in rule.statistics if inputs[place] in arrays):
                if uses[inputs[place]] > 1 and self.roles is None:
                    # An exporter has merged it with an equal array, which training would change.
                    arrays[twin := unique(f"{inputs[place]}.statistic", taken)] = arrays[inputs[place]]
                    self.folded.add(inputs[place])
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
        tensors, names = dict[Name, Tensor](), Counter(map(id, arrays.values()))
        for name in list(arrays):
            array = arrays.pop(name)
            is_own = self.aligned.pop(id(array), None) is array and names[id(array)] == 1
            role = None
            if self.roles is not None:
                role = self.roles.get(name)
            elif array.dtype.kind == "f" and array.ndim:
                role = "buffer" if name in statistics else "parameter" if name in weights else None
            if role and name not in shaping and (role == "buffer" or array.dtype.kind == "f"):
                key = unique(name.lstrip("."), taken) if name.startswith(".") or name == "__metadata__" else name
                dtype = np.promote_types(array.dtype, FLOAT32) if array.dtype.kind == "f" else array.dtype
                own = array if is_own and array.dtype == dtype else aligned_copy(array, dtype)
                tensors[name] = Tensor(own, role, (key,))
            else:
                tensors[name] = Tensor(array, "constant")
        return tensors
