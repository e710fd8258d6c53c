"""The steps of `formulas` for NumPy's further functions, for writes, loops and sparse matrices."""

import numpy as np
from formula_parts import a_slice, an_axis, filled, positive, reducing, some, some_axes, untied, whole_numbers
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse, special


def unary(*functions, domain=np.sin):
    return lambda F, rng, x, y: sum(function(domain(x + 0.013)) for function in functions)


def matrix(rng, x, rows, columns):
    """Well conditioned, with distinct singular values."""
    cells = np.tanh(np.take(filled(x), np.arange(rows * columns), mode="wrap")).reshape(rows, columns)
    return 0.2 * cells + np.eye(rows, columns) * (1 + 1.5 * np.arange(columns)) + 0.1 * rng.normal(size=(rows, columns))


def square(rng, x):
    return np.stack([matrix(rng, x, 3, 3), matrix(rng, -x, 3, 3).T])[some(rng, [0, ...])]


def symmetric(rng, x):
    a = square(rng, x)
    return a + np.swapaxes(a, -1, -2)


def oblong(rng, x):
    return matrix(rng, x, *some(rng, [(4, 2), (2, 4), (3, 3)]))


def flat(*arrays):
    return np.concatenate([np.ravel(x) for x in arrays])


def svd(F, rng, x, y):
    u, s, vh = np.linalg.svd(a := oblong(rng, x), full_matrices=some(rng, [False, True]))
    return flat(u[:, : s.size] ** 2, s, vh[: s.size] ** 2, np.linalg.svd(a, compute_uv=False), np.linalg.matrix_rank(a))


def qr(F, rng, x, y):
    q, r = np.linalg.qr(a := oblong(rng, x), some(rng, ["reduced", "complete"]))
    return flat(q[:, : min(a.shape)], r)


def eigh(F, rng, x, y):
    values, vectors = np.linalg.eigh(a := symmetric(rng, x), some(rng, "LU"))
    return flat(values, vectors**2, np.linalg.eigvalsh(a))


def write_slices(F, rng, x, y):
    z, key = x * 2, tuple(a_slice(rng, size) for size in x.shape)
    z[key] = some(rng, [np.sin(x)[key], 0.5, y.sum()])
    z[..., ::2] += np.cos(x[..., ::2])
    z[key] *= 1.5
    return z


def write_arrays(F, rng, x, y):
    z, axis = filled(x).copy(), an_axis(rng, x) % x.ndim
    places = whole_numbers(rng, np.broadcast_to(filled(y).reshape(-1)[0], 5), z.shape[axis])
    key = (*[slice(None)] * axis, some(rng, [places, rng.integers(0, z.shape[axis], 4)]))
    new = untied(rng, np.sin(z[key]))
    some(rng, [lambda z, key, new: z.__setitem__(key, new), np.add.at, np.maximum.at, np.minimum.at])(z, key, new)
    return z


def write_masked(F, rng, x, y):
    z = x.copy()
    z[x > 0.13] = y.sum() * 0.1
    z[rng.random(x.shape[:1]) < 0.5] *= 2
    return z


def masked(F, rng, x, y):
    z = np.sin(x)
    z[x < -0.21] = x[x < -0.21] ** 2
    return np.append(
        z[..., x.reshape(x.size // max(x.shape[-1], 1), x.shape[-1]).sum(0) > 0.13], sum(np.nonzero(x > 0.13))
    )


def unique(F, rng, x, y):
    values, firsts, inverse, counts = np.unique(untied(rng, x), True, True, True)
    return flat(values * counts, firsts / 9, values[inverse])


def bincount(F, rng, x, y):
    x = filled(x).ravel()
    return np.bincount(whole_numbers(rng, x, 3) + 3, np.sin(x), some(rng, [0, 9]))


def interp(F, rng, x, y):
    xp = np.cumsum(positive(np.take(filled(y), np.arange(6), mode="wrap"))) - 2.013
    return np.interp(x, xp, np.sin(xp), *some(rng, [(), (0.3, -1.0)]))


def scan(F, rng, x, y):
    def body(carry, row):
        total, count = carry
        total = np.tanh(total * 0.7 + row * np.sin(y).sum())
        return (total, count + 1), {"scaled": total * count, "is_high": row > 0.13}

    x = filled(x)
    (last, count), rows = F.scan(body, (x[0] * 0.5, 0), x, reverse=some(rng, [False, True]))
    return rows["scaled"] * rows["is_high"] + last / count


def cond(F, rng, x, y):
    return F.cond(
        np.sin(x).sum() > some(rng, [-1e3, 0.013, 1e3]), lambda a, b: np.sin(a * b), lambda a, b: a + b * b, x, y
    )


def sparse_product(F, rng, x, y):
    a = sparse.random(5, x.shape[-1], 0.4, some(rng, ["csr", "csc", "coo"]), random_state=rng)
    rows = x.reshape(x.size // max(x.shape[-1], 1), x.shape[-1])
    return flat(a @ rows.T, rows @ a.T, a @ rows.sum(0))


def along(function, prepare=lambda rng, x: x):
    return lambda F, rng, x, y: function(prepare(rng, x), axis=some(rng, [None, an_axis(rng, x), an_axis(rng, x)]))


def vector(x):
    return np.sin(filled(x)).ravel()[:40]


def with_gaps(x):
    return np.where((np.arange(x.size) % 5 == 3).reshape(x.shape), np.nan, x)


STEPS = {
    "arcs": unary(np.arcsin, np.arccos, np.arctan, np.tan, domain=lambda x: 0.9 * np.sin(x)),
    "hyperbolic": unary(np.sinh, np.cosh, np.arcsinh, lambda x: np.arccosh(x + 2.2), domain=lambda x: 1.1 * np.sin(x)),
    "logs": unary(np.log2, np.log10, np.exp2, np.cbrt, np.deg2rad, np.sinc, domain=positive),
    "rounding": lambda F, rng, x, y: y * unary(np.floor, np.ceil, np.trunc, np.rint, domain=np.positive)(F, rng, x, y),
    "round": lambda F, rng, x, y: x * np.round(x + 0.013, some(rng, [0, 1, -1])) + np.fmod(x + 0.013, 0.77),
    "of_two": lambda F, rng, x, y: np.arctan2(x + 0.013, positive(y)) + np.hypot(x, positive(y))
        + np.fmax(x, y + 0.019),
    "signs": lambda F, rng, x, y: np.copysign(positive(x), y + 0.013) + np.signbit(y + 0.013) + np.nextafter(x, 9),
    "scipy": unary(special.erf, special.erfc, special.expit, special.logit, special.ndtr, domain=lambda x:
        positive(x) / 2),
    "gammaln": unary(special.gammaln, special.digamma, domain=lambda x: 3 * positive(x)),
    "bits": lambda F, rng, x, y: x * ((n := whole_numbers(rng, filled(y).ravel()[:1], 9)[0]) & 6 | ~n << 1 ^ n >> 1),
    "prod": lambda F, rng, x, y: reducing(np.prod)(F, rng, 1 + 0.1 * np.sin(x), y),
    "any": lambda F, rng, x, y: x.sum() * reducing(some(rng, [np.any, np.all, np.count_nonzero]))(F, rng, x > 0.13, y),
    "cumsum": along(np.cumsum, lambda rng, x: np.sin(x) / 4),
    "cumprod": along(np.cumprod, lambda rng, x: 1 + np.sin(x) / 20),
    "sort": along(np.sort, untied),
    "argsort": lambda F, rng, x, y: np.take_along_axis(z := untied(rng, x), np.argsort(-z, a := an_axis(rng, x)), a),
    "median": lambda F, rng, x, y: reducing(np.median)(F, rng, untied(rng, x), y),
    "quantile": lambda F, rng, x, y: np.quantile(untied(rng, x), some(rng, [0.3, [0, 0.55, 1]]), some_axes(rng, x)),
    "searchsorted": lambda F, rng, x, y: x * np.searchsorted(np.sort(vector(y)), x + 0.013,
        some(rng, ["left", "right"])),
    "isin": lambda F, rng, x, y: filled(x) * np.isin(whole_numbers(rng, filled(x), 4), [-4, 3, 0]),
    "average": lambda F, rng, x, y: np.average(x := filled(x), some_axes(rng, x), positive(x)),
    "nans": lambda F, rng, x, y: flat(np.nansum(z := with_gaps(filled(x)), -1), np.nanmean(z), np.nan_to_num(z, nan=2)),
    "diff": lambda F, rng, x, y: np.diff(x, some(rng, [1, 2]), an_axis(rng, x), prepend=y.sum()),
    "gradient": lambda F, rng, x, y: np.gradient(
        z := np.append(vector(x), [0.1, 0.7]), some(rng, [0.5, np.cumsum(positive(z))]), edge_order=some(rng, [1, 2])),
    "convolve": lambda F, rng, x, y: some(rng, [np.convolve, np.correlate])(
        vector(x), vector(y)[: some(rng, [2, 3, 40])], some(rng, ["full", "same", "valid"])),
    "stacks": lambda F, rng, x, y: some(rng, [np.hstack, np.vstack, np.column_stack, np.dstack])([x, np.sin(x)]),
    "array_split": lambda F, rng, x, y: np.concatenate(np.array_split(np.atleast_2d(np.atleast_1d(x)), 3, -1)[::-1],
        -1),
    "tile": lambda F, rng, x, y: np.tile(x, some(rng, [2, (2, 1), (1, 1, 2)])),
    "repeat": lambda F, rng, x, y: np.repeat(x, some(rng, [2, np.arange(x.shape[-1]) % 3]), -1),
    "roll": lambda F, rng, x, y: np.roll(x, some(rng, [1, -4]), some(rng, [None, an_axis(rng, x)])),
    "diagonals": lambda F, rng, x, y: flat(
        np.diag(vector(x)[:5], k := some(rng, [0, 1, -2])), np.diag(a := oblong(rng, x), k), np.trace(a), np.tril(a, k),
        np.triu(a, k)),
    "windows": lambda F, rng, x, y: sliding_window_view(z := filled(x), min(z.shape[-1], 3), -1),
    "meshgrid": lambda F, rng, x, y: np.multiply(*np.meshgrid(vector(x)[:5], np.linspace(np.sin(y).sum(), 2, 4))),
    "products": lambda F, rng, x, y: flat(
        np.outer(v := vector(x)[:5], v), np.inner(a := square(rng, y), a), np.vdot(v, v), np.kron(v, v),
        getattr(np, "vecdot", np.multiply)(a, a),
        np.tensordot(a, a, ([-1, -2], [-2, -1])), np.cross(a, np.sin(a))),
    "long_einsum": lambda F, rng, x, y: np.einsum(
        "ij,...jk,kk,k->...i", matrix(rng, x, 2, 3), square(rng, y), matrix(rng, y, 3, 3), matrix(rng, x, 1, 3)[0]),
    "solve": lambda F, rng, x, y: flat(
        np.linalg.solve(a := square(rng, x), matrix(rng, y, 3, 2)[None]), np.linalg.inv(a)),
    "det": lambda F, rng, x, y: flat(np.linalg.det(a := square(rng, x)), *np.linalg.slogdet(-a)),
    "cholesky": lambda F, rng, x, y: np.linalg.cholesky(symmetric(rng, x)),
    "pinv": lambda F, rng, x, y: flat(np.linalg.pinv(a := oblong(rng, x)), np.linalg.norm(a, some(rng, [2, "nuc"]))),
    "lstsq": lambda F, rng, x, y: flat(
        *np.linalg.lstsq(a := oblong(rng, x), np.sin(a + y.sum())[:, some(rng, [0, ...])], None)),
    "vander": lambda F, rng, x, y: np.rot90(
        np.vander(vector(x)[:5], 4, some(rng, [False, True])), some(rng, [1, 2, -1])),
    "matrix_power": lambda F, rng, x, y: np.linalg.matrix_power(square(rng, x) / 3, some(rng, [0, 3, -1])),
    **{step.__name__: step for step in (svd, qr, eigh, write_slices, write_arrays, write_masked, masked, unique)},
    **{step.__name__: step for step in (bincount, interp, scan, cond, sparse_product)},
}  # fmt: skip
