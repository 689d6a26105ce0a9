"""Gradients on request, the switches of the tape, and gradient rules of your own."""

from minigrad._C import is_grad_enabled as is_grad_enabled
from minigrad.autograd import _hooks as _hooks
from minigrad.autograd import _nodes as _nodes
from minigrad.autograd import functional
from minigrad.autograd._gradcheck import GradcheckError as GradcheckError
from minigrad.autograd._gradcheck import gradcheck, gradgradcheck
from minigrad.autograd._gradients import Variable, backward, grad
from minigrad.autograd._gradients import _as_list as _as_list
from minigrad.autograd._gradients import _differentiate as _differentiate
from minigrad.autograd.function import Function
from minigrad.autograd.grad_mode import (
    detect_anomaly,
    enable_grad,
    inference_mode,
    no_grad,
    set_detect_anomaly,
    set_grad_enabled,
)

__all__ = [
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]
