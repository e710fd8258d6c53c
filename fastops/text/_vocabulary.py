"""A checkpoint's tokenizer as the contents of a tokenizer.json, which is what all versions of `tokenizers` agree on.

As in transformers 5, a tokenizer's class decides how texts are normalised, split and framed, and takes only the
vocabulary from the checkpoint's own tokenizer.json. The generic classes take that file as it is.
"""

from typing import Any, NamedTuple

from fastops.text._checkpoint import Checkpoint, check_plain
from fastops.text._families import Config


class Kind(NamedTuple):
    model: str | None  # of `tokenizers`; None takes the file's
    special_tokens: dict[str, str]
    has_types: bool = False  # it tells the texts of a pair apart, unless `model_input_names` says otherwise


_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA_TOKENS = dict(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
GENERIC, UNIGRAM = Kind(None, {}), Kind("Unigram", _ROBERTA_TOKENS)
MPNET = Kind("WordPiece", {**_ROBERTA_TOKENS, "unk": "[UNK]"})
KINDS = {  # by class, without "Tokenizer" and "Fast"
    **dict.fromkeys(
        ["Bert", "Electra", "LayoutLM", "MobileBert", "SqueezeBert"], Kind("WordPiece", _BERT_TOKENS, True)
    ),
    "DistilBert": Kind("WordPiece", _BERT_TOKENS),
    "MPNet": MPNET,
    **dict.fromkeys(["Roberta", "Bart", "Longformer"], Kind("BPE", _ROBERTA_TOKENS)),
    "XLMRoberta": UNIGRAM,
    "Camembert": UNIGRAM,
    **dict.fromkeys(["PreTrained", "PythonBackend", "TokenizersBackend", "ModernBert"], GENERIC),
}
CAMEMBERT_EXTRAS = ["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"]
# These would change the tokens. transformers takes no notice of any other setting that is not read below.
REFUSED: Config = dict.fromkeys([
    "auto_map", "fast_tokenizer_files", "fix_mistral_regex", "gguf_file", "init_inputs", "merges", "post_processor",
    "sanitize_control_tokens", "split_special_tokens", "tokenizer_object", "tokenizer_truncation", "vocab",
])  # fmt: skip


class Description(NamedTuple):
    spec: Config  # without padding or truncation
    has_types: bool
    cuts_left: bool
    max_length: float | None


def describe(checkpoint: Checkpoint, refuses: bool) -> Description:
    """What a pickle holds has been accepted before, so it `refuses` nothing."""
    settings, file = checkpoint.json("tokenizer_config.json"), checkpoint.json("tokenizer.json")
    if "added_tokens_decoder" not in settings:
        settings |= checkpoint.json("special_tokens_map.json")
    given = settings.get("tokenizer_class") or checkpoint.json("config.json").get("tokenizer_class")
    name = (given or checkpoint.family.stem).removesuffix("Fast").removesuffix("Tokenizer")
    kind, stored = KINDS.get(name), _model_type(file)
    if refuses:
        check_plain(settings, REFUSED)
        if kind is None or (file and kind.model not in (None, stored)):
            raise ValueError(f"tokenizer_class {given or name!r} is not supported{f' with {stored}' if kind else ''}")
    kind = kind if kind and (not file or kind.model == stored) else GENERIC
    model = _model(kind, file["model"] if file else _from_vocabulary(checkpoint, kind, name), settings, name)
    added = _added_tokens(checkpoint, kind, settings, file, _ids_in(model), name)
    spec = {**(file if kind is GENERIC else _pipeline(kind, settings, file, added)), "model": model}
    spec |= {"added_tokens": [*added.values()], "padding": None, "truncation": None}
    if checkpoint.sentence_settings().get("do_lower_case"):  # after added tokens are found, so [SEP] stays one
        spec["normalizer"] = _sequence([{"type": "Lowercase"}, *_normalizers(spec)], "normalizers")
    side = settings.get("truncation_side") or (file.get("truncation") or {}).get("direction", "right")
    inputs = settings.get("model_input_names", ["token_type_ids"] if kind.has_types else [])
    length = settings.get("model_max_length", settings.get("max_len"))
    return Description(spec, "token_type_ids" in inputs, side.lower() == "left", length)


def _model_type(file: Config) -> str | None:
    """Old files leave it out."""
    model = file.get("model") or {}
    guess = "BPE" if "merges" in model else "Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"
    return model.get("type", guess) if file else None


def _from_vocabulary(checkpoint: Checkpoint, kind: Kind, name: str) -> Config:
    files = checkpoint.files
    if kind.model == "WordPiece" and "vocab.txt" in files:
        lines = files["vocab.txt"].decode().removesuffix("\n").split("\n")
        return {"vocab": {line.rstrip(): index for index, line in enumerate(lines)}}
    if kind.model == "BPE" and {"vocab.json", "merges.txt"} <= files.keys():
        merges = [
            line.decode() for line in files["merges.txt"].splitlines() if line and not line.startswith(b"#version")
        ]
        return {"vocab": checkpoint.json("vocab.json"), "merges": merges}
    raise ValueError(f"there is no tokenizer.json, and no vocabulary from which a {name}Tokenizer could be made")


def _model(kind: Kind, stored: Config, settings: Config, name: str) -> Config:
    if kind is GENERIC:
        return stored
    model, unknown = {"type": kind.model, "vocab": stored["vocab"]}, _special(kind, settings, "unk")
    if kind.model == "WordPiece":
        return dict(model, unk_token=unknown, continuing_subword_prefix="##", max_input_chars_per_word=100)
    if kind.model == "BPE":
        return dict(model, merges=stored["merges"])
    return dict(model, unk_id=_ids_in(model).get(unknown, 0) if name == "Camembert" else 3, byte_fallback=False)


def _ids_in(model: Config) -> dict[str, int]:
    vocabulary = model["vocab"]
    return vocabulary if isinstance(vocabulary, dict) else {piece: at for at, (piece, _) in enumerate(vocabulary)}


def _special(kind: Kind, settings: Config, role: str) -> str:
    return _token(settings.get(f"{role}_token") or kind.special_tokens[role], True)["content"]


def _token(given: Any, special: bool) -> Config:
    """A token, from its text or from a dict that may leave out settings."""
    given = {"content": given} if isinstance(given, str) else given
    special = special or given.get("special", False)
    defaults = dict(single_word=False, lstrip=False, rstrip=False, normalized=not special)
    return {"content": given["content"], **{key: given.get(key, x) for key, x in defaults.items()}, "special": special}


def _added_tokens(
    checkpoint: Checkpoint, kind: Kind, settings: Config, file: Config, ids: dict[str, int], name: str
) -> dict[str, Config]:
    """By their texts. As in `tokenizers`, one outside the vocabulary takes the next id, whatever its file says."""
    named: Config = {f"{role}_token": text for role, text in kind.special_tokens.items()}
    if name in ("Camembert", "MPNet"):
        named["mask_token"] = {"content": named["mask_token"], "lstrip": True}
    named |= {key: x for key, x in settings.items() if key.endswith("_token") and not isinstance(x, bool)}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    extra = CAMEMBERT_EXTRAS if extra is None and name == "Camembert" else extra or []
    special = [_token(x, True) for x in (*named.values(), *(extra.values() if isinstance(extra, dict) else extra)) if x]
    in_file = {token["id"]: _token(token, False) for token in file.get("added_tokens", ())}
    if "added_tokens_decoder" in settings:
        listed = {int(index): _token(token, False) for index, token in settings["added_tokens_decoder"].items()}
    else:
        texts = {token["content"] for token in special}
        listed = {
            at: _token(text, text in texts) for text, at in checkpoint.json("added_tokens.json").items()
        } | in_file
    tokens = {token["content"]: token for token in in_file.values()} if kind is GENERIC else {}
    tokens |= {listed[index]["content"]: listed[index] for index in sorted(listed)}
    for token in special:
        tokens.setdefault(token["content"], token)
    new = {text: len(ids) + place for place, text in enumerate(text for text in tokens if text not in ids)}
    return {text: {"id": new[text] if text in new else ids[text], **token} for text, token in tokens.items()}


def _pipeline(kind: Kind, settings: Config, file: Config, added: dict[str, Config]) -> Config:
    """All of a class's tokenizer but its model and its added tokens."""
    first, last = (_special(kind, settings, role) for role in (("bos", "eos") if kind is UNIGRAM else ("cls", "sep")))
    ends = {"cls": [first, added[first]["id"]], "sep": [last, added[last]["id"]]}
    spaces = dict(add_prefix_space=settings.get("add_prefix_space", kind is UNIGRAM), trim_offsets=True)
    normalizer, splitter, frame = None, dict(spaces, type="ByteLevel"), dict(ends, **spaces, type="RobertaProcessing")
    if kind.model == "WordPiece":
        normalizer = dict(
            type="BertNormalizer", clean_text=True, handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"), lowercase=settings.get("do_lower_case", True),
        )  # fmt: skip
        splitter, frame = {"type": "BertPreTokenizer"}, frame if kind is MPNET else dict(ends, type="BertProcessing")
    elif kind is UNIGRAM:
        normalizer = next((each for each in _normalizers(file) if each["type"] == "Precompiled"), None)
        scheme = "always" if spaces["add_prefix_space"] else "never"
        marker = dict(type="Metaspace", replacement="▁", prepend_scheme=scheme, split=True)
        splitter = _sequence([{"type": "WhitespaceSplit"}, marker], "pretokenizers")
    return dict(version="1.0", normalizer=normalizer, pre_tokenizer=splitter, post_processor=frame, decoder=None)


def _normalizers(spec: Config) -> list[Config]:
    normalizer = spec.get("normalizer")
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _sequence(steps: list[Config], key: str) -> Config:
    return {"type": "Sequence", key: steps}
