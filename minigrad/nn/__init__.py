"""Layers, and the `Module` that they and models are made of."""

from minigrad.nn import functional, init, utils
from minigrad.nn._clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from minigrad.nn._containers import ModuleList, Sequential
from minigrad.nn._layers import (
    Conv2d,
    Dropout,
    Embedding,
    Flatten,
    Identity,
    Linear,
    LogSoftmax,
    MaxPool2d,
    ReLU,
    Sigmoid,
    Softmax,
    Tanh,
)
from minigrad.nn._losses import CrossEntropyLoss, MSELoss, NLLLoss
from minigrad.nn._module import Module
from minigrad.nn._normalization import BatchNorm1d, BatchNorm2d
from minigrad.nn.parameter import Parameter

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "NLLLoss",
    "Parameter",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
    "init",
    "utils",
]
