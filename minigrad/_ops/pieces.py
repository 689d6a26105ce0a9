"""Large tensors a piece at a time, so that making one number of them takes little memory."""

from __future__ import annotations

from collections.abc import Callable

from minigrad import _C, _recording
from minigrad._C import Tensor

# Elements in a piece: enough to hide the cost of the calls.
_PIECE, _PIECE_ON_A_GPU = 1 << 18, 1 << 22
# Every piece adds its own nodes to a tape or a trace, so huge tensors get larger pieces.
_MOST_PIECES = 128


def by_pieces(
    measure: Callable[..., Tensor], join: Callable[[Tensor], Tensor], *tensors: Tensor
) -> Tensor:
    """`measure(*tensors)`, or for large ones of one shape, `join` of their pieces' results."""
    first, count = tensors[0], tensors[0].numel()
    if type(count) is not int or count <= _PIECE or _recording.is_building():
        return measure(*tensors)
    if any(type(x.numel()) is not int or x.shape != first.shape for x in tensors):
        return measure(*tensors)
    most = max(_PIECE_ON_A_GPU if first.is_cuda else _PIECE, count // _MOST_PIECES)

    def measured(*parts: Tensor) -> Tensor:
        x = parts[0]
        if x.numel() <= most:
            return measure(*parts)
        # The dimension that is outermost in memory gives pieces that lie together.
        dim = max((d for d in range(x.ndim) if x.shape[d] > 1), key=x.stride)
        length = max(x.shape[dim] * most // x.numel(), 1)
        pieces = zip(*(part.split(length, dim) for part in parts), strict=True)
        return join(_C.stack([measured(*piece) for piece in pieces]))

    return measured(*tensors)
