"""Adds the host nodes whose shapes must be learned; see _ops/host.py."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import host
from fastops._ops.host import Callee, Results
from fastops._support import checks
from fastops._support.arrays import BOOL, INT64
from fastops._support.symbolic import Size
from fastops._trace import structure, traced
from fastops._trace.traced import Operand, Traced, active

LARGEST_LEARNED = 2**31 - 1  # from here on a number mostly stands for "to the end"


class EndOfTrace(BaseException):
    """The trace has come to a node whose shapes nobody knows yet. Users' `except Exception` lets it pass."""


def learn(callee: Callee, inputs: Sequence[Value]) -> list[Traced]:
    """The node's results. A trace that is told nothing of them ends here."""
    tracer = active()
    if cut := tracer.next_cut:
        tracer.next_cut = None
        return cut(callee, inputs)
    callee.number, callee.repeats = tracer.learned_count, tracer.bodies > 0
    tracer.learned_count += 1
    if callee.number >= len(tracer.foreseen):
        host.LEARNED(*inputs, callee=callee, shapes=())
        raise EndOfTrace
    callee.kinds, shapes = tracer.foreseen[callee.number]
    made = host.LEARNED(*inputs, callee=callee, shapes=shapes)
    return [Traced(ew.cast(y, BOOL) if dtype == BOOL else y) for y, dtype in zip(made, callee.kinds.dtypes)]


class _Count(Callee):
    name = "a size"

    def __call__(self, *arrays: np.ndarray) -> Results:
        return Results(None, [np.empty((max(arrays[0].item(), 0), 0), INT64)])


def size_of(count: Value, example: int) -> int:
    """An int64 of shape () as a size. An export, which runs nothing, takes it to be the `example`."""
    tracer = active()
    if tracer.bodies:
        raise TypeError(
            "its shape would depend on values, which it cannot inside F.scan or F.cond. Keep the shape, with np.where"
        )
    if tracer.graph.for_file:
        host.size_of(count, size=(size := tracer.graph.new_size(example)))
        return size
    return learn(_Count(), [count])[0].shape[0]


class _Numbers(Callee):
    """Whole numbers become sizes, which a plan may take as symbolic. Their signs, and all others, are its form."""

    name = "a shape"

    def __call__(self, *arrays: np.ndarray) -> Results:
        numbers = arrays[0].reshape(-1).tolist()
        are_sizes = [abs(x) < LARGEST_LEARNED and x % 1 == 0 for x in numbers]
        form = tuple([(x < 0) if is_size else repr(x) for x, is_size in zip(numbers, are_sizes)])
        return Results(form, [np.empty((int(abs(x)), 0), INT64) for x in compress(numbers, are_sizes)])


class _Flag(Callee):
    name = "a condition"

    def __call__(self, *arrays: np.ndarray) -> Results:
        return Results(bool(arrays[0].item()), [])


def flag_of(x: Traced) -> bool:
    """The truth of a single number. Each outcome has plans of its own."""
    learn(callee := _Flag(), [x.value])
    return bool(callee.kinds and callee.kinds.form)


def numbers_of(x: Traced) -> list[Any]:
    """Its elements, in C's order."""
    sizes, kind = iter(learn(callee := _Numbers(), [x.value])), float if x.dtype.kind == "f" else int
    assert callee.kinds and isinstance(form := callee.kinds.form, tuple)
    return [kind(each) if isinstance(each, str) else next(sizes).shape[0] * kind(1 - 2 * each) for each in form]


class UsersCall(Callee):
    """Users' Python, with arrays in the place of the traced values and arrays among its arguments."""

    def __init__(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.name, leaves = name, list[Any]()
        plain = structure.map_leaves((tuple(args), kwargs), lambda x: type(x) is Size, _number)
        self.form = structure.flatten(plain, leaves, lambda x: isinstance(x, (Operand, np.ndarray)))
        self.operands = [traced.lift(x) for x in leaves]  # until `add_node`
        self.dtypes = tuple([x.dtype for x in self.operands])

    def add_node(self, *others: Value) -> list[Traced]:
        inputs, self.operands = [x.value for x in self.operands], []
        return learn(self, [*inputs, *others])

    def nested(self, leaves: Sequence[Any]) -> Any:
        """These in the form of its result."""
        assert self.kinds is not None and isinstance(self.kinds.form, structure.Structure)
        return structure.build(self.kinds.form, iter(leaves))

    def own_copies(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Of its inputs, in their logical dtypes."""
        return [x.astype(dtype) for x, dtype in zip(arrays, self.dtypes)]

    def results_of(self, result: Any, is_array: Callable[[Any], bool]) -> Results:
        leaves: list[Any] = []
        form = structure.flatten(result, leaves, is_array)
        with checks.blaming(self.name):
            return Results(form, [checks.real_array("the result of forward", x) for x in leaves])

    def checked_gradient(self, dx: Any, shape: tuple[int, ...], like: str) -> np.ndarray:
        with checks.blaming(self.name):
            array = checks.real_array("the result of backward", dx)
            checks.same_shape("the result of backward", array.shape, shape, like)
        return array

    def identity(self) -> Hashable:
        return self.dtypes

    def __repr__(self) -> str:
        return f"{super().__repr__()} {self.form}"


def _number(size: Size) -> Any:
    return size.symbols.fix(size)
