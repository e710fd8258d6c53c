"""Symbolic sizes, which stand for the free axes while a model is exported.

A `Size` stands where an int would, in shapes and attributes, and remembers how it follows from the free axes. It is a
polynomial, so that (8 n) // n is the int 8. The functions here take ints too.

The package's own code may compare sizes, and gets the example's answer, so `<` is for checks alone. An equality that
holds only by the example becomes a *requirement* of the exported model. So a shape check needs no change, and a
shortcut that should have asked `same` makes a model that refuses other sizes, not a wrong one. Users' code may not
compare them.
"""

from __future__ import annotations

import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np

Terms = tuple[tuple[tuple[int, ...], int], ...]  # each product of atoms, by their numbers, with its coefficient
GROWTH = 1024  # of every free axis, in the second sample of a size
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "/": lambda a, b: a / b if b else a * math.inf,  # as in NumPy, since a batch may be empty
    "**": math.pow,
    "least": min,
    "most": max,
    "floor": lambda a, _: math.floor(a),
}
_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv,
    np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.power: operator.pow, np.sqrt: lambda n: n**0.5,
    np.minimum: lambda a, b: minimum(a, b), np.maximum: lambda a, b: maximum(a, b),
}  # fmt: skip


class Atom(NamedTuple):
    """What a polynomial cannot express: one of OPERATORS, or the "axis" `b` of input `a`."""

    symbol: str
    a: Any
    b: Any
    samples: tuple[float, float]  # in the example, and with all free axes grown
    natural: bool  # it is an int, and never negative


class Symbols:
    """The symbols of one export. `lift` makes a traced value of a size that meets an array."""

    def __init__(self, lift: Callable[[Size], Any]) -> None:
        self.lift, self.atoms = lift, list[Atom]()
        self.requirements: dict[Hashable, tuple[Any, Any]] = {}  # pairs that must be equal
        self._numbers: dict[Hashable, int] = {}

    def axis(self, number: int, axis: int, example: int) -> Size:
        return self.size_of(Atom("axis", number, axis, (example, example + GROWTH), True))

    def size_of(self, atom: Atom) -> Size:
        number = self._numbers.setdefault((atom.symbol, key(atom.a), key(atom.b)), len(self.atoms))
        if number == len(self.atoms):
            self.atoms.append(atom)
        return Size(self, (((number,), 1),))

    def polynomial(self, terms: Iterable[tuple[tuple[int, ...], int]]) -> Any:
        total = Counter[tuple[int, ...]]()
        for atoms, coefficient in terms:
            total[tuple(sorted(atoms))] += coefficient
        kept = tuple(sorted(term for term in total.items() if term[1]))
        return Size(self, kept) if any(atoms for atoms, _ in kept) else total[()]


def _arithmetic(formula: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(a: Any, b: Any) -> Any:
        a, b = (int(x) if isinstance(x, (int, np.integer, np.bool_)) else x for x in (a, b))
        a, b = (float(x) if isinstance(x, np.floating) else x for x in (a, b))
        return formula(a, b) if all(isinstance(x, (int, float, Size)) for x in (a, b)) else NotImplemented

    return forward, lambda a, b: forward(b, a)


def _ordering(compare: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(size: Size, other: Any) -> Any:
        if not isinstance(other, (int, float, np.number, Size)):
            return NotImplemented
        size._refuse_users()
        return compare(size.example, example(other))

    return method


class Size:
    __slots__ = ("example", "symbols", "grown", "terms")

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self.example, self.grown = (
            sum(factor * math.prod(symbols.atoms[atom].samples[sample] for atom in atoms) for atoms, factor in terms)
            for sample in (0, 1)
        )

    def parts(self) -> tuple[str, Any, Any]:
        """The last step in calculating it: a symbol as in an Atom, and two operands."""
        build, half, (atoms, factor) = self.symbols.polynomial, len(self.terms) // 2, self.terms[0]
        if half:
            return "+", build(self.terms[half:]), build(self.terms[:half])
        if factor != 1 or len(atoms) > 1:
            return "*", build([(atoms[:1], 1)]), build([(atoms[1:], factor)])
        return self.symbols.atoms[atoms[0]][:3]

    __add__, __radd__ = _arithmetic(lambda a, b: calculate("+", a, b))
    __sub__, __rsub__ = _arithmetic(lambda a, b: a + b * -1)
    __mul__, __rmul__ = _arithmetic(lambda a, b: calculate("*", a, b))
    __truediv__, __rtruediv__ = _arithmetic(lambda a, b: calculate("/", a, b))
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: calculate("//", a, b))
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b)
    __pow__, __rpow__ = _arithmetic(
        lambda a, b: math.prod([a] * b) if type(b) is int and 0 <= b <= 8 else calculate("**", a, b)
    )
    __lt__, __le__, __gt__, __ge__ = map(_ordering, (operator.lt, operator.le, operator.gt, operator.ge))

    def __neg__(self) -> Any:
        return self * -1

    def __floor__(self) -> Any:
        return self if is_whole(self) else calculate("floor", self, 0)

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        inputs = tuple(x.item() if isinstance(x, (np.ndarray, np.number)) and not x.ndim else x for x in inputs)
        if ufunc in _UFUNCS and not kwargs and all(isinstance(x, (int, float, Size)) for x in inputs):
            return _UFUNCS[ufunc](*inputs)
        return getattr(ufunc, method)(*(self.symbols.lift(x) if isinstance(x, Size) else x for x in inputs), **kwargs)

    def __eq__(self, other: object) -> Any:
        return self._equals(other)

    def __ne__(self, other: object) -> Any:
        equal = self._equals(other)
        return equal if equal is NotImplemented else not equal

    def _equals(self, other: Any) -> Any:
        """It counts as neither 0 nor 1, for which there are many shortcuts: so the example may have a batch of one."""
        if not isinstance(other, (int, float, np.number, Size)):
            return NotImplemented
        if same(self, other):
            return True
        self._refuse_users(depth=3)
        return (isinstance(other, Size) or other not in (0, 1)) and agree(self, other)

    def __hash__(self) -> int:
        return hash(self.example)

    def __bool__(self) -> bool:
        self._refuse_users()
        return True

    def _refuse_users(self, depth: int = 2) -> None:
        if not sys._getframe(depth).f_globals.get("__name__", "").startswith("fastops."):
            raise TypeError(f"export: a comparison or a branch cannot follow the free size {self}. {_FIX}")

    def __index__(self) -> NoReturn:
        raise TypeError(
            f"export: the free size {self} cannot become a Python number, as len, int, float, range and np.zeros make "
            "it. Compute with x.shape[0] itself, and make arrays of such a size from traced ones, as in "
            f"np.zeros_like(x, shape=(n, 8)) or F.detach(table)[:n]. {_FIX}"
        )

    __int__ = __float__ = __round__ = __index__

    def __deepcopy__(self, _: object) -> Size:
        return self  # it never changes

    def __repr__(self) -> str:
        return f"<{self.example}>"


_FIX = "If the axis is always the same, leave it out of dynamic"


def key(x: Any) -> Hashable:
    """Equal for sizes that are equal whatever the free axes are, and for tuples of those."""
    return ("size", x.terms) if isinstance(x, Size) else tuple(map(key, x)) if isinstance(x, tuple) else repr(x)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are always equal."""
    if a is b:
        return True
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Size) or isinstance(b, Size):
        return key(a) == key(b)
    return a == b


def agree(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes that must be equal are, in the example."""
    if a is b:
        return True
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(agree, a, b))
    if example(a) != example(b):
        return False
    if not same(a, b):
        (a if isinstance(a, Size) else b).symbols.requirements[frozenset(map(key, (a, b)))] = a, b
    return True


def example(x: Any) -> Any:
    return x.example if isinstance(x, Size) else x


def is_symbolic(*numbers: Any) -> bool:
    return any(isinstance(number, Size) for number in numbers)


def is_whole(x: Any) -> bool:
    return isinstance(example(x), (int, np.integer)) and not isinstance(x, bool)


def is_natural(x: Any) -> bool:
    """Whether it is known never to be negative."""
    if not isinstance(x, Size):
        return is_whole(x) and x >= 0
    return all(factor >= 0 and all(x.symbols.atoms[atom].natural for atom in atoms) for atoms, factor in x.terms)


def minimum(a: Any, b: Any) -> Any:
    return calculate("least", a, b)


def maximum(a: Any, b: Any) -> Any:
    return calculate("most", a, b)


def calculate(symbol: str, a: Any, b: Any) -> Any:
    if not (isinstance(a, Size) or isinstance(b, Size)):
        return OPERATORS[symbol](a, b)
    a, b = (int(x) if isinstance(x, bool) else x for x in (a, b))
    symbols, whole = (a if isinstance(a, Size) else b).symbols, is_whole(a) and is_whole(b)
    if whole and symbol == "+":
        return symbols.polynomial(_terms(a) + _terms(b))
    if whole and symbol == "*":
        return symbols.polynomial((x + y, m * n) for x, m in _terms(a) for y, n in _terms(b))
    if whole and symbol == "//" and len(_terms(b)) == 1 and not same(quotient := _divisible_part(symbols, a, b), 0):
        return quotient + (a - quotient * b) // b
    if whole and symbol in ("least", "most") and (is_natural(a - b) or is_natural(b - a)):
        return a if is_natural(a - b) == (symbol == "most") else b
    if symbol == "//" and not whole:
        return math.floor(a / b) * 1.0
    if symbol == "//" and same(a, 0):
        return 0
    first, second = (OPERATORS[symbol](*pair) for pair in zip(_samples(a), _samples(b)))
    natural = (
        whole and symbol in ("//", "least", "most") and (any if symbol == "most" else all)(map(is_natural, (a, b)))
    )
    samples = (first, second) if whole or symbol == "floor" else (float(first), float(second))
    return symbols.size_of(Atom(symbol, a, b, samples, natural))


def _terms(x: Any) -> Terms:
    return x.terms if isinstance(x, Size) else (((), int(x)),)


def _samples(x: Any) -> tuple[float, float]:
    return (x.example, x.grown) if isinstance(x, Size) else (x, x)


def _divisible_part(symbols: Symbols, a: Any, b: Any) -> Any:
    """What a // b is without dividing any atom, for a `b` of one term."""
    ((divisors, size),) = _terms(b)
    return symbols.polynomial(
        (tuple((Counter(atoms) - Counter(divisors)).elements()), factor // size)
        for atoms, factor in _terms(a)
        if Counter(divisors) <= Counter(atoms) and (factor % size == 0 or not atoms)
    )


def broadcast(sizes: Iterable[Any]) -> Any:
    """The size that these broadcast to, or None."""
    others = [size for size in sizes if not same(size, 1)]
    if len({example(size) for size in others} - {1}) > 1:
        return None
    widest = max(others, key=lambda size: (example(size) != 1, not isinstance(size, Size), _samples(size)), default=1)
    for size in others:
        if _samples(size) == _samples(widest) or (example(size) != 1 and not isinstance(widest, Size)):
            agree(size, widest)
        elif isinstance(widest, Size):  # either may be 1, but only `widest` may decide
            agree(minimum(size, maximum(widest, 1)), size)
    return widest


def from_start(index: Any, size: Any) -> Any:
    """An index that counts from the end if it is negative."""
    return index + size * minimum(maximum(-index, 0), 1) if not is_natural(index) else index


def sliced(size: Any, item: slice) -> tuple[Any, Any, int]:
    """The start, the count and the step of a slice."""
    if not is_symbolic(size, item.start, item.stop):
        places = range(size)[item]
        return places[0] if places else 0, len(places), places.step if len(places) > 1 else 1
    step = range(0)[:: item.step].step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        given = given if isinstance(given, Size) and is_whole(given) else operator.index(given)
        place = from_start(given, size)
        return minimum(place, high) if is_natural(given) else maximum(minimum(place, high), low)

    if step > 0:
        start = bound(item.start, low)
        return start, maximum((bound(item.stop, high) - start + step - 1) // step, 0), step
    start = bound(item.start, high)
    return maximum(start, 0), maximum((start - bound(item.stop, low) - step - 1) // -step, 0), step
