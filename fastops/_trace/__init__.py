"""Traced values: they look like arrays, and record what is done to them in a graph."""

from fastops._trace import arithmetic, contractions, rearranging, selecting, statistics  # they fill in FUNCTIONS

__all__ = ["arithmetic", "contractions", "rearranging", "selecting", "statistics"]
