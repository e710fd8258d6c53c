"""MultiheadAttention and TransformerEncoderLayer."""

from collections.abc import Callable
from math import inf, sqrt
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastops._graph.schema import FLOAT, optional
from fastops._graph.value import Value
from fastops._ops import products, shapes
from fastops._run import randomness
from fastops._run.attention import attend, checked_mask
from fastops._run.function import Function
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._trace.traced import Traced
from fastops._trace.tracer import ACTIVE
from fastops.layers.activation import GELU, Dropout, ReLU
from fastops.layers.base import Layer
from fastops.layers.dense import FC
from fastops.layers.module import BuiltInModule
from fastops.layers.normalization import LayerNorm
from fastops.parameter import Parameter

SEPARATE_WEIGHTS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def _projection(x: Value, weight: Value, bias: Value | None, part: int, width: int) -> Value:
    """Onto the queries, keys or values. The bias is for all three, and the weight may be."""
    weight = weight if weight.shape[0] == width else shapes.view(weight, 0, part * width, width)
    return products.product(x, shapes.swap_last_two(weight), bias and shapes.view(bias, 0, part * width, width))


_PROJECTION = Function("projection", _projection, dict(x=FLOAT, weight=FLOAT, bias=optional(FLOAT)))


class MultiheadAttention(BuiltInModule):
    """Attention over (L, N, embed_dim) or, with `batch_first`, (N, L, embed_dim); or over one sequence, (L, embed_dim).

    Keys have `kdim` features and values `vdim`. `dropout` is applied to the attention weights.
    """

    _settings = {
        **dict.fromkeys(["embed_dim", "num_heads", "kdim", "vdim"], checks.count),
        **dict.fromkeys(["add_zero_attn", "batch_first"], checks.flag),
        "dropout": checks.fraction,
    }
    _live_settings = ("dropout",)
    _optional_parameters = ("in_proj_weight", *SEPARATE_WEIGHTS, "in_proj_bias", "bias_k", "bias_v")
    in_proj_weight: Parameter | None
    in_proj_bias: Parameter | None
    bias_k: Any
    bias_v: Any
    add_zero_attn = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        with checks.blaming(self.name):
            bias, add_bias_kv = checks.flag("bias", bias), checks.flag("add_bias_kv", add_bias_kv)
            sizes, packed = self._parameter_shapes(), self.kdim == self.vdim == self.embed_dim
        for key in "in_proj_weight", *SEPARATE_WEIGHTS:  # Glorot's uniform
            self._create_parameter(key, bound=sqrt(6 / sum(sizes[key])), present=packed != (key in SEPARATE_WEIGHTS))
        self._create_parameter("in_proj_bias", present=bias)
        for key in "bias_k", "bias_v":  # Glorot's normal
            self._create_parameter(key, present=add_bias_kv)
            if add_bias_kv:
                getattr(self, key).data = randomness.generator(randomness.WEIGHTS).normal(
                    0, embed_dim**-0.5, sizes[key]
                )
        self.out_proj = FC(embed_dim, embed_dim, bias, in_num_col_dims=-1, dtype=dtype)
        if self.out_proj.bias:
            self.out_proj.bias.data[...] = 0

    def forward(  # type: ignore[override]
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        offsets: Any = None,
    ) -> Any:
        """Returns (output, weights or None). In the masks True hides a key, and floats are added to the scores.

        With `offsets` the inputs are the (rows, features) of a ragged batch, and there are no weights.
        """
        with checks.blaming(self._label()):
            self._check_inputs(query, key, value, ragged=offsets is not None)
            q, k, v = (self._heads(x, part) for part, x in enumerate((query, key, value)))
            mask = self._mask(key_padding_mask, attn_mask, q, k, batched=query.ndim == 3)
            if self.bias_k or self.add_zero_attn:
                if offsets is not None or (is_causal and attn_mask is None):
                    raise ValueError("add_bias_kv and add_zero_attn take no offsets, and is_causal only with attn_mask")
                k, v, mask, is_causal = *self._with_further_keys(k, v, mask), False
        if offsets is not None:
            q, k, v = (x[0].swapaxes(0, 1) for x in (q, k, v))
            y, _ = attend(q, k, v, mask, offsets, self._rate(), None, is_causal)
            return self.out_proj(y.reshape(query.shape)), None
        y, weights = attend(q, k, v, mask, None, self._rate(), None, is_causal, bool(need_weights))
        y = y.transpose((2, 0, 1, 3) if query.ndim == 3 and not self.batch_first else (0, 2, 1, 3))
        if need_weights:
            weights = weights.mean(axis=1) if average_attn_weights else weights
            weights = weights if query.ndim == 3 else weights[0]
        return self.out_proj(y.reshape(query.shape)), weights

    def _parameter_shapes(self) -> dict[str, Shape]:
        width = self.embed_dim
        if width % self.num_heads:
            raise ValueError(f"num_heads must divide embed_dim, {width}; got {self.num_heads}")
        separate = {key: (width, inputs) for key, inputs in zip(SEPARATE_WEIGHTS, (width, self.kdim, self.vdim))}
        further = dict.fromkeys(["bias_k", "bias_v"], (1, 1, width))
        return {"in_proj_weight": (3 * width, width), "in_proj_bias": (3 * width,), **separate, **further}

    def _check_inputs(self, query: Any, key: Any, value: Any, ragged: bool) -> None:
        self._check_state(self.dtype)
        weights = self.in_proj_weight or all(getattr(self, key) for key in SEPARATE_WEIGHTS)
        if not weights or bool(self.bias_k) != bool(self.bias_v):
            raise ValueError("it needs in_proj_weight or all three separate ones, and bias_k and bias_v only together")
        q, k, v = (np.shape(x) for x in (query, key, value))
        samples = slice(1) if self.batch_first else slice(1, 2)
        fit = len(q) == len(k) == len(v) and len(q) in ((2,) if ragged else (2, 3))
        fit = fit and symbolic.agree((q[-1], k[-1], v[-1], k[:-1]), (self.embed_dim, self.kdim, self.vdim, v[:-1]))
        if not fit or (len(q) == 3 and not symbolic.agree(q[samples], k[samples])):
            rows, keys = ("rows", "rows") if ragged else ("N, L", "N, S") if self.batch_first else ("L, N", "S, N")
            wanted = f"({rows}, {self.embed_dim}), ({keys}, {self.kdim}) and ({keys}, {self.vdim})"
            raise ValueError(f"query, key and value must have shapes {wanted}, got {q}, {k} and {v}")

    def _heads(self, x: Any, part: int) -> Any:
        """The projection, as (N, heads, length, features)."""
        weight = self.in_proj_weight or getattr(self, SEPARATE_WEIGHTS[part])
        y = _PROJECTION.run((part, self.embed_dim), (x, weight, self.in_proj_bias))[0]
        y = y.reshape(*x.shape[:-1], self.num_heads, self.embed_dim // self.num_heads)
        return (
            y[None].swapaxes(1, 2) if x.ndim == 2 else y.transpose((0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))
        )

    def _mask(self, of_keys: Any, of_pairs: Any, q: Any, k: Any, batched: bool) -> Any:
        """What both masks add to the (N, heads, L, S) scores, or None."""
        (samples, heads, queries, _), keys, terms = q.shape, k.shape[2], []
        if of_keys is not None:
            checks.same_shape("key_padding_mask", np.shape(of_keys), (samples, keys) if batched else (keys,))
            terms.append(_as_terms("key_padding_mask", of_keys, q.dtype).reshape(samples, 1, 1, keys))
        if of_pairs is not None:
            each = np.ndim(of_pairs) == 3
            shape = (samples * heads, queries, keys) if each else (queries, keys)
            checks.same_shape("attn_mask", np.shape(of_pairs), shape)
            term = _as_terms("attn_mask", of_pairs, q.dtype)
            terms.append(term.reshape(samples, heads, queries, keys) if each else term[None, None])
        return terms[0] + terms[1] if len(terms) == 2 else next(iter(terms), None)

    def _with_further_keys(self, k: Any, v: Any, mask: Any) -> tuple[Any, Any, Any]:
        """The learned key and value, and then zeros; no mask hides them."""
        (samples, heads, _, features), zeros = k.shape, [(0, 0), (0, 0), (0, int(self.add_zero_attn)), (0, 0)]
        if self.bias_k:
            k, v = (
                np.concatenate([x, np.broadcast_to(bias.reshape(heads, 1, features), (samples, heads, 1, features))], 2)
                for x, bias in ((k, self.bias_k), (v, self.bias_v))
            )
        if mask is not None:
            mask = np.pad(mask, [(0, 0)] * 3 + [(0, bool(self.bias_k) + self.add_zero_attn)])
        return np.pad(k, zeros), np.pad(v, zeros), mask

    def _rate(self) -> Any:
        rate, tracer = self._live_setting("dropout"), ACTIVE.get()
        if not self.training:
            return None
        return rate if tracer is None else Traced(tracer.graph.hold(rate))

    def _in_paddle(self, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
        """Paddle has a Linear for each of the three."""
        if name in SEPARATE_WEIGHTS:
            return {name.replace("_weight", ".weight"): array.T}
        if not name.startswith("in_proj_"):
            return {name: array}
        return {f"{part}_proj.{name.removeprefix('in_proj_')}": x.T for part, x in zip("qkv", np.split(array, 3))}


def _as_terms(name: str, mask: Any, dtype: np.dtype) -> Any:
    _, of_bools = checked_mask(name, mask, "hides a key")
    return np.where(mask, -inf, 0).astype(dtype) if of_bools else mask


class TransformerEncoderLayer(BuiltInModule):
    """Self-attention and then two FC layers, each part with a residual and a LayerNorm: after it, or with `norm_first`
    before it. `activation` is "relu", "gelu", a function or a layer.
    """

    _settings = {"norm_first": checks.flag}

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Any], Any] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.norm_first = norm_first
        with checks.blaming(self.name):
            if not callable(activation):
                activation = GELU() if checks.choice("activation", activation, ("relu", "gelu")) == "gelu" else ReLU()
            self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype)
            self.linear1 = FC(d_model, dim_feedforward, bias, in_num_col_dims=-1, dtype=dtype)
            self.dropout = Dropout(dropout)
            self.linear2 = FC(dim_feedforward, d_model, bias, in_num_col_dims=-1, dtype=dtype)
            self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype) for _ in range(2))
            self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = activation

    def _users_functions(self) -> list[Any]:
        activation = vars(self)["activation"]
        return super()._users_functions() + ([] if isinstance(activation, Layer) else [activation])

    def forward(  # type: ignore[override]
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
        *,
        offsets: Any = None,
    ) -> Any:
        """The masks and `offsets` are those of `MultiheadAttention`."""

        def attended(x: Any) -> Any:
            y, _ = self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal, offsets=offsets)
            return self.dropout1(y)

        def fed_forward(x: Any) -> Any:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        if self.norm_first:
            x = src + attended(self.norm1(src))
            return x + fed_forward(self.norm2(x))
        x = self.norm1(src + attended(src))
        return self.norm2(x + fed_forward(x))
