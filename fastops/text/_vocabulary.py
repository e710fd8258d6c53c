"""A checkpoint's tokenizer as the contents of a tokenizer.json, which is what all versions of `tokenizers` agree on."""

from typing import Any

from fastops.text._checkpoint import Checkpoint
from fastops.text._families import Config

# The classes whose work a tokenizer.json can describe; each also has a twin whose name ends in Fast.
WORD_PIECES, BYTE_PAIRS = ("BertTokenizer", "DistilBertTokenizer"), ("RobertaTokenizer",)
NORMALISING = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}


def describe(checkpoint: Checkpoint) -> Config:
    """Without padding or truncation. As in transformers, tokenizer_config.json has the last word."""
    settings = {**checkpoint.json("special_tokens_map.json"), **checkpoint.json("tokenizer_config.json")}
    if settings.get("auto_map"):
        raise ValueError(f"auto_map = {settings['auto_map']!r} is not supported")
    spec = checkpoint.json("tokenizer.json") or _from_vocabulary(checkpoint, settings)
    if (spec.get("normalizer") or {}).get("type") == "BertNormalizer":
        spec["normalizer"].update({field: settings[key] for key, field in NORMALISING.items() if key in settings})
    if (spec.get("pre_tokenizer") or {}).get("type") == "ByteLevel" and "add_prefix_space" in settings:
        spec["pre_tokenizer"]["add_prefix_space"] = settings["add_prefix_space"]
    added = {index: _token(text, index, False) for text, index in checkpoint.json("added_tokens.json").items()}
    added.update((token["id"], token) for token in spec.get("added_tokens", ()))
    added.update(
        (int(i), _token(token, int(i), False)) for i, token in settings.get("added_tokens_decoder", {}).items()
    )
    return {**spec, "added_tokens": [added[index] for index in sorted(added)], "padding": None, "truncation": None}


def _token(given: Any, index: int, special: bool) -> Config:
    """From its text, or from a dict that may leave out settings."""
    given = {"content": given} if isinstance(given, str) else given
    token = dict(single_word=False, lstrip=False, rstrip=False, normalized=not special, special=special)
    return {
        "id": index,
        "content": given["content"],
        **{key: given.get(key, default) for key, default in token.items()},
    }


def _from_vocabulary(checkpoint: Checkpoint, settings: Config) -> Config:
    files = checkpoint.files
    kind = (settings.get("tokenizer_class") or f"{checkpoint.family.stem}Tokenizer").removesuffix("Fast")
    if kind in WORD_PIECES and "vocab.txt" in files:
        vocabulary = {line.decode(): index for index, line in enumerate(files["vocab.txt"].splitlines())}
    elif kind in BYTE_PAIRS and {"vocab.json", "merges.txt"} <= files.keys():
        vocabulary = checkpoint.json("vocab.json")
    else:
        raise ValueError(f"there is no tokenizer.json, and no vocabulary from which a {kind} could be made")
    special = {}
    for role, default in (_BERT_TOKENS if kind in WORD_PIECES else _ROBERTA_TOKENS).items():
        token = _token(settings.get(f"{role}_token") or default, 0, True)
        special[role] = {**token, "id": vocabulary[token["content"]]}
    ends = {role: [special[role]["content"], special[role]["id"]] for role in ("sep", "cls")}
    spec: Config = {"version": "1.0", "added_tokens": [*special.values()], "normalizer": None, "decoder": None}
    if kind in WORD_PIECES:
        pieces = dict(unk_token=special["unk"]["content"], continuing_subword_prefix="##", max_input_chars_per_word=100)
        cleaning = dict(clean_text=True, handle_chinese_chars=True, strip_accents=None, lowercase=True)
        return spec | {
            "normalizer": dict(cleaning, type="BertNormalizer"),
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": dict(pieces, type="WordPiece", vocab=vocabulary),
            "post_processor": dict(ends, type="BertProcessing"),
        }
    merges = [line.decode() for line in files["merges.txt"].splitlines() if line and not line.startswith(b"#version")]
    spaces = dict(add_prefix_space=False, trim_offsets=True)
    return spec | {
        "pre_tokenizer": dict(spaces, type="ByteLevel"),
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "post_processor": dict(ends, **spaces, type="RobertaProcessing"),
    }
