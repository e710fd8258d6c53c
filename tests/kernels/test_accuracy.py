"""The error bounds that include/fastops/simd/math.h and elementary.h state, and the special values."""

import math

import numpy as np
import pytest
from helpers import LAYOUTS, Formula, assert_close, needs

import fastops as fo
import fastops.functional as F
from fastops import reference as ref
from fastops._ops import activations
from fastops._trace.traced import Traced

WIDE = np.longdouble


def samples(dtype):
    limit = 100 if dtype == np.float32 else 740
    tiny = np.geomspace(1e-30, 1, 5000)
    return np.concatenate([np.linspace(-limit, limit, 60001), np.linspace(-4, 4, 60001), tiny, -tiny]).astype(dtype)


def worst_ulps(actual, exact):
    normal = np.abs(exact) >= np.finfo(actual.dtype).tiny
    return (np.abs(actual - exact)[normal] / np.spacing(np.abs(exact[normal]).astype(actual.dtype))).max()


def needs_a_wider_oracle(dtype):
    if np.finfo(WIDE).eps == np.finfo(dtype).eps:
        pytest.skip("needs a long double that is wider than float64")


def test_softplus_and_its_gradient_are_within_4_ulp(isa, dtype):
    needs_a_wider_oracle(dtype)
    x = samples(dtype)
    assert worst_ulps(fo.softplus(x), np.log1p(np.exp(x.astype(WIDE)))) <= 4
    assert worst_ulps(fo.softplus_grad(np.ones_like(x), x), 1 / (1 + np.exp(-x.astype(WIDE)))) <= 4
    assert worst_ulps(fo.softplus(x, threshold=np.inf), np.log1p(np.exp(x.astype(WIDE)))) <= 4


def test_tanh_and_sigmoid_are_within_4_ulp(isa, dtype):
    x = samples(dtype)
    assert worst_ulps(fo.Tanh()(x), np.tanh(x.astype(WIDE))) <= 4
    assert worst_ulps(fo.Sigmoid()(x), 1 / (1 + np.exp(-x.astype(WIDE)))) <= 4


@pytest.mark.parametrize(
    ("function", "bound"),
    [(np.exp, 2), (np.expm1, 4), (np.log, 2), (np.log1p, 3), (np.sin, 3), (np.cos, 3), (np.arctanh, 4)],
)
def test_elementary_functions(isa, dtype, function, bound):
    largest = np.finfo(dtype).max
    wide = np.geomspace(np.finfo(dtype).tiny * 2, largest / 2, 50001)
    near_zeros = np.arange(1, 9000) * (np.pi / 2)
    x = np.concatenate([samples(dtype), wide, -wide, near_zeros, 1 + samples(dtype) / 999, np.log([largest * 0.9])])
    with np.errstate(all="ignore"):
        exact = function((x := x.astype(dtype)).astype(WIDE))
    finite = np.abs(exact) < largest
    assert worst_ulps(Formula(function, dtype)(x)[finite], exact[finite]) <= bound


def test_erf_is_within_6_ulp(isa, dtype):
    x, model = samples(dtype), Formula(lambda x: Traced(activations.erf(x.value)), dtype)
    assert worst_ulps(model(x), np.array([math.erf(each) for each in x.tolist()], WIDE)) <= 6
    np.testing.assert_array_equal(model(np.array([0, np.inf, -np.inf, 1e30, np.nan])), [0, 1, -1, 1, np.nan])
    x = np.linspace(-3, 3, 99)
    assert_close(model.backward(np.ones_like(model(x))), 2 / math.sqrt(math.pi) * np.exp(-x * x))


def test_power(isa, dtype, rng):
    x, y = np.exp(rng.uniform(-9, 9, 99999)).astype(dtype), rng.uniform(-8, 8, 99999).astype(dtype)
    error = np.abs(Formula(np.power, dtype)(x, y) / x.astype(WIDE) ** y - 1) / np.finfo(dtype).eps
    assert (error <= 2 * np.abs(y * np.log(x)) + 2).all()


@pytest.mark.parametrize(
    "function",
    [np.exp, np.expm1, np.log, np.log1p, np.sqrt, np.sin, np.cos, np.sign, np.reciprocal, np.abs, np.power, np.maximum,
     np.minimum, np.logaddexp, np.floor_divide, np.remainder, np.less_equal, np.greater, np.equal, np.not_equal,
     np.arctanh],
)  # fmt: skip
def test_special_values_are_numpys(isa, dtype, function):
    x = np.array([0, 0.5, 1, 2, 3, 2000, 2**25, 2.0**60, np.inf, np.nan], dtype)
    operands = np.meshgrid(*[np.concatenate([x, -x[1:]])] * function.nin)
    with np.errstate(all="ignore"):
        expected = function(*operands)
    np.testing.assert_allclose(Formula(function, dtype)(*operands), expected, rtol=1e-5, atol=1e-37)


def test_reductions_carry_nan(isa, dtype):
    x = np.arange(3 * 40, dtype=dtype).reshape(3, 40)
    x[0, 37], x[1, 5], x[1, 9], x[2] = np.nan, np.nan, np.nan, -np.inf
    for function in np.max, np.min, np.argmax, np.argmin:
        for axis in 0, 1, None:
            model = Formula(lambda x, function=function, axis=axis: function(x, axis), dtype)
            np.testing.assert_array_equal(model(x), function(x, axis))


def test_integers_are_exact(isa):
    def formula(a, b):
        return [a + b, a - b, a * b, a // b, a % b, a < b, a >= b, a == b, np.minimum(a, b), a.sum(0), b.max(1)]

    operands = np.meshgrid(*[np.array([0, 1, -1, 7, -7, 2**53 + 1, 2**53, 2**63 - 1, -(2**63)])] * 2)
    with np.errstate(all="ignore"):
        for actual, expected in zip(Formula(formula)(*operands), formula(*operands)):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_gelu_keeps_its_precision_in_the_tail(isa, dtype):
    x = np.linspace(-12, 12, 4801).astype(dtype)
    x = x[x != 0]
    error = np.abs(fo.GELU()(x) / ref.gelu(x) - 1) / np.finfo(dtype).eps
    assert (
        error <= (x * x / 2 + 6) * (1 if dtype == np.float32 else 3)
    ).all()  # the float64 oracle rounds as much again


@pytest.mark.parametrize("beta", [0.3, 3.0, -7.0])
def test_any_beta_keeps_the_tail(isa, dtype, beta):
    needs_a_wider_oracle(dtype)
    x = (np.linspace(-80, 80, 2001) / beta).astype(dtype)
    exact = np.log1p(np.exp(x.astype(WIDE) * beta)) / beta
    assert worst_ulps(fo.softplus(x, beta), exact) <= (72 if isa == "generic" else 6)  # generic has no exact product


@pytest.mark.parametrize("beta", [1e-45, 1e-20, 1e25, -1e60])
def test_extreme_beta(isa, beta):
    x = np.array([-3e38, -1, 0, 1e-30, 1, 3e38], np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(
            fo.softplus(x, beta), ref.softplus(x, beta).astype(np.float32), rtol=1e-6, atol=1e-37
        )
    np.testing.assert_allclose(fo.softplus_grad(np.ones_like(x), x, beta), ref.softplus_grad(1, x, beta), rtol=1e-6)


@pytest.mark.parametrize(
    ("layer", "name", "options"),
    [(fo.ReLU, "relu", ()), (fo.Tanh, "tanh", ()), (fo.Sigmoid, "sigmoid", ()), (fo.ELU, "elu", (2.0,)),
     (fo.GELU, "gelu", ()), (fo.Softplus, "softplus", ()),
     (fo.Softplus, "softplus", (2.0, 5.0)), (fo.Softplus, "softplus", (-2.0,))],
)  # fmt: skip
def test_special_values_in_body_and_tail(isa, dtype, layer, name, options):
    layer = layer(*options)
    for value in np.nan, np.inf, -np.inf, 0.0, 1e30, -1e30:
        x = np.full(67, value, dtype)
        with np.errstate(all="ignore"):
            y, dx = getattr(ref, name)(x, *options), getattr(ref, f"{name}_grad")(np.ones(67), x, *options)
        np.testing.assert_allclose(layer(x), y, rtol=1e-6)
        np.testing.assert_allclose(layer.backward(np.ones(67)), dx, rtol=1e-6)


def test_every_length_and_alignment(isa, dtype, rng):
    x = rng.normal(size=80).astype(dtype)
    whole = fo.softplus(x)
    for start in range(17):
        for end in range(start, 80, 3):
            out = np.full(80, -1, dtype)
            fo.softplus(x[start:end], out=out[start:end])
            assert np.array_equal(out[start:end], whole[start:end]) and (out < 0).sum() == 80 - (end - start)


def test_arrays_beyond_the_cache(isa, dtype):
    x = np.resize(np.linspace(-9, 9, 1001, dtype=dtype), (20 << 20) // dtype.itemsize)[1:]
    assert np.array_equal(fo.softplus(x), np.resize(fo.softplus(x[:1001]), len(x)))
    assert np.array_equal(fo.softplus_grad(x, x), np.resize(fo.softplus_grad(x[:1001], x[:1001]), len(x)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(isa, dtype, rng, layout):
    x, dy = rng.normal(size=(2, 3, 19, 5, 18)).astype(dtype)
    assert_close(fo.softplus(LAYOUTS[layout](x), 2, 1), ref.softplus(x, 2, 1))
    for other in LAYOUTS.values():
        assert_close(fo.softplus_grad(other(dy), LAYOUTS[layout](x)), ref.softplus_grad(dy, x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: fo.LayerNorm(4),
        lambda: fo.RMSNorm(4),
        lambda: fo.Sequential(Formula(lambda x: x[..., None]), fo.GroupNorm(1, 4)),
        lambda: fo.Sequential(Formula(np.transpose), fo.BatchNorm(1)),
        lambda: Formula(F.normalize),
    ],
)
def test_a_norm_whose_squares_overflow_is_right_or_nan(isa, dtype, make):
    model, x = fo.Sequential(make(), dtype=dtype), np.array([[1, 2, 3, 4]], dtype)
    expected = model(1000 * x)
    for size in np.sqrt(np.finfo(dtype).max) * np.array([0.01, 0.3, 5, 1e10], dtype):
        y = model(size * x)
        assert np.isnan(y).all() or np.allclose(y, expected, 1e-4)


@pytest.mark.parametrize(
    ("function", "bound"),
    [
        *((function, 4) for function in (np.arctan, np.arcsin, np.arccos, np.arcsinh, np.arccosh, np.sinh, np.cosh)),
        *((function, 4) for function in (np.log2, np.log10, np.exp2, np.cbrt)),
        (np.tan, 6),
    ],
)
def test_special_functions(isa, dtype, function, bound):
    test_elementary_functions(isa, dtype, function, bound)


def test_erfc_and_gammaln(isa, dtype):
    special = needs("scipy.special")
    x = np.linspace(-6, 9 if dtype == np.float32 else 26, 40001).astype(dtype)
    assert worst_ulps(fo.jit(special.erfc)(x), np.array([*map(math.erfc, x.tolist())], WIDE)) <= 16
    x = np.concatenate([np.geomspace(1e-20, 1e20, 9001), np.linspace(-30.01, 30.01, 9000)]).astype(dtype)
    x = x[(x > 0) | (x != np.rint(x))]
    exact = np.array([*map(math.lgamma, x.tolist())])
    assert (np.abs(fo.jit(special.gammaln)(x) - exact) / np.maximum(np.abs(exact), 1)).max() <= 64 * np.finfo(dtype).eps
