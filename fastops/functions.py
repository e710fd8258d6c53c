"""FC, softplus and FSP, and their gradients, as functions of arrays."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastops import _checks
from fastops._plan import activations, gemm, linear, moves
from fastops._plan import fsp as flow
from fastops._plan.activations import Kind
from fastops._plan.buffer import Buffer, Shape
from fastops._plan.builder import Builder
from fastops._run.operation import Operation

Gradient = np.ndarray | None
Results = list[Buffer | None]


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


def _as_in_out(b: Builder, w: Buffer, weight_format: str) -> Buffer:
    if weight_format == "io":
        return moves.reshape(b, w, prod(w.shape[:-1]), w.shape[-1])
    return moves.reshape(b, w, w.shape[0], prod(w.shape[1:])).transpose(1, 0)


def _fc_shape(x: Buffer, w: Buffer, in_num_col_dims: Any, weight_format: Any) -> tuple[Shape, int]:
    """The result's shape, and the number of values in a row of x."""
    _checks.choice("weight_format", weight_format, ("oi", "io"))
    rows, features = linear.split(x.shape, _checks.integer("in_num_col_dims", in_num_col_dims))
    if len(w.shape) not in (2, 4):
        raise ValueError(f"w must have 2 or 4 axes, got shape {w.shape}")
    readings = {"oi": (prod(w.shape[1:]), w.shape[0]), "io": (prod(w.shape[:-1]), w.shape[-1])}
    inputs, outputs = readings.pop(weight_format)
    if inputs != features:
        other, (other_inputs, _) = readings.popitem()
        raise ValueError(
            f"x of shape {x.shape} has {features} values in a row, but w of shape {w.shape} takes {inputs} "
            f"with weight_format={weight_format!r}"
            + f"; weight_format={other!r} would fit"
            * (other_inputs == features)
        )
    return (*rows, outputs), features


def _fused(activation: Any) -> Kind:
    return Kind[(_checks.choice("activation", activation, (None, "relu", "softplus")) or "none").upper()]


def _lower_fc(
    b: Builder, x: Buffer, w: Buffer, bias: Buffer | None, k: Any, weight_format: Any, activation: Any
) -> Results:
    shape, features = _fc_shape(x, w, k, weight_format)
    rows, outputs, post = prod(shape[:-1]), shape[-1], dict[str, Any]()
    if bias is not None:
        if bias.shape not in ((outputs,), (1, outputs)):
            raise ValueError(f"bias must have shape ({outputs},) or (1, {outputs}), got {bias.shape}")
        post["bias"] = moves.dense(b, bias)
    if _fused(activation):
        post["activation"] = _fused(activation)
    y = b.temp(shape, x.dtype)
    gemm.matmul(
        b, moves.reshape(b, x, rows, features), _as_in_out(b, w, weight_format), y.reshape(rows, outputs), **post
    )
    return [y]


def _lower_fc_grad(
    b: Builder,
    dy: Buffer,
    x: Buffer,
    w: Buffer,
    y: Buffer | None,
    k: Any,
    weight_format: Any,
    activation: Any,
    *needs: Any,
) -> Results:
    shape, features = _fc_shape(x, w, k, weight_format)
    rows, outputs = prod(shape[:-1]), shape[-1]
    _checks.same_shape("dy", dy.shape, shape, like="fc's result")
    if _fused(activation):
        if y is None:
            raise ValueError(f"activation={activation!r} needs fc's result as y, got None")
        _checks.same_shape("y", y.shape, shape, like="fc's result")
        given, dy = moves.dense(b, dy), b.temp(shape, dy.dtype)
        moves.combine(b, given, dy, gate=moves.dense(b, y), activation=_fused(activation))
    dy = moves.reshape(b, dy, rows, outputs)
    dx, dw, db = (
        b.temp(shape, dy.dtype) if _checks.flag(f"need_{name}", need) else None
        for name, need, shape in zip(("dx", "dw", "db"), needs, (x.shape, w.shape, (outputs,)))
    )
    if dx is not None:
        gemm.matmul(b, dy, _as_in_out(b, w, weight_format).transpose(1, 0), dx.reshape(rows, features))
    if dw is not None:
        gemm.matmul(b, moves.reshape(b, x, rows, features).transpose(1, 0), dy, _as_in_out(b, dw, weight_format))
    if db is not None:
        moves.sum_rows(b, dy, db)
    return [dx, dw, db]


def _lower_softplus(b: Builder, x: Buffer, beta: Any, threshold: Any, dy: Buffer | None = None) -> Results:
    function = activations.softplus(_checks.non_zero("beta", beta), _checks.threshold("threshold", threshold))
    return [activations.apply(b, function, x, dy)]


def _lower_softplus_grad(b: Builder, dy: Buffer, x: Buffer, beta: Any, threshold: Any) -> Results:
    _checks.same_shape("dy", dy.shape, x.shape, like="x")
    return _lower_softplus(b, x, beta, threshold, dy)


def _lower_fsp_grad(b: Builder, dout: Buffer, x: Buffer, y: Buffer, need_dx: Any, need_dy: Any) -> Results:
    _checks.same_shape("dout", dout.shape, flow.result_shape(x.shape, y.shape), like="fsp's result")
    dx = flow.grad(b, dout, x, y) if _checks.flag("need_dx", need_dx) else None
    return [dx, flow.grad(b, dout.transpose(0, 2, 1), y, x) if _checks.flag("need_dy", need_dy) else None]


_FC = Operation("fc", "x w bias?", _lower_fc)
_FC_GRAD = Operation("fc_grad", "dy x w y?", _lower_fc_grad)
_SOFTPLUS = Operation("softplus", "x", _lower_softplus, in_place=True)
_SOFTPLUS_GRAD = Operation("softplus_grad", "dy x", _lower_softplus_grad, in_place=True)
_FSP = Operation("fsp", "x y", lambda b, x, y: [flow.forward(b, x, y)])
_FSP_GRAD = Operation("fsp_grad", "dout x y", _lower_fsp_grad)
