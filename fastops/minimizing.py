"""Full-batch fitting of Parameters, by SciPy's L-BFGS-B."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastops._compile.gradient import gradients_of_sum
from fastops._run.arguments import Arrays
from fastops._run.words import Call
from fastops._support import checks
from fastops._trace.traced import Traced, active
from fastops.optimizers.groups import parameter_list
from fastops.parameter import Parameter
from fastops.transforms import Jitted

SCIPYS_OWN = ("bounds", "callback", "tol")  # arguments of its `minimize`; any other is among its `options`


def minimize(loss: Callable[..., Any], parameters: Iterable[Parameter], *args: Any, **options: Any) -> Any:
    """Minimises the scalar `loss(*args)`, which is traced as a step's is. Returns SciPy's result.

    The Parameters keep the solution or, after an error, their earlier values. `options` are those of L-BFGS-B, such
    as `maxiter`, and `bounds`, `callback` and `tol`.
    """
    from scipy import optimize

    with checks.blaming("minimize"):
        if not callable(loss):
            raise TypeError(f"loss must be a function, got {type(loss).__name__}")
        if not (trained := [p for p in parameter_list(parameters) if p.requires_grad]):
            raise ValueError("parameters must hold at least one Parameter that requires a gradient")
    objective, ends = _Objective(loss, trained), np.cumsum([p.size for p in trained])[:-1]
    start = np.concatenate([p.data.ravel() for p in trained], dtype=np.float64)

    def move_to(point: np.ndarray) -> None:
        for parameter, values in zip(trained, np.split(point, ends)):
            parameter.data = values.reshape(parameter.shape)

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        move_to(point)
        value, gradients = objective(*args)
        return float(value), np.concatenate([np.ravel(each) for each in gradients], dtype=np.float64)

    own = {name: options.pop(name) for name in SCIPYS_OWN if name in options}
    options = {**options.pop("options", {}), **options}
    try:
        result = optimize.minimize(
            value_and_gradient, start.copy(), method="L-BFGS-B", jac=True, options=options, **own
        )
    except BaseException:
        move_to(start)
        raise
    move_to(result.x)
    return result


class _Objective(Jitted):
    def __init__(self, loss: Callable[..., Any], parameters: list[Parameter]) -> None:
        super().__init__(loss, "minimize")
        self._parameters = parameters

    def _dtype_for(self, call: Call) -> np.dtype:
        return min(p.dtype for p in self._parameters)

    def _record(self, args: Arrays, kwargs: dict[str, Any]) -> Any:
        result, tracer = super()._record(args, kwargs), active()
        loss = result[0] if isinstance(result, (tuple, list)) and result else result
        if not isinstance(loss, Traced) or loss.shape or loss.dtype.kind != "f":
            raise ValueError(f"minimize: loss must return a float scalar, such as a mean; got {loss}")
        if tracer.parameters.keys().isdisjoint(self._parameters):
            raise ValueError("minimize: loss uses none of the parameters, so it would fit nothing")
        return loss, [*map(Traced, gradients_of_sum(loss.value, [*map(tracer.parameter, self._parameters)]))]
