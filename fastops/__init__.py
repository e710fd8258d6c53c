"""Neural networks on NumPy arrays that train and serve fast on a CPU. docs/api.md is the reference."""

from fastops import functional, reference
from fastops._run.eager import eager
from fastops._run.randomness import seed, seeded
from fastops._version import __version__
from fastops.files import load, save
from fastops.functions import fc, fc_grad, fsp, fsp_grad, softplus, softplus_grad
from fastops.inference import freeze
from fastops.layers.activation import ELU, GELU, Dropout, ReLU, Sigmoid, Softmax, Softplus, Tanh
from fastops.layers.base import Layer
from fastops.layers.containers import Add, Concat, Sequential
from fastops.layers.convolution import Conv2d
from fastops.layers.dense import FC, FSP, Flatten, Identity
from fastops.layers.module import Module
from fastops.layers.normalization import LRN, BatchNorm, LayerNorm
from fastops.layers.pooling import AvgPool2d, GlobalAvgPool2d, MaxPool2d
from fastops.losses import bce_with_logits, cross_entropy, fsp_loss, kd_loss, mse_loss
from fastops.optimizers import SGD, Adam, AdamW, clip_grad_norm
from fastops.parameter import Parameter
from fastops.profiling import profile
from fastops.runtime import available_isas, get_isa, get_num_threads, set_isa, set_num_threads, show_config
from fastops.training import train_step

__all__ = [
    "ELU", "FC", "FSP", "GELU", "LRN", "SGD", "Adam", "AdamW", "Add", "AvgPool2d", "BatchNorm", "Concat", "Conv2d",
    "Dropout", "Flatten", "GlobalAvgPool2d", "Identity", "Layer", "LayerNorm", "MaxPool2d", "Module", "Parameter",
    "ReLU", "Sequential", "Sigmoid", "Softmax", "Softplus", "Tanh", "__version__", "available_isas", "bce_with_logits",
    "clip_grad_norm", "cross_entropy", "eager", "fc", "fc_grad", "freeze", "fsp", "fsp_grad", "fsp_loss", "functional",
    "get_isa", "get_num_threads", "kd_loss", "load", "mse_loss", "profile", "reference", "save", "seed", "seeded",
    "set_isa", "set_num_threads", "show_config", "softplus", "softplus_grad", "train_step",
]  # fmt: skip
