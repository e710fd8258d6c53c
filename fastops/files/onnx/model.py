"""The Module that an ONNX file becomes."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastops._graph.graph import current
from fastops._graph.schema import MOST_AXES
from fastops._run.randomness import NoiseStream
from fastops._support import symbolic
from fastops._trace import hosts
from fastops._trace.traced import Traced, active
from fastops._trace.tracer import Tracer
from fastops.files.listing import Listing, Name, Port, Step, Tensor
from fastops.files.loaded import LoadedModel, Pass, TrialOver
from fastops.files.onnx import (
    arithmetic,
    attention,
    control,
    detection,
    fused,
    ml,
    norms,
    patterns,
    quantised,
    rearranging,
    recurrent,
    resizing,
    signals,
    symbolic_shapes,
    transformers,
    windows,
)
from fastops.files.onnx.cuts import Cuts
from fastops.files.onnx.elements import DTYPES
from fastops.files.onnx.flow import OF_SHAPES, Flow
from fastops.files.onnx.table import RULES, Array, Arrays, Body, lifted, with_bodies

# Those fill in RULES.
FAMILIES = arithmetic, detection, fused, ml, norms, rearranging, recurrent, resizing, signals, transformers, windows

GROWING = ("Pad", "Range", "Tile")  # their known inputs count the elements that they add
LARGEST_TRIED = 1 << 22  # elements of an array of constants, when a file is checked as it loads
# The operators in which a spelled-out operation can end, and what recognises it.
END_PATTERNS = {**dict.fromkeys(["Add", "Div", "Mul", "Sub"], patterns.fused), "MatMul": attention.fused}
FLOW = object()  # the key under which a trace's values hold their Flow


class Strings(NamedTuple):
    """A string is computed with as its place among `texts`."""

    texts: tuple[str, ...] = ()
    ports: frozenset[str] = frozenset()  # the inputs and outputs that hold strings

    def encoded(self, x: Any, further: dict[str, int]) -> np.ndarray:
        """A string that the model does not know gets a number after those, which `further` notes."""
        given, places = np.asarray(x, object), {text: place for place, text in enumerate(self.texts)}
        if not all(isinstance(text, str) for text in given.flat):
            raise TypeError(f"it must hold strings, got {next(x for x in given.flat if not isinstance(x, str))!r:.80}")
        found = [places[x] if x in places else further.setdefault(x, len(places) + len(further)) for x in given.flat]
        return np.array(found, np.int64).reshape(given.shape)


class OnnxModel(LoadedModel):
    """Its values are traced, or are plain arrays where they follow from shapes and constants alone."""

    _strings = Strings()
    _sequences: frozenset[str] = frozenset()  # the inputs and outputs that are lists of arrays
    _flow: Flow | None = None  # of the calls that replace no initializer
    _never_copied = (*LoadedModel._never_copied, "_flow")
    _bookkeeping = (*LoadedModel._bookkeeping, "_flow")

    def __init__(
        self, listing: Listing, tensors: dict[Name, Tensor], optional: dict[str, Port], strings: Strings,
        sequences: Collection[str],
    ) -> None:  # fmt: skip
        super().__init__(listing, tensors)
        self._optional_inputs, self._strings, self._sequences = optional, strings, frozenset(sequences)
        if drawing := [step for step in with_bodies(listing.steps) if RULES[step.operator].draws]:
            self._stream = NoiseStream()
            if seeds := [step.attributes["seed"] for step in drawing if "seed" in step.attributes]:
                self._stream.restore([int(np.float32(seeds[0]).view(np.uint32)), 0])

    @property
    def strings(self) -> tuple[str, ...]:
        """An output that holds strings gives their places among these."""
        return self._strings.texts

    def _bound(self, name: str, x: Any) -> Any:
        if name in self._sequences:
            return [LoadedModel._bound(self, name, each) for each in x]
        is_text = name in self._strings.ports and not isinstance(x, Traced) and np.asarray(x).dtype.kind in "OU"
        return super()._bound(name, self._strings.encoded(x, {}) if is_text else x)

    def _argument(self, given: Any, port: Port) -> Any:
        if port.name not in self._sequences:
            return super()._argument(given, port)
        parts = given if isinstance(given, list) else []  # an empty list passes for an array
        return Arrays([LoadedModel._argument(self, x, port) for x in parts])

    def _result(self, value: Any, port: Port) -> Any:
        if port.name not in self._sequences or not isinstance(value, Arrays):
            return super()._result(value, port)
        return [LoadedModel._result(self, y, port) for y in value]

    def _sources(self, tracer: Tracer, given: Sequence[Any]) -> dict[Name, Any]:
        if self._sequences and tracer.graph.for_file:
            raise ValueError("an exported graph takes and gives no sequences")
        if len(given) > len(self.inputs):
            return super()._sources(tracer, given) | {FLOW: Flow(self._listing, given[-1])}
        flow = vars(self)["_flow"] = self._flow or Flow(self._listing)
        return super()._sources(tracer, given) | {FLOW: flow}

    def _trace_steps(self, tracer: Tracer, given: Sequence[Any], is_trial: bool = False) -> dict[Name, Any]:
        try:
            return super()._trace_steps(tracer, given, is_trial)
        except control.NeedsShapes:
            raise TypeError(
                f"{self.name}: its shapes depend on values, which they cannot inside F.scan or F.cond"
            ) from None
        finally:
            tracer.next_cut = None

    def _steps_to_trace(self, tracer: Tracer, values: dict[Name, Any]) -> Iterator[tuple[int, Step]]:
        if tracer.cuts is not self or tracer.graph.for_file:
            return super()._steps_to_trace(tracer, values)
        outputs = [name for name, _ in self._listing.outputs]
        return Cuts(self._listing.steps, outputs, values[FLOW], values, self._own_stream()).each_step()

    def _is_cheap_to_try(self, step: Step, inputs: list[Any]) -> bool:
        """A few bytes can ask for a huge array of constants, which NumPy would compute at once."""
        plain = [(place, x) for place, x in enumerate(inputs) if isinstance(x, np.ndarray)]
        if any(0 in x.strides and x.size > LARGEST_TRIED for _, x in plain):
            return False
        if any(isinstance(x, Traced) for x in inputs):
            return True
        growth = [float(max(x.size, 1)) for _, x in plain]
        for place, x in plain if step.operator in GROWING else ():
            sizes = np.abs(x[x != 0].astype(float)) if place in RULES[step.operator].known else np.ones(1)
            growth += np.maximum(sizes, 1 / sizes).tolist()
        return prod(growth) <= LARGEST_TRIED

    def _apply_step(self, step: Step, inputs: list[Any], run: Pass) -> Sequence[Any]:
        rule, flow, attributes = RULES[step.operator], run.values[FLOW], step.attributes
        for place in rule.known:
            if place < len(inputs) and isinstance(inputs[place], Traced):
                inputs[place] = _Tracing(self, step, run).numbers(inputs[place])
        if rule.learns:
            _Tracing(self, step, run).before_learning(is_count=True)
        if step.operator == "Cast" and DTYPES[attributes["to"]].kind == "f":
            attributes = {**attributes, "to": self._float_dtype(DTYPES[attributes["to"]])}
        elif step.operator in quantised.ROUNDINGS:
            attributes = {**attributes, "is_exact": not self._has_stand_ins()}  # or it runs in int8
        if step.operator in ("If", "Loop", "Scan"):
            made = rule.function(_Tracing(self, step, run), *inputs, **attributes)
        else:
            made = self._apply_rule(step, inputs, attributes, flow, run.values)
        results = made if isinstance(made, list) else [made]
        return [_as_kind(y, name in flow.data) for y, name in zip(results, step.outputs)]

    def _apply_rule(
        self, step: Step, inputs: list[Any], attributes: dict[str, Any], flow: Flow, values: dict[Name, Any]
    ) -> Any:
        rule = RULES[step.operator]
        function, is_data = rule.function, flow.shaping.isdisjoint(step.outputs) and step.operator not in OF_SHAPES
        is_plain = not any(isinstance(x, (Traced, Arrays)) for x in inputs)
        if is_data and is_plain and _grows_with_sizes(step, inputs, flow.sized):
            inputs, is_plain = _for_graph(inputs, rule.known), False
        elif is_data and not is_plain and step.operator in END_PATTERNS:
            inputs = [_as_number(x) if name in flow.sized else x for name, x in zip(step.inputs, inputs)]
        has_sizes = step.operator not in OF_SHAPES and any(type(x) is np.ndarray and x.dtype == object for x in inputs)
        dtypes = [values.get((name, "dtype")) for name in step.inputs] if has_sizes else []
        with np.errstate(all="ignore"):
            if is_data and (not is_plain or not rule.folds or current().for_file):
                known = [1] if _gathers_a_view(step, inputs) else rule.known
                made = function(*_ready_for_graph(inputs, known, dtypes), **attributes)
            elif not has_sizes:
                made = function(*inputs, **attributes)
            elif current().for_file:
                made = symbolic_shapes.rule_for(step.operator, function)(*inputs, **attributes)
            else:
                made, dtype = symbolic_shapes.exactly(step.operator, function, inputs, dtypes, attributes)
                values.update(((name, "dtype"), dtype) for name in step.outputs)
        if step.operator in END_PATTERNS and isinstance(made, Traced) and made.dtype.kind == "f":
            return Traced(END_PATTERNS[step.operator](made.value))
        return made

    def _handed_out(self, value: Any) -> Traced:
        if isinstance(value, Arrays):
            raise TypeError(f"{self.name}: a sequence stands where an array should")
        return lifted(value)


class _Tracing:
    """One step's way into its subgraphs, and to the values that only a run can tell."""

    def __init__(self, model: OnnxModel, step: Step, run: Pass) -> None:
        self._model, self._step, self._run, self._flow = model, step, run, run.values[FLOW]
        self.is_unrolled = step.outputs in self._flow.unrolled

    def run(self, body: Body, *inputs: Array) -> list[Array]:
        own = {name: _as_kind(x, name in self._flow.data) for name, x in zip(body.inputs, inputs, strict=True)}
        values: Any = ChainMap(own, self._run.values)
        layers = current().layers
        self._model._trace_until_end(self._run._replace(steps=enumerate(body.steps), values=values))
        current().layers = layers
        if self._step.operator == "If":  # what its symbolic sizes stand for
            self._run.values.update(
                ((y, "dtype"), values.get((x, "dtype"))) for x, y in zip(body.outputs, self._step.outputs)
            )
        return [values[name] for name in body.outputs]

    def before_learning(self, is_count: bool = False) -> None:
        if active().bodies:
            raise control.NeedsShapes
        if self._run.is_trial:
            raise TrialOver
        if current().for_file and not is_count:
            raise ValueError("the values of inputs decide its shapes, which an exported graph cannot hold")

    def numbers(self, x: Traced) -> np.ndarray:
        self.before_learning()
        found = np.fromiter(hosts.numbers_of(x), object)
        return (found if symbolic.is_symbolic(*found) else found.astype(x.dtype)).reshape(-1 if x.ndim else ())


def _as_kind(y: Any, is_data: bool) -> Any:
    if isinstance(y, (Traced, Arrays)):
        return y
    return lifted(_plain(y)) if is_data else _plain(y)


def _grows_with_sizes(step: Step, inputs: list[Any], sized: set[Name]) -> bool:
    """Whether it makes more of free sizes than a few numbers. The graph does that even when they are plain, since
    NumPy would round otherwise, and a result's bits must not depend on which sizes came before."""
    if sized.isdisjoint(step.inputs):
        return False
    is_known = [place in RULES[step.operator].known for place, name in enumerate(step.inputs) if name in sized]
    return any(is_known) or any(x is not None and x.size > MOST_AXES for x in inputs)


def _gathers_a_view(step: Step, inputs: list[Any]) -> bool:
    """Whether it is a Gather by a single number, which a plan takes as an index even if it is symbolic."""
    return step.operator == "Gather" and type(inputs[1]) is np.ndarray and not inputs[1].ndim and not current().for_file


def _as_number(x: Any) -> Any:
    """A size in a vector of its own must not pass for a weight, which a predictor may fold."""
    is_single = type(x) is np.ndarray and x.shape == (1,) and x.dtype.kind == "f"
    return lifted(x.reshape(())).reshape(1) if is_single else x


def _for_graph(inputs: list[Any], known: Collection[int]) -> list[Any]:
    """Where all must be known, as for Range, objects in the first tell the rule to make a traced value."""
    if all(x is None or place in known for place, x in enumerate(inputs)):
        return [inputs[0].astype(object), *inputs[1:]]
    return [x if x is None or place in known or x.dtype == object else lifted(x) for place, x in enumerate(inputs)]


def _ready_for_graph(inputs: list[Any], known: Collection[int], dtypes: Sequence[np.dtype | None]) -> list[Any]:
    """Symbolic sizes become traced values. So do floats that meet only traced integers, to keep their width."""
    kinds = {x.dtype.kind for x in inputs if isinstance(x, Traced)}
    wanted, ready = "Of" if kinds and "f" not in kinds else "O", list(inputs)
    for place, x in enumerate(inputs):
        if isinstance(x, np.ndarray) and x.dtype.kind in wanted and place not in known:
            dtype = dtypes[place] if dtypes else None
            ready[place] = lifted(x) if dtype is None or dtype.kind == "i" else lifted(x).astype(dtype, copy=False)
    return ready


def _plain(y: Any) -> np.ndarray:
    """It holds objects only if there is a symbolic size among them."""
    array = symbolic_shapes.as_array(y)
    if array.dtype == object and not symbolic.is_symbolic(*array.flat):
        return np.array(array.tolist(), None if array.size else np.int64)
    return array
