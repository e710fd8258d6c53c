"""Dense modules, prompts and long texts, against sentence-transformers."""

import pickle
import tracemalloc

import numpy as np
import pytest
from checkpoints import TEXTS, by_transformers, edit, large, write_tiny
from helpers import assert_close, needs

import fastops as fo

needs("tokenizers")
from fastops import text  # noqa: E402

CALLS = [{}, dict(prompt="one b, "), dict(prompt=""), dict(prompt_name="query"), dict(truncate_dim=5)]


def encoder(folder):
    return needs("sentence_transformers").SentenceTransformer(str(folder), device="cpu")


def write_sentence_model(folder, family, pooling="mean", include_prompt=True, **settings):
    library, torch = needs("sentence_transformers"), needs("torch")
    modules = needs("sentence_transformers.sentence_transformer.modules")
    parts = [
        modules.Transformer(str(write_tiny(folder, f"{family}Model"))),
        modules.Pooling(24, pooling, include_prompt=include_prompt),
        modules.Dense(24, 13, use_residual=True),
        modules.Dense(13, 9, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    prompts = {"query": "a one ", "passage": "b: "}
    library.SentenceTransformer(modules=parts, prompts=prompts, device="cpu", **settings).save(
        str(folder), create_model_card=False
    )
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("MPNet", {}),
        ("Bert", dict(include_prompt=False, default_prompt_name="passage")),
        ("ModernBert", dict(include_prompt=False, pooling="max", truncate_dim=7)),
        ("Bert", dict(include_prompt=False, pooling="cls")),
    ],
)
def test_calls_are_those_of_encode(tmp_path, family, settings):
    folder = write_sentence_model(tmp_path, family, **settings)
    embed, theirs = pickle.loads(pickle.dumps(text.freeze(folder))), encoder(folder)
    for call in CALLS:
        assert_close(embed(TEXTS[:6], **call), theirs.encode(TEXTS[:6], **call), slack=3)
        np.testing.assert_array_equal(embed(TEXTS[0], **call), embed(TEXTS[:2], **call)[0])


def test_dense_modules_are_fine_tuned_and_saved(tmp_path):
    model = text.load(write_sentence_model(tmp_path / "first", "Bert", include_prompt=False))
    model.dense[1].linear = fo.FC(13, 4)
    before, batch = model.dense[0].linear.weight.data.copy(), model.tokenize(TEXTS[:4], prompt_name="query")
    fo.train_step(lambda *batch: model(*batch)[:, 0].sum(), fo.SGD(model.parameters(), 0.1))(*batch)
    model.save_pretrained(saved := tmp_path / "second")
    assert (model.dense[0].linear.weight.data != before).all()
    for embed in text.freeze(saved), encoder(saved).encode:
        assert_close(embed(TEXTS[:4], prompt_name="query"), model(*batch), slack=3)

    (saved / "2_Dense/model.safetensors").rename(saved / "2_Dense/pytorch_model.bin")
    with pytest.raises(ValueError, match=r"2_Dense[/\\]model.safetensors is missing"):
        text.load(saved)
    edit(saved / "2_Dense/config.json", activation_function="os.system")
    with pytest.raises(ValueError, match="activation_function = 'os.system' is not supported"):
        text.load(saved)


def test_bad_options(tmp_path):
    embed = text.freeze(write_tiny(tmp_path, "BertModel"))
    for error, option in (
        (ValueError, dict(prompt_name="none")),
        (TypeError, dict(prompt=3)),
        (ValueError, dict(truncate_dim=0)),
        (TypeError, dict(truncate_dim=2.0)),
    ):
        with pytest.raises(error, match=next(iter(option))):
            embed("a", **option)


@pytest.mark.parametrize("family", ["MPNet", "ModernBert"])
def test_memory_grows_with_a_texts_length_and_not_its_square(tmp_path, family):
    folder = write_tiny(tmp_path, f"{family}Model", max_position_embeddings=8194)
    edit(folder / "tokenizer_config.json", model_max_length=8192)
    embed, peaks = text.freeze(folder), []
    assert_close(embed([TEXTS[5][:600]]), by_transformers(folder, [TEXTS[5][:600]]), slack=5)
    for tokens in 2048, 8192:
        tracemalloc.start()
        assert len(text.freeze(folder, max_length=tokens).tokens("a " * 9000)[0]) == tokens
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < min(5 * peaks[0], 8192**2 / 2)


@large
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/distiluse-base-multilingual-cased-v2",
        "nomic-ai/modernbert-embed-base",
    ],
)
def test_real_checkpoints_match_sentence_transformers(name):
    embed, theirs, texts = text.freeze(name), encoder(name), [*TEXTS[:5], TEXTS[5][:4000]]
    for call in CALLS:
        np.testing.assert_allclose(embed(texts, **call), theirs.encode(texts, **call), 0, 1e-4)
