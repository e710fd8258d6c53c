"""Checkpoints, and whole models in our own file or in ONNX."""
