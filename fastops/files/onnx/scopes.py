"""Inlines a model's local functions. `onnx.inliner` drops their default attributes, and refuses other opsets."""

from collections.abc import Iterator, Sequence
from functools import cache

import onnx

from fastops.files.listing import check_node_count, unique

STANDARD = ("", "ai.onnx")  # the names of ONNX's own domain
MOST_NESTED_FUNCTIONS = 32
Key = tuple[str, str, str]


def standard_opset(owner: onnx.ModelProto | onnx.FunctionProto, default: int) -> int:
    return next((each.version for each in owner.opset_import if each.domain in STANDARD), default)


def inlined(model: onnx.ModelProto, opset: int) -> list[tuple[onnx.NodeProto, int]]:
    """Each node with the opset that it is written in."""
    functions = {(each.domain, each.name, getattr(each, "overload", "")): each for each in model.functions}
    graph = model.graph
    taken = {each.name for each in (*graph.input, *graph.initializer)} | {y for node in graph.node for y in node.output}

    @cache
    def size_of(key: Key, depth: int) -> int:
        if depth > MOST_NESTED_FUNCTIONS:
            raise ValueError(
                f"its functions are cyclic, or nest more than {MOST_NESTED_FUNCTIONS} deep, which is the limit"
            )
        return max(sum(size_of(_key(node), depth + 1) for node in functions[key].node), 1) if key in functions else 1

    def expand(nodes: Sequence[onnx.NodeProto], opset: int) -> Iterator[tuple[onnx.NodeProto, int]]:
        for node in nodes:
            if (function := functions.get(_key(node))) is None:
                yield node, opset
            else:
                yield from expand(_body(function, node, taken), standard_opset(function, opset))

    check_node_count(len(graph.node))
    check_node_count(sum(size_of(_key(node), 0) for node in graph.node))
    return list(expand(graph.node, opset))


def _key(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, getattr(node, "overload", "")


def _body(function: onnx.FunctionProto, call: onnx.NodeProto, taken: set[str]) -> list[onnx.NodeProto]:
    """The function's nodes, with the call's names and attributes."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    names = {"": "", **dict.fromkeys(function.input, ""), **dict(zip(function.input, call.input))}
    body, copies = [], []
    for own, theirs in zip(function.output, call.output):
        if theirs and own in names:  # an input that is handed back, or a result that is listed twice
            copies.append(onnx.helper.make_node("Identity", [names[own]], [theirs]))
        elif theirs:
            names[own] = theirs
    for node in function.node:
        names.update((name, unique(name, taken)) for name in node.output if name not in names)
        inputs, outputs = [names[name] for name in node.input], [names[name] for name in node.output]
        body.append(twin := onnx.NodeProto())
        twin.CopyFrom(node)
        del twin.input[:], twin.output[:], twin.attribute[:]
        twin.input.extend(inputs)
        twin.output.extend(outputs)
        for attribute in node.attribute:
            if (value := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute) is not None:
                twin.attribute.append(value)
                twin.attribute[-1].name = attribute.name
    return body + copies
