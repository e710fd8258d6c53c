"""The operations, one family a file. Each is one class: see `Op` in _graph/graph.py."""

from importlib import import_module

from fastops._graph.graph import OPS, Op


def find(name: str) -> Op | None:
    """The operation that files know by this name. Families are imported only until it turns up, to start sooner."""
    if name not in OPS:
        from pkgutil import iter_modules

        for family in iter_modules(__path__):
            import_module(f"{__name__}.{family.name}")
            if name in OPS:
                break
    return OPS.get(name)
