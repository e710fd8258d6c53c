"""Traced values: they look like arrays, and record what is done to them in a graph."""

from fastops._trace import (  # they fill in FUNCTIONS
    arithmetic,
    contractions,
    creating,
    rearranging,
    selecting,
    statistics,
)

__all__ = ["arithmetic", "contractions", "creating", "rearranging", "selecting", "statistics"]
