"""The fused operators that ONNX Runtime's optimiser writes. Each is taken apart, and our own passes fuse it again."""

from typing import Any

import numpy as np

import fastops.functional as F
from fastops.files.onnx import arithmetic, norms, windows
from fastops.files.onnx.table import MICROSOFT, Array, apply, lifted, operator

# With the number of settings that each takes.
ACTIVATIONS = {
    "": 0, "Clip": 2, "Elu": 1, "HardSigmoid": 2, "HardSwish": 0, "LeakyRelu": 1, "Relu": 0, "Selu": 2, "Sigmoid": 0,
    "Softplus": 0, "Softsign": 0, "Tanh": 0, "ThresholdedRelu": 1,
}  # fmt: skip
FUSING = {"activation": ACTIVATIONS}


def plus(x: Array, *terms: Array) -> Array:
    """Any of the terms may be absent."""
    return sum((term for term in terms if term is not None), lifted(x))


def _activated(y: Array, name: str, settings: Any) -> Array:
    return apply(name, y, *settings[: ACTIVATIONS[name]]) if name else y


operator(MICROSOFT + "Gelu", folds=False)(lambda x: F.gelu(lifted(x)))
operator(MICROSOFT + "BiasGelu", folds=False, weights=[1])(lambda x, bias: F.gelu(plus(x, bias)))
operator(MICROSOFT + "FastGelu", folds=False, weights=[1])(lambda x, bias=None: F.gelu(plus(x, bias), "tanh"))
operator(MICROSOFT + "QuickGelu")(lambda x, alpha=1.702: apply("Swish", x, alpha))
operator(MICROSOFT + "BiasAdd", weights=[1])(lambda x, bias, skip: x + bias + skip)


@operator(MICROSOFT + "GemmFastGelu", folds=False, weights=[1, 2])
def product_and_gelu(x: Array, w: Array, bias: Array = None) -> Array:
    return F.gelu(plus(x @ w, bias), "tanh")


@operator(MICROSOFT + "BiasSplitGelu", folds=False, weights=[1])
def gated_gelu(x: Array, bias: Array) -> Array:
    value, gate = np.split(plus(x, bias), 2, -1)
    return value * F.gelu(gate)


@operator(MICROSOFT + "FusedMatMul", MICROSOFT + "TransposeMatMul", weights=[1])
def product(
    a: Array,
    b: Array,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, is_transposed: int, rows_come_first: int) -> Array:
        x = np.moveaxis(x, 0, -2) if rows_come_first else x
        return x.swapaxes(-1, -2) if is_transposed and x.ndim > 1 else x

    y = arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


@operator(MICROSOFT + "FusedGemm", folds=False, weights=[1, 2], choices=FUSING)
def gemm(
    a: Array, b: Array, c: Array = None, *, activation: str = "", activation_alpha: float | None = None,
    activation_beta: float | None = None, activation_gamma: float | None = None, alpha: float = 1, beta: float = 1,
    transA: int = 0, transB: int = 0,
) -> Array:  # fmt: skip
    given = dict(alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)
    y = arithmetic.gemm(lifted(a), b, c, alpha, beta, transA, transB)
    return apply(activation, y, **{name: x for name, x in given.items() if x is not None}) if activation else y


@operator(MICROSOFT + "FusedConv", folds=False, weights=[1, 2], choices=FUSING | windows.AUTO_PAD)
def convolve(
    x: Array, w: Array, bias: Array = None, residual: Array = None, *, activation: str = "",
    activation_params: Any = (), auto_pad: str = "NOTSET", dilations: Any = (), group: int = 1, kernel_shape: Any = (),
    pads: Any = (), strides: Any = (),
) -> Array:  # fmt: skip
    window = dict(auto_pad=auto_pad, dilations=dilations, kernel_shape=kernel_shape, pads=pads, strides=strides)
    return _activated(
        plus(windows.convolve(x, w, bias, group=group, **window), residual), activation, activation_params
    )


def _norm_results(y: Array, total: Array, epsilon: float, outputs: int, centred: bool) -> list[Array]:
    """With the mean, the inverse deviation and the sum, as far as they are listed."""
    if outputs == 1:
        return [y]
    mean = total.mean(-1, keepdims=True) * centred
    return [y, mean, (np.square(total - mean).mean(-1, keepdims=True) + epsilon) ** -0.5, total]


@operator(MICROSOFT + "SkipLayerNormalization", folds=False, weights=[2, 3, 4], outputs=4)
def skip_layer_norm(
    x: Array, skip: Array, gamma: Array, beta: Array = None, bias: Array = None, *, epsilon: float = 1e-12, outputs: int
) -> list[Array]:
    total = plus(x, bias, skip)
    return _norm_results(
        norms.layer_norm(total, gamma, beta, epsilon=epsilon, outputs=1)[0], total, epsilon, outputs, True
    )


@operator(MICROSOFT + "SkipSimplifiedLayerNormalization", folds=False, weights=[2, 3], outputs=4)
def skip_rms_norm(
    x: Array, skip: Array, gamma: Array, bias: Array = None, *, epsilon: float = 1e-12, outputs: int
) -> list[Array]:
    total = plus(x, bias, skip)
    return _norm_results(norms.rms_norm(total, gamma, epsilon=epsilon), total, epsilon, outputs, False)


operator("SimplifiedLayerNormalization", folds=False, weights=[1], choices=norms.STASHED)(norms.rms_norm)
