"""What the steps of random formulas draw their choices with."""

import numpy as np


def positive(x):
    return np.square(np.tanh(x)) + 0.3


def some(rng, options):
    return options[rng.integers(len(options))]


def an_axis(rng, x):
    return int(rng.integers(-x.ndim, x.ndim))


def some_axes(rng, x):
    return some(rng, [None, an_axis(rng, x), tuple(int(a) for a in rng.permutation(x.ndim)[: rng.integers(4)])])


def reducing(function):
    return lambda F, rng, x, y: function(x, axis=some_axes(rng, x), keepdims=some(rng, [False, True]))


def filled(x):
    """Without an empty axis, for the steps that refuse one."""
    return x if x.size else np.pad(x, [(0, int(size == 0)) for size in x.shape], constant_values=0.5)


def untied(rng, x):
    """So that rounding cannot decide which element is the largest."""
    return filled(x) + rng.normal(size=filled(x).shape)


def whole_numbers(rng, x, limit):
    """Known only at run time, from -limit to limit - 1."""
    return np.argmax(untied(rng, np.stack([np.zeros_like(x)] * 3, -1)), -1) * 7 % (2 * limit) - limit


def a_slice(rng, size):
    return slice(
        *(some(rng, [None, int(rng.integers(-size - 1, size + 2))]) for _ in "ab"), some(rng, [1, 1, 2, -1, -3])
    )
