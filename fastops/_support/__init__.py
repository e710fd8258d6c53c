"""Small helpers for every other package. Nothing here knows of graphs or layers."""
