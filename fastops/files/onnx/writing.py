"""Writes a captured model as ONNX."""

import json
import operator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fastops._graph.value import Value
from fastops._support import symbolic
from fastops._support.version import __version__
from fastops.files.listing import END_LOOP, LOOP, SIZE_OF, WHILE, Capture, Port, unique
from fastops.files.onnx import losses, norms, recurrent, resizing, windows  # noqa: F401 - they add to TRANSLATIONS
from fastops.files.onnx.emitter import Emitter, Loop, OnnxNode, Subgraph, reads
from fastops.files.onnx.table import ROLES_KEY
from fastops.files.onnx.translations import OPSET, REFUSED, TRANSLATIONS, Named

IR_VERSION = 9  # the oldest that has the opset
STRUCTURE = (LOOP, WHILE, END_LOOP, SIZE_OF)
OPERATIONS = {*TRANSLATIONS, *REFUSED}  # those that stay whole in an export


def encode(captured: Capture) -> list[bytes | memoryview]:
    listing = captured.listing
    if refused := [
        step for step in listing.steps if step.operator not in TRANSLATIONS and step.operator not in STRUCTURE
    ]:
        culprits = [REFUSED.get(s.operator, s.operator) + (f" in {s.label!r}" if s.label else "") for s in refused]
        listed = "; ".join(dict.fromkeys(culprits))
        raise TypeError(f"ONNX cannot hold {listed}. Our own file can: give it another suffix than .onnx")
    writer = _Writer(captured)
    nodes = writer.translate()
    read = {name for node in nodes for name in reads(node)}
    arrays = {name: array for name, array in writer.initializers.items() if name in read}
    if sum(array.nbytes for array in arrays.values()) > onnx.checker.MAXIMUM_PROTOBUF - (1 << 24):
        raise ValueError("one ONNX file holds at most 2 GB; our own file has no such limit")
    names, sizes = set[str](), _size_names(captured)
    graph = helper.make_graph(
        [_node(node, writer.renamed, names) for node in nodes],
        listing.name or "model",
        [_port(port, sizes) for _, port in listing.inputs],
        [_port(port, sizes) for _, port in listing.outputs],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    model.producer_name, model.producer_version = "fastops", __version__
    roles = {key: captured.tensors[x].role for x, key in writer.keys.items() if key in arrays}
    helper.set_model_props(model, {ROLES_KEY: json.dumps(roles)})
    return [model.SerializeToString()]


class _Writer:
    def __init__(self, captured: Capture) -> None:
        self.listing, self.tensors = listing, tensors = captured.listing, captured.tensors
        taken = {port.name for _, port in (*listing.inputs, *listing.outputs)}
        # Weights and tapped values take their own names first, so that no node's output gets one of those.
        self.keys = {x: unique(tensor.keys[0], taken) for x, tensor in tensors.items() if tensor.keys}
        self.taps: dict[Value, list[str]] = {}
        for key, x in listing.taps.items():
            self.taps.setdefault(x, []).extend([] if key in taken else [unique(key, taken)])
        self.o = Emitter([port.name for _, port in listing.inputs], taken)
        self.names: dict[Value, Named] = {}
        self.renamed: dict[str, str] = {}
        self.initializers: dict[str, np.ndarray] = {}

    def translate(self) -> list[OnnxNode]:
        o, outputs = self.o, []
        for x, port in self.listing.inputs:
            if port.dtype == bool:
                self.define(x, o.as_float(port.name, x.dtype))
            else:
                self.define(x, port.name if port.dtype == x.dtype else o.Cast(port.name, to=x.dtype))
        for x, (array, _, keys, _) in self.tensors.items():
            if keys:
                self.initializers[self.keys[x]] = array.astype(x.dtype, copy=False)
            self.define(x, self.keys[x] if keys else o.Constant(value=array))
        loops: list[Loop] = []  # that are open
        for step in self.listing.steps:
            o.label, inputs = step.label, [x and self.names[x] for x in step.inputs]
            if step.operator == SIZE_OF:
                o.learn(step.outputs[0], inputs[0])
                continue
            o.dtype = next((x.dtype for x in [*step.inputs[:1], *step.outputs] if x), o.dtype)
            if step.operator == LOOP:
                count, length, reverse = (step.attributes[name] for name in ("carries", "length", "reverse"))
                when, firsts, stacks = inputs[0], inputs[1 : 1 + count], inputs[1 + count :]
                loops.append(loop := Loop(o, when, firsts, [x.dtype for x in firsts], length, reverse))
                made = [*loop.carries, *map(loop.row, stacks)]
            elif step.operator == WHILE:
                loops.append(loop := Loop(o, inputs[0], inputs, [x.dtype for x in inputs], None, False))
                made = loop.carries
            elif step.operator == END_LOOP:
                count = len((loop := loops.pop()).carries)
                made = loop.close(inputs[:count], [(x, x.shape, x.dtype) for x in inputs[count:]])
            else:
                made = TRANSLATIONS[step.operator](o, *inputs, **step.attributes)
            for y, name in zip(step.outputs, [made] if isinstance(made, str) else made, strict=True):
                self.define(y, name)
        o.label = ""
        for y, port in self.listing.outputs:
            name = self.names[y] if port.dtype == y.dtype else o.Cast(self.names[y], to=port.dtype)
            outputs.append(self.call(name, port.name))
        return _needed(list(o.nodes.values()), set(outputs))

    def define(self, x: Value, name: str) -> None:
        for key in self.taps.get(x, ()):
            name = self.call(name, key)
        self.names[x] = named = Named(name)
        named.shape = self.o.shapes[name] = x.shape
        named.dtype = x.dtype

    def call(self, name: str, wanted: str) -> str:
        """Gives a value another name in the file. One that has a name already is copied."""
        if name in self.renamed or name not in self.o.nodes or self.o.made_by(name, "Constant"):
            name = self.o.Identity(name)
        self.renamed[name] = wanted
        return name


def _needed(nodes: list[OnnxNode], live: set[str]) -> list[OnnxNode]:
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            live.update(reads(node))
            kept.append(node)
    return kept[::-1]


def _node(node: OnnxNode, renamed: dict[str, str], taken: set[str]) -> onnx.NodeProto:
    inputs, outputs = ([renamed.get(name, str(name)) for name in names] for names in (node.inputs, node.outputs))
    while inputs and not inputs[-1]:
        inputs.pop()
    attributes = {
        name: _subgraph(value, renamed, taken) if isinstance(value, Subgraph) else _attribute(value)
        for name, value in node.attributes.items()
    }
    name = unique(f"{node.label}/{node.operator}" if node.label else node.operator, taken)
    return helper.make_node(node.operator, inputs, outputs, name, **attributes)


def _subgraph(body: Subgraph, renamed: dict[str, str], taken: set[str]) -> onnx.GraphProto:
    def port(name: str, dtype: np.dtype, shape: list[int] | None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    nodes = [_node(node, renamed, taken) for node in _needed(body.nodes, {name for name, _ in body.outputs})]
    inputs = [port(*each, [] if place < 2 else None) for place, each in enumerate(body.inputs)]  # the turn, and a flag
    return helper.make_graph(nodes, unique("body", taken), inputs, [port(*each, None) for each in body.outputs])


def _attribute(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return helper.np_dtype_to_tensor_dtype(value)
    if isinstance(value, tuple):
        return [operator.index(each) for each in value]
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value


def _size_names(captured: Capture) -> dict[Any, str | int]:
    """By each free axis's key: a name that it shares with those that must equal it, or the size that it must have."""
    names: dict[Any, str | int] = {
        symbolic.key(size): f"{port.name}_{axis}" if axis else f"{port.name}_batch"
        for _, port in captured.listing.inputs
        for axis, size in enumerate(port.shape or ())
        if isinstance(size, symbolic.Size)
    }
    for pair in captured.requirements:
        ends = [names.get(symbolic.key(size)) if isinstance(size, symbolic.Size) else size for size in pair]
        if None not in ends:
            order = list(names.values())
            kept, dropped = sorted(ends, key=lambda end: order.index(end) if isinstance(end, str) else -1)
            names = {key: kept if name == dropped else name for key, name in names.items()}  # type: ignore[misc]
    return names


def _port(port: Port, names: dict[Any, str | int]) -> onnx.ValueInfoProto:
    shape = [names.get(symbolic.key(size)) if isinstance(size, symbolic.Size) else size for size in port.shape or ()]
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(port.dtype), shape)
