"""Recurrent layers, and the cells that do one step of them."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import DeviceLike
from minigrad._ops.creation import empty
from minigrad._ops.definition import whole
from minigrad._ops.shapes import differ
from minigrad._tensor.control_flow import while_loop
from minigrad.nn import init
from minigrad.nn._module import Module
from minigrad.nn.parameter import Parameter
from minigrad.nn.utils.rnn import PackedSequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell"]

_State = tuple[Tensor, ...]  # the hidden state, and for an LSTM the cell state too


def _tanh_step(x: Tensor, hidden: Tensor, state: _State) -> _State:
    return (_C.tanh(x + hidden),)


def _relu_step(x: Tensor, hidden: Tensor, state: _State) -> _State:
    return (_C.relu(x + hidden),)


def _gru_step(x: Tensor, hidden: Tensor, state: _State) -> _State:
    size = state[0].shape[1]
    gates = _C.sigmoid(x.narrow(1, 0, 2 * size) + hidden.narrow(1, 0, 2 * size))
    reset, update = gates.narrow(1, 0, size), gates.narrow(1, size, size)
    new = _C.tanh(x.narrow(1, 2 * size, size) + reset * hidden.narrow(1, 2 * size, size))
    return (new + update * (state[0] - new),)


def _lstm_step(x: Tensor, hidden: Tensor, state: _State) -> _State:
    return _C._apply("lstm_cell", [x, hidden, state[1]])[0].unbind()


# The number of gates, and the next state from the projections of the input and the hidden state.
_MODES: dict[str, tuple[int, Callable[[Tensor, Tensor, _State], _State]]] = {
    "RNN_TANH": (1, _tanh_step),
    "RNN_RELU": (1, _relu_step),
    "GRU": (3, _gru_step),
    "LSTM": (4, _lstm_step),
}


class _Cell(NamedTuple):
    """The weights of one layer in one direction."""

    mode: str
    weight_ih: Tensor
    weight_hh: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    weight_hr: Tensor | None

    def project(self, input: Tensor) -> Tensor:
        return _C.linear(input, self.weight_ih, self.input_bias)

    def step(self, projected: Tensor, state: _State) -> _State:
        hidden = _C.linear(state[0], self.weight_hh, self.hidden_bias)
        state = _MODES[self.mode][1](projected, hidden, state)
        return state if self.weight_hr is None else (_C.linear(state[0], self.weight_hr), state[1])

    def ragged_step(self, projected: Tensor, state: _State) -> _State:
        """Only the first sequences have an element here. The others keep their state."""
        count = projected.shape[0]
        if count == state[0].shape[0]:
            return self.step(projected, state)
        moved = self.step(projected, tuple(part[:count] for part in state))
        return tuple(_C.cat([new, old[count:]]) for new, old in zip(moved, state, strict=True))

    @whole
    def through_element(self, input: Tensor, state: _State) -> _State:
        return self.step(self.project(input), state)

    @whole
    def through_sequence(
        self, input: Tensor, state: _State, batch_sizes: list[int] | None, reverse: bool
    ) -> tuple[Tensor, _State]:
        """The hidden state at each step, and the last state. `batch_sizes` is for packed input."""
        projected, outputs = self.project(input), []
        if type(input.shape[0]) is not int and _recording.is_tracing():
            stacked, *last = _C._scan(
                lambda x: list(self.step(x[0], tuple(x[1:]))), projected, list(state), reverse
            )
            return stacked, tuple(last)
        if type(input.shape[0]) is not int:
            return self.through_free_length(projected, state, reverse)
        steps = projected.unbind() if batch_sizes is None else projected.split(batch_sizes)
        for x in reversed(steps) if reverse else steps:
            state = self.step(x, state) if batch_sizes is None else self.ragged_step(x, state)
            outputs.append(state[0] if batch_sizes is None else state[0][: len(x)])
        join = _C.stack if batch_sizes is None else _C.cat
        return join(outputs[::-1] if reverse else outputs), state

    def through_free_length(
        self, projected: Tensor, state: _State, reverse: bool
    ) -> tuple[Tensor, _State]:
        """A loop in the program. The first step comes before it, to settle the states' dtypes."""
        length = projected.shape[0]

        def advance(done: Tensor, outputs: Tensor, state: _State) -> tuple[Tensor, Tensor, _State]:
            at = length - 1 - done if reverse else done
            state = self.step(projected.index_select(0, at)[0], state)
            return done + 1, outputs.index_copy_(0, at, state[0][None]), state

        state = self.step(projected[-1 if reverse else 0], state)
        start = projected.new_ones(1, dtype=_C.int64), state[0].expand(length, -1, -1), state
        _, outputs, state = while_loop(lambda done, *_: done < length, advance, start)
        return outputs, state


def _go_together(x: Tensor, dtype: _C.dtype) -> bool:
    if x.dtype is dtype:
        return True
    sides = (False, True) if _recording.is_building() else (x.is_cuda,)
    are_eligible = {x.dtype, dtype} <= {_C.float32, _C.float16, _C.bfloat16}
    return are_eligible and any(_C._autocast(on_cuda)[0] for on_cuda in sides)


class _Recurrent(Module):
    """What layers and cells share."""

    def __init__(
        self, mode: str, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0
    ) -> None:
        super().__init__()
        if mode not in _MODES:
            raise ValueError(f"{type(self).__name__}: unknown mode or nonlinearity in {mode!r}")
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.bias, self.proj_size = bias, proj_size

    def _add_cell(self, suffix: str, inputs: int, **options: Any) -> None:
        rows = _MODES[self.mode][0] * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, self.proj_size or self.hidden_size),
        }
        if self.bias:
            shapes.update(bias_ih=(rows,), bias_hh=(rows,))
        if self.proj_size:
            shapes.update(weight_hr=(self.proj_size, self.hidden_size))
        for name, shape in shapes.items():
            setattr(self, name + suffix, Parameter(empty(shape, **options)))

    def _weights(self, suffix: str) -> list[Any]:
        names = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"
        return [getattr(self, name + suffix, None) for name in names]

    def _cell(self, suffix: str) -> _Cell:
        weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = self._weights(suffix)
        if self.bias and self.mode != "GRU":  # whose reset gate scales the hidden bias
            bias_ih, bias_hh = bias_ih + bias_hh, None
        return _Cell(self.mode, weight_ih, weight_hh, bias_ih, bias_hh, weight_hr)

    def _check_input(self, input: Tensor, ranks: tuple[int, ...]) -> None:
        name, shape = type(self).__name__, tuple(input.shape)
        if input.ndim not in ranks:
            expected = " or ".join(map(str, ranks))
            raise ValueError(f"{name}: expected an input of {expected} dimensions, got {shape}")
        if differ(shape[-1:], [self.input_size]):
            raise RuntimeError(f"{name}: expected {self.input_size} features, got shape {shape}")

    def _initial_state(self, hx: Any, leading: Sequence[int], input: Tensor) -> _State:
        name, dtype = type(self).__name__, input.dtype
        shapes = [(*leading, self.proj_size or self.hidden_size)]
        if self.mode == "LSTM":
            shapes.append((*leading, self.hidden_size))
        if hx is None:
            return tuple(input.new_zeros(shape) for shape in shapes)
        state = tuple(hx) if self.mode == "LSTM" else (hx,)
        if len(state) != len(shapes) or not all(isinstance(part, Tensor) for part in state):
            raise RuntimeError(f"{name}: expected {len(shapes)} tensor(s) as the state")
        for part, shape in zip(state, shapes, strict=True):
            if differ(part.shape, shape) or not _go_together(part, dtype):
                got = f"{part.dtype} {tuple(part.shape)}"
                raise RuntimeError(f"{name}: expected a state of {dtype} {shape}, got {got}")
        return state

    def reset_parameters(self) -> None:
        """Draw all parameters uniformly within ±1/√hidden_size."""
        bound = 1 / math.sqrt(self.hidden_size) if self.hidden_size else 0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        defaults = dict(proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0)
        settings = [
            f"{name}={getattr(self, name)}"
            for name, default in dict(defaults, bidirectional=False, nonlinearity="tanh").items()
            if getattr(self, name, default) != default
        ]
        return ", ".join([str(self.input_size), str(self.hidden_size), *settings])


class RNNBase(_Recurrent):
    """Layers of cells that run over a sequence: the base of `RNN`, `GRU` and `LSTM`.

    The input is (length, batch, input_size), with `batch_first` (batch, length, input_size),
    one sequence (length, input_size), or a `PackedSequence`. A state is always (layers ·
    directions, batch, size), less the batch for one sequence. `dropout` acts between the layers.
    """

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias, proj_size)
        name = type(self).__name__
        for setting, size in dict(hidden_size=hidden_size, num_layers=num_layers).items():
            if operator.index(size) < 1:
                raise ValueError(f"{name}: expected a positive {setting}, got {size}")
        if not 0 <= proj_size < (hidden_size if mode == "LSTM" else 1):
            raise ValueError(f"{name}: proj_size is for an LSTM, and must be below hidden_size")
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"{name}: expected a dropout between 0 and 1, got {dropout!r}")
        if dropout and num_layers == 1:
            warnings.warn(f"{name}: dropout acts between layers, but there is one", stacklevel=5)
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = float(dropout), bidirectional
        outputs = (proj_size or hidden_size) * (2 if bidirectional else 1)
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_cell(suffix, outputs if layer else input_size, device=device, dtype=dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 2 if self.bidirectional else 1]

    @property
    def all_weights(self) -> list[list[Parameter]]:
        """The parameters of each layer and direction."""
        suffixes = (suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer))
        return [[p for p in self._weights(suffix) if p is not None] for suffix in suffixes]

    def flatten_parameters(self) -> None:
        """Nothing, as no kernel needs the weights side by side."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's hidden state at each step, and every layer's last state."""
        packed = isinstance(input, PackedSequence)
        x = input.data if packed else input
        self._check_input(x, (2,) if packed else (2, 3))
        if not _go_together(x, dtype := next(self.parameters()).dtype):
            raise ValueError(f"{type(self).__name__}: expected an input of {dtype}, got {x.dtype}")
        cells = self.num_layers * (2 if self.bidirectional else 1)
        if packed:
            sizes = input.batch_sizes.tolist()
            state = self._initial_state(hx, (cells, sizes[0]), x)
            x, state = self._run(x, _reordered(state, input.sorted_indices), sizes)
            x, state = input._replace(data=x), _reordered(state, input.unsorted_indices)
        elif x.ndim == 2:
            state = self._initial_state(hx, (cells,), x)
            x, state = self._run(x.unsqueeze(1), tuple(part.unsqueeze(1) for part in state))
            x, state = x.squeeze(1), tuple(part.squeeze(1) for part in state)
        else:
            x = x.transpose(0, 1) if self.batch_first else x
            x, state = self._run(x, self._initial_state(hx, (cells, x.shape[1]), x))
            x = x.transpose(0, 1) if self.batch_first else x
        return x, state if self.mode == "LSTM" else state[0]

    def _run(
        self, x: Tensor, initial: _State, batch_sizes: list[int] | None = None
    ) -> tuple[Tensor, _State]:
        if isinstance(length := x.shape[0], int) and not length:
            raise RuntimeError(f"{type(self).__name__}: expected a sequence of at least one step")
        last: list[_State] = []
        for layer in range(self.num_layers):
            if layer:  # `training` would count as a branch, which a test program cannot switch
                x = _C._dropout(x, self.dropout, self._training)
            outputs = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                state = tuple(part[len(last)] for part in initial)
                output, state = self._cell(suffix).through_sequence(
                    x, state, batch_sizes, bool(reverse)
                )
                outputs.append(output)
                last.append(state)
            x = _C.cat(outputs, -1) if self.bidirectional else outputs[0]
        return x, tuple(_C.stack(parts) for parts in zip(*last, strict=True))


def _reordered(state: _State, order: Tensor | None) -> _State:
    return (
        state
        if order is None
        else tuple(part.index_select(1, order.to(part.device)) for part in state)
    )


class RNN(RNNBase):
    """Layers of `RNNCell`. The other arguments are those of `RNNBase`, from `bias` on."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        mode, self.nonlinearity = f"RNN_{nonlinearity.upper()}", nonlinearity
        super().__init__(mode, input_size, hidden_size, num_layers, *args, **kwargs)


class GRU(RNNBase):
    """Layers of `GRUCell`. The arguments are those of `RNNBase`, less `mode`."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", input_size, hidden_size, *args, **kwargs)


class LSTM(RNNBase):
    """Layers of `LSTMCell`. The arguments are those of `RNNBase`, less `mode`.

    With `proj_size`, a further matrix reduces each hidden state to that size.
    """

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", input_size, hidden_size, *args, **kwargs)


class _CellModule(_Recurrent):
    mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        super().__init__(self.mode, input_size, hidden_size, bias)
        self._add_cell("", input_size, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The next state, for a (batch, input_size) or an (input_size,) input."""
        self._check_input(input, (1, 2))
        cell, state = self._cell(""), self._initial_state(hx, input.shape[:-1], input)
        if input.ndim == 2:
            state = cell.through_element(input, state)
        else:
            state = cell.through_element(input[None], tuple(part[None] for part in state))
            state = tuple(part[0] for part in state)
        # An LSTM's two states are views of one tensor, which `detach_()` would refuse.
        return tuple(part.clone() for part in state) if self.mode == "LSTM" else state[0]


class RNNCell(_CellModule):
    """One step h' = f(W_ih x + b_ih + W_hh h + b_hh), where f is "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        self.mode, self.nonlinearity = f"RNN_{nonlinearity.upper()}", nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_CellModule):
    """One step of a gated recurrent unit. The rows of a weight are for: reset, update, new."""

    mode = "GRU"


class LSTMCell(_CellModule):
    """One step of a long short-term memory, whose state is the pair (hidden, cell).

    The rows of a weight are for these gates: input, forget, cell, output.
    """

    mode = "LSTM"
