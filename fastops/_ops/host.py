"""Host nodes: Python that runs in the middle of a program, such as LAPACK, a custom operation or a NumPy layer.

Only running some of them tells the shapes of their results. A plan is made for the shapes that were seen, and such a
node *checks* them: if they differ it raises `Unforeseen`, which undoes the run. `_run/learning.py` then finds another
plan, and runs that from the start. The call's `Log` keeps each result, so that no node's Python runs twice.

A node that is a *cut* also gives all values that later code reads, so no kernel runs twice: see files/onnx/cuts.py.
"""

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from traceback import walk_tb
from typing import Any, NamedTuple

import numpy as np

from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.value import Value
from fastops._ops.lowering import Lowering
from fastops._plan import control
from fastops._plan.buffer import Buffer
from fastops._support import symbolic
from fastops._support.arrays import BOOL, FLOAT32, FLOAT64, INT64, Shape


class Host(Op):
    """Its `infer` knows the shapes, and its `compute` makes the values in NumPy."""

    def compute(self, *arrays: Any, **attributes: Any) -> Any:
        """An array for each output, or just the one. The inputs are the program's own memory, and must not be kept."""
        raise NotImplementedError

    def lower(self, b: Lowering, node: Node, *inputs: Buffer) -> list[Buffer | None]:
        outputs = [b.temp(y.shape, y.dtype) for y in node.outputs]
        control.call_host(b, self.name, partial(self._fill, len(inputs), node.attributes), [*inputs, *outputs])
        return [*outputs]

    def _fill(self, count: int, attributes: dict[str, Any], *arrays: np.ndarray) -> None:
        results = self.compute(*arrays[:count], **attributes)
        for y, result in zip(arrays[count:], results if isinstance(results, tuple) else [results], strict=True):
            y[...] = result


class Kinds(NamedTuple):
    """All that a trace knows of a node's results, apart from their sizes."""

    form: Hashable  # how they nest
    dtypes: tuple[np.dtype, ...]
    ranks: tuple[int, ...]


class Results(NamedTuple):
    form: Hashable
    arrays: Sequence[np.ndarray]

    @property
    def kinds(self) -> Kinds:
        return Kinds(self.form, tuple([x.dtype for x in self.arrays]), tuple([x.ndim for x in self.arrays]))

    @property
    def sizes(self) -> Shape:
        return tuple([size for x in self.arrays for size in x.shape])


class Log:
    """What the host nodes of one call have done."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = arguments
        self.results: dict[int, Results] = {}  # by each node's number
        self.is_cut = False  # so later calls gain nothing from a forecast
        self.handovers: dict[int, Any] = {}  # what a NumPy layer's forward leaves for its backward, by the same
        self.accumulates = False  # the backward that is running
        self.unreached: set[object] = set()  # the Parameters that a NumPy layer has left without a gradient


LOG: ContextVar[Log] = ContextVar("the log of the call that is running")


class Unforeseen(Exception):
    """A node's results are not what the plan was made for. The log has them."""


class Callee:
    """What a `Learned` node runs. Equal ones share a plan, and traces are compared by their text."""

    name = ""  # in messages
    number = 0  # among the trace's nodes of this kind
    kinds: Kinds | None = None  # that the plan is made for; None if the trace ends here, to find them out
    is_cut = False  # only a probe runs it; in later plans it has no inputs, and gives what the log has
    repeats = False  # it is in a loop or a branch, so its logged results serve only for their shapes

    @property
    def shown(self) -> str:
        """In a pipeline."""
        return self.name

    def __call__(self, *arrays: np.ndarray) -> Results:
        raise NotImplementedError

    def replay(self, logged: Results) -> Results:
        """Stands in for a call in a run that has been undone."""
        return logged

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Value | None) -> Gradients:
        return ()

    def identity(self) -> Hashable:
        """All that its results depend on, besides the arrays."""
        return ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Callee) and (repr(self), self.identity()) == (repr(other), other.identity())

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{self.name} {self.number} {self.kinds} {self.repeats}"


def kernel_dtype(dtype: np.dtype) -> np.dtype:
    """What holds a result of this dtype."""
    return INT64 if dtype.kind in "iu" else FLOAT32 if dtype == BOOL or dtype.itemsize <= 4 else FLOAT64


class Learned(Op):
    """A host node whose results have the `shapes` that were seen before."""

    name = "numpy"

    def __call__(self, *inputs: Value, callee: Callee, shapes: tuple[Shape, ...]) -> Sequence[Value]:
        made = self.node(*inputs, callee=callee, shapes=shapes)
        return [made] if isinstance(made, Value) else made

    def infer(self, *inputs: Value, callee: Callee, shapes: tuple[Shape, ...]) -> Sequence[Value]:
        dtypes = callee.kinds.dtypes if callee.kinds else ()
        return [Value(shape, kernel_dtype(dtype)) for shape, dtype in zip(shapes, dtypes)]

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Value | None) -> Gradients:
        return node.attributes["callee"].vjp(node, wanted, *gradients)

    def lower(self, b: Lowering, node: Node, *inputs: Buffer) -> list[Buffer | None]:
        callee, outputs = node.attributes["callee"], [b.temp(y.shape, y.dtype) for y in node.outputs]
        control.call_host(b, callee.shown, partial(_run, callee, len(inputs)), [*inputs, *outputs])
        return [*outputs]

    def has_effects(self, node: Node) -> bool:
        return True  # its check is what makes the plan right


def _run(callee: Callee, count: int, *arrays: np.ndarray) -> None:
    log, outputs = LOG.get(), arrays[count:]
    earlier = log.results.get(callee.number)
    results = callee(*arrays[:count]) if earlier is None or callee.repeats else callee.replay(earlier)
    log.results.setdefault(callee.number, results)
    log.is_cut |= callee.is_cut
    if results.kinds != callee.kinds or any([x.shape != y.shape for x, y in zip(results.arrays, outputs)]):
        if earlier is None or (results.kinds, results.sizes) == (earlier.kinds, earlier.sizes):
            raise Unforeseen
        before, now = ([f"{x.dtype} {x.shape}" for x in each.arrays] for each in (earlier, results))
        raise ValueError(f"{callee.name}: in a loop it must return the same shapes each time; got {before}, then {now}")
    with np.errstate(over="ignore"):
        for y, x in zip(outputs, results.arrays):
            y[...] = x


class Backward(Op):
    """The gradients of a `Learned` node, as its callee's `backward(wanted, *arrays)` gives them.

    `like` has the shape and dtype of each. `wanted` says which of them are read; None stands for zeros.
    """

    name = "a custom operation or a NumPy layer"

    def __call__(self, *inputs: Value, callee: Callee, like: Sequence[Value]) -> Sequence[Value]:
        made = self.node(*inputs, callee=callee, like=tuple((x.shape, x.dtype) for x in like))
        return [made] if isinstance(made, Value) else made

    def infer(self, *inputs: Value, callee: Callee, like: Sequence[tuple[Shape, np.dtype]]) -> Sequence[Value]:
        return [Value(*each) for each in like]

    def lower(self, b: Lowering, node: Node, *inputs: Buffer) -> list[Buffer | None]:
        callee = node.attributes["callee"]
        outputs = [b.temp(y.shape, y.dtype) if y in b.needed else None for y in node.outputs]
        wanted = [y is not None for y in outputs]
        function = partial(_run_backward, callee, wanted, len(inputs))
        control.call_host(b, callee.shown, function, [*inputs, *filter(None, outputs)])
        return outputs


def _run_backward(callee: Any, wanted: list[bool], count: int, *arrays: np.ndarray) -> None:
    gradients = [dx for dx, want in zip(callee.backward(wanted, *arrays[:count]), wanted) if want]
    with np.errstate(over="ignore"):
        for y, dx in zip(arrays[count:], gradients, strict=True):
            y[...] = 0 if dx is None else dx


class SizeOf(Op):
    """In a file: from here on, the `size` is this int64."""

    name = "size_of"

    def infer(self, count: Value, *, size: int) -> Sequence[Value]:
        return ()

    def has_effects(self, node: Node) -> bool:
        return True

    def as_stored(self, node: Node) -> Node:
        size = node.attributes["size"]
        return node._replace(attributes=dict(a=symbolic.example(size)), outputs=(symbolic.key(size),))  # type: ignore[arg-type]


def was_raised_in_node(error: BaseException) -> bool:
    return any(frame.f_code.co_filename == __file__ for frame, _ in walk_tb(error.__traceback__))


LEARNED, BACKWARD, size_of = Learned(), Backward(), SizeOf()
