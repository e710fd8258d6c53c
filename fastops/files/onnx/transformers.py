"""Attention, rotary positions and embeddings as single operators: ONNX's own, and those of ONNX Runtime's tool."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import fastops.functional as F
from fastops._support import symbolic
from fastops.files.listing import Step
from fastops.files.onnx import norms
from fastops.files.onnx.fused import plus
from fastops.files.onnx.table import MICROSOFT, Array, Facts, arange, lifted, number, operator


def _heads(x: Array, count: int) -> Array:
    """(N, rows, count * features) as (N, count, rows, features). One with four axes is that already."""
    return lifted(x) if x.ndim == 4 else lifted(x).reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _merged(y: Array) -> Array:
    return y.swapaxes(1, 2).reshape(y.shape[0], y.shape[2], y.shape[1] * y.shape[3])


def _after(past: Array, x: Array) -> Array:
    return x if past is None else np.concatenate([past, x], 2)


def _hiding(seen: Array, fill: float = -np.inf) -> Array:
    return np.where(lifted(seen), 0.0, fill)


def _distances(queries: int, keys: int, earlier: Array) -> Array:
    """How far each key lies before each query, after so many `earlier` keys."""
    return arange(queries)[:, None] + earlier - lifted(arange(keys))


def _attend(q: Array, k: Array, v: Array, terms: list[Array], scale: float | None, softcap: float = 0) -> Array:
    """Neighbouring heads of q may share one of k and v. The terms are added to the scores."""
    given = [term for term in terms if term is not None]
    mask = plus(*given) if given else None
    if softcap:
        return F.softmax(plus(_scores(q, k, scale, softcap), mask)) @ _repeated(v, q.shape[1])
    if symbolic.same(q.shape[1], k.shape[1]):
        return F.attention(q, k, v, mask=mask, scale=scale)
    grouped = (k.shape[1], q.shape[1] // k.shape[1])
    if mask is not None:
        mask = mask.reshape(*[1] * (4 - mask.ndim), *mask.shape)
        mask = mask.reshape(mask.shape[0], *((1, 1) if symbolic.same(mask.shape[1], 1) else grouped), *mask.shape[2:])
    y = F.attention(q.reshape(q.shape[0], *grouped, *q.shape[2:]), k[:, :, None], v[:, :, None], mask=mask, scale=scale)
    return y.reshape(*q.shape[:3], v.shape[3])


def _repeated(x: Array, heads: int) -> Array:
    return np.repeat(x, heads // x.shape[1], 1)


def _scores(q: Array, k: Array, scale: float | None, softcap: float = 0) -> Array:
    scores = q @ _repeated(k, q.shape[1]).swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    return softcap * np.tanh(scores / softcap) if softcap else scores


def _rotated(x: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """x is (N, heads, rows, features), and the others (N, rows, pairs). Features beyond those pairs stay."""
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    a, b = (
        (x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
        if interleaved
        else (x[..., :pairs], x[..., pairs : 2 * pairs])
    )
    y = np.stack([a * cos - b * sin, b * cos + a * sin], 4 if interleaved else 3).reshape(*x.shape[:3], 2 * pairs)
    return y if symbolic.same(2 * pairs, x.shape[3]) else np.concatenate([y, x[..., 2 * pairs :]], 3)


@operator("RotaryEmbedding", folds=False)
def rotary(
    x: Array, cos: Array, sin: Array, places: Array = None, *, interleaved: int = 0, num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:  # fmt: skip
    heads = _heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = ((table if places is None else np.take(lifted(table), places, 0))[..., :pairs] for table in (cos, sin))
    y = _rotated(heads, cos, sin, interleaved)
    return y if x.ndim == 4 else _merged(y)


@operator(MICROSOFT + "RotaryEmbedding", folds=False, choices={"scale": [1.0], "is_packed_batching": [0]})
def microsofts_rotary(
    x: Array, places: Array, cos: Array, sin: Array, *, interleaved: int = 0, is_packed_batching: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0, scale: float = 1.0,
) -> Array:  # fmt: skip
    if places.ndim < 2:  # only the first
        places = (places.reshape(()) + arange(x.shape[-2]))[None]
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return rotary(
        x, cos, sin, places, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )


@operator("Attention", folds=False, outputs=4, choices={"qk_matmul_output_mode": range(4)})
def attention(
    q: Array, k: Array, v: Array, mask: Array = None, past_k: Array = None, past_v: Array = None, lengths: Array = None,
    *, is_causal: int = 0, kv_num_heads: int = 0, q_num_heads: int = 0, qk_matmul_output_mode: int = 0,
    scale: float | None = None, softcap: float = 0, softmax_precision: int = 1, left_window_size: int = -1,
    right_window_size: int = -1, outputs: int,
) -> list[Array]:  # fmt: skip
    queries = _heads(q, q_num_heads)
    keys, values = _after(past_k, _heads(k, kv_num_heads)), _after(past_v, _heads(v, kv_num_heads))
    rows, columns, terms = queries.shape[2], keys.shape[2], []
    if mask is not None:
        mask = _hiding(mask) if mask.dtype == bool else lifted(mask)
        terms.append(
            np.pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, columns - mask.shape[-1])], constant_values=-np.inf)
        )
    earlier = 0 if past_k is None else past_k.shape[2]
    if lengths is not None:
        terms.append(_hiding(arange(columns) < (lengths := lifted(lengths)[:, None, None, None])))
        earlier = lengths - rows
    if is_causal or right_window_size >= 0:
        terms.append(_hiding(_distances(rows, columns, earlier) >= (0 if is_causal else -right_window_size)))
    if left_window_size >= 0:
        terms.append(_hiding(_distances(rows, columns, earlier) <= left_window_size))
    if outputs < 4 and not softcap:
        y, shown = _attend(queries, keys, values, terms, scale), None
    else:
        masked = plus(capped := _scores(queries, keys, scale, softcap), *terms)
        shares = np.where(masked.max(3, keepdims=True) == -np.inf, 0, F.softmax(masked))
        y = shares @ _repeated(values, queries.shape[1])
        shown = [_scores(queries, keys, scale), capped, masked, shares][qk_matmul_output_mode]
    return [y if q.ndim == 4 else _merged(y), keys, values, shown][:outputs]


def _padding(mask: Array, samples: int, queries: int, keys: int, fill: float) -> Array:
    """ONNX Runtime's masks: each sample's length, its end and then its start, or 1 for each key that is seen."""
    if mask is None:
        return None
    if (mask := lifted(mask)).ndim > 3 or (mask.ndim == 1 and not symbolic.holds(mask.size <= 2 * samples)):
        raise ValueError(f"a mask of shape {mask.shape} is not supported")
    if mask.ndim > 1:
        return _hiding(mask[:, None] > 0 if mask.ndim == 3 else mask[:, None, None] > 0, fill)
    seen = arange(keys) < mask[:samples, None]
    return _hiding(
        (seen if symbolic.same(mask.size, samples) else seen & (arange(keys) >= mask[samples:, None]))[:, None, None],
        fill,
    )


def _attend_masked(
    q: Array, k: Array, v: Array, mask: Array, bias: Array, is_causal: int, fill: float, scale: float
) -> Array:
    queries, keys = q.shape[2], k.shape[2]
    causal = _hiding(_distances(queries, keys, keys - queries) >= 0) if is_causal else None
    return _merged(_attend(q, k, v, [_padding(mask, q.shape[0], queries, keys, fill), bias, causal], scale or None))


UNSHARED: dict[str, Any] = {"do_rotary": [0], "past_present_share_buffer": [0], "rotary_embedding_dim": [0]}


@operator(MICROSOFT + "Attention", folds=False, weights=[1, 2], outputs=2, choices=UNSHARED)
def projected_attention(
    x: Array, w: Array, bias: Array = None, mask: Array = None, past: Array = None, added: Array = None, *,
    num_heads: int, do_rotary: int = 0, mask_filter_value: float = -10000.0, past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Any = (), rotary_embedding_dim: int = 0, scale: float = 0, unidirectional: int = 0, outputs: int,
) -> list[Array]:  # fmt: skip
    parts = np.split(plus(lifted(x) @ w, bias), np.cumsum(qkv_hidden_sizes[:2]).tolist() or 3, 2)
    q, k, v = (_heads(part, num_heads) for part in parts)
    k, v = (k, v) if past is None else (_after(past[0], k), _after(past[1], v))
    y = _attend_masked(q, k, v, mask, added, unidirectional, mask_filter_value, scale)
    return [y] if outputs == 1 else [y, np.stack([k, v])]


@operator(MICROSOFT + "MultiHeadAttention", folds=False, weights=[3], outputs=3)
def multi_head_attention(
    q: Array, k: Array = None, v: Array = None, bias: Array = None, mask: Array = None, added: Array = None,
    past_k: Array = None, past_v: Array = None, *, num_heads: int, mask_filter_value: float = -10000.0,
    scale: float = 0, unidirectional: int = 0,
) -> list[Array]:  # fmt: skip
    if v is None:  # they are packed, as (N, rows, heads, 2 or 3, features)
        packed = q if k is None else k
        q, k, v = [q, *(packed[:, :, :, part].reshape(*packed.shape[:2], -1) for part in range(packed.shape[3]))][-3:]
    biases = [None] * 3 if bias is None else np.split(bias, [q.shape[2], 2 * q.shape[2]])
    q, k, v = (_heads(x if x.ndim == 4 else plus(x, own), num_heads) for x, own in zip((q, k, v), biases))
    k, v = _after(past_k, k), _after(past_v, v)
    return [_attend_masked(q, k, v, mask, added, unidirectional, mask_filter_value, scale), k, v]


def _further_inputs(step: Step, _: Facts) -> Iterator[str]:
    if any(step.inputs[11:]):
        yield "a head sink, or scales or norms for its cache"


GROUPED = {"smooth_softmax": [-1, 0], "qk_output": [0], "causal": [1]}


@operator(
    MICROSOFT + "GroupQueryAttention", folds=False, known=[6], outputs=3, choices=GROUPED, refusals=_further_inputs
)
def grouped_attention(
    q: Array, k: Array, v: Array, past_k: Array, past_v: Array, lasts: Array, total: Array, cos: Array = None,
    sin: Array = None, places: Array = None, added: Array = None, *_: None, num_heads: int, kv_num_heads: int,
    causal: int = 1, do_rotary: int = 0, local_window_size: int = -1, qk_output: int = 0, rotary_interleaved: int = 0,
    scale: float = 0, smooth_softmax: int = -1, softcap: float = 0,
) -> list[Array]:  # fmt: skip
    """`lasts` is the place of each sample's last token. New keys follow its own earlier ones in the cache."""
    if k is None:
        q, k, v = np.split(_heads(q, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1)
    q, k, v, rows = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads), q.shape[-2]
    lasts, total = lifted(lasts).reshape(q.shape[0], 1), number(total)
    earlier = (lasts + 1 - rows) * symbolic.clipped(total - rows, 0, 1)  # a first prompt may be padded at its end
    if do_rotary:
        places = earlier + arange(rows) if places is None else places
        q, k = (
            rotary(x, cos, sin, places, interleaved=rotary_interleaved, rotary_embedding_dim=2 * cos.shape[1])
            for x in (q, k)
        )
    room = 0 if past_k is None else past_k.shape[2]
    slots = arange(symbolic.maximum(total, room))
    sources = np.where(slots < earlier, slots, room + np.minimum(slots - earlier, rows))  # the last is a row of zeros
    samples, heads = arange(q.shape[0])[:, None, None], arange(kv_num_heads)[:, None]
    k, v = (
        np.pad(_after(past, x), [(0, 0), (0, 0), (0, 1), (0, 0)])[samples, heads, sources[:, None]]
        for past, x in ((past_k, k), (past_v, v))
    )
    distances = _distances(rows, total, earlier[:, None, None])
    seen = (distances >= 0) & (distances < local_window_size) if local_window_size > 0 else distances >= 0
    return [_merged(_attend(q, k[:, :, :total], v[:, :, :total], [_hiding(seen), added], scale or None, softcap)), k, v]


@operator(MICROSOFT + "EmbedLayerNormalization", folds=False, weights=range(2, 7), outputs=3)
def embedded(
    ids: Array, kinds: Array, words: Array, positions: Array, of_kinds: Array, gamma: Array, beta: Array,
    mask: Array = None, places: Array = None, *, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> list[Array]:  # fmt: skip
    """Its second output is each sample's length."""
    looked_up = (words, ids), (positions, arange(ids.shape[1]) if places is None else places), (of_kinds, kinds)
    total = plus(*(np.take(lifted(table), rows, 0) for table, rows in looked_up if rows is not None))
    lengths = np.zeros_like(lifted(ids)[:, 0]) if mask is None else (lifted(mask) == 1).sum(1)
    return [norms.layer_norm(total, gamma, beta, epsilon=epsilon, outputs=1)[0], lengths, total]
