"""The decoder that today's families vary: RMSNorm, rotary positions, grouped queries and a gated MLP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

import cospan as cs
from cospan import Copy, Diagram, FormatError, Wire
from cospan.models.config import Config
from cospan.models.decoder import ACTIVATIONS, Decoder, embedding, layer_count, unembedding
from cospan.models.rotary import Rotary, head_size, read_rotary
from cospan.nn import Linear, RMSNorm, parameter, residual


@dataclass(frozen=True)
class Transformer:
    """How a family differs from Llama. `decoder(config)` builds it at the sizes of a config.

    `norms` names those before and after attention, then before and after the MLP; `""` is none. With
    `centred_norms` their weights are stored less 1. `qk_norm` normalises queries and keys, head by head or
    whole. `fused` has `qkv_proj` and `gate_up_proj`. `windows`, `rotaries` and `mlps` have an entry for each
    layer, where `None` is no window, no positions, or the gated MLP.
    """

    norms: tuple[str, str, str, str] = ("input_layernorm", "", "post_attention_layernorm", "")
    centred_norms: bool = False
    qk_norm: Literal["head", "whole"] | None = None
    fused: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    activation: Diagram | None = None
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    windows: Sequence[int | None] | None = None
    rotaries: Sequence[Rotary | None] | None = None
    mlps: Sequence[Diagram | None] | None = None

    def decoder(self, config: Config) -> Decoder:
        vocabulary, width = config.get("vocab_size", int), config.get("hidden_size", int)
        count = len(layers_of(config))
        rotaries = self.rotaries or [read_rotary(config)] * count
        context = min((r.context for r in rotaries if r), default=config.get("max_position_embeddings", int))
        dense = cache(lambda: self._mlp(config))
        mlps = [dense() if mlp is None else mlp for mlp in self.mlps or [None] * count]
        attention = cache(lambda window, rotary: self._attention(config, window, rotary))

        blocks: dict[object, Diagram] = {}  # Equal layers share a body, which is then checked once.
        trunk = _scaled(embedding(vocabulary, width, "model.embed_tokens"), self.embedding_scale)
        for index, window, rotary, mlp in zip(
            range(count), self.windows or [None] * count, rotaries, mlps, strict=True
        ):
            if (key := (window, rotary, id(mlp))) not in blocks:
                attend = self._branch(config, attention(window, rotary), *self.norms[:2])
                blocks[key] = attend >> self._branch(config, mlp, *self.norms[2:])
            trunk = trunk >> blocks[key].named(f"model.layers.{index}")

        table, tied = "model.embed_tokens.weight", config.get("tie_word_embeddings", bool, False)
        head = self._norm(config, width, "model.norm") >> unembedding(
            f"/{table}" if tied else "weight", vocabulary, width
        )
        head = _scaled(head, self.logit_scale)
        if cap := self.logit_softcap:
            head = head >> cs.trace(lambda logits: cs.tanh(logits / cap) * cap)
        shorts = {rotary.short for rotary in rotaries if rotary and rotary.short}
        spare = ".rotary_emb.inv_freq", "lm_head.weight"
        return Decoder(
            trunk, head, context, table, spare=spare, short=shorts.pop() if len(shorts) == 1 else None
        )

    def _norm(self, config: Config, width: int, name: str) -> Diagram:
        eps = config.get("rms_norm_eps", float, 1e-6)
        if not self.centred_norms:
            return RMSNorm(width, eps, name=name)

        def norm(x: Wire) -> Wire:
            stored = parameter("weight", cs.f32, (width,), ("constant", 0.0))
            return cs.rms_norm(x, 1 + cs.cast(stored, dtype=cs.f32), eps=eps)

        return cs.trace(norm).named(name)

    def _branch(self, config: Config, body: Diagram, before: str, after: str) -> Diagram:
        width = config.get("hidden_size", int)
        if before:
            body = self._norm(config, width, before) >> body
        if after:
            body = body >> self._norm(config, width, after)
        return residual(_scaled(body, self.residual_scale))

    def _attention(self, config: Config, window: int | None, rotary: Rotary | None) -> Diagram:
        """Each of the `groups` heads of keys and values serves several heads of queries."""
        width, heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
        groups, size = config.get("num_key_value_heads", int, heads), head_size(config)
        if heads % groups or not size:
            raise FormatError(
                f"{config.source} has {heads} heads of {size} in {groups} groups, which do not fit"
            )
        widths = {"q_proj": heads * size, "k_proj": groups * size, "v_proj": groups * size}
        project = self._projections(width, widths, "qkv_proj", self.qkv_bias)

        def by_head(name: str, count: int) -> Diagram:
            split: Diagram = cs.split_heads(heads=groups) >> cs.split_heads(heads=count // groups)
            if self.qk_norm == "whole" and name:
                return self._norm(config, count * size, name) >> split
            return split >> self._norm(config, size, name) if self.qk_norm and name else split

        def attend(q: Wire, k: Wire, v: Wire) -> Wire:
            if rotary:
                q, k = rotary(q, k)
            mixed = cs.attention(
                q,
                k,
                v,
                causal=True,
                scale=self.attention_scale,
                window=window,
                softcap=self.attention_softcap,
            )
            return cs.merge_heads(cs.merge_heads(mixed))

        split = by_head("q_norm", heads) @ by_head("k_norm", groups) @ by_head("", groups)
        mix = Linear(heads * size, width, self.output_bias, name="o_proj")
        return (project >> split >> cs.trace(attend) >> mix).named("self_attn")

    def _mlp(self, config: Config) -> Diagram:
        width, hidden = config.get("hidden_size", int), config.get("intermediate_size", int)
        widen = self._projections(
            width, {"gate_proj": hidden, "up_proj": hidden}, "gate_up_proj", self.mlp_bias
        )
        activation = read_activation(config) if self.activation is None else self.activation
        narrow = Linear(hidden, width, self.mlp_bias, name="down_proj")
        return (widen >> activation @ cs.Id() >> cs.multiply >> narrow).named("mlp")

    def _projections(self, width: int, outputs: dict[str, int], fused: str, bias: bool) -> Diagram:
        if self.fused:
            *cuts, total = np.cumsum([*outputs.values()]).tolist()
            split: Diagram = cs.trace(lambda x: np.split(x, cuts, axis=-1), outputs=len(outputs))
            return Linear(width, total, bias, name=fused) >> split
        each: Diagram = cs.Id(0)
        for name, size in outputs.items():
            each = each @ Linear(width, size, bias, name=name)
        return (Copy() if len(outputs) == 2 else cs.Spider(1, len(outputs))) >> each


def _scaled(body: Diagram, scale: float) -> Diagram:
    return body if scale == 1 else body >> cs.trace(lambda x: x * scale)


def layers_of(config: Config) -> range:
    return layer_count(config.get("num_hidden_layers", int))


def read_activation(config: Config, name: str = "hidden_act", default: str = "silu") -> Diagram:
    return ACTIVATIONS[config.choose(name, default, *(other for other in ACTIVATIONS if other != default))]


def read_windows(config: Config, window: int | None, slides: Callable[[int], bool]) -> list[int | None]:
    """The window of each layer. `slides` tells which have one, unless the config lists `layer_types`."""
    usual = ["sliding_attention" if window and slides(i) else "full_attention" for i in layers_of(config)]
    kinds = config.each("layer_types", len(usual), ("full_attention", "sliding_attention"), usual)
    if window is None and "sliding_attention" in kinds:
        raise FormatError(f"{config.source} has sliding_attention in its layer_types, but no sliding_window")
    return [window if kind == "sliding_attention" else None for kind in kinds]
