"""The one record of a run. It answers for the sizes and pipelines of all layers that took part."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from weakref import ref

from fastops._core import native
from fastops._plan.pipeline import Pipeline, Planned, Primitive, pipeline
from fastops._support import clock, symbolic
from fastops._support.arrays import Shape
from fastops._support.keys import is_inside

NO_FORWARD = "each forward permits one backward, and there is no forward left"


class Report:
    """What one plan shows of itself."""

    def __init__(
        self, input_shapes: dict[str, Shape], output_shapes: dict[str, Shape], forward: Sequence[Planned],
        backward: Sequence[Planned] | None = None, words: bytes = b"",
    ) -> None:  # fmt: skip
        self.input_shapes, self.output_shapes = input_shapes, output_shapes  # by each layer's path
        self.forward, self.backward = forward, backward  # the second is None until a backward has run
        self.words = words  # of the call, if any of those has symbolic sizes

    @cached_property
    def pipeline_fwd(self) -> Pipeline:
        return pipeline(self.forward, self.words)

    def at(self, words: bytes) -> Report:
        return Report(self.input_shapes, self.output_shapes, self.forward, self.backward, words)


class Membership:
    """A layer's tie to whatever ran it last, and its path there. Plans and records refer to this, not to the layer."""

    last_run: LastRun | None = None
    path = ""


Members = dict[str, ref[Membership]]  # by path


class LastRun:
    """The last run of a model, a step or a NumPy layer."""

    def __init__(self, name: str) -> None:
        self.gate = native.Gate(name)  # one call at a time
        self.report: Report | None = None
        self.no_backward: str | None = NO_FORWARD  # why there can be none; None while one is permitted
        self.changes = 0  # counts the runs, and the permissions that were withdrawn
        self.members: Members = {}
        self.claimed_at = -1  # the clock when it was last found to have them all

    def claim(self, members: Members) -> None:
        """Makes this the last run of these layers, and of no others. Call it inside the gate, before each run."""
        if self.claimed_at != (now := clock.now) or members != self.members:
            living = {path: member for path, weak in members.items() if (member := weak()) is not None}
            for other in {member.last_run for member in living.values()}:
                if other is not None and other is not self:
                    with other.gate:
                        other.dismiss("one of its layers has run on its own, or in another model, since the forward")
                        other.claimed_at = -1
            for weak in self.members.values():
                if (former := weak()) is not None and former.last_run is self:
                    former.last_run = None
            for path, member in living.items():
                member.last_run, member.path = self, path
        self.members, self.claimed_at = members, now

    def dismiss(self, reason: str) -> None:
        """Withdraws the permission for a backward."""
        if self.no_backward is None:
            self.no_backward, self.changes = reason, self.changes + 1

    def shapes(self, path: str) -> tuple[Shape, Shape] | None:
        """A layer's input and output shapes, if it ran."""
        if (report := self.report) is None or path not in report.output_shapes:
            return None
        return symbolic.at(report.words)((report.input_shapes[path], report.output_shapes[path]))

    @property
    def need_reset_bwd(self) -> bool:
        return self.report is None or self.report.backward is None

    def pipeline_fwd(self, path: str) -> Pipeline:
        return _part_of(self.report.pipeline_fwd if self.report else (), path)

    def pipeline_bwd(self, path: str) -> Pipeline:
        return _part_of(pipeline(self.report.backward or (), self.report.words) if self.report else (), path)


def _part_of(primitives: Sequence[Primitive], path: str) -> Pipeline:
    """Those that a layer, or any layer inside it, has a part in."""
    return Pipeline(p for p in primitives if any(is_inside(key, path) for key in p.layers))
