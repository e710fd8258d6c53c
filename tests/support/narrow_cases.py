"""Products and convolutions in int8 and bfloat16, against the reference on operands that are rounded the same way."""

import numpy as np
from helpers import assert_close

import fastops as fo
import fastops.functional as F
from fastops import reference
from fastops._plan import int8_filter, winograd
from fastops.reference import as_bfloat16

ROUNDERS = {"int8": (reference.as_int8_samples, reference.as_int8_weights), "bfloat16": (as_bfloat16, as_bfloat16)}

# x's shape, the outputs, and the kernel, stride, padding and dilation.
CONVOLUTIONS = [
    ((2, 16, 9, 7), 32, 3, 1, 1, 1),
    ((3, 19, 8, 11), 21, 3, 2, 1, 1),
    ((1, 40, 44, 41), 9, 1, 1, 0, 1),  # threads share one image
    ((5, 5, 6, 5), 70, (2, 4), (1, 2), (3, 1), (2, 1)),  # some pixels have only padding
    ((1, 70, 1, 1), 17, 3, 1, 1, 1),
    ((2, 9, 4, 4), 40, 4, 1, 0, 1),  # the kernel covers the image
    ((1, 300, 3, 4), 18, 3, 1, 1, 1),  # more steps than one chain of floats has
    ((4, 3, 9, 9), 7, 5, 3, 2, 1),
]
# Images, channels, height, width and outputs.
WINOGRAD = [(2, 5, 7, 9, 19), (1, 32, 13, 6, 70), (3, 49, 1, 5, 16), (1, 300, 5, 5, 33), (2, 64, 30, 17, 7)]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def served(form, model, *arguments):
    """Its result, from a pipeline whose products all take the form."""
    y = (predict := fo.freeze(model, winograd=False, precision=form.precision))(*arguments)
    assert_all_rounded(predict.pipeline, form.precision)
    np.testing.assert_array_equal(predict(*arguments), y)
    return y


def assert_all_rounded(pipeline, precision):
    products = [primitive for primitive in pipeline if primitive.flops]
    assert products and all(precision in primitive.detail for primitive in products), pipeline


def check_fc(form, rng, m, k, n, layout=np.copy):
    layer, x, (samples, weights) = fo.FC(int(k), int(n)), normal(rng, m, k) + 0.5, ROUNDERS[form.precision]
    expected = reference.fc(samples(x), weights(layer.weight.data), layer.bias.data)
    assert_close(served(form, layer, layout(x)), expected, scale=1)


def check_convolution(form, rng, shape, outputs, *geometry):
    layer, x, (samples, weights) = (
        fo.Conv2d(shape[1], outputs, *geometry),
        normal(rng, *shape),
        ROUNDERS[form.precision],
    )
    x = x * rng.uniform(0.2, 2, (len(x), 1, 1, 1)).astype(np.float32) + 0.3
    expected = reference.conv2d(samples(x), weights(layer.weight.data), layer.bias.data, *geometry[1:])
    assert_close(served(form, layer, x), expected)


def check_table(monkeypatch, rng, width):
    monkeypatch.setattr(int8_filter, "SMALLEST_TABLE", 0)
    table, ids = fo.Embedding(37, width), np.array([[0, 36, 5], rng.integers(0, 37, 3)])
    assert_close(fo.freeze(table, precision="int8")(ids), reference.as_int8_weights(table.weight.data)[ids])


def in_int16(monkeypatch, side, layer, x):
    monkeypatch.setattr(winograd, "best_side", lambda *_: side)
    y = (predict := fo.freeze(layer, precision="int8"))(x)
    assert_all_rounded(predict.pipeline, f"tiles of {side} int16")
    return y


def check_int16(monkeypatch, side, layer, x):
    """Each image's error, as a share of its result, is a tenth of int8's or less."""
    y, expected = (
        in_int16(monkeypatch, side, layer, x),
        reference.conv2d(x.astype(float), layer.weight.data, None, 1, 1),
    )
    for found, exact in zip(y, expected, strict=True):
        assert np.linalg.norm(found - exact) <= 1.2e-3 * np.linalg.norm(exact)


def three_products(layer, x, dy):
    """y, dx and dw from a step in bfloat16."""
    x = fo.Parameter(x)

    def loss(dy):
        total = ((y := layer(x)) * dy).sum()
        return total, y, F.grad(total, x), F.grad(total, layer.weight)

    step = fo.train_step(loss, fo.SGD(layer.parameters(), 0.0), winograd=False, precision="bfloat16")
    _, *found = step(dy)
    assert_all_rounded(step.pipeline, "bfloat16")
    return found


def check_fc_training(rng, m, k, n, layout=np.copy):
    layer, x, dy = fo.FC(int(k), int(n), bias=False), normal(rng, m, k), normal(rng, m, n)
    a, w, d = map(as_bfloat16, (x, layer.weight.data, dy))
    for found, expected in zip(three_products(layer, x, layout(dy)), (a @ w.T, d @ w, d.T @ a), strict=True):
        assert_close(found, expected, scale=1)


def check_convolution_training(rng, shape, outputs, *geometry):
    layer, x = fo.Conv2d(shape[1], outputs, *geometry, bias=False), normal(rng, *shape)
    operands = as_bfloat16(x), as_bfloat16(layer.weight.data)
    y = reference.conv2d(*operands, None, *geometry[1:])
    dy = normal(rng, *y.shape)
    found = three_products(layer, x, dy)
    for each, expected in zip(found, (y, *reference.conv2d_grad(as_bfloat16(dy), *operands, *geometry[1:])[:2])):
        assert_close(each, expected)
