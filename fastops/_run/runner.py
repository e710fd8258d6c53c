"""Runs one model: keeps its plans and arenas, and holds callers to one backward for each forward."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import ref

import numpy as np

from fastops._core import native
from fastops._plan.pipeline import Pipeline
from fastops._run.calls import Calls, find_taps, tap_keys
from fastops._run.model import Arrays, Model, is_inside
from fastops._run.planner import Planner
from fastops._run.reads import Reads
from fastops._run.relay import Relay
from fastops._run.stage import Stage
from fastops._support import checks, clock
from fastops._support.arrays import aligned_empty
from fastops._trace.structure import LEAF, match

NO_FORWARD = "each forward permits one backward, and there is no forward left"
KEPT_NOTHING = "its last forward ran inside a predictor, which keeps nothing for it"


class KeptNothing(RuntimeError):
    """A NumPy layer's forward has asked a child for a backward."""


class Owner:
    """What last ran a layer is its `_owner`, and answers for its sizes and pipelines."""

    def __init__(self, name: str) -> None:
        self.gate = native.Gate(name)
        self.last: Any = None  # the shapes and pipelines of the last forward
        self.runs = 0
        self.members: dict[str, ref[Model]] = {}
        self.claimed_at = -1  # the clock when it was last found to own them

    def claim(self, members: dict[str, ref[Model]]) -> None:
        """Call it inside the gate, before each run."""
        if self.claimed_at == (now := clock.now) and members == self.members:
            self.members = members
            return
        layers = {path: vars(layer) for path, member in members.items() if (layer := member()) is not None}
        for owner in {attributes.get("_owner") for attributes in layers.values()} - {None, self}:
            assert owner is not None
            with owner.gate:
                owner.dismiss("one of its layers has run on its own, or in another model, since the forward")
                owner.claimed_at = -1
        for member in self.members.values():  # a layer that was taken out no longer counts as part of the model
            if getattr(former := member(), "_owner", None) is self:
                vars(former)["_owner"] = None
        for path, attributes in layers.items():
            attributes.update(_owner=self, _owner_key=path)
        self.members, self.claimed_at = members, now

    def dismiss(self, reason: str) -> None:
        """Withdraws the permission for a backward."""

    def shapes(self, path: str) -> Any:
        """The shapes of a layer's input and output in the last forward, or None."""
        if self.last is None or path not in (outputs := self.last.output_shapes):
            return None
        return [self.last.input_shapes.get(path, ()), outputs[path]]

    def need_reset_bwd(self) -> bool:
        return self.last is None or self.last.need_reset_bwd

    def pipeline(self, path: str, direction: str) -> Pipeline:
        """The primitives that a layer, or any layer inside it, has a part in."""
        return Pipeline(p for p in getattr(self.last, direction, ()) if any(is_inside(key, path) for key in p.layers))


class Runner(Owner):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._planner, self._lean_planner = Planner(name), Planner(name, keeps=False)
        self._workspace = native.Workspace()
        self._arenas: dict[int, np.ndarray] = {}  # what each stage saves; each grows to the largest need
        self._first_arena = 0  # or -1, the spare one
        self._kept: Any = None  # while a backward is permitted: the saved arena, or for a Relay ()
        self._reads: Reads
        self._why_not = NO_FORWARD

    def forward(
        self, model: Model, args: Arrays, kwargs: dict[str, Any] | None, taps: Any, lean: native.Workspace | None = None
    ) -> Any:
        """With `lean` it works there, and keeps nothing."""
        keys, planner = () if taps is None else tap_keys(taps), self._planner if lean is None else self._lean_planner
        with self.gate:
            stage, arrays, _ = planner.first_stage(model, args, kwargs, keys)
            if stage.members is not self.members or self.claimed_at != clock.now:
                self.claim(stage.members)
            plan: Stage | Relay = stage
            if lean is None and stage.cut is None and stage.program.checks and self._kept is not None:
                # A check may fail, and must then leave the earlier forward its backward.
                outputs, kept = self._run_stage(stage, arrays, ~self._first_arena, None)
                self._first_arena = ~self._first_arena
            else:
                self._kept, self._why_not = None, NO_FORWARD if lean is None else KEPT_NOTHING
                if stage.cut is None:
                    outputs, kept = self._run_stage(stage, arrays, self._first_arena, lean)
                else:
                    plan, kept = Relay(), ()
                    outputs = self._run_relay(plan, planner, model, stage, arrays, keys, lean)
            self.runs += 1
            self.last, self._reads, self._kept = plan, stage.reads, kept if lean is None else None
        return plan.results.pack(outputs, taps is not None)

    def _arena(self, number: int, stage: Stage) -> np.ndarray:
        nbytes = stage.program.saved_bytes
        if number not in self._arenas or len(self._arenas[number]) < nbytes:
            self._arenas.pop(number, None)  # before its replacement is made
            self._arenas[number] = aligned_empty((nbytes,), np.dtype(np.uint8))
        return self._arenas[number]

    def _run_stage(self, stage: Stage, arrays: Arrays, arena: int, lean: native.Workspace | None) -> tuple[Arrays, Any]:
        """Its outputs, and the arena that it has saved to."""
        if lean is not None:
            return stage.forward(arrays, None, lean), None
        return stage.forward(arrays, saved := self._arena(arena, stage), self._workspace), saved

    def _run_relay(
        self, relay: Relay, planner: Planner, model: Model, first: Stage, arrays: Arrays, taps: tuple[str, ...],
        lean: native.Workspace | None,
    ) -> Arrays:  # fmt: skip
        before: list[tuple[np.ndarray, np.ndarray]] = []  # a late stage may reject its input after an early one has run

        def run_stage(stage: Stage, arrays: Arrays, number: int) -> tuple[Arrays, Any]:
            before.extend((array, array.copy()) for array in stage.program.written)
            return self._run_stage(stage, arrays, number, lean)

        try:
            return relay.run(first, arrays, taps, partial(planner.stage, model, None, taps), run_stage)
        except BaseException:
            for array, copy in reversed(before):
                array[...] = copy
            raise

    def dismiss(self, reason: str) -> None:
        if self._kept is not None:
            self.forbid_backward(reason)

    def forbid_backward(self, reason: str) -> None:
        self._kept, self._why_not = None, reason

    def backward(self, model: Model, dy: Any, wanted: bool | tuple[bool, ...], accumulate: bool, taps: Any) -> Arrays:
        """A gradient or None for each of the forward's arrays."""
        with self.gate:
            if self._kept is not None and self._reads.checked_at != clock.now and not self._reads.has_its_arrays():
                self.dismiss("one of its parameters has changed dtype since the forward")
            kept, plan = self._kept, self.last
            if kept is None:
                error = KeptNothing if self._why_not is KEPT_NOTHING else RuntimeError
                raise error(f"{model.name}: cannot run backward: {self._why_not}")
            if type(plan) is Relay and not plan.is_current():
                raise RuntimeError(
                    f"{model.name}: cannot run backward: since the forward, a custom layer has run or changed mode"
                )
            if not isinstance(wanted, tuple):
                wanted = plan.is_argument if wanted else (False,) * len(plan.is_argument)
            try:
                if taps is None and dy is not None and plan.results.form is LEAF and not plan.results.taps:
                    prepared = plan.prepare_backward((dy,), model._gradient_names, wanted, accumulate)
                else:
                    prepared = plan.prepare_backward(*self._seeds(model, dy, taps), wanted, accumulate)
            except (TypeError, ValueError):
                with checks.blaming(f"{model.name}.backward"):
                    raise
            self._kept, self._why_not = None, NO_FORWARD
            return plan.backward(prepared, kept, self._workspace)

    def _seeds(self, model: Model, dy: Any, taps: Any) -> tuple[Arrays, Arrays]:
        """A gradient or None for each output, and their names."""
        taps, results = {} if taps is None else taps, self.last.results
        if not isinstance(taps, Mapping):
            raise TypeError(f"taps must be a dict of dotted keys and gradients, got {type(taps).__name__}")
        for key in taps:
            if key not in results.taps:
                find_taps(model, [key])
                raise ValueError(
                    f"taps: {key!r} must be among the taps of the forward, which were {list(results.taps)}"
                )
        named = match(results.form, dy, model._gradient_names[0])
        named += [leaf for key, form in results.taps.items() for leaf in match(form, taps.get(key), f"taps[{key!r}]")]
        if all(seed is None for _, seed in named):
            raise TypeError("dy must be an array, unless taps holds a gradient; got None")
        return tuple(seed for _, seed in named), tuple(name for name, _ in named)


class Lean(Calls):
    """Inside a predictor's NumPy layer, built-in layers work in the predictor's memory."""

    def __init__(self, workspace: native.Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def call(self, layer: Model, args: Arrays, kwargs: dict[str, Any], taps: Any) -> Any:
        return layer._run_as_model(args, kwargs, taps, self._workspace)
