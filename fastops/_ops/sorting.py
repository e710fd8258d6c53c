"""Sorting along the last axis, and searching. NaN comes last, as in NumPy."""

from collections.abc import Sequence
from math import prod

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import FLOAT, NUMBER
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, shapes, sums
from fastops._ops.lowering import Lowering
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.pipeline import dimensions
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import FLOAT32, FLOAT64, INT64
from fastops._support.symbolic import ceil_div, clipped, minimum, select

LONGEST_ORDER = 2**29  # a place and the bits that it has pushed out of its key must fit one word


def _rows(b: Lowering, x: Buffer, vector_cycles: float) -> tuple[int, float, dict[str, int]]:
    """The tasks, cycles and arguments of a kernel that takes whole rows."""
    rows, length = prod(x.shape[:-1]), x.shape[-1]
    cycles = rows * ceil_div(length, b.table(x.dtype).lanes) * vector_cycles
    block = b.block(rows, cycles)
    return ceil_div(rows, block), cycles, dict(rows=rows, length=length, row_block=block)


def _emit_sort(b: Lowering, x: Buffer, y: Buffer, skipped: Buffer | None = None) -> None:
    """Where the rows are too few for the threads, each is cut into parts, which further rounds merge."""
    length = x.shape[-1]
    tasks, cycles, arguments = _rows(b, x, Target.MERGE_CYCLES * length.bit_length())
    parts = clipped(ceil_div(minimum(b.task_goal(cycles), b.threads), tasks), 1, length // Target.SHORTEST_MERGE)
    levels = (parts - 1).bit_length()
    for is_cut in b.cases(levels > 0):
        b.emit(
            "sort", x.dtype, tasks << levels, cycles, detail=dimensions(arguments["rows"], length), rounds=levels + 1,
            scratch=[select(is_cut, 0, length * x.dtype.itemsize)], x=x, y=y, spare=b.temp_like(y) if is_cut else None,
            levels=levels, skipped=skipped, **arguments,
        )  # fmt: skip


def _emit_order(b: Lowering, x: Buffer, y: Buffer, gives_values: bool = False) -> None:
    if 0 in x.shape:
        return
    x = moves.dense(b, moves.cast(b, x, FLOAT64) if x.dtype == FLOAT32 else x)
    tasks, cycles, rows = _rows(b, x, Target.COSTLY_CYCLES)
    keys, ordered, counted = b.temp(x.shape, FLOAT64), b.temp(x.shape, FLOAT64), b.temp((rows["rows"],), INT64)
    arguments = dict(rows, x=x, frames=b.temp((rows["rows"], 2), INT64), counted=counted)
    arguments.update(is_integer=x.dtype == INT64, gives_values=gives_values)
    b.emit("sort_keys", FLOAT64, tasks, cycles, keys=keys, y=y, **arguments)
    _emit_sort(b, keys, ordered, counted)
    b.emit("sorted_places", FLOAT64, tasks, cycles, keys=ordered, y=y, **arguments)


class Sort(Op):
    name = "sort"
    inputs = dict(x=FLOAT)

    def infer(self, x: Value) -> Value:
        checks.axis(-1, x.shape)
        return Value(x.shape, x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        places = _flat(argsort(node.inputs[0]))
        dx = indexing.scatter_add(shapes.reshape(dy, (1, dy.size, 1)), shapes.reshape(places, (dy.size,)), rows=dy.size)
        return [shapes.reshape(dx, dy.shape)]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        x, y = moves.dense(b, x), b.output(node.outputs[0])
        if 0 not in x.shape:
            _emit_sort(b, x, y)
            tasks, cycles, arguments = _rows(b, x, 0.1)
            b.emit("sort_nans", x.dtype, tasks, cycles, x=x, y=y, **arguments)
        return y

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.inputs[0].ndim > 1


class Argsort(Op):
    """Equal elements keep their order."""

    name = "argsort"
    inputs = dict(x=NUMBER)

    def infer(self, x: Value) -> Value:
        if not symbolic.holds(x.shape[checks.axis(-1, x.shape)] <= LONGEST_ORDER):
            raise ValueError(f"it orders at most 2**29 elements along an axis, got shape {x.shape}")
        return Value(x.shape, INT64)

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        _emit_order(b, x, y := b.output(node.outputs[0]))
        return y

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.inputs[0].ndim > 1


class SortIntegers(Argsort):
    name, inputs = "sort_integers", {}

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        _emit_order(b, x, y := b.output(node.outputs[0]), gives_values=True)
        return y

    def decompose(self, x: Value) -> Value:
        return indexing.gather(x, 0, x.ndim, _flat(argsort(x)))


class Argpartition(Argsort):
    """As `argsort` at `kth`. The places before it are those that it has there, in any order."""

    name = "argpartition"
    attributes = dict(kth=checks.size)

    def infer(self, x: Value, *, kth: int) -> Value:  # type: ignore[override]
        if not symbolic.holds(kth < x.shape[checks.axis(-1, x.shape)]):
            raise ValueError(f"kth must lie within the last axis of shape {x.shape}, got {kth}")
        return super().infer(x)

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        y, length = b.output(node.outputs[0]), x.shape[-1]
        for selects in b.cases(length >= Target.SHORTEST_SELECTION):
            if selects:
                tasks, cycles, rows = _rows(b, x, Target.SELECT_CYCLES * b.table(x.dtype).lanes)
                operands = dict(rows, x=moves.dense(b, x), y=y, is_integer=x.dtype == INT64, **node.attributes)
                b.emit("select_places", x.dtype, tasks, cycles, scratch=[8 * length], **operands)
            else:
                _emit_order(b, x, y)
        return y

    def decompose(self, x: Value, *, kth: int) -> Value:
        return argsort(x)


class Search(Op):
    """How many elements of a sorted vector lie before each of x. On the `right`, equal ones count too."""

    name = "searchsorted"
    inputs = dict(sorted=NUMBER, x=NUMBER)
    attributes = dict(right=checks.flag)

    def infer(self, table: Value, x: Value, *, right: bool) -> Value:
        schema.check_rank("the sorted array", table, 1)
        return Value(x.shape, INT64)

    def lower(self, b: Lowering, node: Node, table: Buffer, x: Buffer) -> Buffer:
        y, each = (
            b.output(node.outputs[0]),
            (table.size.bit_length() + 1) * b.table(x.dtype).lanes * Target.CHEAP_CYCLES,
        )
        operands = dict(sorted=moves.dense(b, table), x=moves.dense(b, x), y=y, is_integer=x.dtype == INT64)
        b.emit_flat("search", x, each, length=table.size, **operands, **node.attributes)
        return y

    def decompose(self, table: Value, x: Value, *, right: bool) -> Value:
        """A binary search, with a step for each bit that the result may have."""
        found, size = sums.filled(x.shape, 0, INT64), table.size
        for bit in reversed(range(40 if symbolic.is_symbolic(size) else size.bit_length())):
            further = ew.add(found, 1 << bit)
            fits = ew.less_equal(further, current().number(size, INT64))
            element = indexing.gather(table, 0, 1, ew.where(fits, ew.subtract(further, 1), 0))
            before = ew.less_equal(element, x) if right else ew.less(element, x)
            if x.dtype != INT64:
                before = ew.where(ew.equal(x, x), before, 1 if right else ew.equal(element, element))
            found = ew.where(ew.multiply(fits, before), further, found)
        return found


sort, argsort, argpartition, search, SORT_INTEGERS = Sort(), Argsort(), Argpartition(), Search(), SortIntegers()


def _flat(places: Value) -> Value:
    """Places along the last axis, as places in the whole array."""
    rows = prod(places.shape[:-1])
    if symbolic.same(rows, 1):
        return places
    return ew.add(places, shapes.reshape(ew.multiply(indexing.places(rows), places.shape[-1]), (*places.shape[:-1], 1)))


def sorted_values(x: Value) -> Value:
    return sort(x) if x.dtype != INT64 else SORT_INTEGERS(x)
