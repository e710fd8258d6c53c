"""Indexing by integer arrays."""

from collections.abc import Sequence
from math import prod
from typing import Any

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import ANY, INTEGER
from fastops._graph.value import Value
from fastops._ops import shapes, weights
from fastops._ops.lowering import Lowering
from fastops._plan import int8_filter, moves, reduce
from fastops._plan.buffer import CHANNELS_LAST, Buffer
from fastops._plan.builder import Builder
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64, Shape
from fastops._support.symbolic import ceil_div, even_block, maximum, minimum

NO_LIMIT = 2**62  # the `size` of a check that integers are not negative
PADDING_MODES = ("edge", "reflect", "symmetric", "wrap")  # in the order of fastops/kernels/tables.c


def out_of_range(index: object, axis: int | None, size: int) -> str:
    place = f"a table of {size} rows" if axis is None else f"axis {axis}, of size {size}"
    return f"index {index} is out of range for {place}"


class CheckIndices(Op):
    """Indices into an axis of `size`, counted from its start. One that is out of range stops the run.

    Without an `axis` they are a table's rows, which cannot be counted from the end.
    """

    name = "check_indices"
    inputs = dict(indices=INTEGER)
    attributes = dict(axis=checks.optional(checks.integer), size=checks.size)
    is_samplewise = True

    def __call__(self, x: Value, axis: int | None, size: int, culprit: str = "", rule: str = "") -> Value:
        """Other integers than indices have a `rule` for their ValueError, which may name {size}, {index} and {next}."""
        return self.node(x, axis=axis, size=size, culprit=culprit or current().culprit("indexing"), rule=rule)

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        axis, size, culprit, rule = (node.attributes[name] for name in ("axis", "size", "culprit", "rule"))

        def explain(size: int, position: int, index: int) -> Exception:
            if rule:
                return ValueError(f"{culprit}: {rule.format(size=size, index=index, next=index + 1)}")
            return IndexError(f"{culprit}: {out_of_range(index, axis, size)}")

        y, least, guard = b.temp(x.shape, x.dtype), 0 if axis is None else -size, b.guard(explain, size)
        b.emit_flat(self.name, x, 2 * Target.PASS_CYCLES, x=moves.dense(b, x), y=y, least=least, limit=size, **guard)
        return y


def in_range(indices: Value, rows: int) -> Value:
    """The indices, checked in every run, unless they are constants or have just been checked."""
    graph, source = current(), indices
    while reshaping := graph.made_by(source, shapes.reshape):
        source = reshaping.inputs[0]
    if made := graph.made_by(source, check_indices) or graph.made_by(source, places):
        if symbolic.same(made.attributes["size"], rows):
            return indices
    elif graph.is_constant(source) and not (graph.for_file and symbolic.is_symbolic(rows)):
        array = graph.held[source].array
        if not array.size or (array.min() >= 0 and int(array.max()) < rows):
            return indices
    return check_indices(indices, None, rows)


def look_up_arguments(b: Builder, x: Buffer, indices: Buffer, y: Buffer, table: Shape) -> tuple[float, dict[str, Any]]:
    """The cycles and the arguments that both directions have."""
    (tables, rows, columns), written = table, y.shape[0] * y.shape[1]
    vectors = ceil_div(columns, b.table(x.dtype).lanes)
    return (tables * indices.size * Target.LOOKUP_CYCLES + written) * vectors * Target.PASS_CYCLES, dict(
        detail=("{} of {}x{}", indices.size, rows, columns), x=moves.dense(b, x), y=y, indices=moves.dense(b, indices),
        tables=tables, rows=rows, columns=columns, count=indices.size,
    )  # fmt: skip


def emit_take(b: Builder, x: Buffer, indices: Buffer, y: Buffer) -> None:
    """x is (tables, rows, columns), and y is (tables, indices, columns)."""
    cycles, arguments = look_up_arguments(b, x, indices, y, x.shape)
    block = b.block(written := y.shape[0] * y.shape[1], cycles)
    b.emit("take", x.dtype, ceil_div(written, block) if y.size else 0, cycles, block=block, **arguments)


def is_binning(indices: Buffer, table: Shape) -> bool:
    """Whether single numbers are added up in one table, many to each of its rows."""
    return (
        (table[0] == 1)
        & (table[2] == 1)
        & (table[1] > 0)
        & (indices.size >= Target.FULL_BIN * table[1] + Target.SHORTEST_SPLIT)
    )


def emit_scatter_add(b: Lowering, x: Buffer, indices: Buffer, y: Buffer, ignored: int = -1) -> None:
    if y.size:
        for bins in b.cases(is_binning(indices, y.shape)):
            (emit_bin_sums if bins else _emit_row_sums)(b, x, indices, y, ignored)


def emit_bin_sums(b: Lowering, x: Buffer, indices: Buffer, y: Buffer, ignored: int = -1) -> None:
    count, rows, cycles = indices.size, y.shape[1], indices.size * Target.BIN_CYCLES
    split = maximum(b.split(count, cycles, rows * y.dtype.itemsize, run=count), Target.FULL_BIN * rows // 2)
    partials = b.temp((maximum(ceil_div(count, split), 1), rows), y.dtype)
    b.emit(
        "bin_sums", y.dtype, partials.shape[0], cycles, detail=("{} of {}", count, rows), x=x, x_step=x.strides[1],
        y=partials, indices=moves.dense(b, indices), scratch=[rows * y.dtype.itemsize], rows=rows, count=count,
        split=split, ignored=ignored, is_integer=y.dtype == INT64,
    )  # fmt: skip
    reduce.over_axes(b, "sum", partials, (0,), y)


def _emit_row_sums(b: Lowering, x: Buffer, indices: Buffer, y: Buffer, ignored: int) -> None:
    """Tasks own rows of y. Where many share a table, the indices are first sorted, so that each reads its own."""
    cycles, arguments = look_up_arguments(b, x, indices, y, y.shape)
    (tables, rows, _), count, table_block = y.shape, indices.size, b.block(y.shape[0], cycles)
    block = even_block(rows, ceil_div(rows, ceil_div(b.task_goal(cycles), tables)))
    blocks, sorting = ceil_div(rows, block), count * Target.SORT_CYCLES
    tasks = ceil_div(tables, table_block) * blocks
    arguments.update(block=block, table_block=table_block, ignored=ignored)
    for is_shared in b.cases((blocks > 2) & (count > 0)):
        listed: dict[str, Any] = dict(stretches=1)
        if is_shared:
            stretch = even_block(count, ceil_div(count, minimum(b.task_goal(sorting), b.threads)))
            stretches = ceil_div(count, stretch)
            lists = dict(order=b.temp((count,), INT64), starts=b.temp((stretches, blocks + 1), INT64))
            b.emit(
                "sort_by_block", x.dtype, stretches, sorting, detail=("{}", count), indices=arguments["indices"],
                count=count, stretch=stretch, block=block, blocks=blocks, **lists,
            )  # fmt: skip
            listed = dict(lists, stretches=stretches)
        for is_long in b.cases(count > Target.LONGEST_CHAIN):
            lost = b.temp_like(y) if is_long else None
            b.emit("scatter_add", x.dtype, tasks, cycles, lost=lost, **listed, **arguments)


class Take(Op):
    """x[:, indices] of (tables, rows, columns). Its node takes for granted that the indices are in range."""

    name = "take"
    inputs = dict(x=ANY, indices=INTEGER)

    def __call__(self, x: Value, indices: Value) -> Value:
        self.infer(x, indices)
        return self.node(x, in_range(indices, x.shape[1]))

    def infer(self, x: Value, indices: Value) -> Value:
        schema.check_rank("x", x, 3)
        schema.check_rank("indices", indices, 1)
        return Value((x.shape[0], indices.size, x.shape[2]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [scatter_add(dy, node.inputs[1], rows=node.inputs[0].shape[1])]

    def lower(self, b: Lowering, node: Node, x: Buffer, indices: Buffer) -> Buffer:
        order = None if indices.storage.prepared is None else indices.storage.array
        if order is not None and order.size == x.shape[1] == indices.size and (source := weights.unchanging(x, None)):
            # Weights in another order, as ONNX has an LSTM's, are made once and can then be packed once.
            form = indices.storage.contents().tobytes(), indices.strides
            y = b.prepared(source, form, x, lambda b, y: emit_take(b, x, indices, y))
            y.storage.prepared = source.prepared
            return y
        y, is_table = b.output(node.outputs[0]), x.storage.stored and symbolic.same(x.shape[0], 1)
        if not (is_table and int8_filter.looks_up(b, x.reshape(*x.shape[1:]), indices, y)):
            emit_take(b, x, indices, y)
        return y


class ScatterAdd(Op):
    def infer(self, x: Value, indices: Value, *, rows: int) -> Value:
        return Value((x.shape[0], rows, x.shape[2]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [take.node(dy, node.inputs[1])]

    def lower(self, b: Lowering, node: Node, x: Buffer, indices: Buffer) -> Buffer:
        emit_scatter_add(b, x, indices, y := b.output(node.outputs[0]))
        return y


class Places(Op):
    """The places along an axis of `size`, padded as np.pad does it."""

    name = "places"
    attributes = dict(size=checks.size, before=checks.size, after=checks.size, mode=checks.one_of(*PADDING_MODES))

    def __call__(self, size: int, before: int = 0, after: int = 0, mode: str = "edge") -> Value:
        return self.node(size=size, before=before, after=after, mode=mode)

    def infer(self, *, size: int, before: int, after: int, mode: str) -> Value:
        if symbolic.same(size, 0) and not symbolic.same(before + after, 0):
            raise ValueError(f"an empty axis cannot be padded with mode {mode!r}")
        return Value((before + size + after,), INT64)

    def lower(self, b: Lowering, node: Node) -> Buffer:
        (count,), (size, before, mode) = node.outputs[0].shape, map(node.attributes.get, ("size", "before", "mode"))
        made = dict(y=(count, INT64))
        return b.tables(
            "padded_places", INT64, made, count=count, size=size, before=before, mode=PADDING_MODES.index(mode)
        )[0]


check_indices, take, scatter_add, places = CheckIndices(), Take(), ScatterAdd(), Places()


def gather(x: Value, first: int, end: int, places: Value) -> Value:
    """The axes of `places` replace those of x from `first` to `end`, which the places count through in C's order."""
    table = shapes.reshape(x, (prod(x.shape[:first]), prod(x.shape[first:end]), prod(x.shape[end:])))
    taken = take.node(table, shapes.reshape(places, (places.size,)))
    return shapes.reshape(taken, (*x.shape[:first], *places.shape, *x.shape[end:]))


def pixels_at(x: Value, axis: int, places: Value) -> Value:
    """Those rows (axis 2) or columns (axis 3) of images, with the channels last in memory."""
    taken = gather(shapes.transpose(x, CHANNELS_LAST), axis - 1, axis, places)
    return shapes.transpose(taken, shapes.inverse(CHANNELS_LAST))
