"""`minigrad.compile`: trace a function once, and replay it for as long as that is right."""

from minigrad._compile.compiled import compile

__all__ = ["compile"]
