import itertools

import numpy as np
import pytest
from helpers import LAYOUTS, assert_close, channels_last

import fastops as fo
from fastops import reference as ref


def check(rng, dtype, n, cx, cy, h, w, first, second):
    x, y, dout = (rng.normal(size=s).astype(dtype) for s in [(n, cx, h, w), (n, cy, h, w), (n, cx, cy)])
    assert_close(fo.fsp(first(x), second(y)), ref.fsp(x, y), scale=0.1)
    for actual, expected in zip(fo.fsp_grad(second(dout), first(x), second(y)), ref.fsp_grad(dout, x, y)):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1, 1),
        (3, 16, 32, 8, 8),
        (2, 70, 9, 5, 3),
        (2, 1, 5, 70, 71),
        (9, 33, 66, 1, 7),
        (0, 2, 3, 4, 4),
        (2, 0, 3, 2, 2),
    ],
)
def test_shapes(isa, dtype, rng, shape):
    for layouts in itertools.product([np.copy, channels_last], repeat=2):
        check(rng, dtype, *shape, *layouts)


def test_any_strides(isa, dtype, rng):
    for layouts in itertools.product(LAYOUTS.values(), repeat=2):
        check(rng, dtype, 2, 5, 18, 3, 7, *layouts)


def test_layer(rng):
    layer, x, y, dout = (
        fo.FSP(),
        rng.normal(size=(2, 3, 4, 5)),
        rng.normal(size=(2, 6, 4, 5)),
        rng.normal(size=(2, 3, 6)),
    )
    assert_close(layer(x, y), ref.fsp(x, y))
    assert layer.size_info() == "FSP: bs: 2, ic: 3, ih: 4, iw: 5, oc: 3, oh: 6, ow: 1"
    dx, dy = layer.backward(dout, need_dx=False)
    assert dx is None and len(layer.pipeline_bwd) == 1
    assert_close(dy, ref.fsp_grad(dout, x, y)[1])
    assert fo.fsp_grad(dout, x, y, need_dy=False)[1] is None
    with pytest.raises(TypeError, match="takes 2 inputs"):
        fo.Sequential(fo.FSP())(x)
