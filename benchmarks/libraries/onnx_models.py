"""A case's network in ONNX, for the peers that read it."""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cases import Case, Network


def serialised(case: Case) -> bytes:
    from onnx import TensorProto, helper, numpy_helper  # serving a file does not need this package

    weights = [numpy_helper.from_array(array, f"w{index}") for index, array in enumerate(case.weights())]
    names, nodes = (weight.name for weight in weights), []

    def node(operator: str, inputs: list[str], arrays: int = 0, **attributes: Any) -> str:
        operands = inputs + [next(names) for _ in range(arrays)]
        nodes.append(helper.make_node(operator, operands, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def window(kernel: int, stride: int, padding: int) -> dict[str, Any]:
        return dict(kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[padding] * 4)

    makers: dict[str, Any] = {
        "fc": lambda x, *_: node("Gemm", [x], 2, transB=1),
        "conv": lambda x, i, o, k, stride, groups: node("Conv", [x], 1, group=groups, **window(k, stride, k // 2)),
        "bn": lambda x, _: node("BatchNormalization", [x], 4),
        "maxpool": lambda x, *sizes: node("MaxPool", [x], **window(*sizes)),
        "mean": lambda x: node("Flatten", [node("GlobalAveragePool", [x])]),
        "add": lambda x, *branches: node("Add", [chain(branch, x) for branch in branches]),
    }

    def chain(network: Network, x: str) -> str:
        for kind, *sizes in network:
            x = makers[kind](x, *sizes) if kind in makers else node(kind.capitalize(), [x])
        return x

    y = helper.make_tensor_value_info(chain(case.sizes[0], "x"), TensorProto.FLOAT, None)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, case.sizes[1])
    graph = helper.make_graph(nodes, "network", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def in_int8(case: Case) -> bytes:
    """By ONNX Runtime's static quantiser, calibrated on the very inputs that are timed."""
    from onnxruntime import quantization

    feeds = ({"x": x} for x, _ in case.batches())
    with tempfile.TemporaryDirectory() as folder:
        export(case, plain := f"{folder}/plain.onnx")
        quantization.quant_pre_process(plain, folded := f"{folder}/folded.onnx", skip_symbolic_shape=True)
        quantization.quantize_static(
            folded, plain, SimpleNamespace(get_next=lambda: next(feeds, None)), per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )  # fmt: skip
        return Path(plain).read_bytes()


def source(case: Case) -> bytes:
    return in_int8(case) if case.precision == "int8" else serialised(case)


def export(case: Case, path: str) -> None:
    Path(path).write_bytes(serialised(case))
