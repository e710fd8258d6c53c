"""What a trace has read, and so for how long its plan holds."""

from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar
from weakref import ref

import numpy as np

from fastops._guards.recorder import Outside
from fastops._run import randomness
from fastops._run.arguments import StaticArguments
from fastops._run.cache import Cached, Plans
from fastops._run.randomness import MaskStream
from fastops._run.retracing import Retracing
from fastops._support import clock
from fastops.parameter import Parameter

KEPT_MODES = 4  # plans for one signature that differ in which layers are training, or in outside state


class Versioned(Protocol):
    """A layer or an optimizer. No version ever comes back, but a mode may."""

    _version: int
    _training: bool


class Reads:
    """It refers to layers weakly: a model owns its plans, and a cycle would keep both until a full collection."""

    def __init__(self) -> None:
        self.marks: dict[int, tuple[ref[Versioned], int, bool]] = {}
        self.arrays: dict[Parameter, np.ndarray] = {}
        self.streams: dict[MaskStream, None] = {}  # in the order in which they take new keys
        self.before_each_call: list[Callable[[], object]] = []  # for edits that no assignment reports
        self.checked_at = -1  # the clock when all was last found unchanged
        self.take_guards(Outside())

    def take_guards(self, outside: Outside) -> None:
        self.outside, self.guards = outside, outside.guards  # on the Python state that users' code has read

    def is_steady(self) -> bool:
        """False if the traced code has changed what it reads, or has read what cannot be watched."""
        return not self.outside.unwatchable and not self.outside.change()

    def change(self) -> str | None:
        """The name of something that is no longer as it was read."""
        changed = (
            thing
            for watched, version, _ in self.marks.values()
            if (thing := watched()) is not None and thing._version != version
        )
        return self.outside.change() or next((f"an attribute of a {type(each).__name__}" for each in changed), None)

    def watch(self, thing: Versioned) -> None:
        self.marks[id(thing)] = ref(thing), thing._version, thing._training

    @property
    def state(self) -> int:
        return hash(tuple(mark[1:] for mark in self.marks.values()))

    def has_its_arrays(self) -> bool:
        """False once a Parameter has been converted, which any layer that it is assigned to may do."""
        return all(parameter._data is array for parameter, array in self.arrays.items())

    def is_outdated(self) -> bool:
        versions = ((getattr(watched(), "_version", None), version) for watched, version, _ in self.marks.values())
        return any(now != then for now, then in versions) or not self.has_its_arrays()

    def hold(self) -> bool:
        """Whether the layers are as the plan needs them. If so, all is made ready for that."""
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


class Traced(Cached, Protocol):
    reads: Reads


Plan = TypeVar("Plan", bound=Traced)


class _Modes(list[Plan]):
    @property
    def nbytes(self) -> int:
        return sum(plan.nbytes for plan in self)

    @property
    def used(self) -> int:
        return max(plan.used for plan in self)


class TracedPlans(Generic[Plan]):
    """Plans that hold only while what their traces read is unchanged."""

    def __init__(self, name: str) -> None:
        self._plans: Plans[_Modes[Plan]] = Plans()
        self._entries, self._retracing, self._swept_at = self._plans.entries, Retracing(name), -1

    def find(self, key: Hashable) -> Plan | None:
        for plan in self._entries.get(key, ()):
            reads = plan.reads
            if ((reads.checked_at == clock.now and not reads.before_each_call) or reads.hold()) and reads.guards.hold():
                return plan
        return None

    def add(self, key: Hashable, plan: Plan, form: StaticArguments | None) -> None:
        """The plan is right for the call that it was traced in, which has this form."""
        self._retracing.note(plan.reads, form and form.parts)
        plan.reads.hold()
        entries = self._entries
        if self._swept_at != clock.now:  # outdated plans may keep old weights alive
            self._swept_at = clock.now
            for other, modes in entries.copy().items():
                if any(each.reads.is_outdated() for each in modes):
                    entries.pop(other, None)
        if plan.reads.is_steady():
            self._plans.add(key, _Modes([plan, *entries.get(key, [])][:KEPT_MODES]))
