"""The narrow forms of a product, for int8 and bfloat16, and which of them this process uses."""

from functools import cache
from typing import NamedTuple

import numpy as np

from fastops._core import native

# A word holds neighbouring steps of a sum; see include/fastops/form.h.
INT8_WORD, BFLOAT16_WORD = np.dtype([("int8", np.int8, 4)]), np.dtype([("bfloat16", np.uint16, 2)])
INT16_WORD = np.dtype([("int16", np.int16, 2)])  # for Winograd's form, where int8 is allowed
WORDS = {"int8": INT8_WORD, "int16": INT16_WORD, "bfloat16": BFLOAT16_WORD}


class Form(NamedTuple):
    name: str
    isa: str  # it works beside that instruction set's float32 kernels
    precision: str
    supported: bool
    gains: bool  # it is faster than float32 on this CPU
    address: int  # of its table


named: list[Form] | None = None  # by FASTOPS_FORMS; these alone are then used, whether they gain or not


@cache
def built() -> list[Form]:
    return [Form(*fields) for fields in native.built_forms()]


def chosen(isa: int) -> dict[np.dtype, Form]:
    """For each kind of word that has one, the best form that goes with this instruction set."""
    usable = [form for form in built() if form.supported and form.gains] if named is None else named
    return {WORDS[form.precision]: form for form in reversed(usable) if form.isa == native.built_isas()[isa][0]}
