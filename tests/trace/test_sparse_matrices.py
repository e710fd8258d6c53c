"""SciPy's sparse matrices, as arguments and as constants."""

import tracemalloc

import numpy as np
import pytest
from helpers import Formula, assert_close, assert_same_state, needs

import fastops as fo
import fastops.functional as F

sparse = needs("scipy.sparse")


def matrix(rng, rows, columns, density=0.2):
    return sparse.csr_matrix(rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < density))


@pytest.mark.parametrize("width", [1, 2, 7, 16, 67, 300])
def test_products_and_gradients_for_changing_matrices(isa, dtype, rng, width):
    model = Formula(lambda a, x, z: (a @ x, z @ a), dtype)
    for rows, inner, density in (9, 13, 0.3), (40, 5, 0.5), (3, 3, 0), (700, 900, 0.02), (0, 4, 1):
        a, x, z = matrix(rng, rows, inner, density), rng.normal(size=(inner, width)), rng.normal(size=(width, rows))
        results = []
        for threads in 1, 3:
            fo.set_num_threads(threads)
            results.append(dict(enumerate([*(y := model(a, x, z)), *model.backward(y)[-2:]])))
        assert_same_state(*results)
        for actual, expected in zip(results[0].values(), [a @ x, z @ a, a.T @ (a @ x), z @ a @ a.T]):
            assert_close(actual, expected)


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array", "lil_matrix", "dok_array", "bsr_matrix"])
@pytest.mark.parametrize("values", [np.float32, np.int8, bool])
def test_every_format_enters_fc_and_linear(rng, kind, values):
    dense, layer = rng.integers(0, 3, (6, 11)).astype(values), fo.FC(11, 4)
    expected, a = layer(dense), getattr(sparse, kind)(dense)
    layer.backward(expected)
    wanted = layer.weight.grad.copy()
    assert_close(F.linear(a, layer.weight.data, layer.bias.data), expected, np.float32)
    assert_close(fo.freeze(fo.Sequential(layer))(a), expected)
    assert_close(layer(a), expected)
    assert layer.backward(expected) is None
    assert_close(layer.weight.grad, wanted)


def test_duplicates_and_unsorted_indices_are_summed():
    a = sparse.csr_matrix(([1.0, 2, 4], [2, 0, 2], [0, 3, 3]), (2, 3))
    assert fo.jit(lambda a, x: a @ x)(a, np.array([1.0, 10, 100])).tolist() == [502, 0]
    assert a.indices.tolist() == [2, 0, 2]


def test_a_constant_may_change(rng):
    model, x = Formula(lambda x: model.graph @ x, np.float64, graph=matrix(rng, 5, 5)), rng.normal(size=(5, 2))
    for change in (lambda: None, lambda: model.graph.data.fill(2), lambda: setattr(model, "graph", matrix(rng, 7, 5))):
        change()
        assert_close(model(x), model.graph @ x)


def test_it_is_never_made_dense(rng):
    layer = fo.FC(50_000, 2)
    step = fo.train_step(lambda a, labels: F.cross_entropy(layer(a), labels), fo.Adam(layer.parameters(), 0.1))
    a, labels = sparse.eye(50_000, format="csr"), rng.integers(0, 2, 50_000)
    tracemalloc.start()
    losses = [step(a, labels) for _ in range(20)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert losses[-1] < 0.1 < losses[0] and peak < 50e6


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize(
    ("part", "place", "value"),
    [("indices", 3, 9), ("indices", 0, -1), ("indptr", 2, 10**6), ("indptr", 3, 0), ("indptr", -1, 10**6)],
)
def test_a_malformed_matrix_changes_nothing(rng, kind, part, place, value):
    layer, a = fo.FC(9, 2), matrix(rng, 9, 9, 0.8).asformat(kind)
    step = fo.train_step(lambda a: (layer(a) ** 2).sum(), fo.Adam(layer.parameters()))
    step(a)
    before, getattr(a, part)[place] = layer.state_dict(), value
    with pytest.raises(ValueError, match="sparse matrix"):
        step(a)
    assert_same_state(layer.state_dict(), before)


@pytest.mark.parametrize("function", [lambda a: a + 1, np.exp, lambda a: fo.Tanh()(a), lambda a: a @ a])
def test_other_uses_say_what_it_takes(rng, function):
    with pytest.raises(TypeError, match="sparse"):
        fo.jit(function)(matrix(rng, 3, 3))
