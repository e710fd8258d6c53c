"""What each family calls the encoder's layers and settings, in transformers' files."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from fastops.text._encoder import Modern

Config = dict[str, Any]

_EMBEDDINGS = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_BERT_BLOCK = {
    **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
    "attended": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "norm": "output.LayerNorm",
}
_DISTILBERT_BLOCK = {
    **{name: f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
    "attended": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "expand": "ffn.lin1",
    "contract": "ffn.lin2",
    "norm": "output_layer_norm",
}
_MPNET_BLOCK = _BERT_BLOCK | {name: f"attention.attn.{name[0]}" for name in ("query", "key", "value")}
_MPNET_BLOCK |= {"attended": "attention.attn.o", "attention_norm": "attention.LayerNorm"}
_MODERN_BLOCK = dict(
    attention_norm="attn_norm", projections="attn.Wqkv", attended="attn.Wo", norm="mlp_norm", expand="mlp.Wi",
    contract="mlp.Wo",
)  # fmt: skip
LAYER_TYPES = "full_attention", "sliding_attention"
TASKS = {"ForSequenceClassification": "texts", "ForTokenClassification": "tokens", "ForQuestionAnswering": "answers"}
POOLER = "pooler.dense"
# Heads for pretraining, and tables of constants.
UNUSED = re.compile(
    r"(cls|lm_head|vocab_\w+|pre_classifier|classifier|pooler|qa_outputs|head|decoder)\..*"
    r"|embeddings\.(position|token_type)_ids"
)


class Family(NamedTuple):
    stem: str  # of its class names
    prefix: str  # of the encoder's keys, beside a head
    blocks: str
    block: dict[str, str]
    head: dict[str, str]  # of a classifier of texts
    depth_setting: str
    design: Callable[[Config, str], dict[str, Any]]  # it also takes the task, if there is one
    others: dict[str, str] = _EMBEDDINGS
    has_one_head: bool = False  # for all tasks

    def layer_names(self, blocks: int, task: str | None) -> dict[str, str]:
        """Theirs by ours."""
        names = dict(self.others, pooler=POOLER)
        for index in range(blocks):
            names.update(
                {f"blocks.{index}.{ours}": f"{self.blocks}.{index}.{name}" for ours, name in self.block.items()}
            )
        if task is None:
            return names
        last = {"classifier": "qa_outputs" if task == "answers" else "classifier"}
        head = self.head if task == "texts" or self.has_one_head else last
        return {ours: f"{self.prefix}.{name}" for ours, name in names.items()} | head


def _bert(config: Config, task: str) -> dict[str, Any]:
    dropout, of_classifier = config.get("hidden_dropout_prob", 0.1), config.get("classifier_dropout")
    return dict(
        words=config["vocab_size"],
        positions=config["max_position_embeddings"],
        types=config.get("type_vocab_size", 2),
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        inner_width=config["intermediate_size"],
        blocks=config["num_hidden_layers"],
        activation=config.get("hidden_act", "gelu"),
        eps=config.get("layer_norm_eps", 1e-12),
        dropout=dropout,
        attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
        attended_dropout=dropout,
        classifier_dropout=0.0 if task == "answers" else dropout if of_classifier is None else of_classifier,
        padding_id=config.get("pad_token_id", 0),
        positions_follow_padding=False,
    )


def _roberta(config: Config, task: str) -> dict[str, Any]:
    design = _bert({"pad_token_id": 1, **config}, task)
    return dict(design, positions_follow_padding=True, pooled_dropout=design["classifier_dropout"])


def _mpnet(config: Config, task: str) -> dict[str, Any]:
    if (buckets := config.get("relative_attention_num_buckets", 32)) != 32:
        raise ValueError(f"relative_attention_num_buckets = {buckets!r} is not supported")
    plain = {**config, "pad_token_id": 1, "type_vocab_size": 0, "classifier_dropout": None}
    return dict(_roberta(plain, task), has_distances=True)


def _theta(config: Config, kind: str, old_name: str, default: float) -> float:
    rope: Any = {**((config.get("rope_parameters") or {}).get(kind) or {}), **(config.get("rope_scaling") or {})}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError(f"rope_parameters or rope_scaling = {rope!r:.200} is not supported")
    return float(rope.get("rope_theta", config.get(old_name, default)))


def _modernbert(config: Config, task: str) -> dict[str, Any]:
    blocks, period = config["num_hidden_layers"], config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or [LAYER_TYPES[index % period > 0] for index in range(blocks)]
    if len(kinds) != blocks or not set(kinds) <= set(LAYER_TYPES):
        raise ValueError(f"layer_types = {kinds!r:.200} is not supported for {blocks} layers")
    features = config["hidden_size"] / config["num_attention_heads"]
    if features % 2 or config.get("head_dim") not in (None, features):
        raise ValueError(f"a head must have hidden_size / num_attention_heads features, an even number; got {features}")
    modern = Modern(
        are_local=tuple([kind == LAYER_TYPES[1] for kind in kinds]),
        window=config.get("local_attention", 128) // 2,
        thetas=(
            _theta(config, LAYER_TYPES[0], "global_rope_theta", 160000),
            _theta(config, LAYER_TYPES[1], "local_rope_theta", 10000),
        ),
        norm_bias=config.get("norm_bias", False),
        attention_bias=config.get("attention_bias", False),
        inner_bias=config.get("mlp_bias", False),
        pooler_bias=config.get("classifier_bias", False),
        inner_dropout=config.get("mlp_dropout", 0.0),
    )
    return _bert({"pad_token_id": 50283, **config}, task) | dict(
        types=0,
        activation=config.get("hidden_activation", "gelu"),
        eps=config.get("norm_eps", 1e-5),
        dropout=config.get("embedding_dropout", 0.0),
        attention_dropout=config.get("attention_dropout", 0.0),
        attended_dropout=config.get("attention_dropout", 0.0),
        pooler_activation=config.get("classifier_activation", "gelu"),
        classifier_dropout=config.get("classifier_dropout", 0.0),
        pooling={"cls": "first", "mean": "mean"}[config.get("classifier_pooling", "cls")],
        modern=modern,
    )


def _distilbert(config: Config, task: str) -> dict[str, Any]:
    of_classifier = {"tokens": ("dropout", 0.1), "answers": ("qa_dropout", 0.1)}.get(task, ("seq_classif_dropout", 0.2))
    return dict(
        words=config["vocab_size"],
        positions=config["max_position_embeddings"],
        types=0,
        width=config["dim"],
        heads=config["n_heads"],
        inner_width=config["hidden_dim"],
        blocks=config["n_layers"],
        activation=config.get("activation", "gelu"),
        eps=1e-12,
        dropout=config.get("dropout", 0.1),
        attention_dropout=config.get("attention_dropout", 0.1),
        attended_dropout=0.0,
        pooler_activation="relu",
        classifier_dropout=config.get(*of_classifier),
        padding_id=config.get("pad_token_id", 0),
        positions_follow_padding=False,
    )


_BERT = Family("Bert", "bert", "encoder.layer", _BERT_BLOCK, {"classifier": "classifier"}, "num_hidden_layers", _bert)
_ROBERTA = _BERT._replace(
    stem="Roberta",
    prefix="roberta",
    head={"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
    design=_roberta,
)
FAMILIES = {  # by `model_type`
    "bert": _BERT,
    "distilbert": Family(
        stem="DistilBert",
        prefix="distilbert",
        blocks="transformer.layer",
        block=_DISTILBERT_BLOCK,
        head={"pooler": "pre_classifier", "classifier": "classifier"},
        depth_setting="n_layers",
        design=_distilbert,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(stem="XLMRoberta"),
    "camembert": _ROBERTA._replace(stem="Camembert"),
    "mpnet": _ROBERTA._replace(
        stem="MPNet",
        prefix="mpnet",
        block=_MPNET_BLOCK,
        design=_mpnet,
        others=dict(_EMBEDDINGS, distances="encoder.relative_attention_bias"),
    ),
    "modernbert": Family(
        stem="ModernBert",
        prefix="model",
        blocks="layers",
        block=_MODERN_BLOCK,
        head={"pooler": "head.dense", "pooler_norm": "head.norm", "classifier": "classifier"},
        depth_setting="num_hidden_layers",
        design=_modernbert,
        others={"words": "embeddings.tok_embeddings", "norm": "embeddings.norm", "last_norm": "final_norm"},
        has_one_head=True,
    ),
}
