"""Interpolation of images."""

from collections.abc import Sequence
from typing import Any

from fastops._graph.graph import Graph, Node
from fastops._graph.value import Value
from fastops._ops import resampling
from fastops._support import checks, symbolic
from fastops.files.listing import Step
from fastops.files.operations.table import image, items, operation, pair


def attributes_of(axes: Sequence[resampling.Interpolation]) -> dict[str, Any]:
    fields = zip(resampling.Interpolation._fields, zip(*axes))
    return {name: pair for name, pair in fields if name != "inputs"}


def _save_resample(node: Node, _: Graph) -> Step:
    return Step("resample", node.inputs, attributes_of(node.attributes["axes"]))


@operation("resample", resampling.RESAMPLE, save=_save_resample)
def resample(x: Value, *, kind: Any, outputs: Any, scale: Any, coordinates: Any, slope: Any) -> Value:
    for each in filter(lambda each: each is not None, items("scale", scale, 2)):
        checks.number("scale", symbolic.example(each), 1 / checks.LARGEST_SETTING, checks.LARGEST_SETTING)
    kinds = [checks.choice("kind", each, resampling.KINDS) for each in items("kind", kind, 2)]
    ways = [
        checks.choice("coordinates", each, (*resampling.COORDINATES,)) for each in items("coordinates", coordinates, 2)
    ]
    slopes = [checks.number("slope", each, -1e6, 1e6) for each in items("slope", slope, 2)]
    axes = zip(kinds, image(x).shape[2:], pair("outputs", outputs), scale, ways, slopes)
    return resampling.resample(x, [resampling.Interpolation(*axis) for axis in axes])
