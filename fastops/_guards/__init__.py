"""Finds the Python state that traced code reads, so that a plan runs only while that is unchanged."""
