"""Results for each token: vectors, tags and answers, with their places in the text."""

import pickle

import numpy as np
import pytest
from checkpoints import FAMILIES, MINILM, PAIRS, TEXTS, edit, from_hub, large, tokens_by_transformers, write_tiny
from helpers import assert_close, needs, unavailable

import fastops as fo
import fastops.functional as F

needs("tokenizers")
from fastops import text  # noqa: E402


def assert_rows_are(found, expected, slack=3):
    for (values, spans), (wanted, places) in zip(found, expected, strict=True):
        assert_close(values, wanted, slack=slack)
        np.testing.assert_array_equal(spans, places)


@pytest.mark.parametrize("head", ["", "ForTokenClassification", "ForQuestionAnswering"])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "Camembert"])
def test_rows_and_spans_are_those_of_transformers(tmp_path, family, head):
    predict = text.freeze(folder := write_tiny(tmp_path, family + (head or "Model")))
    assert_rows_are(predict.tokens(TEXTS + PAIRS), expected := [*tokens_by_transformers(folder, TEXTS + PAIRS, head)])
    if head:
        assert predict.labels == (["start", "end"] if "Answer" in head else ["LABEL_0", "LABEL_1"])
        assert_rows_are(
            [*predict(TEXTS[:2]), predict(TEXTS[3]), predict(PAIRS[0])], [expected[at] for at in (0, 1, 3, 8)]
        )


@pytest.mark.parametrize(
    ("name", "head"),
    [
        pytest.param("dslim/bert-base-NER", "ForTokenClassification", marks=large),
        pytest.param("distilbert/distilbert-base-cased-distilled-squad", "ForQuestionAnswering", marks=large),
    ],
)
def test_real_checkpoints_match_transformers(name, head):
    texts = [*TEXTS[:5], *PAIRS[:4]]
    assert_rows_are(text.freeze(name)(texts), tokens_by_transformers(from_hub(name), texts, head), slack=20)


@pytest.mark.parametrize("name", [MINILM, "BertModel", "RobertaModel", "XLMRobertaModel"])
def test_without_the_librarys_offsets_spans_are_the_same(tmp_path, name):
    tokenizer = text.load(from_hub(name) if name == MINILM else write_tiny(tmp_path, name))._tokenizer
    if not hasattr(tokenizer._encode("a"), "offsets"):
        unavailable("needs tokenizers 0.23, which has offsets")
    odd = [
        "🙂abc abc ☃,☃ 龘龘 x [UNK] <unk> ## ##a",
        "ﬁne İzmir STRASSE straße ΟΔΟΣ ½ ｆｕｌｌ a\u200bb",
        " a  b\r\n\r\nd ",
    ]
    for each in *TEXTS, *odd:
        found = tokenizer._encode(each)
        assert tokenizer._aligner.spans(each, found.ids) == found.offsets, each


def test_spans_count_from_the_texts_start_whatever_is_cut_or_put_before_it(tmp_path):
    edit((folder := write_tiny(tmp_path, "BertModel")) / "tokenizer_config.json", truncation_side="left")
    predict = pickle.loads(pickle.dumps(text.freeze(folder, max_length=6)))
    assert predict.tokens("a " * 5000 + "one b")[1][-3:].tolist() == [[10_000, 10_003], [10_004, 10_005], [0, 0]]
    assert predict.tokens("one b", prompt="q ")[1].tolist() == [[0, 0], [0, 0], [0, 3], [4, 5], [0, 0]]


@pytest.mark.parametrize("architecture", ["MPNetForTokenClassification", "ModernBertForQuestionAnswering"])
def test_a_head_is_fine_tuned_and_saved(tmp_path, architecture):
    model = text.load(write_tiny(tmp_path / "first", architecture, initializer_range=0.02)).train()
    texts = ["x y y x", "y x", "y y x y x x"]
    ids, *rest = model.tokenize(texts)
    tags = np.isin(ids, model.tokenize("x")[0][1]).astype(int)
    step = fo.train_step(lambda *batch: F.cross_entropy(model(*batch), tags), fo.Adam(model.parameters(), 0.01))
    for _ in range(40):
        step(ids, *rest)
    model.save_pretrained(saved := tmp_path / "second")
    found = text.freeze(saved)(texts)
    assert np.concatenate([values for values, _ in found]).argmax(1).tolist() == tags.tolist()
    assert_rows_are(found, tokens_by_transformers(saved, texts, architecture[architecture.index("For") :]))
