"""A number that follows from the sizes of a call's arguments, and the record of all that is calculated from them.

A `Size` stands where an int, a float or a bool would: in shapes, in attributes, and in the planner's block sizes. It
knows how it was calculated, and its value in the call that is being planned, the *example*. Arithmetic and comparisons
give more Sizes. Where Python needs an answer, the `Symbols` decide. For a plan, they give the example's, and keep a
*guard*: the plan serves only the sizes for which the answer is the same.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from math import inf
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from fastops._support import polynomials
from fastops._support.arithmetic import ANY_NUMBER, BOUNDS, COMPARISONS, OPERATORS, Bounds, kind_of
from fastops._support.polynomials import Terms

MOST_TERMS = 8  # a longer polynomial counts as an atom


class Guard(NamedTuple):
    size: Size
    value: Any
    condition: Any  # it counts only where this holds


class Fix(NamedTuple):
    """Python has needed a Size's number."""

    size: Size
    condition: Any
    callers: list[tuple[FrameType, int]]  # with their lines, innermost first; only for messages


def _binary(formula: Callable[[Symbols, Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(size: Size, other: Any) -> Any:
        return formula(size.symbols, size, other) if type(other) in _NUMBERS else _again(forward, size, other)

    def reflected(size: Size, other: Any) -> Any:
        return formula(size.symbols, other, size) if type(other) in _NUMBERS else _again(reflected, size, other)

    return forward, reflected


def _operator(symbol: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _binary(lambda symbols, a, b: symbols.apply(symbol, a, b))


def _again(method: Callable[..., Any], size: Size, other: Any) -> Any:
    """With the plain number, if `other` is of a subclass, as an enum's member is."""
    if not isinstance(other, (int, float)):
        return NotImplemented
    return method(size, int(other) if isinstance(other, int) else float(other))


def _of_number(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda size, *others: function(size.symbols.fix(size), *others)


class Size:
    """`isinstance` takes it for a number of its `kind`; `type(x) is Size` tells it from one."""

    __slots__ = ("bounds", "example", "key", "kind", "number", "operands", "symbol", "symbols", "terms")

    def __init__(
        self, symbols: Symbols, symbol: str, operands: tuple[Any, ...], example: Any, bounds: Bounds = ANY_NUMBER
    ) -> None:
        self.symbols, self.symbol, self.operands, self.example, self.bounds = symbols, symbol, operands, example, bounds
        self.kind, self.number = type(example), len(symbols.sizes)
        self.key = object()  # stands for it in dicts, since its hash is its number's
        self.terms: Terms = (((self.number,), 1),)
        symbols.sizes.append(self)

    def value(self, words: memoryview, operands: list[Any]) -> Any:
        """What it is for other words, given what its operands are. The steps that only C takes give 0."""
        if self.symbol == "word":
            return (words.cast("B").cast("d") if self.kind is float else words)[operands[0]]
        return self.kind(OPERATORS[self.symbol](*operands)) if self.symbol in OPERATORS else 0

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    __add__, __radd__ = _operator("+")
    __mul__, __rmul__ = _operator("*")
    __and__, __rand__ = _operator("&")
    __or__, __ror__ = _operator("|")
    __xor__, __rxor__ = _operator("^")
    __lshift__, __rlshift__ = _operator("<<")
    __lt__, __gt__ = _operator("<")
    __le__, __ge__ = _operator("<=")
    __eq__, __ne__ = _operator("==")[0], _operator("!=")[0]
    __sub__, __rsub__ = _binary(lambda symbols, a, b: a + b * -1)
    __truediv__, __rtruediv__ = _binary(lambda symbols, a, b: symbols.divide("/", a, b))
    __floordiv__, __rfloordiv__ = _binary(lambda symbols, a, b: symbols.divide("//", a, b))
    __mod__, __rmod__ = _binary(lambda symbols, a, b: symbols.remainder(a, b))
    __divmod__, __rdivmod__ = _binary(lambda symbols, a, b: (a // b, a % b))
    __rshift__, __rrshift__ = _binary(lambda symbols, a, b: a // (1 << b))
    __pow__, __rpow__ = _binary(
        lambda symbols, a, b: math.prod([a] * b) if _is_small_power(a, b) else symbols.power(a, b)
    )

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self * 1

    def __abs__(self) -> Any:
        return self.symbols.apply("most", self, -self)

    def __invert__(self) -> Any:
        return -1 - self

    def __floor__(self) -> Any:
        return self.symbols.apply("floor", self, 0) if self.kind is float else +self

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def bit_length(self) -> Any:
        return self.symbols.apply("bit_length", self, 0)

    def __bool__(self) -> bool:
        condition = self if self.kind is bool else self != 0
        return condition if type(condition) is bool else self.symbols.decide(condition)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(hasattr(type(x), "_in_trace") for x in inputs):
            return NotImplemented
        return self.symbols.call_numpy(ufunc, method, inputs, keywords)

    # All else needs the number.

    def __int__(self) -> int:
        whole = math.floor(self) if self.kind is float and self.bounds[0] >= 0 else self
        return int(self.symbols.fix(whole))

    __index__, __float__, __round__ = _of_number(operator.index), _of_number(float), _of_number(round)
    __hash__, __trunc__ = _of_number(hash), __int__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.symbols.fix(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return getattr(self.symbols.fix(self), name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.kind, (self.symbols.fix(self),)

    def __deepcopy__(self, _: object = None) -> Size:
        return self  # it never changes

    __copy__ = __deepcopy__

    def __format__(self, specification: str) -> str:
        return self.symbols.text(self, specification)

    def __repr__(self) -> str:
        return format(self)


_NUMBERS = {int, float, bool, Size}
UFUNCS: dict[np.ufunc, Callable[..., Any]] = {  # those that keep single numbers symbolic
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv,
    np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.power: operator.pow,
    np.less: operator.lt, np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
    np.equal: operator.eq, np.not_equal: operator.ne, np.sqrt: lambda n: calculate("sqrt", n, 0),
    np.minimum: lambda a, b: calculate("least", a, b), np.maximum: lambda a, b: calculate("most", a, b),
}  # fmt: skip


def _is_small_power(a: Any, b: Any) -> bool:
    return type(b) is int and 0 <= b <= 8 and a.kind is not float


def calculate(symbol: str, a: Any, b: Any) -> Any:
    """One of OPERATORS, on Sizes or plain numbers."""
    size = a if type(a) is Size else b if type(b) is Size else None
    return OPERATORS[symbol](a, b) if size is None else size.symbols.apply(symbol, a, b)


def _bounds(x: Any) -> Bounds:
    return x.bounds if type(x) is Size else (x, x)


def _terms(x: Any) -> Terms:
    return x.terms if type(x) is Size else polynomials.constant(int(x))


class Symbols:
    """The Sizes of one plan. They follow from its *words*: the int64s that describe a call."""

    def __init__(self) -> None:
        self.sizes: list[Size] = []  # by their numbers, so each comes after its operands
        self.guards: dict[Hashable, Guard] = {}
        self.fixes: list[Fix] = []  # they become guards, unless they are taken back
        self.word_count = 0
        self.condition: Any = True  # under which the present calculation counts
        self.remembered: dict[Hashable, Any] = {}  # results of the planner's functions, under that condition
        self.is_open = True  # afterwards a Size that some code has kept is just its example
        self._known: dict[Hashable, Any] = {}  # by how a Size is calculated, and by its polynomial
        self._assumed: dict[object, bool] = {}
        self._trunk: tuple[int, int, dict[Hashable, Any]] | None = None  # the counts and `_known` when first closed

    def word(self, example: int | float) -> Size:
        self.word_count += 1
        return Size(self, "word", (self.word_count - 1,), example)

    # What Python may ask. An export answers otherwise.

    def decide(self, condition: Size) -> bool:
        """The answer that a branch takes."""
        if condition.key in self._assumed:
            return self._assumed[condition.key]
        if self.is_open and condition.bounds[0] != condition.bounds[1]:
            self.require(condition, condition.example)
        return condition.example

    def holds(self, condition: Size) -> bool:
        """The answer for a check, which raises if it fails."""
        return self.decide(condition)

    def same(self, a: Any, b: Any) -> bool:
        """Whether a shortcut for equal sizes may be taken."""
        return bool(a == b)

    def agree(self, a: Any, b: Any) -> bool:
        """Whether sizes that must be equal are."""
        return bool(a == b)

    def broadcast(self, sizes: list[Any]) -> Any:
        """The size that these broadcast to, or None. None of them is the same as 1."""
        widest = next((size for size in sizes if type(size) is not Size), sizes[0])
        return widest if all([size == widest for size in sizes]) else None

    def fix(self, size: Any) -> Any:
        """The number itself."""
        if type(size) is not Size:
            return size
        if self.is_open and size.bounds[0] != size.bounds[1]:
            callers, frame = list[tuple[FrameType, int]](), sys._getframe(1)
            while frame.f_back and len(callers) < 40:
                callers.append((frame, frame.f_lineno))
                frame = frame.f_back
            self.fixes.append(Fix(size, self.condition, callers))
        return size.example

    def text(self, size: Size, specification: str) -> str:
        return format(self.fix(size), specification)

    def divide(self, symbol: str, a: Any, b: Any) -> Any:
        if not b:
            raise ZeroDivisionError("division by zero")
        if symbol == "//" and (isinstance(a, float) or isinstance(b, float)):
            return self.fix(a) // self.fix(b)
        return self.apply(symbol, a, b)

    def remainder(self, a: Any, b: Any) -> Any:
        return self.fix(a) % self.fix(b) if isinstance(a, float) or isinstance(b, float) else a - a // b * b

    def power(self, a: Any, b: Any) -> Any:
        if (isinstance(a, float) or isinstance(b, float)) and a > 0:
            return self.apply("**", a, b)
        return self.fix(a) ** self.fix(b)

    def single(self, size: Size) -> Any:
        """Rounded to float32."""
        return self.apply("single", size, 0)

    def call_numpy(self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        wide = [
            x.item() if getattr(x, "shape", None) == () and x.dtype in (np.int64, np.float64) else x for x in inputs
        ]
        if ufunc in UFUNCS and method == "__call__" and not keywords and _NUMBERS.issuperset(map(type, wide)):
            return UFUNCS[ufunc](*wide)
        return getattr(ufunc, method)(*map(self.fix, inputs), **keywords)

    # Guards.

    def require(self, size: Size, value: Any) -> None:
        """`value` is the example's."""
        condition = self.condition
        if condition is True:
            self.guards[size.key] = Guard(size, value, True)
            if self._trunk is None:  # a branch's guards do not hold for its siblings
                self._learn(size, value)
        elif size.key not in self.guards:
            self.guards[size.key, condition.key] = Guard(size, value, condition)

    def _learn(self, size: Size, value: Any) -> None:
        size.bounds = value, value
        if size.symbol not in COMPARISONS or not all(isinstance(x, int) for x in size.operands):
            return
        (a, b), symbol = size.operands, size.symbol
        if symbol in ("==", "!=") and value != (symbol == "=="):
            return
        gap = int((symbol == "<") == value and symbol not in ("==", "!="))  # the lower is at most the upper less this
        for lower, upper in [(a, b), (b, a)] if symbol in ("==", "!=") else [(a, b) if value else (b, a)]:
            if type(lower) is Size:
                lower.bounds = lower.bounds[0], min(lower.bounds[1], _bounds(upper)[1] - gap)
            if type(upper) is Size:
                upper.bounds = max(upper.bounds[0], _bounds(lower)[0] + gap), upper.bounds[1]

    @contextmanager
    def assuming(self, condition: Size, outcome: bool) -> Iterator[None]:
        """What the block calculates counts only where the condition has this outcome, whatever the example's is."""
        before = self.condition, self.remembered
        self.condition, self.remembered = (condition ^ (not outcome)) & self.condition, dict(self.remembered)
        self._assumed[condition.key] = outcome
        try:
            yield
        finally:
            self.condition, self.remembered = before
            self._assumed.pop(condition.key, None)

    def branch(self, words: memoryview) -> None:
        """Starts another program that follows a finished one, with its `words` as the example. It forgets all that
        earlier such programs have calculated, since their guards are not its own."""
        assert self._trunk is not None
        count, self.word_count, known = self._trunk
        del self.sizes[count:]
        self._known, self.guards, self.fixes, self.remembered, self.is_open = dict(known), {}, [], {}, True
        for size in self.sizes:
            size.example = size.value(words, [x.example if type(x) is Size else x for x in size.operands])

    def close(self) -> None:
        self._trunk = self._trunk or (len(self.sizes), self.word_count, self._known)
        self._known, self.guards, self.fixes, self.remembered, self.is_open = {}, {}, [], {}, False

    # Calculating.

    def apply(self, symbol: str, a: Any, b: Any, *more: Any) -> Any:
        key = (
            symbol,
            a.key if type(a) is Size else a if type(a) is int else repr(a),
            b.key if type(b) is Size else b if type(b) is int else repr(b),
        )
        if more:
            key += (more[0].key if type(more[0]) is Size else repr(more[0]),)  # type: ignore[assignment]
        found = self._known.get(key)
        if found is None:
            found = self._calculated(symbol, [*map(self._operand, (a, b, *more))])
            if self.is_open:
                self._known[key] = found
        return found

    def _operand(self, x: Any) -> Any:
        if type(x) is not Size:
            return x.item() if isinstance(x, np.generic) else x
        if x.symbols is not self or not self.is_open:
            return x.symbols.fix(x)
        return x.example if x.bounds[0] == x.bounds[1] else x

    def _calculated(self, symbol: str, operands: list[Any]) -> Any:
        a, b = operands[-2:]
        kinds = a.kind if type(a) is Size else type(a), b.kind if type(b) is Size else type(b)
        kind = kind_of(symbol, *kinds)
        example = kind(OPERATORS[symbol](*[x.example if type(x) is Size else x for x in operands]))
        if type(a) is not Size and type(b) is not Size and type(operands[0]) is not Size:
            return example
        terms = None
        if float not in kinds:
            if symbol == "+" or symbol == "*":
                terms = (polynomials.add if symbol == "+" else polynomials.multiply)(_terms(a), _terms(b))
                if not terms or not terms[-1][0]:
                    return example
                if len(terms) == 1 and terms[0][1] == 1 == len(terms[0][0]) and self.sizes[terms[0][0][0]].kind is int:
                    return self.sizes[terms[0][0][0]]
                if terms in self._known:
                    return self._known[terms]
            elif (simpler := self._simplified(symbol, a, b, kind)) is not None:
                return simpler
        first, second = _bounds(a), _bounds(b)
        if (chosen := _chosen(symbol, operands, first, second)) is not None:
            return chosen if isinstance(chosen, float) == (kind is float) else chosen * 1.0
        low, high = BOUNDS[symbol](first, second) if symbol in BOUNDS else ANY_NUMBER
        if terms and len(terms) > 1:
            low = max(low, self._least(terms))
        if kind is bool:
            low, high = max(low, 0), min(high, 1)
        if low == high:
            return example
        size = Size(self, symbol, tuple(operands), example, (low, high))
        if terms and len(terms) <= MOST_TERMS:
            size.terms, self._known[terms] = terms, size
        return size

    def _simplified(self, symbol: str, a: Any, b: Any, kind: type) -> Any:
        """What the polynomials of two integers show of the result, or None."""
        if symbol in ("//", "ceil_div") and len(_terms(b)) == 1:
            quotient, left = polynomials.divide(_terms(a), _terms(b))
            if not left:
                return self.polynomial(quotient)
            if quotient and symbol == "//":
                return self.polynomial(quotient) + self.apply("//", self.polynomial(left), b)
        elif type(a) is type(b) is Size and (symbol in COMPARISONS or symbol in ("least", "most")):
            if len(a.terms) == len(b.terms) == 1 and a.terms[0][0] != b.terms[0][0]:
                return None
            ahead, behind = polynomials.add(a.terms, b.terms, -1), polynomials.add(b.terms, a.terms, -1)
            low, high = self._least(ahead), -self._least(behind)  # of a - b
            if kind is bool:
                low, high = BOUNDS[symbol]((low, high), (0, 0))
                return bool(low) if low == high else None
            if low >= 0 or high <= 0:
                return a if (low >= 0) == (symbol == "most") else b
        return None

    def _least(self, terms: Terms) -> Any:
        total = 0
        for atoms, coefficient in terms:
            for atom in atoms:
                low, high = self.sizes[atom].bounds
                if low < 0 or (coefficient < 0 and high == inf):
                    return -inf
                coefficient *= low if coefficient > 0 else high
            total += coefficient
        return total

    def polynomial(self, terms: Terms) -> Any:
        return sum([math.prod([self.sizes[atom] for atom in atoms], start=factor) for atoms, factor in terms])


def _chosen(symbol: str, operands: list[Any], first: Bounds, second: Bounds) -> Any:
    """The operand that is the result, if one always is."""
    a, b = operands[-2:]
    if symbol == "select":
        if type(operands[0]) is not Size:
            return a if operands[0] else b
        return a if a is b or (Size not in (type(a), type(b)) and a == b) else None
    if symbol in ("least", "most") and (first[1] <= second[0] or second[1] <= first[0]):
        return a if (first[1] <= second[0]) == (symbol == "least") else b
    if symbol in ("&", "|", "^") and isinstance(a, bool) and isinstance(b, bool):
        neutral = symbol == "&"
        return a if b is neutral else b if a is neutral else None
    return None
