"""Emits loops and calls of the host; see fastops/kernels/host/control.c.

Both work through *cursors*: slots that are set while the program runs. A loop's cursors move along stacks, so its body
is lowered once, and reads and writes each iteration's rows in place.
"""

from collections.abc import Callable, Sequence
from typing import Any

from fastops._plan.buffer import CURSOR, FAULT, Buffer, Storage
from fastops._plan.builder import Builder
from fastops._plan.pipeline import Planned
from fastops._plan.program import ENDLESS, Call, HostCall
from fastops._plan.registry import Kernel, Kind
from fastops._support.arrays import FLOAT32, FLOAT64, INT64

FIELDS = {
    Kind.LOOP: ("count", "when", "length"),
    Kind.REPEAT: (),
    Kind.CURSOR: ("slot", "base", "stride", "mask"),
    Kind.HOST: ("number", "fault"),
}
POINTERS = ("when", "base", "fault")
KERNELS = {
    kind: Kernel(
        0, {name: word for word, name in enumerate(("threads", "cycles", *fields))}, frozenset(),
        tuple((name, False, (FLOAT32, FLOAT64, INT64)) for name in fields if name in POINTERS), kind,
    )
    for kind, fields in FIELDS.items()
}  # fmt: skip


def _call(b: Builder, kind: Kind, name: str = "", detail: tuple[Any, ...] = ("",), **arguments: Any) -> Call:
    """One without a name has no task, which keeps it out of what users see."""
    return Call(Planned(name, detail, int(bool(name)), b.layers), KERNELS[kind], arguments, None, 0, 0)


def _cursor(b: Builder, storage: Storage, base: Buffer, stride: int = 0, alternates: bool = False) -> Call:
    """Points a storage at `base`, and `stride` elements further in each iteration, or in every other one."""
    storage.slot = CURSOR
    b.cursors.append(storage)
    arguments: dict[str, Any] = dict(base=base, stride=stride * base.dtype.itemsize, mask=1 if alternates else -1)
    return _call(b, Kind.CURSOR, slot=len(b.cursors) - 1, **arguments)


def call_host(b: Builder, name: str, function: Callable[..., object], buffers: Sequence[Buffer]) -> None:
    """The function gets a view of each buffer, which it must not keep. If it raises, the run is undone."""
    views = [x._replace(storage=Storage(), offset=0) for x in buffers]
    b.calls += [_cursor(b, view.storage, x) for view, x in zip(views, buffers)]
    fault = Buffer(Storage(slot=FAULT), (3,), (1,), INT64)
    b.calls.append(_call(b, Kind.HOST, "numpy", ("{}", name), number=len(b.hosts), fault=fault))
    b.hosts.append(HostCall(function, views))


class Loop:
    """All that is emitted until `close` runs `count` times, or without end, while the int64 `when` is not 0."""

    def __init__(self, b: Builder, count: int | None, when: Buffer | None, reverse: bool = False) -> None:
        self._b, self._count, self._reverse = b, 1 if count is None else count, reverse
        detail = ("while it goes on",) if count is None else ("{} if taken" if when else "{}", count)
        self._head = _call(b, Kind.LOOP, "loop", detail, count=ENDLESS if count is None else count, when=when)
        self._first, self._cursors = len(b.calls), list[Call]()

    def row(self, stack: Buffer, alternates: bool = False, storage: Storage | None = None) -> Buffer:
        """The iteration's row of a stack, from the last if the loop is reversed. Or the first two rows in turn.

        A `storage` that the body has filled, dense and in the order of the rows, moves there.
        """
        storage, step = storage or Storage(), stack.strides[0]
        if self._reverse and not alternates:
            stack, step = stack._replace(offset=stack.offset + (self._count - 1) * step), -step
        self._cursors.append(_cursor(self._b, storage, stack, step, alternates))
        return Buffer(storage, stack.shape[1:], stack.strides[1:], stack.dtype)

    def close(self) -> None:
        b = self._b
        body = b.calls[self._first :]
        for call in body:
            call.primitive = call.primitive._replace(flops=call.primitive.flops * self._count)
        self._head.arguments["length"] = 1 + len(self._cursors) + len(body)
        b.calls[self._first :] = [self._head, *self._cursors, *body, _call(b, Kind.REPEAT)]
