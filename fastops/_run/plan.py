"""What is built from a trace: a program, and how arrays go in and come out."""

from collections.abc import Sequence
from typing import TypeVar

from fastops._compile.lower import Compilation
from fastops._graph.value import Value
from fastops._plan.program import Program
from fastops._run import arguments
from fastops._run.arguments import Arrays, StaticArguments
from fastops._run.trace import Trace
from fastops._support.arrays import BOOL
from fastops._trace import structure

Self = TypeVar("Self", bound="Plan")
COPY_BYTES = 2000  # about what Python keeps for a copy of a plan
TRACE_BYTES = 1000  # and for each layer that a trace guards


class Plan:
    """It keeps nothing of the trace that leads to a layer, so a dropped model goes at once."""

    is_probe = False  # see learning.py

    def __init__(self, trace: Trace, arrays: Arrays) -> None:
        """It will run on arrays with the signature of these. If the trace is symbolic, only its copies by `at` run."""
        may_change = trace.guards.are_needed or trace.tracer.ran_users_code or trace.static is not None
        self.guards = trace.guards if may_change else None
        self.static, self.structure, self.members = trace.static, trace.structure, trace.calls.members
        self.held: list[object] = []  # the arrays whose addresses are among its words
        inputs = [
            None if x is None or x.dtype == array.dtype else x.dtype for x, array in zip(trace.graph.inputs, arrays)
        ]
        self.input_dtypes = inputs if any(dtype is not None for dtype in inputs) else None  # None: as they come
        self.output_dtypes = {
            place: y.dtype for place, y in enumerate(trace.results) if y.dtype != trace.outputs[place].dtype
        }
        self.program = self._compile(
            trace, arrays if self.input_dtypes is None else arguments.as_converted(arrays, inputs)
        )
        self.nbytes = self.program.nbytes + trace.graph.constant_bytes()

    def _compile(self, trace: Trace, arrays: Arrays) -> Program:
        compilation = Compilation(trace.graph)
        compilation.take_inputs(trace.graph.inputs, arrays)
        numbers = {output for output, y in zip(trace.outputs, trace.results) if y.dtype != BOOL}
        compilation.b.bools = {y for y in trace.outputs if y not in numbers and trace.outputs.count(y) == 1}
        compilation.lower(trace.graph.nodes, trace.outputs)
        return compilation.assemble(self._results(trace))

    def _results(self, trace: Trace) -> Sequence[Value | None]:
        """By default the function has returned a list, and the program gives an array or None for each item."""
        return structure.build(trace.structure, iter(trace.outputs))

    def at(self: Self, words: bytes, static: StaticArguments | None) -> Self | None:
        """A light copy for one call's sizes, if they pass its program's guards."""
        if (program := self.program.at(words)) is None:
            return None
        plan = object.__new__(type(self))
        plan.__dict__ = self.__dict__.copy()
        plan.program, plan.static, plan.nbytes = program, static, COPY_BYTES + program.size_bytes
        plan._take_sizes()
        return plan

    def _take_sizes(self) -> None:
        """Renews what such a copy cannot share."""

    def adopt(self, trace: Trace) -> None:
        """Makes such a copy the plan of a trace with its skeleton."""
        self.guards, self.members = trace.guards, trace.calls.members
        self.held = [held.array for held in trace.graph.held.values()]
        self.nbytes += trace.graph.constant_bytes() + TRACE_BYTES * len(trace.guards.marks)

    def convert_inputs(self, arrays: Arrays) -> Arrays:
        return arrays if self.input_dtypes is None else arguments.converted(arrays, self.input_dtypes)

    def convert_outputs(self, outputs: Arrays) -> Arrays:
        """Gives the outputs their logical dtypes."""
        wanted = self.output_dtypes
        return tuple(
            y.astype(wanted[i], copy=False) if i in wanted and y is not None else y for i, y in enumerate(outputs)
        )
