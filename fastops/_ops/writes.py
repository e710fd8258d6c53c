"""Arrays with some elements replaced. Each takes over its operand's memory if nothing reads that later."""

from collections.abc import Sequence
from typing import NamedTuple

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.schema import INTEGER, NUMBER
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, shapes, sums
from fastops._ops.lowering import Lowering
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64, Shape
from fastops._support.symbolic import ceil_div, even_block, minimum, select

KINDS = ("set", "add", "max", "min")  # as in fastops/kernels/index.c


class Window(NamedTuple):
    """The attributes of a slice."""

    axis: int
    start: int
    count: int  # type: ignore[assignment]
    step: int


def inside(x: Value, windows: Sequence[Window]) -> Value:
    for window in windows:
        x = shapes.view(x, *window)
    return x


def _writable(b: Lowering, x: Buffer, order: Shape | None, *others: Buffer) -> Buffer:
    """x in dense memory that may be overwritten while the others are read."""
    is_own = x.storage.slot is None and x.storage not in b.taken and x.nbytes == x.storage.nbytes and x.is_dense(order)
    if is_own and b.is_spent(x) and all(other.storage is not x.storage for other in others):
        b.quantised.clear()
        return x
    moves.copy(b, x, y := b.temp(x.shape, x.dtype, order))
    return y


class Copy(shapes.Alias):
    name, inputs = "copy", {}

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        return moves.copy_of(b, x)


class Update(Op):
    """x with `part` in the place of what the windows select."""

    name = "update"

    def __call__(self, x: Value, part: Value, windows: Sequence[Window]) -> Value:
        return self.node(x, part, windows=tuple(windows))

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        part, windows = node.inputs[1], node.attributes["windows"]
        d_part = COPY(inside(dy, windows)) if all(wanted) else inside(dy, windows)  # so that dy is spent
        return [self(dy, sums.zeros_like(part), windows), d_part]

    def lower(self, b: Lowering, node: Node, x: Buffer, part: Buffer) -> Buffer:
        target = y = _writable(b, x, x.order, part)
        for axis, start, count, step in node.attributes["windows"]:
            if step < 0:  # a copy writes upwards
                part, start, step = part.slice(axis, count - 1, count, -1), start + (count - 1) * step, -step
            target = target.slice(axis, start, count, step)
        moves.copy(b, part, target)
        return y

    def decompose(self, x: Value, part: Value, *, windows: Sequence[Window]) -> Value:
        places = inside(shapes.reshape(indexing.places(x.size), x.shape), windows)
        flat = [shapes.reshape(each, (1, each.size, 1)) for each in (x, part)]
        return shapes.reshape(scatter.node(*flat, shapes.reshape(places, (part.size,)), kind="set"), x.shape)


class Scatter(Op):
    """x, (tables, rows, columns), with the rows of `updates` combined into those at the indices, in order.

    Its node takes for granted that the indices are in range. Equal extremes share the gradient.
    """

    name = "scatter"
    inputs = dict(x=NUMBER, updates=NUMBER, indices=INTEGER)
    attributes = dict(kind=checks.one_of(*KINDS))

    def __call__(self, x: Value, updates: Value, indices: Value, *, kind: str) -> Value:
        self.infer(x, updates, indices, kind=kind)
        return self.node(x, updates, indexing.in_range(indices, x.shape[1]), kind=kind)

    def infer(self, x: Value, updates: Value, indices: Value, *, kind: str) -> Value:
        schema.check_rank("x", x, 3)
        schema.check_rank("indices", indices, 1)
        schema.check_shape("updates", updates, shapes.resized(x.shape, 1, indices.size))
        return Value(x.shape, x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        (x, updates, indices), kind, y = node.inputs, node.attributes["kind"], node.outputs[0]
        if kind == "add":
            return [dy, indexing.take.node(dy, indices)]
        if kind == "set":  # of those that go to one row, only the last counts
            turns = shapes.reshape(indexing.places(indices.size), (1, indices.size, 1))
            last = self.node(sums.filled((1, x.shape[1], 1), -1, INT64), turns, indices, kind="set")
            is_last = ew.equal(indexing.take.node(last, indices), turns)
            return [ew.where(ew.less(last, 0), dy, 0), ew.where(is_last, indexing.take.node(dy, indices), 0)]
        stays, wins = ew.equal(x, y), ew.equal(updates, indexing.take.node(y, indices))
        share = ew.divide(dy, self.node(ew.cast(stays, x.dtype), ew.cast(wins, x.dtype), indices, kind="add"))
        return [ew.where(stays, share, 0), ew.where(wins, indexing.take.node(share, indices), 0)]

    def lower(self, b: Lowering, node: Node, x: Buffer, updates: Buffer, indices: Buffer) -> Buffer:
        kind, (tables, rows, columns) = node.attributes["kind"], x.shape
        is_zeros = b.graph.numbers.get(_source(b, node.inputs[0])) == 0
        if kind == "add" and x.dtype != INT64:  # that kernel's sums carry their rounding errors along
            indexing.emit_scatter_add(b, updates, indices, y := b.temp(x.shape, x.dtype))
            if is_zeros:
                return y
            moves.combine(b, y, total := b.output(node.outputs[0]), addend=moves.dense(b, x))
            return total
        if kind == "add" and is_zeros and indexing.is_binning(indices, x.shape):
            indexing.emit_bin_sums(b, updates, indices, y := b.output(node.outputs[0]))
            return y
        y = _writable(b, x, None, updates, indices)
        if 0 in updates.shape:
            return y
        cycles, arguments = indexing.look_up_arguments(b, updates, indices, y, y.shape)
        table_block = b.block(tables, cycles)
        # Tasks that share a table each go through all indices, which only long rows repay.
        parts = select(columns >= Target.COPY_COLUMNS, ceil_div(minimum(b.task_goal(cycles), b.threads), tables), 1)
        block = even_block(rows, ceil_div(rows, parts))
        b.emit(
            self.name, x.dtype, ceil_div(tables, table_block) * ceil_div(rows, block), cycles, block=block,
            table_block=table_block, kind=KINDS.index(kind), is_integer=x.dtype == INT64, **arguments,
        )  # fmt: skip
        return y


def _source(b: Lowering, x: Value) -> Value:
    """What x repeats, in any shape."""
    while (node := b.graph.producers.get(x)) and node.op in (shapes.reshape, shapes.transpose, sums.broadcast):
        x = node.inputs[0]
    return x


class Store(Op):
    """Writes a value into a buffer once all else in the program has been done."""

    name = "store"

    def infer(self, buffer: Value, x: Value) -> Sequence[Value]:
        return ()

    def has_effects(self, node: Node) -> bool:
        return True

    def lower(self, b: Lowering, node: Node, buffer: Buffer, x: Buffer) -> list[Buffer | None]:
        b.stores.append((moves.private(b, x, b.taken, None), buffer))
        return []


class Nonzero(Op):
    """The places in a vector of its first `count` elements that are not 0."""

    name = "nonzero"
    inputs = dict(x=schema.FLOAT)
    attributes = dict(count=checks.size)

    def infer(self, x: Value, *, count: int) -> Value:
        schema.check_rank("x", x, 1)
        if not symbolic.holds(count <= x.size):
            raise ValueError(f"{x.size} elements have no {count} places")
        return Value((count,), INT64)

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        y = b.output(node.outputs[0])
        cycles = x.size / b.table(x.dtype).lanes * 4 * Target.PASS_CYCLES
        tasks = ceil_div(x.size, block := b.block(x.size, cycles, Target.FLAT_BLOCK))
        b.emit(
            self.name, x.dtype, tasks, cycles, detail=("{}", x.size), rounds=2, x=moves.dense(b, x), y=y,
            counts=b.temp((tasks,), INT64), size=x.size, block=block, count=y.size,
        )  # fmt: skip
        return y


COPY, update, scatter, store, nonzero = Copy(), Update(), Scatter(), Store(), Nonzero()
