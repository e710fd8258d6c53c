"""Runs one model: keeps its plans and arenas, and holds callers to one backward for each forward."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fastops import _checks
from fastops._core import native
from fastops._plan.pipeline import Pipeline
from fastops._plan.plan import remember
from fastops._run import clock, randomness
from fastops._run.chain import build_stage
from fastops._run.compiled import Arrays, Memory
from fastops._run.wiring import Wiring, child_path, fingerprint, tap_keys

if TYPE_CHECKING:
    from fastops.layers.base import Layer

KEPT_WIRINGS = 2  # training and eval
KEPT_TAP_SETS = 4
NO_FORWARD = "each forward permits one backward, and there is no forward left"


class Runner:
    """The runner that last ran a layer is its `_owner`, and answers for its sizes and pipelines."""

    def __init__(self, name: str) -> None:
        self._gate, self._memory = native.Gate(name), Memory()
        self._wirings: dict[Any, tuple[Wiring, dict[tuple[str, ...], Any]]] = {}  # each with its stages, by taps
        self._wiring: Wiring  # the one in use, from the first forward on
        self._stages: dict[tuple[str, ...], Any] = {}
        self._checked_at = -1  # the clock when the model was last found to match `_stages`, and claimed
        self._kept: Any = None  # for backward, while one is permitted
        self._why_not = NO_FORWARD
        self._plan: Any = None  # of the last forward
        self.runs = 0

    def forward(self, model: Layer, arrays: Arrays, taps: Any) -> Any:
        keys = () if taps is None else tap_keys(taps)
        with self._gate:
            stage = self._stages.get(keys) if self._checked_at == clock.now else None
            if stage is None:
                plan, arrays = self._take_charge(model, keys, arrays)
            else:
                plan, arrays = stage.prepare(arrays)
            self._kept, self._why_not = None, NO_FORWARD
            self.runs += 1
            outputs, kept = plan.forward(arrays, self._memory)
            self._plan, self._taps, self._kept = plan, keys, kept
        return outputs[0] if taps is None else (outputs[0], dict(zip(keys, outputs[1:])))

    def _take_charge(self, model: Layer, keys: tuple[str, ...], arrays: Arrays) -> tuple[Any, Arrays]:
        now, mark = clock.now, fingerprint(model)
        wiring, stages = self._wirings.get(mark) or (Wiring(model), {})
        stage = stages.get(keys) or build_stage(wiring, keys)
        prepared = stage.prepare(arrays)
        for owner in {layer._owner for _, layer in wiring.members} - {None, self}:
            assert owner is not None
            with owner._gate:
                owner.dismiss("one of its layers has run on its own, or in another model, since the forward")
        randomness.separate(wiring.streams)
        self._release_layers()
        for path, layer in wiring.members:
            layer._owner, layer._owner_key = self, path
        remember(stages, keys, stage, KEPT_TAP_SETS)
        self._wiring, self._stages, self._checked_at, self._plan = wiring, stages, now, None
        remember(self._wirings, mark, (wiring, stages), KEPT_WIRINGS)
        return prepared

    def _release_layers(self) -> None:
        """So that a layer that was taken out of the model no longer counts as part of it."""
        for _, layer in self._wiring.members if self._wirings else ():
            with suppress(ReferenceError):
                if layer._owner is self:
                    layer._owner = None

    def dismiss(self, reason: str) -> None:
        """Withdraws the permission for a backward, and makes the next forward look at the model again."""
        if self._kept is not None:
            self._kept, self._why_not = None, reason
        self._checked_at = -1

    def backward(self, model: Layer, dy: Any, wanted: tuple[bool, ...], accumulate: bool, taps: Any) -> Arrays:
        with self._gate:
            if self._checked_at != clock.now and self._kept is not None and not self._wiring.has_its_arrays():
                self.dismiss("one of its parameters has changed dtype since the forward")
            kept = self._kept
            if kept is None:
                raise RuntimeError(f"{model.name}: cannot run backward: {self._why_not}")
            plan = self._plan
            if not plan.is_current(kept):
                raise RuntimeError(
                    f"{model.name}: cannot run backward: since the forward, the input has been resized, "
                    "or a custom layer has run or changed mode"
                )
            try:
                if taps is None and dy is not None and not self._taps:
                    prepared = plan.prepare_backward((dy,), model._gradient_names, wanted, accumulate)
                else:
                    names = [*model._gradient_names, *(f"taps[{key!r}]" for key in self._taps)]
                    prepared = plan.prepare_backward(self._seeds(dy, taps), names, wanted, accumulate)
            except (TypeError, ValueError):
                with _checks.blaming(f"{model.name}.backward"):
                    raise
            self._kept = None
            return plan.backward(prepared, kept, self._memory)

    def _seeds(self, dy: Any, taps: Any) -> Arrays:
        taps = {} if taps is None else taps
        if not isinstance(taps, Mapping):
            raise TypeError(f"taps must be a dict of dotted keys and gradients, got {type(taps).__name__}")
        self._wiring.tap_ports(tuple(taps))
        for key in taps:
            if key not in self._taps:
                raise ValueError(f"taps: {key!r} must be among the taps of the forward, which were {list(self._taps)}")
        seeds = (dy, *(taps.get(key) for key in self._taps))
        if all(seed is None for seed in seeds):
            raise TypeError("dy must be an array, unless taps holds a gradient; got None")
        return seeds

    def shapes(self, path: str) -> Any:
        """The shapes of a layer's input and output in the last forward, or None."""
        if self._plan is None or path not in self._wiring.ports:
            return None
        return [self._plan.shapes[port] for port in self._wiring.ports[path]]

    def need_reset_bwd(self) -> bool:
        return self._plan is None or self._plan.need_reset_bwd

    def pipeline(self, path: str, direction: str) -> Pipeline:
        """The primitives that a layer, or any layer inside it, has a part in."""
        whole, inside = getattr(self._plan, direction, Pipeline()), child_path(path, "")
        return Pipeline(p for p in whole if not path or any(key == path or key.startswith(inside) for key in p.layers))
