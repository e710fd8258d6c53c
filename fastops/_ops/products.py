"""Matrix products, and FC and FSP, which are made of them."""

from collections.abc import Sequence
from math import nan, prod
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import FLOAT, INTERNAL, optional
from fastops._graph.value import Value
from fastops._ops import shapes, sums, weights
from fastops._ops.lowering import Lowering
from fastops._ops.shapes import as_matrix, reshape, swap_last_two
from fastops._plan import gemm, int8_filter, moves, quantisation, sparse
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder
from fastops._plan.forms import BFLOAT16_WORD, INT8_WORD
from fastops._support import symbolic
from fastops._support.arrays import Shape


class Product(Op):
    """scale * left @ right + bias, for (..., k) and (k, n), or for two stacks (batch, m, k) and (batch, k, n).

    A pass may fold a `factor` for each column into a `right` that never changes. A stack's result is transposed in
    memory if `like` is. A pass may also add a second output, the GELU of the first.
    """

    name = "matmul"
    inputs = dict(left=FLOAT, right=FLOAT, bias=optional(FLOAT), factor=INTERNAL, like=INTERNAL)
    attributes = dict(scale=schema.real)
    has_epilogue = True
    layout_input = 4

    def __call__(self, left: Value, right: Value, bias: Value | None = None, scale: float = 1) -> Value:
        allowed = weights.allowed_quantisation(right, right.shape[0], right.shape[1]) if right.ndim == 2 else {}
        return self.node(left, right, bias, None, None, scale=scale, **allowed)

    def infer(self, left: Value, right: Value, bias: Value | None, *others: Any, **attributes: Any) -> Value:
        stacked = left.ndim == right.ndim == 3 and bias is None and symbolic.agree(left.shape[0], right.shape[0])
        if not (stacked or left.ndim >= right.ndim == 2) or not symbolic.agree(left.shape[-1], right.shape[-2]):
            raise ValueError(f"shapes {left.shape} and {right.shape} do not fit a matrix product")
        if bias is not None:
            schema.check_shape("bias", bias, (1, right.shape[1]) if bias.ndim == 2 else right.shape[1:])
        return Value((*left.shape[:-1], right.shape[-1]), left.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        left, right, bias = node.inputs[:3]
        attributes, d_left, d_right, d_bias = weights.for_gradients(node), None, None, None
        if wanted[1]:
            rows, dy_rows = (as_matrix(x) if right.ndim == 2 else x for x in (left, dy))
            d_right = _laid_out_like(right, swap_last_two(rows), dy_rows, attributes)
        if wanted[2]:
            d_bias = sums.sum_to(dy, bias.shape)
        if wanted[0]:
            d_left = _laid_out_like(left, dy, swap_last_two(right), attributes)
        return [d_left, d_right, d_bias]

    def lower(
        self, b: Lowering, node: Node, left: Buffer, right: Buffer, bias: Buffer | None, factor: Buffer | None,
        like: Buffer | None,
    ) -> Buffer | list[Buffer | None]:  # fmt: skip
        y = b.output(node.outputs[0], (0, 2, 1) if like and like.order[2] == 1 else None)
        post, scale = b.epilogue(y), node.attributes["scale"]
        if len(right.shape) == 3:
            gemm.matmul(b, left, right, y, scale, **post)
            return y
        (depth, columns), rows = right.shape, prod(left.shape[:-1])
        left, matrix = _operands(b, node, moves.reshape(b, left, rows, depth), right, factor)
        gelu = b.output(node.outputs[1]) if node.outputs[1:] else None
        with weights.bounded(b, y, post, left.dtype == INT8_WORD) as (made, post):
            if bias is not None:
                post["bias"] = moves.dense(b, bias)
            gemm.matmul(b, left, matrix, made.reshape(rows, columns), scale, gelu, **post)
        return [y, gelu] if gelu else y

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return batched[0] and batched[1] == (node.inputs[1].ndim == 3) and not any(batched[2:])


def _operands(
    b: Builder, node: Node, left: Buffer, right: Buffer, factor: Buffer | None
) -> tuple[Buffer, Buffer | gemm.Packed]:
    """Two matrices in the precision that is taken, and the right one packed if it never changes."""
    (depth, columns), source = right.shape, weights.unchanging(right, factor) if right.size else None
    word = weights.word_for(b, node, source is not None)
    if word == BFLOAT16_WORD:
        left = quantisation.in_pairs(b, left, 1)
    if source is None:
        return left, right
    panel = b.table(word or left.dtype).panel(columns)
    if word == INT8_WORD:
        left, panels, scaling = int8_filter.operands(b, left, right.reshape(1, 1, depth, columns), factor, panel)
        return left, gemm.Packed(panels, columns, scaling)
    like = left._replace(shape=(1, 1, left.shape[1], columns))

    def make(b: Builder) -> Buffer:
        matrix = weights.scaled(b, right, factor, 1)
        return (matrix if word is None else quantisation.in_pairs(b, matrix, 0)).reshape(*like.shape)

    panels = gemm.pack_filter(b, source, like, make, panel)
    return left, gemm.Packed(panels, columns, is_finite=sparse.is_finite(b.table(left.dtype), source, panels, columns))


product = Product()


def _laid_out_like(operand: Value, left: Value, right: Value, attributes: dict[str, Any]) -> Value:
    """left @ right as an operand's gradient. That of w.T is made as w's, so that no copy has to transpose it."""
    transposition = current().made_by(operand, shapes.transpose)
    if transposition and left.ndim == right.ndim and transposition.attributes["axes"] in ((1, 0), (0, 2, 1)):
        return swap_last_two(
            _laid_out_like(transposition.inputs[0], swap_last_two(right), swap_last_two(left), attributes)
        )
    return product.node(left, right, None, None, operand if right.ndim == 3 else None, **attributes)


def matmul(left: Value, right: Value) -> Value:
    """By NumPy's rules."""
    if not left.ndim or not right.ndim or not symbolic.agree(left.shape[-1], right.shape[max(right.ndim - 2, 0)]):
        raise ValueError(f"shapes {left.shape} and {right.shape} do not fit a matrix product")
    if right.ndim == 1:
        return reshape(matmul(left, reshape(right, (right.size, 1))), left.shape[:-1])
    if left.ndim == 1:
        return reshape(matmul(reshape(left, (1, left.size)), right), (*right.shape[:-2], right.shape[-1]))
    if right.ndim == 2:
        return product(left, right)
    batch = sums.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    stacks = [reshape(sums.broadcast(x, batch + x.shape[-2:]), (prod(batch), *x.shape[-2:])) for x in (left, right)]
    return reshape(product(stacks[0], stacks[1]), (*batch, left.shape[-2], right.shape[-1]))


def split_rows(shape: Shape, in_num_col_dims: int) -> tuple[Shape, int]:
    """The axes of FC's input that make the rows, and the number of values in a row."""
    if len(shape) < 2:
        raise ValueError(f"x must have at least 2 axes, got shape {shape}; for one sample pass x[None]")
    k = len(shape) - 1 if in_num_col_dims == -1 else in_num_col_dims
    if not 1 <= k < len(shape):
        raise ValueError(f"in_num_col_dims must be -1 or from 1 to {len(shape) - 1} for x of shape {shape}, got {k}")
    return shape[:k], prod(shape[k:])


def fsp(x: Value, y: Value) -> Value:
    for name, maps in ("x", x), ("y", y):
        if maps.ndim != 4:
            raise ValueError(f"{name} must have 4 axes (N, C, H, W), got shape {maps.shape}")
    if not symbolic.agree((x.shape[0], *x.shape[2:]), (y.shape[0], *y.shape[2:])):
        raise ValueError(f"x and y must agree in N, H and W, got shapes {x.shape} and {y.shape}")
    pixels = x.shape[2] * x.shape[3]
    first, second = (reshape(maps, (*maps.shape[:2], pixels)) for maps in (x, y))
    scale = nan if symbolic.same(pixels, 0) else 1 / pixels  # NumPy's mean of nothing
    return product(first, swap_last_two(second), scale=scale)
