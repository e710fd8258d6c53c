"""fastops.text, against transformers."""

import copy
import json
import os
import pickle
import shutil
import sqlite3
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import narrow_forms
import numpy as np
import pytest
from changing import plans_in
from checkpoints import (
    FAMILIES,
    MINILM,
    PAIRS,
    RERANKER,
    TEXTS,
    add_modules,
    by_transformers,
    edit,
    from_hub,
    large,
    write_tiny,
)
from helpers import assert_close, needs, run_python, threaded, unavailable

import fastops as fo
import fastops.functional as F

needs("tokenizers")
from fastops import text  # noqa: E402


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("bert"), "BertModel")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bert")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (MINILM, dict(normalises=True, max_length=256)),
        (RERANKER, dict(classifies=True)),
        ("intfloat/e5-small-v2", dict(normalises=True)),
        pytest.param("distilbert/distilbert-base-uncased-finetuned-sst-2-english", dict(classifies=True), marks=large),
        pytest.param("FacebookAI/roberta-base", {}, marks=large),
        pytest.param("FacebookAI/xlm-roberta-base", {}, marks=large),
        pytest.param("google-bert/bert-base-uncased", {}, marks=large),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", dict(max_length=128), marks=large),
    ],
)
def test_real_checkpoints_match_transformers(name, settings):
    texts = [*TEXTS, *PAIRS, ("a " * 3001, "b " * 3000)]
    expected, tolerance = by_transformers(from_hub(name), texts, **settings), 1e-3 if "classifies" in settings else 1e-4
    np.testing.assert_allclose(text.freeze(name)(texts), expected, 0, tolerance)


@pytest.mark.parametrize("head", ["Model", "ForMaskedLM", "ForSequenceClassification"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_and_saves_as_transformers_does(tmp_path, family, head):
    folder, classifies = write_tiny(tmp_path / "first", family + head, num_labels=3), "Classification" in head
    model, expected = text.load(folder), by_transformers(folder, TEXTS + PAIRS, classifies)
    assert_close(model(*model.tokenize(TEXTS + PAIRS)), expected, slack=3)
    assert_close(text.freeze(str(folder))(TEXTS + PAIRS), expected, slack=3)
    assert model.labels == ["LABEL_0", "LABEL_1", "LABEL_2"] * classifies

    del model.blocks[1]
    model.classifier = fo.FC(24, 5) if classifies else None
    model.save_pretrained(saved := tmp_path / "second/nested")
    changed = model(*model.tokenize(TEXTS))
    assert_close(by_transformers(saved, TEXTS, classifies), changed, slack=3)
    np.testing.assert_array_equal(text.freeze(saved)(TEXTS), text.freeze(model)(TEXTS))


@pytest.mark.parametrize("family", ["Bert", "MPNet", "ModernBert"])
def test_gradients_are_those_of_transformers(tmp_path, family):
    folder = write_tiny(tmp_path / "first", f"{family}ForSequenceClassification")
    transformers, model = needs("transformers"), text.load(folder)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        PAIRS, padding=True, truncation=True, return_tensors="pt"
    )
    (theirs(**batch).logits ** 2).sum().backward()
    fo.train_step(lambda *batch: (model(*batch) ** 2).sum(), fo.SGD(model.parameters(), 1.0))(*model.tokenize(PAIRS))
    model.save_pretrained(tmp_path / "second")
    stepped = dict(type(theirs).from_pretrained(tmp_path / "second").named_parameters())
    for key, parameter in theirs.named_parameters():
        assert_close((parameter - stepped[key]).detach().numpy(), parameter.grad.numpy(), slack=20, scale=1)


def test_fine_tuning_with_dropout(tmp_path):
    model = text.load(write_tiny(tmp_path, "DistilBertForSequenceClassification", initializer_range=0.02)).train()
    texts, labels = ["a b " * size + letter for size in range(1, 9) for letter in "xy"], np.arange(16) % 2
    ids, offsets, types = batch = model.tokenize(texts)
    assert len(offsets) == 17 and (model(*batch) != model(*batch)).any()
    step = fo.train_step(lambda *batch: F.cross_entropy(model(*batch), labels), fo.Adam(model.parameters(), 0.01))
    for _ in range(150):
        step(ids, offsets, types)
    assert (text.freeze(model)(texts).argmax(1) == labels).all()


@pytest.mark.parametrize(
    ("pooling", "mode", "normalises"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "first", True),
        ({"pooling_mode_max_tokens": True, "include_prompt": True}, "max", False),
        ({"pooling_mode": "cls", "package": "sentence_transformers.base.modules.any"}, "first", False),
    ],
)
def test_pooling_and_length_follow_the_files(folder, pooling, mode, normalises):
    add_modules(folder, "Transformer", "Pooling", *["Normalize"] * normalises, **pooling)
    edit(folder / "sentence_bert_config.json", max_seq_length=13)
    expected = by_transformers(folder, TEXTS + PAIRS, False, mode, normalises, max_length=13)
    assert_close(text.freeze(folder)(TEXTS + PAIRS), expected, slack=3)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": False},
        {"strip_accents": False, "tokenize_chinese_chars": False},
        {"truncation_side": "left"},
        {"added_tokens_decoder": {"5": {"content": "one", "special": False, "normalized": True}}},
    ],
)
@pytest.mark.parametrize("has_json", [False, True])
def test_tokens_follow_the_tokenizers_settings(folder, settings, has_json):
    transformers, texts = needs("transformers"), [*TEXTS, *PAIRS, "stoned " + "a b c " * 3000 + "z"]
    if has_json:
        transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", **settings)
    theirs, (ids, offsets, types) = (
        transformers.AutoTokenizer.from_pretrained(folder),
        text.load(folder).tokenize(texts),
    )
    for each, start, end in zip(texts, offsets, offsets[1:]):
        expected = theirs([each], truncation=True)
        assert [[list(ids[start:end])], [list(types[start:end])]] == [expected.input_ids, expected.token_type_ids]


def test_the_other_version_of_tokenizers_gives_the_same_tokens(original, tmp_path):
    """transformers holds this process to 0.23; FASTOPS_TOKENIZERS names a folder with 1.x in it."""
    if not (other := os.environ.get("FASTOPS_TOKENIZERS")):
        unavailable("set FASTOPS_TOKENIZERS to where `pip install --no-deps --target` has put tokenizers 1.x")
    folders = [str(original), str(write_tiny(tmp_path, "RobertaModel")), from_hub(MINILM), from_hub(RERANKER)]
    (tmp_path / "job").write_bytes(pickle.dumps((folders, TEXTS + PAIRS)))
    code = f"""
        import json, pickle, tokenizers
        from fastops import text
        assert tokenizers.__version__.startswith("1.")
        folders, texts = pickle.load(open({str(tmp_path / "job")!r}, "rb"))
        print(json.dumps([[x.tolist() for x in text.load(folder).tokenize(texts)] for folder in folders]))
        print(json.dumps([[x.tolist() for _, x in text.freeze(folder).tokens(texts)] for folder in folders[:3]]))
    """
    ids = [[x.tolist() for x in text.load(folder).tokenize(TEXTS + PAIRS)] for folder in folders]
    spans = [[x.tolist() for _, x in text.freeze(folder).tokens(TEXTS + PAIRS)] for folder in folders[:3]]
    assert [*map(json.loads, run_python(code, env={"PYTHONPATH": other}).stdout.splitlines())] == [ids, spans]


@threaded
def test_a_large_team_tokenises_ahead_and_reads_the_texts_on_the_callers_thread(rng):
    texts = [" ".join(rng.choice(["rain", "falls", "on", "Tokyo"], rng.integers(30))) for _ in range(400)]
    predict, database = text.freeze(from_hub(MINILM)), sqlite3.connect(":memory:")  # which refuses other threads
    database.execute("create table texts (text)").executemany("insert into texts values (?)", zip(texts))
    expected, running = predict(texts), threading.active_count()
    fo.set_num_threads(8)
    seen = set()
    rows = (seen.add(threading.active_count()) or each for (each,) in database.execute("select * from texts"))
    np.testing.assert_array_equal(predict(rows), expected)
    with pytest.raises(TypeError, match="text 400 must be"):
        predict([*texts, None])
    assert max(seen) == running + 1 and threading.active_count() == running and fo.get_num_threads() == 8
    database.close()


def test_a_result_has_the_same_bits_in_any_batch_and_thread(rng):
    texts = [" ".join(rng.choice(["rain", "falls", "on", "Tokyo"], rng.integers(30))) for _ in range(120)]
    for name in MINILM, RERANKER:
        predict = text.freeze(from_hub(name))
        with ThreadPoolExecutor(3) as pool:
            np.testing.assert_array_equal([*pool.map(predict, texts)], predict(texts))


@pytest.mark.parametrize(("precision", "least"), [("int8", 0.99), ("bfloat16", 0.999)])
def test_lower_precision_keeps_the_vectors(use_form, precision, least):
    native = [name for name, form in narrow_forms.NATIVE.items() if form.precision == precision]
    use_form(native[0] if native else {"int8": "avx2_int8", "bfloat16": "avx512_bf16"}[precision])
    texts, embed = TEXTS[:5], text.freeze(from_hub(MINILM), precision=precision)
    vectors, exact = embed(texts), text.freeze(MINILM)(texts)
    assert (vectors * exact).sum(1).mean() >= least and precision in str(embed.pipeline)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(embed))(texts[3]), vectors[3])
    with pytest.raises(
        ValueError, match="text.freeze: precision must be None, 'float32', 'bfloat16' or 'int8', got 'int4'"
    ):
        text.freeze("no such model", precision="int4")


def test_any_collection_of_texts(original, capsys):
    predict, texts = text.freeze(original), ["one", "a b", "", "c"] * 400
    expected = predict(texts)
    for given in tuple(texts), np.array(texts), iter(texts), needs("pandas").Series(texts, index=range(1600, 0, -1)):
        np.testing.assert_array_equal(predict(given), expected)
    np.testing.assert_array_equal(predict("a b"), expected[1])
    np.testing.assert_array_equal(predict(np.array([["a", "b"]])), predict([["a", "b"]]))
    assert predict([]).shape == (0, 24) and expected.dtype == np.float32
    capsys.readouterr()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(predict))(texts, progress=True), expected)
    assert "1600/1600" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("texts", "error", "message"),
    [
        (["a", None], TypeError, "text 1 must be a string or a pair of strings, got None"),
        (["a", float("nan")], TypeError, "text 1 .* got nan"),
        ([("a", "b", "c")], TypeError, "text 0 must be"),
        ([b"a"], TypeError, "text 0 must be"),
        (["a", ("b", "\ud83d")], ValueError, "text 1 is not Unicode"),
        ({"a": "b"}, TypeError, "texts must be a list"),
        ({"a", "b"}, TypeError, "texts must be a list"),
        (None, TypeError, "texts must be a list"),
    ],
)
def test_bad_texts(original, texts, error, message):
    with pytest.raises(error, match=message):
        text.freeze(original)(texts)


def test_memory_does_not_grow_with_the_texts(original):
    """Newer NumPys report a result that grows in place as two arrays, so an iterable's is looked at between texts."""
    predict, listed, most = text.freeze(original), ["a b c"] * 30_000, 0

    def unsized():
        nonlocal most
        for each in listed:
            most = max(most, tracemalloc.get_traced_memory()[0])
            yield each

    predict(listed[:1000])
    tracemalloc.start()
    try:
        nbytes = predict(listed).nbytes
        peak = tracemalloc.get_traced_memory()[1]
        assert predict(unsized()).shape == (30_000, 24)
        if np.lib.NumpyVersion(np.__version__) < "2.5.0":
            assert tracemalloc.get_traced_memory()[1] < 1.25 * nbytes + 2e6
    finally:
        tracemalloc.stop()
    assert peak < nbytes + 2e6 and most < 1.25 * nbytes + 2e6


def test_a_server_plans_a_few_times_whatever_its_requests_are(original, rng):
    predict = text.freeze(original)
    with fo.profile() as report:
        for _ in range(80):
            texts = [" ".join(rng.choice([*"abc"], rng.integers(1, 30))) for _ in range(rng.integers(1, 9))]
            np.testing.assert_array_equal(predict(texts)[-1], predict(texts[-1]))
    assert plans_in(report) <= 5


def test_a_predictor_is_a_snapshot_and_a_model_copies_and_exports(original, tmp_path):
    model = text.load(original)
    predict, twin, batch = text.freeze(model), copy.deepcopy(model), model.tokenize(TEXTS)
    fo.export(tmp_path / "file", model, *model.tokenize(["a"]))
    model.norm.bias.data += 1
    for other in twin(*batch), fo.load_model(tmp_path / "file")(*batch):
        np.testing.assert_array_equal(other, predict(TEXTS))
    assert (model(*batch) != twin(*batch)).any()
    with fo.eager():
        assert_close(twin(*batch[:2]), predict(TEXTS))


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("config.json", {"model_type": "deberta"}, "model_type 'deberta' is not supported"),
        ("config.json", {"architectures": ["BertForMultipleChoice"]}, "'BertForMultipleChoice' is not"),
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key' is not supported"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"auto_map": {"AutoModel": "modeling.Mine"}}, "auto_map"),
        ("config.json", {"hidden_act": "mish"}, "activation 'mish' is not"),
        ("config.json", {"num_attention_heads": 5}, "does not divide into 5 heads"),
        ("config.json", {"hidden_size": "wide"}, "config.json"),
        ("config.json", {"num_hidden_layers": 1}, "unexpected keys 'encoder.layer.1"),
        ("config.json", {"num_hidden_layers": 3}, "missing keys 'blocks.2"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "missing keys 'classifier"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("tokenizer.json", {"model": 3}, "its tokenizer"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt_name"),
    ],
)
def test_other_models_are_refused_by_name(folder, file, settings, message):
    edit(folder / file, **settings)
    with pytest.raises(ValueError, match=message):
        text.load(folder)


@pytest.mark.parametrize(
    ("modules", "settings", "message"),
    [
        (["Pooling", "LayerNorm"], {"pooling_mode": "mean"}, "models.LayerNorm is not supported"),
        (["Pooling", "Dense"], {"pooling_mode": "mean"}, "2_Dense/config.json: 'in_features' is missing"),
        (["Pooling", "Normalize", "Normalize"], {"pooling_mode": "mean"}, "Normalize is not supported"),
        (["Pooling"], {"package": "their_own_code"}, "their_own_code.Transformer is not supported"),
        (["Pooling"], {"pooling_mode_lasttoken": True}, "pooling 'lasttoken' is not supported"),
        (["Pooling"], {"pooling_mode": ["cls", "mean"]}, "pooling 'cls and mean' is not supported"),
    ],
)
def test_other_modules_and_poolings_are_refused_by_name(folder, modules, settings, message):
    add_modules(folder, "Transformer", *modules, **settings)
    with pytest.raises(ValueError, match=message):
        text.load(folder)


def test_missing_and_damaged_files(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        text.load(tmp_path / "absent")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="could run code"):
        text.load(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(ValueError, match="config.json: Expecting"):
        text.load(folder)
    with pytest.raises(ValueError, match="no config.json"):
        text.load(tmp_path)


def test_half_precision_shards_load(folder, tmp_path):
    needs("transformers").AutoModel.from_pretrained(folder).half().save_pretrained(folder, max_shard_size="10KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    assert_close(text.freeze(folder)(TEXTS), by_transformers(folder, TEXTS), slack=3)


def test_saving_over_another_checkpoint_leaves_nothing_of_it(original, tmp_path):
    (minilm := text.load(from_hub(MINILM))).save_pretrained(tmp_path)
    _, found = needs("transformers").AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    np.testing.assert_array_equal(text.freeze(tmp_path)(TEXTS), text.freeze(minilm)(TEXTS))
    (model := text.load(original)).save_pretrained(tmp_path)
    np.testing.assert_array_equal(text.freeze(tmp_path)(TEXTS), text.freeze(model)(TEXTS))
    model.extra = fo.FC(2, 2)
    with pytest.raises(ValueError, match="no place for 'extra.weight'"):
        model.save_pretrained(tmp_path)


def test_it_runs_without_pytorch_and_transformers(original):
    run_python(f"""
        import sys
        sys.modules.update(torch=None, transformers=None)
        from fastops import text
        assert text.freeze({str(original)!r})(["one"]).shape == (1, 24)
    """)
