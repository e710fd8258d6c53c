"""Loads a tensor into an array that exists, in two phases: see _support/changes.py."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fastops._disk.tensor_file import StoredTensor
from fastops._support import checks
from fastops._support.changes import Change

LARGEST_KEPT = 64 << 10  # bytes of a tensor that is quicker to keep than to read twice


def copying(name: str, target: np.ndarray, source: ArrayLike | StoredTensor) -> Change:
    """Checks `source`, and returns the change that copies it into `target`."""
    if not target.flags.writeable:
        raise ValueError(f"{name} cannot be loaded: its array is read-only")
    if not isinstance(source, StoredTensor):
        # A copy, since it may be a view of a target.
        return partial(np.copyto, target, checks.shaped_array(name, source, target.shape, target.dtype).copy())
    checks.same_shape(name, source.shape, target.shape)
    if target.nbytes <= LARGEST_KEPT or not source.file.is_leased:  # it could then change before a second reading
        source.read_into(values := np.empty_like(target))
        return partial(np.copyto, target, values)
    source.verify()  # a read that fails must do so now, and keeping the values would double the memory
    return partial(source._replace(checksum=None).read_into, target)
