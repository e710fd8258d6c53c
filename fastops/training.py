"""A whole training step as one pipeline: forward, loss, backward, clipping and update."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from fastops._compile import liveness
from fastops._compile.gradient import gradient
from fastops._compile.legalise import legalise
from fastops._compile.lower import Compilation
from fastops._core import native
from fastops._ops import embedding, shapes, updates
from fastops._ops.updates import Gradient
from fastops._plan.pipeline import Pipeline
from fastops._run import arguments
from fastops._run.arguments import StaticArguments
from fastops._run.calls import CALLS
from fastops._run.model import Arrays
from fastops._run.model_trace import ModelTrace, is_traced
from fastops._run.randomness import MaskStream
from fastops._run.reads import TracedPlans
from fastops._run.runner import Lean, Owner
from fastops._run.stage import TracedPlan
from fastops._run.vetting import Vetting
from fastops._support import checks, clock
from fastops._support.arrays import Shape
from fastops._trace import structure
from fastops._trace.traced import Traced
from fastops.layers.watching import reporting_reads
from fastops.optimizers import Optimizer, clip_grad_norm
from fastops.parameter import Parameter


@runtime_checkable
class Group(Protocol):
    """A `DataParallel`, whose module starts MPI when it is imported."""

    def _share_streams(self, streams: list[MaskStream]) -> None: ...
    def _average_or_raise(
        self, caller: str, parameters: list[Parameter], rows: int, problem: Exception | None
    ) -> None: ...


def train_step(
    loss: Callable[..., Any],
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    clip_norm: float | None = None,
    group: Group | None = None,
    winograd: bool = True,
    precision: str | None = None,
) -> "Step":
    """Returns `step`, which takes the arguments of `loss`, trains on them, and returns what `loss` does.

    `loss` is traced as a Module's forward is. It returns a scalar, or a tuple that starts with one; scalars come back
    as floats. `clip_norm` limits the gradients' joint norm, and `group` averages them over its ranks. With
    `winograd`, 3x3 convolutions and their gradients take Winograd's form where that is faster; it rounds a little more.
    `precision="bfloat16"` allows products and convolutions to round their operands where that is faster.
    """
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, (list, tuple)) else [optimizer]
    with checks.blaming("train_step"):
        if not callable(loss):
            raise TypeError(f"loss must be a function, got {type(loss).__name__}")
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise TypeError(f"optimizer must be an optimizer or a list of them, got {optimizer!r}")
        if len(set(optimizers)) < len(optimizers):
            raise ValueError("optimizer must hold each optimizer once, but one occurs twice")
        if clip_norm is not None:
            clip_norm = checks.number("clip_norm", clip_norm, 0, finite=False)
        if group is not None and not isinstance(group, Group):
            raise TypeError(f"group must be a DataParallel, got {type(group).__name__}")
        winograd = checks.flag("winograd", winograd)
        precision = checks.choice("precision", precision, (None, "bfloat16"))
    return Step(loss, optimizers, clip_norm, group, winograd, precision)


class _Report(NamedTuple):
    """What the layers of a step show of it."""

    input_shapes: dict[str, Shape]
    output_shapes: dict[str, Shape]
    pipeline_fwd: Pipeline
    pipeline_bwd: Pipeline
    need_reset_bwd: bool = False


class _StepPlan(TracedPlan):
    """With a group the program ends with the gradients, in the parameters that are `written`."""

    def __init__(self, step: "Step", trace: ModelTrace, arrays: Arrays) -> None:
        super().__init__(trace, arrays)
        graph, self.form = trace.graph, trace.forms[0]
        self.scalars = [not each.shape for each in trace.exits]
        with graph.building():
            results = [shapes.private(each) for each in trace.outputs]  # as they are before the update
            gradients = _gradients(trace, [p for p in step._parameters if p.requires_grad])
            self.written = list(gradients)
            states = [(each, dict(each._state)) for each in step._optimizers]
            if step._group is None:
                own = {p: Gradient(shapes.private(values), rows) for p, (values, rows) in gradients.items()}
                step._add_updates(trace, own)
            elif any(grad.rows for grad in gradients.values()):
                raise ValueError("train_step: a group averages whole gradients, so no Embedding may have sparse=True")
        self.states_before = [(each, state) for each, state in states if state.keys() != each._state.keys()]
        compilation = Compilation(graph)
        compilation.take_inputs(graph.inputs, self.convert(arrays))
        stores = [] if step._group is None else [(grad.values, p._grad_storage()) for p, grad in gradients.items()]
        compilation.lower(graph.nodes, results, stores)
        self.program = compilation.assemble(results)
        whole, forward = self.program.primitives, compilation.b.ends[results[-1]]
        self.report = _Report(
            self.input_shapes, self.output_shapes, Pipeline(whole[:forward]), Pipeline(whole[forward:])
        )
        self.nbytes = self.program.nbytes + graph.constant_bytes()

    def pack(self, outputs: Arrays) -> Any:
        if self.form is structure.LEAF:
            return outputs[0].item()
        outputs = self.narrow(outputs) if self.narrowed else outputs
        return structure.build(self.form, (float(y) if scalar else y for y, scalar in zip(outputs, self.scalars)))


def _gradients(trace: ModelTrace, parameters: list[Parameter]) -> dict[Parameter, Gradient]:
    """Of the trace's first result, for those parameters that it reaches."""
    graph, loss = trace.graph, trace.outputs[0]
    used, forward = [p for p in parameters if p in trace.parameters], list(graph.nodes)
    found = gradient(graph, [(loss, None)], [trace.parameters[p] for p in used])
    with checks.blaming("train_step"):
        gradients = {p: embedding.sparse_gradient(grad) or Gradient(grad) for p, grad in zip(used, found) if grad}
    legalise(graph)
    graph.nodes[len(forward) :] = liveness.recompute(forward, (), graph.nodes[len(forward) :])
    return {p: Gradient(graph.legal(values), rows) for p, (values, rows) in gradients.items()}


class Step:
    """What `train_step` returns."""

    def __init__(
        self,
        loss: Callable[..., Any],
        optimizers: list[Optimizer],
        clip_norm: float | None,
        group: Group | None,
        winograd: bool = True,
        precision: str | None = None,
    ) -> None:
        self._winograd, self._precision = winograd, precision
        self._loss, self._optimizers, self._clip_norm, self._group = loss, optimizers, clip_norm, group
        self._parameters = list(dict.fromkeys(p for each in optimizers for p in each._params))
        self._plans: TracedPlans[_StepPlan] = TracedPlans("train_step")
        self._owner, self._vetting, self._workspace = Owner("train_step"), Vetting("train_step"), native.Workspace()
        self._pipeline = Pipeline()
        if group is not None:
            group._share_streams([optimizers[0]._stream])

    def __getstate__(self) -> dict[str, Any]:
        return dict(
            loss=self._loss,
            optimizers=self._optimizers,
            clip_norm=self._clip_norm,
            group=self._group,
            winograd=self._winograd,
            precision=self._precision,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        Step.__init__(self, **state)

    @property
    def pipeline(self) -> Pipeline:
        """The primitives of the last step; with a group, those before the gradients are averaged."""
        return self._pipeline

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (calls := CALLS.get()) is not None and not isinstance(calls, Lean):
            raise RuntimeError("train_step: a step cannot run in a trace or in fo.eager(); call its loss there instead")
        with self._owner.gate:
            if self._group is not None:
                return self._step_in_group(self._group, args, kwargs)
            plan, arrays = self._plan_for(args, kwargs)
            with self._optimizers[0]._gate:
                outputs = self._run(plan, arrays)
        return plan.pack(outputs)

    def _plan_for(self, args: Arrays, kwargs: dict[str, Any]) -> tuple[_StepPlan, Arrays]:
        trained = [p.requires_grad for p in self._parameters]
        plan = None if kwargs else self._plans.find((native.signature(args), None, *trained))
        if plan is not None:
            return plan, args
        try:
            arrays, form = arguments.split(args, kwargs)
        except (TypeError, ValueError):
            with checks.blaming("train_step"):
                raise
        key = (native.signature(arrays), form, *trained)
        if (plan := self._plans.find(key)) is None:
            trace = self._vetting.trace(lambda: self._record(arrays, form))
            self._plans.add(key, plan := _StepPlan(self, trace, arrays), form)
        return plan, arrays

    def _run(self, plan: _StepPlan, arrays: Arrays) -> Arrays:
        owner = self._owner
        if plan.members is not owner.members or owner.claimed_at != clock.now:
            owner.claim(plan.members)
        try:
            outputs = plan.program.run(arrays if plan.dtypes is None else plan.convert(arrays), self._workspace)
        except (ValueError, IndexError):
            for optimizer, state in plan.states_before:  # a rejected first step takes back the moments made for it
                optimizer._state = state
                optimizer._end_plans()
            raise
        finally:
            plan.states_before = []
        owner.last, owner.runs, self._pipeline = plan.report, owner.runs + 1, plan.program.primitives
        return outputs

    def _record(self, arrays: Arrays, form: StaticArguments | None) -> ModelTrace:
        trace = ModelTrace(min(p._data.dtype for p in self._parameters))
        trace.graph.winograd, trace.graph.precision = self._winograd, self._precision
        for each in self._optimizers:
            trace.reads.watch(each)
        trace.reads.arrays.update((p, p._data) for p in self._parameters)

        def run_loss() -> Any:
            trace.entries = [arguments.as_input(trace, x, trace.dtype) for x in arrays]
            args, kwargs = arguments.join(form, trace.entries)
            with reporting_reads(), trace.users_code(trace.dtype, self._optimizers[0]._stream):
                result = trace.watching(lambda: self._loss(*args, **kwargs), self._loss)
                with checks.blaming("train_step: the result of loss"):
                    return trace.traced_result(result)

        result = trace.record(run_loss)
        loss = result[0] if isinstance(result, (tuple, list)) and result else result
        if not isinstance(loss, Traced) or loss.shape or loss.dtype.kind != "f":
            given = f"{loss.dtype} of shape {loss.shape}" if isinstance(loss, Traced) else type(loss).__name__
            raise ValueError(
                "train_step: loss must return a float scalar, such as a mean, or a tuple that starts with one; "
                f"got {given}"
            )
        if trace.parameters.keys().isdisjoint(self._parameters):
            raise ValueError("train_step: loss uses none of the optimizer's parameters, so it would train nothing")
        trace.forms = structure.flatten(result, trace.exits, is_traced), {}
        trace.finish(trace.dtype, floats_too=False)
        return trace

    def _add_updates(self, trace: ModelTrace, gradients: dict[Parameter, Gradient]) -> None:
        graph = trace.graph
        if self._clip_norm is not None:
            updates.clip(graph.hold(np.array(self._clip_norm)), *(grad.values for grad in gradients.values()))
        for each in self._optimizers:
            each._add_updates(graph, {index: gradients[p] for index, p in enumerate(each._params) if p in gradients})

    def _step_in_group(self, group: Group, args: Arrays, kwargs: dict[str, Any]) -> Any:
        """Every rank raises if one must, and then none has changed."""
        running_state, rows, problem = [], 0, None
        try:
            plan, arrays = self._plan_for(args, kwargs)
            rows = _rows(next(iter([*args, *kwargs.values()]), None))
            gradients = {id(p._storage) for p in plan.written}
            running_state = [(array, array.copy()) for array in plan.program.written if id(array) not in gradients]
            outputs = self._run(plan, arrays)
            for parameter in self._parameters:
                parameter._grad = parameter._storage_view if id(parameter._storage) in gradients else None
        except (TypeError, ValueError, IndexError) as error:
            problem = error
        try:
            group._average_or_raise("train_step", self._parameters, rows, problem)
        except Exception:
            for array, before in running_state:
                array[...] = before
            raise
        if self._clip_norm is not None:
            clip_grad_norm(self._parameters, self._clip_norm)
        for each in self._optimizers:
            each.step()
        return plan.pack(outputs)


def _rows(first_argument: Any) -> int:
    try:
        return len(first_argument)
    except TypeError:
        raise TypeError("train_step: with a group, the first argument must be an array of this rank's rows") from None
