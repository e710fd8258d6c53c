"""Writes a file so that nothing which was there is lost."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from fastops._support import system


def write(path: str, parts: Iterable[bytes | memoryview]) -> None:
    """Replaces a regular file atomically. A FIFO or a character device is written to, and stays."""
    try:
        try:
            mode = system.once_free(partial(os.stat, path)).st_mode
        except FileNotFoundError:
            mode = None
        if mode is None or stat.S_ISREG(mode):
            _replace(os.path.realpath(path), parts)  # a link keeps pointing at the file
        elif stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):
            with open(system.open_stream(path, stat.S_ISFIFO(mode)), "wb") as file:
                file.writelines(parts)
        elif stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        else:
            raise OSError(errno.EINVAL, "Not a regular file, a FIFO or a character device")
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), path) from None


def _replace(target: str, parts: Iterable[bytes | memoryview]) -> None:
    """After a kill or a full disk, `target` holds either its earlier contents or all of the new ones."""
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".fastops-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                system.copy_permissions(target, temporary)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        system.once_free(partial(os.replace, temporary, target))
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    with suppress(OSError):  # Windows and some file systems cannot sync a folder; the file is whole either way
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
