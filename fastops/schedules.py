"""Learning rates as functions of the number of updates so far, for an optimizer's `lr`. They pickle."""

import math
from collections.abc import Callable
from functools import partial

from fastops._support import checks

__all__ = ["cosine", "linear", "step_decay"]

Schedule = Callable[[int], float]


def cosine(peak: float, steps: int, warmup: int = 0, end: float = 0.0) -> Schedule:
    """Rises from 0 to `peak` over `warmup` updates, falls along half a cosine to `end` at `steps`, and stays there."""
    return _after_warmup("cosine", _cosine, peak, steps, warmup, end)


def linear(peak: float, steps: int, warmup: int = 0, end: float = 0.0) -> Schedule:
    """As `cosine`, but it falls along a line."""
    return _after_warmup("linear", _line, peak, steps, warmup, end)


def step_decay(start: float, every: int, factor: float) -> Schedule:
    """`start`, multiplied by `factor` after `every` so many updates."""
    with checks.blaming("step_decay"):
        start, factor = checks.non_negative("start", start), checks.non_negative("factor", factor)
        return partial(_decayed, start, checks.integer("every", every, 1), factor)


def _after_warmup(
    name: str, fall: Callable[[float], float], peak: float, steps: int, warmup: int, end: float
) -> Schedule:
    with checks.blaming(name):
        peak, end, steps = (
            checks.non_negative("peak", peak),
            checks.non_negative("end", end),
            checks.integer("steps", steps, 1),
        )
        return partial(_rate, fall, peak, steps, checks.integer("warmup", warmup, 0, steps), end)


def _rate(fall: Callable[[float], float], peak: float, steps: int, warmup: int, end: float, updates: int) -> float:
    if updates < warmup:
        return peak * updates / warmup
    return end + (peak - end) * fall((updates - warmup) / (steps - warmup)) if updates < steps else end


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _line(progress: float) -> float:
    return 1 - progress


def _decayed(start: float, every: int, factor: float, updates: int) -> float:
    return start * factor ** (updates // every)
