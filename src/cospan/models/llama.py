"""The Llama family: RMSNorm, rotary positions, grouped-query attention and a gated MLP."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import Copy, Diagram, FormatError
from cospan.models.config import Config
from cospan.models.decoder import ACTIVATIONS, Decoder, embedding, layer_count, unembedding
from cospan.nn import Linear, RMSNorm, residual
from cospan.nn.layer import body_of

__all__: list[str] = []


def attention(
    width: int, heads: int, groups: int, context: int, frequencies: NDArray[Any], bias: bool
) -> Diagram:
    """Each of the `groups` heads of keys and values serves several heads of queries."""
    size = 2 * len(frequencies)

    def attend(q: Any, k: Any, v: Any) -> Any:
        angles = cs.cast(cs.positions(q, axis=-2, limit=context), dtype=cs.f32)[:, None] * frequencies
        q, k, v = (cs.split_heads(x, heads=groups) for x in (q, k, v))
        q, k, v = cs.split_heads(q, heads=heads // groups), k[..., None, :, :], v[..., None, :, :]
        mixed = cs.attention(cs.rotary(q, angles), cs.rotary(k, angles), v, causal=True)
        return cs.merge_heads(cs.merge_heads(mixed))

    q, k, v = (
        Linear(width, n * size, bias, name=f"{x}_proj") for x, n in zip("qkv", (heads, groups, groups))
    )
    return cs.Spider(1, 3) >> q @ k @ v >> body_of(attend) >> Linear(heads * size, width, bias, name="o_proj")


def gated_mlp(width: int, hidden: int, activation: Diagram, bias: bool) -> Diagram:
    gate, up = (Linear(width, hidden, bias, name=name) for name in ("gate_proj", "up_proj"))
    return Copy() >> (gate >> activation) @ up >> cs.multiply >> Linear(hidden, width, bias, name="down_proj")


def rotary_frequencies(config: Config, size: int) -> NDArray[Any]:
    """In f32, step by step as the models were trained, since positions multiply any difference."""
    options = config.get("rope_parameters", dict, {})
    options = config.get("rope_scaling", dict, {}) or options
    rope = Config(options, f"the rope options in {config.source}")
    theta = rope.get("rope_theta", float, config.get("rope_theta", float, 10000.0))
    frequencies: NDArray[Any] = 1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    kinds = ("default", "linear", "llama3")
    older = rope.choose("type", *kinds)
    kind = rope.choose("rope_type", older, *kinds)
    if kind == "linear":
        frequencies = frequencies / rope.get("factor", float)
    elif kind == "llama3":
        factor, low, high = (
            rope.get(name, float) for name in ("factor", "low_freq_factor", "high_freq_factor")
        )
        turns = rope.get("original_max_position_embeddings", int) * frequencies / (2 * np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > high
        frequencies = (frequencies * kept + frequencies * (1 - kept) / factor).astype(np.float32)
    rope.refuse_the_rest()
    return frequencies


def from_config(config: Config) -> Decoder:
    names = (
        "vocab_size",
        "max_position_embeddings",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
    )
    vocabulary, context, width, hidden, heads = (config.get(name, int) for name in names)
    groups, size = config.get("num_key_value_heads", int, heads), config.get("head_dim", int, width // heads)
    if heads % groups or size % 2 or not 0 < size <= 1 << 16:
        raise FormatError(f"{config.source} has {heads} heads of {size} in {groups} groups, which do not fit")
    eps, tied = config.get("rms_norm_eps", float, 1e-6), config.get("tie_word_embeddings", bool, False)
    activation = ACTIVATIONS[config.choose("hidden_act", "silu", *ACTIVATIONS)]
    frequencies = rotary_frequencies(config, size)
    attend = attention(width, heads, groups, context, frequencies, config.get("attention_bias", bool, False))
    think = gated_mlp(width, hidden, activation, config.get("mlp_bias", bool, False))
    layers = config.get("num_hidden_layers", int)
    config.choose("architectures", ["LlamaForCausalLM"])
    config.choose("rope_interleaved", False)
    config.refuse_the_rest("attention_dropout is_llama_config pretraining_tp")

    block = residual(RMSNorm(width, eps, name="input_layernorm") >> attend.named("self_attn"))
    block = block >> residual(RMSNorm(width, eps, name="post_attention_layernorm") >> think.named("mlp"))
    trunk = embedding(vocabulary, width, "model.embed_tokens")
    for index in layer_count(layers):
        trunk = trunk >> block.named(f"model.layers.{index}")
    table = "/model.embed_tokens.weight" if tied else "weight"
    head = RMSNorm(width, eps, name="model.norm") >> unembedding(table, vocabulary, width)
    return Decoder(
        trunk, head, context, "model.embed_tokens.weight", spare=(".rotary_emb.inv_freq", "lm_head.weight")
    )
