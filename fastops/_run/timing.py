"""Tells profiles how long tracing and planning take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

observers: set[Callable[[str, float], None]] = set()  # each takes "tracing" or "planning", and the seconds


@contextmanager
def timed(activity: str) -> Iterator[None]:
    if not observers:  # a traced function that reads a clock is not cached
        yield
        return
    start = perf_counter()
    yield
    for report in observers.copy():
        report(activity, perf_counter() - start)
