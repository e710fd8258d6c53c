"""Attention, and the operations on ragged batches."""

from typing import Any

from fastops._graph.graph import Graph, Node, current
from fastops._graph.value import Value
from fastops._ops import attention, sequences
from fastops._support import checks, symbolic
from fastops.files.listing import Step
from fastops.files.operations.table import check_rank, culprit, floats, operation


def _save_check(node: Node, _: Graph) -> Step:
    return Step(node.op.name, node.inputs, dict(rows=node.attributes["rows"]))


@operation("check_offsets", sequences.CHECK_OFFSETS, save=_save_check)
def _check_offsets(offsets: Value, *, rows: Any) -> Value:
    """They are checked in every run, unless they have just been."""
    rows, check = checks.size("rows", rows), current().made_by(offsets, sequences.CHECK_OFFSETS)
    checked = check and symbolic.same(check.attributes["rows"], rows)
    return offsets if checked else sequences.checked(offsets, rows, culprit("offsets"))


@operation("sequence_positions", sequences.PLACES)
def _positions(offsets: Value, *, rows: Any) -> Value:
    return sequences.PLACES(_check_offsets(offsets, rows=rows), rows=rows)[0]


@operation("sequence_pool", sequences.POOL)
def _pool(x: Value, offsets: Value, *, mode: Any) -> Value:
    offsets = _check_offsets(offsets, rows=sequences.rows_of(x.shape))
    return sequences.POOL(*floats(x), offsets, mode=checks.choice("mode", mode, sequences.POOLING_MODES))


def _save_attention(node: Node, _: Graph) -> Step:
    if node.inputs[5] is not None:
        raise TypeError(
            f"export: a file cannot hold attention with dropout, which {culprit('the model', node)} runs in eval mode; "
            "pass dropout_p=0 unless self.training"
        )
    return Step(node.op.name, node.inputs[:5], node.attributes)


@operation("attention", attention.ATTENTION, save=_save_attention, optional=3)
def _attention(q: Value, k: Value, v: Value, mask: Any, offsets: Any, *, scale: Any, causal: Any) -> Value:
    for name, x in zip("qkv", (q, k, v)):
        check_rank(name, x, 4)
    q, k, v, mask = floats(q, k, v, mask)
    scale, causal = checks.number("scale", scale), checks.flag("causal", causal)
    if offsets is None:
        return attention.attention(q, k, v, mask, scale=scale, causal=causal)
    if mask is not None:
        raise ValueError("it takes a mask or offsets, not both")
    for name, x, features in ("q", q, k.shape[3] or 1), ("k", k, k.shape[3]), ("v", v, v.shape[3]):
        checks.same_shape(name, x.shape, (1, *q.shape[1:3], features))
    offsets = _check_offsets(offsets, rows=q.shape[2])
    return attention.ATTENTION(q, k, v, None, offsets, None, None, scale=scale, causal=causal)[0]
