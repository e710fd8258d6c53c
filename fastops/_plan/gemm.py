"""Lowers matrix products: picks the form, the packing and the blocks."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any, NamedTuple

from fastops._plan import moves, reduce
from fastops._plan.arena import LINE
from fastops._plan.buffer import Buffer, ceil_div, even_block, round_up
from fastops._plan.builder import Builder, Unchanging
from fastops._plan.forms import INT8_WORD
from fastops._plan.registry import Table
from fastops._plan.target import Target

DOT_BLOCK, DOT_COLUMNS = 64, 4  # as in fastops/kernels/gemm_dot.c


class Packed(NamedTuple):
    """A (k, n) matrix as (panels, k, panel)."""

    panels: Buffer
    columns: int
    scaling: dict[str, Any] = {}  # of both operands, if they are int8


def pack_filter(
    b: Builder,
    source: Unchanging | None,
    like: Buffer,
    make: Callable[[Builder], Buffer],
    panel: int,
    paired: bool = False,
    places: Sequence[int] | None = None,
) -> Buffer:
    """Weights of shape (groups, taps, channels, columns) as (groups * panels, depth, panel), with the taps at `places`.

    `make` gives the weights, and is not called when a frozen model has packed them already.
    """
    groups, taps, channels, columns = like.shape
    panels = groups * ceil_div(columns << paired, panel)

    def fill(b: Builder, packed: Buffer) -> None:
        w, lanes = make(b), b.table(like.dtype).lanes
        cycles = packed.size / lanes * Target.TRANSPOSED_PACK_CYCLES
        block = min(
            b.block(channels, cycles / max(panels, 1), lanes), round_up(ceil_div(Target.PACKED_STEPS, taps), lanes)
        )
        b.emit(
            "pack_filter", w.dtype, panels * ceil_div(channels, block) if w.size else 0, cycles,
            detail=f"{taps * channels}x{groups * columns}", w=w, packed=packed, places=places and b.indices(places),
            taps=taps, channels=channels, columns=columns, panel=panel, paired=paired, channel_block=block,
            **dict(zip(("w_group", "w_tap", "w_channel", "w_column"), w.strides)),
        )  # fmt: skip

    return b.prepared(source, paired, like._replace(shape=(panels, taps * channels >> paired, panel)), fill)


def _batched(matrix: Buffer) -> Buffer:
    """The matrix with a batch axis, and with stride 1 along any axis of a single element."""
    shape, strides = (1, *matrix.shape)[-3:], (0, *matrix.strides)[-3:]
    strides = tuple([stride if size > 1 else 1 for size, stride in zip(shape, strides)])
    return Buffer(matrix.storage, shape, strides, matrix.dtype, matrix.offset)


def tile_cycles(table: Table, m: int, n: int, k: int) -> float:
    vectors = ceil_div(n, table.lanes)
    step = Target.NARROW_STEP_CYCLES if vectors == 1 else Target.STEP_CYCLES
    return max(m, 2) * vectors * (k * step + Target.STORE_CYCLES)


def _pack_cycles(table: Table, n: int, k: int, transposed: bool) -> float:
    return ceil_div(n, table.lanes) * k * (Target.TRANSPOSED_PACK_CYCLES if transposed else Target.PACK_CYCLES)


def _dot_cycles(table: Table, m: int, n: int, k: int) -> float:
    each = ceil_div(k, table.lanes) * Target.DOT_STEP_CYCLES + Target.DOT_JOIN_CYCLES
    return max(min(m, n), 2) * round_up(max(m, n), DOT_COLUMNS) * each


def _cut(b: Builder, outer: int, m: int, n: int, unit: int, widest: int, cycles: Callable[[int, int], float]) -> Any:
    """The rows and columns of a task that get `outer` products done soonest. Columns go by multiples of `unit`."""
    fewest = ceil_div(n, max(widest // unit, 1) * unit)
    goal = b.task_goal(outer * cycles(m, n))
    if outer * fewest >= Target.PLENTY_OF_TASKS * b.threads or goal == 1:
        return m, even_block(n, ceil_div(n, fewest), unit)

    def finish_time(block: tuple[int, int]) -> float:
        tasks = outer * ceil_div(m, block[0]) * ceil_div(n, block[1])
        edges = block[0] * Target.EDGE_CYCLES * (block[1] < n)
        return (ceil_div(tasks, b.threads) + Target.LAGGING_SHARE) * (
            cycles(block[0], min(block[1], n)) + Target.TASK_CYCLES + edges
        )

    parts = sorted({1, 2, 3, 4, b.threads, 2 * b.threads, 4 * b.threads} | {max(1, b.threads >> s) for s in (1, 2, 3)})
    widths = {even_block(n, ceil_div(n, max(count, fewest)), unit) for count in [*parts, fewest + 1, 2 * fewest]}
    return min(((ceil_div(m, count), width) for count in parts for width in sorted(widths)), key=finish_time)


def _streams(right: Buffer | Packed, m: int) -> bool:
    """Whether the time goes to reading B, which is then best taken in whole rows, as the prefetcher follows them."""
    if isinstance(right, Packed) or right.strides[2] != 1 or m > Target.STREAMING_ROWS:
        return False
    span = right.shape[1] * abs(right.strides[1]) * right.dtype.itemsize
    return span > (Target.STREAMED_B_BYTES if m <= Target.FEW_ROWS else Target.PACKED_STREAMED_B_BYTES)


def matmul(
    b: Builder, left: Buffer, right: Buffer | Packed, result: Buffer, scale: float = 1, gelu: Buffer | None = None,
    **epilogue: Any,
) -> None:  # fmt: skip
    """result = the epilogue of scale * left @ right, for matrices or stacks of them.

    The operands have any strides, and may be words of a narrow form; beside bfloat16, `right` may still be floats.
    The result is dense; if it has a bias, its rows are contiguous. `gelu`, if given, is laid out like it, and gets
    its GELU.
    """
    if result.size == 0:
        return
    left, result = _batched(left), _batched(result)
    if isinstance(right, Buffer):
        right = _batched(right)
        # Vectors run along the result's rows, so it is transposed if they are not contiguous, or hold one element.
        column = result.shape[2] == 1 and left.strides[1] == 1 and "bias" not in epilogue and left.dtype == right.dtype
        if result.strides[2] != 1 or column:
            left, right, result = right.transpose(0, 2, 1), left.transpose(0, 2, 1), result.transpose(0, 2, 1)
    (batch, m, k), n, table = left.shape, result.shape[2], b.table(left.dtype)

    quantises = isinstance(right, Buffer) and right.dtype != left.dtype
    if isinstance(right, Buffer) and quantises and 1 not in right.strides[1:]:
        right = moves.dense(b, right)

    # A result of very few columns would fill few lanes. Transposing it, or B, puts the lanes along a long axis.
    if isinstance(right, Buffer) and 1 < n < table.lanes and not table.base:
        narrow, transposing = (
            tile_cycles(table, m, n, k) - Target.SMALLEST_TASK / batch,
            n * Target.NARROW_TRANSPOSE_CYCLES,
        )
        plain = left.strides[1] == 1 and result.is_dense() and "bias" not in epilogue
        if plain and m >= table.lanes and tile_cycles(table, n, m, k) + m * transposing < narrow:
            wide = b.temp((batch, n, m), result.dtype)
            matmul(b, right.transpose(0, 2, 1), left.transpose(0, 2, 1), wide, scale)
            with moves.before_epilogue(b, result, **epilogue) as transposed:
                moves.copy(b, wide.transpose(0, 2, 1), transposed)
            if gelu:
                moves.combine(b, result, gelu, activation=moves.Activation.GELU)
            return
        if left.strides[2] == 1 != right.strides[1] and _dot_cycles(table, m, n, k) + k * transposing < narrow:
            right = moves.dense(b, right, (0, 2, 1))

    dot = False
    if isinstance(right, Buffer) and left.strides[2] == right.strides[1] == 1 and k > 1 and not table.base:
        dot = _dot_cycles(table, m, n, k) < tile_cycles(table, m, n, k) + _pack_cycles(table, n, k, True)
    cycles = batch * (_dot_cycles if dot else tile_cycles)(table, m, n, k)

    if not dot and _repays_transposing(b, table, left, n):
        transposed = b.temp((batch, m, (ceil_div(k * table.itemsize, LINE) | 1) * LINE // table.itemsize), left.dtype)
        moves.copy(b, left, left := transposed.slice(2, 0, k))  # rows an odd number of lines apart

    # A small result gives few tasks however long its sums are, so it takes split-K. So does any very long sum.
    k_split, k_block = max(k, 1), Target.K_BLOCK_BYTES // table.itemsize
    largest, shortest = Target.SMALL_RESULT, Target.SHORTEST_K_SPLIT
    if not dot and _streams(right, m):  # threads that share B by rows, not by columns, each read one stream
        largest, shortest = Target.STREAMED_RESULT, Target.STREAMED_SPLIT * ceil_div(m, Target.FEW_ROWS)
    small = result.size <= largest and batch < Target.FEW_MATRICES
    few_tasks = small and k >= 2 * shortest and epilogue.keys() <= {"addend"}
    if (few_tasks or k > k_block * Target.LONGEST_CHAIN) and result.is_dense() and left.dtype != INT8_WORD:
        k_split = max(b.split(k, cycles, result.size * table.itemsize, table.lanes, run=k_block), shortest)
    splits = ceil_div(k, k_split) or 1
    target = b.temp((splits, *result.shape), result.dtype) if splits > 1 else result

    steps = k * table.word_steps
    arguments = dict(
        a=left, a_batch=left.strides[0], a_row=left.strides[1], a_step=left.strides[2], m=m, n=n, k=k, k_split=k_split,
        c=target, c_batch=result.strides[0], c_row=result.strides[1], c_split=result.size, scale=scale,
        detail=f"{batch} of {m}x{steps}x{n}" if batch > 1 else f"{m}x{steps}x{n}", flops=2 * batch * m * n * steps,
        **(epilogue if splits == 1 else {}),
    )  # fmt: skip
    if isinstance(right, Buffer):
        arguments.update(dict(b_floats=right, b_float_steps=right.shape[1]) if quantises else dict(b=right))
        arguments.update(b_batch=right.strides[0], b_step=right.strides[1], b_column=right.strides[2])
    arguments.update((_dot_form if dot else _tile_form)(b, table, left, right, batch * splits, min(k, k_split)))
    tasks = batch * splits * ceil_div(m, arguments["m_block"]) * ceil_div(n, arguments["n_block"])
    if gelu and not dot and splits == 1:
        arguments.update(gelu=gelu)
    b.emit("gemm_dot" if dot else "gemm", left.dtype, tasks, cycles, **arguments)
    if splits > 1:
        if (bias := epilogue.get("bias")) is not None:  # to sum_rows, each element of the result is a column
            epilogue["bias"] = moves.dense(b, bias._replace(shape=result.shape, strides=(0, 0, 1)))
        reduce.sum_rows(b, target.reshape(splits, result.size), result, **epilogue)
    if gelu and "gelu" not in arguments:
        moves.combine(b, result, gelu, activation=moves.Activation.GELU)


def _dot_form(b: Builder, table: Table, left: Buffer, right: Any, outer: int, k: int) -> dict[str, Any]:
    m, n = left.shape[1], right.shape[2]

    def cycles(rows: int, columns: int) -> float:
        return _dot_cycles(table, rows, columns, k) + (rows + columns) * k / table.lanes * 2

    m_block, n_block = _cut(b, outer, m, n, Target.DOT_UNIT, round_up(n, Target.DOT_UNIT), cycles)
    k_block = even_block(k, Target.DOT_K_BLOCK_BYTES // table.itemsize, table.lanes)
    swap = n < min(m, DOT_BLOCK)
    fetch = (left if swap else right).nbytes > Target.DOT_FETCH_BYTES and min(m, n) >= DOT_COLUMNS
    scratch = [n * DOT_BLOCK * table.itemsize * swap] * 2
    return dict(m_block=m_block, n_block=n_block, k_block=k_block, swap=swap, fetch=fetch, scratch=scratch)


def _crowds_cache(target: Target, table: Table, step_bytes: int, steps: int, panels: float) -> bool:
    """A transposed A has a cache line for every step. Says whether those push each other out so that packing pays."""
    far = step_bytes >= Target.FAR_STEP_BYTES
    if min(step_bytes, Target.PAGE_BYTES) * steps > Target.MAPPED_BYTES and panels > target.unpacked_panels:
        return True
    if table.wide_lanes:  # a step of a wide tile takes long enough to hide a line's way from L2
        return step_bytes * steps > Target.NEAR_A_BYTES and (panels >= Target.MANY_PANELS or far)
    crowding = max(gcd(step_bytes, Target.WAY_BYTES) // LINE, 1)  # such strides reach only one in so many of L1's sets
    return step_bytes >= LINE and steps * crowding > target.strip_lines and (panels > 1 or far)


def _repays_transposing(b: Builder, table: Table, left: Buffer, n: int) -> bool:
    """Whether a transposed A is best copied once and whole, because many blocks of B will each meet all of it."""
    (_, m, k), size = left.shape, table.itemsize
    steps = min(k, Target.K_BLOCK_BYTES // size)
    if left.strides[1] != 1 or m <= Target.FEW_ROWS or left.nbytes > Target.LARGEST_TRANSPOSED_BYTES:
        return False
    if n < Target.TRANSPOSING_COLUMNS or steps < b.target.strip_lines:
        return False
    return _crowds_cache(b.target, table, abs(left.strides[2]) * size, steps, n / table.panel(n))


def _tile_form(b: Builder, table: Table, left: Buffer, right: Any, outer: int, k: int) -> dict[str, Any]:
    m, size = left.shape[1], table.itemsize
    k_block = k if left.dtype == INT8_WORD else even_block(k, Target.K_BLOCK_BYTES // size, 16)  # exact sums stay whole
    if isinstance(right, Packed):
        n, panel, in_place, transposed = right.columns, right.panels.shape[2], True, False
        form = dict(b=right.panels, b_step=panel, b_column=1, b_panel=right.panels.strides[0], b_padded=True)
        form.update(right.scaling)
    else:
        n, transposed = right.shape[2], right.strides[2] != 1
        panel, row_bytes = table.panel(n, m), abs(right.strides[1]) * size
        narrow = row_bytes <= Target.NARROW_ROW_BYTES
        small = narrow or row_bytes * k <= Target.SMALL_B_BYTES
        seldom_read = table.wide_lanes or m < Target.MANY_ROWS or n <= panel
        in_place = not transposed and right.dtype == left.dtype and (m <= Target.FEW_ROWS or (small and seldom_read))
        form = dict(b_panel=panel * in_place)
        if _streams(right, m) and not narrow:
            k_block = Target.STREAMED_STEPS if in_place else even_block(k, Target.PACKED_STREAMED_STEPS, 16)

    def packs_a(columns: int) -> bool:
        row_bytes, step_bytes = (abs(stride) * size for stride in left.strides[1:])
        if row_bytes % Target.WAY_BYTES == 0 and not table.wide_lanes:  # all rows of a strip fall in one set of L1
            return m > Target.FEW_ROWS and columns >= Target.MANY_PANELS * panel
        return m > Target.FEW_ROWS and _crowds_cache(b.target, table, step_bytes, k_block, columns / panel)

    def cycles(rows: int, columns: int) -> float:
        packing = 0 if in_place else _pack_cycles(table, columns, k, transposed)
        if packs_a(n):  # a task too narrow to pack A pays as much in waiting for it
            packing += _pack_cycles(table, rows, k, left.strides[2] != 1)
        return tile_cycles(table, rows, columns, k) + packing + (rows + columns) * k / table.lanes

    # A wide block of B saves passes over A, which are cheap while A is the smaller of the two.
    most = b.target.packed_b_bytes // (k_block * size)
    widest = most if in_place or _streams(right, m) else min(max(m, most // 4), most)
    # With few rows, packed weights take as long to arrive as to multiply. Narrow blocks let the two overlap sooner.
    b_bytes = n * k * size * (1 if isinstance(right, Packed) or right.dtype == left.dtype else 2)
    from_afar = outer * b_bytes > b.target.unfetched_bytes
    overlaps = isinstance(right, Packed) and from_afar and Target.FEW_ROWS < m <= Target.STREAMING_ROWS
    widest = most // Target.OVERLAPPED_BLOCKS if overlaps else widest
    kind = outer, m, n, k, k_block, panel, widest, in_place, transposed, left.strides, size
    if kind not in b.cuts:
        b.cuts[kind] = _cut(b, outer, m, n, panel, widest, cycles)
    m_block, n_block = b.cuts[kind]
    pack_a = packs_a(n_block)
    strip_block = Target.STRIP_BLOCK if m_block > 2 * Target.STRIP_BLOCK else m_block
    packed_a = strip_block * (round_up(k_block, table.lanes) | table.lanes) * pack_a
    packed_b = k_block * (panel if in_place else n_block)
    scratch = [8 * k_block, 8 * strip_block, 8 * strip_block, packed_a * size, packed_b * size]
    blocks = dict(m_block=m_block, n_block=n_block, k_block=k_block, strip_block=strip_block)
    busy = tile_cycles(table, m_block, n_block, k_block) > Target.BUSY_BLOCK and m > Target.FEW_ROWS
    fetch = dict(
        fetch_a=busy and left.nbytes > b.target.unfetched_bytes,
        fetch_b=overlaps or (busy and from_afar),
    )
    return dict(form, **fetch, panel=panel, pack_a=pack_a, scratch=scratch, **blocks)
