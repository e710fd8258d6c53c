"""Plans for the calls that differ only in their sizes and their int arguments.

The first gets a plan for its own sizes. From then on, what has changed is traced as symbolic, and one plan serves all
sizes that pass its guards. If Python needs such a size's number, each size is traced, and finds its plan by
its skeleton.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from fastops._compile import compare
from fastops._guards.recorder import quote
from fastops._run.trace import Trace
from fastops._run.words import Call, History, Reader, numbers_in
from fastops._support import symbolic
from fastops._support.symbolic import PLANNING, Symbols
from fastops._trace.tracer import users_caller

MISSES_FOR_OWN_TRACE = 8  # with the same numbers for Python, before the other sizes are traced as symbolic
MOST_UNUSED, RETRY_EVERY = 12, 32  # plans for many sizes that served only one, before most calls get plain ones
MOST_REMEMBERED = 256  # skeletons, and sets of such numbers
UNLIKE_AN_INT = "it takes another way when a size is symbolic, as type(n) or a library's compiled code may"


@contextmanager
def planning(symbols: Symbols | None) -> Iterator[None]:
    token = PLANNING.set(symbols)
    try:
        yield
    finally:
        PLANNING.reset(token)
        if symbols:
            symbols.close()


class Family:
    def __init__(self, key: Hashable, words: bytes) -> None:
        self.key, self.history = key, History(words)  # the key of its plans for many sizes
        self.runs_users_code = True  # until a trace has shown otherwise
        self.unused = 0  # plans for many sizes that were asked for since one served a second size
        self.culprit = ""  # why Python needs a number
        self._pinned: set[int] = set()  # the words whose numbers it needs
        self._misses = Counter[tuple[int, ...]]()  # by those numbers
        self._skeletons: dict[Hashable, History] = {}

    def note(self, words: bytes) -> None:
        """Of a call that has found no plan."""
        if self.history.add(words):  # words that went together have parted, and Python may need only some of them
            self._pinned.clear()

    def deserves_plan(self) -> bool:
        """Whether to make one more for many sizes, which costs more than a plain one."""
        self.unused += 1
        return self.unused <= MOST_UNUSED or self.unused % RETRY_EVERY == 0

    def may_stay_symbolic(self, words: bytes) -> bool:
        if not set(self.history.groups) - {0, *self._pinned_groups()}:
            return False
        if not self._pinned:
            return True
        if len(self._misses) >= MOST_REMEMBERED:
            self._misses.clear()
        numbers = numbers_in(words)
        self._misses[key := tuple(numbers[place] for place in sorted(self._pinned))] += 1
        return self._misses[key] >= MISSES_FOR_OWN_TRACE

    def symbolic_call(self, symbols: Symbols, call: Call, words: bytes) -> Call:
        return Reader(symbols, words, self.history.groups, self._pinned_groups()).call(call)

    def accepts(self, symbols: Symbols, words: bytes, trace: Trace | None, plain: Trace | None) -> bool:
        """Whether a symbolic trace holds for other sizes. None is one that has raised, where the `plain` one ran."""
        if fixes := symbols.fixes:
            self._pinned |= symbolic.words_behind([fix.size for fix in fixes])
            caller = users_caller(fixes[0].callers)
            self.culprit = f"{quote(*caller) if caller else 'one of its operations'} needs the number of a size"
            return False
        if trace is None or not trace.guards.is_steady() or (plain and not _agree(plain, trace, words)):
            self._pinned |= {place for place, group in enumerate(self.history.groups) if group}
            self.culprit = UNLIKE_AN_INT
            return False
        return True

    def skeleton_history(self, skeleton: Hashable, words: bytes) -> History:
        if skeleton in self._skeletons:
            self._skeletons[skeleton].add(words)
        elif len(self._skeletons) >= MOST_REMEMBERED // 16:  # a loop over a length makes one for each
            del self._skeletons[next(iter(self._skeletons))]
        return self._skeletons.setdefault(skeleton, History(words))

    def _pinned_groups(self) -> set[int]:
        return {self.history.groups[place] for place in self._pinned}


def _agree(plain: Trace, other: Trace, words: bytes) -> bool:
    kinds = [(y.shape, y.dtype) for y in plain.results], [(symbolic.at(words)(y.shape), y.dtype) for y in other.results]
    return (
        (plain.structure, kinds[0]) == (other.structure, kinds[1])
        and list(plain.tracer.parameters) == list(other.tracer.parameters)
        and compare.outline(plain.graph, plain.outputs) == compare.outline(other.graph, other.outputs, words)
    )
