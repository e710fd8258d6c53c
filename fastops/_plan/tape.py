"""Writes a plan's symbolic sizes and guards as the steps that kernels/host/sizes.c takes before a run."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastops._core import native
from fastops._support.symbolic import Size, Symbols

OPERATIONS = {name: number for number, name in enumerate(native.TAPE_OPERATIONS)}
NAMES = {
    "+": "add", "*": "multiply", "//": "floor_divide", "ceil_div": "ceil_divide", "/": "divide", "**": "power",
    "<": "less", "<=": "less_equal", "==": "equal", "!=": "not_equal", "&": "and", "|": "or", "^": "xor", "<<": "shift",
}  # fmt: skip
ROUNDING = ("single", "floor", "two_singles")  # they take only reals


class Tape:
    """Collects the numbers that a program reads. Without symbols they are all plain, and there are no steps."""

    def __init__(self, symbols: Symbols | None) -> None:
        self.symbols = symbols
        self._outputs: list[Any] = [0]
        self._places: dict[object, int] = {}  # among those
        self._steps: list[tuple[int, int, int, int]] = []
        self._constants: dict[bytes, int] = {}  # their registers count down from -1 until the tape is finished
        self._registers: dict[Any, int] = {}

    @property
    def nbytes(self) -> int:
        return 24 * len(self._steps) + 8 * len(self._outputs)

    def index_of(self, number: Any, is_float: bool = False) -> int:
        """Its place among the program's sizes, or 0 unless it is symbolic."""
        if type(number) is not Size or self.symbols is None:  # a plain program takes its number, and so fixes it
            return 0
        if (key := (number.key, is_float)) not in self._places:
            self._places[key] = self.append([number * 1.0 if is_float else math.floor(number)])
        return self._places[key]

    def append(self, words: Sequence[Any]) -> int:
        """Puts int64s or doubles side by side among the program's sizes, and returns the first one's place."""
        self._outputs += words
        return len(self._outputs) - len(words)

    def singles(self, numbers: Sequence[Any]) -> list[Size]:
        """Words that hold these as float32."""
        assert self.symbols is not None
        return [Size(self.symbols, "two_singles", pair, 0) for pair in zip(numbers[::2], [*numbers[1::2], 0.0])]

    def finish(self) -> native.Tape | None:
        """The guards come first, so that sizes which belong to another plan are refused soon."""
        if (symbols := self.symbols) is None:
            return None
        fixed = [(size, size.example, condition) for size, condition, _ in symbols.fixes]
        for guard in *fixed, *symbols.guards.values():
            self._step("require", *map(self._register, guard))
        outputs = np.array([self._register(x) for x in self._outputs], np.int32)
        steps, words = np.array(self._steps, np.int32).reshape(-1, 4), symbols.word_count
        for registers in outputs, steps[:, 1:]:  # the constants go between the words and the results
            registers[...] = np.where(
                registers < 0, words + ~registers, registers + (registers >= words) * len(self._constants)
            )
        blocks = int((steps[:, 0] == OPERATIONS["place"]).sum())
        return native.Tape(words, b"".join(self._constants), steps.tobytes(), outputs.tobytes(), blocks)

    def _register(self, x: Any) -> int:
        if type(x) is not Size:
            bits = struct.pack("d" if isinstance(x, float) else "q", x)
            return self._constants.setdefault(bits, ~len(self._constants))
        if x.key not in (registers := self._registers):
            pending, missing = [x], {x.number: x}
            for size in pending:
                for each in size.operands:
                    if type(each) is Size and each.key not in registers and each.number not in missing:
                        pending.append(missing.setdefault(each.number, each))
            for number in sorted(missing):  # so each comes after its operands
                size = missing[number]
                registers[size.key] = size.operands[0] if size.symbol == "word" else self._calculate(size)
        return registers[x.key]

    def _calculate(self, size: Size) -> int:
        name, operands = NAMES.get(size.symbol, size.symbol), size.operands
        if name == "select":
            operand = self._real if size.kind is float else self._register
            return self._step(name, self._register(operands[0]), *map(operand, operands[1:]))
        if size.kind is float or name in ROUNDING or (size.kind is bool and any(map(_is_real, operands))):
            return self._step(name if name in ROUNDING else f"real_{name}", *map(self._real, operands))
        return self._step(name, *map(self._register, operands))

    def _real(self, x: Any) -> int:
        if type(x) is not Size or x.kind is float:
            return self._register(x if type(x) is Size else float(x))
        if (key := (x.key, float)) not in self._registers:
            self._registers[key] = self._step("to_real", self._register(x))
        return self._registers[key]

    def _step(self, name: str, a: int, b: int = 0, c: int = 0) -> int:
        assert self.symbols is not None
        self._steps.append((OPERATIONS[name], a, b, c))
        return self.symbols.word_count + len(self._steps) - 1


def _is_real(x: Any) -> bool:
    return (x.kind if type(x) is Size else type(x)) is float
