"""Runs one model's stages: keeps their arenas, and holds callers to one backward for each forward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastops._core import native
from fastops._run.arguments import Arrays
from fastops._run.calls import Calls
from fastops._run.guards import Guards
from fastops._run.last_run import NO_FORWARD, LastRun
from fastops._run.stage import Results, Stage, Stages
from fastops._support import checks, clock
from fastops._support.arrays import aligned_empty
from fastops._trace.structure import LEAF, match
from fastops.layers.relay import NextStage, Relay

KEPT_NOTHING = "its last forward ran inside a predictor, which keeps nothing for it"


class KeptNothing(RuntimeError):
    """A NumPy layer's forward has asked a child for a backward."""


class Lean(Calls):
    """Inside a predictor's NumPy layer, built-in layers work in the predictor's memory, and keep nothing."""

    def __init__(self, workspace: native.Workspace) -> None:
        super().__init__()
        self.workspace = workspace


class Runner:
    def __init__(self, name: str) -> None:
        self.last_run = LastRun(name)
        self.stages, self.lean_stages = Stages(name, keeps=True), Stages(name, keeps=False)
        self.plan: Stage | Relay | None = None  # of the last forward
        self._guards: Guards | None = None
        self._workspace = native.Workspace()
        self._arenas: dict[int, np.ndarray] = {}  # what each stage saves for backward; each grows to the largest need
        self._first_arena = 0  # or -1, the spare one

    def forward(self, stage: Stage, arrays: Arrays, lean: Lean | None) -> Arrays:
        """Runs a model that is one stage. Call it inside the gate."""
        last_run = self.last_run
        if stage.members is not last_run.members or last_run.claimed_at != clock.now:
            last_run.claim(stage.members)
        if lean is None and stage.program.checks and last_run.no_backward is None:
            # A check may fail, and must then leave the earlier forward its backward.
            outputs = stage.forward(arrays, self._arena(~self._first_arena, stage), self._workspace)
            self._first_arena = ~self._first_arena
        else:
            last_run.no_backward = NO_FORWARD
            outputs = self._run_stage(stage, arrays, self._first_arena, lean)
        self._finish(stage, stage.guards, lean)
        return outputs

    def relay(
        self, first: Stage, arrays: Arrays, taps: Sequence[str], next_stage: NextStage, lean: Lean | None
    ) -> tuple[Relay, Arrays]:
        """As `forward`, for a model with NumPy layers."""
        before: list[tuple[np.ndarray, np.ndarray]] = []  # a late stage may reject its input after an early one has run

        def run_stage(stage: Stage, arrays: Arrays, number: int) -> Arrays:
            before.extend((array, array.copy()) for array in stage.program.written)
            return self._run_stage(stage, arrays, number, lean)

        self.last_run.claim(first.members)
        self.last_run.no_backward, relay = NO_FORWARD, Relay()
        try:
            outputs = relay.run(first, arrays, taps, next_stage, run_stage)
        except BaseException:
            for array, copy in reversed(before):
                array[...] = copy
            raise
        self._finish(relay, first.guards, lean)
        return relay, outputs

    def _finish(self, plan: Stage | Relay, guards: Guards | None, lean: Lean | None) -> None:
        last_run, self.plan, self._guards = self.last_run, plan, guards
        last_run.reports, last_run.changes = plan.reports, last_run.changes + 1
        last_run.no_backward = None if lean is None else KEPT_NOTHING

    def _arena(self, number: int, stage: Stage) -> np.ndarray:
        nbytes = stage.program.saved_bytes
        if number not in self._arenas or len(self._arenas[number]) < nbytes:
            if self._arenas.pop(number, None) is not None:  # it goes before its replacement is made
                nbytes = native.with_headroom(nbytes)
            self._arenas[number] = aligned_empty((nbytes,), np.dtype(np.uint8))
        return self._arenas[number]

    def _run_stage(self, stage: Stage, arrays: Arrays, arena: int, lean: Lean | None) -> Arrays:
        if lean is not None:
            return stage.forward(arrays, None, lean.workspace)
        return stage.forward(arrays, self._arena(arena, stage), self._workspace)

    def backward(
        self, name: str, dy_name: str, dy: Any, wanted: bool | tuple[bool, ...], accumulate: bool, taps: Any
    ) -> Arrays:
        """A gradient or None for each of the forward's arrays."""
        last_run = self.last_run
        with last_run.gate:
            plan, guards = self.plan, self._guards
            if guards and guards.checked_at != clock.now and not guards.has_its_arrays():
                last_run.dismiss("one of its parameters has changed dtype since the forward")
            if plan is None or last_run.no_backward:
                error = KeptNothing if last_run.no_backward is KEPT_NOTHING else RuntimeError
                raise error(f"{name}: cannot run backward: {last_run.no_backward}")
            if isinstance(plan, Relay) and not plan.is_current():
                raise RuntimeError(
                    f"{name}: cannot run backward: since the forward, a custom layer has run or changed mode"
                )
            if not isinstance(wanted, tuple):
                wanted = plan.is_argument if wanted else (False,) * len(plan.is_argument)
            try:
                if taps is None and dy is not None and plan.results.structure is LEAF and not plan.results.taps:
                    prepared = plan.prepare_backward((dy,), (dy_name,), wanted, accumulate)
                else:
                    prepared = plan.prepare_backward(*_seeds(plan.results, dy_name, dy, taps), wanted, accumulate)
            except (TypeError, ValueError):
                with checks.blaming(f"{name}.backward"):
                    raise
            last_run.no_backward = NO_FORWARD
            if isinstance(plan, Relay):
                return plan.backward(prepared, self._arenas, self._workspace)
            return plan.backward(prepared, self._arenas[self._first_arena], self._workspace)


def _seeds(results: Results, dy_name: str, dy: Any, taps: Any) -> tuple[Arrays, Arrays]:
    """A gradient or None for each output, and their names."""
    taps = {} if taps is None else taps
    if not isinstance(taps, Mapping):
        raise TypeError(f"taps must be a dict of dotted keys and gradients, got {type(taps).__name__}")
    for key in taps:
        if key not in results.taps:
            raise ValueError(f"taps: {key!r} must be among the taps of the forward, which were {list(results.taps)}")
    named = match(results.structure, dy, dy_name)
    named += [leaf for key, form in results.taps.items() for leaf in match(form, taps.get(key), f"taps[{key!r}]")]
    if all(seed is None for _, seed in named):
        raise TypeError("dy must be an array, unless taps holds a gradient; got None")
    return tuple(seed for _, seed in named), tuple(name for name, _ in named)
