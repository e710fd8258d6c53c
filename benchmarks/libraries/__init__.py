"""One module a library. Each has `start(threads)`, and a function for each kind of case that it takes part in.

Such a function yields the library's modes as (name, step, results). `step()` is what is timed; `results()` runs it
from the initial state and gives arrays in fastops's shapes, which are compared before any timing. `PRECISIONS` lists,
for a kind of case, the lower precisions in which the library takes part too.
"""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

Modes = Iterator[tuple[str, Callable[[], Any], Callable[[], list[Any]]]]


def in_turn(function: Callable[[Any], Any], inputs: list[Any]) -> Callable[[], Any]:
    """A step that takes the next of the inputs each time."""
    return map(function, cycle(inputs)).__next__
