"""The long path of a function call: check, convert, plan, and remember the plan for the short path."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fastops import _checks
from fastops._core import native
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder
from fastops._plan.plan import remember
from fastops._plan.program import Program

KEPT_PROGRAMS = 128  # of each function
_WORKSPACE = native.Workspace(64 << 20)  # shared by all functions; a larger block is freed after its call


class Operation(native.Dispatcher):
    """`lower(builder, *operand buffers, *options)` checks shapes and options, emits, and returns the results.

    `operands` names the arrays. One that ends in "?" may be None, and one that ends in "#" holds integers.
    Without names they are the package's own arrays, of any number and dtype.
    With `in_place`, `out` may be one of the operands.
    """

    def __init__(
        self, name: str, operands: str | None, lower: Callable[..., Sequence[Buffer | None]], in_place: bool = False
    ) -> None:
        super().__init__(_WORKSPACE, in_place)
        self._name, self._operands, self._lower = name, (operands or "").split(), lower

    def prepare_and_run(self, options: tuple[Any, ...], given: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        with _checks.blaming(self._name):
            arrays = self._clean(given) if self._operands else given
            program = self._program(options, arrays)
            if out is None:
                return program.run(arrays, self.workspace)
            self._check_out(out, program.results[0], given)
        if program.can_write(out, arrays, self.in_place):
            return program.run(arrays, self.workspace, out)
        np.copyto(out, program.run(arrays, self.workspace)[0])
        return (out,)

    def _clean(self, given: tuple[Any, ...]) -> tuple[np.ndarray | None, ...]:
        arrays = [
            None if value is None and name.endswith("?") else _checks.real_array(name.rstrip("?#"), value)
            for name, value in zip(self._operands, given)
        ]
        real = [index for index, name in enumerate(self._operands) if not name.endswith("#")]
        dtype = _checks.compute_dtype([given[index] for index in real], [arrays[index] for index in real])
        return tuple(
            None
            if array is None
            else _integers(name[:-1], array)
            if name.endswith("#")
            else _checks.plain(array, dtype)
            for name, array in zip(self._operands, arrays)
        )

    def _program(self, options: tuple[Any, ...], arrays: tuple[np.ndarray | None, ...]) -> Program:
        keyed = all(isinstance(option, Hashable) and not isinstance(option, tuple) for option in options)
        key = options, native.signature(arrays)
        program = self.programs.get(key) if keyed else None
        if program is None:
            b = Builder()
            program = b.assemble(moves.deliver(b, self._lower(b, *map(b.input, arrays), *options)))
            if keyed:
                remember(self.programs, key, program, KEPT_PROGRAMS)
        return program

    def _check_out(self, out: Any, result: Any, given: tuple[Any, ...]) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a numpy.ndarray, got {type(out).__name__}")
        if out.dtype.newbyteorder("=") != result.dtype:
            raise TypeError(f"out must have the result's dtype, {result.dtype}, got {out.dtype}")
        _checks.same_shape("out", out.shape, result.shape)
        check_writable("out", out)
        for name, operand in zip(self._operands, given):
            if isinstance(operand, np.ndarray) and np.shares_memory(operand, out):
                if not self.in_place:
                    raise ValueError(f"out must not overlap {name.rstrip('?')}, but they share memory")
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


def _integers(name: str, array: np.ndarray) -> np.ndarray:
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got dtype {array.dtype}")
    if array.size and array.dtype.kind == "u" and array.itemsize == 8 and array.max() >= 2**63:
        raise ValueError(f"{name} must be below 2**63, got {array.max()}")
    return np.require(array, np.int64, ["C", "A"])
