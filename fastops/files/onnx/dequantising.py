"""Turns the forms of a quantised graph into one: operators on floats, whose weights remember their integers.

Operators on integers are first spelled as DequantizeLinear, the operator on floats, and QuantizeLinear. Each
DequantizeLinear is then moved up to where its integers come from. Constants become a weight. What was quantised just
before becomes a rounding of those floats. Any integers that are left run exactly as ONNX defines them.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastops._plan.stored import Pieces, Quantised, View
from fastops._support.symbolic import ceil_div
from fastops.files.listing import Step
from fastops.files.onnx import quantised
from fastops.files.onnx.elements import DOUBLE, FLOAT, FLOAT16, INT4, INT8, UINT4, UINT8
from fastops.files.onnx.table import MICROSOFT, Facts

# These only move elements, or choose by their order, so it is all one whether they do that to integers or to floats.
MOVES = {"DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice", "SpaceToDepth"}
MOVES |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
MOST_MOVES = 32  # in a row
ROUNDED = (*quantised.ROUNDINGS, "DequantizeLinear")
# Which inputs are the weights of a product, with their columns last; and which are tables, with their rows first.
MATRICES = {
    name: (1,)
    for name in ("MatMul", "Gemm", MICROSOFT + "Attention", MICROSOFT + "FusedMatMul", MICROSOFT + "FusedGemm")
}
TABLES = {"Gather": (0,), MICROSOFT + "EmbedLayerNormalization": (2, 3, 4)}
INT8_ACCURACY = 4  # MatMulNBits's level that allows int8


class Reader(Protocol):
    facts: Facts
    folded: set[str]

    def append(self, step: Step) -> None: ...
    def new_name(self, like: str) -> str: ...
    def refuse(self, what: str) -> None: ...
    def keep(self, name: str, array: np.ndarray, element: int, learned: bool = False) -> None: ...


class Weight(NamedTuple):
    """Floats that a file gives as integers."""

    shape: tuple[int, ...]
    floats: Callable[[], np.ndarray]
    parts: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None  # int8 or uint8, and scales and zero points for them
    is_coarse: bool = False  # so much that rounding its products' other operands adds little


class Dequantiser:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.arrays, self.types = reader, reader.facts.arrays, reader.facts.types
        self._producers: dict[str, Step] = {}
        self._reals: MutableMapping[Any, str] = {}
        self._label = ""
        self.weights: dict[str, Weight] = {}
        self.views: dict[str, View | None] = {}  # of the weights that may stay integers, as filters; None if several
        self.replaced: set[str] = set()  # the integers that may no longer be needed

    @contextmanager
    def in_subgraph(self) -> Iterator[None]:
        outer, self._reals = self._reals, ChainMap({}, self._reals)
        yield
        self._reals = outer

    def add(self, step: Step) -> None:
        """Has the reader append the step, or what stands for it."""
        self._label = step.label
        if (rewrite := REWRITES.get(step.operator)) and (y := rewrite(self, step)):
            step = step._replace(operator="Identity", inputs=(y,), attributes={}) if isinstance(y, str) else y
        self._append(step)

    def _append(self, step: Step) -> None:
        self._producers.update((y, step) for y in step.outputs if y)
        if self.weights:
            self._note_weights(step)
        self.reader.append(step)

    def emit(self, operator: str, /, *inputs: str | None, **attributes: Any) -> str:
        self._append(
            Step(operator, inputs, attributes, (y := self.reader.new_name(f"{self._label}/{operator}"),), self._label)
        )
        return y

    def constant(self, array: np.ndarray, element: int, like: str) -> str:
        self.reader.keep(name := self.reader.new_name(like), array, element)
        return name

    def made_by(self, name: str | None, *operators: str) -> Step | None:
        step = self._producers.get(self._source(name))
        return step if step and step.operator in operators else None

    def _source(self, name: Any) -> Any:
        while (step := self._producers.get(name)) and step.operator == "Identity" and step.inputs[0] != name:
            if (name := step.inputs[0]) not in self.types:  # a damaged file may go round in a circle
                break
        return name

    # Dequantising.

    def real(
        self, x: str, scale: str, zero: str | None = None, axis: int = 1, block_size: int = 0, moves: int = 0
    ) -> str:
        """The name of the floats that these integers stand for."""
        if (key := (x, scale, zero, axis, block_size)) not in self._reals:
            self._reals[key] = self._new_real(
                self._source(x), scale, zero, dict(axis=axis, block_size=block_size), moves
            )
        return self._reals[key]

    def _new_real(self, x: str, scale: str, zero: str | None, form: dict[str, int], moves: int) -> str:
        if (given := self.constants(x, scale, zero)) is not None:
            return self._weight(x, given, form)
        made, own = self._producers.get(x), self.constants(scale, zero)
        is_single = own is not None and own[0].size == 1 and own[0].item() > 0
        if made and made.operator == "QuantizeLinear" and self._are_equal((*made.inputs[1:], None)[:2], (scale, zero)):
            theirs = {name: made.attributes.get(name, usual) for name, usual in (("axis", 1), ("block_size", 0))}
            if is_single or theirs == form:
                self.replaced.add(x)
                return self.emit(quantised.ROUND, *made.inputs, **form, to=self.types[x])
        if made and made.operator == "DynamicQuantizeLinear" and made.outputs == (x, scale, zero):
            self.replaced.add(x)
            return self.emit(quantised.ROUND_DYNAMICALLY, made.inputs[0])
        is_single = is_single or self.made_by(scale, "DynamicQuantizeLinear") is not None
        if made and made.operator in MOVES and is_single and moves < MOST_MOVES and not any(made.outputs[1:]):
            self.replaced.add(x)
            return self.emit(
                made.operator,
                self.real(made.inputs[0], scale, zero, moves=moves + 1),
                *made.inputs[1:],
                **made.attributes,
            )
        return self.emit("DequantizeLinear", x, scale, zero, **form)

    def constants(self, *names: str | None) -> list[Any] | None:
        found = [self._source(name) for name in names]
        if not all(not name or (name in self.arrays and name not in self.weights) for name in found):
            return None
        self.reader.folded.update(found)
        return [name and self.arrays[name] for name in found]

    def _are_equal(self, first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
        a, b = self.constants(*first), self.constants(*second)
        if first == second or not (a and b):
            return first == second
        return all(np.array_equal(0 if x is None else x, 0 if y is None else y) for x, y in zip(a, b))

    def _weight(self, name: str, given: list[Any], form: dict[str, int]) -> str:
        x, scale, zero = given
        parts = None
        if self.types[name] in (INT8, UINT8, INT4, UINT4) and not form["block_size"]:
            parts = (
                x,
                quantised.fitted(scale, x, **form),
                np.zeros(()) if zero is None else quantised.fitted(zero, x, **form),
            )
        is_coarse = self.types[name] in (INT4, UINT4)
        return self.weight(
            name, Weight(x.shape, lambda: np.asarray(quantised.dequantise(*given, **form)), parts, is_coarse)
        )

    def weight(self, like: str, weight: Weight) -> str:
        """Its floats are made only once it is known that they are needed."""
        name = self.reader.new_name(f"{like.removesuffix('_quantized')}.dequantised")
        if len(weight.shape) < 2:
            self.reader.keep(name, weight.floats(), FLOAT, learned=True)
        else:
            self.reader.keep(name, np.broadcast_to(np.float32(np.nan), weight.shape), FLOAT, learned=True)
            self.weights[name] = weight
        return name

    # Weights that stay integers.

    def _note_weights(self, step: Step) -> None:
        """A product may take int8 if the file rounds its other operand too. A table always may."""
        places: tuple[int, ...] = (
            MATRICES.get(step.operator) or TABLES.get(step.operator) or (1,) * (step.operator == "Conv")
        )
        for name in filter(None, (step.inputs[place] for place in places if place < len(step.inputs))):
            is_transposed = bool(step.attributes.get("transB")) or step.operator in TABLES
            if (turn := self.made_by(name, "Transpose")) and turn.attributes.get("perm", (1, 0)) == (1, 0):
                name, is_transposed = turn.inputs[0], not is_transposed
            if (weight := self.weights.get(name := self._source(name))) is None or not all(weight.shape):
                continue
            if step.operator == "Conv" and step.attributes.get("group", 1) == 1 and len(weight.shape) in (3, 4):
                (columns, channels), taps = weight.shape[:2], prod(weight.shape[2:])
                view = View(0, (taps, channels, columns), (1, taps, taps * channels))
            elif step.operator != "Conv" and len(weight.shape) == 2 and not step.attributes.get("axis"):
                rows, width = weight.shape
                view = (
                    View(0, (1, width, rows), (0, 1, width))
                    if is_transposed
                    else View(0, (1, rows, width), (0, width, 1))
                )
            else:
                continue
            if step.operator in TABLES or weight.is_coarse or self._is_rounded(step.inputs[0]):
                self.views[name] = view.plain() if self.views.get(name, view.plain()) == view.plain() else None

    def _is_rounded(self, name: str) -> bool:
        for _ in range(MOST_MOVES):
            if (step := self.made_by(name, *MOVES, *ROUNDED)) is None or step.operator in ROUNDED:
                return step is not None
            name = step.inputs[0]
        return False

    def pieces(self, name: str) -> tuple[Pieces | None, bool]:
        """As a Tensor has them; and whether they are exactly its floats."""
        if name not in self.views:
            return None, False
        weight, view = self.weights[name], self.views[name]
        if view is None or weight.parts is None:
            return {}, False
        axis = (
            1 if len(weight.shape) == 2 and view.strides[2] == 1 < view.shape[2] and view.strides[1] else 0
        )  # the columns'
        if any(
            part.size > 1 and (part.size != weight.shape[axis] or part.ndim != len(weight.shape) - axis)
            for part in weight.parts[1:]
        ):
            return {}, False
        scales, zeros = (np.broadcast_to(part.reshape(-1), view.shape[2]) for part in weight.parts[1:])
        integers, scales = view.of(np.ascontiguousarray(weight.parts[0])).transpose(2, 0, 1), scales.astype(np.float32)
        lowest, highest = (ends((1, 2)) - zeros.astype(np.int32) for ends in (integers.min, integers.max))
        centred = np.subtract(integers, zeros.astype(integers.dtype)[:, None, None], order="C").view(np.int8)
        # With its zero point taken out, a column may no longer fit into int8.
        (wide,) = np.nonzero((lowest < -128) | (highest > 127))
        shrink = np.maximum(-lowest, highest)[wide] / 127
        centred[wide] = np.rint((integers[wide] - zeros[wide, None, None].astype(np.int32)) / shrink[:, None, None])
        scales[wide] *= shrink
        return {view: Quantised.of(centred, scales)}, not wide.size

    # Operators on integers.

    def quantise(self, step: Step, y: str, scale: str | None, zero: str | None, like: str) -> Step | str:
        """The step's result, which is of the type of `like` unless there is a zero point. Without a scale it is y."""
        attributes = {} if zero else {"output_dtype": self.types.get(like, UINT8)}
        return step._replace(operator="QuantizeLinear", inputs=(y, scale, zero), attributes=attributes) if scale else y

    def product_of(self, a: str, b: str) -> str:
        given = self.constants(a, b)
        return self.constant(np.asarray(given[0] * given[1]), FLOAT, a) if given else self.emit("Mul", a, b)

    def channels_first(self, step: Step, x: str, operator: str, *others: str | None, rank: int = 4) -> str:
        """The operator with the step's attributes, on x that may have its channels last."""
        attributes = dict(step.attributes)
        if not attributes.pop("channels_last", step.operator.endswith("NhwcMaxPool")):
            return self.emit(operator, x, *others, **attributes)
        rank = len(attributes["kernel_shape"]) + 2 if "kernel_shape" in attributes else rank
        y = self.emit(
            operator, self.emit("Transpose", x, perm=(0, rank - 1, *range(1, rank - 1))), *others, **attributes
        )
        return self.emit("Transpose", y, perm=(0, *range(2, rank), 1))

    def unpacked(self, step: Step, *names: str | None) -> list[Any] | None:
        if (given := self.constants(*names)) is None:
            self.reader.refuse(f"{step.operator} whose weights are not constants")
        return given


# Each gives the name of the result, or another last step; or None to leave the step as it is.
Rewrite = Callable[[Dequantiser, Step], str | Step | None]
REWRITES: dict[str, Rewrite] = {}
FOREIGN: dict[str, set[str]] = {}  # those that have no rule and no schema, with the attributes that are followed
WINDOW = "auto_pad dilations group kernel_shape pads strides"
POOLING = "auto_pad ceil_mode kernel_shape pads strides"


def _rewrites(*names: str, attributes: str | None = None) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(names, rewrite))
        FOREIGN.update({} if attributes is None else dict.fromkeys(names, set(attributes.split())))
        return rewrite

    return register


def _inputs(step: Step, count: int) -> list[Any]:
    return [*step.inputs, *[None] * count][:count]


@_rewrites("DequantizeLinear")
@_rewrites(MICROSOFT + "DequantizeLinear", attributes="axis")
def _dequantise(o: Dequantiser, step: Step) -> str:
    x, scale, zero = _inputs(step, 3)
    return o.real(x, scale, zero, step.attributes.get("axis", 1), step.attributes.get("block_size", 0))


@_rewrites("QuantizeLinear")
@_rewrites(MICROSOFT + "QuantizeLinear", attributes="axis")
def _quantise(o: Dequantiser, step: Step) -> str | Step:
    """Training that knew of quantisation leaves its weights as floats."""
    element = o.types.get(_inputs(step, 3)[2]) or step.attributes.get("output_dtype") or UINT8
    if (given := o.constants(*_inputs(step, 3))) and element in (INT8, UINT8, INT4, UINT4):
        form = {name: step.attributes[name] for name in ("axis", "block_size") if name in step.attributes}
        return o.constant(quantised.quantise(*given, **form, types=(element,)), element, step.inputs[0])
    return step._replace(operator="QuantizeLinear")


@_rewrites("Mul")
def _scaled_sums(o: Dequantiser, step: Step) -> str | None:
    """Dynamic quantisation writes Cast(MatMulInteger(a, b)) * (a's scale * b's)."""
    for sums, scales in step.inputs, step.inputs[::-1]:
        cast, both = o.made_by(sums, "Cast"), o.made_by(scales, "Mul")
        if not (cast and both and cast.attributes["to"] in (FLOAT, FLOAT16, DOUBLE)):
            continue
        if not (product := o.made_by(cast.inputs[0], "MatMulInteger", "ConvInteger")):
            continue
        x, w, x_zero, w_zero = _inputs(product, 4)
        for x_scale, w_scale in both.inputs, both.inputs[::-1]:
            own, is_conv = o.constants(w_scale), product.operator == "ConvInteger"
            is_of_columns = own is None or own[0].ndim < 2 and (own[0].size == 1 or not is_conv)
            if (
                o.made_by(x_scale, "DynamicQuantizeLinear")
                and is_of_columns
                and (own or o.made_by(w_scale, "DynamicQuantizeLinear"))
            ):
                o.replaced.update([sums, scales, cast.inputs[0]])
                operands = o.real(x, x_scale, x_zero), o.real(w, w_scale, w_zero, -1)
                return o.emit("Conv" if is_conv else "MatMul", *operands, **product.attributes)
    return None


def _with_bias(o: Dequantiser, y: str, bias: str | None) -> str:
    return o.emit("Add", y, bias) if bias else y


@_rewrites("QLinearMatMul")
def _linear_product(o: Dequantiser, step: Step) -> str | Step:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = _inputs(step, 8)
    return o.quantise(
        step, o.emit("MatMul", o.real(a, a_scale, a_zero, -2), o.real(b, b_scale, b_zero, -1)), scale, zero, a
    )


@_rewrites("QLinearConv")
@_rewrites(MICROSOFT + "QLinearConv", attributes=f"{WINDOW} channels_last")
def _linear_convolution(o: Dequantiser, step: Step) -> str | Step:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _inputs(step, 9)
    weights = o.real(w, w_scale, w_zero, 0), bias and o.real(bias, o.product_of(x_scale, w_scale), None, 0)
    rank = o.arrays[w].ndim if w in o.arrays else 4
    return o.quantise(
        step, o.channels_first(step, o.real(x, x_scale, x_zero), "Conv", *weights, rank=rank), scale, zero, x
    )


@_rewrites(MICROSOFT + "QGemm", attributes="alpha transA transB")
def _linear_gemm(o: Dequantiser, step: Step) -> str | Step:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _inputs(step, 9)
    operands = o.real(a, a_scale, a_zero), o.real(b, b_scale, b_zero, 0 if step.attributes.get("transB") else 1)
    bias = bias and o.real(bias, o.product_of(a_scale, b_scale), None, -1)
    return o.quantise(
        step, o.emit("Gemm", *operands, bias, **step.attributes, beta=step.attributes.get("alpha", 1)), scale, zero, a
    )


@_rewrites(MICROSOFT + "MatMulIntegerToFloat", attributes="")
def _product_to_floats(o: Dequantiser, step: Step) -> str:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _inputs(step, 7)
    return _with_bias(o, o.emit("MatMul", o.real(a, a_scale, a_zero, -2), o.real(b, b_scale, b_zero, -1)), bias)


@_rewrites(MICROSOFT + "DynamicQuantizeMatMul", attributes="")
def _dynamic_product(o: Dequantiser, step: Step) -> str:
    a, b, scale, zero, bias = _inputs(step, 5)
    return _with_bias(o, o.emit("MatMul", o.emit(quantised.ROUND_DYNAMICALLY, a), o.real(b, scale, zero, -1)), bias)


@_rewrites(MICROSOFT + "QLinearAdd", MICROSOFT + "QLinearMul", attributes="")
def _of_two(o: Dequantiser, step: Step) -> str | Step:
    given = _inputs(step, 8)
    return o.quantise(
        step, o.emit(step.operator[-3:], o.real(*given[:3]), o.real(*given[3:6])), given[6], given[7], given[0]
    )


@_rewrites(MICROSOFT + "QLinearSigmoid", attributes="")
@_rewrites(MICROSOFT + "QLinearLeakyRelu", attributes="alpha")
@_rewrites(MICROSOFT + "QLinearSoftmax", attributes="axis opset")
@_rewrites(MICROSOFT + "QLinearGlobalAveragePool", attributes="channels_last")
@_rewrites(MICROSOFT + "QLinearAveragePool", attributes=f"{POOLING} channels_last count_include_pad")
def _of_one(o: Dequantiser, step: Step) -> str | Step:
    given, operator = _inputs(step, 5), step.operator.removeprefix(MICROSOFT + "QLinear")
    return o.quantise(step, o.channels_first(step, o.real(*given[:3]), operator), given[3], given[4], given[0])


@_rewrites(MICROSOFT + "NhwcMaxPool", attributes=f"{POOLING} dilations")
def _max_pool(o: Dequantiser, step: Step) -> str:
    return o.channels_first(step, step.inputs[0], "MaxPool")


@_rewrites(MICROSOFT + "QLinearConcat", attributes="axis")
def _concatenation(o: Dequantiser, step: Step) -> str | Step:
    parts = [o.real(*step.inputs[at : at + 3]) for at in range(2, len(step.inputs), 3)]
    return o.quantise(step, o.emit("Concat", *parts, **step.attributes), *step.inputs[:3])


@_rewrites(MICROSOFT + "QLinearWhere", attributes="")
def _choice(o: Dequantiser, step: Step) -> str | Step:
    given = _inputs(step, 9)
    return o.quantise(
        step, o.emit("Where", given[0], o.real(*given[1:4]), o.real(*given[4:7])), given[7], given[8], given[1]
    )


@_rewrites(MICROSOFT + "QAttention", attributes="mask_filter_value num_heads scale unidirectional")
def _attention(o: Dequantiser, step: Step) -> Step:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = _inputs(step, 9)
    inputs = o.real(x, x_scale, x_zero), o.real(w, w_scale, w_zero, -1), bias, mask, past
    return step._replace(operator=MICROSOFT + "Attention", inputs=inputs)


@_rewrites(MICROSOFT + "QEmbedLayerNormalization", attributes="epsilon")
def _embedding(o: Dequantiser, step: Step) -> Step:
    given = _inputs(step, 18)
    weights = [x and o.real(x, scale, zero) for x, scale, zero in zip(given[2:7], given[8:13], given[13:])]
    return step._replace(operator=MICROSOFT + "EmbedLayerNormalization", inputs=(*given[:2], *weights, given[7]))


@_rewrites(MICROSOFT + "DynamicQuantizeLSTM", attributes="activations clip direction hidden_size input_forget")
def _lstm(o: Dequantiser, step: Step) -> Step:
    """Its weights are (directions, inputs, gates). Our recurrence has no int8, so nothing else is rounded."""
    given, weights = _inputs(step, 12), []
    for name, parts in (given[1], given[8:10]), (given[2], given[10:]):
        if arrays := o.unpacked(step, name, *parts):
            w, scale, zero = arrays[0], *(x.reshape(len(arrays[0]), 1, -1).astype(np.float32) for x in arrays[1:])
            floats = ((w - zero) * scale).swapaxes(1, 2)
            name = o.weight(name, Weight(floats.shape, floats.copy))
        weights.append(name)
    return step._replace(operator="LSTM", inputs=(given[0], *weights, *given[3:8]))


def _unpacked(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first so many numbers in each row of bytes, whose low bits come first."""
    parts = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return parts.reshape(*packed.shape[:-1], -1)[..., :count]


@_rewrites(MICROSOFT + "MatMulNBits", attributes="K N accuracy_level bits block_size")
def _few_bits(o: Dequantiser, step: Step) -> str:
    x, w, *others, bias = _inputs(step, 6)
    depth, columns, bits, block = (step.attributes.get(name, 4) for name in ("K", "N", "bits", "block_size"))
    if bits not in (2, 4, 8):
        o.reader.refuse(f"{step.operator} with bits={bits}")
    if not (arrays := o.unpacked(step, w, *others)) or bits not in (2, 4, 8):
        return x
    (packed, scales, zeros, groups), blocks = arrays, ceil_div(depth, block)
    if min(depth, columns, block) < 1 or 8 * packed.size != columns * blocks * block * bits:
        raise ValueError(f"the file is damaged: the weights of {step.label!r} are not {columns} rows of {depth}")

    def floats() -> np.ndarray:
        own = np.arange(depth) // block if groups is None else groups[:depth]
        y = _unpacked(packed.reshape(columns, -1), bits, depth).astype(np.float32)
        if zeros is None:
            y -= 1 << bits - 1
        else:
            y -= (
                _unpacked(zeros.reshape(columns, -1), bits, blocks)
                if zeros.dtype == np.uint8
                else zeros.reshape(columns, blocks)
            )[:, own]
        return np.multiply(y, scales.reshape(columns, blocks)[:, own], y)

    is_coarse = bits < 8 or step.attributes.get("accuracy_level") == INT8_ACCURACY
    weight = o.weight(w, Weight((columns, depth), floats, None, is_coarse))
    return _with_bias(o, o.emit("MatMul", x, o.emit("Transpose", weight, perm=(1, 0))), bias)


@_rewrites(MICROSOFT + "GatherBlockQuantized", attributes="bits block_size gather_axis quantize_axis")
def _rows_of_few_bits(o: Dequantiser, step: Step) -> str:
    table, indices, *others = _inputs(step, 4)
    if not (arrays := o.unpacked(step, table, *others)):
        return indices
    (x, scales, zeros), bits = arrays, step.attributes.get("bits", 4)
    form = dict(axis=step.attributes.get("quantize_axis", 1), block_size=step.attributes.get("block_size", 128))
    if o.types[table] == UINT8:  # then the last axis is packed
        x = _unpacked(x, bits, x.shape[-1] * 8 // bits)
        zeros = np.full(scales.shape, 1 << bits - 1) if zeros is None else _unpacked(zeros, bits, scales.shape[-1])
    weight = o.weight(table, Weight(x.shape, lambda: quantised.dequantise(x, scales, zeros, **form)))
    return o.emit("Gather", weight, indices, axis=step.attributes.get("gather_axis", 0))
