"""What users see of a plan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastops._support import symbolic

Detail = tuple[Any, ...]  # a format string, and the sizes that go into it


def dimensions(*sizes: int) -> Detail:
    return "x".join(["{}"] * len(sizes)), *sizes


class Primitive(NamedTuple):
    """One step of a pipeline."""

    kernel: str
    detail: str  # its sizes, and what is fused into it
    tasks: int
    layers: tuple[str, ...]  # the dotted keys of the layers that have a part in it; "" is the model itself
    flops: int = 0

    def __str__(self) -> str:
        owners = ", ".join(filter(None, self.layers))
        tasks = "1 task" if self.tasks == 1 else f"{self.tasks} tasks"
        return f"{self.kernel}({', '.join(filter(None, [self.detail, tasks]))})" + (f"  [{owners}]" if owners else "")


class Pipeline(tuple[Primitive, ...]):
    """Primitives in the order in which they run."""

    def __repr__(self) -> str:
        return "\n".join(f"{index:3}  {primitive}" for index, primitive in enumerate(self)) or "(empty pipeline)"


class Planned(NamedTuple):
    """A primitive whose numbers may be symbolic."""

    kernel: str
    detail: Detail
    tasks: int
    layers: tuple[str, ...]
    flops: float = 0
    rounds: int = 1  # it runs its tasks so many times, and each round waits for the one before


def described(planned: Sequence[Planned], words: bytes = b"") -> list[Primitive]:
    """As they are in the call that the words describe. One without tasks is a form that its sizes do not take."""
    return [
        Primitive(kernel, detail[0].format(*detail[1:]).strip(), tasks, layers, int(flops))
        for kernel, detail, tasks, layers, flops, _ in map(symbolic.at(words), planned)
    ]


def pipeline(planned: Sequence[Planned], words: bytes = b"") -> Pipeline:
    return Pipeline(primitive for primitive in described(planned, words) if primitive.tasks)
