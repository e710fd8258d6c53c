"""Collects ONNX nodes, with the constants and the arithmetic of symbolic sizes that they read."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastops._support import symbolic
from fastops._support.arrays import FLOAT32, FLOAT64, INT64
from fastops.files.free_sizes import parts
from fastops.files.listing import unique

ARITHMETIC = {"+": "Add", "*": "Mul", "/": "Div", "**": "Pow", "least": "Min", "most": "Max"}


class OnnxNode(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]  # a dtype stands for ONNX's number of it, and an array for a tensor
    label: str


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
        self.nodes[outputs[0]] = OnnxNode(operator, names, outputs, attributes, self.label)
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

    def condition(self, x: str) -> str:
        """Our conditions are floats."""
        cast = self.made_by(x, "Cast")
        return cast.inputs[0] if cast and cast.inputs[0] in self._known else self.Cast(x, to=np.dtype(bool))

    def as_float(self, condition: str, dtype: np.dtype) -> str:
        self._known[condition] = condition  # as a bool
        return self.Cast(condition, to=dtype)
