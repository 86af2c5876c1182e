"""T5, from the ids of a source and of the text so far to logits, with the names of its checkpoints."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import Copy, Diagram, FormatError, Id, Wire
from cospan.models.config import Config
from cospan.models.decoder import ACTIVATIONS, Decoder, embedding, layer_count, unembedding, weight
from cospan.models.pretrained import are_equal
from cospan.nn import Linear, RMSNorm, residual

_CONTEXT = 1 << 16
"""Relative positions set no limit of their own."""

_UNUSED = "dropout_rate classifier_dropout initializer_factor n_positions"
_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


@dataclass(frozen=True)
class _Sizes:
    vocabulary: int
    width: int
    hidden: int
    heads: int
    head_size: int
    buckets: int
    reach: int
    eps: float
    activation: Diagram
    is_gated: bool


def buckets_by_offset(count: int, reach: int, is_causal: bool) -> NDArray[np.int64]:
    """The bucket of a key from `reach` before its query to `reach` after. Far buckets widen geometrically."""
    offsets = np.arange(-reach, reach + 1)
    side, distance = (count, np.maximum(-offsets, 0)) if is_causal else (count // 2, np.abs(offsets))
    exact = side // 2
    # Rounded as in training, since some distances lie on the very edge of a bucket.
    log = np.log(np.maximum(distance, exact).astype(np.float32) / exact, dtype=np.float64).astype(np.float32)
    far = exact + (log / math.log(reach / exact) * (side - exact)).astype(np.int64)
    buckets = np.where(distance < exact, distance, np.minimum(far, side - 1))
    return buckets if is_causal else buckets + side * (offsets > 0)


def _attention(sizes: _Sizes, attend: Diagram) -> Diagram:
    """From what asks, and what is attended to."""
    inner = sizes.heads * sizes.head_size
    q, k, v = (
        Linear(sizes.width, inner, False, name=name) >> cs.split_heads(heads=sizes.heads) for name in "qkv"
    )
    merged: Diagram = q @ (Copy() >> k @ v) >> attend >> cs.merge_heads
    return merged >> Linear(inner, sizes.width, False, name="o")


def _norm(sizes: _Sizes, name: str = "layer_norm") -> Diagram:
    return RMSNorm(sizes.width, sizes.eps, name=name)


def _self_attention(sizes: _Sizes, stack: str) -> Diagram:
    is_causal, reach = stack == "decoder", sizes.reach
    buckets = buckets_by_offset(sizes.buckets, reach, is_causal)
    path = f"/{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"  # It serves every block.

    def attend(q: Wire, k: Wire, v: Wire) -> Wire:
        offsets = cs.positions(k, axis=-2) - cs.positions(q, axis=-2)[:, None]
        by_offset = cs.cast(weight(path, sizes.buckets, sizes.heads)[buckets], dtype=cs.f32).T
        bias = cs.gather(by_offset, cs.clip(offsets, -reach, reach) + reach, axis=1)
        return cs.attention(q, k, v, bias, causal=is_causal, scale=1.0)

    return residual(_norm(sizes) >> (Copy() >> _attention(sizes, cs.trace(attend))).named("SelfAttention"))


def _mlp(sizes: _Sizes) -> Diagram:
    def widen(name: str) -> Diagram:
        return Linear(sizes.width, sizes.hidden, False, name=name)

    wide: Diagram = widen("wi") >> sizes.activation
    if sizes.is_gated:
        wide = Copy() >> (widen("wi_0") >> sizes.activation) @ widen("wi_1") >> cs.multiply
    narrow = Linear(sizes.hidden, sizes.width, False, name="wo")
    return residual(_norm(sizes) >> (wide >> narrow).named("DenseReluDense"))


def _embedding(sizes: _Sizes) -> Diagram:
    return embedding(sizes.vocabulary, sizes.width, "embed_tokens", "/shared.weight")


def _encoder(sizes: _Sizes, layers: int) -> Diagram:
    block = _self_attention(sizes, "encoder").named("layer.0") >> _mlp(sizes).named("layer.1")
    stack = _embedding(sizes)
    for index in layer_count(layers):
        stack = stack >> block.named(f"block.{index}")
    return (stack >> _norm(sizes, "final_layer_norm")).named("encoder")


def _decoder(sizes: _Sizes, layers: int) -> Diagram:
    """From the encoded source, which every block reads, and the ids."""
    across = _attention(sizes, cs.attention(scale=1.0)).named("EncDecAttention")
    block = (
        _self_attention(sizes, "decoder").named("layer.0") @ Id()
        >> residual(_norm(sizes) @ Id() >> across).named("layer.1")
        >> _mlp(sizes).named("layer.2")
    )
    *earlier, last = (block.named(f"block.{index}") for index in layer_count(layers))
    stack = cs.Swap() >> _embedding(sizes) @ Id()
    for layer in earlier:
        stack = stack >> Id() @ Copy() >> layer @ Id()
    return (stack >> last >> _norm(sizes, "final_layer_norm")).named("decoder")


def _with_one_table(stored: Mapping[str, NDArray[np.generic]]) -> dict[str, NDArray[np.generic]]:
    """The shared embeddings may be stored under any of their names."""
    weights = dict(stored)
    for name in _COPIES:
        if name in weights:
            copy = weights.pop(name)
            if not are_equal(copy, weights.setdefault("shared.weight", copy)):
                raise FormatError(f"{name} differs from the embeddings that T5 shares with it")
    return weights


def t5(config: Config) -> Decoder:
    kinds = [f"{gate}{name}" for gate in ("", "gated-") for name in ACTIVATIONS]
    kind = config.choose("feed_forward_proj", "relu", *kinds)
    usual = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    sizes = _Sizes(
        vocabulary=config.get("vocab_size", int),
        width=config.get("d_model", int),
        hidden=config.get("d_ff", int),
        heads=config.get("num_heads", int),
        head_size=config.get("d_kv", int, 64),
        buckets=config.get("relative_attention_num_buckets", int, 32),
        reach=config.get("relative_attention_max_distance", int, 128),
        eps=config.get("layer_norm_epsilon", float, 1e-6),
        activation=ACTIVATIONS[config.choose("dense_act_fn", usual, *ACTIVATIONS)],
        is_gated=config.get("is_gated_act", bool, kind.startswith("gated-")),
    )
    if not 2 <= sizes.buckets // 2 < sizes.reach <= _CONTEXT:
        cause = f"{sizes.buckets} buckets for distances up to {sizes.reach}"
        raise FormatError(f"{config.source} has {cause}, which do not fit")
    layers, tied = config.get("num_layers", int), config.get("tie_word_embeddings", bool, True)
    trunk = _encoder(sizes, layers) @ Id() >> _decoder(sizes, config.get("num_decoder_layers", int, layers))
    head = unembedding("/shared.weight" if tied else "weight", sizes.vocabulary, sizes.width)
    if is_scaled := config.get("scale_decoder_outputs", bool, tied):
        head = cs.trace(lambda x: x * sizes.width**-0.5) >> head
    config.choose("architectures", ["T5ForConditionalGeneration"], ["T5WithLMHeadModel"])
    config.choose("is_encoder_decoder", True)
    config.refuse_the_rest(_UNUSED)
    spare = "lm_head.weight", "EncDecAttention.relative_attention_bias.weight"
    untied = {"tie_word_embeddings": False, "scale_decoder_outputs": is_scaled}
    return Decoder(
        trunk, head, _CONTEXT, "shared.weight", spare=spare, arranged=_with_one_table, untied=untied
    )
