"""Keeping the `backward` of each `autograd.Function`, which an export drops.

While a module is exported, such a function runs its forward, and its results pass through a marker.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction


@torch.library.custom_op("cospan::own_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _marker(tensors: list[torch.Tensor], results: int, number: int) -> list[torch.Tensor]:
    return [each.clone() for each in tensors[:results]]


_marker.register_fake(lambda tensors, results, number: list(map(torch.empty_like, tensors[:results])))


@dataclass(frozen=True)
class Backward:
    """It takes the results, the inputs at `places`, what was saved, and then a cotangent for each result."""

    function: Any
    context: Any
    results: int
    places: list[int]
    fields: list[str]
    """The attributes of the context that hold tensors."""

    def __str__(self) -> str:
        return str(self.function.__name__)

    __repr__ = __str__

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor | None]:
        context, saved = copy.copy(self.context), iter(tensors[self.results + len(self.places) :])
        vars(context).update(zip(self.fields, saved))
        context.saved_tensors = tuple(None if each is None else next(saved) for each in context.to_save)
        pulled = self.function.backward(context, *saved)
        return [(pulled if isinstance(pulled, tuple) else (pulled,))[place] for place in self.places]


def own_backward(tensors: Sequence[object], backward: Backward) -> None:
    """The target of the nodes that are markers."""


@contextmanager
def marking() -> Iterator[list[Backward]]:
    found, thread = list[Backward](), threading.get_ident()

    def apply(cls: Any, *args: Any, **keywords: Any) -> Any:
        is_ours = threading.get_ident() == thread and torch.is_grad_enabled()
        if not is_ours or cls.__module__.startswith("torch."):
            return super(_SingleLevelFunction, cls).apply(*args, **keywords)
        context, is_apart = FunctionCtx(), cls.setup_context is not _SingleLevelFunction.setup_context
        needs = tuple(isinstance(each, torch.Tensor) and each.is_floating_point() for each in args)
        context.needs_input_grad, context.to_save = needs, ()
        value = cls.forward(*args) if is_apart else cls.forward(context, *args)
        if is_apart:
            cls.setup_context(context, args, value)
        results = list(value) if isinstance(value, tuple) else [value]
        if not all(isinstance(each, torch.Tensor) for each in results):
            return value
        fields = {name: each for name, each in vars(context).items() if isinstance(each, torch.Tensor)}
        places = [place for place, need in enumerate(needs) if need]
        saved = [*fields.values(), *(each for each in context.to_save if each is not None)]
        found.append(Backward(cls, context, len(results), places, list(fields)))
        results = _marker(
            [*results, *(args[place] for place in places), *saved], len(results), len(found) - 1
        )
        return tuple(results) if isinstance(value, tuple) else results[0]

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True):
        yield found


def resolve(module: torch.fx.GraphModule, found: Sequence[Backward]) -> None:
    """Gives each marker its backward, in place of the number."""
    for graph in (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in graph.find_nodes(op="call_function", target=torch.ops.cospan.own_backward.default):
            node.target, node.args = own_backward, (node.args[0], found[node.args[2]])
