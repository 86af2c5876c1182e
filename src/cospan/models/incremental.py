"""From a causal model on whole sequences to its step with a key-value cache.

This is a functor. Each causal attention also writes its keys and values to a cache and reads all that are
there, each `positions` counts on from the start, and every other box stays as it is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import cospan as cs
from cospan import Diagram, Dim, RecordType, TensorType, Wire, i64
from cospan.check.check import check
from cospan.frontend.replay import emit_node, replay
from cospan.frontend.tracing import trace_graph
from cospan.ir.program import Node
from cospan.models.decoder import Decoder
from cospan.pipeline import opened


def step_diagram(decoder: Decoder, params: Mapping[str, Any]) -> tuple[Diagram, RecordType]:
    """The step, and the type of its cache, which has room for `capacity` positions.

    The step takes the cache, the new tokens `[1, t]`, the position of the first, and the positions to read
    from the cache, `arange(window)`. It gives the cache and the last token's logits.
    """
    tokens, window, capacity = i64[1, Dim("t", min=1)], Dim("window", min=1), Dim("capacity", min=1)
    program = opened(
        check(decoder.trunk.graph, [tokens], params), lambda op: op.kind in ("attention", "positions")
    )
    slots = {node: index for index, node in enumerate(program.steps) if node.op.kind == "attention"}

    def cached(wire: int) -> TensorType:
        type = program.types[wire]
        return type.with_shape((*type.shape[:-2], capacity, type.shape[-1]))

    fields = {
        f"{name}{slot}": cached(wire)
        for node, slot in slots.items()
        for name, wire in zip("kv", node.inputs[1:])
    }

    def step(cache: Wire, ids: Wire, start: Wire, readable: Wire) -> tuple[dict[str, Wire], Wire]:
        places = start + cs.positions(ids)
        visible = readable <= places[:, None]
        written: dict[str, Wire] = {}

        def rule(node: Node, args: Sequence[Wire]) -> list[Wire]:
            if node.op.kind == "positions":
                return [places]
            if node not in slots:
                return emit_node(node, args)
            names = [f"{name}{slots[node]}" for name in "kv"]
            written.update(
                (n, cs.update_slice(cache[n], new, start, axis=-2)) for n, new in zip(names, args[1:])
            )
            keys, values = (cs.slice(written[name], axis=-2, size=window) for name in names)
            reach, scale, softcap = (node.op.attrs.get(name) for name in ("window", "scale", "softcap"))
            seen = visible & (readable > places[:, None] - reach) if reach else visible
            return [cs.attention(args[0], keys, values, seen, scale=scale, softcap=softcap)]

        (hidden,) = replay(program, [ids], rule)
        return written, decoder.head(hidden[0, -1:])[0]

    types = RecordType(fields), tokens, i64[()], i64[window]
    return Diagram(trace_graph(step, types, definition=True), "step").typed(*types), types[0]
