"""ONNX files that others wrote, with random weights. As a script, it writes one: `zoo.py NAME PATH`."""

import os
import subprocess
import sys
import warnings
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

CLASSICS = ["bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "squeezenet"]
CLASSICS += ["vgg19", "zfnet512"]
# Each model of transformers, with its settings.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "ResNet-50": ("ResNet", {}),
    "MobileNetV2": ("MobileNetV2", {}),
    "ViT-Tiny": ("ViT", dict(hidden_size=192, num_attention_heads=3, intermediate_size=768)),
}
EXPORTS = [f"{name}, {exporter}" for name in ARCHITECTURES for exporter in ("TorchScript", "dynamo")]
IMAGE = (3, 224, 224)


def classic_path(name: str) -> Path:
    import onnx

    return Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"


def write_classic(name: str, path: str) -> None:
    """The onnx package fills every weight with one number, which hides mistakes and lets a runtime share them."""
    import onnx

    model, rng = onnx.load(classic_path(name)), np.random.default_rng(0)
    graph, arrays = model.graph, {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    factors = {x for node in graph.node if node.op_type == "BatchNormalization" for x in node.input[1::3]}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, weights = arrays[node.input[0]].tolist(), node.output[0]
        if len(shape) > 1:
            array = rng.standard_normal(shape, np.float32) * (max(prod(shape[1:]), shape[-1]) / 1.5) ** -0.5
        else:
            array = rng.uniform(0.8, 1.2, shape) if weights in factors or "_w" in weights else rng.normal(0, 0.1, shape)
        graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), weights))
        graph.node.remove(node)
    read = {x for node in graph.node for x in node.input}
    for each in [each for each in graph.initializer if each.name not in read]:
        graph.initializer.remove(each)
    for each in [each for each in graph.input if each.name in arrays]:  # as inputs, they could not be folded
        graph.input.remove(each)
    model.ir_version = 4
    onnx.save(model, path)


def write_export(name: str, path: str) -> None:
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x).logits

    architecture, exporter = name.split(", ")
    prefix, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = getattr(transformers, f"{prefix}Config")(num_labels=1000, **settings)
    model, x = Logits(getattr(transformers, f"{prefix}ForImageClassification")(config)), torch.randn(2, *IMAGE)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = None  # the statistics of the batch below, which keep the activations in range
            if isinstance(layer, (torch.nn.BatchNorm2d, torch.nn.LayerNorm)):
                layer.weight.uniform_(0.3, 0.6), layer.bias.normal_(0.2, 0.2)
        model.train()(x)
    free = dict(dynamic_shapes=({0: "batch"},)) if exporter == "dynamo" else dict(dynamic_axes={"x": {0: "batch"}})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(), (x,), path, input_names=["x"], dynamo=exporter == "dynamo", verbose=False, **free
        )


def cached(name: str) -> str:
    """Made once, in a process of its own, so that no library under test shares one with PyTorch."""
    folder = Path.home() / ".cache/fastops/onnx" / name
    if not (folder / "whole").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, __file__, name, folder / "model.onnx"], check=True, stderr=subprocess.DEVNULL)
        (folder / "whole").touch()
    return os.fspath(folder / "model.onnx")


if __name__ == "__main__":
    (write_classic if sys.argv[1] in CLASSICS else write_export)(*sys.argv[1:])
