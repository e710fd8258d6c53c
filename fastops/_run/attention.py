"""The call that `F.attention` and the attention layers share."""

from typing import Any

import numpy as np

from fastops._graph.schema import FLOAT, INTEGER, INTERNAL, optional
from fastops._graph.value import Value
from fastops._ops import attention, noise
from fastops._run.eager import noise_state
from fastops._run.function import Function
from fastops._support import checks
from fastops._trace import traced


def attend(
    q: Any, k: Any, v: Any, mask: Any, offsets: Any, rate: Any, scale: Any, causal: Any, with_weights: bool = False,
    window: Any = None, relative_bias: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The result, and perhaps the weights. `rate` is dropout's, as a float64 array or traced value; or None."""
    of_bools = False
    if mask is not None:
        with checks.blaming("attention"):
            mask, of_bools = checked_mask("mask", mask, "lets a query see a key")
    state = None if rate is None else noise_state()
    return _ATTENTION.run(
        (of_bools, scale, causal, with_weights, window), (q, k, v, mask, offsets, state, rate, relative_bias)
    )


def checked_mask(name: str, mask: Any, meaning: str) -> tuple[Any, bool]:
    """The mask, and whether it holds bools. Integers are refused: they could mean bools, or terms of the scores."""
    if not traced.holds_operands(mask):
        mask = checks.real_array(name, mask)
        if mask.dtype.kind == "b" and mask.ndim:  # converting a broadcast would fill it out
            mask = mask[tuple(slice(None if stride else 1) for stride in mask.strides)]
    elif isinstance(mask, (list, tuple)):
        mask = traced.lift(mask)
    if mask.dtype.kind not in "bf":
        raise TypeError(f"{name} must hold floats, or bools in which True {meaning}; got dtype {mask.dtype}")
    return mask, mask.dtype.kind == "b"


def _formula(
    q: Value, k: Value, v: Value, mask: Value | None, offsets: Value | None, state: Value | None, rate: Any,
    relative_bias: Value | None, of_bools: bool, scale: Any, causal: Any, with_weights: bool, window: Any,
) -> list[Value | None]:  # fmt: skip
    mask, causal = attention.as_terms(mask) if mask and of_bools else mask, checks.flag("is_causal", causal)
    dropping: attention.Dropping = (noise.NEXT_KEY(state, rate), rate) if state else (None, None)
    y = attention.attention(q, k, v, mask, offsets, dropping, scale, causal, False, window, relative_bias)
    return [y, attention.weights(q, k, mask, dropping, causal) if with_weights else None]


def dropout_rate(name: str, given: Any) -> Any:
    """As `attend` takes it."""
    if not isinstance(given, traced.Operand):
        return np.array(rate) if (rate := checks.fraction(name, given)) else None
    if given.shape:
        raise ValueError(f"{name} must be one number, got shape {given.shape}")
    return traced.Traced(traced.as_dtype(traced.lift(given), checks.FLOAT64))


_OPERANDS = dict(
    q=FLOAT, k=FLOAT, v=FLOAT, mask=optional(FLOAT), offsets=optional(INTEGER), state=INTERNAL, rate=INTERNAL,
    relative_bias=optional(FLOAT),
)  # fmt: skip
_ATTENTION = Function("attention", _formula, _OPERANDS)
