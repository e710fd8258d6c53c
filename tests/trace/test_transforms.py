"""jit, grad, value_and_grad, custom_op and minimize."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import Formula, Scale, assert_close, assert_same_state, needs

import fastops as fo
import fastops.functional as F

X = np.linspace(-1, 1, 12).reshape(3, 4)


def energy(x, scale=1.0):
    return scale * (np.sin(x) ** 2).sum()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [((X.astype("f"), 2.0), "f"), ((X.astype("f"), X), "d"), ((np.arange(4), 2), "q"), ((1.0, 2.0), "d")],
)
def test_jit_follows_the_function_rule(arguments, expected):
    y = fo.jit(lambda a, b: a * b)(*arguments)
    assert y.dtype == np.dtype(expected)
    np.testing.assert_allclose(y, arguments[0] * arguments[1], rtol=1e-6)


def test_jit_keeps_structures_and_sees_outside_changes():
    settings = {"scale": 2}
    fast = fo.jit(lambda p, *, shift: {"sum": (p["a"] + p["b"][0]).sum() * settings["scale"], "each": [p["a"] + shift]})
    for settings["scale"] in 2, 2, 5:
        y = fast({"a": X + 1, "b": (X,)}, shift=0.5)
        assert isinstance(y["sum"], np.float64) and y["sum"] == pytest.approx(12 * settings["scale"])
        assert_close(y["each"][0], X + 1.5)


def test_a_jitted_method_threads_and_pickles(rng):
    class Scaled:
        def __init__(self, scale):
            self.scale = scale

        @fo.jit
        def energy(self, x):
            return energy(x, self.scale)

    assert [Scaled(scale).energy(X) for scale in (1, 3)] == pytest.approx([energy(X), energy(X, 3)])
    gradient, inputs = pickle.loads(pickle.dumps(fo.grad(energy))), [rng.normal(size=n) for n in range(300, 340)]
    with ThreadPoolExecutor(4) as pool:
        for x, dx in zip(inputs, pool.map(gradient, inputs)):
            assert_close(dx, np.sin(2 * x))


def test_gradients_have_the_arguments_structure():
    def f(p, x, unused):
        return (p["w"] * x).sum() * p["rest"][0], x.max()

    p = {"w": X, "rest": (2.0, np.ones(2))}
    (value, largest), (dp, dunused) = fo.value_and_grad(f, (0, 2), has_aux=True)(p, X + 1, X)
    assert (value, largest) == pytest.approx(f(p, X + 1, X))
    assert_close(dp["w"], 2 * (X + 1))
    assert dp["rest"][0] == pytest.approx(value / 2) and not dp["rest"][1].any() and not dunused.any()


def test_gradients_nest():
    assert fo.grad(fo.grad(fo.grad(np.sin)))(0.3) == pytest.approx(-np.cos(0.3))
    assert fo.grad(lambda x: x * fo.grad(lambda y: x * y)(x))(3.0) == pytest.approx(6)  # the inner x is no y
    assert_close(fo.grad(lambda x: (fo.grad(energy)(x) * X).sum())(X), 2 * np.cos(2 * X) * X)
    model = Formula(lambda x: fo.grad(energy)(x) + fo.jit(np.cos)(x), np.float64)
    assert_close(model.backward(np.ones_like(model(X))), 2 * np.cos(2 * X) - np.sin(X))


def test_f_grad_takes_a_list():
    da, db = fo.jit(lambda a, b: F.grad(a * a * b, [a, b]))(X, X + 2)
    assert_close(da, 2 * X * (X + 2))
    assert_close(db, X * X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fo.grad(np.sin)(X), "float scalar"),
        (lambda: fo.grad(energy)(np.arange(3)), "only floats have gradients"),
        (lambda: fo.grad(energy, 1)(X), "argnums=1"),
        (lambda: fo.grad(energy, has_aux=True)(X), "a pair"),
        (lambda: fo.jit(3), "takes a function"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_custom_op_runs_once_in_each_call_and_has_its_gradient(rng, dtype):
    calls = []

    def forward(x, y, power=2):
        calls.append(type(x))
        return np.abs(np.fft.fft(x)).astype(x.dtype) ** 0 * x**power * y

    op = fo.custom_op(forward, lambda dy, out, x, y, power: (dy * power * x ** (power - 1) * y, None))
    f = fo.value_and_grad(lambda x, y: np.sin(op(2 * x, y, power=3)).sum(), (0, 1))
    for count, size in enumerate([5, 5, 9, 30, 5], 1):
        x, y = rng.normal(size=(2, size)).astype(dtype) / 2
        value, (dx, dy) = f(x, y)
        assert calls == [np.ndarray] * count and dx.dtype == dtype and not dy.any()
        assert_close(value, np.sin(8 * x**3 * y).sum(), scale=1)
        assert_close(dx, np.cos(8 * x**3 * y) * 24 * x**2 * y)
    assert_close(op(x, y), x * x * y)


def test_a_custom_op_may_give_several_results_whose_shapes_follow_values():
    above = fo.custom_op(lambda x, least: (x[x > least], np.flatnonzero(x > least)))
    fast = fo.jit(lambda x, least: (lambda values, places: values * places)(*above(x, least)))
    for least in 0.0, 0.5, 0.0, 9.0, -9.0:
        assert_close(fast(X, least), X[least < X] * np.flatnonzero(least < X))


def test_a_custom_op_cannot_change_what_it_is_given():
    def spoil(x):
        x[...] = 7
        return x

    y, same = fo.jit(lambda x: (fo.custom_op(spoil)(x), x + 0))(x := X.copy())
    assert (y == 7).all() and np.array_equal(same, X) and np.array_equal(x, X)


def raises_when_large(x):
    if x.max() > 100:
        raise ZeroDivisionError("the user's own")
    return x


RAISES = fo.custom_op(raises_when_large, lambda dy, y, x: (dy,))
RAISES_LATE = fo.custom_op(lambda x: x, lambda dy, y, x: (dy + 0 * raises_when_large(x),))
SHRINKS = fo.custom_op(lambda x: x[:, : 4 - (x.max() > 100)], lambda dy, y, x: (dy,))
SHRINKS_LATE = fo.custom_op(lambda x: x, lambda dy, y, x: (dy[: 3 - (x.max() > 100)],))


def written(x, place):
    y = np.zeros((3, 4), like=x)
    y[place.astype(int)] += x[0]
    return y


FAILURES = [
    (RAISES, ZeroDivisionError, "the user's own"),
    (RAISES_LATE, ZeroDivisionError, "the user's own"),
    (lambda x: SHRINKS(x) + x, ValueError, r"\(3, 3\)"),
    (SHRINKS_LATE, ValueError, r"custom_op <lambda>.*\(2, 4\)"),
    (lambda x: written(x, x.max() / 50), IndexError, "out of range"),
    (lambda x: np.linalg.solve(np.eye(3) * (x.max() < 100), x), np.linalg.LinAlgError, "Singular"),
    (lambda x: np.linalg.cholesky(np.eye(3) * (100 - x.max())) @ x, np.linalg.LinAlgError, "positive definite"),
]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(("function", "error", "message"), FAILURES, ids=map(str, range(len(FAILURES))))
def test_a_step_that_fails_changes_nothing(tmp_path, function, error, message, accumulate):
    def forward(x):
        model.seen[...] += 1
        return (model.head(function(x * model.gain) + model.norm(model.drop(x))) ** 2).mean()

    def run(*inputs):
        fo.load(tmp_path / "start", model, optimizer)
        for x in inputs:
            if x.max() < 100:
                step(x)
            else:
                with pytest.raises(error, match=message):
                    step(x)
        fo.save(tmp_path / "end", model, optimizer)
        return (tmp_path / "end").read_bytes()

    model = Formula(forward, gain=fo.Parameter(np.ones(4)), norm=fo.BatchNorm(4), drop=fo.Dropout(), head=fo.FC(4, 2))
    model.register_buffer("seen", np.zeros(2))
    optimizer = fo.Adam(model.parameters(), fo.schedules.linear(0.1, 9))
    step = fo.train_step(model, optimizer, accumulate=accumulate)
    step(X)
    fo.save(tmp_path / "start", model, optimizer)
    assert run(X, 999 * X, X, 999 * X, -X) == run(X, X, -X)
    assert model.seen.tolist() == [4, 4]


def test_a_gradient_that_reaches_a_custom_op_without_a_backward():
    op = fo.custom_op(np.sort)
    with pytest.raises(TypeError, match="custom_op sort has no backward"):
        fo.grad(lambda x: op(x).sum())(X)
    assert_close(fo.grad(lambda x: (x * op(F.detach(-x))).sum())(X), np.sort(-X))


def test_a_numpy_layer_runs_in_a_module_and_in_a_step():
    def make():
        fo.seed(0)
        return fo.Sequential(fo.FC(4, 4), Scale(4), fo.Tanh(), dtype=np.float64)

    by_hand, inner = make(), make()
    model = Formula(lambda x: inner(x) * 1, inner=inner)
    optimizer, step = (
        fo.SGD(by_hand.parameters(), 0.1),
        fo.train_step(lambda x: F.mse_loss(model(x), x), fo.SGD(model.parameters(), 0.1)),
    )
    for x in X, X[:2], X:
        loss, dy = fo.mse_loss(by_hand(x), x)
        by_hand.backward(dy)
        optimizer.step()
        assert step(x) == pytest.approx(loss, rel=1e-12)
    assert_close(inner[1].factor.data, by_hand[1].factor.data)
    assert not np.allclose(inner[1].factor.data, Scale(4).factor.data)


def test_a_buffer_is_written_when_the_call_succeeds():
    def forward(x, slot):
        before = model.memory.sum()
        model.memory[slot] = x.mean(0)
        return before, model.memory.sum()

    model = Formula(forward, np.float64)
    model.register_buffer("memory", np.zeros((3, 4)))
    assert model(X + 1, np.array(0)) == pytest.approx((0, 4)) and model(X + 2, np.array(-1)) == pytest.approx((4, 12))
    with pytest.raises(IndexError):
        model(X, np.array(3))
    with pytest.raises(TypeError, match="buffer"):
        fo.freeze(model)(X, np.array(1))
    assert_close(model.memory, np.stack([X.mean(0) + 1, 0 * X[0], X.mean(0) + 2]))


def test_minimize_finds_the_least_squares_and_keeps_the_start_after_an_error(rng):
    needs("scipy")
    x, y, layer = rng.normal(size=(50, 3)), rng.normal(size=(50, 1)), fo.FC(3, 1, dtype=np.float64)
    start = layer.state_dict()

    def interrupt(point):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fo.minimize(lambda x, y: F.mse_loss(layer(x), y), layer.parameters(), x, y, callback=interrupt)
    assert_same_state(layer.state_dict(), start)
    result = fo.minimize(lambda x, y: F.mse_loss(layer(x), y), layer.parameters(), x, y, gtol=1e-10, ftol=0)
    exact = np.linalg.lstsq(np.c_[x, np.ones(50)], y, rcond=None)[0].ravel()
    np.testing.assert_allclose(np.r_[layer.weight.data.ravel(), layer.bias.data], exact, atol=1e-7)
    assert result.fun == pytest.approx(fo.mse_loss(layer(x), y)[0])
