"""Sentence vectors, rerankers, classifiers and taggers, from checkpoints of BERT, ModernBERT, MPNet and their kin.

`from fastops import text`; docs/text.md is the manual.
"""

import os

from fastops import inference
from fastops.text._checkpoint import Checkpoint
from fastops.text._model import TextModel
from fastops.text._serving import TextPredictor

__all__ = ["TextModel", "TextPredictor", "freeze", "load"]


def load(name_or_folder: str | os.PathLike[str]) -> TextModel:
    """A checkpoint from the Hugging Face Hub or from a folder, as a Module in eval mode."""
    return TextModel.from_checkpoint(*Checkpoint.open(name_or_folder))


def freeze(
    model: str | os.PathLike[str] | TextModel, *, precision: str | None = None, max_length: int | None = None
) -> TextPredictor:
    """A function from texts, or pairs of texts, to their vectors or logits.

    A model is copied, and `precision` allows rounding, as in `fo.freeze`. Texts are cut to `max_length` tokens.
    """
    if not (precision is None or isinstance(precision, str)) or precision not in inference.PRECISIONS:
        raise ValueError(f"text.freeze: precision must be None, 'float32', 'bfloat16' or 'int8', got {precision!r}")
    if isinstance(model, TextModel):
        predict = TextPredictor(model, inference.freeze(model, precision=precision))
    else:
        own = load(model)  # no one else has it, so it needs no copy
        predict = TextPredictor(own, inference.take_over(own, False, precision))
    if max_length is not None:
        predict.max_length = max_length
    return predict
