"""A program calculates sizes as Python does, or else refuses the call."""

import math
import operator
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import EXAMPLES, seeded

from fastops._core import native
from fastops._plan.builder import Builder
from fastops._run.family import planning
from fastops._support import symbolic
from fastops._support.arrays import FLOAT64, INT64

BINARY = [
    *(getattr(operator, name) for name in ["add", "sub", "mul", "floordiv", "mod", "truediv"]),
    *(getattr(operator, name) for name in ["lt", "le", "eq", "ne", "gt"]),
    symbolic.minimum, symbolic.maximum, max,
    lambda a, b: symbolic.ceil_div(math.floor(a), math.floor(b)),
    lambda a, b: symbolic.even_block(math.floor(a), math.floor(b), 4),
    lambda a, b: symbolic.select(a < b, a * 2, b),
    lambda a, b: math.floor(a) & math.ceil(b) | 64,
    lambda a, b: math.floor(a).bit_length() << 3 >> 1,
    lambda a, b: a * b // b + (a + b) ** 2 - a * a,
    lambda a, b: (abs(a) + 1.5) ** 0.5 + symbolic.single(b / 3),
    lambda a, b: a if a > 7 and b else -b,
]  # fmt: skip
words = st.tuples(*[st.integers(-9, 40) | st.sampled_from([2**31, 2**40, 2**62, -(2**63)])] * 3)
steps = st.lists(st.tuples(st.sampled_from(BINARY), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=6)


def calculate(formula, inputs):
    values = [*inputs, 1, 2, -3, 8, 0.5, *inputs]
    for function, a, b in formula:
        values.append(function(values[~a % len(values)], values[~b % len(values)]))
    return values[-1] * 1


def program_for(formula, example):
    """It gives the formula's result."""
    with planning(symbols := symbolic.Symbols()):
        result, b = calculate(formula, [*map(symbols.word, example)]), Builder(symbols)
        number = b.numbers([result], FLOAT64 if isinstance(result, float) else INT64)
        b.emit("copy", number.dtype, x=number, y=(y := b.temp((1,), number.dtype)), **ONE_ELEMENT)
        return b.assemble([y])


ONE_ELEMENT = dict.fromkeys(["matrices", "rows", "columns", "x_column", "matrix_block", "row_block", "column_block"], 1)


@settings(seeded, max_examples=4 * EXAMPLES)
@given(steps, st.tuples(*[st.integers(-9, 40)] * 3), st.lists(words, min_size=6, max_size=6))
def test_any_formula_at_any_sizes(formula, example, others):
    try:
        expected = calculate(formula, example)
    except ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            program_for(formula, example)
        return
    program = program_for(formula, example)
    assert abs(expected) > 2**30 or program.at(struct.pack("3q", *example))
    for inputs in example, *others:
        if (sized := program.at(struct.pack("3q", *inputs))) is not None:
            assert sized.run((), native.Workspace())[0].item() == calculate(formula, inputs)


def test_equal_polynomials_are_one_size():
    n, m = map(symbolic.Symbols().word, (5, 7))
    assert (n + m) * (n - m) is n * n - m * m and (8 * n * m) // (2 * m) is 4 * n and (n + 3) - n == 3
    assert type((8 * n) // n) is int and symbolic.minimum(n, n + 1) is n


def test_only_a_branch_leaves_a_guard():
    n = (symbols := symbolic.Symbols()).word(5)
    symbolic.select(n > 3, symbolic.maximum(n, 9), n // 2)
    assert not symbols.guards
    assert n >= 2 and n > 1 and n != 0 and symbolic.maximum(n, 1) is n
    assert len(symbols.guards) == 1 and not symbols.fixes
    assert len(range(n)) == 5 and symbols.fixes
