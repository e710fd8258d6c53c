"""ONNX's LSTM and GRU, in both directions. Our kernel takes PyTorch's forms; the others are loops."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fastops.functional as F
from fastops._ops import indexing
from fastops._ops.recurrent import recurrence
from fastops._support import symbolic
from fastops._trace.traced import Traced
from fastops.files.listing import Step
from fastops.files.onnx.emitter import Emitter
from fastops.files.onnx.table import Array, Facts, arange, lifted, operator, values
from fastops.files.onnx.translations import Named, translates

OUR_GATES = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "rnn": (0,)}  # their places among ONNX's: i, o, f, c and z, r, h
Activation = Callable[[Array], Array]
ACTIVATIONS: dict[str, Activation] = {"relu": F.relu, "sigmoid": F.sigmoid, "softplus": F.softplus, "tanh": np.tanh}
CHOICES = {"direction": ("forward", "reverse", "bidirectional"), "input_forget": [0], "layout": [0, 1]}
Cell = Callable[[Array, list[Array]], list[Array]]  # from the input's part of the gates and the states to the next


def gate_rows(kind: str, hidden: int) -> np.ndarray:
    """For each row of our weights, its place in ONNX's."""
    return (np.array(OUR_GATES[kind])[:, None] * hidden + np.arange(hidden)).ravel()


def _other_activations(step: Step, _: Facts) -> Iterator[str]:
    if unknown := [name for name in step.attributes.get("activations", ()) if name.lower() not in ACTIVATIONS]:
        yield f"activations={tuple(unknown)}"


def _activations(given: tuple[str, ...], usual: tuple[str, ...], clip: float | None) -> list[list[Activation]]:
    """For each direction."""

    def bounded(function: Activation) -> Activation:
        return function if clip is None else lambda x: function(np.clip(x, -clip, clip))

    names = (given or usual) * 2
    return [[bounded(ACTIVATIONS[name.lower()]) for name in names[way * len(usual) :][: len(usual)]] for way in (0, 1)]


def _is_usual(given: tuple[str, ...], usual: tuple[str, ...], *others: Any) -> bool:
    return given in ((), usual, usual * 2) and all(each is None for each in others)


@operator("LSTM", folds=False, weights=[1, 2, 3, 7], outputs=3, choices=CHOICES, refusals=_other_activations)
def lstm(
    x: Array, w: Array, r: Array, bias: Array = None, lengths: Array = None, h: Array = None, c: Array = None,
    peepholes: Array = None, *, activations: Any = (), clip: float | None = None, direction: str = "forward",
    hidden_size: int = 0, input_forget: int = 0, layout: int = 0,
) -> list[Array]:  # fmt: skip
    def cell(way: int, r: Array, bias: Array, gates: Array, states: list[Array]) -> list[Array]:
        (h, c), looks = states, [0] * 3 if peepholes is None else np.split(peepholes[way], 3)
        (i, f, g, o), (gate, new, _) = (
            np.split(gates + F.linear(h, r, bias), 4, 1),
            _activations(activations, usual, clip)[way],
        )
        c = gate(f + looks[2] * c) * c + gate(i + looks[0] * c) * new(g)
        return [gate(o + looks[1] * c) * _activations(activations, usual, None)[way][2](c), c]

    usual = "Sigmoid", "Tanh", "Tanh"
    has_kernel = _is_usual(activations, usual, clip, peepholes, lengths)
    return _layer("lstm", None if has_kernel else cell, x, w, r, bias, lengths, [h, c], direction, layout)


@operator("GRU", folds=False, weights=[1, 2, 3], outputs=2, choices=CHOICES, refusals=_other_activations)
def gru(
    x: Array, w: Array, r: Array, bias: Array = None, lengths: Array = None, h: Array = None, *, activations: Any = (),
    clip: float | None = None, direction: str = "forward", hidden_size: int = 0, layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Array]:  # fmt: skip
    def cell(way: int, r: Array, bias: Array, gates: Array, states: list[Array]) -> list[Array]:
        (h,), cut, (gate, squash) = states, 2 * r.shape[1], _activations(activations, usual, clip)[way]
        reset, update = np.split(gate(gates[:, :cut] + F.linear(h, r[:cut], bias[:cut])), 2, 1)
        linear = partial(F.linear, w=r[cut:], bias=bias[cut:])
        new = squash(gates[:, cut:] + (reset * linear(h) if linear_before_reset else linear(reset * h)))
        return [new + update * (h - new)]

    usual = "Sigmoid", "Tanh"
    has_kernel = _is_usual(activations, usual, clip, lengths) and linear_before_reset
    return _layer("gru", None if has_kernel else cell, x, w, r, bias, lengths, [h], direction, layout)


@operator("RNN", folds=False, weights=[1, 2, 3], outputs=2, choices=CHOICES, refusals=_other_activations)
def rnn(
    x: Array, w: Array, r: Array, bias: Array = None, lengths: Array = None, h: Array = None, *, activations: Any = (),
    clip: float | None = None, direction: str = "forward", hidden_size: int = 0, layout: int = 0,
) -> list[Array]:  # fmt: skip
    def cell(way: int, r: Array, bias: Array, gates: Array, states: list[Array]) -> list[Array]:
        return [_activations(activations, ("Tanh",), clip)[way][0](gates + F.linear(states[0], r, bias))]

    return _layer("rnn", cell, x, w, r, bias, lengths, [h], direction, layout)


def _layer(
    kind: str, cell: Callable[..., list[Array]] | None, x: Array, w: Array, r: Array, bias: Array, lengths: Array,
    first: list[Array], direction: str, layout: int,
) -> list[Array]:  # fmt: skip
    """Each step's h, and the last states. With a `layout` of 1, all have their samples first."""
    x, hidden, found = lifted(x), r.shape[2], []
    rows = gate_rows(kind, hidden)
    bias = np.zeros((len(r), 2 * len(rows)), x.dtype) if bias is None else bias
    for way, reverse in enumerate({"forward": [False], "reverse": [True]}.get(direction, [False, True])):
        parts = w[way], r[way], *np.split(bias[way], 2)
        weight_ih, weight_hh, bias_ih, bias_hh = (np.take(part, rows, 0) for part in parts)
        gates = F.linear(x, weight_ih, bias_ih)
        states = [None if state is None else state[:, way] if layout else state[way] for state in first]
        if cell is None:
            operands = values(gates, weight_hh, bias_hh, *[*states, None][:2])
            y, *last_cell = map(Traced, recurrence.checked(*operands, kind=kind, time_axis=layout, reverse=reverse))
            found.append([y, y.swapaxes(0, layout)[0 if reverse else -1], *last_cell])
        else:
            zeros = np.zeros_like(gates, shape=(gates.shape[1 - layout], hidden))
            states = [zeros if state is None else lifted(state) for state in states]
            y, *last = _scanned(
                partial(cell, way, weight_hh, bias_hh), gates.swapaxes(0, layout), states, lengths, reverse
            )
            found.append([y.swapaxes(0, layout), *last])
    every, *last = zip(*found)
    return [np.stack(every, 1 + layout), *(np.stack(state, layout) for state in last)]


def _scanned(cell: Cell, gates: Array, states: list[Array], lengths: Array, reverse: bool) -> list[Array]:
    """Past a sample's length its outputs are zeros, and its states stay. An empty one's are zeros, as ORT's."""
    steps = gates.shape[0]
    if lengths is not None:
        culprit = "sequence_lens, as a place among the possible lengths"
        lengths = Traced(indexing.check_indices(lifted(lengths).value, axis=None, size=steps + 1, culprit=culprit))
        states = [np.where((lengths > 0)[:, None], state, 0) for state in states]

    def step(states: list[Array], row: list[Array]) -> tuple[list[Array], Array]:
        if lengths is None:
            return (new := cell(row[0], states)), new[0]
        running = (lengths > row[1])[:, None]
        new = [np.where(running, *pair) for pair in zip(cell(row[0], states), states)]
        return new, np.where(running, new[0], 0)

    states, outputs = F.scan(step, states, [gates, None if lengths is None else arange(steps)], reverse=reverse)
    return [outputs, *states]


# Writing.


class _Projection(NamedTuple):
    x: str
    weight: Any  # (gates, inputs)
    bias: Any


def _projection(o: Emitter, gates: Named) -> _Projection:
    """ONNX's layers take the input from before its product, if that is what made the gates."""
    total, width = o.made_by(gates, "Add"), gates.shape[2]
    product, zeros = o.made_by(total.inputs[0] if total else gates, "MatMul"), np.zeros(width, gates.dtype)
    fits = not total or symbolic.same(o.shapes.get(total.inputs[1], ()), (width,))
    if product and symbolic.same(o.shapes.get(product.inputs[1], ())[1:], (width,)) and fits:
        transposition = o.made_by(product.inputs[1], "Transpose")
        weight = transposition.inputs[0] if transposition else o.Transpose(product.inputs[1])
        return _Projection(product.inputs[0], weight, total.inputs[1] if total else zeros)
    return _Projection(gates, np.eye(width, dtype=gates.dtype), zeros)


@translates("recurrence")
def _recurrence(
    o: Emitter, gates: Named, weight: Named, bias: Any, h: Any, cell: Any, kind: str, time_axis: int, reverse: bool
) -> list[str]:
    (x, weight_ih, bias_ih), (width, hidden) = _projection(o, gates), weight.shape
    rows = np.argsort(gate_rows(kind, hidden))
    parts = weight_ih, weight, bias_ih, bias or np.zeros(width, gates.dtype)
    w, r, *biases = (o.Unsqueeze(o.Gather(part, rows), (0,)) for part in parts)
    states = [state and o.Unsqueeze(state, (0,)) for state in (h, cell)[: 1 + (kind == "lstm")]]
    x = o.Transpose(x, perm=(1, 0, 2)) if time_axis else x
    form = dict(hidden_size=hidden, direction="reverse" if reverse else "forward")
    form.update({"linear_before_reset": 1} if kind == "gru" else {})
    y, _, *last_cell = o.add(kind.upper(), 1 + len(states), x, w, r, o.Concat(*biases, axis=1), None, *states, **form)
    y = o.Squeeze(y, (1,))
    return [o.Transpose(y, perm=(1, 0, 2)) if time_axis else y, *(o.Squeeze(each, (0,)) for each in last_cell)]
