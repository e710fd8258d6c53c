"""LSTM and GRU."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from fastops._graph.schema import FLOAT, INTEGER, optional
from fastops._ops.recurrent import GATES, recurrent_layer
from fastops._run.function import Function
from fastops._support import checks, symbolic
from fastops._support.arrays import Shape
from fastops._trace import traced
from fastops._trace.tracer import ACTIVE
from fastops.layers.activation import Dropout
from fastops.layers.module import BuiltInModule

PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")  # of each layer and direction
_RECURRENCE = Function(
    "recurrence",
    recurrent_layer,
    {"x": FLOAT, **dict.fromkeys([*PARTS, "h", "c"], optional(FLOAT)), "lengths": optional(INTEGER)},
)


class _Recurrent(BuiltInModule):
    _kind: ClassVar[str]
    _settings: ClassVar[dict[str, checks.Check]] = {
        "input_size": checks.count,
        "hidden_size": checks.count,
        "num_layers": checks.count,
        "bias": checks.flag,
        "batch_first": checks.flag,
        "dropout": checks.fraction,
        "bidirectional": checks.flag,
    }
    proj_size = 0

    @checks.shared_constructor
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.between_layers = Dropout()
        self.input_size, self.hidden_size, self.num_layers, self.bias = input_size, hidden_size, num_layers, bias
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        with checks.blaming(self.name):
            names = self._parameter_shapes()
        for key in names:
            self._create_parameter(key, bound=self.hidden_size**-0.5)

    def _take_setting(self, name: str) -> None:
        if name == "dropout":
            self.between_layers.p = self.dropout
        super()._take_setting(name)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _parameter_shapes(self) -> dict[str, Shape]:
        if self.proj_size >= self.hidden_size:
            raise ValueError(f"proj_size must be below hidden_size, {self.hidden_size}; got {self.proj_size}")
        gates, outputs, shapes = GATES[self._kind] * self.hidden_size, self.proj_size or self.hidden_size, {}
        for layer in range(self.num_layers):
            inputs = outputs * (1 + self.bidirectional) if layer else self.input_size
            own: dict[str, Shape] = {"weight_ih": (gates, inputs), "weight_hh": (gates, outputs)}
            own |= {"bias_ih": (gates,), "bias_hh": (gates,)} if self.bias else {}
            own |= {"weight_hr": (outputs, self.hidden_size)} if self.proj_size else {}
            shapes.update({part + suffix: shape for suffix in self._suffixes(layer) for part, shape in own.items()})
        return shapes

    def _check_arguments(self, x: Any, states: dict[str, Any], lengths: Any) -> None:
        if tuple(self._parameter_shapes()) != self._built_in_state:
            raise ValueError("num_layers, bias, bidirectional and proj_size cannot change once it has its parameters")
        self._check_state(self.dtype)
        shape, time_axis = np.shape(x), self.batch_first and np.ndim(x) == 3
        if (
            len(shape) not in (2, 3)
            or not symbolic.agree(shape[-1], self.input_size)
            or symbolic.same(shape[time_axis], 0)
        ):
            axes = "N, steps" if self.batch_first else "steps, N"
            raise ValueError(f"x must have shape ({axes}, {self.input_size}) with at least one step, got {shape}")
        count, samples = self.num_layers * (1 + self.bidirectional), [shape[1 - time_axis]] if len(shape) == 3 else []
        if lengths is not None:
            checks.same_shape("lengths", np.shape(lengths), tuple(samples))
        for (name, state), width in zip(states.items(), (self.proj_size or self.hidden_size, self.hidden_size)):
            if isinstance(state, (tuple, list, dict)):
                raise TypeError(f"{name} must be one array, got a {type(state).__name__}")
            checks.same_shape(name, np.shape(state), (count, *samples, width))

    def _run(self, x: Any, states: dict[str, Any], lengths: Any) -> tuple[Any, list[Any]]:
        """The last layer's outputs, and the last states: h and, in an LSTM, c."""
        with checks.blaming(self._label()):
            if lengths is not None:
                lengths = traced.lift(lengths) if ACTIVE.get() else np.asarray(lengths)
            self._check_arguments(x, states, lengths)
        first, alone = list(states.values()), x.ndim == 2
        if alone:
            x, first = x[:, None], [state[:, None] for state in first]
        time_axis, last = int(self.batch_first and not alone), list[Any]()
        for layer in range(self.num_layers):
            x, outputs = self.between_layers(x) if layer and self.dropout else x, []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                parts = [getattr(self, part + suffix, None) for part in PARTS]
                h, c, *_ = *(state[len(last)] for state in first), None, None
                y, *own = _RECURRENCE.run((self._kind, time_axis, reverse), (x, *parts, h, c, lengths))
                outputs.append(y)
                last.append(own)
            x = np.concatenate(outputs, 2)
        stacked = [np.stack(each) for each in zip(*last)]
        return (x[:, 0], [state[:, 0] for state in stacked]) if alone else (x, stacked)

    def _in_paddle(self, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
        """Paddle lists each array under its cell, and again under the next of PyTorch's names while those last.

        It has none for a projection, so after one they are shifted.
        """
        if name not in self._built_in_state:
            return {name: array}
        part, _, place = name.rpartition("_l")
        cell = "cell" if not self.bidirectional else "cell_bw" if place.endswith("_reverse") else "cell_fw"
        prefix = f"{place.removesuffix('_reverse')}.{cell}"
        part, view = ("weight_ho", array.T) if part == "weight_hr" else (part, array)
        names, index = [key for key in self._built_in_state if "_hr_" not in key], self._built_in_state.index(name)
        return dict.fromkeys([*names[index : index + 1], f"{prefix}.{part}"], view)


class GRU(_Recurrent):
    """Gated recurrent units, over (steps, N, input_size) or, with `batch_first`, (N, steps, input_size).

    `dropout` is applied between layers.
    """

    _kind = "gru"

    def forward(self, x: Any, hx: Any = None, *, lengths: Any = None) -> Any:  # type: ignore[override]
        """Returns (output, h_n). `hx` and h_n are (layers * directions, N, hidden_size); by default `hx` is zeros.

        With `lengths`, each sample ends after so many steps, and its outputs are zeros from there on.
        """
        y, (h,) = self._run(x, {} if hx is None else {"hx": hx}, lengths)
        return y, h


class LSTM(_Recurrent):
    """Long short-term memory, with the arguments of `GRU`. With `proj_size`, each h is projected to that width."""

    _kind = "lstm"
    _settings = {**_Recurrent._settings, "proj_size": lambda name, value: checks.integer(name, value, 0)}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.proj_size = proj_size
        sizes = input_size, hidden_size, num_layers
        super().__init__(*sizes, bias, batch_first, dropout, bidirectional, name=name, dtype=dtype)

    def forward(self, x: Any, hx: Any = None, *, lengths: Any = None) -> Any:  # type: ignore[override]
        """Returns (output, (h_n, c_n)). `hx` is such a pair of states; by default they are zeros."""
        if hx is not None and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
            raise TypeError(f"{self._label()}: hx must be a pair of arrays, (h, c)")
        y, (h, c) = self._run(x, {} if hx is None else {"h": hx[0], "c": hx[1]}, lengths)
        return y, (h, c)
