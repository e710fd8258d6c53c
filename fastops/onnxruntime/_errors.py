"""ONNX Runtime's errors. Each is also the built-in one that `load_model` or a predictor raises."""


class Fail(ValueError):
    """A model cannot be loaded, or a node cannot run."""


class InvalidGraph(Fail):
    """It has what fastops does not support, or is damaged."""


class InvalidProtobuf(Fail):
    """It is no ONNX model."""


class NoSuchFile(FileNotFoundError):
    pass


class InvalidArgument(ValueError):
    """A call's inputs, or the names of its outputs, do not fit the model."""


class RuntimeException(RuntimeError):
    """Never raised, but libraries catch it."""
