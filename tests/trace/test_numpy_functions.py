"""NumPy's functions on the values and options that random formulas avoid: NaN, ties, integers, bools and empties."""

import numpy as np
import pytest
from helpers import assert_close, assert_like_numpy
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import fastops as fo

ODD = np.array([0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, 8, 1000, 1e-30, -1e30, 1e30, np.inf, -np.inf, np.nan])
TIED = np.array([[3, 1, np.nan, 1, -np.inf, 3], [0, np.inf, 2, np.nan, np.nan, 2], [5, 4, 3, 2, 1, 0]])
WHOLE = np.array([[3, -1, 2**62, 3, -(2**63), 0], [7, 2**62 + 1, 2**62, 5, 5, -2], [1, 2, 3, 4, 5, 6]])
SMALL, MASK = WHOLE % 5, WHOLE % 2 == 0
PLAIN = np.random.default_rng(0).normal(size=(3, 6))
SQUARE = PLAIN @ PLAIN.T


UNARY = (
    "arccos arccosh arcsin arcsinh arctan cbrt ceil conj cosh deg2rad exp2 fabs fix floor imag isfinite isinf isnan "
    "isneginf isposinf log10 log2 nan_to_num rad2deg real rint round signbit sinh trunc"
)
SCIPY = "erf erfc expit gammaln log_expit logit ndtr"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("function", [*map(vars(np).get, UNARY.split()), *map(vars(special).get, SCIPY.split())])
def test_unary_functions_at_their_edges(isa, dtype, function):
    x = ODD[-np.inf != ODD] if function is special.gammaln else ODD  # where SciPy's versions differ
    assert_like_numpy(function, x.astype(dtype), tolerance=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("function", [np.arctan2, np.copysign, np.fmax, np.fmin, np.heaviside, np.hypot, np.isclose])
def test_binary_functions_at_their_edges(isa, dtype, function):
    assert_like_numpy(function, ODD.astype(dtype)[:, None], ODD.astype(dtype), tolerance=8 * np.finfo(dtype).eps)


def test_exact_results(isa, dtype):
    x = ODD.astype(dtype)
    np.testing.assert_array_equal(fo.jit(np.nextafter)(x[:, None], x), np.nextafter(x[:, None], x))
    powers = np.arange(-10, 11).astype(dtype)
    assert np.array_equal(fo.jit(np.log2)(2**powers), powers)
    assert np.array_equal(fo.jit(np.log10)(10 ** powers[10:]), powers[10:])


def written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def combined(ufunc, x, key, value):
    ufunc.at(x := x.copy(), key, value)
    return x


def in_place(function, x, *arguments):
    function(x := x.copy(), *arguments)
    return x


CASES = [
    *((lambda x, axis=axis: np.sort(x, axis), x) for x in (TIED, WHOLE, MASK, TIED[:0]) for axis in (0, -1, None)),
    *((lambda x, a=a: np.argsort(x, a, kind="stable"), x) for x in (TIED, WHOLE, MASK, TIED[:0]) for a in (0, 1, None)),
    *((lambda x: np.unique(x, True, True, True), x) for x in (TIED, WHOLE, MASK, TIED[:0])),
    *((lambda x, f=f: (f(x), f(x, 0), f(x, 1)), x) for f in (np.cumsum, np.cumprod, np.prod)
        for x in (TIED, SMALL, MASK)),
    *((lambda x, f=f: (f(x), f(x, 0), f(x[:0], 0)), x) for f in (np.any, np.all, np.count_nonzero)
        for x in (TIED, SMALL)),
    *((lambda x, f=f: (f(x), f(x, 1)), TIED[:, 1:4]) for f in (np.nansum, np.nanmean, np.nanmax, np.nanmin, np.median)),
    *((lambda x, s=s: np.searchsorted(np.sort(x[1]), x, s), x) for s in ("left", "right") for x in (TIED, WHOLE)),
    *((lambda x: np.nonzero(x), x) for x in (TIED, MASK, MASK[0], MASK[:, None] & MASK, MASK & False)),
    *((lambda x, f=f: combined(f, x, ([0, 2, 0], [1, 1, 1]), x[1, 1:4]), x) for f in (np.add, np.maximum, np.minimum)
      for x in (TIED, SMALL, MASK)),
    (lambda x: (np.unique_values(x).sum(), *np.unique_all(x), *np.unique_counts(x)[:1], *np.unique_inverse(x)), SMALL),
    (lambda x: (np.nanvar(x, 1), np.nanstd(x, ddof=1), np.ptp(x[2]), np.var(x[2], correction=1)),
     TIED[:, [0, 2, 3, 5]]),
    (lambda x: (np.isin(x, x[2]), np.isin(x, [], invert=True), np.isin(x, [[np.nan, 1]]), np.isin(2, x)), TIED),
    (lambda x: (np.digitize(x, [0, 2, 4]), np.digitize(x, [4, 2, 0], True), np.argwhere(x), *np.where(x > 1)), SMALL),
    (lambda x: (np.bincount(x[0]), np.bincount(x[0], x[1] / 2, 9), np.bincount(x[0, :0], minlength=2)), SMALL),
    (lambda x: (np.repeat(x, x[0], 1), np.repeat(x, x[0, 0]), np.roll(x, x[0, 0], 1), np.roll(x, (1, 2), (0, 1))),
     SMALL),
    (lambda x: (x & x[0], x | 6, x ^ x[1], ~x, x << x[2], x >> x[2], x << 70, x >> 70, np.round(x % 1000, -1)), WHOLE),
    (lambda x: (np.take_along_axis(x, np.argpartition(x, 2), 1)[:, 2], np.partition(x, -1, 0)[-1]), PLAIN),
    (lambda x: (np.percentile(x, [10, 50], 1, keepdims=True), np.median(x, (0, 1)), np.median(x[:, :5], 1)), PLAIN),
    (lambda x: (np.average(x, 1, x[0] ** 2), *np.average(x, returned=True), np.cov(x), np.corrcoef(x[0], x[1])), PLAIN),
    (lambda x: (*np.gradient(x), *np.gradient(x, 2, [1, 2, 4, 5, 8, 9], edge_order=2), np.trapezoid(x, x[0])), PLAIN),
    (lambda x: (np.interp(x, [0, 1, 1, 3], [1, 2, 5, 0]), np.interp(x[2], [2], [7], 1, 9)), TIED),
    (lambda x: np.interp(x * 4, [0.5, 3, 1], [1, 2, 5], period=4), PLAIN),
    (lambda x: (np.convolve(x[0], x[1, :4], "same"), np.correlate(x[0, :2], x[1, :5], "same"), np.diff(x > 1)), SMALL),
    (lambda x: (np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(x[0], include_initial=True)),
     PLAIN),
    (lambda x: (np.add.reduce(x), np.maximum.reduce(x, 1), np.add.accumulate(x), np.subtract.outer(x, x[0])), PLAIN),
    (lambda x: (*np.atleast_3d(x, x[0], x[0, 0]), *np.unstack(x), *np.broadcast_arrays(x, x[0]), x.mT,
     *np.hsplit(x, 2)), PLAIN),
    (lambda x: (sliding_window_view(x, (2, 3)), np.linspace(x[0], x[1], 4, False, axis=1), np.triu(x[0], 1)), PLAIN),
    (lambda x: (np.select([x > 1, x < 0], [x, -x], 5), np.polyval([1, -2, 3], x), np.allclose(x, x + 1e-9)), PLAIN),
    (lambda x: (np.einsum(x, [0, 1], x, [2, 1], [2, 0]), np.einsum("ii,ij,kj->", x[:, :3], x, x), np.tensordot(x, x)),
     PLAIN),
    (lambda x: (x[x > 0], x[x[:, 0] > 0, 1:], x[:, x[0] > 0], x[MASK], x[x > 99], x[True], x[x[:, 0] > 0, [1]]), PLAIN),
    (lambda x: (written(x, 1, 7), written(x, np.s_[::-1, 4:1:-2], x[:, :2]), written(x, ..., x[:1]),
     written(x, None, 1)), PLAIN),
    (lambda x: (written(x, [0, 0], x[1:]), written(x, x > 0, 0), written(x, np.s_[:, x[0] > 0], x[:, :1])), PLAIN),
    (lambda x: (written(x[:, None] * x[..., None], np.s_[[0, 2], :, [1, 3]], x[:2]), written(x > 0, 0, x[1])), PLAIN),
    (lambda x: (written(x, (0, 1), 2.7), written(x, x > 2, -x[x > 2]), combined(np.add, x, np.s_[1:], 1)), SMALL),
    (lambda x: (in_place(np.fill_diagonal, x, 3), in_place(np.put_along_axis, x, x.argmax(1)[:, None], 0, 1)), PLAIN),
    (lambda x: (in_place(np.copyto, x, 2), in_place(lambda y: y.sort(), x), in_place(lambda y: y.fill(3), x)), PLAIN),
    (lambda a: (np.linalg.solve(a, a[0]), np.linalg.solve(a, np.stack([a, -a])), np.linalg.qr(a, "r")), SQUARE),
    (lambda a: (np.linalg.matrix_norm(a, ord=-2), np.linalg.vector_norm(a, ord=3), np.linalg.trace(a, offset=1)),
     SQUARE),
    (lambda x: (*np.linalg.lstsq(x.T, x[0] ** 2, None), *np.linalg.lstsq(x.T[:, [0, 0]], x.T, None)[:3]), PLAIN),
    (lambda x: (np.nanprod(x, 1), np.nancumsum(x), np.array_equal(x, x), np.array_equal(x[2], x)), TIED),
    (lambda x: (round(x.sum(), 2), *divmod(x, 0.3), x.ravel("F")), PLAIN),
    (lambda a: (np.linalg.matrix_rank(np.outer(a, a)), np.linalg.diagonal(a), np.linalg.multi_dot([a, a, a])), SQUARE),
    (lambda a: (np.linalg.cholesky(a, upper=True), np.linalg.svdvals(a), np.linalg.solve(a[None], a[:1].T)), SQUARE),
]  # fmt: skip
NEWER = {"unique_values", "nanvar", "trapezoid", "cumulative_sum", "unstack", "matrix_norm", "multi_dot", "svdvals"}


@pytest.mark.parametrize(("function", "x"), CASES, ids=map(str, range(len(CASES))))
def test_options_and_dtypes(function, x):
    if np.lib.NumpyVersion(np.__version__) < "2.1.0" and NEWER & {*function.__code__.co_names}:
        pytest.skip("this NumPy lacks a function")
    assert_like_numpy(function, x, tolerance=1e-11)


@pytest.mark.parametrize("shape", [(70_001,), (3, 9000), (300, 17), (40, 65), (1, 1)])
@pytest.mark.parametrize("kind", ["normal", "few values", "close together"])
def test_sorting_on_any_number_of_threads(isa, dtype, rng, shape, kind):
    x = rng.normal(size=shape)
    x = {"normal": x, "few values": x.round(), "close together": np.where(x > 2, -x, 1 + x * 1e-13)}[kind].astype(dtype)
    x.flat[::97] = np.nan
    for threads in 1, 2, 5:
        fo.set_num_threads(threads)
        values, order = fo.jit(lambda x: (np.sort(x), np.argsort(x)))(x)
        np.testing.assert_array_equal(values, np.sort(x))
        np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))


@pytest.mark.parametrize("kind", ["normal", "few values", "rising", "odd", "integers"])
def test_partitions_of_long_rows(isa, dtype, rng, kind):
    x = rng.normal(size=(2, 30_011)).astype(dtype)
    kinds = {"few values": x.round(), "rising": np.sort(x), "odd": rng.choice(ODD, x.shape).astype(dtype)}
    x = {**kinds, "normal": x, "integers": rng.choice(WHOLE.ravel(), x.shape)}[kind]
    order, partition = np.argsort(x, kind="stable"), fo.jit(np.argpartition)
    for kth in 0, 1, 77, 15_000, -2, -1:
        found = partition(x, kth)
        np.testing.assert_array_equal(found[:, kth], order[:, kth])
        for side in np.s_[:, :kth], np.s_[:, kth:]:
            np.testing.assert_array_equal(np.sort(found[side]), np.sort(order[side]))


@pytest.mark.parametrize("bins", [1, 37, 20_000, 200_000])
def test_counting_many_integers_on_any_number_of_threads(isa, dtype, rng, bins):
    def counted(ids, x):
        return np.bincount(ids), np.sort(ids - 9), *np.unique(ids, return_counts=True), *np.nonzero(x > 1), x > 1

    ids, x, sums = rng.integers(0, bins, 170_003), rng.normal(1, 1, 170_003).astype(dtype), []
    for threads in 1, 3:
        fo.set_num_threads(threads)
        assert_like_numpy(counted, ids, x)
        sums.append(fo.jit(np.bincount)(ids, x))
        with pytest.raises(ValueError, match="got -7"):
            fo.jit(np.bincount)(written(ids, [90_000, -1], [-7, -8]))
    np.testing.assert_array_equal(*sums)
    assert_close(sums[0], np.bincount(ids, x))


def test_a_running_sum_does_not_drift():
    x = np.full(3_000_000, 0.1, np.float32)
    np.testing.assert_allclose(fo.jit(np.cumsum)(x), np.cumsum(x, dtype=float), rtol=1e-7)


def test_gradients_at_zeros_and_ties():
    assert fo.grad(np.prod)(np.array([2.0, 0, 3])).tolist() == [0, 6, 0]
    assert fo.grad(lambda x: np.cumprod(x).sum())(np.array([2.0, 0, 3])).tolist() == [1, 8, 0]
    np.testing.assert_allclose(fo.grad(np.linalg.det)(np.array([[1.0, 2], [2, 4]])), [[4, -2], [-2, 1]])
    np.testing.assert_allclose(fo.grad(lambda a: np.linalg.eigh(a)[0].sum())(np.eye(3)), np.eye(3))
    assert fo.grad(lambda x: written(x, [0, 0], x[1:]).sum())(np.ones(3)).tolist() == [0, 1, 2]
    assert fo.grad(lambda x: combined(np.maximum, x[:1], [0, 0], x[1:]).sum())(np.array([1.0, 1, 0])).tolist() == [
        0.5,
        0.5,
        0,
    ]
