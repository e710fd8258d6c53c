"""While users' code is traced, layers report the attributes that it reads.

So assigning one of those ends the plan, assigning any other costs nothing, and a buffer is read as a traced value.
The hook is in place only during such a trace, since it would slow every look-up of an attribute.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from fastops._ops.elementwise import cast
from fastops._run.model_trace import ModelTrace
from fastops._support.arrays import BOOL, INT64
from fastops._trace.trace import ACTIVE
from fastops._trace.traced import Traced
from fastops.layers.tree import Tree

_watchers: set[object] = set()  # the blocks that are open, in any thread
_lock = Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _report(layer: Any, name: str) -> Any:
    trace = ACTIVE.get()
    if not isinstance(trace, ModelTrace) or not trace.in_users_code or name.startswith("__"):
        return object.__getattribute__(layer, name)
    attributes = vars(layer)
    if "_version" in attributes:  # else it is being constructed
        attributes.setdefault("_traced_reads", set()).add(name)
        trace.in_users_code = False
        try:
            trace.watch(layer)
        finally:
            trace.in_users_code = True
    if name not in attributes.get("_buffers", ()):
        return object.__getattribute__(layer, name)
    array = attributes[name]
    trace.editable.add(value := trace.buffer(array))
    return Traced(cast(value, {"f": trace.dtype, "b": BOOL}.get(array.dtype.kind, INT64)), owner="a buffer")


@contextmanager
def reporting_reads() -> Iterator[None]:
    block = object()
    try:
        with _lock:
            _watchers.add(block)
            if "__getattribute__" not in vars(Tree):
                type.__setattr__(Tree, "__getattribute__", _report)
        yield
    finally:
        with _lock:
            _watchers.discard(block)
            if not _watchers and "__getattribute__" in vars(Tree):
                type.__delattr__(Tree, "__getattribute__")
