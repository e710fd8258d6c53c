"""The one cache of plans. It is bounded by bytes, and drops the least recently used first.

Each function, model, step and optimizer has its own `Cache`, so that a dropped model frees its plans at once. They
share a budget.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, Generic, Protocol, TypeVar
from weakref import ref

from fastops._plan.program import Program
from fastops._run.guards import Guards
from fastops._run.retracing import Retracing
from fastops._run.trace import Trace, check_repeatable
from fastops._support import clock

BUDGET_BYTES = 64 << 20
ALWAYS_KEPT = 2  # keys of each cache, whatever their size: one for training and one for validation
KEPT_MODES = 4  # plans for one key that differ in which layers are training, or in outside state
MOST_VETTED = 64  # states of the layers


class Cached(Protocol):
    @property
    def guards(self) -> Guards | None: ...
    @property
    def program(self) -> Program: ...
    @property
    def nbytes(self) -> int:
        """About what it keeps in memory, apart from weights and arenas."""


Entry = TypeVar("Entry", bound=Cached)
_caches: set["ref[Cache[Any]]"] = set()
_at_most_bytes = 0  # plans that went with their caches are counted until the next `_make_room`


class Cache(Generic[Entry]):
    """Safe from many threads. A hit changes nothing: running a program is what marks it as used."""

    def __init__(self, name: str = "") -> None:
        self.name, self.entries = name, dict[Hashable, list[Entry]]()  # the newest plan of each key comes first
        self._retracing, self._vetted, self._swept_at = Retracing(name), set[int](), -1
        _caches.add(ref(self, _caches.discard))

    def find(self, key: Hashable) -> Entry | None:
        for plan in self.entries.get(key, ()):
            if plan.guards is None or plan.guards.hold():
                return plan
        return None

    def plan(self, key: Hashable, record: Callable[[], Trace], build: Callable[[Trace], Entry]) -> Entry:
        """One that is right for this call. It is kept if it can be right for another."""
        plan = self.find(key)
        if plan is None:
            plan = build(trace := self._vetted_trace(record))
            self._retracing.note(trace.guards, trace.static)
            trace.guards.make_ready()
            if plan.guards is not None:
                self._drop_outdated()
            if trace.guards.is_steady():
                self.add(key, plan)
        return plan

    def add(self, key: Hashable, plan: Entry) -> None:
        global _at_most_bytes
        self.entries[key] = [plan, *self.entries.get(key, ())][:KEPT_MODES]
        _at_most_bytes += plan.nbytes
        if _at_most_bytes > BUDGET_BYTES:
            _make_room()

    def _vetted_trace(self, record: Callable[[], Trace]) -> Trace:
        """Users' code is traced twice at first. Code that changes what it reads is not: a second run would show."""
        first = record()
        if first.tracer.ran_users_code and first.guards.is_steady():
            makes_parameters = any(layer.parameters() for layer in first.tracer.made_here.values())
            if makes_parameters or first.guards.state not in self._vetted:
                check_repeatable(self.name, first, record())
                if len(self._vetted) >= MOST_VETTED:
                    self._vetted.clear()
                self._vetted.add(first.guards.state)
        return first

    def _drop_outdated(self) -> None:
        """Outdated plans may keep old weights alive."""
        if self._swept_at != clock.now:
            self._swept_at = clock.now
            for key, plans in self.entries.copy().items():
                if any(plan.guards and plan.guards.is_outdated() for plan in plans):
                    self.entries.pop(key, None)


def _last_used(plans: Sequence[Cached]) -> int:
    return max(plan.program.used for plan in plans)


def _make_room() -> None:
    """Goes down to three quarters of the budget, so that this search is rare."""
    global _at_most_bytes
    total, candidates = 0, []
    for cache in filter(None, [each() for each in _caches.copy()]):
        entries = cache.entries.copy().items()
        sized = [(_last_used(plans), sum(plan.nbytes for plan in plans), cache, key) for key, plans in entries]
        total += sum(nbytes for _, nbytes, _, _ in sized)
        candidates += sorted(sized, key=itemgetter(0))[:-ALWAYS_KEPT]
    for _, nbytes, cache, key in sorted(candidates, key=itemgetter(0)):
        if total <= BUDGET_BYTES * 3 // 4:
            break
        cache.entries.pop(key, None)
        total -= nbytes
    _at_most_bytes = total
