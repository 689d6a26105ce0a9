"""What all distributions share: their shapes, and the validation of what they are given."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

from minigrad import _C
from minigrad._C import Size, Tensor
from minigrad._data import tensor
from minigrad._data.limits import finfo
from minigrad._ops.checks import checked
from minigrad._ops.creation import Shape
from minigrad._ops.definition import Operand
from minigrad._ops.shapes import broadcast_tensors
from minigrad._system.lacking import explain_in_class
from minigrad.autograd import no_grad

__all__ = ["Distribution"]

_D = TypeVar("_D", bound="Distribution")


class Distribution:
    """A batch of distributions. Draws have the shape `sample_shape + batch_shape + event_shape`.

    Unless `validate_args` is False, a parameter or a value that is out of range raises ValueError.
    """

    has_rsample = False
    _validate_args = __debug__
    _parameters: tuple[str, ...] = ()  # the attributes that hold the tensors that define it

    def __init__(
        self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Set what `validate_args=None` means."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args: expected a bool, got {value!r}")
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> Size:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one of them."""
        return self._event_shape

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The likeliest value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The expected square of the distance from the mean."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws without a history."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws through which gradients reach the parameters."""
        raise self._lacks("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the probability, at `value`."""
        raise self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw of at most `value`."""
        raise self._lacks("cdf")

    def entropy(self) -> Tensor:
        """The entropy of each distribution, in nats."""
        raise self._lacks("entropy")

    def expand(self: _D, batch_shape: Shape) -> _D:
        """The same distributions, broadcast to a larger batch."""
        if not self._parameters:
            raise self._lacks("expand")
        result = copy.copy(self)
        result._batch_shape = Size(batch_shape)
        for name in self._parameters:
            x = getattr(self, name)
            setattr(result, name, x.expand((*batch_shape, *x.shape[len(self.batch_shape) :])))
        return result

    def __repr__(self) -> str:
        shapes = (f"{name}: {tuple(getattr(self, name).shape)}" for name in self._parameters)
        return f"{type(self).__name__}({', '.join(shapes)})"

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _valid(self, x: Tensor, holds: Callable[[Tensor], Tensor], expected: str) -> Tensor:
        if not self._validate_args:
            return x
        return checked(x, holds(x), ValueError, f"{type(self).__name__}: expected {expected}")

    def _supported(self, value: Tensor, holds: Callable[[Tensor], Tensor], expected: str) -> Tensor:
        if self._validate_args:
            name, shape = type(self).__name__, self._extended_shape()
            if not isinstance(value, Tensor):
                raise ValueError(f"{name}: expected a tensor, got {type(value).__name__}")
            for a, b in zip(reversed(value.shape), reversed(shape), strict=False):
                if isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b):
                    raise ValueError(
                        f"{name}: cannot broadcast {tuple(value.shape)} with {tuple(shape)}"
                    )
        return self._valid(value, holds, f"values {expected}")


class _Derived:
    """An attribute that is computed unless it was assigned. A cache could outlive its trace."""

    def __init__(self, compute: Callable[[Any], Tensor]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: object = None) -> Tensor:
        return cast(Tensor, self) if instance is None else self.compute(instance)


def _broadcast(*values: Operand) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers take the dtype and device of the first tensor."""
    if not all(isinstance(x, Tensor | numbers.Real) for x in values):
        raise ValueError(f"expected tensors or numbers as parameters, got {values!r:.60}")
    first = next((x for x in values if isinstance(x, Tensor)), None)
    kind = (_C.get_default_dtype(), None) if first is None else (first.dtype, first.device)
    tensors = [x if isinstance(x, Tensor) else tensor(x, *kind) for x in values]
    return tuple(broadcast_tensors(*tensors))


def _one_of(probs: Any, logits: Any) -> tuple[str, Any]:
    if (probs is None) == (logits is None):
        raise ValueError("expected either `probs` or `logits`, and not both")
    return ("logits", logits) if probs is None else ("probs", probs)


def _inside(probs: Tensor) -> Tensor:
    """Probabilities that keep off 0 and 1, so that their logits are finite."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def _is_number(x: Tensor) -> Tensor:
    return x == x


explain_in_class(Distribution, ["enumerate_support", "icdf", "perplexity", "sample_n", "support"])
