"""While users' code is traced, layers report the attributes that it reads.

So assigning one of those ends the plan, assigning any other costs nothing, and a buffer is read as a traced value.
The hook is in place only during such a trace, since it would slow every look-up of an attribute.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any
from weakref import WeakSet

from fastops._core import native
from fastops._ops.elementwise import cast
from fastops._run.calls import tracing
from fastops._support import system
from fastops._support.arrays import BOOL, FLOAT32, FLOAT64, INT64
from fastops._trace.traced import Traced
from fastops._trace.tracer import ACTIVE, Tracer
from fastops.layers.base import Layer


class _Block:
    """An open `reporting_reads`. One whose end Ctrl-C has skipped is forgotten with its frame."""


_watchers: WeakSet[_Block] = WeakSet()  # of all threads
_lock = Lock()
system.hold_across_fork(_lock)


def _report(tracer: Tracer, layer: Any, name: str) -> Any:
    if name.startswith("__"):
        return object.__getattribute__(layer, name)
    attributes = vars(layer)
    if "_version" in attributes:  # else it is being constructed
        attributes.setdefault("_traced_reads", set()).add(name)
        if id(layer) not in (calls := tracing()).paths:
            tracer.in_users_code = False
            try:
                tracer.recorder.unwatched(layer._add_guards, calls)
            finally:
                tracer.in_users_code = True
    if name not in attributes.get("_buffers", ()):
        return object.__getattribute__(layer, name)
    array = attributes[name]
    tracer.editable.add(value := tracer.buffer(array))
    dtype = {"f": tracer.dtype, "b": BOOL}.get(array.dtype.kind, INT64)
    x, first = tracer.writable.get(id(array), (None, None))
    if x is not None and (x.value is not first or x.dtype == dtype):
        return x  # one object, so that a write shows under every name
    if name in attributes.get("_built_in_state", ()) or array.dtype not in (FLOAT32, FLOAT64, INT64):
        return Traced(cast(value, dtype), owner="a buffer that is a built-in layer's, or not float32, float64 or int64")
    x = Traced(cast(value, dtype), owner="a buffer")
    if not tracer.bodies:
        tracer.writable.setdefault(id(array), (x, x.value))
    return x


_hook = native.attribute_hook(ACTIVE, _report)


@contextmanager
def reporting_reads() -> Iterator[None]:
    block = _Block()
    try:
        with _lock:
            _watchers.add(block)
            if "__getattribute__" not in vars(Layer):
                type.__setattr__(Layer, "__getattribute__", _hook)
        yield
    finally:
        with _lock:
            _watchers.discard(block)
            if not _watchers and "__getattribute__" in vars(Layer):
                type.__delattr__(Layer, "__getattribute__")
