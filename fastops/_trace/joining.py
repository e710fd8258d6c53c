"""NumPy's further functions of shapes in a trace, as formulas of the basic ones."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from fastops._ops import indexing, sums
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64
from fastops._trace import creating, hosts, rearranging, selecting
from fastops._trace.traced import FUNCTIONS, Array, Traced, floats, implements, lift, operand, unread

FUNCTIONS[np.empty_like] = rearranging.zeros_like
FUNCTIONS.update({np.fliplr: partial(rearranging.flip, axis=1), np.flipud: partial(rearranging.flip, axis=0)})
implements("np.matrix_transpose", "np.linalg.matrix_transpose")(lambda x: rearranging.swapaxes(x, -1, -2))


def along(x: Any, axis: int, item: Any) -> Any:
    """x, indexed along one axis."""
    return x[(*[slice(None)] * axis, item)]


def _at_least(rank: int, *arrays: Any) -> Any:
    shaped = []
    for x in map(unread, arrays):
        shape = (*x.shape, 1) if rank == 3 and 0 < x.ndim < 3 else x.shape
        shaped.append(x.reshape((1,) * (rank - len(shape)) + shape))
    return shaped[0] if len(shaped) == 1 else tuple(shaped)


FUNCTIONS.update({getattr(np, f"atleast_{rank}d"): partial(_at_least, rank) for rank in (1, 2, 3)})
FUNCTIONS[np.vstack] = lambda tup: rearranging.concatenate([_at_least(2, x) for x in tup], 0)
FUNCTIONS[np.dstack] = lambda tup: rearranging.concatenate([_at_least(3, x) for x in tup], 2)
FUNCTIONS[np.append] = lambda arr, values, axis=None: rearranging.concatenate([arr, values], axis)
FUNCTIONS[np.vsplit] = partial(rearranging.split, axis=0)
FUNCTIONS[np.hsplit] = lambda x, indices_or_sections: rearranging.split(x, indices_or_sections, min(x.ndim - 1, 1))


@implements(np.hstack)
def hstack(tup: Any) -> Array:
    parts = [_at_least(1, x) for x in tup]
    return rearranging.concatenate(parts, min(parts[0].ndim - 1, 1))


@implements(np.column_stack)
def column_stack(tup: Any) -> Array:
    return rearranging.concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(lift, tup)], 1)


@implements(np.array_split)
def array_split(x: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    cuts = indices_or_sections
    if not isinstance(cuts, (Sequence, np.ndarray)):
        each, longer = divmod(x.shape[checks.axis(axis, x.shape)], count := checks.count("the number of parts", cuts))
        cuts = [each * part + symbolic.minimum(longer, part) for part in range(1, count)]
    return rearranging.split(x, cuts, axis)


@implements("np.unstack")
def unstack(x: Any, *, axis: Any = 0) -> tuple[Array, ...]:
    return tuple(rearranging.moveaxis(x, axis, 0))


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    shape = sums.broadcast_shapes(*(unread(x).shape for x in arrays))
    return tuple(rearranging.broadcast_to(x, shape) for x in arrays)


@implements(np.meshgrid)
def meshgrid(*vectors: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    axes = list(range(len(vectors)))
    if checks.choice("indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[1::-1]
    grids = [
        lift(x).reshape([-1 if each == axis else 1 for each in range(len(axes))]) for x, axis in zip(vectors, axes)
    ]
    return tuple(x.copy() for x in (grids if sparse else broadcast_arrays(*grids)))


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    (start, stop), num = map(Traced, floats([start, stop])), checks.size("num", num)
    step = (stop - start) / symbolic.maximum(num - bool(endpoint), 1)
    places = creating.arange(num).reshape(-1, *[1] * step.ndim)
    y = places * step + start
    y = np.moveaxis(np.where((places == num - 1) & (places > 0), stop, y) if endpoint else y, 0, axis)
    y = y if dtype is None else (np.floor(y) if np.dtype(dtype).kind == "i" else y).astype(dtype)
    return (y, step) if retstep else y


@implements(np.tile)
def tile(x: Any, reps: Any) -> Array:
    x, reps = lift(x), rearranging.as_shape(reps)
    rank = max(x.ndim, len(reps))
    pairs = list(zip((1,) * (rank - len(reps)) + reps, (1,) * (rank - x.ndim) + x.shape))
    spread = np.broadcast_to(x.reshape([n for _, size in pairs for n in (1, size)]), sum(pairs, ()))
    return spread.reshape([count * size for count, size in pairs]).copy()


@implements(np.repeat)
def repeat(x: Any, repeats: Any, axis: Any = None) -> Array:
    x, axis = (lift(x).ravel(), 0) if axis is None else (lift(x), checks.axis(axis, x.shape))
    (before, size, after), counts = (x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]), operand(repeats, "repeats")
    if counts.dtype.kind == "f" or counts.ndim > 1:
        raise TypeError(f"repeats must be an integer or a vector of them, got {counts.dtype} of shape {counts.shape}")
    if not isinstance(counts, Traced) and counts.size == 1:
        count = checks.size("repeats", counts.item())
        spread = np.broadcast_to(x.reshape(*before, size, 1, *after), (*before, size, count, *after))
        return spread.reshape(*before, size * count, *after).copy()
    if not isinstance(counts, Traced):
        return np.take(x, np.repeat(np.arange(size), counts), axis)
    ends = np.cumsum(np.broadcast_to(not_negative(counts, "repeats"), (size,)))
    total = hosts.size_of(ends[-1:].sum().value, symbolic.example(size))
    begun = creating.zeros(total + 1, INT64)  # at each place, the elements that have ended there
    np.add.at(begun, ends, 1)
    return np.take(x, np.cumsum(begun[:-1]), axis)


def not_negative(x: Array, name: str) -> Array:
    """The integers, of which a negative one stops the run."""
    x = x.astype(INT64)
    return Traced(
        indexing.check_indices(x.value, None, indexing.NO_LIMIT, name, "it must hold no negative number, got {index}")
    )


@implements(np.roll)
def roll(x: Any, shift: Any, axis: Any = None) -> Array:
    x = lift(x)
    if axis is None:
        return roll(x.ravel(), shift, 0).reshape(x.shape)
    shifts, axes = ([*each] if np.iterable(each) else [each] for each in (shift, axis))
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"shift and axis must have one length, got {shift} and {axis}")
    for place in range(max(len(shifts), len(axes))):
        axis, step = checks.axis(axes[place % len(axes)], x.shape), shifts[place % len(shifts)]
        size = symbolic.maximum(x.shape[axis], 1)
        if isinstance(step, Traced):
            x = np.take(x, (creating.arange(x.shape[axis]) - step) % size, axis)
        else:
            x = np.concatenate(rearranging.split(x, [-checks.size("shift", step, -(2**63)) % size], axis)[::-1], axis)
    return x.copy()


@implements(np.diagonal)
def diagonal(x: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    matrices = rearranging.moveaxis(x, (axis1, axis2), (-2, -1))
    (rows, columns), offset = matrices.shape[-2:], checks.integer("offset", offset)
    count = symbolic.maximum(symbolic.minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    places: Array = creating.arange(count)
    y = selecting.gather(
        lift(matrices).value, x.ndim - 2, [(places + max(start, 0)).value for start in (-offset, offset)]
    )
    return unread(x).view(y)


@implements(np.trace)
def trace(x: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Array:
    return diagonal(x, offset, axis1, axis2).sum(-1, dtype)


implements("np.linalg.diagonal")(lambda x, *, offset=0: diagonal(x, offset, -2, -1))
implements("np.linalg.trace")(lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.diag)
def diag(x: Any, k: Any = 0) -> Array:
    if x.ndim not in (1, 2):
        raise ValueError(f"it takes a vector or a matrix, got shape {x.shape}")
    if x.ndim == 2:
        return diagonal(x, k)
    y, places = np.zeros_like(x, shape=(x.size + abs(k),) * 2), creating.arange(x.size)
    y[places + max(-k, 0), places + max(k, 0)] = x
    return y


def _triangle(keeps: Callable[..., Any], x: Any, k: Any = 0) -> Array:
    x = lift(x)
    return np.where(keeps(creating.offsets(*(x.shape * 2)[-2:]), k), x, np.zeros((), x.dtype))


FUNCTIONS.update({np.tril: partial(_triangle, np.less_equal), np.triu: partial(_triangle, np.greater_equal)})


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Array:
    y, widths = lift(x), rearranging.as_shape(window_shape)
    axes = range(x.ndim) if axis is None else [checks.axis(a, x.shape) for a in (axis if np.iterable(axis) else [axis])]
    if len(axes) != len(widths):
        raise ValueError(f"window_shape must have a size for each of {len(axes)} axes, got {window_shape}")
    for each, width in zip(axes, widths):
        if not symbolic.holds(width <= y.shape[each]):
            raise ValueError(f"a window of {width} does not fit axis {each} of shape {y.shape}")
        places = creating.arange(y.shape[each] - width + 1)[:, None] + creating.arange(width)
        y = np.moveaxis(Traced(selecting.gather(y.value, each, [places.value])), each + 1, -1)
    return unread(x).view(y.value)


@implements(np.kron)
def kron(a: Any, b: Any) -> Array:
    rank = max((a := lift(a)).ndim, (b := lift(b)).ndim)
    pairs = list(zip(*((1,) * (rank - x.ndim) + x.shape for x in (a, b))))
    y = a.reshape([n for size, _ in pairs for n in (size, 1)]) * b.reshape([n for _, size in pairs for n in (1, size)])
    return y.reshape([first * second for first, second in pairs])


# Writes.


@implements(np.put_along_axis)
def put_along_axis(x: Any, indices: Any, values: Any, axis: Any) -> None:
    places: list[Any] = [*map(Traced, selecting.grid(_traced_target(x).shape))]
    places[checks.axis(axis, x.shape)] = indices
    x[tuple(places)] = values


@implements(np.fill_diagonal)
def fill_diagonal(x: Any, val: Any) -> None:
    _traced_target(x)[(creating.arange(reduce(symbolic.minimum, x.shape)),) * x.ndim] = val


@implements(np.copyto)
def copyto(x: Any, src: Any, *, where: Any = True) -> None:
    _traced_target(x)[...] = src if where is True else np.where(lift(where), src, x)


def _traced_target(x: Any) -> Array:
    if not isinstance(x, Traced):
        raise TypeError("it can only write to a traced value, such as np.zeros(shape, like=x)")
    return x


@implements(np.rot90)
def rot90(x: Any, k: int = 1, axes: Any = (0, 1)) -> Array:
    first, second = checks.axes(axes, x.shape)
    for _ in range(checks.integer("k", k) % 4):
        x = np.flip(x, second).swapaxes(first, second)
    return x


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Array:
    if x.ndim != 1:
        raise ValueError(f"it takes a vector, got shape {x.shape}")
    is_first = np.arange(x.shape[0] if N is None else checks.size("N", N), like=lift(x)) == 0
    powers = np.cumprod(np.where(is_first, 1, x[:, None]), 1)
    return powers if increasing else powers[:, ::-1]
