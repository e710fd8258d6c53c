"""F.scan and F.cond, against Python's own loops and branches."""

import copy
import random
from functools import partial

import numpy as np
import pytest
from helpers import Formula, assert_close, assert_same_state, needs
from strategies import EXAMPLES

import fastops as fo
import fastops.functional as F


def unrolled(body, carry, xs, reverse=False):
    ys = []
    for place in range(xs.shape[0])[:: -1 if reverse else 1]:
        carry, y = body(carry, xs[place])
        ys.append(y)
    return carry, np.stack(ys[:: -1 if reverse else 1])


def chosen(flag, if_true, if_false, *operands):
    return np.where(flag, if_true(*operands), if_false(*operands))


class Cell(fo.Module):
    """Layers, a closure, a branch and an inner loop in one body."""

    def __init__(self, scan, cond, dtype=np.float64):
        super().__init__(dtype=dtype)
        fo.seed(0)
        self.scan, self.cond, self.fc, self.norm = scan, cond, fo.FC(5, 5, dtype=dtype), fo.LayerNorm(5, dtype=dtype)

    def forward(self, xs):
        gain = np.cos(xs.mean(0))

        def body(h, x):
            h = self.cond(x.sum() > 0, lambda h: np.tanh(self.fc(h) + x), lambda h: self.norm(h * x + gain), h)
            total, _ = self.scan(lambda total, row: (np.sin(total + row), row), h[0], h, reverse=True)
            return h * gain, total

        last, totals = self.scan(body, np.zeros_like(xs[0]), xs)
        return totals * last.sum(0)


def test_values_and_gradients_for_changing_sizes(isa, dtype, rng):
    looped, plain = Cell(F.scan, F.cond, dtype), Cell(unrolled, chosen, dtype)
    for shape in (4, 3, 5), (2, 2, 5), (1, 1, 5):
        xs = rng.normal(size=shape).astype(dtype)
        dy = rng.normal(size=(shape[0], 5))
        assert_close(looped(xs), plain(xs), slack=9)
        assert_close(looped.backward(dy), plain.backward(dy), slack=9)
        for ours, theirs in zip(looped.parameters(), plain.parameters()):
            assert_close(ours.grad, theirs.grad, slack=9, scale=1)


@pytest.mark.parametrize("rows", [1, 7, 40])  # the first two multiply for the weights' gradients after the loop
def test_the_gradients_of_weights_that_each_iteration_uses_several_times(rng, rows):
    def energy(scan, w, v, xs):
        step = lambda h, x: (np.tanh(h @ w + np.sin(x @ w.T) @ v @ v.T + w[0]), h)  # noqa: E731
        return (scan(step, xs.sum(0), xs)[1] ** 2).sum()

    w, v, xs = rng.normal(size=(5, 5)) / 3, rng.normal(size=(5, 2)), rng.normal(size=(4, rows, 5))
    looped, plain = (fo.grad(partial(energy, scan), (0, 1)) for scan in (F.scan, unrolled))
    twice = [fo.grad(lambda w, f=f: (f(w, v, xs)[0] ** 2).sum())(w) for f in (looped, plain)]
    for ours, theirs in [*zip(looped(w, v, xs), plain(w, v, xs)), twice]:
        assert_close(ours, theirs, slack=9)
    assert not looped(w, v, xs[:0])[0].any()


def tangle(scan, cond, seed, outer, *own, depth=2):
    """Three square matrices. A body may give back anything that it sees: as it is, twice, or in another place."""
    draw, values = random.Random(seed), [*outer, *own]
    for _ in range(draw.randrange(4)):
        (a, b), inner = draw.choices(values, k=2), partial(tangle, scan, cond, depth=depth - 1)
        first, second = (partial(inner, draw.random(), [*values]) for _ in range(2))
        kind, reverse = draw.randrange(7 if depth else 4), draw.random() < 0.5
        if kind < 4:
            values.append([np.sin(a), a.T, a @ b / 3, a + b][kind])
        elif kind == 4:
            values.append(cond(a.sum() > 0, lambda: first()[0], lambda: second()[0]))  # noqa: B023
        else:
            body = lambda carries, row: ((new := first(*carries, row))[:2], new[2])  # noqa: B023, E731
            last, rows = scan(body, (a, b), np.stack(draw.choices(values, k=draw.randint(1, 3))), reverse=reverse)
            values += [*last, rows.mean(0)]
    return tuple(draw.choices(values[-3:] + values, k=3))


@pytest.mark.parametrize("seed", range(EXAMPLES // 6))
def test_bodies_give_back_whatever_they_see(rng, seed):
    def total(scan, cond, x):
        return sum((k + 1) * y * x for k, y in enumerate(tangle(scan, cond, seed, [x, np.cos(x)]))).sum()

    x, looped, plain = rng.normal(size=(3, 3)), partial(total, F.scan, F.cond), partial(total, unrolled, chosen)
    assert_close(fo.jit(looped)(x), plain(x), slack=9, scale=1)
    assert_close(fo.grad(looped)(x), fo.grad(plain)(x), slack=9, scale=1)


def test_a_second_derivative(rng):
    def curvature(scan):
        energy = lambda x: scan(lambda h, row: (np.tanh(h * row + 1), h), x[0], x)[1].sum() ** 2  # noqa: E731
        return fo.grad(lambda x: (fo.grad(energy)(x) ** 2).sum())

    assert_close(curvature(F.scan)(x := rng.normal(size=(5, 3))), curvature(unrolled)(x))


def test_a_plan_neither_grows_with_the_length_nor_depends_on_threads(rng):
    model, results = Cell(F.scan, F.cond, np.float32), []
    with fo.profile() as report:
        for length in range(40, 4000, 330):
            model(np.ones((length, 3, 5)))
    assert report.planning[-1].calls == 2 and len(model.pipeline_fwd) < 60
    xs = rng.normal(size=(3, 9000, 5))
    for threads in 1, 3:
        fo.set_num_threads(threads)
        results.append({"y": (y := model(xs)), "dx": model.backward(y), "dw": model.fc.weight.grad.copy()})
    assert_same_state(*results)


@pytest.mark.parametrize("run", [fo.jit, lambda f: f])
def test_structures_and_no_iteration(run):
    def f(x, length):
        body = lambda c, _: ({"n": c["n"] + 1, "x": c["x"] * 2}, (c["x"], None, c["n"] > 0))  # noqa: E731
        carry, (xs, nothing, is_later) = F.scan(body, {"x": x, "n": 0}, length=length)
        assert nothing is None
        return carry["x"], carry["n"], xs, is_later

    for length in 3, 0, 5, 1:
        x, n, xs, is_later = run(f)(np.ones(2), length)
        assert (x.tolist(), n, is_later.tolist()) == ([2**length] * 2, length, [i > 0 for i in range(length)])
        assert_close(xs, 2.0 ** np.arange(length)[:, None] * np.ones(2))


def test_only_one_branch_runs():
    pick = fo.jit(lambda x, i: F.cond(i < x.shape[0], lambda: x[i], lambda: 0))
    assert [pick(np.array([5.0, 6]), np.array(i)) for i in (1, 7, 0)] == [6, 0, 5]
    root = fo.grad(lambda x: F.cond(x > 0, np.sqrt, np.square, x))
    assert (root(4.0), root(-4.0)) == (0.25, -8)


def test_dropout_draws_anew_in_each_iteration_and_the_gradient_follows():
    model = Formula(lambda xs: F.scan(lambda c, x: (c, drop(x)), 0.0, xs)[1], drop=(drop := fo.Dropout()))
    y = model(np.ones((30, 64)))
    assert len(np.unique(y, axis=0)) == 30 and 0.4 < (y == 0).mean() < 0.6
    np.testing.assert_array_equal(model.backward(np.ones_like(y)), y)
    assert not np.array_equal(model(np.ones((30, 64))), y)


def test_an_error_in_a_late_iteration_undoes_the_step():
    table = fo.Embedding(5, 2)
    step = fo.train_step(
        lambda ids: F.scan(lambda c, i: (c + table(i).sum() ** 2, None), 0.0, ids)[0], fo.Adam(table.parameters())
    )
    step(np.array([0, 1, 2]))
    before = copy.deepcopy(table.state_dict())
    with pytest.raises(IndexError, match="5"):
        step(np.array([0, 1, 5]))
    assert_same_state(table.state_dict(), before)


def leaked(x):
    kept = []
    F.scan(lambda c, row: (kept.append(c * row) or c, None), x[0], x)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: F.scan(lambda c, r: (np.append(c, r), None), x[0], x), ValueError, r"carry.*\(4,\).*\(8,\)"),
        (lambda x: F.scan(lambda c, r: ((c, c), None), x[0], x), TypeError, "one structure"),
        (lambda x: F.scan(lambda c, r: (c + r.sum(), None), 0, x), TypeError, "write 0.0"),
        (lambda x: F.scan(lambda c, r: c, x[0], x), TypeError, "a pair"),
        (lambda x: F.scan(lambda c, r: (c, c), x, (x, x.T)), ValueError, "one length"),
        (lambda x: F.scan(lambda c, r: (c, c), x), ValueError, "needs a length"),
        (lambda x: F.scan(lambda c, r: (c, r[r > 0]), x, x), TypeError, "F.scan"),
        (lambda x: F.cond(x > 0, np.sin, np.cos, x), ValueError, "np.where"),
        (lambda x: F.cond(x.sum() > 0, np.sin, np.sum, x), ValueError, "same shapes"),
        (leaked, TypeError, "outside the F.scan"),
    ],
)
def test_mistakes(function, error, message):
    with pytest.raises(error, match=message):
        fo.jit(function)(np.ones((3, 4)))


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_files_keep_loops_and_masks_with_free_sizes(tmp_path, rng, suffix):
    if suffix == "onnx":
        needs("onnx")
    cell = Cell(F.scan, F.cond, np.float32)
    model = Formula(lambda xs: (y := cell(xs), np.cumsum(y[y > 0])), cell=cell)
    fo.export(path := str(tmp_path / f"model.{suffix}"), model, np.ones((4, 3, 5), "f"), dynamic=[(0, 1)])
    if suffix == "onnx":
        session = needs("onnxruntime").InferenceSession(path)
    run = fo.load_model(path) if suffix != "onnx" else lambda x: session.run(None, {session.get_inputs()[0].name: x})
    for shape in (4, 3, 5), (9, 2, 5), (1, 1, 5):
        for actual, expected in zip(run(xs := rng.normal(size=shape).astype("f")), model(xs), strict=True):
            assert_close(actual, expected, slack=9 if suffix == "onnx" else 0)


def test_a_file_refuses_python_by_name(tmp_path):
    with pytest.raises(TypeError, match="custom_op sort is Python code"):
        fo.export(tmp_path / "model.safetensors", Formula(fo.custom_op(np.sort)), np.ones((2, 3)))
    assert not list(tmp_path.iterdir())
