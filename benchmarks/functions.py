"""NumPy's and SciPy's functions, each alone on a million elements. fastops runs the same lambda under `jit`."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import scipy  # loads its parts on first use, so processes whose start is timed do not pay for them
from numpy.lib.stride_tricks import sliding_window_view

N, SIDE = 1_000_000, 1000

# A function's arguments are these, by their names.
ARGUMENTS: dict[str, Callable[[np.random.Generator], Any]] = {
    "x": lambda rng: rng.normal(size=N),
    "y": lambda rng: rng.normal(size=N),
    "unit": lambda rng: rng.uniform(0.01, 0.99, N),
    "positive": lambda rng: rng.uniform(1, 9, N),
    "gaps": lambda rng: np.where(rng.random(N) < 0.1, np.nan, rng.random(N)),
    "a": lambda rng: rng.normal(size=(SIDE, SIDE)),
    "b": lambda rng: rng.normal(size=(SIDE, SIDE)),
    "definite": lambda rng: np.eye(SIDE) + np.cov(rng.normal(size=(SIDE, SIDE))),
    "triples": lambda rng: rng.normal(size=(N // 3, 3)),
    "near_one": lambda rng: 1 + 1e-4 * rng.normal(size=(SIDE, SIDE)),
    "row": lambda rng: rng.normal(size=SIDE),
    "knots": lambda rng: np.linspace(-3, 3, SIDE),
    "taps": lambda rng: rng.normal(size=15),
    "ids": lambda rng: rng.integers(0, SIDE, N),
    "others": lambda rng: rng.integers(0, 9, N),
    "few": lambda rng: rng.integers(0, SIDE, 50),
    "order": lambda rng: rng.permutation(N),
    "mask": lambda rng: rng.random(N) < 0.5,
    "graph": lambda rng: scipy.sparse.random_array((N // 10, N // 10), density=1e-4, format="csr", rng=rng),
    "nodes": lambda rng: rng.normal(size=(N // 10, 10)),
}


def arguments(function: Callable[..., Any], dtype: str) -> list[Any]:
    rng = np.random.default_rng(0)
    made = [ARGUMENTS[name](rng) for name in signature(function).parameters]
    return [x.astype(dtype) if x.dtype.kind == "f" else x for x in made]


def results(y: Any) -> list[np.ndarray]:
    return [np.asarray(each, np.float64) for each in (y if isinstance(y, (tuple, list)) else [y])]


def written(x: Any, key: Any, new: Any) -> Any:
    y = x.copy()
    y[key] = new
    return y


def at(ufunc: np.ufunc) -> Callable[..., Any]:
    def function(row: Any, ids: Any, x: Any) -> Any:
        ufunc.at(y := row.copy(), ids, x)
        return y

    return function


def of_x(f: Any) -> Callable[..., Any]:
    return lambda x: f(x)


def of_unit(f: Any) -> Callable[..., Any]:
    return lambda unit: f(unit)


def of_positive(f: Any) -> Callable[..., Any]:
    return lambda positive: f(positive)


def of_two(f: Any) -> Callable[..., Any]:
    return lambda x, positive: f(x, positive)


def of_ids(f: Any) -> Callable[..., Any]:
    return lambda ids, others: f(ids, others)


def of_matrix(f: Any) -> Callable[..., Any]:
    return lambda definite: f(definite)


def each(wrap: Callable[[Any], Any], module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: wrap(getattr(module, name)) for name in names.split()}


# NumPy's results are copied where they would be views, since a traced function returns arrays of its own.
FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "Elementwise functions": {
        **each(of_x, np, "arctan sinh cosh arcsinh exp2 cbrt floor ceil trunc round isnan isinf isfinite signbit"),
        **each(of_unit, np, "tan arcsin arccos"), **each(of_positive, np, "arccosh log2 log10"),
        **each(of_two, np, "arctan2 hypot copysign nextafter remainder floor_divide fmod"),
        **each(of_ids, np, "bitwise_and bitwise_or bitwise_xor left_shift right_shift"),
        "erf": lambda x: scipy.special.erf(x), "erfc": lambda x: scipy.special.erfc(x),
        "expit": lambda x: scipy.special.expit(x), "logit": lambda unit: scipy.special.logit(unit),
        "gammaln": lambda positive: scipy.special.gammaln(positive),
        "nan_to_num": lambda gaps: np.nan_to_num(gaps), "interp": lambda x, knots, row: np.interp(x, knots, row),
    },
    "Scans and summaries": {
        "cumsum": lambda unit: np.cumsum(unit), "cumsum, axis 0": lambda a: np.cumsum(a, 0),
        "cumsum, axis 1": lambda a: np.cumsum(a, 1), "cumprod": lambda near_one: np.cumprod(near_one, 1),
        "prod": lambda near_one: np.prod(near_one, 1), "any": lambda a: np.any(a > 3, 1),
        "all": lambda a: np.all(a < 3, 0),
        "count_nonzero": lambda x: np.count_nonzero(x), "nansum": lambda gaps: np.nansum(gaps),
        "nanmean": lambda gaps: np.nanmean(gaps), "average": lambda unit, positive: np.average(unit, weights=positive),
        **each(of_x, np, "diff gradient"), "convolve": lambda x, taps: np.convolve(x, taps),
        "sliding_window_view": lambda x: sliding_window_view(x, 8).max(1),
    },
    "Order and sets": {
        **each(of_x, np, "sort median"), "argsort": lambda order: np.argsort(order * 0.5),
        "sort, axis 1": lambda a: np.sort(a, 1), "sort, axis 0": lambda a: np.sort(a, 0),
        "median, axis 1": lambda a: np.median(a, 1), "quantile": lambda x: np.quantile(x, 0.9),
        "argpartition": lambda x: x[np.argpartition(x, 1000)[1000]],
        "partition": lambda x: np.partition(x, 1000)[1000],
        "argpartition, at the middle": lambda x: x[np.argpartition(x, N // 2)[N // 2]],
        "searchsorted": lambda knots, x: np.searchsorted(knots, x), "isin": lambda ids, few: np.isin(ids, few),
        "unique": lambda ids: np.unique(ids), "unique with counts": lambda ids: np.unique(ids, return_counts=True),
        "bincount": lambda ids: np.bincount(ids), "bincount, weighted": lambda ids, unit: np.bincount(ids, unit),
    },
    "Writes and masks": {
        "y[::2] = v": lambda x, y: written(x, slice(None, None, 2), y[1::2]),
        "y[order] = v": lambda x, order, y: written(x, order, y),
        "y[mask] = 0": lambda x, mask: written(x, mask, 0), "add.at": at(np.add), "maximum.at": at(np.maximum),
        "minimum.at": at(np.minimum), "x[mask]": lambda x, mask: x[mask], "nonzero": lambda mask: np.nonzero(mask),
    },
    "Joining": {
        **{name: (lambda f: lambda a, b: f([a, b]))(getattr(np, name)) for name in ("hstack", "vstack")},
        "column_stack": lambda x, y: np.column_stack([x, y]), "tile": lambda row: np.tile(row, SIDE),
        "repeat": lambda row: np.repeat(row, SIDE), "roll": lambda a: np.roll(a, 7, 1), "tril": lambda a: np.tril(a),
        "array_split": lambda x: [part.copy() for part in np.array_split(x, 7)], "diag": lambda row: np.diag(row),
        "meshgrid": lambda row, knots: np.meshgrid(row, knots),
    },
    "Products and np.linalg": {
        "outer": lambda row, knots: np.outer(row, knots), "inner": lambda a, row: np.inner(a, row),
        "vdot": lambda unit, positive: np.vdot(unit, positive), "vecdot": lambda a, b: np.vecdot(a, b),
        "tensordot": lambda a, b: np.tensordot(a, b, 1), "cross": lambda triples: np.cross(triples, triples[::-1]),
        "einsum of three": lambda row, a, knots: np.einsum("i,ij,j->j", row, a, knots, optimize=True),
        "sparse @ dense": lambda graph, nodes: graph @ nodes, "dense @ sparse": lambda nodes, graph: nodes.T @ graph,
        "solve": lambda definite, row: np.linalg.solve(definite, row),
        **each(of_matrix, np.linalg, "inv cholesky slogdet eigvalsh svdvals"),
    },
}  # fmt: skip
