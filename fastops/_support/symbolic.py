"""Functions of numbers that may be symbolic; see size.py.

Code that traces or plans is written once, for ints and Sizes alike. Each `if` on a Size costs a guard, and so perhaps
another plan: `minimum`, `maximum` and `select` cost none. An export has no guards, so code that it runs compares sizes
only by `same`, `agree` and `holds`.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import numpy as np

from fastops._support.size import Size, Symbols, calculate

__all__ = ["Size", "Symbols", "calculate"]

Function = TypeVar("Function", bound=Callable[..., Any])
Choice = TypeVar("Choice", bound=tuple[Any, ...])
PLANNING: ContextVar[Symbols | None] = ContextVar("the symbols of the plan that is being made", default=None)


def key(x: Any) -> Hashable:
    """Equal for sizes that are equal whatever the words are, and for tuples of those. Hashing it fixes nothing."""
    if type(x) is Size:
        return x.key
    if isinstance(x, tuple):
        return tuple([each if type(each) is int else key(each) for each in x])
    return repr(x) if isinstance(x, float) else x


CACHES: list[Any] = []  # of `cached`; they must be cleared if one of Target's numbers changes


def cached(function: Function) -> Function:
    """As `lru_cache`: a network repeats its layers. What follows from Sizes is kept only for their plan."""
    CACHES.append(plain := lru_cache(512)(function))

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if (symbols := PLANNING.get()) is None:
            return plain(*arguments)
        if (name := (function, key(arguments))) not in symbols.remembered:
            symbols.remembered[name] = function(*arguments)
        return symbols.remembered[name]

    return cast(Function, call)


def example(x: Any) -> Any:
    """No guard comes of this, so no result may depend on it."""
    return x.example if type(x) is Size else x


def at(words: bytes) -> Callable[[Any], Any]:
    """A function that gives what a Size, or a tuple that holds some, is in the call that these words describe."""
    known, numbers = dict[object, Any](), memoryview(words).cast("q")

    def value(x: Any) -> Any:
        if type(x) is not Size:
            parts = map(value, x) if isinstance(x, tuple) and words else None
            return x if parts is None else type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)
        pending = [x]
        while pending:
            size = pending[-1]
            if missing := [each for each in size.operands if type(each) is Size and each.key not in known]:
                pending += missing
            elif pending.pop().key not in known:
                known[size.key] = size.value(numbers, [known[o.key] if type(o) is Size else o for o in size.operands])
        return known[x.key]

    return value


def words_behind(sizes: Iterable[Size]) -> set[int]:
    """The places of the words that these follow from."""
    pending, seen = list(sizes), dict[object, Size]()
    while pending:
        if type(size := pending.pop()) is Size and size.key not in seen:
            seen[size.key] = size
            pending += size.operands
    return {size.operands[0] for size in seen.values() if size.symbol == "word"}


def is_symbolic(*numbers: Any) -> bool:
    return Size in map(type, numbers)


def is_whole(x: Any) -> bool:
    return isinstance(x, (int, np.integer)) and not isinstance(x, bool)


def is_natural(x: Any) -> bool:
    """Whether it is known never to be negative."""
    return is_whole(x) and (x.bounds[0] if type(x) is Size else x) >= 0


# Comparing.


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal, for a shortcut. In an export they must always be."""
    if a is b:
        return True
    if isinstance(a, tuple):
        # Plain numbers go first: if they differ, no guard is needed.
        is_possible = len(a) == len(b) and all([x == y for x, y in zip(a, b) if type(x) is type(y) is int])
        return is_possible and all(map(same, a, b))
    size = a if type(a) is Size else b if type(b) is Size else None
    return a == b if size is None else size.symbols.same(a, b)


def agree(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes that must be equal are. In an export that becomes a requirement of the file."""
    if a is b:
        return True
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(agree, a, b))
    size = a if type(a) is Size else b if type(b) is Size else None
    return a == b if size is None else size.symbols.agree(a, b)


def holds(condition: Any) -> bool:
    """For a check that raises. An export checks the example, since a loaded model checks its own sizes again."""
    return condition.symbols.holds(condition) if type(condition) is Size else bool(condition)


def keep_within(x: Any, least: Any, most: Any) -> None:
    """For a number whose example has been checked: the plan then serves no call in which it is out of that range."""
    holds(x >= least)
    holds(x <= most)


def is_empty(shape: Iterable[Any]) -> bool:
    """For a check or a shortcut. An export takes a free size not to be 0."""
    return any([same(size, 0) for size in shape])


def settled(x: Any) -> Any:
    """The number, for one that seldom changes, such as a logarithm. Each value has plans of its own."""
    if type(x) is Size and x == x.example:
        return x.example
    return x


def unfix(sizes: Sequence[Any]) -> None:
    """Takes back the latest fixes, if they are of these sizes: their numbers have been read, but not used."""
    for size in reversed(sizes):
        if type(size) is Size and (fixes := size.symbols.fixes) and fixes[-1].size is size:
            fixes.pop()


# Calculating without a branch.


def minimum(a: Any, b: Any) -> Any:
    if type(a) is Size or type(b) is Size:
        return calculate("least", a, b)
    return b if b < a else a


def maximum(a: Any, b: Any) -> Any:
    if type(a) is Size or type(b) is Size:
        return calculate("most", a, b)
    return b if b > a else a


def clipped(x: Any, low: Any, high: Any) -> Any:
    """`low` wins over `high`."""
    return maximum(minimum(x, high), low)


def select(condition: Any, yes: Any, no: Any) -> Any:
    if type(condition) is Size:
        return condition.symbols.apply("select", condition, yes, no)
    return yes if condition else no


def negation(condition: Any) -> Any:
    return condition ^ True


def best(choices: Iterable[Choice], cost: Callable[[Choice], Any]) -> tuple[Any, ...]:
    """As `min`, of tuples of numbers."""
    first, *others = {key(choice): choice for choice in choices}.values()
    chosen, lowest = tuple(first), cost(first) if others else 0
    for choice in others:
        is_better = (own := cost(choice)) < lowest
        chosen, lowest = tuple([select(is_better, *pair) for pair in zip(choice, chosen)]), minimum(lowest, own)
    return chosen


def single(x: Any) -> Any:
    """Rounded to float32."""
    return x.symbols.single(x) if type(x) is Size else calculate("single", x, 0)


def ceil_div(a: Any, b: Any) -> Any:
    if type(a) is Size or type(b) is Size:
        return (a if type(a) is Size else b).symbols.divide("ceil_div", a, b)
    return -(-a // b)


def round_up(a: Any, b: Any) -> Any:
    return -(-a // b) * b if type(a) is type(b) is int else ceil_div(a, b) * b


def even_block(total: Any, largest: Any, multiple: Any = 1) -> Any:
    """The size of the fewest nearly equal blocks, of about `largest` at most, that cover `total`."""
    if type(total) is type(largest) is type(multiple) is int and total > 0 and largest > 0:
        return -(total // -(total // -largest * -multiple)) * multiple
    total = maximum(total, 1)
    return round_up(ceil_div(total, ceil_div(total, maximum(largest, 1))), multiple)


# Shapes.


def broadcast(sizes: Iterable[Any]) -> Any:
    """The size that these broadcast to, or None."""
    others = [size for size in sizes if not same(size, 1)]
    for size in others:
        if type(size) is Size:
            return size.symbols.broadcast(others)
    return None if len(set(others)) > 1 else others[0] if others else 1


def from_start(index: Any, size: Any) -> Any:
    """An index that counts from the end if it is negative."""
    return index if is_natural(index) else index + size * clipped(-index, 0, 1)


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
        given = given if type(given) is Size and is_whole(given) else operator.index(given)
        place = from_start(given, size)
        return minimum(place, high) if is_natural(given) else maximum(minimum(place, high), low)

    if step > 0:
        start = bound(item.start, low)
        return start, maximum((bound(item.stop, high) - start + step - 1) // step, 0), step
    start = bound(item.start, high)
    return maximum(start, 0), maximum((start - bound(item.stop, low) - step - 1) // -step, 0), step
