"""An exponential moving average of a model's weights."""

from typing import Any

import numpy as np

from fastops._compile.lower import Compilation
from fastops._core import native
from fastops._graph.graph import Graph
from fastops._ops import elementwise as ew
from fastops._plan.program import Program
from fastops._support import checks, clock
from fastops.layers.base import Layer
from fastops.layers.snapshot import snapshot
from fastops.parameter import Parameter


class EMA:
    """`model` is a copy in eval mode. `update` moves its parameters towards the original's, and copies the buffers."""

    def __init__(self, model: Layer, decay: float = 0.999) -> None:
        if not isinstance(model, Layer):
            raise TypeError(f"EMA: model must be a Layer, got {type(model).__name__}")
        self.decay = checks.fraction("EMA: decay", decay)
        self._source, self.model = model, snapshot(model, {}).eval()
        self.model.zero_grad()
        self._plan: _Plan | None = None

    def update(self) -> None:
        """average = decay * average + (1 - decay) * parameter."""
        share = 1 - checks.fraction("EMA: decay", self.decay)
        if (plan := self._plan) is None or not plan.holds(self._source, self.model):
            plan = self._plan = _Plan(self._source, self.model)
        plan.share[...] = share
        plan.program.run((), plan.workspace)
        for source, own in plan.with_buffers:
            for name, array in source._own_buffers().items():
                if (target := own._own_buffers()[name]).shape == array.shape:
                    target[...] = array
                else:
                    setattr(own, name, array)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plan": None}


class _Plan:
    """One pass over each parameter, in one C call."""

    def __init__(self, source: Layer, average: Layer) -> None:
        shapes = [{key: p.shape for key, p in model.named_parameters()} for model in (source, average)]
        if shapes[0] != shapes[1]:
            changed = sorted({key for key, _ in shapes[0].items() ^ shapes[1].items()})
            raise RuntimeError(
                f"EMA: the model's parameters {changed} are no longer those of its average; make a new EMA"
            )
        self._arrays, self._key = _arrays_of(source, average), (clock.now, native.signature(()))
        layers = dict(average._walk())
        self.with_buffers = [(layer, layers[key]) for key, layer in source._walk() if layer._own_buffers()]
        self.share, self.workspace = np.zeros(()), native.Workspace()
        self.program = self._compile([*zip(source.parameters(), average.parameters())])

    def _compile(self, pairs: list[tuple[Parameter, Parameter]]) -> Program:
        graph, stores = Graph(), []
        with graph.building():
            graph.simplifying = True  # so that the share is rounded once
            for parameter, average in pairs:
                old, (new, share) = graph.hold(average._data), map(graph.hold, (parameter._data, self.share))
                step = ew.multiply(ew.subtract(ew.cast(new, old.dtype), old), ew.cast(share, old.dtype))
                stores.append((ew.add(old, step), average._data))
        compilation = Compilation(graph)
        compilation.lower(graph.nodes, [], stores)
        return compilation.assemble([])

    def holds(self, source: Layer, average: Layer) -> bool:
        if (key := (clock.now, native.signature(()))) != self._key:
            if key[1] != self._key[1] or [*map(id, _arrays_of(source, average))] != [*map(id, self._arrays)]:
                return False
            self._key = key
        return True


def _arrays_of(*models: Layer) -> list[np.ndarray]:
    return [p._data for model in models for p in model.parameters()]
