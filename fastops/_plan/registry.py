"""The kernel tables as the planner sees them."""

import re
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from fastops._core import native
from fastops._plan.buffer import INT32, SAMPLE_SCALE
from fastops._plan.forms import WORDS, Form
from fastops._plan.target import Target
from fastops._support.arrays import BOOL, FLOAT32, FLOAT64, INT64
from fastops._support.symbolic import ceil_div, even_block, maximum, minimum


class Kind(IntEnum):
    """Of a primitive, as in include/fastops/stream.h."""

    KERNEL, LOOP, REPEAT, CURSOR, HOST = range(5)


class Kernel(NamedTuple):
    address: int
    fields: dict[str, int]  # name -> word
    floats: frozenset[str]
    # Each with whether the kernel writes through it, as it is not const, and the dtypes that it may point at.
    pointers: tuple[tuple[str, bool, tuple[np.dtype, ...]], ...]
    kind: Kind = Kind.KERNEL


class _Field(NamedTuple):
    name: str
    kind: str  # its C type, or that of what it points at
    is_pointer: bool
    is_const: bool


class Table:
    """The kernels and register tiles of one instruction set and dtype, or of a narrow form, which has a `base`."""

    def __init__(self, address: int, word: np.dtype, base: "Table | None" = None) -> None:
        numbers = native.read_table(address)
        self.lanes, self.wide_lanes, self.takes_pairs, self.group_words, self.tile_rows, self._entries = numbers
        self.word, self.itemsize, self.base = word, word.itemsize, base
        self.word_steps = word[0].shape[0] if base else 1
        names = self._entries["operations"][0].split() if base is None else []
        self.operations = {name: number for number, name in enumerate(names)}
        self._kernels: dict[str, Kernel] = {}

    def kernel_names(self) -> list[str]:
        return [name for name, (_, _, address) in self._entries.items() if address]

    def kernel(self, name: str) -> Kernel:
        if self.base and name not in self._entries:  # such as a copy, which moves words as it does numbers
            return self.base.kernel(name)
        if name not in self._kernels:
            declaration, size, address = self._entries[name]
            fields = self._parse(declaration)
            words = {field.name: word for word, field in enumerate(fields)}
            assert 8 * len(words) == size, f"{name}'s fields must be 8 bytes wide and have distinct names"
            floats = frozenset(field.name for field in fields if field.kind == "double" and not field.is_pointer)
            pointers = tuple((f.name, not f.is_const, self._dtypes(f.kind)) for f in fields if f.is_pointer)
            self._kernels[name] = Kernel(address, words, floats, pointers)
        return self._kernels[name]

    def _parse(self, declaration: str) -> list[_Field]:
        """The fields of a C struct, with records spelled out, and x[2] as x0 and x1."""
        fields = []
        for const, kind, names in re.findall(r"(const )?(\w+) ([\w\s,*\[\]]+);", declaration):
            if kind in self._entries:
                fields += self._parse(self._entries[kind][0])
                continue
            for star, name, count in re.findall(r"(\*?)\s*(\w+)(?:\[(\d+)\])?", names):
                spelled = [f"{name}{index}" for index in range(int(count))] if count else [name]
                fields += [_Field(each, kind, bool(star), bool(const)) for each in spelled]
        return fields

    def _dtypes(self, kind: str) -> tuple[np.dtype, ...]:
        """The dtypes that an array of this C type may have."""
        real, other = (FLOAT32, FLOAT64) if self.itemsize == 4 else (FLOAT64, FLOAT32)
        if kind == "item":
            return (real, BOOL, *WORDS.values()) if self.itemsize == 4 else (real, BOOL, INT64)
        own = dict(
            real=real,
            other_real=other,
            word=self.word,
            double=FLOAT64,
            int32_t=INT32,
            sample_scale=SAMPLE_SCALE,
        )
        return (own.get(kind, INT64),)  # any other is `dim`, or a struct of those

    def panel(self, columns: int, rows: int = Target.LOWEST_TILE) -> int:
        """The width of the panels, as equal as can be, that a product with these columns and rows is cut into."""
        vectors = maximum(1, ceil_div(columns, self.lanes))
        widest = sum([height >= minimum(rows, Target.LOWEST_TILE) for height in self.tile_rows])
        return even_block(vectors, widest) * self.lanes


@cache
def table(isa: int, itemsize: int) -> Table:
    return Table(native.table_address(isa, itemsize), FLOAT32 if itemsize == 4 else FLOAT64)


@cache
def narrow_table(isa: int, form: Form) -> Table:
    return Table(form.address, WORDS[form.precision], table(isa, 4))
