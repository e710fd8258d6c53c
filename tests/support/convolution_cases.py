"""Random convolutions, and their gradients from a step."""

import numpy as np

import fastops as fo
import fastops.functional as F


def step_gradients(x, w, dy, padding, activation=lambda x: x, **options):
    """y, dx and dw, read off one step of SGD from zero, and the step's kernels."""
    moved_x, moved_w = fo.Parameter(np.zeros_like(x)), fo.Parameter(np.zeros_like(w))

    def loss(x, w, dy):
        y = F.conv2d(activation(x + moved_x), w + moved_w, padding=padding)
        return -(y * dy).sum(), y

    step = fo.train_step(loss, fo.SGD([moved_x, moved_w], 1.0), **options)
    return [step(x, w, dy)[1], moved_x.data, moved_w.data], [primitive.kernel for primitive in step.pipeline]


def random_problem(rng, dtype, images, inputs, outputs, height, width, padding):
    x, w = rng.normal(size=(images, inputs, height, width)), rng.normal(size=(outputs, inputs, 3, 3))
    dy = rng.normal(size=(images, outputs, height + 2 * padding[0] - 2, width + 2 * padding[1] - 2))
    return x.astype(dtype), w.astype(dtype), dy.astype(dtype), padding
