"""One call of a model that holds NumPy layers: its stages take turns with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastops._core import native
from fastops._run import arguments
from fastops._run.arguments import Arrays
from fastops._run.calls import Cut, every_tap, ran_twice
from fastops._run.last_run import Report
from fastops._run.stage import Results, Stage
from fastops._support import checks
from fastops._support.arrays import Shape
from fastops._trace.structure import Structure, match
from fastops.layers import tuples
from fastops.parameter import Parameter

NextStage = Callable[[Arrays, int], Stage]  # for these entries, after so many NumPy layers


class NumPyLayer(Protocol):
    @property
    def forward(self) -> Callable[..., Any]: ...
    @property
    def backward(self) -> Callable[..., Any]: ...
    @property
    def need_reset_bwd(self) -> bool: ...
    def parameters(self) -> list[Parameter]: ...
    def _run_marks(self) -> list[Any]: ...


def checked(cut: Cut, method: str, result: Any) -> np.ndarray:
    with checks.blaming(cut.label):
        tuples.check_result(result, cut.feeds_built_in and method == "forward")
        return arguments.native_array(f"the result of {method}", result)


class _Handover(NamedTuple):
    """A NumPy layer's forward."""

    layer: NumPyLayer
    marks: list[Any]
    x_shape: Shape
    gave_tuple: bool


class Relay:
    """After `run` it offers what a Stage does."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._handovers: list[_Handover] = []
        self._sources: list[tuple[int, int]] = []  # the stage and the exit of each output
        self.results: Results

    def run(
        self,
        stage: Stage,
        arrays: Arrays,
        taps: Sequence[str],
        next_stage: NextStage,
        run_stage: Callable[[Stage, Arrays, int], Arrays],
        run_layer: Callable[[Cut, np.ndarray], Any] | None = None,
    ) -> Arrays:
        """The model's results and then its taps."""
        callers = arrays[0]
        self._dx_kind = callers.shape, checks.compute_dtype([callers])
        exits: list[list[Any]] = []
        tapped: dict[str, tuple[Structure, list[tuple[int, int]]]] = {}
        while True:
            number = len(self.stages)
            outputs = run_stage(stage, arrays, number)
            self.stages.append(stage)
            exits.append([arrays[stage.passed[i]] if i in stage.passed else y for i, y in enumerate(outputs)])
            places = iter(range(handed := _handed_on(stage), len(outputs)))
            for key, form in stage.results.taps.items():
                if key in tapped:
                    raise ran_twice(key)
                tapped[key] = form, [(number, next(places)) for _ in match(form, None, "")]
            if stage.cut is None:
                break
            x = exits[-1][0]
            if run_layer is None and np.may_share_memory(x, callers):  # the layer may keep it for backward
                x = x.copy(order="K")
            arrays = (checked(stage.cut, "forward", (run_layer or self._hand_over)(stage.cut, x)), *exits[-1][1:handed])
            stage = next_stage(arrays, number + 1)
        tapped = every_tap(tapped, taps)
        self._sources = [(number, place) for place in range(handed)]
        self._sources += [source for _, sources in tapped.values() for source in sources]
        # A NumPy layer may keep what it was given and what it returned, so the caller gets copies.
        outputs = tuple(
            exits[n][i].copy(order="K") if i in self.stages[n].passed else exits[n][i] for n, i in self._sources
        )
        kinds = [(y.shape, checks.compute_dtype([y])) for y in outputs]
        self.results = Results(stage.results.structure, {key: form for key, (form, _) in tapped.items()}, [*kinds])
        return outputs

    def _hand_over(self, cut: Cut, x: np.ndarray) -> Any:
        layer = cut.layer()
        assert layer is not None
        result = tuples.forward_on_own(layer, x)
        self._handovers.append(_Handover(layer, layer._run_marks(), x.shape, isinstance(result, tuple)))
        return result

    @property
    def reports(self) -> list[Report]:
        return [stage.report for stage in self.stages]

    @property
    def is_argument(self) -> tuple[bool, ...]:
        return self.stages[0].is_argument

    def is_current(self) -> bool:
        return all(each.layer._run_marks() == each.marks for each in self._handovers)

    def prepare_backward(self, seeds: Arrays, names: Sequence[str], wanted: tuple[bool, ...], accumulate: bool) -> Any:
        return self.results.clean_seeds(seeds, names), wanted, accumulate

    def backward(self, prepared: Any, arenas: dict[int, np.ndarray], workspace: native.Workspace) -> Arrays:
        """`arenas` has what each stage has saved."""
        seeds, first_wanted, accumulate = prepared
        wanted = self._wanted_entries(first_wanted)
        given: list[list[Any]] = [[None] * len(stage.outputs) for stage in self.stages]
        for (number, place), seed in zip(self._sources, seeds):
            given[number][place] = seed
        if not accumulate:  # from here on each stage adds, since several may share a Parameter
            for parameter in [
                *self.stages[0].parameters,
                *(p for each in self._handovers for p in each.layer.parameters()),
            ]:
                parameter._grad = None
        for number in reversed(range(len(self.stages))):
            gradients = self._stage_backward(number, given[number], wanted[number], arenas[number], workspace)
            if number:
                dx = self._layer_backward(number - 1, gradients[0], wanted[number - 1], accumulate)
                given[number - 1][: len(gradients)] = dx, *gradients[1:]
        self._handovers = []
        if gradients[0] is None:
            return (np.zeros(*self._dx_kind) if wanted[0][0] and self.stages[0].takes_gradient[0] else None,)
        return (np.array(gradients[0]),)  # a NumPy layer may hand back its dy

    def _wanted_entries(self, first: tuple[bool, ...]) -> list[tuple[bool, ...]]:
        wanted = [first]
        for stage, handover in zip(self.stages, self._handovers):
            exits = [_wants_exit(stage, wanted[-1], place) for place in range(_handed_on(stage))]
            wanted.append((exits[0] or any(p.requires_grad for p in handover.layer.parameters()), *exits[1:]))
        return wanted

    def _stage_backward(
        self, number: int, given: list[Any], wanted: tuple[bool, ...], saved: np.ndarray, workspace: native.Workspace
    ) -> list[Any]:
        stage, gradients = self.stages[number], list[Any]([None] * len(wanted))
        seeds = tuple(None if place in stage.passed else seed for place, seed in enumerate(given))
        stage.report.backward = []
        if any(seed is not None for seed in seeds):
            prepared = stage.prepare_backward(seeds, ["dy"] * len(seeds), wanted, True)
            gradients = list(stage.backward(prepared, saved, workspace))
        if stage.cut and not self._handovers[number].layer.need_reset_bwd:
            stage.report.backward = [*stage.at_cut, *stage.report.backward]
        for place, entry in stage.passed.items():
            if given[place] is not None and wanted[entry]:
                gradients[entry] = given[place] if gradients[entry] is None else gradients[entry] + given[place]
        return gradients

    def _layer_backward(self, number: int, dy: Any, wanted: tuple[bool, ...], accumulate: bool) -> np.ndarray | None:
        if dy is None:
            return None
        stage, (layer, _, x_shape, gave_tuple) = self.stages[number], self._handovers[number]
        need_dx = _wants_exit(stage, wanted, 0)
        shared = {} if accumulate else {p: p._grad.copy() for p in layer.parameters() if p._grad is not None}
        dx = layer.backward(tuple(dy) if gave_tuple else dy, need_dx=need_dx, accumulate=accumulate)
        for parameter, earlier in shared.items():
            parameter.grad = earlier if parameter._grad is None else earlier + parameter._grad
        if not need_dx:
            return None
        assert stage.cut is not None
        dx = checked(stage.cut, "backward", dx)
        with checks.blaming(stage.cut.label):
            checks.same_shape("the result of backward", dx.shape, x_shape, like="x")
        return dx


def _handed_on(stage: Stage) -> int:
    """How many of a stage's exits are not taps."""
    return len(stage.outputs) - sum(len(match(form, None, "")) for form in stage.results.taps.values())


def _wants_exit(stage: Stage, wanted: tuple[bool, ...], place: int) -> bool:
    if place in stage.passed:
        return wanted[stage.passed[place]]
    return any(p.requires_grad for p in stage.learned) or any(x and want for x, want in zip(stage.graph.inputs, wanted))
