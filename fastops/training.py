"""A whole training step as one pipeline: forward, loss, backward, clipping and update."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fastops._compile import casts, liveness
from fastops._compile.gradient import gradient
from fastops._compile.legalise import legalise
from fastops._compile.lower import Compilation
from fastops._core import native
from fastops._graph.graph import current
from fastops._ops import embedding, host, shapes, updates
from fastops._ops.updates import Gradient
from fastops._plan.pipeline import Pipeline
from fastops._plan.program import Program
from fastops._run import arguments
from fastops._run.arguments import Arrays, StaticArguments
from fastops._run.cache import Cache
from fastops._run.calls import CALLS, tracing
from fastops._run.last_run import LastRun, Report
from fastops._run.plan import Plan
from fastops._run.randomness import MaskStream
from fastops._run.trace import Trace, trace
from fastops._run.words import Call
from fastops._support import checks, clock
from fastops._trace import structure
from fastops._trace.traced import Traced
from fastops.layers.runner import Lean
from fastops.layers.watching import reporting_reads
from fastops.optimizers import Optimizer, accumulation, clip_grad_norm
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
    accumulate: int = 1,
) -> "Step":
    """Returns `step`, which takes the arguments of `loss`, trains on them, and returns what `loss` does.

    `loss` is traced as a Module's forward is. It returns a scalar, or a tuple that starts with one; scalars come back
    as floats. `clip_norm` limits the gradients' joint norm, and `group` averages them over its ranks. With
    `winograd`, 3x3 convolutions and their gradients take Winograd's form where that is faster; it rounds a little more.
    `precision="bfloat16"` allows products and convolutions to round their operands where that is faster.
    With `accumulate=n`, every nth call updates, by the mean of those calls' gradients.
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
        accumulate = checks.count("accumulate", accumulate)
    return Step(loss, optimizers, clip_norm, group, winograd, precision, accumulate)


class _StepPlan(Plan):
    """With a group the program ends with the gradients, in the parameters that are `written`."""

    def __init__(self, step: "Step", trace: Trace, arrays: Arrays) -> None:
        graph, self._scalars = trace.graph, [not y.shape for y in trace.results]
        states = [(each, dict(each._state)) for each in step._optimizers]
        with graph.building():
            self._outputs = [shapes.private(y) for y in trace.outputs]  # as they are before the update
            gradients = _gradients(trace, [p for p in step._parameters if p.requires_grad])
            self._stores: accumulation.Stores = []
            self.summed: list[Any] | None = None  # what each optimizer has sums of afterwards, unless it updates
            if step._group is None and step._accumulate > 1:
                gradients = self._accumulated(step, gradients)
            if step._group is None and self.summed is None:
                step._add_updates({p: Gradient(shapes.private(x), rows) for p, (x, rows) in gradients.items()})
            elif step._group is not None and any(grad.rows for grad in gradients.values()):
                raise ValueError("train_step: a group averages whole gradients, so no Embedding may have sparse=True")
        self.written = {p: grad.values for p, grad in gradients.items() if step._group is not None}
        self.states_before = [(each, state) for each, state in states if state.keys() != each._state.keys()]
        super().__init__(trace, arrays)

    def _accumulated(self, step: "Step", gradients: dict[Parameter, Gradient]) -> dict[Parameter, Gradient]:
        """Adds them to the optimizers' sums. For the call that updates, it gives the means instead."""
        count, means, summed = step._calls_in_update(), dict[Parameter, Gradient](), []
        for each in step._optimizers:
            own = {index: gradients[p] for index, p in enumerate(each._params) if p in gradients}
            totals = each._accumulation.totals(own, each._params)
            summed.append(tuple((index, len(values) > 1) for index, values in totals.items()))
            if count:
                means.update(
                    (each._params[index], accumulation.mean(values, count)) for index, values in totals.items()
                )
            else:
                self._stores += each._accumulation.stores(totals, each._params)
        self.summed = None if count else summed
        legalise(graph := current())
        return {p: Gradient(graph.legal(x), rows) for p, (x, rows) in means.items()}

    def _compile(self, trace: Trace, arrays: Arrays) -> Program:
        compilation, results = Compilation(trace.graph), self._outputs
        compilation.take_inputs(trace.graph.inputs, arrays)
        compilation.lower(
            trace.graph.nodes,
            results,
            [*self._stores, *((grad, p._grad_storage()) for p, grad in self.written.items())],
        )
        program, forward = compilation.assemble(results), compilation.b.ends[results[-1]]
        shapes = trace.calls.input_shapes, trace.calls.output_shapes
        self.report = Report(*shapes, program.planned[:forward], program.planned[forward:])
        return program

    def _take_sizes(self) -> None:
        self.report = self.report.at(self.program.words)

    def pack(self, outputs: Arrays) -> Any:
        if self.structure is structure.LEAF:
            return outputs[0].item()
        outputs = self.convert_outputs(outputs) if self.output_dtypes else outputs
        return structure.build(self.structure, (float(y) if scalar else y for y, scalar in zip(outputs, self._scalars)))


Run = Callable[[_StepPlan, Arrays], Arrays]


def _gradients(trace: Trace, parameters: list[Parameter]) -> dict[Parameter, Gradient]:
    """The gradients of the trace's first result, for the parameters that it reaches."""
    graph, values = trace.graph, trace.tracer.parameters
    used, forward = [p for p in parameters if p in values], list(graph.nodes)
    found = gradient(graph, [(trace.outputs[0], None)], [values[p] for p in used])
    with checks.blaming("train_step"):
        gradients = {p: embedding.sparse_gradient(grad) or Gradient(grad) for p, grad in zip(used, found) if grad}
    legalise(graph)
    graph.nodes[len(forward) :] = liveness.recompute(forward, (), graph.nodes[len(forward) :])
    graph.reindex()
    return {p: Gradient(graph.legal(grad), rows) for p, (grad, rows) in gradients.items()}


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
        accumulate: int = 1,
    ) -> None:
        self._winograd, self._precision, self._accumulate = winograd, precision, accumulate
        self._loss, self._optimizers, self._clip_norm, self._group = loss, optimizers, clip_norm, group
        self._parameters = list(dict.fromkeys(p for each in optimizers for p in each._params))
        self._cache: Cache[_StepPlan] = Cache("train_step")
        self._last_run, self._workspace = LastRun("train_step"), native.Workspace()
        self._last_program: Program | None = None
        if group is not None:
            group._share_streams([optimizers[0]._stream])

    def __getstate__(self) -> dict[str, Any]:
        names = "loss", "optimizers", "clip_norm", "group", "winograd", "precision", "accumulate"
        return {name: getattr(self, f"_{name}") for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Step.__init__(self, **state)

    @property
    def pipeline(self) -> Pipeline:
        """The primitives of the last step; with a group, those before the gradients are averaged."""
        return self._last_program.primitives if self._last_program else Pipeline()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (calls := CALLS.get()) is not None and not isinstance(calls, Lean):
            raise RuntimeError("train_step: a step cannot run in a trace or in fo.eager(); call its loss there instead")
        with self._last_run.gate:
            if self._group is not None:
                return self._step_in_group(self._group, args, kwargs)
            with self._optimizers[0]._gate:
                plan, outputs = self._plan_and_run(args, kwargs, self._train)
        return plan.pack(outputs)

    def _plan_and_run(self, args: Arrays, kwargs: dict[str, Any], run: Run) -> tuple[_StepPlan, Arrays]:
        trained: list[Any] = [p.requires_grad for p in self._parameters]  # and all else that its plan depends on
        if self._accumulate > 1 and self._group is None:
            trained += self._calls_in_update(), *[each._accumulation.summed for each in self._optimizers]
        plan: Any = None if kwargs else self._cache.find((native.signature(args), None, *trained))
        if plan is None:
            try:
                args, static = arguments.split(args, kwargs)
            except (TypeError, ValueError):
                with checks.blaming("train_step"):
                    raise
            plan = self._plan_for(args, trained, static)
        if plan.is_probe:
            return plan.run_call(args, self._cache.find, partial(self._plan_for, args, trained), run)[:2]
        return plan, run(plan, args)

    def _plan_for(self, arrays: Arrays, trained: list[Any], static: StaticArguments | None) -> _StepPlan:
        key = native.signature(arrays), static, *trained
        return self._cache.plan(key, arrays, self._trace, partial(_StepPlan, self))

    def _calls_in_update(self) -> int:
        """Those whose gradients the next call's update takes, or 0 if that only adds to the sums."""
        calls = self._optimizers[0]._accumulation.calls + 1
        return calls if calls >= self._accumulate else 0

    def _train(self, plan: _StepPlan, arrays: Arrays) -> Arrays:
        """Counts the call beforehand, since Ctrl-C can arrive only once the program has run."""
        if self._accumulate > 1:
            return self._train_accumulating(plan, arrays)
        for each in self._optimizers:
            if each._schedules:
                each._follow_schedules()
        for each in self._optimizers:
            each._updates[0] += 1
        try:
            return self._run(plan, arrays)
        except BaseException as error:
            for each in self._optimizers if _was_undone(error) else ():
                each._updates[0] -= 1
            raise

    def _train_accumulating(self, plan: _StepPlan, arrays: Arrays) -> Arrays:
        before = [
            (each, each._updates[0], each._accumulation.calls, each._accumulation.summed) for each in self._optimizers
        ]
        try:
            for number, each in enumerate(self._optimizers):
                if plan.summed is None:
                    each._follow_schedules()
                    each._updates[0] += 1
                    each._accumulation.clear()
                else:
                    each._accumulation.calls += 1
                    each._accumulation.summed = plan.summed[number]
            return self._run(plan, arrays)
        except BaseException as error:
            for each, count, calls, summed in before if _was_undone(error) else ():
                each._updates[0], each._accumulation.calls, each._accumulation.summed = count, calls, summed
            raise

    def _run(self, plan: _StepPlan, arrays: Arrays) -> Arrays:
        last_run = self._last_run
        if plan.members is not last_run.members or last_run.claimed_at != clock.now:
            last_run.claim(plan.members)
        try:
            outputs = plan.program.run(
                arrays if plan.input_dtypes is None else plan.convert_inputs(arrays), self._workspace
            )
        except BaseException as error:  # a rejected first step takes back the moments made for it
            for optimizer, state in plan.states_before if _was_undone(error) else ():
                optimizer._state = state
                optimizer._end_plans()
            raise
        finally:
            plan.states_before.clear()  # its copies for other sizes share the list
        last_run.report, last_run.changes, self._last_program = plan.report, last_run.changes + 1, plan.program
        return outputs

    def _trace(self, call: Call) -> Trace:
        dtype = min(p.dtype for p in self._parameters)
        inputs = [arguments.input_for(x, dtype) for x in call.arrays]
        made = trace(self._traced_loss, inputs, dtype, call.static, symbols=call.symbols, is_watched=call.is_watched)
        if not made.is_partial and made.tracer.parameters.keys().isdisjoint(self._parameters):
            raise ValueError("train_step: loss uses none of the optimizer's parameters, so it would train nothing")
        casts.hoist(made.graph, made.outputs, floats_too=False)
        return made

    def _traced_loss(self, /, *args: Any, **kwargs: Any) -> Any:
        calls = tracing()
        tracer, run_loss = calls.tracer, lambda: self._loss(*args, **kwargs)
        tracer.graph.winograd, tracer.graph.precision = self._winograd, self._precision
        for each in self._optimizers:
            calls.guards.watch(each, each._params)
        with reporting_reads(), tracer.users_code(tracer.dtype, self._optimizers[0]._stream):
            result = calls.run_users_code(run_loss, "train_step: the result of loss", self._loss)
        loss = result[0] if isinstance(result, (tuple, list)) and result else result
        if not isinstance(loss, Traced) or loss.shape or loss.dtype.kind != "f":
            given = f"{loss.dtype} of shape {loss.shape}" if isinstance(loss, Traced) else type(loss).__name__
            raise ValueError(
                "train_step: loss must return a float scalar, such as a mean, or a tuple that starts with one; "
                f"got {given}"
            )
        return result

    def _add_updates(self, gradients: dict[Parameter, Gradient]) -> None:
        graph = current()
        if self._clip_norm is not None:
            updates.clip(graph.hold(np.array(self._clip_norm)), *(grad.values for grad in gradients.values()))
        for each in self._optimizers:
            each._add_updates(graph, {index: gradients[p] for index, p in enumerate(each._params) if p in gradients})

    def _step_in_group(self, group: Group, args: Arrays, kwargs: dict[str, Any]) -> Any:
        """Every rank raises if one must, and then none has changed."""
        running_state, rows, problem = list[tuple[np.ndarray, np.ndarray]](), 0, None

        def run(plan: _StepPlan, arrays: Arrays) -> Arrays:
            gradients = {id(p._storage) for p in plan.written}
            running_state[:] = [(array, array.copy()) for array in plan.program.written if id(array) not in gradients]
            outputs = self._run(plan, arrays)
            for parameter in self._parameters:
                parameter._grad = parameter._storage_view if id(parameter._storage) in gradients else None
            return outputs

        try:
            rows = _rows(next(iter([*args, *kwargs.values()]), None))
            plan, outputs = self._plan_and_run(args, kwargs, run)
        except Exception as error:
            problem = error
        try:
            group._average_or_raise("train_step", self._parameters, rows, problem)
        except Exception:
            for array, before in running_state:
                array[...] = before
            raise
        if self._accumulate > 1:  # the ranks sum the same averages, so any one's checkpoint resumes them all
            for each in self._optimizers:
                each._accumulation.add_grads(each._params, self._accumulate)
            if self._optimizers[0]._accumulation.calls:
                return plan.pack(outputs)
        if self._clip_norm is not None:
            clip_grad_norm(self._parameters, self._clip_norm)
        for each in self._optimizers:
            each.step()
        return plan.pack(outputs)


def _was_undone(error: BaseException) -> bool:
    """Ctrl-C in a host node undoes the run, as any error does. Elsewhere it waits for the end."""
    return isinstance(error, Exception) or host.was_raised_in_node(error)


def _rows(first_argument: Any) -> int:
    try:
        return len(first_argument)
    except TypeError:
        raise TypeError("train_step: with a group, the first argument must be an array of this rank's rows") from None
