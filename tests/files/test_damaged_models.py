"""A graph from a file is untrusted: it loads or raises ValueError, and what loads computes what it says, or raises."""

import copy
import random

import graph_oracle
import numpy as np
import pytest
from helpers import Formula, leaves, needs
from mutants import load_and_run
from stored_models import (
    export_attending,
    export_everything,
    export_solving,
    inputs_for_attending,
    inputs_for_everything,
    inputs_for_solving,
    joined,
    split,
)
from strategies import EXAMPLES

import fastops as fo
import fastops.functional as F
from fastops.files import graph_file, listing

# Sizes between the small and the absurd would only ask for gigabytes, as a sound model may.
ODD_VALUES = [
    -(2**63),
    -3,
    -1,
    0,
    1,
    2,
    3,
    4,
    7,
    40,
    2**62,
    2**64,
    10**400,
    0.5,
    -1.5,
    1e308,
    float("nan"),
    True,
    False,
]
ODD_VALUES += [None, "", "inf", "int64", "float64", "max", "lstm", [], [1], [0, 0], [3, 1, 2], [[]], {}, {"size": 40}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    export_everything(folder / "whole")
    export_attending(folder / "attending")
    export_solving(folder / "solving")
    return folder


def node(graph, op):
    return next(each for each in graph["nodes"] if each["op"] == op)


def setting(op, **attributes):
    return lambda graph: node(graph, op)["attributes"].update(attributes)


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda graph: graph.update(version=3), "newer version 3.*upgrade"),
        (lambda graph: graph.pop("outputs"), "damaged: the graph must have"),
        (lambda graph: graph.update(outputs=[]), "no output"),
        (lambda graph: node(graph, "sin").update(op="eval"), r"\(eval\) is unknown"),
        (lambda graph: node(graph, "sin").update(inputs=node(graph, "sin")["outputs"]), "cyclic"),
        (lambda graph: node(graph, "sin").update(inputs=[99999]), "which nothing makes"),
        (lambda graph: node(graph, "sin").update(outputs=[0]), "made twice"),
        (lambda graph: node(graph, "sin").update(inputs=[None]), "an input is missing"),
        (lambda graph: node(graph, "sin").update(inputs=[1]), "takes floats"),
        (lambda graph: node(graph, "sin").update(inputs=node(graph, "axis")["outputs"]), "a size stands where"),
        (lambda graph: node(graph, "conv2d")["inputs"].reverse(), "conv2d.*bias must have shape"),
        (lambda graph: graph["tensors"][0].update(keys=["other"]), "'other' is missing"),
        (lambda graph: graph["inputs"][0].update(shape=[1] * 33), "at most 32 axes"),
        (setting("conv2d", stride=[0, 1]), "conv2d.*stride must be at least 1"),
        (setting("conv2d", colour=1), "conv2d.*colour"),
        (setting("slice", start=10**6), "slice.*do not fit axis"),
        (setting("transpose", axes=[0, 0, 1, 2]), "each axis once"),
        (setting("pool", before=[9, 9]), "smaller than the window"),
        (setting("reshape", shape=[{"size": 0}]), "must be a size"),
        (setting("sin", deep=nested(graph_file.MOST_NESTING)), "nests more than 16 deep"),
        (lambda graph: graph.update(nodes=[0] * (listing.MOST_NODES + 1)), "200,001 nodes, and the limit is 200,000"),
    ],
)
def test_the_cause_is_named(folder, tmp_path, edit, message):
    header, graph, tensors = split((folder / "whole").read_bytes())
    edit(graph)
    (tmp_path / "model").write_bytes(joined(header, graph, tensors))
    with pytest.raises(ValueError, match=message):
        fo.load_model(tmp_path / "model")


def test_foreign_files(folder, tmp_path):
    whole = (folder / "whole").read_bytes()
    header, _, tensors = split(whole)
    fo.save(tmp_path / "checkpoint", fo.FC(2, 2))
    for content, message in [
        (b"", "empty"),
        (whole[:-1], "truncated"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not a safetensors file"),
        (b"\x80\x04\x95" + bytes(99), "never unpickles"),
        ((tmp_path / "checkpoint").read_bytes(), "weights but no graph"),
        (whole.replace(b'format_version":"1"', b'format_version":"7"'), "newer format version 7"),
        (joined(header, "{", tensors), "not JSON"),
        (joined(header, "[" * 10**6, tensors), "not JSON|nests"),
    ]:
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            fo.load_model(tmp_path / "model")
    with pytest.raises(ValueError, match="not a regular file"):
        fo.load_model(tmp_path)
    with pytest.raises(FileNotFoundError):
        fo.load_model(tmp_path / "missing")


def test_an_index_is_checked_even_if_the_file_drops_the_check(tmp_path):
    fo.export(tmp_path / "model", Formula(lambda x, n: x[n]), np.ones((5, 2)), np.zeros(3, int))
    header, graph, tensors = split((tmp_path / "model").read_bytes())
    for edit in (
        setting("check_indices", size=10**9),
        lambda g: node(g, "check_indices").update(op="alias", attributes={}),
    ):
        edit(graph)
        (tmp_path / "model").write_bytes(joined(header, graph, tensors))
        with pytest.raises(IndexError, match="index 99999999 is out of range"):
            fo.load_model(tmp_path / "model")(np.ones((5, 2)), [0, 99999999])


def test_long_chains_load_and_gradients_nest_only_so_far(tmp_path):
    def repeated(times, step):
        def function(x):
            y = np.sin(x)
            for _ in range(times):
                y = step(y, x)
            return y

        return Formula(function)

    fo.export(tmp_path / "model", repeated(5000, np.add), np.ones(2))
    assert fo.load_model(tmp_path / "model")(np.zeros(3)).tolist() == [0] * 3
    with pytest.raises(ValueError, match="nest more than 8 deep"):
        fo.export(tmp_path / "model", repeated(9, F.grad), np.ones(2))


def places(thing):
    """Each (container, key) inside."""
    keys = thing.keys() if isinstance(thing, dict) else range(len(thing)) if isinstance(thing, list) else ()
    return [place for key in keys for place in [(thing, key), *places(thing[key])]]


def mutate(graph, rng):
    kind, nodes = rng.random(), graph["nodes"]
    victim = rng.choice(nodes) if rng.random() < 0.3 else node(graph, rng.choice(sorted({n["op"] for n in nodes})))
    if kind < 0.3 and victim["inputs"]:  # an earlier value, so that the references still hold
        victim["inputs"][rng.randrange(len(victim["inputs"]))] = rng.randrange(max(victim["outputs"], default=1))
    elif kind < 0.4:
        victim.update(
            {key: copy.deepcopy(value) for key, value in rng.choice(nodes).items() if key in ("op", "attributes")}
        )
    else:
        container, key = rng.choice((kind < 0.85 and places(victim["attributes"])) or places(graph))
        if type(container[key]) is int and rng.random() < 0.5:
            container[key] += rng.choice([-2, -1, 1, 2])
        else:
            container[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def agrees_with_the_oracle(path, graph, inputs):
    """Whether there was something to compare."""
    model = fo.load_model(path)
    model.dtype = np.float64
    try:
        results = leaves(model(*inputs))
    except (ValueError, TypeError, IndexError, MemoryError):
        return False
    try:
        expected = graph_oracle.outputs_of(graph, needs("safetensors.numpy").load_file(path), inputs)
    except ArithmeticError:
        return False
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.shape == wanted.shape
        known = np.isfinite(wanted)
        wanted = wanted[known].astype(actual.dtype)
        np.testing.assert_allclose(actual[known], wanted, rtol=1e-6, atol=1e-7)
    return True


@pytest.mark.parametrize(
    ("name", "inputs", "sizes"),
    [
        ("whole", inputs_for_everything, [(2, 5, 3), (1, 4, 1), (0, 5, 2)]),
        ("attending", inputs_for_attending, [(7,), (1,), (0,)]),
        ("solving", inputs_for_solving, [(4,), (1,), (7,)]),
    ],
)
def test_mutated_graphs(folder, name, inputs, sizes):
    mutants, compared = 3 * EXAMPLES, 0
    for seed in range(mutants):
        rng, (header, graph, tensors) = random.Random(seed), split((folder / name).read_bytes())
        mutate(graph, rng)
        (folder / "mutated").write_bytes(joined(header, graph, tensors))
        if load_and_run(folder / "mutated", given := inputs(*rng.choice(sizes))):
            compared += agrees_with_the_oracle(folder / "mutated", graph, given)
    assert mutants / 20 < compared < mutants


def flipped(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(7)
    return content[: rng.randrange(len(content))] if rng.random() < 0.1 else content


@pytest.mark.parametrize("name", ["small.safetensors", "small.onnx"])
def test_flipped_bits(tmp_path, name):
    if name.endswith("onnx"):
        needs("onnx")
    model = fo.Sequential(
        fo.Conv2d(1, 2, 2, padding=1), fo.BatchNorm(2), fo.MaxPool2d(2), fo.Upsample(3), fo.Flatten(2), fo.LayerNorm(9)
    )
    fo.export(tmp_path / name, model, x := np.ones((2, 1, 5, 5), np.float32))
    whole, rng, loaded = (tmp_path / name).read_bytes(), random.Random(0), []
    for _ in range(600):
        (tmp_path / name).write_bytes(flipped(whole, rng))
        loaded.append(load_and_run(tmp_path / name, [x]))
    assert 0 < sum(loaded) < len(loaded)
