"""All that a trace has read, and so for how long its plan holds."""

from collections.abc import Callable, Iterable
from typing import Protocol
from weakref import ref

import numpy as np

from fastops._guards.recorder import Outside
from fastops._run import randomness
from fastops._run.randomness import MaskStream
from fastops._support import clock
from fastops.parameter import Parameter


class Versioned(Protocol):
    """A layer or an optimizer. No version ever comes back, but a mode may."""

    _version: int
    _training: bool


class Guards:
    """They refer to layers weakly: a model owns its plans, and a cycle would keep both until a full collection."""

    def __init__(self, streams: dict[MaskStream, None], before_each_call: list[Callable[[], object]]) -> None:
        self.streams = streams  # in the order in which they take new keys
        self.before_each_call = before_each_call  # for edits that no assignment reports
        self.marks: dict[int, tuple[ref[Versioned], int, bool]] = {}
        self.arrays: dict[Parameter, np.ndarray] = {}
        self.outside: Outside  # the Python state that users' code has read, once the trace has ended
        self.checked_at = -1  # the clock when all but that was last found unchanged

    def watch(self, thing: Versioned, parameters: Iterable[Parameter]) -> None:
        self.marks[id(thing)] = ref(thing), thing._version, thing._training
        self.arrays.update((p, p._data) for p in parameters)

    def hold(self) -> bool:
        """Whether the plan is right for a call now. If so, its streams and copies have been made ready for that."""
        is_ready = (self.checked_at == clock.now and not self.before_each_call) or self.make_ready()
        return is_ready and self.outside.guards.hold()

    def make_ready(self) -> bool:
        """Whether the layers are as the plan needs them."""
        for notice in self.before_each_call:
            notice()
        if self.checked_at == (now := clock.now):
            return True
        if self.is_outdated() or any(getattr(w(), "_training", None) != mode for w, _, mode in self.marks.values()):
            return False
        for stream in self.streams:
            stream.refresh()
        randomness.separate(self.streams)
        self.checked_at = now
        return True

    @property
    def are_needed(self) -> bool:
        return bool(self.marks or self.arrays or self.streams or self.before_each_call)

    def is_outdated(self) -> bool:
        """Whether they can never hold again."""
        versions = ((getattr(watched(), "_version", None), version) for watched, version, _ in self.marks.values())
        return any(now != then for now, then in versions) or not self.has_its_arrays()

    def has_its_arrays(self) -> bool:
        """False once a Parameter has been converted, which any layer that it is assigned to may do."""
        return all(parameter._data is array for parameter, array in self.arrays.items())

    def is_steady(self) -> bool:
        """False if the traced code has changed what it reads, or has read what cannot be watched."""
        return not self.outside.unwatchable and not self.outside.change()

    def change(self) -> str | None:
        """The name of something that is no longer as it was read."""
        marked = ((watched(), version) for watched, version, _ in self.marks.values())
        changed = (thing for thing, version in marked if thing is not None and thing._version != version)
        return self.outside.change() or next((f"an attribute of a {type(each).__name__}" for each in changed), None)

    @property
    def state(self) -> int:
        """A hash of the layers' versions and modes."""
        return hash(tuple(mark[1:] for mark in self.marks.values()))
