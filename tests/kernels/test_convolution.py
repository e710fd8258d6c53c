"""Each form of a convolution and its gradients, whichever the planner would have chosen."""

import math

import numpy as np
import pytest
from convolution_cases import random_problem, step_gradients
from helpers import assert_close, channels_last, small_integers, threaded
from oracle import check_model

import fastops as fo
import fastops.functional as F
from fastops import reference
from fastops._plan import conv, conv_dx, conv_patches, winograd
from fastops._plan.target import Target


@pytest.fixture(params=["tiles", "pairs", "across groups", "folded"])
def form(request, monkeypatch):
    """Takes that form wherever it can be taken."""
    forms, wanted = conv.variants, request.param

    def only(*sizes):
        found = forms(*sizes)
        liked = [
            each for each in found if (each.paired, each.depthwise) == (wanted == "pairs", wanted == "across groups")
        ]
        return liked or found[:1]

    monkeypatch.setattr(conv, "variants", only)
    monkeypatch.setattr(conv, "best_variant", conv.best_variant.__wrapped__)
    monkeypatch.setattr(conv_dx, "phase_variant", conv_dx.phase_variant.__wrapped__)
    monkeypatch.setattr(conv_dx, "_folded_cycles", lambda *_: -1 if wanted == "folded" else math.inf)
    monkeypatch.setattr(conv_dx, "_widened_cycles", lambda *_: math.inf)
    monkeypatch.setattr(conv_patches, "suits", lambda *_: False)


def random_layers(rng, count, dtype):
    """With windows that overhang the image, miss it altogether, or leave some of it out."""
    while count:
        groups = rng.choice([1, 1, 2, 7, 35])
        inputs, outputs = groups * rng.choice([1, 1, 2, 3, 4, 18] if groups > 2 else [1, 2, 3, 20, 70], 2)
        kernel, stride, dilation = (tuple(rng.choice(each, 2)) for each in ([1, 2, 3, 7], [1, 1, 2, 5], [1, 1, 2, 9]))
        padding, size = tuple(rng.choice([0, 1, 3, 20], 2)), rng.choice([1, 4, 9, 23], 2)
        if all(size + 2 * np.array(padding) > np.array(dilation) * (np.array(kernel) - 1)):
            count -= 1
            layer = fo.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, dtype=dtype)
            yield layer, (rng.integers(1, 4), inputs, *size)


def assert_exact(layer, shape, rng):
    """With a ReLU before and after, so that both directions have an epilogue."""
    dtype, geometry = layer.dtype, (layer.stride, layer.padding, layer.dilation, layer.groups)
    x, w, bias = (small_integers(rng, each, dtype) for each in (shape, layer.weight.data.shape, layer.out_channels))
    layer.weight.data, layer.bias.data = w, bias
    model, inner = fo.Sequential(fo.ReLU(), layer, fo.ReLU()), np.maximum(x, 0)
    y = np.maximum(reference.conv2d(inner, w, bias, *geometry), 0)
    dy = small_integers(rng, y.shape, dtype)
    dx, dw, _ = reference.conv2d_grad(dy * (y > 0), inner, w, *geometry)
    for actual, expected in (model(channels_last(x)), y), (model.backward(dy), dx * (x > 0)), (layer.weight.grad, dw):
        np.testing.assert_array_equal(actual, expected, err_msg=f"{layer} on {shape}")


def kernels_of(layer, shape):
    layer.backward(layer(np.ones(shape, layer.dtype)))
    return {primitive.kernel for primitive in layer.pipeline_bwd}


def test_any_geometry_in_any_form(isa, dtype, form, rng):
    fo.set_num_threads(3)
    for layer, shape in random_layers(rng, 14, dtype):
        assert_exact(layer, shape, rng)


def test_sums_of_several_chains_in_any_form(isa, form, rng):
    for settings, shape in [
        ((600, 4, 3, 1, 1), (1, 600, 3, 4)),  # a chain is part of a tap
        ((8, 2, (2, 150), 1, (1, 70), 1, 2), (1, 8, 2, 160)),  # or of a row of taps
        ((40, 6, (11, 3), 1, (12, 1)), (1, 40, 9, 5)),  # or some rows
    ]:
        assert_exact(fo.Conv2d(*settings), shape, rng)


def test_unpadded_convolutions_as_products_of_their_patches(isa, dtype, monkeypatch, rng):
    monkeypatch.setattr(Target, "OUTPUTS_PER_PATCH", 1e-9)
    fo.set_num_threads(3)
    for settings, shape in [
        ((19, 70, (5, 9)), (3, 19, 5, 9)),  # the kernel covers the input
        ((4, 9, (2, 300)), (1, 4, 2, 300)),
        ((3, 21, (4, 1)), (2, 3, 4, 6)),
        ((5, 2, (2, 3), (3, 2), 0, (2, 4)), (2, 5, 9, 14)),  # patches overlap, and leave pixels out
        ((7, 18, (1, 2), 2), (2, 7, 3, 3)),
    ]:
        assert_exact(layer := fo.Conv2d(*settings, dtype=dtype), shape, rng)
        assert "conv_filter_grad" not in kernels_of(layer, shape)


def test_shares_of_patches_that_tile_the_input_are_only_moved(isa, dtype, monkeypatch, rng):
    monkeypatch.setattr(conv_dx, "_folded_cycles", lambda *_: -1)
    monkeypatch.setattr(Target, "SHARES_BYTES", 1)
    for settings, shape, moved in [
        ((3, 5, (4, 2), (4, 2)), (5, 3, 8, 6), True),
        ((1, 70, 16, 16), (2, 1, 32, 48), True),  # with more outputs than pixels, the shares are transposed
        ((17, 9, (2, 20), 7), (3, 17, 2, 20), True),
        ((3, 5, 2, 2), (2, 3, 4, 5), False),  # a column is left over
        ((3, 5, 2, 1, 0, 2), (2, 3, 4, 4), False),
        ((3, 5, 2, 4, 1), (2, 3, 4, 4), False),
    ]:
        assert_exact(layer := fo.Conv2d(*settings, dtype=dtype), shape, rng)
        assert ("fold" not in kernels_of(layer, shape)) == moved


@pytest.mark.parametrize("room", [1, 1 << 22])
def test_dx_widened_to_the_outputs(isa, dtype, monkeypatch, rng, room):
    monkeypatch.setattr(conv_dx, "_widened_cycles", lambda *_: -math.inf)
    monkeypatch.setattr(Target, "SHARES_BYTES", room)
    fo.set_num_threads(3)
    for channels, multiplier, *geometry in (1, 70, 5, 1, 2), (7, 2, 3, 2, 1, 1), (23, 8, (2, 7), (5, 1), 3, (9, 2)):
        layer = fo.Conv2d(channels, channels * multiplier, *geometry, groups=channels, dtype=dtype)
        assert_exact(layer, (3, channels, 9, 11), rng)


@threaded
def test_small_depthwise_gradients_are_shared_by_channels(isa, dtype, rng):
    fo.set_num_threads(3)
    for multiplier in 1, 3:
        layer, shape = fo.Conv2d(601, 601 * multiplier, 5, padding=2, groups=601, dtype=dtype), (1, 601, 4, 5)
        assert_exact(layer, shape, rng)
        layer.backward(layer(np.ones(shape, dtype)))
        assert all(each.tasks > 1 for each in layer.pipeline_bwd if each.kernel.endswith("filter_grad"))


def test_depthwise_rows_of_every_length_slide(isa, dtype, rng):
    for width in range(5, 24):
        channels, multiplier, spacing = rng.choice([3, 16, 37]), rng.integers(1, 3), rng.integers(1, 3)
        layer = fo.Conv2d(channels, channels * multiplier, (2, 5), spacing, 2, spacing, channels, dtype=dtype)
        assert_exact(layer, (2, channels, 3, width * spacing), rng)


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_rows_of_three_taps(isa, dtype, rng, stride):
    for width in range(1, 34):
        channels, height, padding = rng.choice([5, 16, 37, 70]), rng.choice([1, 3, 4]), rng.choice([1, 1, 2, 20])
        layer = fo.Conv2d(channels, channels, (height, 3), stride, (3, padding), (2, 1), channels, dtype=dtype)
        assert_exact(layer, (2, channels, 5, width), rng)


@pytest.mark.parametrize("by_taps", [False, True])
def test_the_filters_gradient_by_taps_and_by_parts(isa, dtype, by_taps, monkeypatch, rng):
    monkeypatch.setattr(conv, "_suits_taps", lambda *_: by_taps)
    fo.set_num_threads(3)
    for settings, shape in [
        ((19, 70, 3, 1, 1), (23, 19, 7, 7)),  # blocks of several images
        ((24, 6, (5, 3), 2, (2, 1), 1, 2), (2, 24, 70, 41)),  # of some rows
        ((9, 20, (1, 4), 1, (0, 300), (1, 200)), (1, 9, 1, 1300)),  # of part of a row, which some taps miss
        ((300, 40, 3, 1, 4, 4), (1, 300, 4, 9)),  # tasks that end within a tap
    ]:
        assert_exact(fo.Conv2d(*settings, dtype=dtype), shape, rng)


def test_padding_and_gaps_are_never_multiplied(isa, dtype, form):
    """A weight that meets only padding would turn every output into NaN."""
    for groups in 1, 4:
        layer = fo.Conv2d(4, 4, 3, padding=36, dilation=36, groups=groups, bias=False, dtype=dtype)
        layer.weight.data[...] = np.inf
        layer.weight.data[..., 1, 1] = 1
        x = np.ones((2, 4, 9, 30), dtype)
        np.testing.assert_array_equal([layer(x), layer.backward(x)], [x * 4 / groups] * 2)


@pytest.mark.parametrize(
    ("settings", "shape", "kernels"),
    [
        ((1, 100, (5, 300)), (2, 1, 64, 300), {"fold"}),
        ((3, 96, 16, 16), (2, 3, 64, 64), {"gemm"}),
        ((23, 184, 7, 1, 3, 1, 23), (2, 23, 30, 30), {"depthwise", "reduce"}),
        ((96, 192, 3, 1, 1, 1, 96), (1, 96, 56, 56), {"depthwise", "depthwise_filter_grad"}),
    ],
)
def test_narrow_convolutions_fill_their_lanes(settings, shape, kernels):
    used = kernels_of(fo.Conv2d(*settings), shape)
    assert kernels <= used and "conv" not in used


@pytest.mark.parametrize("side", [2, 4])
def test_winograds_gradients_stay_within_their_documented_error(isa, dtype, rng, monkeypatch, side):
    monkeypatch.setattr(winograd, "best_side", lambda *_: side)
    gates = {
        "relu": (F.relu, reference.relu, lambda x: x > 0),
        "softplus": (fo.softplus, reference.softplus, reference.sigmoid),
    }
    for gate, *sizes in [
        ("relu", 1, 1, 1, 3, 3, (0, 0)),
        ("relu", 9, 16, 16, 28, 28, (1, 1)),
        ("softplus", 2, 19, 70, 9, 6, (4, 0)),
        ("relu", 2, 260, 130, 7, 7, (1, 2)),
    ]:
        (x, w, dy, padding), (activation, definition, slope) = random_problem(rng, dtype, *sizes), gates[gate]
        actual, kernels = step_gradients(x, w, dy, padding, activation)
        assert kernels.count("winograd") == 2 and "winograd_filter_grad" in kernels
        dx, dw, _ = reference.conv2d_grad(dy, definition(x), w, 1, padding)
        for ours, expected in zip(actual, [reference.conv2d(definition(x), w, None, 1, padding), dx * slope(x), dw]):
            assert_close(ours, expected, scale=1)  # docs/serving.md: 1e-5 of the largest value


def test_a_step_takes_winograds_form_unless_told_not_to(isa, rng):
    problem = random_problem(rng, np.float32, 8, 64, 64, 12, 12, (1, 1))
    (_, kernels), (direct, plain) = step_gradients(*problem), step_gradients(*problem, winograd=False)
    assert kernels.count("winograd") == 2 and "winograd_filter_grad" in kernels
    layer = fo.Conv2d(64, 64, 3, padding=1, bias=False)
    layer.weight.data = problem[1]
    for ours, theirs in zip(direct, [layer(problem[0]), layer.backward(problem[2]), layer.weight.grad]):
        np.testing.assert_array_equal(ours, theirs)
    assert not [kernel for kernel in plain if "winograd" in kernel]
    with pytest.raises(TypeError, match="train_step: winograd"):
        fo.train_step(np.sum, fo.SGD(layer.parameters(), 1.0), winograd="no")


@pytest.mark.parametrize("groups", [1, 2, 16])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("shape", [(2, 16, 1, 1), (5, 16, 3, 1), (5, 16, 1, 3), (1, 16, 4, 1)])
def test_the_strides_of_axes_of_one_element_do_not_matter(isa, dtype, rng, shape, kernel, groups):
    conv = fo.Conv2d(16, 16, kernel, padding=kernel // 2, groups=groups, dtype=dtype)
    for model in conv, fo.Sequential(fo.ReLU(), conv, fo.ReLU()):
        for stride in 0, 1, 7:

            def layout(array, stride=stride):
                array = channels_last(array)
                strides = [own if size > 1 else stride * array.itemsize for size, own in zip(shape, array.strides)]
                return np.lib.stride_tricks.as_strided(array, shape, strides)

            check_model(model, rng.normal(size=shape).astype(dtype), rng, layout=layout)
