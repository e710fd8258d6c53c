"""MultiheadAttention and TransformerEncoderLayer, their fusions, and attention in model files."""

import pickle

import numpy as np
import pytest
from attention_cases import CASES, build
from helpers import Formula, assert_close, kernels_of, needs, randomise

import fastops as fo
import fastops.functional as F
from fastops import reference as ref


def compare_with_torch(name, settings, arrays, options, rng):
    """Outputs, and all gradients. `arrays` are the inputs, and `options` the other arguments."""
    torch = needs("torch")
    theirs, ours = getattr(torch.nn, name)(**settings).double(), getattr(fo, name)(**settings, dtype=np.float64)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict({key: torch.tensor(x) for key, x in randomise(ours, rng).state_dict().items()})
    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = theirs(*inputs, **{key: x if isinstance(x, bool) else torch.tensor(x) for key, x in options.items()})
    found = ours(*arrays, **options)
    pairs = list(zip(found, expected, strict=True)) if isinstance(found, tuple) else [(found, expected)]
    assert [y is None for y, _ in pairs] == [y is None for _, y in pairs]
    seeds = [None if y is None else rng.normal(size=y.shape) for y, _ in pairs]
    sum((y * torch.tensor(dy)).sum() for (_, y), dy in zip(pairs, seeds) if y is not None).backward()
    gradients = ours.backward(tuple(seeds) if isinstance(found, tuple) else seeds[0])
    pairs += zip(gradients if isinstance(gradients, tuple) else [gradients], [x.grad for x in inputs])
    pairs += [(p.grad, other.grad) for p, other in zip(ours.parameters(), theirs.parameters(), strict=True)]
    for one, other in pairs:
        if one is not None:
            assert_close(one, other.detach().numpy(), scale=1)
    with fo.eager():
        assert_close(ours(*arrays, **options)[0], found[0])


@pytest.mark.parametrize("layout", ["sequence_first", "batch_first", "unbatched"])
@pytest.mark.parametrize(
    ("settings", "masks", "options"),
    [
        ({}, "", {}),
        ({"bias": False}, "padding", {"need_weights": False}),
        ({"kdim": 5, "vdim": 7}, "padding pairs", {"average_attn_weights": False}),
        ({"add_bias_kv": True}, "terms", {}),
        ({"add_bias_kv": True, "add_zero_attn": True}, "padding causal", {"is_causal": True}),
        ({}, "causal", {"is_causal": True}),
    ],
)
def test_multihead_attention_is_pytorchs(rng, layout, settings, masks, options):
    samples = {"sequence_first": (1, 3), "batch_first": (0, 3)}.get(layout)
    sizes = (4, 12), (6, settings.get("kdim", 12)), (6, settings.get("vdim", 12))
    arrays = [rng.normal(size=np.insert(size, *samples) if samples else size) for size in sizes]
    padding = np.arange(6) >= np.array([[6], [2], [4]])
    known = {
        "padding": {"key_padding_mask": padding if samples else padding[1]},
        "pairs": {"attn_mask": np.eye(4, 6, 1, bool)},
        "terms": {"attn_mask": rng.normal(size=(6 if samples else 2, 4, 6))},
        "causal": {"attn_mask": ~np.tri(4, 6, dtype=bool)},
    }
    options = options | {key: mask for name in masks.split() for key, mask in known[name].items()}
    settings = dict(settings, embed_dim=12, num_heads=2, batch_first=layout == "batch_first")
    compare_with_torch("MultiheadAttention", settings, arrays, options, rng)


@pytest.mark.parametrize(
    "settings", [{}, {"norm_first": True, "activation": "gelu"}, {"bias": False, "batch_first": True}]
)
def test_the_encoder_layer_is_pytorchs(rng, settings):
    settings = dict(settings, d_model=12, nhead=3, dim_feedforward=20, dropout=0.0, layer_norm_eps=0.01)
    masks = {"src_mask": np.eye(5, k=1, dtype=bool), "src_key_padding_mask": np.arange(5) > np.arange(5)[:, None]}
    for options in {}, masks:
        compare_with_torch("TransformerEncoderLayer", settings, [rng.normal(size=(5, 5, 12))], options, rng)


def test_first_weights_are_spread_as_pytorchs():
    torch = needs("torch")
    for settings in {"add_bias_kv": True}, {"kdim": 64}:
        theirs = torch.nn.MultiheadAttention(512, 4, **settings).state_dict()
        for key, array in fo.MultiheadAttention(512, 4, **settings).state_dict().items():
            assert array.std() == pytest.approx(theirs[key].numpy().std(), rel=0.2), key


def test_weights_are_those_that_made_the_output_even_with_dropout(isa, rng):
    layer, x = fo.MultiheadAttention(4, 1, 0.3, batch_first=True, dtype=np.float64), rng.normal(size=(2, 130, 4))
    hidden = np.array([[False], [True]]).repeat(130, 1)
    y, weights = layer(x, x, x, hidden)
    assert (weights[0] == 0).mean() == pytest.approx(0.3, abs=0.02) and not weights[1].any()
    assert_close(y, weights @ x @ layer.in_proj_weight.data[8:].T @ layer.out_proj.weight.data.T)
    pipeline, layer.dropout = layer.pipeline_fwd, 0.0
    assert layer(x, x, x, hidden)[1][0].all() and all(a is b for a, b in zip(layer.pipeline_fwd, pipeline))


def test_weights_that_nothing_reads_are_not_made():
    layer = fo.MultiheadAttention(8, 2, 0.1)
    model = Formula(lambda x: layer(x, x, x)[0], layer=layer)
    model(np.ones((5, 3, 8)))
    assert kernels_of(model.pipeline_fwd).count("attention") == 1 and "softmax" not in kernels_of(model.pipeline_fwd)


def test_a_ragged_batch_gives_each_sequences_own_result(rng):
    layer, x = fo.TransformerEncoderLayer(12, 3, 20, activation=F.silu).eval(), rng.normal(size=(20, 12))
    alone = [layer(part, is_causal=True) for part in np.split(x, [3, 3, 11])]
    for model in layer, fo.freeze(layer), pickle.loads(pickle.dumps(layer)):
        assert_close(model(x, is_causal=True, offsets=[0, 3, 3, 11, 20]), np.concatenate(alone))


def test_training_with_dropout_resumes_from_a_checkpoint(tmp_path, rng):
    def trainer():
        model = fo.Sequential(*(fo.TransformerEncoderLayer(8, 2, 16, 0.3) for _ in range(2)))
        optimizer = fo.Adam(model.parameters())
        return model, optimizer, fo.train_step(lambda x: F.mse_loss(model(x), np.sin(x)), optimizer)

    x, (*first, step), (*second, resumed) = rng.normal(size=(6, 3, 8)), trainer(), trainer()
    step(x)
    fo.save(tmp_path / "file", *first), fo.load(tmp_path / "file", *second)
    assert [step(x), step(x)] == [resumed(x), resumed(x)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fo.MultiheadAttention(10, 3), "num_heads must divide embed_dim, 10"),
        (lambda: fo.TransformerEncoderLayer(8, 2, activation="swish"), "activation must be"),
        (lambda: fo.TransformerEncoderLayer(8, 2)(np.ones((3, 2, 7))), r"self_attn.*must have shapes \(L, N, 8\)"),
        (lambda: fo.MultiheadAttention(8, 2)(np.ones((3, 2, 8)), *np.ones((2, 3, 1, 8))), "must have shapes"),
        (lambda: fo.MultiheadAttention(8, 2)(*np.ones((3, 3, 2, 8)), np.ones((3, 2), bool)), "key_padding_mask must"),
        (lambda: fo.MultiheadAttention(8, 2)(*np.ones((3, 3, 2, 8)), attn_mask=np.ones((2, 3, 3))), "attn_mask must"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


# Fusions.


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_frozen_layer_is_only_products_attention_and_norms(norm_first):
    layer = fo.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True, norm_first=norm_first)
    with fo.profile() as profile:
        fo.freeze(layer)(np.ones((2, 9, 32), np.float32))
    ran = [timing.primitive for timing in profile.timings if timing.primitive.kernel != "pack_filter"]
    assert sorted(kernels_of(ran)) == ["attention", *["gemm"] * 6, *["layer_norm"] * 2]
    assert sum("+gelu" in str(each) for each in ran) == 1


@pytest.mark.parametrize("shape", [(1, 3, 5), (13, 700, 37), (50, 20, 64), (40, 9, 1), (2, 500, 33), (0, 3, 4)])
def test_gelu_in_an_epilogue_has_the_bits_of_gelu_alone(isa, dtype, rng, shape):
    fc, x = fo.FC(*shape[1:], dtype=dtype), 4 * rng.normal(size=shape[:2]).astype(dtype)
    np.testing.assert_array_equal(fo.freeze(fo.Sequential(fc, fo.GELU()))(x), F.gelu(fo.freeze(fc)(x)))
    y, model = fc(x), fo.Sequential(fc, fo.GELU())
    np.testing.assert_array_equal(model(x), F.gelu(y))  # backward needs y too
    assert "map" not in kernels_of(model.pipeline_fwd)
    assert_close(model.backward(np.ones_like(y)), ref.gelu_grad(np.ones_like(y), y) @ fc.weight.data)


def test_gelu_fuses_into_other_layers(isa, dtype, rng):
    for first in fo.Conv2d(19, 21, 3, dtype=dtype), fo.BatchNorm(19, dtype=dtype), fo.GroupNorm(1, 19, dtype=dtype):
        x = rng.normal(size=(2, 19, 9, 9)).astype(dtype)
        assert_close(fo.freeze(fo.Sequential(first, fo.GELU()))(x), ref.gelu(fo.freeze(first)(x)))


@pytest.mark.parametrize("sum_is_read", [False, True])
def test_a_residual_fuses_into_the_norm(isa, dtype, rng, sum_is_read):
    norm, (x, y, dy) = randomise(fo.LayerNorm(37, dtype=dtype), rng), rng.normal(size=(3, 70, 37)).astype(dtype)
    expected = norm(x + y), norm.backward(dy), norm.weight.grad.copy()
    model = Formula(lambda x, y: (norm(total := x + y), total if sum_is_read else None), norm=norm)
    np.testing.assert_array_equal(fo.freeze(model)(x, y)[0], expected[0])
    normalised, total = model(x, y)
    assert kernels_of(model.pipeline_fwd).count("map") == 0 and (not sum_is_read or (total == x + y).all())
    for found, wanted in zip((normalised, model.backward((dy, None))[1], norm.weight.grad), expected):
        np.testing.assert_array_equal(found, wanted)


# Files.


@pytest.mark.parametrize("name", CASES)
def test_our_file_holds_every_case(tmp_path, rng, name):
    model, arrays = build(name, np.float32, rng)
    fo.export(tmp_path / "model", model, *arrays, dynamic=[()] * len(arrays))
    np.testing.assert_array_equal(fo.load_model(tmp_path / "model")(*arrays), model(*arrays))


@pytest.mark.parametrize("name", [name for name, (_, options) in CASES.items() if "offsets" not in options])
def test_onnx_holds_every_padded_case(tmp_path, dtype, rng, name):
    needs("onnx")
    model, arrays = build(name, dtype, rng)
    fo.export(tmp_path / "model.onnx", model, *arrays, dynamic=[()] * len(arrays))
    assert_close(fo.load_model(tmp_path / "model.onnx")(*arrays), model(*arrays))


@pytest.mark.parametrize("file", ["model", "model.onnx"])
def test_weights_and_free_sizes_are_exported(tmp_path, rng, file):
    needs("onnx")
    layer = fo.MultiheadAttention(8, 2, 0.5).eval()
    model = Formula(lambda q, x, hidden: layer(q, x, x, hidden, is_causal=True), layer=layer)
    fo.export(tmp_path / file, model, *np.ones((2, 2, 2, 8)), np.ones((2, 2), bool), dynamic=[(0, 1)] * 3)
    arrays = rng.normal(size=(5, 3, 8)), rng.normal(size=(7, 3, 8)), rng.random((3, 7)) < 0.5
    for found, expected in zip(fo.load_model(tmp_path / file)(*arrays), model(*arrays), strict=True):
        assert_close(found, expected)


def ragged_model():
    def forward(x, offsets):
        y = layer(x + F.sequence_positions(x, offsets)[:, None], offsets=offsets)
        return F.sequence_pool(y, offsets, "max")

    layer = fo.TransformerEncoderLayer(8, 2, 16).eval()
    return Formula(forward, layer=layer)


def test_a_ragged_model_takes_any_rows_and_offsets_from_our_file_but_is_not_onnx(tmp_path, rng):
    model, x = ragged_model(), rng.normal(size=(30, 8))
    fo.export(tmp_path / "model", model, x[:5], np.array([0, 2, 5]))
    fo.export(tmp_path / "again", fo.load_model(tmp_path / "model"), x[:5], np.array([0, 2, 5]))
    loaded = fo.load_model(tmp_path / "again")
    np.testing.assert_array_equal(loaded(x, [0, 7, 7, 30]), model(x, [0, 7, 7, 30]))
    with pytest.raises(ValueError, match="must end at the number of rows"):
        loaded(x, [0, 31])
    needs("onnx")
    with pytest.raises(TypeError, match=r"ONNX cannot hold a ragged batch \(offsets\)"):
        fo.export(tmp_path / "model.onnx", model, x[:5], np.array([0, 2, 5]))


def test_dropout_that_stays_on_is_not_exported(tmp_path):
    with pytest.raises(TypeError, match="attention with dropout"):
        fo.export(tmp_path / "model", Formula(lambda x: F.attention(x, x, x, dropout_p=0.1)), np.ones((2, 3, 4)))


@pytest.mark.parametrize("causal", [False, True])
def test_onnx_gets_the_padded_form_and_gives_it_back_fused(tmp_path, rng, causal):
    onnxruntime, layer = needs("onnxruntime"), fo.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    model = Formula(lambda x, padding: layer(x, None, padding, causal), layer=layer)
    fo.export(
        path := str(tmp_path / "model.onnx"), model, np.ones((2, 5, 8)), np.ones((2, 5), bool), dynamic=[(0, 1)] * 2
    )
    arrays = rng.normal(size=(3, 7, 8)).astype(np.float32), np.arange(7) >= np.array([[7], [0], [3]])
    session, loaded = onnxruntime.InferenceSession(path), fo.load_model(path)
    assert_close(session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays)})[0], model(*arrays))
    assert_close(loaded(*arrays), model(*arrays))
    assert "attention" in kernels_of(loaded.pipeline_fwd) and "softmax" not in kernels_of(loaded.pipeline_fwd)


def spellings(torch):
    """Of attention on (N, heads, L, d), each with whether it should be recognised."""

    def turned(k):
        return k.transpose(-1, -2)

    sdpa, lowest = torch.nn.functional.scaled_dot_product_attention, torch.finfo(torch.float32).min
    return {
        "sdpa": (lambda q, k, v, seen: sdpa(q, k, v, seen), True),
        "causal": (lambda q, k, v, seen: sdpa(q, k, v, is_causal=True) + seen[..., :1], True),
        "bert": (lambda q, k, v, seen: (q @ turned(k) / 2 + v[:1, :, None, :, 0] + ~seen * -1e4).softmax(-1) @ v, True),
        "filled": (lambda q, k, v, seen: (q * 0.5 @ turned(k)).masked_fill(~seen, lowest).softmax(-1) @ v, True),
        "lightly_filled": (lambda q, k, v, seen: (q @ turned(k)).masked_fill(~seen, -1.0).softmax(-1) @ v, False),
        "scaled_last": (lambda q, k, v, seen: ((q @ turned(k) + seen) / 2).softmax(-1) @ v, False),
        "over_queries": (lambda q, k, v, seen: (q @ turned(k) + seen).softmax(-2) @ v, False),
    }


@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorchs_spellings_are_recognised(tmp_path, rng, dynamo):
    torch, _ = needs("torch"), needs("onnxscript")
    forms = spellings(torch)

    class Spelled(torch.nn.Module):
        def forward(self, *arrays):
            return tuple(function(*arrays) for function, _ in forms.values())

    arrays = [*rng.normal(size=(3, 2, 3, 5, 4)).astype(np.float32), np.arange(5) < np.reshape([5, 2], (2, 1, 1, 1))]
    tensors = tuple(map(torch.tensor, arrays))
    torch.onnx.export(Spelled().eval(), tensors, tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    loaded = fo.load_model(tmp_path / "model.onnx")
    for index, ((name, (_, recognised)), expected) in enumerate(zip(forms.items(), Spelled()(*tensors))):
        one = Formula(lambda *arrays, index=index: loaded(*arrays)[index], loaded=loaded)
        assert_close(one(*arrays), expected.numpy())
        assert ("attention" in kernels_of(one.pipeline_fwd)) == recognised, name
