"""Running sums and products along an axis, the product over axes, and sliding sums."""

from collections.abc import Sequence
from math import prod
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import FLOAT, NUMBER, optional
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import shapes, sums
from fastops._ops.lowering import Lowering
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.pipeline import dimensions
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64
from fastops._support.symbolic import ceil_div, even_block, minimum


class Scan(Op):
    """y[i] = a[i] * y[i - 1] + b[i] along an axis, or from its end. Its gradient is another.

    Without `a` that is a running sum, and without `b` a running product. Integers take only one of them.
    """

    name = "scan"
    inputs = dict(a=optional(NUMBER), b=optional(NUMBER))
    attributes = dict(axis=checks.integer, reverse=checks.flag)

    def __call__(self, a: Value | None, b: Value | None, axis: int, reverse: bool = False) -> Value:
        if (x := a or b) is None or (a and b and a.dtype == INT64):
            raise ValueError("it takes a, b or, if they are floats, both")
        return self.node(a, b, axis=checks.axis(axis, x.shape), reverse=reverse)

    def infer(self, a: Any, b: Any, *, axis: int, reverse: bool) -> Value:
        schema.check_shape("b", b, (a or b).shape)
        return Value((a or b).shape, (a or b).dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        (a, b), axis, reverse = node.inputs, node.attributes["axis"], node.attributes["reverse"]
        d_b = self(a and shifted(a, axis, not reverse, 0), dy, axis, not reverse)
        return [a and ew.chain(d_b, shifted(node.outputs[0], axis, reverse, 0 if b else 1)), b and d_b]

    def lower(self, b: Lowering, node: Node, *inputs: Buffer | None) -> Buffer:
        order, axis = next(filter(None, inputs)).order, node.attributes["axis"]
        y, place = b.output(node.outputs[0], order), order.index(axis)
        outer, inner = (prod(y.shape[each] for each in part) for part in (order[:place], order[place + 1 :]))
        if 0 in y.shape:
            return y
        cycles = outer * y.shape[axis] * ceil_div(inner, b.table(y.dtype).lanes // 2 or 1) * Target.SCAN_CYCLES
        outer_block = b.block(outer, cycles)
        parts = ceil_div(minimum(b.task_goal(cycles), b.threads), ceil_div(outer, outer_block))
        inner_block = even_block(inner, minimum(ceil_div(inner, parts), Target.CHUNK_BYTES // 2), Target.COPY_COLUMNS)
        b.emit(
            "scan_integers" if y.dtype == INT64 else "scan", y.dtype,
            ceil_div(outer, outer_block) * ceil_div(inner, inner_block), cycles,
            detail=dimensions(outer, y.shape[axis], inner), scratch=[8 * inner_block], y=y,
            **{name: x and moves.dense(b, x, order) for name, x in zip("ab", inputs)}, outer=outer, inner=inner,
            length=y.shape[axis], outer_block=outer_block, inner_block=inner_block, reversed=node.attributes["reverse"],
        )  # fmt: skip
        return y

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.attributes["axis"] != 0 and all(rows for x, rows in zip(node.inputs, batched) if x)


scan = Scan()


def shifted(x: Value, axis: int, backwards: bool, fill: float) -> Value:
    """x moved one place along an axis."""
    edge = sums.filled(shapes.resized(x.shape, axis, 1), fill, x.dtype)
    longer = shapes.concatenate(*([x, edge] if backwards else [edge, x]), axis=axis)
    return shapes.view(longer, axis, int(backwards), x.shape[axis])


class Product(sums.Reduction):
    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        """The product of all the others, as that of those before times that of those after: any may be 0."""
        x, axes = node.inputs[0], node.attributes["axes"]
        order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
        moved, last = shapes.transpose(x, order), x.ndim - len(axes)
        rows = shapes.reshape(moved, (*moved.shape[:last], prod(moved.shape[last:])))
        others = ew.multiply(*(shifted(scan(rows, None, last, way), last, way, 1) for way in (False, True)))
        others = shapes.transpose(shapes.reshape(others, moved.shape), shapes.inverse(order))
        return [ew.chain(sums.broadcast(self.with_all_axes(node, dy), x.shape), others)]


class Correlate(Op):
    """y[i] = the sum of x[i + k] * taps[k], wherever the taps fit inside the vector x."""

    name = "correlate"
    inputs = dict(x=FLOAT, taps=FLOAT)

    def infer(self, x: Value, taps: Value) -> Value:
        schema.check_rank("x", x, 1)
        schema.check_rank("the taps", taps, 1, filled=True)
        if not symbolic.holds(taps.size <= x.size):
            raise ValueError(f"{taps.size} taps do not fit {x.size} elements")
        return Value((x.size - taps.size + 1,), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        x, taps = node.inputs
        padded = shapes.pad(dy, 0, taps.size - 1, taps.size - 1)
        return [self(padded, shapes.cut(taps, 0, slice(None, None, -1))), self(x, dy)]

    def lower(self, b: Lowering, node: Node, x: Buffer, taps: Buffer) -> Buffer:
        y, operands = b.output(node.outputs[0]), dict(x=moves.dense(b, x), taps=moves.dense(b, taps))
        b.emit_flat(self.name, y, Target.PASS_CYCLES + taps.size, y=y, count=taps.size, **operands)
        return y


product_over, correlate = Product("prod"), Correlate()
