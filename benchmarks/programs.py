"""Work that needs more than layers: sparse matrices, loops, second derivatives, and likelihoods without a model.

Each formula is written once, over `ops` as in models.py, or over `xp`, which is NumPy or jax.numpy.
"""

from collections.abc import Callable
from math import log, pi
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads its parts on first use, so processes whose start is timed do not pay for them
from models import Model, dense, mlp

ROWS = 10_000  # of a likelihood's data


class SparseModel(NamedTuple):
    loss: Callable[..., Any]  # of (ops, weights, *batch); `ops.product` takes a sparse matrix on the left
    shapes: list[tuple[int, ...]]
    batches: Callable[[np.random.Generator], list[list[Any]]]

    def arrays(self, dtype: str) -> tuple[list[np.ndarray], list[list[Any]]]:
        rng = np.random.default_rng(0)
        weights = [rng.uniform(-0.1, 0.1, shape).astype(dtype) for shape in self.shapes]
        return weights, [[x.astype(dtype) if x.dtype.kind == "f" else x for x in each] for each in self.batches(rng)]


def graph_convolutions(ops: Any, w: list[Any], adjacency: Any, words: Any, chosen: Any, labels: Any) -> Any:
    hidden = ops.relu(ops.product(adjacency, ops.product(words, w[0])) + w[1])
    return ops.cross_entropy((ops.product(adjacency, hidden @ w[2]) + w[3])[chosen], labels)


def citations(rng: np.random.Generator) -> list[list[Any]]:
    """Cora's sizes: 2,708 papers, 5,429 links, 1,433 words of which 1.3% occur, and 140 labels of 7 classes."""
    links = scipy.sparse.coo_array((np.ones(5429), rng.integers(0, 2708, (2, 5429))), (2708, 2708))
    linked = ((links + links.T + scipy.sparse.eye_array(2708)) > 0).astype(float)
    scale = scipy.sparse.diags_array(linked.sum(1) ** -0.5)
    words = scipy.sparse.random_array((2708, 1433), density=0.0127, format="csr", rng=rng)
    return [[(scale @ linked @ scale).tocsr(), words, np.arange(140), rng.integers(0, 7, 140)]]


def logistic_regression(ops: Any, w: list[Any], words: Any, labels: Any) -> Any:
    return ops.cross_entropy(ops.product(words, w[0]) + w[1], labels)


def documents(classes: int, rng: np.random.Generator) -> list[list[Any]]:
    """Batches of 256 bags of about 100 words, whose frequencies follow Zipf's law. No two have as many words."""
    batches, shares = [], 1 / np.arange(10, 20_010)
    for _ in range(8):
        rows = np.repeat(np.arange(256), rng.integers(30, 250, 256))
        words = rng.permutation(20_000)[rng.choice(20_000, len(rows), p=shares / shares.sum())]
        counts = scipy.sparse.csr_array((np.full(len(rows), 0.1), (rows, words)), (256, 20_000))
        batches.append([counts, rng.integers(0, classes, 256)])
    return batches


SPARSE_MODELS = {
    "graph convolutions 1433-16-7, Cora's size": SparseModel(
        graph_convolutions, [(1433, 16), (16,), (16, 7), (7,)], citations
    ),
    **{
        f"logistic regression, 20,000 features, {n} classes": SparseModel(
            logistic_regression, [(20_000, n), (n,)], lambda rng, n=n: documents(n, rng)
        )
        for n in (2, 20)
    },
}


def runge_kutta(ops: Any, w: list[Any], start: Any, observed: Any) -> Any:
    def advance(y: Any, _: None) -> tuple[Any, Any]:
        k1 = mlp(ops, w, y, ops.tanh)
        k2 = mlp(ops, w, y + 0.01 * k1, ops.tanh)
        k3 = mlp(ops, w, y + 0.01 * k2, ops.tanh)
        k4 = mlp(ops, w, y + 0.02 * k3, ops.tanh)
        y = y + 0.02 / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return ((ops.scan(advance, start, None, length=observed.shape[0])[1] - observed) ** 2).mean()


def ode(batch: int, *widths: int) -> Model:
    shapes = (batch, widths[0]), (300, batch, widths[0])
    return Model(runge_kutta, dense(*widths), lambda rng: [rng.normal(size=shape) for shape in shapes])


ODES = {
    "2-32-2, batch 1": ode(1, 2, 32, 2), "2-32-2, batch 4": ode(4, 2, 32, 2),
    "2-64-2, batch 16": ode(16, 2, 64, 2),
    "3-50-50-3, batch 20": ode(20, 3, 50, 50, 3),
}  # fmt: skip


def penalised_critic(ops: Any, w: list[Any], real: Any, fake: Any, share: Any) -> Any:
    """WGAN-GP. Convolutions halve the image, and a dense layer gives the score."""

    def critic(x: Any) -> Any:
        for at in range(0, len(w) - 2, 2):
            x = ops.leaky_relu(
                ops.conv2d(x, w[at], w[at + 1], 2, 1) if x.ndim == 4 else ops.linear(x, *w[at : at + 2]), 0.2
            )
        return ops.linear(x.reshape(x.shape[0], -1), w[-2], w[-1])

    between = ops.leaf(share * real + (1 - share) * fake)
    slope = ops.grad(critic(between), between).reshape(real.shape[0], -1)
    return critic(fake).mean() - critic(real).mean() + 10 * (((slope**2).sum(1) ** 0.5 - 1) ** 2).mean()


def critic(shapes: list[tuple[int, ...]], *x: int) -> Model:
    return Model(
        penalised_critic, shapes, lambda rng: [*rng.normal(size=(2, *x)), rng.random((x[0], *[1] * len(x[1:])))]
    )


CRITICS = {
    "convolutions 32-64, 28x28, batch 64": critic([(32, 1, 4, 4), (32,), (64, 32, 4, 4), (64,), *dense(3136, 1)], 64,
        1, 28, 28),
    "MLP 30-128-128-1, batch 100": critic(dense(30, 128, 128, 1), 100, 30),
}  # fmt: skip


def transcription(ops: Any, w: list[Any], frames: Any, letters: Any, frame_counts: Any, letter_counts: Any) -> Any:
    return ops.ctc_loss(ops.log_softmax(mlp(ops, w, frames, ops.relu)), letters, frame_counts, letter_counts)


def utterances(dtype: str) -> list[list[np.ndarray]]:
    """Batches of 16, each padded to its own longest: up to 200 frames of 40 features, and a letter for every fifth."""
    rng, batches = np.random.default_rng(0), []
    for longest in rng.integers(60, 200, 12):
        counts = rng.integers(longest // 2, longest + 1, 16)
        frames = rng.normal(size=(counts.max(), 16, 40)).astype(dtype)
        batches.append([frames, rng.integers(1, 29, (16, counts.max() // 5)), counts, counts // 5])
    return batches


TRANSCRIBER = Model(transcription, dense(40, 128, 128, 29), lambda rng: [])


class Likelihood(NamedTuple):
    negative_log: Callable[..., Any]  # of (xp, special, parameters, *data); `special` has SciPy's functions
    shapes: list[tuple[int, ...]]
    data: Callable[[np.random.Generator], list[np.ndarray]]

    def arrays(self, dtype: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
        rng = np.random.default_rng(0)
        parameters = [rng.normal(0, 0.2, shape).astype(dtype) for shape in self.shapes]
        return parameters, [x.astype(dtype) if x.dtype.kind == "f" else x for x in self.data(rng)]


def gaussian_mixture(xp: Any, special: Any, p: list[Any], x: Any) -> Any:
    logits, means, log_scales = p
    z = (x[:, None] - means) * xp.exp(-log_scales)
    log_densities = -0.5 * (z**2).sum(2) - log_scales.sum(1) - x.shape[1] / 2 * log(2 * pi)
    return -special.logsumexp(log_densities + logits - special.logsumexp(logits, axis=0), axis=1).mean()


def negative_binomial(xp: Any, special: Any, p: list[Any], x: Any, counts: Any) -> Any:
    mean, r = xp.exp(x @ p[0]), xp.exp(p[1])
    ways = special.gammaln(counts + r) - special.gammaln(r) - special.gammaln(counts + 1)
    return -(ways + r * xp.log(r / (r + mean)) + counts * xp.log(mean / (r + mean))).mean()


def cox(xp: Any, special: Any, p: list[Any], x: Any, died: Any) -> Any:
    """The rows are in falling order of time."""
    risk = x @ p[0]
    return -((risk - xp.log(xp.cumsum(xp.exp(risk)))) * died).mean()


def random_intercepts(xp: Any, special: Any, p: list[Any], x: Any, groups: Any, y: Any) -> Any:
    weights, intercepts, log_scale = p
    logits = x @ weights + intercepts[groups]
    prior = (0.5 * (intercepts * xp.exp(-log_scale)) ** 2 + log_scale).sum()
    return ((xp.logaddexp(0, logits) - y * logits).sum() + prior) / y.shape[0]


def multivariate_t(xp: Any, special: Any, p: list[Any], x: Any) -> Any:
    mean, lower, log_diagonal, log_freedom = p
    root, freedom, d = xp.tril(lower, -1) + xp.diag(xp.exp(log_diagonal)), 2 + xp.exp(log_freedom), x.shape[1]
    distances = (((x - mean) @ xp.linalg.inv(root).T) ** 2).sum(1)
    scale = special.gammaln((freedom + d) / 2) - special.gammaln(freedom / 2) - d / 2 * xp.log(freedom * pi)
    return (freedom + d) / 2 * xp.log1p(distances / freedom).mean() + log_diagonal.sum() - scale


LIKELIHOODS = {
    "mixture of 5 Gaussians in 4 dimensions": Likelihood(
        gaussian_mixture, [(5,), (5, 4), (5, 4)], lambda rng: [rng.normal(size=(ROWS, 4))]
    ),
    "negative binomial regression, 12 features": Likelihood(
        negative_binomial, [(12,), ()], lambda rng: [rng.normal(size=(ROWS, 12)), rng.poisson(3, ROWS) * 1.0]
    ),
    "Cox's proportional hazards, 20 features": Likelihood(
        cox, [(20,)], lambda rng: [rng.normal(size=(ROWS, 20)), rng.integers(0, 2, ROWS) * 1.0]
    ),
    "logistic regression, 200 random intercepts": Likelihood(
        random_intercepts, [(8,), (200,), ()],
        lambda rng: [rng.normal(size=(ROWS, 8)), rng.integers(0, 200, ROWS), rng.integers(0, 2, ROWS) * 1.0],
    ),
    "Student's t in 6 dimensions": Likelihood(
        multivariate_t, [(6,), (6, 6), (6,), ()], lambda rng: [rng.normal(size=(ROWS, 6))]
    ),
}  # fmt: skip
