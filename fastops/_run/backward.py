"""The backward programs of one stage. Each is planned when it is first asked for."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fastops._compile import liveness
from fastops._compile.gradient import gradient
from fastops._compile.legalise import legalise
from fastops._compile.lower import Compilation
from fastops._core import native
from fastops._graph.graph import Graph, Node, NoDerivative
from fastops._graph.value import Value
from fastops._ops import host, sums
from fastops._ops.elementwise import add
from fastops._plan.buffer import Buffer
from fastops._plan.program import Program
from fastops._run.arguments import Arrays
from fastops._run.cache import MOST_SYMBOLIC_PLANS, Cache
from fastops._run.family import planning
from fastops._run.timing import timed
from fastops._run.words import Reader
from fastops.parameter import Parameter


class Backward(NamedTuple):
    program: Program  # takes the saved arena and then the seeds; gives the inputs' gradients
    written: list[Parameter]
    of_hosts: list[Parameter]  # those of them that only a NumPy layer uses, which may give them no gradient
    nbytes: int
    guards: None = None  # it lasts as long as its stage


class Derivation(NamedTuple):
    graph: Graph  # goes on from the forward
    seeds: list[Value | None]
    gradients: dict[Value, Value | None]


class Backwards:
    """If the stage serves many sizes, so do these. Their words are the stage's, and then the seeds' signature."""

    def __init__(
        self, graph: Graph, outputs: Sequence[Value | None], takes_gradient: list[bool],
        learned: dict[Parameter, Value],
    ) -> None:  # fmt: skip
        self._graph, self._outputs, self._takes_gradient = graph, outputs, takes_gradient
        self._learned = learned
        self._fullest: Derivation | None = None  # until the first backward, which can mostly be cut from it
        self._cache: Cache[Backward] = Cache()
        self.buffers: dict[Value, Buffer] = {}  # where the forward has left what they read

    def read_values(self, seeded: Sequence[bool], editable: set[Value]) -> tuple[list[Value], list[Value]]:
        """The forward and `editable` values that the fullest backward reads; and those whose layout it follows."""
        inputs = [x for x, is_float in zip(self._graph.inputs, self._takes_gradient) if x and is_float]
        try:
            self._fullest = graph, _, gradients = self._derive(seeded, sources := [*inputs, *self._learned.values()])
        except NoDerivative:  # it is for a backward to raise, if one comes
            graph, _, gradients = self._derive(seeded, sources, partly=True)
        nodes, made = self._backward_nodes(graph, [*gradients.values()]), self._graph.producers
        read = dict.fromkeys(value for node in nodes for value in node.operands if value in made or value in editable)
        return list(read), [value for node in nodes for value in node.inputs if value in made and value not in read]

    def find(self, signature: bytes | None, rest: Hashable, words: bytes) -> Backward | None:
        """For seeds with this signature. `rest` is all else that it depends on."""
        if not words or signature is None:
            return self._cache.find((signature, None, rest))
        for backward in self._cache.entries.get((native.without_sizes(signature), rest), ()):
            if (program := backward.program.at(words + signature)) is not None:
                return Backward(program, backward.written, backward.of_hosts, 0)
        return None

    def plan(self, seeds: Arrays, wanted: tuple[bool, ...], accumulate: bool, rest: Hashable, words: bytes) -> Backward:
        signature, symbols = native.signature(seeds), self._graph.symbols
        assert signature is not None
        with timed("planning"), planning(symbols):
            if symbols is None:
                self._cache.add((signature, None, rest), backward := self._plan(seeds, wanted, accumulate))
                return backward
            symbols.branch(memoryview(words).cast("q"))
            reader = Reader(symbols, signature, range(1, len(signature) // 8 + 1))
            reader.skip()
            specs = tuple([reader.array(seed, y.shape if y else None) for seed, y in zip(seeds, self._outputs)])
            backward = self._plan(specs, wanted, accumulate)
        self._cache.add((native.without_sizes(signature), rest), backward, MOST_SYMBOLIC_PLANS)
        if (program := backward.program.at(words + signature)) is None:
            raise ValueError("its arrays are too large to index together: the limit is 2**56 bytes")
        return backward._replace(program=program)

    def _derive(self, seeded: Sequence[bool], sources: Sequence[Value], partly: bool = False) -> Derivation:
        fullest, self._fullest = self._fullest, None
        if fullest and [seed is not None for seed in fullest.seeds] == seeded:
            return fullest
        graph = self._graph.branch()
        seeds = [Value(y.shape, y.dtype) if y and given else None for y, given in zip(self._outputs, seeded)]
        found = gradient(graph, [(y, seed) for y, seed in zip(self._outputs, seeds) if y and seed], sources, partly)
        legalise(graph)
        return Derivation(graph, seeds, {x: dx and graph.legal(dx) for x, dx in zip(sources, found)})

    def _backward_nodes(self, graph: Graph, wanted: Sequence[Value | None]) -> list[Node]:
        nodes = liveness.prune(graph.nodes[len(self._graph.nodes) :], filter(None, wanted))
        return liveness.recompute(self._graph.nodes, [*filter(None, self._outputs)], nodes)

    def _plan(self, given: Arrays, wanted: tuple[bool, ...], accumulate: bool) -> Backward:
        inputs = [
            x if want and is_float else None
            for x, want, is_float in zip(self._graph.inputs, wanted, self._takes_gradient)
        ]
        trained = {p: value for p, value in self._learned.items() if p.requires_grad}
        seeded, stores = [seed is not None for seed in given], {}
        graph, seeds, gradients = self._derive(seeded, [*filter(None, inputs), *trained.values()])
        with graph.building():
            results = [x and (gradients[x] or sums.zeros_like(x)) for x in inputs]
            for parameter, value in trained.items():
                if (total := gradients[value]) is not None:
                    if accumulate and parameter._grad is not None:
                        graph.layers = graph.producers[total].layers if total in graph.producers else ("",)
                        total = add(total, graph.hold(parameter._grad_storage()))
                    stores[parameter] = total
        compilation = Compilation(graph, self.buffers, earlier_inputs=1)
        compilation.take_inputs(seeds, given)
        nodes = self._backward_nodes(graph, [*results, *stores.values()])
        compilation.lower(nodes, [*filter(None, results)], [(value, p._grad_storage()) for p, value in stores.items()])
        of_hosts = [p for p in stores if graph.made_by(gradients[trained[p]] or trained[p], host.BACKWARD)]
        return Backward(program := compilation.assemble(results), list(stores), of_hosts, program.nbytes)
