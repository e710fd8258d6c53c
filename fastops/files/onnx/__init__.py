"""ONNX in both directions. Only `reading` and `writing` need the onnx package; a model's pickle does not."""
