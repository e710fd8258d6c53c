"""Elementwise operations, shapes and reductions."""

from functools import partial
from math import isnan
from typing import Any

from fastops._compile.gradient import GRAD
from fastops._graph.graph import Graph, Node, Op, current
from fastops._graph.value import Value
from fastops._ops import activations, reductions, shapes, sums
from fastops._ops import elementwise as ew
from fastops._support import checks
from fastops._support.arrays import FLOAT64, INT64
from fastops.files.listing import Step
from fastops.files.operations.table import alike, checked_dtype, checked_shape, floats, items, operation, real

# Elementwise operations.

# fmt: off
_FOR_INTEGERS = [
    ew.square, ew.add, ew.subtract, ew.multiply, ew.floor_divide, ew.remainder, ew.less, ew.less_equal, ew.equal,
]
_OF_ONE = [
    ew.square, ew.negative, ew.absolute, ew.sign, ew.sqrt, ew.root, ew.exp, ew.expm1, ew.log, ew.log1p, ew.sin, ew.cos,
    activations.relu, activations.plain_softplus, activations.tanh, activations.sigmoid, activations.erf,
    activations.gelu, activations.silu, activations.hardsigmoid, activations.hardswish,
]
_OF_TWO = [
    *_FOR_INTEGERS[1:], ew.weighted, ew.divide, ew.maximum, ew.minimum, ew.at_least, ew.at_most, ew.power,
    activations.logaddexp, activations.capped,
]
# fmt: on


def _elementwise(op: ew.Elementwise, count: int, /, *inputs: Value) -> Value:
    if len(inputs) != count:
        raise ValueError(f"it takes {count} inputs, got {len(inputs)}")
    return op(*(alike if op in _FOR_INTEGERS else floats)(*inputs))


for _count, _ops in enumerate([_OF_ONE, _OF_TWO], 1):
    for _op in _ops:
        operation(_op.name, _op)(partial(_elementwise, _op, _count))


@operation("where", ew.where)
def _where(condition: Value, yes: Value, no: Value) -> Value:
    yes, no = alike(yes, no)
    return ew.where(ew.cast(floats(condition)[0], FLOAT64 if yes.dtype == INT64 else yes.dtype), yes, no)


@operation("elu", activations.elu)
def _elu(x: Value, *, alpha: Any) -> Value:
    return activations.elu(*floats(x), alpha=checks.number("alpha", alpha))


@operation("scaled_softplus", activations.scaled_softplus)
def _scaled_softplus(x: Value, *, alpha: Any, threshold: Any) -> Value:
    if isnan(threshold := real("threshold", threshold)):
        raise ValueError("threshold must not be NaN")
    return activations.softplus(floats(x)[0], checks.non_zero("alpha", alpha), threshold)


@operation("number")
def _number(*, value: Any, dtype: Any) -> Value:
    number = checks.size("value", value, -(2**63)) if checked_dtype(dtype) == INT64 else real("value", value)
    return current().number(number, checked_dtype(dtype))


@operation("cast", ew.CAST)
def _cast(x: Value, *, dtype: Any) -> Value:
    return ew.cast(x, checked_dtype(dtype))


operation("alias", shapes.ALIAS)(lambda x: shapes.ALIAS(x))
operation("detach", shapes.DETACH, ew.DETACH_STEP)(ew.detach)
operation("grad", GRAD)(lambda y, x: GRAD(*floats(y), *floats(x)))


# Shapes.

operation("reshape", shapes.RESHAPE)(lambda x, *, shape: shapes.reshape(x, checked_shape(shape)))
operation("broadcast", sums.BROADCAST)(lambda x, *, shape: sums.broadcast(x, checked_shape(shape)))


@operation("transpose", shapes.TRANSPOSE)
def _transpose(x: Value, *, axes: Any) -> Value:
    return shapes.transpose(x, checks.axes(items("axes", axes, x.ndim), x.shape))


@operation("slice", shapes.SLICE)
def _slice(x: Value, *, axis: Any, start: Any, count: Any, step: Any) -> Value:
    axis, count, step = checks.axis(axis, x.shape), checks.size("count", count), checks.integer("step", step)
    start, size = checks.size("start", start, -(2**63)), x.shape[axis]
    if not step or (count > 0 and not (0 <= start < size and 0 <= start + (count - 1) * step < size)):
        raise ValueError(f"{count} places from {start} on, {step} apart, do not fit axis {axis} of shape {x.shape}")
    return shapes.view(x, axis, start if count else 0, count, 1 if count in (0, 1) else step)


def _save_place(node: Node, _: Graph) -> Step:
    axis, starts, size, _step = node.attributes.values()
    if len(node.inputs) > 1:
        return Step("concatenate", node.inputs, {"axis": axis})
    return Step(
        "pad", node.inputs, dict(axis=axis, before=starts[0], after=size - starts[0] - node.inputs[0].shape[axis])
    )


@operation("concatenate", shapes.PLACE, save=_save_place)
def _concatenate(first: Value, *others: Value, axis: Any) -> Value:
    return shapes.concatenate(alike(first, *others), checks.axis(axis, first.shape))


@operation("pad")
def _pad(x: Value, *, axis: Any, before: Any, after: Any) -> Value:
    axis, before = checks.axis(axis, x.shape), checks.size("before", before)
    return shapes.place([x], axis, [before], before + x.shape[axis] + checks.size("after", after))


# Reductions.


def _save_reduction(node: Node, _: Graph) -> Step:
    keepdims = node.outputs[0].ndim == node.inputs[0].ndim
    return Step(node.op.name, node.inputs, dict(axes=node.attributes["axes"], keepdims=keepdims))


def _reduction(op: sums.Reduction, /, x: Value, *, axes: Any, keepdims: Any) -> Value:
    return sums.reduced(
        op, x, tuple(sorted(checks.axes(items("axes", axes), x.shape))), checks.flag("keepdims", keepdims)
    )


def _place_of_extreme(op: Op, /, x: Value, *, axis: Any, keepdims: Any) -> Value:
    return op(x, axis=checks.axis(axis, x.shape), keepdims=checks.flag("keepdims", keepdims))


for _each in sums.SUM, reductions.MAX, reductions.MIN:
    operation(_each.name, _each, save=_save_reduction)(partial(_reduction, _each))
for _place in reductions.argmax, reductions.argmin:
    operation(_place.name, _place)(partial(_place_of_extreme, _place))
operation("total", reductions.total)(lambda x, *, scale: reductions.total(*floats(x), scale=real("scale", scale)))
