"""The long path of a function call: check, convert, trace, plan, and remember the plan for the short path."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastops._core import native
from fastops._graph.graph import Op, current
from fastops._graph.schema import INTERNAL, Input
from fastops._graph.value import Value
from fastops._plan.program import Program
from fastops._run.cache import Cache
from fastops._run.plan import Plan
from fastops._run.trace import Trace, trace
from fastops._run.words import Call
from fastops._support import checks
from fastops._support.arrays import INT64
from fastops._support.symbolic import Size
from fastops._trace import traced
from fastops._trace.tracer import ACTIVE

_WORKSPACE = native.Workspace(64 << 20)  # shared by all functions; a larger block is freed after its call
KEY_TYPES = (int, float, str, tuple, type(None), np.generic)
Operands = list[tuple[str, Input]]
LABELS = Input("labels")  # integers, or floats that count among the others only if they have the first one's shape


class Function(native.Dispatcher):
    """`formula(*operands, *options)` checks shapes and options, adds nodes, and returns one result or a list.

    Each FLOAT operand is converted to the dtype that the function computes in, and an INTERNAL one stays as it is.
    Operands beyond the named ones are like the last. With `in_place`, `out` may be one of them.
    A call on traced values adds the nodes to their graph, unless there is something to write `instead`.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., Value | Sequence[Value | None]],
        operands: Mapping[str, Input],
        instead: str = "",
        in_place: bool = False,
    ) -> None:
        self._cache: Cache[Plan] = Cache(name)
        super().__init__(self._cache.entries, _WORKSPACE, in_place)
        self._name, self._formula, self._instead, self._operands = name, formula, instead, list(operands.items())

    @classmethod
    def of(cls, op: Op) -> Function:
        """Its options are the operation's attributes, in order."""

        def formula(*arguments: Any) -> Value:
            inputs, options = arguments[: len(op.inputs)], arguments[len(op.inputs) :]
            return op.checked(*inputs, **dict(zip(op.attributes, options)))

        return cls(op.name, formula, op.inputs)

    def prepare_and_run(self, options: tuple[Any, ...], given: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        with checks.blaming(self._name):
            operands = [*self._operands, *self._operands[-1:] * (len(given) - len(self._operands))]
            if ACTIVE.get() is not None and traced.holds_operands((given, options)):
                return self._add_to_trace(operands, options, given, out)
            arrays = _clean(operands, given)
            program = self._program(options, arrays)
            if out is not None:
                self._check_out(out, program.layout(0), given)
        if out is None or program.can_write(out, arrays, self.in_place):
            return program.run(arrays, self.workspace, out)
        np.copyto(out, program.run(arrays, self.workspace)[0])
        return (out,)

    def _add_to_trace(
        self, operands: Operands, options: tuple[Any, ...], given: tuple[Any, ...], out: Any
    ) -> tuple[traced.Traced | None, ...]:
        if self._instead or out is not None:
            raise TypeError(
                f"it takes no traced values; write {self._instead}" if self._instead else "out= cannot be traced"
            )
        found = [
            None if x is None and role.is_optional else traced.operand(x, name)
            for (name, role), x in zip(operands, given)
        ]
        dtype = traced.float_dtype(
            [x for x, (_, role) in zip(found, operands) if x is not None and role.kind == "float"]
        )
        values = [
            None if x is None else traced.as_dtype(x, _traced_dtype(*each, x, dtype))
            for each, x in zip(operands, found)
        ]
        as_values = (traced.Operand, Size) if current().for_file else traced.Operand  # a plan can fix a size
        settings = [_traced_setting(x, dtype) if isinstance(x, as_values) else x for x in options]
        return self._traced_results(*values, *settings)

    def _traced_results(self, *arguments: Any) -> tuple[traced.Traced | None, ...]:
        result = self._formula(*arguments)
        return tuple(
            [None if y is None else traced.Traced(y) for y in ([result] if isinstance(result, Value) else result)]
        )

    def _program(self, options: tuple[Any, ...], arrays: tuple[np.ndarray | None, ...]) -> Program:
        def record(call: Call) -> Trace:
            settings = [np.asarray(x) if isinstance(x, traced.Operand) else x for x in options]
            inputs = [None if x is None else Value(x.shape, x.dtype) for x in call.arrays]
            dtype = checks.compute_dtype(arrays)
            return trace(lambda *_: self._traced_results(*inputs, *settings), inputs, dtype, symbols=call.symbols)

        if not all(isinstance(option, KEY_TYPES) and _is_flat(option) for option in options):
            return Plan(record(Call(arrays)), arrays).program
        return self._cache.plan((native.signature(arrays), None, options), arrays, record, Plan).program

    def _check_out(self, out: Any, result: native.Layout, given: tuple[Any, ...]) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a numpy.ndarray, got {type(out).__name__}")
        if out.dtype.newbyteorder("=") != result.dtype:
            raise TypeError(f"out must have the result's dtype, {result.dtype}, got {out.dtype}")
        checks.same_shape("out", out.shape, result.sizes())
        check_writable("out", out)
        for (name, _), operand in zip(self._operands, given):
            if isinstance(operand, np.ndarray) and np.shares_memory(operand, out):
                if not self.in_place:
                    raise ValueError(f"out must not overlap {name}, but they share memory")
                if _elements(operand) != _elements(out):
                    raise ValueError(f"out must be {name} itself or lie apart from it, but they partly overlap")


def check_writable(name: str, array: np.ndarray) -> None:
    if not array.flags.writeable:
        raise ValueError(f"{name} must be writable, got a read-only array")
    reach = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape) if size > 1):
        if stride < reach and array.size:
            raise ValueError(f"{name} must not overlap itself, got shape {array.shape} with strides {array.strides}")
        reach += stride * (size - 1)


def _elements(array: np.ndarray) -> tuple[Any, ...]:
    strides = [stride for stride, size in zip(array.strides, array.shape) if size > 1]
    return array.__array_interface__["data"][0], array.shape, strides, array.itemsize


def _clean(operands: Operands, given: tuple[Any, ...]) -> tuple[np.ndarray | None, ...]:
    arrays: list[Any] = [
        x if role is INTERNAL or (x is None and role.is_optional) else checks.real_array(name, x)
        for (name, role), x in zip(operands, given)
    ]
    real = [index for index, (_, role) in enumerate(operands) if role.kind == "float"]
    for index, (name, role) in enumerate(operands):
        if role.kind == "integer" and arrays[index] is not None:
            _check_integers(name, arrays[index])
            arrays[index] = checks.integers(name, arrays[index])
        elif role is LABELS:
            labels = arrays[index]
            if _are_integers(name, labels):
                arrays[index] = checks.integers(name, labels)
            elif labels.shape == arrays[0].shape:
                real.append(index)
            else:
                arrays[index] = checks.plain(labels, checks.compute_dtype([labels]))
    dtype = checks.compute_dtype([given[index] for index in real], [arrays[index] for index in real])
    return tuple(checks.plain(x, dtype) if index in real and x is not None else x for index, x in enumerate(arrays))


def _traced_dtype(name: str, role: Input, x: np.ndarray | traced.Traced, computed_in: np.dtype) -> np.dtype:
    if role.kind == "integer":
        _check_integers(name, x)
        return INT64
    if role is INTERNAL:
        return x.dtype
    return INT64 if role is LABELS and _are_integers(name, x) else computed_in


def _check_integers(name: str, x: np.ndarray | traced.Traced) -> None:
    if x.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got dtype {x.dtype}; convert them with astype(int)")


def _are_integers(name: str, labels: np.ndarray | traced.Traced) -> bool:
    if labels.dtype.kind == "b":
        raise TypeError(f"{name} must be integers or floats, got dtype bool")
    return labels.dtype.kind in "iu"


def _traced_setting(given: traced.Operand | Size, dtype: np.dtype) -> Value:
    if (x := traced.operand(given)).shape:
        raise ValueError(f"a setting must be one number, got shape {x.shape}")
    return traced.as_dtype(x, dtype)


def _is_flat(option: Any) -> bool:
    return not isinstance(option, tuple) or all(type(item) is int for item in option)
