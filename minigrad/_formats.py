"""The orders in which dimensions can lie in memory. Pickles name this module."""

__all__ = [
    "channels_last", "contiguous_format", "layout", "memory_format", "preserve_format", "strided",
]  # fmt: skip


class _Constant:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"minigrad.{self._name}"

    def __reduce__(self) -> str:
        return self._name


class memory_format(_Constant):
    """The order in which the dimensions of a new tensor lie in memory."""


class layout(_Constant):
    """How a tensor stores its elements. All are `strided`, and none is sparse."""


preserve_format = memory_format("preserve_format")
contiguous_format = memory_format("contiguous_format")
channels_last = memory_format("channels_last")
strided = layout("strided")
