"""Recurrent layers as scans, so that the length of a sequence stays a dim."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from cospan.frontend.control import scan
from cospan.frontend.wire import Wire, emit
from cospan.interop.pytorch.table import rule
from cospan.library.basics import cast, concatenate, dtype_of, gather, moved, widened
from cospan.library.neural import linear
from cospan.library.recurrent import Step, gru_step, lstm_step


def _plain_step(activation: str, *recurrent: Wire) -> Step:
    def step(state: tuple[Wire], given: Wire) -> tuple[Any, Wire]:
        hidden = emit(activation, given + linear(state[0], *recurrent))
        return (hidden,), hidden

    return step


def _projected(step: Step, weight: Wire) -> Step:
    def projected(state: tuple[Wire, Wire], given: Wire) -> tuple[Any, Wire]:
        (hidden, cell), _ = step(state, given)
        return (hidden := linear(hidden, weight), cell), hidden

    return projected


_STEPS: dict[str, Callable[..., Step]] = {
    "lstm": lstm_step,
    "gru": gru_step,
    "rnn_tanh": partial(_plain_step, "tanh"),
    "rnn_relu": partial(_plain_step, "relu"),
}


def _layers(make: Callable[..., Step]) -> Any:
    def layers(
        x: Wire, hx: Any, params: Sequence[Wire], has_biases: bool, num_layers: int, dropout: float,
        train: bool, bidirectional: bool, batch_first: bool,
    ) -> Any:  # fmt: skip
        if dropout and train:
            return NotImplemented
        x, directions, finals = widened(moved(x, [0], [int(batch_first)])), 1 + bidirectional, []
        share = len(params) // (num_layers * directions)
        for layer in range(num_layers):
            x, outputs = emit("dropout_in_training", x, rate=dropout) if layer and dropout else x, []
            for place in range(layer * directions, (layer + 1) * directions):
                w_ih, w_hh, *rest = map(widened, params[place * share : (place + 1) * share])
                biases, projection = rest[: 2 * has_biases], rest[2 * has_biases :]
                step = make(w_hh, *biases[1:])
                step = _projected(step, *projection) if projection else step
                first = (hx,) if isinstance(hx, Wire) else hx
                state = tuple(cast(gather(each, place, 0), dtype_of(x)) for each in first)
                state, output = scan(step, state, linear(x, w_ih, *biases[:1]), bool(place % directions))
                finals.append(state)
                outputs.append(output)
            x = concatenate(outputs, -1)
        return moved(x, [0], [int(batch_first)]), *(emit("stack", *each) for each in zip(*finals))

    return layers


for _name, _make in _STEPS.items():
    rule(f"{_name}.input")(_layers(_make))


@contextmanager
def without_unrolling() -> Iterator[None]:
    """torch finds the shapes of these operators by running every step, which fixes their number."""
    key, thread = torch._C.DispatchKey.CompositeImplicitAutograd, threading.get_ident()
    kernels = {op: op.py_kernels[key] for op in (getattr(torch.ops.aten, name).input for name in _STEPS)}

    def shapes(kernel: Any, x: Any, hx: Any, *rest: Any) -> Any:
        if threading.get_ident() != thread:
            return kernel(x, hx, *rest)
        states = [hx] if isinstance(hx, torch.Tensor) else hx
        bidirectional, batch_first = rest[-2:]
        steps = x.transpose(0, int(batch_first))
        output = x.new_empty((*steps.shape[:2], states[0].shape[2] * (1 + bidirectional)))
        return output.transpose(0, int(batch_first)), *map(torch.empty_like, states)

    def install(change: Callable[[Any], Any]) -> None:
        for op, kernel in kernels.items():
            op.py_kernels[key] = change(kernel)
            op._dispatch_cache.clear()

    install(lambda kernel: partial(shapes, kernel))
    try:
        yield
    finally:
        install(lambda kernel: kernel)
