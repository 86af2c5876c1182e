"""Recurrent layers as scans over `[..., t, features]`, from a zero state, in PyTorch's order of gates."""

from collections.abc import Callable
from typing import Any

from cospan.frontend.control import scan
from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire
from cospan.ir.traits import Trait
from cospan.library.basics import (
    broadcast,
    cast,
    dtype_of,
    last_axes,
    moved,
    ranked,
    result_dtype,
    sliced,
    tanh,
    widened,
    working,
)
from cospan.library.neural import linear, sigmoid

Step = Callable[[Any, Wire], tuple[Any, Wire]]


def _gates(x: Wire, count: int) -> list[Wire]:
    width = ranked(x)[-1] // count
    return [sliced(x, -1, gate * width, width) for gate in range(count)]


def _unrolled(step: Step, states: int, x: Wire, w_ih: Wire, w_hh: Wire, b_ih: Wire, b_hh: Wire) -> Wire:
    """The inputs of all steps go through one product before the loop. The state of halves is kept in f32."""
    last_axes(x, 2)
    dtype = result_dtype(x, w_ih, w_hh, b_ih, b_hh)
    inputs = linear(cast(x, working(dtype)), w_ih, b_ih)
    zeros = broadcast(cast(0, dtype_of(inputs)), (*ranked(x)[:-2], ranked(w_hh)[-1]))
    _, outputs = scan(step, (zeros,) * states, moved(inputs, [-2], [0]))
    return cast(moved(outputs, [0], [-2]), dtype)


def gru_step(*recurrent: Wire) -> Step:
    """`recurrent` is the weight of the state, and its bias if it has one."""

    def step(state: tuple[Wire], given: Wire) -> tuple[Any, Wire]:
        (hidden,) = state
        (x_r, x_z, x_n), (h_r, h_z, h_n) = _gates(given, 3), _gates(linear(hidden, *recurrent), 3)
        candidate = tanh(x_n + sigmoid(x_r + h_r) * h_n)
        hidden = candidate + sigmoid(x_z + h_z) * (hidden - candidate)
        return (hidden,), hidden

    return step


def lstm_step(*recurrent: Wire) -> Step:
    def step(state: tuple[Wire, Wire], given: Wire) -> tuple[Any, Wire]:
        hidden, cell = state
        admit, retain, candidate, show = _gates(given + linear(hidden, *recurrent), 4)
        cell = sigmoid(retain) * cell + sigmoid(admit) * tanh(candidate)
        hidden = sigmoid(show) * tanh(cell)
        return (hidden, cell), hidden

    return step


@definition(traits=Trait.CONTRACTS)
def gru(x: Wire, w_ih: Wire, w_hh: Wire, b_ih: Wire, b_hh: Wire) -> Wire:
    return _unrolled(gru_step(widened(w_hh), widened(b_hh)), 1, x, w_ih, w_hh, b_ih, b_hh)


@definition(traits=Trait.CONTRACTS)
def lstm(x: Wire, w_ih: Wire, w_hh: Wire, b_ih: Wire, b_hh: Wire) -> Wire:
    return _unrolled(lstm_step(widened(w_hh), widened(b_hh)), 2, x, w_ih, w_hh, b_ih, b_hh)
