"""The orders in which dimensions can lie in memory."""

__all__ = ["channels_last", "contiguous_format", "memory_format", "preserve_format"]


class memory_format:
    """The order in which the dimensions of a new tensor lie in memory."""

    def __init__(self, name: str, code: int) -> None:
        self._name, self._code = name, code

    def __repr__(self) -> str:
        return f"minigrad.{self._name}"

    def __reduce__(self) -> str:
        return self._name


preserve_format = memory_format("preserve_format", 0)
contiguous_format = memory_format("contiguous_format", 1)
channels_last = memory_format("channels_last", 2)
