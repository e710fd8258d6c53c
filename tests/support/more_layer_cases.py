"""Layers for sequences, tables and dense prediction, each with its definition."""

import numpy as np
from helpers import randomise

import fastops as fo
from fastops import reference as ref


def recurrent(layer, x, *weights):
    """Of one or two layers, in one or two directions."""
    x, weights, states = x.swapaxes(0, 1) if layer.batch_first else x, iter(weights), []
    for _ in range(layer.num_layers):
        outputs = []
        for way in (1, -1)[: 1 + layer.bidirectional]:
            own, zeros = [next(weights) for _ in range(4)], np.zeros((x.shape[1], layer.hidden_size))
            y, *cell = (
                ref.lstm(x[::way], zeros, zeros, *own) if type(layer) is fo.LSTM else [ref.gru(x[::way], zeros, *own)]
            )
            outputs.append(y[::way])
            states.append([y[-1], *cell])
        x = np.concatenate(outputs, 2)
    return x.swapaxes(0, 1) if layer.batch_first else x, *map(np.stack, zip(*states))


def padded_conv1d(before, after):
    def formula(layer, x, w, b):
        x = np.pad(x, [(0, 0), (0, 0), (before, after)])[:, :, None]
        return ref.conv2d(x, w[:, :, None], b, layer.stride[0], 0, layer.dilation[0], layer.groups)[:, :, 0]

    return formula


def transposed(layer, x, w, b):
    return ref.conv_transpose2d(x, w, b, layer.stride, layer.padding, layer.output_padding, layer.groups)


def grouped(layer, x, w=1.0, b=0.0):
    return ref.group_norm(x, layer.num_groups, w, b)


def resized(layer, x):
    return ref.resize_linear(x, layer.size, layer.align_corners)


IMAGE, SERIES = (3, 6, 7, 9), (3, 6, 23)

# name: (a function that makes the layer, its input's shape, its definition)
LAYERS = {
    "relu6": (fo.ReLU6, IMAGE, lambda _, x: x.clip(0, 6)),
    "hardswish": (fo.Hardswish, IMAGE, lambda _, x: ref.hardswish(x)),
    "hardsigmoid": (fo.Hardsigmoid, IMAGE, lambda _, x: ref.hardsigmoid(x)),
    "group_norm": (lambda: fo.GroupNorm(2, 6), IMAGE, grouped),
    "group_norm_wide": (lambda: fo.GroupNorm(5, 35), (2, 35, 70), grouped),
    "group_norm_rows": (lambda: fo.GroupNorm(3, 21, affine=False), (5, 21), grouped),
    "group_norm_relu": (
        lambda: fo.Sequential(fo.ReLU(), fo.GroupNorm(1, 6), fo.ReLU()), IMAGE,
        lambda _, x, w, b: ref.relu(ref.group_norm(ref.relu(x), 1, w, b)),
    ),
    "rms_norm": (lambda: fo.RMSNorm((7, 9), 0.1), IMAGE, lambda _, x, w: ref.rms_norm(x, w, 0.1)),
    "untracked_batch_norm": (
        lambda: fo.Sequential(fo.Conv2d(6, 5, 1), fo.BatchNorm(5, 0.1, affine=False, track_running_stats=False)), IMAGE,
        lambda _, x, w, b: ref.batch_norm(ref.conv2d(x, w, b), 1, 0, eps=0.1),
    ),
    "causal": (lambda: fo.Conv1d(6, 19, 3, 2, "causal", 4), SERIES, padded_conv1d(8, 0)),
    "causal_depthwise": (lambda: fo.Conv1d(6, 6, 40, padding="causal", groups=6), SERIES, padded_conv1d(39, 0)),
    "same": (lambda: fo.Conv1d(6, 70, 2, padding="same"), (1, 6, 5), padded_conv1d(0, 1)),
    "transposed": (lambda: fo.ConvTranspose2d(6, 19, 2, 2), IMAGE, transposed),
    "transposed_overlapping": (lambda: fo.ConvTranspose2d(6, 34, 3, 2, 1, 1, 2), IMAGE, transposed),
    "nearest": (lambda: fo.Upsample(scale_factor=(2, 3)), IMAGE, lambda _, x: x.repeat(2, 2).repeat(3, 3)),
    "bilinear": (lambda: fo.Upsample((15, 4), mode="bilinear"), (2, 19, 4, 9), resized),
    "linear_far": (lambda: fo.Upsample((300,), mode="linear", align_corners=True), (2, 17, 2), resized),
    "dilated_pool": (lambda: fo.MaxPool1d(2, 1, dilation=3), SERIES, lambda _, x: np.maximum(x[..., :-3], x[..., 3:])),
    "lstm": (lambda: fo.LSTM(6, 19, 2, bidirectional=True), (5, 3, 6), recurrent),
    "lstm_batch_first": (lambda: fo.LSTM(6, 32, batch_first=True), (14, 3, 6), recurrent),
    "gru": (lambda: fo.GRU(6, 21, 2, batch_first=True, bidirectional=True), (3, 4, 6), recurrent),
    "gru_one_step": (lambda: fo.GRU(6, 1), (1, 1, 6), recurrent),
    "embedding": (lambda: fo.Embedding(7, 19), (2, 150), lambda _, ids, table: table[ids.astype(int)]),
}  # fmt: skip


def build(name, dtype, rng):
    make, shape, _ = LAYERS[name]
    layer = make()
    layer.dtype = dtype
    x = rng.integers(0, 7, shape) if name == "embedding" else (3 * rng.normal(size=shape)).astype(dtype)
    return randomise(layer, rng), x
