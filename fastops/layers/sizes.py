"""The seven sizes that a layer shows of its last forward."""

from __future__ import annotations

import sys
from math import prod
from typing import TYPE_CHECKING

from fastops._support.arrays import Shape

if TYPE_CHECKING:
    from logging import Logger


def sizes(x: Shape, y: Shape) -> dict[str, int]:
    """bs, ic, ih, iw, oc, oh and ow for an input and an output of these shapes."""

    def image(shape: Shape) -> Shape:
        return shape if len(shape) == 4 else (shape[0] if shape else 1, prod(shape[1:]), 1, 1)

    return dict(zip(("bs", "ic", "ih", "iw", "oc", "oh", "ow"), image(x) + image(y)[1:]))


def size_info(name: str, values: dict[str, int]) -> str:
    return f"{name}: " + ", ".join(f"{key}: {value}" for key, value in values.items())


def debug_logger() -> Logger | None:
    """Our logger, if it shows debug messages. This avoids importing `logging`, which takes milliseconds."""
    logging = sys.modules.get("logging")
    return logger if logging and (logger := logging.getLogger("fastops")).isEnabledFor(logging.DEBUG) else None
