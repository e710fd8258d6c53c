"""A file that is being read, and that another program may overwrite meanwhile."""

import os
import stat
from functools import cached_property, partial
from io import FileIO

import numpy as np

from fastops._core import native
from fastops._support import system


class Source(FileIO):
    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(system.once_free(partial(os.stat, path)).st_mode):
            raise ValueError("it is not a regular file; copy a stream to one first")
        system.once_free(partial(super().__init__, path))
        self._stamp = self._stamp_now()

    def read_span(self, span: range, target: np.ndarray | None, checksum: int | None = None) -> int | None:
        """As `native.read`."""
        return native.read(system.handle_of(self), span.start, len(span), target, checksum)

    def bytes_at(self, start: int, count: int) -> bytes:
        """Fewer at the file's end."""
        self.seek(start)
        return self.read(count)

    def check_unchanged(self) -> None:
        if self._stamp_now() != self._stamp:
            raise ValueError("the file was overwritten while it was being read")

    @cached_property
    def is_leased(self) -> bool:
        """Asking takes a lease, if the system gives one. Until the file is closed, a writer then waits in `open`."""
        return system.take_lease(self)

    def close(self) -> None:
        if vars(self).pop("is_leased", False):
            system.end_lease(self)  # a forked child shares the descriptor, and would keep the lease
        super().close()

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self.fileno())
        return status.st_size, status.st_mtime_ns
