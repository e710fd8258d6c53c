"""The random state behind initial weights, dropout and noise."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from fastops._support import checks, clock

WEIGHTS, DROPOUT, NOISE = range(3)  # each has a generator of its own, so that one does not shift another's draws


class _Seed:
    def __init__(self, n: int | None) -> None:
        self.n, self.generators = n, dict[int, "np.random.Generator"]()
        self.stream: NoiseStream | None = None

    def generator(self, purpose: int) -> "np.random.Generator":
        """Made at first use, because importing numpy.random takes longer than importing fastops."""
        if purpose not in self.generators:
            self.generators.setdefault(purpose, np.random.default_rng(None if self.n is None else [purpose, self.n]))
        return self.generators[purpose]


_global, _seeded_at = _Seed(None), 0
_LOCAL: ContextVar[_Seed | None] = ContextVar("the seed of a seeded block", default=None)
BLANK: ContextVar[bool] = ContextVar("whether new layers' random weights are left as zeros", default=False)


def seed(n: int) -> None:
    """Seeds the initial weights of layers made from now on, and all dropout and noise."""
    global _global, _seeded_at
    with checks.blaming("seed"):
        _global = _Seed(checks.integer("n", n, 0, 2**128))
    _seeded_at = clock.tick()


@contextmanager
def seeded(n: int) -> Iterator[None]:
    """As `seed`, but only for what this thread makes inside the block."""
    with checks.blaming("seeded"):
        token = _LOCAL.set(_Seed(checks.integer("n", n, 0, 2**128)))
    try:
        yield
    finally:
        _LOCAL.reset(token)


@contextmanager
def blank_weights() -> Iterator[None]:
    """For layers whose weights are about to be loaded: drawing them would take longer than that."""
    token = BLANK.set(True)
    try:
        yield
    finally:
        BLANK.reset(token)


def generator(purpose: int) -> "np.random.Generator":
    """The generator for a layer or a stream that is being made: a `seeded` block's, or else the global one."""
    return (_LOCAL.get() or _global).generator(purpose)


REKEY_FACTOR = 6364136223846793005  # Knuth's for MMIX: with any odd increment, no key comes twice


class MaskStream:
    """The state of one dropout layer: (key, draws so far, rank). The kernel counts the draws."""

    _purpose = DROPOUT

    def __init__(self) -> None:
        self.state = np.zeros(3, np.int64)
        self.restore([int(generator(self._purpose).integers(2**63)), 0])

    @property
    def awaits_key(self) -> bool:
        """Whether `seed` was called since it took its key."""
        return self._keyed_at != _seeded_at

    def refresh(self) -> None:
        if self.awaits_key:
            self.restore([int(_global.generator(self._purpose).integers(2**63)), 0])

    def snapshot(self) -> list[int]:
        self.refresh()
        return [int(word) for word in self.state[:2]]

    def restore(self, snapshot: list[int]) -> None:
        self.state[:2], self._keyed_at = snapshot, _seeded_at
        clock.tick()  # another stream of its model may have this key

    def __getstate__(self) -> Any:
        return self.snapshot(), int(self.state[2])

    def __setstate__(self, state: Any) -> None:
        self.state = np.array([0, 0, state[1]], np.int64)
        self.restore(state[0])


class NoiseStream(MaskStream):
    """The stream of a Module or an optimizer."""

    _purpose = NOISE


class LazyNoise(NoiseStream):
    """It takes its key at its first use, so that a function which draws nothing shifts no other's draws."""

    def __init__(self) -> None:
        self.state, self._keyed_at = np.zeros(3, np.int64), -1


def loose_noise() -> NoiseStream:
    """The stream of noise that is drawn outside any Module or step."""
    owner = _LOCAL.get() or _global
    if owner.stream is None:
        owner.stream = NoiseStream()
    return owner.stream


def separate(streams: Iterable[MaskStream]) -> None:
    """Rekeys each of a model's streams that has the key of an earlier one, as a copy does, and would repeat its masks.

    The new key follows from the old one and the place, so copies of the whole model still draw alike.
    """
    taken = set()
    for place, stream in enumerate(streams):
        if not stream.awaits_key:
            key = int(stream.state[0])
            while key in taken:
                key = (key * REKEY_FACTOR + 2 * place + 1) % 2**63
            stream.state[0] = key
            taken.add(key)
