"""Inlines a model's local functions, and gives the values of its subgraphs names that no other has.

`onnx.inliner` drops the default attributes of functions, and refuses other opsets.
"""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any, NamedTuple

import onnx

from fastops._graph.schema import MOST_NESTED_LOOPS
from fastops.files.listing import check_node_count, unique
from fastops.files.onnx.table import OLDEST_OPSET

MOST_NESTED_FUNCTIONS = 32
TOO_DEEP = f"its subgraphs nest more than {MOST_NESTED_LOOPS} deep, which is the limit"
Key = tuple[str, str, str]


class Node(NamedTuple):
    domain: str  # empty for ONNX's own
    operator: str
    opset: int  # of that domain
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]  # their messages, or Graphs


class Graph(NamedTuple):
    inputs: list[tuple[str, onnx.ValueInfoProto]]
    initializers: list[tuple[str, onnx.TensorProto]]
    nodes: list[Node]
    outputs: list[str]
    is_sparse: bool


class _Scope(NamedTuple):
    names: MutableMapping[str, str]  # ours by the file's
    opsets: dict[str, int]
    arguments: Mapping[str, Any] | None  # the attributes of the function's call, if it lies in one
    depth: int  # of subgraphs; in the model's own graph, names stay


def flattened(model: onnx.ModelProto) -> Graph:
    functions = {(each.domain, each.name, getattr(each, "overload", "")): each for each in model.functions}
    top = model.graph
    taken = {each.name for each in (*top.input, *top.initializer)} | {y for node in top.node for y in node.output}

    def size_of(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        inner = [size_of(each.g.node, depth) for node in nodes for each in node.attribute if each.HasField("g")]
        return sum(inner) + sum(size_of_call(_key(node), depth) for node in nodes)

    @cache
    def size_of_call(key: Key, depth: int) -> int:
        if depth > MOST_NESTED_FUNCTIONS:
            raise ValueError(
                f"its functions are cyclic, or nest more than {MOST_NESTED_FUNCTIONS} deep, which is the limit"
            )
        return max(size_of(functions[key].node, depth + 1), 1) if key in functions else 1

    def define(name: str, scope: _Scope) -> str:
        if name and (scope.depth or scope.arguments is not None):
            scope.names[name] = unique(name, taken)
        return scope.names.get(name, name)

    def graph(proto: onnx.GraphProto, scope: _Scope) -> Graph:
        if scope.depth > MOST_NESTED_LOOPS:
            raise ValueError(TOO_DEEP)
        inputs = [(define(each.name, scope), each) for each in proto.input]
        initializers = [(define(each.name, scope), each) for each in proto.initializer]
        nodes = [*expand(proto.node, scope)]
        outputs = [scope.names.get(each.name, each.name) for each in proto.output]
        return Graph(inputs, initializers, nodes, outputs, bool(proto.sparse_initializer))

    def attributes_of(node: onnx.NodeProto, scope: _Scope) -> Iterator[tuple[str, Any]]:
        for each in node.attribute:
            if each.ref_attr_name:
                if each.ref_attr_name in (scope.arguments or {}):
                    yield each.name, (scope.arguments or {})[each.ref_attr_name]
            elif each.type == each.GRAPH:
                yield each.name, graph(each.g, scope._replace(names=ChainMap({}, scope.names), depth=scope.depth + 1))
            else:
                yield each.name, each

    def expand(nodes: Iterable[onnx.NodeProto], scope: _Scope) -> Iterator[Node]:
        for node in nodes:
            inputs = [scope.names.get(name, name) for name in node.input]
            attributes = dict(attributes_of(node, scope)) if node.attribute else {}
            outputs, domain = [define(name, scope) for name in node.output], _domain(node.domain)
            if (function := functions.get(_key(node))) is None:
                yield Node(domain, node.op_type, scope.opsets.get(domain, 1), node.name, inputs, outputs, attributes)
                continue
            names = {**dict.fromkeys(function.input, ""), **dict(zip(function.input, inputs))}
            arguments = {each.name: each for each in function.attribute_proto} | attributes
            yield from expand(
                function.node, inner := _Scope(names, scope.opsets | _opsets(function), arguments, scope.depth)
            )
            for own, theirs in zip(function.output, outputs):
                if theirs:
                    yield Node("", "Identity", inner.opsets[""], node.name, [names[own]], [theirs], {})

    check_node_count(len(top.node))
    check_node_count(size_of(top.node, 0))
    return graph(top, _Scope({}, {"": OLDEST_OPSET} | _opsets(model), None, 0))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in reversed(owner.opset_import)}


def _key(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, getattr(node, "overload", "")
