"""Finds the stage for a call of a model, or traces it."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from fastops._compile.liveness import count_readers
from fastops._core import native
from fastops._run import arguments
from fastops._run.arguments import StaticArguments
from fastops._run.calls import every_tap, find_taps
from fastops._run.model import Arrays, Model, debug_logger, size_info
from fastops._run.model_trace import Frozen, ModelTrace, is_traced
from fastops._run.reads import TracedPlans
from fastops._run.stage import Results, Stage
from fastops._run.vetting import Vetting
from fastops._support import checks
from fastops._support.arrays import FLOAT64
from fastops._trace import structure
from fastops._trace.traced import Traced


class Planner:
    """Of one model. Its stages keep what backward needs, unless they are `frozen` or not to `keep`."""

    def __init__(self, name: str, frozen: Frozen | None = None, keeps: bool = True) -> None:
        self._frozen, self._keeps = frozen, keeps and frozen is None
        self._stages: TracedPlans[Stage] = TracedPlans(name)
        self._vetting = Vetting(name)

    def first_stage(
        self, model: Model, args: Arrays, kwargs: dict[str, Any] | None, taps: tuple[str, ...]
    ) -> tuple[Stage, Arrays, StaticArguments | None]:
        """Checks the arguments and plans for them. Nothing else changes."""
        stage = None if kwargs else self._stages.find((native.signature(args), None, taps, 0))
        if stage is not None:
            return stage, args, None
        arrays, form = model._clean_arguments(args, kwargs or {})
        return self.stage(model, form, taps, arrays, 0), arrays, form

    def stage(
        self, model: Model, form: StaticArguments | None, taps: tuple[str, ...], arrays: Arrays, index: int
    ) -> Stage:
        """The one after `index` NumPy layers, for arrays that have a signature."""
        key = (native.signature(arrays), form, taps, index)
        stage = self._stages.find(key)
        if stage is None:
            trace = self._vetting.trace(lambda: self._record(model, arrays, form, taps, index))
            passed = _passed_on(trace) if trace.cut or index else {}
            kinds = [(y.shape, y.dtype if y.dtype.kind == "f" else None) for y in trace.exits]
            stage = Stage(trace, arrays, Results(*trace.forms, kinds), passed, self._keeps, is_first=not index)
            if form is not None:
                stage.is_argument = tuple(not is_float for is_float in form.floats)
            self._stages.add(key, stage, form)
            _log_sizes(trace)
        return stage

    def _record(
        self, model: Model, arrays: Arrays, form: StaticArguments | None, taps: tuple[str, ...], index: int
    ) -> ModelTrace:
        trace = ModelTrace(model.dtype if model._is_module else FLOAT64)
        opaque = self._frozen is not None and model._is_custom  # a predictor runs its forward; a runner is run by that

        def walk() -> None:
            trace.watch(model, "")
            tapped = find_taps(model, taps, opaque)
            trace.entries = [as_entry(trace, x, model) for x in arrays]
            trace.cuts_ahead = index
            args, kwargs = ((trace.stand_in(),), {}) if index else arguments.join(form, trace.entries)
            result = trace.child(model, *args) if opaque else trace.run(model, args, kwargs)
            main = structure.LEAF if trace.cut else structure.flatten(result, trace.exits, is_traced)
            found = trace.tap_results(tapped, 0)
            found = found if trace.cut or index else every_tap(found, taps)
            trace.forms = main, {key: structure.flatten(y, trace.exits, is_traced) for key, y in found.items()}

        with trace.serving(self._frozen) if self._frozen else nullcontext():
            trace.record(walk)
        trace.finish(model.dtype, floats_too=not model._is_module)
        return trace


def as_entry(trace: ModelTrace, x: np.ndarray | None, model: Model) -> Traced | None:
    """Only a Module has a use for integers and bools. Other layers follow the function rule."""
    if model._is_module or x is None:
        return arguments.as_input(trace, x, trace.dtype)
    if trace.holds_modules and x.dtype.kind != "f":
        return arguments.as_input(trace, x, model.dtype)
    return Traced(trace.graph.input(x.shape, checks.compute_dtype([x])))


def _passed_on(trace: ModelTrace) -> dict[int, int]:
    """The entry that each exit is, if it is one. Entries that nothing else reads are no inputs of the graph."""
    places = {id(entry): index for index, entry in enumerate(trace.entries)}
    passed = {index: places[id(each)] for index, each in enumerate(trace.exits) if id(each) in places}
    read = count_readers(trace.graph.nodes, [y for index, y in enumerate(trace.outputs) if index not in passed])
    trace.graph.inputs = [x if x and read[x] else None for x in trace.graph.inputs]
    return passed


def _log_sizes(trace: ModelTrace) -> None:
    if logger := debug_logger():
        layers = {trace.paths[id(layer)]: layer for layer, _ in trace.log}
        for path, x in trace.input_shapes.items():
            if path in layers:
                logger.debug("%s", size_info(layers[path].name, layers[path]._sizes_for(x, trace.output_shapes[path])))
