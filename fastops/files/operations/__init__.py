"""The operations of a file: what each of the graph's nodes is stored as, and what makes it again.

A file is untrusted, so each function here checks all that its operation's kernels take for granted: the inputs' dtypes,
shapes and memory orders, every attribute, and that indices are in range. docs/model-files.md lists the operations.
Their names and attributes are part of the format.
"""

from fastops.files.operations import arrays, layers

__all__ = ["arrays", "layers"]  # they fill in table.OPERATIONS
