"""FC, softplus and FSP, and their gradients, as functions of arrays."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastops._compile.gradient import gradient
from fastops._graph.graph import current
from fastops._graph.schema import FLOAT, optional
from fastops._graph.value import Value
from fastops._ops import activations, products, sums
from fastops._ops import elementwise as ew
from fastops._ops.shapes import reshape, swap_last_two
from fastops._run.function import Function
from fastops._support import checks

Gradient = np.ndarray | None
# Each with what gives its gradient from its result.
ACTIVATIONS = {
    "relu": (activations.relu, activations.relu_grad),
    "softplus": (activations.plain_softplus, activations.softplus_gate),
}


def fc(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    in_num_col_dims: int = 1,
    weight_format: str = "oi",
    activation: str | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """`activation(x @ w.T + bias)`, of shape `x.shape[:in_num_col_dims] + (out,)`.

    The first `in_num_col_dims` axes of x make the rows and the rest are flattened; -1 means all but the last.
    w is (out, in) or OIHW; with `weight_format="io"` it is (in, out) or IHWO. bias is (out,) or (1, out).
    `activation` is None, "relu" or "softplus".
    """
    return _FC.run((in_num_col_dims, weight_format, activation), (x, w, bias), out)[0]


def fc_grad(
    dy: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    *,
    in_num_col_dims: int = 1,
    weight_format: str = "oi",
    activation: str | None = None,
    y: ArrayLike | None = None,
    need_dx: bool = True,
    need_dw: bool = True,
    need_db: bool = True,
) -> tuple[Gradient, Gradient, Gradient]:
    """The gradients (dx, dw, db) of `fc`; one that is not needed is None. An activation needs fc's result `y`."""
    return _FC_GRAD.run((in_num_col_dims, weight_format, activation, need_dx, need_dw, need_db), (dy, x, w, y))


def softplus(
    x: ArrayLike, beta: float = 1.0, threshold: float | None = None, *, out: np.ndarray | None = None
) -> np.ndarray:
    """log(1 + e^(beta x)) / beta, and x itself where beta x > threshold. `out` may be x."""
    return _SOFTPLUS.run((beta, threshold), (x,), out)[0]


def softplus_grad(
    dy: ArrayLike, x: ArrayLike, beta: float = 1.0, threshold: float | None = None, *, out: np.ndarray | None = None
) -> np.ndarray:
    """dy times the slope of `softplus` at x. `out` may be dy or x."""
    return _SOFTPLUS_GRAD.run((beta, threshold), (dy, x), out)[0]


def fsp(x: ArrayLike, y: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """The flow-of-solution-procedure matrix: `einsum("nchw,ndhw->ncd", x, y) / (H * W)`."""
    return _FSP.run((), (x, y), out)[0]


def fsp_grad(
    dout: ArrayLike, x: ArrayLike, y: ArrayLike, *, need_dx: bool = True, need_dy: bool = True
) -> tuple[Gradient, Gradient]:
    """The gradients (dx, dy) of `fsp`; one that is not needed is None."""
    return _FSP_GRAD.run((need_dx, need_dy), (dout, x, y))


def _fc(x: Value, w: Value, bias: Value | None, in_num_col_dims: Any, weight_format: Any, activation: Any) -> Value:
    checks.choice("weight_format", weight_format, ("oi", "io"))
    rows, features = products.split_rows(x.shape, checks.integer("in_num_col_dims", in_num_col_dims))
    if w.ndim not in (2, 4):
        raise ValueError(f"w must have 2 or 4 axes, got shape {w.shape}")
    readings = {"oi": (prod(w.shape[1:]), w.shape[0]), "io": (prod(w.shape[:-1]), w.shape[-1])}
    inputs, outputs = readings.pop(weight_format)
    if inputs != features:
        other, (other_inputs, _) = readings.popitem()
        hint = f"; weight_format={other!r} would fit" if other_inputs == features else ""
        raise ValueError(
            f"x of shape {x.shape} has {features} values in a row, but w of shape {w.shape} takes {inputs} "
            f"with weight_format={weight_format!r}{hint}"
        )
    if bias is not None and bias.shape not in ((outputs,), (1, outputs)):
        raise ValueError(f"bias must have shape ({outputs},) or (1, {outputs}), got {bias.shape}")
    w = reshape(w, (inputs, outputs)) if weight_format == "io" else swap_last_two(reshape(w, (outputs, inputs)))
    y = products.product(reshape(x, (*rows, features)), w, bias)
    return y if checks.choice("activation", activation, (None, *ACTIVATIONS)) is None else ACTIVATIONS[activation][0](y)


def _gradients(y: Value, dy: Value, sources: dict[str, Value], needs: tuple[Any, ...]) -> list[Value | None]:
    wanted = [x for (name, x), need in zip(sources.items(), needs) if checks.flag(f"need_{name}", need)]
    found = dict(zip(wanted, gradient(current(), [(y, dy)], wanted)))
    return [found.get(x) for x in sources.values()]


def _fc_grad(
    dy: Value, x: Value, w: Value, y: Value | None, k: Any, weight_format: Any, activation: Any, *needs: Any
) -> list[Value | None]:
    bias = sums.filled(_fc(x, w, None, k, weight_format, activation).shape[-1:], 0, x.dtype)
    plain = _fc(x, w, bias, k, weight_format, None)  # only its gradient is run
    checks.same_shape("dy", dy.shape, plain.shape, like="fc's result")
    if activation is not None:
        if y is None:
            raise ValueError(f"activation={activation!r} needs fc's result as y, got None")
        checks.same_shape("y", y.shape, plain.shape, like="fc's result")
        dy = ACTIVATIONS[activation][1](y, dy)
    return _gradients(plain, dy, dict(dx=x, dw=w, db=bias), needs)


def _softplus(x: Value, beta: Any, threshold: Any) -> Value:
    if isinstance(beta, Value):
        return ew.divide(_softplus(ew.multiply(x, beta), 1.0, threshold), beta)
    return activations.softplus(x, checks.non_zero("beta", beta), checks.threshold("threshold", threshold))


def _softplus_grad(dy: Value, x: Value, beta: Any, threshold: Any) -> list[Value | None]:
    checks.same_shape("dy", dy.shape, x.shape, like="x")
    return gradient(current(), [(_softplus(x, beta, threshold), dy)], [x])


def _fsp_grad(dout: Value, x: Value, y: Value, *needs: Any) -> list[Value | None]:
    result = products.fsp(x, y)
    checks.same_shape("dout", dout.shape, result.shape, like="fsp's result")
    return _gradients(result, dout, dict(dx=x, dy=y), needs)


_FC = Function("fc", _fc, dict(x=FLOAT, w=FLOAT, bias=optional(FLOAT)))
_FC_GRAD = Function("fc_grad", _fc_grad, dict(dy=FLOAT, x=FLOAT, w=FLOAT, y=optional(FLOAT)), instead="F.grad")
_SOFTPLUS = Function("softplus", _softplus, dict(x=FLOAT), in_place=True)
_SOFTPLUS_GRAD = Function("softplus_grad", _softplus_grad, dict(dy=FLOAT, x=FLOAT), instead="F.grad", in_place=True)
_FSP = Function("fsp", products.fsp, dict(x=FLOAT, y=FLOAT))
_FSP_GRAD = Function("fsp_grad", _fsp_grad, dict(dout=FLOAT, x=FLOAT, y=FLOAT), instead="F.grad")
