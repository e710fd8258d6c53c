"""DataParallel on real MPI processes."""

import pytest
from helpers import mpiexec, run_python

PRELUDE = """
        import copy, os, numpy as np, pytest, fastops as fo
        from fastops.distributed import DataParallel
        from helpers import assert_same_state
        from mpi4py import MPI
        world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
        fo.seed(rank)
"""


def on_ranks(count, code, **options):
    return run_python(PRELUDE + code, launcher=mpiexec(count), timeout=120, **options)


def test_uneven_and_empty_shards_follow_one_process():
    on_ranks(3, """
        model = fo.Sequential(fo.Conv2d(1, 3, 2), fo.Softplus(), fo.Flatten(), fo.FC(27, 8), fo.Tanh(), fo.FC(8, 4))
        model.dtype = "float64"
        model[0].bias.requires_grad = False
        group = DataParallel(model)
        assert (group.rank, group.size) == (rank, 3)
        single, rng = copy.deepcopy(model), np.random.default_rng(0)
        optimizers = fo.Adam(model.parameters(), 0.01), fo.Adam(single.parameters(), 0.01)
        for step, cuts in enumerate([(1, 8), (0, 5), (4, 4), (13, 13), (6, 12), (0, 0)] * 3):
            x, labels = rng.normal(size=(13, 1, 4, 4)), rng.integers(0, 4, 13)
            mine = np.split(np.arange(13), cuts)[rank]
            if len(mine) or step % 2:  # an idle rank may skip its backward, and keep a stale gradient
                model.backward(fo.cross_entropy(model(x[mine]), labels[mine])[1], need_dx=False)
            group.average_gradients(len(mine))
            single.backward(fo.cross_entropy(single(x), labels)[1], need_dx=False)
            for optimizer in optimizers:
                optimizer.step()
        assert model[0].bias.grad is None
        for key, array in single.state_dict().items():
            np.testing.assert_allclose(model.state_dict()[key], array, rtol=0, atol=1e-9)
        for theirs in world.allgather(model.state_dict()):
            assert_same_state(model.state_dict(), theirs)
    """)  # fmt: skip


def test_buffers_dropout_mixed_dtypes_and_other_communicators():
    on_ranks(3, """
        comm = world.Split(rank // 2)
        model = fo.Sequential(fo.BatchNorm(50), fo.Dropout(), fo.FC(50, 2, dtype="float64"))
        model[0].running_mean, model[0].num_batches_tracked = np.full(50, rank + 1), rank + 1
        group = DataParallel(model, comm)
        assert (model[0].running_mean == rank // 2 * 2 + 1).all() and model[0].num_batches_tracked == rank // 2 * 2 + 1
        assert len({mask.tobytes() for mask in comm.allgather(model[1](np.ones(99)))}) == comm.size
        for p in model.parameters()[:-1]:
            p.grad = np.full(p.data.shape, comm.rank + 1)
        group.average_gradients(3 if comm.rank else 1)
        assert all((p.grad == (1.75 if comm.size == 2 else 1)).all() for p in model.parameters()[:-1])
        assert model[2].bias.grad is None
    """)  # fmt: skip


@pytest.mark.parametrize("accumulate", [False, True])
def test_freezing_while_a_rank_is_idle_keeps_the_ranks_alike(accumulate):
    on_ranks(2, f"""
        model = fo.Sequential(fo.FC(3, 3), fo.FC(3, 2))
        group, optimizer = DataParallel(model), fo.SGD(model.parameters(), 0.1, 0.9)
        for step in range(3):
            rows, before = 0 if step and rank else 4, model[0].weight.data.copy()
            model[0].weight.requires_grad = step == 0
            if rows:
                model.backward(model(np.ones((rows, 3))), accumulate={accumulate})
            group.average_gradients(rows)
            fo.clip_grad_norm(model.parameters(), 0.1)
            optimizer.step()
            assert np.array_equal(model[0].weight.data, before) == (step > 0)
            assert_same_state(*world.allgather(model.state_dict()))
    """)  # fmt: skip


def test_disagreement_raises_on_every_rank():
    on_ranks(3, """
        layers = [fo.ReLU()] * (rank == 0)
        for model in fo.FC(2, 3 + (rank == 2)), fo.FC(2, 3, dtype="fd"[rank == 1]), fo.Sequential(*layers):
            with pytest.raises(ValueError, match="the models differ: rank 0 has"):
                DataParallel(model)
        group = DataParallel(model := fo.FC(2, 3))
        with pytest.raises(ValueError, match="rows"):
            group.average_gradients(-1 if rank == 1 else 1)
        model.bias.requires_grad = rank == 0
        with pytest.raises(ValueError, match="frozen"):
            group.average_gradients(1)
    """)  # fmt: skip


def test_an_exception_in_one_rank_ends_the_job():
    result = on_ranks(2, """
        group = DataParallel(fo.FC(2, 2))
        if rank == 1:
            raise KeyError("only here")
        group.average_gradients(1)
    """, check=False)  # fmt: skip
    assert result.returncode != 0 and "Traceback" in result.stderr and "KeyError: 'only here'" in result.stderr


@pytest.mark.parametrize(
    ("setup", "variable", "chosen"), [("", None, None), ("fo.set_num_threads(3)", None, 3), ("", "2", 2)]
)
def test_ranks_share_the_cores_unless_told_otherwise(setup, variable, chosen):
    on_ranks(2, f"""
        {setup}
        alone = fo.get_num_threads()
        DataParallel(fo.FC(2, 2))
        assert fo.get_num_threads() == (alone if {chosen} else max(1, alone // 2))
    """, env={"OMP_NUM_THREADS": variable})  # fmt: skip


def test_ranks_of_other_communicators_count_too():
    on_ranks(2, """
        alone = fo.get_num_threads()
        DataParallel(fo.FC(2, 2), world.Split(rank))
        assert fo.get_num_threads() == max(1, alone // 2)
    """, env={"OMP_NUM_THREADS": None})  # fmt: skip


def test_bound_threads_keep_their_share_and_warn_of_crowding():
    on_ranks(2, """
        import warnings
        from fastops._core import native
        alone = fo.get_num_threads()
        with warnings.catch_warnings(record=True) as caught:
            DataParallel(fo.FC(2, 2))
        assert fo.get_num_threads() == max(1, alone // 2)
        assert ["OMP_PROC_BIND" in str(each.message) for each in caught] == [True] * (len(native.bound_cpus()) > 1)
    """, env={"OMP_NUM_THREADS": None, "OMP_PROC_BIND": "true"})  # fmt: skip


def test_an_exception_after_finalize_keeps_its_traceback():
    result = on_ranks(2, """
        MPI.Finalize()
        raise KeyError("afterwards")
    """, check=False)  # fmt: skip
    assert result.returncode != 0 and "Traceback" in result.stderr and "KeyError: 'afterwards'" in result.stderr


def test_without_mpiexec_it_is_one_rank():
    mpiexec(1)
    run_python(PRELUDE + """
        group = DataParallel(model := fo.FC(2, 2))
        model.bias.grad = [1, 2]
        group.average_gradients(5)
        assert (group.rank, group.size, model.bias.grad.tolist(), model.weight.grad) == (0, 1, [1, 2], None)
    """)  # fmt: skip


def test_without_mpi4py_the_import_says_what_to_install():
    result = run_python("import sys; sys.modules['mpi4py'] = None; import fastops.distributed", check=False)
    assert "ImportError" in result.stderr and "pip install mpi4py" in result.stderr


@pytest.mark.parametrize("accumulate", [1, 3])
def test_train_step_follows_one_process(accumulate):
    on_ranks(3, f"""
        import fastops.functional as F
        model = fo.Sequential(fo.FC(4, 8), fo.Tanh(), fo.FC(8, 3), dtype="float64")
        group, rng = DataParallel(model), np.random.default_rng(0)
        single = copy.deepcopy(model)
        steps = [
            fo.train_step(lambda x, y, m=m: F.cross_entropy(m(x), y), fo.Adam(m.parameters()), clip_norm=0.1, group=g,
                          accumulate={accumulate})
            for m, g in [(model, group), (single, None)]
        ]
        for cuts in [(1, 8), (0, 5), (4, 4), (13, 13)] * 2:
            x, labels = rng.normal(size=(13, 4)), rng.integers(0, 3, 13)
            mine = np.split(np.arange(13), cuts)[rank]
            steps[0](x[mine], labels[mine])
            steps[1](x, labels)
        for key, array in single.state_dict().items():
            np.testing.assert_allclose(model.state_dict()[key], array, rtol=0, atol=1e-9)
    """)  # fmt: skip


def test_train_step_has_noise_for_each_rank_and_fails_on_all():
    on_ranks(2, """
        import fastops.functional as F
        model = fo.Sequential(fo.BatchNorm(4), fo.FC(4, 3))
        loss = lambda x, labels: F.cross_entropy(model(x + F.randn_like(x)), labels)
        step, x = fo.train_step(loss, fo.SGD(model.parameters(), 0.1), group=DataParallel(model)), np.eye(4)
        assert len(set(world.allgather(step(x, [0] * 4)))) == 2
        before = model.state_dict()
        with pytest.raises(ValueError, match="got 3 in row 0" if rank else "rank 1"):
            step(x, [3 * rank] * 4)
        assert_same_state(model.state_dict(), before)
        step(x, [0] * 4)
        assert len({weight.tobytes() for weight in world.allgather(model[1].weight.data)}) == 1
    """)  # fmt: skip
