"""Export to ONNX, through the `onnx` package."""

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.onnx._export import TrainingMode, export

__all__ = ["TrainingMode", "export"]


_explain_in_module(__name__)
