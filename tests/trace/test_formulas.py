"""Random formulas: values against NumPy, and first and second derivatives against finite differences."""

import formulas
import numpy as np
import pytest
from helpers import LAYOUTS, Formula, assert_close, finite_difference
from hypothesis import given
from hypothesis import strategies as st
from strategies import choose_runtime, dtypes, layouts, seeded

import fastops as fo
import fastops.functional as F

step_lists = st.lists(st.tuples(st.sampled_from(sorted(formulas.STEPS)), st.integers(0, 999)), min_size=1, max_size=6)
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 17, 70, 0]), min_size=1, max_size=4).filter(lambda s: np.prod(s) < 3000)


def inputs_like(shape, rng, dtype=np.float64):
    """An array of this shape, and one that broadcasts to it."""
    smaller = [1 if rng.random() < 0.3 else size for size in shape[rng.integers(len(shape)) :]]
    return [rng.normal(size=each).astype(dtype) for each in (shape, smaller)]


def check_values(steps, arrays, layout=np.asarray):
    expected = formulas.run(steps, formulas.REFERENCE, [x.astype(np.float64) for x in arrays])
    scale = max(1, *(np.abs(y).max(initial=0) for y in expected))
    everything = Formula(lambda *inputs: formulas.run(steps, F, inputs), arrays[0].dtype)
    for y, wanted in zip(everything(*map(layout, arrays)), expected, strict=True):
        assert y.dtype == arrays[0].dtype
        assert_close(y, wanted, slack=20, scale=scale)
    last = Formula(lambda *inputs: formulas.run(steps, F, inputs)[-1], arrays[0].dtype)  # now its chains fuse
    y = fo.freeze(last)(*arrays)
    assert_close(y, expected[-1], slack=20, scale=scale)
    fo.set_num_threads(fo.get_num_threads() % 3 + 1)
    assert np.array_equal(fo.freeze(last)(*arrays), y)


def check_slope(gradients, function, arrays, rng):
    directions = [rng.normal(size=x.shape) for x in arrays]
    terms = [gradient * direction for gradient, direction in zip(gradients, directions, strict=True)]
    assert [term.shape for term in terms] == [x.shape for x in arrays]
    slope, size = sum(term.sum() for term in terms), 1 + sum(np.abs(term).sum() for term in terms)
    # The smallest step is for a kink that happens to lie close by.
    errors = [abs(finite_difference(function, arrays, directions, step) - slope) for step in (1e-5, 1e-6, 1e-7)]
    assert min(errors) < 2e-6 * size


def check_derivatives(steps, arrays, rng, layout=np.asarray):
    def scalar(F, inputs):
        ys = formulas.run(steps, F, inputs)
        return sum((y * np.cos(np.arange(y.size)).reshape(y.shape)).sum() for y in ys[::-2])

    first = Formula(lambda *inputs: scalar(F, inputs), np.float64)
    first(*map(layout, arrays))
    gradients = first.backward(1.0)
    check_slope(gradients, lambda *inputs: scalar(formulas.REFERENCE, inputs), arrays, rng)

    weights = [rng.normal(size=x.shape) for x in arrays]

    def weighted_gradient(*inputs):
        y = scalar(F, inputs)
        return sum((F.grad(y, x) * w).sum() for x, w in zip(inputs, weights))

    second = Formula(weighted_gradient, np.float64)
    terms = [gradient * w for gradient, w in zip(gradients, weights)]
    assert_close(second(*arrays), sum(map(np.sum, terms)), slack=100, scale=1 + sum(np.abs(t).sum() for t in terms))
    check_slope(second.backward(1.0), second, arrays, rng)


@pytest.mark.parametrize("name", formulas.STEPS)
def test_each_step_on_each_instruction_set(isa, dtype, rng, name):
    shapes = [(3, 19), (2, 1, 70), (5,), (2, 0, 3)]  # the last two are cases for the planner, more than the kernels
    for seed, shape in enumerate(shapes if isa == fo.available_isas()[0] else shapes[:2]):
        check_values([(name, seed)], inputs_like(shape, rng, dtype), list(LAYOUTS.values())[seed + 1])


@pytest.mark.parametrize("name", formulas.STEPS)
def test_each_steps_derivatives(rng, name):
    for seed, shape in enumerate([(3, 19), (2, 1, 5), (5,), (4, 3), (2, 0, 3)]):
        check_derivatives([("sin", 0), (name, seed), ("sin", 0)], inputs_like(shape, rng), rng)


@seeded
@given(st.data(), step_lists, shapes, dtypes, layouts)
def test_values(data, steps, shape, dtype, layout):
    check_values(steps, inputs_like(shape, choose_runtime(data.draw), dtype), layout)


@seeded
@given(st.data(), step_lists, shapes, layouts)
def test_derivatives(data, steps, shape, layout):
    rng = choose_runtime(data.draw)
    check_derivatives(steps, inputs_like(shape, rng), rng, layout)
