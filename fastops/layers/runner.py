"""Runs one model's plans: keeps their arenas, and holds callers to one backward for each forward."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastops._core import native
from fastops._ops.host import LOG, Log
from fastops._run.arguments import Arrays
from fastops._run.calls import Calls
from fastops._run.last_run import NO_FORWARD, LastRun
from fastops._run.stage import Results, Stage, Stages
from fastops._support import checks, clock
from fastops._support.arrays import aligned_empty
from fastops._trace.structure import LEAF, match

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
        self.plan: Stage | None = None  # of the last forward
        self.log: Log | None = None  # of its host nodes, if it has any
        self._workspace = native.Workspace()
        self._arenas: dict[int, np.ndarray] = {}  # what forward saves for backward; each grows to the largest need
        self._current = 0  # or 1, the spare one

    def forward(self, stage: Stage, arrays: Arrays, lean: Lean | None) -> Arrays:
        """Call it inside the gate."""
        last_run = self.last_run
        if stage.members is not last_run.members or last_run.claimed_at != clock.now:
            last_run.claim(stage.members)
        if lean is not None:
            last_run.no_backward = KEPT_NOTHING
            outputs = stage.forward(arrays, None, lean.workspace)
        elif stage.program.may_fail and last_run.no_backward is None:  # it must then leave the earlier one its backward
            outputs = stage.forward(arrays, self._arena(1 - self._current, stage), self._workspace)
            self._current = 1 - self._current
        else:
            last_run.no_backward = NO_FORWARD
            outputs = stage.forward(arrays, self._arena(self._current, stage), self._workspace)
        self.plan, self.log, last_run.report, last_run.changes = stage, None, stage.report, last_run.changes + 1
        last_run.no_backward = None if lean is None else KEPT_NOTHING
        return outputs

    def _arena(self, number: int, stage: Stage) -> np.ndarray:
        nbytes = stage.program.saved_bytes
        if number not in self._arenas or len(self._arenas[number]) < nbytes:
            if self._arenas.pop(number, None) is not None:  # it goes before its replacement is made
                nbytes = native.with_headroom(nbytes)
            self._arenas[number] = aligned_empty((nbytes,), np.dtype(np.uint8))
        return self._arenas[number]

    def backward(
        self, name: str, dy_name: str, dy: Any, wanted: bool | tuple[bool, ...], accumulate: bool, taps: Any
    ) -> Arrays:
        """A gradient or None for each of the forward's arrays."""
        last_run = self.last_run
        with last_run.gate:
            plan, log = self.plan, self.log
            guards = plan and plan.guards
            if guards and guards.checked_at != clock.now and not guards.has_its_arrays():
                last_run.dismiss("one of its parameters has changed dtype since the forward")
            if plan is None or last_run.no_backward:
                error = KeptNothing if last_run.no_backward is KEPT_NOTHING else RuntimeError
                raise error(f"{name}: cannot run backward: {last_run.no_backward}")
            if log and not all(each.is_current() for each in log.handovers.values()):
                raise RuntimeError(
                    f"{name}: cannot run backward: since the forward, a custom layer has run or changed mode"
                )
            if not isinstance(wanted, tuple) or len(wanted) < len(plan.is_argument):  # as a sparse matrix has parts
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
            if log is None:
                return plan.backward(prepared, self._arenas[self._current], self._workspace)
            log.accumulates, self.log, token = accumulate, None, LOG.set(log)
            try:
                return plan.backward(prepared, self._arenas[self._current], self._workspace)
            finally:
                LOG.reset(token)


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
