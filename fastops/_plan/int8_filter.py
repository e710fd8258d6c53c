"""Quantises weights that never change, once."""

from typing import Any

import numpy as np

from fastops._core import native
from fastops._plan import gemm, moves, quantisation
from fastops._plan.buffer import INT32, Buffer
from fastops._plan.builder import Builder
from fastops._plan.forms import INT8_WORD
from fastops._plan.stored import Quantised, View
from fastops._plan.target import Target
from fastops._support import symbolic
from fastops._support.arrays import FLOAT32, aligned_empty
from fastops._support.symbolic import ceil_div, round_up

FEWEST_WEIGHTS = 16  # of a channel; fewer could be small by chance
SMALLEST_TABLE = 1 << 20  # elements; rounding a smaller one would save little
LEAST_IMBALANCE = 3  # in doublings from the median channel; less does not repay a pass over the inputs


def operands(
    b: Builder, x: Buffer, w: Buffer, factor: Buffer | None, panel: int
) -> tuple[Buffer, Buffer, dict[str, Any]]:
    """The words of x, the panels of the weights, and the `scaling` of both.

    x is (rows, channels, ...). w is (1, taps, channels, columns), and is to be multiplied by a factor for each column.
    """
    storage, columns = w.storage, w.shape[3]
    view = View(w.offset, w.shape[1:], w.strides[1:]).plain()
    pieces: Any = storage.stored.pieces if storage.stored else storage.prepared
    key = view if storage.stored else (storage.offset, view)
    if (piece := pieces.get(key)) is None:
        floats = storage.stored.floats() if storage.stored else storage.contents()
        piece = pieces.setdefault(key, _quantise(view.of(floats), panel))
    if not piece.fits_int16 and b.table(INT8_WORD).group_words > 1:
        piece = pieces[key] = _narrowed(piece, view, panel)
    if piece.panels.shape[2] != panel or native.address_of(piece.panels) % 64:  # from a file, another CPU or a pickle
        piece = pieces[key] = _repacked(piece, columns, panel)
    scales = piece.scales
    if factor is not None:
        scales = scales.copy()
        with np.errstate(all="ignore"):
            scales[:columns] *= factor.storage.contents()
    x, sample_scales = quantisation.quantised(b, x, piece.balance)
    scaling = dict(sample_scales=sample_scales, column_scales=b.fixed(scales), column_sums=b.fixed(piece.sums))
    return x, b.fixed(piece.panels), scaling


def looks_up(b: Builder, table: Buffer, indices: Buffer, y: Buffer) -> bool:
    """Emits y = table[indices] if the matrix is, or may be, held as int8. Its rows are a filter's columns."""
    (rows, width), stored, prepared = table.shape, table.storage.stored, table.storage.prepared
    if stored is None or prepared is None or INT8_WORD not in b.forms or not symbolic.same(table.shape, stored.shape):
        return False
    view = View(table.offset, (1, width, rows), (0, *table.strides[::-1])).plain()
    is_small = width < FEWEST_WEIGHTS or table.size < SMALLEST_TABLE
    if is_small and view not in stored.whole_pieces():  # its floats are there, though a product may have rounded them
        return False
    if view not in stored.pieces:
        stored.pieces.setdefault(view, _by_rows(_quantise(view.of(stored.floats()), b.table(INT8_WORD).lanes), rows))
    if (piece := stored.pieces[view]).panels.shape[2] > 1:  # a product reads it too
        key: Any = id(stored), view
        piece = piece._replace(
            panels=prepared[key] if key in prepared else prepared.setdefault(key, _by_rows(piece, rows).panels)
        )
    cycles = y.size / b.table(INT8_WORD).lanes * Target.QUANTISE_CYCLES
    block = b.block(indices.size, cycles)
    b.emit(
        "take_rows", INT8_WORD, ceil_div(indices.size, block), cycles, words=b.fixed(piece.panels.view(INT8_WORD)),
        scales=b.fixed(piece.scales), balance=None if piece.balance is None else b.fixed(piece.balance),
        indices=moves.dense(b, indices), y=y, count=indices.size, width=width, block=block,
        detail=("{} of {}x{}", indices.size, rows, width),
    )  # fmt: skip
    return True


def balance_of(weights: np.ndarray) -> np.ndarray | None:
    """A power of two for each channel of (taps, channels, columns), if their weights differ much in size.

    A trained weight is small where its input is large. A row's inputs share one scale, so they are made alike first.
    """
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.einsum("tcn,tcn->c", weights, weights))
        if weights[:, 0].size < FEWEST_WEIGHTS or not np.isfinite(sizes).all() or not sizes.any():
            return None
        steps = np.log2(sizes / np.median(sizes[sizes > 0]))
    if np.abs(steps).max() < LEAST_IMBALANCE:
        return None
    return np.exp2(np.rint(steps).clip(-60, 60))


def _room(taps: int, words: int, columns: int, panel: int) -> Quantised:
    lanes = round_up(columns, panel)
    panels = aligned_empty((lanes // panel, words, panel), INT8_WORD)
    panels[-1] = 0
    return Quantised(panels, np.zeros(lanes, FLOAT32), np.zeros((taps, lanes), INT32))


def _quantise(weights: np.ndarray, panel: int, balances: bool = True) -> Quantised:
    (taps, channels, columns), workspace = weights.shape, native.Workspace()
    balance = balance_of(weights) if balances else None
    piece = _room(taps, taps * quantisation.int8_words(channels), columns, panel)._replace(balance=balance)
    # So many columns' floats stay in the cache.
    at_once = max(Target.QUANTISED_BYTES // (weights.nbytes // columns * panel), 1) * panel
    for start in range(0, columns, at_once):
        b, part = Builder(), weights[None, ..., start : start + at_once]
        _emit(b, b.fixed(part if balance is None else part / balance[:, None]), piece, start)
        b.assemble([]).run((), workspace)
    return piece


def _emit(b: Builder, w: Buffer, piece: Quantised, start: int) -> None:
    """w has the piece's columns from `start` on."""
    (_, taps, channels, columns), panel, lanes = w.shape, piece.panels.shape[2], b.table(INT8_WORD).lanes
    b.emit(
        "quantise_filter", INT8_WORD, ceil_div(columns, lanes), w.size / lanes * Target.QUANTISE_CYCLES,
        w=gemm.pack_filter(b, None, w, lambda _: w, panel), packed=b.fixed(piece.panels[start // panel :]),
        scales=b.fixed(piece.scales[start:]), sums=b.fixed(piece.sums[:, start:]), sums_tap=len(piece.scales),
        taps=taps, channels=channels, panel=panel,
    )  # fmt: skip


def _by_rows(piece: Quantised, columns: int) -> Quantised:
    return Quantised.of(piece.integers(columns), piece.scales[:columns], piece.balance, piece.fits_int16)


def _repacked(piece: Quantised, columns: int, panel: int) -> Quantised:
    integers = piece.integers(columns)
    words = integers.reshape(columns, -1).view(np.int32)
    other = _room(len(piece.sums), words.shape[1], columns, panel)
    for index, start in enumerate(range(0, columns, panel)):
        other.panels.view(np.int32)[index, :, : columns - start] = words[start : start + panel].T
    other.scales[:columns], other.sums[:, :columns] = piece.scales[:columns], integers.sum(2, np.int32).T
    return other._replace(balance=piece.balance, fits_int16=piece.fits_int16)


def _narrowed(piece: Quantised, view: View, panel: int) -> Quantised:
    """Rounds those columns again whose products could overflow int16; see `quantise_filter`."""
    _, channels, columns = view.shape
    integers, scales = piece.integers(columns).copy(), piece.scales[:columns].copy()
    fours = integers.reshape(columns, -1, 2, 2, 2).astype(np.int16)  # steps {0, 1, 4, 5}, and {2, 3, 6, 7}
    parts = [fours[:, :, first, :, second] for first in (0, 1) for second in (0, 1)]
    (wide,) = np.nonzero((sum(map(np.abs, parts)) + np.abs(sum(parts))).max((1, 2)) > 2 * 128)
    if wide.size:
        again = _quantise(integers[wide, :, :channels].transpose(1, 2, 0).astype(FLOAT32), panel, balances=False)
        integers[wide], scales[wide] = again.integers(len(wide)), scales[wide] * again.scales[: len(wide)]
    return Quantised.of(integers, scales, piece.balance, fits_int16=True)
