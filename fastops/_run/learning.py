"""Runs the calls in which host nodes decide shapes; see _ops/host.py.

To the cache, those shapes are further int arguments. The plan that it has for the call alone is a *probe*, which ends
at the first such node. With that node's shapes it has one that ends at the second, and so on up to the whole plan.
Most calls skip the probes, since a forecast from earlier calls names the whole plan at once.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from fastops._core import native
from fastops._ops.host import LOG, Kinds, Log, Unforeseen
from fastops._run import arguments
from fastops._run.arguments import Arrays, StaticArguments
from fastops._run.plan import Plan
from fastops._run.trace import Trace
from fastops._run.words import numbers_in, words_of
from fastops._support.arrays import Shape

Whole = TypeVar("Whole", bound=Plan)
Outcome = list[tuple[Kinds, Shape]]  # of each node so far: the kinds of its results, and all their sizes
MOST_REMEMBERED = 64  # calls' outcomes
_WORKSPACE = native.Workspace(64 << 20)


class Forecast:
    def __init__(self) -> None:
        self.was_right = True
        self._outcomes: dict[bytes, Outcome] = {}
        self._latest: tuple[bytes, Outcome] = b"", []

    def outcome(self, words: bytes) -> Outcome:
        """For new words it is the latest call's, in which each size changes as an equal word has."""
        if (known := self._outcomes.get(words)) is not None:
            return known
        earlier, outcome = self._latest
        return _changed(outcome, numbers_in(earlier), numbers_in(words))

    def note(self, words: bytes, outcome: Outcome) -> None:
        if len(self._outcomes) >= MOST_REMEMBERED:
            self._outcomes = {}
        self._outcomes[words], self._latest = outcome, (words, outcome)


def _changed(outcome: Outcome, before: Sequence[int], now: Sequence[int]) -> Outcome:
    changes = {old: new for old, new in zip(before, now) if old != new}
    return [(kinds, tuple([changes.get(size, size) for size in sizes])) for kinds, sizes in outcome]


class Probe(Plan):
    """Its program always ends in `Unforeseen`, and so changes nothing."""

    is_probe = True

    def __init__(self, trace: Trace, arrays: Arrays, name: str, key_end: Sequence[Hashable]) -> None:
        outside = trace.guards.outside
        if not outside.unwatchable and (changed := outside.change()):
            raise TypeError(
                f"{name}: it changes {changed}, which it also reads. A custom operation, a NumPy layer or a shape that "
                "depends on values has the code traced more than once for a call, so make that change outside"
            )
        super().__init__(trace, arrays)
        self._key_end, self._forecast = key_end, Forecast()

    def _run(self, arrays: Arrays) -> Arrays:
        return self.program.run(self.convert_inputs(arrays), _WORKSPACE)

    def run_call(
        self,
        arrays: Arrays,
        find: Callable[[tuple[Any, ...]], Whole | None],
        plan_for: Callable[[StaticArguments], Whole],
        run: Callable[[Whole, Arrays], Arrays],
    ) -> tuple[Whole, Arrays, Log]:
        """The whole plan, and the outputs of `run` for it. `find` looks into the cache, and `plan_for` may trace."""
        signature, forecast, log = native.signature(arrays), self._forecast, Log(arrays)
        assert signature is not None
        words = words_of(signature, self.static)
        first_guess = guess = forecast.outcome(words)
        known: Outcome = []
        token, may_guess = LOG.set(log), forecast.was_right
        try:
            while True:
                plan: Any = None
                if may_guess and len(outcome := guess) > len(known):
                    plan = find((signature, arguments.foreseeing(self.static, arrays, guess), *self._key_end))
                if plan is None or plan.is_probe:  # nothing is ever traced for a guess, whose sizes may not fit
                    outcome = known
                    plan = plan_for(arguments.foreseeing(self.static, arrays, known)) if known else self
                try:
                    outputs = (Probe._run if plan.is_probe else run)(plan, arrays)
                    break
                except Unforeseen:
                    earlier, known = len(known), _logged(log)
                    guess = _corrected(guess, known)
                    may_guess = len(known) > earlier  # else a branch that was not taken has left a gap
        finally:
            LOG.reset(token)
        forecast.was_right = outcome == first_guess or not first_guess
        forecast.note(words, [] if log.is_cut else outcome)
        log.arguments, log.results = (), {}
        return plan, outputs, log


def _logged(log: Log) -> Outcome:
    outcome: Outcome = []
    while results := log.results.get(len(outcome)):
        outcome.append((results.kinds, results.sizes))
    return outcome


def _corrected(guess: Outcome, known: Outcome) -> Outcome:
    before, now = ([size for _, sizes in each for size in sizes] for each in (guess[: len(known)], known))
    return known + _changed(guess[len(known) :], before, now)
