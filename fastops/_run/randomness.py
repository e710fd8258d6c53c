"""The random state behind initial weights and dropout."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from fastops import _checks
from fastops._run import clock

_seed: int | None = None
_seeded_at = 0


def seed(n: int) -> None:
    """Seeds the initial weights of layers made from now on, and every dropout layer."""
    global _seed, _seeded_at
    with _checks.blaming("seed"):
        _seed = _checks.integer("n", n, 0, 2**128)
    generator.cache_clear()
    _seeded_at = clock.tick()


@cache
def generator(purpose: int) -> "np.random.Generator":
    """Made at first use, because importing numpy.random takes longer than importing fastops."""
    return np.random.default_rng(None if _seed is None else [purpose, _seed])


WEIGHTS, DROPOUT = 0, 1
REKEY_FACTOR = 6364136223846793005  # Knuth's for MMIX: with any odd increment, no key comes twice


class MaskStream:
    """One dropout layer's state: (key, masks drawn so far, rank). The kernel counts the masks."""

    def __init__(self) -> None:
        self.state, self._keyed_at = np.zeros(3, np.uint64), -1
        self.refresh()

    @property
    def awaits_key(self) -> bool:
        """Whether `seed` was called since it took its key."""
        return self._keyed_at != _seeded_at

    def refresh(self) -> None:
        if self.awaits_key:
            self.restore([int(generator(DROPOUT).integers(2**63)), 0])

    def snapshot(self) -> list[int]:
        self.refresh()
        return [int(word) for word in self.state[:2]]

    def restore(self, snapshot: list[int]) -> None:
        self.state[:2], self._keyed_at = snapshot, _seeded_at
        clock.tick()  # another stream of its model may have this key

    def __getstate__(self) -> Any:
        return self.snapshot(), int(self.state[2])

    def __setstate__(self, state: Any) -> None:
        self.state = np.array([0, 0, state[1]], np.uint64)
        self.restore(state[0])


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
