"""Dense layers, attention and what lies between them, with PyTorch's parameters and initialisation."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import cospan as cs
from cospan import CheckError, Copy, Diagram, Id, Wire, f32
from cospan.frontend.tracer import inline
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import emit
from cospan.nn.layer import ZEROS, Layer, Plain, body_of, count, flag, parameter, probability
from cospan.types.tensors import MAX_RANK, UNKNOWN, as_dtype


@lru_cache(maxsize=256)
def _linear(inputs: int, outputs: int, bias: bool, dtype: Any) -> Diagram:
    init = ("uniform", inputs**-0.5)

    def linear(x: Wire) -> Wire:
        weight = parameter("weight", dtype, (outputs, inputs), init)
        if bias and dtype in (cs.f16, cs.bf16):  # The definition adds the bias before it rounds.
            return cs.linear(x, weight, parameter("bias", dtype, (outputs,), init))
        y = x @ weight.T
        return y + parameter("bias", dtype, (outputs,), init) if bias else y

    return body_of(linear)


class Linear(Layer):
    """`x @ weight.T + bias` on the last axis. `weight` is `[out_features, in_features]`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: Any = f32,
    ) -> None:
        sizes = count("in_features", in_features), count("out_features", out_features)
        super().__init__(_linear(*sizes, flag("bias", bias), as_dtype(dtype)), name)


class Embedding(Layer):
    """The rows of `weight`, which is `[num_embeddings, embedding_dim]`, that integer ids pick."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, name: str | None = None, dtype: Any = f32
    ) -> None:
        shape = count("num_embeddings", num_embeddings), count("embedding_dim", embedding_dim)
        super().__init__(
            body_of(lambda ids: cs.gather(parameter("weight", dtype, shape, ("normal", 1.0)), ids)), name
        )


class Attention(Layer):
    """Multi-head self-attention over `[..., t, width]`, with the parameters of PyTorch's."""

    def __init__(
        self, width: int, heads: int, causal: bool = False, *, name: str | None = None, dtype: Any = f32
    ) -> None:
        if count("width", width) % count("heads", heads):
            raise CheckError(f"{heads} heads do not divide a width of {width}")

        def attend(x: Wire) -> Wire:
            weight = parameter("in_proj_weight", dtype, (3 * width, width), ("uniform", (1.5 / width) ** 0.5))
            parts: Iterable[Wire] = cs.split(
                cs.linear(x, weight, parameter("in_proj_bias", dtype, (3 * width,), ZEROS)), 3, axis=-1
            )
            q, k, v = (cs.split_heads(part, heads=heads) for part in parts)
            return cs.merge_heads(cs.attention(q, k, v, causal=causal))

        super().__init__(body_of(attend) >> Linear(width, width, name="out_proj", dtype=dtype), name)


class CausalAttention(Attention):
    """Attention in which each position sees only itself and those before it."""

    def __init__(self, width: int, heads: int, *, name: str | None = None, dtype: Any = f32) -> None:
        super().__init__(width, heads, causal=True, name=name, dtype=dtype)


class Dropout(Layer):
    """In training, zeroes each element with probability `p`, and scales up the others."""

    def __init__(self, p: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(body_of(lambda x: emit("dropout_in_training", x, rate=probability(p))), name)


class Flatten(Plain):
    """Merges the axes from `start_dim` on into one."""

    def __init__(self, start_dim: int = 1) -> None:
        if type(start_dim) is not int or not 0 <= start_dim < MAX_RANK:
            raise CheckError(f"start_dim is an axis from 0 up, not {start_dim!r:.80}")
        body = body_of(lambda x: x.reshape((*(cs.size_of(x, axis) for axis in range(start_dim)), -1)))
        super().__init__(body.named("Flatten").graph, "Flatten")


def residual(block: Diagram) -> Diagram:
    """`x + block(x)`. Any further inputs and outputs of the block pass on below."""
    if not isinstance(block, Diagram) or not block.inputs or not block.outputs:
        raise CheckError(f"residual needs a diagram with an input and an output, not {block!r:.80}")
    return Copy() @ Id(block.inputs - 1) >> Id() @ block >> cs.add @ Id(block.outputs - 1)


def skip(block: Diagram, axis: int = 1) -> Diagram:
    """`x` and then `block(x)`, joined along an axis. Any further inputs and outputs pass on below."""
    if not isinstance(block, Diagram) or not block.inputs or not block.outputs:
        raise CheckError(f"skip needs a diagram with an input and an output, not {block!r:.80}")
    return Copy() @ Id(block.inputs - 1) >> Id() @ block >> cs.concatenate(axis=axis) @ Id(block.outputs - 1)


def stack(*blocks: Diagram | Iterable[Diagram]) -> Diagram:
    """The blocks one after another on the first wire. Each reads the other wires, such as a mask, as well.

    A block with fewer inputs than the others takes the first ones.
    """
    flat = [each for given in blocks for each in (given if isinstance(given, Iterable) else [given])]
    for block in flat:
        if not isinstance(block, Diagram) or not block.inputs or block.outputs != 1:
            raise CheckError(f"stack needs diagrams with an input and one output, not {block!r:.80}")

    def run(x: Wire, *context: Wire) -> Wire:
        for block in flat:
            (x,) = inline(block.graph, [x, *context[: block.inputs - 1]])
        return x

    inputs = max((block.inputs for block in flat), default=1)
    return Diagram(trace_graph(run, [UNKNOWN] * inputs, definition=True))
