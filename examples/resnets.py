"""Residual networks from fastops's layers, for the other examples."""

import fastops as fo


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> tuple[fo.Conv2d, fo.BatchNorm]:
    return fo.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), fo.BatchNorm(outputs)


def block(inputs: int, outputs: int) -> fo.Sequential:
    """A block that widens also halves the image."""
    stride = 1 if inputs == outputs else 2
    (conv1, bn1), (conv2, bn2) = conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs, 3)
    body = fo.Sequential({"conv1": conv1, "bn1": bn1, "relu": fo.ReLU(), "conv2": conv2, "bn2": bn2})
    shortcut = fo.Identity() if stride == 1 else fo.Sequential(*conv_norm(inputs, outputs, 1, stride))
    return fo.Sequential({"sum": fo.Add({"body": body, "downsample": shortcut}), "relu": fo.ReLU()})


def stages(widths: tuple[int, ...], blocks: int) -> dict[str, fo.Layer]:
    return {
        f"layer{number}": fo.Sequential(block(inputs, width), *(block(width, width) for _ in range(blocks - 1)))
        for number, (inputs, width) in enumerate(zip((widths[0], *widths), widths), 1)
    }


def small_resnet(blocks: int) -> fo.Sequential:
    """ResNet-(6 * blocks + 2) for small grey images and 10 classes."""
    stem = fo.Sequential(*conv_norm(1, 16, 3), fo.ReLU())
    return fo.Sequential(
        {"stem": stem, **stages((16, 32, 64), blocks), "pool": fo.GlobalAvgPool2d(), "fc": fo.FC(64, 10)}
    )


def resnet18() -> fo.Sequential:
    conv1, bn1 = conv_norm(3, 64, 7, 2)
    stem = {"conv1": conv1, "bn1": bn1, "relu": fo.ReLU(), "maxpool": fo.MaxPool2d(3, 2, 1)}
    return fo.Sequential(
        {**stem, **stages((64, 128, 256, 512), 2), "pool": fo.GlobalAvgPool2d(), "fc": fo.FC(512, 1000)}
    )


def key_from_timm(key: str) -> str:
    """Our key for one of timm's or torchvision's, in which a block's two branches are not layers of their own."""
    if not key.startswith("layer"):
        return key
    stage, index, rest = key.split(".", 2)
    return f"{stage}.{index}.sum.{rest if rest.startswith('downsample') else 'body.' + rest}"
