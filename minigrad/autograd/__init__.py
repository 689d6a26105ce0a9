"""Gradients on request, the switches of the tape, and gradient rules of your own."""

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.autograd import _hooks as _hooks
from minigrad.autograd import _nodes as _nodes
from minigrad.autograd import functional
from minigrad.autograd._gradcheck import GradcheckError, gradcheck, gradgradcheck
from minigrad.autograd._gradients import Variable, backward, grad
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
    "GradcheckError",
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


_explain_in_module(__name__)
