"""Scaled dot-product attention, which never stores its matrix of weights."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current, no_second_derivative
from fastops._graph.schema import FLOAT, INTEGER, INTERNAL, optional
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, products, reductions, rowwise, sequences, shapes, sums
from fastops._ops.lowering import Lowering
from fastops._plan import attention as plan
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape

Dropping = tuple[Value, Value] | tuple[None, None]  # a key and a rate


class Attention(Op):
    """q, k and v are (N, heads, rows, features). The mask is added to the scores, (N, heads, queries, keys).

    With offsets N is 1, and the rows are those of a ragged batch. A key and a rate give dropout. For the gradient, its
    node also gives each query's largest score, and the inverse of its softmax's sum.
    """

    name = "attention"
    inputs = dict(
        q=FLOAT, k=FLOAT, v=FLOAT, mask=optional(FLOAT), offsets=optional(INTEGER), key=INTERNAL, rate=INTERNAL
    )
    attributes: dict[str, checks.Check] = dict(scale=checks.real, causal=checks.flag)
    saved_outputs = 2

    def __call__(
        self, q: Value, k: Value, v: Value, mask: Value | None, offsets: Value | None,
        dropping: Dropping = (None, None), **settings: Any,
    ) -> Value:  # fmt: skip
        if offsets is not None:
            schema.check_rank("q", q, 4)
            offsets = sequences.check_offsets(offsets, q.shape[2], self.name)
        return self.node(q, k, v, mask, offsets, *dropping, is_served=current().is_serving, **settings)

    def infer(
        self, q: Value, k: Value, v: Value, mask: Value | None, offsets: Value | None, *dropping: Any, **settings: Any
    ) -> Sequence[Value]:
        is_relative = settings.get("is_relative")
        if mask and offsets and not is_relative:
            raise ValueError("it takes a mask or offsets, not both: a ragged batch has no matrix of scores to mask")
        for name, x in ("q", q), ("k", k), ("v", v), ("the mask", mask or q):
            schema.check_rank(name, x, 4)
        keys = (1, *q.shape[1:3]) if offsets else (*q.shape[:2], k.shape[2])
        schema.check_shape("q", q, (*keys[:2], q.shape[2], 1 if symbolic.same(q.shape[3], 0) else q.shape[3]))
        schema.check_shape("k", k, (*keys, q.shape[3]))
        schema.check_shape("v", v, (*keys, v.shape[3]))
        if is_relative:
            _check_distances(mask, q.shape[1])
        elif mask:
            _check_mask(mask.shape, (*q.shape[:3], k.shape[2]))
        return [Value(shape, q.dtype) for shape in ((*q.shape[:3], v.shape[3]), q.shape[:3], q.shape[:3])]

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        settings = {name: each for name, each in node.attributes.items() if name != "is_served"}
        *gradients, d_mask = ATTENTION_GRAD(*node.inputs, dy, *node.outputs, **settings)
        return [*gradients, sums.sum_to(d_mask, node.input("mask").shape) if wanted[3] else None]

    def unfused(
        self, q: Value, k: Value, v: Value, mask: Value | None, offsets: Value | None, *dropping: Any, scale: float,
        causal: bool, window: int | None = None, is_relative: bool = False, **_: Any,
    ) -> Value:  # fmt: skip
        mask = _whole_mask(q, k, mask, window, is_relative)
        if offsets is not None:
            if dropping[0] is not None:
                raise no_second_derivative("attention with both offsets and dropout")
            _, owners = sequences.sequence_positions.node(offsets, rows=q.shape[2])
            apart = as_terms(ew.cast(ew.equal(shapes.reshape(owners, (owners.size, 1)), owners), q.dtype))
            mask = ew.add(mask, apart) if mask else apart
        return products.matmul(weights(q, k, mask, dropping, causal, scale), v)

    def lower(self, b: Lowering, node: Node, *inputs: Any) -> list[Buffer | None]:
        (x, settings), (result, *statistics) = _operands(inputs, node), node.outputs
        y = b.output(result, plan.order_like(x.q))
        largest, inverse = (None, None) if b.needed.isdisjoint(statistics) else map(b.output, statistics)
        plan.forward(b, x, y, largest, inverse, **settings)
        return [y, largest, inverse]

    def as_stored(self, node: Node) -> Node:
        if node.input("key") is not None:
            culprit = f"layer {node.layers[0]!r}" if node.layers[0] else "the model"
            raise TypeError(
                f"export: a file cannot hold attention with dropout, which {culprit} runs in eval mode; "
                "pass dropout_p=0 unless self.training"
            )
        return super().as_stored(node)

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        mask, offsets, key = map(node.input, ("mask", "offsets", "key"))
        return all(batched[:3]) and (not mask or batched[3] or mask.shape[0] == 1) and not offsets and not key


class LocalAttention(Attention):
    """A query sees only the keys that are at most `window` from it, if that is given.

    With `is_relative`, the mask is (1, heads, 1, 2 R + 1): a term for each distance from -R to R by which a key follows
    its query. Further keys take the outermost ones.
    """

    name = "local_attention"
    attributes = {**Attention.attributes, "window": checks.optional(schema.at_least(0)), "is_relative": checks.flag}

    def decompose(
        self, q: Value, k: Value, v: Value, mask: Value | None, *others: Any, window: int | None, is_relative: bool,
        **settings: Any,
    ) -> Value:  # fmt: skip
        terms = _whole_mask(q, k, mask, window, is_relative)
        return attend.node(q, k, v, terms and _fitted_mask(terms, (*q.shape[:3], k.shape[2])), *others, **settings)


def _operands(inputs: Sequence[Any], node: Node) -> tuple[plan.Operands, dict[str, Any]]:
    """And the node's other settings."""
    settings = dict(node.attributes)
    window, is_relative = settings.pop("window", None), settings.pop("is_relative", False)
    return plan.Operands(*inputs)._replace(reach=0 if window is None else window + 1, is_relative=is_relative), settings


def _check_distances(terms: Value | None, heads: int) -> None:
    if (
        terms is None
        or not symbolic.agree(terms.shape[:3], (1, heads, 1))
        or not symbolic.holds(terms.shape[3] % 2 == 1)
    ):
        raise ValueError(f"relative_bias must have shape ({heads}, 2 R + 1), got {terms and terms.shape[1::2]}")


def _whole_mask(q: Value, k: Value, mask: Value | None, window: int | None, is_relative: bool) -> Value | None:
    """A term for each query and key."""
    if window is None and not is_relative:
        return mask
    ahead = ew.subtract(indexing.places(k.shape[2]), shapes.reshape(indexing.places(q.shape[2]), (q.shape[2], 1)))
    if is_relative and mask:
        most = mask.shape[3] // 2
        mask = indexing.gather(mask, 2, 4, ew.add(ew.maximum(ew.minimum(ahead, most), -most), most))
    if window is None:
        return mask
    near = as_terms(ew.cast(ew.less_equal(ew.absolute(ahead), window), q.dtype))
    return ew.add(mask, near) if mask else near


class AttentionGrad(Op):
    """Takes attention's inputs, dy and its outputs. Gives the gradients for q, k, v and each head's mask."""

    name = "attention_grad"

    def infer(
        self,
        q: Value,
        k: Value,
        v: Value,
        mask: Value | None,
        offsets: Value | None,
        *others: Any,
        is_relative: bool = False,
        **_: Any,
    ) -> Sequence[Value]:
        of_mask = (*q.shape[:2], mask.shape[2] if mask else 1, k.shape[2])
        if is_relative and mask:  # each sequence has sums of its own
            of_mask = (offsets.size - 1 if offsets else q.shape[0], *mask.shape[1:])
        return [Value(shape, q.dtype) for shape in (q.shape, k.shape, v.shape, of_mask)]

    def lower(self, b: Lowering, node: Node, *inputs: Any) -> list[Buffer | None]:
        (x, settings), (dy, y, largest, inverse) = _operands(inputs[:-4], node), inputs[-4:]
        made = [*map(b.output_if_needed, node.outputs, [*map(plan.order_like, x[:3]), None])]
        gradients = {name: each for name, each in zip(("dq", "dk", "dv", "d_mask"), made) if each}
        kept = dict(y=y, dy=moves.conform(b, dy, y), largest=largest, inverse=inverse)
        plan.backward(b, x, gradients, **kept, **settings)
        return made


class DropoutFactors(Op):
    """What attention with this key and rate multiplies its weights by."""

    is_differentiable = False

    def infer(self, key: Value, rate: Value, *, shape: Shape, dtype: np.dtype) -> Value:
        return Value(shape, dtype)

    def lower(self, b: Lowering, node: Node, key: Buffer, rate: Buffer) -> Buffer:
        plan.dropout_factors(b, key, rate, y := b.output(node.outputs[0]))
        return y


attend, attend_locally, ATTENTION_GRAD, DROPOUT_FACTORS = (
    Attention(),
    LocalAttention(),
    AttentionGrad(),
    DropoutFactors(),
)


def as_terms(allowed: Value) -> Value:
    """A mask of bools as what it adds to the scores."""
    spread = current().made_by(allowed, sums.broadcast)
    return sums.broadcast(as_terms(spread.inputs[0]), allowed.shape) if spread else ew.where(allowed, 0, -inf)


def attention(
    q: Value, k: Value, v: Value, mask: Value | None = None, offsets: Value | None = None,
    dropping: Dropping = (None, None), scale: Value | float | None = None, causal: bool = False,
    replaces: bool = False, window: int | None = None, relative_bias: Value | None = None,
) -> Value:  # fmt: skip
    """On (..., rows, features), whose leading axes broadcast; or with `offsets` on (rows, heads, features).

    With `replaces`, which no file holds, a term of -1e30 or less takes its score's place.
    """
    _check_shapes(q, k, v, offsets is not None)
    if isinstance(scale, Value) or (
        current().for_file and symbolic.is_symbolic(q.shape[-1] if scale is None else scale)
    ):
        q, scale = ew.multiply(q, _default_scale(q) if scale is None else scale), 1.0
    scale = _default_scale(q) if scale is None else checks.real("scale", scale)
    op, settings = attend, dict[str, Any](scale=scale, causal=causal)
    if window is not None or relative_bias:
        op = attend_locally
        settings.update(window=attend_locally.attributes["window"]("window", window), is_relative=bool(relative_bias))
    if relative_bias:
        if mask or relative_bias.ndim != 2 or q.ndim != 4 - bool(offsets):
            raise ValueError(
                "relative_bias must be (heads, 2 R + 1). It goes with one axis of heads, and without a mask"
            )
        mask = shapes.reshape(relative_bias, (1, relative_bias.shape[0], 1, relative_bias.shape[1]))
    if offsets is not None:
        q, k, v = (shapes.transpose(shapes.reshape(x, (1, *x.shape)), (0, 2, 1, 3)) for x in (q, k, v))
        y = shapes.transpose(op(q, k, v, mask, offsets, dropping, **settings), (0, 2, 1, 3))
        return shapes.reshape(y, y.shape[1:])
    leading = sums.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q, k, v = (_with_four_axes(sums.broadcast(x, leading + x.shape[-2:])) for x in (q, k, v))
    mask = mask if relative_bias else mask and _fitted_mask(mask, (*leading, q.shape[2], k.shape[2]))
    y = op(q, k, v, mask, None, dropping, **settings, replaces=replaces)
    return shapes.reshape(y, leading + y.shape[2:])


def weights(q: Value, k: Value, mask: Value | None, dropping: Any, causal: bool, scale: float | None = None) -> Value:
    """The (N, heads, queries, keys) that `attention` multiplies v by, for those who ask to see them."""
    scores = products.matmul(ew.multiply(q, _default_scale(q) if scale is None else scale), shapes.swap_last_two(k))
    if symbolic.same(k.shape[2], 0):
        return scores
    scores = ew.add(scores, mask) if mask else scores
    if causal:
        queries, keys = (ew.cast(indexing.places(x.shape[2]), q.dtype) for x in (q, k))
        scores = ew.where(ew.less(shapes.reshape(queries, (queries.size, 1)), keys), -inf, scores)
    if mask:
        blind = ew.equal(reductions.MAX(ew.detach(scores), (3,), True), -inf)
        shares = ew.where(blind, 0, rowwise.softmax(ew.where(blind, 0, scores), axis=3))
    else:
        shares = rowwise.softmax(scores, axis=3)
    if dropping[0] is None:
        return shares
    return ew.multiply(shares, DROPOUT_FACTORS(*dropping, shape=shares.shape, dtype=shares.dtype))


def _default_scale(q: Value) -> Any:
    return q.shape[-1] ** -0.5


def _check_shapes(q: Value, k: Value, v: Value, ragged: bool) -> None:
    if ragged:
        wanted = "(rows, heads, d), (rows, heads, d) and (rows, heads, e)"
        fit = q.ndim == v.ndim == 3 and symbolic.agree((q.shape, q.shape[:2]), (k.shape, v.shape[:2]))
    else:
        wanted = "(..., L, d), (..., S, d) and (..., S, e)"
        fit = min(q.ndim, k.ndim, v.ndim) >= 2 and symbolic.agree(k.shape[-2:], (v.shape[-2], q.shape[-1]))
    if not fit or symbolic.same(q.shape[-1], 0):
        raise ValueError(f"q, k and v must have shapes {wanted} with d > 0, got {q.shape}, {k.shape} and {v.shape}")


def _with_four_axes(x: Value) -> Value:
    """Adds axes. If x has three, its first stays the axis of the samples."""
    leading = (*x.shape[:-2], 1, 1)[:2] if x.ndim <= 4 else (prod(x.shape[:-3]), x.shape[-3])
    return shapes.reshape(x, leading + x.shape[-2:])


def _fitted_mask(mask: Value, scores: Shape) -> Value:
    while spread := current().made_by(mask, sums.broadcast):  # the kernel does that for nothing
        _check_mask(mask.shape, scores)
        mask = spread.inputs[0]
    _check_mask(mask.shape, scores)
    shape = (1,) * (len(scores) - mask.ndim) + mask.shape
    mask = shapes.reshape(mask, shape)
    if len(scores) > 4 and not symbolic.same(prod(shape[:-3]), 1):
        mask = sums.broadcast(mask, scores[:-3] + shape[-3:])
    return _with_four_axes(mask)


def _check_mask(shape: Shape, scores: Shape) -> None:
    pairs = zip(shape[::-1], scores[::-1])
    if len(shape) > len(scores) or not all(symbolic.same(own, 1) or symbolic.agree(own, size) for own, size in pairs):
        raise ValueError(f"the mask must broadcast to the scores' shape, {scores}, got {shape}")
