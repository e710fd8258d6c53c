"""Reverse-mode differentiation. It adds nodes to the graph, so its results can be differentiated again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial, reduce

from fastops._graph.graph import Gradients, Graph, Node, NoDerivative, Op, current, no_second_derivative
from fastops._graph.schema import ANY
from fastops._graph.value import Value
from fastops._ops import shapes, sums
from fastops._ops.elementwise import add

Seed = tuple[Value, Value | None]  # a value and its gradient; None stands for ones


def gradient(
    graph: Graph, seeds: Iterable[Seed], sources: Sequence[Value], partly: bool = False, earlier: Sequence[Node] = ()
) -> list[Value | None]:
    """The gradient of each source, or None where no seed reaches it.

    `partly` leaves out the terms that have no derivative. The rest reads all that any backward which can run does.
    In a body, the sources may reach the seeds through the `earlier` nodes too.
    """
    before = graph.simplifying, graph.layers
    try:
        graph.simplifying = True
        with graph.building():
            return _Backward(graph, [*earlier, *graph.nodes], sources, partly).derive(seeds)
    finally:
        graph.simplifying, graph.layers = before


class Grad(Op):
    """The gradient of y's sum for x. A file holds this node, and so none of the operations that it comes to."""

    name = "grad"
    inputs = dict(y=ANY, x=ANY)  # they may differ in width
    has_lowering = False

    def infer(self, y: Value, x: Value) -> Value:
        if y.dtype.kind != "f" or x.dtype.kind != "f":
            raise TypeError(f"it takes floats, got {y.dtype} and {x.dtype}")
        return Value(x.shape, x.dtype)

    def decompose(self, y: Value, x: Value) -> Value:
        return gradients_of_sum(y, [x])[0]


grad = Grad()


def gradients_of_sum(y: Value, sources: Sequence[Value]) -> list[Value]:
    """For users, who may differentiate them again."""
    graph = current()
    if graph.file_ops is not None and grad.name in graph.file_ops:
        return [grad(y, x) for x in sources]
    before, graph.differentiates_again = graph.differentiates_again, True
    try:
        found = gradient(graph, [(y, None)], sources, earlier=sum(graph.enclosing, []))
    finally:
        graph.differentiates_again = before
    return sums.or_zeros(found, sources)


class FusedTerm(Op):
    """Marks a gradient that a fused kernel has made: that of `op` for its input at `place`. It also takes dy, and
    those inputs. A gradient that reaches it goes through the operation's `unfused` formula, and not that kernel."""

    def vjp(self, node: Node, wanted: Sequence[bool], g: Value) -> Gradients:
        graph, attributes = current(), dict(node.attributes)
        op, place = attributes.pop("op"), attributes.pop("place")
        with graph.apart() as nodes:
            dy, *inputs = own = [x and shapes.distinct(x) for x in node.inputs[1:]]
            (term,) = gradient(graph, [(op.unfused(*inputs, **attributes), dy)], [inputs[place]])
            sources = [x for x, want in zip(own, wanted[1:]) if want]
            found = dict(zip(sources, gradient(graph, [(term, g)] if term else [], sources)))
        graph.nodes += nodes
        return [None, *map(found.get, own)]


FUSED_TERM = FusedTerm()


def unmark(graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> Sequence[Node]:
    """A pass that leaves of each `FusedTerm` only the term."""
    return [Node(shapes.alias, n.inputs[:1], {}, n.outputs, n.layers) if n.op is FUSED_TERM else n for n in nodes]


class _Backward:
    def __init__(self, graph: Graph, nodes: Sequence[Node], sources: Sequence[Value], partly: bool) -> None:
        self.graph, self.sources, self.wanted, self.partly = graph, sources, set(sources), partly
        self.path: list[Node] = []  # the nodes that a source reaches
        for node in nodes:
            if node.op.is_differentiable and not self.wanted.isdisjoint(node.operands):
                self.wanted.update(value for value in node.outputs if value.dtype.kind == "f")
                self.path.append(node)
        self.sums: dict[Value, Value] = {}
        self.placed: dict[Value, list[Value]] = defaultdict(list)  # the gradients of slices wait for each other

    def derive(self, seeds: Iterable[Seed]) -> list[Value | None]:
        for value, seed in seeds:
            self.give(value, seed or sums.filled(value.shape, 1, value.dtype))
        for node in reversed(self.path):
            self.graph.layers = node.layers
            gradients = [self.total(value) for value in node.outputs]
            if any(gradients):
                for value, term in zip(node.inputs, self.terms(node, gradients)):
                    if term is not None:
                        self.give(value, term)
        return [self.total(source) for source in self.sources]

    def terms(self, node: Node, gradients: list[Value | None]) -> Gradients:
        count = len(gradients) - node.op.saved_outputs
        if any(gradients[count:]) and not self.partly:
            raise no_second_derivative(node.op.name)
        try:
            wanted = [value in self.wanted for value in node.inputs]
            if not any(gradients[:count]):
                return ()
            terms = node.op.vjp(node, wanted, *gradients[:count])
            if not self.graph.differentiates_again or type(node.op).unfused is Op.unfused:
                return terms
            mark = partial(FUSED_TERM, op=node.op, **node.attributes)
            return [
                mark(term, gradients[0], *node.inputs, place=place) if term and want else None
                for place, (term, want) in enumerate(zip(terms, wanted))
            ]
        except NoDerivative:
            if not self.partly:
                raise
            return ()

    def give(self, value: Value, term: Value) -> None:
        if value not in self.wanted:
            return
        if self.graph.made_by(term, shapes.place):
            self.placed[value].append(term)
        else:
            self.sums[value] = add(term, self.sums[value]) if value in self.sums else term

    def total(self, value: Value) -> Value | None:
        if value in self.placed:
            terms = shapes.merge_placed(self.placed.pop(value))
            self.sums[value] = reduce(add, [*terms, self.sums[value]] if value in self.sums else terms)
        return self.sums.get(value)
