"""What the architectures of language models have in common."""

from dataclasses import dataclass

import cospan as cs
from cospan import CospanError, Diagram, f32
from cospan.nn.layer import body_of, parameter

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
    """A language model in two parts, since generation needs the `head` at the last position alone.

    `table` is the path of the token embeddings. A checkpoint may put `stored_prefix` before the paths,
    and hold `spare` tensors that are no parameters.
    """

    trunk: Diagram
    head: Diagram
    context: int
    table: str
    stored_prefix: str = ""
    spare: tuple[str, ...] = ()

    @property
    def diagram(self) -> Diagram:
        return (self.trunk >> self.head).typed(cs.i64["b", "t"])


def layer_count(count: int) -> range:
    if count > MAX_LAYERS:
        raise CospanError(f"a model has at most {MAX_LAYERS} layers, not {count}")
    return range(count)


def weight(path: str, *shape: int) -> cs.Wire:
    return parameter(path, f32, shape, ("normal", 0.02))


def embedding(rows: int, width: int, name: str) -> Diagram:
    """The picked rows as f32, however the table is stored."""
    return body_of(lambda ids: cs.cast(cs.gather(weight("weight", rows, width), ids), dtype=f32)).named(name)


def unembedding(path: str, rows: int, width: int) -> Diagram:
    return body_of(lambda x: cs.linear(x, weight(path, rows, width))).named("lm_head")
