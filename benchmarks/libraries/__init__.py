"""One module a library. Each has `start(threads)`, and a function for each kind of case that it takes part in.

Such a function yields the library's modes as (name, step, results). `step()` is what is timed; `results()` runs it
from the initial state and gives arrays in fastops's shapes, which are compared before any timing. `PRECISIONS` lists,
for a kind of case, the lower precisions in which the library takes part too.
"""

from collections.abc import Callable, Iterator
from typing import Any

Modes = Iterator[tuple[str, Callable[[], Any], Callable[[], list[Any]]]]
