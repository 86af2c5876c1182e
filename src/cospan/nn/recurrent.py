"""Recurrent layers, with the parameters of PyTorch's."""

from __future__ import annotations

from typing import Any

from cospan import Wire, f32
from cospan.frontend.wire import emit
from cospan.nn.layer import Layer, body_of, count, parameter


class _Recurrent(Layer):
    _KIND: str
    _GATES: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        name: str | None = None,
        dtype: Any = f32,
    ) -> None:
        inputs, hidden = count("input_size", input_size), count("hidden_size", hidden_size)
        rows, init = self._GATES * hidden, ("uniform", hidden**-0.5)

        def run(x: Wire) -> Wire:
            for layer in range(count("num_layers", num_layers)):
                shapes = {
                    "weight_ih": (rows, hidden if layer else inputs),
                    "weight_hh": (rows, hidden),
                    "bias_ih": (rows,),
                    "bias_hh": (rows,),
                }
                weights = [
                    parameter(f"{path}_l{layer}", dtype, shape, init) for path, shape in shapes.items()
                ]
                x = emit(self._KIND, x, *weights)
            return x

        super().__init__(body_of(run), name)


class GRU(_Recurrent):
    """The hidden state after each step of `[..., t, input_size]`, starting from zeros."""

    _KIND, _GATES = "gru", 3


class LSTM(_Recurrent):
    """The hidden state after each step of `[..., t, input_size]`, starting from zeros."""

    _KIND, _GATES = "lstm", 4
