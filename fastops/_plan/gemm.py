"""Lowers matrix products: picks the form, the packing and the blocks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastops._plan import moves, reduce, sparse
from fastops._plan.arena import LINE
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder, Unchanging
from fastops._plan.forms import INT8_WORD
from fastops._plan.pipeline import dimensions
from fastops._plan.registry import Table
from fastops._plan.repeats import repeatable
from fastops._plan.target import Target
from fastops._support import symbolic
from fastops._support.symbolic import ceil_div, clipped, even_block, maximum, minimum, negation, round_up, select

DOT_BLOCK, DOT_COLUMNS = 64, 4  # as in fastops/kernels/gemm_dot.c


class Packed(NamedTuple):
    """A (k, n) matrix as (panels, k, panel)."""

    panels: Buffer
    columns: int
    scaling: dict[str, Any] = {}  # of both operands, if they are int8
    is_finite: bool = False  # that is known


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
        block = minimum(
            b.block(channels, cycles / maximum(panels, 1), lanes), round_up(ceil_div(Target.PACKED_STEPS, taps), lanes)
        )
        b.emit(
            "pack_filter", w.dtype, panels * ceil_div(channels, block) if w.size else 0, cycles,
            detail=dimensions(taps * channels, groups * columns), w=w, packed=packed,
            places=places and b.numbers(places), taps=taps, channels=channels, columns=columns, panel=panel,
            paired=paired, channel_block=block, **dict(zip(("w_group", "w_tap", "w_channel", "w_column"), w.strides)),
        )  # fmt: skip

    return b.prepared(source, paired, like._replace(shape=(panels, taps * channels >> paired, panel)), fill)


def _batched(matrix: Buffer) -> Buffer:
    """The matrix with a batch axis, and with stride 1 along any axis of a single element."""
    shape, strides = (1, *matrix.shape)[-3:], (0, *matrix.strides)[-3:]
    strides = tuple([stride if size > 1 else 1 for size, stride in zip(shape, strides)])
    return Buffer(matrix.storage, shape, strides, matrix.dtype, matrix.offset)


def tile_cycles(table: Table, m: int, n: int, k: int) -> float:
    vectors = ceil_div(n, table.lanes)
    step = select(vectors == 1, Target.NARROW_STEP_CYCLES, Target.STEP_CYCLES)
    return maximum(m, 2) * vectors * (k * step + Target.STORE_CYCLES)


def _pack_cycles(table: Table, n: int, k: int, transposed: bool) -> float:
    return ceil_div(n, table.lanes) * k * (Target.TRANSPOSED_PACK_CYCLES if transposed else Target.PACK_CYCLES)


def _dot_cycles(table: Table, m: int, n: int, k: int) -> float:
    each = ceil_div(k, table.lanes) * Target.DOT_STEP_CYCLES + Target.DOT_JOIN_CYCLES
    return maximum(minimum(m, n), 2) * round_up(maximum(m, n), DOT_COLUMNS) * each


def _cut(b: Builder, outer: int, m: int, n: int, unit: int, widest: int, cycles: Callable[[int, int], float]) -> Any:
    """The rows and columns of a task that get `outer` products done soonest. Columns go by multiples of `unit`."""
    fewest = ceil_div(n, maximum(widest // unit, 1) * unit)
    whole = m, even_block(n, ceil_div(n, fewest), unit)
    is_settled = (outer * fewest >= Target.PLENTY_OF_TASKS * b.threads) | (b.task_goal(outer * cycles(m, n)) == 1)
    if is_settled is True:
        return whole

    def finish_time(block: tuple[int, ...]) -> float:
        tasks = outer * ceil_div(m, block[0]) * ceil_div(n, block[1])
        edges = block[0] * Target.EDGE_CYCLES * (block[1] < n)
        return (ceil_div(tasks, b.threads) + Target.LAGGING_SHARE) * (
            cycles(block[0], minimum(block[1], n)) + Target.TASK_CYCLES + edges
        )

    parts = sorted({1, 2, 3, 4, b.threads, 2 * b.threads, 4 * b.threads} | {max(1, b.threads >> s) for s in (1, 2, 3)})
    counts = *reversed(parts), 2 * fewest, fewest + 1
    widths = [even_block(n, ceil_div(n, maximum(count, fewest)), unit) for count in counts]
    found = symbolic.best([(ceil_div(m, count), width) for count in parts for width in widths], finish_time)
    return select(is_settled, m, found[0]), select(is_settled, whole[1], found[1])


def _streams(right: Buffer | Packed, m: int) -> bool:
    """Whether the time goes to reading B, which is then best taken in whole rows, as the prefetcher follows them."""
    if isinstance(right, Packed) or right.strides[2] != 1:
        return False
    span = right.shape[1] * abs(right.strides[1]) * right.dtype.itemsize
    large = select(m <= Target.FEW_ROWS, Target.STREAMED_B_BYTES, Target.PACKED_STREAMED_B_BYTES)
    return (m <= Target.STREAMING_ROWS) & (span > large)


@repeatable
def matmul(
    b: Builder, left: Buffer, right: Buffer | Packed, result: Buffer, scale: float = 1, gelu: Buffer | None = None,
    **epilogue: Any,
) -> None:  # fmt: skip
    """result = the epilogue of scale * left @ right, for matrices or stacks of them.

    The operands have any strides, and may be words of a narrow form; beside bfloat16, `right` may still be floats.
    The result is dense; if it has a bias, its rows are contiguous. `gelu`, if given, is laid out like it, and gets
    its GELU.
    """
    if 0 in result.shape:
        return
    left, result = _batched(left), _batched(result)
    if isinstance(right, Buffer):
        right = _batched(right)
        # Vectors run along the result's rows, so it is transposed if they are not contiguous, or hold one element.
        column = result.shape[2] == 1 and left.strides[1] == 1 and "bias" not in epilogue and left.dtype == right.dtype
        if result.strides[2] != 1 or column:
            left, right, result = right.transpose(0, 2, 1), left.transpose(0, 2, 1), result.transpose(0, 2, 1)
    (batch, m, k), n, table = left.shape, result.shape[2], b.table(left.dtype)
    if isinstance(right, Buffer) and right.dtype != left.dtype and 1 not in right.strides[1:]:
        right = moves.dense(b, right)
    if isinstance(right, Packed) or table.base:
        _product(b, False, left, right, result, scale, gelu, epilogue)
        return

    # A result of very few columns would fill few lanes. Transposing it, or B, puts the lanes along a long axis.
    is_narrow, transposing = (n > 1) & (n < table.lanes), n * Target.NARROW_TRANSPOSE_CYCLES
    turns_result = turns_b = False
    if is_narrow is not False:
        narrow = tile_cycles(table, m, n, k) - Target.SMALLEST_TASK / batch
        if left.strides[1] == 1 and result.is_dense() and "bias" not in epilogue:
            turns_result = is_narrow & (m >= table.lanes) & (tile_cycles(table, n, m, k) + m * transposing < narrow)
        if left.strides[2] == 1 != right.strides[1]:
            turns_b = is_narrow & (_dot_cycles(table, m, n, k) + k * transposing < narrow)
    for is_transposed in b.cases(turns_result):
        if is_transposed:
            wide = b.temp((batch, n, m), result.dtype)
            _best_form(b, right.transpose(0, 2, 1), left.transpose(0, 2, 1), wide, scale, None, {})
            with moves.before_epilogue(b, result, **epilogue) as transposed:
                moves.copy(b, wide.transpose(0, 2, 1), transposed)
            if gelu:
                moves.combine(b, result, gelu, activation=moves.Activation.GELU)
            continue
        for copies_b in b.cases(turns_b):
            _best_form(b, left, moves.dense(b, right, (0, 2, 1)) if copies_b else right, result, scale, gelu, epilogue)


def _best_form(b: Builder, left: Buffer, right: Buffer, result: Buffer, *others: Any) -> None:
    (_, m, k), n, table, is_dot = left.shape, result.shape[2], b.table(left.dtype), False
    if left.strides[2] == right.strides[1] == 1 and k > 1:
        tiles = tile_cycles(table, m, n, k) + _pack_cycles(table, n, k, True)
        tiles *= select(sparse.suits(table, table.panel(n), k, n), Target.SPARSE_PROMISE, 1.0)
        is_dot = _dot_cycles(table, m, n, k) < tiles
    for dot in b.cases(is_dot):
        _product(b, dot, left, right, _batched(result), *others)


def _k_split(b: Builder, left: Buffer, result: Buffer, streams: bool, cycles: float, epilogue: dict[str, Any]) -> int:
    """The steps of a partial sum. A small result gives few tasks however long its sums are, so it takes split-K. So
    does any very long sum. Threads that share a streamed B by rows, not by columns, each read one stream."""
    (batch, m, k), table = left.shape, b.table(left.dtype)
    if left.dtype == INT8_WORD or not result.is_dense():
        return maximum(k, 1)
    k_block = Target.K_BLOCK_BYTES // table.itemsize
    largest = select(streams, Target.STREAMED_RESULT, Target.SMALL_RESULT)
    shortest = select(streams, Target.STREAMED_SPLIT * ceil_div(m, Target.FEW_ROWS), Target.SHORTEST_K_SPLIT)
    few_tasks = (result.size <= largest) & (batch < Target.FEW_MATRICES) & (k >= 2 * shortest)
    splits = bool(k > k_block * Target.LONGEST_CHAIN) or (epilogue.keys() <= {"addend"} and few_tasks)
    if splits is False:
        return maximum(k, 1)
    steps = maximum(b.split(k, cycles, result.size * table.itemsize, table.lanes, run=k_block), shortest)
    return select(splits, steps, maximum(k, 1))


def _product(
    b: Builder, dot: bool, left: Buffer, right: Buffer | Packed, result: Buffer, scale: float, gelu: Buffer | None,
    epilogue: dict[str, Any],
) -> None:  # fmt: skip
    (batch, m, k), n, table = left.shape, result.shape[2], b.table(left.dtype)
    cycles = batch * (_dot_cycles if dot else tile_cycles)(table, m, n, k)
    cycles = cycles if dot or table.base else maximum(cycles, batch * k * Target.CHAIN_CYCLES)
    k_split = _k_split(b, left, result, not dot and _streams(right, m), cycles, epilogue)
    count, steps = 1 if k_split is k else maximum(ceil_div(k, k_split), 1), k * table.word_steps
    arguments = dict(
        a=left, a_batch=left.strides[0], a_row=left.strides[1], a_step=left.strides[2], m=m, n=n, k=k, k_split=k_split,
        c_batch=result.strides[0], c_row=result.strides[1], c_split=result.size, scale=scale,
        detail=("{} of {}x{}x{}", batch, m, steps, n) if batch > 1 else ("{}x{}x{}", m, steps, n),
        flops=2 * batch * m * n * steps,
    )  # fmt: skip
    if isinstance(right, Buffer):
        quantises = right.dtype != left.dtype
        arguments.update(dict(b_floats=right, b_float_steps=right.shape[1]) if quantises else dict(b=right))
        arguments.update(b_batch=right.strides[0], b_step=right.strides[1], b_column=right.strides[2])
    arguments.update((_dot_form if dot else _tile_form)(b, table, left, right, batch * count, minimum(k, k_split)))
    tasks = batch * count * ceil_div(m, arguments["m_block"]) * ceil_div(n, arguments["n_block"])
    kernel = "gemm_dot" if dot else "gemm"
    for has_partials in b.cases(count > 1):
        stores_gelu = gelu and not dot and not has_partials
        if has_partials:
            partials = b.temp((maximum(count, 2), result.size), result.dtype)
            b.emit(kernel, left.dtype, tasks, cycles, c=partials, **arguments)
            post = dict(epilogue)
            if (bias := post.get("bias")) is not None:  # to sum_rows, each element of the result is a column
                post["bias"] = moves.dense(b, bias._replace(shape=result.shape, strides=(0, 0, 1)))
            reduce.sum_rows(b, partials, result, **post)
        else:
            post = dict(epilogue, gelu=gelu) if stores_gelu else epilogue
            b.emit(kernel, left.dtype, tasks, cycles, c=result, **arguments, **post)
        if gelu and not stores_gelu:
            moves.combine(b, result, gelu, activation=moves.Activation.GELU)


def _dot_form(b: Builder, table: Table, left: Buffer, right: Any, outer: int, k: int) -> dict[str, Any]:
    m, n = left.shape[1], right.shape[2]

    def cycles(rows: int, columns: int) -> float:
        return _dot_cycles(table, rows, columns, k) + (rows + columns) * k / table.lanes * 2

    if (kind := symbolic.key((outer, m, n, k, table.itemsize))) not in b.cuts:
        b.cuts[kind] = _cut(b, outer, m, n, Target.DOT_UNIT, round_up(n, Target.DOT_UNIT), cycles)
    m_block, n_block = b.cuts[kind]
    k_block = even_block(k, Target.DOT_K_BLOCK_BYTES // table.itemsize, table.lanes)
    swap = n < minimum(m, DOT_BLOCK)
    fetch = (select(swap, left.nbytes, right.nbytes) > Target.DOT_FETCH_BYTES) & (minimum(m, n) >= DOT_COLUMNS)
    scratch = [n * DOT_BLOCK * table.itemsize * swap] * 2
    return dict(m_block=m_block, n_block=n_block, k_block=k_block, swap=swap, fetch=fetch, scratch=scratch)


def _crowds_cache(target: Target, table: Table, step_bytes: int, steps: int, panels: float) -> bool:
    """A transposed A has a cache line for every step. Says whether those push each other out so that packing pays."""
    far = step_bytes >= Target.FAR_STEP_BYTES
    unmapped = (minimum(step_bytes, Target.PAGE_BYTES) * steps > Target.MAPPED_BYTES) & (
        panels > target.unpacked_panels
    )
    if table.wide_lanes:  # a step of a wide tile takes long enough to hide a line's way from L2
        return unmapped | (step_bytes * steps > Target.NEAR_A_BYTES) & ((panels >= Target.MANY_PANELS) | far)
    bits = step_bytes | Target.WAY_BYTES
    crowding = maximum((bits & -bits) // LINE, 1)  # such strides reach only one in so many of L1's sets
    return unmapped | (step_bytes >= LINE) & (steps * crowding > target.strip_lines) & ((panels > 1) | far)


def _tile_form(b: Builder, table: Table, left: Buffer, right: Any, outer: int, k: int) -> dict[str, Any]:
    m, size, streams = left.shape[1], table.itemsize, _streams(right, left.shape[1])
    k_block = k if left.dtype == INT8_WORD else even_block(k, Target.K_BLOCK_BYTES // size, 16)  # exact sums stay whole
    has_rows = m > Target.FEW_ROWS
    if isinstance(right, Packed):
        n, panel, in_place, transposed = right.columns, right.panels.shape[2], True, False
        form = dict(b=right.panels, b_step=panel, b_column=1, b_panel=right.panels.strides[0], b_padded=True)
        form.update(right.scaling, b_is_finite=right.is_finite)
    else:
        n, transposed = right.shape[2], bool(right.strides[2] != 1)
        panel, row_bytes = table.panel(n, m), abs(right.strides[1]) * size
        narrow = row_bytes <= Target.NARROW_ROW_BYTES
        small = narrow | (row_bytes * k <= Target.SMALL_B_BYTES)
        seldom_read = table.wide_lanes | (m < Target.MANY_ROWS) | (n <= panel)
        in_place = not transposed and right.dtype == left.dtype and negation(has_rows) | (small & seldom_read)
        form = dict(b_panel=panel * in_place)
        if streams is not False:
            streamed = select(in_place, Target.STREAMED_STEPS, even_block(k, Target.PACKED_STREAMED_STEPS, 16))
            k_block = select(streams & negation(narrow), streamed, k_block)

    def packs_a(columns: int) -> bool:
        row_bytes, step_bytes = (abs(stride) * size for stride in left.strides[1:])
        in_one_set = not table.wide_lanes and row_bytes % Target.WAY_BYTES == 0  # of L1: all rows of a strip
        crowds = _crowds_cache(b.target, table, step_bytes, k_block, columns / panel)
        return has_rows & select(in_one_set, columns >= Target.MANY_PANELS * panel, crowds)

    def cycles(rows: int, columns: int) -> float:
        packing = select(in_place, 0, _pack_cycles(table, columns, k, transposed))
        if waits_for_a is not False:  # a task too narrow to pack A pays as much in waiting for it
            packing += waits_for_a * _pack_cycles(table, rows, k, left.strides[2] != 1)
        reading = rows + columns + skips * (rows * Target.LIST_CYCLES + columns * Target.DRAW_CYCLES)
        return tile_cycles(table, rows, columns, k) + packing + reading * k / table.lanes

    # A wide block of B saves passes over A, which are cheap while A is the smaller of the two.
    most = b.target.packed_b_bytes // (k_block * size)
    widest = select(in_place | streams, most, clipped(m, most // 4, most))
    # With few rows, packed weights take as long to arrive as to multiply. Narrow blocks let the two overlap sooner.
    b_bytes = n * k * size * (1 if isinstance(right, Packed) or right.dtype == left.dtype else 2)
    from_afar = outer * b_bytes > b.target.unfetched_bytes
    overlaps = isinstance(right, Packed) and from_afar & has_rows & (m <= Target.STREAMING_ROWS)
    widest = maximum(select(overlaps, most // Target.OVERLAPPED_BLOCKS, widest) // panel, 1) * panel
    skips = 1 in left.strides[1:] and sparse.suits(table, panel, k_block, n) & (has_rows | isinstance(right, Packed))
    skips &= tile_cycles(table, m, n, k_block) >= Target.SPARSE_BLOCK
    kind = symbolic.key((outer, m, n, k, k_block, panel, widest, in_place, transposed, left.strides, size, skips))
    if kind not in b.cuts:
        keeps_a = skips | (waits_for_a := packs_a(n))
        rows = select(keeps_a, even_block(m, Target.KEPT_ROWS), m)
        columns = select(keeps_a, most * Target.KEPT_BLOCKS, widest)
        b.cuts[kind] = _cut(b, outer * ceil_div(m, rows), rows, n, panel, columns, cycles)
    m_block, n_block = b.cuts[kind]
    b_block, pack_a = even_block(n_block, widest, panel), packs_a(n_block)
    strip_block = select(m_block > 2 * Target.STRIP_BLOCK, Target.STRIP_BLOCK, m_block)
    packed_a = select(b_block < n_block, m_block, strip_block) * (round_up(k_block, table.lanes) | table.lanes) * pack_a
    a_bytes = maximum(packed_a * size, select(skips, sparse.room(table, m_block, k_block), 0))
    packed_b = 0 if isinstance(right, Packed) else k_block * select(in_place, panel, b_block)
    offsets = k_block, select(skips, m_block, strip_block)
    scratch = [8 * count for count in offsets * 2] + [8 * strip_block, a_bytes, packed_b * size]
    blocks = dict(m_block=m_block, n_block=n_block, k_block=k_block, b_block=b_block, strip_block=strip_block)
    busy = (tile_cycles(table, m_block, b_block, k_block) > Target.BUSY_BLOCK) & has_rows
    fetch = dict(fetch_a=busy & (left.nbytes > b.target.unfetched_bytes), fetch_b=overlaps | (busy & from_afar))
    form.update(sparse.allowed(b.target, table, skips), panel=panel, pack_a=pack_a, a_bytes=a_bytes)
    return dict(form, **fetch, **blocks, scratch=scratch)
