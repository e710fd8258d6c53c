"""Each setting of a text checkpoint is followed or refused, and saving one loses nothing."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoints import FAMILIES, MINILM, PAIRS, TEXTS, add_modules, by_transformers, edit, from_hub, write_tiny
from helpers import assert_close, link, needs, on_posix, run_python

import fastops as fo
from fastops._support import system

needs("tokenizers")
from fastops import text  # noqa: E402

ODD_TEXTS = [*TEXTS[:5], "One [SEP] one,oneOne [NEW] <x> <s>NOTUSED a  <mask> b", "a b c " * 50 + "z", *PAIRS[:4]]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    transformers, folders = needs("transformers"), {}
    for family in FAMILIES:
        folders[family] = folder = write_tiny(tmp_path_factory.mktemp(family), f"{family}Model")
        if not (folder / "tokenizer.json").exists():
            transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folders


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals["Bert"], tmp_path / "bert")


def assert_tokens_are(theirs, model, texts):
    ids, offsets, types = model.tokenize(texts)
    for each, start, end in zip(texts, offsets, offsets[1:]):
        expected = theirs([each], truncation=True)
        assert ids[start:end].tolist() == expected.input_ids[0], each
        if model.design.types > 1 and model.design.padding_id == 0:
            assert types[start:end].tolist() == expected.get("token_type_ids", [[0] * (end - start)])[0]


LEFT = dict(direction="Left", max_length=9, strategy="LongestFirst", stride=0)
SETTINGS = [
    {},
    {"tokenizer_config.json": {"model_input_names": ["input_ids", "attention_mask"]}},
    {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False}},
    {"tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "model_input_names": ["token_type_ids"]}},
    {"tokenizer_config.json": {"additional_special_tokens": ["one", "[NEW]"], "extra_special_tokens": {}}},
    {"tokenizer_config.json": {"extra_special_tokens": ["one", "<x>"]}},
    {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "<x>"}, "audio_token": "one"}},
    {"tokenizer_config.json": {"sep_token": ",", "eos_token": ",", "add_bos_token": False}},
    {"tokenizer_config.json": {"add_prefix_space": True}},
    {"tokenizer_config.json": {"add_prefix_space": False}},
    {"tokenizer_config.json": {"added_tokens_decoder": {"9000": {"content": "[NEW]", "lstrip": True}}}},
    {"tokenizer_config.json": {"do_basic_tokenize": False, "never_split": ["one,"], "padding_side": "left"}},
    {"special_tokens_map.json": {"additional_special_tokens": ["one"], "mask_token": {"content": "<", "lstrip": True}}},
    {"added_tokens.json": {"[NEW]": 9001, "<x>": 9000}},
    {"tokenizer.json": {"truncation": LEFT}},
    {"tokenizer.json": {"truncation": LEFT}, "tokenizer_config.json": {"truncation_side": "right"}},
    {"tokenizer.json": {"normalizer": {"type": "NFKD"}, "pre_tokenizer": {"type": "Whitespace"}}},
    {"config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}, "tokenizer.json": {"normalizer": None}},
]  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES[:-1])  # ModernBERT's tokenizer has no class of its own
@pytest.mark.parametrize("files", SETTINGS, ids=map(str, range(len(SETTINGS))))
def test_tokens_are_those_of_transformers(originals, tmp_path, family, files):
    folder = shutil.copytree(originals[family], tmp_path / "copy")
    for name, settings in files.items():
        edit(folder / name, **settings)
    assert_tokens_are(needs("transformers").AutoTokenizer.from_pretrained(folder), text.load(folder), ODD_TEXTS)


def test_lowering_for_sentence_transformers_leaves_special_tokens(folder):
    add_modules(folder, "Transformer", "Pooling", pooling_mode="mean")
    theirs = needs("transformers").AutoTokenizer.from_pretrained(folder, strip_accents=False)
    edit(folder / "tokenizer_config.json", do_lower_case=False)
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    assert_tokens_are(theirs, text.load(folder), ODD_TEXTS)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("1_Pooling/config.json", {"output_dimension": 3}),
        ("2_Normalize/config.json", {"module_output_name": "other"}),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}),
        ("sentence_bert_config.json", {"module_output_name": "other"}),
        ("sentence_bert_config.json", {"processor_kwargs": {"do_lower_case": False}}),
        ("sentence_bert_config.json", {"config_kwargs": {"num_hidden_layers": 1}}),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method_output_name": "pooler_output"}}}),
        ("sentence_roberta_config.json", {"a_future_setting": 1}),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
        ("config_sentence_transformers.json", {"truncate_dim": 0}),
        ("config_sentence_transformers.json", {"default_prompt_name": "other", "prompts": {"query": "q: "}}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("tokenizer_config.json", {"tokenizer_class": "DebertaTokenizer"}),
        ("tokenizer_config.json", {"tokenizer_class": "RobertaTokenizer"}),
        ("config.json", {"is_causal": True}),
        ("adapter_config.json", {"adapter_config": 1}),
    ],
)
def test_what_is_not_followed_is_refused_by_name(folder, file, settings):
    add_modules(folder, "Transformer", "Pooling", "Normalize", pooling_mode="mean")
    edit(folder / file, **settings)
    with pytest.raises(ValueError, match=next(iter(settings))):
        text.load(folder)


def test_harmless_settings_and_other_names_load(folder):
    add_modules(folder, "Transformer", "Pooling", embedding_dimension=24, pooling_mode="mean", include_prompt=True)
    modality = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    edit(folder / "sentence_bert_config.json", modality_config=modality, module_output_name="token_embeddings")
    edit(folder / "config_sentence_transformers.json", default_prompt_name="plain", prompts={"plain": "", "q": "q: "})
    edit(folder / "config.json", hidden_act="swish")
    assert_close(text.freeze(folder)(TEXTS), by_transformers(folder, TEXTS), slack=3)


def test_a_tokenizers_file_may_leave_out_its_optional_parts(originals, tmp_path):
    path = shutil.copytree(originals["ModernBert"], tmp_path / "copy") / "tokenizer.json"
    path.write_text(json.dumps({key: x for key, x in json.loads(path.read_bytes()).items() if "processor" not in key}))
    assert_tokens_are(needs("transformers").AutoTokenizer.from_pretrained(path.parent), text.load(path.parent), ["a b"])


def test_a_tuple_of_two_is_a_classifiers_pair(folder, tmp_path):
    rerank = text.freeze(write_tiny(tmp_path / "reranker", "BertForSequenceClassification", num_labels=1))
    np.testing.assert_array_equal(rerank(("a b", "c")), rerank([("a b", "c")])[0])
    assert text.freeze(folder)(("a b", "c")).shape == (2, 24)


def test_max_length_can_be_assigned(folder):
    embed, other = text.freeze(model := text.load(folder)), text.freeze(model)
    embed.max_length = 12
    for each in embed, pickle.loads(pickle.dumps(embed)):
        assert_close(each(TEXTS + PAIRS), by_transformers(folder, TEXTS + PAIRS, max_length=12), slack=3)
    for name, value, error in (
        ("max_length", 43, ValueError),
        ("max_length", "9", TypeError),
        ("max_seq_length", 9, AttributeError),
    ):
        with pytest.raises(error, match="max_length"):
            setattr(embed, name, value)
    assert (embed.max_length, other.max_length, model.max_length) == (12, 40, 40)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta"])
def test_a_long_run_is_not_read_to_its_end(originals, tmp_path, monkeypatch, family, side):
    edit(
        (folder := shutil.copytree(originals[family], tmp_path / "copy")) / "tokenizer_config.json",
        truncation_side=side,
    )
    model, lengths = text.load(folder), []
    texts = [f"a {run * 50_000} one{run * 50_000}, b" for run in ("x", "xyZ", " ", " \n", "\0", "e\u0301")]
    encode = (kind := type(model._tokenizer))._encode
    monkeypatch.setattr(kind, "_encode", lambda self, part: lengths.append(len(part)) or encode(self, part))
    theirs = needs("transformers").AutoTokenizer.from_pretrained(folder)
    assert_tokens_are(theirs, model, texts if family == "Bert" else texts[2:4])
    assert max(lengths) < 10_000


def test_offline_a_cache_without_modules_json_is_not_trusted(tmp_path):
    cached = Path(from_hub(MINILM))
    snapshot = tmp_path / cached.parents[1].name / "snapshots" / cached.name
    shutil.copytree(cached.parents[1] / "refs", snapshot.parents[1] / "refs")
    snapshot.mkdir(parents=True)
    for name in "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json":
        link(snapshot / name, cached / name)
    code = f"from fastops import text; print(text.freeze({MINILM!r}).max_length)"
    result = run_python(code, env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}, check=False)
    assert "whether" in result.stderr and "modules.json" in result.stderr
    text.load(MINILM)
    assert run_python(code, env={"HF_HUB_OFFLINE": "1"}).stdout == "256\n"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_saving_leaves_the_users_files_alone(originals, folder, tmp_path):
    mine = {"1_baseline/config.json": b"{}", "vocab.json": b"{}", "merges.txt": b"mine", "model-old.safetensors": b"x"}
    (folder / "1_baseline").mkdir()
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    (model := text.load(folder)).save_pretrained(folder)
    model.save_pretrained(tmp_path / "other")
    assert mine.items() <= contents(folder).items() and mine.keys().isdisjoint(contents(tmp_path / "other"))
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.json").write_text('{"learning_rate": 0.1}')
    for each, place, name in (
        (text.load(originals["Roberta"]), folder, "merges.txt"),
        (model, tmp_path / "project", "config"),
    ):
        before = contents(place)
        with pytest.raises(FileExistsError, match=name):
            each.save_pretrained(place)
        assert contents(place) == before


def test_saving_replaces_links_and_shards(folder, tmp_path):
    model, linked = text.load(folder), tmp_path / "linked"
    needs("transformers").AutoModel.from_pretrained(folder).save_pretrained(folder, max_shard_size="10KB")
    linked.mkdir()
    for path in folder.iterdir():
        link(linked / path.name, os.path.relpath(path, linked))
    before = contents(folder)
    model.norm.bias.data += 1
    model.save_pretrained(linked)
    assert contents(folder) == before and not any(path.is_symlink() or path.is_dir() for path in linked.iterdir())
    assert [path.name for path in linked.glob("model*")] == ["model.safetensors"]
    np.testing.assert_array_equal(text.freeze(linked)(TEXTS), text.freeze(model)(TEXTS))


def test_a_save_without_links_that_was_killed_is_finished_by_the_next_load(originals, folder, tmp_path, monkeypatch):
    new, replace = text.load(originals["Roberta"]), os.replace

    def killing(source, target):
        if target == folder / "config.json":
            shutil.copytree(folder, tmp_path / "killed")
        replace(source, target)

    monkeypatch.setattr(system, "RENAMES_LINKS", False), monkeypatch.setattr(os, "replace", killing)
    new.save_pretrained(folder)
    assert not (tmp_path / "killed/config.json").exists()
    np.testing.assert_array_equal(text.freeze(tmp_path / "killed")(TEXTS), text.freeze(new)(TEXTS))
    assert contents(tmp_path / "killed") == contents(folder)


@on_posix
@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_save_leaves_the_old_checkpoint_or_the_new(originals, folder, tmp_path, monkeypatch, killed):
    """A kill is a copy of the folder as it is before each change of a name."""
    add_modules(folder, "Transformer", "Pooling", pooling_mode="cls")
    (folder / "vocab.txt").rename(tmp_path / "stored")
    (folder / "vocab.txt").symlink_to("../stored")
    new, old_files, moments = text.load(originals["Roberta"]), contents(folder), []
    new.save_pretrained(tmp_path / "new")
    either, replace = [old_files, contents(tmp_path / "new")], os.replace

    def interrupt(*arguments):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments)), symlinks=True))
        if not killed and len(moments) == allowed:
            raise KeyboardInterrupt
        replace(*arguments)

    monkeypatch.setattr(os, "replace", interrupt)
    for allowed in [0] if killed else [1, 4, 9]:
        allowed += len(moments)
        with pytest.raises(KeyboardInterrupt) if not killed else monkeypatch.context():
            new.save_pretrained(folder)
        assert contents(folder) == either[killed] and (killed or (folder / "vocab.txt").is_symlink())
    monkeypatch.undo()
    found = [{name: x for name, x in contents(each).items() if not name.startswith(".")} for each in moments]
    assert all(each in either for each in found) and (not killed or found[0] != found[-1])
    for moment in moments[1::5]:
        text.load(moment).save_pretrained(moment)
        assert not any(path.is_symlink() or path.name.startswith(".") for path in moment.iterdir())


def test_a_new_classifier_of_one_output_opens_in_transformers(tmp_path):
    folder = write_tiny(tmp_path, "BertForSequenceClassification", problem_type="single_label_classification")
    (model := text.load(folder)).classifier = fo.FC(24, 1)
    model.save_pretrained(folder)
    assert "problem_type" not in json.loads((folder / "config.json").read_text())
    assert_close(by_transformers(folder, TEXTS, True), text.freeze(model)(TEXTS), slack=3)
