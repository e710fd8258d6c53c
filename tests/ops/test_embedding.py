"""Embedding's indices, and steps that update only the rows that they looked up."""

import numpy as np
import pytest
from helpers import Formula, assert_close, assert_same_state, mpiexec, run_python

import fastops as fo
import fastops.functional as F


@pytest.mark.parametrize("index", [7, -1, 2**40])
@pytest.mark.parametrize("sparse", [False, True])
def test_an_index_out_of_range_names_the_layer_and_changes_nothing(index, sparse):
    model = fo.Sequential({"users": fo.Embedding(7, 3, sparse=sparse), "norm": fo.BatchNorm(3)})
    optimizer, before = fo.Adam(model.parameters()), model.state_dict()
    for call in model, fo.freeze(model), fo.train_step(lambda ids: model(ids).sum(), optimizer):
        with pytest.raises(IndexError, match=rf"users' \(Embedding\): index {index} is out of range .* of 7 rows"):
            call(np.array([0, index]))
    assert_same_state(model.state_dict(), before)
    assert not optimizer.state_dict()["state"]


def test_indices_as_users_make_them():
    table = fo.Embedding(7, 3, name="words")
    for ids in [1, 2], np.uint8([1, 2]), np.array([2, 9, 1], ">i4")[::-2]:
        assert np.array_equal(table(ids), table.weight.data[1:3])
        assert np.array_equal(fo.Sequential(table, fo.Identity())(ids), table.weight.data[1:3])
    assert np.array_equal(table(np.int64(4)), table.weight.data[4])
    for ids in [1.0], [True], 1.0:
        with pytest.raises(TypeError, match="words: x must hold integers"):
            table(ids)
    with pytest.raises(ValueError, match="padding_idx"):
        fo.Embedding(7, 3, 7)


def test_initial_rows_are_standard_normal_but_for_the_padding():
    weight = fo.Embedding(1000, 30, -2).weight.data
    assert not weight[998].any() and abs(weight.mean()) < 0.03 and abs(weight.std() - 1) < 0.03


OPTIMIZERS = [
    lambda params: fo.SGD(params, 0.1),
    lambda params: fo.SGD(params, 0.1, 0.9, 0.1, True),
    lambda params: fo.Adam(params, 0.1, weight_decay=0.1),
    lambda params: fo.AdamW(params, 0.1),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize(("count", "clip_norm"), [(5, None), (400, 0.5)])
def test_a_sparse_step_is_the_dense_one_on_its_rows_and_leaves_the_others(isa, dtype, rng, make, count, clip_norm):
    def trainer(sparse):
        with fo.seeded(0):
            table, head = fo.Embedding(300, 19, 4, sparse=sparse, dtype=dtype), fo.FC(19, 2, dtype=dtype)
        optimizer = make([table.weight, *head.parameters()])

        def loss(first, second):
            return np.sin(head(table(first) * table(second).sum(1) + table(first))).sum()

        return table, optimizer, fo.train_step(loss, optimizer, clip_norm=clip_norm)

    def arrays(table, optimizer):
        return [table.weight.data, *optimizer._state.get(0, {}).values()]

    (*sparse, sparse_step), (*dense, dense_step) = trainer(True), trainer(False)
    for _ in range(4):
        first, second = rng.integers(0, 300, count), rng.integers(0, 8, (count, 2))
        others = np.union1d(np.setdiff1d(np.arange(300), [*first, *second.flat]), [4])
        before = [x.copy() for x in arrays(*sparse)]
        assert sparse_step(first, second) == pytest.approx(dense_step(first, second), rel=1e-4, abs=1e-4)
        for ours, whole, earlier in zip(arrays(*sparse), arrays(*dense), [*before, 0 * before[0], 0 * before[0]]):
            assert np.array_equal(ours[others], earlier[others])
            whole[others] = earlier[others]
            assert_close(ours, whole, slack=3)
            whole[...] = ours


def test_a_sparse_step_has_no_primitive_over_the_whole_table(rng):
    table = fo.Embedding(100_003, 4, sparse=True)
    step = fo.train_step(lambda ids: table(ids).sum(), fo.Adam(table.parameters()), clip_norm=1.0)
    step(rng.integers(0, 100_003, 16))
    assert all(p.detail.startswith("16 of") for p in step.pipeline if "100003" in p.detail)
    assert not any("400012" in p.detail for p in step.pipeline) and table.weight._storage is None


def test_backward_gives_a_sparse_table_a_whole_gradient():
    table = fo.Embedding(3, 1, sparse=True)
    assert table.backward(np.ones_like(table([2, 2, 0]))) is None and table.weight.grad.tolist() == [[1], [0], [2]]


def test_a_sparse_table_cannot_be_tied_to_a_dense_use():
    table, plain, head = fo.Embedding(5, 3, sparse=True, name="words"), fo.Embedding(5, 3), fo.FC(3, 5, bias=False)
    head.weight = plain.weight = table.weight
    for other in lambda y, _: head(y), lambda y, ids: y + plain(ids), lambda y, _: y + (table.weight**2).sum():
        step = fo.train_step(lambda ids, other=other: other(table(ids), ids).sum(), fo.SGD(table.parameters(), 0.1))
        with pytest.raises(ValueError, match="'words' has sparse=True, but is tied to a dense use"):
            step([0, 1])


def test_a_sparse_table_cannot_be_in_a_group():
    code = """
        import pytest, fastops as fo
        from fastops.distributed import DataParallel
        table = fo.Embedding(5, 3, sparse=True)
        step = fo.train_step(lambda ids: table(ids).sum(), fo.SGD(table.parameters(), 0.1), group=DataParallel(table))
        with pytest.raises(ValueError, match="sparse=True"):
            step([0, 1])
    """
    run_python(code, launcher=mpiexec(2))


def test_a_sparse_step_resumes_from_a_checkpoint(rng, tmp_path):
    def trainer():
        table = fo.Embedding(30, 3, sparse=True)
        optimizer = fo.Adam(table.parameters(), 0.1)
        return table, optimizer, fo.train_step(lambda ids: np.cos(table(ids)).sum(), optimizer)

    (*first, step), (*second, resumed), batches = trainer(), trainer(), rng.integers(0, 30, (4, 9))
    step(batches[0])
    fo.save(tmp_path / "file", *first)
    fo.load(tmp_path / "file", *second)
    assert [step(ids) for ids in batches] == [resumed(ids) for ids in batches]


def test_the_gradient_of_a_table_can_be_differentiated_again():
    table = fo.Embedding(3, 1, 0, dtype=np.float64)
    table.weight.data = [[1], [2], [3]]
    model = Formula(lambda ids: F.grad(table(ids) ** 3, table.weight), table=table)
    assert model([0, 2, 2]).tolist() == [[0], [0], [54]]
    model.backward(np.ones((3, 1)))
    assert table.weight.grad.tolist() == [[0], [0], [36]]
