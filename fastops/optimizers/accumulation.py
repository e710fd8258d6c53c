"""The gradients that a `train_step` has summed up since the last update. They are part of the optimizer's state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastops._disk.loading import copying
from fastops._graph.graph import current
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import embedding, indexing, shapes, sums
from fastops._ops.updates import Gradient
from fastops._support import checks
from fastops._support.arrays import aligned_copy, aligned_empty
from fastops._support.changes import Change
from fastops.parameter import Parameter

Stores = list[tuple[Value, np.ndarray]]


class Accumulation:
    FIELDS = ("grad_sum", "grad_rows")  # the second counts the uses of each row of a sparse table

    def __init__(self) -> None:
        self.calls = 0
        self.summed: tuple[tuple[int, bool], ...] = ()  # each position that has a sum now, and whether it is sparse
        self._arrays: dict[tuple[int, str], np.ndarray] = {}  # they stay for the next sum, since plans point at them

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _arrays={key: aligned_copy(x, x.dtype) for key, x in state["_arrays"].items()})

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_arrays": {(i, name): x for i, own in self.live_state().items() for name, x in own.items()},
        }

    def clear(self) -> None:
        self.calls, self.summed = 0, ()

    def live_state(self) -> dict[int, dict[str, np.ndarray]]:
        return {
            i: {name: self._arrays[i, name] for name in self.FIELDS[: 1 + is_sparse]} for i, is_sparse in self.summed
        }

    @classmethod
    def loading(
        cls, calls: Any, entries: Mapping[int, Mapping[str, Any]], parameters: Sequence[Parameter]
    ) -> tuple[Accumulation, list[Change]]:
        """A new one, and what fills its arrays."""
        new, copies = cls(), []
        new.calls = checks.integer("accumulated", calls, 0)
        for index, entry in sorted(entries.items()) if new.calls else ():
            if names := cls.FIELDS[: ("grad_sum" in entry) * (1 + ("grad_rows" in entry))]:
                new.summed += ((index, len(names) > 1),)
                for name in names:
                    copies.append(
                        copying(f"{name} of parameter {index}", new._array(index, name, parameters[index]), entry[name])
                    )
        return new, copies

    def _array(self, index: int, name: str, parameter: Parameter) -> np.ndarray:
        """In the parameter's present dtype."""
        if (array := self._arrays.get((index, name))) is None:
            array = aligned_empty(parameter.shape if name == "grad_sum" else (parameter.shape[0], 1), parameter.dtype)
        self._arrays[index, name] = array if array.dtype == parameter.dtype else aligned_copy(array, parameter.dtype)
        return self._arrays[index, name]

    def totals(self, gradients: Mapping[int, Gradient], parameters: Sequence[Parameter]) -> dict[int, list[Value]]:
        """The `FIELDS` of each position, with these gradients added."""
        found = {index: _whole(gradient, parameters[index]) for index, gradient in gradients.items()}
        for index, is_sparse in self.summed:
            earlier = [
                current().hold(self._array(index, name, parameters[index])) for name in self.FIELDS[: 1 + is_sparse]
            ]
            found[index] = [*map(ew.add, found[index], earlier)] if index in found else earlier
        return dict(sorted(found.items()))

    def stores(self, totals: Mapping[int, Sequence[Value]], parameters: Sequence[Parameter]) -> Stores:
        named = [(index, name, x) for index, values in totals.items() for name, x in zip(self.FIELDS, values)]
        return [(x, self._array(index, name, parameters[index])) for index, name, x in named if x not in current().held]

    def add_grads(self, parameters: Sequence[Parameter], count: int) -> None:
        """The same in NumPy, for the parameters' own `grad`. At the last of `count` calls those become the means."""
        summed = dict(self.summed)
        for index, parameter in enumerate(parameters):
            if parameter._grad is not None:
                total = self._array(index, "grad_sum", parameter)
                total[...] = parameter._grad + total if index in summed else parameter._grad
                summed[index] = False
        self.calls, self.summed = self.calls + 1, tuple(sorted(summed.items()))
        if self.calls >= count:
            for index in summed:
                parameters[index].grad = self._arrays[index, "grad_sum"] / self.calls
            self.clear()


def _whole(gradient: Gradient, parameter: Parameter) -> list[Value]:
    values, rows = gradient
    if rows is None:
        return [values]
    ones = sums.filled((rows.size, 1), 1, values.dtype)
    return [embedding.TABLE_GRAD(x, rows, rows=parameter.shape[0], padding=-1, sparse=False) for x in (values, ones)]


def mean(totals: Sequence[Value], count: int) -> Gradient:
    if len(totals) == 1:
        return Gradient(ew.divide(totals[0], count))
    table, uses = totals
    places = indexing.places(uses.size)
    rows, _ = embedding.DISTINCT_ROWS(ew.where(ew.less(0, shapes.reshape(uses, places.shape)), places, -1))
    is_listed = ew.less(-1, shapes.reshape(rows, uses.shape))
    values = indexing.gather(table, 0, 1, ew.where(shapes.reshape(is_listed, rows.shape), rows, 0))
    return Gradient(ew.where(is_listed, ew.divide(values, count), 0), rows)
