"""Checkpoints, and whole models in our own file or in ONNX."""

from fastops.files.checkpoints import load, save
from fastops.files.models import export, load_model

__all__ = ["export", "load", "load_model", "save"]
