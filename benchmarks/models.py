"""Users' models, each written once over `ops`, which a library fills with its own fastest functions.

A loss takes (ops, weights, *batch). Dense weights are (out, in), each followed by its bias.
"""

from collections.abc import Callable
from math import pi
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Model(NamedTuple):
    loss: Callable[..., Any]
    shapes: list[Shape]
    batch: Callable[[np.random.Generator], list[np.ndarray]]
    tables: int = 0  # so many of the first weights are no dense layer's

    def arrays(self, dtype: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The initial weights, and a batch."""
        rng = np.random.default_rng(0)
        weights = [rng.uniform(-1, 1, shape).astype(dtype) * shape[-1] ** -0.5 for shape in self.shapes]
        return weights, [x.astype(dtype) if x.dtype.kind == "f" else x for x in self.batch(rng)]


def dense(*widths: int) -> list[Shape]:
    return [shape for inputs, outputs in zip(widths, widths[1:]) for shape in ((outputs, inputs), (outputs,))]


def mlp(ops: Any, weights: list[Any], x: Any, activation: Callable[[Any], Any]) -> Any:
    for index in range(0, len(weights), 2):
        x = ops.linear(activation(x) if index else x, weights[index], weights[index + 1])
    return x


def vae(ops: Any, w: list[Any], x: Any, noise: Any) -> Any:
    """The noise is an argument, so that all libraries can be held to the same losses."""
    hidden = ops.relu(ops.linear(x, w[0], w[1]))
    mean, log_variance = ops.linear(hidden, w[2], w[3]), ops.linear(hidden, w[4], w[5])
    logits = mlp(ops, w[6:], mean + ops.exp(0.5 * log_variance) * noise, ops.relu)
    divergence = 0.5 * (mean**2 + ops.exp(log_variance) - log_variance - 1).sum()
    return (ops.summed_bce(logits, x) + divergence) / len(x)


def burgers(ops: Any, w: list[Any], x: Any, t: Any, edge: Any, edge_values: Any) -> Any:
    u, u_t, u_x, u_xx = ops.derivatives(lambda x, t: mlp(ops, w, ops.concatenate([x, t], 1), ops.tanh), x, t)
    residual = u_t + u * u_x - 0.01 / pi * u_xx
    return (residual**2).mean() + ((mlp(ops, w, edge, ops.tanh) - edge_values) ** 2).mean()


def two_towers(ops: Any, w: list[Any], queries: Any, items: Any, labels: Any) -> Any:
    left, right = ops.normalize(mlp(ops, w[:4], queries, ops.relu)), ops.normalize(mlp(ops, w[4:], items, ops.relu))
    scores = left @ right.T / 0.1
    return (ops.cross_entropy(scores, labels) + ops.cross_entropy(scores.T, labels)) / 2


def clipped_policy(ops: Any, w: list[Any], states: Any, actions: Any, old: Any, advantages: Any, returns: Any) -> Any:
    log_p = ops.log_softmax(mlp(ops, w[:6], states, ops.tanh))
    ratio = ops.exp(ops.take_along_axis(log_p, actions, 1) - old)
    gain = ops.minimum(ratio * advantages, ops.clip(ratio, 0.8, 1.2) * advantages).mean()
    entropy = -(ops.exp(log_p) * log_p).sum(1).mean()
    return ((mlp(ops, w[6:], states, ops.tanh) - returns) ** 2).mean() / 2 - gain - 0.01 * entropy


def gated_recurrence(ops: Any, w: list[Any], x: Any, state: Any, labels: Any) -> Any:
    """A minimal gated unit, for which no library has a kernel."""
    for step in range(x.shape[1]):
        gate = ops.sigmoid(ops.linear(ops.concatenate([x[:, step], state], 1), w[0], w[1]))
        proposal = ops.tanh(ops.linear(ops.concatenate([x[:, step], gate * state], 1), w[2], w[3]))
        state = state + gate * (proposal - state)
    return ops.cross_entropy(ops.linear(state, w[4], w[5]), labels)


def factorisation(ops: Any, w: list[Any], users: Any, liked: Any, other: Any) -> Any:
    taste, gap = ops.rows(w[0], users), ops.rows(w[1], liked) - ops.rows(w[1], other)
    return ops.softplus(-(taste * gap).sum(1)).mean() + 1e-3 * (taste**2).mean()


def gated_blocks(ops: Any, w: list[Any], x: Any, labels: Any) -> Any:
    for at in 0, 6:
        normal = x / ((x**2).mean(1)[:, None] + 1e-6) ** 0.5
        gated = ops.silu(ops.linear(normal, w[at], w[at + 1])) * ops.linear(normal, w[at + 2], w[at + 3])
        x = x + ops.linear(gated, w[at + 4], w[at + 5])
    return ops.cross_entropy(ops.linear(x, w[12], w[13]), labels)


MODELS = {
    "VAE 784-200-20, batch 128": Model(
        vae, [*dense(784, 200, 20), *dense(200, 20), *dense(20, 200, 784)],
        lambda rng: [rng.random((128, 784)), rng.normal(size=(128, 20))],
    ),
    "Burgers' equation, 3×40, 1,000 points": Model(
        burgers, dense(2, 40, 40, 40, 1),
        lambda rng: [rng.uniform(-1, 1, shape) for shape in [(1000, 1), (1000, 1), (100, 2), (100, 1)]],
    ),
    "two towers 64-128-32, batch 128": Model(
        two_towers, dense(64, 128, 32) * 2, lambda rng: [*rng.normal(size=(2, 128, 64)), np.arange(128)]
    ),
    "clipped policy and value 8-64-64, batch 256": Model(
        clipped_policy, [*dense(8, 64, 64, 4), *dense(8, 64, 64, 1)],
        lambda rng: [rng.normal(size=(256, 8)), rng.integers(0, 4, (256, 1)), rng.normal(-1.4, 0.2, (256, 1)),
                     *rng.normal(size=(2, 256, 1))],
    ),
    "gated recurrence of 64, 20 steps, batch 32": Model(
        gated_recurrence, [*dense(80, 64), *dense(80, 64, 5)],
        lambda rng: [rng.normal(size=(32, 20, 16)), np.zeros((32, 64)), rng.integers(0, 5, 32)],
    ),
    "factorisation 1,000×1,700×32, batch 512": Model(
        factorisation, [(1000, 32), (1700, 32)],
        lambda rng: [rng.integers(0, 1000, 512), *rng.integers(0, 1700, (2, 512))], tables=2,
    ),
    "two gated SiLU blocks 64-128, batch 64": Model(
        gated_blocks, [*[*dense(64, 128), *dense(64, 128, 64)] * 2, *dense(64, 10)],
        lambda rng: [rng.normal(size=(64, 64)), rng.integers(0, 10, 64)],
    ),
}  # fmt: skip
