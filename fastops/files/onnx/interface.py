"""What an ONNX file says of itself, in the words of ONNX Runtime."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free axis has a name in `shape`, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


class Interface(NamedTuple):
    inputs: list[NodeArg]
    initializers: list[NodeArg]  # that a call may replace
    outputs: list[NodeArg]
    dtypes: dict[str, np.dtype]  # of all those, as the file has them; strings are objects
    keys: dict[str, tuple[Any, ...]]  # of the outputs that have a dict for each row
    metadata: ModelMetadata


def sizes_of(info: onnx.ValueInfoProto) -> list[int | str | None]:
    axes = info.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in axes]


def node_arg(info: onnx.ValueInfoProto) -> NodeArg:
    return NodeArg(info.name, _type_name(info.type), sizes_of(info))


def element_of(info: onnx.ValueInfoProto) -> int:
    """Of a tensor, or of a sequence's."""
    return info.type.tensor_type.elem_type or info.type.sequence_type.elem_type.tensor_type.elem_type


def element_name(number: int) -> str:
    return onnx.TensorProto.DataType.Name(number).lower()


def _type_name(kind: onnx.TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({element_name(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    return f"tensor({element_name(kind.tensor_type.elem_type)})"


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    custom, graph = {each.key: each.value for each in model.metadata_props}, model.graph
    version = model.model_version if model.HasField("model_version") else 2**63 - 1
    return ModelMetadata(
        custom, model.doc_string, model.domain, graph.doc_string, graph.name, model.producer_name, version
    )
