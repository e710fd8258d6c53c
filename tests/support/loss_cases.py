"""The losses that return their gradients."""

import numpy as np


def cases(rng, dtype, rows, classes):
    """(name, first argument, second argument, options)."""
    x, other = rng.normal(0, 3, (2, rows, classes)).astype(dtype)
    labels, weight = rng.integers(0, classes, rows), rng.uniform(0.5, 2, classes).astype(dtype)
    some_ignored = np.where(np.arange(rows) % 3 == 1, -1, labels)
    yield "cross_entropy", x, labels, {}
    yield "cross_entropy", x, some_ignored, dict(weight=weight, ignore_index=-1)
    yield "cross_entropy", x, some_ignored, dict(weight=weight, ignore_index=-1, label_smoothing=0.2)
    yield "cross_entropy", x, labels.astype(np.int16), dict(label_smoothing=0.1)
    yield "mse_loss", x, other, {}
    yield "kd_loss", x, other, dict(temperature=2.5)
    for pos_weight in None, weight, 2.5:
        yield "bce_with_logits", x, rng.uniform(size=x.shape).astype(dtype), dict(pos_weight=pos_weight)
    yield "bce_with_logits", x, rng.uniform(size=x.shape).astype(dtype), dict(weight=weight, pos_weight=2.5)
