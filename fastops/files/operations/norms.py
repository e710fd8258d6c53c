"""Softmax, and the normalisations other than batch norm."""

from functools import partial
from typing import Any

from fastops._graph.graph import Op
from fastops._graph.value import Value
from fastops._ops import group_norm, rowwise, shapes
from fastops._support import checks
from fastops.files.listing import Step
from fastops.files.operations.table import check_rank, dense, floats, operation, pair


def _softmax(op: Op, /, x: Value, *, axis: Any) -> Value:
    return op(*floats(x), axis=checks.axis(axis, x.shape))


for _form in rowwise.softmax, rowwise.log_softmax:
    operation(_form.name, _form)(partial(_softmax, _form))


@operation("group_norm", group_norm.GROUP_NORM)
def normalise_groups(x: Value, weight: Value, bias: Value, *, groups: Any, eps: Any) -> Value:
    check_rank("the weight", weight, 1, filled=True)
    if weight.size % checks.count("groups", groups):
        raise ValueError(f"groups, {groups}, must divide the {weight.size} channels")
    x, weight, bias = floats(x, weight, bias)
    weight, bias = shapes.arrange(weight), dense("bias", bias, weight.shape)
    return group_norm.group_norm(x, weight, bias, groups, checks.non_negative("eps", eps))


@operation("layer_norm", rowwise.LAYER_NORM)
def normalise_rows(x: Value, weight: Value, bias: Value, *, eps: Any, centred: Any) -> Value:
    check_rank("the weight", weight, max(weight.ndim, 1), filled=True)
    x, weight, bias = floats(x, weight, bias)
    weight, bias = shapes.arrange(weight), dense("bias", bias, weight.shape)
    return rowwise.layer_norm(x, weight, bias, checks.non_negative("eps", eps), checks.flag("centred", centred))


@operation("lrn", rowwise.RESPONSE_NORM, save=lambda node, _: Step("lrn", node.inputs[:1], node.attributes))
def normalise_responses(x: Value, *, before: Any, after: Any, gain: Any, beta: Any, k: Any) -> Value:
    before, after = pair("the channels on either side", (before, after), 0)
    gain, beta, k = checks.number("gain", gain), checks.number("beta", beta), checks.number("k", k)
    return rowwise.response_norm(floats(x)[0], before, after, gain, beta, k)
