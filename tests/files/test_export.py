"""Every layer and traced operation through both kinds of file, at other sizes than the example's."""

import formulas
import layer_cases
import more_layer_cases
import numpy as np
import pytest
from helpers import Formula, assert_close, leaves, needs, randomise

import fastops as fo
import fastops.functional as F

onnx, onnxruntime = needs("onnx"), needs("onnxruntime")
onnxruntime.set_default_logger_severity(3)


def in_onnxruntime(path):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    return lambda *inputs: tuple(session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs)}))


def check_files(model, folder, example, others=(), dynamic=None, scale=0.0, comes_back=True):
    """Our file gives the very bits. ONNX is run by its runtime and by us, and goes back into our file."""
    ours, theirs, again = (str(folder / name) for name in ("model.safetensors", "model.onnx", "again.safetensors"))
    fo.export(ours, model, *example, dynamic=dynamic)
    fo.export(theirs, model, *example, dynamic=dynamic)
    stored, runs = fo.load_model(ours), [in_onnxruntime(theirs)]
    if comes_back:
        fo.export(again, imported := fo.load_model(theirs), *example)
        runs += fo.freeze(imported), fo.load_model(again)
    model.eval()
    for inputs in example, *others:
        expected = leaves(tuple(y) if isinstance(y := model(*inputs), list) else y)
        for actual, wanted in zip(leaves(stored(*inputs)), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)
        for run in runs:
            for actual, wanted in zip(leaves(run(*inputs)), expected, strict=True):
                assert actual.dtype == wanted.dtype
                assert_close(actual * 1, wanted * 1, np.float32, slack=5, scale=scale)


def normal(rng, *shapes):
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


LAYERS = {name: entry[:2] for module in (layer_cases, more_layer_cases) for name, entry in module.LAYERS.items()}
LAYERS = {name: entry for name, entry in LAYERS.items() if "custom" not in name and name != "embedding"}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("batch", [1, 6])
def test_layers(tmp_path, rng, name, batch):
    make, shape = LAYERS[name]
    example, *others = ([x] for x in normal(rng, *((rows, *shape[1:]) for rows in (batch, 2, 9))))
    check_files(randomise(make(), rng), tmp_path, example, others)


IMAGE_LAYERS = {
    "same": lambda: fo.Conv2d(4, 5, (2, 4), padding="same", dilation=(1, 2)),
    "strided": lambda: fo.Conv2d(4, 6, 3, (2, 3), 1, groups=2),
    **{
        mode: lambda mode=mode: fo.Conv2d(4, 3, 3, padding=(2, 1), padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "transposed": lambda: fo.ConvTranspose2d(4, 3, 3, 3, (0, 2), (2, 1)),
    "transposed_dilated": lambda: fo.ConvTranspose2d(4, 2, 2, 1, 1, 2, dilation=3),
    "max_pool": lambda: fo.MaxPool2d(2, 2, 1, ceil_mode=True),
    "dilated_pool": lambda: fo.MaxPool2d(3, 3, 1, 2, ceil_mode=True),
    "average": lambda: fo.AvgPool2d(3, 2, 1, True),
    "average_inside": lambda: fo.AvgPool2d(3, 3, 1, True, count_include_pad=False),
    "average_divided": lambda: fo.AvgPool2d(3, 2, 1, True, divisor_override=5),
    "adaptive": lambda: fo.AdaptiveAvgPool2d((3, None)),
    "area": lambda: fo.Upsample(scale_factor=0.6, mode="area"),
    "group_norm": lambda: fo.GroupNorm(2, 4),
    **{
        f"{mode} {size}": lambda mode=mode, size=size: fo.Upsample(mode=mode, **dict([size]))
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        for size in [("size", (9, 20)), ("scale_factor", 2), ("scale_factor", (1.1, 0.7))]
    },
    "corners": lambda: fo.Upsample(scale_factor=1.5, mode="bilinear", align_corners=True),
    "u_net": lambda: fo.Concat(fo.Identity(), fo.Sequential(fo.MaxPool2d(2), fo.Upsample(scale_factor=2))),
    "series": lambda: fo.Sequential(
        fo.Flatten(2), fo.Conv1d(4, 3, 3, padding="causal"), fo.AvgPool1d(3), fo.Upsample(7)
    ),
    "activations": lambda: fo.Concat(fo.SiLU(), fo.LeakyReLU(), fo.GELU("tanh"), fo.Dropout(), fo.Softplus()),
}


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_free_images(tmp_path, rng, name):
    example, *others = ([x] for x in normal(rng, (1, 4, 8, 8), (3, 4, 10, 6), (2, 4, 14, 20)))
    check_files(randomise(IMAGE_LAYERS[name](), rng), tmp_path, example, others, dynamic=[(0, 2, 3)])


NOT_IN_ONNX = dict(
    signs="nextafter",
    det="slogdet",
    lstsq="pinv",
    **{name: name for name in ["gammaln", "svd", "qr", "eigh", "solve", "cholesky", "pinv"]},
)
NOT_IMPORTED = {
    "bits",
    "cumprod",
    "vander",
    "scan",
    "cond",
    "masked",
    "unique",
    "bincount",
}  # Loop, NonZero and BitShift


@pytest.mark.parametrize("name", formulas.STEPS)
def test_each_step(tmp_path, rng, name):
    for seed, shape in enumerate([(3, 19), (2, 1, 7), (5,)]):
        model = Formula(lambda *inputs, seed=seed: formulas.run([(name, seed)], F, inputs)[0])
        example = normal(rng, shape, shape[1:])
        if name in NOT_IN_ONNX:
            with pytest.raises(TypeError, match=f"ONNX cannot hold .*{NOT_IN_ONNX[name]}"):
                fo.export(tmp_path / "model.onnx", model, *example, dynamic=[(), ()])
            fo.export(path := tmp_path / "model.safetensors", model, *example, dynamic=[(), ()])
            np.testing.assert_array_equal(fo.load_model(path)(*example), model(*example))
        else:
            check_files(model, tmp_path, example, dynamic=[(), ()], scale=1, comes_back=name not in NOT_IMPORTED)


TABLE = np.arange(200.0).reshape(50, 4)
# Of x (N, L, 4) and labels (N, L), whose N and L are free.
FREE = {
    "division": lambda x, _: x / x.shape[0] + x.shape[1] / 3 - 1 / x.size,
    "arithmetic": lambda x, _: (
        x * ((x.shape[0] * 3 - 7) // 2 + x.shape[1] % 3) * np.sqrt(x.shape[1]) * x.shape[0] ** -0.5
    ),
    "sizes_with_arrays": lambda x, n: (
        x + np.arange(4) * x.shape[0] + (n < x.shape[1] - 2)[..., None] + np.maximum(x.shape[1], 5)
    ),
    "reshapes": lambda x, _: x.reshape(x.shape[0], -1).reshape(-1, 2, x.shape[1]).reshape(4, x.shape[0], -1),
    "fixed_sizes_stay_ints": lambda x, _: sum(x.reshape(x.shape[0], x.shape[1], -1)[..., i] for i in range(x.shape[2])),
    "statistics": lambda x, _: (
        x.mean(0),
        x.var((0, 1), ddof=0.5),
        x.sum(1),
        x.max(0),
        F.logsumexp(x, 1),
        F.softmax(x, 0),
    ),
    "argmax": lambda x, _: (x.argmax(1), x.argmin(), x > 0),
    "slices": lambda x, _: (x[:, 1:] - x[:, :-1], x[::-1, ::2], x[:, -1], x[:3, -2::-3], x[:, x.shape[1] // 2 :]),
    "first_row": lambda x, _: x - x[:1] * x[:, -1:],
    "table": lambda x, _: x + F.detach(TABLE)[: x.shape[1]],
    "indices": lambda x, n: (x[:, [0, -1]], np.take_along_axis(x, n[..., None], 2), x[n % x.shape[0], -1, n]),
    "joins": lambda x, n: np.split(np.concatenate([x, np.stack([n] * 4, 2)], 1) ** 2, 2, 1)[1],
    "pads": lambda x, _: tuple(np.pad(x, 3, mode) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")),
    "pad_to_length": lambda x, _: np.pad(x, [(0, 0), (0, 12 - x.shape[1]), (0, 0)], constant_values=2),
    "products": lambda x, _: (
        x @ x.swapaxes(1, 2),
        np.einsum("nld,mld->nm", x, x),
        np.einsum("nii->n", x @ x.swapaxes(1, 2)),
    ),
    "filled": lambda x, _: np.ones_like(x, shape=(x.shape[0], 3)) + np.broadcast_to(x.sum(), (x.shape[0], 1)),
    "fsp": lambda x, _: (F.fsp(x[:, None], x[:, None]), F.fsp_loss((x[:, None], x[:, None, ::2]), (x[:, None],) * 2)),
    "cross_entropy": lambda x, n: tuple(
        F.cross_entropy(
            x.swapaxes(1, 2), n, weight=[1, 2, 3, 4], ignore_index=1, label_smoothing=0.1, reduction=reduction
        )
        for reduction in ("mean", "sum", "none")
    ),
    "losses": lambda x, n: (
        F.kd_loss(x[:, 0], x[:, -1] * 2),
        F.mse_loss(x[..., 0], n),
        F.cross_entropy(x[:, 0], n[:, 0] * 1.0),
        F.cross_entropy(x[:, 0], F.softmax(x[:, -1])),
    ),
}


@pytest.mark.parametrize("name", FREE)
@pytest.mark.parametrize("sizes", [(1, 4), (4, 4), (3, 7)])  # the first two look like other sizes
def test_free_sizes(tmp_path, rng, name, sizes):
    example, *others = ([*normal(rng, (*each, 4)), rng.integers(0, 4, each)] for each in (sizes, (5, 9), (1, 3)))
    check_files(Formula(FREE[name]), tmp_path, example, others, dynamic=[(0, 1), (0, 1)], scale=1)


@pytest.mark.parametrize("proj_size", [0, 3])
def test_a_recurrent_model_with_its_states(tmp_path, rng, proj_size):
    embed, lstm = fo.Embedding(9, 4), fo.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=proj_size)
    model = Formula(lambda ids, h, c: lstm(embed(ids), (h, c)), embed=embed, lstm=lstm)
    example, *others = (
        [rng.integers(0, 9, (n, steps), np.int32), *normal(rng, (4, n, proj_size or 5), (4, n, 5))]
        for n, steps in [(1, 1), (3, 7)]
    )
    check_files(model, tmp_path, example, others, dynamic=[(0, 1), (1,), (1,)])


def test_bools_bytes_and_float64(tmp_path, rng):
    model = Formula(lambda x, mask, pixels: (np.where(mask, x, pixels / 255), ~mask), np.float64)
    example, other = ([rng.normal(size=n), rng.random(n) < 0.5, rng.integers(0, 256, n, np.uint8)] for n in (3, 40))
    check_files(model, tmp_path, example, [other])


def test_activations_keep_float64s_precision_in_onnx_runtime(tmp_path, rng):
    activations = fo.Softplus(), fo.Softplus(2, 3), fo.ELU(0.3), fo.Hardswish(), fo.Hardsigmoid(), fo.SiLU(), fo.Tanh()
    model, x = fo.Sequential(fo.FC(4, 9), fo.Concat(*activations), dtype=np.float64), 9 * rng.normal(size=(50, 4))
    fo.export(path := str(tmp_path / "model.onnx"), model, x)
    assert_close(in_onnxruntime(path)(x)[0], model(x))


def test_the_fsp_layer(tmp_path, rng):
    check_files(fo.FSP(), tmp_path, normal(rng, (2, 3, 4, 5), (2, 6, 4, 5)), [normal(rng, (5, 3, 4, 5), (5, 6, 4, 5))])


@pytest.mark.parametrize(
    ("function", "name"), [(lambda x: x + F.randn_like(x), "noise"), (lambda x: F.grad(np.sin(x), x), "F.grad")]
)
def test_what_onnx_cannot_hold_is_refused_by_name(tmp_path, function, name):
    with pytest.raises(TypeError, match=f"{name}.* in 'inner'"):
        fo.export(tmp_path / "model.onnx", fo.Sequential({"inner": Formula(function)}), np.ones(3))
    assert not list(tmp_path.iterdir())


def test_names_stay_text(tmp_path, rng):
    names = ["x", "output", 'a "b"\n/c', "名前 😀", "Relu_1", "__import__('os')", "forward"]
    model, (x,) = fo.Sequential({name: fo.FC(3, 3, name=name) for name in names}, name="é\\"), normal(rng, (2, 3))
    check_files(model, tmp_path, [x])
    for file in "model.safetensors", "model.onnx":
        loaded = fo.load_model(tmp_path / file)
        assert loaded.name == model.name and loaded.state_dict().keys() == model.state_dict().keys()
        for name, y in loaded(x, taps=names[2:])[1].items():
            assert_close(y, model(x, taps=[name])[1][name])


def test_onnx_declares_which_axes_are_free(tmp_path):
    model = Formula(lambda x, mask, gain: x * mask[:, None] * gain)
    fo.export(tmp_path / "model.onnx", model, np.ones((2, 5)), np.ones(2), np.ones(5))
    graph = onnx.load(tmp_path / "model.onnx").graph
    shapes = [
        [d.dim_param or d.dim_value for d in port.type.tensor_type.shape.dim] for port in (*graph.input, *graph.output)
    ]
    assert shapes == [["args.0_batch", 5], ["args.0_batch"], [5], ["args.0_batch", 5]]
