"""The activations and losses of fastops.functional, with their options."""

import numpy as np

from fastops import reference as ref

ACTIVATIONS = [
    ("relu", ()), ("leaky_relu", (0.2,)), ("elu", (0.5,)), ("gelu", ()), ("gelu", ("tanh",)), ("silu", ()),
    ("sigmoid", ()), ("softplus", (2.0,)), ("hardswish", ()), ("hardsigmoid", ()),
]  # fmt: skip


def loss_cases(rng, dtype):
    def normal(*shape):
        return rng.normal(size=shape).astype(dtype)

    logits, maps, weight = normal(7, 19), normal(2, 3, 4, 5), {"weight": rng.random(19).astype(dtype)}
    labels, probabilities = np.array([0, 18, -100, 3, 3, 7, 1]), ref.softmax(normal(7, 19)).astype(dtype)
    return [
        ("cross_entropy", logits, labels, {**weight, "label_smoothing": 0.1}),
        ("cross_entropy", logits, labels[:, None].astype(np.float64), {}),
        ("cross_entropy", logits, probabilities, {**weight, "label_smoothing": 0.2}),
        ("cross_entropy", maps, rng.integers(0, 3, (2, 4, 5)), {"ignore_index": 1}),
        ("cross_entropy", maps, ref.softmax(normal(2, 3, 4, 5), 1).astype(dtype), {"weight": [1, 2, 3]}),
        ("bce_with_logits", logits, probabilities, {"pos_weight": weight["weight"]}),
        ("mse_loss", maps, normal(2, 3, 4, 5), {}),
        ("l1_loss", logits, normal(7, 19), {}),
        ("huber_loss", logits, normal(7, 19), {"delta": 0.7}),
        ("kd_loss", logits, normal(7, 19), {"temperature": 2.0}),
    ]
