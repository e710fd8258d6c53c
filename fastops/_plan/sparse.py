"""Leaves products the room to skip A's zeros. Whether a task does is its own choice; see fastops/kernels/sparse.h."""

from typing import Any

import numpy as np

from fastops._plan.arena import LINE
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Unchanging
from fastops._plan.registry import Table
from fastops._plan.target import KB, Target
from fastops._support.symbolic import clipped, minimum, select

SHORTEST_STRETCH, STRETCH_BYTES = 16, 3072  # as in fastops/kernels/nonzeros.h
SPARSE_VECTORS, SPARSE_ROWS = 12, 256  # as in fastops/kernels/sparse.h


def suits(table: Table, panel: int, depth: int, columns: int) -> bool:
    """Whether B has the panels that the sparse tiles read, and is large enough to repay a list."""
    if table.base:
        return False
    large = (depth >= Target.SPARSE_DEPTH) & (columns >= Target.SPARSE_VECTORS * table.lanes)
    return large & (panel == table.panel(Target.SPARSE_VECTORS * SPARSE_VECTORS * table.lanes))


def room(table: Table, rows: int, depth: int) -> int:
    """The bytes of scratch for such a block of A, even if it has no zero."""
    vector = table.lanes * table.itemsize
    stretches = (depth // SHORTEST_STRETCH + 1) * (4 * rows + 2 * vector + 4 * LINE)
    tiles = SPARSE_VECTORS * (minimum(rows, SPARSE_ROWS) * vector + STRETCH_BYTES) + 8 * SPARSE_ROWS + 2 * LINE
    return rows * depth * (table.itemsize + 1) + stretches + tiles


def allowed(target: Target, table: Table, condition: bool) -> dict[str, Any]:
    """The kernel's fields that permit it."""
    vector = table.lanes * table.itemsize
    steps = clipped(target.stretch_bytes // SPARSE_VECTORS, 2 * KB, STRETCH_BYTES) // KB * KB // vector
    return dict(handicap=select(condition, Target.SPARSE_HANDICAPS[vector], 0.0), stretch_steps=steps)


def is_finite(table: Table, source: Unchanging | None, packed: Buffer, columns: int) -> bool:
    """Whether weights of shape (panels, steps, panel) never change, and need no task to look for infinities and NaN."""
    if source is None or not suits(table, packed.shape[2], packed.shape[1], columns):
        return False
    if (key := (packed.storage.offset, "finite")) not in source.prepared:
        panels, last = packed.storage.contents(), (columns - 1) % packed.shape[2] + 1
        with np.errstate(all="ignore"):  # a sum that overflows only costs time
            source.prepared[key] = np.isfinite(np.einsum("ijk->", panels[:-1]) + panels[-1, :, :last].sum())
    return bool(source.prepared[key])
