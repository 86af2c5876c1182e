"""What the architectures of language models have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import CospanError, Diagram, f32
from cospan.nn import parameter

MAX_LAYERS = 1000

ACTIVATIONS: dict[str, Diagram] = {
    "gelu_new": cs.gelu(approximate="tanh"),
    "gelu_pytorch_tanh": cs.gelu(approximate="tanh"),
    "gelu": cs.gelu,
    "relu": cs.relu,
    "silu": cs.silu,
    "swish": cs.silu,
}


@dataclass(frozen=True)
class Decoder:
    """A language model: a `trunk` from token ids, a `head` to logits, and how a checkpoint stores them.

    A trunk with two inputs takes the ids of a source text first. `table` is the path of the token embeddings.
    A checkpoint may put `stored_prefix` before the paths, and hold `spare` tensors that are no parameters.
    `arranged` gives its tensors as the diagram takes them. `untied` are the options that give the model a
    head of its own. `short` is that of its `Rotary`.
    """

    trunk: Diagram
    head: Diagram
    context: int
    table: str
    stored_prefix: str = ""
    spare: tuple[str, ...] = ()
    arranged: Callable[[Mapping[str, NDArray[np.generic]]], dict[str, NDArray[np.generic]]] = dict
    untied: Mapping[str, object] = field(default_factory=lambda: {"tie_word_embeddings": False})
    short: int | None = None

    @property
    def diagram(self) -> Diagram:
        source = [cs.i64["b", "s"]] if self.trunk.inputs == 2 else []
        return (self.trunk >> self.head).typed(*source, cs.i64["b", "t"])


def layer_count(count: int) -> range:
    if count > MAX_LAYERS:
        raise CospanError(f"a model has at most {MAX_LAYERS} layers, not {count}")
    return range(count)


def weight(path: str, *shape: int) -> cs.Wire:
    return parameter(path, f32, shape, ("normal", 0.02))


def embedding(rows: int, width: int, name: str, path: str = "weight") -> Diagram:
    """The picked rows as f32, however the table is stored."""
    rows_of: Diagram = cs.trace(lambda ids: cs.cast(cs.gather(weight(path, rows, width), ids), dtype=f32))
    return rows_of.named(name)


def unembedding(path: str, rows: int, width: int) -> Diagram:
    logits: Diagram = cs.trace(lambda x: cs.linear(x, weight(path, rows, width)))
    return logits.named("lm_head")
