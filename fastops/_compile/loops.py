"""The loop, on which `F.scan` and `F.cond` stand. Its gradient is another loop, which runs the other way.

A loop's node stacks more than its body's results: also the carries, and all that is costly to make again. Only the
stacks that something reads are ever made, so the gradient can take any of them.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from fastops._compile import liveness
from fastops._compile.gradient import gradient
from fastops._compile.legalise import KERNEL_DTYPES, legal_result, legalise_nodes
from fastops._compile.lower import Compilation
from fastops._graph.graph import Body, Gradients, Graph, Node, NoDerivative, Op, current
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import shapes, sums
from fastops._ops.lowering import Lowering
from fastops._ops.products import product
from fastops._plan import control, moves
from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support import symbolic
from fastops._support.arrays import FLOAT32, INT64

# Takes the carries and a row of each stack, and gives the new carries and the rows of the results.
Step = Callable[[Sequence[Value], Sequence[Value]], tuple[Sequence[Value], Sequence[Value]]]
VIEWS = (shapes.alias, ew.detach, shapes.reshape, shapes.transpose, shapes.view, sums.broadcast)


class Parts(NamedTuple):
    """Of a loop's inputs after the first, or of its body's parameters."""

    carries: Sequence[Any]
    stacks: Sequence[Any]
    shared: Sequence[Any]  # the same in every iteration


def parts_of(node: Node, items: Sequence[Any]) -> Parts:
    carries, stacks = node.attributes["carries"], node.attributes["carries"] + node.attributes["stacks"]
    return Parts(items[:carries], items[carries:stacks], items[stacks:])


def _is_cheap(node: Node) -> bool:
    return isinstance(node.op, (ew.Elementwise, ew.Cast, shapes.Arrange)) or node.op in VIEWS


class Loop(Op):
    """Its inputs are `when`, and then its `Parts`. If that int64 is 0, it gives the carries as they came."""

    name = "loop"

    def __call__(
        self, step: Step, carries: Sequence[Value], stacks: Sequence[Value], length: int, reverse: bool = False,
        when: Value | None = None,
    ) -> tuple[Sequence[Value], Sequence[Value]]:  # fmt: skip
        """The last carries, and the stacked results. All that goes in or comes out must have the kernels' dtypes."""
        graph = current()
        body, shared = _traced_body(graph, step, carries, stacks)
        count = len(body.results)
        if not graph.for_file:
            costly = [y for node in body.nodes if not _is_cheap(node) for y in node.outputs]
            body.results += (*body.parameters[: len(carries)], *costly)
        attributes = dict(body=body, carries=len(carries), stacks=len(stacks), length=length, reverse=reverse)
        outputs = graph.add(self, (when, *carries, *stacks, *shared), attributes)
        return outputs[: len(carries)], outputs[len(carries) : count]

    def infer(self, *inputs: Any, body: Body, carries: int, stacks: int, length: int, reverse: bool) -> Sequence[Value]:
        for old, new in zip(body.parameters[:carries], body.results):
            if old.dtype != new.dtype or not symbolic.agree(old.shape, new.shape):
                raise ValueError(f"a carry of {old.dtype} {old.shape} cannot become {new.dtype} {new.shape}")
        for x in inputs[1 + carries : 1 + carries + stacks]:
            if not symbolic.agree(x.shape[0], length):
                raise ValueError(f"each of xs must have {length} rows, got shape {x.shape}")
        last = [Value(x.shape, x.dtype) for x in body.parameters[:carries]]
        return [*last, *(Value((length, *y.shape), y.dtype) for y in body.results[carries:])]

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Value | None) -> Gradients:
        return _Reversal(node, wanted[1:], gradients).derive()

    def writes(self, node: Node) -> Sequence[Value]:
        body = node.attributes["body"]
        written = {x for each in body.nodes for x in each.op.writes(each)}
        return [x for x, parameter in zip(node.inputs[1:], body.parameters) if parameter in written]

    def has_effects(self, node: Node) -> bool:
        return any(each.op.has_effects(each) for each in node.attributes["body"].nodes)

    def lower(self, b: Lowering, node: Node, when: Buffer | None, *inputs: Buffer) -> list[Buffer | None]:
        needed = [y in b.needed for y in node.outputs]
        with b.inside():
            return _lower(b, node, when, parts_of(node, inputs), needed)


class While(Loop):
    """Repeats while its first carry, an int64, is not 0. It has no stacks, and so no gradient."""

    name = "while"

    def __call__(self, step: Step, carries: Sequence[Value]) -> Sequence[Value]:  # type: ignore[override]
        body, shared = _traced_body(graph := current(), step, carries, ())
        attributes = dict(body=body, carries=len(carries), stacks=0, length=0, reverse=False)
        return graph.add(self, (None, *carries, *shared), attributes)

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Value | None) -> Gradients:
        raise NoDerivative("a loop that ends on a condition has no gradient inside another loop, or from a model file")

    def lower(self, b: Lowering, node: Node, when: Buffer | None, *inputs: Buffer) -> list[Buffer | None]:
        body, given, layers = node.attributes["body"], parts_of(node, inputs), b.layers
        parameters = parts_of(node, body.parameters)
        nodes, live = _live_part(node, [True, *(y in b.needed for y in node.outputs[1:])])
        with b.inside():
            carries = {place: b.temp_like(given.carries[place]) for place in live}
            for place, x in carries.items():
                moves.copy(b, given.carries[place], x)
            emitted, own = control.Loop(b, None, carries[0]), {parameters.carries[at]: x for at, x in carries.items()}
            inside = Compilation(b.graph, dict(zip(parameters.shared, given.shared)) | own, b=b)
            inside.lower(nodes, [body.results[place] for place in live])
            b.layers, storages = layers, {x.storage for x in carries.values()}
            new = [inside.buffer(body.results[place]) for place in live]
            new = [moves.copy_of(b, y) if y.storage in storages else y for y in new]  # two may change places
            for y, x in zip(new, carries.values()):
                moves.copy(b, y, x)
            emitted.close()
        return [carries.get(place) for place in range(len(node.outputs))]


loop, while_loop = Loop(), While()


def _traced_body(
    graph: Graph, step: Step, carries: Sequence[Value], stacks: Sequence[Value]
) -> tuple[Body, list[Value]]:
    own = [Value(x.shape, x.dtype) for x in carries], [Value(x.shape[1:], x.dtype) for x in stacks]
    nodes: list[Node] = []
    try:
        with graph.apart() as nodes:
            new, rows = step(*own)
    except BaseException:  # a trace that ends in the body runs as much of one iteration as it has
        firsts = [_first_row(x) for x in stacks]
        graph.copy_nodes(nodes, dict(zip([*own[0], *own[1]], [*carries, *firsts])))
        raise
    return _closed(graph, [*own[0], *own[1]], nodes, [*new, *rows])


def _first_row(stack: Value) -> Value:
    if symbolic.same(stack.shape[0], 0):
        return sums.filled(stack.shape[1:], 0, stack.dtype)
    return shapes.reshape(shapes.view(stack, 0, 0, 1), stack.shape[1:])


def _closed(graph: Graph, own: list[Value], nodes: list[Node], results: Sequence[Value]) -> tuple[Body, list[Value]]:
    """A body in the kernels' dtypes, with a further parameter for each value that it reads from outside; and those."""
    nodes = liveness.prune(nodes, results)
    inside = {None, *own, *(y for node in nodes for y in node.outputs)}
    read = dict.fromkeys([*(x for node in nodes for x in node.inputs), *results])
    outer = [x for x in read if x not in inside and x not in graph.numbers]
    shared = [x if x.dtype in KERNEL_DTYPES else ew.cast(x, FLOAT32 if x.dtype.kind == "b" else INT64) for x in outer]
    parameters = [Value(x.shape, x.dtype) for x in shared]
    with graph.apart() as closed:
        twins = {x: ew.cast(parameter, x.dtype) for x, parameter in zip(outer, parameters)}
        graph.copy_nodes(nodes, twins)
        legalise_nodes(graph)
        results = [legal_result(graph, twins.get(y, y)) for y in results]
    return Body([*own, *parameters], closed, results), shared


class _Reversal:
    """One loop's gradient. It carries the gradients of the carries, and sums up those of the shared inputs."""

    def __init__(self, node: Node, wanted: Sequence[bool], gradients: Sequence[Value | None]) -> None:
        self.node, self.body, count = node, node.attributes["body"], node.attributes["carries"]
        self.inputs, self.parameters = parts_of(node, node.inputs[1:]), parts_of(node, self.body.parameters)
        _, wanted_stacks, wanted_shared = parts_of(node, wanted)
        self.carried = [place for place, x in enumerate(self.inputs.carries) if x.dtype.kind == "f"]
        self.stacked = [place for place, want in enumerate(wanted_stacks) if want]
        self.summed = [place for place, want in enumerate(wanted_shared) if want]
        self.deferred: list[int] = []  # for each product that follows the loop, the place of the sum that it joins
        self.last_gradients = gradients[:count]
        self.seeded = [(y, dy) for y, dy in zip(self.body.results[count:], gradients[count:]) if dy]
        # The stack of each value in the body that the gradient does not make again.
        cheap = {y for each in self.body.nodes if _is_cheap(each) for y in each.outputs}
        inner = {y for each in self.body.nodes for y in each.outputs} - cheap | {*self.parameters.carries}
        self.stacks = {y: stack for y, stack in zip(self.body.results[count:], node.outputs[count:]) if y in inner}
        self.stacks.update(zip(self.parameters.stacks, self.inputs.stacks))

    def derive(self) -> Gradients:
        inputs, attributes, graph = self.inputs, self.node.attributes, current()
        firsts = [self.last_gradients[place] or sums.zeros_like(inputs.carries[place]) for place in self.carried]
        firsts += [sums.zeros_like(inputs.shared[place]) for place in self.summed]
        stacks = [*self.stacks.values(), *(dy for _, dy in self.seeded)]
        last, rows = loop(
            self.step, firsts, stacks, attributes["length"], not attributes["reverse"], self.node.inputs[0]
        )
        _drop_unread_stacks(graph)
        last, factors = [*last], iter(rows[len(self.stacked) :])
        for place, left, right in zip(self.deferred, factors, factors):
            last[place] = ew.add(
                last[place], product(shapes.swap_last_two(shapes.as_matrix(left)), shapes.as_matrix(right))
            )
        found = Parts(*([None] * len(part) for part in inputs))
        for part, places, gradients in zip(
            found, (self.carried, self.stacked, self.summed), (last, rows, last[len(self.carried) :])
        ):
            for place, dx in zip(places, gradients):
                part[place] = dx  # type: ignore[index]
        return [None, *found.carries, *found.stacks, *found.shared]

    def step(self, carries: Sequence[Value], rows: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        graph, body, parameters = current(), self.body, self.parameters
        twins = dict(zip(self.stacks, rows))
        for parameter, x in zip(parameters.shared, self.inputs.shared):  # two of them may be one value
            twins[parameter] = shapes.distinct(x)
        graph.copy_nodes(body.nodes, twins)
        seeds = [*zip((body.results[place] for place in self.carried), carries)]
        seeds += zip((y for y, _ in self.seeded), rows[len(self.stacks) :])
        sources = [parameters.carries[place] for place in self.carried]
        sources += [parameters.shared[place] for place in self.summed]
        sources += [parameters.stacks[place] for place in self.stacked]
        found = gradient(graph, [(twins.get(y, y), dy) for y, dy in seeds], [twins[x] for x in sources])
        factors: list[Value] = []
        for place in range(len(self.carried), len(carries)) if self.node.inputs[0] is None else ():
            terms, pairs = _thin_products(graph, found[place])
            found[place] = reduce(ew.add, terms) if terms else None
            self.deferred += [place] * len(pairs)
            factors += [x for pair in pairs for x in pair]
        saved = set(rows)  # the nodes that made these were copied only to be differentiated
        graph.nodes[:] = [node for node in graph.nodes if saved.isdisjoint(node.outputs)]
        totals = [None] * len(self.carried) + [*carries[len(self.carried) :]] + [None] * len(self.stacked)
        results = [
            ew.add(dx, total) if dx and total else dx or total or sums.zeros_like(x)
            for x, dx, total in zip(sources, found, totals)
        ]
        return results[: len(carries)], [*results[len(carries) :], *factors]


def _thin_products(graph: Graph, dx: Value | None) -> tuple[list[Value], list[tuple[Value, Value]]]:
    """A sum as the a and b of each term a.T @ b that has few rows, and before those its other terms.

    Each would pass over the whole of a weight's gradient in every iteration. Stacked, they are one product.
    """
    terms, pairs, pending, seen = [], [], [(dx, False)] if dx else [], set()
    while pending:
        x, is_transposed = pending.pop()
        node = graph.producers.get(x) if x.ndim == 2 and x not in seen else None
        seen.add(x)
        if node and node.op is ew.add and all(symbolic.same(each.shape, x.shape) for each in node.inputs):
            pending += [(each, is_transposed) for each in node.inputs]
        elif node and node.op is shapes.transpose:
            pending.append((node.inputs[0], not is_transposed))
        elif node and node.op is product and _is_thin(node):
            a, b = shapes.swap_last_two(node.inputs[0]), node.inputs[1]
            pairs.append((b, a) if is_transposed else (a, b))
        else:
            terms.append(shapes.swap_last_two(x) if is_transposed else x)
    return terms, pairs


def _is_thin(node: Node) -> bool:
    _, right, bias = node.inputs[:3]
    return bias is None and node.attributes == {"scale": 1} and bool(right.shape[0] <= Target.STACKED_ROWS)


def _drop_unread_stacks(graph: Graph) -> None:
    """Of the loop that has just been added, so that nothing has to make them."""
    node = graph.nodes.pop()
    body = node.attributes["body"]
    read = {*body.results, *(x for each in body.nodes for x in each.inputs)}
    inputs, parameters = parts_of(node, node.inputs[1:]), parts_of(node, body.parameters)
    stacks = {parameter: x for parameter, x in zip(parameters.stacks, inputs.stacks) if parameter in read}
    body = Body([*parameters.carries, *stacks, *parameters.shared], body.nodes, body.results)
    node = node._replace(inputs=(node.inputs[0], *inputs.carries, *stacks.values(), *inputs.shared))
    graph.append(node.with_attributes(body=body, stacks=len(stacks)))


def _live_part(node: Node, needed: Sequence[bool]) -> tuple[list[Node], list[int]]:
    """The nodes of the body that the needed outputs depend on, and the places of the carries among those."""
    body, count = node.attributes["body"], node.attributes["carries"]
    wanted = {y for y, is_needed in zip(body.results, needed) if is_needed}
    while True:
        nodes = liveness.prune(body.nodes, wanted)
        read = {*wanted, *(x for each in nodes for x in each.inputs)}
        live = [place for place in range(count) if needed[place] or body.parameters[place] in read]
        if wanted.issuperset(body.results[place] for place in live):
            return nodes, live
        wanted.update(body.results[place] for place in live)


def _hoist(graph: Graph, nodes: list[Node], shared: Sequence[Value]) -> tuple[list[Node], list[Node]]:
    """The nodes that give the same in every iteration, and the others.

    A product's right operand is laid out once there, where each iteration would transpose it.
    """
    steady, before, inside = {None, *shared, *graph.numbers}, [], []
    arranged: dict[Value, Value] = {}
    for node in nodes:
        if steady.issuperset(node.inputs) and not node.op.has_effects(node) and (_is_cheap(node) or node.op is product):
            before.append(node)
            steady.update(node.outputs)
            continue
        if node.op is product and (right := node.inputs[1]) in steady and "quantisation" not in node.attributes:
            if right not in arranged:
                arranged[right] = Value(right.shape, right.dtype)
                before.append(Node(shapes.arrange, (right,), dict(order=None), (arranged[right],), node.layers))
            node = node.with_inputs(right=arranged[right])
        inside.append(node)
    return before, inside


def _lower(b: Lowering, node: Node, when: Buffer | None, inputs: Parts, needed: Sequence[bool]) -> list[Buffer | None]:
    body, count, length, reverse = (node.attributes[name] for name in ("body", "carries", "length", "reverse"))
    parameters, outputs = parts_of(node, body.parameters), list[Buffer | None]([None] * len(needed))
    (nodes, live), layers = _live_part(node, needed), b.layers
    stacked = {y for y, is_needed in zip(body.results[count:], needed[count:]) if is_needed}
    kept = [*(body.results[place] for place in live), *(y for y in body.results[count:] if y in stacked)]
    before, nodes = _hoist(b.graph, nodes, parameters.shared) if when is None else ([], nodes)
    read = {*kept, *(x for each in nodes for x in each.inputs)}
    outside = Compilation(b.graph, dict(zip(parameters.shared, inputs.shared)), b=b)
    outside.lower(before, [y for each in before for y in each.outputs if y in read])

    # A carry goes back and forth between two rows or, if all its values are needed, along length + 1 of them.
    b.layers, rows = layers, dict[int, Buffer]()
    for place in live:
        x, is_stacked = inputs.carries[place], parameters.carries[place] in stacked
        rows[place] = _stack_like(b, length + 1 if is_stacked else 2, x)
        first, last = ((length, 0) if reverse else (0, length)) if is_stacked else (0, length % 2)
        outputs[place] = _row(rows[place], last)
        moves.copy(b, x, _row(rows[place], first))
        if when is not None:
            moves.copy(b, x, _row(rows[place], last))

    emitted, buffers, stacks = control.Loop(b, length, when, reverse), outside.buffers, dict[Value, Buffer]()
    buffers.update((x, emitted.row(stack)) for x, stack in zip(parameters.stacks, inputs.stacks) if x in read)
    for place in live:
        if (x := parameters.carries[place]) in stacked:
            stacks[x] = rows[place].slice(0, int(reverse), length)
        buffers[x] = emitted.row(stacks.get(x, rows[place]), alternates=x not in stacked)
    inside = Compilation(b.graph, buffers, b=b)
    inside.lower(nodes, kept)

    # Each result is made where it belongs: its temporary moves under a cursor. What was made before the loop cannot.
    b.taken.update(x.storage for x in buffers.values())
    b.layers = layers
    for place in live:
        is_stacked, x = parameters.carries[place] in stacked, buffers[parameters.carries[place]]
        y = moves.private(b, inside.buffer(body.results[place]), b.taken, x.order)
        target = rows[place].slice(0, 1 - reverse, length) if is_stacked else rows[place].slice(0, 1, 2, -1)
        emitted.row(target, not is_stacked, y.storage)
    for place, result in enumerate(body.results):
        if place >= count and needed[place]:
            if result not in stacks:
                y = moves.private(b, (y := inside.buffer(result)), b.taken, y.order)
                stacks[result] = _stack_like(b, length, y)
                emitted.row(stacks[result], storage=y.storage)
            outputs[place] = stacks[result]
    emitted.close()
    return outputs


def _stack_like(b: Lowering, rows: int, x: Buffer) -> Buffer:
    """Each row is in the memory order of x."""
    return b.temp((rows, *x.shape), x.dtype, (0, *(axis + 1 for axis in x.order)))


def _row(stack: Buffer, place: int) -> Buffer:
    return Buffer(stack.storage, stack.shape[1:], stack.strides[1:], stack.dtype, place * stack.strides[0])
