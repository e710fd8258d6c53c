"""Turns operations into pipelines of primitives. docs/architecture.md walks through it."""
