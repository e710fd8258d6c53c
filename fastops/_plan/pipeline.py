"""What users see of a plan."""

from typing import NamedTuple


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
