"""The int64s that describe a call: its signature, and then its int arguments. Those that change become symbolic."""

import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastops._run.arguments import Arrays, StaticArguments
from fastops._support import symbolic
from fastops._support.arrays import ArraySpec, Shape
from fastops._support.symbolic import Size, Symbols


class Call(NamedTuple):
    """What is traced and planned for. With symbols, its arrays are ArraySpecs, and some of its ints may be Sizes."""

    arrays: Arrays
    static: StaticArguments | None = None
    symbols: Symbols | None = None
    is_watched: bool = True  # else its trace gets no guards on outside state, and is only for comparing


def words_of(signature: bytes, static: StaticArguments | None) -> bytes:
    return signature + struct.pack(f"{len(static.ints)}q", *static.ints) if static and static.ints else signature


def numbers_in(words: bytes) -> list[int]:
    return memoryview(words).cast("q").tolist()


class History:
    """Which words have changed. Those that have always been equal share a group, and group 0 has never changed."""

    def __init__(self, words: bytes) -> None:
        self._first = numbers_in(words)
        self.groups = [0] * len(self._first)

    def add(self, words: bytes) -> bool:
        """Returns whether there are more groups now."""
        before = max(self.groups)
        groups: dict[tuple[int, int, int], int] = {}
        self.groups = [
            groups.setdefault((group, first, now), len(groups) + 1) if group or now != first else 0
            for group, first, now in zip(self.groups, self._first, numbers_in(words), strict=True)
        ]
        return len(groups) > before


class Reader:
    """Goes through a call's words in order. It gives each as a number or as a Size, and guards what that assumes."""

    def __init__(self, symbols: Symbols, words: bytes, groups: Sequence[int], pinned: Collection[int] = ()) -> None:
        """The `pinned` groups stay numbers."""
        self._symbols, self._shared = symbols, dict[tuple[int, type], Size]()
        self._pending = zip(numbers_in(words), [0 if group in pinned else group for group in groups], strict=True)

    def call(self, call: Call) -> Call:
        arrays, static = call.arrays, call.static
        self.skip()
        specs = tuple([self.array(x) for x in arrays])
        if static:  # a counter passes 0 and 1 on its way
            static = static._replace(ints=tuple([self.number(least=0 if n >= 0 else None) for n in static.ints]))
        return Call(specs, static, self._symbols)

    def skip(self) -> int:
        """Passes a word that needs no guard, and gives the example's."""
        return self._symbols.word(next(self._pending)[0]).example

    def number(self, least: int | None = 2) -> Any:
        """Below `least` it stays a number. Sizes of 0 and 1 take shortcuts and broadcast, so they have plans apart."""
        value, group = next(self._pending)
        return self._shared_size(self._symbols.word(value), group if least is None or value >= least else 0, least)

    def real(self) -> Any:
        bits, group = next(self._pending)
        return self._shared_size(self._symbols.word(*struct.unpack("d", struct.pack("q", bits))), group, None)

    def array(self, x: np.ndarray | None, shape: Shape | None = None) -> ArraySpec | None:
        """It must have `shape`, if that is given."""
        self.skip()
        if x is None:
            return None
        sizes, strides = [], []
        for axis in range(x.ndim):
            if shape is None:
                sizes.append(self.number())
            else:
                sizes.append(shape[axis])
                symbolic.agree(self._symbols.word(next(self._pending)[0]), shape[axis])
            stride, group = next(self._pending)
            strides.append((self._symbols.word(stride), group))
        return ArraySpec(tuple(sizes), self._strides(x, sizes, strides), x.dtype)

    def _strides(self, x: np.ndarray, sizes: list[Any], words: list[tuple[Size, int]]) -> Shape:
        """A stride that leaves no gap after the faster axes follows from those."""
        strides: list[Any] = [0] * x.ndim
        dense = x.itemsize
        for axis in sorted(range(x.ndim), key=lambda axis: (abs(x.strides[axis]), x.shape[axis] > 1)):
            word, group = words[axis]
            if group and word.example == symbolic.example(dense):
                strides[axis] = dense
                symbolic.agree(word, dense)
            else:
                strides[axis] = word if group and word.example else self._shared_size(word, 0, None)
            if x.shape[axis] > 1 and word.example:
                dense = strides[axis] * sizes[axis]
        return tuple(strides)

    def _shared_size(self, word: Size, group: int, least: int | None) -> Any:
        if not group:
            self._symbols.require(word, word.example)
            return word.example
        size = self._shared.setdefault((group, word.kind), word)
        symbolic.agree(word, size)
        if least is not None:
            symbolic.holds(size >= least)
        return size
