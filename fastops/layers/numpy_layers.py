"""Gives users' own `forward` and `backward` the bookkeeping that built-in layers get from their runner."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastops._plan.pipeline import Planned
from fastops._run.last_run import NO_FORWARD, LastRun, Report
from fastops._support import checks
from fastops.layers import tuples
from fastops.parameter import Parameter

Method = Callable[..., Any]


def run_forward(last_run: LastRun, name: str, forward: Method, args: Any, kwargs: dict[str, Any]) -> Any:
    is_outermost = tuples.RUNNING.get() is None  # then the caller may edit arrays that it keeps for backward
    if is_outermost:
        args, kwargs = _with_copies((args, kwargs))
    x = args[0] if args else kwargs.get("x")
    running = tuples.RUNNING.set((name, x))
    try:
        result = forward(*args, **kwargs)
    finally:
        tuples.RUNNING.reset(running)
    shapes = {"": tuples.first_shape(x)}, {"": tuples.first_shape(result)}
    if not last_run.report or shapes != (last_run.report.input_shapes, last_run.report.output_shapes):
        last_run.report = Report(*shapes, [Planned("numpy", ("{}", name), 1, ("",))])
    last_run.no_backward, last_run.changes = None, last_run.changes + 1
    return _with_copies(result) if is_outermost else result


def _with_copies(thing: Any) -> Any:
    """Copies the arrays, also inside plain tuples, lists and dicts."""
    if isinstance(thing, np.ndarray):
        return thing.copy(order="K")
    if type(thing) in (tuple, list) and any(isinstance(part, (np.ndarray, tuple, dict)) for part in thing[:2]):
        return type(thing)(map(_with_copies, thing))
    if type(thing) is dict and any(isinstance(part, np.ndarray) for part in thing.values()):
        return {key: _with_copies(part) for key, part in thing.items()}
    return thing


def run_backward(
    last_run: LastRun,
    name: str,
    backward: Method,
    args: Any,
    kwargs: dict[str, Any],
    parameters: Sequence[Parameter],
    zero_grad: Callable[[], None],
) -> Any:
    """Users' code need not know about parameters that are frozen, or that it does not reach."""
    if last_run.no_backward or last_run.report is None:
        raise RuntimeError(f"{name}: cannot run backward: {last_run.no_backward}")
    report, accumulate = last_run.report, kwargs.get("accumulate")
    if args and isinstance(args[0], np.ndarray):
        checks.same_shape(f"{name}.backward: dy", args[0].shape, report.output_shapes[""])
    before = {p: p._grad for p in parameters}
    frozen = {
        p: grad.copy() if accumulate and grad is not None else None for p, grad in before.items() if not p.requires_grad
    }
    if not accumulate:
        zero_grad()
    try:
        result = backward(*args, **kwargs)
    except BaseException:
        for parameter, grad in before.items():
            parameter._grad = grad
        raise
    for parameter, grad in frozen.items():
        parameter.grad = grad
    last_run.no_backward, last_run.changes, report.backward = NO_FORWARD, last_run.changes + 1, report.forward
    return result
