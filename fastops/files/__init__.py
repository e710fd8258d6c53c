"""Checkpoints, and whole models in our own file or in ONNX."""

from fastops import _lazy

__all__ = ["export", "load", "load_model", "save"]
__getattr__ = _lazy.names_of(globals(), {"checkpoints": ["load", "save"], "models": ["export", "load_model"]})
