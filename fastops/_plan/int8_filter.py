"""Quantises weights that never change, once."""

from typing import Any

import numpy as np

from fastops._core import native
from fastops._plan import gemm, rounding
from fastops._plan.buffer import FLOAT32, INT32, Buffer, aligned_empty, ceil_div, round_up
from fastops._plan.builder import Builder
from fastops._plan.forms import INT8_WORD
from fastops._plan.stored import Quantised, View
from fastops._plan.target import Target


def prepare(b: Builder, w: Buffer, factor: Buffer | None, panel: int) -> tuple[Buffer, dict[str, Any]]:
    """Of weights (1, taps, channels, columns), times a factor for each column: the panels, and their `scaling`."""
    storage, columns = w.storage, w.shape[3]
    view = View(w.offset, w.shape[1:], w.strides[1:])
    pieces: Any = storage.stored.pieces if storage.stored else storage.prepared
    key = view if storage.stored else (storage.offset, view)
    if (piece := pieces.get(key)) is None:
        floats = storage.stored.floats() if storage.stored else storage.contents()
        piece = pieces.setdefault(key, _quantise(w._replace(storage=b.fixed(floats).storage), panel))
    if piece.panels.shape[2] != panel or native.address_of(piece.panels) % 64:  # from another CPU, or from a pickle
        piece = pieces[key] = _repacked(piece, columns, panel)
    scales = piece.scales
    if factor is not None:
        scales = scales.copy()
        with np.errstate(all="ignore"):
            scales[:columns] *= factor.storage.contents()
    return b.fixed(piece.panels), dict(column_scales=b.fixed(scales), column_sums=b.fixed(piece.sums))


def _room(taps: int, words: int, columns: int, panel: int) -> Quantised:
    lanes = round_up(columns, panel)
    panels = aligned_empty((lanes // panel, words, panel), INT8_WORD)
    panels[-1] = 0
    return Quantised(panels, np.zeros(lanes, FLOAT32), np.zeros((taps, lanes), INT32))


def _quantise(w: Buffer, panel: int) -> Quantised:
    (_, taps, channels, columns), workspace = w.shape, native.Workspace()
    piece = _room(taps, taps * rounding.int8_words(channels), columns, panel)
    at_once = max(Target.QUANTISED_BYTES // (w.nbytes // columns * panel), 1) * panel  # their floats stay in the cache
    for start in range(0, columns, at_once):
        b = Builder()
        _emit(b, w.slice(3, start, min(at_once, columns - start)), piece, start)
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


def _repacked(piece: Quantised, columns: int, panel: int) -> Quantised:
    words = piece.words(columns)
    other = _room(len(piece.sums), len(words), columns, panel)
    for index, start in enumerate(range(0, columns, panel)):
        other.panels.view(np.int32)[index, :, : columns - start] = words[:, start : start + panel]
    other.scales[:columns], other.sums[:, :columns] = piece.scales[:columns], piece.sums[:, :columns]
    return other
