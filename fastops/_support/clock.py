"""Counts changes to all models, so that a steady step checks one number rather than walking its layers."""

from itertools import count

_ticks = count(1)
now = 0


def tick() -> int:
    """Notes a change, and returns a number that no other change has."""
    global now
    now = moment = next(_ticks)
    return moment
