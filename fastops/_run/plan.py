"""What is built from a trace: a program, and how arrays go in and come out."""

from collections.abc import Sequence

from fastops._compile.lower import Compilation
from fastops._graph.value import Value
from fastops._plan.program import Program
from fastops._run import arguments
from fastops._run.arguments import Arrays
from fastops._run.trace import Trace
from fastops._trace import structure


class Plan:
    """It keeps nothing of the trace that leads to a layer, so a dropped model goes at once."""

    def __init__(self, trace: Trace, arrays: Arrays) -> None:
        """It will run on arrays with the signature of these."""
        may_change = trace.guards.are_needed or trace.tracer.ran_users_code or trace.static is not None
        self.guards = trace.guards if may_change else None
        self.structure, self.members = trace.structure, trace.calls.members
        inputs = [
            None if x is None or x.dtype == array.dtype else x.dtype for x, array in zip(trace.graph.inputs, arrays)
        ]
        self.input_dtypes = inputs if any(dtype is not None for dtype in inputs) else None  # None: as they come
        self.output_dtypes = {
            place: y.dtype for place, y in enumerate(trace.results) if y.dtype != trace.outputs[place].dtype
        }
        self.program = self._compile(trace, self.convert_inputs(arrays))
        self.nbytes = self.program.nbytes + trace.graph.constant_bytes()

    def _compile(self, trace: Trace, arrays: Arrays) -> Program:
        """By default the function has returned a list, and the program gives an array or None for each item."""
        results: Sequence[Value | None] = structure.build(trace.structure, iter(trace.outputs))
        compilation = Compilation(trace.graph)
        compilation.take_inputs(trace.graph.inputs, arrays)
        compilation.lower(trace.graph.nodes, trace.outputs)
        return compilation.assemble(results)

    def convert_inputs(self, arrays: Arrays) -> Arrays:
        return arrays if self.input_dtypes is None else arguments.converted(arrays, self.input_dtypes)

    def convert_outputs(self, outputs: Arrays) -> Arrays:
        """Gives the outputs their logical dtypes."""
        wanted = self.output_dtypes
        return tuple(y.astype(wanted[i]) if i in wanted and y is not None else y for i, y in enumerate(outputs))
