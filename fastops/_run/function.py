"""The long path of a function call: check, convert, trace, plan, and remember the plan for the short path."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from fastops._compile.legalise import legalise
from fastops._compile.lower import program_for
from fastops._core import native
from fastops._graph.value import Value
from fastops._plan.program import Program
from fastops._run.cache import Plans
from fastops._support import checks
from fastops._support.arrays import INT64
from fastops._support.symbolic import Size
from fastops._trace import traced
from fastops._trace.trace import ACTIVE, Trace

_WORKSPACE = native.Workspace(64 << 20)  # shared by all functions; a larger block is freed after its call
KEY_TYPES = (int, float, str, tuple, type(None), np.generic)


class Role(Enum):
    REAL = auto()  # converted to the dtype that the function computes in
    OPTIONAL = auto()  # likewise, or None
    LABELS = auto()  # integers, or floats that count as REAL only if they have the first operand's shape
    INTEGERS = auto()  # converted to int64, or None
    OWN = auto()  # one of the package's own arrays, as it is, or None


REAL_ROLES, MAY_BE_NONE = (Role.REAL, Role.OPTIONAL), (Role.OPTIONAL, Role.INTEGERS, Role.OWN)


class Operand(NamedTuple):
    name: str
    role: Role = Role.REAL


class Function(native.Dispatcher):
    """`formula(*operands, *options)` checks shapes and options, adds nodes, and returns one result or a list.

    A call on traced values adds those nodes to their graph, unless there is something to write `instead`.
    With `in_place`, `out` may be one of the operands. Operands beyond the named ones are like the last.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., Value | Sequence[Value | None]],
        *operands: str | Operand,
        instead: str = "",
        in_place: bool = False,
    ) -> None:
        self._plans: Plans[Program] = Plans()
        super().__init__(self._plans.entries, _WORKSPACE, in_place)
        self._name, self._formula, self._instead = name, formula, instead
        self._operands = [Operand(each) if isinstance(each, str) else each for each in operands]

    def prepare_and_run(self, options: tuple[Any, ...], given: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        with checks.blaming(self._name):
            operands = [*self._operands, *self._operands[-1:] * (len(given) - len(self._operands))]
            if ACTIVE.get() is not None and traced.holds_operands((given, options)):
                return self._add_to_trace(operands, options, given, out)
            arrays = _clean(operands, given)
            program = self._program(options, arrays)
            if out is not None:
                self._check_out(out, program.results[0], given)
        if out is None or program.can_write(out, arrays, self.in_place):
            return program.run(arrays, self.workspace, out)
        np.copyto(out, program.run(arrays, self.workspace)[0])
        return (out,)

    def _add_to_trace(
        self, operands: list[Operand], options: tuple[Any, ...], given: tuple[Any, ...], out: Any
    ) -> tuple[traced.Traced | None, ...]:
        if self._instead or out is not None:
            raise TypeError(
                f"it takes no traced values; write {self._instead}" if self._instead else "out= cannot be traced"
            )
        found = [
            None if x is None and role in MAY_BE_NONE else traced.operand(x, name)
            for (name, role), x in zip(operands, given)
        ]
        dtype = traced.float_dtype([x for x, each in zip(found, operands) if x is not None and each.role in REAL_ROLES])
        values = [
            None if x is None else traced.as_dtype(x, _traced_dtype(each, x, dtype)) for each, x in zip(operands, found)
        ]
        settings = [_traced_setting(x, dtype) if isinstance(x, (traced.Operand, Size)) else x for x in options]
        result = self._formula(*values, *settings)
        results = [result] if isinstance(result, Value) else result
        return tuple(None if y is None else traced.Traced(y) for y in results)

    def _program(self, options: tuple[Any, ...], arrays: tuple[np.ndarray | None, ...]) -> Program:
        keyed = all(isinstance(option, KEY_TYPES) and _is_flat(option) for option in options)
        key = options, native.signature(arrays)
        program = self._plans.entries.get(key) if keyed else None
        if program is None:
            trace = Trace(checks.compute_dtype(arrays))
            trace.graph.inputs = [None if x is None else Value(x.shape, x.dtype) for x in arrays]
            settings = [np.asarray(x) if isinstance(x, traced.Operand) else x for x in options]
            results = trace.record(lambda: self._formula(*trace.graph.inputs, *settings))
            legalise(trace.graph)
            results = [results] if isinstance(results, Value) else results
            program = program_for(trace.graph, arrays, [y and trace.graph.legal(y) for y in results])
            if keyed:
                self._plans.add(key, program)
        return program

    def _check_out(self, out: Any, result: Any, given: tuple[Any, ...]) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a numpy.ndarray, got {type(out).__name__}")
        if out.dtype.newbyteorder("=") != result.dtype:
            raise TypeError(f"out must have the result's dtype, {result.dtype}, got {out.dtype}")
        checks.same_shape("out", out.shape, result.shape)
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


def _clean(operands: list[Operand], given: tuple[Any, ...]) -> tuple[np.ndarray | None, ...]:
    arrays: list[Any] = [
        x if role is Role.OWN or (x is None and role in MAY_BE_NONE) else checks.real_array(name, x)
        for (name, role), x in zip(operands, given)
    ]
    real = [index for index, (_, role) in enumerate(operands) if role in REAL_ROLES]
    for index, (name, role) in enumerate(operands):
        if role is Role.INTEGERS and arrays[index] is not None:
            _check_integers(name, arrays[index])
            arrays[index] = checks.integers(name, arrays[index])
        elif role is Role.LABELS:
            labels = arrays[index]
            if _are_integers(name, labels):
                arrays[index] = checks.integers(name, labels)
            elif labels.shape == arrays[0].shape:
                real.append(index)
            else:
                arrays[index] = checks.plain(labels, checks.compute_dtype([labels]))
    dtype = checks.compute_dtype([given[index] for index in real], [arrays[index] for index in real])
    return tuple(checks.plain(x, dtype) if index in real and x is not None else x for index, x in enumerate(arrays))


def _traced_dtype(operand: Operand, x: np.ndarray | traced.Traced, computed_in: np.dtype) -> np.dtype:
    name, role = operand
    if role is Role.INTEGERS:
        _check_integers(name, x)
        return INT64
    if role is Role.OWN:
        return x.dtype
    return INT64 if role is Role.LABELS and _are_integers(name, x) else computed_in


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
