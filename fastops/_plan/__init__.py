"""Cuts work on buffers into primitives, and assembles those into programs. All tuning policy is here."""
