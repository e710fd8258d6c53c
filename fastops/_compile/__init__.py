"""Functions of a graph: its gradient, the passes that fuse it, and its lowering to a program."""
