"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence) from its IDX files."""

import argparse
import gzip
import hashlib
import sys
import zlib
from http.client import HTTPException
from math import prod
from pathlib import Path
from urllib.request import urlopen

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
DOWNLOAD_FOLDER = Path.home() / ".cache" / "fastops" / "fashion-mnist"
PUBLISHER = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
# Each file's name and the publisher's MD5 of it, gzipped.
FILES = {
    "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
}
HOW_TO_GET = f"""Get Fashion-MNIST in one of these ways:
  apt-get install dataset-fashion-mnist
  --download       fetches it (30 MB) from its publisher, https://github.com/zalandoresearch/fashion-mnist
  --data FOLDER    a folder with {", ".join(FILES)}, gzipped or not"""

MEAN, DEVIATION = 73, 90  # of the training images' bytes
Split = tuple[np.ndarray, np.ndarray]


def _find(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def download(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, checksum in FILES.items():
        if not _find(folder, name):
            print(f"downloading {name}.gz")
            try:
                with urlopen(f"{PUBLISHER}{name}.gz", timeout=60) as response:
                    content = response.read()
            except HTTPException as error:
                raise OSError(f"the download of {name}.gz broke off: {error!r}") from None
            if hashlib.md5(content, usedforsecurity=False).hexdigest() != checksum:
                raise ValueError(f"the download of {name}.gz does not have the published checksum")
            (folder / "partial").write_bytes(content)
            (folder / "partial").replace(folder / f"{name}.gz")


def read_idx(path: Path, axes: int) -> np.ndarray:
    """Two zero bytes, 8 for unsigned bytes, the number of axes, each axis's size in 32 bits, and then the values."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    start = 4 + 4 * axes
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, axes]) or len(content) != start + prod(shape):
        raise ValueError(f"{path} is not a whole IDX file of bytes with {axes} axes")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def load(folder: Path | None = None, may_download: bool = False) -> tuple[Split, Split]:
    """The training and the test split, each as standardised (N, 1, 28, 28) images and (N,) labels."""
    folder = folder or (DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else DOWNLOAD_FOLDER)
    if may_download:
        download(folder)
    arrays = []
    for name in FILES:
        if not (path := _find(folder, name)):
            raise FileNotFoundError(f"{folder} has no {name}")
        arrays.append(read_idx(path, 3 if "images" in name else 1))
    splits = []
    for images, labels in arrays[:2], arrays[2:]:
        if len(images) != len(labels):
            raise ValueError(f"{folder} has {len(images)} images for {len(labels)} labels")
        splits.append(((images[:, None].astype(np.float32) - MEAN) / DEVIATION, labels.astype(np.int64)))
    return splits[0], splits[1]


def brightness(images: np.ndarray) -> np.ndarray:
    """Standardised images, back on a scale from 0 to 1."""
    return np.clip((images * DEVIATION + MEAN) / 255, 0, 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, help="a folder with the four IDX files")
    parser.add_argument("--download", action="store_true", help="fetch missing files from the publisher")


def load_or_exit(arguments: argparse.Namespace) -> tuple[Split, Split]:
    try:
        return load(arguments.data, arguments.download)
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n{HOW_TO_GET}")
