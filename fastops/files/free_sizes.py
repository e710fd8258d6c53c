"""The symbolic sizes of an export. A file has no guards, so what would need one is refused, or is a requirement."""

import math
from collections.abc import Hashable
from types import TracebackType
from typing import Any

import numpy as np

from fastops._support import symbolic
from fastops._support.size import UFUNCS
from fastops._support.symbolic import Size, Symbols
from fastops._trace import traced
from fastops._trace.tracer import users_caller

STORED_OPERATORS = ("+", "*", "//", "/", "**", "least", "most", "floor")
GROWTH = 1024  # of every free axis, in a second sample that tells sizes apart which are equal in the example
_ADVICE = "If the axis is always the same, leave it out of dynamic"


class FreeSizes(Symbols):
    def __init__(self) -> None:
        super().__init__()
        self.axes: list[tuple[int, int]] = []  # the input and the axis of each word
        self.requirements: dict[Hashable, tuple[Any, Any]] = {}  # pairs that must be equal
        self._grown: list[int] = []

    def axis(self, number: int, axis: int, example: int) -> Size:
        size = self.word(example)
        size.bounds = 0, math.inf
        self.axes.append((number, axis))
        self._grown.append(example + GROWTH)
        return size

    def counted(self, example: int) -> Size:
        """A size that depends on values. Its word comes after those of the axes."""
        size = self.word(example)
        size.bounds = 0, math.inf
        self._grown.append(example + GROWTH)
        return size

    def check_fixes(self) -> None:
        """Call it after the trace: np.zeros(n, like=x) asks for the number before it hands the call over."""
        for size, _, callers in self.fixes[:1]:
            error = TypeError(
                f"export: the free size {size} cannot become a Python number, as len, int, float, range and np.zeros "
                "make it. Compute with x.shape[0] itself, and make arrays of such a size from traced ones, as in "
                f"np.zeros((n, 8), like=x), np.arange(n, like=x) or F.detach(table)[:n]. {_ADVICE}"
            )
            frame, line = users_caller(callers) or callers[0]
            raise error.with_traceback(TracebackType(None, frame, -1, line))

    def decide(self, condition: Size) -> bool:
        raise _comparison(condition)

    def holds(self, condition: Size) -> bool:
        return bool(condition.example)

    def same(self, a: Any, b: Any) -> bool:
        return a is b

    def agree(self, a: Any, b: Any) -> bool:
        if symbolic.example(a) != symbolic.example(b):
            return False
        self.requirements[frozenset(map(symbolic.key, (a, b)))] = a, b
        return True

    def broadcast(self, sizes: list[Any]) -> Any:
        if len({symbolic.example(size) for size in sizes} - {1}) > 1:
            return None
        grown = symbolic.at(np.array(self._grown, np.int64).tobytes())
        samples = {symbolic.key(size): (symbolic.example(size), grown(size)) for size in sizes}
        widest = max(sizes, key=lambda n: (symbolic.example(n) != 1, type(n) is not Size, samples[symbolic.key(n)]))
        for size in sizes:
            is_alike = samples[symbolic.key(size)] == samples[symbolic.key(widest)]
            if is_alike or (symbolic.example(size) != 1 and type(widest) is not Size):
                symbolic.agree(size, widest)
            elif type(widest) is Size:  # either may be 1, but only `widest` may decide
                symbolic.agree(symbolic.minimum(size, symbolic.maximum(widest, 1)), size)
        return widest

    def text(self, size: Size, specification: str) -> str:
        return f"<{size.example}>"

    def divide(self, symbol: str, a: Any, b: Any) -> Any:
        if symbol == "//" and (isinstance(a, float) or isinstance(b, float)):
            return math.floor(a / b) * 1.0
        return -(-a // b) if symbol == "ceil_div" else self.apply(symbol, a, b)

    def remainder(self, a: Any, b: Any) -> Any:
        return a - a // b * b

    def power(self, a: Any, b: Any) -> Any:
        return self.apply("**", a, b)

    def single(self, size: Size) -> Any:
        return size

    def call_numpy(self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A size that meets an array becomes a traced value."""
        inputs = tuple(x.item() if isinstance(x, (np.ndarray, np.number)) and not x.ndim else x for x in inputs)
        if ufunc in UFUNCS and not keywords and all(isinstance(x, (int, float)) for x in inputs):
            return UFUNCS[ufunc](*inputs)
        return getattr(ufunc, method)(*(traced.lift(x) if type(x) is Size else x for x in inputs), **keywords)


def last_count(*numbers: Any) -> int:
    """The place, among the sizes that depend on values, of the last that these follow from, or a negative number."""
    sizes = [x for x in numbers if type(x) is Size]
    if not sizes:
        return -1
    assert isinstance(sizes[0].symbols, FreeSizes)
    return max(symbolic.words_behind(sizes)) - len(sizes[0].symbols.axes)


def parts(size: Size) -> tuple[Any, ...]:
    """The last step in calculating it: one of STORED_OPERATORS and two operands; or "axis", an input and its axis."""
    if size.symbol == "word":
        assert isinstance(size.symbols, FreeSizes)
        return "axis", *size.symbols.axes[size.operands[0]]
    if size.symbol == "sqrt":
        return "**", size.operands[0], 0.5
    if size.symbol not in STORED_OPERATORS:
        raise _comparison(size)
    return size.symbol, *size.operands


def _comparison(size: Size) -> TypeError:
    free = next((x for x in size.operands if type(x) is Size), size)
    return TypeError(f"export: a comparison or a branch cannot follow the free size {free}. {_ADVICE}")
