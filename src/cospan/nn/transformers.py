"""Attention and transformer layers, with the arguments, masks and parameters of PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import cospan as cs
from cospan import CheckError, Diagram, Wire, f32
from cospan.api.diagram import Configurable, Params, boxed
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import emit
from cospan.ir.op import Op
from cospan.nn.layer import ZEROS, Layer, body_of, count, flag, parameter, probability
from cospan.nn.layers import Dropout, Linear
from cospan.nn.norms import LayerNorm
from cospan.support.errors import caller, suggestion
from cospan.types.tensors import UNKNOWN

Activation = str | Callable[[Wire], Wire]


class _Masked(Layer, Configurable):
    """A layer that has a diagram for each choice of its masks and flags, all with the same parameters."""

    _INPUTS: tuple[str, ...]
    _OPTIONS: dict[str, bool | None]
    """In the order of PyTorch's `forward`: None for a mask, and the default of a flag."""

    def __init__(self, forward: Callable[..., Any], name: str | None) -> None:
        self._forward, self._variants = forward, dict[object, Diagram]()
        super().__init__(self._body((), {}), name)

    def _body(self, masks: tuple[str, ...], flags: dict[str, bool]) -> Diagram:
        def run(*wires: Wire) -> object:
            return self._forward(**(self._OPTIONS | flags | dict(zip((*self._INPUTS, *masks), wires))))

        return Diagram(trace_graph(run, [UNKNOWN] * (len(self._INPUTS) + len(masks)), definition=True))

    def taking(self, *masks: str, **flags: bool) -> Diagram:
        """The same layer, with these masks as further inputs, and with flags such as `is_causal=True`."""
        for names, is_mask in ((masks, True), (flags, False)):
            known = [name for name, default in self._OPTIONS.items() if (default is None) == is_mask]
            for name in names:
                if name not in known:
                    hint = suggestion(name, known) or f": it has {', '.join(known)}"
                    raise CheckError(f"{self.name} has no {'mask' if is_mask else 'flag'} {name!r}{hint}")
        if (
            key := (masks, *sorted((name, flag(name, x)) for name, x in flags.items()))
        ) not in self._variants:
            body, (own,) = self._body(masks, flags), self.graph.labels
            op = Op(own.operation, body.inputs, body.outputs, own.attrs | {"body": body.graph})
            self._variants[key] = boxed(op, self.name, caller())
        return self._variants[key]

    if not TYPE_CHECKING:

        def __call__(self, *args: object, params: Params = None, **keywords: object) -> object:
            names = (*self._INPUTS, *self._OPTIONS)
            if len(args) > len(names) or keywords.keys() & names[: len(args)]:
                raise CheckError(f"{self.name} takes {', '.join(names)}, each at most once")
            given = {name: x for name, x in (dict(zip(names, args)) | keywords).items() if x is not None}
            inputs = [given.pop(name) for name in self._INPUTS if name in given]
            masks = {name: given.pop(name) for name in list(given) if self._OPTIONS.get(name) is None}
            variant = self.taking(*masks, **given)
            if not inputs and not masks:
                return variant
            if len(inputs) < len(self._INPUTS):
                raise CheckError(f"{self.name} needs {', '.join(self._INPUTS)}")
            results = variant(*inputs, *masks.values(), params=params)
            return (results, None) if variant.outputs < self.outputs else results


class MultiheadAttention(_Masked):
    """From `query`, `key` and `value` to the result and the weights, as PyTorch's layer.

    A call takes `key_padding_mask`, `need_weights`, `attn_mask`, `average_attn_weights` and `is_causal`.
    In a mask, True hides a key, and floats are added to the scores.
    """

    _INPUTS = ("query", "key", "value")
    _OPTIONS = {  # noqa: RUF012
        "key_padding_mask": None,
        "need_weights": True,
        "attn_mask": None,
        "average_attn_weights": True,
        "is_causal": False,
    }

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        name: str | None = None,
        dtype: object = f32,
    ) -> None:
        width, heads, rate = (
            count("embed_dim", embed_dim),
            count("num_heads", num_heads),
            probability(dropout),
        )
        if width % heads:
            raise CheckError(f"{heads} heads do not divide a width of {width}")
        widths = [width, *(width if n is None else count(k, n) for k, n in (("kdim", kdim), ("vdim", vdim)))]

        def weight(path: str, rows: int, columns: int) -> Wire:
            return parameter(path, dtype, (rows, columns), ("uniform", math.sqrt(6 / (rows + columns))))

        def project_out(x: Wire) -> Wire:
            matrix = parameter("weight", dtype, (width, width), ("uniform", width**-0.5))
            return cs.linear(x, matrix, parameter("bias", dtype, (width,), ZEROS) if bias else None)

        def in_order(x: Wire) -> Wire:
            return x if flag("batch_first", batch_first) else emit("swapaxes", x, axis1=0, axis2=-2)

        def forward(query: Wire, key: Wire, value: Wire, **options: Any) -> list[Wire]:
            if len(set(widths)) == 1:
                matrices = list(cs.split(weight("in_proj_weight", 3 * width, width), 3))
            else:
                matrices = [weight(f"{part}_proj_weight", width, n) for part, n in zip("qkv", widths)]
            biases = (
                cs.split(parameter("in_proj_bias", dtype, (3 * width,), ZEROS), 3) if bias else [None] * 3
            )
            parts = zip(map(in_order, (query, key, value)), matrices, biases)
            q, k, v = (cs.split_heads(cs.linear(*part), heads=heads) for part in parts)
            given = {name: options[name] for name in ("attn_mask", "key_padding_mask")}
            masks = [emit(name, q, k, mask) for name, mask in given.items() if mask is not None]
            masks = [masks[0] + masks[1]] if len(masks) == 2 else masks
            causal = options["is_causal"] and options["attn_mask"] is None
            mixed = emit("attention", q, k, v, *masks, causal=causal, dropout=rate)
            results = [in_order(out_proj(cs.merge_heads(mixed)))]
            if options["need_weights"]:
                pattern = cs.cast(
                    emit("attention_pattern", emit("attention_scores", q, k, *masks, causal=causal)),
                    dtype=cs.dtype_of(mixed),
                )
                results.append(cs.mean(pattern, axis=-3) if options["average_attn_weights"] else pattern)
            return results

        bias = flag("bias", bias)
        out_proj = body_of(project_out).named("out_proj")
        super().__init__(forward, name)


class _TransformerLayer(_Masked):
    _ATTENTIONS: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: object = f32,
    ) -> None:
        function = (
            {"relu": cs.relu, "gelu": cs.gelu}.get(activation) if isinstance(activation, str) else activation
        )
        if not callable(function):
            raise CheckError(f'an activation is "relu", "gelu" or a function, not {activation!r:.80}')
        attention = partial(MultiheadAttention, d_model, nhead, dropout, bias, batch_first=batch_first)
        attentions = [attention(name=path, dtype=dtype) for path in self._ATTENTIONS]
        feed_forward = (
            Linear(d_model, dim_feedforward, bias, name="linear1", dtype=dtype)
            >> cs.trace(function)
            >> Dropout(dropout, name="dropout")
            >> Linear(dim_feedforward, d_model, bias, name="linear2", dtype=dtype)
        )
        numbers = range(1, len(attentions) + 2)
        norms = [LayerNorm(d_model, layer_norm_eps, bias=bias, name=f"norm{k}", dtype=dtype) for k in numbers]
        dropouts = [Dropout(dropout, name=f"dropout{k}") for k in numbers]

        def forward(**given: Any) -> Wire:
            def attend(layer: MultiheadAttention, side: str, x: Wire) -> Wire:
                keys = given["memory"] if side == "memory" else x
                y: Wire = layer(
                    x,
                    keys,
                    keys,
                    need_weights=False,
                    attn_mask=given[f"{side}_mask"],
                    key_padding_mask=given[f"{side}_key_padding_mask"],
                    is_causal=given.get(f"{side}_is_causal", given.get("is_causal")),
                )[0]
                return y

            blocks: list[Callable[[Wire], Wire]] = [
                partial(attend, *pair) for pair in zip(attentions, self._INPUTS)
            ]
            blocks.append(feed_forward)
            x: Wire = given[self._INPUTS[0]]
            for block, norm, drop in zip(blocks, norms, dropouts):
                x = x + drop(block(norm(x))) if flag("norm_first", norm_first) else norm(x + drop(block(x)))
            return x

        super().__init__(forward, name)


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and a feed-forward block on `src`, as PyTorch's layer.

    A call takes `src_mask`, `src_key_padding_mask` and `is_causal`, and `taking` makes the masks wires.
    """

    _INPUTS, _ATTENTIONS = ("src",), ("self_attn",)
    _OPTIONS = {"src_mask": None, "src_key_padding_mask": None, "is_causal": False}  # noqa: RUF012


class TransformerDecoderLayer(_TransformerLayer):
    """Self-attention on `tgt`, attention to `memory`, and a feed-forward block, as PyTorch's layer.

    A call takes `tgt_mask`, `tgt_key_padding_mask` and `tgt_is_causal`, and the same for `memory`.
    """

    _INPUTS, _ATTENTIONS = ("tgt", "memory"), ("self_attn", "multihead_attn")
    _OPTIONS = {  # noqa: RUF012
        "tgt_mask": None,
        "memory_mask": None,
        "tgt_key_padding_mask": None,
        "memory_key_padding_mask": None,
        "tgt_is_causal": False,
        "memory_is_causal": False,
    }
