"""NumPy's products in a trace."""

from collections.abc import Callable, Sequence
from itertools import combinations
from math import prod
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np

from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import products, shapes, sums
from fastops._support import symbolic
from fastops._support.arrays import BOOL, FLOAT64, INT64
from fastops._trace import selecting, sparse
from fastops._trace.traced import Operand, Traced, alike, condition, implements, lift

LETTERS = ascii_uppercase + ascii_lowercase
Term = tuple[Value, list[str]]  # an operand of einsum, with a letter for each axis


def in_floats(formula: Callable[..., Value], operands: Sequence[Any]) -> Traced:
    """Integers and bools are multiplied as float64, which is exact up to 2**53."""
    found = alike(operands)
    if found[0].dtype.kind == "f":
        return Traced(formula(*(x.value for x in found)))
    result = formula(*(ew.cast(x.value, FLOAT64) for x in found))
    return Traced(condition(Traced(result)) if found[0].dtype == BOOL else ew.cast(result, INT64))


@implements(np.matmul)
def matmul(a: Any, b: Any) -> Traced:
    if sparse.is_sparse(a) or sparse.is_sparse(b):
        return sparse.matmul(a, b)
    return in_floats(products.matmul, [a, b])


@implements(np.dot)
def dot(a: Any, b: Any) -> Traced:
    def formula(a: Value, b: Value) -> Value:
        if not a.ndim or not b.ndim:
            return ew.multiply(a, b)
        if b.ndim <= 2:
            return products.matmul(a, b)
        b = shapes.move_axis(b, b.ndim - 2, 0)
        flat = products.matmul(a, shapes.reshape(b, (b.shape[0], prod(b.shape[1:]))))
        return shapes.reshape(flat, (*a.shape[:-1], *b.shape[1:]))

    return in_floats(formula, [a, b])


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Traced:
    if not isinstance(subscripts, str):  # operands and lists of their axes' numbers take turns
        given = [subscripts, *operands]
        texts = [
            "".join("..." if n is ... else LETTERS[n] for n in axes)
            for axes in (*given[1::2], *given[len(given) // 2 * 2 :])
        ]
        operands, count = tuple(given[: len(given) // 2 * 2 : 2]), len(given) // 2
        subscripts = "->".join([",".join(texts[:count]), *texts[count:]])
    y = in_floats(lambda *values: _contract(subscripts.replace(" ", ""), values), operands)
    if len(operands) == 1 and isinstance(operands[0], Operand):
        ((_, letters),), result = _parse(subscripts.replace(" ", ""), [(x := lift(operands[0])).value])
        return x.view(y.value) if set(letters) == set(result) and x.dtype == y.dtype else y
    return y


def _contract(subscripts: str, operands: Sequence[Value]) -> Value:
    terms, result = _parse(subscripts, operands)
    sizes: dict[str, int] = {}
    for x, letters in terms:
        for letter, size in zip(letters, x.shape):
            is_one = symbolic.same(size, 1)
            if not is_one and not symbolic.same(sizes.get(letter, 1), 1) and not symbolic.agree(size, sizes[letter]):
                raise ValueError(f"{subscripts!r} does not fit the shapes {[x.shape for x in operands]}")
            sizes[letter] = sizes.get(letter, 1) if is_one else size
    terms = [_diagonals(sums.broadcast(x, tuple(sizes[each] for each in letters)), letters) for x, letters in terms]
    if len(terms) == 1:
        return _shaped(_summed(terms[0], result), result)

    def kept(pair: tuple[int, ...]) -> list[str]:
        needed = {*result, *(letter for place, term in enumerate(terms) if place not in pair for letter in term[1])}
        return list(dict.fromkeys(letter for place in pair for letter in terms[place][1] if letter in needed))

    while len(terms) > 2:  # by the number of axes, since an order that followed the sizes would need a plan for each
        first, second = pair = min(combinations(range(len(terms)), 2), key=lambda pair: len(kept(pair)))
        letters = kept(pair)
        terms[first] = _of_two(terms[first], terms.pop(second), letters, sizes), letters
    return _of_two(terms[0], terms[1], result, sizes)


def _of_two(left: Term, right: Term, result: list[str], sizes: dict[str, int]) -> Value:
    first, second = _summed(left, result + right[1]), _summed(right, result + left[1])
    shared = [letter for letter in first[1] if letter in second[1]]
    batch, inner = [letter for letter in shared if letter in result], [x for x in shared if x not in result]
    rows, columns = ([letter for letter in term[1] if letter not in shared] for term in (first, second))
    if not inner or not (rows or columns):  # no element is used twice, so a matrix product would gain nothing
        letters = [*result, *inner]
        return sums.sum_over(
            ew.multiply(_shaped(first, letters), _shaped(second, letters)), tuple(range(len(result), len(letters)))
        )

    def stack(term: Term, *groups: list[str]) -> Value:
        shape = tuple(prod(sizes[letter] for letter in group) for group in groups)
        return shapes.reshape(_shaped(term, sum(groups, [])), shape if batch else shape[1:])

    product, letters = (
        products.product(stack(first, batch, rows, inner), stack(second, batch, inner, columns)),
        batch + rows + columns,
    )
    return _shaped((shapes.reshape(product, tuple(sizes[letter] for letter in letters)), letters), result)


def _parse(subscripts: str, operands: Sequence[Value]) -> tuple[list[Term], list[str]]:
    """The axes under an ellipsis get the names "1", "2", ..., from the last one."""
    given, arrow, wanted = subscripts.partition("->")
    texts = given.split(",")

    def letters(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        if not all(letter.isalpha() for letter in before + after):
            raise ValueError(f"{subscripts!r} must hold letters, commas, '...' and '->' only")
        return [*before, *(map(str, range(hidden, 0, -1)) if dots else []), *after]

    terms = [(x, letters(text, x.ndim - len(text) + 3)) for x, text in zip(operands, texts)]
    if len(texts) != len(operands) or any(len(names) != x.ndim for x, names in terms):
        raise ValueError(f"{subscripts!r} does not fit the shapes {[x.shape for x in operands]}")
    known = [name for _, names in terms for name in names]
    hidden = len({name for name in known if name.isdigit()})
    if not arrow:
        wanted = "..." + "".join(sorted(name for name in known if name.isalpha() and known.count(name) == 1))
    result = letters(wanted, hidden)
    if len(set(result)) < len(result) or not set(result) <= set(known) or (hidden and "..." not in wanted):
        raise ValueError(f"the result of {subscripts!r} must name axes of the operands, each once")
    return terms, result


def _diagonals(x: Value, letters: list[str]) -> Term:
    """Each letter that repeats takes the diagonal of its axes."""
    distinct = list(dict.fromkeys(letters))
    if distinct == letters:
        return x, letters
    places = dict(zip(distinct, selecting.grid(tuple(x.shape[letters.index(letter)] for letter in distinct))))
    return selecting.gather(x, 0, [places[letter] for letter in letters]), distinct


def _summed(term: Term, needed: list[str]) -> Term:
    x, letters = term
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in needed)
    return sums.sum_over(x, axes), [letter for letter in letters if letter in needed]


def _shaped(term: Term, order: list[str]) -> Value:
    """The term with its axes in this order, and an axis of one element for each letter that it lacks."""
    x, letters = term
    transposed = shapes.transpose(x, tuple(letters.index(letter) for letter in order if letter in letters))
    return shapes.reshape(
        transposed, tuple(x.shape[letters.index(letter)] if letter in letters else 1 for letter in order)
    )
