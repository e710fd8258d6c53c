"""Tiny checkpoints of each family, as transformers writes them, and what it makes of texts."""

import json
import os
import string

import numpy as np
import pytest
from helpers import needs, unavailable

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FAMILIES = ["Bert", "DistilBert", "Roberta", "XLMRoberta", "Camembert", "MPNet", "ModernBert"]
TEXTS = [
    "A man is playing the guitar.",
    "",
    "  \t\n",
    "Příliš žluťoučký kůň, 東京は雨です, Привет, مرحبا, 🙂\0!",
    "a [SEP] and a <pad> and a <mask> that are written out",
    "one more word, " * 1000,
    "x" * 20_000 + " and then some",
    " " * 20_000 + "late",
]
PAIRS = [("how tall?", "Very tall."), ("", ""), ("short", "a b " * 300), ("c d " * 300, "short")]
PAIRS += [("a " * first, "b " * second) for first, second in [(700, 800), (800, 700), (30, 30)]]
SIZES = dict(
    hidden_size=24, num_hidden_layers=2, num_attention_heads=3, max_position_embeddings=42, initializer_range=0.4
)
large = pytest.mark.skipif(not os.environ.get("FASTOPS_TEST_HUGE"), reason="a large download; set FASTOPS_TEST_HUGE=1")


def write_tiny(folder, architecture, **settings):
    """With only a vocabulary, and no tokenizer.json, except in the families that use SentencePiece."""
    transformers, torch = needs("transformers"), needs("torch")
    folder.mkdir(exist_ok=True)
    if architecture.startswith(("XLMRoberta", "Camembert")):
        words = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁one", "東", ",", *string.ascii_letters, "<mask>"]
        maker = transformers.XLMRobertaTokenizer if "XLM" in architecture else transformers.CamembertTokenizer
        tokenizer = maker(vocab=[(word, -1.0) for word in words])
        tokenizer.save_pretrained(folder)
        words = tokenizer.get_vocab()  # with the special tokens that it adds
    elif "Roberta" in architecture or "Modern" in architecture:
        merges = ["o n", "on e", "Ġ a", "o r"]
        letters = sorted(needs("tokenizers").pre_tokenizers.ByteLevel.alphabet())
        words = ["<s>", "<pad>", "</s>", "<unk>", *letters, *(pair.replace(" ", "") for pair in merges), "<mask>"]
        (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")
        if "Modern" in architecture:
            tokenizer = transformers.RobertaTokenizer.from_pretrained(folder).backend_tokenizer
            named = dict(cls_token="<s>", pad_token="<pad>", sep_token="</s>")
            transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
            edit(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
            specials = dict(bos_token_id=0, cls_token_id=0, pad_token_id=1, eos_token_id=2, sep_token_id=2)
            settings = dict(specials, local_attention=8, global_attn_every_n_layers=2, num_hidden_layers=3) | settings
    else:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        words = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>"] if "MPNet" in architecture else words
        words += ["one", "東", ",", *string.ascii_letters]
        words += [f"##{letter}" for letter in string.ascii_lowercase]
        (folder / "vocab.txt").write_text("\n".join([*words, ""]), "utf-8")
    edit(folder / "tokenizer_config.json", model_max_length=40)
    kind, inner = getattr(transformers, architecture), "hidden_dim" if "Distil" in architecture else "intermediate_size"
    torch.manual_seed(0)
    model = kind(kind.config_class(vocab_size=len(words), **{**SIZES, inner: 37, **settings}))
    for parameter in model.parameters():  # ones and zeros would hide a mix-up
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def edit(path, **settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({**(json.loads(path.read_bytes()) if path.exists() else {}), **settings}))


def add_modules(folder, *kinds, package="sentence_transformers.models", **pooling):
    modules = [{"type": f"{package}.{kind}", "path": f"{at}_{kind}" * bool(at)} for at, kind in enumerate(kinds)]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit(folder / "1_Pooling/config.json", **pooling)


def from_hub(name):
    try:
        patterns = ["config.json", "1_Pooling/*", "modules.json", "sentence_*", "tok*", "*.txt", "model.safetensors"]
        return needs("huggingface_hub").snapshot_download(name, allow_patterns=patterns)
    except OSError as error:
        unavailable(f"cannot download {name}: {error}")


def by_transformers(folder, texts, classifies=False, pooling="mean", normalises=False, max_length=None):
    transformers, torch = needs("transformers"), needs("torch")
    kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), kind.from_pretrained(folder).float()
    results = []
    for text in texts:
        with torch.no_grad():
            y = model(**tokenizer([text], truncation=True, max_length=max_length, return_tensors="pt"))[0][0].numpy()
        y = y if classifies else y[0] if pooling == "first" else getattr(y, pooling)(0)
        results.append(y / np.linalg.norm(y) if normalises else y)
    return np.array(results)


def tokens_by_transformers(folder, texts, head=""):
    """Each text's rows and their spans."""
    transformers, torch = needs("transformers"), needs("torch")
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text in texts:
        batch = tokenizer([text], truncation=True, return_offsets_mapping=True, return_tensors="pt")
        spans = batch.pop("offset_mapping")[0].numpy()
        with torch.no_grad():
            y = model(**batch)
        yield (torch.stack(y[:2], 2) if head == "ForQuestionAnswering" else y[0])[0].numpy(), spans
