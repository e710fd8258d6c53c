"""A short proof that an installation computes correctly and learns. .ci/portability runs it on each kind of machine."""

import os

import numpy as np
from helpers import batches, small_cnn, train
from oracle import check_model

import fastops as fo

fo.show_config()
assert fo.get_isa() == os.environ.get("EXPECTED_ISA", fo.get_isa())
fo.seed(0)
data = batches(1)
for dtype in np.float32, np.float64:
    model = small_cnn(dtype).eval()
    check_model(model, data[0][0].astype(dtype), np.random.default_rng(0))
losses = train(model.train(), fo.Adam(model.parameters()), data * 40)
assert losses[-1] < losses[0] / 4, losses
assert np.array_equal(fo.freeze(model)(data[0][0]).argmax(1), model.eval()(data[0][0]).argmax(1))
layer, x = fo.FC(256, 256), np.random.default_rng(0).normal(size=(9, 256))
for precision in "int8", "bfloat16":
    assert np.abs(fo.freeze(layer, precision=precision)(x) - layer(x)).max() < 0.05
print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
