"""The Module that an ONNX file becomes."""

from collections.abc import Collection, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from fastops._graph.graph import current
from fastops._graph.schema import MOST_AXES
from fastops._support import symbolic
from fastops._trace.traced import Traced
from fastops.files.listing import Listing, Name, Port, Step, Tensor
from fastops.files.loaded import LoadedModel
from fastops.files.onnx import (
    arithmetic,
    attention,
    norms,
    patterns,
    rearranging,
    recurrent,
    resizing,
    symbolic_shapes,
    windows,
)
from fastops.files.onnx.table import RULES, lifted

__all__ = ["OnnxModel", "arithmetic", "norms", "rearranging", "recurrent", "resizing", "windows"]  # those fill in RULES

OF_SHAPES = ("Shape", "Size")  # they read no values
GROWING = ("Pad", "Range", "Tile")  # their known inputs count the elements that they add
LARGEST_TRIED = 1 << 22  # elements of an array of constants, when a file is checked as it loads
# The operators in which a spelled-out operation can end, and what recognises it.
END_PATTERNS = {**dict.fromkeys(["Add", "Div", "Mul", "Sub"], patterns.fused), "MatMul": attention.fused}


class OnnxModel(LoadedModel):
    """Its values are traced, or are plain arrays where they follow from shapes and constants alone."""

    def __init__(
        self, listing: Listing, tensors: dict[Name, Tensor], shaping: Collection[Name], optional: dict[str, Port]
    ) -> None:
        super().__init__(listing, tensors)
        self._shaping = frozenset(shaping)
        self._shaping_inputs = self._shaping & {name for name, _ in listing.inputs}
        self._optional_inputs = optional

    def _is_cheap_to_try(self, step: Step, inputs: list[Any]) -> bool:
        """A few bytes can ask for a huge array of constants, which NumPy would compute at once."""
        plain = [(place, x) for place, x in enumerate(inputs) if isinstance(x, np.ndarray)]
        if any(0 in x.strides and x.size > LARGEST_TRIED for _, x in plain):
            return False
        if any(isinstance(x, Traced) for x in inputs):
            return True
        growth = [float(max(x.size, 1)) for _, x in plain]
        for place, x in plain if step.operator in GROWING else ():
            sizes = np.abs(x[x != 0].astype(float)) if place in RULES[step.operator].known else np.ones(1)
            growth += np.maximum(sizes, 1 / sizes).tolist()
        return prod(growth) <= LARGEST_TRIED

    def _apply_step(self, step: Step, inputs: list[Any], values: dict[Name, Any]) -> Sequence[Any]:
        rule, attributes = RULES[step.operator], step.attributes
        function = rule.function
        if step.operator == "Cast":
            attributes = {**attributes, "to": self._float_dtype(arithmetic.DTYPES[attributes["to"]])}
        is_data = self._shaping.isdisjoint(step.outputs) and step.operator not in OF_SHAPES
        is_plain = not any(isinstance(x, Traced) for x in inputs)
        if is_data and is_plain and self._grows_with_sizes(step, inputs):
            inputs, is_plain = _for_graph(inputs, rule.known), False
        elif is_data and not is_plain and step.operator in END_PATTERNS:
            inputs = [_as_number(x) if name in self._sized else x for name, x in zip(step.inputs, inputs)]
        has_sizes = step.operator not in OF_SHAPES and any(type(x) is np.ndarray and x.dtype == object for x in inputs)
        dtypes = [values.get((name, "dtype")) for name in step.inputs] if has_sizes else []
        with np.errstate(all="ignore"):
            if is_data and (not is_plain or not rule.folds or current().for_file):
                known = [1] if _gathers_a_view(step, inputs) else rule.known
                made = function(*_ready_for_graph(inputs, known, dtypes), **attributes)
            elif not has_sizes:
                made = function(*inputs, **attributes)
            elif current().for_file:
                made = symbolic_shapes.rule_for(step.operator, function)(*inputs, **attributes)
            else:
                made, dtype = symbolic_shapes.exactly(step.operator, function, inputs, dtypes, attributes)
                values.update(((name, "dtype"), dtype) for name in step.outputs)
        if step.operator in END_PATTERNS and isinstance(made, Traced) and made.dtype.kind == "f":
            return [Traced(END_PATTERNS[step.operator](made.value))]
        return [y if isinstance(y, Traced) else _plain(y) for y in (made if isinstance(made, list) else [made])]

    def _grows_with_sizes(self, step: Step, inputs: list[Any]) -> bool:
        """Whether it makes more of free sizes than a few numbers. The graph does that even when they are plain, since
        NumPy would round otherwise, and a result's bits must not depend on which sizes came before."""
        if self._sized.isdisjoint(step.inputs):
            return False
        is_known = [
            place in RULES[step.operator].known for place, name in enumerate(step.inputs) if name in self._sized
        ]
        return any(is_known) or any(x is not None and x.size > MOST_AXES for x in inputs)

    @cached_property
    def _sized(self) -> set[Name]:
        """The values that follow from shapes, if any input has a free axis."""
        found: set[Name] = set()
        if not any(port.shape is None or None in port.shape for port in self.inputs):
            return found
        for step in self._listing.steps:
            if step.operator in OF_SHAPES or not found.isdisjoint(step.inputs):
                found.update(filter(None, step.outputs))
        return found

    def _handed_out(self, value: Any) -> Traced:
        return lifted(value)


def _gathers_a_view(step: Step, inputs: list[Any]) -> bool:
    """Whether it is a Gather by a single number, which a plan takes as an index even if it is symbolic."""
    return step.operator == "Gather" and type(inputs[1]) is np.ndarray and not inputs[1].ndim and not current().for_file


def _as_number(x: Any) -> Any:
    """A size in a vector of its own must not pass for a weight, which a predictor may fold."""
    is_single = type(x) is np.ndarray and x.shape == (1,) and x.dtype.kind == "f"
    return lifted(x.reshape(())).reshape(1) if is_single else x


def _for_graph(inputs: list[Any], known: Collection[int]) -> list[Any]:
    """Where all must be known, as for Range, objects in the first tell the rule to make a traced value."""
    if all(x is None or place in known for place, x in enumerate(inputs)):
        return [inputs[0].astype(object), *inputs[1:]]
    return [x if x is None or place in known or x.dtype == object else lifted(x) for place, x in enumerate(inputs)]


def _ready_for_graph(inputs: list[Any], known: Collection[int], dtypes: Sequence[np.dtype | None]) -> list[Any]:
    """Symbolic sizes become traced values. So do floats that meet only traced integers, to keep their width."""
    kinds = {x.dtype.kind for x in inputs if isinstance(x, Traced)}
    wanted, ready = "Of" if kinds and "f" not in kinds else "O", list(inputs)
    for place, x in enumerate(inputs):
        if isinstance(x, np.ndarray) and x.dtype.kind in wanted and place not in known:
            dtype = dtypes[place] if dtypes else None
            ready[place] = lifted(x) if dtype is None or dtype.kind == "i" else lifted(x).astype(dtype, copy=False)
    return ready


def _plain(y: Any) -> np.ndarray:
    """It holds objects only if there is a symbolic size among them."""
    array = symbolic_shapes.as_array(y)
    if array.dtype == object and not symbolic.is_symbolic(*array.flat):
        return np.array(array.tolist(), None if array.size else np.int64)
    return array
