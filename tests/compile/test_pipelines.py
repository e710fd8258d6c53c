"""The kernels that three typical models run, and what is fused into each. A lost fusion changes no number, only these.

Each line is a layer's key and its kernels, in running order. The models are so small that no sum is split.
"""

import math
import re
from itertools import groupby

import numpy as np
import pytest

import fastops as fo
from fastops._plan import conv_dx, winograd


def unit(inputs, outputs, kernel=3, stride=1):
    return fo.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), fo.BatchNorm(outputs)


def mlp():
    return fo.Sequential(fo.FC(24, 32), fo.Softplus(), fo.FC(32, 32), fo.ReLU(), fo.FC(32, 10)), (8, 24)


def resnet_block(outputs=8, stride=1):
    body = fo.Sequential(*unit(8, outputs, 3, stride), fo.ReLU(), *unit(outputs, outputs))
    skip = fo.Identity() if stride == 1 else fo.Sequential(*unit(8, outputs, 1, stride))
    block = {"sum": fo.Add({"body": body, "skip": skip}), "relu": fo.ReLU()}
    stem = fo.Sequential(*unit(1, 8), fo.ReLU())
    return fo.Sequential({"stem": stem, **block, "pool": fo.GlobalAvgPool2d()}), (2, 1, 4, 4)


def halving_resnet_block():
    return resnet_block(16, 2)


def two_convolutions():
    first, second = (*unit(1, 8), fo.ReLU(), fo.MaxPool2d(2)), (*unit(8, 16), fo.ReLU(), fo.MaxPool2d(2))
    return fo.Sequential(*first, *second, fo.Flatten(), fo.FC(64, 32), fo.ReLU(), fo.FC(32, 10)), (2, 1, 8, 8)


def outline(pipeline):
    """Without what follows the instruction set: sizes, tasks, and which of a product's two forms is taken."""

    def step(primitive):
        return primitive.kernel.replace("gemm_dot", "gemm") + "".join(re.findall(r"\+\w+", primitive.detail))

    return [f"{key}: {' '.join(map(step, run))}" for key, run in groupby(pipeline, lambda p: p.layers[0])]


def frozen_outline(predict, x):
    predict(x)  # packs the weights
    with fo.profile() as report:
        predict(x)
    return outline(timing.primitive for timing in report.timings)


FORWARD = {
    mlp: [
        "0: gemm+bias+softplus",
        "2: gemm+bias+relu",
        "4: gemm+bias",
    ],
    resnet_block: [
        "stem.0: pack_filter conv",
        "stem.1: batch_norm_sums batch_norm_moments batch_norm+bias+relu",
        "sum.body.0: pack_filter conv",
        "sum.body.1: batch_norm_sums batch_norm_moments batch_norm+bias+relu",
        "sum.body.3: pack_filter conv",
        "sum.body.4: batch_norm_sums batch_norm_moments batch_norm+bias+addend+relu",
        "pool: reduce map",
    ],
    halving_resnet_block: [
        "stem.0: pack_filter conv",
        "stem.1: batch_norm_sums batch_norm_moments batch_norm+bias+relu",
        "sum.body.0: pack_filter conv",
        "sum.body.1: batch_norm_sums batch_norm_moments batch_norm+bias+relu",
        "sum.body.3: pack_filter conv",
        "sum.skip.0: pack_filter conv",
        "sum.skip.1: batch_norm_sums batch_norm_moments batch_norm+bias",
        "sum.body.4: batch_norm_sums batch_norm_moments batch_norm+bias+addend+relu",
        "pool: reduce map",
    ],
    two_convolutions: [
        "0: pack_filter conv",
        "1: batch_norm_sums batch_norm_moments batch_norm+bias+relu",
        "3: max_pool",
        "4: pack_filter conv",
        "5: batch_norm_sums batch_norm_moments batch_norm+bias+relu",
        "7: max_pool",
        "8: copy",
        "9: gemm+bias+relu",
        "11: gemm+bias",
    ],
}
BACKWARD = {
    mlp: [
        "4: gemm sum_rows gemm+gate+relu",
        "2: gemm sum_rows gemm+gate+softplus",
        "0: gemm sum_rows",
    ],
    resnet_block: [
        "pool: map",
        "relu: map",
        "sum.body.4: batch_norm_grad_sums sum_rows copy copy batch_norm_grad",
        "sum.body.3: conv_filter_grad copy pack_filter conv+gate+relu",
        "sum.body.1: batch_norm_grad_sums sum_rows copy copy batch_norm_grad",
        "sum.body.0: conv_filter_grad copy pack_filter conv+addend+gate+relu",
        "stem.1: batch_norm_grad_sums sum_rows copy copy batch_norm_grad",
        "stem.0: conv_filter_grad copy",
    ],
    halving_resnet_block: [
        "pool: map",
        "relu: map",
        "sum.skip.1: batch_norm_grad_sums sum_rows copy copy batch_norm_grad",
        "sum.skip.0: conv_filter_grad copy combine pack_filter conv",
        "sum.body.4: batch_norm_grad_sums sum_rows copy copy batch_norm_grad",
        "sum.body.3: conv_filter_grad copy pack_filter conv+gate+relu",
        "sum.body.1: batch_norm_grad_sums sum_rows copy copy batch_norm_grad",
        "sum.body.0: conv_filter_grad copy pack_filter" + " conv+addend+gate+relu" * 4,  # the stride's phases
        "stem.1: batch_norm_grad_sums sum_rows copy copy batch_norm_grad",
        "stem.0: conv_filter_grad copy",
    ],
    two_convolutions: [
        "11: gemm sum_rows gemm+gate+relu",
        "9: gemm sum_rows gemm",
        "7: copy pool_grad+gate+relu",
        "5: batch_norm_grad_sums sum_rows copy copy batch_norm_grad",
        "4: conv_filter_grad copy pack_filter conv",
        "3: pool_grad+gate+relu",
        "1: batch_norm_grad_sums sum_rows copy copy batch_norm_grad",
        "0: conv_filter_grad copy",
    ],
}
FROZEN = {
    mlp: [
        "0: gemm+bias+softplus",
        "2: gemm+bias+relu",
        "4: gemm+bias",
    ],
    resnet_block: [
        "stem.0: conv+bias+relu",
        "sum.body.0: conv+bias+relu",
        "sum.body.3: conv+bias+addend+relu",
        "pool: reduce map",
    ],
    halving_resnet_block: [
        "stem.0: conv+bias+relu",
        "sum.body.0: conv+bias+relu",
        "sum.skip.0: conv+bias",
        "sum.body.3: conv+bias+addend+relu",
        "pool: reduce map",
    ],
    two_convolutions: [
        "0: conv+bias+relu",
        "3: max_pool",
        "4: conv+bias+relu",
        "7: max_pool",
        "8: copy",
        "9: gemm+bias+relu",
        "11: gemm+bias",
    ],
}

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.parametrize("make", FORWARD)]


@pytest.fixture
def model_and_input(make, dtype, monkeypatch):
    monkeypatch.setattr(conv_dx, "_folded_cycles", lambda *_: math.inf)  # that choice follows the instruction set
    model, shape = make()
    model.dtype = dtype
    return model, np.ones(shape, dtype)


def test_training(make, model_and_input):
    model, x = model_and_input
    model.backward(model(x), need_dx=False)
    assert outline(model.pipeline_fwd) == FORWARD[make]
    assert outline(model.pipeline_bwd) == BACKWARD[make]


def test_frozen(make, model_and_input):
    model, x = model_and_input
    assert frozen_outline(fo.freeze(model, winograd=False), x) == FROZEN[make]


def test_winograd_keeps_the_same_fusions(make, model_and_input, monkeypatch):
    monkeypatch.setattr(
        winograd, "best_side", lambda table, x, y, g, prepared: 2 * (g.taps == (3, 3) and g.stride == (1, 1))
    )
    model, x = model_and_input
    lines = frozen_outline(fo.freeze(model), x)
    assert [line.replace("winograd", "conv") for line in lines] == FROZEN[make]
    assert (lines == FROZEN[make]) == (make is mlp)
