"""The one cache of plans. It is bounded by bytes, and drops the least recently used first.

Each function, model and step has its own `Plans`, so that a dropped model frees its plans at once. They share a budget.
"""

from collections.abc import Hashable
from typing import Any, Generic, Protocol, TypeVar
from weakref import ref

BUDGET_BYTES = 64 << 20
ALWAYS_KEPT = 2  # of each owner's plans, whatever their size: one for training and one for validation


class Cached(Protocol):
    @property
    def nbytes(self) -> int:
        """About what it keeps in memory, apart from weights and arenas."""

    @property
    def used(self) -> int:
        """Larger for one that ran later."""


Plan = TypeVar("Plan", bound=Cached)
_owners: set["ref[Plans[Any]]"] = set()
_at_most_bytes = 0  # plans that went with their owners are counted until the next `_make_room`


class Plans(Generic[Plan]):
    """Safe from many threads. A hit costs one look-up in `entries`: running a program is what marks it as used."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Plan] = {}
        _owners.add(ref(self, _owners.discard))

    def add(self, key: Hashable, plan: Plan) -> None:
        global _at_most_bytes
        self.entries.pop(key, None)
        self.entries[key] = plan
        _at_most_bytes += plan.nbytes
        if _at_most_bytes > BUDGET_BYTES:
            _make_room()


def _make_room() -> None:
    """Goes down to three quarters of the budget, so that this search is rare."""
    global _at_most_bytes
    total, candidates = 0, []
    for owner in filter(None, [each() for each in _owners.copy()]):
        by_age = sorted(owner.entries.copy().items(), key=lambda entry: entry[1].used)
        total += sum(plan.nbytes for _, plan in by_age)
        candidates += [(plan.used, plan.nbytes, owner, key) for key, plan in by_age[:-ALWAYS_KEPT]]
    for _, nbytes, owner, key in sorted(candidates, key=lambda candidate: candidate[0]):
        if total <= BUDGET_BYTES * 3 // 4:
            break
        owner.entries.pop(key, None)
        total -= nbytes
    _at_most_bytes = total
