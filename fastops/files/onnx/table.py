"""The table from ONNX's operators to ours. The families that model.py imports fill it.

A rule takes a node's inputs by position and its attributes by name, and is written with NumPy's functions. On traced
values those add nodes. On plain arrays they just run, which is how shape arithmetic folds away. An attribute that the
rule has no parameter for is refused. It may also ask for `opset`, for the number of its `outputs`, and for the element
`types` of its inputs and then of its first output. The name of an operator from another domain begins with that.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastops._ops import indexing
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64
from fastops._trace import traced
from fastops._trace.traced import Traced
from fastops.files.listing import Step

OLDEST_OPSET, NEWEST_OPSET = 9, 29  # an operator that was revised after that may mean something else
MICROSOFT, ML = "com.microsoft.", "ai.onnx.ml."
ROLES_KEY = "fastops_roles"  # in the metadata of our exports, since ONNX does not say what is learned
Array = Any  # a traced value, or a plain array; while a model is exported, that may hold symbolic sizes as objects
Function = TypeVar("Function", bound=Callable[..., Any])


class Facts(NamedTuple):
    """What is known of the values when a file is read."""

    arrays: dict[str, np.ndarray]
    types: dict[str, int]  # of their elements, by ONNX's numbers


class Body(NamedTuple):
    """A subgraph. Its node lists all that it reads from outside as further inputs."""

    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]


class Arrays(tuple[Array, ...]):
    """One of ONNX's sequences."""


def bodies_of(step: Step) -> list[Body]:
    return [each for each in step.attributes.values() if isinstance(each, Body)]


def with_bodies(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps, each before those in its subgraphs."""
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from with_bodies(body.steps)


class Rule(NamedTuple):
    function: Callable[..., Any]
    folds: bool = True  # it gives plain arrays for plain arrays
    known: Collection[int] = ()  # the inputs whose values it needs when a plan is made
    learns: bool = False  # only running it tells the shapes of its results
    draws: bool = False  # random numbers
    weights: Collection[int] = ()  # those that are Parameters even if a Constant node holds them
    statistics: Collection[int] = ()  # those that are buffers
    outputs: float = 1  # at most
    gives: Callable[[Step], int] | None = None  # the element type of its first output, where no schema tells it
    choices: dict[str, Collection[Any]] = {}  # for attributes of which only some values are supported
    refusals: Callable[[Step, Facts], Iterable[str]] = lambda *_: ()  # anything else that is not


RULES: dict[str, Rule] = {}


def operator(*names: str, **traits: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(function, **traits)))
        return function

    return register


def lifted(x: Array) -> Traced:
    """A plain array of floats keeps its width, which it would not beside a traced one."""
    if isinstance(x, Traced) or x.dtype.kind in "bO":
        return traced.lift(x if x.dtype != object else x.tolist())
    return Traced(traced.as_dtype(x, np.promote_types(x.dtype, np.float32) if x.dtype.kind == "f" else INT64))


def values(*arrays: Array | None) -> list[Any]:
    """The graph's values, in the dtype of the first; None stays."""
    first = lifted(arrays[0]).value
    return [first, *(None if x is None else traced.as_dtype(x, first.dtype) for x in arrays[1:])]


def sizes(x: Array) -> list[Any]:
    """The numbers of an attribute, or of an input that is known before the run."""
    return list(x) if isinstance(x, tuple) else x.reshape(-1).tolist()


def number(x: Any, default: Any = None) -> Any:
    """The same for one that has a single element, or is absent."""
    if x is None or not isinstance(x, np.ndarray):
        return default if x is None else x
    (found,) = sizes(x)
    return found


def arange(count: int) -> Array:
    return Traced(indexing.places(count)) if symbolic.is_symbolic(count) else np.arange(count)


def along(x: Array, axis: int, item: Any) -> Array:
    return x[(*[slice(None)] * checks.axis(axis, x.shape), item)]


def apply(name: str, /, *inputs: Any, **attributes: Any) -> Any:
    """Another operator's rule."""
    return RULES[name].function(*inputs, **attributes)
