"""A file that is being read, and that another program may overwrite meanwhile."""

import fcntl
import os
import signal
import stat
from contextlib import suppress
from functools import cached_property
from io import FileIO


class Source(FileIO):
    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a regular file; copy a stream to one first")
        super().__init__(path)
        self._stamp = self._stamp_now()

    def check_unchanged(self) -> None:
        if self._stamp_now() != self._stamp:
            raise ValueError("the file was overwritten while it was being read")

    @cached_property
    def is_leased(self) -> bool:
        """Asking takes a lease, if the system gives one. Until the file is closed, a writer then waits in `open`.

        Linux gives leases to a local file's owner, while nobody has it open for writing.
        """
        try:
            fcntl.fcntl(self, fcntl.F_SETSIG, signal.SIGURG)  # news of a writer; the usual signal would end the process
            fcntl.fcntl(self, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except (AttributeError, OSError):
            return False
        return True

    def close(self) -> None:
        if vars(self).pop("is_leased", False):
            with suppress(OSError):  # a forked child shares the descriptor, and would keep the lease
                fcntl.fcntl(self, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        super().close()

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self.fileno())
        return status.st_size, status.st_mtime_ns
