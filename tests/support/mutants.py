"""Damaged model files, which must load or raise ValueError, and then run or raise."""

import fastops as fo

ODD_NUMBERS = [-(2**63), -2, -1, 0, 1, 2, 3, 7, 2**62]


def load_and_run(path, inputs):
    """Whether it loaded."""
    try:
        model = fo.load_model(path)
    except ValueError:
        return False
    try:
        fo.freeze(model)(*inputs)
        results = model(*inputs)
        model.backward(results)
    except (ValueError, TypeError, IndexError, MemoryError):
        pass
    return True


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def mutated_onnx(model, rng):
    """Changes a name, a count, a type or a number, in its graph or in a subgraph."""
    graphs = [*_graphs(model.graph)]
    graph, names = rng.choice(graphs), ["", *(name for each in graphs for node in each.node for name in node.input)]
    node, choice = rng.choice(graph.node), rng.randrange(8)
    listed = rng.choice([node.input, node.input, node.output, graph.input, graph.output])
    if choice < 3 and (listed := node.output if choice == 2 else node.input):
        listed[rng.randrange(len(listed))] = rng.choice(names)
    elif choice == 3 and listed:
        del listed[rng.randrange(len(listed))]
    elif choice == 4:
        node.op_type = rng.choice([each.op_type for other in graphs for each in other.node])
    elif choice == 5 and node.attribute:
        attribute = rng.choice(node.attribute)
        attribute.i, attribute.ints[:] = (
            rng.choice(ODD_NUMBERS),
            [rng.choice(ODD_NUMBERS[1:-1]) for _ in attribute.ints],
        )
    elif model.graph.initializer:
        tensor = rng.choice(model.graph.initializer)
        if choice == 6:
            tensor.data_type = rng.choice([1, 2, 3, 6, 7, 9, 10, 21, 22])
        else:
            tensor.dims[:] = rng.choice([tensor.dims[::-1], [*tensor.dims, 1], tensor.dims[1:], [-1]])
    return model
