"""Runs a whole model through fastops.reference, one layer at a time."""

import numpy as np
from helpers import Scale, assert_close

import fastops as fo
from fastops import reference as ref


class Oracle:
    """`y` and `maps` are the outputs; `backward` fills `grads` with each reached parameter's gradient."""

    def __init__(self, model, x):
        self.maps, self.grads, self._taps = {}, {}, {}
        self.scales = {}  # a gradient's size if its terms did not cancel, as they do before batch norm
        self.y, self._backward = self._run(model, "", np.asarray(x, np.float64))

    def backward(self, dy, taps=None):
        self._taps = taps or {}
        return self._backward(dy)

    def _run(self, layer, path, x):
        container = isinstance(layer, (fo.Sequential, fo.Add, fo.Concat))
        y, inner = self._container(layer, path, x) if container else _leaf(layer, x)
        self.maps[path] = y

        def backward(dy):
            dy = _add([dy, self._taps.get(path)])
            if container:
                return inner(dy)
            if dy is None:
                return None
            dx, *grads = inner(dy)
            self.grads.update(zip(layer.parameters(), grads))
            self.scales.update((p, np.sqrt((dy**2).sum() / len(p.data))) for p in layer.parameters())
            return dx

        return y, backward

    def _container(self, layer, path, x):
        outputs, backwards, chained = [], [], isinstance(layer, fo.Sequential)
        for key, child in layer.named_children():
            y, backward = self._run(child, f"{path}.{key}".lstrip("."), outputs[-1] if chained and outputs else x)
            outputs.append(y)
            backwards.append(backward)

        def through(dy):
            for backward in reversed(backwards):
                dy = backward(dy)
            return dy

        def apart(dy):
            parts = [dy] * len(outputs)
            if isinstance(layer, fo.Concat) and dy is not None:
                parts = np.split(dy, np.cumsum([y.shape[1] for y in outputs])[:-1], 1)
            return _add([backward(part) for backward, part in zip(backwards, parts)])

        if chained:
            return outputs[-1] if outputs else x, through
        return sum(outputs) if isinstance(layer, fo.Add) else np.concatenate(outputs, 1), apart


def _add(terms):
    terms = [np.asarray(term, np.float64) for term in terms if term is not None]
    return sum(terms) if terms else None


def _leaf(layer, x):
    """The output, and a function from dy to (dx, *parameter gradients)."""
    w, b = [*(p.data.astype(np.float64) for p in layer.parameters()), None, None][:2]
    kind = type(layer)
    simple = {
        fo.ReLU: ("relu",), fo.Tanh: ("tanh",), fo.Sigmoid: ("sigmoid",), fo.GELU: ("gelu",), fo.ELU: ("elu", "alpha"),
        fo.Softplus: ("softplus", "beta", "threshold"), fo.Softmax: ("softmax", "axis"),
        fo.LRN: ("lrn", "size", "alpha", "beta", "k"),
    }  # fmt: skip
    if kind in simple:
        name, options = simple[kind][0], [getattr(layer, option) for option in simple[kind][1:]]
        return getattr(ref, name)(x, *options), lambda dy: [getattr(ref, f"{name}_grad")(dy, x, *options)]
    if kind is fo.FC:
        k = layer.in_num_col_dims
        return ref.fc(x, w, b, in_num_col_dims=k), lambda dy: ref.fc_grad(dy, x, w, in_num_col_dims=k)
    if kind is fo.Conv2d:
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        return ref.conv2d(x, w, b, *geometry), lambda dy: ref.conv2d_grad(dy, x, w, *geometry)
    if kind is fo.BatchNorm:
        stats = None if layer.training else (layer.running_mean.copy(), layer.running_var.copy())
        return ref.batch_norm(x, w, b, stats, layer.eps), lambda dy: ref.batch_norm_grad(dy, x, w, stats, layer.eps)
    if kind is fo.LayerNorm:
        return ref.layer_norm(x, w, b, layer.eps), lambda dy: ref.layer_norm_grad(dy, x, w, layer.eps)
    if kind in (fo.MaxPool2d, fo.AvgPool2d):
        windows = ref.sliding_windows(x.shape, layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode)
        if kind is fo.MaxPool2d:
            return ref.max_pool2d(x, windows), lambda dy: [ref.max_pool2d_grad(dy, x, windows)]
        pad = layer.count_include_pad
        return ref.avg_pool2d(x, windows, pad), lambda dy: [ref.avg_pool2d_grad(dy, x, windows, pad)]
    if kind is fo.GlobalAvgPool2d:
        return x.mean((2, 3)), lambda dy: [dy[..., None, None] * np.ones_like(x) / (x.shape[2] * x.shape[3])]
    if kind is fo.Flatten:
        return x.reshape(len(x), np.prod(x.shape[1:], dtype=int)), lambda dy: [dy.reshape(x.shape)]
    if kind is Scale:
        factor = w.reshape(-1, *[1] * (x.ndim - 2))
        return x * factor, lambda dy: [dy * factor, (dy * x).sum((0, *range(2, x.ndim)))]
    assert kind is fo.Identity or (kind is fo.Dropout and not layer.training)
    return x, lambda dy: [dy]


def check_model(model, x, rng, slack=1.0, layout=np.asarray):
    """Forward and backward agree with the reference."""
    expected = Oracle(model, x)
    y = model(layout(x))
    assert y.dtype == x.dtype
    assert_close(y, expected.y, slack=slack)
    dy = rng.normal(size=y.shape).astype(y.dtype)
    assert_close(model.backward(layout(dy)), expected.backward(dy), slack=slack, scale=0.1)
    for parameter in model.parameters():
        assert_close(parameter.grad, expected.grads[parameter], slack=slack, scale=expected.scales[parameter])
