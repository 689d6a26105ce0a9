"""Control flow under PaddlePaddle's names."""

from minigrad._tensor.control_flow import cond, while_loop

__all__ = ["cond", "while_loop"]
