"""Replaces several files of a folder as one, so that after a kill any reader finds all the old ones or all the new.

Each name first becomes a link into `current`, which is a link to a folder with the old files. One rename points that
at the new ones. They then take the links' places, which changes no contents.

Without links, the old files move `aside`, the new ones become `chosen`, and then they move in. The `key`, which every
reader needs, leaves first and comes last. So a reader finds no mixture, and one that finds no key can `recover`.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fastops._support import system

PREFIX = ".fastops-switch-"


@contextmanager
def replacing(folder: Path, old_names: Collection[str], key: str) -> Iterator[Path]:
    """Gives an empty folder to write to. Its files then replace those with the old names, or their links."""
    folder.mkdir(parents=True, exist_ok=True)
    with system.alone_in(folder):
        _settle_all(folder, key)
        (work := folder / f"{PREFIX}{os.urandom(8).hex()}").mkdir()
        try:
            (work / "new").mkdir()
            yield work / "new"
            names = sorted({*old_names, *_names_in(work / "new")})
            if system.RENAMES_LINKS and _link_old_files(folder, work, names):
                _switch_by_links(folder, work, names)
            else:
                _switch_by_moves(folder, work, sorted(names, key=lambda name: name != key))
        finally:
            _settle(folder, work, key)


def recover(folder: Path, key: str) -> None:
    """Waits for a replacement that is under way, and finishes or undoes one that a kill has cut short."""
    if not (folder / key).exists() and any(folder.glob(f"{PREFIX}*")):
        with system.alone_in(folder):
            _settle_all(folder, key)


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]


def _link_old_files(folder: Path, work: Path, names: list[str]) -> bool:
    """Returns whether the file system has links."""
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
    except OSError:
        return False
    return True


def _switch_by_links(folder: Path, work: Path, names: list[str]) -> None:
    for name in names:
        _relink(folder / name, os.path.relpath(work / "current" / name, (folder / name).parent), work)
    _relink(work / "current", "new", work)


def _switch_by_moves(folder: Path, work: Path, names: list[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            _rename(folder / name, work / "aside" / name)
    _rename(work / "new", work / "chosen")


def _settle_all(folder: Path, key: str) -> None:
    for work in list(folder.glob(f"{PREFIX}*")):
        _settle(folder, work, key)


def _settle(folder: Path, work: Path, key: str) -> None:
    """Puts the current files in their places, or in those of the links to them."""
    names = {name for part in ("old", "new", "aside") for name in _names_in(work / part)}
    for name in names:
        if (path := folder / name).is_symlink() and work.name in path.readlink().parts:
            source = work / "current" / name
            if not source.exists():
                path.unlink()
            elif source.is_symlink():  # an old link, after an error
                _relink(path, os.path.relpath(source.resolve(), path.parent.resolve()), work)
            else:
                _rename(source, path)
    waiting = work / "chosen" if (work / "chosen").exists() else work / "aside"
    for name in sorted(_names_in(waiting), key=lambda name: name == key):
        _rename(waiting / name, folder / name)
    for name in _names_in(work):
        system.allow_deleting(work / name)
    with suppress(FileNotFoundError):  # before `chosen`, or a kill in between would bring the old files back
        shutil.rmtree(work / "aside")
    shutil.rmtree(work)
    for parent in {(folder / name).parent for name in names} - {folder}:
        with suppress(OSError):  # unless it still has files
            parent.rmdir()


def _relink(path: Path, target: str, work: Path) -> None:
    (work / "link").unlink(missing_ok=True)
    (work / "link").symlink_to(target)
    _rename(work / "link", path)


def _rename(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    system.once_free(partial(os.replace, source, target))
