"""Lowers elementwise activations."""

from enum import IntEnum
from math import inf
from typing import NamedTuple

from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder

STREAMING_BYTES = 16 << 20  # a result this large would only push its own operands out of the cache


class Kind(IntEnum):
    """As in fastops/kernels/epilogue.h."""

    NONE, RELU, SOFTPLUS, SOFTPLUS_BETA, TANH, SIGMOID, ELU, GELU = range(8)


class Activation(NamedTuple):
    kind: Kind
    alpha: float = 1.0  # ELU's alpha, or softplus's beta
    threshold: float = inf

    @property
    def fuses(self) -> bool:
        """Whether an epilogue can apply it, and get its slope from its output."""
        return self.kind in (Kind.RELU, Kind.SOFTPLUS)


def softplus(beta: float, threshold: float | None) -> Activation:
    if beta == 1 and threshold is None:
        return Activation(Kind.SOFTPLUS)
    return Activation(Kind.SOFTPLUS_BETA, beta, inf if threshold is None else threshold)


def apply(b: Builder, activation: Activation, x: Buffer, dy: Buffer | None = None) -> Buffer:
    """The activation of x or, with dy, the gradient for x; in x's memory order."""
    if x.dtype != moves.FLOAT64 and activation.kind == Kind.SOFTPLUS_BETA and not 1e-30 < abs(activation.alpha) < 1e30:
        return moves.cast(b, apply(b, activation, moves.cast(b, x, moves.FLOAT64), dy), x.dtype)
    y = b.temp_like(x)
    if dy is None and not x.is_dense(y.order):
        moves.copy(b, x, y)
        x = y
    b.emit_flat(
        "activate" if dy is None else "activate_grad", y, moves.PASS_CYCLES if activation.kind == Kind.RELU else 14,
        detail=f"{activation.kind.name.lower()} {y.size}", streaming=y.storage.nbytes >= STREAMING_BYTES,
        x=moves.conform(b, x, y), dy=dy and moves.conform(b, dy, y), y=y, **activation._asdict(),
    )  # fmt: skip
    return y
