"""Writes a file so that nothing which was there is lost."""

import errno
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

READER_SECONDS = 2  # how long a FIFO's reader may take to arrive


def write(path: str, parts: Iterable[bytes | memoryview]) -> None:
    """Replaces a regular file atomically. A FIFO or a character device is written to, and stays."""
    try:
        try:
            mode = os.stat(path).st_mode
        except FileNotFoundError:
            mode = None
        if mode is None or stat.S_ISREG(mode):
            _replace(os.path.realpath(path), parts, mode)  # a link keeps pointing at the file
        else:
            with open(_open_stream(path, mode), "wb") as file:
                file.writelines(parts)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), path) from None


def _replace(target: str, parts: Iterable[bytes | memoryview], mode: int | None) -> None:
    """After a kill or a full disk, `target` holds either its earlier contents or all of the new ones."""
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".fastops-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if mode is not None:
                os.chmod(temporary, stat.S_IMODE(mode))
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    with suppress(OSError):  # some file systems cannot sync a folder; the file is whole either way
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _open_stream(path: str, mode: int) -> int:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not (stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)):
        raise OSError(errno.EINVAL, "Not a regular file, a FIFO or a character device")
    deadline = time.monotonic() + READER_SECONDS
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)  # else it would wait for ever
        except OSError as error:
            if error.errno != errno.ENXIO or not stat.S_ISFIFO(mode):
                raise
            if time.monotonic() > deadline:
                raise OSError(errno.ENXIO, "Nothing reads from this FIFO") from None
            time.sleep(0.01)
        else:
            os.set_blocking(descriptor, True)
            return descriptor
