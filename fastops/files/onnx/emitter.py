"""Collects ONNX nodes, with the constants and the arithmetic of symbolic sizes that they read."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastops._support import symbolic
from fastops._support.arrays import BOOL, FLOAT32, FLOAT64, INT64
from fastops.files.free_sizes import parts
from fastops.files.listing import unique

ARITHMETIC = {"+": "Add", "*": "Mul", "/": "Div", "**": "Pow", "least": "Min", "most": "Max"}


class OnnxNode(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]  # a dtype stands for ONNX's number of it, and an array for a tensor
    label: str


class Subgraph(NamedTuple):
    nodes: list[OnnxNode]
    inputs: list[tuple[str, np.dtype]]
    outputs: list[tuple[str, np.dtype]]


def reads(node: OnnxNode) -> list[str]:
    """Its inputs, and all that its body reads."""
    body = node.attributes.get("body")
    return [*node.inputs, *(name for each in (body.nodes if body else ()) for name in reads(each))]


class Emitter:
    """`o.Add(a, 1)` adds a node, and gives the name of its output.

    An input is a name, None, an array, a number or symbolic size in `dtype`, or a tuple of sizes for a vector of int64.
    """

    def __init__(self, inputs: list[str], taken: set[str]) -> None:
        self.inputs, self.taken = inputs, taken
        self.nodes: dict[str, OnnxNode] = {}  # by their first outputs
        self.dtype, self.label = FLOAT32, ""  # of the step that is being translated
        self.shapes: dict[str, tuple[Any, ...]] = {}  # of the names that stand for values of our graph
        self._known: dict[Hashable, str] = {}

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return partial(self.first, operator)

    def first(self, operator: str, /, *inputs: Any, **attributes: Any) -> str:
        return self.add(operator, 1, *inputs, **attributes)[0]

    def add(self, operator: str, count: int, /, *inputs: Any, **attributes: Any) -> list[str]:
        names = [self.name_of(x) for x in inputs]
        outputs = [unique(f"{operator}_{len(self.nodes)}", self.taken) for _ in range(count)]
        self.nodes[outputs[0]] = OnnxNode(operator, names, [*outputs], attributes, self.label)
        return outputs

    def made_by(self, name: str, operator: str) -> OnnxNode | None:
        node = self.nodes.get(name)
        return node if node and node.operator == operator else None

    def name_of(self, x: Any) -> str:
        if x is None or isinstance(x, str):
            return x or ""
        if isinstance(x, np.ndarray):
            return self.Constant(value=x)
        return self.vector(x) if isinstance(x, tuple) else self.number(x, self.dtype)

    def _once(self, key: Hashable, make: Callable[[], str]) -> str:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def vector(self, sizes: tuple[Any, ...]) -> str:
        def make() -> str:
            if not symbolic.is_symbolic(*sizes):
                return self.Constant(value=np.array(sizes, INT64))
            if len(sizes) == 1:
                return self.Unsqueeze(self.number(sizes[0], INT64), (0,))
            return self.Concat(*((size,) for size in sizes), axis=0)

        return self._once(("vector", symbolic.key(sizes)), make)

    def number(self, x: Any, dtype: np.dtype) -> str:
        def make() -> str:
            if not isinstance(x, symbolic.Size):
                with np.errstate(over="ignore"):
                    return self.Constant(value=np.array(x, dtype))
            own = INT64 if symbolic.is_whole(x) else FLOAT64
            return self._size(own, *parts(x)) if dtype == own else self.Cast(self.number(x, own), to=dtype)

        return self._once((symbolic.key(x), dtype), make)

    def _size(self, dtype: np.dtype, symbol: str, a: Any, b: Any) -> str:
        if symbol == "axis":
            return self.Gather(self.Shape(self.inputs[a]), np.array(b, INT64))
        if symbol == "floor":
            return self.Cast(self.Floor(self.number(a, FLOAT64)), to=INT64)
        first, second = self.number(a, dtype), self.number(b, dtype)
        if symbol != "//":
            return self.first(ARITHMETIC[symbol], first, second)
        whole = first if symbolic.is_natural(a) and symbolic.is_natural(b) else self.Sub(first, self.Mod(first, second))
        return self.Div(whole, second)  # which rounds towards zero

    def learn(self, key: Hashable, count: str) -> None:
        """The size with this key is that int64."""
        self._known[key, INT64] = count

    def condition(self, x: str) -> str:
        """Our conditions are floats."""
        cast = self.made_by(x, "Cast")
        return cast.inputs[0] if cast and cast.inputs[0] in self._known else self.Cast(x, to=np.dtype(bool))

    def as_float(self, condition: str, dtype: np.dtype) -> str:
        self._known[condition] = condition  # as a bool
        return self.Cast(condition, to=dtype)


class Loop:
    """What is emitted until `close` is the body of ONNX's Loop. Without a length, its first carry is its condition."""

    def __init__(
        self, o: Emitter, when: str | None, firsts: list[str], dtypes: list[np.dtype], length: Any, reverse: bool
    ) -> None:
        self._o, self._dtypes, self._length, self._reverse = o, dtypes, length, reverse
        taken = o.Cast(o.Reshape(when, (), allowzero=1), to=BOOL) if when else o.Constant(value=np.array(True))
        self._inputs = [None if length is None else o.number(length, INT64), taken, *firsts]
        self._outside = len(o.nodes), dict(o._known)
        self._turn, self._goes_on, *self.carries = (unique("loop", o.taken) for _ in self._inputs)

    def row(self, stack: str, axis: int = 0) -> str:
        o = self._o
        return o.Gather(stack, o.Sub(o.number(-1, INT64), self._turn) if self._reverse else self._turn, axis=axis)

    def close(self, carries: list[str], rows: list[tuple[str, tuple[Any, ...], np.dtype]]) -> list[str]:
        """Takes each row with its shape and dtype. Gives the last carries, and then the stacks."""
        o, (first, known) = self._o, self._outside
        goes_on = self._goes_on if self._length is not None else o.Cast(o.Reshape(carries[0], (), allowzero=1), to=BOOL)
        results = [(goes_on, BOOL), *zip(carries, self._dtypes), *((name, dtype) for name, _, dtype in rows)]
        outputs = [(o.Identity(name), dtype) for name, dtype in results]
        body, o._known = [o.nodes.pop(name) for name in list(o.nodes)[first:]], known
        inputs = [(self._turn, INT64), (self._goes_on, BOOL), *zip(self.carries, self._dtypes)]
        made = o.add("Loop", len(outputs) - 1, *self._inputs, body=Subgraph(body, inputs, outputs))
        for place, (_, shape, _) in enumerate(rows, len(carries)):
            stack = o.Reshape(made[place], (self._length, *shape), allowzero=1)  # an empty one has no shape of its own
            made[place] = o.Slice(stack, (-1,), (-(2**63),), (0,), (-1,)) if self._reverse else stack
        return made
