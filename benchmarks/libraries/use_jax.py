from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import programs
from cases import Case
from jax.scipy import special
from models import MODELS

from libraries import Modes


def start(threads: int) -> str:
    return jax.__version__  # XLA takes its threads from the affinity mask


def _arrays(case: Case, *shapes: tuple[int, ...]) -> list[Any]:
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    return [jnp.array(array) for array in case.arrays(*shapes)]


def _donating(function: Any, *operands: Any) -> Any:
    """A jitted step that writes its results over those of the step before."""
    compiled = jax.jit(lambda spent, *arrays: function(*arrays), donate_argnums=0, keep_unused=True)
    results = list(map(jnp.copy, function(*operands)))

    def step() -> list[Any]:
        results[:] = compiled(results, *operands)
        results[-1].block_until_ready()
        return results

    return step


def fc(case: Case) -> Modes:
    m, k, n = case.sizes
    x, w, bias = _arrays(case, (m, k), (n, k), (n,))
    step = _donating(lambda x, w, bias: [x @ w + bias], x, w.T, bias)
    yield "(in, out)", step, step
    step = _donating(lambda x, w, bias: [x @ w.T + bias], x, w, bias)
    yield "(out, in)", step, step


def fc_with_grad(case: Case) -> Modes:
    m, k, n = case.sizes
    x, w, bias, dy = _arrays(case, (m, k), (n, k), (n,), (m, n))
    step = _donating(lambda x, w, bias, dy: [x @ w + bias, dy @ w.T, x.T @ dy, dy.sum(0)], x, w.T, bias, dy)
    yield (
        "(in, out)",
        step,
        lambda step=step: [result.T if index == 2 else result for index, result in enumerate(step())],
    )
    step = _donating(lambda x, w, bias, dy: [x @ w.T + bias, dy @ w, dy.T @ x, dy.sum(0)], x, w, bias, dy)
    yield "(out, in)", step, step


def softplus(case: Case) -> Modes:
    step = _donating(lambda x: [jax.nn.softplus(x)], *_arrays(case, case.sizes))
    yield "", step, step


def softplus_grad(case: Case) -> Modes:
    x, _, dy = _arrays(case, case.sizes, case.sizes, case.sizes)
    step = _donating(lambda dy, x: [dy * jax.nn.sigmoid(x)], dy, x)
    yield "", step, step


def fsp(case: Case) -> Modes:
    n, cx, cy, side = case.sizes

    def with_gradients(x: Any, y: Any, dout: Any) -> list[Any]:
        a, b, d = x.reshape(n, cx, -1), y.reshape(n, cy, -1), dout / side**2
        return [a @ b.mT / side**2, (d @ b).reshape(x.shape), (d.mT @ a).reshape(y.shape)]

    step = _donating(with_gradients, *_arrays(case, (n, cx, side, side), (n, cy, side, side), (n, cx, cy)))
    yield "", step, step


def _training(loss_of: Any, weights: list[Any], batch: list[Any]) -> tuple[Any, Any]:
    """A jitted step of Adam that updates its state in place, and its results."""

    def update(state: Any, *batch: Any) -> Any:
        weights, means, squares, t = state
        loss, grads = jax.value_and_grad(loss_of)(weights, *batch)
        means = [0.9 * m + 0.1 * g for m, g in zip(means, grads)]
        squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, grads)]
        rate, correction = 1e-3 / (1 - 0.9**t), 1 / (1 - 0.999**t)
        weights = [w - rate * m / (jnp.sqrt(v * correction) + 1e-8) for w, m, v in zip(weights, means, squares)]
        return loss, [weights, means, squares, t + 1]

    compiled, weights, batch = jax.jit(update, donate_argnums=0), [*map(jnp.array, weights)], [*map(jnp.array, batch)]
    state = [weights, [*map(jnp.zeros_like, weights)], [*map(jnp.zeros_like, weights)], jnp.ones((), weights[0].dtype)]

    def step() -> Any:
        loss, state[:] = compiled(state, *batch)
        return loss.block_until_ready()

    return step, lambda: [[step(), step()]]


def _cross_entropy(logits: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def train(case: Case) -> Modes:
    if len(case.sizes[1]) != 2 or case.data:  # only the MLPs with softplus
        return
    jax.config.update("jax_enable_x64", case.dtype == "float64")

    def loss_of(weights: list[Any], x: Any, labels: Any) -> Any:
        for index in range(0, len(weights), 2):
            x = (jax.nn.softplus(x) if index else x) @ weights[index] + weights[index + 1]
        return _cross_entropy(x, labels)

    yield "", *_training(loss_of, [w.T for w in case.weights()], list(case.batch()))


train_step = train


def _reverse_derivatives(function: Any, x: Any, t: Any) -> list[Any]:
    def first(x: Any) -> Any:
        u, pull = jax.vjp(function, x, t)
        u_x, u_t = pull(jnp.ones_like(u))
        return u_x.sum(), [u, u_t, u_x]

    u_xx, others = jax.grad(first, has_aux=True)(x)
    return [*others, u_xx]


def _forward_derivatives(function: Any, x: Any, t: Any) -> list[Any]:
    ones = (jnp.ones_like(x),)
    (u, u_x), (_, u_xx) = jax.jvp(lambda x: jax.jvp(lambda x: function(x, t), (x,), ones), (x,), ones)
    return [u, jax.jvp(partial(function, x), (t,), ones)[1], u_x, u_xx]


def users_model(case: Case) -> Modes:
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    model = MODELS[case.name]
    weights, batch = model.arrays(case.dtype)
    weights[model.tables :] = [w.T for w in weights[model.tables :]]
    modes = {"reverse": _reverse_derivatives, "forward": _forward_derivatives}
    for name, derivatives in modes.items() if model.loss.__name__ == "burgers" else [("", None)]:
        ops = SimpleNamespace(
            **{name: getattr(jax.nn, name) for name in ["relu", "silu", "softplus", "sigmoid", "log_softmax"]},
            **{name: getattr(jnp, name) for name in ["exp", "tanh", "concatenate", "take_along_axis", "minimum"]},
            clip=jnp.clip,
            linear=lambda x, w, bias: x @ w + bias, cross_entropy=_cross_entropy, derivatives=derivatives,
            normalize=lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True), rows=lambda table, i: table[i],
            summed_bce=lambda logits, x: (jax.nn.softplus(logits) - logits * x).sum(),
        )  # fmt: skip
        yield name, *_training(partial(model.loss, ops), weights, batch)


def ode(case: Case) -> Modes:
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    model = programs.ODES[case.name]
    weights, batch = model.arrays(case.dtype)
    for unroll in 1, 4:
        ops = SimpleNamespace(
            linear=lambda x, w, b: x @ w + b, tanh=jnp.tanh, scan=partial(jax.lax.scan, unroll=unroll)
        )
        yield f"unroll={unroll}", *_training(partial(model.loss, ops), [w.T for w in weights], batch)


def likelihood(case: Case) -> Modes:
    """Its arrays are on the device already."""
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    model = programs.LIKELIHOODS[case.name]
    parameters, data = jax.tree.map(jnp.array, model.arrays(case.dtype))
    compiled = partial(jax.jit(jax.value_and_grad(partial(model.negative_log, jnp, special))), parameters, *data)
    yield "", lambda: compiled()[0].block_until_ready(), lambda: jax.tree.leaves(compiled())
