"""Real data and trained weights, without which a ReLU leaves few zeros to skip."""

import gzip
from functools import cache
from pathlib import Path

import numpy as np

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist; by Zalando Research
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet
PHOTO_BATCHES = 6


@cache
def fashion_mnist() -> tuple[np.ndarray, np.ndarray]:
    """The training images as rows of bytes, and their labels."""
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION_MNIST / f"train-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in [("images-idx3", 16), ("labels-idx1", 8)]
    )
    return images.reshape(-1, 784), labels.astype(np.int64)


def garments(shape: tuple[int, ...], dtype: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """An epoch's batches of that shape, with pixels from 0 to 1. Half of them are 0."""
    (images, labels), rows = fashion_mnist(), shape[0]
    return [
        ((images[start : start + rows].astype(dtype) / 255).reshape(shape), labels[start : start + rows])
        for start in range(0, len(images) - rows + 1, rows)
    ]


def photos(shape: tuple[int, ...], dtype: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Batches of random crops of the three photos that come with scikit-learn and Matplotlib."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image, ImageOps
    from sklearn.datasets import load_sample_images

    originals = [*map(Image.fromarray, load_sample_images().images), Image.open(get_sample_data("grace_hopper.jpg"))]
    rng, crops = np.random.default_rng(0), []
    for index in range(PHOTO_BATCHES * shape[0]):
        place = dict(bleed=rng.uniform(0, 0.2), centering=tuple(rng.uniform(0, 1, 2)))
        crops.append(np.asarray(ImageOps.fit(originals[index % 3], shape[:1:-1], **place)))
    pixels = ((np.array(crops) / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2).astype(dtype, order="C")
    return [(batch, np.zeros(len(batch), np.int64)) for batch in np.split(pixels, PHOTO_BATCHES)]


def resnet_weights(model: str) -> list[np.ndarray]:
    """Those of one of timm's ResNets, layer by layer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    arrays, units = load_file(hf_hub_download(model, "model.safetensors")), [("conv1", "bn1")]
    for block in sorted({key.removesuffix("conv1.weight") for key in arrays if key.endswith(".conv1.weight")}):
        units += [(f"{block}conv{number}", f"{block}bn{number}") for number in (1, 2, 3)]
        units.append((f"{block}downsample.0", f"{block}downsample.1"))
    statistics = "weight", "bias", "running_mean", "running_var"
    keys = [key for conv, norm in units for key in (f"{conv}.weight", *(f"{norm}.{name}" for name in statistics))]
    return [arrays[key] for key in [*keys, "fc.weight", "fc.bias"] if key in arrays]


DATA = {"garments": garments, "photos": photos}
