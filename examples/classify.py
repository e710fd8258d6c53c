"""Prints the five likeliest ImageNet classes of each photo, by timm's pretrained ResNet-18."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import constants, hf_hub_download
from PIL import Image, ImageOps
from resnets import key_from_timm, resnet18

import fastops as fo

WEIGHTS = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # its config names the same 1,000 classes; timm's does not
# The preprocessing that the weights' config.json states.
SIDE, CROP, MEAN, DEVIATION = 224, 0.95, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pretrained_resnet18() -> fo.Sequential:
    model = resnet18()
    fo.load(hf_hub_download(WEIGHTS, "model.safetensors"), model, rename=key_from_timm)
    return model


def read_photo(path: Path) -> np.ndarray:
    """The middle of the upright photo as (3, 224, 224). What is transparent counts as white."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip rather than scale
        image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    middle = ImageOps.fit(image, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return ((np.asarray(middle) / 255 - MEAN) / DEVIATION).astype(np.float32).transpose(2, 0, 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+", type=Path)
    photos = parser.parse_args().photos
    try:
        predict = fo.freeze(fo.Sequential(pretrained_resnet18(), fo.Softmax()))
        names = json.loads(Path(hf_hub_download(CLASS_NAMES, "config.json")).read_bytes())["id2label"]
    except Exception as error:  # the hub's client also raises its HTTP library's errors, which differ by version
        sys.exit(
            f"cannot get the model from huggingface.co: {type(error).__name__}: {error}\n"
            f"Try again. If a file is damaged, first delete its model's folder from {constants.HF_HUB_CACHE}"
        )
    status = 0
    for path in photos:
        try:
            photo = read_photo(path)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            print(f"{path}: cannot read it as a photo: {error}", file=sys.stderr)
            status = 1
            continue
        chances = predict(photo[None])[0]
        print(path)
        for index in np.argsort(-chances)[:5]:
            print(f"  {chances[index]:6.1%}  {names[str(index)]}")
    return status


if __name__ == "__main__":
    sys.exit(main())
