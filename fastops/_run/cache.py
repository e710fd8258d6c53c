"""The one cache of plans. It is bounded by bytes, and drops the least recently used first.

Each function, model, step and optimizer has its own `Cache`, so that a dropped model frees its plans at once. They
share a budget.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, Generic, Protocol, TypeVar
from weakref import ref

from fastops._core import native
from fastops._plan.program import Program
from fastops._run.family import Family, planning
from fastops._run.guards import Guards
from fastops._run.learning import Probe
from fastops._run.retracing import Retracing
from fastops._run.skeleton import Skeleton
from fastops._run.timing import timed
from fastops._run.trace import Trace, check_repeatable
from fastops._run.words import Call, Reader, words_of
from fastops._support import clock
from fastops._support.symbolic import Symbols

Key = tuple[Any, ...]  # a call's signature, its StaticArguments or None, and then all else that its plan depends on
Record = Callable[[Call], Trace]
Build = Callable[[Trace, tuple[Any, ...]], Any]  # makes the plan of a trace, for arrays like these

BUDGET_BYTES = 64 << 20
ALWAYS_KEPT = 2  # keys of each cache, whatever their size: one for training and one for validation
KEPT_MODES = 4  # plans for one key that differ in which layers are training, or in outside state
MOST_VETTED = 64  # states of the layers
MOST_SYMBOLIC_PLANS, MOST_FAMILIES = 48, 256
MOST_COPY_BYTES = 256 << 10  # of one cache's copies of such plans; each saves a repeated size a few microseconds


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
    """Safe from many threads. Running a program is what marks it as used.

    Plans for one size lie under their calls' keys, and so do recent copies of the plans for many sizes; see family.py.
    """

    def __init__(self, name: str = "") -> None:
        self.name, self.entries = name, dict[Hashable, list[Entry]]()  # the newest plan of each key comes first
        self._retracing, self._vetted, self._swept_at = Retracing(name), set[int](), -1
        self._families: dict[Hashable, Family] = {}
        self._copies: deque[tuple[Key, ref[Any]]] = deque()  # oldest first
        _caches.add(ref(self, _caches.discard))

    def find(self, key: Key) -> Entry | None:
        for plan in self.entries.get(key, ()):
            if plan.guards is None or plan.guards.hold():
                return plan
        if not self._families or key[0] is None or (family := self._families.get(_family_key(key))) is None:
            return None
        words = words_of(key[0], key[1])
        symbolic_plans: Any = self.entries.get(family.key, ())
        for each in symbolic_plans:
            if (plan := each.at(words, key[1])) is not None and (plan.guards is None or plan.guards.hold()):
                family.unused = 0
                self._add_copy(key, plan)
                return plan
        return None

    def plan(self, key: Key, arrays: tuple[Any, ...], record: Record, build: Build) -> Entry:
        """One that is right for this call. It is kept if it can be right for another. It may be a `Probe`."""

        def build_or_probe(trace: Trace, arrays: tuple[Any, ...]) -> Any:
            return Probe(trace, arrays, self.name, key[2:]) if trace.is_partial else build(trace, arrays)

        return self.find(key) or native.without_collecting(self._new_plan, key, arrays, record, build_or_probe)

    def _new_plan(self, key: Key, arrays: tuple[Any, ...], record: Record, build: Build) -> Entry:
        call, words, trace, plan = Call(arrays, key[1]), words_of(key[0], key[1]), None, None
        if len(self._families) >= MOST_FAMILIES:
            self._families.clear()
        family = self._families.setdefault(name := _family_key(key), Family(name, words))
        family.note(words)
        if family.may_stay_symbolic(words) and family.deserves_plan():
            trace = self._vetted_trace(record, call) if family.runs_users_code else None
            if trace is None or trace.guards.is_steady():
                plan = self._symbolic_plan(family, call, words, record, build, trace)
            if plan is not None:
                self._add_copy(key, plan)
                return plan
        trace = trace or self._vetted_trace(record, call)
        family.runs_users_code = trace.tracer.ran_users_code
        if family.culprit and trace.guards.is_steady():
            trace, plan = self._plan_by_skeleton(family, call, words, record, build, trace)
        if plan is None:
            with timed("planning"), planning(None):
                plan = build(trace, arrays)
        self._keep(key, plan, trace, KEPT_MODES, family.culprit)
        return plan

    def add(self, key: Hashable, plan: Entry, most: int = KEPT_MODES) -> None:
        global _at_most_bytes
        self.entries[key] = [plan, *self.entries.get(key, ())][:most]
        _at_most_bytes += plan.nbytes
        if _at_most_bytes > BUDGET_BYTES:
            _make_room()

    def _keep(self, key: Hashable, plan: Entry, trace: Trace, most: int, culprit: str = "") -> None:
        if not trace.is_partial:
            self._retracing.note(trace.guards, trace.static, culprit)
        trace.guards.make_ready()
        if plan.guards is not None:
            self._drop_outdated()
        if trace.guards.is_steady():
            self.add(key, plan, most)

    def _add_copy(self, key: Key, plan: Entry) -> None:
        self.entries[key] = [plan, *self.entries.get(key, ())][:KEPT_MODES]
        self._copies.append((key, ref(plan)))
        while len(self._copies) * plan.nbytes > MOST_COPY_BYTES and len(self._copies) > KEPT_MODES:
            key, oldest = self._copies.popleft()
            if others := [each for each in self.entries.pop(key, ()) if each is not oldest()]:
                self.entries[key] = others

    def _symbolic_plan(
        self, family: Family, call: Call, words: bytes, record: Record, build: Build, plain: Trace | None
    ) -> Entry | None:
        """Keeps a plan for many sizes, and gives its copy for this call."""
        with planning(symbols := Symbols()):
            symbolic_call = family.symbolic_call(symbols, call, words)
            try:
                with timed("tracing"):
                    trace = record(symbolic_call)
            except Exception:
                trace = None
            if trace is None and plain is None:
                self._vetted_trace(record, call)  # if the call is at fault, this raises the error that it always does
            general = _tried(build, trace, symbolic_call) if family.accepts(symbols, words, trace, plain) else None
        if trace is None or general is None or (plan := general.at(words, call.static)) is None:
            return None
        self._keep(family.key, general, trace, MOST_SYMBOLIC_PLANS)
        return plan

    def _plan_by_skeleton(
        self, family: Family, call: Call, words: bytes, record: Record, build: Build, trace: Trace
    ) -> tuple[Trace, Entry | None]:
        """The copy of a plan for many sizes that fits a plain trace, if any; and a trace for this call."""
        skeleton = Skeleton(trace)
        key, words = (family.key, skeleton.key), words + skeleton.words
        known: Any = self.entries.get(key, ())
        plan = next(filter(None, (each.at(words, call.static) for each in known)), None)
        if plan is not None:
            family.unused = 0
        elif any((history := family.skeleton_history(skeleton.key, words)).groups) and family.deserves_plan():
            with planning(symbols := Symbols()):
                symbolic_call = (reader := Reader(symbols, words, history.groups)).call(call)
                skeleton.generalise(symbols, reader)
                general = _tried(build, trace, symbolic_call)
            if (plan := general and general.at(words, call.static)) is None:
                return self._vetted_trace(record, call), None
            general.adopt(trace)
            self.add(key, general, MOST_SYMBOLIC_PLANS)
        if plan is not None:
            plan.adopt(trace)
        return trace, plan

    def _vetted_trace(self, record: Record, call: Call) -> Trace:
        """Users' code is traced twice at first. Code that changes what it reads is not: a second run would show."""
        with timed("tracing"), planning(None):
            first = record(call)
        if first.tracer.ran_users_code and first.guards.is_steady():
            makes_parameters = any(layer.parameters() for layer in first.tracer.made_here.values())
            if makes_parameters or first.guards.state not in self._vetted:
                with timed("tracing"), planning(None):
                    again = call._replace(is_watched=first.tracer.recorder.has_lent)  # or it would copy those arrays
                    check_repeatable(self.name, first, record(again))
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


def _family_key(key: Key) -> Hashable:
    return native.without_sizes(key[0]), key[1] and key[1][:-1], *key[2:]


def _tried(build: Build, trace: Any, call: Call) -> Any:
    """None if the plan for these very sizes must say what is wrong with them."""
    try:
        with timed("planning"):
            return build(trace, call.arrays)
    except (ValueError, ArithmeticError):
        return None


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
