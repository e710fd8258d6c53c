"""A network repeats its layers, so what has been emitted for one set of buffers is copied for others like them."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar, cast

from fastops._plan.buffer import Buffer, Storage
from fastops._plan.builder import Builder
from fastops._plan.program import Call
from fastops._support import symbolic

Emitter = TypeVar("Emitter", bound=Callable[..., None])


def repeatable(emit: Emitter) -> Emitter:
    """For a function of a Builder whose primitives follow from its arguments' layouts, and never from their contents.

    Its temporaries must be its own: it hands none out, and keeps none.
    """

    @wraps(emit)
    def call(b: Builder, *args: Any, **kwargs: Any) -> None:
        storages: dict[Storage, int] = {}
        name = emit, symbolic.key(b.runs_if), _layout((args, kwargs) if kwargs else args, storages, b.symbols is None)
        if (known := b.repeats.get(name)) is None:
            first = len(b.calls)
            emit(b, *args, **kwargs)
            b.repeats[name] = list(storages), b.calls[first:]
        else:
            twins = _Twins(zip(known[0], storages))
            b.calls += [_copy(each, twins, b.layers) for each in known[1]]

    return cast(Emitter, call)


def _layout(thing: Any, storages: dict[Storage, int], is_plain: bool) -> Hashable:
    """It as a key, in which each storage has become its number."""
    if type(thing) is Buffer:
        return storages.setdefault(thing.storage, len(storages)), thing[1:] if is_plain else symbolic.key(thing[1:])
    if isinstance(thing, (tuple, list)):
        return tuple([each if type(each) is int else _layout(each, storages, is_plain) for each in thing])
    if type(thing) is dict:
        return tuple(thing), _layout(tuple(thing.values()), storages, is_plain)
    return symbolic.key(thing)


class _Twins(dict[Storage, Storage]):
    def __missing__(self, storage: Storage) -> Storage:
        """A temporary is made again, and a table is shared."""
        return self.setdefault(storage, Storage(storage.nbytes) if storage.slot is None else storage)


def _copy(call: Call, twins: _Twins, layers: tuple[str, ...]) -> Call:
    arguments = call.arguments.copy()
    for name, _, _ in call.kernel.pointers:
        if (x := arguments.get(name)) is not None:
            arguments[name] = Buffer(twins[x.storage], *x[1:])
    primitive, scratch = call.primitive._replace(layers=layers), call.scratch and twins[call.scratch]
    return Call(primitive, call.kernel, arguments, scratch, call.scratch_stride, call.cycles)
