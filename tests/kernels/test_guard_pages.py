"""Every kernel, with each of its operands and its scratch against an inaccessible page."""

from functools import partial

import attention_cases
import formulas
import further_formulas
import guard_pages
import more_layer_cases
import narrow_cases
import numpy as np
import pytest
import sparse_cases
from convolution_cases import random_problem, step_gradients
from helpers import Formula, batches, leaves, small_cnn, threaded, train
from layer_cases import LAYERS, build
from loss_cases import cases

import fastops as fo
import fastops.functional as F
from fastops._core import native
from fastops._plan import conv_dx, registry, winograd
from fastops._plan.target import Target


@pytest.fixture(params=[True, False], ids=["end", "start"])
def kernels_run(request, monkeypatch):
    guard_pages.forget_plans()
    yield guard_pages.install(monkeypatch, request.param)
    guard_pages.forget_plans()


def finite(*arrays):
    assert all(np.isfinite(array).all() for array in arrays)  # a NaN would have come from unwritten memory


@pytest.mark.parametrize("threads", [1, 3])
def test_every_kernel_stays_within_its_operands(isa, dtype, rng, kernels_run, monkeypatch, threads):
    fo.set_num_threads(threads)
    for name in LAYERS:
        layer, x = build(name, dtype, rng)
        finite(layer.backward(layer(x)), *(p.grad for p in layer.parameters()), fo.freeze(layer)(x))
    for name in more_layer_cases.LAYERS:
        layer, x = more_layer_cases.build(name, dtype, rng)
        layer.backward(y := layer(x))
        finite(*leaves(y), *(p.grad for p in layer.parameters()), *leaves(fo.freeze(layer)(x)))
    table = fo.Embedding(9, 19, 2, sparse=True, dtype=dtype)
    for optimizer in fo.Adam(table.parameters()), fo.SGD(table.parameters(), 0.1, 0.9):
        for ids in np.arange(9), np.arange(300) % 9:
            finite(fo.train_step(lambda ids: np.sin(table(ids)).sum(), optimizer)(ids), table.weight.data)
    shapes = [*rng.integers(1, 70, (25, 3)), (1, 1, 1), (3, 700, 901), (130, 600, 301), (5001, 3, 5), (200, 301, 3)]
    for m, k, n in shapes:
        x, w, dy = (rng.normal(size=shape).astype(dtype) for shape in [(m, k), (n, k), (m, n)])
        finite(fo.fc(x, w, dy[0], activation="relu"), fo.fc(x, w.T.copy(), weight_format="io"))
        for need in range(3):
            finite(fo.fc_grad(dy, x, w, need_dx=need == 0, need_dw=need == 1, need_db=need == 2)[need])
    for channels, outputs, *geometry in [
        (3, 5, 3, 2, 1),
        (17, 33, 2),
        (19, 19, 3, 1, 0, 1, 19),
        (6, 4, 3, 3, 2, 2, 2),
        (256, 130, 3, 1, 1),
        (19, 57, 3, 1, 2, 2, 19),
        (1, 40, (5, 7), 2, (9, 1)),
    ]:
        layer = fo.Conv2d(channels, outputs, *geometry, dtype=dtype)
        finite(layer.backward(layer(np.ones((3, 11, 7, channels), dtype).transpose(0, 3, 1, 2))), layer.weight.grad)
    for stride, width in (1, 9), (2, 16):  # the last tile of a row ends with the image
        layer = fo.Conv2d(19, 19, 3, stride, 1, groups=19, dtype=dtype)
        finite(fo.freeze(fo.Concat(fo.Conv2d(19, 3, 1, stride, dtype=dtype), layer))(np.ones((2, 19, 4, width))))
    with monkeypatch.context() as forced:  # with few lanes, the cost model would not fold these
        forced.setattr(conv_dx, "_folded_cycles", lambda *_: -1)
        for layer in fo.Conv2d(3, 5, (5, 7), 2, (9, 1), dtype=dtype), fo.Conv2d(38, 80, 7, groups=2, dtype=dtype):
            finite(layer.backward(layer(np.ones((3, layer.weight.shape[1] * layer.groups, 11, 7), dtype))))
    finite(*Formula(lambda x: (x.sum(1), x.max(1)), dtype)(np.ones((19, 3), dtype)))
    for side in 2, 4:
        monkeypatch.setattr(winograd, "best_side", lambda *_, side=side: side)
        for channels, outputs in (5, 19), (32, 70):
            finite(fo.freeze(fo.Conv2d(channels, outputs, 3, padding=1, dtype=dtype))(np.ones((2, channels, 13, 7))))
            finite(*step_gradients(*random_problem(rng, dtype, 5, channels, outputs, 13, 7, (1, 2)))[0])
        branches = fo.Conv2d(6, 10, 3, padding=1, groups=2), fo.Conv2d(6, 21, 3, padding=1, groups=3)
        finite(fo.freeze(fo.Concat(*branches, dtype=dtype))(np.ones((2, 6, 5, 7))))
    monkeypatch.setattr(winograd, "best_side", lambda *_: 0)
    for name, x, other, options in *cases(rng, dtype, 7, 19), *cases(rng, dtype, 21, 5):
        finite(*getattr(fo, name)(x, other, **options))
    for name in formulas.STEPS:
        shapes = [*enumerate([(3, 19), (67, 1, 5), (1030,)])]
        for seed, shape in (
            [shapes[threads - 1]] if name in further_formulas.STEPS else shapes
        ):  # planning takes the time
            model = Formula(lambda *inputs, step=(name, seed): formulas.run([step], F, inputs)[0], dtype)
            finite(y := model(rng.normal(size=shape), rng.normal(size=shape[-1])), *model.backward(y))
    for name in attention_cases.CASES:
        model, arrays = attention_cases.build(name, dtype, rng)
        finite(y := model(*arrays), *model.backward(y), fo.freeze(model)(*arrays))
    layer, x = fo.MultiheadAttention(6, 2, 0.5, dtype=dtype), np.ones((101, 2, 6))
    finite(*(y := layer(x, x, x)), *layer.backward(y))
    x, offsets = np.ones((30, 75), dtype), np.array([0, 0, 7, 30, 30])
    finite(F.sequence_pool(x, offsets), F.sequence_positions(x, offsets))
    model = Formula(lambda x, y: norm(x + y), norm=(norm := fo.LayerNorm(75, dtype=dtype)))
    finite(*model.backward(model(x, x)))
    x, labels = np.ones((300, 3), dtype), np.ones(300)
    finite(F.randn_like(x), F.cross_entropy(x, labels, reduction="none"), F.kd_loss(x, x, reduction="none"))
    model = Formula(lambda x, ids: (x[ids], x.max(0), x.T.min()), dtype)
    finite(model.backward(model(np.tile(x, (99, 1)), np.arange(-300, 300)))[0])
    model = Formula(
        lambda x: F.ctc_loss(F.log_softmax(x), np.arange(38).reshape(2, 19) % 4 + 1, [41, 9], [19, 0]), dtype
    )
    finite(model.backward(model(rng.normal(size=(41, 2, 5)))))
    model = Formula(lambda x: F.grad(F.max_pool2d(x, 2) ** 2, x), dtype)
    finite(model.backward(model(rng.normal(size=(2, 19, 5, 4)))))
    x, ids = rng.normal(size=40_001).astype(dtype), rng.integers(0, 37, 40_001)
    finite(*fo.jit(lambda x, ids: (x > 0, x[x > 0], np.argpartition(x, 99), np.bincount(ids, x), np.sort(ids)))(x, ids))
    model = small_cnn(dtype, width=5)
    for optimizer in (kind(model.parameters(), 0.01) for kind in (fo.Adam, fo.RMSprop, partial(fo.SGD, momentum=0.9))):
        finite(train(model, optimizer, batches(1)), fo.clip_grad_norm(model.parameters(), 1e-3))
    finite(
        fo.Sequential(fo.ReLU(), fo.Tanh(dtype=dtype))(np.ones(37, np.float64 if dtype == np.float32 else np.float32))
    )
    monkeypatch.setattr(Target, "HANDOVER", 1)  # so that threads divide the hidden units
    for layer in fo.LSTM(3, 131, dtype=dtype), fo.GRU(3, 75, dtype=dtype):
        model = Formula(lambda x, layer=layer: layer(x)[0], dtype, layer=layer)
        finite(model.backward(model(np.ones((9, 2, 3), dtype))))
    not_run = set(registry.table(native.current_isa(), dtype.itemsize).kernel_names()) - kernels_run
    assert not_run == ({"fma_peak"} if fo.get_num_threads() > 1 else {"fma_peak", "sort_by_block"})


@pytest.mark.parametrize("density", [0.3, 0.9])  # the second nearly fills the room for the lists
def test_skipping_zeros_stays_within_its_operands(isa, dtype, rng, kernels_run, monkeypatch, density):
    sparse_cases.choose(monkeypatch, True)
    with fo.profile() as report:
        for case in sparse_cases.PRODUCTS:
            finite(*sparse_cases.products(**sparse_cases.product_arrays(rng, dtype, density, *case)))
        for case in sparse_cases.CONVOLUTIONS:
            finite(*sparse_cases.convolutions(**sparse_cases.convolution_arrays(rng, dtype, density, *case)))
    assert {timing.primitive.kernel for timing in report.timings if timing.skipped} == {
        "gemm",
        "conv",
        "conv_filter_grad",
    }


@threaded  # sample_ranges runs only where there are more threads than images
def test_every_narrow_kernel_stays_within_its_operands(form, any_size, rng, kernels_run, monkeypatch):
    fo.set_num_threads(3)
    for width in (16, 21, 99) * (form.precision == "int8"):
        narrow_cases.check_table(monkeypatch, rng, width)
    for m, k, n in *rng.integers(1, 70, (8, 3)), (1, 1, 1), (50, 1031, 81):
        narrow_cases.check_fc(form, rng, m, k, n)
        if form.precision == "bfloat16":
            narrow_cases.check_fc_training(rng, m, k, n)
    for case in narrow_cases.CONVOLUTIONS:
        narrow_cases.check_convolution(form, rng, *case)
        if form.precision == "bfloat16":
            narrow_cases.check_convolution_training(rng, *case)
    assert set(registry.narrow_table(native.current_isa(), form).kernel_names()) <= kernels_run


@pytest.mark.parametrize("side", [2, 4])
def test_winograds_form_in_int16_stays_within_its_operands(int16_form, any_size, rng, kernels_run, monkeypatch, side):
    for images, channels, height, width, outputs in narrow_cases.WINOGRAD:
        layer, x = fo.Conv2d(channels, outputs, 3, 1, 1, bias=False), rng.normal(size=(images, channels, height, width))
        narrow_cases.check_int16(monkeypatch, side, layer, x)
    assert set(registry.narrow_table(native.current_isa(), int16_form).kernel_names()) <= kernels_run


def test_balancing_channels_stays_within_its_operands(form, any_size, rng, kernels_run):
    for layer, shape in (fo.FC(21, 20), (3, 21)), (fo.Conv2d(75, 20, 1), (1, 75, 30, 31)):
        layer.weight.data[:, 2] *= 100
        finite(fo.freeze(layer, precision=form.precision)(rng.normal(size=shape)))
