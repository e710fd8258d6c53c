"""The kernel tables as the planner sees them."""

import re
from functools import cache
from typing import NamedTuple

from fastops._core import native
from fastops._plan.target import Target


class Kernel(NamedTuple):
    address: int
    fields: dict[str, int]  # name -> word
    floats: frozenset[str]
    pointers: tuple[tuple[str, bool], ...]  # each with whether the kernel writes through it: it is not const


class Table:
    """The kernels and register tiles of one instruction set and dtype."""

    def __init__(self, isa: int, itemsize: int) -> None:
        self.lanes, self.wide_lanes, self.tile_rows, self._entries = native.read_table(isa, itemsize)
        self.itemsize = itemsize
        self.operations = {name: number for number, name in enumerate(self._entries["operations"][0].split())}
        self._kernels: dict[str, Kernel] = {}

    def kernel_names(self) -> list[str]:
        return [name for name, (_, _, address) in self._entries.items() if address]

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            declaration, size, address = self._entries[name]
            fields = self._parse(declaration)
            words = {field: word for word, (field, _) in enumerate(fields)}
            assert 8 * len(words) == size, f"{name}'s fields must be 8 bytes wide and have distinct names"
            floats = frozenset(field for field, kind in fields if kind == "double")
            pointers = tuple((field, kind == "*") for field, kind in fields if "*" in kind)
            self._kernels[name] = Kernel(address, words, floats, pointers)
        return self._kernels[name]

    def _parse(self, declaration: str) -> list[tuple[str, str]]:
        """The name and type of each field of a C struct, with records spelled out, and x[2] as x0 and x1.

        A pointer's type is "*" or "const *".
        """
        fields = []
        for const, kind, names in re.findall(r"(const )?(\w+) ([\w\s,*\[\]]+);", declaration):
            if kind in self._entries:
                fields += self._parse(self._entries[kind][0])
                continue
            for star, name, count in re.findall(r"(\*?)(\w+)(?:\[(\d+)\])?", names):
                spelled = [f"{name}{index}" for index in range(int(count))] if count else [name]
                fields += [(each, f"{const}*" if star else kind) for each in spelled]
        return fields

    def panel(self, columns: int, rows: int = Target.LOWEST_TILE) -> int:
        """The width of the panels, as equal as can be, that a product with these columns and rows is cut into."""
        vectors = max(1, -(-columns // self.lanes))
        widest = sum(height >= min(rows, Target.LOWEST_TILE) for height in self.tile_rows)
        panels = -(-vectors // widest)
        return -(-vectors // panels) * self.lanes


@cache
def table(isa: int, itemsize: int) -> Table:
    return Table(isa, itemsize)
