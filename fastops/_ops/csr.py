"""Products with a sparse matrix in compressed rows: its values, their columns, and where each row starts."""

from collections.abc import Sequence

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import FLOAT, INTEGER
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, scans, shapes, sums, writes
from fastops._ops.lowering import Lowering
from fastops._plan import moves, reduce
from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64
from fastops._support.symbolic import ceil_div, even_block, maximum, minimum


def _malformed(width: int, count: int, position: int, value: int) -> ValueError:
    if position >= 0:
        return ValueError(
            f"a sparse matrix is malformed: indices[{position}] is {value}, but must be below {width} and not negative"
        )
    return ValueError(
        f"a sparse matrix is malformed: indptr[{-1 - position}] is {value}, but must rise from 0 to at most {count}"
    )


class CheckCsr(Op):
    """The starts. Any that do not rise, and any index outside the `width`, stop the run."""

    name = "check_csr"

    def infer(self, indices: Value, starts: Value, *, width: int) -> Value:
        return Value(starts.shape, INT64)

    def lower(self, b: Lowering, node: Node, indices: Buffer, starts: Buffer) -> Buffer:
        y, width = b.temp(starts.shape, INT64), node.attributes["width"]
        b.emit(
            self.name, INT64, detail=("{}", indices.size), starts=moves.dense(b, starts), y=y, rows=starts.size - 1,
            indices=moves.dense(b, indices), width=width, count=indices.size,
            **b.guard(_malformed, width, indices.size),
        )  # fmt: skip
        return y

    def decompose(self, indices: Value, starts: Value, *, width: int) -> Value:
        return starts  # a loaded model checks them again


class CsrProduct(Op):
    """A @ x, or A.T @ x, for a matrix x and an A of `width` columns. A has no gradient."""

    name = "csr_product"
    inputs = dict(x=FLOAT, values=FLOAT, indices=INTEGER, starts=INTEGER)
    attributes = dict(width=checks.size, transposed=checks.flag)

    def __call__(
        self, x: Value, values: Value, indices: Value, starts: Value, *, width: int, transposed: bool
    ) -> Value:
        self.infer(x, values, indices, starts, width=width, transposed=transposed)
        earlier = (node for node in current().nodes if node.op is check_csr and node.inputs == (indices, starts))
        known = next((node for node in earlier if symbolic.same(node.attributes["width"], width)), None)
        starts = known.outputs[0] if known else check_csr(indices, starts, width=width)
        return self.node(x, values, indices, starts, width=width, transposed=transposed)

    def infer(self, x: Value, values: Value, indices: Value, starts: Value, *, width: int, transposed: bool) -> Value:
        schema.check_rank("x", x, 2)
        schema.check_rank("the values", values, 1)
        schema.check_rank("the starts", starts, 1, filled=True)
        schema.check_shape("the indices", indices, values.shape)
        shape = (width, starts.size - 1) if transposed else (starts.size - 1, width)
        if not symbolic.agree(x.shape[0], shape[1]):
            raise ValueError(f"a sparse matrix of shape {shape} does not fit {x.shape[0]} rows of the other operand")
        return Value((shape[0], x.shape[1]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [self.node(dy, *node.inputs[1:], **{**node.attributes, "transposed": not node.attributes["transposed"]})]

    def lower(self, b: Lowering, node: Node, x: Buffer, values: Buffer, indices: Buffer, starts: Buffer) -> Buffer:
        y, rows, width, columns = b.output(node.outputs[0]), starts.size - 1, node.attributes["width"], x.shape[1]
        if 0 in y.shape:
            return y
        lanes = b.table(x.dtype).lanes
        cycles = (values.size + rows) * ceil_div(columns, lanes) * Target.CSR_CYCLES
        arguments = dict(
            x=moves.dense(b, x), values=moves.dense(b, values), indices=moves.dense(b, indices), starts=starts,
            rows=rows, width=width, columns=columns, flops=2 * values.size * columns,
            detail=("{} of {}x{}, {} columns", values.size, rows, width, columns),
        )  # fmt: skip
        if not node.attributes["transposed"]:
            b.emit(self.name, x.dtype, parts := b.task_goal(cycles), cycles, y=y, parts=parts, **arguments)
            return y
        # Each part has a whole partial result to clear and to add, so the products must far outweigh those.
        most = values.size // (Target.CSR_SHARE * width)
        parts = b.split_count(maximum(most, 1), cycles, y.nbytes, maximum(most, 1))
        block = even_block(columns, ceil_div(columns * parts, minimum(b.task_goal(cycles), b.threads)), lanes)
        for has_partials in b.cases(parts > 1):
            partials = b.temp((maximum(parts, 2), y.size), x.dtype) if has_partials else y
            tasks = parts * ceil_div(columns, block)
            b.emit(
                "csr_transposed_product",
                x.dtype,
                tasks,
                cycles,
                y=partials,
                parts=parts,
                column_block=block,
                **arguments,
            )
            if has_partials:
                reduce.sum_rows(b, partials, y)
        return y

    def decompose(
        self, x: Value, values: Value, indices: Value, starts: Value, *, width: int, transposed: bool
    ) -> Value:
        count, rows = values.size, starts.size - 1
        ones = sums.filled((1, rows, 1), 1, INT64)
        ends = writes.scatter.node(
            sums.filled((1, count + 1, 1), 0, INT64), ones, shapes.view(starts, 0, 1, rows), kind="add"
        )
        owners = shapes.view(scans.scan(None, shapes.reshape(ends, (count + 1,)), 0), 0, 0, count)
        sources, targets = (owners, indices) if transposed else (indices, owners)
        terms = ew.multiply(
            indexing.take.node(shapes.reshape(x, (1, *x.shape)), sources), shapes.reshape(values, (count, 1))
        )
        shape = width if transposed else rows, x.shape[1]
        return shapes.reshape(
            writes.scatter.node(sums.filled((1, *shape), 0, x.dtype), terms, targets, kind="add"), shape
        )


check_csr, csr_product = CheckCsr(), CsrProduct()
