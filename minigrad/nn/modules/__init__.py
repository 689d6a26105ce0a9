"""The paths under which code for PyTorch finds the layers and their base classes."""

import importlib.machinery
import importlib.util
import sys
from fnmatch import fnmatchcase
from typing import Any

from minigrad.nn import _attention, _containers, _layers, _loading, _recurrent, _transformer
from minigrad.nn._layers import _activations, _linear, _losses, _normalization, _pooling
from minigrad.nn._module import Module as Module
from minigrad.nn.modules import utils as utils

__all__ = ["Module"]

# PyTorch's files, with patterns for the names in each.
_FILES = {
    "activation": "*LU ReLU6 *Sigmoid Tanh Mish Hard* Soft* LogSoftmax MultiheadAttention",
    "batchnorm": "*BatchNorm* _NormBase",
    "container": "Sequential *List *Dict",
    "conv": "Conv* _Conv*",
    "distance": "CosineSimilarity PairwiseDistance",
    "dropout": "*Dropout*",
    "flatten": "Flatten Unflatten",
    "fold": "Unfold",
    "instancenorm": "*InstanceNorm*",
    "linear": "Identity *Linear",
    "loss": "*Loss",
    "module": "Module _IncompatibleKeys",
    "normalization": "GroupNorm LayerNorm RMSNorm",
    "padding": "*Pad?d",
    "pixelshuffle": "Pixel*",
    "pooling": "*Pool?d",
    "rnn": "RNN* GRU* LSTM*",
    "sparse": "Embedding*",
    "transformer": "Transformer* _get_activation_fn",
    "upsampling": "Upsampl*",
}
_MEMBERS: dict[str, Any] = {
    name: getattr(home, name)
    for home in (_attention, _containers, _layers, _recurrent, _transformer)
    for name in vars(home)["__all__"]
} | {
    "Module": Module,
    "NonDynamicallyQuantizableLinear": _linear.Linear,  # which only a quantizer tells apart
    "_BatchNorm": _normalization._BatchNorm,
    "_ConvNd": _linear._Convolution,
    "_ConvTransposeNd": _linear._Transposed,
    "_DropoutNd": _activations._Dropout,
    "_IncompatibleKeys": _loading.IncompatibleKeys,
    "_InstanceNorm": _normalization._InstanceNorm,
    "_Loss": _losses._Loss,
    "_MaxPoolNd": _pooling._MaxPool,
    "_NormBase": _normalization._TrackingNorm,
    "_WeightedLoss": _losses._WeightedLoss,
    "_get_activation_fn": _transformer._get_activation_fn,
}


def _add_file(file: str, patterns: str) -> None:
    spec = importlib.machinery.ModuleSpec(f"{__name__}.{file}", None)
    globals()[file] = sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    for name, member in _MEMBERS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            globals()[name] = vars(module)[name] = member


for _file in _FILES.items():
    _add_file(*_file)
