"""The layers that `oracle` can run, alone and in the combinations that are fused."""

from helpers import Scale, randomise

import fastops as fo

IMAGE = (3, 6, 7, 9)

# name: (a function that makes the layer, its input's shape)
LAYERS = {
    "fc": (lambda: fo.FC(378, 21), IMAGE),
    "fc_last_axis": (lambda: fo.FC(9, 70, False, in_num_col_dims=-1), IMAGE),
    "relu": (fo.ReLU, IMAGE),
    "tanh": (fo.Tanh, IMAGE),
    "sigmoid": (fo.Sigmoid, (5, 7)),
    "gelu": (fo.GELU, IMAGE),
    "elu": (lambda: fo.ELU(0.7), IMAGE),
    "softplus": (lambda: fo.Softplus(1.5, 2), IMAGE),
    **{f"softmax{axis}": (lambda axis=axis: fo.Softmax(axis), IMAGE) for axis in (0, 1, -1)},
    "softmax_wide": (fo.Softmax, (3, 101)),
    "flatten": (fo.Flatten, IMAGE),
    "identity": (fo.Identity, IMAGE),
    "layer_norm": (lambda: fo.LayerNorm(37), (2, 5, 37)),
    "layer_norm_2d": (lambda: fo.LayerNorm((7, 9)), IMAGE),
    "batch_norm": (lambda: fo.BatchNorm(6), IMAGE),
    "batch_norm_rows": (lambda: fo.BatchNorm(35), (70, 35)),
    "batch_norm_eval": (lambda: fo.BatchNorm(6).eval(), IMAGE),
    "lrn": (lambda: fo.LRN(5, 0.3), (2, 21, 3, 2)),
    "lrn_even": (lambda: fo.LRN(4, 0.3, 0.6, 2), IMAGE),
    "lrn_wide": (lambda: fo.LRN(21, 0.3), (4, 6)),
    "max_pool": (lambda: fo.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGE),
    "avg_pool": (lambda: fo.AvgPool2d((3, 2), 2, 1, ceil_mode=True), IMAGE),
    "global_pool": (fo.GlobalAvgPool2d, IMAGE),
    "conv": (lambda: fo.Conv2d(6, 20, 3, 2, 1), IMAGE),
    "depthwise": (lambda: fo.Conv2d(6, 6, 3, 1, 1, groups=6), IMAGE),
    "add": (lambda: fo.Add(fo.Tanh(), fo.Identity(), fo.Conv2d(6, 6, 1)), IMAGE),
    "concat": (lambda: fo.Concat(fo.Tanh(), fo.Identity(), fo.Conv2d(6, 3, 1)), IMAGE),
    "mlp": (
        lambda: fo.Sequential(fo.FC(9, 64), fo.Softplus(), fo.FC(64, 32), fo.ReLU(), fo.FC(32, 3), fo.Softplus()),
        (20, 9),
    ),
    "residual": (
        lambda: fo.Sequential(
            fo.Conv2d(6, 16, 1),
            fo.ReLU(),
            fo.Add(fo.Sequential(fo.Conv2d(16, 16, 3, 1, 1), fo.BatchNorm(16)), fo.Identity()),
            fo.ReLU(),
            fo.AvgPool2d(2),
        ),
        IMAGE,
    ),
    "norm_relu_pool": (lambda: fo.Sequential(fo.BatchNorm(6), fo.ReLU(), fo.MaxPool2d(2)), IMAGE),
    "custom_inside": (
        lambda: fo.Sequential(fo.Tanh(), fo.Add(Scale(6), fo.Conv2d(6, 6, 1), fo.Identity()), fo.GELU(), Scale(6)),
        IMAGE,
    ),
}


def build(name, dtype, rng):
    make, shape = LAYERS[name]
    layer = make()
    layer.dtype = dtype
    return randomise(layer, rng), rng.normal(size=shape).astype(dtype)
