"""What each family calls the encoder's layers and settings, in transformers' files."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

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
POOLER = "pooler.dense"
# Heads for pretraining, and tables of constants.
UNUSED = re.compile(
    r"(cls|lm_head|vocab_\w+|pre_classifier|classifier|pooler)\..*|embeddings\.(position|token_type)_ids"
)


class Family(NamedTuple):
    stem: str  # of its class names
    prefix: str  # of the encoder's keys, beside a head
    blocks: str
    block: dict[str, str]
    head: dict[str, str]  # a classifier's
    depth_setting: str
    design: Callable[[Config], dict[str, Any]]

    def layer_names(self, blocks: int, classifies: bool) -> dict[str, str]:
        """Theirs by ours."""
        names = dict(_EMBEDDINGS, pooler=POOLER)
        for index in range(blocks):
            names.update(
                {f"blocks.{index}.{ours}": f"{self.blocks}.{index}.{name}" for ours, name in self.block.items()}
            )
        return {ours: f"{self.prefix}.{name}" for ours, name in names.items()} | self.head if classifies else names


def _bert(config: Config) -> dict[str, Any]:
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
        classifier_dropout=dropout if of_classifier is None else of_classifier,
        padding_id=config.get("pad_token_id", 0),
        positions_follow_padding=False,
    )


def _roberta(config: Config) -> dict[str, Any]:
    design = _bert({"pad_token_id": 1, **config})
    return dict(design, positions_follow_padding=True, pooled_dropout=design["classifier_dropout"])


def _distilbert(config: Config) -> dict[str, Any]:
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
        classifier_dropout=config.get("seq_classif_dropout", 0.2),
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
}
