"""Runs a model at a series of sizes, and holds each run to that of a copy which has never seen another size."""

import copy

import numpy as np
from helpers import leaves

import fastops as fo

TABLES = "padded_places", "pool_windows", "pool_holders", "share_runs", "resample_terms"  # a plain plan has made them


def plans_in(report):
    return sum(row.calls for row in report.planning if row.primitive.kernel == "planning")


def traces_in(report):
    return sum(row.calls for row in report.planning if row.primitive.kernel == "tracing")


def bits(thing):
    """Every NaN counts as one: which of two operands' an instruction passes on is the compiler's choice."""
    arrays = [None if x is None else np.asarray(x) for x in leaves(thing)]
    return [x if x is None else (x.shape, x.dtype, hash(np.where(x != x, np.nan, x).tobytes())) for x in arrays]


def _seeds(y):
    if isinstance(y, tuple):
        return tuple(map(_seeds, y))
    return np.random.default_rng(y.size).normal(size=y.shape).astype(y.dtype) if y.dtype.kind == "f" else None


def _work(pipeline):
    return [primitive for primitive in pipeline if primitive.kernel not in TABLES]


def outcome(model, args):
    """All that a call shows: of a layer with its backward, of a predictor, or of a step."""
    try:
        y = model(*args)
    except (ValueError, IndexError) as error:
        return (repr(error),)
    if not isinstance(model, fo.Layer):
        return bits(y), _work(model.pipeline)
    seeds = _seeds(y)
    dx = model.backward(seeds) if any(seed is not None for seed in leaves(seeds)) else None
    gradients = (dx, *(p.grad for p in model.parameters())) if dx is not None else ()
    return bits((y, gradients, *model.state_dict().values())), _work(model.pipeline_fwd), _work(model.pipeline_bwd)


def check_series(model, series, same_pipelines=True):
    """Returns how many plans and traces the model made."""
    reports = []
    for args in series:
        args = args if isinstance(args, tuple) else (args,)
        expected = outcome(copy.deepcopy(model), args)
        with fo.profile() as report:
            found = outcome(model, args)
        shapes = [np.shape(x) or x for x in args]
        for ran, wanted in zip(found[1:], expected[1:], strict=False) if same_pipelines else ():
            assert ran == wanted, f"{shapes}: {set(ran) ^ set(wanted)}"
        assert found[0] == expected[0], f"{shapes}: {found[0]!s:.200} is not {expected[0]!s:.200}"
        reports.append(report)
    return sum(map(plans_in, reports)), sum(map(traces_in, reports))
