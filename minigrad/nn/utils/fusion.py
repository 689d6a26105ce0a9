"""Folding a batch normalization into the layer before it, for inference."""

from __future__ import annotations

import copy
from typing import Any

from minigrad.autograd import no_grad
from minigrad.nn.parameter import Parameter

__all__ = ["fuse_conv_bn_eval", "fuse_linear_bn_eval"]


@no_grad()
def fuse_conv_bn_eval(conv: Any, bn: Any, transpose: bool = False) -> Any:
    """A copy of `conv` that computes `bn(conv(x))`. Both must be in evaluation mode."""
    if conv.training or bn.training or bn.running_mean is None:
        raise AssertionError("fusing needs evaluation mode, and running statistics")
    weight, fused = conv.weight, copy.deepcopy(conv)
    scale = (bn.running_var + bn.eps).rsqrt() * (1 if bn.weight is None else bn.weight)
    bias = ((0 if conv.bias is None else conv.bias) - bn.running_mean) * scale
    bias = bias if bn.bias is None else bias + bn.bias
    shape = [-1 if dim == int(transpose) else 1 for dim in range(weight.ndim)]
    fused.weight = Parameter((weight * scale.view(shape)).to(weight.dtype), weight.requires_grad)
    fused.bias = Parameter(bias.to(weight.dtype), conv.bias is not None and conv.bias.requires_grad)
    return fused


def fuse_linear_bn_eval(linear: Any, bn: Any) -> Any:
    """The same for a `Linear` layer."""
    return fuse_conv_bn_eval(linear, bn)
