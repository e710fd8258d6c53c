"""A plan for many sizes runs the primitives, and gives the bits, of a plan for the one size."""

import formulas
import guard_pages
import layer_cases
import more_layer_cases
import numpy as np
import pytest
from changing import check_series
from helpers import LAYOUTS, Formula, on_linux, randomise
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import EXAMPLES, choose_runtime, dtypes, layouts, seeded

import fastops as fo
import fastops.functional as F
from fastops._plan import conv_dx, winograd

pytestmark = pytest.mark.filterwarnings("ignore::fastops.PerformanceWarning")
briefly = settings(seeded, max_examples=EXAMPLES // 5)
# Among them both sides of the sizes at which tiles, blocks and forms change.
sizes = st.sampled_from([0, 1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65, 96, 97, 128, 129])
sides = st.integers(1, 33)


def series_of(*axes):
    return st.lists(st.tuples(*axes), min_size=5, max_size=7)


def resized(shape, free, rng, count=5):
    return [
        [rng.integers(0, 2 * size + 3) if axis in free else size for axis, size in enumerate(shape)]
        for _ in range(count)
    ]


@pytest.mark.parametrize("name", [*layer_cases.LAYERS, *more_layer_cases.LAYERS])
def test_every_layer(name, rng):
    layer, x = (layer_cases if name in layer_cases.LAYERS else more_layer_cases).build(name, np.float32, rng)
    free = (
        (0, 1)
        if name.startswith(("lstm", "gru", "emb"))
        else (0,)
        if name.startswith(("fc", "layer_", "rms"))
        else (0, 2, 3)
    )
    series = [x, *(np.resize(x, shape) for shape in resized(x.shape, free, rng))]
    check_series(layer, series)
    check_series(fo.freeze(layer), series)


def free_steps(draw):
    """Steps that never need a size's number, on (a, b, 6) beside a (b, 1)."""
    table = np.linspace(-1, 1, 800).reshape(-1, 4)
    return draw(st.lists(st.sampled_from([
        lambda x, y: np.tanh(x) * y + 0.5,
        lambda x, y: x - x.mean(1, keepdims=True) + x.sum((0, 1)) / (x.shape[0] + 1),
        lambda x, y: F.softmax(x, 1) + F.log_softmax(x, 0),
        lambda x, y: F.softmax(x @ x.swapaxes(1, 2) / np.sqrt(x.shape[1] + 1)) @ x,
        lambda x, y: F.attention(x, x[:, ::-1], x * y, is_causal=True),
        lambda x, y: np.concatenate([x, np.sin(x)], 1)[:, 1::2],
        lambda x, y: np.concatenate([x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2] * 2], 1),
        lambda x, y: np.pad(x, [(0, 0), (2, 1), (0, 0)])[:, 1:-2] + x,
        lambda x, y: x + np.sin(np.arange(x.shape[1], like=x)[:, None] * 0.3),
        lambda x, y: np.tri(x.shape[1], like=x) @ x / (x.shape[1] + 1),
        lambda x, y: x[:, (np.arange(x.shape[1], like=x) * 3) % np.maximum(x.shape[1], 1)],
        lambda x, y: x * F.detach(table)[: x.shape[1], 1:2] if x.shape[1] > 8 else -x,
        lambda x, y: np.einsum("abc,abd->acd", x, x).sum(1)[:, None] * 0.01 + x,
        lambda x, y: x.reshape(x.shape[0] * x.shape[1], 2, 3).swapaxes(1, 2).reshape(x.shape),
        lambda x, y: x + np.argmax(x, 1, keepdims=True) * x.max(0) + np.zeros((x.shape[0], 1, 6), like=x),
    ]), min_size=1, max_size=4))  # fmt: skip


def formula_of(steps, dtype):
    def function(x, y):
        for step in steps:
            x = step(x, y)
        return x

    return Formula(function, dtype)


def formula_series(draw, rng, dtype, layout=np.copy):
    return [
        (layout(rng.normal(size=(a, b, 6)).astype(dtype)), rng.normal(size=(b, 1)))
        for a, b in draw(series_of(st.integers(0, 9), sizes))
    ]


@briefly
@given(st.data(), dtypes, layouts)
def test_formulas_whose_sizes_stay_free(data, dtype, layout):
    rng = choose_runtime(data.draw)
    check_series(formula_of(free_steps(data.draw), dtype), formula_series(data.draw, rng, dtype, layout))


@briefly
@given(
    st.data(),
    dtypes,
    st.lists(st.tuples(st.sampled_from(sorted(formulas.STEPS)), st.integers(0, 999)), min_size=1, max_size=3),
)
def test_any_formulas(data, dtype, steps):
    """Many of these need their sizes' numbers, and so find their plans by their skeletons."""
    rng = choose_runtime(data.draw)
    model = Formula(lambda *inputs: formulas.run(steps, F, inputs)[-1], dtype)
    shapes = data.draw(series_of(st.integers(0, 12), st.integers(0, 40)))
    check_series(model, [(rng.normal(size=(a, 3, b)), rng.normal(size=b)) for a, b in shapes], same_pipelines=False)


def a_stack(draw, dtype, channels=3):
    layers = []
    for _ in range(draw(st.integers(1, 4))):
        outputs, kernel, stride = (
            draw(st.sampled_from([3, 8, 19, 32])),
            draw(st.integers(1, 3)),
            draw(st.integers(1, 2)),
        )
        layer = draw(st.sampled_from([
            lambda c, o, k, s: fo.Conv2d(c, o, k, s, k // 2),
            lambda c, o, k, s: fo.Conv2d(c, o, 3, 1, 1),
            lambda c, o, k, s: fo.Conv2d(c, c * k, 3, s, 1, groups=c),
            lambda c, o, k, s: fo.Conv2d(c, o, 5, s, 2, padding_mode="reflect"),
            lambda c, o, k, s: fo.ConvTranspose2d(c, o, k + 1, s),
            lambda c, o, k, s: fo.Sequential(fo.BatchNorm(c), fo.ReLU(), fo.MaxPool2d(k + 1, s, 1)),
            lambda c, o, k, s: fo.Add(fo.Sequential(fo.GroupNorm(1, c), fo.GELU(), fo.Dropout(0.2)), fo.Identity()),
            lambda c, o, k, s: fo.AvgPool2d(k + 1, s, 1, ceil_mode=True),
            lambda c, o, k, s: fo.MaxPool2d(2, s, 1, dilation=k),
            lambda c, o, k, s: fo.AdaptiveAvgPool2d((k, o)),
            lambda c, o, k, s: fo.Upsample(scale_factor=0.7 * s, mode=["nearest", "bilinear", "bicubic"][k - 1]),
        ]))(channels, outputs, kernel, stride)  # fmt: skip
        layers.append(layer)
        channels = getattr(layer, "out_channels", channels)
    return fo.Sequential(*layers, dtype=dtype)


def stack_series(draw, rng, dtype, layout=np.copy):
    shapes = draw(series_of(st.sampled_from([0, 1, 2, 3, 5, 9]), sides, sides))
    return [layout(rng.normal(size=(n, 3, h, w)).astype(dtype)) for n, h, w in shapes]


def as_kind(model, kind):
    if kind == "step":
        scale = fo.Parameter(np.ones((), model.dtype))
        optimizer = fo.Adam([scale, *model.parameters()])
        return fo.train_step(Loss(model, scale), optimizer)
    return fo.freeze(model) if kind == "predictor" else model


class Loss:
    """Unlike a closure, it is copied with its step."""

    def __init__(self, model, scale):
        self.model, self.scale = model, scale

    def __call__(self, *args):
        return np.sin(self.model(*args) * self.scale).sum()


@briefly
@given(st.data(), dtypes, layouts, st.sampled_from(["layers", "predictor", "step"]))
def test_stacks_of_layers(data, dtype, layout, kind):
    rng = choose_runtime(data.draw)
    model = as_kind(randomise(a_stack(data.draw, dtype), rng), kind)
    check_series(model, stack_series(data.draw, rng, dtype, layout))


@on_linux
@pytest.mark.parametrize("at_end", [True, False], ids=["end", "start"])
@settings(briefly, max_examples=EXAMPLES // 15)
@given(st.data(), dtypes)
def test_beside_guard_pages(at_end, data, dtype):
    rng = choose_runtime(data.draw)
    with pytest.MonkeyPatch.context() as monkeypatch:
        seen = guard_pages.install(monkeypatch, at_end)
        check_series(a_stack(data.draw, dtype), [np.ones((2, 3, 9, 9)), *stack_series(data.draw, rng, dtype)])
        check_series(formula_of(free_steps(data.draw), dtype), formula_series(data.draw, rng, dtype))
    assert seen


@pytest.mark.parametrize("threads", [1, 3])
def test_products_in_each_form(isa, rng, threads):
    fo.set_num_threads(threads)
    for inputs, outputs in (70, 3), (3, 70), (600, 300), (40, 800):
        rows = [2, 3, 12, 13, 96, 97, 260, 2047, 2049, 4500]
        check_series(
            fo.FC(inputs, outputs), [rng.normal(size=(m, inputs)).astype(np.float32) for m in rng.permutation(rows)]
        )
    shapes = [*rng.integers(1, 40, (12, 3)), (5, 3000, 4), (3, 700, 901), (2000, 3, 5)]
    for layout in LAYOUTS["plain"], LAYOUTS["fortran"]:
        check_series(
            Formula(np.matmul), [(rng.normal(size=(m, k)), layout(rng.normal(size=(k, n)))) for m, k, n in shapes]
        )


@pytest.mark.parametrize("form", ["_folded_cycles", "_widened_cycles", 2, 4])
def test_convolutions_in_each_form(form, rng, monkeypatch):
    if isinstance(form, str):
        monkeypatch.setattr(conv_dx, form, lambda *_: -1)
        layer = fo.Conv2d(3, 6, (5, 3), 2, (4, 1), (1, 2), groups=3)
        model = fo.Sequential(layer)
    else:
        monkeypatch.setattr(winograd, "best_side", lambda *_: form)
        model = as_kind(fo.Sequential(fo.Conv2d(3, 19, 3, 1, 1), fo.Conv2d(19, 8, 3)), "step")
    shapes = [*rng.integers(3, 30, (5, 3)), (40, 150, 150), (41, 140, 150)]
    check_series(model, [rng.normal(size=(n, 3, h, w)).astype(np.float32) for n, h, w in shapes])


def test_lower_precisions(form, any_size, rng):
    fo.set_num_threads(3)
    model = fo.Sequential(fo.Conv2d(8, 24, 3, 1, 1), fo.ReLU(), fo.FC(13, 40, in_num_col_dims=-1))
    series = [rng.normal(size=(n, 8, h, 13)).astype(np.float32) for n, h in [(2, 5), (3, 9), (1, 60), (7, 30), (2, 90)]]
    check_series(fo.freeze(model, precision=form.precision), series)
    if form.precision == "bfloat16":
        scale = fo.Parameter(np.float32(1))
        check_series(fo.train_step(Loss(model, scale), fo.SGD(model.parameters(), 1e-3), precision="bfloat16"), series)


class Tagger(fo.Module):
    """Ragged totals, gathered counts and several free sizes at once."""

    def __init__(self):
        super().__init__()
        self.words, self.block = fo.Embedding(50, 16, sparse=True), fo.TransformerEncoderLayer(16, 2, 24)

    def forward(self, ids, offsets, chosen, labels):
        x = self.block(self.words(ids) + np.sin(F.sequence_positions(ids, offsets))[:, None], offsets=offsets)
        return F.cross_entropy(x[chosen], labels) + sum(F.sequence_pool(x, offsets, m).sum() for m in ("max", "mean"))


@pytest.mark.parametrize("kind", ["layers", "predictor", "step"])
def test_ragged_batches(kind, rng):
    series = []
    for count in 3, 5, 1, 40, 0, 9, 17:
        offsets = np.cumsum([0, *rng.integers(0, 130, count)])
        chosen = rng.integers(0, max(offsets[-1], 1), 3 * count)
        series.append((rng.integers(0, 50, offsets[-1]), offsets, chosen, chosen % 16))
    check_series(as_kind(Tagger(), kind), series)
