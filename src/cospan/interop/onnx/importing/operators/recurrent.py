"""RNN, GRU and LSTM, each as a scan."""

from collections.abc import Callable, Sequence
from typing import Any

from cospan.frontend.control import scan
from cospan.frontend.wire import Wire, emit
from cospan.interop.onnx.importing.operators.shapes import pieces
from cospan.interop.onnx.importing.table import Refusal, rule
from cospan.library.basics import (
    broadcast,
    cast,
    dtype_of,
    gather,
    greatest,
    least,
    moved,
    positions,
    reshape,
    shape_of,
    tanh,
    where,
)

Activation = Callable[[Wire], Wire]
Cell = Callable[[Wire, list[Wire]], list[Wire]]
"""From one step of the projected input and the states to the next states."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Wire], float | None, float | None]] = {
    "relu": (lambda x: emit("relu", x), None, None),
    "tanh": (tanh, None, None),
    "sigmoid": (lambda x: emit("sigmoid", x), None, None),
    "softplus": (lambda x: emit("softplus", x), None, None),
    "softsign": (lambda x: x / (1 + abs(x)), None, None),
    "leakyrelu": (lambda x, alpha: emit("leaky_relu", x, negative_slope=alpha), 0.01, None),
    "elu": (lambda x, alpha: emit("elu", x, alpha=alpha), 1.0, None),
    "thresholdedrelu": (lambda x, alpha: where(x > alpha, x, 0), 1.0, None),
    "hardsigmoid": (lambda x, alpha, beta: least(greatest(alpha * x + beta, 0), 1), 0.2, 0.5),
    "affine": (lambda x, alpha, beta: alpha * x + beta, 1.0, 0.0),
    "scaledtanh": (lambda x, alpha, beta: alpha * tanh(beta * x), 1.0, 1.0),
}
"""Each with its default alpha and beta, if it has them."""

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_OPTIONS: dict[str, Any] = {"ignores": "hidden_size", "direction": tuple(_DIRECTIONS), "layout": (0, 1)}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[tuple[Activation, Activation]]:
    """Each function as it is, and with its input clipped."""
    remaining = iter(alphas), iter(betas)

    def bound(name: str) -> tuple[Activation, Activation]:
        if name.lower() not in _ACTIVATIONS:
            raise Refusal(f"has the activation {name!r}, which cospan does not have")
        function, *defaults = _ACTIVATIONS[name.lower()]
        extra = [next(given, default) for given, default in zip(remaining, defaults) if default is not None]

        def plain(x: Wire) -> Wire:
            return function(x, *extra)

        return plain, plain if clip is None else lambda x: plain(least(greatest(x, -clip), clip))

    return list(map(bound, names))


def _recurrence(
    make_cell: Callable[[int, Wire, Wire, Sequence[Any]], Cell], functions: Sequence[Any], direction: str,
    layout: int, x: Wire, weights: Wire, recurrent: Wire, bias: Wire | None, lengths: Wire | None,
    initial: Sequence[Wire | None],
) -> tuple[Wire, ...]:  # fmt: skip
    """`make_cell(direction, recurrent weight, recurrent bias, activations)`."""
    x = moved(x, [0], [1]) if layout else x
    (steps, batch, _), (_, gates, hidden) = shape_of(x), shape_of(recurrent)
    zero, ways = cast(0, dtype_of(x)), _DIRECTIONS[direction]
    share, runs = len(functions) // len(ways), []
    for way, backwards in enumerate(ways):
        biases = broadcast(zero, (2 * gates,)) if bias is None else gather(bias, way, 0)
        input_bias, state_bias = pieces(biases, 0, [gates, gates])
        cell = make_cell(way, gather(recurrent, way, 0), state_bias, functions[way * share :])

        def step(states: list[Wire], row: tuple[Wire, Wire], cell: Cell = cell) -> tuple[list[Wire], Wire]:
            new = cell(row[0], states)
            if lengths is None:
                return new, new[0]
            active = reshape(row[1] < lengths, (batch, 1))
            return [where(active, *pair) for pair in zip(new, states)], where(active, new[0], 0)

        first = [broadcast(zero, (batch, hidden)) if s is None else gather(s, way, layout) for s in initial]
        projected = emit("linear", x, gather(weights, way, 0), input_bias)
        last, history = scan(step, first, (projected, positions(steps)), reverse=backwards)
        runs.append([history, *last])
    history, *states = (
        emit("stack", *parts, axis=1 if k == 0 else layout) for k, parts in enumerate(zip(*runs))
    )
    return moved(history, [2], [0]) if layout else history, *states


def _gates(x: Wire, count: int, axis: int = -1) -> list[Wire]:
    return pieces(x, axis, [shape_of(x)[axis] // count] * count)


Floats = tuple[float, ...]


@rule("RNN", **_OPTIONS)
def _rnn(
    x: Wire, w: Wire, r: Wire, b: Wire | None = None, lengths: Wire | None = None, h: Wire | None = None, *,
    direction: str, activations: tuple[str, ...], layout: int = 0, activation_alpha: Floats = (),
    activation_beta: Floats = (), clip: float | None = None,
) -> tuple[Wire, ...]:  # fmt: skip
    def make_cell(way: int, weight: Wire, bias: Wire, functions: Sequence[Any]) -> Cell:
        return lambda row, states: [functions[0][1](row + emit("linear", states[0], weight, bias))]

    functions = _activations(activations, activation_alpha, activation_beta, clip)
    return _recurrence(make_cell, functions, direction, layout, x, w, r, b, lengths, [h])


@rule("GRU", **_OPTIONS)
def _gru(
    x: Wire, w: Wire, r: Wire, b: Wire | None = None, lengths: Wire | None = None, h: Wire | None = None, *,
    direction: str, linear_before_reset: int, activations: tuple[str, ...] = (), layout: int = 0,
    activation_alpha: Floats = (), activation_beta: Floats = (), clip: float | None = None,
) -> tuple[Wire, ...]:  # fmt: skip
    def make_cell(way: int, weight: Wire, bias: Wire, functions: Sequence[Any]) -> Cell:
        (_, f), (_, g) = functions[:2]
        on_update, on_reset, on_new = zip(_gates(weight, 3, 0), _gates(bias, 3))

        def cell(row: Wire, states: list[Wire]) -> list[Wire]:
            (update, reset, new), (state,) = _gates(row, 3), states
            update, reset = (
                f(update + emit("linear", state, *on_update)),
                f(reset + emit("linear", state, *on_reset)),
            )
            if linear_before_reset:
                new = g(new + reset * emit("linear", state, *on_new))
            else:
                new = g(new + emit("linear", reset * state, *on_new))
            return [(1 - update) * new + update * state]

        return cell

    names = activations or ("Sigmoid", "Tanh") * len(_DIRECTIONS[direction])
    functions = _activations(names, activation_alpha, activation_beta, clip)
    return _recurrence(make_cell, functions, direction, layout, x, w, r, b, lengths, [h])


@rule("LSTM", **_OPTIONS)
def _lstm(
    x: Wire, w: Wire, r: Wire, b: Wire | None = None, lengths: Wire | None = None, h: Wire | None = None,
    c: Wire | None = None, peepholes: Wire | None = None, *,
    direction: str, input_forget: int, activations: tuple[str, ...] = (), layout: int = 0,
    activation_alpha: Floats = (), activation_beta: Floats = (), clip: float | None = None,
) -> tuple[Wire, ...]:  # fmt: skip
    def make_cell(way: int, weight: Wire, bias: Wire, functions: Sequence[Any]) -> Cell:
        (_, f), (_, g), (squash, _) = functions[:3]
        peeps = None if peepholes is None else _gates(gather(peepholes, way, 0), 3)

        def cell(row: Wire, states: list[Wire]) -> list[Wire]:
            gates, memory = _gates(row + emit("linear", states[0], weight, bias), 4), states[1]

            def gate(which: int, memory: Wire) -> Any:
                return f(gates[which] if peeps is None else gates[which] + peeps[which] * memory)

            write = gate(0, memory)
            memory = (1 - write if input_forget else gate(2, memory)) * memory + write * g(gates[3])
            return [gate(1, memory) * squash(memory), memory]

        return cell

    names = activations or ("Sigmoid", "Tanh", "Tanh") * len(_DIRECTIONS[direction])
    functions = _activations(names, activation_alpha, activation_beta, clip)
    return _recurrence(make_cell, functions, direction, layout, x, w, r, b, lengths, [h, c])
