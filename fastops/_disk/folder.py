"""Replaces several files of a folder as one, so that after a kill any reader finds all the old ones or all the new.

Each name first becomes a link into `current`, which is a link to a folder with the old files. One rename points that
at the new ones. They then take the links' places, which changes no contents.
"""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = ".fastops-switch-"


@contextmanager
def replacing(folder: Path, old_names: Collection[str]) -> Iterator[Path]:
    """Gives an empty folder to write to. Its files then replace those with the old names, or their links."""
    folder.mkdir(parents=True, exist_ok=True)
    with _alone_in(folder):
        for earlier in folder.glob(f"{PREFIX}*"):  # that a kill has left
            _settle(folder, earlier)
        (work := folder / f"{PREFIX}{os.urandom(8).hex()}").mkdir()
        try:
            (work / "new").mkdir()
            yield work / "new"
            _switch(folder, work, sorted({*old_names, *_names_in(work / "new")}))
        finally:
            _settle(folder, work)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Other processes wait, such as the ranks of one job."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]


def _switch(folder: Path, work: Path, names: list[str]) -> None:
    for name in names:
        for parent in folder, work / "old":
            (parent / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        (work / "current").symlink_to("old")
        for name in names:
            if (folder / name).is_symlink():
                (work / "old" / name).symlink_to(
                    os.path.relpath((folder / name).resolve(), (work / "old" / name).parent.resolve())
                )
            elif (folder / name).exists():
                os.link(folder / name, work / "old" / name)
    except OSError:  # a file system without links can only take one file at a time
        for name in names:
            _move(work / "new" / name, folder / name)
        return
    for name in names:
        _relink(folder / name, os.path.relpath(work / "current" / name, (folder / name).parent), work)
    _relink(work / "current", "new", work)


def _settle(folder: Path, work: Path) -> None:
    """Puts the current files in the place of the links to them."""
    names = {*_names_in(work / "old"), *_names_in(work / "new")}
    for name in names:
        if (path := folder / name).is_symlink() and work.name in path.readlink().parts:
            source = work / "current" / name
            if source.is_symlink() and source.exists():  # an old link, after an error
                _relink(path, os.path.relpath(source.resolve(), path.parent.resolve()), work)
            else:
                _move(source, path)
    shutil.rmtree(work)
    for parent in {(folder / name).parent for name in names} - {folder}:
        with suppress(OSError):  # unless it still has files
            parent.rmdir()


def _relink(path: Path, target: str, work: Path) -> None:
    (work / "link").unlink(missing_ok=True)
    (work / "link").symlink_to(target)
    (work / "link").replace(path)


def _move(source: Path, target: Path) -> None:
    if source.exists():
        source.replace(target)
    else:
        target.unlink(missing_ok=True)
