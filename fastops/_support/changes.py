"""State changes whole or not at all: whatever can fail comes first and yields changes, which `commit` then makes."""

from collections.abc import Callable

Change = Callable[[], object]  # it has been checked, has its memory, and does no harm if it is made twice


def commit(*changes: Change) -> None:
    """Makes all the changes. Ctrl-C in their midst is raised after the last one; a second Ctrl-C is not held back."""
    made = 0
    try:
        for change in changes:
            change()
            made += 1
    except BaseException:
        for change in changes[made:]:
            change()
        raise
