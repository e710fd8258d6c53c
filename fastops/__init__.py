"""Neural networks on NumPy arrays that train and serve fast on a CPU. docs/api.md is the reference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastops._support.version import __version__
from fastops.runtime import available_isas, get_isa, get_num_threads, set_isa, set_num_threads, show_config

if TYPE_CHECKING:
    from fastops import functional, reference, schedules
    from fastops._run.eager import eager
    from fastops._run.randomness import seed, seeded
    from fastops._run.retracing import PerformanceWarning
    from fastops.averaging import EMA
    from fastops.files.checkpoints import load, save
    from fastops.files.models import export, load_model
    from fastops.functions import fc, fc_grad, fsp, fsp_grad, softplus, softplus_grad
    from fastops.inference import freeze
    from fastops.layers.activation import (
        ELU,
        GELU,
        Dropout,
        Hardsigmoid,
        Hardswish,
        LeakyReLU,
        ReLU,
        ReLU6,
        Sigmoid,
        SiLU,
        Softmax,
        Softplus,
        Tanh,
    )
    from fastops.layers.attention import MultiheadAttention, TransformerEncoderLayer
    from fastops.layers.base import Layer
    from fastops.layers.containers import Add, Concat, Sequential
    from fastops.layers.convolution import Conv1d, Conv2d, ConvTranspose2d
    from fastops.layers.dense import FC, FSP, Flatten, Identity
    from fastops.layers.embedding import Embedding
    from fastops.layers.module import Module
    from fastops.layers.normalization import LRN, BatchNorm, GroupNorm, LayerNorm, RMSNorm
    from fastops.layers.pooling import AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, GlobalAvgPool2d, MaxPool1d, MaxPool2d
    from fastops.layers.recurrent import GRU, LSTM
    from fastops.layers.upsampling import Upsample
    from fastops.losses import bce_with_logits, cross_entropy, fsp_loss, kd_loss, mse_loss
    from fastops.minimizing import minimize
    from fastops.optimizers import SGD, Adam, AdamW, RMSprop, clip_grad_norm
    from fastops.parameter import Parameter
    from fastops.profiling import profile
    from fastops.training import train_step
    from fastops.transforms import custom_op, grad, jit, value_and_grad


__all__ = [
    "ELU", "EMA", "FC", "FSP", "GELU", "GRU", "LRN", "LSTM", "SGD", "Adam", "AdamW", "AdaptiveAvgPool2d", "Add",
    "AvgPool1d", "AvgPool2d", "BatchNorm", "Concat", "Conv1d", "Conv2d", "ConvTranspose2d", "Dropout", "Embedding",
    "Flatten", "GlobalAvgPool2d", "GroupNorm", "Hardsigmoid", "Hardswish", "Identity", "Layer", "LayerNorm",
    "LeakyReLU", "MaxPool1d", "MaxPool2d", "Module", "MultiheadAttention", "Parameter", "PerformanceWarning", "RMSNorm",
    "RMSprop", "ReLU", "ReLU6", "Sequential", "SiLU", "Sigmoid", "Softmax", "Softplus", "Tanh",
    "TransformerEncoderLayer", "Upsample", "__version__", "available_isas", "bce_with_logits", "clip_grad_norm",
    "cross_entropy", "custom_op", "eager", "export", "fc", "fc_grad", "freeze", "fsp", "fsp_grad", "fsp_loss",
    "functional", "get_isa", "get_num_threads", "grad", "jit", "kd_loss", "load", "load_model", "minimize", "mse_loss",
    "profile", "reference", "save", "schedules", "seed", "seeded", "set_isa", "set_num_threads", "show_config",
    "softplus", "softplus_grad", "train_step", "value_and_grad",
]  # fmt: skip

# A module is imported when one of its names is first used, so a process that serves a file never reads the rest.
_HOMES = {
    "_run.eager": ["eager"],
    "_run.randomness": ["seed", "seeded"],
    "_run.retracing": ["PerformanceWarning"],
    "averaging": ["EMA"],
    "files.checkpoints": ["load", "save"],
    "files.models": ["export", "load_model"],
    "functions": ["fc", "fc_grad", "fsp", "fsp_grad", "softplus", "softplus_grad"],
    "inference": ["freeze"],
    "layers.activation": ["ELU", "GELU", "Dropout", "Hardsigmoid", "Hardswish", "LeakyReLU", "ReLU", "ReLU6", "Sigmoid",
        "SiLU", "Softmax", "Softplus", "Tanh"],
    "layers.attention": ["MultiheadAttention", "TransformerEncoderLayer"],
    "layers.base": ["Layer"],
    "layers.containers": ["Add", "Concat", "Sequential"],
    "layers.convolution": ["Conv1d", "Conv2d", "ConvTranspose2d"],
    "layers.dense": ["FC", "FSP", "Flatten", "Identity"],
    "layers.embedding": ["Embedding"],
    "layers.module": ["Module"],
    "layers.normalization": ["LRN", "BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm"],
    "layers.pooling": ["AdaptiveAvgPool2d", "AvgPool1d", "AvgPool2d", "GlobalAvgPool2d", "MaxPool1d", "MaxPool2d"],
    "layers.recurrent": ["GRU", "LSTM"],
    "layers.upsampling": ["Upsample"],
    "losses": ["bce_with_logits", "cross_entropy", "fsp_loss", "kd_loss", "mse_loss"],
    "minimizing": ["minimize"],
    "optimizers": ["SGD", "Adam", "AdamW", "RMSprop", "clip_grad_norm"],
    "parameter": ["Parameter"],
    "profiling": ["profile"],
    "training": ["train_step"],
    "transforms": ["custom_op", "grad", "jit", "value_and_grad"],
}  # fmt: skip
_SUBMODULES = ("distributed", "functional", "onnxruntime", "reference", "schedules", "sklearn", "text")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"fastops.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"fastops.{home}"), name))
    raise AttributeError(f"module 'fastops' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
