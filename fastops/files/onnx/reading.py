"""Reads an ONNX file into a listing, and refuses in one message all that the table does not support."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from inspect import Parameter, Signature, signature
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fastops._disk.source import Source
from fastops._plan.stored import StandIn, StoredWeights
from fastops._support.arrays import FLOAT32, aligned_copy
from fastops.files.listing import ROLES, Listing, Name, Port, Step, Tensor, unique
from fastops.files.onnx import interface, scopes, subgraphs, wire
from fastops.files.onnx.dequantising import FOREIGN, REWRITES, Dequantiser
from fastops.files.onnx.elements import BOUNDS, DTYPES, FLOAT, INT32, INT64, STRING
from fastops.files.onnx.flow import Flow
from fastops.files.onnx.interface import element_name
from fastops.files.onnx.ml import OF_STRINGS
from fastops.files.onnx.model import OnnxModel, Strings
from fastops.files.onnx.scopes import Graph, Node
from fastops.files.onnx.table import (
    ML,
    NEWEST_OPSET,
    OLDEST_OPSET,
    ROLES_KEY,
    RULES,
    Body,
    Facts,
    bodies_of,
    with_bodies,
)
from fastops.files.onnx.tensors import ArrayReader

LARGEST_FILLED_BYTES = 1 << 30  # of all arrays that ConstantOfShape nodes make from constants; VGG-19's are 575 MB
EARLY_OPERATORS = {"LayerNormalization": 17}  # ONNX Runtime's optimiser writes these in opsets before their first
WITHOUT_SCHEMA = ("SimplifiedLayerNormalization",)  # and these in ONNX's own domain
BLOCKED = "com.microsoft.nchwc"
FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer was listed as an input
CONSTANT_FORMS = {"value": 0, "value_float": FLOAT, "value_floats": FLOAT, "value_int": INT64, "value_ints": INT64}
CONSTANT_FORMS |= {"value_string": STRING, "value_strings": STRING}
# On integers narrower than int32, the results of these wrap around.
WRAPPING = {"Abs", "Add", "BitShift", "BitwiseNot", "Div", "Mul", "Neg", "Pow", "Sub"}
ONLY_TYPES = {f"tensor({name.lower()})": number for name, number in onnx.TensorProto.DataType.items()}
EMPTY_GRAPH = onnx.helper.make_attribute("", onnx.GraphProto(name="checked apart"))
DAMAGE = (
    DecodeError,
    onnx.checker.ValidationError,
    EOFError,
    TypeError,
    LookupError,
    AttributeError,
    RuntimeError,
    ArithmeticError,
)


def read(file: Source | bytes, path: str | None) -> tuple[OnnxModel, interface.Interface]:
    try:
        return _Reader(file, path).model()
    except DAMAGE as error:
        if isinstance(error, DecodeError) and "depth" in str(error).lower():
            raise ValueError(scopes.TOO_DEEP) from None
        raise ValueError(f"it is not an ONNX model, or it is truncated or damaged: {error}") from None
    finally:
        if isinstance(file, Source):
            file.check_unchanged()


@cache
def _signature(operator: str) -> Signature:
    return signature(RULES[operator].function)


@cache
def _result_sources(operator: str, opset: int) -> list[int | str]:
    """For each output, the place of an input that has its element type; or else its one possible type's name."""
    domain = ML[:-1] if operator.startswith(ML) else ""
    if not onnx.defs.has(name := operator.removeprefix(ML), domain):
        return []
    schema = onnx.defs.get_schema(name, opset if onnx.defs.has(name, opset, domain) else NEWEST_OPSET, domain)
    inputs = [each.type_str for each in schema.inputs]
    return [inputs.index(y.type_str) if y.type_str in inputs else "".join(y.types) for y in schema.outputs]


class _Reader:
    def __init__(self, file: Source | bytes, path: str | None) -> None:
        proto, self.left_out = (onnx.ModelProto.FromString(file), {}) if isinstance(file, bytes) else wire.parse(file)
        if not proto.HasField("graph") or not proto.opset_import:
            raise DecodeError("it has no graph, or no opset")
        self.proto, self.graph = proto, scopes.flattened(proto)
        self.arrays = ArrayReader(None if isinstance(file, bytes) else file, path)
        roles = next((each.value for each in proto.metadata_props if each.key == ROLES_KEY), None)
        self.roles = None if roles is None else {name: x for name, x in json.loads(roles).items() if x in ROLES[:-1]}
        self.facts = Facts({}, {})
        self.folded: set[str] = set()  # the arrays whose values have been used while reading
        self.learned: set[str] = set()  # the arrays that come from initializers
        self.keys: dict[str, tuple[Any, ...]] = {}  # of the values that are a dict for each row
        self.sequences: set[str] = set()  # the inputs and outputs that are lists
        self.unsupported: dict[str, None] = {}
        self.steps: list[Step] = []  # of the graph that is being read
        self.opset = 0  # of the node that is
        self.read, self.taken = set[str](), {"__metadata__"}
        self.note_names(self.graph)
        self.dequantiser = Dequantiser(self)

    def note_names(self, graph: Graph) -> None:
        self.read.update(graph.outputs)
        self.taken.update(name for name, _ in (*graph.inputs, *graph.initializers))
        for node in graph.nodes:
            self.read.update(node.inputs)
            self.taken.update(node.outputs)
            for each in node.attributes.values():
                if isinstance(each, Graph):
                    self.note_names(each)

    def refuse(self, what: str) -> None:
        self.unsupported[what] = None

    def new_name(self, like: str) -> str:
        return unique(like, self.taken)

    def model(self) -> tuple[OnnxModel, interface.Interface]:
        graph = self.proto.graph
        steps = self.body(self.graph, self.left_out).steps
        given = [each for each in graph.input if each.name not in self.learned]
        inputs, outputs = ([(each.name, self.port(each)) for each in ports] for ports in (given, graph.output))
        if self.unsupported:
            raise ValueError(f"fastops does not support {'; '.join(self.unsupported)}. docs/onnx.md lists what it does")
        listing = Listing(graph.name or "OnnxModel", FLOAT32, inputs, [*steps], outputs, {})
        listing.check_references(self.facts.arrays)
        tensors = self.tensors(listing, Flow(listing).shaping)
        replaceable = self.learned - self.folded if self.proto.ir_version >= FIRST_IR_WITH_DEFAULTS else set()
        optional = [
            each
            for each in graph.input
            if each.name in replaceable and (each.name in tensors or each.name not in self.read)
        ]
        floats = [*(port.dtype for _, port in inputs), *(each.array.dtype for each in tensors.values() if each.keys)]
        listing.dtype = max([FLOAT32, *(dtype for dtype in floats if dtype.kind == "f")])
        names = [*(name for name, _ in inputs), *(name for step in steps for name in step.outputs if name)]
        listing.taps.update(zip(names, names))
        elements = {each.name: interface.element_of(each) for each in (*graph.input, *graph.output)}
        strings = Strings((*self.arrays.strings,), frozenset(name for name in elements if elements[name] == STRING))
        model = OnnxModel(listing, tensors, {each.name: self.port(each) for each in optional}, strings, self.sequences)
        shapes: list[Any] = [port.shape for _, port in inputs]
        model._finish_loading(
            shapes if not self.sequences and all(shape is not None and None not in shape for shape in shapes) else None
        )
        dtypes = {name: onnx.helper.tensor_dtype_to_np_dtype(element or FLOAT) for name, element in elements.items()}
        takes, replaces, gives = ([*map(interface.node_arg, each)] for each in (given, optional, graph.output))
        keys = {name: self.keys[name] for name, _ in outputs if name in self.keys}
        return model, interface.Interface(takes, replaces, gives, dtypes, keys, interface.metadata_of(self.proto))

    def dtype(self, element: int) -> np.dtype:
        if element not in DTYPES:
            self.refuse(f"tensors of {element_name(element)}")
        return DTYPES.get(element, FLOAT32)

    def port(self, info: onnx.ValueInfoProto) -> Port:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        if kind == "sequence_type" and info.type.sequence_type.elem_type.HasField("tensor_type"):
            self.sequences.add(info.name)
            return Port(info.name, self.dtype(interface.element_of(info)), None)
        if kind != "tensor_type":
            if info.name not in self.keys:
                self.refuse(f"inputs and outputs of {kind or 'no stated type'}")
            return Port(info.name, FLOAT32, None)
        sizes = tuple(size if isinstance(size, int) else None for size in interface.sizes_of(info))
        return Port(info.name, self.dtype(tensor.elem_type), sizes if tensor.HasField("shape") else None)

    def array(self, tensor: onnx.TensorProto, name: str, span: range | None = None) -> np.ndarray:
        dtype = self.dtype(tensor.data_type)
        return self.arrays.read(tensor, name, span) if tensor.data_type in DTYPES else np.zeros((), dtype)

    def keep(self, name: str, array: np.ndarray, element: int, learned: bool = False) -> None:
        if name in self.facts.arrays:
            raise ValueError(f"the file is damaged: the value {name!r} is made twice")
        self.facts.arrays[name], self.facts.types[name] = array, element
        if learned:
            self.learned.add(name)

    # Nodes.

    def body(self, graph: Graph, left_out: dict[int, range]) -> Body:
        if graph.is_sparse:
            self.refuse("sparse initializers")
        self.facts.types.update((name, info.type.tensor_type.elem_type) for name, info in graph.inputs)
        for place, (name, tensor) in enumerate(graph.initializers):
            self.keep(name, self.array(tensor, name, left_out.get(place)), tensor.data_type, learned=True)
        outer, self.steps = self.steps, []
        for node in graph.nodes:
            self.add(node)
        steps, self.steps = subgraphs.without_unread(self.steps, self.dequantiser.replaced, graph.outputs), outer
        return Body(tuple([name for name, _ in graph.inputs]), tuple(steps), tuple(graph.outputs))

    def add(self, node: Node) -> None:
        name = f"{node.domain}.{node.operator}" if node.domain else node.operator
        attributes = {key: self.attribute(key, each, node) for key, each in node.attributes.items()}
        self.opset = max(node.opset, EARLY_OPERATORS.get(name, 0))
        if node.domain == BLOCKED:
            return self.refuse(
                f"{BLOCKED}, whose weights ONNX Runtime laid out for one CPU, and which it does not write at the level "
                "ORT_ENABLE_EXTENDED"
            )
        if name.startswith("fastops.") or (name not in RULES and name not in REWRITES and name != "Constant"):
            return self.refuse(name)
        if node.domain in ("", ML[:-1]) and name not in WITHOUT_SCHEMA and not self.fits_schema(node):
            return None
        outputs = (
            node.outputs[0] or None,
            *(each if each and each in self.read else None for each in node.outputs[1:]),
        )
        step = Step(
            name, tuple([each or None for each in node.inputs]), attributes, outputs, node.name or node.outputs[0]
        )
        if (is_array := self.is_array(step, node)) or name == "Dropout":
            self.folded.update(node.inputs[0 if is_array else 2 :])
        if is_array:
            return None
        if unknown := [key for key in attributes if name in FOREIGN and key not in FOREIGN[name]]:
            return self.refuse(f"{name} with {' and '.join(unknown)}")
        if name == ML + "LabelEncoder":
            attributes.setdefault("default_string", self.arrays.number_of("_Unused"))
            attributes["tensor_types"] = {key: x.t.data_type for key, x in node.attributes.items()}
        self.dequantiser.add(step)
        return None

    def append(self, step: Step) -> None:
        """Of an operator that has a rule."""
        name, types, asked = step.operator, self.facts.types, _signature(step.operator).parameters
        inputs = [types.get(x, 0) for x in step.inputs]
        if name == "Cast" and inputs == [STRING] == [step.attributes["to"]]:
            return self.append(step._replace(operator="Identity", attributes={}))
        if name == "NonZero":  # PyTorch's exports repeat it for each array that a mask indexes
            earlier = next((each for each in self.steps if (each.operator, each.inputs) == (name, step.inputs)), None)
            if earlier:
                return self.append(step._replace(operator="Identity", inputs=earlier.outputs))
        if name == "CastLike" and inputs[1] and inputs[0] != inputs[1]:
            return self.append(step._replace(operator="Cast", inputs=step.inputs[:1], attributes={"to": inputs[1]}))
        results = self.result_types(step, inputs)
        types.update((y, element) for y, element in zip(step.outputs, results) if y)
        known = {"opset": self.opset, "outputs": len(step.outputs), "types": (*inputs, results[0])}
        step = step._replace(attributes={key: x for key, x in known.items() if key in asked} | step.attributes)
        for what in self.refusals(step, inputs):
            self.refuse(f"{name} with {what}")
        if name == ML + "ZipMap":
            texts, numbers = [*self.arrays.strings], step.attributes.get("classlabels_int64s")
            self.keys[step.outputs[0]] = numbers or tuple([texts[at] for at in step.attributes["classlabels_strings"]])
        elif name == "Identity" and step.inputs[0] in self.keys:
            self.keys[step.outputs[0]] = self.keys[step.inputs[0]]
        if name in WRAPPING and results[0] in BOUNDS and (results[0] != INT32 or name == "BitShift"):
            self.steps.append(step._replace(outputs=(wide := self.new_name(step.label),)))
            step = Step("Cast", (wide,), {"to": results[0]}, step.outputs, step.label)
        self.steps += subgraphs.closed(step, self.facts.arrays, self.new_name)
        return None

    def result_types(self, step: Step, inputs: Sequence[int]) -> list[int]:
        """0 where it is not known, which does for all but narrow integers and strings."""
        if bodies := bodies_of(step):
            return [*(self.facts.types.get(y, 0) for y in bodies[0].outputs[step.operator == "Loop" :]), 0]
        gives = RULES[step.operator].gives
        named = next((step.attributes[key] for key in ("to", "dtype", "output_datatype") if key in step.attributes), 0)
        sources = _result_sources(step.operator, self.opset * (step.operator not in REWRITES)) or [""]
        found = [[*inputs, 0, 0, 0][at] if isinstance(at, int) else ONLY_TYPES.get(at, 0) for at in sources]
        found[0] = (named if "." not in step.operator else 0) or found[0] or (gives(step) if gives else 0)
        return found + found[-1:] * len(step.outputs)

    def fits_schema(self, node: Node) -> bool:
        """An older opset will do for an operator that has not changed since."""
        name, domain, opset = node.operator, node.domain, self.opset
        if not domain and opset > onnx.defs.onnx_opset_version():
            self.refuse(f"opset {opset}, which is newer than the installed onnx package; upgrade that")
            return False
        if not onnx.defs.has(name, opset, domain):
            raise ValueError(f"the file is damaged: opset {opset} has no operator {name}")
        schema = onnx.defs.get_schema(name, opset, domain)
        oldest = 0 if domain or name == "Scan" else onnx.defs.get_schema(name, max(opset, OLDEST_OPSET)).since_version
        faults = [f"{name} with {key}" for key in node.attributes if key not in schema.attributes]
        if not oldest <= schema.since_version <= NEWEST_OPSET:
            faults = [f"{name} of opset {opset}, which is not among opsets {OLDEST_OPSET} to {NEWEST_OPSET}"]
        self.unsupported.update(dict.fromkeys(faults))
        # A Constant's tensor may be large, or in another file. The checker refuses a form that has been deprecated.
        if not faults and name != "Constant" and not schema.deprecated:
            bare = onnx.NodeProto(op_type=name, domain=domain, input=node.inputs, output=node.outputs)
            for key, each in node.attributes.items():
                bare.attribute.append(EMPTY_GRAPH if isinstance(each, Graph) else each)
                bare.attribute[-1].name = key
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {domain: opset}
            onnx.checker.check_node(bare, context)
        return not faults

    def attribute(self, key: str, attribute: onnx.AttributeProto | Graph, node: Node) -> Any:
        if isinstance(attribute, Graph):
            with self.dequantiser.in_subgraph():
                return self.body(attribute, {})
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.array(value, node.outputs[0])

        def plain(x: Any) -> Any:
            x = x.decode() if isinstance(x, bytes) else x
            return self.arrays.number_of(x) if key.endswith(("_string", "_strings")) else x

        return tuple(map(plain, value)) if isinstance(value, list) else plain(value)

    def is_array(self, step: Step, node: Node) -> bool:
        """Keeps the weights that exporters write as nodes. An Identity stands for weights that happened to be equal."""
        arrays, name = self.facts.arrays, node.outputs[0]
        element = node.attributes["value"].t.data_type if "value" in node.attributes else FLOAT
        if step.operator == "Constant":
            ((form, value),) = step.attributes.items()
            if form not in CONSTANT_FORMS:
                self.refuse(f"Constant with {form}")
                value = 0
            element = CONSTANT_FORMS.get(form) or element
            self.keep(name, np.asarray(value, DTYPES.get(element)), element)
        elif not step.inputs or step.inputs[0] not in arrays or step.inputs[0] in self.dequantiser.weights:
            return False
        elif step.operator == "ConstantOfShape":
            fill = step.attributes.get("value", np.zeros((), FLOAT32))
            self.keep(name, np.broadcast_to(fill.reshape(()), arrays[step.inputs[0]].tolist()), element)
        elif step.operator == "Identity":
            self.keep(name, arrays[step.inputs[0]], self.facts.types[step.inputs[0]], step.inputs[0] in self.learned)
        else:
            return False
        return True

    def refusals(self, step: Step, types: Sequence[int]) -> Iterator[str]:
        rule, takes = RULES[step.operator], _signature(step.operator).parameters
        for name, value in step.attributes.items():
            if name not in takes:
                yield name
            elif name in rule.choices and value not in rule.choices[name]:
                yield f"{name}={element_name(value) if name in ('to', 'dtype') else value}"
        is_standard = onnx.defs.has(step.operator)
        for place, output in enumerate(step.outputs):
            if output and place >= rule.outputs:
                yield f"its output {onnx.defs.get_schema(step.operator).outputs[place].name if is_standard else place}"
        kinds = [each.kind for each in takes.values()]
        if Parameter.VAR_POSITIONAL not in kinds and any(
            step.inputs[(most := kinds.count(Parameter.POSITIONAL_OR_KEYWORD)) :]
        ):
            yield f"more than {most} inputs"
        if STRING in types and step.operator not in OF_STRINGS:
            yield "strings"
        yield from rule.refusals(step, self.facts)

    # Arrays.

    def tensors(self, listing: Listing, shaping: set[Name]) -> dict[Name, Tensor]:
        """Initializers and weights are Parameters, and statistics buffers, if they are floats and have an axis.

        Our own exports say what each array is.
        """
        arrays, steps = self.facts.arrays, [*with_bodies(listing.steps)]
        weights = self.learned | {
            x for step in steps for at, x in enumerate(step.inputs) if at in RULES[step.operator].weights
        }
        uses = Counter(name for step in steps for name in step.inputs)
        for index, step in enumerate(listing.steps):
            inputs = list(step.inputs)
            for place in RULES[step.operator].statistics:
                if inputs[place] in arrays and uses[inputs[place]] > 1 and self.roles is None:
                    # An exporter has merged it with an equal array, which training would change.
                    arrays[twin := self.new_name(f"{inputs[place]}.statistic")] = arrays[inputs[place]]
                    self.folded.add(inputs[place])
                    inputs[place] = twin
                    listing.steps[index] = step._replace(inputs=tuple(inputs))
        statistics = {step.inputs[at] for step in with_bodies(listing.steps) for at in RULES[step.operator].statistics}
        read = {*(name for step in listing.steps for name in step.inputs), *self.graph.outputs}
        arrays = {name: array for name, array in arrays.items() if name in read}
        filled = [
            array for name, array in arrays.items() if 0 in array.strides and name not in self.dequantiser.weights
        ]
        if sum(array.nbytes for array in filled) > LARGEST_FILLED_BYTES:
            raise ValueError(
                f"its ConstantOfShape nodes make more than {LARGEST_FILLED_BYTES:,} bytes, which is the limit"
            )
        self.facts.arrays.clear()
        tensors, names = dict[Name, Tensor](), Counter(map(id, arrays.values()))
        for name in list(arrays):
            array, (pieces, is_exact) = arrays.pop(name), self.dequantiser.pieces(name)
            is_own = self.arrays.aligned.pop(id(array), None) is array and names[id(array)] == 1
            role = None
            if self.roles is not None:
                role = self.roles.get(name)
            elif array.dtype.kind == "f" and array.ndim:
                role = "buffer" if name in statistics else "parameter" if name in weights else None
            is_state = role and name not in shaping and (role == "buffer" or array.dtype.kind == "f")
            key = self.new_name(name.lstrip(".")) if name.startswith(".") or name == "__metadata__" else name
            if is_state and role == "parameter" and pieces and is_exact:
                tensors[name] = Tensor(StandIn.of(StoredWeights(array.shape, None, pieces)), role, (key,), pieces)
                continue
            array = self.dequantiser.weights[name].floats() if name in self.dequantiser.weights else array
            if role and is_state:
                own = array if is_own else aligned_copy(array, array.dtype)
                tensors[name] = Tensor(own, role, (key,), pieces if role == "parameter" else None)
            else:
                tensors[name] = Tensor(array, "constant")
        return tensors
