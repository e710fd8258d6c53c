"""The operations of a file: what each of the graph's nodes is stored as, and what makes it again.

A file is untrusted, so each function here checks all that its operation's kernels take for granted: the inputs' dtypes,
shapes and memory orders, every attribute, and that indices are in range. docs/model-files.md lists the operations.
Their names and attributes are part of the format.
"""

from collections.abc import Container
from importlib import import_module

from fastops._graph.graph import Graph, Node
from fastops.files.listing import Step
from fastops.files.operations.table import OPERATIONS, SAVERS, Operation

# Each adds to the table. They are imported in this order only as far as a model needs them, so that it starts sooner.
FAMILIES = ("arrays", "layers", "norms", "lookups", "attention", "resizing", "recurrences", "training")


def _has(table: Container[object], key: object) -> bool:
    return key in table or any(import_module(f"{__name__}.{family}") and key in table for family in FAMILIES)


def named(name: str) -> Operation | None:
    return OPERATIONS[name] if _has(OPERATIONS, name) else None


def step_of(node: Node, graph: Graph) -> Step:
    if not _has(SAVERS, node.op):
        raise TypeError(f"export: a file cannot hold {node.op.name}, which layer {node.layers[0]!r} runs in eval mode")
    step = SAVERS[node.op](node, graph)
    return step._replace(outputs=step.outputs or node.outputs[:1])
